"""Curvature's time over a plain forward and backward pass, beside BackPACK's.

Every contender includes its forward pass. BackPACK and the drop-in also fill ``.grad``.
"""

import argparse
import copy
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from types import ModuleType

import backpack as real
import torch
from torch import nn

import eachgrad as eg
from benchmarks import workloads
from benchmarks.timing import interleaved
from benchmarks.workloads import Workload, class_losses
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


def through(
    api: ModuleType, work: Workload, criterion: nn.Module, name: str, **options: int
) -> Callable[[], None]:
    work, criterion = copy.deepcopy((work, criterion))
    api.extend(work.model)
    api.extend(criterion)

    def run() -> None:
        work.model.zero_grad()
        loss = criterion(work.model(work.inputs), work.targets)
        with api.backpack(getattr(api.extensions, name)(**options)):
            loss.backward()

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


def many_samples(name: str, batch: int, mc_samples: int, rounds: int) -> str:
    """The drop-in's time over BackPACK's, on a model so small that overhead counts."""
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    work = Workload(model, torch.randn(batch, 784), torch.randint(10, (batch,)), class_losses)
    contenders = {
        label: through(api, work, nn.CrossEntropyLoss(), name, mc_samples=mc_samples)
        for label, api in (("BackPACK", real), ("drop-in", drop_in))
    }
    ratios = interleaved(contenders, rounds * (5 if mc_samples < 100 else 1))
    return f"drop-in {ratios['drop-in']}  BackPACK {1000 * ratios['BackPACK'].seconds:.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*PROBLEMS, "samples"])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Full backward hook")
    torch.manual_seed(0)
    print(f"Time over a plain pass on {torch.get_num_threads()} threads: median (quartiles)")
    for problem, quantity in product(PROBLEMS, QUANTITIES):
        if options.only in (None, problem):
            result = compare(problem, quantity, options.rounds)
            print(f"{problem:12}{quantity:22}{result}", flush=True)
    if options.only in (None, "samples"):
        print("Time over BackPACK's, on a 784-128-10 MLP")
        for name, batch, mc_samples in product(["DiagGGNMC", "KFAC"], [32, 128, 256], [32, 1000]):
            result = many_samples(name, batch, mc_samples, options.rounds)
            print(f"{name:12}batch {batch:<5}{mc_samples:>5} samples  {result}", flush=True)


if __name__ == "__main__":
    main()
