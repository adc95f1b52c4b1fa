"""Several of the loader's batches in one step, against each record alone in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from eachgrad import EachgradError, SamplesInteract
from eachgrad.compat.opacus import BatchMemoryManager, PrivacyEngine
from tests.privacy.helpers import clipped, gradient_rows, small_case, torch_is_as_it_was
from tests.privacy.opacus_loop import spent

FAINT, BOUND = 1e-12, 1.0


class Accumulating:
    """The weights stay put. It notes the records that each release was made of."""

    def __init__(self, batch_size=2, case=None, **options):
        case = case or small_case()
        self.rows, self.engine = gradient_rows(small_case()), PrivacyEngine()
        self.batch_size, self.drawn, self.releases = batch_size, [], []
        dataset = TensorDataset(*case.inputs, case.targets, torch.arange(12))
        self.model, self.optimizer, self.loader = self.engine.make_private(
            module=case.model,
            optimizer=torch.optim.SGD(case.model.parameters(), lr=0.0),
            data_loader=DataLoader(dataset, batch_size),
            **{"noise_multiplier": FAINT, "max_grad_norm": BOUND} | options,
        )
        self.optimizer.attach_step_hook(self._note)

    def _note(self, optimizer):
        grads = torch.cat([p.grad.flatten() for p in self.model.parameters()])
        self.releases.append((grads, self.drawn))
        self.drawn = []

    def loss(self, batch):
        self.drawn.append(batch[2])
        return F.mse_loss(self.model(batch[0]), batch[1])

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def check(self, batches, divisors):
        assert [len(drawn) for _, drawn in self.releases] == batches
        for (grads, drawn), divisor in zip(self.releases, divisors, strict=True):
            expected = clipped(self.rows, BOUND)[torch.cat(drawn)].sum(0) / divisor
            assert_close(grads.double(), expected, atol=1e-6, rtol=1e-5)
        assert len(self.engine.accountant) == sum(batches)
        assert torch_is_as_it_was()


def in_place(loss, k):
    loss /= k
    return loss


@pytest.mark.parametrize(
    "share", [lambda loss, k: loss / k, lambda loss, k: 1 / k * loss, in_place]
)
def test_the_update_is_that_of_one_large_batch(share):
    loop = Accumulating()
    norms = loop.rows.norm(dim=1)
    assert norms.min() < BOUND < norms.max()
    for _ in range(2):
        for n, batch in enumerate(loop.loader, 1):
            share(loop.loss(batch), 3).backward()
            if n % 3 == 0:
                loop.step()
    loop.check([3] * 4, [3 * 2] * 4)
    assert any(len(set(torch.cat(d).tolist())) < len(torch.cat(d)) for _, d in loop.releases)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_losses_that_are_not_divided_add_up(reduction):
    loop = Accumulating(batch_size=3, loss_reduction=reduction)
    for n, (x, y, numbers) in enumerate(loop.loader, 1):
        loop.drawn.append(numbers)
        getattr((loop.model(x) - y).square().mean(1), reduction)().backward()
        if n % 2 == 0:
            loop.step()
    loop.check([2, 2], [3 if reduction == "mean" else 1] * 2)


@pytest.mark.parametrize(
    ("ending", "batches"),
    [
        ("step", [4, 2, 4, 2]),
        ("step after", [4, 2, 4, 2]),
        ("drop", [4, 4]),
        ("carry", [4, 6]),
        ("count on", [4, 4, 4]),
    ],
)
def test_the_usual_ways_to_end_an_epoch(ending, batches):
    loop = Accumulating()
    for epoch in range(2):
        if ending == "drop":
            loop.optimizer.zero_grad()
            loop.drawn.clear()
        for n, batch in enumerate(loop.loader, 1 + 6 * epoch * (ending == "count on")):
            (loop.loss(batch) / 4).backward()
            if n % 4 == 0 or (ending == "step" and n == 6):
                loop.step()
        if ending == "step after":
            loop.step()
    loop.check(batches, [4 * 2] * len(batches))


def test_a_whole_epoch_in_one_step():
    loop = Accumulating(batch_size=4)
    for _ in range(2):
        for batch in loop.loader:
            (loop.loss(batch) / len(loop.loader)).backward()
        loop.step()
    loop.check([3, 3], [12, 12])


def test_a_loop_that_fetches_a_steps_batches_first():
    loop = Accumulating()
    batches = iter(loop.loader)
    for _ in range(3):
        for batch in [next(batches), next(batches)]:
            (loop.loss(batch) / 2).backward()
        loop.step()
    batches.close()
    loop.check([2] * 3, [4] * 3)


def test_a_grad_scaler_is_divided_out_of_every_batch():
    case = small_case()
    case.model.float()
    case.inputs, case.targets = (case.inputs[0].float(),), case.targets.float()
    loop, scaler = Accumulating(case=case), torch.amp.GradScaler("cpu")
    for n, batch in enumerate(loop.loader, 1):
        scaler.scale(loop.loss(batch) / 3).backward()
        if n % 3 == 0:
            scaler.step(loop.optimizer)
            scaler.update()
            loop.optimizer.zero_grad()
    loop.check([3, 3], [6, 6])

    def scale_by_hand():
        for n, batch in enumerate(loop.loader, 1):
            (loop.loss(batch) * scaler.get_scale()).backward()
            if n == 3:
                scaler.step(loop.optimizer)

    with pytest.raises(EachgradError, match="did not see it scale"):
        scale_by_hand()


def test_each_batch_is_charged_and_brings_its_own_noise():
    """A record may be in all four batches, so one batch's noise would not cover it."""
    model, engine = nn.Linear(200, 100, bias=False), PrivacyEngine()
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
        data_loader=DataLoader(torch.zeros(20, 200), 5),
        noise_multiplier=2.0,
        max_grad_norm=3.0,
    )
    for x in loader:
        (model(x).mean() / 4).backward()
    assert engine.get_epsilon(1e-5) == 0
    optimizer.step()
    assert float(model.weight.grad.std()) == pytest.approx(2 * 3 * math.sqrt(4) / 20, rel=0.02)
    assert engine.get_epsilon(1e-5) == spent(4, noise=2.0, rate=1 / 4)


@pytest.mark.parametrize(
    ("steps_after", "spent_batches"), [({2, 3}, 2), ({2, 5}, 2), ({1, 3}, 1), ({4, 6, 10}, 10)]
)
def test_steps_that_come_irregularly_are_refused(steps_after, spent_batches):
    loop = Accumulating()

    def train():
        for epoch in range(3):
            for n, batch in enumerate(loop.loader, 1 + 6 * epoch):
                loop.loss(batch).backward()
                if n in steps_after:
                    loop.step()

    with pytest.raises(EachgradError, match=r"without optimizer\.step"):
        train()
    assert len(loop.engine.accountant) == spent_batches
    assert torch_is_as_it_was()


@pytest.mark.parametrize("batch_size", [2, 12])
def test_a_first_batch_that_is_skipped_is_not_taken_for_accumulation(batch_size):
    loop = Accumulating(batch_size)

    def train():
        for n, batch in enumerate(loop.loader):
            loop.optimizer.zero_grad()
            loop.loss(batch).backward()
            if n:
                loop.optimizer.step()

    with pytest.raises(EachgradError, match=r"without optimizer\.step"):
        train()
    assert not loop.releases


def test_batches_that_were_left_waiting_come_again():
    loop = Accumulating(batch_size=3)
    for n, batch in enumerate(loop.loader):
        (loop.loss(batch) / 4).backward()
        if n == 2:
            break
    left, loop.drawn = loop.drawn, []
    loop.optimizer.zero_grad()
    for batch in loop.loader:
        (loop.loss(batch) / 4).backward()
    loop.step()
    loop.check([4], [12])
    assert_close(loop.releases[0][1][:3], left)


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda out, y: (out - y).square().sum() / len(y), EachgradError, "divides its loss by"),
        (lambda out, y: F.mse_loss(out, y) / 5, EachgradError, "by 5 in a step of 2"),
        (lambda out, y: F.mse_loss(out, y - y.mean(0)) / 2, SamplesInteract, "in mean"),
    ],
)
def test_a_bad_loss_is_refused_before_anything_is_spent(loss, error, message):
    loop = Accumulating(batch_size=4)

    def train():
        for n, (x, y, _) in enumerate(loop.loader, 1):
            loss(loop.model(x), y).backward()
            if n % 2 == 0:
                loop.step()

    with pytest.raises(error, match=message):
        train()
    assert loop.engine.get_epsilon(1e-5) == 0


def test_pieces_are_not_accumulated_since_their_number_follows_the_data():
    loop = Accumulating(batch_size=6)
    options = {"data_loader": loop.loader, "optimizer": loop.optimizer}

    def train():
        with BatchMemoryManager(max_physical_batch_size=20, **options) as pieces:
            for batch in pieces:
                (loop.loss(batch) / 2).backward()

    with pytest.raises(EachgradError, match="after every piece"):
        train()


@pytest.mark.filterwarnings("ignore")
def test_lightning_accumulates():
    import lightning

    loop = Accumulating()

    class Private(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = loop.model

        def configure_optimizers(self):
            return loop.optimizer

        def training_step(self, batch):
            return loop.loss(batch)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(max_epochs=2, accumulate_grad_batches=5, precision=64, **quiet)
    trainer.fit(Private(), loop.loader)
    loop.check([5, 1, 5, 1], [10] * 4)
