"""A device's noise and masks, from the `cryptography` package's ChaCha20 on the host.

The tensors take the cipher's blocks in turn, each a whole number of runs. A block of 16 words gives
16 flags, or 8 values of noise: each four words give a pair, and the last of the four is not used.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eachgrad.kernels.stock import noise

RUN_BLOCKS = 128
_CHUNK = 1 << 22  # Values at a time: a whole number of runs.


def add_noise(
    totals: Sequence[Tensor],
    keeps: Sequence[Tensor | None],
    key: bytes,
    deviation: float,
    scale: float,
) -> Sequence[Tensor]:
    """As `noise.release`, in place."""
    cipher = _cipher(key)
    for total, keep in zip(totals, keeps, strict=True):
        for part, words in _words(cipher, total.numel(), 8):
            rows = torch.from_numpy(words.view(np.int32)).to(total.device).view(-1, 4).T
            pairs = noise.gaussian(rows[:3], total.dtype).T.flatten()
            mask = None if keep is None else keep.view(-1)[part]
            noise.release(total.view(-1)[part], pairs, deviation, scale, mask)
    return totals


def fill_masks(masks: Sequence[Tensor], key: bytes, least: int) -> Sequence[Tensor]:
    """Each flag says whether its word is at least `least`."""
    cipher = _cipher(key)
    for mask in masks:
        for part, words in _words(cipher, mask.numel(), 16):
            flags = mask.view(-1)[part]
            flags.copy_(torch.from_numpy(words[: len(flags)] >= np.uint32(least)))
    return masks


def _cipher(key: bytes) -> Any:
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms  # An optional extra.

    return Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor()


def _words(cipher: Any, count: int, per_block: int) -> Iterator[tuple[slice, NDArray[np.uint32]]]:
    for start in range(0, count, _CHUNK):
        runs = math.ceil(min(_CHUNK, count - start) / (per_block * RUN_BLOCKS))
        words = np.empty(runs * RUN_BLOCKS * 16, np.uint32)
        cipher.update_into(bytes(words.nbytes), words.data.cast("B"))  # Zeros give the key stream.
        yield slice(start, start + _CHUNK), words
