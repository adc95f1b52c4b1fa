"""Which rows are samples, when a model moves its batch on the way out."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from eachgrad.compat.backpack import backpack, extend, extensions
from tests.compat.backpack_problems import attribute, doubles
from tests.compat.test_backpack_beyond import assert_gradients
from tests.curvature.oracle import ExplicitGGN
from tests.gradients.battery import assert_close, joined
from tests.zoo import trainable


class Moving(nn.Module):
    def __init__(self, move):
        super().__init__()
        self.first, self.last, self.move = nn.Linear(2, 2), nn.Linear(2, 3), move

    def forward(self, x):
        return self.move(self.first(x).tanh(), self.last)


# From hidden values [N, 3, 2] to the output, and from the output to [N, positions, classes].
MOVES = {
    "time-major fold": (
        lambda h, last: last(torch.cat(h.unbind(1))),
        lambda y, n: y.view(3, n, 3).transpose(0, 1),
    ),
    "time-major stack": (
        lambda h, last: last(torch.stack(h.unbind(1))),
        lambda y, n: y.transpose(0, 1),
    ),
    "stacked heads": (
        lambda h, last: torch.stack([last(h.mean(1)), last(h[:, 0])]),
        lambda y, n: y.transpose(0, 1),
    ),
    "flat": (lambda h, last: last(h).flatten(), lambda y, n: y.view(n, 3, 3)),
    "squeezed": (
        lambda h, last: last(h[:, :, None].mean(1)).squeeze(),
        lambda y, n: y.view(n, 1, 3),
    ),
}


@pytest.mark.parametrize("name", MOVES)
@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_samples_are_the_inputs_rows(name, count):
    move, back = MOVES[name]
    model = extend(Moving(move).double())
    logits = back(model(doubles(count, 3, 2)), count).mT
    labels = torch.randint(3, logits[:, 0].shape)
    truth = ExplicitGGN(logits, labels, F.cross_entropy, trainable(model))
    with backpack(extensions.BatchDiagGGNExact()):
        extend(nn.CrossEntropyLoss())(logits, labels).backward(retain_graph=True)
    assert_close(joined(attribute(model, "diag_ggn_exact_batch"), 1), truth.diagonals(), 1e-9)
    model.zero_grad()
    assert_gradients(model, logits.sin().sum((1, 2)))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys, self.queries = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, keys, queries):
        return (self.keys(keys) @ self.queries(queries).T).T


@pytest.mark.parametrize("keys", [1, 3, 4])
def test_a_product_of_two_towers_keeps_its_rows(keys):
    model = extend(Towers().double())
    assert_gradients(model, model(doubles(keys, 2), doubles(4, 2)).sin().sum(1))
