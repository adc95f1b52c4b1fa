"""A ``PrivateTrainer`` whose steps a framework's loop takes."""

import inspect
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import wraps
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from eachgrad import arguments
from eachgrad.errors import EachgradError, InvalidArgument
from eachgrad.privacy import dependencies
from eachgrad.privacy.data.batches import require_plain_batches
from eachgrad.privacy.data.people import records_of
from eachgrad.privacy.data.transfer import can_pin
from eachgrad.privacy.hosted.loaders import BlankBatches, Cutting, require_held_out
from eachgrad.privacy.hosted.scalar_loss import ScalarLoss
from eachgrad.privacy.randomness import seeded
from eachgrad.privacy.report import Report
from eachgrad.privacy.report.history import History, including
from eachgrad.privacy.trainer import PrivateTrainer

_FRAMEWORKS_OWN = {
    "batch_size": "batch size, times its accumulation steps and its ranks",
    "epochs": "number of epochs",
    "steps": "number of steps",
    "scheduler": "scheduler",
    "collate_fn": "collation",
    "num_workers": "loader",
    "distributed": "ranks",
}


class HostedRun:
    """``privacy`` holds any of ``PrivateTrainer``'s options that the framework does not settle.

    The framework's loop runs over ``blank_batches``. After ``start``, it calls ``backward`` before
    each update, and ``end_step`` after it.
    """

    def __init__(self, privacy: object) -> None:
        dependencies.require()
        self._privacy = _checked(privacy)
        self._trainer: PrivateTrainer | None = None
        self._loaded: Mapping[str, Any] | None = None
        self._reports: list[Report] = []  # Of every state whose weights have been loaded.
        self._dataset: Any = None
        self.is_over = False  # Whether a resumed run has no step left.
        self._said: set[str] = set()
        self._left_out: dict[str, None] = {}
        self.is_in_step = False  # Whether the user's code may be holding raw values.

    @property
    def micro_batch(self) -> int:
        return int(self._options["micro_batch"])

    def blank_batches(
        self,
        name: str,
        loader: DataLoader[Any],
        batcher: Any,
        accumulation: int,
        ranks: int,
        *shufflers: type,
    ) -> BlankBatches:
        """Take the records from a loader, and the batch size from its batch sampler."""
        given = self._privacy
        people = given.get("user_ids"), given.get("max_per_user")
        records = records_of(loader.dataset, loader.collate_fn, 1, None, *people)
        require_plain_batches(name, batcher, len(records.dataset), DistributedSampler, *shufflers)
        size = arguments.count("The dataset's size", records.size)
        cutting, micro_batch = Cutting.of(records), given.get("micro_batch")
        if micro_batch is None:
            with seeded(0):
                micro_batch = batcher.batch_size * len(records.first_rows())
        if cutting.rows is None and micro_batch != 1:
            micro_batch = 1
            self._say_once(
                "The collated batch does not have the records on dimension 0 of every tensor, so "
                "each takes a pass of its own. That is exact, but slower."
            )
        self._dataset, self._cutting = loader.dataset, replace(cutting, is_single=micro_batch == 1)
        self._options: dict[str, Any] = given | {
            "batch_size": min(size, batcher.batch_size * accumulation * ranks),
            "micro_batch": micro_batch,
            "collate_fn": loader.collate_fn,
            "num_workers": loader.num_workers,
            "distributed": ranks > 1,
        }
        batches = size / (batcher.batch_size * ranks)
        length = math.floor(batches) if batcher.drop_last else math.ceil(batches)
        return BlankBatches(loader.dataset, max(1, length))

    def start(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        steps: int,
        loss_of: Callable[[Any], Any],
        name: str,
        holder: object,
    ) -> None:
        """What an earlier start has spent stays spent. See ``ScalarLoss`` for the loss."""
        loaded, self._loaded = self._loaded, None  # If it is refused, another start may succeed.
        loss = ScalarLoss(
            _leaving_alone(optimizer, loss_of, name), name, model, holder, self._cutting.count
        )
        with _own_randomness(model):
            trainer = PrivateTrainer(
                model, optimizer, self._dataset, loss, steps=steps, **self._options
            )
        if self._trainer is not None:
            trainer.load_state_dict(self._trainer.state_dict())
        if loaded is not None:
            trainer.load_state_dict(loaded)
        self.is_over = loaded is not None and not trainer.steps_left
        if self.is_over:
            self._say_once("The checkpoint's run has spent all its steps, so no more are taken.")
        self._trainer = trainer
        self._loss, self._model, self._name = loss, model, name

    def load(self, state: Mapping[str, Any], source: object) -> None:
        """The framework has loaded the weights behind this state. ``start`` goes on from it."""
        self._reports.append(Report.from_dict(state, source))
        self._loaded = state

    def state_dict(self) -> Mapping[str, Any] | None:
        """Every rank must ask. None if the weights have had no private training."""
        state = self._loaded if self._trainer is None else self._trainer.state_dict()
        return state and {**state, "report": self.report().to_dict()}

    def report(self) -> Report:
        if self._trainer is not None:
            return including(self._trainer.report(), self._reports)
        if not self._reports:
            raise EachgradError("The private run has not begun. Train or resume it first.")
        return including(self._reports[-1], self._reports[:-1])

    @property
    def has_begun(self) -> bool:
        return self._trainer is not None or bool(self._reports)

    def backward(self) -> None:
        assert self._trainer is not None
        self.is_in_step = True
        self._loss.slowdowns.clear()
        try:
            with _own_randomness(self._model):
                self._trainer.backward()
        finally:
            self.is_in_step = False
        # Later batches may be the checks', whose extreme values take other branches.
        for slowdown in filter(None, self._loss.slowdowns[:1]):
            self._say_once(slowdown, "slowdown")
        if self._loss.kept:
            self._say_once(
                f"{self._name} writes to {', '.join(self._loss.kept)}. ε would not cover what is "
                "kept there, so it is taken back, and whatever is logged from it is left out.",
                "kept",
            )
        if self._left_out:
            self._say_once(
                f"What {self._name} logs ({', '.join(self._left_out)}) is left out, since ε does "
                "not cover raw training values. For a private curve of the loss, pass "
                "privacy=dict(log=True).",
                "log",
            )
            self._left_out.clear()

    def end_step(self) -> bool:
        """Return whether the loop must end, since the budget has, or a callback has said so."""
        assert self._trainer is not None
        fetches_ahead = can_pin(next(self._model.parameters()).device)
        with _own_randomness(self._model) if fetches_ahead else nullcontext():
            self._trainer.end_step()
        return self._trainer.is_stopping() or not self._trainer.steps_left

    def epsilon(self, delta: float | None = None) -> float:
        if self.has_begun:
            return self.report().epsilon(delta)
        given = self._privacy
        unit = "records" if given.get("user_ids") is None else "people"
        earlier = History(given.get("previous"), unit, None).earlier
        return earlier.epsilon(given["delta"] if delta is None else delta)

    def entries(self) -> dict[str, float]:
        """What a log may say of the training so far."""
        private = {} if self._trainer is None else self._trainer.last_entry
        private.pop("step", None)
        return private | {"epsilon": self.epsilon()}

    def require_held_out(self, name: str, evaluated: Any) -> None:
        if self._dataset is not None:
            require_held_out(name, evaluated, self._dataset)

    def leave_out(self, *names: str) -> None:
        """For what the user's code logs in a step."""
        self._left_out |= dict.fromkeys(names)

    def _say_once(self, message: str, kind: str | None = None) -> None:
        if (kind or message) not in self._said:
            self._said.add(kind or message)
            warnings.warn(message, stacklevel=2)


def _leaving_alone(
    optimizer: Optimizer, loss_of: Callable[[Any], Any], name: str
) -> Callable[[Any], Any]:
    """The code runs once for each pass, and their number depends on the records drawn."""

    @wraps(loss_of)
    def checked(batch: Any) -> Any:
        groups = optimizer.param_groups
        before = list(map(dict, groups))
        loss = loss_of(batch)
        for group, old in zip(groups, before, strict=False):
            if any(group.get(key) is not value for key, value in old.items()):
                group.update(old)
                raise InvalidArgument(
                    f"{name} changes the optimiser's settings, as a scheduler's step does, but it "
                    'runs several times for one update. Give the scheduler interval="step".'
                )
        return loss

    return checked


@contextmanager
def _own_randomness(model: nn.Module) -> Iterator[None]:
    """Frameworks save the global generators, whose states would tell how many records drew."""
    with seeded(int.from_bytes(os.urandom(4)), next(model.parameters()).device):
        yield


def _checked(privacy: object) -> dict[str, Any]:
    if not isinstance(privacy, Mapping):
        raise InvalidArgument(
            f"privacy is {privacy!r}. Pass privacy=dict(max_norm=1.0, epsilon=8.0, delta=1e-5), "
            "with your own values."
        )
    taken = inspect.signature(PrivateTrainer).parameters
    options = {name: x for name, x in taken.items() if x.kind is x.KEYWORD_ONLY}
    for name in privacy:
        if name in _FRAMEWORKS_OWN:
            raise InvalidArgument(
                f"privacy has {name}, but that comes from the trainer's own "
                f"{_FRAMEWORKS_OWN[name]}. Leave it out."
            )
        if name not in options:
            known = ", ".join(sorted(options.keys() - _FRAMEWORKS_OWN.keys()))
            raise InvalidArgument(f"privacy has {name!r}, which is no option. It takes {known}.")
    for name, option in options.items():
        if option.default is option.empty and name not in (*privacy, *_FRAMEWORKS_OWN):
            raise InvalidArgument(f"privacy has no {name}. Add it.")
    arguments.one_of(**{name: privacy.get(name) for name in ("epsilon", "noise_multiplier")})
    return dict(privacy)


def refuse(*options: tuple[object, str, str]) -> None:
    """Each is whether an option is set, its name, and why it cannot be, with the remedy."""
    for is_set, name, reason in options:
        if is_set:
            raise InvalidArgument(f"{name} cannot be used in private training. {reason}")
