"""Curvature's time over a plain forward and backward pass, beside BackPACK's.

Every contender includes its forward pass. BackPACK and the drop-in also fill ``.grad``.
"""

import argparse
import copy
import warnings
from collections.abc import Callable
from functools import partial
from types import ModuleType

import backpack as real
import torch
from torch import nn

import eachgrad as eg
from benchmarks import workloads
from benchmarks.timing import interleaved
from benchmarks.workloads import Workload
from eachgrad.compat import backpack as drop_in

PROBLEMS = {
    "cnn": (partial(workloads.cnn, batch=64), nn.CrossEntropyLoss),
    "unet": (workloads.unet, nn.BCEWithLogitsLoss),
    "transformer": (workloads.transformer, nn.CrossEntropyLoss),
}
# Monte Carlo samples, eachgrad's method, and BackPACK's extension.
QUANTITIES = {
    "Monte Carlo diagonal": (1, "diagonal", "DiagGGNMC"),
    "exact diagonal": (None, "diagonal", "DiagGGNExact"),
    "KFAC": (1, "kronecker", "KFAC"),
}
MOST_COLUMNS = 100  # An exact diagonal takes a pass for each.


def plain(work: Workload, criterion: nn.Module) -> None:
    work.model.zero_grad()
    criterion(work.model(work.inputs), work.targets).backward()


def native(work: Workload, criterion: nn.Module, mc_samples: int | None, method: str) -> None:
    outputs = work.model(work.inputs)
    getattr(eg.ggn(outputs, work.targets, criterion, work.model, mc_samples=mc_samples), method)()


def through(api: ModuleType, work: Workload, criterion: nn.Module, name: str) -> Callable[[], None]:
    work, criterion = copy.deepcopy((work, criterion))
    api.extend(work.model)
    api.extend(criterion)

    def run() -> None:
        with api.backpack(getattr(api.extensions, name)()):
            plain(work, criterion)

    return run


def compare(problem: str, quantity: str, rounds: int) -> str:
    (build, make_criterion), (mc_samples, method, name) = PROBLEMS[problem], QUANTITIES[quantity]
    work, criterion = build(), make_criterion()
    with torch.no_grad():
        columns = work.model(work.inputs[:1]).numel()
    if mc_samples is None and columns > MOST_COLUMNS:
        return f"not run: {columns:,} passes"
    contenders = {
        "plain": partial(plain, work, criterion),
        "eachgrad": partial(native, work, criterion, mc_samples, method),
    }
    if problem == "cnn":  # BackPACK has no rule for the others' normalisation or attention.
        contenders["drop-in"] = through(drop_in, work, criterion, name)
        contenders["BackPACK"] = through(real, work, criterion, name)
    ratios = interleaved(contenders, rounds if mc_samples else max(rounds // 2, 2), warmups=1)
    seconds = ratios.pop("plain").seconds
    return "  ".join([*(f"{k} {ratio}" for k, ratio in ratios.items()), f"plain {seconds:.3f} s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PROBLEMS)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Full backward hook")
    torch.manual_seed(0)
    print(f"Time over a plain pass on {torch.get_num_threads()} threads: median (quartiles)")
    for problem in [options.only] if options.only else PROBLEMS:
        for quantity in QUANTITIES:
            print(
                f"{problem:12}{quantity:22}{compare(problem, quantity, options.rounds)}", flush=True
            )


if __name__ == "__main__":
    main()
