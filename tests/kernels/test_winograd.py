import itertools
import math
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from eachgrad.kernels import convolution, tuned_kernels
from eachgrad.kernels.cpu.winograd import launch
from eachgrad.kernels.switch import forced_lanes
from tests.kernels.oracle import (
    assert_near,
    channels_last,
    check_every_quantity,
    convolve,
    one_at_a_time,
    problem,
)

LAYOUTS = [
    torch.Tensor.contiguous,
    channels_last,
    lambda t: torch.cat([t, t * torch.nan], 1)[:, : t.shape[1]],  # as behind a concatenation
    lambda t: torch.cat([t, t * torch.nan], -1)[..., : t.shape[-1]],
    lambda t: channels_last(torch.cat([t, t * torch.nan], 1))[:, : t.shape[1]],
    lambda t: t.mT.contiguous().mT,
    lambda t: t[:1].expand_as(t),
]


@contextmanager
def always_winograd(threads=1, tiles=32):
    """Take the tuned path at any size, on scratch memory full of NaN between two guard zones."""
    buffers = []

    def scratch(values):
        buffers.append(torch.full((values + 2048,), torch.nan))
        return buffers[-1][1024:-1024]

    with (
        mock.patch.multiple(launch, _LEAST_FILLED=0, _FEW_TILES=tiles, _MANY_TILES=2 * tiles),
        mock.patch.object(launch, "_RUN", 16),
        mock.patch.object(launch, "scratch", scratch),
        mock.patch.object(launch, "_MOST_ENERGY", 1e12),  # so that no stock kernel hides a fault
        mock.patch.object(convolution, "_gram_is_cheaper", return_value=False),
        mock.patch.object(torch, "get_num_threads", return_value=threads),
        mock.patch("eachgrad.kernels.cpu.threads._openmp_parallel", return_value=None),
    ):
        yield
    assert buffers
    assert all(b[:1024].isnan().all() and b[-1024:].isnan().all() for b in buffers)


def check_input_grads(x, g, geometry):
    weight, exact = torch.randn(geometry.weight_shape), x.double().requires_grad_()
    (expected,) = torch.autograd.grad(convolve(exact, weight.double(), geometry), exact, g.double())
    assert_near(convolution.tuned_input_grads(x, g, weight, geometry), expected)


def check_outputs(x, g, geometry):
    weight = torch.randn(geometry.weight_shape)
    expected = convolve(x.double(), weight.double(), geometry)
    assert_near(convolution.outputs(x, weight, geometry, g.stride(1) == 1), expected)


@st.composite
def problems(draw):
    depth = draw(st.sampled_from([(), (), (1,), (2,), (3,)]))
    kernel = (*depth, 3, 3)
    padding = [draw(st.integers(0, 4 if i >= len(depth) else 2)) for i in range(len(kernel))]
    extra = [*(draw(st.integers(0, 2)) for _ in depth), draw(st.integers(0, 13))]
    extra.append(draw(st.integers(0, 17) | st.integers(60, 75)))
    size = [max(1, k - 2 * p) + more for k, p, more in zip(kernel, padding, extra, strict=True)]
    widths = [draw(st.integers(1, 40) | st.sampled_from([16, 32])) for _ in range(2)]
    x, g, geometry = problem(draw(st.integers(1, 5)), *widths, size, kernel, padding=padding)
    return draw(st.sampled_from(LAYOUTS))(x), draw(st.sampled_from(LAYOUTS))(g), geometry


@pytest.mark.parametrize("lanes", [4, 8, 16])
@settings(max_examples=40)
@given(case=problems(), threads=st.sampled_from([1, 2, 3, 8]), tiles=st.sampled_from([1, 5, 32]))
def test_agrees_with_float64_at_every_vector_width(lanes, case, threads, tiles):
    with forced_lanes(lanes), always_winograd(threads, tiles):
        check_every_quantity(*case)
        check_input_grads(*case)
        check_outputs(*case)


@pytest.mark.parametrize("shape", [(2, 16, 16, (256, 256)), (3, 256, 192, (4, 4))])
def test_long_sums_stay_accurate_on_inputs_with_a_mean(shape):
    x, g, geometry = problem(*shape)
    check_every_quantity(x.relu() + 1, g, geometry)
    check_input_grads(x, g, geometry)
    check_outputs(x, g, geometry)


@pytest.mark.parametrize("size", [(6, 6), (20, 20)])
@pytest.mark.parametrize("height", [1e1, 1e2, 3e2, 1e3, 1e4, 1e8, 1e25])
def test_a_huge_pixel_that_meets_only_zeros_leaves_no_large_error(size, height):
    """As before a saturated activation. An error here would also escape the clipping bound."""
    for row, column in itertools.product(range(1, 5), repeat=2):
        x, g, geometry = problem(3, 32, 32, size)
        x[1, :, row, column] *= height
        g[1, :, row - 1 : row + 2, column - 1 : column + 2] = 0
        exact, weights = one_at_a_time(x, g, geometry), torch.tensor([0.0, 0.3, 0.0])
        pairs = [
            (convolution.weight_grads(x, g, geometry)[1], exact[1]),
            (convolution.weighted_sum(x, g, geometry, weights), 0.3 * exact[1]),
            (convolution.sum_of_squares(x, g, geometry), exact.square().sum(0)),
            (convolution.squared_norms(x, g, geometry, exact[0] < 9e9)[1], exact[1].square().sum()),
        ]
        for actual, expected in pairs:
            assert (actual - expected).norm() < 3e-5 * expected.norm()


def test_x_may_be_larger_than_the_output_reads():
    x, g, geometry = problem(2, 16, 16, (11, 11))
    with always_winograd():
        check_every_quantity(x, g[..., :9, :6], geometry)


@pytest.mark.parametrize("size", [(4, 4), (30, 30)])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_value_stays_in_its_sample(size, poison):
    x, g, geometry = problem(3, 17, 9, size)
    weight = torch.randn(geometry.weight_shape)

    def results():
        return (
            convolution.weight_grads(x, g, geometry),
            convolution.squared_norms(x, g, geometry),
            convolution.tuned_input_grads(x, g, weight, geometry),
        )

    with always_winograd():
        clean = results()
        x[1, :, 0, 0] = g[1, :, -1, -1] = poison
        for before, after in zip(clean, results(), strict=True):
            assert torch.equal(before[::2], after[::2])
            assert not after[1].isfinite().all()


def test_the_input_gradient_keeps_the_memory_format():
    x, g, geometry = problem(2, 16, 16, (8, 8))
    weight = torch.randn(geometry.weight_shape)
    for image in (x, channels_last(x)):
        assert convolution.tuned_input_grads(image, g, weight, geometry).stride() == image.stride()


def test_the_switch_and_other_cases_use_stock_kernels():
    x, g, geometry = problem(2, 16, 16, (16, 16))

    def description(geometry=geometry, dtype=torch.float32, device="cpu"):
        return convolution.describe(x.to(device, dtype), g.to(device, dtype), geometry)

    assert "Winograd" in description()
    assert "Winograd" not in description(dtype=torch.float64) + description(device="meta")
    for setting in ("stride", "dilation", "groups"):
        assert "Winograd" not in description(problem(1, 16, 16, (8, 8), **{setting: 2})[2])
    with tuned_kernels(False), mock.patch.object(launch, "scratch", side_effect=AssertionError):
        assert "Winograd" not in description()
        assert convolution.tuned_input_grads(x, g, torch.ones(16, 16, 3, 3), geometry) is None
        assert_near(convolution.weight_grads(x, g, geometry), one_at_a_time(x, g, geometry))


@pytest.mark.parametrize("threads", [1, 3])
def test_every_grid_of_tiles_near_one_chunk_fits_its_memory(threads):
    """Pieces are padded, so 63 tiles, as of 28 x 36 pixels, can take the room of more than 64."""
    grids = itertools.product([1, 2, 3], range(1, 23), range(1, 23))
    with always_winograd(threads):
        for samples, rows, columns in (grid for grid in grids if 48 < math.prod(grid) <= 68):
            x, g, geometry = problem(samples, 16, 16, (4 * rows, 4 * columns))
            check_input_grads(x, g, geometry)
            check_outputs(x, g, geometry)
