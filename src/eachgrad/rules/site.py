"""What a rule is given."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from torch import Tensor

from eachgrad.errors import EachgradError, InvalidArgument
from eachgrad.forms import Form, pooled
from eachgrad.graph import nodes
from eachgrad.graph.layout import NOBODY, Grid, Layout
from eachgrad.graph.nodes import Node, Shape
from eachgrad.kernels.indices import sent
from eachgrad.precision import widened

Result = TypeVar("Result")


class Site:
    """An operation at which the samples' gradients would be added up on their way to a parameter.

    A rule's ``when`` sees it before the backward pass, and may use all but its tensors.
    """

    def __init__(self, node: Node, layouts: dict[int, Layout], count: int) -> None:
        self.node = node
        """The autograd node. For a ``torch.autograd.Function`` it is the ``ctx``."""
        self.count = count
        """The number of samples, N. On ragged data it is the number of their pieces."""
        self.slot = 0
        """Which of the operation's tensor inputs the rule is for."""
        self.grads: Sequence[Tensor | None] = ()
        """The gradient of each of the operation's outputs."""
        self._layouts = layouts
        self._output = min(layouts)
        self.output_shape: Shape = tuple(nodes.metadata((node, self._output)).shape)
        """The shape of ``grad``."""
        self._axis = layouts[self._output].axis(self.output_shape)
        self._samples = count
        self._piece_owners: Grid | None = None
        self._pieces: Grid | None = None  # [pieces, slices], where a piece is not just one slice.
        if (owners := layouts[self._output].owners) is not None:
            self.count, self._piece_owners = len(owners.samples), owners.samples
        self._finished: Form | None = None
        self._saved: nodes.Saved | None = None
        self._memo: dict[Any, Any] = {}

    @property
    def grad(self) -> Tensor:
        """The gradient of the first output that the losses use, in float32 or wider."""
        return self.once(_wide_grad)

    @property
    def narrow_grad(self) -> Tensor:
        """``grad`` in the dtype that autocast gave it, for a form's factor."""
        return self.once(_first_grad)

    @property
    def shape(self) -> Shape:
        """The shape of the input at ``slot``, and so of the form that the rule returns."""
        return tuple(nodes.metadata(self.node.next_functions[self.slot]).shape)

    @property
    def dim(self) -> int | None:
        """The dimension of ``grad`` along which the samples lie. None for a single sample."""
        return None if self._axis is None else self._axis[0]

    def along(self, *dims: int) -> bool:
        """Whether the first output is used, and each used one has its samples on one of ``dims``.

        A single sample lies along every dimension.
        """
        if self._output != 0 or all(layout.period == 1 for layout in self._layouts.values()):
            return self._output == 0
        shapes = {k: tuple(nodes.metadata((self.node, k)).shape) for k in self._layouts if k}
        axes = [self._axis, *(self._layouts[k].axis(shape) for k, shape in shapes.items())]
        return all(axis is not None and axis[0] in dims for axis in axes)

    def saved(self, name: str) -> Any:
        """What the node saved: ``_saved_<name>``, or a Function's ``saved_tensors`` as ``tensors``.

        Tensors are detached, and float32 or wider.
        """
        if (name, "wide") not in self._memo:
            value = self.narrow(name)
            if isinstance(value, tuple):
                value = tuple(widened(v) if isinstance(v, Tensor) else v for v in value)
            self._memo[name, "wide"] = widened(value) if isinstance(value, Tensor) else value
        return self._memo[name, "wide"]

    def narrow(self, name: str) -> Any:
        """``saved(name)`` in the dtype that autocast gave it, for a form's factor."""
        if name not in self._memo:
            value = self._read(name)
            self._memo[name] = (
                tuple(map(_dense, value)) if isinstance(value, tuple) else _dense(value)
            )
        return self._memo[name]

    def once(self, compute: Callable[["Site"], Result]) -> Result:
        """``compute(self)``, worked out once for all the slots of this site."""
        if compute not in self._memo:
            self._memo[compute] = compute(self)
        result: Result = self._memo[compute]
        return result

    def by_sample(self, tensor: Tensor, dim: int | None = None) -> Tensor:
        """Return ``[N, *tensor.shape]``, with ``dim`` cut down to the part that each sample owns.

        Dimension ``dim`` of ``tensor`` must line up with the samples' dimension of ``grad``, which
        is also the default. Samples that own less than others are padded with zeros.
        """
        if self._axis is None:
            return tensor.unsqueeze(0)
        dim = self._axis[0] if dim is None else dim % tensor.dim()
        if tensor.shape[dim] != self.output_shape[self._axis[0]]:
            raise InvalidArgument(
                f"The rule for {nodes.name(self.node)} gave by_sample a tensor of shape "
                f"{list(tensor.shape)}, whose dimension {dim} does not line up with dimension "
                f"{self.dim} of the output, of shape {list(self.output_shape)}. Pass the right dim."
            )
        period = self._layouts[self._output].period
        if dim == 0 and tensor.shape[0] == period:  # The usual case, in one call.
            slices = tensor.unsqueeze(1)
        else:
            turns: Tensor = tensor.unflatten(dim, (-1, period, self._axis[1]))
            slices = turns.movedim(dim + 1, 0).flatten(dim + 1, dim + 2)
        if self._pieces is None:
            return slices
        index = sent(self._pieces, tensor.device)
        gaps = (index < 0).view(*index.shape, *[1] * tensor.dim())
        return slices[index].masked_fill_(gaps, 0).movedim(1, dim + 1).flatten(dim + 1, dim + 2)

    def _read(self, name: str) -> Any:
        return (self._saved or nodes.Saved()).read(self.node, name)

    def _owners(self, dim: int) -> Grid:
        """The sample that owns each index along ``dim``, where the samples lie along it."""
        owners = self._layouts[self._output].grid(self.output_shape).ravel()
        return np.broadcast_to(owners, self.output_shape[dim])

    def _use_long_pieces(self) -> None:
        """Cut ragged samples into at most 2N pieces, for a rule that may write gradients out."""
        if self._piece_owners is None or self._pieces is not None or self._axis is None:
            return
        order = np.argsort(self._piece_owners, kind="stable")
        order = order[self._piece_owners[order] != NOBODY]
        owners, length = self._piece_owners[order], -(-len(order) // self._samples)
        places = (np.arange(len(order)) - owners.searchsorted(owners)) % length
        self._piece_owners = owners[places == 0]
        self.count = len(self._piece_owners)
        self._pieces = np.full((self.count, length), -1)
        self._pieces[(places == 0).cumsum() - 1, places] = order

    def _pooled(self, terms: Form, owners: Grid) -> Form:
        """For a rule to return, if it knows which sample owns each of ``terms``."""
        return self._finish(pooled(terms, owners, self._samples))

    def _finish(self, form: Form) -> Form:
        """For a rule to return, if ``form`` already has the N samples' gradients."""
        self._finished = form
        return form

    def _apply(self, compute: Callable[["Site"], Form]) -> Form:
        """The N samples' gradients. A rule takes each piece of a ragged sample for a sample."""
        form: object = compute(self)
        if isinstance(form, Form) and form is self._finished:
            return form
        if not isinstance(form, Form) or (form.count, form.shape) != (self.count, self.shape):
            found = (
                f"{form.count} gradients of shape {list(form.shape)}"
                if isinstance(form, Form)
                else f"a {type(form).__name__}"
            )
            raise EachgradError(
                f"The rule for {nodes.name(self.node)} returned {found}. It must return a form, "
                f"such as eachgrad.rules.Dense, with {self.count} gradients of shape "
                f"{list(self.shape)}."
            )
        return form if self._piece_owners is None else self._pooled(form, self._piece_owners)

    def _is_regular_enough(self) -> bool:
        """Whether ``by_sample`` means the same for every output, and the numbers are real."""
        edges = [(self.node, output) for output in self._layouts]
        if not all(nodes.metadata(edge).dtype.is_floating_point for edge in edges):
            return False
        if len({layout.owners for layout in self._layouts.values()}) > 1:
            return False
        runs = {axis and axis[1] for axis in map(self._axis_of, self._layouts)}
        return self._layouts[self._output].period == 1 or (len(runs) == 1 and None not in runs)

    def _axis_of(self, output: int) -> tuple[int, int] | None:
        """The samples' dimension in an output, counted from the end, and their run along it."""
        shape = tuple(nodes.metadata((self.node, output)).shape)
        axis = self._layouts[output].axis(shape)
        return axis and (axis[0] - len(shape), axis[1])


class SiteVisit:
    """Within the block, a site holds the gradients of a pass, and its rules can be applied."""

    def __init__(self, site: Site, grads: Sequence[Tensor | None], saved: nodes.Saved) -> None:
        self._site = site
        site.grads, site._saved = tuple(map(_dense, grads)), saved

    def __enter__(self) -> Self:
        return self

    def form(self, slot: int, compute: Callable[[Site], Form]) -> Form:
        self._site.slot = slot
        return self._site._apply(compute)

    def __exit__(self, *_: object) -> None:
        site = self._site
        site.grads, site._saved, site._finished, site._memo = (), None, None, {}


def _dense(value: Any) -> Any:
    return nodes.dense(value) if isinstance(value, Tensor) else value


def _first_grad(site: Site) -> Tensor:
    grad = site.grads[site._output]
    return nodes.zeros((site.node, site._output)) if grad is None else grad


def _wide_grad(site: Site) -> Tensor:
    return widened(site.narrow_grad)
