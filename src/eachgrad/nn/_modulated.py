"""StyleGAN2's modulated convolution (Karras et al. 2020), without per-sample weights.

Scaling a weight's input channels is scaling the input, and scaling its output channels is scaling
the output, so one convolution with the shared weight serves the whole batch.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from eachgrad.errors import InvalidArgument
from eachgrad.nn._autocast import convolution_dtype, without_autocast
from eachgrad.nn._checks import check_eps, check_floating
from eachgrad.nn._resample import (
    Filter,
    Padding,
    Resampling,
    plan_resampling,
    resampled_conv,
)
from eachgrad.precision import cast, wide_dtype, widened

# In float16, styles and weights smaller than this are scaled up as if they had this size.
_SMALLEST_SCALE = 1e-4


def modulated_conv(
    x: Tensor,
    weight: Tensor,
    styles: Tensor,
    *,
    demodulate: bool = True,
    up: int = 1,
    down: int = 1,
    padding: Padding = 0,
    resample_filter: Filter = None,
    flip_weight: bool = True,
    noise: Tensor | None = None,
    eps: float = 1e-8,
) -> Tensor:
    """Convolve sample n with ``weight[o, i] × styles[n, i] × demodulation_coefficients[n, o]``.

    Args:
        x: ``[N, in, *size]``, with one to three spatial dimensions. The result has its dtype, or
            autocast's; the other tensors are cast to match.
        weight: ``[out, in, *kernel]``.
        styles: ``[N, in]``.
        demodulate: False leaves the coefficients out, as toRGB layers do.
        up: the up-sampling factor, applied before the convolution.
        down: the down-sampling factor, applied after it.
        padding: zeros around the up-sampled image. An integer, ``"same"``, one integer for each
            dimension as for ``F.conv2d``, or two as for ``F.pad``. A negative one crops.
        resample_filter: the low-pass filter for resampling. A tensor is used as it is, a vector
            along each dimension. Plain numbers, such as ``(1, 3, 3, 1)``, are scaled to sum to 1.
        flip_weight: True correlates, as ``F.conv2d`` does. False convolves.
        noise: added to the result, to whose shape it must broadcast.
        eps: added under the coefficients' square root.

    >>> x, weight, styles = torch.randn(2, 3, 8, 8), torch.randn(5, 3, 3, 3), torch.randn(2, 3)
    >>> modulated_conv(x, weight, styles, up=2, padding=1, resample_filter=(1, 3, 3, 1)).shape
    torch.Size([2, 5, 16, 16])
    """
    place = "modulated_conv"
    _check_modulation(place, weight, styles, eps)
    plan = plan_resampling(place, weight.shape[2:], up, down, padding, resample_filter, flip_weight)
    _check_input(x, weight, styles, plan)
    output, scale = styled_conv(x, weight, styles, plan, demodulate)
    if demodulate:
        coefficients = inverse_root(squared_weight_norms(weight, styles), eps)
        scale = coefficients if scale is None else scale * coefficients
    if scale is not None:
        output = scale_channels(output, scale)
    return output if noise is None else add_noise(output, noise)


def demodulation_coefficients(weight: Tensor, styles: Tensor, eps: float = 1e-8) -> Tensor:
    """Return 1 / sqrt(Σ (weight[o, i, k] × styles[n, i])² + eps), summed over i and k.

    They are ``[N, out]``, computed and returned in float32 or wider, under autocast too.

    >>> demodulation_coefficients(torch.ones(1, 2, 1, 1), torch.tensor([[3.0, 4.0]]))
    tensor([[0.2000]])
    """
    _check_modulation("demodulation_coefficients", weight, styles, eps)
    return inverse_root(squared_weight_norms(weight, styles), eps)


def squared_weight_norms(weight: Tensor, styles: Tensor) -> Tensor:
    """The modulated weights' squared norms, ``[N, out]``. They add up over slices of ``in``."""
    dtype = wide_dtype(torch.promote_types(weight.dtype, styles.dtype))
    weight, styles = cast(weight, dtype), cast(styles, dtype)
    with without_autocast(styles):
        return F.linear(styles.square(), weight.square().flatten(2).sum(2))


def inverse_root(squares: Tensor, eps: float) -> Tensor:
    # ONNX's optimiser takes a tiny scalar for zero and drops it, but keeps a vector.
    return (squares + squares.new_full((1,), eps)).rsqrt()


def styled_conv(
    x: Tensor, weight: Tensor, styles: Tensor, plan: Resampling, demodulated: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the convolution of x × styles, and any factor, ``[N, out or 1]``, that it still lacks.

    float16 spans only 6e-8 to 65504, so there large styles are brought down to unit size first.
    Where demodulation will cancel their size, so are small ones and the weight; elsewhere a small
    factor would make the gradient underflow. The factor undoes this exactly, so it is a constant.
    """
    dtype = convolution_dtype(x)
    factor = None
    if dtype == torch.float16:
        styles = widened(styles)
        factor = styles.detach().abs().amax(1, keepdim=True)
        factor = factor.clamp(min=_SMALLEST_SCALE if demodulated else 1.0)
        styles = styles / factor
        if demodulated:
            weight = widened(weight)
            lengths = weight.detach().flatten(1).square().sum(1).sqrt().clamp(min=_SMALLEST_SCALE)
            weight = weight / lengths.reshape(-1, *[1] * (weight.ndim - 1))
            factor = factor * lengths
    return resampled_conv(cast(scale_channels(x, styles), dtype), cast(weight, dtype), plan), factor


def scale_channels(x: Tensor, scale: Tensor) -> Tensor:
    """Multiply ``[N, C, *size]`` by ``[N, C]``, keeping x's dtype."""
    # float16 might hold neither the scale nor its gradient, which is a sum over all positions.
    scale = cast(scale, torch.float32 if x.dtype == torch.float16 else x.dtype)
    return cast(x * scale[(..., *[None] * (x.ndim - 2))], x.dtype)


def add_noise(output: Tensor, noise: Tensor) -> Tensor:
    check_floating("modulated_conv", noise=noise)
    sizes = zip(reversed(noise.shape), reversed(output.shape), strict=False)
    if noise.ndim > output.ndim or any(own != full and own != 1 for own, full in sizes):
        raise InvalidArgument(
            f"modulated_conv: noise {list(noise.shape)} does not broadcast to the output "
            f"{list(output.shape)}. The usual shape is {[len(output), 1, *output.shape[2:]]}."
        )
    return output + cast(noise, output.dtype)


def _check_modulation(place: str, weight: Tensor, styles: Tensor, eps: float) -> None:
    check_floating(place, weight=weight, styles=styles)
    check_eps(place, eps)
    if not 3 <= weight.ndim <= 5 or weight.numel() == 0:
        raise InvalidArgument(
            f"{place}: weight must be [out, in, *kernel], with one to three kernel dimensions "
            f"and none empty, not {list(weight.shape)}."
        )
    if styles.ndim != 2 or styles.shape[1] != weight.shape[1]:
        raise InvalidArgument(
            f"{place}: styles must be [N, {weight.shape[1]}], one for each input channel of weight "
            f"{list(weight.shape)}, not {list(styles.shape)}."
        )


def _check_input(x: Tensor, weight: Tensor, styles: Tensor, plan: Resampling) -> None:
    check_floating("modulated_conv", x=x)
    if x.ndim != weight.ndim or x.shape[1] != weight.shape[1]:
        raise InvalidArgument(
            f"modulated_conv: x must be [N, {weight.shape[1]}] and {weight.ndim - 2} spatial "
            f"dimensions to match weight {list(weight.shape)}, not {list(x.shape)}."
        )
    if styles.shape[0] != x.shape[0]:
        raise InvalidArgument(
            f"modulated_conv: x has {x.shape[0]} samples and styles has {styles.shape[0]}. "
            "Give one row of styles for each sample; styles.expand(N, -1) repeats one."
        )
    # While tracing, comparing sizes would narrow the range that a dynamic one may take.
    if not torch.compiler.is_compiling() and min(*x.shape[2:], *plan.output_size(x.shape[2:])) < 1:
        raise InvalidArgument(
            f"modulated_conv: x {list(x.shape)} is too small for weight {list(weight.shape)} with "
            f"up={plan.up} and down={plan.down}. Use a larger input or more padding."
        )
