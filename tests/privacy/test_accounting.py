import json
import math

import dp_accounting
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant
from scipy.optimize import brentq
from scipy.stats import norm

from eachgrad import InvalidArgument
from eachgrad.cli import main
from eachgrad.privacy import epsilon_for, noise_for
from eachgrad.privacy.accounting import Phase, composed_epsilon
from eachgrad.privacy.accounting.composition import epsilon_on_grid


def spent(noise, rate, steps, delta=1e-5):
    return epsilon_for(noise_multiplier=noise, sample_rate=rate, steps=steps, delta=delta)


def exact_epsilon(mu, delta):
    """Balle and Wang (2018) give the Gaussian mechanism's exact δ(ε), for sensitivity / σ = mu."""

    def excess(epsilon):
        upper = norm.logcdf(mu / 2 - epsilon / mu)
        lower = epsilon + norm.logcdf(-mu / 2 - epsilon / mu)
        return upper + math.log(-math.expm1(lower - upper)) - math.log(delta)

    return brentq(excess, 0, mu**2 / 2 + 40 * mu)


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
    exact = exact_epsilon(math.sqrt(steps) / noise, delta)
    assert exact <= spent(noise, 1, steps, delta) <= slack * exact


DELTAS = [1e-3, 1e-7, 3e-10, 1e-11, 1e-12, 1e-13, 1e-14, 2.1e-15, 1e-16, 1e-50, 1e-300]


@pytest.mark.parametrize(
    ("noise", "steps"),
    [(0.027, 1), (0.5, 1), (20, 1), (3, 30), (10, 1000), (1000, 1000), (300, 10**5)],
)
def test_epsilon_is_a_bound_at_any_delta_and_grows_as_delta_shrinks(noise, steps):
    found = [spent(noise, 1, steps, delta) for delta in DELTAS]
    assert found == sorted(found)
    for epsilon, delta in zip(found, DELTAS, strict=True):
        exact = exact_epsilon(math.sqrt(steps) / noise, delta)
        assert exact <= epsilon <= (1.3 if exact < 500 else 1.75) * exact


@pytest.mark.parametrize("delta", [1e-12, 1e-13, 1e-300])
def test_sampled_runs_are_bounded_at_a_tiny_delta(delta):
    """Leaving a record out of one step in 1e9 changes ε by far less than a part in 1,000."""
    exact = exact_epsilon(math.sqrt(10**5) / 300, delta)
    assert 0.999 * exact <= spent(300, 1 - 1e-9, 10**5, delta) <= 1.1 * exact


@pytest.mark.parametrize(("noise", "rate"), [(1, 0.01), (0.6, 0.2)])
def test_one_sampled_step_bounds_its_closed_form(noise, rate):
    for delta in DELTAS:
        exact = math.log1p(rate * math.expm1(exact_epsilon(1 / noise, delta / rate)))
        assert exact <= spent(noise, rate, 1, delta)


@pytest.mark.parametrize("delta", [2.02e-13, 1e-13, 1e-300])
def test_calibration_holds_at_a_tiny_delta(delta):
    noise = noise_for(epsilon=3, sample_rate=1, steps=100, delta=delta)
    assert exact_epsilon(10 / noise, delta) <= spent(noise, 1, 100, delta) <= 3
    assert spent(0.998 * noise, 1, 100, delta) > 3


def test_a_phase_is_an_event_for_other_accountants():
    phase = Phase(1.1, 0.01, 500)
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    theirs = accountant.compose(phase.event()).get_epsilon(1e-5)
    assert theirs == pytest.approx(composed_epsilon([phase], 1e-5), rel=1e-3)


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


def planned(capsys, **typed):
    options = {"dataset_size": "60000", "batch_size": "600", "steps": "1", "delta": "1e-5"}
    flags = {"noise_multiplier": "0"} | options | typed
    main(["budget", "--json", *(f"--{k.replace('_', '-')}={x}" for k, x in flags.items())])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "text",
    [
        *("60,000", "6e4", "6E+04", "60_000", "60 000", "60\u202f000", "60\xa0000", "60'000"),
        *("60k", "0.06M", "60000.0", " 60000 ", "6x10^4", "6×10⁴", "\uff16\uff10000", "60,000.00"),
    ],
)
def test_a_count_as_people_type_it(capsys, text):
    assert planned(capsys, dataset_size=text)["sample_rate"] == 0.01


@pytest.mark.parametrize(
    "text",
    ["1/100000", "1 / 100,000", "1/1e5", "1/1,00,000", "0,00001", "10^-5", "10**-5", "1e\u22125"],
)
def test_a_fraction_as_people_type_it(capsys, text):
    assert planned(capsys, delta=text)["delta"] == 1e-5


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("dataset_size", "60.000", "could mean 60000 or 60"),
        ("noise_multiplier", "1,540", "could mean 1540 or 1.54"),
        ("batch_size", "0.5", "not a whole number"),
        ("batch_size", "1e999999", "not a whole number"),
        ("batch_size", "6,00", "not a whole number"),
        ("delta", "1/0", "not a number"),
        ("delta", "small", "not a number"),
        ("steps", "sNaN", "not a number"),
    ],
)
def test_a_number_that_is_unclear_is_refused_with_the_cause(capsys, name, text, message):
    with pytest.raises(SystemExit):
        planned(capsys, **{name: text})
    assert message in capsys.readouterr().err


def schedule(kinds, rate, steps, first=2.0, last=0.9):
    return [Phase(first * (last / first) ** (n / kinds), rate, steps) for n in range(kinds)]


@pytest.mark.parametrize(
    ("kinds", "first", "delta", "slack"),
    [(100, 60, 1e-5, 1.002), (7, 1, 1e-9, 1.002), (3000, 300, 1e-7, 1.005), (9, 1e4, 1e-11, 1.01)],
)
@pytest.mark.parametrize("rate", [1, 1 - 1e-9])
def test_a_schedule_bounds_the_closed_form(kinds, first, delta, slack, rate):
    phases = schedule(kinds, rate, 3, first, first / 2)
    exact = exact_epsilon(math.sqrt(sum(n / noise**2 for noise, _, n in phases)), delta)
    assert exact * (1 - 1e-7) <= composed_epsilon(phases, delta) <= slack * exact


@settings(max_examples=8)
@given(
    st.lists(
        st.builds(Phase, st.floats(0.7, 8), st.floats(0.002, 1), st.integers(1, 40)),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from([1e-3, 1e-8]),
)
def test_composing_at_once_agrees_with_dp_accounting(phases, delta):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=2**-7)
    for phase in phases:
        accountant.compose(phase.event())
    theirs = accountant.get_epsilon(delta)
    assert epsilon_on_grid(phases, 2**-7, delta) == pytest.approx(theirs, rel=1e-5, abs=1e-7)


def test_a_schedule_builds_no_distribution_point_by_point(monkeypatch):
    monkeypatch.delattr(dp_accounting.pld.privacy_loss_distribution, "from_gaussian_mechanism")
    theirs = PRVAccountant()
    theirs.history = phases = schedule(12, 0.02, 30)
    assert composed_epsilon(phases, 1e-5) == pytest.approx(theirs.get_epsilon(1e-5), abs=0.015)
