"""The step benchmark's own checks, on workloads too small to time."""

from unittest import mock

import pytest
import torch

from benchmarks import bench_step, private_steps, workloads
from benchmarks.memory import peak_bytes


@pytest.mark.filterwarnings("ignore")
def test_the_contenders_must_compute_the_same_sum():
    work = workloads.cnn(3)
    assert bench_step.largest_disagreement(work, bound=0.5) < 1e-4
    contenders = {bench_step.REFERENCE: private_steps.sample_loop, "unclipped": private_steps.plain}
    with mock.patch.object(private_steps, "PRIVATE", contenders), pytest.raises(SystemExit):
        bench_step.largest_disagreement(work, bound=0.5)


def test_peak_memory_counts_what_is_held_at_once():
    def run():
        held = torch.empty(1000, dtype=torch.uint8)
        for size in (500, 3000, 200):
            torch.empty(size, dtype=torch.uint8)
        return held

    assert peak_bytes(run) == 4000
