"""The per-sample gradients of a normalisation's scale and shift, in one pass over x and g.

The arguments may be narrow. The results are float32 or wider.
"""

from torch import Tensor

from eachgrad.kernels import cuda
from eachgrad.kernels.cpu import normalisation as host
from eachgrad.kernels.stock import normalisation as stock
from eachgrad.precision import widened


def channel_sums(x: Tensor, g: Tensor, mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return Σ g (x − mean) scale and Σ g over positions, each of shape [samples, channels].

    x and g are [samples, channels, *size]. `mean` and `scale` are [samples, groups of channels].
    """
    return _sums("channel_sums", x, g, mean, scale)


def layer_sums(x: Tensor, g: Tensor, mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The same for x and g of [samples, positions, channels], with one statistic per position."""
    return _sums("layer_sums", x, g, mean, scale)


def _sums(job: str, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    if cuda.suits(*tensors):
        kernels = cuda.kernels("normalisation")
    else:
        tensors = tuple(map(widened, tensors))
        kernels = host if host.suits(*tensors) else stock
    sums: tuple[Tensor, Tensor] = getattr(kernels, job)(*tensors)
    return sums
