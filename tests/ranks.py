"""Real processes on loopback, and a record of what they send. The benchmarks use both too."""

import gc
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The server imports these once, and every rank is forked from it.
PRELOADED = [
    "dp_accounting",
    "hypothesis",
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "eachgrad.privacy.processes.fully_sharded",
]


def preloading() -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    return context


class RankFailed(Exception):
    pass


class Group:
    """Processes that stay up, and run ``job(mesh, ...)`` together whenever they are asked."""

    def __init__(self, size: int, timeout: float = 240) -> None:
        self.size, self.timeout = size, timeout
        self.processes: list[Any] = []
        self.pipes: list[Connection] = []

    def run(self, job: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
        """Return each rank's result. After a failure, the next job gets fresh processes."""
        try:
            self.send(job, *args, **kwargs)
            results = {}
            for rank, succeeded, result in self.replies():
                if not succeeded:
                    raise RankFailed(f"rank {rank} of {self.size}:\n{result}")
                results[rank] = result
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in range(self.size)]

    def send(self, job: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((job, args, kwargs))

    def replies(self) -> Any:
        """Yield (rank, whether it succeeded, result or traceback) as the ranks finish."""
        waiting, deadline = list(self.pipes), time.monotonic() + self.timeout + 30
        while waiting:
            ready: list[Any] = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                raise RankFailed(f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hang")
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    reply = pipe.recv()
                except (EOFError, ConnectionError):
                    reply = (False, "the process ended")
                yield self.pipes.index(pipe), *reply

    def close(self) -> None:
        if self.processes:
            for process, pipe in zip(self.processes, self.pipes, strict=True):
                process.kill()
                process.join()
                pipe.close()
            self.folder.cleanup()
        self.processes, self.pipes = [], []

    def _start(self) -> None:
        context = preloading()
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            settings = (theirs, rank, self.size, self.folder.name, self.timeout)
            process = context.Process(target=_serve, args=settings, daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)


def _serve(pipe: Connection, rank: int, size: int, folder: str, timeout: float) -> None:
    gc.freeze()  # Searching what was imported would copy the server's memory.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["EACHGRAD_TUNED_KERNELS"] = "0"  # or every rank would compile them for itself
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # With more ranks than cores, gloo's threads then spin less.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
    )
    mesh = init_device_mesh("cpu", (size,))
    while True:
        try:
            job, args, kwargs = pipe.recv()
        except EOFError:
            return
        torch.manual_seed(0)
        try:
            pipe.send((True, job(mesh, *args, **kwargs)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


@dataclass(frozen=True)
class Message:
    kind: str  # "allreduce", "send", "broadcast", "allgather", ...
    shape: tuple[int, ...]
    bytes: int


class Traffic(TorchDispatchMode):
    """Records every tensor that this rank hands to the backend, whoever asks for it."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[Message] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on local tensors
        kind = func.__name__.partition(".")[0].replace("_", "")
        is_message = not kind.startswith(("recv", "wait", "wrap"))
        if func.namespace in ("c10d", "_c10d_functional", "_dtensor") and is_message:
            tensor = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)][-1]
            self.messages.append(Message(kind, tuple(tensor.shape), tensor.nbytes))
        return func(*args, **(kwargs or {}))

    def of(self, kind: str) -> list[Message]:
        return [message for message in self.messages if message.kind == kind]

    @property
    def kinds(self) -> set[str]:
        return {message.kind for message in self.messages}

    def bytes_sent(self, ranks: int) -> float:
        """A ring all-reduce sends nearly all of its tensor twice."""
        factors = {"send": 1, "allreduce": 2 * (ranks - 1) / ranks}
        return sum(factors[message.kind] * message.bytes for message in self.messages)
