"""Secret noise and masks, made on the device that uses them.

The host reads the key stream itself. For a device, the stream gives a fresh ChaCha20 key.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from eachgrad.kernels import cuda
from eachgrad.kernels.cpu import noise as host
from eachgrad.kernels.cpu.noise import KeyStream
from eachgrad.kernels.devices import alike, is_host
from eachgrad.kernels.stock import chacha


def add_noise(
    totals: Sequence[Tensor],
    keeps: Sequence[Tensor | None],
    stream: KeyStream,
    deviation: float,
    scale: float,
) -> None:
    """In place, `total = keep × round(total + deviation × N(0, 1)) × scale`.

    The totals are contiguous, and float32 or wider. `stock.noise` explains the rounding.
    """
    for places in alike(totals):
        own = [totals[n] for n in places if totals[n].numel()]
        kept = [keeps[n] for n in places if totals[n].numel()]
        if any(k is not None and k.shape != t.shape for k, t in zip(kept, own, strict=True)):
            raise ValueError("The values and their masks do not match.")
        masks = [None if keep is None else keep.to(own[0].device).contiguous() for keep in kept]
        if not own or is_host(own[0].device):
            host.add_noise(own, masks, stream, deviation, scale)
        elif cuda.suits(*own):
            from eachgrad.kernels.cuda import noise as tuned

            tuned.add_noise(own, masks, _key(stream), deviation, scale)
        else:
            chacha.add_noise(own, masks, _key(stream), deviation, scale)


def random_masks(likes: Sequence[Tensor], dropped: float, stream: KeyStream) -> list[Tensor]:
    """Booleans of each tensor's shape and device. Each is False with probability `dropped`."""
    least = int(dropped * 2**32)
    masks = [torch.empty(like.shape, dtype=torch.bool, device=like.device) for like in likes]
    for places in alike(masks):
        own = [masks[n] for n in places if masks[n].numel()]
        if not own or is_host(own[0].device):
            for mask in own:
                flags = stream.words(mask.numel()) >= np.uint32(least)
                mask.view(-1).copy_(torch.from_numpy(flags))
        elif cuda.suits(*own):
            from eachgrad.kernels.cuda import noise as tuned

            tuned.fill_masks(own, _key(stream), least)
        else:
            chacha.fill_masks(own, _key(stream), least)
    return masks


def _key(stream: KeyStream) -> bytes:
    (part,) = stream.take_parts(1)
    return stream.fill_from_part(part, np.empty(8, np.uint32)).tobytes()
