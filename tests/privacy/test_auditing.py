"""The audit: it comes close to a true ε, never passes it, and catches each mechanism's faults."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.stats import binom, norm
from torch import nn

from eachgrad import InvalidArgument, PrivateTrainer
from eachgrad.gradients.whitening import Whitener
from eachgrad.kernels.cpu import noise
from eachgrad.privacy import Whitening, audit
from eachgrad.privacy.accounting import Phase
from eachgrad.privacy.auditing import bounds
from eachgrad.privacy.auditing.bounds import Rates
from eachgrad.privacy.auditing.scores import Scores
from eachgrad.privacy.checks.policy import Policy
from eachgrad.privacy.data.people import PeopleRecords
from eachgrad.privacy.mechanism import Clipper, Mechanism, PoissonSampler
from eachgrad.privacy.run import Run
from tests.privacy.audited import audited
from tests.privacy.helpers import small_case, trainer_for, weights


@pytest.fixture
def quick(monkeypatch):
    """A coarse fit, which is up to a sixth lower, and no reruns of the canaries' own loss."""
    monkeypatch.setattr(Policy, "compare_if_due", lambda *_: None)
    monkeypatch.setattr(Run, "rehearse", lambda *_, **__: None)
    monkeypatch.setattr(bounds, "_BISECTIONS", 2)


def around(patch, owner, name, wrapper):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def scale_noise(patch, factor):
    def scaled(add, values, words, deviation, *rest):
        return add(values, words, deviation * factor, *rest)

    around(patch, noise, "add_gaussian", scaled)


def a_quarter_of_the_noise(patch):
    scale_noise(patch, 1 / 4)


def the_same_batch_every_step(patch):
    around(patch, Run, "requests", lambda requests, run, step: requests(run, 0))


def twice_the_sample_rate(patch):
    def doubled(draw, sampler, *args):
        return draw(replace(sampler, rate=2 * sampler.rate), *args)

    around(patch, PoissonSampler, "draw", doubled)


def no_clipping(patch):
    patch.setattr(Clipper, "_weights", lambda clipper, norms: torch.ones_like(norms))


def twice_the_bound(patch):
    around(patch, Clipper, "_weights", lambda weights, clipper, norms: 2 * weights(clipper, norms))


def the_whole_bound_for_each_layer(patch):
    def each(by_layer, clipper, layers):
        return by_layer(replace(clipper, layer_bounds=dict.fromkeys(layers, clipper.bound)), layers)

    around(patch, Clipper, "weights_by_layer", each)


def only_the_noise_is_masked(patch):
    def release(original, run, step, *args):
        bare = {name: step.sums[name] * ~keep for name, keep in step.keep.items()}
        original(run, step, *args)
        for name, part in bare.items():
            step.parameters[name].grad += part / step.mechanism.divisor

    def unmasked(gradients, run, step, *args):
        return gradients(run, replace(step, keep={}), *args)

    around(patch, Run, "_gradients", unmasked)
    around(patch, Run, "release", release)


def whitening_after_clipping(patch):
    def release(original, run, step, *args):
        for name, matrix in step.whitener.matrices.items():
            step.sums[name] = step.whitener.axes[name].multiplied(step.sums[name], matrix)
        original(run, step, *args)

    patch.setattr(Whitener, "apply", lambda whitener, grads: None)
    around(patch, Run, "release", release)


def each_item_is_clipped_by_itself(patch):
    def by_item(requests, records, indices, stream):
        return [
            request._replace(
                members=tuple(m._replace(items=(m.items[n],), total=1) for m in request.members)
            )
            for request in requests(records, indices, stream)
            for n in range(len(request.members[0].items))
        ]

    around(patch, PeopleRecords, "requests", by_item)


def the_noise_keeps_the_first_bound(patch):
    def noised(original, mechanism, *args, **kwargs):
        return original(mechanism.bounded_by(0.3), *args, **kwargs)

    around(patch, Mechanism, "noised", noised)


def every_group_in_every_step(patch):
    around(patch, PoissonSampler, "draw", lambda draw, sampler, stream, *_: draw(sampler, stream))


PUBLIC = torch.rand(200, 100, generator=torch.Generator().manual_seed(0))
LAYER_BOUNDS = {"0.weight": 2.0, "0.bias": 0.1, "2.weight": 1.0, "2.bias": 0.1}
FAULTS = [
    ({}, a_quarter_of_the_noise),
    ({}, no_clipping),
    ({}, twice_the_sample_rate),
    ({"steps": 20, "batch_size": 250, "noise_multiplier": 1.0}, the_same_batch_every_step),
    ({"clipping": "automatic"}, twice_the_bound),
    ({"clipping": "per_layer"}, the_whole_bound_for_each_layer),
    ({"clipping": "per_layer", "max_norm": LAYER_BOUNDS}, a_quarter_of_the_noise),
    ({"clipping": "adaptive", "clip_quantile": 0.9, "steps": 12}, the_noise_keeps_the_first_bound),
    ({"log": True}, a_quarter_of_the_noise),
    ({"bands": 4, "steps": 16, "batch_size": 625}, every_group_in_every_step),
    ({"sparsity": 0.5, "mask_every": 1}, only_the_noise_is_masked),
    ({"whiten": Whitening(PUBLIC, block=37)}, whitening_after_clipping),
    ({"user_ids": range(5000), "max_per_user": 2}, each_item_is_clipped_by_itself),
]


@pytest.mark.parametrize(("options", "fault"), FAULTS, ids=[f.__name__ for _, f in FAULTS])
def test_a_mechanism_passes_and_its_fault_is_caught(options, fault, monkeypatch, quick):
    trainer = audited(micro_batch=None, **options)
    sound = audit(trainer, runs=2, seed=0)
    assert 0.4 * sound.claimed < sound.epsilon < sound.claimed
    assert "not refuted" in str(sound)
    fault(monkeypatch)
    broken = audit(trainer, seed=0)
    assert broken.refutes_claim
    assert "REFUTED" in str(broken)


def test_many_canaries_come_close_to_the_claim_and_catch_a_fifth_less_noise(quick, monkeypatch):
    monkeypatch.setattr(bounds, "_BISECTIONS", 5)
    trainer = audited(records=90_000, width=320, micro_batch=None)
    found = audit(trainer, runs=5, confidence=0.99, seed=0)
    assert (found.planted, found.absent) == (450_000, 500_000)
    assert 0.9 < found.direct_epsilon < 1.35 < found.epsilon < found.claimed < 1.5
    scale_noise(monkeypatch, 0.8)
    assert audit(trainer, confidence=0.99, seed=0).refutes_claim


def test_an_audit_changes_nothing():
    def trained(is_audited):
        case, called = small_case(records=40, dropout=0.2), []
        optimizer = torch.optim.Adam(case.model.parameters())
        trainer = trainer_for(
            case,
            optimizer,
            batch_size=10,
            steps=4,
            noise_multiplier=1.0,
            seed=0,
            sparsity=0.5,
            mask_every=2,
            clipping="adaptive",
            log=called.append,
            callback=called.append,
            non_private_callback=lambda *raw: called.append(raw),
        )
        for _ in range(3):
            trainer.step()
        if is_audited:
            grads = [p.grad for p in case.model.parameters()]
            before = copy.deepcopy((grads, torch.get_rng_state(), trainer.epsilon()))
            audit(trainer)
            after = [p.grad for p in case.model.parameters()], torch.get_rng_state()
            torch.testing.assert_close((*after, trainer.epsilon()), before, rtol=0, atol=0)
        trainer.fit(progress=False)
        return weights(case.model), trainer.epsilon(), len(called)

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


def test_a_seed_repeats_an_audit_and_the_trainers_own_does_not(quick):
    trainer = audited(records=2000, width=50, seed=0)
    assert audit(trainer, seed=1) == audit(trainer, seed=1)
    assert audit(trainer) != audit(trainer)


@settings(max_examples=10)
@given(
    block=st.sampled_from([None, 4, 5, 512]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    clipping=st.sampled_from(["flat", "per_layer"]),
    sparsity=st.sampled_from([0.0, 0.5]),
    views=st.integers(1, 2),
    user_ids=st.sampled_from([None, range(8)]),
)
def test_a_canary_moves_its_own_direction_by_the_bound_and_no_other(block, dtype, **options):
    model = nn.Sequential(nn.Conv2d(5, 6, 2), nn.Flatten(), nn.Linear(6 * 3, 7))
    model.to(dtype, memory_format=torch.channels_last)
    whiten = block and Whitening(torch.rand(9, 5, 2, 4, dtype=dtype), block=block)
    plan = {"batch_size": 8, "steps": 1, "noise_multiplier": 1e-6, "micro_batch": 4}
    trainer, readings = audited(8, model=model, whiten=whiten, **plan, **options), []
    with pytest.MonkeyPatch.context() as patch:
        around(patch, Scores, "add", lambda add, *args: (readings.append(args[1]), add(*args)))
        patch.setattr(Rates, "fitted_epsilon", lambda *_: 0.0)  # Slow, with so little noise.
        audit(trainer, seed=0)
    ((match, energy, is_exposed),) = readings
    full = 1 / 4 if options["clipping"] == "per_layer" else 1
    assert {round(x / full, 4) for x in energy.tolist()} == ({0, 1} if options["sparsity"] else {1})
    torch.testing.assert_close(match, energy * (torch.arange(len(match)) < 8), rtol=0, atol=1e-4)
    assert not is_exposed.any()


def test_a_compiled_step_is_audited_as_such(quick, without_inductor, monkeypatch):
    twins, model = [], nn.Linear(100, 100)
    around(monkeypatch, PrivateTrainer, "_twin", lambda f, *a: twins.append(f(*a)) or twins[-1])
    options = {"model": model, "whiten": PUBLIC, "clipping": "adaptive"}
    eager, compiled = (audit(audited(compile=x, **options), seed=0) for x in (False, True))
    assert [twin._run.tracer.compiled_passes > 0 for twin in twins] == [False, True]
    assert compiled.epsilon == eager.epsilon > eager.claimed / 2


def test_an_adaptive_bound_stays_within_float16(quick):
    model = nn.Linear(100, 50, dtype=torch.float16)
    plan = {"steps": 100, "batch_size": 100, "noise_multiplier": 1.0}
    found = audit(
        audited(1000, model=model, clipping="adaptive", clip_quantile=0.9, **plan), seed=0
    )
    assert found.claimed / 2 < found.epsilon < found.claimed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_in_half_precision(dtype, quick):
    found = audit(audited(model=nn.Linear(100, 200, dtype=dtype)), seed=0)
    assert found.claimed / 2 < found.epsilon < found.claimed


@pytest.mark.parametrize(
    ("options", "given", "message"),
    [
        ({}, {"runs": 0}, "runs must be"),
        ({}, {"confidence": 95}, "confidence must be"),
        ({}, {"seed": -1}, "seed must be"),
        ({"noise_multiplier": 0.0}, {}, "no claim"),
        ({"model": nn.Linear(1, 1, bias=False)}, {}, "two or more"),
    ],
)
def test_what_cannot_be_audited_is_refused(options, given, message):
    with pytest.raises(InvalidArgument, match=message):
        audit(audited(**options), **given)


def test_too_few_canaries_give_a_bound_of_zero():
    assert audit(audited(records=4, model=nn.Linear(1, 1)), seed=0).epsilon == 0


def gaussian_epsilon(shift, delta):
    """The closed form of Balle and Wang (2018)."""

    def excess(e):
        return (
            norm.cdf(shift / 2 - e / shift) - np.exp(e) * norm.cdf(-shift / 2 - e / shift) - delta
        )

    return brentq(excess, 0, 100)


def test_the_fit_agrees_with_the_closed_form_for_a_gaussian():
    false = np.array([0.3, 0.01])
    rates = Rates(norm.cdf(norm.ppf(false) + np.array([0.2, 0.8])), false)
    for planned in (Phase(1.0, 1.0, 4), Phase(20.0, 1.0, 9)):
        assert 0.99 < rates.fitted_epsilon([planned], 1e-5) / gaussian_epsilon(0.8, 1e-5) <= 1


def test_false_alarms_are_no_commoner_than_the_confidence_allows():
    """Both attacks are the best possible, and every threshold of each is as strong as the claim."""
    generator, trials, risk = np.random.default_rng(0), 2000, 0.5

    def alarms(scores, is_alarm):
        return sum(is_alarm(Rates.of(*scores(), 1 - risk)) for _ in range(trials))

    def gaussian():
        return generator.normal(1, 1, 60), generator.normal(0, 1, 200)

    def laplace():
        return generator.laplace(1, 1, 60), generator.laplace(0, 1, 200)

    def passes_shift_one(rates):
        return (norm.ppf(rates.least_true) - norm.ppf(rates.most_false)).max() > 1

    most = binom.ppf(0.999, trials, risk)
    assert 0 < alarms(gaussian, passes_shift_one) <= most
    assert 0 < alarms(laplace, lambda rates: rates.epsilon(0) > 1) <= most


def test_each_confidence_limit_fails_as_often_as_it_may():
    """With one threshold, each of the two limits has half of the risk."""
    generator = np.random.default_rng(0)
    low = high = 0
    for planted, absent in zip(
        generator.random((4000, 2000)), generator.random((4000, 15)), strict=True
    ):
        rates, true_rate = Rates.of(planted, absent, 0.8), 1 - np.sort(absent)[-7]
        low += rates.most_false.item() < true_rate
        high += rates.least_true.item() > true_rate
    assert 330 < low < 460
    assert 330 < high < 460
