"""Adaptive clipping and the privacy statement in the drop-in."""

import math

import opacus
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from eachgrad import InvalidArgument
from eachgrad.compat.opacus import PrivacyEngine
from eachgrad.privacy import Report
from tests.privacy.helpers import weights
from tests.privacy.opacus_loop import Loop, spent

ADAPTIVE = {
    "clipping": "adaptive",
    "target_unclipped_quantile": 0.8,
    "clipbound_learning_rate": 0.5,
    "min_clipbound": 0.1,
    "max_clipbound": 1.6,
    "unclipped_num_std": 1e-9,
}


@pytest.mark.filterwarnings("ignore")
def test_bounds_and_weights_follow_opacuss():
    ours, theirs = (Loop(engine=e, **ADAPTIVE) for e in (PrivacyEngine(), opacus.PrivacyEngine()))
    bounds = []
    for _ in range(4):
        for loop in (ours, theirs):
            loop.optimizer.param_groups[0]["lr"] = 0.01
            loop.epoch()
        bounds.append(ours.optimizer.max_grad_norm)
        assert bounds[-1] == pytest.approx(float(theirs.optimizer.max_grad_norm), rel=1e-5)
    assert 1 < bounds[0] < bounds[-1] == 1.6
    assert_close(weights(ours.model), weights(theirs.model), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("k", [1, 4])
def test_the_count_and_the_gradients_together_have_the_noise_that_is_charged(k):
    """Every gradient is zero, and every batch is the whole dataset."""
    model, engine = nn.Linear(50, 20, bias=False), PrivacyEngine()
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
        data_loader=DataLoader(torch.zeros(4, 50), 4),
        noise_multiplier=2.0,
        max_grad_norm=1.0,
        clipping="adaptive",
        unclipped_num_std=1.25,
    )
    counts, grads = [], []
    for _ in range(80):
        optimizer.max_grad_norm = 1.0
        for _ in range(k):
            for x in loader:
                (model(x).mean() / k).backward()
                if k == 1:
                    optimizer.step()
        if k > 1:
            optimizer.step()
        counts.append((math.log(optimizer.max_grad_norm) / -0.2 - 0.5) * 4 * k)
        grads.append(model.weight.grad * 4 * k)
    counts, root = torch.tensor(counts), math.sqrt(k)
    assert abs(counts.mean()) < 0.5 * root
    assert float(counts.std()) == pytest.approx(1.25 * root, rel=0.25)
    expected = (2.0**-2 - 2.5**-2) ** -0.5 * root
    assert float(torch.stack(grads).std()) == pytest.approx(expected, rel=0.01)
    assert engine.accountant.history == [(2.0, 1.0, 80 * k)]


def test_a_resumed_run_goes_on_from_its_bound(tmp_path):
    first, second, flat = Loop(**ADAPTIVE), Loop(**ADAPTIVE), Loop()
    first.epoch()
    path = tmp_path / "run.pt"
    first.engine.save_checkpoint(path=path, module=first.model, optimizer=first.optimizer)
    for loop in (second, flat):
        loop.engine.load_checkpoint(path=path, module=loop.model, optimizer=loop.optimizer)
    assert second.optimizer.max_grad_norm == first.optimizer.max_grad_norm != 1
    assert flat.optimizer.max_grad_norm == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise_multiplier": 1.0, "unclipped_num_std": 0.5}, "count of clipped records"),
        ({"min_clipbound": 2.0}, "max_clipbound must be above"),
        ({"target_unclipped_quantile": 50}, "target_unclipped_quantile"),
        ({"clipbound_learning_rate": math.nan}, "clipbound_learning_rate"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(InvalidArgument, match=message):
        Loop(**ADAPTIVE | options)


def test_the_report_has_the_engines_steps_and_its_caveats(tmp_path):
    seeded = {"noise_generator": torch.Generator().manual_seed(1), "clipping": "adaptive"}
    first, second = Loop(noise_multiplier=1.0, **seeded), Loop(noise_multiplier=1.0)
    first.epoch()
    first.engine.report(1e-5).save(tmp_path / "report.json")
    report = Report.load(tmp_path / "report.json")
    assert (report.epsilon(), report.caveats) == (spent(1, rate=1.0), {"seed"})
    assert "noisy count" in str(report)
    second.epoch()
    assert not second.engine.report().caveats
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    report = second.engine.report()
    assert (report.epsilon(1e-5), report.caveats) == (spent(2, rate=1.0), {"unrecorded"})
