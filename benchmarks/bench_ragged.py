"""Clipped sums on ragged data: time and memory over a plain step's, and at ten times the batch.

Both include the forward pass. Record sizes are log-normal, so a few are many times the median.
"""

import argparse
from functools import partial

import torch

import eachgrad as eg
from benchmarks.timing import interleaved
from tests.gradients.ragged_problems import PROBLEMS, Problem
from tests.memory import peak_bytes

GROWTH = 10


def plain(problem: Problem) -> None:
    torch.autograd.grad(problem.losses().sum(), list(problem.model.parameters()))


def clipped(problem: Problem) -> None:
    eg.clipped_sum(problem.losses(), problem.model, 1.0)


def compare(name: str, rounds: int) -> str:
    build, batch, target = PROBLEMS[name]
    usual, large = build(batch), build(GROWTH * batch)
    steps = {"plain": partial(plain, usual), "clipped": partial(clipped, usual)}
    cost = interleaved(steps, 3 * rounds)
    sizes = {"usual": steps["clipped"], "large": partial(clipped, large)}
    growth = interleaved(sizes | {"plain": partial(plain, large)}, rounds, warmups=1)
    memory = {key: peak_bytes(run) for key, run in (steps | sizes).items()}
    large_cost = growth["large"].seconds / growth["plain"].seconds
    plain_growth = growth["plain"].seconds / cost["plain"].seconds
    return (
        f"{name:19}{batch:6}{1000 * cost['plain'].seconds:10.1f}  {cost['clipped']!s:18}{target:<8}"
        f"{memory['clipped'] / memory['plain']:<8.2f}{growth['large']!s:21}{plain_growth:<8.1f}"
        f"{memory['large'] / memory['usual']:<8.1f}{large_cost:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PROBLEMS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"On {torch.get_num_threads()} threads: median (quartiles)")
    print(f"{'':37}{'over a plain step':34}at {GROWTH} times the batch")
    print(
        f"{'':19}{'batch':>6}{'plain, ms':>10}  {'time':18}{'target':8}{'memory':8}"
        f"{'time':21}{'plain':8}{'memory':8}over a plain step"
    )
    for name in [options.only] if options.only else PROBLEMS:
        print(compare(name, options.rounds), flush=True)


if __name__ == "__main__":
    main()
