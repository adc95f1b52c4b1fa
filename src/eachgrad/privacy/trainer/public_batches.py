"""Running the model on the public batches that whitening is measured on."""

import zlib
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

from eachgrad.errors import EachgradError, InvalidArgument
from eachgrad.gradients.whitening import InputMoments, Whitener
from eachgrad.privacy.checks.state import Snapshot, attributes_restored
from eachgrad.privacy.containers import tensors_in
from eachgrad.privacy.data.transfer import to_device
from eachgrad.privacy.flow.shadows import is_followable
from eachgrad.privacy.mechanism.whitening import Whitening, batches_of
from eachgrad.privacy.processes import Processes
from eachgrad.privacy.randomness import seeded
from eachgrad.privacy.run import Run

_MOST_BATCHES = 4  # A measurement reads as many rows as this many steps, and stops.


class PublicBatches:
    """It is given the private dataset only to refuse batches that are plainly part of it."""

    def __init__(
        self,
        whitening: Whitening,
        batch_losses: Callable[[Any], Tensor],
        processes: Processes,
        dataset: Any,
        batch_size: int,
    ) -> None:
        if processes.shares_batches:
            raise InvalidArgument(
                "whiten needs each layer's whole inputs, and a model from eachgrad.parallel.shard "
                "has them in pieces. Leave whiten out, or let the ranks split the batch instead."
            )
        self._whitening, self._batch_losses, self._processes = whitening, batch_losses, processes
        self._dataset, self._most_rows = dataset, _MOST_BATCHES * batch_size
        self._refuse_private(whitening.batches)

    def refresh(self, run: Run) -> None:
        if run.steps_taken % self._whitening.every == 0 or not run.whitener.matrices:
            run.whitener = self._whitener(run.parameters(), run.steps_taken)

    def _whitener(self, parameters: dict[str, Tensor], step: int) -> Whitener:
        """The same on every rank, or a record's gradient would depend on which rank it fell to."""
        found, failure = Whitener(), None
        try:
            with (
                self._processes.passes(),
                seeded(step % 2**32, next(iter(parameters.values())).device),
            ):
                found = self._measured(parameters)
        except Exception as error:
            error.add_note(
                "This came from a batch of whiten=. Each must be as batch_losses takes it, and a "
                "list is taken for several batches: write one as [(inputs, labels)]."
            )
            failure = error
        if self._processes.on_any_rank(failure is not None):
            raise failure or EachgradError("whiten failed on another rank, whose error says why.")
        own = torch.tensor([zlib.crc32(repr(found.axes).encode())])
        if self._processes.on_any_rank(not torch.equal(own, self._processes.from_first(own))):
            raise InvalidArgument("whiten reaches other layers on another rank. Give all the same.")
        matrices = {
            name: self._processes.from_first(matrix) for name, matrix in found.matrices.items()
        }
        return Whitener(matrices, found.axes)

    def _measured(self, parameters: dict[str, Tensor]) -> Whitener:
        model, moments, rows = self._processes.model, InputMoments(self._whitening.block), 0
        snapshot = Snapshot(model)
        for buffer in model.buffers():
            snapshot.before_write(buffer)
        try:
            with attributes_restored(model), torch.enable_grad():
                for batch in batches_of(self._whitening):
                    self._refuse_private(batch)
                    batch = to_device(batch, next(iter(parameters.values())).device)
                    losses = self._processes.losses(self._batch_losses, batch)
                    moments.add(self._processes.per_sample(losses, parameters, compact=False))
                    if (rows := rows + len(losses)) >= self._most_rows:
                        break
        finally:
            snapshot.writes().before.apply()
        if not moments.sums:
            raise InvalidArgument(
                "whiten reached no trained weight of a linear layer or convolution, so it would do "
                "nothing. Give it at least one batch, or leave it out."
            )
        for name in (name for name, total in moments.sums.items() if not total.isfinite().all()):
            raise EachgradError(
                f"On whiten's batches, the inputs of {name} hold NaN or inf. Look for them in "
                "those batches, or lower the learning rate if the weights have them."
            )
        return moments.whitener(self._whitening.damping)

    def _refuse_private(self, public: Any) -> None:
        if shares_records(public, self._dataset):
            raise InvalidArgument(
                "whiten was given private records. They would steer every update without noise, "
                "and ε would not hold. Use public data, or synthetic inputs such as noise."
            )


def shares_records(public: Any, private: Any) -> bool:
    """By identity and by address, so that no record is read. A copy is therefore missed."""
    return any(_overlap(*one, *other) for one, other in product(_roots(public), _roots(private)))


def _overlap(public: Any, chosen: list[int] | None, private: Any, kept: list[int] | None) -> bool:
    if public is private:
        return chosen is None or kept is None or not set(chosen).isdisjoint(kept)
    if chosen is not None:
        return False
    if isinstance(public, list) and isinstance(private, list):
        items = private if kept is None else [private[n] for n in kept]
        return not set(map(id, public)).isdisjoint(map(id, items))
    is_walked = isinstance(public, TensorDataset) or not isinstance(public, Dataset)
    if not (is_walked and isinstance(private, Tensor | TensorDataset)):
        return False
    shared = (_rows_under(*pair) for pair in product(_unbroken(public), _unbroken(private)))
    return any(rows and (kept is None or any(n in rows for n in kept)) for rows in shared)


def _roots(source: Any, items: list[int] | None = None) -> Iterator[tuple[Any, list[int] | None]]:
    """The datasets under any wrappers, and which of their items are taken, unless all."""
    if isinstance(source, DataLoader):
        yield from _roots(source.dataset)
    elif isinstance(source, Subset):
        taken = source.indices if items is None else [source.indices[n] for n in items]
        yield from _roots(source.dataset, list(map(int, taken)))
    elif isinstance(source, ConcatDataset):
        for part, end in zip(source.datasets, source.cumulative_sizes, strict=True):
            start = end - len(part)  # type: ignore[arg-type]
            own = None if items is None else [n - start for n in items if start <= n < end]
            yield from _roots(part, own)
    elif items != []:
        yield source, items


def _unbroken(value: Any) -> list[Tensor]:
    """The tensors that fill a run of memory. Others, as ``x[::2]``, may lie between records."""
    return [
        x
        for x in filter(is_followable, tensors_in(value))
        if x.data_ptr() and x.permute(sorted(range(x.dim()), key=x.stride)[::-1]).is_contiguous()
    ]


def _rows_under(tensor: Tensor, column: Tensor) -> range:
    start, row = tensor.data_ptr() - column.data_ptr(), max(column.nbytes // len(column), 1)
    return range(max(start // row, 0), min(-(-(start + tensor.nbytes) // row), len(column)))
