"""Banded noise: its strategy, covariance, sampling and charge."""

import json
import math

import dp_accounting
import numpy as np
import pytest
import torch
from scipy.linalg import toeplitz
from scipy.stats import chisquare
from torch import nn

import eachgrad as eg
from eachgrad.cli import main
from eachgrad.privacy import epsilon_for
from eachgrad.privacy.mechanism import Clipper, GaussianNoise, Mechanism, PoissonSampler, budget
from eachgrad.privacy.mechanism.bands import strategy
from tests.privacy.helpers import linear_trainer

WIDTH = 40_000  # A covariance over this many coordinates is off by about 0.007.


def matrix(bands, steps):
    column = np.zeros(steps)
    column[:bands] = strategy(bands, steps).coefficients
    return torch.from_numpy(np.tril(toeplitz(column)))


def noise_trainer(**options):
    usual = {"batch_size": 1, "steps": 10, "bands": 4, "noise_multiplier": 2.0, "max_norm": 0.5}
    return linear_trainer(torch.zeros(8, WIDTH), **usual | options)


def assert_white(z):
    torch.testing.assert_close(z @ z.T / z.shape[1], torch.eye(len(z)).double(), rtol=0, atol=0.04)


@pytest.mark.parametrize(
    ("bands", "error"), [(1, 512.5), (2, 259.5), (4, 133.7), (16, 40.2), (64, 16.5)]
)
def test_the_strategy_has_the_least_error(bands, error):
    c = matrix(bands, 1024)
    running = torch.linalg.solve_triangular(c, torch.eye(1024).double(), upper=False).cumsum(0)
    assert running.square().sum(1).mean() == pytest.approx(error, abs=0.05)
    assert strategy(bands, 1024).error == pytest.approx(error, abs=0.05)
    assert c.norm(dim=0).max() == pytest.approx(1, abs=1e-12)


def test_a_long_runs_error_is_that_of_the_whole_recurrence():
    from scipy.signal import lfilter

    c, error = strategy(32, 10**6)
    assert error == pytest.approx(np.cumsum(lfilter([1], c, np.ones(10**6)) ** 2).mean(), rel=1e-6)


@pytest.mark.parametrize("options", [{}, {"log": True}, {"clipping": "adaptive"}])
def test_the_noise_has_the_covariance_of_its_strategy(options):
    trainer, released = noise_trainer(**options)
    rows = [(released() / trainer.last_entry.get("max_norm", 0.5)) for _ in range(10)]
    share = {(): 0, ("log",): 0.038, ("clipping",): 0.05}[tuple(options)]
    y = torch.stack(rows).double() * math.sqrt(1 - share) / 2
    assert_white(matrix(4, 10) @ y)
    assert y.cumsum(0).square().mean() == pytest.approx(strategy(4, 10).error, rel=0.02)


def test_records_change_only_their_own_step_and_masks_hold():
    def run(gradients):
        options = {"batch_size": 2, "steps": 6, "bands": 2, "sparsity": 0.5, "mask_every": 6}
        trainer, released = linear_trainer(gradients, noise_multiplier=1.0, **options)
        return torch.stack([released() for _ in range(6)]), trainer.state_dict()["mask"]["weight"]

    (with_records, keep), (without, _) = run(torch.eye(4, 64)), run(torch.zeros(4, 64))
    difference = with_records - without
    torch.testing.assert_close(difference, difference.round(), rtol=0, atol=2e-3)
    assert torch.equal(difference.round().sum(0), 3 * keep[0] * (torch.arange(64) < 4))
    assert not (with_records * ~keep).any()


def test_each_record_keeps_to_a_group_that_it_drew_alone():
    size, sizes = 400, []
    for seed in range(6):
        options = {"batch_size": 50, "steps": 48, "bands": 4, "seed": seed}
        _, released = linear_trainer(torch.eye(size), **options)
        taken = torch.stack([released() for _ in range(48)]).round().view(12, 4, size)
        assert taken.any(0).sum(0).max() == 1
        assert taken.sum((0, 1)).mean() / 12 == pytest.approx(0.5, abs=0.03)
        sizes += taken.any(0).sum(1).tolist()
    assert 0.001 < chisquare(sizes, ddof=5).pvalue < 0.999  # An equal split would give 1.


def test_the_charge_is_one_sampled_gaussian_for_each_round():
    options = {"batch_size": 2048, "steps": 1172, "bands": 4, "delta": 1e-5}
    trainer, released = linear_trainer(torch.zeros(60_000, 1), noise_multiplier=4.0, **options)
    for step in range(1, 6):
        released()
        (run,) = trainer.report().runs.values()
        assert run == [(4.0, 4 * 2048 / 60_000, math.ceil(step / 4))]
    state = trainer.state_dict() | {"ledger": dict.fromkeys(trainer.report().runs, 293)}
    trainer.load_state_dict(state)
    event = dp_accounting.PoissonSampledDpEvent(8192 / 60_000, dp_accounting.GaussianDpEvent(4))
    theirs = dp_accounting.pld.PLDAccountant().compose(event, 293).get_epsilon(1e-5)
    assert trainer.epsilon() == pytest.approx(2.4705, abs=1e-4)
    assert trainer.epsilon() == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize("rolls_back", [False, True])
def test_resuming_starts_a_new_round_and_stays_within_the_budget(tmp_path, rolls_back):
    first, released = noise_trainer(steps=14)
    before = [released() for _ in range(2)]
    first.save(tmp_path / "run.pt")
    assert (tmp_path / "run.pt").stat().st_size < 1.1 * 4 * WIDTH  # The weights alone.
    before.append(released())
    trainer, released = (first, released) if rolls_back else noise_trainer(steps=14)
    trainer.load(tmp_path / "run.pt")
    assert (trainer.steps_taken, trainer.steps_left) == (2, 10)
    after = torch.stack([released() for _ in range(10)]).double()
    c = matrix(4, 14)
    assert_white(torch.cat([c[:3, :3] @ torch.stack(before).double(), c[:10, :10] @ after]))
    whole = epsilon_for(noise_multiplier=2.0, sample_rate=0.5, steps=4, delta=1e-6)
    assert (trainer.steps_left, trainer.epsilon()) == (0, whole)


def test_two_continuations_of_a_checkpoint_are_each_charged_a_round():
    first, released = noise_trainer(steps=40)
    released()
    branches = [noise_trainer(steps=40) for _ in range(2)]
    for trainer, released in branches:
        trainer.load_state_dict(first.state_dict())
        released()
    for trainer, _ in branches:
        first.load_state_dict(trainer.state_dict())
    assert first.steps_left == 40 - 3 * 4


@pytest.mark.parametrize("gap", ["frozen", "interrupted"])
def test_noise_starts_afresh_after_a_gap(gap, monkeypatch):
    model = nn.Linear(WIDTH, 1)
    options = {"batch_size": 1, "steps": 8, "bands": 4, "noise_multiplier": 1.0, "seed": 0}
    given = (
        torch.optim.SGD(model.parameters(), lr=0),
        torch.zeros(8, WIDTH),
        lambda x: model(x)[:, 0],
    )
    trainer = eg.PrivateTrainer(model, *given, max_norm=1.0, delta=1e-6, **options)

    def released(count):
        return torch.stack([trainer.step() or model.weight.grad[0] for _ in range(count)]).double()

    before = released(2)
    if gap == "frozen":
        model.weight.requires_grad_(False)
        trainer.step()
        model.weight.requires_grad_(True)
    else:
        monkeypatch.setattr(torch, "_foreach_div_", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            trainer.step()
        monkeypatch.undo()
    c = matrix(4, 8)
    assert_white(torch.cat([c[:2, :2] @ before, c[:4, :4] @ released(4)]))


def test_auto_takes_the_best_bands_that_fit(monkeypatch):
    options = {"batch_size": 1, "steps": 24, "epsilon": 8.0, "noise_multiplier": None}
    monkeypatch.setattr(budget, "capacity", lambda device: 4 * 4 * 10 * 2)
    trainer, _ = linear_trainer(torch.zeros(8, 10), bands="auto", **options)
    plans = {b: linear_trainer(torch.zeros(8, 10), bands=b, **options)[0] for b in (1, 2, 3)}
    errors = {b: t.noise_multiplier * math.sqrt(strategy(b, 24).error) for b, t in plans.items()}
    assert trainer.bands == min(errors, key=errors.get) == 3
    trainer.fit(progress=False)
    assert 7.99 < trainer.epsilon() <= 8
    with pytest.raises(eg.InvalidArgument, match="room for 4"):
        linear_trainer(torch.zeros(8, 20), bands=8, **options)


def test_the_command_gives_the_error_and_the_memory(capsys):
    typed = "budget --dataset-size 25600 --batch-size 100 --epochs 8 --delta 1e-5 --epsilon 8"
    main([*typed.split(), "--bands", "64", "--parameters", "1M", "--json"])
    facts = json.loads(capsys.readouterr().out)
    assert facts["relative_error"] == pytest.approx(0.37, abs=0.005)
    assert (facts["bands"], facts["memory"]) == (64, 63 * 4e6)


@pytest.mark.parametrize(
    ("bands", "message"),
    [(9, "at most 8"), (0, "bands"), ("many", "auto"), ("auto", "Give epsilon")],
)
def test_what_cannot_be_accounted_for_is_refused(bands, message):
    with pytest.raises(eg.InvalidArgument, match=message):
        noise_trainer(bands=bands)


@pytest.mark.parametrize(("groups", "coefficients"), [(1, (0.8, 0.6)), (2, (1.0, 0.1))])
def test_a_mechanism_whose_parts_disagree_cannot_be_built(groups, coefficients):
    parts = (
        PoissonSampler(8, 0.5, groups),
        Clipper.create("flat", 1),
        GaussianNoise(1, coefficients),
    )
    with pytest.raises(eg.InvalidArgument, match="accounted"):
        Mechanism(*parts, divisor=1)
