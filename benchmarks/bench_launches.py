"""What a private step asks of a GPU, over the plain step: counted on meta tensors, in bfloat16."""

from functools import partial

import torch
from torch.utils.data import TensorDataset

import eachgrad
from benchmarks.private_steps import losses_of
from benchmarks.workloads import Workload, transformer, unet
from tests.device.counting import Counts, counting, private_step

# The targets are for launches and for bytes.
TARGETS = {partial(transformer, 16, 1024): (1.5, 1.2), partial(unet, 32, 256): (2.0, 1.8)}


def clipped_sums(work: Workload) -> tuple[Counts, Counts]:
    with counting() as plain:
        losses_of(work).mean().backward()
    for _ in range(2):  # The first pass also looks for hooks.
        with counting() as private:
            eachgrad.clipped_sum(losses_of(work), work.model, 1.0)
    return plain, private


def whole_steps(work: Workload) -> tuple[Counts, Counts]:
    records = TensorDataset(
        *(torch.zeros_like(t, device="cpu") for t in (work.inputs, work.targets))
    )
    optimizer = torch.optim.SGD(work.model.parameters(), lr=0.1, foreach=True)
    optimizer.zero_grad()
    with counting() as plain:
        inputs, targets = (tensor.to("meta") for tensor in records.tensors)
        work.losses(work.model(inputs), targets).mean().backward()
        optimizer.step()
    return plain, private_step(work.model, records, lambda b: work.losses(work.model(b[0]), b[1]))


def main() -> None:
    print(__doc__)
    for build, targets in TARGETS.items():
        with torch.device("meta"):
            work = build().to(torch.bfloat16)
        print(f"{build.func.__name__}{build.args}")
        for label, count in {"clipped sum": clipped_sums, "whole step": whole_steps}.items():
            plain, private = count(work)
            launches = private.launches.total() / plain.launches.total()
            moved = private.bytes.total() / plain.bytes.total()
            verdict = "met" if launches <= targets[0] and moved <= targets[1] else "MISSED"
            print(
                f"  {label:12} launches {launches:.2f} ({private.launches.total()})"
                f"  bytes {moved:.2f} ({private.bytes.total() / 1e9:.1f} GB)"
                f"  waits {len(private.waits)}  targets {targets} {verdict}"
            )


if __name__ == "__main__":
    main()
