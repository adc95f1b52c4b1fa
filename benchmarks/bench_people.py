"""A private step on people, over one on the same rows as records, in time and in memory."""

import copy
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

import eachgrad as eg
from benchmarks.timing import interleaved
from benchmarks.workloads import WORKLOADS, Workload
from eachgrad.privacy.data.user_ids import People
from tests.memory import peak_bytes


def step_of(work: Workload, ids: Any = None, times: int = 1, **options: Any) -> Callable[[], None]:
    model = copy.deepcopy(work.model)
    dataset = TensorDataset(torch.cat([work.inputs] * times), torch.cat([work.targets] * times))
    return eg.PrivateTrainer(
        model,
        torch.optim.SGD(model.parameters(), lr=0.01),
        dataset,
        lambda batch: work.losses(model(batch[0]), batch[1]),
        user_ids=ids,
        batch_size=len(dataset) if ids is None else len(set(ids)),
        max_norm=1.0,
        steps=100,
        noise_multiplier=1.0,
        delta=1e-5,
        **options,
    ).step


def uneven(rows: int) -> list[int]:
    return np.arange(rows).repeat(np.resize([1, 2, 3, 1, 8, 4, 1, 6], rows))[:rows].tolist()


def main(rounds: int = 7) -> None:
    torch.manual_seed(0)
    row = "{:<13}{:<20}{:<20}{}".format
    print("Time over a step on records: median (quartiles)")
    print(row("workload", "4 items each", "1 to 8 items", "one, in 4 passes"))
    for name in ("mlp", "cnn"):
        work = WORKLOADS[name]()
        rows = len(work.inputs)
        steps = {
            "records": step_of(work),
            "even": step_of(work, [n // 4 for n in range(rows)]),
            "uneven": step_of(work, uneven(rows)),
            "one": step_of(work, [0] * rows, micro_batch=rows // 4),
        }
        _, *ratios = interleaved(steps, rounds, warmups=2).values()
        print(row(name, *map(str, ratios)), flush=True)
    work = WORKLOADS["mlp"](64)
    small, large = (peak_bytes(step_of(work, [0] * 64 * n, n, micro_batch=32)) for n in (1, 10))
    print(f"One person with ten times the rows takes {large / small:.2f} times the memory")
    for items in (100_000, 1_000_000):
        ids, start = [f"person {n // 5}" for n in range(items)], time.perf_counter()
        People.of(ids, items)
        print(f"Grouping {items:,} ids takes {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
