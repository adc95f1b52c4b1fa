"""The compiled private step: its time over a plain eager step's, its memory, and its compilation.

Run `python -m benchmarks.bench_compiled [workload ...]`. Each workload is compiled three times from
an empty cache, so all of them take about half an hour.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import torch

from benchmarks import private_steps as steps
from benchmarks.timing import interleaved
from benchmarks.workloads import Workload, cnn, mlp, transformer, unet
from tests.memory import peak_bytes


class Case(NamedTuple):
    build: Callable[[int], Workload]
    batch: int
    target: float
    # Poisson batches are timed over as many steps again. It is a power of two, so that only the
    # last of those, which is left out, would compare records. A new largest size costs a few steps,
    # so a much shorter run would measure whether one happened to come.
    warm_up: int


CASES = {
    "unet": Case(unet, 16, 0.62, 128),
    "cnn": Case(cnn, 128, 0.62, 128),
    "transformer": Case(transformer, 32, 1.08, 64),
    "mlp": Case(mlp, 256, 1.2, 512),
    "small_unet": Case(partial(unet, size=48), 4, 1.0, 256),
}
POISSON_TARGET = 1.1
DATASET = 16  # Batches, for Poisson sampling to draw from.


def seconds(step: steps.Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def ready(name: str) -> tuple[steps.Step, float]:
    """A compiled step, and how long the step that compiled it took."""
    torch.manual_seed(0)
    step = steps.built(steps.compiled_trainer, CASES[name].build(CASES[name].batch))
    waited = [seconds(step) for _ in range(3)][1]
    if not steps.share_compiled(step):
        raise SystemExit(f"{name} was not compiled. The log says why.")
    return step, waited


def cold_seconds(name: str) -> float:
    return ready(name)[1]


def poisson_over_fixed(case: Case, fixed: steps.Step) -> float:
    """The time for each record, over that in batches of one size. New sizes count too."""
    sizes: list[int] = []
    options = {"batch_size": case.batch, "non_private_callback": lambda x, _: sizes.append(len(x))}
    step = steps.built(partial(steps.compiled_trainer, **options), case.build(DATASET * case.batch))
    for _ in range(case.warm_up):
        step()
    sizes.clear()
    own, theirs = zip(
        *((seconds(step), seconds(fixed)) for _ in range(case.warm_up - 1)), strict=True
    )
    return sum(own) / sum(sizes) / (statistics.median(theirs) / case.batch)


def row(name: str, cold: float, rounds: int) -> str:
    case, (compiled, cached) = CASES[name], ready(name)
    work = case.build(case.batch)
    builders = {
        "plain": steps.plain,
        "plain, compiled": steps.plain_compiled,
        "eager": steps.trainer,
    }
    runs = {label: steps.built(builder, work) for label, builder in builders.items()}
    runs["compiled"] = compiled
    times = interleaved(runs, rounds * max(1, case.warm_up // 64))
    memory = peak_bytes(compiled) / peak_bytes(runs["eager"])
    poisson = poisson_over_fixed(case, compiled)
    missed = {
        f"time {case.target}": times["compiled"].median > case.target,
        f"Poisson {POISSON_TARGET}": poisson > POISSON_TARGET,
        "memory 1": memory > 1,
    }
    cells = [name, f"{1e3 * times.pop('plain').seconds:.0f} ms", *map(str, times.values())]
    cells += [f"{poisson:.2f}", f"{memory:.2f}", f"{cold:.0f} s", f"{cached:.0f} s"]
    return " | ".join([*cells, ", ".join(what for what in missed if missed[what]) or "none"])


def in_a_new_process(function: Callable[..., object], *arguments: object) -> object:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"some of: {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(CASES):
        parser.error(f"no such workload: {', '.join(unknown)}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; median (quartiles)\n")
    print(
        "| workload | plain step | plain, compiled | private, eager | private, compiled "
        "| Poisson over fixed | memory over eager | cold | cached | targets missed |"
    )
    for name in options.workloads or CASES:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
            cold = in_a_new_process(cold_seconds, name)
            print(f"| {in_a_new_process(row, name, cold, options.rounds)} |", flush=True)


if __name__ == "__main__":
    main()
