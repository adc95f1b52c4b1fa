"""Models around a recurrent layer. Each takes sequences and their lengths, samples first."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import eachgrad as eg
from tests.zoo.cases import floats, make_case

STEPS, FEATURES, HIDDEN = 5, 3, 5  # As many steps and units as samples, so no size tells.
KINDS = {
    "relu": lambda **options: nn.RNN(FEATURES, HIDDEN, nonlinearity="relu", **options),
    "tanh": lambda **options: nn.RNN(FEATURES, HIDDEN, **options),
    "gru": lambda **options: nn.GRU(FEATURES, HIDDEN, **options),
    "lstm": lambda **options: nn.LSTM(FEATURES, HIDDEN, **options),
    "projected": lambda **options: nn.LSTM(FEATURES, HIDDEN, proj_size=2, **options),
}


class Reader(nn.Module):
    """``used`` picks among the sequence (0), the last outputs (1) and the last cells (2)."""

    def __init__(self, rnn, packing, used, learns_start):
        super().__init__()
        self.embed, self.rnn = nn.Linear(FEATURES, FEATURES), rnn
        self.packing, self.used = packing, used
        sizes = [rnn.proj_size or HIDDEN, HIDDEN][: 1 + isinstance(rnn, nn.LSTM)]
        states = rnn.num_layers * (1 + rnn.bidirectional)
        self.start = nn.ParameterList(torch.randn(states, 1, n) for n in sizes if learns_start)

    def forward(self, x, lengths):
        batch_first = self.rnn.batch_first
        start = [state.repeat(1, len(x), 1) for state in self.start] or [None]
        x = self.embed(x).transpose(0, int(not batch_first))
        if self.packing:
            x = pack_padded_sequence(x, lengths.cpu(), batch_first, self.packing == "sorted")
        y, last = self.rnn(x, start[0] if len(start) == 1 else tuple(start))
        if self.packing:
            y, _ = pad_packed_sequence(y, batch_first, total_length=STEPS)
        last = [state.transpose(0, 1) for state in (last if isinstance(last, tuple) else [last])]
        parts = [y.transpose(0, int(not batch_first)), *last]
        return torch.cat([parts[k % len(parts)].flatten(1) for k in self.used], 1)


def layer_case(
    kind, packing=None, lengths=(2, 5, 1, 4, 2), used=(0, 1, 2), learns_start=True, **options
):
    lengths = torch.tensor(sorted(lengths, reverse=True) if packing == "sorted" else lengths)
    model = Reader(KINDS[kind](**options), packing, used, learns_start)
    return make_case(model, floats(STEPS, FEATURES), lengths)


class Cells(nn.Module):
    def __init__(self, cell, used):
        super().__init__()
        self.cell, self.used = cell, used

    def forward(self, x):
        state = None
        for step in x.unbind(1):
            state = self.cell(step, state)
        return state[self.used] if isinstance(state, tuple) else state


def cell_case(kind, used=0, bias=True):
    return make_case(Cells(kind(FEATURES, HIDDEN, bias), used), floats(STEPS, FEATURES))


def assert_fast(losses, model, node):
    """``node`` is there, and costs no probe, no call per sample and no dense detour."""
    found = eg.explain(losses, model)
    assert any(node in entry.uses for entry in found.parameters.values())
    assert found.probed == ()
    assert {entry.why_slow for entry in found.parameters.values()} == {None}
