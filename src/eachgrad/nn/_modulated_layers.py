"""Modulated convolutions as modules, with StyleGAN2's affine map and equalised learning rate."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eachgrad.errors import InvalidArgument
from eachgrad.nn._autocast import without_autocast
from eachgrad.nn._checks import check_counts, check_eps, check_floating
from eachgrad.nn._modulated import add_noise, modulated_conv
from eachgrad.nn._resample import Filter, Padding, filter_taps, plan_resampling
from eachgrad.precision import cast


class StyleAffine(nn.Module):
    """The map from a latent ``[N, style_dim]`` to styles ``[N, channels]``, which start near 1."""

    def __init__(self, style_dim: int, channels: int, equalized_lr: bool, **factory: Any) -> None:
        super().__init__()
        self.gain = style_dim**-0.5 if equalized_lr else 1.0
        self.weight = nn.Parameter(torch.empty(channels, style_dim, **factory))
        self.bias = nn.Parameter(torch.empty(channels, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _initialise(self.weight, self.gain)
        nn.init.ones_(self.bias)

    def forward(self, latent: Tensor) -> Tensor:
        # Styles are small, and autocast's rounding of one would shift a whole channel.
        with without_autocast(latent):
            return F.linear(cast(latent, self.weight.dtype) * self.gain, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, {self.weight.shape[0]}"


class ModulatedConv(nn.Module):
    """What the three ranks share."""

    rank: ClassVar[int]
    resample_filter: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        style_dim: int | None = None,
        *,
        demodulate: bool = True,
        up: int = 1,
        down: int = 1,
        padding: Padding = "same",
        resample_filter: Filter = (1, 3, 3, 1),
        flip_weight: bool = True,
        bias: bool = True,
        noise: bool = False,
        equalized_lr: bool = True,
        eps: float = 1e-8,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        place = type(self).__name__
        check_counts(place, in_channels=in_channels, out_channels=out_channels)
        if style_dim is not None:
            check_counts(place, style_dim=style_dim)
        check_eps(place, eps)
        self.kernel_size = _kernel_size(place, kernel_size, self.rank)
        taps = plan_resampling(place, self.kernel_size, up, down, padding, resample_filter).taps
        self.in_channels, self.out_channels, self.style_dim = in_channels, out_channels, style_dim
        self.demodulate, self.flip_weight, self.eps = demodulate, flip_weight, eps
        self.up, self.down, self.padding = up, down, padding
        self.gain = (in_channels * math.prod(self.kernel_size)) ** -0.5 if equalized_lr else 1.0

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        shape = (out_channels, in_channels, *self.kernel_size)
        self.weight = nn.Parameter(torch.empty(shape, **factory))
        self.bias = nn.Parameter(torch.empty(out_channels, **factory)) if bias else None
        self.noise_strength = nn.Parameter(torch.empty((), **factory)) if noise else None
        self.affine = (
            StyleAffine(style_dim, in_channels, equalized_lr, **factory) if style_dim else None
        )
        # The filter as it was given, from which `reset_parameters` fills the buffer.
        self._filter = resample_filter if up > 1 or down > 1 else None
        buffer = None if taps is None or self._filter is None else self.weight.new_empty(taps.shape)
        self.register_buffer("resample_filter", buffer)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _initialise(self.weight, self.gain)
        for parameter in (self.bias, self.noise_strength):
            if parameter is not None:
                nn.init.zeros_(parameter)
        taps = filter_taps(type(self).__name__, self._filter, self.rank)
        if taps is not None and self.resample_filter is not None:
            self.resample_filter.copy_(taps.detach())

    def styles(self, style: Tensor) -> Tensor:
        """The ``[N, in]`` styles that the convolution gets. They carry the weight's gain."""
        check_floating(type(self).__name__, style=style)
        width = self.style_dim or self.in_channels
        if style.ndim != 2 or style.shape[1] != width:
            raise InvalidArgument(
                f"{type(self).__name__}: style must be [N, {width}], not {list(style.shape)}. "
                "Its width is the layer's style_dim, or in_channels if that is None."
            )
        styles: Tensor = style if self.affine is None else self.affine(style)
        return styles * self.gain

    def forward(self, x: Tensor, style: Tensor, noise: Tensor | None = None) -> Tensor:
        output = modulated_conv(
            x,
            self.weight,
            self.styles(style),
            demodulate=self.demodulate,
            up=self.up,
            down=self.down,
            padding=self.padding,
            resample_filter=self.resample_filter,
            flip_weight=self.flip_weight,
            eps=self.eps,
        )
        if self.noise_strength is not None:
            if noise is None:
                noise = torch.randn_like(output[:, :1])
            noise = noise * self.noise_strength
        if noise is not None:
            output = add_noise(output, noise)
        if self.bias is not None:
            output = output + cast(self.bias, output.dtype).reshape(-1, *[1] * self.rank)
        return output

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"demodulate={self.demodulate}, up={self.up}, down={self.down}, "
            f"padding={self.padding!r}, bias={self.bias is not None}, "
            f"noise={self.noise_strength is not None}"
        )


class ModulatedConv1d(ModulatedConv):
    """`ModulatedConv2d` for ``[N, in, length]``."""

    rank = 1


class ModulatedConv2d(ModulatedConv):
    """``layer(x, style, noise=None)`` is modulated_conv(x, weight, affine(style)) + noise + bias.

    Args:
        style_dim: the width of ``style``, which a learned affine map takes to ``in_channels``.
            With None there is no map, and ``style`` is ``[N, in_channels]``.
        bias: whether to learn a bias for each output channel.
        noise: whether to learn ``noise_strength``, which starts at 0 and scales the noise. Such a
            layer draws ``[N, 1, *size]`` normal noise whenever it is given none.
        equalized_lr: store weights at deviation 1 and divide by sqrt(fan-in) in each call, so
            that Adam moves all layers at one pace. With False they are stored already divided.

    The other arguments are those of `eachgrad.nn.functional.modulated_conv`.

    >>> layer = ModulatedConv2d(8, 4, 3, style_dim=16, up=2)
    >>> layer(torch.randn(2, 8, 5, 5), torch.randn(2, 16)).shape
    torch.Size([2, 4, 10, 10])
    """

    rank = 2


class ModulatedConv3d(ModulatedConv):
    """`ModulatedConv2d` for ``[N, in, depth, height, width]``."""

    rank = 3


def _initialise(weight: Tensor, gain: float) -> None:
    """Draw so that ``weight * gain`` has variance 1 / fan-in."""
    nn.init.normal_(weight, std=weight.shape[1:].numel() ** -0.5 / gain)


def _kernel_size(place: str, size: int | Sequence[int], rank: int) -> tuple[int, ...]:
    sizes = tuple(size) if isinstance(size, Sequence) else (size,) * rank
    if len(sizes) != rank:
        raise InvalidArgument(f"{place}: kernel_size must be one integer or {rank}, not {size!r}.")
    for length in sizes:
        check_counts(place, kernel_size=length)
    return sizes
