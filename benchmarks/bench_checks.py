"""What the independence checks cost: in the first step, in later ones, and as the batch grows."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import torch
from torch import nn

from benchmarks import private_steps as steps
from benchmarks.timing import interleaved
from benchmarks.workloads import WORKLOADS, Workload, class_losses
from eachgrad.privacy.checks.policy import Policy
from eachgrad.privacy.flow.modes import Modes
from tests.memory import peak_bytes

ROUNDS = 5


def nothing(*_: object) -> None:
    """Stands in for a method, and costs less than a mock does."""


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def settled(work: Workload) -> steps.Step:
    """A trainer's step that is followed, and is not due for a comparison."""
    step = steps.built(steps.trainer, work)
    step()
    return mock.patch.object(Policy, "begin_step", nothing)(step)


def first_step(work: Workload) -> tuple[list[float], float]:
    """The first step's extra time over its allowance, and its peak memory over a later step's."""
    later, few = settled(work), replace(work, inputs=work.inputs[:3], targets=work.targets[:3])
    shares = []
    for _ in range(ROUNDS):
        first = steps.built(steps.trainer, work)
        forward = statistics.median(seconds(lambda: steps.losses_of(few)) for _ in range(5))
        step = min(seconds(later) for _ in range(2))
        shares.append((seconds(first) - step) / (50 * forward + 3 * step))
    return shares, peak_bytes(steps.built(steps.trainer, work)) / peak_bytes(later)


def unfollowed(step: steps.Step) -> steps.Step:
    def run() -> None:
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(Modes, "switch", nothing))
            stack.enter_context(mock.patch.object(Policy, "compare_if_due", nothing))
            step()

    return run


def spread(values: list[float]) -> str:
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def tiny(batch: int) -> Workload:
    return Workload(
        nn.Linear(4, 2), torch.randn(batch, 4), torch.randint(2, (batch,)), class_losses
    )


def main() -> None:
    torch.manual_seed(0)
    row = "{:<13}{:<22}{:<10}{}".format
    print("The first step's checks over 50 forward passes of three records plus 3 steps;")
    print("its peak memory over a later step's; a later step over one with no checks at all")
    print(row("workload", "first step", "memory", "later step"))
    for name, build in WORKLOADS.items():
        work = build()
        shares, memory = first_step(work)
        step = settled(work)
        rounds = 101 if name == "mlp" else 15
        later = interleaved({"bare": unfollowed(step), "followed": step}, rounds)["followed"]
        print(row(name, spread(shares), f"{memory:.2f}", str(later)), flush=True)
    print("The first step at ten times the batch, over the first step")
    for name, build, batch in [("Linear(4, 2)", tiny, 8192), ("mlp", WORKLOADS["mlp"], 256)]:
        works = build(batch), build(10 * batch)
        rounds = [[seconds(steps.built(steps.trainer, w)) for w in works] for _ in range(ROUNDS)]
        ratios, least = [large / small for small, large in rounds], min(r[0] for r in rounds)
        print(f"{name:<13}{batch:5} records, {least:.2f} s: {spread(ratios)}")


if __name__ == "__main__":
    main()
