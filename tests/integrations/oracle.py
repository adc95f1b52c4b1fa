"""The noiseless update, from one record at a time, with no part of eachgrad."""

import copy

import torch

NOISELESS = {"noise_multiplier": 0.0, "delta": 1e-6}


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def weights(model):
    return torch.cat([parameter.detach().flatten().double() for parameter in trained(model)])


def gradients(model, loss_of, batches):
    """A row for each batch, in float64. ``loss_of`` takes a copy of the model, and the batch."""
    model, rows = copy.deepcopy(model).double().train(), []
    for batch in batches:
        loss = loss_of(model, batch)
        found = torch.autograd.grad(loss, trained(model), materialize_grads=True)
        rows.append(torch.cat([gradient.flatten() for gradient in found]))
    return torch.stack(rows)


def of_people(rows, ids):
    return torch.stack([rows[torch.tensor(ids) == person].mean(0) for person in sorted({*ids})])


def bound_for(rows):
    """One that clips about half of them."""
    return float(rows.norm(dim=1).median())


def clipped_sum(rows, bound):
    return (rows * (bound / rows.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0)


def assert_near(found, expected, tolerance=1e-9):
    assert expected.norm() > 0
    assert (found - expected).norm() <= tolerance * expected.norm()
