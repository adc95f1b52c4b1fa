import json
import math

import pytest
from opacus.accountants import PRVAccountant
from scipy.optimize import brentq
from scipy.stats import norm

from eachgrad import InvalidArgument
from eachgrad.cli import main
from eachgrad.privacy import epsilon_for, noise_for


def spent(noise, rate, steps, delta=1e-5):
    return epsilon_for(noise_multiplier=noise, sample_rate=rate, steps=steps, delta=delta)


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(
    "run", [(1.1, 0.01, 10_000), (1.54, 0.02, 2000), (2.15, 1 / 30, 1200), (0.7, 0.02, 300)]
)
def test_epsilon_agrees_with_opacus(run):
    theirs = PRVAccountant()
    theirs.history = [run]
    assert spent(*run) == pytest.approx(theirs.get_epsilon(1e-5), abs=0.03)


def test_known_values():
    assert spent(1.1, 0.01, 10_000) == pytest.approx(5.193, abs=5e-4)
    assert (spent(1.0, 0.1, 0), spent(0.0, 0.1, 0), spent(0.0, 0.1, 1)) == (0, 0, math.inf)


@pytest.mark.parametrize(
    ("noise", "steps", "delta", "slack"),
    [
        (1, 1, 1e-5, 1.001),
        (30, 100, 1e-9, 1.001),
        (0.2, 3, 1e-5, 1.001),
        (2, 10, 1e-20, 1.1),
        (0.03, 10, 1e-5, 2),
        (1e-3, 1, 1e-5, 2),
        (1e5, 10**10, 1e-5, 1.1),
        (3e4, 1, 1e-5, 1.01),
    ],
)
def test_epsilon_bounds_the_closed_form_without_sampling(noise, steps, delta, slack):
    """Balle and Wang (2018) give the Gaussian mechanism's exact δ(ε)."""
    mu = math.sqrt(steps) / noise

    def excess(epsilon):
        lower = math.exp(epsilon + norm.logcdf(-mu / 2 - epsilon / mu))
        return norm.cdf(mu / 2 - epsilon / mu) - lower - delta

    exact = brentq(excess, 0, mu**2 + 20 * mu)
    assert exact <= spent(noise, 1, steps, delta) <= slack * exact


@pytest.mark.parametrize("target", [0.02, 8, 300, 1e6])
def test_calibration_lands_just_under_the_target(target):
    noise = noise_for(epsilon=target, sample_rate=0.05, steps=100, delta=1e-5)
    assert 0.99 * target < spent(noise, 0.05, 100) <= target


def test_the_ends_of_each_range_give_an_answer():
    assert (spent(1e-200, 0.02, 100), spent(1e200, 0.02, 100)) == (math.inf, 0)
    assert spent(1e-99, 0.02, 100) > 1e100
    assert spent(1e7, 0.02, 100, delta=1e-18) > 0  # The outputs differ by 1e-8 in total variation.
    noise = noise_for(epsilon=1e-12, sample_rate=0.02, steps=100, delta=1e-5)
    assert spent(noise, 0.02, 100) <= 1e-12 < spent(0.99 * noise, 0.02, 100)


@pytest.mark.parametrize(
    "run",
    [(-1, 0.1, 1), (1, 0, 1), (1, 1.1, 1), (1, 0.1, -1), (1, 0.1, 1, 0), (1, 0.1, 10**400)],
)
def test_bad_arguments(run):
    with pytest.raises(InvalidArgument):
        spent(*run)


def budget(capsys, options):
    status = main(["budget", "--dataset-size", "50000", "--batch-size", "1000", *options.split()])
    return status, *capsys.readouterr()


def test_the_command_gives_epsilon_rounded_up(capsys):
    status, out, err = budget(capsys, "--epochs 40 --noise-multiplier 1.54 --delta 1e-5")
    assert (status, err) == (0, "")
    assert out.splitlines()[0].split() == ["epsilon", "2.754"]
    assert out.splitlines()[-1].split() == ["steps", "2000"]


def test_the_command_gives_noise_as_json(capsys):
    _, out, _ = budget(capsys, "--steps 2000 --epsilon 2.754 --delta 1e-5 --json")
    assert json.loads(out) == {
        "epsilon": pytest.approx(2.753, abs=1e-3),
        "delta": 1e-5,
        "noise_multiplier": 1.54,
        "sample_rate": 0.02,
        "steps": 2000,
    }


def test_the_command_warns_and_refuses_on_standard_error(capsys):
    _, out, err = budget(capsys, "--steps 1 --noise-multiplier 0 --delta 0.1 --json")
    assert json.loads(out)["epsilon"] is None
    assert err.startswith("eachgrad: warning: delta=0.1")
    status, out, err = budget(capsys, "--steps 1 --epsilon nan --delta 1e-5")
    assert (status, out) == (1, "")
    assert "epsilon must be" in err
