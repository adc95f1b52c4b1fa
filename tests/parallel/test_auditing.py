"""An audit where ranks split the batch, against the same one in a single process."""

import pytest
import torch.distributed as dist

import eachgrad as eg
from eachgrad.privacy.auditing import bounds
from tests.parallel.oracle import SPLITS, sharded_copy
from tests.parallel.test_trainer import small_data, small_model, trainer_for


def test_ranks_audit_together(mesh):
    def audited(seed, **options):
        trainer = trainer_for(small_model(), small_data(), steps=1, batch_size=24, **options)
        return eg.privacy.audit(trainer, seed=seed)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bounds.Rates, "fitted_epsilon", lambda *_: 0.0)  # It is the slow part.
        assert audited(0) == audited(0, distributed=False)
        found = [None] * dist.get_world_size()
        dist.all_gather_object(found, audited(None))
    assert len(set(found)) == 1
    assert found[0].direct_epsilon > 0


def test_a_sharded_model_is_refused(mesh):
    model = sharded_copy(small_model(), mesh, next(iter(SPLITS)))
    with pytest.raises(eg.InvalidArgument, match="unsharded"):
        eg.privacy.audit(trainer_for(model, small_data()))
