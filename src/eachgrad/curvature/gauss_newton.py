"""The generalised Gauss-Newton matrix (Schraudolph 2002)."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor

from eachgrad.arguments import count
from eachgrad.curvature.blocks import Block
from eachgrad.curvature.columns import Columns
from eachgrad.curvature.criteria import Criterion, loss_root
from eachgrad.curvature.half import magnitude
from eachgrad.curvature.jacobian import Jacobian, Pieces
from eachgrad.curvature.kronecker import APPROXIMATIONS, FULL_UP_TO, BlockSums
from eachgrad.curvature.matrix import SymmetricMatrix
from eachgrad.curvature.point import Point
from eachgrad.curvature.sums import Squares, counted, stacked
from eachgrad.errors import InvalidArgument
from eachgrad.gradients import arguments
from eachgrad.gradients.arguments import Parameters
from eachgrad.gradients.result import exact_arithmetic


class GGN(SymmetricMatrix):
    """``G = Σ J[n]ᵀ H[n] J[n]``, as ``ggn`` returns it. It keeps the outputs' graph alive.

    ``J[n]`` is the Jacobian of sample n's outputs, and ``H[n]`` the Hessian of the criterion by
    them, with the criterion's reduction. Results are in float32 or wider.
    """

    def __init__(self, jacobian: Jacobian, columns: Columns, progress: bool = False) -> None:
        super().__init__(jacobian.parameters, jacobian.plan.graph, jacobian.device)
        self._jacobian, self._columns, self._progress = jacobian, columns, progress

    def diagonal(self, per_sample: bool = False) -> dict[str, Tensor]:
        """Return ``{name: diag G}`` in each parameter's shape, or each sample's term: [N, *shape].

        Each column of the square root goes through the model, several at a time in a small one.
        """
        with exact_arithmetic(self._device):
            squares = Squares(self._parameters, self._jacobian.point.count, per_sample)
            for _, pieces in self._passes(*self._columns.fewest()):
                squares.add(pieces)
        return squares.totals

    def sqrt(self) -> dict[str, Tensor]:
        """Return ``{name: [columns, N, *shape]}``; its outer products add up to ``G``.

        There is a column for each value of a sample's outputs, or ``mc_samples`` of them.
        """
        with exact_arithmetic(self._device):
            total, columns = self._columns.every()
            passes = self._passes(total, columns)
            return stacked(self._parameters, passes, total, self._jacobian.point.count)

    def kronecker(
        self, approximation: Literal["expand", "reduce"] = "expand", *, full_up_to: int = FULL_UP_TO
    ) -> dict[str, Block]:
        """Return each parameter's block on the diagonal of ``G``.

        The weight of a linear layer or a convolution gets two Kronecker factors (Martens and Grosse
        2015). Any other parameter gets its exact block if it has at most ``full_up_to`` values, and
        its exact diagonal otherwise.

        Args:
            approximation: how to treat a weight's positions (Eschenhagen et al. 2023). "expand"
                takes each for a sample of its own, and "reduce" pools them first.
            full_up_to: the size of the largest exact block.
        """
        if approximation not in APPROXIMATIONS:
            raise InvalidArgument(f"approximation is {approximation!r}. Use 'expand' or 'reduce'.")
        count("full_up_to", full_up_to, least=0)
        full = [name for name, p in self._parameters.items() if p.numel() <= full_up_to]
        layouts = self._jacobian.plan.ownership.layouts.values()
        ragged = any(layout.owners is not None for layout in layouts)
        with exact_arithmetic(self._device):
            sums = BlockSums(self._parameters, APPROXIMATIONS[approximation], full, ragged)
            for _, pieces in self._passes(*self._columns.fewest()):
                sums.add(pieces)
            return sums.blocks()

    def _passes(self, total: int, stacks: Iterable[Tensor]) -> Iterator[tuple[int, Pieces]]:
        passes = self._jacobian.passes(stacks)
        return counted(passes, total) if self._progress else passes

    def _product(self, directions: Sequence[Tensor]) -> Sequence[Tensor]:
        jacobian = self._jacobian
        if jacobian.forward is not None:
            cotangent = self._columns.outer_times(jacobian.forward(directions))
            if not self._is_half:
                return jacobian.backward(cotangent)
            size = magnitude([cotangent])  # The engine adds up in float32, as autograd does not.
            return [grad * size for grad in jacobian.per_sample(cotangent / size).sum().values()]
        # Without J v, go column by column: G v = Σ g ⟨g, v⟩.
        by_name = dict(zip(self._parameters, directions, strict=True))
        totals = [torch.zeros_like(direction) for direction in directions]
        for grads in map(jacobian.per_sample, chain.from_iterable(self._columns.fewest()[1])):
            for total, term in zip(totals, grads.sum(grads.dot(by_name)).values(), strict=True):
                total += term
        return totals


def ggn(
    outputs: Tensor,
    targets: Any,
    criterion: Criterion,
    model: Parameters,
    *,
    mc_samples: int | None = None,
    generator: torch.Generator | None = None,
    progress: bool = False,
) -> GGN:
    """Return the generalised Gauss-Newton matrix of ``criterion(outputs, targets)``.

    Nothing is written to ``.grad``, and the graph is kept for a later ``backward``.

    Args:
        outputs: the model's outputs with their graph, with the samples on dimension 0.
        targets: the criterion's second argument.
        criterion: a loss that is convex in the outputs, and a sum over samples. If it returns
            several values, they are added up.
        model: a module, or a ``{name: tensor}`` mapping.
        mc_samples: None for the exact matrix, or how many random columns estimate it. They are
            drawn once, so that every method describes the same matrix.
        generator: gives the seed of those columns. By default, torch's global one does.
        progress: show a bar while the columns go through.

    >>> model = torch.nn.Linear(2, 1, bias=False)
    >>> outputs = model(torch.tensor([[3.0, 4.0], [1.0, 0.0]]))
    >>> ggn(outputs, torch.zeros(2, 1), torch.nn.MSELoss(), model).diagonal()
    {'weight': tensor([[10., 16.]])}
    """
    _check_outputs(outputs)
    parameters, point = arguments.trainable_parameters(model), Point.of(outputs)
    with exact_arithmetic(outputs.device):
        root = loss_root(outputs, targets, criterion, None)
        jacobian = Jacobian(point, parameters)
        return GGN(jacobian, Columns(root, point, mc_samples, generator), progress)


def _check_outputs(outputs: Any) -> None:
    if not isinstance(outputs, Tensor):
        raise InvalidArgument(
            f"outputs is a {type(outputs).__name__}. Pass the one tensor that the criterion takes, "
            "such as the logits."
        )
    if outputs.dim() == 0 or outputs.numel() == 0 or not outputs.is_floating_point():
        raise InvalidArgument(
            f"outputs has shape {list(outputs.shape)} and dtype {outputs.dtype}. Pass the model's "
            "real outputs, not the loss, with at least one sample on dimension 0."
        )
    if not outputs.requires_grad:
        raise InvalidArgument(
            "outputs has no autograd graph. Run the model outside torch.no_grad(), and do not "
            "detach its outputs."
        )
