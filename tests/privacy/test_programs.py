"""Both routes refuse every program that mixes records, and train every one that does not."""

import itertools
import random
import re
from functools import cache

import numpy as np
import pytest
import torch

from eachgrad import SamplesInteract
from eachgrad.privacy.mechanism.keystream import Stream
from tests.privacy.helpers import clipped, weights
from tests.privacy.programs import (
    ROUTES,
    gradient_alone,
    gradients_alone,
    through_drop_in,
    through_trainer,
)
from tests.privacy.programs.mixers import MIXERS
from tests.privacy.programs.program import map_floats
from tests.privacy.programs.valid import VALID

RELEASED_SUM = {"trainer": through_trainer, "drop_in": through_drop_in}
MOST_POISSON_STEPS = 300


@pytest.fixture(autouse=True)
def seeded_python_and_numpy():
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    yield
    random.setstate(states[0])
    np.random.set_state(states[1])


def refusal(running, steps):
    """Steps until one is refused. Returns the error, and the weights and ε before that step."""
    for _ in range(steps):
        before = weights(running.program.model), running.epsilon()
        try:
            running.step()
        except SamplesInteract as error:
            return error, *before
    pytest.fail(f"Not refused within {steps} step(s).")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", MIXERS)
def test_a_mixer_is_refused_and_nothing_is_spent(name, route):
    mixer = MIXERS[name]
    program = mixer.build()
    # Real noise and a learning rate, so that a released step would show in both.
    running = ROUTES[route](program, mixer.steps, noise=20.0, lr=1e-3)
    error, weights_before, epsilon_before = refusal(running, mixer.steps)
    assert torch.equal(weights(program.model), weights_before)
    assert running.epsilon() == epsilon_before
    if mixer.flows:
        named = re.findall(r"mixers\.py\W{1,3}(?:line )?(\d+)", str(error))
        assert any(int(line) in mixer.lines() for line in named), str(error)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", [name for name, mixer in MIXERS.items() if mixer.steps > 1])
def test_no_step_that_mixed_is_released_before_the_refusal(name, route):
    mixer = MIXERS[name]
    program = mixer.build()
    # A fresh program for each record, since some remember the one before.
    alone = torch.stack([gradient_alone(mixer.build(), record) for record in program.dataset])
    expected, running = clipped(alone, 1.0).sum(0), ROUTES[route](program, mixer.steps)

    def release_every_step():
        for _ in range(mixer.steps):
            assert (running.step() - expected).norm() < 1e-4

    with pytest.raises(SamplesInteract):
        release_every_step()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", [name for name in MIXERS if name.startswith(("gpt2", "bert"))])
def test_an_error_about_padding_does_not_blame_the_embedding(name, route):
    with pytest.raises(SamplesInteract, match="padding") as refused:
        RELEASED_SUM[route](MIXERS[name].build())
    assert "max_norm" not in str(refused.value)


def valid_cases(keep=lambda entry: True):
    return [
        (name, route)
        for name, entry in VALID.items()
        for route in ROUTES
        if keep(entry) and (route == "trainer" or not entry.trainer_only)
    ]


@cache
def each_alone(name):
    return gradients_alone(VALID[name].build())


def bound_for(name):
    """The median norm, so that some records are clipped and some are not."""
    return each_alone(name).norm(dim=1).quantile(0.5).item()


@cache
def sum_of_all(name, route):
    return RELEASED_SUM[route](VALID[name].build(), max_norm=bound_for(name))


def rounding(name):
    """How far rounding may move a sum."""
    return bound_for(name) * (0.25 if VALID[name].bfloat16 else 2e-4)


@pytest.mark.parametrize(("name", "route"), valid_cases(lambda entry: not entry.random))
def test_a_valid_program_releases_the_sum_of_its_records_alone(name, route):
    expected = clipped(each_alone(name), bound_for(name)).sum(0)
    assert (sum_of_all(name, route) - expected).norm() <= rounding(name) < expected.norm() / 4


@pytest.mark.parametrize(("name", "route"), valid_cases(lambda entry: entry.random))
def test_a_valid_random_program_is_accepted_on_every_step(name, route):
    program, bound = VALID[name].build(), 1e-3
    steps = 1 if VALID[name].library else 5
    released = RELEASED_SUM[route](program, steps, max_norm=bound)
    assert 1e-3 * bound < released.norm() <= 1.001 * bound * len(program.dataset)


@pytest.mark.parametrize(("name", "route"), valid_cases())
def test_a_valid_program_takes_poisson_batches_of_any_size(name, route, monkeypatch):
    """Draws are passed over until they have these sizes. sweep_programs.py takes every draw."""
    sizes = iter((1, 0, 2) if VALID[name].library else (2, 3, 2, 1, 4, 0))
    draw = Stream.poisson_sample

    def next_size(stream, size, rate):
        wanted = next(sizes, None)
        draws = (draw(stream, size, rate) for _ in range(1000))
        return next(drawn for drawn in draws if wanted is None or len(drawn) == min(wanted, size))

    monkeypatch.setattr(Stream, "poisson_sample", next_size)
    check_poisson_batches(name, route)


def check_poisson_batches(name, route):
    entry, bound = VALID[name], bound_for(name)
    program = entry.build()
    alone = clipped(each_alone(name), bound)
    # The models have dimensions of 2 and 3. The large ones wait for fewer sizes, to save time.
    batch_size, unseen = (1, {0, 1, 2}) if entry.library else (2, {0, 1, 2, 3})
    running = ROUTES[route](program, MOST_POISSON_STEPS, batch_size, max_norm=bound)
    while unseen and running.steps_taken < MOST_POISSON_STEPS:
        released = running.step()
        # With rand_on_empty an empty batch has a made-up row, which must count for nothing.
        size = running.rows if released.norm() > 1e-8 * bound else 0
        unseen.discard(size)
        if entry.random:
            assert released.norm() <= (1.001 * size + 1e-8) * bound
        else:
            assert size == running.rows or (program.rand_on_empty and running.rows == 1)
            batches = itertools.combinations(range(len(alone)), size)
            errors = [(released - alone[list(batch)].sum(0)).norm() for batch in batches]
            assert min(errors) <= rounding(name)
    assert not unseen


def has_floats(record):
    found = []
    map_floats(lambda values: found.append(values) or values, record)
    return bool(found)


def with_one_nan(values):
    values = values.clone(memory_format=torch.contiguous_format)
    values.view(-1)[0] = torch.nan
    return values


# In bfloat16, rounding alone moves a sum by too much of the bound for this to tell anything.
@pytest.mark.parametrize(
    ("name", "route"), valid_cases(lambda entry: not (entry.random or entry.bfloat16))
)
def test_removing_a_record_moves_the_sum_by_at_most_the_bound(name, route):
    entry, bound = VALID[name], bound_for(name)
    program = entry.build()
    # Among ragged records the second is the longest, so removing it also changes the padding.
    record = program.dataset.pop(1)
    without = RELEASED_SUM[route](program, max_norm=bound)
    assert (sum_of_all(name, route) - without).norm() <= bound + rounding(name)
    if not has_floats(record):
        return
    program, nan = entry.build(), map_floats(with_one_nan, record)
    # A gradient that is not finite counts as zero.
    own_share = bound if gradient_alone(program, nan).isfinite().all() else 0.0
    program.dataset[1] = nan
    running = ROUTES[route](program, steps=2, max_norm=bound)
    assert (running.step() - without).norm() <= own_share + rounding(name)
    program.dataset[1] = map_floats(lambda values: 1e8 * values, record)
    assert (running.step() - without).norm() <= bound + rounding(name)
