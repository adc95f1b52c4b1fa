"""Opacus's usual training step, on Opacus and on eachgrad's drop-in for it."""

import copy
import warnings
from collections.abc import Callable

import opacus
import torch
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.timing import interleaved
from benchmarks.workloads import WORKLOADS, Workload
from eachgrad.compat.opacus import PrivacyEngine


def loop_step(workload: Workload, engine=None) -> tuple[Callable[[], None], torch.optim.Optimizer]:
    """One step, loading included. The batch is the whole dataset, so its size is fixed."""
    model = copy.deepcopy(workload.model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    loader = DataLoader(TensorDataset(workload.inputs, workload.targets), len(workload.inputs))
    if engine is not None:
        model, optimizer, loader = engine.make_private(
            module=model,
            optimizer=optimizer,
            data_loader=loader,
            noise_multiplier=0.0,
            max_grad_norm=1.0,
        )

    def step() -> None:
        for inputs, targets in loader:
            optimizer.zero_grad()
            workload.losses(model(inputs), targets).mean().backward()
            optimizer.step()

    return step, optimizer


def compare(workload: Workload) -> list[str]:
    steps, grads = {"plain": loop_step(workload)[0]}, []
    for name, engine in {"eachgrad": PrivacyEngine(), "Opacus": opacus.PrivacyEngine()}.items():
        steps[name], optimizer = loop_step(workload, engine)
        steps[name]()
        grads.append(parameters_to_vector(p.grad for p in optimizer.param_groups[0]["params"]))
        optimizer.noise_multiplier = 1.0
    if (grads[0] - grads[1]).norm() > 5e-3 * grads[1].norm():
        raise SystemExit("The two engines' noiseless gradients differ.")
    ratios = interleaved(steps, rounds=5, warmups=1)
    return [f"{ratios['plain'].seconds * 1e3:.0f}", str(ratios["eachgrad"]), str(ratios["Opacus"])]


def main() -> None:
    warnings.filterwarnings("ignore", "Secure RNG|Full backward hook")
    torch.manual_seed(0)
    row = "{:<13}{:<10}{:<20}{}".format
    print("A step of Opacus's usual loop over the plain step: median (quartiles)")
    print(row("workload", "plain, ms", "eachgrad", "Opacus, hooks"))
    for name, build in WORKLOADS.items():
        print(row(name, *compare(build())), flush=True)


if __name__ == "__main__":
    main()
