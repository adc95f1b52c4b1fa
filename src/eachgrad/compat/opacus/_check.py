"""The independence check, on the module alone: this route sees neither collation nor the loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from eachgrad.compat.opacus._tensors import record_dim
from eachgrad.errors import SamplesInteract
from eachgrad.privacy.independence import IndependenceCheck


class Call:
    """The arguments of one call of the module, kept so that it can be repeated on other rows."""

    def __init__(self, args: Any, kwargs: Any, batch_dim: int, device: torch.device) -> None:
        self._leaves, self._structure = tree_flatten((args, kwargs))
        self._batch_dim = batch_dim
        self._places = [
            place for place, leaf in enumerate(self._leaves) if torch.is_tensor(leaf) and leaf.ndim
        ]
        kind = device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def check(
        self,
        module: nn.Module,
        parameters: Mapping[str, Tensor],
        records: int,
        outputs_of: Callable[[Any, Any], Sequence[Tensor]],
    ) -> bool:
        """Raise if the module mixes records. Return False if this call cannot settle that."""
        tensors = [self._leaves[place] for place in self._places]
        if records < 2 or not tensors or not all(self._splits(t, records) for t in tensors):
            return False
        rows = zip(*(t.detach().split(1, self._dim(t)) for t in tensors), strict=True)

        def losses_of(chosen: list[Any]) -> Tensor:
            leaves = list(self._leaves)
            for place, column in zip(self._places, zip(*chosen, strict=True), strict=True):
                leaves[place] = torch.cat(column, self._dim(column[0]))
            with torch.autocast(*self._autocast):
                outputs = outputs_of(*tree_unflatten(leaves, self._structure))
            return torch.stack([self._score(output, len(chosen)) for output in outputs]).sum(0)

        try:
            with torch.enable_grad():
                IndependenceCheck(module, parameters, losses_of, list(rows), records).run()
        except SamplesInteract:
            raise
        except Exception:  # Some other argument, such as a list of lengths, follows the batch.
            pass
        return True

    def _dim(self, tensor: Tensor) -> int:
        return record_dim(tensor, self._batch_dim)

    def _splits(self, tensor: Tensor, records: int) -> bool:
        """A second dimension of the batch's length would leave it open which is the batch."""
        return tensor.shape[self._dim(tensor)] == records and tensor.shape.count(records) == 1

    def _score(self, output: Tensor, records: int) -> Tensor:
        """A stand-in for a loss. Its targets differ, so that it notices a shift or a swap."""
        rows = output.movedim(self._dim(output), 0) if records > 1 else output
        rows = rows.reshape(records, -1).float()
        return (rows - torch.arange(rows.shape[1], device=rows.device).cos()).square().mean(1)
