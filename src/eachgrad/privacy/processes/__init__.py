"""The processes that take a private step together. The base class is for one alone."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from eachgrad.errors import SamplesInteract
from eachgrad.gradients import PerSampleGradients
from eachgrad.gradients.api import Topology, run_pass
from eachgrad.gradients.result import Weights, last_sum
from eachgrad.internals import local_part
from eachgrad.privacy.data.batches import Records
from eachgrad.privacy.mechanism.keystream import Stream

Tensors = dict[str, Tensor]
Change = Callable[[Tensor, torch.Generator], Tensor | None]  # A weight's new values, if any.
# From sums, parameters, a stream and masks, to gradients.
AddNoise = Callable[[Tensors, Tensors, Stream, Tensors], Tensors]


class Processes:
    """``model`` is the user's, without any DistributedDataParallel around it."""

    is_first = True  # Whether this process shows the progress bar.
    shares_batches = False  # Whether other processes must see the very same batches and dropout.
    shards_gradients = False  # Whether each process holds only its part of a step's sums.
    splits_by_index = False  # Whether a record is always one process's, not shared out by batch.
    replicas = 1  # The number of processes that split a batch.
    topology: Topology | None = None

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def own_names(self, by_name: Any) -> Any:
        """A mapping keyed by the user's parameter names, rekeyed by ``model``'s."""
        return by_name

    def start(self, settings: object, records: Records, parts: Mapping[str, Any]) -> None:
        """Make sure that every process begins the same run."""

    def require_same(self, fact: object, complaint: str) -> None:
        """Raise in every process unless the fact has the same ``repr`` in all."""

    def random_bytes(self, count: int) -> bytes:
        return os.urandom(count)

    def own_records(self, indices: Tensor) -> Tensor:
        return indices

    def own_seed(self, seed: int) -> int:
        return seed

    @contextmanager
    def bypassing_wrappers(self) -> Iterator[None]:
        """Within the block, a DistributedDataParallel sends nothing."""
        yield

    def losses(self, batch_losses: Callable[[Any], Tensor], batch: Any) -> Tensor:
        return batch_losses(batch)

    def settle(self) -> None:
        """Have the model show the parameters that the optimiser holds."""

    @contextmanager
    def passes(self) -> Iterator[None]:
        """Every process enters the block, and may then run the model any number of times."""
        yield

    def leaves(self, parameters: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The tensors that stand for these parameters in a pass's graph."""
        return parameters

    def per_sample(
        self, losses: Tensor, parameters: Mapping[str, Tensor], compact: bool = True
    ) -> PerSampleGradients:
        given = losses, self.leaves(parameters), self.topology
        return run_pass(*given, retain_graph=False, compact=compact).gradients()

    @contextmanager
    def altered(self, parameters: Mapping[str, Tensor], change: Change) -> Iterator[None]:
        """Within the block, this process's passes meet the weights that ``change`` gives."""
        generator, originals = torch.Generator().manual_seed(0), []
        try:
            for tensor in (local_part(parameter).detach() for parameter in parameters.values()):
                if (values := change(tensor, generator)) is not None:
                    originals.append((tensor, tensor.clone()))
                    tensor.copy_(values)
            yield
        finally:
            for tensor, original in reversed(originals):
                tensor.copy_(original)

    def last_sums(self, grads: PerSampleGradients, weights: Weights) -> Iterator[Tensors]:
        """Weighted sums of this process's records, in pieces that fit. It uses up ``grads``."""
        yield last_sum(grads, weights)

    def sum_for_step(self, grads: PerSampleGradients, weights: Weights) -> Tensors:
        """The clipped sum, less any part that has gone straight into the step's total."""
        return last_sum(grads, weights)

    def anywhere(self, *facts: bool) -> list[bool]:
        """Whether each fact holds in any of the processes that share a model, and so its passes."""
        return list(facts)

    def on_any_rank(self, fact: bool) -> bool:
        """Whether it holds in any process of the run."""
        return fact

    def raise_anywhere(self, error: Exception | None) -> None:
        (has_failed,) = self.anywhere(error is not None)
        if has_failed:
            raise error or SamplesInteract(
                "Records interact in another rank's part of the model, and that rank's error says "
                "where. No rank has made an update or spent any budget."
            )

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def summed(self, tensor: Tensor) -> Tensor:
        """A small tensor, added up over the processes that split the batch."""
        return tensor

    def from_first(self, tensor: Tensor) -> Tensor:
        """The copy of the first of the processes that split the batch."""
        return tensor

    def total(self, own_sum: Callable[[], Tensors], parameters: Tensors) -> Tensors:
        return own_sum()

    def fail(self, error: Exception, parameters: Callable[[], Tensors]) -> NoReturn:
        """Raise in place of ``total``, where the other processes then learn of it."""
        raise error

    def noised(
        self, add_noise: AddNoise, sums: Tensors, parameters: Tensors, stream: Stream, keep: Tensors
    ) -> Tensors:
        return add_noise(sums, parameters, stream, keep)

    def check_same_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Make sure that every process is about to load the same step of the same run."""

    @contextmanager
    def whole_states(self, parts: Mapping[str, Any]) -> Iterator[None]:
        """Within the block, the parts save and load as they would in one process."""
        yield
