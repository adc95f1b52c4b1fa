"""The two facts that ε rests on: the sum's sensitivity, and the noise that covers it."""

import math

import pytest
import torch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from scipy.stats import beta
from torch.utils.data import TensorDataset

from eachgrad.kernels.cpu import noise
from tests.privacy.helpers import linear_trainer, trainer_for
from tests.zoo import CASES, N

DELTA = 1e-5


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


def audit():
    """Return a 99% lower bound on ε, from the released gradients alone, and the reported ε.

    Each canary is a record whose gradient, far above the bound, lies along a coordinate of its own.
    As many other coordinates have no canary. A guess that a coordinate has one is then a test
    between neighbouring datasets, and (ε, δ) limits its true positives by its false ones.
    """
    canaries, steps, scores = 1000, 4, []
    gradients = 100 * torch.eye(canaries, 2 * canaries)
    for run in range(6):
        options = {
            "batch_size": canaries // 2,
            "steps": steps,
            "noise_multiplier": 3.0,
            "delta": DELTA,
        }
        trainer, released_sum = linear_trainer(gradients, seed=run, **options)
        scores.append(sum(released_sum() for _ in range(steps)).view(2, canaries))
    present, absent = torch.cat(scores, 1)
    threshold = 2 * absent[::10].std()  # The tenth that sets it takes no part in the count.
    absent = absent[torch.arange(len(absent)) % 10 != 0]
    hits, alarms = int((present > threshold).sum()), int((absent > threshold).sum())
    true_rate = beta.ppf(0.005, hits, len(present) - hits + 1)
    false_rate = beta.ppf(0.995, alarms + 1, len(absent) - alarms)
    return math.log((true_rate - DELTA) / false_rate), trainer.epsilon()


def test_an_audit_stays_under_the_reported_epsilon():
    found, reported = audit()
    assert 0 < found < reported


def test_the_audit_catches_a_quarter_of_the_noise(monkeypatch):
    add_gaussian = noise.add_gaussian
    monkeypatch.setattr(
        noise,
        "add_gaussian",
        lambda values, words, deviation, *rest: add_gaussian(values, words, deviation / 4, *rest),
    )
    found, reported = audit()
    assert found > reported
