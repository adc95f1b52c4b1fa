"""Each rank's peak memory under FSDP2, for a private step and a plain one, over loopback.

`python -m benchmarks.bench_fsdp 1 2 3 4` chooses the numbers of ranks. Each rank has the same
number of records, so what falls is the share of the weights, the gradient and Adam's state. Times
are left out: on one machine the ranks share its cores.
"""

import math
import os
import re
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

import eachgrad as eg
from tests.ranks import Group

WORDS, WIDTH, LAYERS, LENGTH, RECORDS_EACH = 2048, 384, 10, 8, 2
MB = 1e6


class Transformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0.0, batch_first=True)
                for _ in range(LAYERS)
            )
        )

    def forward(self, tokens):
        logits = self.head(self.layers(self.embedding(tokens)))
        return F.cross_entropy(logits.mT, tokens, reduction="none").mean(1)


def resident(field):
    """From Linux. The allocator's events would miss what gloo's threads free."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])


def train(mesh, is_private, width):
    """Two steps. The first makes Adam's state, and both run the full independence check."""
    with torch.device("meta"):
        model = Transformer(width)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.to_local().detach().normal_(std=0.05)
    optimizer, records = torch.optim.Adam(model.parameters()), RECORDS_EACH * mesh.size()
    tokens = torch.randint(WORDS, (records, LENGTH))
    if is_private:
        settings = {"max_norm": 1.0, "delta": 1e-5, "steps": 2, "noise_multiplier": 1.0}
        trainer = eg.PrivateTrainer(model, optimizer, tokens, model, batch_size=records, **settings)
        trainer.fit(progress=False)
    for _ in range(0 if is_private else 2):
        optimizer.zero_grad()
        model(tokens[:RECORDS_EACH]).mean().backward()
        optimizer.step()


def peak(mesh, is_private):
    train(mesh, is_private, width=8)  # It brings in the code, which is not counted.
    before = resident("VmRSS")
    train(mesh, is_private, WIDTH)
    return resident("VmHWM") - before


def on_fresh_ranks(ranks, is_private):
    group = Group(ranks, timeout=1200)
    try:
        return max(group.run(peak, is_private))
    finally:
        group.close()


def main():
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # The ranks then give freed memory back.
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in Transformer(WIDTH).parameters())
    print(f"A transformer of {count / 1e6:.1f} M parameters in float32, with Adam.")
    print(f"The largest rank's peak resident MB\n{'ranks':6}{'private':>10}{'plain':>10}")
    earlier = math.inf
    for ranks in sorted(map(int, sys.argv[1:] or ["1", "2", "4"])):
        private, plain = (on_fresh_ranks(ranks, is_private) for is_private in (True, False))
        print(f"{ranks:<6}{private / MB:10.0f}{plain / MB:10.0f}", flush=True)
        assert private < earlier, "the peak has not fallen with the number of ranks"
        earlier = private


if __name__ == "__main__":
    main()
