"""Means whose divisor follows the batch, in the user's loop and inside the model."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from eachgrad import SamplesInteract
from eachgrad.compat.opacus import BatchMemoryManager
from tests.privacy.helpers import clipped, movement, small_case, weights
from tests.privacy.opacus_loop import Loop, expected_sum
from tests.zoo import Case

RECORDS, LENGTH = 4, 8
WEIGHT = torch.tensor([0.5, 1.0, 3.0], dtype=torch.float64)
FAINT = 1e-12  # Noise that leaves the sum readable, and a guarantee to keep.


def tagging(padded=True):
    """Records of 8 tokens, of which 1, 3, 5 and 7 count if ``padded``."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, x = nn.Linear(5, 3).double(), torch.randn(RECORDS, LENGTH, 5).double()
        y = torch.randint(3, (RECORDS, LENGTH))
    if padded:
        y[torch.arange(LENGTH) > 2 * torch.arange(RECORDS)[:, None]] = -100
    return Case(model, (x,), y, None)


def flat(out, y, **options):
    return F.cross_entropy(out.reshape(-1, 3), y.reshape(-1), **options)


def own_mean(out, y, **options):
    return flat(out, y, reduction="sum", **options) / (y >= 0).sum()


def each_alone(case, loss):
    """The clipped sum, with each record in a batch of its own."""
    parameters = list(case.model.parameters())
    pairs = zip(case.inputs[0].split(1), case.targets.split(1), strict=True)
    rows = [torch.autograd.grad(loss(case.model(x), y), parameters) for x, y in pairs]
    return clipped(torch.stack([parameters_to_vector(row) for row in rows]), 1.0).sum(0)


# Whether labels are ignored; the loss; and a record's own loss, if it is another function.
SHARED = {
    "ignored": (True, flat, None),
    "classes_second": (True, lambda out, y: nn.CrossEntropyLoss()(out.mT, y), None),
    "smoothed": (True, lambda out, y: 0.3 * flat(out, y, label_smoothing=0.1) + 1, None),
    "nll": (True, lambda out, y: F.nll_loss(out.log_softmax(2).flatten(0, 1), y.flatten()), None),
    "picked": (True, lambda out, y: F.cross_entropy(out[y >= 0], y[y >= 0]), None),
    "checkpointed": (True, lambda out, y: checkpoint(flat, out, y, use_reentrant=False), None),
    "weighted": (False, partial(flat, weight=WEIGHT), partial(own_mean, weight=WEIGHT)),
    "weighted_one_label": (
        False,
        lambda out, y: F.cross_entropy(out[:, 0], y[:, 0], WEIGHT),
        lambda out, y: own_mean(out[:, 0], y[:, 0], weight=WEIGHT),
    ),
}


@pytest.mark.parametrize("name", SHARED)
def test_a_mean_cross_entropy_is_divided_by_each_records_labels_and_keeps_its_value(name):
    padded, loss, alone = SHARED[name]
    loop, values = Loop(tagging(padded), noise_multiplier=FAINT), []
    moved = loop.moved(loss=lambda b: values.append(loss(loop.model(b[0]), b[1])) or values[0])
    case = tagging(padded)
    assert_close(moved, each_alone(case, alone or loss))
    assert_close(values[0], loss(case.model(*case.inputs), case.targets))


def token_losses(out, y):
    return F.cross_entropy(out.mT, y, reduction="none")


BATCH_TOTALS = {
    "masked_mean": lambda out, y: (token_losses(out, y) * (y >= 0)).sum() / (y >= 0).sum(),
    "token_count": lambda out, y: flat(out, y, reduction="sum") / y.ne(-100).sum(),
    "count_as_a_number": lambda out, y: flat(out, y, reduction="sum") / y.ne(-100).sum().item(),
    "selected_mean": lambda out, y: token_losses(out, y)[y >= 0].mean(),
    "multiplied_back": lambda out, y: flat(out, y) * (y >= 0).sum() / len(y),
    "sum_for_a_mean": lambda out, y: token_losses(out, y).sum(),
    "expected_batch_size": lambda out, y: token_losses(out, y).sum() / RECORDS,
    "root_of_the_mean": lambda out, y: token_losses(out, y).mean().sqrt(),
}


@pytest.mark.parametrize("name", BATCH_TOTALS)
def test_any_other_divisor_that_follows_the_batch_is_refused(name):
    loop = Loop(tagging(), noise_multiplier=1.0)
    with pytest.raises(SamplesInteract):
        loop.epoch(loss=lambda b: BATCH_TOTALS[name](loop.model(b[0]), b[1]))
    assert torch.equal(weights(loop.model), weights(tagging().model))
    assert len(loop.engine.accountant) == 0


def test_ghost_modes_criterion_takes_ignored_labels():
    loop = Loop(tagging(), grad_sample_mode="ghost", noise_multiplier=FAINT)

    def loss(batch):
        out = loop.model(batch[0])
        return loop.criterion[0](out.view(-1, 3), batch[1].view(-1), shape=out.shape)

    assert_close(loop.moved(loss=loss), each_alone(tagging(), flat))


def by_record(out, y):
    losses = F.cross_entropy(out.mT, y, WEIGHT, reduction="none")
    return (losses.sum(1) / (y >= 0).sum(1)).mean()


def only_logged(out, y):
    assert f"{flat(out, y):.3f}"
    return by_record(out, y)


def same_positions(y):
    return y.masked_fill(torch.arange(LENGTH) < 3, -100)


INDEPENDENT = {
    "nothing_ignored": (False, flat),
    "equal_weights": (False, lambda out, y: flat(out, y, weight=torch.full_like(WEIGHT, 2))),
    "same_positions": (False, lambda out, y: flat(out, same_positions(y))),
    "sequence_first": (False, lambda out, y: flat(out.transpose(0, 1), same_positions(y).T)),
    "remedy": (True, by_record),
    "only_logged": (True, only_logged),
    "loop_over_records": (True, lambda out, y: sum(map(F.cross_entropy, out, y)) / len(y)),
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_losses_that_treat_each_record_alone_still_work(name):
    padded, loss = INDEPENDENT[name]
    loop = Loop(tagging(padded), noise_multiplier=FAINT)
    moved = loop.moved(loss=lambda b: loss(loop.model(b[0]), b[1]))
    assert_close(moved, each_alone(tagging(padded), loss))


class Opaque(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad)


class OwnLoss(nn.Module):
    def __init__(self, layer, loss):
        super().__init__()
        self.layer, self.loss = layer, loss

    def forward(self, x, y):
        out = self.layer(x)
        return self.loss(out, y), out


def moved_by_own_loss(loss, piece=RECORDS):
    case = tagging()
    case.model = OwnLoss(case.model, loss)
    loop = Loop(case)
    options = {"data_loader": loop.loader, "optimizer": loop.optimizer}
    with BatchMemoryManager(max_physical_batch_size=piece, **options) as pieces:
        return loop.moved(loader=pieces, loss=lambda batch: loop.model(*batch)[0])


ARRANGED = {
    "batch_first": flat,
    "sequence_first": lambda out, y, **o: flat(out.transpose(0, 1), y.T, **o),
    "classes_second": lambda out, y, **o: F.cross_entropy(out.mT, y, **o),
    "records_last": lambda out, y, **o: F.cross_entropy(out.permute(1, 2, 0), y.T, **o),
    "halves": lambda out, y, **o: flat(torch.cat(out.chunk(2, 1)), torch.cat(y.chunk(2, 1)), **o),
    "opaque": lambda out, y, **o: flat(Opaque.apply(out.transpose(0, 1)), y.T, **o),
}


@pytest.mark.parametrize("piece", [1, RECORDS])
@pytest.mark.parametrize("options", [{}, {"weight": WEIGHT, "label_smoothing": 0.2}])
@pytest.mark.parametrize("name", ARRANGED)
def test_the_models_own_mean_is_divided_by_each_records_labels(name, options, piece):
    moved = moved_by_own_loss(lambda out, y: ARRANGED[name](out, y, **options), piece)
    assert_close(moved, each_alone(tagging(), lambda out, y: own_mean(out, y, **options)))


def test_asking_for_the_inputs_gradient_adds_nothing_to_the_step():
    loop = Loop()
    x, y = next(iter(loop.loader))
    torch.autograd.grad(loop.model(x.requires_grad_()).sum(), x)
    loss = F.mse_loss(loop.model(x), y)
    torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward()
    assert_close(movement(loop.model, loop.optimizer.step), expected_sum(small_case()))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_loss_works(fullgraph):
    loss = torch.compile(by_record, backend="aot_eager", fullgraph=fullgraph)
    loop = Loop(tagging(), noise_multiplier=FAINT)
    moved = loop.moved(loss=lambda b: loss(loop.model(b[0]), b[1]))
    torch.compiler.reset()
    assert_close(moved, each_alone(tagging(), by_record))
