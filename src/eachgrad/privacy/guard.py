"""Deciding when the independence check must run, and keeping a cheap watch in between."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from eachgrad.privacy.batches import Records
from eachgrad.privacy.independence import GROUP, Findings, IndependenceCheck, mixing_in_graph
from eachgrad.privacy.model_randomness import seeded
from eachgrad.privacy.model_state import Snapshot, state_leak

_MOST_REMEMBERED = 64


class Guard:
    """Checks a model at first, and again for each new set of modes and each new graph."""

    def __init__(
        self,
        model: nn.Module,
        records: Records,
        losses_of: Callable[[Any, int], Tensor],
        largest_batch: int,
    ) -> None:
        self._model, self._records, self._losses_of = model, records, losses_of
        self._largest_batch = largest_batch
        self._passed: dict[object, Findings] = {}

    def check(
        self, parameters: Mapping[str, Tensor], seed: int, suspects: Tensor | None = None
    ) -> Findings:
        """Run the check on ``suspects``, topped up with records that ``seed`` picks."""
        wanted = max(2 * GROUP, self._largest_batch)
        size = len(self._records.dataset)
        picked = random.Random(seed).sample(range(size), min(wanted, size))
        chosen = list(dict.fromkeys([*([] if suspects is None else suspects.tolist()), *picked]))
        with seeded(seed):
            records = [self._records.read(index) for index in chosen[:wanted]]
        with torch.enable_grad():
            return IndependenceCheck(
                self._model, parameters, self._losses, records, self._largest_batch
            ).run()

    @contextmanager
    def step(self, parameters: Mapping[str, Tensor], seed: int) -> Iterator["Watch"]:
        """Wrap the forward passes of one step. On an error, the model's state is put back."""
        modes = (*parameters, *((id(layer), layer.training) for layer in self._model.modules()))
        if modes not in self._passed:
            if len(self._passed) == _MOST_REMEMBERED:
                self._passed.clear()
            self._passed[modes] = self.check(parameters, seed)
        findings = self._passed[modes]
        watch = Watch(self._model, findings, lambda indices: self.check(parameters, seed, indices))
        try:
            if findings.evolving:
                self._advance_state(seed)
                watch.expect_these_writes()
            yield watch
            if findings.evolving:
                self._advance_state(seed)
        except BaseException:
            watch.undo()
            raise

    def _advance_state(self, seed: int) -> None:
        with seeded(seed):
            self._losses([self._records.read(0)])

    def _losses(self, records: list[Any]) -> Tensor:
        return self._losses_of(self._records.collate(records), len(records))


class Watch:
    """Looks over each micro-batch of one step.

    Some layers write state that no data affects, as spectral norm does. The number of forward
    passes does depend on the data, so every micro-batch starts from the same state, and the state
    advances exactly once a step, even for an empty batch.
    """

    def __init__(
        self, model: nn.Module, findings: Findings, check: Callable[[Tensor], Findings]
    ) -> None:
        self._model, self._findings, self._check = model, findings, check
        self._start = Snapshot(model, copied=findings.evolving)
        self._expected: dict[str, Tensor | None] = {}

    def expect_these_writes(self) -> None:
        """Take what has been written so far as what every forward pass must write, and undo it."""
        self._expected = self._start.written()
        self.undo()

    def review(self, indices: Tensor, graph: frozenset[str], interaction: str | None) -> None:
        """Raise if this micro-batch, whose gradients have been read, broke the rules."""
        written = self._start.written()
        if written or self._expected:
            self._start.restore(written)
            leak = self._start.disagreement(self._expected, written)
            if leak is not None:
                raise state_leak(self._model, leak, self._start.can_restore(leak))
        if interaction is not None:
            self._check(indices)  # It can name the layer.
            raise mixing_in_graph(interaction)
        if graph not in self._findings.graphs:
            self._findings.graphs.update(self._check(indices).graphs, [graph])

    def undo(self) -> None:
        self._start.restore(self._start.written())
