"""Small training problems whose right answers can be worked out by hand."""

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import TensorDataset

from eachgrad import PrivateTrainer
from tests.zoo import Case, oracle
from tests.zoo.cases import squared_error


def torch_is_as_it_was():
    modes = torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack()
    return not modes and torch._dynamo.eval_frame._stance.stance == "default"


def weights(model):
    return parameters_to_vector(model.parameters()).detach().clone()


def state_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def assert_state(model, expected):
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


def small_case(records=12, dropout=0.0):
    """The same model and data on every call."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Dropout(dropout), nn.Linear(6, 2))
        x, y = torch.randn(records, 3).double(), torch.randn(records, 2).double()
    return Case(model.double(), (x,), y, squared_error)


def trainer_for(case, optimizer=None, dataset=None, batch_losses=None, **options):
    """By default one noiseless step over all the records, which subtracts the clipped sum."""
    dataset = TensorDataset(*case.inputs, case.targets) if dataset is None else dataset
    settings = {"batch_size": len(case.targets), "max_norm": 1.0, "delta": 1e-6} | options
    if "epochs" not in settings:
        settings.setdefault("steps", 1)
    if "epsilon" not in settings:
        settings.setdefault("noise_multiplier", 0.0)
    return PrivateTrainer(
        case.model,
        optimizer or torch.optim.SGD(case.model.parameters(), lr=len(case.targets)),
        dataset,
        batch_losses or (lambda batch: case.losses(case.model(*batch[:-1]), batch[-1])),
        **settings,
    )


def movement(model, step):
    """How far ``step`` lowers each weight."""
    before = weights(model)
    step()
    return before - weights(model)


def gradient_rows(case):
    return torch.cat([rows.reshape(len(rows), -1) for rows in oracle(case).values()], 1)


def clipped(rows, bound):
    return rows * (bound / rows.norm(dim=1, keepdim=True)).clamp(max=1)


def linear_trainer(gradients, **options):
    """A model for which each record is its own gradient. The optimiser leaves the weights alone."""
    model = nn.Linear(gradients.shape[1], 1, bias=False, dtype=gradients.dtype)
    settings = {"max_norm": 1.0, "delta": 1e-6, "noise_multiplier": 0.0, "seed": 0} | options
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    trainer = PrivateTrainer(model, optimizer, gradients, lambda x: model(x)[:, 0], **settings)

    def released_sum():
        trainer.step()
        return model.weight.grad[0] * settings["batch_size"]

    return trainer, released_sum
