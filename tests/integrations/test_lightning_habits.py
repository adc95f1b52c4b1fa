"""Habits of Lightning's users that would leak raw values, or misstate ε."""

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from monai.metrics import DiceMetric
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchmetrics import MeanMetric

import eachgrad as eg
from eachgrad.privacy.hosted.withheld import Withheld
from tests.integrations.lightning_runs import trainer_for

pytestmark = pytest.mark.filterwarnings("ignore")
NOISY = {"noise_multiplier": 2.0}


def records():
    return TensorDataset(torch.randn(8, 4).double(), torch.randint(2, (8,)))


class Habitual(pl.LightningModule):
    def __init__(self, habit=lambda *_: None):
        super().__init__()
        self.net, self.habit, self.data = torch.nn.Linear(4, 2).double(), habit, records()
        self.lr, self.batch_size = 0.1, 4

    def training_step(self, batch, index):
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.habit(self, logits, batch[1], loss.detach())
        return loss

    def validation_step(self, batch):
        self.log("val", self.lr * F.cross_entropy(self.net(batch[0]), batch[1]))

    test_step = validation_step

    def train_dataloader(self):
        return DataLoader(self.data, self.batch_size)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    def on_train_batch_end(self, *args):
        self.log("public", 0.5, on_epoch=True)


def test_nothing_raw_is_left_in_any_container(tmp_path):
    def habit(self, logits, labels, loss):
        self.counts += torch.bincount(labels, minlength=2)
        self.totals[0] += loss
        self.array[int(labels)] += loss.item()
        self.seen.add(loss.item())
        self.metrics["train"].update(loss)
        self.net.history.append(loss.item())
        self.net.total += loss.item()
        self.dice((logits > 0).float()[..., None], F.one_hot(labels, 2).float()[..., None])

    model = Habitual(habit)
    model.counts, model.totals, model.array = torch.zeros(2).long(), [torch.zeros(1)], np.zeros(2)
    model.seen, model.metrics, model.dice = set(), {"train": MeanMetric()}, DiceMetric()
    model.net.history, model.net.total = [], 0.0
    trainer = trainer_for(tmp_path)
    trainer.fit(model)
    kept = [model.counts, *model.totals, model.array, *model.net.history, model.net.total]
    kept += [model.metrics["train"].compute(), model.dice.aggregate()]
    assert [type(value) for value in kept] == [Withheld] * 7
    assert not model.seen
    assert trainer.callback_metrics["public_epoch"] == 0.5


def test_an_error_of_vmaps_that_the_step_catches_costs_no_gradient(tmp_path):
    class Careful(Habitual):
        def training_step(self, batch, index):
            try:
                logits = self.net(batch[0])
                return logits[logits > -9].square().mean()
            except RuntimeError:
                return None

    model = Careful()
    before = model.net.weight.detach().clone()
    trainer_for(tmp_path).fit(model)
    assert not torch.equal(model.net.weight, before)


def test_a_scheduler_in_the_step_is_refused_before_anything_is_spent(tmp_path):
    model, trainer = (
        Habitual(lambda self, *_: self.lr_schedulers().step()),
        trainer_for(tmp_path, NOISY),
    )
    with pytest.raises(eg.InvalidArgument, match='interval="step"'):
        trainer.fit(model)
    assert (trainer.epsilon(), trainer.optimizers[0].param_groups[0]["lr"]) == (0, 0.1)


def test_validation_on_a_withheld_value_is_refused(tmp_path):
    model = Habitual(lambda self, *_: setattr(self, "lr", 0.2 + self.global_step))
    with pytest.raises(eg.EachgradError, match=r"self\.lr, written during a training step"):
        trainer_for(tmp_path).fit(
            model, val_dataloaders=DataLoader(records()), train_dataloaders=model.train_dataloader()
        )


def test_the_training_records_are_never_evaluated(tmp_path):
    model, trainer, other = Habitual(), trainer_for(tmp_path), records()
    both = ConcatDataset([other, model.data])
    trainer.fit(model, DataLoader(Subset(both, range(6, 12)), 3))
    for evaluate in (trainer.validate, trainer.test):
        assert evaluate(model, DataLoader(Subset(model.data, [4, 5])), verbose=False)
        with pytest.raises(eg.InvalidArgument, match="_dataloader"):
            evaluate(model, DataLoader(other))


def test_epsilon_covers_weights_that_are_loaded_after_training(tmp_path):
    longer, trainer, model = (
        trainer_for(tmp_path, NOISY, max_epochs=2),
        trainer_for(tmp_path, NOISY),
        Habitual(),
    )
    longer.fit(Habitual())
    longer.save_checkpoint(tmp_path / "longer.ckpt")
    trainer.fit(model)
    trainer.validate(model, DataLoader(records()), tmp_path / "longer.ckpt", verbose=False)
    trainer.save_checkpoint(tmp_path / "both.ckpt")
    expected = eg.privacy.epsilon_for(noise_multiplier=2.0, sample_rate=0.5, steps=6, delta=1e-6)
    assert trainer.epsilon(1e-6) == pytest.approx(expected, rel=1e-3)
    assert eg.privacy.Report.load(tmp_path / "both.ckpt").epsilon() == trainer.epsilon()


def test_a_tuner_and_a_foreign_checkpoint_are_refused_and_leave_the_trainer_usable(tmp_path):
    model, trainer = Habitual(), trainer_for(tmp_path, NOISY)
    tuner = pl.tuner.Tuner(trainer)
    for tune in (tuner.lr_find, tuner.scale_batch_size):
        with pytest.raises(eg.InvalidArgument, match="Finder"):
            tune(model)
    foreign = {"state_dict": model.state_dict(), "pytorch-lightning_version": pl.__version__}
    torch.save(foreign, tmp_path / "foreign.ckpt")
    with pytest.raises(eg.InvalidArgument, match="no privacy state"):
        trainer.fit(model, ckpt_path=tmp_path / "foreign.ckpt")
    assert trainer.epsilon() == 0
    trainer.fit(model)
    assert trainer.global_step == 2
