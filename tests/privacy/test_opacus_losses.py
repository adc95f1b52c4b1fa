"""Means whose divisor follows the batch, in the user's loop and inside the model."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from eachgrad import EachgradError, SamplesInteract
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


SHARED = {
    "ignored": (True, flat),
    "classes_second": (True, lambda out, y: nn.CrossEntropyLoss()(out.mT, y)),
    "smoothed_and_scaled": (True, lambda out, y: 0.3 * flat(out, y, label_smoothing=0.1) + 1),
    "nll": (True, lambda out, y: F.nll_loss(out.log_softmax(2).flatten(0, 1), y.flatten())),
    "picked": (True, lambda out, y: F.cross_entropy(out[y >= 0][1:], y[y >= 0][1:])),
    "checkpointed": (True, lambda out, y: checkpoint(flat, out, y, use_reentrant=False)),
    "weighted": (False, lambda out, y: flat(out, y, weight=WEIGHT)),
    "weighted_one_label": (False, lambda out, y: F.cross_entropy(out[:, 0], y[:, 0], WEIGHT)),
}


@pytest.mark.parametrize("name", SHARED)
def test_a_divisor_that_follows_the_batch_is_refused_unless_there_is_no_noise(name):
    padded, loss = SHARED[name]
    loop = Loop(tagging(padded), noise_multiplier=1.0)
    with pytest.raises(SamplesInteract, match='reduction="none"'):
        loop.epoch(loss=lambda b: loss(loop.model(b[0]), b[1]))
    assert torch.equal(weights(loop.model), weights(tagging().model))
    assert len(loop.engine.accountant) == 0
    loop.optimizer.noise_multiplier = 0.0
    assert loop.moved(loss=lambda b: loss(loop.model(b[0]), b[1])).any()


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
    "multiplied_back": (True, lambda out, y: flat(out, y) * (y >= 0).sum() / len(y)),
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
    "opaque": lambda out, y, **o: flat(Opaque.apply(out.transpose(0, 1)), y.T, **o),
}


@pytest.mark.parametrize("piece", [1, RECORDS])
@pytest.mark.parametrize("options", [{}, {"weight": WEIGHT, "label_smoothing": 0.2}])
@pytest.mark.parametrize("name", ARRANGED)
def test_the_models_own_mean_is_divided_by_each_records_labels(name, options, piece):
    moved = moved_by_own_loss(lambda out, y: ARRANGED[name](out, y, **options), piece)
    assert_close(moved, each_alone(tagging(), lambda out, y: own_mean(out, y, **options)))


def test_the_models_own_mean_is_refused_if_its_labels_are_in_no_known_order():
    def halves(tensor):
        return torch.cat(tensor.chunk(2, 1))

    with pytest.raises(EachgradError, match="do not divide among the records"):
        moved_by_own_loss(lambda out, y: flat(halves(out), halves(y)))


def test_asking_for_the_inputs_gradient_adds_nothing_to_the_step():
    loop = Loop()
    x, y = next(iter(loop.loader))
    torch.autograd.grad(loop.model(x.requires_grad_()).sum(), x)
    loss = F.mse_loss(loop.model(x), y)
    torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward()
    assert_close(movement(loop.model, loop.optimizer.step), expected_sum(small_case()))


def test_outputs_print_save_and_mix_as_plain_tensors_do():
    class Tagged(torch.Tensor):
        pass

    loop, file = Loop(), io.BytesIO()
    out = loop.model(loop.case.inputs[0])
    assert repr(out).startswith("tensor(")
    assert type(out.sum()) is type(out.detach()) is type(copy.copy(out)) is torch.Tensor
    assert type(out + torch.ones(2).as_subclass(Tagged)) is Tagged
    torch.save(out, file)
    file.seek(0)
    assert_close(torch.load(file, weights_only=True), out)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_loss_works(fullgraph):
    loss = torch.compile(by_record, backend="aot_eager", fullgraph=fullgraph)
    loop = Loop(tagging(), noise_multiplier=FAINT)
    moved = loop.moved(loss=lambda b: loss(loop.model(b[0]), b[1]))
    torch.compiler.reset()
    assert_close(moved, each_alone(tagging(), by_record))
