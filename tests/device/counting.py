"""Counting what a step asks of a GPU, on meta tensors: launches, bytes, products and waits.

A launch is one of torch's operators or one Triton kernel. Its bytes are those of each tensor that
it is given or returns, once.
"""

import math
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import eachgrad

aten = torch.ops.aten
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"}
_READS = {"_local_scalar_dense": 1, "equal": True, "is_nonzero": True}  # And a made-up answer.
_LAUNCHERS = ["convolution", "dense", "gram", "group_norm", "noise", "planes"]


@dataclass
class Counts:
    launches: Counter[str] = field(default_factory=Counter)
    bytes: Counter[str] = field(default_factory=Counter)
    uploaded: int = 0  # Bytes from the host.
    waits: list[str] = field(default_factory=list)  # Where, in the source.
    widest_float32_factor: int = 0  # Values, in any product or convolution.

    def add(self, name: str, tensors: list[Tensor], is_product: bool) -> None:
        self.launches[name] += 1
        self.bytes[name] += sum(map(_bytes, {id(t): t for t in tensors}.values()))
        if is_product and tensors[0].dtype == tensors[1].dtype == torch.float32:
            self.widest_float32_factor = max(
                self.widest_float32_factor, *(t.numel() for t in tensors[:2])
            )


def _bytes(tensor: Tensor) -> int:
    """An expanded dimension is read from the cache."""
    sizes = (n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.itemsize


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class _Counter(TorchDispatchMode):
    follows_tuned_kernels = True

    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        given = _tensors((args, kwargs))
        if name in _READS and given[0].is_meta:
            self._note_wait()
            return _READS[name]
        if (
            name == "_to_copy"
            and given[0].is_meta
            and kwargs.get("device", given[0].device).type == "cpu"
        ):
            if not kwargs.get("non_blocking"):
                self._note_wait()
            return torch.ones(given[0].shape, dtype=given[0].dtype)
        if func.namespace == "eachgrad":  # Its launches are counted, and so are its copies.
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        try:
            result = func(*args, **kwargs)
        except NotImplementedError:  # It needs values. The caller may swallow that.
            self._note_wait()
            raise
        tensors = given + _tensors(result)
        if any(t.is_meta for t in tensors) and not (func.is_view or name in _FREE):
            self.counts.uploaded += sum(t.nbytes for t in given if t.is_cpu and t.dim())
            used = (
                _tensors(result) if name.startswith("new_") or name.endswith("_like") else tensors
            )
            self.counts.add(name, used, name in _PRODUCTS)
        return result

    def _note_wait(self) -> None:
        frames = [frame for frame in traceback.extract_stack() if "eachgrad" in frame.filename]
        self.counts.waits.append(f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "")


def _flash_attention(*tensors: Tensor, **settings: Any) -> Tensor:
    """Meta tensors would take the slow formula, whose bytes would hide everything else's."""
    causal = settings.get("is_causal", False)
    return aten._scaled_dot_product_flash_attention(*tensors[:3], is_causal=causal)[0]


def private_step(model, dataset, batch_losses, **options) -> Counts:
    """A whole step of the trainer on all of `dataset`, once the run is under way.

    Steps 1, 2, 4 and so on also compare records, which takes values, and meta tensors have none.
    """
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=True)
    settings = {"max_norm": 1.0, "delta": 1e-5, "steps": 40, "noise_multiplier": 1.0} | options
    settings.setdefault("batch_size", len(dataset))
    trainer = eachgrad.PrivateTrainer(model, optimizer, dataset, batch_losses, **settings)
    with (
        mock.patch("eachgrad.privacy.checks.policy.Policy._compare") as compare,
        mock.patch.object(torch, "get_device_module", return_value=torch.cpu),
    ):
        for _ in range(3):
            compare.reset_mock()
            with counting() as counts:
                trainer.step()
    assert not compare.called
    return counts


@contextmanager
def counting() -> Iterator[Counts]:
    counts = Counts()

    def count_launch(kernel: Any, programs: int, device: Any, *arguments: Any, **more: Any) -> None:
        name = f"triton {kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
        counts.add(name, _tensors(arguments), name.startswith("triton convolution"))
        launch(kernel, programs, device, *arguments, **more)

    with ExitStack() as stack:
        launch = import_module("eachgrad.kernels.cuda.launching").launch
        for module in _LAUNCHERS:
            stack.enter_context(mock.patch(f"eachgrad.kernels.cuda.{module}.launch", count_launch))
        stack.enter_context(mock.patch.object(F, "scaled_dot_product_attention", _flash_attention))
        stack.enter_context(_Counter(counts))
        yield counts
