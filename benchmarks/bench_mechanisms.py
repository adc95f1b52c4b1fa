"""A private step with each mechanism, over one of plain DP-SGD.

Whitening is measured afresh every 50 steps, so "with measuring" adds a fiftieth of that time.
"""

from typing import Any

import torch
from torch import nn

import eachgrad as eg
from benchmarks.bench_people import step_of
from benchmarks.timing import interleaved
from benchmarks.workloads import WORKLOADS, Workload, class_losses
from eachgrad.privacy.mechanism.bands import strategy
from eachgrad.privacy.mechanism.keystream import Key, Purpose
from eachgrad.privacy.mechanism.noise import PastNoise, noisy_mean


def fashion(batch: int = 2048) -> Workload:
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    ).to(memory_format=torch.channels_last)
    return Workload(model, torch.randn(batch, 1, 28, 28), torch.randint(10, (batch,)), class_losses)


def main(rounds: int = 5) -> None:
    torch.manual_seed(0)
    row = "{:<13}{:<20}{:<20}{:<20}{}".format
    print("Time over a step of plain DP-SGD: median (quartiles)")
    print(row("workload", "whitening", "with measuring", "4 bands", "adaptive and log"))
    for name, build in (WORKLOADS | {"fashion": fashion}).items():
        work = build()
        public = work.inputs[:512].clone(), work.targets[:512].clone()
        options: list[dict[str, Any]] = [
            {},
            {"whiten": public},
            {"whiten": eg.privacy.Whitening(public, every=1)},
            {"clipping": "adaptive", "log": True},
        ]
        steps = {str(n): step_of(work, micro_batch=512, **given) for n, given in enumerate(options)}
        _, whitening, measuring, tally = interleaved(steps, rounds, warmups=2).values()
        overall = whitening.median + (measuring.median - whitening.median) / 50
        bands = noise_cost(work, rounds) / whitening.seconds * whitening.median
        print(
            row(name, str(whitening), f"{overall:.2f}", f"{1 + bands:.2f}", str(tally)), flush=True
        )


def noise_cost(work: Workload, rounds: int) -> float:
    """The seconds that bands add. Whole steps would differ more by their Poisson batches' sizes."""
    parameters = dict(work.model.named_parameters())
    sums = {name: torch.zeros(parameter.shape) for name, parameter in parameters.items()}
    key, past = Key.create(), PastNoise(strategy(4, 100).coefficients)

    def noise(past: PastNoise | None) -> None:
        stream = key.stream(Purpose.NOISE, 0)
        noisy_mean(sums, parameters, stream, deviation=1, divisor=1, past=past)
        if past is not None:
            past.step += 1

    plain, banded = interleaved(
        {"1": lambda: noise(None), "4": lambda: noise(past)}, rounds
    ).values()
    return banded.seconds - plain.seconds


if __name__ == "__main__":
    main()
