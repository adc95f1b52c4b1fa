"""Float16 autocast, with and without a GradScaler."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from eachgrad import EachgradError
from eachgrad.compat.opacus import BatchMemoryManager
from tests.privacy.helpers import clipped, gradient_rows, movement, small_case, weights
from tests.privacy.opacus_loop import Loop, expected_sum, spent


def single(case):
    case = copy.deepcopy(case)
    case.model, case.targets = case.model.float(), case.targets.float()
    case.inputs = tuple(x.float() for x in case.inputs)
    return case


def train(loop, scaler, loader=None, unscales=False, half=True, loss=None):
    for batch in loader or loop.loader:
        loop.optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, half):
            value = (loss or loop.loss)(batch)
        assert value.item() != 0
        scaler.scale(value).backward()
        if unscales:
            scaler.unscale_(loop.optimizer)
            nn.utils.clip_grad_norm_(loop.model.parameters(), 1e-3)
        loop.optimizer.step() if unscales == "and steps itself" else scaler.step(loop.optimizer)
        scaler.update()


@pytest.mark.parametrize("unscales", [False, True, "and steps itself"])
@pytest.mark.parametrize("scale", [2.0**16, 1000.0])
def test_the_update_is_the_unscaled_one(unscales, scale):
    loop, scaler = Loop(), torch.amp.GradScaler("cpu", init_scale=scale)
    moved = movement(loop.model, lambda: train(loop, scaler, unscales=unscales, half=False))
    assert_close(moved, expected_sum(small_case()))


def test_a_noisy_float16_run_is_the_same_with_and_without_a_scaler():
    def run(enabled):
        options = {"noise_multiplier": 1.0, "noise_generator": torch.Generator().manual_seed(1)}
        loop = Loop(single(small_case()), batch_size=4, **options)
        loop.optimizer.param_groups[0]["lr"] = 0.1
        train(loop, torch.amp.GradScaler("cpu", enabled=enabled))
        assert loop.engine.get_epsilon(1e-5) == spent(3)
        return weights(loop.model)

    assert torch.equal(run(True), run(False))


@pytest.mark.parametrize("target", [1.0, 1000.0, math.inf])
def test_no_record_skips_a_step_or_moves_the_scale(target):
    case = small_case()
    case.targets[0] = target  # At 1,000 the scaled gradient is far past float16's range.
    expected = clipped(gradient_rows(case), 1.0).nan_to_num(0, 0, 0).sum(0)
    loop, scaler = Loop(single(case)), torch.amp.GradScaler("cpu", growth_interval=1)
    before, options = scaler.state_dict(), {"data_loader": loop.loader, "optimizer": loop.optimizer}
    with BatchMemoryManager(max_physical_batch_size=5, **options) as pieces:
        moved = movement(loop.model, lambda: train(loop, scaler, pieces))
    assert_close(moved, expected.float(), atol=0.02, rtol=0)
    assert (scaler.state_dict(), len(loop.engine.accountant)) == (before, 1)


class WithOwnLoss(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.layers, self.size = small_case().model, size

    def forward(self, x, y):
        out = self.layers(x)
        return {"loss": self.size * F.mse_loss(out.to(y.dtype), y), "out": out}


@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize("size", [1e-7, 100.0])
@pytest.mark.parametrize("where", ["loop", "model"])
def test_gradients_of_any_size_survive(where, size, scaled):
    case = small_case()
    expected = size * gradient_rows(case).sum(0)
    case.model = WithOwnLoss(size)
    loop = Loop(single(case), max_grad_norm=1e6)

    def loss(batch):
        found = loop.model(*batch)
        return found["loss"] if where == "model" else size * F.mse_loss(found["out"], batch[1])

    train(loop, torch.amp.GradScaler("cpu", enabled=scaled), loss=loss)
    released = 12 * nn.utils.parameters_to_vector(p.grad for p in loop.model.parameters())
    assert (released - expected).norm() < 3e-3 * expected.norm()


def test_a_scaled_loss_that_passes_through_float16_in_the_loop_is_refused():
    loop, head = Loop(single(small_case())), torch.ones(2, 2)

    def loss(batch):
        return F.mse_loss(loop.model(batch[0]) @ head, batch[1])

    with pytest.raises(EachgradError, match=r"float16 at .*@ head.*outside autocast"):
        train(loop, torch.amp.GradScaler("cpu"), loss=loss)
    assert len(loop.engine.accountant) == 0


def test_empty_batches_are_steps_under_a_scaler_too():
    options = {"noise_multiplier": 1.0, "noise_generator": torch.Generator().manual_seed(1)}
    loop, sizes = Loop(single(small_case(6)), batch_size=1, **options), []
    loop.optimizer.param_groups[0]["lr"] = 0.1

    def loss(batch):
        sizes.append(len(batch[0]))
        return F.mse_loss(loop.model(batch[0]), batch[1])

    train(loop, torch.amp.GradScaler("cpu"), loss=loss)
    assert (0 in sizes, len(loop.engine.accountant)) == (True, 6)
    assert weights(loop.model).isfinite().all()
