"""Private training on several ranks, which split the batch, the model, or both.

All ranks hold one key, so they draw the same batches, masks and noise. Each clips its own records,
the sums meet in one all-reduce, and each then adds the same noise to the same total.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from eachgrad.errors import EachgradError, InvalidArgument, SamplesInteract
from eachgrad.internals import tree_leaves
from eachgrad.parallel.dtensor import Spread, gathered
from eachgrad.parallel.per_sample import run_sharded
from eachgrad.parallel.ranks import Ranks, digest
from eachgrad.parallel.sharding import sharded_across
from eachgrad.parallel.state_dicts import whole_states
from eachgrad.privacy import checkpoint
from eachgrad.privacy.containers import map_tensors
from eachgrad.privacy.data.batches import Records
from eachgrad.privacy.mechanism.keystream import Stream
from eachgrad.privacy.mechanism.noise import zero_sum
from eachgrad.privacy.processes import AddNoise, Processes, Tensors
from eachgrad.privacy.randomness import seeded


class SeveralProcesses(Processes):
    def __init__(self, model: nn.Module, distributed: Any) -> None:
        self._wrappers = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
        self._is_wrapped = isinstance(model, DistributedDataParallel)
        super().__init__(model.module if isinstance(model, DistributedDataParallel) else model)
        self._shards = self._model_ranks()
        self._replicas = self._batch_ranks(distributed)
        self._axes = [ranks for ranks in (self._replicas, self._shards) if ranks is not None]
        self.is_first = all(ranks.rank == 0 for ranks in self._axes)
        self.replicas = 1 if self._replicas is None else self._replicas.size
        self.shares_batches = self._shards is not None
        self.topology = run_sharded if self.shares_batches else None

    def _model_ranks(self) -> Ranks | None:
        """The ranks that take every pass together."""
        found = sharded_across(self.model)
        meshes = {p.device_mesh for p in self.model.parameters() if isinstance(p, DTensor)}
        is_flat = any(isinstance(m, FullyShardedDataParallel) for m in self.model.modules())
        if is_flat or len(found) > 1 or not meshes <= {ranks.mesh for ranks in found}:
            raise InvalidArgument(
                "The model is sharded on several meshes, or by FullyShardedDataParallel or "
                "DTensor's own tools, where the trainer cannot bound a record's gradient. Use "
                "fully_shard or eachgrad.parallel.shard, on one mesh, and pass the root module."
            )
        return found[0] if found else None

    def _batch_ranks(self, distributed: Any) -> Ranks | None:
        """The ranks that split each batch, if there are several."""
        shards = set(dist.get_process_group_ranks(self._shards.group)) if self._shards else set()
        if distributed is False or (distributed is True and len(shards) == dist.get_world_size()):
            return None
        group = distributed
        if distributed is True:
            group = self._wrappers[0].process_group if self._wrappers else dist.group.WORLD
        if not isinstance(group, dist.ProcessGroup):
            raise InvalidArgument(
                "distributed must be True, False or a process group that this rank belongs to, "
                f"not {distributed!r}."
            )
        if len(shards.intersection(dist.get_process_group_ranks(group))) > 1:
            raise InvalidArgument(
                f"The model is sharded across ranks {sorted(shards)}, which must all see the same "
                "records. Name the ranks that split the batch, as in "
                "distributed=mesh['data'].get_group()."
            )
        device = next(self.model.parameters(), torch.empty(0)).device
        if group.size() == 1:
            return None
        # No backend sends from Apple's GPUs.
        device = torch.device("cpu") if device.type == "mps" else device
        return Ranks(DeviceMesh.from_group(group, device.type), device=device)

    def own_names(self, by_name: Any) -> Any:
        if not (self._is_wrapped and isinstance(by_name, Mapping)):
            return by_name
        return {name.removeprefix("module."): value for name, value in by_name.items()}

    def start(self, settings: object, records: Records, parts: Mapping[str, Any]) -> None:
        named = [*self.model.named_parameters(), *self.model.named_buffers()]
        outline = [(name, t.shape, t.dtype, t.requires_grad) for name, t in named]
        same = "Build the same trainer on every rank."
        self.require_same((settings, list(parts)), f"The trainer's settings differ. {same}")
        self.require_same(outline, f"The model's parameters or buffers differ. {same}")
        self.require_same(
            (_fingerprint(records), records.grouping()),
            "The datasets differ, or their user_ids. Give every rank the whole dataset: the "
            "trainer splits batches.",
        )
        if self._replicas is None:
            return
        if self._shards is not None:
            self.require_same(
                self._shards.rank,
                "The ranks of distributed= hold different shards. Take it from the model's mesh.",
                [self._replicas],
            )
        for module in (part for part in parts.values() if isinstance(part, nn.Module)):
            for tensor in (*module.parameters(), *module.buffers()):
                if (ranks := self._ranks_with_copies(tensor)) is not None:
                    ranks.copy_first(_local(tensor))

    def _ranks_with_copies(self, tensor: Tensor) -> Ranks | None:
        return self._replicas

    def require_same(self, fact: object, complaint: str, axes: list[Ranks] | None = None) -> None:
        differs = False
        for ranks in self._axes:
            own = digest(fact) if axes is None or ranks in axes else 0
            differs = any(ranks.dissenters([own, differs])) or differs
        if differs:
            raise InvalidArgument(f"The ranks disagree. {complaint}")

    def random_bytes(self, count: int) -> bytes:
        data = torch.frombuffer(bytearray(os.urandom(count)), dtype=torch.uint8)
        for ranks in self._axes:
            ranks.copy_first(data)
        return data.numpy().tobytes()

    def own_records(self, indices: Tensor) -> Tensor:
        ranks = self._replicas
        if ranks is None:
            return indices
        if self.splits_by_index:
            return indices[indices % ranks.size == ranks.rank]
        return indices.tensor_split(ranks.size)[ranks.rank]

    def own_seed(self, seed: int) -> int:
        return seed if self._replicas is None else (seed + self._replicas.rank) % 2**32

    @contextmanager
    def bypassing_wrappers(self) -> Iterator[None]:
        """DDP's own forward may wait for ranks that have no records, so it is passed over."""
        with ExitStack() as stack:
            for wrapper in self._wrappers:
                if "forward" not in vars(wrapper):
                    vars(wrapper)["forward"] = partial(_without_messages, wrapper)
                    stack.callback(delattr, wrapper, "forward")
            yield

    def losses(self, batch_losses: Callable[[Any], Tensor], batch: Any) -> Tensor:
        with self.bypassing_wrappers():
            return gathered(batch_losses(batch))

    def anywhere(self, *facts: bool) -> list[bool]:
        if self._shards is None:
            return list(facts)
        counts = self._shards.combined(torch.tensor(facts))
        return [bool(count) for count in counts.tolist()]

    def on_any_rank(self, fact: bool) -> bool:
        for ranks in self._axes:
            fact = bool(ranks.combined(torch.tensor([fact])))
        return fact

    def whole(self, tensor: Tensor) -> Tensor:
        return gathered(tensor)

    def summed(self, tensor: Tensor) -> Tensor:
        return tensor if self._replicas is None else self._replicas.combined(tensor)

    def from_first(self, tensor: Tensor) -> Tensor:
        if self._replicas is not None:
            self._replicas.copy_first(tensor := tensor.clone())
        return tensor

    def total(self, own_sum: Callable[[], Tensors], parameters: Tensors) -> Tensors:
        """One all-reduce carries the sums, and word of any rank's error."""
        ranks = self._replicas
        if ranks is None:
            return own_sum()
        sums, failure = {}, None
        try:
            sums = own_sum()
        except Exception as error:
            failure = error
        own = [
            _local(sums.pop(name)) if name in sums else zero_sum(_local(parameter))
            for name, parameter in parameters.items()
        ]
        outlines = [(part.shape, part.dtype, part.device) for part in own]
        flags = torch.zeros(2, ranks.size, device=ranks.device_for())
        flags[:, ranks.rank] = torch.tensor(
            [failure is not None, isinstance(failure, SamplesInteract)]
        )
        message = torch.cat([part.to(flags.device).flatten() for part in (*own, flags)])
        del own
        dist.all_reduce(message, group=ranks.group)
        *totals, flags = message.split(
            [shape.numel() for shape, _, _ in outlines] + [flags.numel()]
        )
        if failure is not None:
            raise failure
        _raise_if_others_failed(*flags.view(2, -1).tolist())
        for (name, parameter), total, (shape, dtype, device) in zip(
            parameters.items(), totals, outlines, strict=True
        ):
            total = total.view(shape).to(device, dtype)
            sums[name] = (
                Spread.of(parameter).wrap(total) if isinstance(parameter, DTensor) else total
            )
        return sums

    def fail(self, error: Exception, parameters: Callable[[], Tensors]) -> NoReturn:
        def own_sum() -> Tensors:
            raise error

        self.total(own_sum, parameters())
        raise error

    def noised(
        self, add_noise: AddNoise, sums: Tensors, parameters: Tensors, stream: Stream, keep: Tensors
    ) -> Tensors:
        """A shard gets its part of the noise that one process would draw for the whole tensor."""
        if not any(isinstance(parameter, DTensor) for parameter in parameters.values()):
            return add_noise(sums, parameters, stream, keep)
        grads: Tensors = {}  # One parameter at a time, since the whole model might not fit.
        for name, parameter in parameters.items():
            if not isinstance(parameter, DTensor):
                grads |= add_noise(sums, {name: parameter}, stream, keep)
                continue
            spread, whole = Spread.of(parameter), zero_sum(parameter)
            if name in sums:
                spread.own_part(whole).copy_(_local(sums[name]))
            noisy = add_noise({name: whole}, {name: whole}, stream, keep)[name]
            grads[name] = spread.wrap(spread.own_part(noisy).to(parameter.dtype, copy=True))
        return grads

    def check_same_checkpoint(self, path: str | os.PathLike[str]) -> None:
        complaint = (
            f"They do not all find the same checkpoint at {path}. Copy it to every machine, and "
            "call load on every rank."
        )
        try:
            contents = checkpoint.read(path)
        except Exception:
            with suppress(InvalidArgument):
                self.require_same("unreadable", complaint)
            raise
        fields = ("settings", "steps_taken", "ledger")
        found = [contents.get(field) for field in fields] if isinstance(contents, dict) else None
        self.require_same(found, complaint)

    @contextmanager
    def whole_states(self, parts: Mapping[str, Any]) -> Iterator[None]:
        with whole_states(parts.values() if self._shards else ()):
            yield


def _without_messages(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    if wrapper.device_ids:  # It moves the inputs, and loops rely on that.
        args, kwargs = map_tensors(lambda x: x.to(wrapper.device), (args, kwargs))
    return wrapper.module(*args, **kwargs)


def _local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _fingerprint(records: Records) -> object:
    """A rough summary of two records, or None if reading them again gives others."""

    def summary() -> list[object]:
        with seeded(0):
            leaves = tree_leaves([records.read(i) for i in (0, len(records.dataset) - 1)])
        sizes = [x.abs().sum() for x in leaves if isinstance(x, Tensor) and x.dtype != torch.bool]
        sizes += [
            abs(x).sum() for x in leaves if isinstance(x, np.ndarray) and x.dtype.kind in "fiu"
        ]
        return [
            *(x for x in leaves if isinstance(x, int | str)),
            *(f"{float(s):.2e}" for s in sizes),
        ]

    first = summary()
    return first if first == summary() else None


def _raise_if_others_failed(failed: list[float], interacted: list[float]) -> None:
    if any(failed):
        raise (SamplesInteract if any(interacted) else EachgradError)(
            f"The step failed on ranks {[rank for rank, flag in enumerate(failed) if flag]}, whose "
            "own errors say why. No rank has made an update or spent any budget."
        )
