"""Raw values that a loop keeps, and then steers later steps by."""

from collections import defaultdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.optim.lr_scheduler import ReduceLROnPlateau

from eachgrad import EachgradError
from tests.privacy.helpers import small_case, weights
from tests.privacy.opacus_loop import Loop


def private_loop(batch_size=6):
    loop = Loop(small_case(18), batch_size=batch_size, noise_multiplier=1.0)
    loop.optimizer.param_groups[0]["lr"] = 0.01
    return loop


def take_step(loop, loss):
    loop.optimizer.zero_grad()
    loss.backward()
    loop.optimizer.step()


def remember(kept, loss):
    kept["level"] = 0.9 * kept["level"] + 0.1 * loss.item()


def balanced(state, loss):
    return loss / state["level"]


def keeps_it_in_a_dict(loop):
    running = {"level": 1.0}
    for x, y in loop.loader:
        error = F.mse_loss(loop.model(x), y)
        take_step(loop, balanced(running, error))
        remember(running, error)


class Meter:
    def __init__(self):
        self.seen, self.calls = [2.0], 0

    def note(self, value):
        self.seen.append(value)
        self.calls += 1

    def typical(self):
        return float(np.median(self.seen))


def relative(loss, meter):
    return loss / meter.typical()


def keeps_it_in_an_object(loop):
    meter = Meter()
    for x, y in loop.loader:
        error = F.mse_loss(loop.model(x), y)
        take_step(loop, relative(error, meter))
        meter.note(error.item())


def plain_epoch(loop):
    losses, sizes = [], []
    for x, y in loop.loader:
        loss = F.mse_loss(loop.model(x), y)
        take_step(loop, loss)
        losses.append(loss.item())
        sizes.append(len(x))
    return losses, sizes


def sets_the_rate(loop):
    losses, _ = plain_epoch(loop)
    for group in loop.optimizer.param_groups:
        group["lr"] = 0.01 * np.mean(losses)
    plain_epoch(loop)


def sets_the_bound(loop):
    losses, _ = plain_epoch(loop)
    loop.optimizer.max_grad_norm = max(losses)
    plain_epoch(loop)


def keeps_a_tensor_as_the_rate(loop):
    for x, y in loop.loader:
        loss = F.mse_loss(loop.model(x), y)
        take_step(loop, loss)
        loop.optimizer.param_groups[0]["lr"] = 0.01 * loss.detach()


def trains_another_model_on_the_way(loop):
    encoder = torch.nn.Linear(3, 3).double()
    other = torch.optim.SGD(encoder.parameters(), lr=0.1)
    for x, y in loop.loader:
        take_step(loop, F.mse_loss(loop.model(encoder(x)), y))
        other.step()


@pytest.mark.parametrize(
    ("train", "steps", "message"),
    [
        (keeps_it_in_a_dict, 1, r"kept\[.*to the loss at .*state\["),
        (keeps_it_in_an_object, 1, r"meter\.note.*to the loss at .*typical"),
        (sets_the_rate, 3, "optimiser's lr"),
        (sets_the_bound, 3, "optimiser's max_grad_norm"),
        (keeps_a_tensor_as_the_rate, 1, "lr follows the data"),
        (trains_another_model_on_the_way, 1, "another batch"),
    ],
)
def test_no_step_is_released_that_a_raw_value_has_steered(train, steps, message):
    loop = private_loop()
    with pytest.raises(EachgradError, match=message):
        train(loop)
    assert len(loop.engine.accountant) == steps


@pytest.mark.parametrize(
    "metric",
    [
        lambda losses, sizes: np.mean(losses),
        lambda losses, sizes: losses[-1],
        lambda losses, sizes: torch.tensor(losses).float().sum(),
        lambda losses, sizes: np.dot(losses, sizes) / 18,
    ],
)
@pytest.mark.parametrize("wrapped", [True, False])
def test_a_plateau_on_the_training_loss_is_refused(metric, wrapped):
    loop = private_loop()
    scheduler = ReduceLROnPlateau(loop.optimizer if wrapped else loop.optimizer.original_optimizer)
    scheduler.step(metric(*plain_epoch(loop)))
    before = weights(loop.model)
    with pytest.raises(EachgradError, match="raw training loss"):
        plain_epoch(loop)
    assert torch.equal(weights(loop.model), before)


def annealed_epoch(loop, log, meter, step):
    base = {"kl": 0.5}
    for x, y in loop.loader:
        out = loop.model(x)
        terms = {"fit": F.mse_loss(out, y), "kl": out.square().mean()}
        beta = base["kl"] * (step + meter.calls + 1) / 101
        take_step(loop, terms["fit"] + beta * terms["kl"])
        log["kl"] += terms["kl"].item()
        meter.note(terms["fit"].item())
        step += 1
    return log["kl"], step


def test_logging_beside_schedules_that_ignore_the_data_is_accepted():
    loop, log, meter, step = private_loop(), defaultdict(float), Meter(), 0
    scheduler, public = ReduceLROnPlateau(loop.optimizer, patience=0), torch.ones(2, 3).double()
    for epoch in range(3):
        log["total"], step = annealed_epoch(loop, log, meter, step)
        with torch.no_grad():
            scheduler.step(epoch + loop.model(public).square().mean().item())
    assert (len(loop.engine.accountant), scheduler.get_last_lr()) == (9, [pytest.approx(1e-4)])
