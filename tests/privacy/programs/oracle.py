"""Each record collated and run alone, in float64, with plain autograd."""

import copy
from contextlib import contextmanager

import torch
from torch.utils.data import default_collate

from tests.privacy.programs.program import map_floats, trained


@contextmanager
def float64_by_default():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def widened(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def gradients_alone(program, records=None):
    """[records, parameters]. Autocast leaves float64 alone, so it does not round these."""
    model, collate = copy.deepcopy(program.model).double(), program.collate_fn or default_collate
    rows = []
    for record in program.dataset if records is None else records:
        batch = map_floats(widened, collate([record]))
        with float64_by_default():
            (loss,) = program.losses(model, batch)
            parts = torch.autograd.grad(loss, trained(model), materialize_grads=True)
        rows.append(torch.cat([part.flatten() for part in parts]))
    return torch.stack(rows)


def gradient_alone(program, record):
    return gradients_alone(program, [record])[0]


def clipped_sum_alone(program, max_norm=1.0):
    rows = gradients_alone(program)
    return (rows * (max_norm / rows.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0)
