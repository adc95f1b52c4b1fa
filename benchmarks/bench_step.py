"""A private step's time and memory over a plain step's, beside the peers, and how they scale.

Run `python -m benchmarks.bench_step [section ...] [--chart FILE]`.
"""

import argparse
import gc
import multiprocessing
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import psutil
import torch
from torch.utils.data import TensorDataset

import eachgrad
from benchmarks import private_steps as steps
from benchmarks.timing import Ratio, interleaved
from benchmarks.workloads import WORKLOADS, Workload, cnn, unet
from tests.memory import peak_bytes

STEP_TARGETS = {"unet": 0.9, "cnn": 0.9, "transformer": 1.15, "mlp": 1.5}
UNET_SIZES = [(4, 48), (4, 64), (64, 48), (64, 64), (8, 112), (4, 256)]  # batch, pixels
TENTHS = {"unet": 4, "cnn": 32, "transformer": 8, "mlp": 256}  # batches to multiply by ten
# These run the forward pass on other kernels, where a float32 ReLU input may round across zero.
OWN_FORWARD = ("vmap(grad)", "loop over samples")
AGREEMENT = {torch.float32: 1e-3, torch.float64: 1e-9}
MEGABYTE = 1e6

Results = dict[str, dict[str, tuple[Ratio, float]]]  # workload, contender: time and memory ratios


def verdict(value: float, target: float) -> str:
    return f"target {target:.2f} {'met' if value <= target else 'MISSED'}"


def largest_disagreement(work: Workload, bound: float, dtype: torch.dtype) -> float:
    """Check that the contenders compute eachgrad's sum, and return the worst relative error."""
    work, errors = work.to(dtype), {}
    own = steps.noiseless_gradient(steps.trainer, work, bound)
    for name, builder in steps.PRIVATE.items():
        if builder is steps.trainer or (name in OWN_FORWARD) != (dtype == torch.float64):
            continue
        if (found := steps.noiseless_gradient(builder, work, bound)) is not None:
            errors[name] = float((found - own).norm() / own.norm())
    if not all(error < AGREEMENT[dtype] for error in errors.values()):
        raise SystemExit(f"The contenders do not compute the same clipped sum: {errors}")
    return max(errors.values())


def compare(rounds: int, names: list[str]) -> Results:
    """Whole steps: time and peak memory over the plain step's."""
    results: Results = {}
    for name in names:
        work = WORKLOADS[name]()
        bound = eachgrad.per_sample(steps.losses_of(work), work.model).norms().median().item()
        errors = (f"{largest_disagreement(work, bound, d):.0e} in {d}" for d in AGREEMENT)
        print(f"{name}: half are clipped; sums agree to {' and '.join(errors)}")
        builders = {"plain": steps.plain, **steps.PRIVATE}
        runs = {n: run for n, b in builders.items() if (run := steps.built(b, work, bound))}
        for contender in (name for name in runs if name.startswith("eachgrad")):
            for _ in range(7):  # Steps 1, 2, 4 and 8 compare records, and none is to be timed.
                runs[contender]()
        times = interleaved(runs, rounds, warmups=1)
        peaks = {contender: peak_bytes(run) for contender, run in runs.items()}
        results[name] = {n: (times[n], peaks[n] / peaks["plain"]) for n in runs}
        for contender, (time, memory) in results[name].items():
            note = verdict(time.median, STEP_TARGETS[name]) if contender == "eachgrad" else ""
            print(
                f"  {contender:24}{time!s:>21} {time.seconds * 1e3:6.0f} ms"
                f"{memory:8.2f} {peaks[contender] / MEGABYTE:5.0f} MB  {note}"
            )
    return results


def sizes(rounds: int, names: list[str]) -> None:
    """The unet's whole step at other sizes, over the plain step."""
    for batch, size in UNET_SIZES if "unet" in names else ():
        work = unet(batch, size)
        runs = {"plain": steps.built(steps.plain, work), "own": steps.built(steps.trainer, work)}
        more = 3 if batch * size**2 < 2**15 else 1  # short steps are noisy
        time = interleaved(runs, more * rounds, warmups=1)["own"]
        print(f"  batch {batch:2}, {size:3} pixels  {time}  {verdict(time.median, 1.0)}")


def backward(work: Workload) -> object:
    return torch.autograd.grad(steps.losses_of(work).mean(), list(work.model.parameters()))


def clipped(work: Workload, keep: Mapping[str, torch.Tensor] | None = None) -> object:
    return eachgrad.clipped_sum(steps.losses_of(work), work.model, 1.0, keep=keep)


def variance(work: Workload) -> object:
    return eachgrad.per_sample(steps.losses_of(work), work.model).variance()


def calls(rounds: int, names: list[str]) -> None:
    """A forward pass and one call, over a forward and a plain backward pass."""

    def report(label: str, work: Workload, call: Callable[[Workload], object], most: float) -> None:
        runs = {"plain": partial(backward, work), "own": partial(call, work)}
        time = interleaved(runs, rounds, warmups=1)["own"]
        print(f"  {label:40}{time}  {verdict(time.median, most)}")

    if "unet" in names:
        work = unet()
        keep = {name: torch.rand_like(p) < 0.1 for name, p in work.model.named_parameters()}
        report("time, clipped_sum on unet keeping 10%", work, partial(clipped, keep=keep), 1.0)
    if "cnn" in names:
        report("time, variance on cnn", cnn(), variance, 1.2)
    for name in (name for name in names if name != "mlp"):
        work = WORKLOADS[name]()
        memory = peak_bytes(partial(clipped, work)) / peak_bytes(partial(backward, work))
        print(f"  {'memory, clipped_sum on ' + name:40}{memory:<16.2f}  {verdict(memory, 1.25)}")


def growth(rounds: int, names: list[str]) -> None:
    """A whole step at ten times the batch, over the step at that batch."""
    for name in names:
        batches = (TENTHS[name], 10 * TENTHS[name])
        runs = {f"{batch}": steps.built(steps.trainer, WORKLOADS[name](batch)) for batch in batches}
        _, time = interleaved(runs, rounds, warmups=1).values()
        small, large = map(peak_bytes, runs.values())
        print(
            f"  {name:12}{batches[0]:4} to {batches[1]:4}  time {time}  memory {large / small:.2f}"
            f"  {verdict(max(time.median, large / small), 10)}"
        )


def long_run() -> tuple[set[int], list[float]]:
    """The batch sizes that were drawn, and the resident megabytes after each step."""
    torch.manual_seed(0)
    work, batches = cnn(600), set()

    def batch_losses(batch: list[torch.Tensor]) -> torch.Tensor:
        batches.add(len(batch[0]))
        return work.losses(work.model(batch[0]), batch[1])

    optimizer = torch.optim.SGD(work.model.parameters(), lr=1e-3)
    settings = {"batch_size": 6, "max_norm": 1.0, "delta": 1e-5, "noise_multiplier": 1.0}
    records = TensorDataset(work.inputs, work.targets)
    trainer = eachgrad.PrivateTrainer(
        work.model, optimizer, records, batch_losses, steps=1000, **settings
    )
    resident = []
    gc.collect()
    for _ in range(1000):
        trainer.step()
        resident.append(psutil.Process().memory_info().rss / MEGABYTE)
    return batches, resident


def endurance(rounds: int, names: list[str]) -> None:
    """A new process's resident memory over 1,000 steps of the cnn, on Poisson batches near 6."""
    if "cnn" not in names:
        return
    # In this process, a leak would hide in the heap that the other sections have freed.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        batches, resident = pool.submit(long_run).result()
    peaks = [max(resident[first : first + 200]) for first in range(0, 1000, 200)]
    print(f"  batches of {min(batches)} to {max(batches)}; peak MB in each 200 steps:", end=" ")
    print(*(f"{peak:.0f}" for peak in peaks), end="; last over second: ")
    print(f"{peaks[-1] / peaks[1]:.2f}  {verdict(peaks[-1] / peaks[1], 1.05)}")


def draw(results: Results, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5), layout="constrained")
    grid = figure.subplots(2, len(results), sharey=True, squeeze=False)
    contenders = list(steps.PRIVATE)
    for column, (workload, measured) in enumerate(results.items()):
        for row, quantity in enumerate(["time", "peak memory"]):
            axes, found = grid[row, column], [n for n in contenders if n in measured]
            values = [measured[n][1] if row else measured[n][0].median for n in found]
            colours = [
                {0: "#0b5cad", 1: "#8db8e2"}.get(contenders.index(n), "#b0b0b0") for n in found
            ]
            bars = axes.barh([contenders.index(n) for n in found], values, color=colours)
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8, bbox=backing)
            axes.axvline(1, color="black", linewidth=0.8)
            axes.set(title=f"{workload}: {quantity}", xlim=(0, 1.3 * max(values)))
            axes.set_yticks(range(len(contenders)), contenders)
            axes.spines[["top", "right"]].set_visible(False)
    grid[0, 0].invert_yaxis()
    figure.supxlabel("A private step over PyTorch's plain step (the line). Shorter is better.")
    figure.savefig(path, dpi=110)


def main() -> None:
    sections = {run.__name__: run for run in (compare, sizes, calls, growth, endurance)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"some of: {', '.join(sections)}")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", help="where to save a picture of the compare section")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no such section: {', '.join(unknown)}")
    warnings.simplefilter("ignore")  # the peers warn about their hooks and fall-backs
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; median (quartiles)")
    for name in options.sections or sections:
        torch.manual_seed(0)
        print(f"\n{sections[name].__doc__}")
        results = sections[name](options.rounds, options.workloads)
        if results and options.chart:
            draw(results, options.chart)


if __name__ == "__main__":
    main()
