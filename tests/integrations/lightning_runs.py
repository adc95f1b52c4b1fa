"""A small module and runs for the Lightning trainer."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchmetrics import Accuracy

from eachgrad.integrations.lightning import Trainer
from tests.integrations import oracle


class Tagger(pl.LightningModule):
    """As people write them: it logs, keeps a metric, and collects its losses."""

    def __init__(self, rate=6.0, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Linear(4, 5), nn.Tanh(), nn.Dropout(dropout), nn.Linear(5, 3)
        self.net, self.rate, self.outputs = nn.Sequential(*layers).double(), rate, []
        self.accuracy = Accuracy("multiclass", num_classes=3, ignore_index=-100)
        self.accuracy.persistent(True)

    def forward(self, x):
        return self.net(x.to(self.net[0].weight.dtype)).flatten(0, 1)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1].flatten())

    def training_step(self, batch, batch_idx):
        logits, labels = self(batch[0]), batch[1].flatten()
        loss = F.cross_entropy(logits, labels)
        self.accuracy(logits, labels)
        self.log("train_loss", loss.item(), prog_bar=True, on_epoch=True, sync_dist=True)
        self.log_dict({"train_accuracy": self.accuracy})
        for logger in self.loggers:
            logger.log_metrics({"by_hand": loss})
        self.outputs.append(loss.detach())
        return {"loss": loss, "logits": logits}

    def on_train_epoch_end(self):
        if self.outputs:
            self.log("mean_loss", torch.stack(self.outputs).mean())
        self.log("epoch_accuracy", self.accuracy)
        self.outputs.clear()

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.rate)


class Scheduled(Tagger):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.rate)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def sequences(count=6, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 5, 4, generator=generator, dtype=torch.float64)
    y = torch.randint(3, (count, 5), generator=generator)
    return TensorDataset(x, y.masked_fill(torch.arange(5) > torch.arange(count)[:, None] % 5, -100))


def rows_of(model, data):
    return oracle.gradients(model, type(model).loss, (default_collate([item]) for item in data))


def trainer_for(folder, privacy=None, **options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    defaults = dict.fromkeys(quiet, False) | {"accelerator": "cpu", "max_epochs": 1}
    privacy = {"max_norm": 1.0} | oracle.NOISELESS | (privacy or {})
    return Trainer(default_root_dir=folder, privacy=privacy, **defaults | options)


def movement(trainer, model, data, batch_size=None):
    """By default one noiseless step over all the records, which subtracts the clipped sum."""
    before = oracle.weights(model)
    trainer.fit(model, DataLoader(data, batch_size or len(data), shuffle=True))
    return before - oracle.weights(model)


def noisy_run(folder, privacy=None, resume=None, callbacks=(), **options):
    """Two epochs of three steps, with noise, a schedule and a checkpoint after every step."""
    saving = pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    options = {"max_epochs": 2, "accumulate_grad_batches": 2} | options
    privacy = {"noise_multiplier": 1.5} | (privacy or {})
    trainer = trainer_for(
        folder, privacy, callbacks=[saving, *callbacks], enable_checkpointing=True, **options
    )
    trainer.fit(Scheduled(0.01, 0.1), DataLoader(sequences(12), 2), ckpt_path=resume)
    return trainer
