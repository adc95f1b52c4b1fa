"""Lightning's ``Trainer``, made private."""

import io
import math
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial, wraps
from typing import Any

import torch

from eachgrad.extras import needs_extra
from eachgrad.privacy import checkpoint
from eachgrad.privacy.hosted.kept_values import replaced
from eachgrad.privacy.hosted.loaders import BATCH, require_loader
from eachgrad.privacy.hosted.run import HostedRun, refuse
from eachgrad.privacy.hosted.withheld import Withheld
from eachgrad.privacy.report import Report

with needs_extra("lightning"):
    import lightning.pytorch as pl
    from lightning.pytorch import callbacks, strategies
    from lightning.pytorch.loops import _FitLoop
    from lightning.pytorch.loops.optimization.automatic import (
        Closure,
        ClosureResult,
        _AutomaticOptimization,
    )
    from lightning.pytorch.trainer import call
    from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
    from lightning.pytorch.trainer.connectors.data_connector import _DataLoaderSource
    from lightning.pytorch.utilities.model_helpers import is_overridden
    from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
    from torchmetrics import Metric

__all__ = ["Trainer"]

_KEY = "eachgrad"  # In a checkpoint.
_OUTPUTS = Withheld("what training_step returns")
_LOGGER = Withheld("a logger, during training_step")
_FINDERS = (callbacks.BatchSizeFinder, callbacks.LearningRateFinder)
_CALLBACKS = {
    callbacks.GradientAccumulationScheduler: "The batch size must stay the same. Leave it out.",
    callbacks.BatchSizeFinder: "It trains by itself. Bound memory by privacy=dict(micro_batch=).",
    callbacks.LearningRateFinder: "It chooses by the raw training loss. Tune on public data.",
    callbacks.SpikeDetection: "It reads the raw training loss. Leave it out.",
    callbacks.ThroughputMonitor: "It counts the records that were drawn. Leave it out.",
}


class Trainer(pl.Trainer):
    """``lightning.Trainer``, with (ε, δ)-differential privacy for one record, or one person.

    A step takes each record with the probability of the total batch size over the dataset's size.
    A record's loss is what ``training_step`` gives it alone, as a batch of one.

    Args:
        privacy: ``max_norm``, ``delta``, ``epsilon`` or ``noise_multiplier``, and any other option
            of ``eachgrad.PrivateTrainer`` that the trainer and its loader do not settle.
    """

    fit_loop: Any
    callbacks: list[pl.Callback]

    def __init__(self, *, privacy: Mapping[str, Any], **kwargs: Any) -> None:
        self._hosted = HostedRun(privacy)
        super().__init__(**kwargs)
        self._refuse_options()
        usual = self.fit_loop
        self.fit_loop = _Fit(self, usual.min_epochs, usual.max_epochs)
        self.fit_loop.epoch_loop = usual.epoch_loop
        self.fit_loop.epoch_loop.automatic_optimization = _Optimization(self)
        self._checkpoint_connector = _Checkpoints(self)
        self.callbacks.insert(0, _StepCallback())
        if getattr(self.precision_plugin, "scaler", None) is not None:
            # Float16 gradients are kept in range record by record, and no step may be skipped.
            self.precision_plugin.scaler = None

    def epsilon(self, delta: float | None = None) -> float:
        """Return an upper bound on the ε spent so far, at the run's δ or another."""
        return self._hosted.epsilon(delta)

    def report(self) -> Report:
        """Return the run's privacy statement."""
        return self._hosted.report()

    def _refuse_options(self) -> None:
        strategy = self.strategy
        is_plain = isinstance(strategy, strategies.SingleDeviceStrategy) or (
            isinstance(strategy, strategies.DDPStrategy)
            and not isinstance(strategy, strategies.DeepSpeedStrategy)
        )
        given = self.callbacks  # A Tuner would leave its own behind, and so refuse every fit.
        self.callbacks = [x for x in given if not isinstance(x, _FINDERS)]
        refuse(
            (
                not is_plain,
                type(strategy).__name__,
                'It reduces raw gradients by itself. Use strategy="ddp", or give a fully_shard '
                "model to eachgrad.PrivateTrainer.",
            ),
            (
                self.overfit_batches,
                "overfit_batches",
                "It repeats chosen records, and may validate on them. Use a Subset of public data.",
            ),
            (
                self.reload_dataloaders_every_n_epochs,
                "reload_dataloaders_every_n_epochs",
                "The records and the batch size must stay the same. Leave it out.",
            ),
            *(
                (any(isinstance(x, kind) for x in given), kind.__name__, reason)
                for kind, reason in _CALLBACKS.items()
            ),
        )

    def _fit_impl(self, model: pl.LightningModule, *args: Any, **kwargs: Any) -> None:
        self._refuse_options()
        refuse(
            (
                self.max_steps == -1 and self.max_epochs in (None, -1),
                "A run without max_epochs or max_steps",
                "The noise is planned for its length. Give one of them.",
            ),
            (
                not model.automatic_optimization,
                "automatic_optimization = False",
                "Such a training_step updates weights from raw gradients. Return the loss instead.",
            ),
            (
                is_overridden("backward", model),
                "A LightningModule's own backward",
                "The trainer takes each record's gradient itself. Remove that method.",
            ),
            (
                is_param_in_hook_signature(model.training_step, "dataloader_iter", explicit=True),
                "training_step(dataloader_iter)",
                "The trainer draws the batches itself. Take a batch instead.",
            ),
        )
        # Partials, so that a callback can still copy or pickle the module.
        guards: dict[str, Any] = {
            "log": _log,
            "log_dict": _log_dict,
            "_call_batch_hook": _batch_hook,
        }
        with replaced((model, name, partial(guard, model)) for name, guard in guards.items()):
            super()._fit_impl(model, *args, **kwargs)
        if getattr(self.strategy, "_start_method", "popen") != "popen" and self._hosted.has_begun:
            # Spawned ranks send their weights and self.state back to the process that began them.
            self.state.privacy = file = io.BytesIO()
            checkpoint.write(file, self._hosted.state_dict() or {})

    @wraps(pl.Trainer.fit)
    def fit(self, *args: Any, **kwargs: Any) -> None:
        super().fit(*args, **kwargs)
        if (file := self.state.__dict__.pop("privacy", None)) is not None:
            file.seek(0)
            self._hosted.load(checkpoint.read(file), "the ranks' state")

    def _start(self) -> None:
        module = self.lightning_module
        refuse((len(self.optimizers) != 1, "More than one optimiser", "Use parameter groups."))
        per_epoch = math.ceil(self.num_training_batches / self.accumulate_grad_batches)
        limits = [self.max_steps, -1 if self.max_epochs == -1 else per_epoch * self.max_epochs]
        steps = min(limit for limit in limits if limit != -1)

        @wraps(type(module).training_step)
        def loss_of(batch: Any) -> Any:
            return self._loss_of(batch)

        self._hosted.start(module, self.optimizers[0], steps, loss_of, "training_step", module)

    def _loss_of(self, batch: Any) -> Any:
        """A batch's way from the loader to the loss. It passes DistributedDataParallel by."""
        module, loop = self.lightning_module, self.fit_loop.epoch_loop
        with replaced([(module, "_current_fx_name", "training_step")]):
            batch = module._on_before_batch_transfer(self.precision_plugin.convert_input(batch))
            batch = self.strategy.batch_to_device(batch)
            given = loop._build_kwargs(OrderedDict(), batch, max(0, loop.batch_idx)).values()
            with self.precision_plugin.train_step_context():
                output = module.training_step(*given)
        return output["loss"] if isinstance(output, Mapping) else output


class _TrainingSource(_DataLoaderSource):
    trainer: Trainer

    def dataloader(self) -> Any:
        trainer, loader, name = self.trainer, super().dataloader(), "train_dataloader"
        require_loader(name, loader)
        sizes = trainer.accumulate_grad_batches, trainer.world_size
        return trainer._hosted.blank_batches(name, loader, loader.batch_sampler, *sizes)


class _Fit(_FitLoop):
    trainer: Trainer

    def __init__(self, trainer: Trainer, min_epochs: int | None, max_epochs: int | None) -> None:
        super().__init__(trainer, min_epochs, max_epochs)
        self._data_source = _TrainingSource(None, "train_dataloader")
        self._data_source.trainer = trainer

    @property
    def done(self) -> bool:
        return super().done or self.trainer._hosted.is_over

    def run(self) -> None:
        self.setup_data()
        if self._combined_loader is not None and self.max_batches and self.max_epochs != 0:
            if self.trainer.enable_validation:
                self._check_validation()
            self.trainer._start()
        super().run()

    def _check_validation(self) -> None:
        trainer, loop = self.trainer, self.epoch_loop.val_loop
        trainer.validating = True
        loop.setup_data()
        trainer.training = True
        _require_held_out(trainer, loop, "val_dataloader")


def _require_held_out(trainer: Trainer, loop: Any, name: str) -> None:
    for loader in getattr(loop._combined_loader, "flattened", ()):
        trainer._hosted.require_held_out(name, getattr(loader, "dataset", loader))


class _Optimization(_AutomaticOptimization):
    """An update's last blank batch stands for the whole Poisson batch. The others do nothing."""

    trainer: Trainer

    def _make_closure(self, kwargs: Any, optimizer: Any, batch_idx: int) -> Closure:
        has_run = False

        def step() -> ClosureResult:
            nonlocal has_run
            if not (has_run or self.trainer.fit_loop._should_accumulate()):
                has_run = True  # LBFGS asks again, and must get the same gradient.
                self._backward(optimizer, batch_idx)
            return ClosureResult(torch.zeros(()))

        return Closure(step)

    def run(self, *args: Any) -> Any:
        super().run(*args)
        return _OUTPUTS

    def _backward(self, optimizer: Any, batch_idx: int) -> None:
        trainer = self.trainer
        self._on_before_zero_grad(optimizer)
        self._optimizer_zero_grad(batch_idx, optimizer)
        self._call_hooks("on_before_backward", _OUTPUTS)
        with replaced([(trainer, "_loggers", [_LOGGER] * len(trainer.loggers))]):
            trainer._hosted.backward()
        self._call_hooks("on_after_backward")

    def _call_hooks(self, name: str, *args: Any) -> None:
        call._call_callback_hooks(self.trainer, name, *args)
        call._call_lightning_module_hook(self.trainer, name, *args)


class _StepCallback(pl.Callback):
    """It comes first, so that other callbacks find the step ended and ε in the metrics."""

    def setup(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        trainer._refuse_options()  # The module may have added callbacks of its own.

    def on_validation_start(self, trainer: Any, *args: Any) -> None:
        if trainer.state.fn != "fit":
            _require_held_out(trainer, trainer.validate_loop, "val_dataloader")

    def on_test_start(self, trainer: Any, *args: Any) -> None:
        _require_held_out(trainer, trainer.test_loop, "test_dataloader")

    def on_train_batch_end(self, trainer: Any, *args: Any) -> None:
        if trainer.fit_loop._should_accumulate():
            return
        trainer.should_stop |= trainer._hosted.end_step()
        trainer.callback_metrics.pop("epsilon", None)  # It would now be too low.
        logs = trainer._logger_connector
        is_logged = trainer.loggers and logs.should_update_logs  # ε takes a moment to work out.
        if is_logged or trainer.is_last_batch or trainer.should_stop:
            entries = trainer._hosted.entries().items()
            metrics = {name: torch.tensor(x, dtype=torch.float64) for name, x in entries}
            trainer.callback_metrics.update(metrics)
            logs.log_metrics(metrics)


class _Checkpoints(_CheckpointConnector):
    """A callback would miss the checkpoints that hold only weights."""

    trainer: Trainer
    _loaded_checkpoint: dict[str, Any]

    def dump_checkpoint(self, weights_only: bool | None = None) -> Any:
        contents, state = super().dump_checkpoint(weights_only), self.trainer._hosted.state_dict()
        return contents if state is None else contents | {_KEY: state}

    def restore_model(self) -> None:
        if _KEY in self._loaded_checkpoint:
            self.trainer._hosted.load(self._loaded_checkpoint[_KEY], self._ckpt_path)
        elif self._loaded_checkpoint and self.trainer.state.fn == "fit":
            self._loaded_checkpoint = {}  # Or the next fit would meet it again.
            reason = "It has no privacy state, so the ε behind it is unknown. Load it as a model."
            refuse((True, f"The checkpoint {self._ckpt_path}", reason))
        super().restore_model()


def _hosted_of(module: pl.LightningModule) -> HostedRun | None:
    return getattr(module._trainer, "_hosted", None)


def _log(module: pl.LightningModule, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    hosted = _hosted_of(module)
    if hosted is not None and hosted.is_in_step:
        hosted.leave_out(name)
    elif isinstance(shown := value._computed if isinstance(value, Metric) else value, Withheld):
        if module._current_fx_name in ("validation_step", "test_step") and shown is value:
            raise value.refusal()  # A callback may be waiting for this metric.
    else:
        if module.trainer.training and kwargs.get("batch_size") is None:
            kwargs["batch_size"] = 1  # Lightning would look for it in the batch.
        type(module).log(module, name, value, *args, **kwargs)


def _log_dict(module: pl.LightningModule, dictionary: Any, *args: Any, **kwargs: Any) -> None:
    if not isinstance(dictionary, Withheld):
        type(module).log_dict(module, dictionary, *args, **kwargs)


def _batch_hook(module: pl.LightningModule, name: str, batch: Any, *args: Any) -> Any:
    return batch if batch is BATCH else type(module)._call_batch_hook(module, name, batch, *args)
