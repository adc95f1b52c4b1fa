"""The extended losses of a backward pass, from which every second-order quantity starts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from eachgrad.compat.backpack._backward import Backward
from eachgrad.compat.backpack._recording import ModuleCall, stamp, tensors_in
from eachgrad.compat.backpack._samples import at_output, candidates, jacobian_at
from eachgrad.curvature import Hessian
from eachgrad.curvature.columns import Columns
from eachgrad.curvature.criteria import loss_root
from eachgrad.curvature.double_backward import differentiated
from eachgrad.curvature.jacobian import Jacobian
from eachgrad.curvature.point import Point
from eachgrad.curvature.roots import Root
from eachgrad.curvature.trials import noise
from eachgrad.errors import EachgradError, InvalidArgument
from eachgrad.graph.layout import Layout
from eachgrad.graph.nodes import Edge, Shape
from eachgrad.internals import LossBase, tree_flatten, tree_unflatten

_ONE_MODULE = "Compute the whole loss in one extended module that has no loss modules inside."


def rerun(call: ModuleCall, x: Tensor) -> Any:
    """The module's result with ``x`` in place of its input that has a graph, or of its first."""
    leaves, structure = tree_flatten(call.values()[:2])
    places = [k for k, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    leaves[places[_input_index(call)]] = x
    args, kwargs = tree_unflatten(leaves, structure)
    return call.module.forward(*args, **kwargs)


def _input_index(call: ModuleCall) -> int:
    return next((k for k, key in enumerate(call.inputs) if key is not None), 0)


@dataclass
class Loss:
    call: ModuleCall
    edge: Edge
    scale: Tensor  # The gradient that arrives at the loss, as from `(0.5 * loss).backward()`.
    jacobian: Jacobian  # Of the loss's input.
    aligned: bool  # Whether its samples are the model's, or merely the rows of its input.

    @property
    def point(self) -> Point:
        return self.jacobian.point

    @cached_property
    def root(self) -> Root:
        call, index = self.call, _input_index(self.call)
        args, kwargs, _ = call.values()
        inputs = tensors_in((args, kwargs))
        if call.stamp is not None and call.stamp != stamp(call.module, inputs):
            raise EachgradError(
                f"The settings or the inputs of {type(call.module).__name__} have changed since it "
                "computed the loss, so its Hessian is lost. Use another instance for other "
                "settings, and change a copy of the inputs."
            )
        if (
            index == 0
            and len(inputs) == len(args) + len(kwargs) == 2
            and kwargs.keys() <= {"target"}
        ):
            return loss_root(inputs[0], inputs[1], call.module.forward, self.scale)
        return loss_root(inputs[index], None, lambda x, _: rerun(call, x), self.scale)

    def columns(self, mc_samples: int | None = None) -> Columns:
        return Columns(self.root, self.point, mc_samples, None)

    def hessian(self, parameters: dict[str, Tensor]) -> Hessian:
        return Hessian(self.edge, self.scale, self.point, parameters)


def losses_of(backward: Backward, *, by_sample: bool = False) -> list[Loss]:
    """``by_sample`` insists that each loss can tell the model's samples apart."""
    if Loss not in backward.cache:
        backward.cache[Loss] = _find(backward)
    losses: list[Loss] = backward.cache[Loss]
    for loss in losses:
        if by_sample and not loss.aligned:
            raise InvalidArgument(
                f"{type(loss.call.module).__name__} is given a selection of the model's outputs, "
                "in which the samples cannot be told apart. Give it all of them, and leave "
                'positions out with ignore_index, or with reduction="none" and a mask.'
            )
    return losses


def _find(backward: Backward) -> list[Loss]:
    def official(edge: Edge) -> list[ModuleCall]:
        return [c for c in backward.calls_ending_at(edge) if isinstance(c.module, LossBase)]

    def home_made(edge: Edge) -> list[ModuleCall]:
        scalars = (c for c in backward.calls_ending_at(edge) if not backward.shape_at(c, edge))
        return [call for call in scalars if not list(call.module.parameters())]

    for kind in (official, home_made):
        edges = backward.first_edges(lambda e, kind=kind: kind(e) or e in backward.outputs)  # type: ignore[misc]
        if ends := [edge for edge in edges if kind(edge)]:
            break
    else:
        raise InvalidArgument(
            "Second-order extensions start from the loss, and this graph has no extended one. "
            "Compute it with a module such as extend(nn.CrossEntropyLoss())."
        )
    if len(ends) < len(edges):
        raise InvalidArgument(
            "The model's outputs also enter the loss outside any extended loss module, so the "
            f"curvature would lack that part. {_ONE_MODULE}"
        )
    losses = []
    for edge, scale in zip(ends, _scales(backward, ends), strict=True):
        call = kind(edge)[0]
        inputs = [backward.edge(key) for key in call.inputs if key is not None]
        if len(inputs) != 1 or inputs[0] is None:
            raise InvalidArgument(
                f"{type(call.module).__name__} has {len(inputs)} inputs that require a gradient, "
                "and curvature needs exactly one: the model's output. Detach the targets."
            )
        below = _below(backward, inputs[0], call.input_shapes[_input_index(call)] or (1,))
        losses.append(Loss(call, edge, scale.reshape(backward.shape_at(call, edge)), *below))
    return sorted(losses, key=lambda loss: loss.call.started)


def _scales(backward: Backward, ends: list[Edge]) -> list[Tensor]:
    """Each loss's factor in the total, which is the whole story only if it is a constant."""
    scales = backward.gradients_at(ends, create_graph=True)
    varies = any(scale.requires_grad for scale in scales)
    if varies and any(
        map(Tensor.any, differentiated(scales, [1 + noise(s) for s in scales], ends))
    ):
        raise InvalidArgument(
            "The backward pass starts from a non-linear function of an extended loss, such as its "
            f"square root, so the curvature would lack that function's own. {_ONE_MODULE}"
        )
    return [scale.detach() for scale in scales]


def _below(backward: Backward, edge: Edge, shape: Shape) -> tuple[Jacobian, bool]:
    """The loss's input may be the outputs with their tokens folded into the batch, in any order."""
    if edge in backward.outputs:
        return at_output(backward, edge), True
    rows = jacobian_at(backward, edge, Layout.along(shape, 0, shape[0]))
    outputs = [
        at_output(backward, e).point for e in backward.outputs if e in rows.plan.graph.shapes
    ]
    for layout in candidates(shape, outputs[0].count) if outputs else ():
        jacobian = jacobian_at(backward, edge, layout)
        found = jacobian.plan.ownership.layouts
        if layout.period == 1 or all(found.get(point.edge) == point.layout for point in outputs):
            return jacobian, True
    return rows, not outputs
