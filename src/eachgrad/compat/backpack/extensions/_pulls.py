"""Per-sample gradients for BackPACK: of the backward pass, and of a square root's columns."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from eachgrad.compat.backpack._backward import Backward
from eachgrad.compat.backpack._losses import Loss
from eachgrad.compat.backpack._recording import ModuleCall
from eachgrad.compat.backpack._samples import at_output, common_count, jacobian_at, reached
from eachgrad.curvature.double_backward import mending
from eachgrad.curvature.jacobian import Jacobian, Pieces
from eachgrad.curvature.pullback import pulled_back
from eachgrad.curvature.stacks import Stack
from eachgrad.errors import InvalidArgument
from eachgrad.forms import Dense, Form, combine
from eachgrad.gradients.result import source_of
from eachgrad.graph.nodes import Edge

if TYPE_CHECKING:
    from eachgrad.compat.backpack.extensions.backprop_extension import BackpropExtension


def _added(parts: Iterable[tuple[str, Form]]) -> dict[str, Form]:
    by_name = defaultdict(list)
    for name, form in parts:
        by_name[name].append(form)
    return {name: combine(forms) for name, forms in by_name.items()}


def _whole(jacobian: Jacobian, cotangent: Tensor) -> Iterator[tuple[str, Form]]:
    return source_of(jacobian.per_sample(cotangent)).whole_forms()


def _recorded(jacobian: Jacobian, cotangent: Tensor) -> Iterator[tuple[str, Form]]:
    """Gradients that can be differentiated again. The engine records nothing, so autograd loops."""
    point, names = jacobian.point, sorted(reached([jacobian]))
    rows = torch.stack([point.layout.only(cotangent, n) for n in range(point.count)])
    targets = [jacobian.plan.targets[name] for name in names]
    with mending([jacobian.plan.graph]):
        stacks = pulled_back([point.edge], [rows], targets, create_graph=True, batched=True)
    return zip(names, map(Dense, stacks), strict=True)


def _warn_of_interaction(jacobians: Sequence[Jacobian]) -> None:
    for node in {jacobian.plan.ownership.interaction for jacobian in jacobians} - {None}:
        warnings.warn(
            f"{node} makes each sample depend on the others. The gradients are exactly those of "
            "each sample's loss, but take one pass each. Use GroupNorm, or eval mode.",
            stacklevel=2,
        )


def gradients(backward: Backward) -> dict[str, Form]:
    """Each sample's share of ``.grad``."""
    if Form not in backward.cache:
        jacobians = [at_output(backward, edge) for edge in backward.outputs]
        jacobians = [jacobian for jacobian in jacobians if reached([jacobian])]
        backward.cache[Form] = {}
        if jacobians:
            common_count(jacobians)
            _warn_of_interaction(jacobians)
            cotangents = backward.direct_gradients_at([j.point.edge for j in jacobians])
            pulls = map(_recorded if backward.create_graph else _whole, jacobians, cotangents)
            with torch.set_grad_enabled(backward.create_graph):
                backward.cache[Form] = _added(part for pull in pulls for part in pull)
    forms: dict[str, Form] = backward.cache[Form]
    return forms


def chosen(subsampling: Sequence[int] | None, count: int) -> Tensor | slice:
    if subsampling is None:
        return slice(None)
    indices = torch.as_tensor(subsampling, device="cpu")
    whole = indices.dim() == 1 and len(indices) and indices.dtype in (torch.int32, torch.int64)
    if not whole or indices.min() < -count or indices.max() >= count:
        raise InvalidArgument(
            f"subsampling is {subsampling!r}. Give a list of indices into the {count} samples."
        )
    return indices.long() % count


@dataclass
class _Seed:
    """Columns that enter the graph at one place: [columns, *shape]."""

    jacobian: Jacobian
    columns: Tensor


class SquareRoot:
    """The columns of one loss on their way to the parameters, past the users' own extensions.

    Autograd takes them through every module. Where a user's ``backpropagate`` answers otherwise,
    the difference enters as another seed, which is the same thing, as the pass is linear.
    """

    def __init__(
        self,
        extension: "BackpropExtension",
        backward: Backward,
        loss: Loss,
        mc_samples: int | None,
        *,
        every_column: bool = False,
    ) -> None:
        self._extension, self._backward, self._loss = extension, backward, loss
        self._rows = chosen(extension.get_subsampling(), loss.point.count)
        self._seeds: list[_Seed] = []
        self.arriving: dict[ModuleCall, Tensor] = {}
        """[columns, N, *shape] at the output of each module that has a user's extension."""
        custom = extension._custom_calls(backward)
        if loss.call in custom:
            own = extension._backpropagate(backward, loss.call, None)
            self.total, self._columns = len(own), iter([self._all_rows(own, loss.call, None)])
        else:
            columns = loss.columns(mc_samples)
            as_drawn = every_column or (custom and mc_samples)
            self.total, self._columns = columns.every() if as_drawn else columns.fewest()
        if custom := [call for call in custom if call.finished < loss.call.started]:
            self._seeds.append(_Seed(loss.jacobian, torch.cat(list(self._columns))))
        for call in custom:
            self._pass(call)

    @property
    def is_altered(self) -> bool:
        return len(self._seeds) > 1

    def passes(self) -> Iterator[tuple[int, Pieces]]:
        """How many columns each pass takes, and their gradients for the chosen samples. Once."""
        if not self.is_altered:
            stacks = [seed.columns for seed in self._seeds] or self._columns
            yield from self._loss.jacobian.passes(stacks, self._rows)
            return
        jacobians = [seed.jacobian for seed in self._seeds]
        for columns in zip(*(seed.columns for seed in self._seeds), strict=True):
            forms = _added(part for pull in map(_whole, jacobians, columns) for part in pull)
            yield 1, ((n, slice(None), Stack(f.select(self._rows))) for n, f in forms.items())

    def _pulled(self, sources: Sequence[Edge], columns: Sequence[Tensor], edge: Edge) -> Tensor:
        return pulled_back(sources, columns, [edge], batched=True)[0]

    def _pass(self, call: ModuleCall) -> None:
        backward, output = self._backward, self._backward.edge(call.outputs[0])
        if output is None:
            return
        sources = [seed.jacobian.point.edge for seed in self._seeds]
        columns = self._pulled(sources, [seed.columns for seed in self._seeds], output)
        self.arriving[call] = columns.reshape(-1, *call.output_shapes[0])[:, self._rows]
        inputs = [edge for edge in map(backward.edge, call.inputs) if edge is not None]
        layouts = self._loss.jacobian.plan.ownership.layouts
        if not (
            inputs := [edge for edge in inputs if edge in self._loss.jacobian.plan.graph.shapes]
        ):
            return
        own = self._extension._backpropagate(backward, call, self.arriving[call])
        for edge in inputs if own is not None else ():
            usual = self._pulled([output], [columns], edge)
            difference = self._all_rows(own, call, usual).reshape(usual.shape) - usual
            if difference.norm() <= 16 * torch.finfo(usual.dtype).eps * usual.norm():
                continue
            if edge not in layouts or layouts[edge].owners is not None:
                raise _misfit(call, "differs from autograd where the samples are not kept apart")
            self._seeds.append(_Seed(jacobian_at(backward, edge, layouts[edge]), difference))

    def _all_rows(self, own: Tensor, call: ModuleCall, usual: Tensor | None) -> Tensor:
        """A user's columns for the chosen samples, with ``usual`` or zeros for the others."""
        shape = (len(own if usual is None else usual), *call.input_shapes[0])
        whole = own.new_zeros(shape) if usual is None else usual.reshape(shape).clone()
        if own.shape != (wanted := whole[:, self._rows].shape):
            raise _misfit(call, f"returned shape {list(own.shape)}, not {list(wanted)}")
        whole[:, self._rows] = own
        return whole


def _misfit(call: ModuleCall, what: str) -> InvalidArgument:
    return InvalidArgument(
        f"backpropagate for {type(call.module).__name__} {what}. It must map [V, N, *output] to "
        "[V, N, *input], or be left out, so that autograd does it."
    )
