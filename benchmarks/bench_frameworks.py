"""A step of each framework's private trainer, over PrivateTrainer's with a loss written by hand.

The two take turns, on the same Poisson batches. The framework's time is that of its whole loop.
"""

import argparse
import copy
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
import transformers as hf
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import eachgrad as eg
from benchmarks.timing import Ratio
from benchmarks.workloads import WORKLOADS, Workload
from eachgrad.integrations import lightning, transformers

PRIVACY = {"max_norm": 1.0, "noise_multiplier": 1.0, "delta": 1e-6, "seed": 0}
WARMUPS, BATCHES = 4, 40


class Turns:
    """Call it after each of the framework's steps. It takes the baseline's, and times both."""

    def __init__(self, baseline: Callable[[], None], clock: Callable[[], float]) -> None:
        self._baseline, self._clock, self._start = baseline, clock, clock()
        self._pairs: list[tuple[float, float]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        middle = self._clock()
        self._baseline()
        self._pairs.append((middle - self._start, self._clock() - middle))
        self._start = self._clock()

    def ratio(self) -> Ratio:
        pairs = self._pairs[WARMUPS:]
        ratios = [own / base for own, base in pairs]
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        return Ratio(median, low, high, statistics.median(own for own, _ in pairs))


def baseline(
    model: nn.Module, data: Any, losses: Any, size: int, steps: int, **options: Any
) -> Any:
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    options |= PRIVACY | {"batch_size": size, "micro_batch": 2 * size, "steps": steps}
    return eg.PrivateTrainer(model, optimizer, data, lambda x: losses(model, x), **options).step


def token_losses(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    following = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    each = F.cross_entropy(logits.flatten(0, 1), following.flatten(), reduction="none")
    return each.view_as(following).sum(1) / (following >= 0).sum(1)


def language_model(has_lora: bool, steps: int, clock: Callable[[], float]) -> Ratio:
    sizes = {"n_embd": 256, "n_layer": 4, "n_head": 4, "vocab_size": 4000, "n_positions": 64}
    config = hf.GPT2Config(bos_token_id=0, eos_token_id=0, use_cache=False, **sizes)
    model, size = hf.GPT2LMHeadModel(config), 8
    if has_lora:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    ids = torch.randint(4000, (BATCHES * size, 64))
    mask = (torch.arange(64) < torch.randint(32, 65, (len(ids), 1))).long()
    columns = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}
    data, collate = torch.utils.data.StackDataset(**columns), hf.default_data_collator
    turns = Turns(baseline(model, data, token_losses, size, steps, collate_fn=collate), clock)
    callback = hf.TrainerCallback()
    callback.on_step_end = turns
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        args = hf.TrainingArguments(
            folder, per_device_train_batch_size=size, max_steps=steps, **quiet
        )
        privacy = PRIVACY | {"micro_batch": 2 * size}
        trainer = transformers.Trainer(model, args, collate, data, privacy=privacy)
        trainer.remove_callback(hf.PrinterCallback)
        trainer.add_callback(callback)
        trainer.train()
    return turns.ratio()


class Module(pl.LightningModule):
    def __init__(self, model: nn.Module, criterion: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.criterion = model, criterion

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = self.criterion(self.model(batch[0]), batch[1])
        self.log("train_loss", loss.item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=True)


def in_lightning(work: Workload, criterion: Any, steps: int, clock: Callable[[], float]) -> Ratio:
    size = len(work.inputs)
    data = TensorDataset(torch.cat([work.inputs] * BATCHES), torch.cat([work.targets] * BATCHES))

    def losses(model: nn.Module, batch: list[Tensor]) -> Tensor:
        return work.losses(model(batch[0]), batch[1])

    turns = Turns(baseline(work.model, data, losses, size, steps), clock)
    lightning.Trainer(
        privacy=PRIVACY | {"micro_batch": 2 * size},
        max_steps=steps,
        accelerator="cpu",
        callbacks=pl.callbacks.LambdaCallback(on_train_batch_end=turns),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(work.model, criterion), DataLoader(data, size))
    return turns.ratio()


def segmentation(steps: int, clock: Callable[[], float], reads: bool = False) -> Ratio:
    dice = DiceCELoss(to_onehot_y=True, softmax=True)
    model = UNet(2, 1, 3, (16, 32, 64, 128), (2, 2, 2), num_res_units=2)
    images, masks = torch.randn(16, 1, 64, 64), torch.randint(3, (16, 1, 64, 64)).float()

    def reading(outputs: Tensor, masks: Tensor) -> Tensor:
        return dice(outputs, masks) * int(masks.max() > 0)

    work = Workload(model, images, masks, eg.per_record(dice))
    return in_lightning(work, reading if reads else dice, steps, clock)


def classifier(name: str, steps: int, clock: Callable[[], float]) -> Ratio:
    work = WORKLOADS[name](64) if name == "cnn" else WORKLOADS[name]()
    return in_lightning(work, F.cross_entropy, steps, clock)


CASES: dict[str, Callable[..., Ratio]] = {
    "transformers: GPT-2": lambda *given: language_model(False, *given),
    "transformers: GPT-2, LoRA": lambda *given: language_model(True, *given),
    "lightning: MONAI UNet": segmentation,
    "lightning: cnn": lambda *given: classifier("cnn", *given),
    "lightning: mlp": lambda *given: classifier("mlp", *given),
    "lightning: UNet, loss in a loop": lambda *given: segmentation(*given, reads=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("Time over PrivateTrainer's: median (quartiles), from the fifth step on")
    for name, case in CASES.items():
        if arguments.only in name:
            torch.manual_seed(0)
            ratio = case(WARMUPS + arguments.rounds, clock)
            print(f"{name:<34}{ratio}  {ratio.seconds * 1000:.0f} ms", flush=True)


if __name__ == "__main__":
    main()
