"""A few people with uneven numbers of items, and each one's gradient worked out alone."""

import torch
from torch import nn
from torch.utils.data import default_collate

from eachgrad import PrivateTrainer

IDS = [f"patient {n}" for n in (3, 1, 3, 0, 3, 2, 1, 3, 4, 3, 4, 3)]


def trainer_of(model, dataset, batch_losses, **options):
    """By default one noiseless step over everyone, which subtracts the clipped sum."""
    usual = {"user_ids": IDS, "batch_size": 5, "max_norm": 1.0, "delta": 1e-6}
    usual |= {"steps": 1, "noise_multiplier": 0.0}
    optimizer = torch.optim.SGD(model.parameters(), lr=5.0)
    return PrivateTrainer(model, optimizer, dataset, batch_losses, **usual | options)


class Clinic:
    """With ``crops``, an item gives from one to five rows."""

    def __init__(self, crops=False, inputs=lambda batch: batch["x"]):
        def row(id):
            return {"x": torch.randn(3).double(), "person": torch.tensor(int(id[-1]))}

        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
            counts = (5, 1, 2, 1, 1, 2, 2, 3, 1, 1, 1, 2) if crops else (1,) * len(IDS)
            self.rows = [[row(id) for _ in range(n)] for id, n in zip(IDS, counts, strict=True)]
        self.items = self.rows if crops else [row for (row,) in self.rows]
        self.inputs, self.rows_seen = inputs, []

    def losses(self, batch):
        x = batch[0] if isinstance(batch, list) else self.inputs(batch)
        self.rows_seen.append(len(x))
        return self.model(x).sin().sum(1)

    def gradients(self):
        found = []
        for person in dict.fromkeys(IDS):
            items = [rows for rows, id in zip(self.rows, IDS, strict=True) if id == person]
            losses = self.losses(default_collate([row for rows in items for row in rows]))
            loss = sum(part.mean() for part in losses.split(list(map(len, items)))) / len(items)
            grads = torch.autograd.grad(loss, self.model.parameters())
            found.append(torch.cat([grad.flatten() for grad in grads]))
        self.rows_seen.clear()
        return torch.stack(found)

    def trainer(self, dataset=None, **options):
        dataset = self.items if dataset is None else dataset
        return trainer_of(self.model, dataset, self.losses, **options)
