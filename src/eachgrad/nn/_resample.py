"""Convolution between an up-sampling and a down-sampling, as StyleGAN2 defines it.

Along each spatial dimension, the definition is:

1. put ``up − 1`` zeros after every value, and multiply by ``up``;
2. pad with zeros by `Resampling.margins` (a negative margin crops);
3. if ``up > 1``, convolve with the filter;
4. correlate with the weight;
5. if ``down > 1``, convolve with the filter and keep every ``down``-th value, from the first.

Steps 3 to 5 commute, which lets a transposed or strided convolution skip the zeros and the values
that would be dropped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eachgrad.arguments import is_integer
from eachgrad.errors import InvalidArgument
from eachgrad.nn._checks import check_counts
from eachgrad.nn._eager import is_plain_eager
from eachgrad.precision import cast
from eachgrad.rules import SHARED, sample_dims

Padding = int | str | Sequence[int]
Filter = Tensor | Sequence[float] | None
Margins = tuple[tuple[int, int], ...]  # (before, after) for each spatial dimension

_CONVOLVE: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_CONVOLVE_TRANSPOSED: dict[int, Callable[..., Tensor]] = {
    1: F.conv_transpose1d,
    2: F.conv_transpose2d,
    3: F.conv_transpose3d,
}


@dataclass(frozen=True)
class Resampling:
    """The geometry of one resampled convolution."""

    up: int
    down: int
    taps: Tensor | None  # the filter, with one dimension for each spatial one
    margins: Margins  # around the up-sampled image, the filter's share included
    spans: tuple[int, ...]  # how many up-sampled values one output value reads
    correlates: bool  # if not, step 4 convolves

    def output_size(self, size: Sequence[int]) -> list[int]:
        return [
            (length * self.up + before + after - span) // self.down + 1
            for length, (before, after), span in zip(size, self.margins, self.spans, strict=True)
        ]


def plan_resampling(
    place: str,
    kernel: Sequence[int],
    up: int,
    down: int,
    padding: Padding,
    resample_filter: Filter,
    correlates: bool = True,
) -> Resampling:
    """Check the arguments, and work out the margins that centre the filter."""
    check_counts(place, up=up, down=down)
    taps = filter_taps(place, resample_filter, len(kernel))
    widths = [1] * len(kernel) if taps is None else taps.shape
    margins, spans = [], []
    for (before, after), span, width in zip(
        _padding_pairs(place, padding, kernel), kernel, widths, strict=True
    ):
        if up > 1:
            before, after = before + (width + up - 1) // 2, after + (width - up) // 2
            span = span + width - 1
        if down > 1:
            before, after = before + (width - down + 1) // 2, after + (width - down) // 2
            span = span + width - 1
        margins.append((before, after))
        spans.append(span)
    return Resampling(up, down, taps, tuple(margins), tuple(spans), bool(correlates))


def filter_taps(place: str, resample_filter: Filter, rank: int) -> Tensor | None:
    """Return the filter with ``rank`` dimensions. A vector applies along each of them.

    A tensor is used as it is. A list of numbers is scaled to a sum of 1.
    """
    if resample_filter is None:
        return None
    if isinstance(resample_filter, Tensor):
        line = resample_filter
    elif _has_nonzero_sum(resample_filter):
        total = sum(resample_filter)
        line = torch.tensor([tap / total for tap in resample_filter], dtype=torch.float64)
    else:
        raise InvalidArgument(
            f"{place}: resample_filter must be a tensor, or numbers whose sum is finite and not "
            f"zero, such as (1, 3, 3, 1), not {resample_filter!r}."
        )
    if line.ndim not in (1, rank) or line.numel() == 0:
        raise InvalidArgument(
            f"{place}: resample_filter must be a vector of taps or have {rank} dimensions, "
            f"and not be empty, but its shape is {list(line.shape)}."
        )
    taps = line
    while taps.ndim < rank:
        taps = taps[..., None] * line
    return taps


def resampled_conv(x: Tensor, weight: Tensor, plan: Resampling) -> Tensor:
    """Apply ``[out, in, *kernel]`` to ``[N, in, *size]``, resampling as ``plan`` says."""
    up, down, taps, margins = plan.up, plan.down, plan.taps, plan.margins
    if plan.correlates == (up > 1):  # a transposed convolution convolves; the other correlates
        weight = flipped(weight)
    if up > 1:
        return _upsampled_conv(x, weight, plan)
    if down == 1 or taps is None:
        return _correlate(x, weight, margins, stride=down)
    if weight.shape[2:].numel() == 1:
        return _correlate(_smooth(x, taps, margins, stride=down), weight)
    return _correlate(_smooth(x, taps, margins), weight, stride=down)


def flipped(weight: Tensor) -> Tensor:
    return weight.flip(list(range(2, weight.ndim)))


def _upsampled_conv(x: Tensor, weight: Tensor, plan: Resampling) -> Tensor:
    up, down, taps, kernel = plan.up, plan.down, plan.taps, weight.shape[2:]
    rank = len(kernel)
    gain: int = up**rank
    x = _CONVOLVE_TRANSPOSED[rank](x, weight.transpose(0, 1), stride=up)
    # That padded each side by the kernel's size less one, and put no zeros after the last value.
    margins = tuple(
        (before - (size - 1), after - (size - up))
        for (before, after), size in zip(plan.margins, kernel, strict=True)
    )
    if taps is None:
        return _pad(x, margins)[(slice(None),) * 2 + (slice(None, None, down),) * rank] * gain
    x = _smooth(x, taps * gain, margins)
    return x if down == 1 else _smooth(x, taps, stride=down)


def _smooth(x: Tensor, taps: Tensor, margins: Margins = (), stride: int = 1) -> Tensor:
    """Convolve each channel with the filter."""
    channels = x.shape[1]
    taps = cast(taps, x.dtype)
    if taps.device != x.device:
        taps = taps.to(x.device)
    weight = flipped(taps[None, None]).expand(channels, 1, *taps.shape)
    if x.requires_grad and not weight.requires_grad and is_plain_eager(x, weight):
        arguments = x, weight, margins or ((0, 0),) * taps.ndim, stride
        output: Tensor = FixedFilter.apply(*arguments)  # type: ignore[no-untyped-call]
        return output
    return _correlate(x, weight, margins, stride, groups=channels)


class FixedFilter(torch.autograd.Function):
    """A depthwise correlation whose weight needs no gradient.

    PyTorch's own keeps x, and its second derivative works out the weight's gradient regardless, one
    channel at a time. Here the backward pass is just another convolution.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, margins: Margins, stride: int) -> Tensor:
        ctx.weight, ctx.margins, ctx.stride, ctx.size = weight, margins, stride, x.shape[2:]
        return _correlate(x, weight, margins, stride, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, stride, channels = ctx.weight, ctx.stride, len(ctx.weight)
        if stride == 1:
            pairs = zip(ctx.margins, weight.shape[2:], strict=True)
            margins = tuple(
                (span - 1 - before, span - 1 - after) for (before, after), span in pairs
            )
            return _correlate(grad, flipped(weight), margins, groups=channels), None, None, None
        spread = _CONVOLVE_TRANSPOSED[grad.ndim - 2](grad, weight, stride=stride, groups=channels)
        sizes = zip(ctx.margins, ctx.size, spread.shape[2:], strict=True)
        margins = tuple((-before, before + size - reach) for (before, _), size, reach in sizes)
        return _pad(spread, margins), None, None, None


@sample_dims(FixedFilter)
def _sample_dims(ctx: Any, dim: int) -> tuple[int, str] | None:
    return (0, SHARED) if dim == 0 else None


def _correlate(
    x: Tensor, weight: Tensor, margins: Margins = (), stride: int = 1, groups: int = 1
) -> Tensor:
    """The convolution itself pads by what both sides share, which saves a copy."""
    shared = [max(min(pair), 0) for pair in margins]
    rest = tuple(
        (before - s, after - s) for (before, after), s in zip(margins, shared, strict=True)
    )
    return _CONVOLVE[x.ndim - 2](_pad(x, rest), weight, None, stride, shared or 0, 1, groups)


def _pad(x: Tensor, margins: Margins) -> Tensor:
    """Pad with zeros and then crop, so that a crop may reach into the other side's padding."""
    added = [max(side, 0) for pair in reversed(margins) for side in pair]
    if any(added):
        x = F.pad(x, added)
    if any(side < 0 for pair in margins for side in pair):
        x = x[(..., *[slice(max(-before, 0), min(after, 0) or None) for before, after in margins])]
    return x


def _padding_pairs(place: str, padding: Padding, kernel: Sequence[int]) -> Margins:
    rank = len(kernel)
    if isinstance(padding, str):
        if padding == "same":
            return tuple(((size - 1) // 2, size // 2) for size in kernel)
    else:
        sides: list[Any] = list(padding) if isinstance(padding, Sequence) else [padding] * rank
        if all(is_integer(side) for side in sides):
            if len(sides) == rank:
                return tuple((side, side) for side in sides)
            if len(sides) == 2 * rank:
                return tuple(zip(sides[-2::-2], sides[::-2], strict=True))
    raise InvalidArgument(
        f"{place}: padding must be an integer, 'same', {rank} integers as for F.conv{rank}d, "
        f"or {2 * rank} as for F.pad, not {padding!r}."
    )


def _has_nonzero_sum(taps: object) -> bool:
    return (
        isinstance(taps, Sequence)
        and all(isinstance(tap, float) or is_integer(tap) for tap in taps)
        and 0 < abs(sum(taps)) < float("inf")
    )
