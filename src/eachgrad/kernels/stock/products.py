"""Matrix products with wide results, and weights that select zero."""

import torch
from torch import Tensor

from eachgrad.kernels.devices import is_host
from eachgrad.kernels.switch import is_traced


def wide_product(first: Tensor, second: Tensor) -> Tensor:
    """`first @ second` for equal batch shapes. Narrow factors give unrounded float32 sums."""
    if first.itemsize >= 4:
        return first @ second
    if first.is_cpu or first.numel() == 0 or second.numel() == 0:  # torch has no such kernel.
        return first.float() @ second.float()
    if first.dim() == 2:
        return torch.mm(first, second, out_dtype=torch.float32)
    products = torch.bmm(first.flatten(0, -3), second.flatten(0, -3), out_dtype=torch.float32)
    return products.view(*first.shape[:-1], second.shape[-1])


def per_sample_view(values: Tensor, like: Tensor) -> Tensor:
    """`values`, of shape [N], shaped to broadcast against `like`, of shape [N, ...]."""
    return values.view(-1, *[1] * (like.dim() - 1))


def weighted(values: Tensor, weights: Tensor) -> Tensor:
    """Each sample's values times its weight, in a fresh tensor. Zero gives zero, even for NaN."""
    products = values * per_sample_view(weights, values)
    if _has_no_zero(weights):
        return products
    return products.masked_fill_(per_sample_view(weights == 0, values), 0)


def without_weightless(weights: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors with zeros for each sample of weight zero, since 0 × NaN is NaN."""
    if _has_no_zero(weights):
        return tensors
    return tuple(t.masked_fill(per_sample_view(weights == 0, t), 0) for t in tensors)


def _has_no_zero(weights: Tensor) -> bool:
    """False unless looking is free. A compiler fuses the selection into the product anyway."""
    return is_host(weights.device) and not is_traced() and bool(weights.all())
