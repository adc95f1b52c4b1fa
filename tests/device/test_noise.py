"""ChaCha20 against `cryptography`, and the noise and masks that a device makes from it."""

import math

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from scipy import stats

import eachgrad as eg
from eachgrad.kernels.noise import random_masks
from eachgrad.privacy.mechanism.keystream import Key, Purpose
from eachgrad.privacy.mechanism.noise import noisy_mean

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from eachgrad.kernels.cuda import noise  # noqa: E402
from eachgrad.kernels.cuda.noise import box_muller, cipher_words  # noqa: E402

KEY = bytes(range(100, 132))
either_kernel = pytest.mark.parametrize("kind", ["tuned", "twin"])


@triton.jit
def store_words(state, out, first):
    a, b, c, d = cipher_words(state, first + tl.arange(0, 4).to(tl.int64))
    at = 4 * tl.arange(0, 16)
    tl.store(out + at, tl.reshape(a, (16,)).to(tl.int64))
    tl.store(out + at + 1, tl.reshape(b, (16,)).to(tl.int64))
    tl.store(out + at + 2, tl.reshape(c, (16,)).to(tl.int64))
    tl.store(out + at + 3, tl.reshape(d, (16,)).to(tl.int64))


@triton.jit
def store_pairs(words, out, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    high, low = tl.load(words + at).to(tl.uint32), tl.load(words + COUNT + at).to(tl.uint32)
    pairs = box_muller(high, low, tl.load(words + 2 * COUNT + at).to(tl.uint32))
    tl.store(out + tl.arange(0, 2 * COUNT), tl.reshape(pairs, (2 * COUNT,)))


def words_of(key, blocks, first=0):
    cipher = Cipher(algorithms.ChaCha20(key, first.to_bytes(16, "little")), None).encryptor()
    return np.frombuffer(cipher.update(bytes(64 * blocks)), "<u4").astype(np.int64)


def textbook(high, low, turn):
    """Box-Muller in float64, with each cosine beside its sine."""
    whole = (high % 2**31) * 2**31 + low % 2**31
    near_one = np.log1p(-((2**62 - 1 - whole) + 0.5) / 2**62)
    radius = np.sqrt(-2 * np.where(whole > 2**61, near_one, np.log((whole + 0.5) / 2**62)))
    angle = 2 * np.pi * (turn + 0.5) / 2**32
    return torch.from_numpy(np.stack([np.cos(angle), np.sin(angle)], 1) * radius[:, None]).flatten()


def stream(step=0):
    return Key.create(0).stream(Purpose.NOISE, step)


@pytest.mark.parametrize("key", [bytes(32), KEY, b"\xff" * 32])
@pytest.mark.parametrize("first", [0, 2**31 - 2, 2**32 + 5])
def test_every_word_of_the_cipher_is_cryptographys(key, first, device):
    out = torch.zeros(64, dtype=torch.int64, device=device)
    store_words[(1,)](noise.cipher_state(key, out.device), out, first)
    assert out.tolist() == words_of(key, 4, first).tolist()
    if not any(key) and not first:  # RFC 8439, A.1, the first test vector.
        assert out[:2].tolist() == [0xADE0B876, 0x903DF1A0]


def test_the_transform_keeps_its_digits_from_the_smallest_noise_to_the_largest(device):
    words = words_of(KEY, 48).reshape(3, 256).copy()
    words[0, :62] = [2**31 - 1 >> n for n in range(31)] + [2**31 - (1 << n) for n in range(31)]
    words[:2, 62], words[:2, 63], words[:2, 64] = 0, 2**32 - 1, (2**30, 0)
    out = torch.zeros(512, device=device)
    store_pairs[(1,)](torch.from_numpy(words).to(device), out, 256)
    expected = textbook(*words).view(256, 2)
    errors = (out.cpu().view(256, 2) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 1e-6
    assert expected[62].norm() == pytest.approx(math.sqrt(126 * math.log(2)))


@either_kernel
@pytest.mark.parametrize("sizes", [[1], [1023, 1025, 7], [20_000]], ids=str)
def test_noise_matches_float64_and_lands_on_the_grid(kind, sizes, device):
    whole, keep = torch.randn(sum(sizes) + 9), torch.rand(sizes[0]) < 0.5
    expected, first = whole.double(), 0
    for number, part in enumerate(expected[:-9].split(sizes)):
        blocks = 128 * math.ceil(len(part) / 1024)
        gaussian = textbook(*words_of(KEY, blocks, first).reshape(-1, 4).T[:3])
        part.add_(gaussian[: len(part)], alpha=3).mul_(0.25 * keep if number == 0 else 0.25)
        first += blocks
    whole, keeps = whole.to(device), [keep.to(device)] + [None] * (len(sizes) - 1)
    getattr(noise.add_noise, kind)(whole[:-9].split(sizes), keeps, KEY, 3.0, 0.25)
    grid = 2.0**-11 / 4
    torch.testing.assert_close(whole.cpu().double(), expected, atol=0.52 * grid, rtol=0)
    assert not (whole[:-9] % grid).any()
    assert not whole[whole == 0].signbit().any()


@either_kernel
@pytest.mark.parametrize("least", [0, 1 << 30, 3 << 30, 2**32 - 1])
def test_a_mask_compares_each_word(kind, least, device):
    masks = [torch.empty(shape, dtype=torch.bool, device=device) for shape in [(3, 700), (), (5,)]]
    getattr(noise.fill_masks, kind)(masks, KEY, least)
    flags = torch.from_numpy(words_of(KEY, 512) >= least)
    for mask, start in zip(masks, [0, 4096, 6144], strict=True):
        assert torch.equal(mask.cpu().flatten(), flags[start : start + mask.numel()])


def test_noise_is_normal_and_never_repeats(device):
    parameters = {name: torch.empty(10_001, device=device) for name in "ab"}
    same_step = stream()
    draws = [
        noisy_mean({}, parameters, source, deviation=6.0, divisor=6.0)
        for source in (same_step, same_step, stream(1))
    ]
    series = torch.cat([part for draw in draws for part in draw.values()]).cpu().double()
    assert stats.kstest(series, "norm").pvalue > 0.01
    correlations = torch.fft.irfft(torch.fft.rfft(series).abs().square()) / len(series)
    assert correlations[1:].abs().max() < 6 / math.sqrt(len(series))


def test_ranks_with_and_without_triton_draw_the_same(device):
    shapes = {"a": (40, 50), "empty": (0,), "one": ()}
    parameters = {name: torch.empty(shape, device=device) for name, shape in shapes.items()}
    parameters["a"] = parameters["a"].T
    parameters["wide"] = torch.empty(9, dtype=torch.float64, device=device)

    def draw():
        masks = random_masks(list(parameters.values()), 0.25, stream(1))
        keep = dict(zip(parameters, masks, strict=True))
        return keep, noisy_mean({}, parameters, stream(), deviation=1.0, divisor=1.0, keep=keep)

    keep, grads = draw()
    assert keep["a"].float().mean().item() == pytest.approx(0.75, abs=0.04)
    assert torch.equal(grads["a"] != 0, keep["a"] & (grads["a"] != 0))
    assert grads["a"].stride() == parameters["a"].stride()
    with eg.tuned_kernels(False):
        torch.testing.assert_close(draw(), (keep, grads), atol=2.0**-12, rtol=0)
