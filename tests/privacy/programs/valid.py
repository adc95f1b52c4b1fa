"""Programs that give each record the same gradient in any company, and so must be accepted.

They train in float32, and take their dtype from their inputs so that the oracle can widen them.
"""

import copy
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

from tests.privacy.programs import parts
from tests.privacy.programs.parts import (
    CLASSES,
    FEATURES,
    HIDDEN,
    IGNORED,
    MASK,
    PAD,
    RECORDS,
    TEXT,
    VOCAB,
    Net,
    before_the_model,
    classify,
    cross_entropy,
    images,
    in_collation,
    in_the_loss,
    in_the_model,
    labelled,
    masked_mean,
    mlp,
    next_token_losses,
    pad,
    pad_with_lengths,
    sentences,
    sequences,
    token_losses,
    two_layers,
    vectors,
    zeroed,
)
from tests.privacy.programs.program import Program, seeded

EXPERTS = 3
SHORT = (2, 4, 2, 3, 2, 3)  # Lengths for the programs whose steps are slow.


@dataclass(frozen=True)
class Valid:
    builder: Callable[[], Program]
    random: bool = False
    trainer_only: bool = False
    library: bool = False
    bfloat16: bool = False

    def build(self):
        program = seeded(self.builder)
        if self.bfloat16:
            return replace(program, losses=parts.in_bfloat16(program.losses))
        return program


VALID = {}


def valid(**traits):
    def register(builder):
        VALID[builder.__name__] = Valid(builder, **traits)
        return builder

    return register


def library(**traits):
    """Registers a library's model twice: in float32, and under bfloat16 autocast."""

    def register(builder):
        entry = Valid(builder, library=True, **traits)
        VALID[builder.__name__] = entry
        VALID[f"{builder.__name__}_in_bfloat16"] = replace(entry, bfloat16=True)
        return builder

    return register


def pooled_mlp():
    return Net(lambda net, x, mask: masked_mean(net.mlp(x), mask), mlp=mlp())


def convolutional(function):
    """A classifier of 4 × 4 images with ``function(net, features)`` after its convolution."""
    return Net(
        lambda net, x: net.head(function(net, net.conv(x)).tanh().flatten(1)),
        conv=nn.Conv2d(1, 2, 3, padding=1),
        head=nn.Linear(32, CLASSES),
    )


# Collation and padding


@valid()
def plain_classifier():
    return Program(mlp(), vectors(), classify)


@valid()
def plain_classifier_behind_a_zero_head():
    layers = nn.Linear(FEATURES, HIDDEN), nn.LayerNorm(HIDDEN), zeroed(nn.Linear(HIDDEN, CLASSES))
    return Program(nn.Sequential(*layers), vectors(), classify)


@valid()
def masked_padding():
    return Program(pooled_mlp(), sequences(), classify, pad)


@valid()
def collation_sorts_by_length():
    def collate(records):
        return pad(sorted(records, key=lambda record: -len(record[0])))

    return Program(pooled_mlp(), sequences(), classify, collate)


@valid()
def collation_sorts_with_tensors():
    def collate(records):
        x, mask, labels = pad(records)
        order = mask.sum(1).argsort(descending=True)
        return x[order], mask[order], labels[order]

    return Program(pooled_mlp(), sequences(), classify, collate)


@valid()
def collation_pads_to_a_multiple_in_numpy():
    def collate(records):
        width = -(-max(len(x) for x, _ in records) // 4) * 4
        padded = np.zeros((len(records), width, FEATURES), np.float32)
        mask = np.zeros((len(records), width), bool)
        for row, (x, _) in enumerate(records):
            padded[row, : len(x)], mask[row, : len(x)] = x, True
        labels = torch.tensor([label for _, label in records])
        return torch.from_numpy(padded), torch.from_numpy(mask), labels

    dataset = [(x.numpy(), int(label)) for x, label in sequences()]
    return Program(pooled_mlp(), dataset, classify, collate)


@valid()
def collation_pads_lists_into_a_dict():
    def collate(records):
        longest = max(len(record["ids"]) for record in records)
        ids = [record["ids"] + [PAD] * (longest - len(record["ids"])) for record in records]
        return {"ids": torch.tensor(ids), "label": torch.tensor([r["label"] for r in records])}

    def forward(net, ids):
        return masked_mean(net.mlp(net.embedding(ids)), ids != PAD)

    def losses(model, batch):
        return cross_entropy(model(batch["ids"]), batch["label"])

    model = Net(forward, embedding=nn.Embedding(VOCAB, FEATURES, padding_idx=PAD), mlp=mlp())
    dataset = [{"ids": ids.tolist(), "label": int(label)} for ids, label in sentences()]
    return Program(model, dataset, losses, collate)


@valid()
def collation_standardises_each_record():
    return in_collation(lambda x: (x - x.mean(1, keepdim=True)) / x.norm(dim=1, keepdim=True))


@valid()
def bytes_over_their_own_maximum():
    def scale(x):
        return x / x.amax(1, keepdim=True)

    dataset = labelled(torch.randint(1, 256, (RECORDS, FEATURES), dtype=torch.uint8))
    return before_the_model(scale, dataset)


@valid()
def attention_masks_the_padding():
    def forward(net, x, mask):
        return net.head(
            masked_mean(net.encoder(net.first(x), src_key_padding_mask=mask == 0), mask)
        )

    encoder = nn.TransformerEncoderLayer(HIDDEN, 2, 6, dropout=0.0, batch_first=True)
    return Program(two_layers(forward, encoder=encoder), sequences(), classify, pad)


@valid()
def left_padding_with_position_ids():
    def forward(net, ids, mask):
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        return masked_mean(net.mlp(net.words(ids) + net.positions(positions)), mask)

    tables = {"words": nn.Embedding(VOCAB, FEATURES), "positions": nn.Embedding(8, FEATURES)}
    return Program(Net(forward, mlp=mlp(), **tables), sentences(), classify, parts.pad_left)


@valid()
def maximum_over_the_real_positions():
    def forward(net, x, mask):
        return net.head(net.first(x).masked_fill(mask[..., None] == 0, -1e4).amax(1))

    return Program(two_layers(forward), sequences(), classify, pad)


def recurrent(forward, **options):
    lstm = nn.LSTM(FEATURES, HIDDEN, batch_first=True, **options)
    return Net(forward, lstm=lstm, head=nn.Linear(HIDDEN, CLASSES))


@valid()
def lstm_reads_the_last_real_position():
    def forward(net, x, mask):
        return net.head(net.lstm(x)[0][torch.arange(len(x)), mask.sum(1) - 1])

    return Program(recurrent(forward), sequences(), classify, pad)


@valid()
def packed_lstm():
    def forward(net, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        _, (last, _) = net.lstm(packed)
        return net.head(last[0])

    return Program(recurrent(forward), sequences(SHORT), classify, pad_with_lengths)


@valid()
def packed_lstm_after_a_sorting_collator():
    def collate(records):
        return pad(sorted(records, key=lambda record: -len(record[0])))

    def forward(net, x, mask):
        packed = pack_padded_sequence(x, mask.sum(1).clamp(min=1), batch_first=True)
        states, lengths = pad_packed_sequence(net.lstm(packed)[0], batch_first=True)
        return net.head(states.sum(1) / lengths[:, None])

    return Program(recurrent(forward), sequences(SHORT), classify, collate)


@valid()
def list_of_lengths_as_an_argument():
    def forward(net, x, lengths):
        h = net.mlp(x)
        return torch.stack([row[:length].mean(0) for row, length in zip(h, lengths, strict=True)])

    return Program(Net(forward, mlp=mlp()), sequences(), classify, pad_with_lengths)


@valid()
def shortcut_for_a_mask_of_ones():
    def forward(net, x, mask):
        return net.mlp(x).mean(1) if mask.all() else masked_mean(net.mlp(x), mask)

    return Program(Net(forward, mlp=mlp()), sequences(), classify, pad)


def masked_sentences():
    """Token ids and labels, with every third token masked. The longest has 41 tokens."""
    records = []
    for ids, _ in sentences([9, 41, 5, 23, 14, 30]):
        hidden = torch.arange(len(ids)) % 3 == 1
        records.append((ids.masked_fill(hidden, MASK), ids.masked_fill(~hidden, IGNORED)))
    return records


def pad_ids_and_labels(records):
    ids, labels = zip(*records, strict=True)
    return pad_sequence(list(ids), True, PAD), pad_sequence(list(labels), True, IGNORED)


@valid()
def masked_words_over_each_records_own_count():
    def losses(model, batch):
        ids, labels = batch
        return token_losses(model(ids), labels).sum(1) / (labels != IGNORED).sum(1)

    model = nn.Sequential(nn.Embedding(VOCAB, FEATURES), mlp(outputs=VOCAB))
    return Program(model, masked_sentences(), losses, pad_ids_and_labels)


@valid()
def bags_with_offsets():
    def collate(records):
        bags, labels = zip(*records, strict=True)
        offsets = [0, *itertools.accumulate(len(bag) for bag in bags[:-1])]
        return torch.cat(bags), torch.tensor(offsets), torch.stack(labels)

    def forward(net, ids, offsets):
        return net.mlp(net.bag(ids, offsets))

    model = Net(forward, bag=nn.EmbeddingBag(VOCAB, FEATURES), mlp=mlp())
    return Program(model, sentences(), classify, collate)


# Random draws


@valid(random=True)
def noise_and_flips_for_each_record():
    def augment(x):
        flipped = torch.where(torch.rand(len(x), 1) < 0.5, x.flip(1), x)
        return flipped + 0.1 * torch.randn_like(x)

    return before_the_model(augment)


@valid(random=True)
def flip_of_the_whole_batch_on_a_torch_coin():
    return in_collation(lambda x: x.flip(1) if torch.rand(()) < 0.5 else x)


@valid(random=True)
def flip_of_the_whole_batch_on_a_numpy_coin():
    return before_the_model(lambda x: x.flip(1) if np.random.rand() < 0.5 else x)


@valid(random=True)
def gain_for_the_whole_batch_from_random():
    return before_the_model(lambda x: x * random.uniform(0.5, 1.5))


@valid(random=True)
def noise_for_each_record_from_numpy():
    return before_the_model(lambda x: x + torch.from_numpy(np.random.randn(*x.shape)).to(x.dtype))


@valid(random=True)
def collation_crops_and_flips_each_record_with_random():
    def augment(image):
        top, left = random.randrange(3), random.randrange(3)
        crop = image[:, top : top + 4, left : left + 4]
        return crop.flip(2) if random.random() < 0.5 else crop

    def collate(records):
        return default_collate([(augment(image), label) for image, label in records])

    return Program(convolutional(lambda net, h: h), images(6), classify, collate)


@valid(random=True)
def collation_rotates_each_record_with_numpy():
    def collate(records):
        turned = [np.rot90(image.numpy(), np.random.randint(4), (1, 2)) for image, _ in records]
        return torch.from_numpy(np.stack(turned)), torch.stack([label for _, label in records])

    return Program(convolutional(lambda net, h: h), images(), classify, collate)


@valid(random=True)
def random_order_of_each_records_features():
    return in_the_model(lambda h: h.gather(1, torch.rand_like(h).argsort(1)))


@valid(random=True)
def dropout():
    return in_the_model(lambda h: F.dropout(h, 0.3))


@valid(random=True)
def dropout_between_lstm_layers():
    def forward(net, x, mask):
        return net.head(masked_mean(net.lstm(x)[0], mask))

    return Program(recurrent(forward, num_layers=2, dropout=0.1), sequences(), classify, pad)


def residual(forward):
    blocks = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(2))
    return Program(two_layers(forward, blocks=blocks), vectors(), classify)


@valid(random=True)
def stochastic_depth():
    def forward(net, x):
        h = net.first(x)
        for block in net.blocks:
            h = h + block(h).tanh() * h.new_empty(len(h), 1).bernoulli_(0.7) / 0.7
        return net.head(h)

    return residual(forward)


@valid(random=True)
def layer_drop():
    def forward(net, x):
        h = net.first(x)
        for block in net.blocks:
            if torch.rand([]) >= 0.4:
                h = h + block(h).tanh()
        return net.head(h)

    return residual(forward)


@valid(random=True)
def diffusion_timesteps():
    def losses(model, batch):
        x, _ = batch
        time, noise = torch.randint(10, (len(x),)), torch.randn_like(x)
        signal = torch.linspace(0.95, 0.05, 10)[time, None]
        noisy = signal.sqrt() * x + (1 - signal).sqrt() * noise
        weights = (signal / (1 - signal)).clamp(max=5)
        return (weights * (model(noisy, time) - noise).square()).mean(1)

    model = Net(
        lambda net, x, time: net.mlp(x + net.times(time)),
        times=nn.Embedding(10, FEATURES),
        mlp=mlp(outputs=FEATURES),
    )
    return Program(model, vectors(), losses)


@valid(random=True)
def variational_autoencoder():
    def forward(net, x):
        mean, log_variance = net.encoder(x).chunk(2, 1)
        code = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        return net.decoder(code), mean, log_variance

    def losses(model, batch):
        decoded, mean, log_variance = model(batch[0])
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
        return (decoded - batch[0]).square().sum(1) + divergence

    return Program(
        Net(forward, encoder=mlp(outputs=4), decoder=mlp(2, FEATURES)), vectors(), losses
    )


# Mixtures of experts


def mixture(route):
    """Three tokens for each record, each sent to experts by ``route(experts, tokens, gates)``."""

    def forward(net, x):
        tokens = net.first(x).flatten(0, 1)
        routed = route(net.experts, tokens, net.router(tokens).softmax(1))
        return net.head(routed.unflatten(0, (len(x), 3)).tanh().mean(1))

    experts = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(EXPERTS))
    model = two_layers(forward, experts=experts, router=nn.Linear(HIDDEN, EXPERTS, bias=False))
    return Program(model, labelled(2 * torch.randn(RECORDS, 3, FEATURES)), classify)


@valid()
def experts_dense():
    def route(experts, tokens, gates):
        return torch.einsum("te,eth->th", gates, torch.stack([each(tokens) for each in experts]))

    return mixture(route)


@valid()
def experts_by_boolean_mask():
    def route(experts, tokens, gates):
        weights, chosen = gates.max(1)
        routed = torch.zeros_like(tokens)
        for number, expert in enumerate(experts):
            mine = chosen == number
            routed[mine] = expert(tokens[mine])
        return routed * weights[:, None]

    return mixture(route)


@valid()
def experts_skipped_when_no_token_chose_them():
    def route(experts, tokens, gates):
        weights, chosen = gates.max(1)
        routed = torch.zeros_like(tokens)
        for number, expert in enumerate(experts):
            mine = chosen == number
            if mine.any():
                routed[mine] = expert(tokens[mine])
        return routed * weights[:, None]

    return mixture(route)


@valid()
def experts_by_where_and_index_add():
    def route(experts, tokens, gates):
        weights, chosen = gates.topk(2)
        routed = torch.zeros_like(tokens)
        for number, expert in enumerate(experts):
            rows, ranks = torch.where(chosen == number)
            routed.index_add_(0, rows, expert(tokens[rows]) * weights[rows, ranks, None])
        return routed

    return mixture(route)


@valid()
def experts_by_sorting():
    def route(experts, tokens, gates):
        weights, chosen = gates.max(1)
        order = chosen.argsort(stable=True)
        groups = tokens[order].split(chosen.bincount(minlength=EXPERTS).tolist())
        outputs = torch.cat([expert(group) for expert, group in zip(experts, groups, strict=True)])
        return outputs[order.argsort()] * weights[:, None]

    return mixture(route)


# Graphs


def collate_graphs(records):
    nodes, edges, labels = zip(*records, strict=True)
    sizes = [len(x) for x in nodes]
    starts = itertools.accumulate(sizes[:-1], initial=0)
    edges = [pairs + start for pairs, start in zip(edges, starts, strict=True)]
    owner = torch.arange(len(records)).repeat_interleave(torch.tensor(sizes))
    return torch.cat(nodes), torch.cat(edges), owner, torch.stack(labels)


def graph_program(forward):
    def losses(model, batch):
        nodes, edges, owner, labels = batch
        return cross_entropy(model(nodes, edges.T, owner, len(labels)), labels)

    return Program(two_layers(forward), parts.graphs(), losses, collate_graphs)


@valid()
def graph_convolution():
    def forward(net, x, edge_index, owner, count):
        source, target = edge_index
        h = net.first(x)
        h = h.index_add(0, target, h[source]).tanh()
        totals = h.new_zeros(count, HIDDEN).index_add(0, owner, h)
        return net.head(totals / owner.bincount(minlength=count)[:, None])

    return graph_program(forward)


@valid()
def graph_with_gated_edges_and_scatter_pooling():
    def forward(net, x, edge_index, owner, count):
        source, target = edge_index
        h = net.first(x)
        gates = (h[source] * h[target]).sum(1, keepdim=True).sigmoid()
        h = h.scatter_add(0, target[:, None].expand(-1, HIDDEN), gates * h[source])
        index = owner[:, None].expand(-1, HIDDEN)
        pooled = h.new_zeros(count, HIDDEN).scatter_reduce(0, index, h, "mean", include_self=False)
        return net.head(pooled)

    return graph_program(forward)


# Python around the tensors


@valid()
def loop_over_records_in_the_model():
    model = Net(lambda net, x: torch.stack([net.mlp(row) for row in x]), mlp=mlp())
    return Program(model, vectors(), classify)


@valid()
def loop_over_records_in_the_loss():
    def one_by_one(logits, labels):
        rows = range(len(labels))
        return torch.stack([F.cross_entropy(logits[n : n + 1], labels[n : n + 1]) for n in rows])

    return replace(in_the_loss(one_by_one), rand_on_empty=True)


@valid()
def branch_on_each_record():
    return in_the_model(lambda h: torch.stack([row if row.sum() > 0 else -2 * row for row in h]))


@valid()
def item_of_each_record():
    return in_the_model(lambda h: torch.stack([row / (1 + row.norm().item()) for row in h]))


@valid()
def assertions_on_the_batch():
    def forward(net, x):
        assert x.shape[1:] == (FEATURES,)
        assert not x.isinf().any()
        if (x.abs() > 1e30).any():
            raise ValueError("The inputs are out of range.")
        return net.mlp(x)

    return Program(Net(forward, mlp=mlp()), vectors(), classify)


@valid()
def logging_in_the_model():
    log = []

    def logged(h):
        log.append(h.mean().item())
        return h

    return in_the_model(logged)


@valid()
def logging_after_the_loss():
    log = []

    def logged(logits, labels):
        each = cross_entropy(logits, labels)
        log.append((each.mean().item(), (logits.argmax(1) == labels).sum().item()))
        return each

    return in_the_loss(logged)


@valid()
def statistics_that_the_loss_never_reads():
    def forward(net, x):
        h = net.first(x)
        return {"logits": net.head(h.tanh()), "mean_activation": h.detach().mean()}

    def losses(model, batch):
        return cross_entropy(model(batch[0])["logits"], batch[1])

    return Program(two_layers(forward), vectors(), losses)


# Operations and layers


@valid()
def one_hot_with_label_smoothing():
    def smoothed(logits, labels):
        targets = 0.9 * F.one_hot(labels, CLASSES) + 0.1 / CLASSES
        return -(targets * logits.log_softmax(1)).sum(1)

    return in_the_loss(smoothed)


@valid()
def focal_loss_with_fixed_class_weights():
    def focal(logits, labels):
        each = cross_entropy(logits, labels)
        return torch.tensor([0.25, 0.75])[labels] * (1 - (-each).exp()).square() * each

    return in_the_loss(focal)


@valid()
def einsum_attention_with_the_batch_second():
    def forward(net, x):
        h = net.first(x.transpose(0, 1))
        weights = torch.einsum("snh,tnh->nst", h, h).softmax(2)
        return net.head(torch.einsum("nst,tnh->nh", weights, h))

    return Program(two_layers(forward), labelled(torch.randn(RECORDS, 3, FEATURES)), classify)


@valid()
def fourier_filter():
    def forward(net, x):
        return net.mlp(torch.fft.irfft(torch.fft.rfft(x) * net.gains, FEATURES))

    model = Net(forward, gains=nn.Parameter(torch.tensor([0.7, 1.3])), mlp=mlp())
    return Program(model, vectors(), classify)


@valid()
def complex_records():
    return before_the_model(
        lambda z: (z * z[:, :1].sgn().conj()).real, vectors(dtype=torch.complex64)
    )


@valid()
def spatial_transformer():
    def warp(net, h):
        theta = torch.eye(2, 3) + 0.2 * net.locate(h.mean((2, 3))).tanh().view(-1, 2, 3)
        grid = F.affine_grid(theta, h.shape, align_corners=False)
        return F.grid_sample(h, grid, align_corners=False)

    model = convolutional(warp)
    model.locate = nn.Linear(2, 6)
    return Program(model, images(), classify)


@valid()
def batch_norm_in_eval_mode():
    model = convolutional(lambda net, h: net.norm(h))
    model.norm = nn.BatchNorm2d(2).eval()
    return Program(model, images(), classify)


@valid()
def instance_norm():
    # It runs as a batch norm over a view that folds the batch into the channels.
    model = convolutional(lambda net, h: net.norm(h))
    model.norm = nn.InstanceNorm2d(2, affine=True)
    return Program(model, images(), classify)


@valid()
def activation_checkpointing():
    def forward(net, x):
        return net.head(checkpoint(lambda x: net.first(x).tanh(), x, use_reentrant=False))

    return Program(two_layers(forward), vectors(), classify)


@valid()
def spectral_norm():
    model = mlp()
    nn.utils.parametrizations.spectral_norm(model[0])
    for _ in range(100):  # Once the power iteration has converged, all steps share one oracle.
        model(torch.zeros(FEATURES))
    return Program(model, vectors(), classify)


@valid()
def function_that_reverses_the_gradient():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            return h.clone()

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    return in_the_model(Reversed.apply)


@valid()
def nearest_entry_of_a_codebook():
    def forward(net, x):
        h = net.first(x)
        codes = net.codebook[(h[:, None] - net.codebook).square().sum(2).argmin(1)]
        return net.head(h + codes)

    model = two_layers(forward, codebook=nn.Parameter(torch.randn(RECORDS, HIDDEN) / 2))
    return Program(model, vectors(), classify)


@valid()
def two_views_stacked_along_the_batch():
    def forward(net, x):
        left, right = net.mlp(torch.cat([x, x.flip(1)])).unflatten(0, (2, len(x)))
        return left + right

    return Program(Net(forward, mlp=mlp()), vectors(), classify)


# The drop-in needs one call of the model, and parameters that are reached only through it.


@valid(trainer_only=True)
def two_calls_of_the_model():
    def losses(model, batch):
        x, labels = batch
        logits = model(x)
        return cross_entropy(logits, labels) + (logits - model(x.flip(1))).square().sum(1)

    return Program(mlp(), vectors(), losses)


@valid(trainer_only=True)
def weight_penalty_in_the_loss():
    def losses(model, batch):
        return classify(model, batch) + 0.1 * model[0].weight.square().sum()

    return Program(mlp(), vectors(), losses)


@valid(trainer_only=True)
def one_row_for_each_token():
    def losses(model, batch):
        nodes, _, owner, labels = batch
        each = cross_entropy(model(nodes), labels[owner])
        return each.new_zeros(len(labels)).index_add(0, owner, each)

    return Program(mlp(), parts.graphs(), losses, collate_graphs)


@valid(trainer_only=True)
def each_record_through_numpy_before_the_model():
    def scale(x):
        values = x.numpy()
        return torch.from_numpy(values / np.abs(values).max(1, keepdims=True))

    return before_the_model(scale)


# Libraries


def predict_next_tokens(model, batch):
    ids, mask, _ = batch
    return next_token_losses(model(input_ids=ids, attention_mask=mask).logits, ids, mask)


@library()
def gpt2():
    return Program(parts.gpt2(), sentences(), predict_next_tokens, pad)


@valid(library=True)
def gpt2_padded_on_the_left_with_position_ids():
    def losses(model, batch):
        ids, mask, _ = batch
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = model(ids, attention_mask=mask, position_ids=positions).logits
        return next_token_losses(logits, ids, mask)

    return Program(parts.gpt2(), sentences(), losses, parts.pad_left)


@valid(library=True)
def bert_with_fixed_masked_words():
    def losses(model, batch):
        ids, labels = batch
        logits = model(ids, attention_mask=ids != PAD).logits
        return token_losses(logits, labels).sum(1) / (labels != IGNORED).sum(1)

    return Program(parts.bert_for_masked_words(), masked_sentences(), losses, pad_ids_and_labels)


@library(random=True)
def bert_with_the_masking_collator():
    def losses(model, batch):
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return masked_mean(token_losses(logits, batch["labels"]), batch["labels"] != IGNORED)

    model = parts.bert_for_masked_words(dropout=0.1)
    return Program(model, parts.token_lists(), losses, parts.masking_collator())


@library()
def llama_with_lora():
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    llama = LlamaForCausalLM(LlamaConfig(num_key_value_heads=1, use_cache=False, **TEXT))
    lora = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return Program(get_peft_model(llama, lora), sentences(), predict_next_tokens, pad)


@library()
def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    def losses(model, batch):
        ids, mask, _ = batch
        outputs = model(ids, attention_mask=mask, decoder_input_ids=ids, use_cache=False)
        return next_token_losses(outputs.logits, ids, mask)

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=VOCAB, dropout_rate=0.0, feed_forward_proj="gated-gelu", **sizes)
    return Program(T5ForConditionalGeneration(config), sentences(), losses, pad)


@library()
def vit():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {name: TEXT[name] for name in TEXT if name.endswith(("_layers", "_heads", "_range"))}
    config = ViTConfig(
        image_size=4, patch_size=2, num_channels=1, hidden_size=8, intermediate_size=12, **sizes
    )
    return Program(
        ViTForImageClassification(config),
        images(),
        lambda model, batch: cross_entropy(model(batch[0]).logits, batch[1]),
    )


@library()
def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(
        num_key_value_heads=1,
        num_local_experts=EXPERTS,
        num_experts_per_tok=2,
        use_cache=False,
        experts_implementation="eager",
        **TEXT,
    )
    return Program(MixtralForCausalLM(config), sentences(SHORT), predict_next_tokens, pad)


def segmentation(model, size=8):
    from monai.losses import DiceLoss

    dice = DiceLoss(to_onehot_y=True, softmax=True, reduction="none")
    scans = torch.randn(RECORDS, 1, size, size)
    return Program(
        model,
        [(scan, (scan > 0.3).long()) for scan in scans],
        lambda model, batch: dice(model(batch[0]), batch[1]).flatten(1).mean(1),
    )


@library()
def monai_unet():
    from monai.networks.nets import UNet

    return segmentation(UNet(2, 1, CLASSES, channels=(2, 4), strides=(2,), num_res_units=1))


@library()
def monai_segresnet():
    from monai.networks.nets import SegResNet

    blocks = {"blocks_down": (1, 1), "blocks_up": (1,)}
    return segmentation(SegResNet(2, 4, 1, CLASSES, norm=("group", {"num_groups": 2}), **blocks))


@library()
def monai_dynunet():
    from monai.networks.nets import DynUNet

    # With its usual leaky ReLU, bfloat16 rounds some values across the kink, away from the oracle.
    options = {"filters": [4, 4, 4], "act_name": "gelu"}
    return segmentation(DynUNet(2, 1, CLASSES, [3, 3, 3], [1, 2, 1], [2, 1], **options))


@library()
def diffusers_unet():
    from diffusers import UNet2DModel

    def losses(model, batch):
        noisy, time, noise = batch
        return (model(noisy, time).sample - noise).square().flatten(1).mean(1)

    unet = UNet2DModel(
        in_channels=1,
        out_channels=1,
        block_out_channels=(4,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
    )
    noisy, noise = torch.randn(2, RECORDS, 1, 4, 4)
    return Program(unet, list(zip(noisy, torch.arange(RECORDS), noise, strict=True)), losses)


@valid(trainer_only=True)  # It fails on an empty batch, in plain PyTorch too.
def connectionist_temporal_classification():
    def losses(model, batch):
        x, mask, labels = batch
        scores, targets = (
            model(x).log_softmax(2).transpose(0, 1),
            (labels[:, None] + 1).repeat(1, 2),
        )
        return F.ctc_loss(scores, targets, mask.sum(1), 1 + labels * 0, reduction="none")

    return Program(parts.mlp(outputs=3), parts.sequences(), losses, parts.pad)


@valid()
def margin_loss():
    return in_the_loss(lambda logits, labels: F.multi_margin_loss(logits, labels, reduction="none"))


@valid()
def labels_picked_with_a_range():
    return in_the_loss(lambda logits, labels: -logits.log_softmax(1)[range(len(labels)), labels])


@valid()
def loss_under_vmap():
    return replace(in_the_loss(torch.vmap(F.cross_entropy)), rand_on_empty=True)


@valid()
def inputs_wrapped_anew():
    return before_the_model(lambda x: copy.deepcopy(x).as_subclass(torch.Tensor))
