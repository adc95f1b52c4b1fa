"""The step benchmark's own checks, on workloads too small to time."""

from unittest import mock

import pytest
import torch

from benchmarks import bench_step, private_steps, workloads


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("dtype", "contender"), [(torch.float32, "Opacus, hooks"), (torch.float64, "vmap(grad)")]
)
def test_the_contenders_must_compute_the_same_sum(dtype, contender):
    torch.manual_seed(0)
    work = workloads.cnn(3)
    assert bench_step.largest_disagreement(work, 0.5, dtype) < 1e-4
    unclipped = {contender: private_steps.plain}
    with mock.patch.dict(private_steps.PRIVATE, unclipped), pytest.raises(SystemExit):
        bench_step.largest_disagreement(work, 0.5, dtype)
