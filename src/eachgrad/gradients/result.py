"""The result of ``per_sample``: every quantity, from the forms and regions of one pass."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, overload

import torch
from torch import Tensor

from eachgrad import internals
from eachgrad.errors import EachgradError
from eachgrad.forms import Dense, Form
from eachgrad.gradients import arguments
from eachgrad.gradients.regions import Region
from eachgrad.graph.passes import explaining_autograd_errors
from eachgrad.kernels import dense
from eachgrad.kernels.full_precision import full_precision
from eachgrad.kernels.masking import masked
from eachgrad.precision import wide_dtype

Weights = Tensor | Mapping[str, Tensor]  # One for each sample, or for each sample and parameter.
_ALL = slice(None)


@contextmanager
def exact_arithmetic(device: torch.device) -> Iterator[None]:
    """No graph is recorded, and a caller's autocast does not narrow the sums.

    What is computed from a subclass's tensors, such as MONAI's, is a plain tensor.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(internals.no_subclass_functions())
        stack.enter_context(explaining_autograd_errors())
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


class GradientSource:
    """What one pass left behind. Parameters in neither ``forms`` nor a region have no gradient."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        count: int,
        device: torch.device,
        forms: dict[str, Form],
        regions: Sequence[Region],
        interaction: str | None,
    ) -> None:
        self.parameters = parameters
        self.count = count
        self.device = device
        self.forms = forms
        self.regions = regions
        self.interaction = interaction  # An operation that mixes the samples, if the graph has one.
        self.is_last_read = False  # If so, each form's memory is freed as soon as it is read.
        self.is_spent = False
        self.changed: Callable[[str, Form], Form] = lambda _, form: form  # For regions' results.
        self._note_versions()

    def _note_versions(self) -> None:
        holders: list[tuple[str, Form | Region]] = [*self.forms.items()]
        holders += [(next(iter(region.targets)), region) for region in self.regions]
        self._versions = [
            (name, t, internals.version(t)) for name, held in holders for t in held.tensors()
        ]

    def transform(self, change: Callable[[str, Form], Form]) -> None:
        """Apply a linear map to each parameter's gradients. The old factors go as the new come."""
        with self.reading():
            self._versions, self.changed = [], change
            for name in self.forms:
                self.forms[name] = change(name, self.forms[name])
        self._note_versions()

    def split_off(self, names: Collection[str]) -> "GradientSource":
        """Hand over these parameters, and any that share a region with them, for a last read."""
        part = copy.copy(self)
        part.regions = [r for r in self.regions if any(name in names for name in r.targets)]
        taken = [*names, *(name for region in part.regions for name in region.targets)]
        part.parameters = {name: self.parameters[name] for name in taken}
        part.forms = {name: self.forms.pop(name) for name in part.parameters if name in self.forms}
        part._versions = self._versions = []  # It would keep every activation until the end.
        return part

    def check_readable(self) -> None:
        if self.is_spent:
            raise EachgradError("These gradients were used up by clipping. Call per_sample again.")
        for name, tensor, version in self._versions:
            if internals.version(tensor) != version:
                raise EachgradError(
                    f"The gradients of '{name}' refer to a tensor of shape {list(tensor.shape)} "
                    "that has since changed in place, such as the batch or a weight. Read them "
                    "before the change, or run the forward pass again."
                )

    @contextmanager
    def reading(self) -> Iterator[None]:
        self.check_readable()
        with exact_arithmetic(self.device), full_precision:
            yield

    def written_out(self) -> dict[str, Dense]:
        """The forms that a device can read all together."""
        return {name: self._take(name) for name, f in [*self.forms.items()] if type(f) is Dense}

    def _take(self, name: str) -> Any:
        if not self.is_last_read:
            return self.forms[name]
        self._versions, self.is_spent = [], True
        return self.forms.pop(name)

    def pieces(
        self, regions: Sequence[Region] | None = None, without: Collection[str] = ()
    ) -> Iterator[tuple[str, slice, Form]]:
        """Each parameter's gradients, whole or for one run of samples after another."""
        self.is_spent |= self.is_last_read
        for name in [name for name in self.forms if name not in without]:
            yield name, _ALL, self._take(name)
        for region in self.regions if regions is None else regions:
            for samples, forms in region.pieces():
                for name, form in forms.items():
                    yield name, samples, self.changed(name, form)

    def whole_forms(self) -> Iterator[tuple[str, Form]]:
        """Each parameter's gradients for all samples, which makes one region at a time dense."""
        yield from self.forms.items()
        for region in self.regions:
            yield from ((name, self.changed(name, f)) for name, f in region.settled().items())

    def dtype(self, name: str) -> torch.dtype:
        return wide_dtype(self.parameters[name].dtype)

    def zeros(self, name: str, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype(name), device=self.parameters[name].device)


class PerSampleGradients:
    """The gradients ``g[n] = d losses[n] / d parameters`` of N samples, in factored form.

    Nothing is divided by N unless it says so. Results are fresh tensors in the parameter's dtype,
    or in float32 where that is narrower, keyed as ``named_parameters()`` keys them. It may be read
    many times; if a tensor that it still refers to has changed in place, reading raises.

    >>> from eachgrad import per_sample
    >>> w = torch.zeros(2, requires_grad=True)
    >>> grads = per_sample(torch.tensor([[3.0, 4.0], [0.0, 2.0]]) @ w, {"w": w})
    >>> grads.norms()
    tensor([5., 2.])
    >>> grads.sum(weights=1 / grads.norms())
    {'w': tensor([0.6000, 1.8000])}
    """

    def __init__(self, source: GradientSource, keep: Mapping[str, Tensor]) -> None:
        self._source = source
        self._keep = keep
        self._mask_versions = {name: internals.version(mask) for name, mask in keep.items()}

    def __len__(self) -> int:
        return self._source.count

    def __repr__(self) -> str:
        return f"PerSampleGradients({len(self)} samples, {len(self._source.parameters)} parameters)"

    def masked(self, keep: Mapping[str, Tensor]) -> "PerSampleGradients":
        """Return the same gradients, zero wherever ``keep[name]`` is False.

        Each mask is a bool tensor of its parameter's shape. Parameters without one stay whole.
        """
        return PerSampleGradients(self._source, self._masks_with(keep))

    def _masks_with(self, keep: Mapping[str, Tensor]) -> dict[str, Tensor]:
        parameters = self._source.parameters
        arguments.check_masks(keep, parameters)
        self._check_masks()
        masks = dict(self._keep)
        for name, mask in keep.items():
            mask = mask.to(parameters[name].device)
            masks[name] = masks[name] & mask if name in masks else mask
        return masks

    def stack(self) -> dict[str, Tensor]:
        """Return ``{name: [N, *shape]}``, whose row n is ``g[n]``. This holds N × P values."""
        with self._reading():
            stacks = {
                name: own_copy(form.dense(), form) for name, form in self._source.whole_forms()
            }
            return self._complete(stacks, len(self))

    @overload
    def norms(self, *, by_parameter: Literal[False] = False) -> Tensor: ...
    @overload
    def norms(self, *, by_parameter: Literal[True]) -> dict[str, Tensor]: ...
    def norms(self, *, by_parameter: bool = False) -> Tensor | dict[str, Tensor]:
        """Return ``|g[n]|`` over all parameters, of shape [N], or ``{name: [N]}``."""
        source = self._source
        with self._reading():
            parts: dict[str, list[Tensor]] = {name: [] for name in source.parameters}
            written = source.written_out()
            grads, keeps = [f.grads for f in written.values()], list(map(self._keep.get, written))
            for name, found in zip(written, dense.squared_norms(grads, keeps), strict=True):
                parts[name].append(found)
            for name, _, form in source.pieces(without=written):
                parts[name].append(form.squared_norms(self._keep.get(name)))
            squares = {name: self._joined(name, runs) for name, runs in parts.items()}
            if by_parameter:
                return {name: values.sqrt() for name, values in squares.items()}
            return self._total(list(squares.values())).sqrt()

    def sum(self, weights: Tensor | Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Return ``{name: Σ weights[n] g[n]}``; without weights, what ``backward`` would give.

        ``weights`` has shape [N], or maps every name to such a tensor. A sample of weight zero
        contributes exactly zero, even if its gradient is NaN.
        """
        source = self._source
        by_name = self._weights_by_name(weights)
        with self._reading():
            sums = {} if weights is None else self._written_sums(by_name)
            by_pieces = []
            for region in source.regions:
                first, *others = (by_name[name] for name in region.targets)
                if region.can_sum_first and all(other is first for other in others):
                    seeds = {
                        e: f.weighted_sum(_weights_for(f, first)) for e, f in region.seeds.items()
                    }
                    for name, grad in zip(region.targets, region.pull(seeds), strict=True):
                        sums[name] = source.changed(name, Dense(grad[None])).weighted_sum(None)
                else:
                    by_pieces.append(region)
            for name, samples, form in source.pieces(by_pieces, without=set(sums)):
                own = _weights_for(form, by_name[name], samples)
                accumulate(sums, {name: form.weighted_sum(own)})
            return self._complete(sums)

    def _written_sums(self, weights: Mapping[str, Any]) -> dict[str, Tensor]:
        forms = self._source.written_out()
        each: list[Any] = [_weights_for(form, weights[name]) for name, form in forms.items()]
        sums = dense.weighted_sums([form.grads for form in forms.values()], each)
        return dict(zip(forms, sums, strict=True))

    def sum_of_squares(self) -> dict[str, Tensor]:
        """Return ``{name: Σ g[n]²}``, element by element."""
        with self._reading():
            sums: dict[str, Tensor] = {}
            for name, _, form in self._source.pieces():
                accumulate(sums, {name: form.sum_of_squares()})
            return self._complete(sums)

    def variance(self) -> dict[str, Tensor]:
        """Return ``{name: Σ (g[n] − mean)² / N}``, element by element. It is never negative."""
        with self._reading():
            variances = {name: form.variance() for name, form in self._source.whole_forms()}
            return self._complete(variances)

    def gram(self) -> Tensor:
        """Return the inner products ``⟨g[m], g[n]⟩`` over all parameters, of shape [N, N]."""
        source = self._source
        with self._reading():
            total = self._total([source.zeros(name) for name in source.parameters])
            total = total.new_zeros(len(self), len(self))
            for name, form in source.whole_forms():
                total += form.gram(self._keep.get(name)).to(total)
            return total

    def dot(self, direction: Mapping[str, Tensor]) -> Tensor:
        """Return ``⟨g[n], direction⟩``, of shape [N]. ``direction`` has every parameter's name."""
        source = self._source
        arguments.check_direction(direction, source.parameters)
        with self._reading():
            parts: dict[str, list[Tensor]] = {name: [] for name in source.parameters}
            for name, _, form in source.pieces():
                along = direction[name].to(form.device, form.dtype)
                parts[name].append(form.dot(masked(along, self._keep.get(name))))
            return self._total([self._joined(name, runs) for name, runs in parts.items()])

    @contextmanager
    def _reading(self) -> Iterator[None]:
        self._check_masks()
        with self._source.reading():
            yield

    def _check_masks(self) -> None:
        for name, version in self._mask_versions.items():
            if internals.version(self._keep[name]) != version:
                raise EachgradError(
                    f"keep['{name}'] has changed in place since masked() was called. "
                    "Call masked() again on the unmasked gradients."
                )

    def _weights_by_name(
        self, weights: Tensor | Mapping[str, Tensor] | None
    ) -> dict[str, Tensor | None]:
        names, meaning = self._source.parameters, "one weight per sample"
        if not isinstance(weights, Mapping):
            if weights is not None:
                arguments.check_shape("weights", weights, (len(self),), meaning)
            return dict.fromkeys(names, None if weights is None else weights.detach())
        arguments.check_names("weights", weights, names, complete=True)
        for name, values in weights.items():
            arguments.check_shape(f"weights['{name}']", values, (len(self),), meaning)
        return {name: values.detach() for name, values in weights.items()}

    def _joined(self, name: str, runs: Sequence[Tensor]) -> Tensor:
        """One value per sample, from the runs of samples."""
        if not runs:
            return self._source.zeros(name, len(self))
        return (runs[0] if len(runs) == 1 else torch.cat(list(runs))).to(self._source.dtype(name))

    def _total(self, values: Sequence[Tensor]) -> Tensor:
        return torch.stack([value.to(self._source.device) for value in values]).sum(0)

    def _complete(self, found: Mapping[str, Tensor], *leading: int) -> dict[str, Tensor]:
        """Fresh results, masked, in the parameters' order and dtype, with zeros for the rest."""
        source, results = self._source, {}
        for name, parameter in source.parameters.items():
            if name not in found:
                results[name] = source.zeros(name, *leading, *parameter.shape)
                continue
            values = found[name].to(source.dtype(name))
            results[name] = masked(values, self._keep.get(name), spare=True)
        return results


def source_of(grads: PerSampleGradients) -> GradientSource:
    """The forms behind a result, for eachgrad's other packages. Users have only its methods."""
    return grads._source


def last_sum(grads: PerSampleGradients, weights: Weights) -> dict[str, Tensor]:
    """``sum``, with the results in memory that the activations give up. Nothing may follow."""
    grads._source.is_last_read = True
    return grads.sum(weights)


def last_sums(
    grads: PerSampleGradients, weights: Weights, groups: Iterable[list[str]]
) -> Iterator[dict[str, Tensor]]:
    """Yield ``last_sum`` for one group of names after another, so that few sums exist at once."""
    source = grads._source
    source.check_readable()
    done: dict[str, Tensor] = {}  # A region gives all its parameters at once.
    for group in groups:
        part = copy.copy(grads)
        part._source = source.split_off(dict.fromkeys(name for name in group if name not in done))
        names = part._source.parameters
        given = {name: weights[name] for name in names} if isinstance(weights, Mapping) else weights
        done |= last_sum(part, given)
        yield {name: done.pop(name) for name in group}
    source.is_spent = True


def _weights_for(form: Form, weights: Tensor | None, samples: slice = _ALL) -> Tensor | None:
    if weights is None:
        return None
    own = weights if samples == _ALL else weights[samples]
    return own.to(form.device, form.dtype)


def accumulate(sums: dict[str, Tensor], terms: Mapping[str, Tensor]) -> None:
    """Add ``terms`` to ``sums``, taking over their tensors where ``sums`` has none."""
    for name, term in terms.items():
        sums[name] = sums[name].add_(term) if name in sums else term


def own_copy(grads: Tensor, form: Form) -> Tensor:
    """``grads`` as a contiguous tensor that shares no memory with ``form``."""
    shares = internals.is_alias(grads, form.tensors()[0])
    return grads.clone(memory_format=torch.contiguous_format) if shares else grads.contiguous()
