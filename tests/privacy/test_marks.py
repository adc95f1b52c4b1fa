"""Marks against their definition: an element depends on a record if changing it moves it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from eachgrad.privacy.flow import marks as mk
from eachgrad.privacy.flow.log import Batch, PassLog
from eachgrad.privacy.flow.shadows import StorageEntry
from eachgrad.privacy.flow.trail import Trail
from tests.privacy.dependence import compare_with_definition, dense_marks

ORDER = torch.tensor([2, 0, 1])
IDS = torch.tensor([[1, 1, 2], [0, 2, 1], [2, 2, 0]])
MASK = torch.tensor([[1, 0, 1], [0, 1, 1], [1, 1, 0]]).bool()
WEIGHT = torch.linspace(-1, 2, 9).double().view(3, 3)
LSTM = torch.nn.LSTM(3, 3)


def changed(x, change):
    copy = x.clone()
    change(copy)
    return copy


# Every size is 3, so that no size says where the records are. Each gets a [3, 3, 3] tensor.
EXACT = {
    "transposed_copy": lambda x: x.permute(2, 0, 1).contiguous().view(9, 3).sin(),
    "sum": lambda x: x.sum(1),
    "softmax": lambda x: x.softmax(2),
    "matmul": lambda x: x @ WEIGHT,
    "batched_product": lambda x: x @ x.mT,
    "cat": lambda x: torch.cat([x, WEIGHT[None], x[1:]]),
    "stack": lambda x: torch.stack([x[0], WEIGHT, x[2]], 1),
    "flip": lambda x: x.flip(0, 2),
    "roll": lambda x: x.roll(1, 1),
    "roll_flat": lambda x: x.roll(4),
    "repeat": lambda x: x.repeat(2, 1, 2, 1),
    "index": lambda x: x[ORDER],
    "index_apart": lambda x: x[ORDER, :, ORDER.flip(0)],
    "index_mask": lambda x: x[:, MASK],
    "index_select": lambda x: x.index_select(1, ORDER),
    "gather": lambda x: x.gather(1, IDS[None].expand(3, 3, 3)),
    "masked_select": lambda x: x.masked_select(MASK),
    "masked_scatter": lambda x: WEIGHT.masked_scatter(MASK, x[1]),
    "embedding": lambda x: F.embedding(IDS, x[0]),
    "index_add": lambda x: torch.zeros_like(x).index_add(0, IDS[0], x),
    "index_copy": lambda x: x.index_copy(1, ORDER, x),
    "index_put": lambda x: changed(x, lambda y: y.index_put_((ORDER[:1],), x[1])),
    "scatter_add": lambda x: torch.zeros_like(WEIGHT).scatter_add(0, IDS, x[0] + x[:, 0] * 0),
    "write_to_a_view": lambda x: changed(x, lambda y: y[1:, :2].copy_(x[:2, 1:])),
    "write_to_a_strided_view": lambda x: changed(x, lambda y: y.diagonal().mul_(x[0])),
    "erased_row": lambda x: changed(x, lambda y: y[1].zero_()),
    "complex_view": lambda x: torch.view_as_real(torch.fft.fft(x, dim=1) * (1 + 2j)).flatten(2),
    "layer_norm": lambda x: F.layer_norm(x, (3,)),
    "instance_norm": F.instance_norm,
    "group_norm": lambda x: F.group_norm(x, 1),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "convolution": lambda x: F.conv1d(x, WEIGHT[:, :, None]),
    "modulated": lambda x: F.conv1d(x.reshape(1, 9, 3), x.reshape(9, 3, 1), groups=3),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3),
    "cross_entropy": lambda x: F.cross_entropy(x, IDS, reduction="none"),
    "lstm": lambda x: LSTM(x.float())[1][0],
    "no_rule": lambda x: torch.linalg.inv(x + 9 * torch.eye(3)),
    "no_rule_in_place": lambda x: x.clone().renorm_(2, 0, 0.1),
}


@pytest.mark.parametrize("dim", range(3))
@pytest.mark.parametrize("name", EXACT)
def test_marks_are_the_records_that_move_an_element(name, dim):
    missed, imagined = compare_with_definition(EXACT[name], torch.randn(3, 3, 3).double(), dim)
    assert (missed, imagined) == (0, 0)


def test_an_operator_without_a_rule_that_mixes_loses_no_record():
    missed, _ = compare_with_definition(lambda x: torch.cdist(x, x), torch.randn(3, 3).double(), 0)
    assert missed == 0


def test_an_operator_without_a_rule_is_measured_once_for_all_batch_sizes():
    calls, trail = [], Trail()

    @torch.library.custom_op("eachgrad_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(len(x))
        return x.cumsum(1).T.contiguous()

    for records in (3, 40):
        batch, x = Batch(records), torch.randn(records, 40)
        trail.mark(x, mk.of_rows(records, 1, 0, 2), StorageEntry(batch, is_guess=False))
        with trail.following(batch, PassLog()):
            y = counted(x)
        assert np.array_equal(trail.read(y).marks, mk.of_rows(records, 1, 1, 2))
    assert calls.count(40) == 1 < calls.count(3)


VIEWS = [
    lambda x: x.movedim(0, -1),
    lambda x: x[..., 1:] if x.shape[-1] > 1 else x,
    lambda x: x[::2],
    lambda x: x[-1] if x.ndim > 1 else x,
    lambda x: x.flatten() if x.is_contiguous() else x,
    lambda x: x.view(2, -1) if x.is_contiguous() and x.numel() % 2 == 0 else x,
    lambda x: x.unsqueeze(0),
]
CHAINS = st.lists(st.sampled_from(VIEWS), max_size=4)


@given(
    shape=st.lists(st.integers(1, 4), min_size=1, max_size=4),
    writes=st.lists(st.tuples(CHAINS, st.integers(0, 9)), min_size=1, max_size=4),
    reads=st.lists(CHAINS, min_size=3, max_size=3),
)
def test_views_share_marks_as_they_share_values(shape, writes, reads):
    """The tensor's values are its marks, so that torch's own views are the oracle."""

    def viewed(chain):
        view = tensor
        for step in chain:
            view = step(view)
        return view

    tensor, trail, batch = torch.zeros(shape, dtype=torch.int64), Trail(), Batch(99)
    for number, (chain, dim) in enumerate(writes):
        view = viewed(chain)
        dim %= view.ndim
        marks = mk.along(mk.of_records(np.arange(view.shape[dim]) + 9 * number), dim, view.ndim)
        view.copy_(torch.from_numpy(marks))
        trail.mark(view, marks, StorageEntry(batch, is_guess=False))
    for view in map(viewed, reads):
        assert np.array_equal(dense_marks(trail, view), view.numpy())


def test_a_view_in_a_wider_dtype_joins_the_records_in_its_bytes():
    trail, bytes_ = Trail(), torch.zeros(2, 4, dtype=torch.uint8)
    trail.mark(bytes_, mk.of_rows(2, 2, 1, 2), StorageEntry(Batch(2), is_guess=False))
    assert mk.mixed(dense_marks(trail, bytes_.view(torch.int32))).all()
    assert not mk.any_mixed(dense_marks(trail, bytes_.view(torch.int16)))
