"""Memory per rank and bytes sent per step, for the UNet on real processes over loopback.

`python -m benchmarks.bench_parallel 2 3` chooses the numbers of ranks. Times are left out: on one
machine the ranks share its cores, and loopback says nothing of a network.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

import eachgrad as eg
from benchmarks.workloads import UNet
from tests.memory import held_bytes, peak_bytes
from tests.ranks import Group, Traffic

BATCH, SIZE = 4, 128
SPLITS = ["height", "out_channels", "in_channels"]
TARGET = 0.65  # of one process's activations, for 2 ranks under the height split
MB = 1e6


class Segmenter(nn.Module):
    """The loss is inside the model, so that not even the logits are gathered."""

    def __init__(self) -> None:
        super().__init__()
        self.unet = UNet()

    def forward(self, images):
        masks = (images > 0).float()
        losses = F.binary_cross_entropy_with_logits(self.unet(images), masks, reduction="none")
        return losses.mean((1, 2, 3))


def local(x):
    return x.to_local() if isinstance(x, DTensor) else x


def bytes_sent(run, ranks):
    with Traffic() as traffic:
        run()
    return traffic.bytes_sent(ranks)


def plain_step(mesh, split):
    model, images = Segmenter(), torch.randn(BATCH, 1, SIZE, SIZE)
    if split is not None:
        eg.parallel.shard(model, mesh, split)

    def step():
        local(model(images)).sum().backward()
        model.zero_grad()

    return {
        "weights": sum(local(parameter).nbytes for parameter in model.parameters()),
        "sent": bytes_sent(step, mesh.size()) if split else 0,
        "activations": held_bytes(lambda: model(images)),
        "peak": peak_bytes(step),
    }


def clipped_step(mesh, split):
    """The ranks of a sharded model send nothing else in a private step."""
    model = eg.parallel.shard(Segmenter(), mesh, split)
    images = torch.randn(BATCH, 1, SIZE, SIZE)
    return bytes_sent(lambda: eg.clipped_sum(model(images), model, 1.0), mesh.size())


def batch_split_step(mesh):
    """Its traffic does not depend on the images, so they are small and few."""
    model, images = Segmenter(), torch.randn(2, 1, 16, 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    settings = {"max_norm": 1.0, "delta": 1e-5, "steps": 1, "noise_multiplier": 1.0}
    trainer = eg.PrivateTrainer(
        model, optimizer, images, model, batch_size=2, micro_batch=1, **settings
    )
    return bytes_sent(trainer.step, mesh.size())


def formulas(ranks):
    """The bytes per step that docs/sharding.md describes, plain and private, without `cat`."""
    model, ring = UNet().to("meta"), 2 * (ranks - 1) / ranks
    count = sum(parameter.numel() for parameter in model.parameters())
    values = dict.fromkeys(SPLITS, 0.0) | {"height": ring * count}

    def note(layer, inputs, output):
        (x,) = inputs
        if isinstance(layer, nn.GroupNorm):
            values["height"] += ring * 4 * BATCH * layer.num_groups * ranks
            return
        halo, neighbours = (layer.kernel_size[0] - layer.stride[0]) // 2, min(ranks - 1, 2)
        values["height"] += 2 * neighbours * halo * x[:, :, 0].numel()
        if min(layer.in_channels, layer.out_channels) >= ranks:
            values["out_channels"] += ring * x.numel()
            values["in_channels"] += ring * output.numel()

    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.GroupNorm):
            layer.register_forward_hook(note)
    model(torch.empty(BATCH, 1, SIZE, SIZE, device="meta"))
    private = values | {"height": values["height"] + ring * BATCH * count, "batch": ring * count}
    return [{split: 4 * n for split, n in table.items()} for table in (values, private)]


def report(ranks, single):
    group = Group(ranks, timeout=1200)
    plain, private = formulas(ranks)
    print(f"\n{ranks} ranks: the largest rank's MB (share of one process's)")
    print("The formula leaves out what a channel split sends to concatenate skips.")
    print(f"{'split':14}{'weights':>14}{'activations':>16}{'peak':>16}", end="")
    print(f"{'sent (formula)':>18}{'private step':>18}")
    try:
        for split in SPLITS:
            results = group.run(plain_step, split)
            worst = {key: max(result[key] for result in results) for key in single}
            weights, held, peak = (
                f"{worst[key] / MB:.1f} ({worst[key] / single[key]:.2f})"
                for key in ("weights", "activations", "peak")
            )
            sent = f"{worst['sent'] / MB:.1f} ({plain[split] / MB:.1f})"
            step = f"{max(group.run(clipped_step, split)) / MB:.1f} ({private[split] / MB:.1f})"
            print(f"{split:14}{weights:>14}{held:>16}{peak:>16}{sent:>18}{step:>18}", flush=True)
            if (ranks, split) == (2, "height"):
                share = worst["activations"] / single["activations"]
                assert share <= TARGET, f"each rank holds {share:.2f} of the activations"
        step = f"{max(group.run(batch_split_step)) / MB:.1f} ({private['batch'] / MB:.1f})"
        print(f"{'batch':14}{step:>82}")
    finally:
        group.close()


def main():
    with eg.tuned_kernels(False):  # as on the ranks
        single = plain_step(None, None)
    print(f"UNet, {BATCH}×1×{SIZE}×{SIZE}, float32, forward and backward. One process, in MB:")
    print(", ".join(f"{key} {single[key] / MB:.1f}" for key in ("weights", "activations", "peak")))
    print(f"Target: 2 ranks hold at most {TARGET} of those activations under the height split.")
    for ranks in map(int, sys.argv[1:] or ["2"]):
        report(ranks, single)


if __name__ == "__main__":
    main()
