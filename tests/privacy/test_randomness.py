"""The key stream, and the noise and batches that are made from it."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from eachgrad.kernels import tuned_kernels
from eachgrad.kernels.cpu.jobs import run_each
from eachgrad.kernels.cpu.noise import add_gaussian, words_needed
from eachgrad.kernels.switch import forced_lanes
from eachgrad.privacy.mechanism.keystream import Key, Purpose
from eachgrad.privacy.mechanism.noise import noisy_mean


def stream(step=0):
    return Key.create(0).stream(Purpose.NOISE, step)


def box_muller(words, count):
    """The transform as the textbook has it, in float64."""
    high, low = (words.reshape(3, -1)[:2] % 2**31).astype(np.float64)
    radius = np.sqrt(-2 * np.log((high * 2**31 + low + 0.5) / 2**62))
    angle = 2 * np.pi * (words.reshape(3, -1)[2] + 0.5) / 2**32
    noise = np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])
    return torch.from_numpy(noise[:count])


def test_the_stream_is_aes_in_counter_mode():
    """AES-128 of the blocks 0 and 1 under the zero key, as in GCM's first test case."""
    words = Key(bytes(16)).stream(Purpose.NOISE, 0).words(8)
    expected = "66e94bd4ef8a2c3b884cfa59ca342b2e58e2fccefa7e3061367f1d57a4e7455a"
    assert words.tobytes().hex() == expected


def test_a_cipher_that_is_used_again_gives_each_part_its_own_words():
    source = stream()
    for number, count in [(3, 5), (0, 1001), (3, 8)]:
        words = source.fill_from_part(number, np.empty(count, np.uint32))
        assert np.array_equal(words, stream().part(number).words(count))


def test_streams_share_no_block():
    key = Key.create(0)
    words = [key.stream(purpose, step).words(4096) for purpose in Purpose for step in range(3)]
    words += [key.stream(Purpose.NOISE, 0).part(number).words(4096) for number in range(3)]
    words.append(key.stream(Purpose.NOISE, 256).words(600_000))
    halves = np.concatenate(words).view(np.uint64)
    assert len(np.unique(halves)) == len(halves)


@pytest.mark.parametrize("lanes", [4, 8, 16])
@given(count=st.integers(1, 400) | st.just(40_001), masked=st.booleans())
def test_the_kernel_and_its_twin_match_the_textbook(lanes, count, masked):
    words, values = stream(count).words(words_needed(count)), torch.randn(count + 20)
    keep = torch.rand(count) < 0.5 if masked else None
    expected = values.double()
    expected[:count] = (values[:count] + 3 * box_muller(words, count)) / 4 * (keep if masked else 1)
    grid = 2.0**-11 / 4
    for tuned in (True, False):
        result = values.clone()
        with tuned_kernels(tuned), forced_lanes(lanes):
            add_gaussian(result[:count], words, 3.0, 0.25, keep)
        torch.testing.assert_close(result.double(), expected, atol=0.52 * grid, rtol=0)
        assert not (result[:count] % grid).any()
        assert torch.equal(result[count:], values[count:])


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize(("word", "radius"), [(0, math.sqrt(126 * math.log(2))), (2**32 - 1, 0)])
def test_the_extreme_words_give_finite_noise_of_up_to_nine_deviations(tuned, word, radius):
    values = torch.zeros(128)
    with tuned_kernels(tuned):
        add_gaussian(values, np.full(words_needed(128), word, np.uint32), 1.0, 1.0, None)
    assert math.hypot(values[0], values[64]) == pytest.approx(radius, abs=2.0**-12)


def test_mismatched_buffers_never_reach_the_kernel():
    with pytest.raises(ValueError, match="do not match"):
        add_gaussian(torch.zeros(129), stream().words(words_needed(128)), 1.0, 1.0, None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_noise_is_normal_and_uncorrelated(dtype):
    parameters = {name: torch.empty(300_001, dtype=dtype) for name in "ab"}
    grads = noisy_mean({}, parameters, stream(), deviation=6.0, divisor=6.0)
    noise = torch.cat(list(grads.values())).double()[:600_000]
    assert stats.kstest(noise, "norm").pvalue > 0.01
    assert (noise.abs() > 3.5).sum() == pytest.approx(2 * stats.norm.sf(3.5) * len(noise), rel=0.2)
    for series in (noise, (noise.square() - 1) / math.sqrt(2)):
        correlations = torch.fft.irfft(torch.fft.rfft(series).abs().square()) / len(series)
        assert correlations[1:].abs().max() < 6 / math.sqrt(len(series))


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_threads_and_kernels_do_not_change_the_noise(two_threads):
    parameters = {"large": torch.empty(3, 300_000), "empty": torch.empty(0), "one": torch.empty(())}
    keep = {"large": torch.rand(300_000, 3).T < 0.5}

    def draw():
        return noisy_mean({}, parameters, stream(), deviation=1.0, divisor=1.0, keep=keep)

    threaded = draw()
    assert not threaded["large"][~keep["large"]].any()
    assert threaded["large"][keep["large"]].std() == pytest.approx(1, abs=0.01)
    torch.set_num_threads(1)
    torch.testing.assert_close(draw(), threaded, atol=0, rtol=0)
    with tuned_kernels(False):
        torch.testing.assert_close(draw(), threaded, atol=2.0**-12, rtol=0)


def test_a_failure_on_any_thread_stops_the_release(two_threads):
    def job(number):
        if number == 5:
            raise MemoryError

    with pytest.raises(MemoryError):
        run_each(job, 9, threaded=True)


every_kernel = pytest.mark.parametrize(
    ("dtype", "tuned"), [(torch.float32, True), (torch.float32, False), (torch.float64, False)]
)


def noised(values, words, deviation, tuned):
    result = values.clone()
    with tuned_kernels(tuned):
        add_gaussian(result, words, deviation, 1.0, None)
    return result


@every_kernel
@pytest.mark.parametrize("deviation", [1e-37, 1e-20, 0.7, 1.0, 1e30])
def test_sums_of_any_size_land_on_the_grid(dtype, tuned, deviation):
    grid, words = 2.0 ** math.floor(math.log2(deviation / 4096)), stream().words(words_needed(9000))
    values = (torch.randn(9000) * torch.logspace(-44, 37, 9000)).to(dtype)
    result = noised(values, words, deviation, tuned).double()
    expected = values.double() + deviation * box_muller(words, 9000)
    torch.testing.assert_close(result, expected, atol=0.52 * grid, rtol=2 * torch.finfo(dtype).eps)
    assert not result.fmod(grid).any()
    assert result.fmod(2 * grid).any()


@every_kernel
@pytest.mark.parametrize("deviation", [5e-324, 1e-44, 1e37])
def test_the_most_extreme_deviations_do_not_overflow(dtype, tuned, deviation):
    values, words = torch.tensor([0, 1, -1e38], dtype=dtype), stream().words(words_needed(3))
    expected = values.double() + deviation * box_muller(words, 3)
    result = noised(values, words, deviation, tuned).double()
    torch.testing.assert_close(result, expected, atol=1e-44 + deviation / 4096, rtol=1e-6)


@every_kernel
def test_the_smallest_noise_is_much_finer_than_the_grid(dtype, tuned):
    """Uniforms within 1e-6 of 1, on sums that lie anywhere between two grid points."""
    words = stream().words(words_needed(8192))
    words[:4096] |= np.uint32(2**32 - 1) << np.arange(4096, dtype=np.uint32) % 12
    values = (torch.rand(8192, dtype=dtype) - 0.5) / 4096
    result = noised(values, words, 1.0, tuned)
    assert (result - values - box_muller(words, 8192)).abs().max() < 0.5001 / 4096
    zeros = result[result == 0]
    assert len(zeros) > 1000
    assert not zeros.signbit().any()


@pytest.mark.parametrize("rate", [0.03, 0.5, 0.97])
def test_records_are_taken_independently_at_the_rate(rate):
    source, taken = stream(), np.zeros((3000, 30))
    for row in taken:
        indices = source.poisson_sample(30, rate)
        assert (indices.diff() > 0).all()
        row[indices.numpy()] = 1
    assert np.abs(taken.mean(0) - rate).max() < 4 * math.sqrt(rate * (1 - rate) / 3000)
    assert np.abs(np.corrcoef(taken.T) - np.eye(30)).max() < 0.11


def test_large_batches_from_huge_datasets_reach_the_end():
    source = stream()
    batches = [source.poisson_sample(10**12, 1e-8) for _ in range(40)]
    assert np.std([len(batch) for batch in batches]) == pytest.approx(100, rel=0.3)
    assert min(batch[-1] for batch in batches) > 0.999e12
