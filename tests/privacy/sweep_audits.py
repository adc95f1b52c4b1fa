"""Whole audits of true claims, many times over. Run it by name: it takes minutes."""

import pytest
import torch
from scipy.stats import binom

from eachgrad.privacy import Whitening, audit
from eachgrad.privacy.auditing import bounds
from tests.privacy.audited import audited

AUDITS, RISK = 100, 0.5
PUBLIC = torch.rand(50, 30, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "options",
    [{}, {"whiten": Whitening(PUBLIC), "clipping": "adaptive"}, {"bands": 2, "batch_size": 100}],
    ids=["flat", "whitened", "banded"],
)
def test_false_alarms(options, monkeypatch):
    monkeypatch.setattr(bounds, "_BISECTIONS", 1)  # The verdict is settled before them.
    trainer = audited(200, width=30, steps=2, noise_multiplier=1.5, **options)
    found = [audit(trainer, confidence=1 - RISK, seed=seed) for seed in range(AUDITS)]
    alarms = sum(one.refutes_claim for one in found)
    print(f"{alarms} alarms in {AUDITS} audits")
    assert sum(one.epsilon > 0 for one in found) > AUDITS * 0.9
    assert alarms <= binom.ppf(0.99, AUDITS, RISK)
