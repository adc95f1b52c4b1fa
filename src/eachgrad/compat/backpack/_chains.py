"""KFRA and the positive-curvature Hessian, which are defined module by module along a chain."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from math import prod

import torch
from torch import Tensor, nn

from eachgrad.compat.backpack._backward import Backward
from eachgrad.compat.backpack._losses import Loss, rerun
from eachgrad.compat.backpack._recording import ModuleCall
from eachgrad.compat.backpack._samples import reached
from eachgrad.curvature.double_backward import differentiated, recorded_backward
from eachgrad.curvature.jacobian import forward_product
from eachgrad.curvature.memory import check_room
from eachgrad.curvature.point import Point
from eachgrad.curvature.pullback import pulled_back
from eachgrad.curvature.trials import keeps_apart
from eachgrad.errors import InvalidArgument
from eachgrad.forms.base import chunks
from eachgrad.graph import nodes
from eachgrad.graph.layout import Layout
from eachgrad.graph.nodes import Edge
from eachgrad.graph.walk import Graph

# Their Jacobian is the same for every sample.
_AFFINE = {
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.ZeroPad2d, nn.Flatten),
}


@dataclass
class Link:
    """One module of the chain. ``input`` is None where no parameter lies below it."""

    call: ModuleCall
    output: Point
    input: Point | None
    parameters: dict[str, Tensor]

    @property
    def kind(self) -> str:
        return type(self.call.module).__name__

    def residual(self, gradient: Tensor) -> Tensor:
        """``gradient × f''`` at each value of the input."""
        assert self.input is not None
        edges = [self.input.edge]
        graph = Graph(self.output.edge, edges)
        grads = recorded_backward(graph, gradient.detach().requires_grad_(), edges)
        diagonal = _diagonal(lambda v: differentiated(grads, [v], edges)[0], self.input)
        if diagonal is None:
            raise InvalidArgument(
                f"{self.kind} is neither linear nor element-wise, so its curvature cannot be "
                "clipped value by value. Use GGNMP or HMP, or an extension of the GGN."
            )
        return diagonal

    def averaged_backward(self, matrix: Tensor) -> Tensor:
        """``mean Jᵀ matrix J`` over the samples."""
        assert self.input is not None
        _check_square(self.input.width, matrix, self.kind)
        affine = type(self.call.module) in _AFFINE
        if not affine and (slopes := self._slopes) is not None:
            return matrix * (slopes.T @ slopes) / len(slopes)
        samples = self.call.values()[0][0][: 1 if affine else None]
        terms = (self._pulled(self._pulled(matrix, x).T, x) for x in samples)
        return reduce(Tensor.add_, terms).div_(len(samples))

    def averaged_block(self, name: str, matrix: Tensor) -> Tensor:
        """The same for the Jacobian by a parameter."""
        parameter, edges = self.parameters[name], [nodes.edge_of(self.parameters[name])]
        values = parameter.numel() * (parameter.numel() + 2 * prod(self.output.shape))
        check_room(values * matrix.itemsize, matrix.device, f"The block of {name}", "Use KFLR.")
        product = forward_product(Graph(self.output.edge, edges), edges)
        units = torch.eye(parameter.numel(), device=parameter.device)
        rows = torch.stack([self.output.rows(product([unit])) for unit in units]).to(matrix)
        return (rows @ matrix).flatten(1) @ rows.flatten(1).T / self.output.count

    @cached_property
    def _slopes(self) -> Tensor | None:
        """The derivatives of an element-wise module, [N, width]."""
        if self.input is None or self.input.width != self.output.width:
            return None
        source, target = [self.output.edge], [self.input.edge]
        slopes = _diagonal(lambda v: pulled_back(source, [v], target)[0], self.input)
        return None if slopes is None else self.input.rows(slopes)

    def _pulled(self, rows: Tensor, sample: Tensor) -> Tensor:
        """``rows @ J`` for one sample, from a batch of its copies."""
        parts: list[Tensor] = []
        for run in chunks(len(rows), sample.numel() + rows.shape[1], rows.device):
            with torch.enable_grad():
                copies = sample.expand(run.stop - run.start, *sample.shape).clone().requires_grad_()
                output = rerun(self.call, copies)
            parts += torch.autograd.grad(output, copies, rows[run].reshape(output.shape).to(output))
        return torch.cat(parts).reshape(len(rows), -1).to(rows)


def _diagonal(product: Callable[[Tensor], Tensor], point: Point) -> Tensor | None:
    """The diagonal of a linear map, if it has nothing else."""
    ones = point.zeros() + 1
    labels = torch.arange(ones.numel(), device=ones.device).view_as(ones)
    return product(ones) if keeps_apart(product, labels, ones) else None


def _check_square(width: int, like: Tensor, place: str) -> None:
    what = f"The matrix over the {width:,} values that enter {place}"
    check_room(3 * width**2 * like.itemsize, like.device, what, "Use KFAC or KFLR.")


def summed_hessian(loss: Loss) -> Tensor:
    """The loss's Hessian by one sample's outputs, summed over the samples."""
    point, columns = loss.point, loss.columns()
    _check_square(point.width, columns.like, "the loss")
    units = (point.unit(index, columns.like) for index in range(point.width))
    return torch.stack([point.rows(columns.outer_times(unit)).sum(0) for unit in units])


def chain(backward: Backward, losses: list[Loss], what: str) -> list[Link]:
    """The modules from the loss down to the last one that has a trainable parameter."""
    if len(losses) > 1:
        raise _not_a_chain(what, "there are several losses")
    links = list(_links(backward, losses[0], what))
    names = [name for link in links for name in link.parameters]
    if sorted(names) != sorted(reached([losses[0].jacobian])):
        raise _not_a_chain(what, "a parameter is used twice, or outside its module")
    return links


def _links(backward: Backward, loss: Loss, what: str) -> Iterator[Link]:
    plan, count = loss.jacobian.plan, loss.point.count

    def point(edge: Edge, shape: nodes.Shape, place: str) -> Point:
        layout = Layout(prod(shape) // count, count)
        if shape[0] != count or (count > 1 and plan.ownership.layouts.get(edge) != layout):
            raise _not_a_chain(what, f"the samples are mixed, or not on dimension 0, at {place}")
        return Point(edge, layout, backward.roots)

    edge: Edge | None = loss.point.edge
    while edge is not None:
        # A module that returns its input, reshaped or not, changes nothing.
        calls = [c for c in backward.calls_ending_at(edge) if c.outputs[0] not in c.inputs]
        if not calls:
            raise _not_a_chain(what, f"{nodes.name(edge[0])} comes from no module")
        call, kind = calls[0], type(calls[0].module).__name__
        inputs = [e for e in map(backward.edge, call.inputs) if e in plan.graph.shapes]
        inputs = [e for e in inputs if e is not None and e[0] in plan.graph.outputs]
        if inputs not in ([], [backward.edge(call.inputs[0])]):
            raise _not_a_chain(what, f"{kind} joins several branches")
        output = point(edge, backward.shape_at(call, edge), kind)
        below = point(inputs[0], call.input_shapes[0], kind) if inputs else None
        yield Link(call, output, below, backward.parameters_of(call.module))
        edge = None if below is None else below.edge


def _not_a_chain(what: str, reason: str) -> InvalidArgument:
    return InvalidArgument(
        f"{what} is defined on a chain of modules, but {reason}. Write the model as an "
        "nn.Sequential, or use KFAC, KFLR, GGNMP or HMP, which take any model."
    )
