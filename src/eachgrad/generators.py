"""The random generators that code draws from when it names none."""

import torch

from eachgrad import internals


def default_generators(device: torch.device) -> list[torch.Generator]:
    """The CPU's, and this very device's, whichever device is current."""
    if device.type == "mps":
        return [torch.default_generator, internals.mps_generator()]
    accelerators = getattr(getattr(torch, device.type, None), "default_generators", ())
    return [torch.default_generator, *([accelerators[device.index or 0]] if accelerators else [])]
