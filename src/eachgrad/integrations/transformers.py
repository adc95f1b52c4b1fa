"""Hugging Face's ``Trainer``, made private."""

import math
import textwrap
from collections.abc import Mapping
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from eachgrad.extras import needs_extra
from eachgrad.files import replacing
from eachgrad.privacy import checkpoint
from eachgrad.privacy.hosted.kept_values import replaced
from eachgrad.privacy.hosted.loaders import BlankBatches, require_held_out, require_loader
from eachgrad.privacy.hosted.run import HostedRun, refuse
from eachgrad.privacy.hosted.withheld import without_withheld
from eachgrad.privacy.report import Report

with needs_extra("transformers"):
    import transformers
    from accelerate.data_loader import BatchSamplerShard, SeedableRandomSampler
    from transformers.trainer_utils import get_last_checkpoint

__all__ = ["Trainer"]

_STATE, _REPORT = "privacy.pt", "privacy.json"
_RAW = ("loss", "train_loss", "total_flos")
_SHARDED = (
    "It reduces raw gradients by itself. Use plain torchrun, or give a fully_shard model to "
    "eachgrad.PrivateTrainer."
)
_OWN_UPDATES = ("lomo", "layerwise")  # In the names of optimisers that step during backward.


class Trainer(transformers.Trainer):
    """``transformers.Trainer``, with (ε, δ)-differential privacy for one record, or one person.

    A step takes each record with the probability of the total batch size over the dataset's size.
    A record's loss is what ``training_step`` gives it alone, as a batch of one.

    Args:
        privacy: ``max_norm``, ``delta``, ``epsilon`` or ``noise_multiplier``, and any other option
            of ``eachgrad.PrivateTrainer`` that the ``TrainingArguments`` do not settle.
    """

    def __init__(self, *args: Any, privacy: Mapping[str, Any], **kwargs: Any) -> None:
        self._hosted = HostedRun(privacy)
        given = kwargs.get("args", args[1] if len(args) > 1 else None)
        if given is not None:  # Before the accelerator is made from them.
            _refuse_arguments(given)
        super().__init__(*args, **kwargs)
        if self.accelerator.scaler is not None:
            # Float16 gradients are kept in range record by record, and no step may be skipped.
            self.accelerator.scaler = torch.amp.GradScaler(enabled=False)
        self.add_callback(_EndOfStep(self._hosted))

    def epsilon(self, delta: float | None = None) -> float:
        """Return an upper bound on the ε spent so far, at the run's δ or another."""
        return self._hosted.epsilon(delta)

    def report(self) -> Report:
        """Return the run's privacy statement."""
        return self._hosted.report()

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        """Refused: every trial would spend a budget of its own."""
        reason = "Every trial would spend the whole budget again. Tune on public data."
        refuse((True, "hyperparameter_search", reason))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train as ``transformers.Trainer`` does. The result's ``training_loss`` is NaN."""
        blanks, self._training_step = self._blank_batches(), self.training_step
        folder = resume_from_checkpoint
        if folder := get_last_checkpoint(self.args.output_dir) if folder is True else folder:
            path = Path(folder, _STATE)
            reason = f"It has no {_STATE}, so the ε behind it is unknown. Load it as a model."
            refuse((path.parent.is_dir() and not path.exists(), f"The checkpoint {folder}", reason))
            self._hosted.load(checkpoint.read(path), path)
        # On the instance, since the loop must get these whatever a subclass overrides.
        loop = {
            "get_train_dataloader": lambda: blanks,
            "get_resumed_dataloader": lambda _, done: replace(blanks, length=len(blanks) - done),
            "get_batch_samples": lambda batches, count, _: ([next(batches)] * count, None),
            "training_step": self._private_step,
            "floating_point_ops": lambda inputs: 0,
        }
        with replaced((self, name, method) for name, method in loop.items()):
            output = super().train(folder or resume_from_checkpoint, *args, **kwargs)
        return output._replace(training_loss=math.nan)

    def _blank_batches(self) -> BlankBatches:
        args = self.args
        _refuse_arguments(args)
        refuse(
            (self.is_deepspeed_enabled, "deepspeed", _SHARDED),
            (self.is_fsdp_enabled, "fsdp", _SHARDED),
            (self.is_distributed_loading_by_transformers, "distributed_config", _SHARDED),
            (self.accelerator.parallelism_config, "parallelism_config", _SHARDED),
            (self.accelerator.split_batches, "split_batches", "Give each device's batch size."),
        )
        sets = self.eval_dataset
        for dataset in sets.values() if isinstance(sets, dict) else [sets]:
            require_held_out("eval_dataset", dataset, self.train_dataset)
        loader, name = self.get_train_dataloader(), "The training loader"
        require_loader(name, loader)
        batcher = loader.batch_sampler
        batcher = batcher.batch_sampler if isinstance(batcher, BatchSamplerShard) else batcher
        sizes = args.gradient_accumulation_steps, args.world_size
        blanks = self._hosted.blank_batches(name, loader, batcher, *sizes, SeedableRandomSampler)
        reason = (
            "Its noise follows the longest record in a batch. Pass privacy=dict(micro_batch=1)."
        )
        is_padded = self._hosted.micro_batch > 1
        refuse((self.neftune_noise_alpha and is_padded, "neftune_noise_alpha", reason))
        return blanks

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """The usual loader. The training records are refused."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if not isinstance(dataset, str):  # A name is of a set that train() has checked.
            require_held_out("eval_dataset", dataset, self.train_dataset)
        return super().get_eval_dataloader(eval_dataset)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if not self._hosted.is_over:
            super()._run_epoch(*args, **kwargs)

    def _prepare_for_training(self, max_steps: int, batches: Any, folder: str | None) -> Any:
        model, batches = super()._prepare_for_training(max_steps, batches, folder)
        optimizer: Any = self.optimizer
        while hasattr(optimizer, "accelerator_state"):
            optimizer = optimizer.optimizer

        @wraps(type(self).compute_loss)
        def loss_of(batch: Any) -> Tensor | None:
            return self._loss_of(model, batch)

        self._hosted.start(model, optimizer, max_steps, loss_of, "compute_loss", self)
        return model, batches

    def _private_step(self, model: nn.Module, *blank: Any) -> Tensor:
        if self.accelerator.sync_gradients:
            model.train()
            getattr(self.optimizer, "train", lambda: None)()  # A schedule-free one moves weights.
            for_one_record = [
                (self, "current_gradient_accumulation_steps", 1),
                (self.args, "average_tokens_across_devices", False),
            ]
            with replaced(for_one_record):
                self._hosted.backward()
        return torch.zeros((), device=self.args.device)

    def _loss_of(self, model: nn.Module, batch: Any) -> Tensor | None:
        """What ``training_step`` would take the gradient of."""
        losses: list[Tensor] = []
        count = None  # Without one, a model takes the mean over the tokens that it predicts.
        if self.compute_loss_func or type(self).compute_loss is not Trainer.compute_loss:
            count = self._get_num_items_in_batch([batch], self.args.device)
            count = count.clamp(min=1) if isinstance(count, Tensor) else count

        def train(mode: bool = True) -> nn.Module:
            del vars(model)["train"]  # The step has made the first call, which visits every layer.
            return model if mode and model.training else model.train(mode)

        backward = self.accelerator, "backward", lambda loss, **_: losses.append(loss)
        with replaced([backward, (model, "train", train)]):
            self._training_step(model, batch, count)
        return sum(losses[1:], losses[0]) if losses else None

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        # max_norm takes the default's place. Any other value clips the private gradient.
        is_default = self.args.max_grad_norm == transformers.TrainingArguments.max_grad_norm
        return None if is_default else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        """It would be the noise's norm, and cost a pass over the gradients."""

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log ε, and the private log's entries, in place of raw training values."""
        if self._hosted.is_in_step:
            self._hosted.leave_out(*logs)
            return
        entries = self._hosted.entries()
        shown = {name: x for name, x in without_withheld(logs).items() if name not in _RAW}
        # The model card's table has a column for each name of this form.
        name = "eval_epsilon" if "eval_runtime" in logs else "epsilon"
        shown |= entries if "loss" in logs else {name: entries["epsilon"]}
        logs.clear()  # train() and evaluate() return this very dictionary.
        logs.update(shown)
        super().log(logs, start_time)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        state = self._hosted.state_dict()
        if state and self.args.should_save:  # First: no kill leaves weights without their ledger.
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            checkpoint.write(folder / _STATE, state)
        super()._save_checkpoint(model, trial)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self._hosted.has_begun and self.args.should_save:
            folder = Path(output_dir or self.args.output_dir)
            folder.mkdir(parents=True, exist_ok=True)
            self.report().save(folder / _REPORT)
        super()._save(output_dir, state_dict)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write the usual card, and add the privacy statement."""
        super().create_model_card(*args, **kwargs)
        if self._hosted.has_begun and self.is_world_process_zero():
            card = Path(self.args.output_dir, "README.md")
            statement = textwrap.indent(str(self.report()), "    ")  # As a block of plain text.
            text = f"{card.read_text('utf-8')}\n\n## Differential privacy\n\n{statement}\n"
            with replacing(card) as draft:
                draft.write_text(text, "utf-8")


def _refuse_arguments(args: Any) -> None:
    optimizer = str(getattr(args.optim, "value", args.optim))
    refuse(
        (args.deepspeed, "deepspeed", _SHARDED),
        (args.fsdp, "fsdp", _SHARDED),
        (
            args.n_gpu > 1,
            "DataParallel, which one process uses on several GPUs,",
            "Start one process for each GPU with torchrun, or set CUDA_VISIBLE_DEVICES.",
        ),
        (
            args.auto_find_batch_size,
            "auto_find_batch_size",
            "It starts again with another sample rate. Bound memory by privacy=dict(micro_batch=).",
        ),
        (
            args.train_sampling_strategy not in ("random", "sequential"),
            f"train_sampling_strategy={args.train_sampling_strategy!r}",
            "Each step must take each record independently. Leave it out.",
        ),
        (
            args.include_num_input_tokens_seen not in ("no", False),
            "include_num_input_tokens_seen",
            "The count tells which records were drawn. Leave it out.",
        ),
        (
            not args.skip_memory_metrics,
            "skip_memory_metrics=False",
            "Peak memory tells which records were drawn. Leave it out.",
        ),
        (
            "underflow_overflow" in args.debug,
            "debug='underflow_overflow'",
            "It prints raw activations. Leave it out.",
        ),
        (
            any(word in optimizer for word in _OWN_UPDATES),
            f"optim={optimizer!r}",
            "It updates weights from raw gradients, during the backward pass. Choose another.",
        ),
    )


class _EndOfStep(transformers.TrainerCallback):
    def __init__(self, hosted: HostedRun) -> None:
        self._hosted = hosted

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hosted.end_step():
            control.should_training_stop = True
