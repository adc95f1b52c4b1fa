"""Random chains of record-wise operations are accepted. With one mixing operation, none is.

A chain works on a tensor of three dimensions: the records, and two of size ``SIDE``. Each
operation is given the tensor, the dimension that the records are on, and one of the other two.
"""

import statistics
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import default_collate

from eachgrad import SamplesInteract
from tests.privacy.programs import Program, clipped_sum_alone, through_drop_in, through_trainer
from tests.privacy.programs.parts import Net
from tests.privacy.programs.program import seeded

SIDE = 3
STAGES = ("collation", "before_the_model", "model", "loss")
ROUTES = pytest.mark.parametrize("route", [through_trainer, through_drop_in])


def scale_a_slice_in_place(x, batch, own):
    x = x.clone()
    x.select(own, 0).mul_(1.5)
    return x


def assign_to_a_selection(x, batch, own):
    x = x.clone()
    negative = x < 0
    x[negative] = x[negative] / 2
    return x


def fold_into_the_batch(x, batch, own):
    rows = x.movedim(batch, 0).reshape(-1, SIDE)
    return (rows + rows.softmax(1)).view(-1, SIDE, SIDE).movedim(0, batch)


def reorder_and_restore(x, batch, own):
    order = x.detach().movedim(batch, 0)[:, 0, 0].argsort()
    return x.index_select(batch, order).asinh().index_select(batch, order.argsort())


def times_its_own_transpose(x, batch, own):
    rows = x.movedim(batch, 0)
    return x + (rows @ rows.mT).tanh().movedim(0, batch)


def filter_frequencies(x, batch, own):
    spectrum = torch.fft.rfft(x, dim=own)
    return torch.fft.irfft(spectrum * (1 + 0.5j), SIDE, dim=own)


# Each keeps enough of its input that earlier mixing still reaches the gradient.
RECORD_WISE = {
    "asinh": lambda x, batch, own: x.asinh(),
    "contiguous": lambda x, batch, own: x.contiguous(),
    "unsqueeze_and_expand": lambda x, batch, own: x[None].expand(2, -1, -1, -1).mean(0),
    "flatten_everything": lambda x, batch, own: x.flatten().asinh().view(x.shape),
    "fold_into_the_batch": fold_into_the_batch,
    "add_in_place": lambda x, batch, own: (0.9 * x).add_(0.1),
    "leaky_relu_in_place": lambda x, batch, own: F.leaky_relu_(x + 0.1, 0.5).clone(),
    "scale_a_slice_in_place": scale_a_slice_in_place,
    "assign_to_a_selection": assign_to_a_selection,
    "through_float32": lambda x, batch, own: x.float().double(),
    "through_bfloat16": lambda x, batch, own: x + x.detach().bfloat16() / 4,
    "through_integers": lambda x, batch, own: x + (2 * x).long() / 8,
    "through_booleans": lambda x, batch, own: x * (1 + (x > 0).any(own, keepdim=True)),
    "through_complex": filter_frequencies,
    "flip": lambda x, batch, own: x.flip(own),
    "roll": lambda x, batch, own: x + x.roll(1, own) / 2,
    "index_select": lambda x, batch, own: x.index_select(own, torch.tensor([2, 0, 1])),
    "gather_the_largest": lambda x, batch, own: x + x.gather(own, x.argmax(own, True)) / 2,
    "sort": lambda x, batch, own: x + x.sort(own).values / 2,
    "split_and_join": lambda x, batch, own: torch.cat(x.split([1, 2], own)[::-1], own),
    "unbind_the_records": lambda x, batch, own: torch.stack(x.unbind(batch), batch),
    "flip_the_records_twice": lambda x, batch, own: x.flip(batch).asinh().flip(batch),
    "reorder_and_restore": reorder_and_restore,
    "subtract_a_mean": lambda x, batch, own: x - x.mean(own, keepdim=True) / 2,
    "divide_by_a_maximum": lambda x, batch, own: x / (1 + x.abs().amax(own, keepdim=True)),
    "cumulative_sum": lambda x, batch, own: x.cumsum(own) / 2,
    "softmax": lambda x, batch, own: x + x.softmax(own),
    "times_its_own_transpose": times_its_own_transpose,
}
RANDOM = {
    "dropout": lambda x, batch, own: x + F.dropout(x, 0.3),
    "noise": lambda x, batch, own: x + 0.1 * torch.randn_like(x),
}
# Each takes [records, SIDE, SIDE], and is added to its input.
LAYERS = {
    "linear": lambda: nn.Linear(SIDE, SIDE),
    "convolution": lambda: nn.Conv1d(SIDE, SIDE, 3, padding=1),
    "layer_norm": lambda: nn.LayerNorm(SIDE),
    "group_norm": lambda: nn.GroupNorm(1, SIDE),
    "gru": lambda: Net(lambda net, x: net.gru(x)[0], gru=nn.GRU(SIDE, SIDE, batch_first=True)),
}
MOVES = ("move_the_records", "swap_the_other_two")


def add_to_the_first_record_in_place(x, batch, own):
    x = x.clone()
    x.select(batch, 0).add_(x.select(batch, -1).detach().clone())
    return x


def reshape_without_a_transpose(x, batch, own):
    rows = x.movedim(batch, 0)
    return x + rows.reshape(SIDE, SIDE, -1).movedim(2, batch)


def attend_to_the_other_records(x, batch, own):
    rows = x.movedim(batch, 0).flatten(1)
    attended = (rows @ rows.T).tanh() @ rows / 4
    return x + attended.unflatten(1, (SIDE, SIDE)).movedim(0, batch)


MIXING = {
    "mean": lambda x, batch, own: x - x.mean(batch, keepdim=True) / 2,
    "detached_mean": lambda x, batch, own: x - x.detach().mean(batch, keepdim=True) / 2,
    "billionth_of_the_sum": lambda x, batch, own: x + 1e-9 * x.sum(batch, keepdim=True),
    "maximum": lambda x, batch, own: x / x.abs().max(),
    "rare_maximum": lambda x, batch, own: x / (x.abs().max() / 1e3).clamp(min=1),
    "neighbour": lambda x, batch, own: x + x.roll(1, batch) / 2,
    "cumulative_sum": lambda x, batch, own: x.cumsum(batch),
    "softmax": lambda x, batch, own: x + x.softmax(batch),
    "integer_ranks": lambda x, batch, own: x + x.argsort(batch) / 2,
    "boolean_count": lambda x, batch, own: x + (x > 0).sum(batch, keepdim=True) / 2,
    "complex_spectrum": lambda x, batch, own: x + torch.fft.fft(x, dim=batch).real / 2,
    "in_place": add_to_the_first_record_in_place,
    "reshape": reshape_without_a_transpose,
    "attention": attend_to_the_other_records,
    "item": lambda x, batch, own: x / (1 + x.abs().mean().item()),
    "tolist": lambda x, batch, own: x + statistics.fmean(x.flatten().tolist()),
    "numpy": lambda x, batch, own: x / (1 + float(x.detach().numpy().std())),
}


@dataclass(frozen=True)
class Link:
    stage: str
    name: str
    own: int = 0  # Which of the two dimensions that do not hold the records.
    mixes: bool = False


@dataclass(frozen=True)
class Chain:
    records: int
    links: tuple[Link, ...]

    def is_random(self):
        return any(link.name in RANDOM for link in self.links)

    def run(self, stage, x, batch, layers=()):
        """Returns the result, and the dimension that the records end on."""
        layers = iter(layers)
        for link in self.links:
            if link.stage != stage:
                continue
            others = [dim for dim in range(3) if dim != batch]
            own = others[link.own]
            if link.mixes:
                x = MIXING[link.name](x, batch, own)
            elif link.name == "move_the_records":
                x, batch = x.transpose(batch, own), own
            elif link.name == "swap_the_other_two":
                x = x.transpose(*others)
            elif link.name in LAYERS:
                x = x + next(layers)(x.movedim(batch, 0)).movedim(0, batch)
            else:
                x = (RECORD_WISE | RANDOM)[link.name](x, batch, own)
        return x, batch

    def program(self):
        # The records are on dimension 0 as they leave collation and as they leave the model.
        def collate(records):
            x, targets = default_collate(records)
            x, batch = self.run("collation", x, 0)
            return x.movedim(batch, 0), targets

        def forward(net, x, batch):
            x, batch = self.run("model", x, batch, net.layers)
            return x.movedim(batch, 0)

        def losses(model, collated):
            x, targets = collated
            x, batch = self.run("loss", model(*self.run("before_the_model", x, 0)), 0)
            return (x.movedim(batch, 0) - targets).square().mean((1, 2))

        layers = nn.ModuleList(LAYERS[link.name]() for link in self.links if link.name in LAYERS)
        inputs, targets = torch.randn(2, self.records, SIDE, SIDE, dtype=torch.float64)
        dataset = list(zip(inputs, targets, strict=True))
        return Program(Net(forward, layers=layers).double(), dataset, losses, collate)


def links(stage, names):
    return st.builds(Link, st.just(stage), names, st.integers(0, 1))


@st.composite
def valid_chains(draw):
    # Moves are repeated, so that many operations find the records on another dimension.
    names = st.sampled_from([*RECORD_WISE, *RANDOM, *MOVES * 6])
    chain = []
    for stage in STAGES:
        drawn = draw(st.lists(links(stage, names), max_size=4))
        if stage == "model":
            layers = st.lists(links(stage, st.sampled_from(list(LAYERS))), min_size=1, max_size=2)
            drawn = draw(st.permutations(drawn + draw(layers)))
        chain += drawn
    return Chain(draw(st.integers(2, 5)), tuple(chain))


@st.composite
def mixing_chains(draw, name):
    chain, stage = draw(valid_chains()), draw(st.sampled_from(STAGES))
    before = sum(STAGES.index(link.stage) < STAGES.index(stage) for link in chain.links)
    place = before + draw(st.integers(0, sum(link.stage == stage for link in chain.links)))
    mixing = Link(stage, name, mixes=True)
    return replace(chain, links=(*chain.links[:place], mixing, *chain.links[place:]))


@ROUTES
@settings(max_examples=40)
@given(chain=valid_chains())
def test_a_chain_of_record_wise_operations_is_accepted(route, chain):
    program = seeded(chain.program)
    released = route(program, steps=2)
    if chain.is_random():
        assert 1e-6 < released.norm() <= 1.001 * chain.records
    else:
        torch.testing.assert_close(released, clipped_sum_alone(program), rtol=0, atol=1e-5)


@ROUTES
@settings(max_examples=5, phases=[Phase.generate])
@given(data=st.data())
def test_one_mixing_operation_anywhere_is_refused(route, data):
    # Hypothesis would leave some operations out of so few examples, so each gets its own draw.
    # Shrinking that many draws takes minutes. On a failure, the last one shown is the culprit.
    for name in MIXING:
        chain = data.draw(mixing_chains(name))
        with pytest.raises(SamplesInteract):
            route(seeded(chain.program))
