import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eachgrad.kernels.masking import masked


@given(st.lists(st.tuples(st.floats(width=32), st.floats(width=32), st.booleans())))
def test_every_bit_agrees_with_where(rows):
    table = torch.tensor(rows).view(-1, 3).T
    values, keep = table[:2], table[2].bool()
    expected = torch.where(keep, values, 0)
    before = values.clone(memory_format=torch.contiguous_format)
    found = masked(values, keep)
    assert torch.equal(values.view(torch.int32), before.view(torch.int32))
    for result in (found, masked(before, keep, spare=True)):
        assert torch.equal(result.view(torch.int32), expected.view(torch.int32))


@pytest.mark.parametrize("keep", [False, True])
def test_a_recorded_scalar_keeps_its_gradient(keep):
    value = torch.tensor(2.0, requires_grad=True)
    assert masked(value.detach(), torch.tensor(keep)) == 2 * keep
    assert torch.autograd.grad(masked(value, torch.tensor(keep)), value)[0] == keep
