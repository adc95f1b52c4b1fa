"""What `check-install` runs in each new environment."""

import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

start = time.perf_counter()
import eachgrad as eg  # noqa: E402

eg.per_sample  # noqa: B018  (loads the engine)
import_seconds = time.perf_counter() - start

model = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.Conv2d(16, 16, 3))
images = torch.randn(32, 16, 16, 16)


def losses(batch):
    return model(batch).square().mean((1, 2, 3))


def trainer():
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    budget = {"batch_size": 16, "max_norm": 1.0, "delta": 1e-5, "steps": 1, "epsilon": 8}
    return eg.PrivateTrainer(model, optimizer, images, losses, **budget)


def without_extras():
    assert eg.check(losses(images[:4]), model) < 1e-4
    for extra, use in [("privacy", trainer), ("export", lambda: eg.export.convert("a", "b"))]:
        try:
            use()
        except ModuleNotFoundError as error:
            message = str(error)
        else:
            message = "no error"
        assert f"'{extra}' extra" in message, message
    print(f"Importing eachgrad and its engine took {import_seconds:.2f} s after torch.")


def private_step():
    assert not os.access(Path(eg.__file__).parent, os.W_OK)
    assert "Winograd" in eg.explain(losses(images), model).parameters["0.weight"].kernel
    before = model[0].weight.detach().clone()
    trainer().step()
    assert model[0].weight.isfinite().all()
    assert not torch.equal(model[0].weight, before)


assert Path(eg.__file__).is_relative_to(Path(sys.prefix).resolve()), eg.__file__
{"without-extras": without_extras, "private-step": private_step}[sys.argv[1]]()
