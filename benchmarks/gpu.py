"""A whole private step on a GPU, over the plain eager step: time and peak memory, beside the peers.

Run `python -m benchmarks.gpu [workload ...] [--profile]`. Without a GPU it rehearses on the CPU, at
small sizes, and its figures mean nothing.
"""

import argparse
import copy
import gc
import time
import traceback
import warnings
from dataclasses import replace

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import private_steps as steps
from benchmarks.gpu_workloads import GPU_WORKLOADS, build
from benchmarks.timing import Ratio, interleaved
from benchmarks.workloads import Workload
from tests.memory import peak_bytes

HAS_GPU = torch.cuda.is_available()
PEERS = ("Opacus, hooks", "Opacus, ghost", "vmap(grad)")
EAGER = {name: steps.PRIVATE[name] for name in ("eachgrad", *PEERS)}
COMPILED = {"eachgrad, compiled": steps.compiled_trainer, "plain, compiled": steps.plain_compiled}
MEMORY_TARGET = 1.3
OVER_PLAIN_EAGER, OVER_PLAIN_COMPILED = 0.85, 1.1  # The compiled step's targets.
# eachgrad compares records at steps 1, 2, 4, 8, 16 and so on, and none of those is to be timed.
WARM_UP, ROUNDS, IN_A_ROW = (8, 3, 2) if HAS_GPU else (4, 2, 1)


def finished(step: steps.Step, times: int = IN_A_ROW) -> steps.Step:
    def run() -> None:
        for _ in range(times):
            step()
        if HAS_GPU:
            torch.cuda.synchronize()

    return run


def peak(step: steps.Step) -> int:
    """Beyond what is held between steps: the weights, the data and the other contenders."""
    if not HAS_GPU:
        return peak_bytes(step)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - held


def measure(
    name: str, work: Workload, plain: steps.Step, wants_profile: bool
) -> tuple[Ratio, float]:
    """Each contender takes turns with the plain step alone, or they would not all fit."""
    step = steps.built((EAGER | COMPILED)[name], work)
    finished(step, 1 if name in PEERS else WARM_UP)()
    if name == "eachgrad, compiled" and not steps.share_compiled(step):
        raise RuntimeError("The step was not compiled. The log says why.")
    memory = peak(step) / peak(plain)
    ratio = interleaved({"plain": finished(plain), name: finished(step)}, ROUNDS, warmups=0)[name]
    if wants_profile and name.startswith("eachgrad"):
        step()  # This one compares records.
        activity = ProfilerActivity.CUDA if HAS_GPU else ProfilerActivity.CPU
        with profile(activities=[activity]) as profiler:
            finished(step, 1)()
        order = "self_device_time_total" if HAS_GPU else "self_cpu_time_total"
        print(profiler.key_averages().table(sort_by=order, row_limit=20))
    return ratio, memory


def disagreement(work: Workload) -> float:
    """How far the noiseless sum over two records is from that of each alone, without dropout."""
    model = copy.deepcopy(work.model).eval()
    few = replace(work, model=model, inputs=work.inputs[:2], targets=work.targets[:2])
    ours, alone = (
        steps.noiseless_gradient(b, few, 1e-3) for b in (steps.trainer, steps.sample_loop)
    )
    return float((ours - alone).norm() / alone.norm())


def row(name: str, compiles: bool, wants_profile: bool) -> list[str]:
    work = build(name, "cuda" if HAS_GPU else "cpu", small=not HAS_GPU)
    plain = steps.built(steps.plain, work)
    finished(plain)()
    results, cells = {}, []
    for contender in COMPILED if compiles else EAGER:
        try:
            results[contender] = ratio, memory = measure(contender, work, plain, wants_profile)
            cells.append(f"{ratio}; {memory:.2f}")
        except Exception as error:
            if contender.startswith("eachgrad"):
                raise
            is_full = isinstance(error, torch.OutOfMemoryError)
            cells.append("out of memory" if is_full else f"fails: {type(error).__name__}")
        gc.collect()
        torch.cuda.empty_cache()
    ratio, memory = results.pop("eachgrad, compiled" if compiles else "eachgrad")
    target = OVER_PLAIN_EAGER if compiles else GPU_WORKLOADS[name].target
    lead = OVER_PLAIN_COMPILED if compiles else 1
    missed = {
        f"time {target}": target is not None and ratio.median > target,
        f"memory {MEMORY_TARGET}": memory > MEMORY_TARGET,
        f"{lead} of the others": any(ratio.median > lead * x.median for x, _ in results.values()),
    }
    milliseconds = 1e3 * ratio.seconds / ratio.median / IN_A_ROW
    misses = ", ".join(what for what, is_missed in missed.items() if is_missed)
    errors = [] if compiles else [f"{disagreement(work):.0e}"]  # A compiled step checks itself.
    return [name, f"{milliseconds:.0f} ms", *cells, *errors, misses or "none"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"some of: {', '.join(GPU_WORKLOADS)}")
    parser.add_argument("--profile", action="store_true", help="list eachgrad's slowest kernels")
    parser.add_argument("--seconds", type=float, default=1e9, help="start no workload after this")
    parser.add_argument("--compiled", action="store_true", help="measure the compiled steps")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(GPU_WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    warnings.simplefilter("ignore")  # The peers warn about their hooks and fall-backs.
    machine = torch.cuda.get_device_name() if HAS_GPU else "a rehearsal on the CPU"
    print(f"torch {torch.__version__}, {machine}. Each cell: time (quartiles); peak memory.\n")
    columns = [*COMPILED] if options.compiled else [*EAGER, "error"]
    header = ["workload", "plain step", *columns, "targets missed"]
    for cells in (header, ["---"] * len(header)):
        print(f"| {' | '.join(cells)} |")
    end, failures = time.monotonic() + options.seconds, []
    for name in options.workloads or GPU_WORKLOADS:
        try:
            cells = [name, "no time left"]
            if time.monotonic() < end:
                cells = row(name, options.compiled, options.profile)
        except Exception:  # The other workloads are still worth the GPU's time.
            cells = [name, "eachgrad fails"]
            failures.append(traceback.format_exc())
        print(f"| {' | '.join(cells)} |", flush=True)
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
