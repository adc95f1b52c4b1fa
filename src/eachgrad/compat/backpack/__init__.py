"""BackPACK 1.7's interface (Dangel, Kunstner and Hennig 2020) on eachgrad's engine.

>>> import torch
>>> model = extend(torch.nn.Linear(2, 1))
>>> loss = model(torch.tensor([[3.0, 4.0], [1.0, 0.0]])).sum()
>>> with backpack(extensions.BatchL2Grad()):
...     loss.backward()
>>> model.weight.batch_l2
tensor([25.,  1.])
"""

from eachgrad.compat.backpack import extensions
from eachgrad.compat.backpack._context import backpack
from eachgrad.compat.backpack._recording import disable, extend, memory_cleanup

__all__ = ["backpack", "disable", "extend", "extensions", "memory_cleanup"]
