"""Adaptive clipping and the private log: what they release, and that the charge covers it."""

import json
import math

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from torch import nn

import eachgrad as eg
from eachgrad.privacy import epsilon_for
from eachgrad.privacy.mechanism import Adaptation
from eachgrad.privacy.mechanism.tally import Tally
from tests.privacy.helpers import linear_trainer
from tests.privacy.people import IDS, Clinic


def with_losses(losses, norms, width=1, **options):
    """Each record is its own loss and gradient norm."""
    model = nn.Linear(width, 1, bias=False)
    nn.init.zeros_(model.weight)
    usual = {"batch_size": len(losses), "max_norm": 1.0, "delta": 1e-6, "steps": 300, "seed": 0}
    trainer = eg.PrivateTrainer(
        model,
        torch.optim.SGD(model.parameters(), lr=0.0),
        torch.stack([losses, norms], 1),
        lambda x: x[:, 0] + x[:, 1] * model.weight[0, 0],
        **usual | {"noise_multiplier": 0.0} | options,
    )
    return trainer, model


def entries_of(trainer, steps):
    return [trainer.step() or trainer.last_entry for _ in range(steps)]


def test_the_bound_follows_its_formula_and_clips_the_next_step():
    norms, bound = torch.arange(1.0, 11), 0.5
    options = {"clipping": "adaptive", "clip_quantile": 0.7, "max_norm": bound, "micro_batch": 4}
    trainer, released = linear_trainer(norms.diag().double(), batch_size=10, steps=60, **options)
    for _ in range(60):
        torch.testing.assert_close(released(), norms.double().clamp(max=bound))
        assert trainer.last_entry["max_norm"] == pytest.approx(bound)
        bound *= math.exp(-0.2 * (float((norms <= bound).double().mean()) - 0.7))
    assert 6 < bound < 8


def test_the_bound_finds_the_quantile_through_noise_and_is_resumed():
    norms = torch.linspace(0, 100, 2000)
    options = {"clipping": "adaptive", "noise_multiplier": 1.0, "batch_size": 200}
    first, second = (with_losses(norms, norms, **options)[0] for _ in range(2))
    assert entries_of(first, 90)[-1]["max_norm"] == pytest.approx(50, rel=0.1)
    second.load_state_dict(first.state_dict())
    assert entries_of(second, 2) == entries_of(first, 2)


def test_the_bound_stays_where_float32_can_clip_to_it():
    adaptation = Adaptation()
    assert adaptation.next_bound(1e-10, 1.0) == 1e-10
    assert adaptation.next_bound(1.0, -1e9) == 1e10


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"clipping": "adaptive"}, 400 / 20),
        ({"clipping": "adaptive", "noise_multiplier": 20.0}, 10 / math.sqrt(0.05)),
        ({"log": True}, 1 / math.sqrt(0.008)),
    ],
)
def test_the_measured_noise_of_all_releases_adds_up_to_what_is_charged(options, count, monkeypatch):
    options, seen, real = {"noise_multiplier": 2.0} | options, [], Tally.released
    monkeypatch.setattr(Tally, "released", lambda *a: seen.append(real(*a)) or seen[-1])
    nothing = torch.full((400,), math.nan)
    monkeypatch.setattr("eachgrad.privacy.checks.finiteness.FinitenessWatch.note", lambda *_: None)
    trainer, model = with_losses(nothing, nothing, 2000, **options)
    grads = [
        trainer.step() or model.weight.grad / trainer.last_entry["max_norm"] for _ in range(200)
    ]
    sigma, gradients = options["noise_multiplier"], 400 * float(torch.cat(grads).std())
    counts = 400 * (torch.tensor([released.unclipped for released in seen]) - 0.5)
    assert counts.square().mean().sqrt() == pytest.approx(count, rel=0.15)
    precision = gradients**-2 + (2 * count) ** -2
    if "log" in options:
        precision += (400 * float(torch.cat([released.losses for released in seen]).std())) ** -2
        assert gradients / sigma == pytest.approx(1.02, abs=0.003)
    assert precision**-0.5 == pytest.approx(sigma, rel=0.004)
    assert trainer.epsilon() == epsilon_for(
        noise_multiplier=sigma, sample_rate=1, steps=200, delta=1e-6
    )


@pytest.mark.parametrize("adaptation", [None, Adaptation()])
@pytest.mark.parametrize("expected", [1, 30, 5000])
def test_the_log_costs_under_two_per_cent(adaptation, expected):
    quiet, logged = (Tally.create(1.5, expected, adaptation, logs) for logs in (False, True))
    assert 1 < logged.gradients / quiet.gradients < 1.02
    assert logged.gradients**-2 + (2 * logged.count) ** -2 + logged.losses**-2 == pytest.approx(
        1.5**-2
    )


def test_a_count_that_would_spend_everything_is_refused():
    with pytest.raises(eg.InvalidArgument, match="by itself"):
        Tally.create(2.0, 100, Adaptation(deviation=1.0), logs=False)


@seed(0)
@settings(max_examples=200)
@given(st.floats(), st.floats(), st.sampled_from([torch.float64, torch.float32, torch.bfloat16]))
def test_any_record_moves_the_tally_by_no_more_than_is_assumed(loss, norm, dtype):
    given = torch.tensor([loss], dtype=torch.float64).to(dtype), torch.tensor([abs(norm)])
    moved = Tally.create(1.0, 10, None, logs=True).of(*given, 1.0)
    assert moved[0].abs() <= 0.5
    assert moved[1:].norm() <= 1


def test_without_noise_the_log_is_the_mean_of_the_finite_losses(tmp_path):
    losses = torch.tensor([-30.0, 0.0, 1e-9, 0.3, 2.0, 4000.0, math.nan, math.inf])
    norms = torch.tensor([0.5, 0.5, 2, 2, 2, 2, 2, 0.5])
    trainer, _ = with_losses(losses, norms, log=tmp_path / "log.jsonl", micro_batch=3, steps=2)
    trainer.fit(progress=False)
    lines = list(map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines()))
    expected = {"loss": pytest.approx(3972.3 / 8), "clipped": 5 / 8, "max_norm": 1.0}
    assert lines == [{"step": 1} | expected, {"step": 2} | expected]


@pytest.mark.parametrize("scale", [1e-4, -1.0, 1e4])
def test_the_noisy_log_finds_losses_of_any_scale_with_a_heavy_tail(scale):
    losses = scale * torch.where(torch.arange(4000) % 20 == 0, 5.0, 0.01)
    entries = []
    trainer, _ = with_losses(
        losses, losses, log=entries.append, batch_size=1000, noise_multiplier=1.0, steps=30
    )
    trainer.fit(progress=False)
    found = torch.tensor([entry["loss"] for entry in entries])
    assert found.mean() == pytest.approx(losses.mean().item(), rel=0.12)
    assert found.std() < 0.5 * losses.mean().abs()


def test_a_loss_that_is_lost_in_the_noise_is_left_out():
    trainer, _ = with_losses(torch.ones(4), torch.ones(4), log=True, noise_multiplier=50.0)
    assert all(entry.keys() == {"step", "clipped", "max_norm"} for entry in entries_of(trainer, 20))


@pytest.mark.parametrize("micro_batch", [None, 4])
def test_a_person_counts_once(micro_batch):
    clinic = Clinic()
    norms = clinic.gradients().norm(dim=1)
    each = [
        [row["x"] for row, id in zip(clinic.items, IDS, strict=True) if id == p] for p in set(IDS)
    ]
    mean = sum(clinic.losses([torch.stack(rows)]).mean().item() for rows in each) / 5
    bound = float(norms.median()) * 1.001
    (entry,) = entries_of(clinic.trainer(log=True, max_norm=bound, micro_batch=micro_batch), 1)
    assert (entry["loss"], entry["clipped"]) == pytest.approx((mean, 0.4), rel=1e-5)


def test_the_bar_shows_the_log_and_nothing_without_it(capsys):
    for log in (True, None):
        trainer, _ = with_losses(torch.full((4,), 3.0), torch.full((4,), 2.0), log=log, steps=2)
        trainer.fit()
        assert ("loss=3, clipped=1, max_norm=1" in capsys.readouterr().err) == bool(log)
    assert trainer.last_entry == {"step": 2}


def test_bad_options_are_refused_when_the_trainer_is_built(tmp_path):
    for options, message in [
        ({"log": tmp_path / "absent" / "log"}, "folder"),
        ({"log": tmp_path}, "Name a file"),
        ({"log": 3}, "log must"),
        ({"clip_quantile": 0.9}, "adaptive"),
        ({"clipping": "adaptive", "clip_quantile": 50}, "below 1"),
        ({"clipping": "adaptive", "max_norm": {"weight": 1.0}}, "per_layer"),
    ]:
        with pytest.raises(eg.InvalidArgument, match=message):
            with_losses(torch.ones(4), torch.ones(4), **options)
