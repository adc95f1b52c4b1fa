"""The mechanism's randomness: AES in counter mode, which torch's generators have no part in."""

import hashlib
import math
import os
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eachgrad.errors import EachgradError
from eachgrad.privacy import dependencies

KEY_BYTES = 16
_ZEROS = memoryview(bytes(1 << 20))  # Encrypting zeros gives the key stream itself.


class Purpose(IntEnum):
    NOISE = 0
    BATCH = 1
    MASK = 2
    CHECK = 3
    MODEL = 4  # In a seeded run, seeds for dropout.
    DATA = 5  # In a seeded run, seeds for the dataset's transforms.
    GROUPS = 6
    TALLY = 7


class Stream:
    """Random bytes, read in order."""

    def __init__(self, key: bytes, counter: bytes) -> None:
        self._key, self._counter = key, counter
        self._parts_taken = 0
        self._idle: list[Any] = []  # Ciphers that parts have used. Making one takes time.

    @cached_property
    def _cipher(self) -> Any:
        ciphers = dependencies.module(dependencies.CIPHERS)
        algorithm, mode = ciphers.algorithms.AES(self._key), ciphers.modes.CTR(self._counter)
        return ciphers.Cipher(algorithm, mode).encryptor()

    def take_parts(self, count: int) -> range:
        """The numbers of the next unused parts, so that a second caller never repeats the first."""
        self._parts_taken += count
        return range(self._parts_taken - count, self._parts_taken)

    def part(self, number: int) -> "Stream":
        """One of many streams of 64 GiB each, for work that threads take in any order."""
        return Stream(self._key, self._counter[:8] + (number + 1).to_bytes(4) + bytes(4))

    def fill_from_part(self, number: int, words: NDArray[np.uint32]) -> NDArray[np.uint32]:
        """As ``part(number).fill(words)``. Threads may call it at the same time."""
        part = self.part(number)
        with suppress(IndexError):
            part._cipher = self._idle.pop()
            part._cipher.reset_nonce(part._counter)
        part.fill(words)
        self._idle.append(part._cipher)
        return words

    def fill(self, words: NDArray[np.uint32]) -> NDArray[np.uint32]:
        """Overwrite a contiguous, flat array."""
        target = words.data.cast("B")
        for start in range(0, len(target), len(_ZEROS)):
            piece = target[start : start + len(_ZEROS)]
            self._cipher.update_into(_ZEROS[: len(piece)], piece)
        return words

    def words(self, count: int) -> NDArray[np.uint32]:
        return self.fill(np.empty(count, np.uint32))

    def seed(self) -> int:
        return int(self.words(1)[0])

    def poisson_sample(self, size: int, rate: float) -> Tensor:
        """Take each of ``range(size)`` independently with probability ``rate``, in rising order.

        The gaps between the chosen are geometric, so the cost follows the batch, not ``size``.
        """
        if rate == 1:
            return torch.arange(size)
        runs, last = [], -1.0
        while last < size:
            bits = self.words(2 * math.ceil(size * rate + 16)).view(np.uint64) >> 11
            uniform = (bits + 1) * 2.0**-53
            runs.append(last + np.cumsum(np.floor(np.log(uniform) / math.log1p(-rate)) + 1))
            last = runs[-1][-1]
        chosen = np.concatenate(runs)
        return torch.from_numpy(chosen[chosen < size].astype(np.int64))


class Key:
    """A secret that gives an independent stream for every purpose and step.

    The counter block is the purpose (1 byte), the step (7) and the position (8), so no two streams
    overlap, and a step's draws do not depend on what was drawn before.
    """

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    @classmethod
    def create(
        cls, seed: int | str | None = None, source: Callable[[int], bytes] | None = None
    ) -> Self:
        """Derive the secret from ``seed``, or take it from ``source`` or the operating system."""
        if seed is None:
            return cls((source or os.urandom)(KEY_BYTES))
        return cls(hashlib.sha256(f"eachgrad seed {seed}".encode()).digest()[:KEY_BYTES])

    def stream(self, purpose: Purpose, step: int) -> Stream:
        return Stream(self._secret, bytes([purpose]) + step.to_bytes(7) + bytes(8))

    def __reduce__(self) -> NoReturn:
        raise EachgradError(
            "The noise key cannot be copied or pickled: whoever has it can remove the noise. "
            "Save a checkpoint instead, which leaves the key out."
        )
