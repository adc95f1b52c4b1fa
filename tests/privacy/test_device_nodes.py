"""Marks and whole programs through the operators that only devices have, on stand-in kernels."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from eachgrad import SamplesInteract
from eachgrad.privacy.flow import marks as mk
from eachgrad.privacy.flow import measuring
from eachgrad.privacy.flow.log import Batch, PassLog
from eachgrad.privacy.flow.shadows import StorageEntry
from eachgrad.privacy.flow.trail import Trail
from tests.gradients.device_nodes import like_cuda, like_mps
from tests.privacy.dependence import compare_with_definition
from tests.privacy.programs import ROUTES, clipped_sum_alone
from tests.privacy.programs.mixers import MIXERS
from tests.privacy.programs.valid import VALID


def plainly(layer, x):
    return layer(x)


def packed(layer, x):
    outputs, last = layer(pack_padded_sequence(x, [3, 2, 1]))
    return outputs.data, last


# A layer, its call, and the dimension of x along which records stay apart.
CALLS = {
    "lstm": (lambda: nn.LSTM(3, 3, 2, proj_size=2), plainly, 1),
    "batch first": (lambda: nn.GRU(3, 3, batch_first=True, bidirectional=True), plainly, 0),
    "dropout": (lambda: nn.GRU(3, 3, 2, dropout=0.1), plainly, 1),
    "first state": (lambda: nn.RNN(3, 3, 3), lambda layer, x: layer(torch.ones_like(x), x), 1),
    "packed": (lambda: nn.LSTM(3, 3, bidirectional=True), packed, 1),
    "lstm cell": (lambda: nn.LSTMCell(3, 3), lambda layer, x: layer(x[0], (x[1], x[2])), 1),
    "gru cell": (lambda: nn.GRUCell(3, 3), lambda layer, x: layer(x[0], x[1]), 1),
    "linear": (lambda: nn.Linear(3, 3), plainly, 1),
    "linear to a number": (lambda: nn.Linear(3, 3), lambda layer, x: F.linear(x, layer.bias), 1),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dim", range(3))
def test_marks_need_no_measuring_and_miss_no_record(monkeypatch, name, dim):
    monkeypatch.setattr(measuring, "measured", lambda op: pytest.fail(op.operator.name))
    build, call, apart = CALLS[name]
    function, x = partial(call, build().double()), torch.randn(3, 3, 3).double()
    with like_mps() if "linear" in name else like_cuda():
        missed, imagined = compare_with_definition(function, x, dim)
    assert missed == 0
    assert imagined == 0 or dim != apart


def test_what_is_known_of_a_batch_does_not_stick_to_the_weights():
    trail, batch, gru, x = Trail(), Batch(3), nn.GRU(3, 3), torch.randn(3, 3, 3)
    trail.mark(x, mk.of_rows(3, 1, 1, 3), StorageEntry(batch, suspicion=trail.here("a guess")))
    with like_cuda(), trail.following(batch, PassLog()):
        assert trail.entry(gru(x)[0]).suspicion is not None
    assert trail.entry(gru.weight_ih_l0) is None


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", [name for name in VALID if "lstm" in name])
def test_a_valid_program_releases_the_sum_of_its_records_alone(name, route):
    bound, entry = 0.1, VALID[name]
    expected = clipped_sum_alone(entry.build(), bound)
    running = ROUTES[route](entry.build(), 2, max_norm=bound)
    with like_cuda():
        for _ in range(2):
            error = (running.step() - expected).norm()
            assert error <= (0.5 if entry.random else 1e-4) * expected.norm()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", [name for name in MIXERS if "lstm" in name or "recurr" in name])
def test_a_mixer_is_refused(name, route):
    running = ROUTES[route](MIXERS[name].build(), 1, noise=20.0, lr=1e-3)
    with like_cuda(), pytest.raises(SamplesInteract):
        running.step()
