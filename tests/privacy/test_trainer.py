"""The update is the one that the paper describes, whatever the options."""

import math
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.data import StackDataset, Subset, TensorDataset

from eachgrad import EachgradError, NotSeparable, per_sample
from eachgrad.privacy import epsilon_for
from eachgrad.privacy.data.transfer import to_device
from tests.privacy.helpers import (
    clipped,
    gradient_rows,
    linear_trainer,
    movement,
    small_case,
    trainer_for,
    weights,
)
from tests.zoo import Case, oracle
from tests.zoo.cases import squared_error

Pair = namedtuple("Pair", "x y")


@pytest.mark.parametrize("micro_batch", [None, 1, 5])
def test_a_noiseless_step_is_the_clipped_sum(micro_batch):
    case = small_case()
    rows = gradient_rows(case)
    bound = rows.norm(dim=1).median().item()
    trainer = trainer_for(case, max_norm=bound, micro_batch=micro_batch)
    assert_close(movement(case.model, trainer.step), clipped(rows, bound).sum(0))
    assert (trainer.steps_taken, trainer.epsilon()) == (1, math.inf)


def test_automatic_clipping_normalises():
    case = small_case()
    rows = gradient_rows(case)
    expected = (3 * rows / (rows.norm(dim=1, keepdim=True) + 0.01)).sum(0)
    trainer = trainer_for(case, max_norm=3.0, clipping="automatic")
    assert_close(movement(case.model, trainer.step), expected)


@pytest.mark.parametrize("named", [False, True])
def test_per_layer_clipping(named):
    case = small_case()
    rows = oracle(case)
    bounds = dict(zip(rows, [0.1, 0.2, 0.3, 9.0] if named else [0.5] * 4, strict=True))
    expected = torch.cat([clipped(rows[name].flatten(1), bounds[name]).sum(0) for name in rows])
    trainer = trainer_for(case, clipping="per_layer", max_norm=bounds if named else 1.0)
    assert_close(movement(case.model, trainer.step), expected)


@pytest.mark.parametrize(
    ("clipping", "max_norm"), [("flat", 5.0), ("per_layer", {"weight": 3.0, "bias": 4.0})]
)
def test_noise_is_scaled_to_the_whole_bound_once(clipping, max_norm):
    model = nn.Linear(200, 100).double()
    case = Case(model, (torch.zeros(6, 200).double(),), torch.zeros(6), lambda y, _: 0 * y.sum(1))
    trainer = trainer_for(
        case, clipping=clipping, max_norm=max_norm, noise_multiplier=2.0, micro_batch=2, seed=0
    )
    assert movement(model, trainer.step).std() == pytest.approx(10, rel=0.02)


@pytest.mark.parametrize("clipping", ["flat", "per_layer", "automatic"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_record_that_is_not_finite_contributes_zero(clipping, poison):
    case, clean = small_case(), small_case()
    case.targets[0, 0] = case.inputs[0][1, 0] = poison
    clean.inputs, clean.targets = (clean.inputs[0][2:],), clean.targets[2:]
    assert_close(
        movement(case.model, trainer_for(case, clipping=clipping).step),
        movement(clean.model, trainer_for(clean, clipping=clipping).step),
    )


def test_a_batch_that_the_engine_cannot_separate_goes_one_record_at_a_time(monkeypatch):
    def only_alone(processes, losses, parameters):
        if len(losses) > 1:
            raise NotSeparable
        return per_sample(losses, parameters)

    monkeypatch.setattr("eachgrad.privacy.processes.Processes.per_sample", only_alone)
    case = small_case()
    expected = clipped(gradient_rows(case), 1.0).sum(0)
    assert_close(movement(case.model, trainer_for(case, micro_batch=11).step), expected)


def test_batches_are_poisson_and_the_divisor_is_constant():
    _, released_sum = linear_trainer(torch.eye(40), batch_size=10, steps=300)
    taken = torch.stack([released_sum() for _ in range(300)])
    assert_close(taken, taken.round().clamp(0, 1))
    assert taken.mean() == pytest.approx(0.25, abs=0.015)
    assert taken.sum(1).var() == pytest.approx(40 * 0.25 * 0.75, rel=0.25)


@pytest.mark.parametrize("micro_batch", [None, 1])
def test_an_empty_batch_is_a_counted_step_of_noise(micro_batch):
    case, seen = small_case(), []
    trainer = trainer_for(
        case,
        dataset=StackDataset(x=case.inputs[0], y=case.targets),
        batch_losses=lambda batch: squared_error(case.model(batch["x"]), batch["y"]),
        non_private_callback=lambda losses, norms: seen.append(trainer.steps_taken),
        batch_size=1,
        steps=12,
        noise_multiplier=1.0,
        micro_batch=micro_batch,
        seed=0,
    )
    assert all(movement(case.model, trainer.step).ne(0).all() for _ in range(12))
    assert 0 < len(set(seen)) < 12
    assert trainer.epsilon() == epsilon_for(
        noise_multiplier=1.0, sample_rate=1 / 12, steps=12, delta=1e-6
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: list(zip(x, y, strict=True)),
        lambda x, y: [Pair(*pair) for pair in zip(x, y, strict=True)],
        lambda x, y: list(zip(x.numpy(), y.numpy(), strict=True)),
        lambda x, y: Subset(TensorDataset(x.repeat(2, 1), y.repeat(2, 1)), range(3, 15)),
        lambda x, y: Subset(TensorDataset(x, y), range(-12, 0)),
    ],
)
def test_kinds_of_dataset(build):
    case = small_case()
    expected = clipped(gradient_rows(case), 1.0).sum(0)
    trainer = trainer_for(case, dataset=build(case.inputs[0], case.targets))
    assert_close(movement(case.model, trainer.step), expected)


def test_batches_move_to_the_device_whatever_holds_them():
    class Encoded:
        def to(self, device):
            return device

    meta = torch.device("meta")
    moved = to_device({"pair": Pair(torch.ones(2), ["text"]), "encoded": Encoded()}, meta)
    assert (moved["pair"].x.device, moved["pair"].y, moved["encoded"]) == (meta, ["text"], meta)


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.randn_like(x), y


def stacked(records):
    return [torch.stack(column) for column in zip(*records, strict=True)]


def seeded_run(seed, **options):
    case = small_case(dropout=0.3)
    dataset = Jittered(case.inputs[0], case.targets)
    options = dict(batch_size=4, steps=5, noise_multiplier=1.0, sparsity=0.5, views=2, **options)
    trainer_for(case, dataset=dataset, micro_batch=3, seed=seed, **options).fit(progress=False)
    return weights(case.model)


def test_a_seed_fixes_the_run_and_leaves_the_global_state_alone():
    before = torch.get_rng_state()
    first = seeded_run(7)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(99)
    assert torch.equal(seeded_run(7), first)
    assert not torch.equal(seeded_run(7 + 2**32), first)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_and_a_collate_function_change_nothing():
    assert torch.equal(seeded_run(7, num_workers=2, collate_fn=stacked), seeded_run(7))


@pytest.mark.parametrize("noise_multiplier", [0.0, 1.0])
def test_torch_seed_fixes_neither_noise_nor_batches(noise_multiplier):
    def draw():
        torch.manual_seed(0)
        options = {"batch_size": 50 if noise_multiplier == 0 else 100, "steps": 1, "seed": None}
        return linear_trainer(torch.eye(100), noise_multiplier=noise_multiplier, **options)[1]()

    assert not torch.equal(draw(), draw())


def test_views_are_averaged_and_clipped_once():
    case = small_case()
    x, y = case.inputs[0], case.targets
    mirrored = Case(case.model, (-x,), y, case.losses)
    expected = clipped((gradient_rows(case) + gradient_rows(mirrored)) / 2, 0.5).sum(0)

    def batch_losses(batch):
        signs = torch.tensor([[1.0], [-1.0]]).repeat(len(batch[0]) // 2, 1)
        return squared_error(case.model(batch[0] * signs), batch[1])

    trainer = trainer_for(case, batch_losses=batch_losses, views=2, max_norm=0.5, micro_batch=5)
    assert_close(movement(case.model, trainer.step), expected)


@pytest.mark.parametrize(("mask_every", "period"), [(None, 2), (1, 1)])
def test_masks_rise_linearly_and_dropped_coordinates_get_no_noise(mask_every, period):
    options = {"batch_size": 2, "epochs": 3, "noise_multiplier": 1.0, "sparsity": 0.8}
    _, released_sum = linear_trainer(torch.ones(4, 20_000), mask_every=mask_every, **options)
    dropped = torch.stack([released_sum() == 0 for _ in range(6)])
    shares = torch.linspace(0, 0.8, 6 // period).repeat_interleave(period)
    assert_close(dropped.float().mean(1), shares, atol=0.015, rtol=0)
    # About one noisy sum in 10,000 rounds to zero.
    assert ((dropped[4] != dropped[5]).sum() < 20) == (period == 2)
    assert (dropped[3] & ~dropped[5]).sum() > 20


def test_the_mask_comes_before_clipping():
    _, released_sum = linear_trainer(torch.ones(1, 1000), batch_size=1, steps=1, sparsity=0.9)
    total = released_sum()
    assert total.count_nonzero() < 150
    assert total.norm() == pytest.approx(1.0, rel=1e-5)


def test_stale_gradients_never_reach_the_optimiser():
    case = small_case()
    frozen = case.model[0].bias.requires_grad_(False)
    expected = clipped(gradient_rows(case), 1.0).sum(0)
    for parameter in case.model.parameters():
        parameter.grad = torch.full_like(parameter, 1e6)
    with torch.no_grad():
        moved = movement(case.model, trainer_for(case).step)
    assert_close(moved, torch.cat([expected[:18], torch.zeros_like(frozen), expected[18:]]))


def test_only_what_the_optimiser_holds_is_clipped_and_groups_can_be_added():
    case = small_case()
    optimizer = torch.optim.SGD(case.model[3].parameters(), lr=12)
    trainer = trainer_for(case, optimizer, steps=2)
    expected = clipped(gradient_rows(case)[:, 24:], 1.0).sum(0)
    assert_close(movement(case.model[3], trainer.step), expected)
    optimizer.add_param_group({"params": case.model[0].parameters()})
    expected = clipped(gradient_rows(case), 1.0).sum(0)
    assert_close(movement(case.model, trainer.step), expected)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adafactor", "RMSprop", "LBFGS", "SparseAdam"])
def test_optimisers_lower_the_loss(name):
    case = small_case()
    before = case.losses(case.model(*case.inputs), case.targets).mean()
    optimizer = getattr(torch.optim, name)(case.model.parameters(), lr=0.01)
    trainer_for(case, optimizer, steps=3).fit(progress=False)
    assert case.losses(case.model(*case.inputs), case.targets).mean() < before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_have_their_parameters_dtype_and_layout(dtype):
    model = nn.Conv2d(3, 4, 3).to(dtype, memory_format=torch.channels_last)
    x, y = torch.randn(4, 3, 5, 5, dtype=dtype), torch.randn(4, 4, 3, 3, dtype=dtype)
    trainer_for(Case(model, (x,), y, squared_error), noise_multiplier=1.0).step()
    assert (model.weight.grad.dtype, model.weight.grad.stride()) == (dtype, model.weight.stride())


def test_scheduler_average_and_callback_follow_each_update():
    case, log = small_case(), []
    optimizer = torch.optim.SGD(case.model.parameters(), lr=1.0)
    average = AveragedModel(case.model, multi_avg_fn=get_ema_multi_avg_fn(0.75))
    trainer_for(
        case,
        optimizer,
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        callback=lambda trainer: log.append((trainer.steps_taken, weights(case.model))),
        average=average,
        steps=2,
        micro_batch=4,
    ).fit(progress=False)
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert [step for step, _ in log] == [1, 2]
    assert_close(weights(average), 0.75 * log[0][1] + 0.25 * log[1][1])


def test_losses_and_norms_come_only_on_request():
    case, seen = small_case(), []
    expected = case.losses(case.model(*case.inputs), case.targets), gradient_rows(case).norm(dim=1)
    trainer = trainer_for(case, non_private_callback=lambda *values: seen.append(values))
    assert trainer.step() is None
    assert_close(seen, [expected])


def test_fit_spends_the_target_and_no_more(capsys):
    case = small_case()
    trainer = trainer_for(case, batch_size=5, epochs=2, epsilon=3.0)
    assert (trainer.steps, trainer.epsilon()) == (5, 0.0)
    trainer.step()
    trainer.fit()
    assert 2.99 < trainer.epsilon() <= 3.0
    assert trainer.epsilon(delta=1e-3) < 2.5
    assert f"ε={math.ceil(trainer.epsilon() * 1000) / 1000:.3f}" in capsys.readouterr().err
    before = weights(case.model)
    with pytest.raises(EachgradError, match="All 5 planned steps"):
        trainer.step()
    assert torch.equal(weights(case.model), before)


def test_an_interrupted_step_costs_nothing_and_is_repeated_exactly():
    def interrupt_once(losses, norms):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt

    calls, case, twin = [], small_case(), small_case()
    options = {"noise_multiplier": 1.0, "micro_batch": 4, "seed": 3}
    trainer = trainer_for(case, non_private_callback=interrupt_once, **options)
    with pytest.raises(KeyboardInterrupt):
        trainer.step()
    assert trainer.epsilon() == 0
    trainer.step()
    trainer_for(twin, **options).step()
    assert torch.equal(weights(case.model), weights(twin.model))
