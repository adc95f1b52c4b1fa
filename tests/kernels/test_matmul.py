from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from eachgrad.kernels import matmul, outer, tuned_kernels
from eachgrad.kernels.cpu import matmul as host
from eachgrad.kernels.switch import forced_lanes
from tests.kernels.oracle import assert_near

LAYOUTS = [
    torch.Tensor.contiguous,
    lambda t: t.T.contiguous().T,
    lambda t: torch.cat([t, t * torch.nan], 1)[:, : t.shape[1]],
    lambda t: torch.cat([t, t * torch.nan]).T.contiguous().T[: len(t)],
    lambda t: torch.stack([t, t * torch.nan], -1)[..., 0],
    lambda t: t[:1].expand_as(t),
    lambda t: t[:, :1].expand_as(t),
]
SIDES = st.sampled_from([1, 5, 6, 16, 49, 64, 100, 256, 257, 530])


@contextmanager
def always_tuned(threads=1):
    """On any processor and at any size, with scratch memory full of NaN between two guard zones."""
    buffers = []

    def scratch(values):
        buffers.append(torch.full((values + 2048,), torch.nan))
        return buffers[-1][1024:-1024]

    with (
        forced_lanes(16),
        mock.patch.multiple(host, _LEAST_SIDE=1, _LEAST_WORK=1, scratch=scratch),
        mock.patch.object(host, "is_faster", return_value=True),
        mock.patch.object(torch, "get_num_threads", return_value=threads),
        mock.patch("eachgrad.kernels.cpu.threads._openmp_parallel", return_value=None),
    ):
        yield
    assert buffers
    assert all(b[:1024].isnan().all() and b[-1024:].isnan().all() for b in buffers)


@settings(max_examples=120)
@given(
    st.tuples(SIDES, SIDES, SIDES),
    st.tuples(st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS)),
    st.booleans(),
    st.sampled_from([1, 2, 3, 4, 12]),
)
@example((530, 530, 530), (LAYOUTS[1], LAYOUTS[1]), True, 4)
def test_a_product_agrees_with_float64(sizes, layouts, has_bias, threads):
    first, second = layouts[0](torch.randn(sizes[:2])), layouts[1](torch.randn(sizes[1:]))
    bias = torch.randn(sizes[2], 2)[:, 0] if has_bias else None
    expected = first.double() @ second.double() + (bias.double() if has_bias else 0)
    with always_tuned(threads):
        assert_near(matmul.product(first, second, bias), expected, 1e-5)
    with tuned_kernels(False):
        assert_near(matmul.product(first, second, bias), expected, 1e-5)


def test_a_row_does_not_depend_on_the_other_rows_or_the_threads():
    first, second = torch.randn(70, 300), torch.randn(90, 300).T
    with always_tuned():
        alone = matmul.product(first[40:41], second, None)
    first[39], first[41] = torch.nan, torch.inf
    with always_tuned(3):
        together = matmul.product(first, second, None)
    assert torch.equal(together[40:41], alone)
    assert together.isfinite().all(1).sum() == 68


@pytest.mark.parametrize("positions", [1, 37])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_weighted_sum_leaves_out_a_weightless_sample(positions, is_transposed):
    left, right, weights = (
        torch.randn(9, positions, 50),
        torch.randn(9, positions, 70),
        torch.rand(9),
    )
    right = right.permute(2, 0, 1).contiguous().permute(1, 2, 0) if is_transposed else right
    weights[4] = 0
    each = left.double().mT @ right.double()
    with always_tuned(2):
        assert_near(outer.weighted_sum(left, right, None), each.sum(0), 1e-5)
        left[4] = right[4] = torch.nan
        expected = torch.tensordot(weights.double(), each, 1)
        assert_near(outer.weighted_sum(left, right, weights), expected, 1e-5)


def test_the_sums_kernel_is_named():
    left, right = torch.randn(9, 2, 50), torch.randn(9, 2, 70)
    with always_tuned():
        outer.weighted_sum(left, right, None)
        assert outer.describe(left, right).endswith(", tuned product sum")
        with tuned_kernels(False):
            assert "tuned" not in outer.describe(left, right)
