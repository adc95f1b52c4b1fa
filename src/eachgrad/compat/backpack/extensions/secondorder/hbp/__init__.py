"""Kronecker factors: ``[B, A]`` on a weight, with ``kron(B, A)`` its block; ``[B]`` on a bias."""

from collections.abc import Callable
from functools import reduce
from operator import add

import torch
from torch import Tensor, nn

from eachgrad.compat.backpack._backward import Backward
from eachgrad.compat.backpack._chains import Link, chain, summed_hessian
from eachgrad.compat.backpack._factors import FactorSums, listed
from eachgrad.compat.backpack._losses import Loss, losses_of
from eachgrad.compat.backpack._recording import ModuleCall
from eachgrad.compat.backpack.extensions.backprop_extension import Arriving, Values, ready
from eachgrad.compat.backpack.extensions.curvature import Curvature
from eachgrad.compat.backpack.extensions.secondorder.base import (
    SecondOrderBackpropExtension,
    parameters_below,
)
from eachgrad.compat.backpack.extensions.secondorder.hbp.hbp_options import (
    BackpropStrategy,
    ExpectationApproximation,
    LossHessianStrategy,
)
from eachgrad.curvature import Block
from eachgrad.curvature.cuts import find_cuts
from eachgrad.errors import InvalidArgument
from eachgrad.internals import ConvBase

__all__ = ["HBP", "KFAC", "KFLR", "KFRA"]

RESIDUALS: dict[str, Callable[[Tensor], Tensor]] = {
    Curvature.HESSIAN: torch.positive,
    Curvature.PCH_CLIP: torch.relu,
    Curvature.PCH_ABS: torch.abs,
}


class HBP(SecondOrderBackpropExtension):
    """Hessian backpropagation (Dangel, Harmeling and Hennig 2020): the base of the others."""

    def __init__(
        self,
        curv_type: str,
        loss_hessian_strategy: str,
        backprop_strategy: str,
        ea_strategy: str,
        savefield: str = "hbp",
    ) -> None:
        super().__init__(savefield)
        for given, choices in [
            (curv_type, Curvature.CHOICES),
            (loss_hessian_strategy, LossHessianStrategy.CHOICES),
            (backprop_strategy, BackpropStrategy.CHOICES),
            (ea_strategy, ExpectationApproximation.CHOICES),
        ]:
            if given not in choices:
                raise InvalidArgument(f"HBP got the option {given!r}. Use one of {choices}.")
        self._averages = backprop_strategy == BackpropStrategy.BATCH_AVERAGE
        if self._averages != (loss_hessian_strategy == LossHessianStrategy.SUM):
            raise InvalidArgument(
                f"HBP cannot backpropagate {loss_hessian_strategy!r} by {backprop_strategy!r}. "
                "Use 'sum' with 'average', or 'exact' or 'sampling' with 'sqrt'."
            )
        self.curv_type, self.loss_hessian_strategy = curv_type, loss_hessian_strategy
        self.backprop_strategy, self.ea_strategy = backprop_strategy, ea_strategy
        if loss_hessian_strategy == LossHessianStrategy.SAMPLING:
            self._sample(1)

    def get_curv_type(self) -> str:
        return self.curv_type

    def get_loss_hessian_strategy(self) -> str:
        return self.loss_hessian_strategy

    def get_backprop_strategy(self) -> str:
        return self.backprop_strategy

    def get_ea_strategy(self) -> str:
        return self.ea_strategy

    def _compute(self, backward: Backward) -> tuple[Values, Arriving]:
        losses = losses_of(backward, by_sample=True)
        return (self._by_averages if self._averages else self._by_roots)(backward, losses)

    def _sums(self, backward: Backward, losses: list[Loss]) -> FactorSums:
        mean_inputs = self.ea_strategy == ExpectationApproximation.CHEN
        return FactorSums(parameters_below(backward, losses), mean_inputs)

    def _by_roots(self, backward: Backward, losses: list[Loss]) -> tuple[Values, Arriving]:
        if self.curv_type != Curvature.GGN and not all(map(_is_piecewise_linear, losses)):
            raise InvalidArgument(
                f"A square root cannot carry the {self.curv_type!r} curvature of a model that is "
                "not piecewise linear. Use the strategies 'sum' and 'average', or the type 'ggn'."
            )
        roots, arriving = self._roots(backward, losses)
        parts: list[dict[str, Block]] = []
        for root in roots:
            if root.is_altered:
                raise InvalidArgument(
                    "A backpropagate method is not the module's transposed Jacobian, which "
                    "Kronecker factors need. Correct it, or leave it out."
                )
            sums = self._sums(backward, losses)
            for _, pieces in root.passes():
                sums.add(pieces)
            parts.append(sums.blocks())
        blocks = {name: reduce(add, (part[name] for part in parts)) for name in parts[0]}
        return ready({name: listed(block) for name, block in blocks.items()}), arriving

    def _by_averages(self, backward: Backward, losses: list[Loss]) -> tuple[Values, Arriving]:
        links, loss = chain(backward, losses, type(self).__name__), losses[0]
        sums = self._sums(backward, losses)
        sums.add(loss.jacobian.pieces(loss.point.zeros()))  # For the factors of the inputs.
        blocks, custom = sums.blocks(), self._custom_calls(backward)
        own = self._backpropagate(backward, loss.call, None) if loss.call in custom else None
        matrix = summed_hessian(loss) if own is None else own
        factors, arriving = {}, dict[ModuleCall, Tensor]()
        for link in links:
            for name in link.parameters:
                factors[name] = _factors(link, name, matrix, blocks[name])
            if link.call in custom:
                arriving[link.call] = matrix
            if link.input is not None:
                own = (
                    self._backpropagate(backward, link.call, matrix)
                    if link.call in custom
                    else None
                )
                matrix = self._below(backward, link, matrix) if own is None else own
        return ready(factors), arriving.get

    def _below(self, backward: Backward, link: Link, matrix: Tensor) -> Tensor:
        matrix = link.averaged_backward(matrix)
        if self.curv_type != Curvature.GGN and link.input is not None:
            residual = link.residual(*backward.gradients_at([link.output.edge]))
            matrix.diagonal().add_(RESIDUALS[self.curv_type](link.input.rows(residual).sum(0)))
        return matrix


def _is_piecewise_linear(loss: Loss) -> bool:
    plan = loss.jacobian.plan
    return all(loss.point.edge in cuts for cuts in find_cuts(plan.graph, plan.targets).values())


def _factors(link: Link, name: str, matrix: Tensor, block: Block) -> list[Tensor]:
    """For a linear layer or a convolution, ``B`` is the matrix summed over both positions."""
    module, parameter = link.call.module, link.parameters[name]
    if isinstance(module, (nn.Linear, ConvBase)):
        shape = link.call.output_shapes[0][1:]
        dim = len(shape) - 1 if isinstance(module, nn.Linear) else 0
        paired = matrix.reshape(*shape, *shape).movedim((dim, len(shape) + dim), (0, 1))
        summed = paired.reshape(shape[dim], shape[dim], -1).sum(2)
        if parameter is module.bias:
            return [summed]
        if parameter is module.weight and block.kind == "kronecker":
            groups = getattr(module, "groups", 1)
            ones = summed.new_ones(groups, len(summed) // groups, len(summed) // groups)
            return [summed * torch.block_diag(*ones), listed(block)[1]]
    return [link.averaged_block(name, matrix)]


class KFAC(HBP):
    """Sets ``kfac``, with ``B`` from ``mc_samples`` random columns (Martens and Grosse 2015)."""

    def __init__(self, mc_samples: int = 1) -> None:
        strategies = LossHessianStrategy.SAMPLING, BackpropStrategy.SQRT
        super().__init__(Curvature.GGN, *strategies, ExpectationApproximation.BOTEV_MARTENS, "kfac")
        self._sample(mc_samples)


class KFLR(HBP):
    """Sets ``kflr``, with ``B`` from every column (Botev, Ritter and Barber 2017)."""

    def __init__(self) -> None:
        strategies = LossHessianStrategy.EXACT, BackpropStrategy.SQRT
        super().__init__(Curvature.GGN, *strategies, ExpectationApproximation.BOTEV_MARTENS, "kflr")


class KFRA(HBP):
    """Sets ``kfra``, with ``B`` averaged over the batch at every module (Botev et al. 2017)."""

    def __init__(self) -> None:
        strategies = LossHessianStrategy.SUM, BackpropStrategy.BATCH_AVERAGE
        super().__init__(Curvature.GGN, *strategies, ExpectationApproximation.BOTEV_MARTENS, "kfra")
