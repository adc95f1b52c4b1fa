"""From the losses of one pass to what it adds to the step, eagerly or by compiled code."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eachgrad.gradients.result import last_sum, source_of
from eachgrad.gradients.whitening import Whitener
from eachgrad.privacy import refusals
from eachgrad.privacy.flow.modes import eagerly
from eachgrad.privacy.mechanism import Clipper
from eachgrad.privacy.processes import Processes, Tensors
from eachgrad.privacy.tracing.passes import TracedPass


class PassSum(NamedTuple):
    sums: Tensors
    losses: Tensor
    norms: Tensor  # Before clipping. Ones, if nothing was clipped.


@dataclass(frozen=True)
class Summing:
    """Without a clipper, the pass is a part of one person, who is clipped after their last."""

    processes: Processes
    parameters: Tensors
    whitener: Whitener
    keep: Tensors
    clipper: Clipper | None

    def of(self, losses: Tensor, traced: TracedPass | None) -> PassSum:
        if traced is None:
            with eagerly():
                return self._sum(losses)
        # Bounds change from step to step, so they must not become constants of the code.
        bounds = [] if self.clipper is None else [_bounds(self.clipper, losses)]
        inputs = [*bounds, *self.keep.values(), *self.whitener.matrices.values()]
        rule = self.clipper and (self.clipper.kind, *(self.clipper.layer_bounds or ()))
        axes = tuple((name, self.whitener.axes[name]) for name in self.whitener.matrices)

        def results() -> list[Tensor]:
            clipper = self.clipper and _bounded_by(self.clipper, *bounds)
            sums, own, norms = replace(self, clipper=clipper)._sum(losses)
            return [own, *sums.values(), norms]

        settings = rule, tuple(self.keep), axes
        own, *sums, norms = traced.finish(losses, self.parameters, inputs, settings, results)
        return PassSum(dict(zip(self.parameters, sums, strict=True)), own, norms)

    def _sum(self, losses: Tensor) -> PassSum:
        grads = self.processes.per_sample(losses, self.parameters)
        if (interaction := source_of(grads).interaction) is not None and len(losses) > 1:
            raise refusals.mixing_in_graph(interaction)
        self.whitener.apply(grads)
        grads = grads.masked(self.keep) if self.keep else grads
        if self.clipper is None:
            ones = torch.ones_like(losses)
            return PassSum(last_sum(grads, ones), losses.detach(), ones)
        sums, norms = self.clipper.sum(grads, self.processes.sum_for_step)
        return PassSum(sums, losses.detach(), norms)


def _bounds(clipper: Clipper, losses: Tensor) -> Tensor:
    dtype = torch.float32 if losses.is_mps else torch.float64
    values = [clipper.bound, *(clipper.layer_bounds or {}).values()]
    return torch.tensor(values, dtype=dtype, device="cpu").to(losses.device, non_blocking=True)


def _bounded_by(clipper: Clipper, bounds: Any) -> Clipper:
    whole, *layers = bounds.unbind()
    by_name = dict(zip(clipper.layer_bounds or (), layers, strict=True))
    return replace(clipper, bound=whole, layer_bounds=by_name or None)
