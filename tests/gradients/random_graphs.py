"""Hypothesis-drawn autograd graphs, checked against one backward pass per loss.

A program is a list of steps, each a name and a seed, so that it can be run again on other data.
`wild` programs do anything to any dimension. `record` programs keep ragged records apart, so one of
them can be poisoned.
"""

import math
import random
from contextlib import suppress
from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import assume
from hypothesis import strategies as st
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import eachgrad as eg
from eachgrad.errors import NotSeparable
from tests.gradients.battery import joined, one_pass_per_loss

MOST_VALUES = 400
WIDTH = 4


class Opaque(torch.autograd.Function):
    """Its node tells the engine nothing."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return grad * scale, (grad * x).sum_to_size(scale.shape)


class Draws(random.Random):
    """A step's choices. Parameters of one shape are one tensor, so weights are often tied."""

    def __init__(self, seed, parameters, dtype=torch.float64):
        super().__init__(seed)
        self.parameters, self.dtype = parameters, dtype

    def values(self, *shape):
        values = [self.uniform(-1, 1) for _ in range(math.prod(shape))]
        return torch.tensor(values, dtype=torch.float64).view(shape).to(self.dtype)

    def weight(self, *shape):
        if str(shape) not in self.parameters:
            values = Draws(str(shape), None).values(*shape)
            self.parameters[str(shape)] = values.requires_grad_()
        weight = self.parameters[str(shape)]
        derived = self.choice([weight, weight, weight, weight * 0.5, weight.sin()])
        return derived.to(self.dtype)

    def dim(self, x):
        return self.randrange(-x.dim(), x.dim())

    def index(self, size, *shape):
        """Often without repeats, or the samples would seldom stay apart."""
        count = math.prod(shape)
        is_distinct = count <= size and self.random() < 0.7
        picks = (
            self.sample(range(size), count) if is_distinct else self.choices(range(size), k=count)
        )
        return torch.tensor(picks, dtype=torch.long).view(shape) - size * (self.random() < 0.1)

    def mask(self, *shape):
        return self.values(*shape) < 0.4

    def sizes(self, total, parts):
        cuts = [0, *sorted(self.choices(range(total + 1), k=parts - 1)), total]
        return torch.tensor(cuts).diff()

    def key(self, x):
        """Anything that may stand between square brackets."""
        key, length, dim = [], self.randint(1, 4), 0
        while dim < x.dim() and (not key or self.random() < 0.7):
            size, start = x.shape[dim], self.randint(-2, 2)
            rank = self.randint(1, x.dim() - dim)
            key.append(
                self.choice(
                    [
                        slice(None),
                        slice(start, self.choice([None, -1, 3]), self.randint(1, 2)),
                        self.randrange(-size, size),
                        self.index(size, length),
                        self.index(size, *self.choice([(length,), (2, 1), ()])),
                        self.mask(*x.shape[dim : dim + rank]),
                    ]
                )
            )
            dim += rank if getattr(key[-1], "dtype", None) == torch.bool else 1
        return tuple(key)

    def view(self, x):
        dim = self.dim(x)
        views = [
            lambda: x,
            lambda: x.transpose(dim, self.dim(x)),
            lambda: x.narrow(dim, 1, x.shape[dim] - 1),
            lambda: x.select(dim, -1),
            lambda: x.view(-1),
            lambda: x.view(self.shape(x)),
            lambda: x.diagonal(),
            lambda: x[::2],
        ]
        return self.choice(views)()

    def shape(self, x):
        first = self.choice([n for n in range(1, x.numel() + 1) if x.numel() % n == 0])
        return self.choice([(first, -1), (-1, first, 1), (first, -1, x.shape[-1])])

    def like(self, x, other, *shape):
        """An activation of this shape, which ``other`` is if it can be."""
        shape = shape or x.shape
        if other.numel() >= math.prod(shape) and self.random() < 0.6:
            return other.flatten()[: math.prod(shape)].view(shape)
        return self.values(*shape) * self.weight(*shape[-1:])


def in_place(x, y, d):
    copy = x * 1
    view = d.view(copy)
    d.choice(
        [
            lambda: view.relu_(),
            lambda: view.add_(d.like(view, y)),
            lambda: view.add_(view.flip(d.dim(view))),
            lambda: view.mul_(d.weight(view.shape[-1])),
            lambda: view.copy_(d.like(view, y)),
            lambda: view.cumsum_(d.dim(view)),
            lambda: view.masked_fill_(d.mask(*view.shape), 0),
            lambda: view.zero_(),
        ]
    )()
    return d.choice([copy, view])


def assigned(x, y, d):
    copy, key = x * 1, d.key(x)
    copy[key] = d.choice([d.like(x[key], y), d.weight(1), 0.5])
    return copy


def along(operation):
    """With an index along one dimension, and a source that has as many slices."""

    def step(x, y, d):
        dim = d.dim(x) % x.dim()
        shape = list(x.shape)
        shape[dim] = d.randint(1, 5)
        index = d.index(x.shape[dim], shape[dim]) % x.shape[dim]
        spread = index.view(-1, *[1] * (x.dim() - 1 - dim)).expand(shape)
        spread = d.choice([spread, spread.clone(), d.index(x.shape[dim], *shape) % x.shape[dim]])
        return operation(x, dim, index, spread, d.like(x, y, *shape))

    return step


def looped(x, y, d):
    dim = d.dim(x)
    pieces = d.choice([x.split(d.sizes(x.shape[dim], 3).tolist(), dim), x.split(1, dim)])
    pieces = [d.choice([p, p.tanh(), p * d.weight(1), p.detach(), p.cumsum(dim)]) for p in pieces]
    return torch.cat(d.sample(pieces, len(pieces)), dim)


def linear(x, y, d):
    width = d.randint(2, 4)
    return F.linear(x, d.weight(width, x.shape[-1]), d.choice([None, d.weight(width)]))


def spectral(x, y, d):
    dim = d.dim(x)
    spectrum = torch.fft.fft(x, dim=dim) * torch.complex(d.weight(1), d.weight(x.shape[-1]))
    return d.choice([spectrum.conj().imag, spectrum[d.key(x)].real, torch.view_as_real(spectrum)])


def checkpointed(steps):
    def step(x, y, d):
        names, seed = d.choices([name for name in steps if name != "checkpoint"], k=2), d.random()

        def block(x):
            inner = Draws(seed, d.parameters, d.dtype)
            for name in names:
                x = steps[name](x, y, inner)
            return x

        return checkpoint(block, x, use_reentrant=False)

    return step


def segments(x, y, d):
    lengths = d.sizes(len(x), 3)
    bounds = d.choice([{"lengths": lengths}, {"offsets": F.pad(lengths.cumsum(0), (1, 0))}])
    return torch.segment_reduce(x, d.choice(["sum", "mean", "max"]), initial=0, **bounds)


def bags(x, y, d):
    mode, count = d.choice(["sum", "mean", "max"]), x.numel()
    offsets, ends = F.pad(d.sizes(count, d.randint(1, 4)).cumsum(0), (1, 0)), d.random() < 0.5
    return F.embedding_bag(
        d.index(5, count) % 5,
        d.weight(5, 3),
        offsets if ends else offsets[:-1],
        mode=mode,
        per_sample_weights=x.flatten() if mode == "sum" else None,
        include_last_offset=ends,
        padding_idx=d.choice([None, 2]),
    )


def packed(x, y, d):
    first = d.random() < 0.5
    lengths = [d.randint(1, x.shape[first]) for _ in range(x.shape[not first])]
    sequences = rnn.pack_padded_sequence(x, lengths, first, enforce_sorted=False)
    return d.choice([sequences.data, rnn.pad_packed_sequence(sequences, d.random() < 0.5)[0]])


def sparse(x, y, d):
    matrix = (d.values(3, len(x)) * (d.values(3, len(x)) < -0.5)).to_sparse()
    return d.choice([torch.mm, torch.sparse.mm])(matrix, x.reshape(len(x), -1))


WILD = {
    "linear": linear,
    "product": lambda x, y, d: d.weight(3, x.shape[-2]) @ x,
    "scale": lambda x, y, d: x * d.weight(*x.shape[d.randint(0, x.dim()) :]),
    "shift": lambda x, y, d: x + d.weight(*(d.choice([1, size]) for size in x.shape)),
    "convolution": lambda x, y, d: F.conv1d(x, d.weight(2, x.shape[-2], 2), d.weight(2), padding=1),
    "layer norm": lambda x, y, d: F.layer_norm(x, x.shape[-1:], d.weight(x.shape[-1]), eps=0.1),
    "group norm": lambda x, y, d: F.group_norm(x, 1, d.weight(x.shape[1]), eps=0.1),
    "embedding": lambda x, y, d: (
        x[..., None] * F.embedding(d.index(5, *x.shape) % 5, d.weight(5, 3))
    ),
    "table": lambda x, y, d: x[..., None] * d.weight(5, 3)[d.index(5, *x.shape)],
    "opaque": lambda x, y, d: Opaque.apply(x, d.weight(x.shape[-1])),
    "tanh": lambda x, y, d: x.tanh(),
    "dropout": lambda x, y, d: F.dropout(x, 0.3),
    "softmax": lambda x, y, d: x.softmax(d.dim(x)),
    "sum": lambda x, y, d: x.sum(d.dim(x), keepdim=d.random() < 0.5),
    "sort": lambda x, y, d: x.sort(d.dim(x)).values,
    "add": lambda x, y, d: x + y,
    "view": lambda x, y, d: d.view(x),
    "reshape": lambda x, y, d: x.reshape(d.shape(x)),
    "flip": lambda x, y, d: x.flip(d.dim(x)),
    "roll": lambda x, y, d: d.choice([x.roll(d.randint(-2, 2), d.dim(x)), x.roll(2)]),
    "pad": lambda x, y, d: F.pad(x, [d.randint(-1, 2) for _ in range(2 * d.randint(1, x.dim()))]),
    "repeat": lambda x, y, d: x.repeat([d.randint(1, 2) for _ in range(x.dim() + d.randint(0, 1))]),
    "unfold": lambda x, y, d: x.unfold(d.dim(x), 2, d.randint(1, 2)),
    "stack": lambda x, y, d: torch.stack([x, d.like(x, y), d.values(*x.shape)], d.dim(x)),
    "unbind": lambda x, y, d: torch.stack(x.unbind(d.dim(x))[::-1], d.dim(x)),
    "loop": looped,
    "index": lambda x, y, d: x[d.key(x)],
    "assign": assigned,
    "in place": in_place,
    "take": lambda x, y, d: x.take(d.index(x.numel(), 2, 2)),
    "masked_select": lambda x, y, d: x.masked_select(d.mask(*x.shape[d.randrange(x.dim()) :])),
    "masked_scatter": lambda x, y, d: d.like(x, y).masked_scatter(d.mask(x.shape[-1]), x),
    "index_select": along(lambda x, dim, index, spread, source: x.index_select(dim, index)),
    "index_add": along(lambda x, dim, index, spread, source: x.index_add(dim, index, source)),
    "index_fill": along(lambda x, dim, index, spread, source: x.index_fill(dim, index, 1)),
    "gather": along(lambda x, dim, index, spread, source: x.gather(dim, spread)),
    "scatter_add": along(lambda x, dim, index, spread, source: x.scatter_add(dim, spread, source)),
    "segments": segments,
    "bags": bags,
    "packed": packed,
    "sparse": sparse,
    "complex": spectral,
}
WILD["checkpoint"] = checkpointed(WILD)


def programs(steps, longest):
    step = st.tuples(st.sampled_from(sorted(steps)), st.integers(0, 10**6))
    return st.lists(step, min_size=2, max_size=longest)


def wild_losses(x, d):
    terms = (x * d.values(*x.shape)).movedim(d.dim(x), 0)
    rows, count = terms.reshape(len(terms), -1).sum(1), d.randint(1, 4)
    owners = d.index(count, len(rows)) % count
    styles = [
        lambda: rows,
        lambda: rows,
        lambda: rows.new_zeros(count).index_add(0, owners, rows),
        lambda: torch.stack(
            [part.sum() for part in terms.split(d.sizes(len(rows), count).tolist())]
        ),
        lambda: torch.stack([terms[owners == n].sin().sum() for n in range(count)]),
        lambda: torch.stack([terms[n].flatten()[n % 2 :].sum() for n in range(len(terms))]),
    ]
    return d.choice(styles)()[:8]


def assert_agrees(grads, expected, samples=slice(None), tolerance=1e-8):
    """For the chosen samples; the others get a weight of zero."""
    rows = joined(expected, 1)[samples]
    weights = torch.zeros(len(grads), dtype=torch.float64)
    weights[samples] = torch.linspace(1, 2, len(rows), dtype=torch.float64)
    direction = {name: torch.randn_like(value[0]) for name, value in expected.items()}
    found = joined(grads.stack(), 1)[samples], grads.norms()[samples], grads.dot(direction)[samples]
    wanted = rows, rows.norm(dim=1), rows @ joined(direction)
    limits = {"rtol": tolerance, "atol": tolerance * (1 + float(rows.norm()))}
    torch.testing.assert_close(found, wanted, **limits)
    torch.testing.assert_close(joined(grads.sum(weights)), weights[samples] @ rows, **limits)
    if samples == slice(None):
        torch.testing.assert_close(grads.gram(), rows @ rows.T, **limits)
        torch.testing.assert_close(joined(grads.variance()), rows.var(0, False), **limits)


def check_wild(program, seed):
    torch.manual_seed(seed)
    parameters = {}
    d = Draws(seed, parameters)
    made = [linear(d.values(*(d.randint(2, 4) for _ in range(d.randint(2, 3)))), None, d)]
    for name, own_seed in program:
        # Torch refuses a step that does not fit the shapes, and the program goes on without it.
        with suppress(RuntimeError, IndexError, ValueError, AssertionError, ZeroDivisionError):
            x = WILD[name](made[-1], d.choice(made), Draws(own_seed, parameters))
            if x.dim() and 0 < x.numel() <= MOST_VALUES and x.requires_grad:
                made.append(x)
    losses, expected = wild_losses(made[-1], d), None
    with suppress(RuntimeError):
        expected = one_pass_per_loss(losses, parameters)
    assume(expected is not None and joined(expected, 1).isfinite().all())
    if d.random() < 0.3:
        d.choice(made).register_hook(lambda grad: None)
    assert_agrees(eg.per_sample(losses, parameters), expected)


class Records(NamedTuple):
    rows: torch.Tensor  # [rows, 2, WIDTH], in any order
    owners: torch.Tensor
    count: int

    def of(self, rows):
        return self._replace(rows=rows)

    def at(self, index):
        return Records(self.rows[index], self.owners[index], self.count)

    def grouped(self):
        sizes = self.owners.bincount(minlength=self.count)
        return self.at(self.owners.argsort(stable=True)), sizes


def row_by_row(layer):
    return lambda records, _, d: records.of(layer(records.rows, d))


def dense_layer(x, d):
    return F.linear(x, d.weight(WIDTH, WIDTH), d.weight(WIDTH)).tanh()


def changed_rows(x, d):
    x = F.linear(x, d.weight(WIDTH, WIDTH))
    x[:, 0] += x[:, 1].flip(-1)
    return x.transpose(1, 2).relu_().transpose(1, 2)


def filtered(x, d):
    spectrum = torch.fft.rfft(x.double()) * torch.view_as_complex(d.weight(3, 2).double())
    return torch.fft.irfft(spectrum).to(x.dtype)


def pooled_and_spread(records, _, d):
    rows, owners, count = records
    zeros, spread = rows.new_zeros(count, 2, WIDTH), owners[:, None, None].expand_as(rows)
    ordered, sizes = records.grouped()
    totals = [
        lambda: zeros.index_add(0, owners, rows),
        lambda: zeros.scatter_add(0, spread, rows),
        lambda: zeros.index_put((owners,), rows, accumulate=True),
        lambda: torch.segment_reduce(ordered.rows, "sum", lengths=sizes),
        lambda: torch.stack([rows[owners == n].sum(0) for n in range(count)]),
    ]
    total = dense_layer(d.choice(totals)(), d)
    return records.of(rows + d.choice([total[owners], total.gather(0, spread)]))


def one_by_one(records, _, d):
    ordered, sizes = records.grouped()
    ends = sizes.cumsum(0).tolist()
    slices = [ordered.rows[end - size : end] for end, size in zip(ends, sizes, strict=True)]
    pieces = d.choice([slices, ordered.rows.split(sizes.tolist())])
    return ordered.of(torch.cat([dense_layer(piece, d).cumsum(0) for piece in pieces]))


def padded(records, _, d):
    ordered, sizes = records.grouped()
    table = dense_layer(rnn.pad_sequence(ordered.rows.split(sizes.tolist()), batch_first=True), d)
    return ordered.of(table.cumsum(1)[torch.arange(table.shape[1]) < sizes[:, None]])


def experts(records, _, d):
    tokens = records.rows.flatten(0, 1)
    choices, result = d.index(3, len(tokens)) % 3, torch.zeros_like(tokens)
    for expert in range(3):
        (chosen,) = torch.where(choices == expert)
        result.index_add_(0, chosen, tokens[chosen] @ d.weight(3, WIDTH, WIDTH)[expert])
    return records.of(result.view_as(records.rows))


def looked_up(records, _, d):
    ids = d.index(WIDTH, len(records.rows), 2, 3) % WIDTH
    bagged = F.embedding_bag(ids.flatten(0, 1), d.weight(WIDTH, WIDTH)).view_as(records.rows)
    return records.of(records.rows * bagged + F.embedding(ids[..., 0], d.weight(WIDTH, WIDTH)))


def recurrent(records, _, d):
    ordered, sizes = records.grouped()
    pieces = [piece.flatten(0, 1) for piece in ordered.rows.split(sizes.tolist()) if len(piece)]
    sequences = rnn.pack_sequence(pieces, enforce_sorted=False)
    weights = [d.weight(WIDTH, WIDTH) for _ in range(4)]
    start = records.rows.new_zeros(2, len(pieces), WIDTH)
    data, _ = torch.rnn_tanh(*sequences[:2], start, weights, False, 1, 0.0, True, True)
    outputs = rnn.unpack_sequence(sequences._replace(data=data[:, :WIDTH] + data[:, WIDTH:]))
    return ordered.of(torch.cat(outputs).view_as(ordered.rows))


RECORD = {
    "linear": row_by_row(dense_layer),
    "convolution": row_by_row(lambda x, d: F.conv1d(x, d.weight(2, 2, 3), d.weight(2), padding=1)),
    "layer norm": row_by_row(lambda x, d: F.layer_norm(x, [WIDTH], d.weight(WIDTH), eps=0.1)),
    "group norm": row_by_row(lambda x, d: F.group_norm(x, 1, d.weight(2), d.weight(2), 0.1)),
    "scale": row_by_row(lambda x, d: x * d.weight(2, 1) + d.weight(WIDTH)),
    "dropout": row_by_row(lambda x, d: F.dropout(x, 0.2)),
    "in place": row_by_row(changed_rows),
    "complex": row_by_row(filtered),
    "opaque": row_by_row(lambda x, d: Opaque.apply(x, d.weight(WIDTH))),
    "shuffle": lambda records, _, d: records.at(d.values(len(records.rows)).argsort()),
    "mask": lambda records, _, d: records.at(d.mask(len(records.rows)).index_fill(0, FIRST, True)),
    "pool": pooled_and_spread,
    "loop": one_by_one,
    "pad": padded,
    "experts": experts,
    "look up": looked_up,
    "recurrent": recurrent,
}
RECORD["checkpoint"] = checkpointed(RECORD)
FIRST = torch.tensor([0])


def record_losses(program, sizes, parameters, spoil=None, dtype=torch.float64):
    torch.manual_seed(0)
    d, owners = Draws(0, parameters, dtype), torch.repeat_interleave(torch.tensor(sizes))
    x = d.values(len(owners), 2, WIDTH)
    if spoil is not None:
        x[owners == spoil[0], 1, 2] = spoil[1]
    records = Records(x * d.weight(WIDTH), owners, len(sizes))
    for name, seed in program:
        records = RECORD[name](records, None, Draws(seed, parameters, dtype))
    if len(program) % 2:
        records.rows.register_hook(lambda grad: None)
    rows = (records.rows.double() - 1).square().sum((1, 2))
    return rows.new_zeros(len(sizes)).index_add(0, records.owners, rows)


record_sizes = st.lists(st.integers(0, 4), min_size=2, max_size=5).filter(any)
poisons = st.tuples(st.integers(0, 4), st.sampled_from([math.nan, math.inf, 1e200]))


def check_records(program, sizes, poison):
    parameters = {}
    losses = record_losses(program, sizes, parameters)
    expected = one_pass_per_loss(losses, parameters)
    assert_agrees(eg.per_sample(losses, parameters), expected)
    bad = poison[0] % len(sizes)
    losses = record_losses(program, sizes, parameters, (bad, poison[1]))
    others = [n for n in range(len(sizes)) if n != bad]
    with suppress(NotSeparable):  # The one refusal: a probe may meet a NaN that it cannot contain.
        assert_agrees(eg.per_sample(losses, parameters), expected, others)


def check_float16(program, sizes):
    """Losses of about one need no scaling, so autograd's own gradients are the oracle."""
    parameters = {}
    losses = record_losses(program, sizes, parameters, dtype=torch.float16)
    rows = joined(one_pass_per_loss(losses, parameters), 1)
    assume(rows.isfinite().all())
    factors = torch.logspace(-12, 8, len(sizes), dtype=torch.float64)
    found = joined(eg.per_sample(losses * factors, parameters).stack(), 1) / factors[:, None]
    # Where a gradient has cancelled to almost nothing, float16's rounding is all that is left.
    assert ((found - rows).norm(dim=1) <= 2e-2 * rows.norm(dim=1) + 1e-3).all()
