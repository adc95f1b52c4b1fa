"""A small language model, ways to shard it with FSDP2, and each record's gradient alone."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import eachgrad as eg
from tests.parallel.oracle import whole

TOKENS = torch.randint(7, (11, 4), generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    """Its weights are used by layers, bare, and through a region that no rule covers."""

    recomputes = False

    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(6), nn.Linear(6, 5)
        self.down, self.gate = nn.Parameter(torch.randn(6, 5)), nn.Parameter(torch.zeros(1))

    def branch(self, x):
        return F.linear(self.up(self.norm(x)).tanh(), self.down.sin()) * (1 + self.gate)

    def forward(self, x):
        if self.recomputes:
            return x + checkpoint(self.branch, x, use_reentrant=False)
        return x + self.branch(x)


class Model(nn.Module):
    recomputes = False

    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(7, 6), nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(6, 7)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return self.head(x).clone()


def new_model(dtype=torch.float64):
    torch.manual_seed(0)
    return Model().to(dtype)


def losses_of(model, tokens):
    logits = model(tokens[:, :-1]).mT
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits, tokens[:, 1:], reduction="none").mean(1)


def nested(model, mesh, **options):
    for block in model.blocks:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def grouped(model, mesh):
    fully_shard([model.embedding, model.head], mesh=mesh)
    return nested(model, mesh, reshard_after_forward=True)


def checkpointed(model, mesh):
    """Around a unit, inside one, and by torch's wrapper."""
    model.recomputes = model.blocks[0].recomputes = True
    model.blocks[1] = checkpoint_wrapper(model.blocks[1])
    return nested(model, mesh)


def partly(model, mesh):
    """The root is left alone, and one weight is split by columns."""
    columns = model.blocks[0].up.weight
    fully_shard(model.blocks[0], mesh=mesh, shard_placement_fn=lambda p: Shard(int(p is columns)))
    return model


WAYS = {
    "root": lambda model, mesh: fully_shard(model, mesh=mesh),
    "nested": nested,
    "kept": lambda model, mesh: nested(model, mesh, reshard_after_forward=False),
    "grouped": grouped,
    "checkpointed": checkpointed,
    "partly": partly,
}


def trainer_for(model, data=TOKENS, optimizer=None, losses=losses_of, **options):
    """By default a noiseless step over all the records, which leaves the weights alone."""
    usual = {"batch_size": len(data), "max_norm": 1.0, "delta": 1e-5, "steps": 9}
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.0)
    settings = usual | {"noise_multiplier": 0.0} | options
    return eg.PrivateTrainer(model, optimizer, data, lambda x: losses(model, x), **settings)


def flat(tensors):
    return torch.cat([whole(tensor.detach()).flatten().double() for tensor in tensors])


def released(model):
    return flat(p.grad for p in model.parameters() if p.requires_grad)


def rows_of(model, data=TOKENS, losses=losses_of):
    """Each record's gradient, from a pass of its own in float64."""
    model = copy.deepcopy(model).double()
    trained = [p for p in model.parameters() if p.requires_grad]
    alone = (losses(model, record[None]).sum() for record in data)
    return torch.stack(
        [flat(torch.autograd.grad(x, trained, materialize_grads=True)) for x in alone]
    )
