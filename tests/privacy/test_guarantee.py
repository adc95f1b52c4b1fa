"""The sum's sensitivity, which ε rests on. test_auditing.py tests the noise that covers it."""

import math

import pytest
import torch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from tests.privacy.helpers import trainer_for
from tests.zoo import CASES, N


def noiseless_sum(case, records, **options):
    dataset = TensorDataset(*(column[records] for column in (*case.inputs, case.targets)))
    optimizer = torch.optim.SGD(case.model.parameters(), lr=0.0)
    trainer_for(case, optimizer, dataset, batch_size=len(records), seed=0, **options).step()
    grads = [p.grad.flatten() for p in case.model.parameters() if p.requires_grad]
    return torch.cat(grads).double() * len(records)


@pytest.mark.parametrize("name", CASES)
def test_removing_a_record_moves_the_sum_by_at_most_the_bound(name):
    @seed(name)  # Each case gets other examples. All start from the first value of each list.
    @settings(max_examples=4, phases=[Phase.generate])  # Shrinking would take minutes.
    @given(
        dtype=st.sampled_from([torch.float32, torch.float64]),
        factor=st.sampled_from([math.nan, math.inf, 1.0, 1e3, 1e8, 1e18, 1e30]),
        removed=st.integers(0, N - 1),
        bound=st.floats(1e-4, 1.0),
        sparsity=st.sampled_from([0.7, 0.0]),
        clipping=st.sampled_from(["flat", "per_layer", "automatic"]),
    )
    def holds(**example):
        assert_bounded(CASES[name](), **example)

    holds()


def assert_bounded(case, dtype, factor, removed, bound, sparsity, clipping):
    case.model.to(dtype)
    *case.inputs, case.targets = columns = [
        column.to(dtype) if column.is_floating_point() else column
        for column in (*case.inputs, case.targets)
    ]
    for column in filter(torch.is_floating_point, columns):
        column[removed] *= factor
    options = {"max_norm": bound, "sparsity": sparsity, "clipping": clipping}
    everyone = noiseless_sum(case, list(range(N)), **options)
    the_rest = noiseless_sum(case, [n for n in range(N) if n != removed], **options)
    assert the_rest.norm() > 0
    assert (everyone - the_rest).norm() <= bound * (1 + (1e-4 if dtype == torch.float32 else 1e-9))
