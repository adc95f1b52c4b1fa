"""Whitening, bands, adaptive clipping and the log across ranks, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist

import eachgrad as eg
from tests.parallel.oracle import assert_same, randn
from tests.parallel.test_trainer import (
    assert_identical_on_every_rank,
    small_data,
    small_model,
    spread,
    trainer_for,
    weights_of,
)


@pytest.mark.parametrize("way", ["batch", "out_channels"])
@pytest.mark.ranks(2)
def test_a_run_with_every_mechanism_matches_one_process(mesh, way):
    model, data, logs = small_model(), small_data(), ([], [])
    options = {"bands": 2, "clipping": "adaptive", "steps": 5, "noise_multiplier": 0.02}
    options |= {"whiten": randn(7, 5, 9) + 1} if way == "batch" else {}
    together, alone = spread(model, mesh, way), copy.deepcopy(model)
    trainer_for(together, data, log=logs[0].append, **options).fit(progress=False)
    trainer_for(alone, data, log=logs[1].append, distributed=False, **options).fit(progress=False)
    assert_same(together.state_dict(), alone.state_dict())
    assert "loss" in logs[1][-1]
    assert logs[0] == [pytest.approx(entry, rel=1e-4) for entry in logs[1] if not dist.get_rank()]


@pytest.mark.ranks(2)
def test_every_rank_whitens_by_the_first_ones_batches(mesh):
    model, public = small_model(), randn(7, 5, 9)
    trainer = trainer_for(model, small_data(), whiten=public + dist.get_rank())
    trainer.step()
    assert_identical_on_every_rank(trainer.state_dict()["whitening"]["0.weight"][0])
    before = weights_of(model)
    with pytest.raises(eg.EachgradError, match=r"NaN|another rank"):
        trainer_for(model, small_data(), whiten=public / dist.get_rank()).step()
    assert torch.equal(weights_of(model), before)
    with pytest.raises(eg.InvalidArgument, match="in pieces"):
        trainer_for(spread(model, mesh, "out_channels"), small_data(), whiten=public)
