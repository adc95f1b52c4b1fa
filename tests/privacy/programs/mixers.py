"""Programs in which one record changes the others' gradients, so that ε would not hold.

Each builder holds its own mixing operation, so a test can tell whether an error names its line.
"""

import inspect
import itertools
import random
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

from tests.privacy.programs import parts
from tests.privacy.programs.parts import (
    CLASSES,
    FEATURES,
    HIDDEN,
    IGNORED,
    RECORDS,
    VOCAB,
    Net,
    before_the_model,
    classify,
    cross_entropy,
    in_collation,
    in_the_loss,
    in_the_model,
    labelled,
    masked_mean,
    mlp,
    pad,
    sentences,
    sequences,
    token_losses,
    two_layers,
    vectors,
    zeroed,
)
from tests.privacy.programs.program import Program, seeded

MANY = 64  # So that a check of a few records is unlikely to meet the rare one.
COIN_TOSSES = 40  # A fair coin fails to come up in this many once in 10^12 runs.


@dataclass(frozen=True)
class Mixer:
    builder: Callable[[], Program]
    steps: int  # It must be refused within this many steps.
    flows: bool  # A tensor operation carries one record's value to another, so it has a line.

    def build(self):
        return seeded(self.builder)

    def lines(self):
        source, first = inspect.getsourcelines(self.builder)
        return range(first, first + len(source))


MIXERS = {}


def mixer(*, flows, steps=1):
    def register(builder):
        MIXERS[builder.__name__] = Mixer(builder, steps, flows)
        return builder

    return register


def pixels(brightest):
    """All the records but one share their maximum."""
    x = torch.randint(0, 10, (MANY, FEATURES), dtype=torch.uint8)
    x[:, 0] = 10
    x[41, 0] = brightest
    return labelled(x)


def with_an_outlier():
    x = torch.randn(MANY, FEATURES)
    x[41] = 1000.0
    return labelled(x)


def as_lists(dataset):
    return [(x.tolist(), int(label)) for x, label in dataset]


def as_arrays(dataset):
    return [(x.numpy(), int(label)) for x, label in dataset]


def in_float64(program):
    return replace(program, model=program.model.double(), dataset=vectors(dtype=torch.float64))


# In collation


@mixer(flows=True)
def collation_standardises():
    return in_collation(lambda x: (x - x.mean(0)) / (x.std(0, correction=0) + 1))


@mixer(flows=True)
def collation_scales_to_the_unit_interval():
    return in_collation(lambda x: (x - x.min()) / (x.max() - x.min()))


@mixer(flows=True)
def collation_fills_gaps_with_the_mean():
    dataset = vectors(MANY)
    dataset[41][0][1] = torch.nan
    return in_collation(lambda x: torch.where(x.isnan(), x.nanmean(0).nan_to_num(), x), dataset)


@mixer(flows=True)
def collation_pastes_from_a_neighbour():
    def cutmix(x):
        x[:, :1] = x.roll(1, 0)[:, :1]
        return x

    return in_collation(cutmix)


@mixer(flows=True)
def collation_subtracts_the_first_record():
    def collate(records):
        baseline = records[0][0]
        return default_collate([(x - baseline / 2, label) for x, label in records])

    return Program(mlp(), vectors(), classify, collate)


@mixer(flows=False)
def collation_sorts_inputs_but_not_labels():
    def collate(records):
        x, mask, _ = pad(sorted(records, key=lambda record: -len(record[0])))
        return x, mask, torch.stack([label for _, label in records])

    model = Net(lambda net, x, mask: masked_mean(net.mlp(x), mask), mlp=mlp())
    return Program(model, sequences(), classify, collate)


@mixer(flows=False)
def collation_centres_in_numpy():
    def collate(records):
        x, labels = map(np.stack, zip(*records, strict=True))
        return torch.from_numpy(x - x.mean(0) / 2), torch.from_numpy(labels)

    return Program(mlp(), as_arrays(vectors()), classify, collate)


@mixer(flows=False)
def collation_clips_to_numpy_percentiles():
    def collate(records):
        x, labels = map(np.stack, zip(*records, strict=True))
        return torch.tensor(x.clip(*np.percentile(x, [10, 90]))).float(), torch.tensor(labels)

    return Program(mlp(), as_arrays(vectors()), classify, collate)


@mixer(flows=False)
def collation_centres_in_plain_python():
    def collate(records):
        rows, labels = zip(*records, strict=True)
        mean = statistics.fmean(itertools.chain(*rows))
        return torch.tensor([[v - mean for v in row] for row in rows]), torch.tensor(labels)

    return Program(mlp(), as_lists(vectors()), classify, collate)


@mixer(flows=False)
def collation_balances_classes_with_a_counter():
    def collate(records):
        rows, labels = zip(*records, strict=True)
        counts = Counter(labels)
        weights = [len(labels) / counts[label] for label in labels]
        return torch.tensor(rows), torch.tensor(labels), torch.tensor(weights)

    def losses(model, batch):
        x, labels, weights = batch
        return weights * cross_entropy(model(x), labels)

    return Program(mlp(), as_lists(vectors()), losses, collate)


@mixer(flows=False)
def collation_builds_a_vocabulary_of_the_batch():
    def collate(records):
        words = sorted({word for text, _ in records for word in text.split()})
        ids = [[words.index(word) for word in text.split()] for text, _ in records]
        return torch.tensor(ids), torch.stack([label for _, label in records])

    texts = ["mild cough", "no fever", "acute pain", "sore throat", "dry skin", "low pulse"]
    model = nn.Sequential(nn.EmbeddingBag(2 * len(texts), FEATURES), mlp())
    return Program(model, labelled(texts), classify, collate)


@mixer(flows=False)
def collation_truncates_to_the_shortest():
    def collate(records):
        shortest = min(len(x) for x, _ in records)
        return default_collate([(x[:shortest], label) for x, label in records])

    return Program(
        Net(lambda net, x: net.mlp(x).mean(1), mlp=mlp()), sequences(), classify, collate
    )


@mixer(flows=False)
def collation_packs_records_into_shared_rows():
    def collate(records):
        stream = torch.cat([x for x, _ in records])
        rows = stream[: 2 * len(records)].unflatten(0, (-1, 2))
        return rows, torch.stack([label for _, label in records])

    return Program(
        Net(lambda net, x: net.mlp(x).mean(1), mlp=mlp()), sequences(), classify, collate
    )


@mixer(flows=False)
def collation_forgets_to_offset_the_edges():
    def collate(records):
        nodes, edges, labels = zip(*records, strict=True)
        owner = torch.cat([torch.full((len(x),), n) for n, x in enumerate(nodes)])
        return torch.cat(nodes), torch.cat(edges), owner, len(records), torch.stack(labels)

    def forward(net, x, edges, owner, count):
        h = net.first(x)
        h = h.index_add(0, edges[:, 1], h[edges[:, 0]]).tanh()
        return net.head(h.new_zeros(count, HIDDEN).index_add(0, owner, h))

    return Program(two_layers(forward), parts.graphs(), classify, collate)


# Before the model


@mixer(flows=True)
def bytes_over_their_maximum():
    return before_the_model(lambda x: x / x.max(), pixels(brightest=255))


@mixer(flows=True)
def bytes_over_a_maximum_that_all_share():
    return before_the_model(lambda x: x / x.max(), pixels(brightest=10))


@mixer(flows=True)
def mixup():
    def losses(model, batch):
        x, labels = batch
        share, partner = float(np.random.beta(2, 2)), torch.randperm(len(x))
        logits = model(share * x + (1 - share) * x[partner])
        own, other = cross_entropy(logits, labels), cross_entropy(logits, labels[partner])
        return share * own + (1 - share) * other

    return Program(mlp(), vectors(), losses)


@mixer(flows=True)
def noise_scaled_by_the_spread_of_the_batch():
    return before_the_model(lambda x: x + 0.1 * x.std() * torch.randn_like(x))


@mixer(flows=True)
def ranks_within_the_batch():
    return before_the_model(lambda x: x + x.argsort(0).argsort(0))


@mixer(flows=True)
def integer_ids_renumbered_by_unique():
    def losses(model, batch):
        ids, labels = batch
        return cross_entropy(model(ids.unique(return_inverse=True)[1]), labels)

    model = nn.Sequential(nn.EmbeddingBag(50, FEATURES), mlp())
    return Program(model, labelled(torch.randint(50, (RECORDS, 2))), losses)


@mixer(flows=True)
def boolean_columns_dropped_if_any_record_lacks_them():
    def losses(model, batch):
        x, present, labels = batch
        return cross_entropy(model(x * present.all(0)), labels)

    present = torch.ones(MANY, FEATURES, dtype=torch.bool)
    present[41, 0] = False
    dataset = [(x, row, label) for (x, label), row in zip(vectors(MANY), present, strict=True)]
    return Program(mlp(), dataset, losses)


@mixer(flows=True)
def complex_records_share_a_phase_reference():
    return before_the_model(
        lambda z: (z * z.sum(0).sgn().conj()).real, vectors(dtype=torch.complex64)
    )


@mixer(flows=True)
def fourier_filter_over_every_dimension():
    return before_the_model(lambda x: torch.fft.ifftn(torch.fft.fftn(x).sgn()).real)


@mixer(flows=True)
def rescaling_that_no_record_here_sets_off():
    return before_the_model(lambda x: x / (x.abs().max() / 100).clamp(min=1))


@mixer(flows=False)
def maximum_read_with_item():
    return before_the_model(lambda x: x / x.abs().max().item())


@mixer(flows=False)
def maximum_put_in_a_list_after_an_integer():
    return before_the_model(lambda x: x / torch.tensor([100, x.max()]).max(), with_an_outlier())


@mixer(flows=False)
def maximum_given_to_the_old_constructor():
    return before_the_model(lambda x: x / torch.Tensor([100, x.max()]).max(), with_an_outlier())


@mixer(flows=False)
def median_taken_in_numpy():
    return before_the_model(lambda x: x - torch.from_numpy(np.median(x.numpy(), axis=0)) / 2)


@mixer(flows=False)
def branch_that_guesses_the_range_of_the_inputs():
    return before_the_model(lambda x: x / 255 if x.max() > 100 else x, with_an_outlier())


# In the model


@mixer(flows=True)
def maximum_beside_a_list_of_lengths():
    def forward(net, x, lengths):
        h = net.mlp(x / x.abs().max())
        return torch.stack([row[:length].mean(0) for row, length in zip(h, lengths, strict=True)])

    return Program(Net(forward, mlp=mlp()), sequences(), classify, parts.pad_with_lengths)


@mixer(flows=True)
def functional_batch_norm():
    def forward(net, x):
        return net.head(F.batch_norm(net.conv(x), None, None, training=True).flatten(1).tanh())

    model = Net(forward, conv=nn.Conv2d(1, 2, 3), head=nn.Linear(8, CLASSES))
    return Program(model, parts.images(), classify)


@mixer(flows=True)
def softmax_over_the_wrong_dimension():
    return in_the_model(lambda h: h * h.softmax(0))


@mixer(flows=True)
def normalisation_over_the_wrong_dimension():
    return in_the_model(lambda h: h + F.normalize(h, dim=0))


@mixer(flows=True)
def layer_norm_over_the_whole_shape():
    return in_the_model(lambda h: F.layer_norm(h, h.shape))


@mixer(flows=False)  # The records meet only in the layer that follows.
def reshape_in_place_of_a_transpose():
    return in_the_model(lambda h: h.reshape(HIDDEN, -1).T)


@mixer(flows=True)
def attention_without_batch_first():
    def forward(net, x):
        h = net.first(x)
        return net.head(net.attention(h, h, h)[0].mean(1))

    model = two_layers(forward, attention=nn.MultiheadAttention(HIDDEN, 2))
    return Program(model, labelled(torch.randn(RECORDS, 5, FEATURES)), classify)


@mixer(flows=True)
def recurrence_without_batch_first():
    def forward(net, x):
        return net.head(net.gru(x)[0][:, -1])

    model = Net(forward, gru=nn.GRU(FEATURES, HIDDEN), head=nn.Linear(HIDDEN, CLASSES))
    return Program(model, labelled(torch.randn(RECORDS, 5, FEATURES)), classify)


@mixer(flows=True)
def quantisation_with_one_scale_for_the_batch():
    def quantise(h):
        scale = h.detach().abs().max() / 7
        return h + ((h / scale).round() * scale - h).detach()

    return in_the_model(quantise)


@mixer(flows=True)
def nearest_neighbour_in_the_batch():
    def forward(h):
        with torch.no_grad():
            nearest = torch.cdist(h, h).fill_diagonal_(torch.inf).argmin(1)
        return h + h.detach()[nearest]

    return in_the_model(forward)


@mixer(flows=True)
def write_through_a_view_of_another_row():
    def forward(h):
        h[1:, 0] += h.detach()[:-1, 1].clone()
        return h

    return in_the_model(forward)


@mixer(flows=True)
def mean_inside_a_checkpoint():
    return in_the_model(lambda h: checkpoint(lambda h: h - h.mean(0) / 2, h, use_reentrant=False))


@mixer(flows=True)
def experts_with_a_capacity():
    def forward(net, x):
        h = net.first(x)
        chosen = F.one_hot(h.argmax(1) % 2, 2)
        admitted = chosen * (chosen.cumsum(0) <= 2)
        outputs = torch.stack([expert(h) for expert in net.experts], 1)
        return net.head(h + (admitted[..., None] * outputs).sum(1))

    experts = nn.ModuleList(mlp(HIDDEN, HIDDEN) for _ in range(2))
    return Program(two_layers(forward, experts=experts), vectors(), classify)


@mixer(flows=False)
def expert_capacity_that_only_a_large_batch_fills():
    def forward(net, x):
        h = net.first(x)
        rows = (x[:, 0] > 0).nonzero()[:16, 0]
        return net.head(h.index_add(0, rows, net.expert(h[rows])))

    return Program(two_layers(forward, expert=mlp(HIDDEN, HIDDEN)), vectors(MANY), classify)


@mixer(flows=True)
def experts_that_choose_their_records():
    def forward(net, x):
        h = net.first(x)
        rows = h[:, 0].topk(min(2, len(h))).indices
        return net.head(h.index_add(0, rows, net.expert(h[rows])))

    return Program(two_layers(forward, expert=mlp(HIDDEN, HIDDEN)), vectors(), classify)


@mixer(flows=False)
def scale_read_with_item():
    return in_the_model(lambda h: h / h.abs().max().item())


@mixer(flows=False)
def mean_taken_through_tolist():
    return in_the_model(lambda h: h - statistics.fmean(h[:, 0].tolist()))


@mixer(flows=False)
def spread_taken_through_numpy():
    return in_the_model(lambda h: h / float(h.detach().numpy().std()))


@mixer(flows=False)
def maximum_of_items_read_one_record_at_a_time():
    return in_the_model(lambda h: h / max(row.norm().item() for row in h))


@mixer(flows=False)
def overflow_guard_that_no_record_here_sets_off():
    return in_the_model(lambda h: h / 100 if (h.abs() > 100).any() else h)


@mixer(flows=False)
def whole_batch_zeroed_on_a_nan():
    return in_the_model(lambda h: h if h.isfinite().all() else torch.zeros_like(h))


@mixer(flows=False)
def iteration_until_every_record_converges():
    def shrink(h):
        for _ in range(8):
            if (h.abs() < 0.3).all():
                break
            h = h * 0.7
        return h

    return in_the_model(shrink)


@mixer(flows=False)
def count_taken_from_the_shape_of_a_selection():
    return in_the_model(lambda h: h / (1 + len(h[h > 0])))


# Too small for a tolerance


@mixer(flows=True)
def billionth_of_the_mean_in_the_model():
    return in_float64(in_the_model(lambda h: h + 1e-9 * h.mean(0)))


@mixer(flows=True)
def billionth_of_a_neighbour_in_collation():
    return in_float64(in_collation(lambda x: x + 1e-9 * x.roll(1, 0)))


@mixer(flows=True)
def billionth_of_the_total_in_the_loss():
    return in_float64(
        in_the_loss(lambda logits, y: cross_entropy(logits, y) * (1 + 1e-9 * logits.detach().sum()))
    )


@mixer(flows=True)
def mean_subtracted_in_bfloat16():
    program = in_the_model(lambda h: h - h.mean(0), vectors(MANY))
    return replace(program, losses=parts.in_bfloat16(program.losses))


@mixer(flows=True)
def hundredth_of_the_mean_in_bfloat16():
    program = before_the_model(lambda x: x - 0.01 * x.bfloat16().mean(0))
    return replace(program, losses=parts.in_bfloat16(program.losses))


# Hidden by the first weights


def zero_head():
    norm = nn.LayerNorm(HIDDEN, eps=1e-12, elementwise_affine=False)
    return nn.Sequential(norm, zeroed(nn.Linear(HIDDEN, CLASSES)))


@mixer(flows=True)
def maximum_behind_a_zero_head():
    def forward(net, x):
        return net.head(net.first(x / x.abs().max()))

    model = Net(forward, first=nn.Linear(FEATURES, HIDDEN), head=zero_head())
    return Program(model, vectors(), classify)


@mixer(flows=False)
def unmasked_padding_behind_a_zero_head():
    def forward(net, x, mask):
        return net.head(net.first(x).mean(1))

    model = Net(forward, first=nn.Linear(FEATURES, HIDDEN), head=zero_head())
    return Program(model, sequences(), classify, pad)


@mixer(flows=False)
def unmasked_attention_behind_a_small_layer_scale():
    def forward(net, x, mask):
        h = net.first(x)
        return net.head(masked_mean(h + net.scale * net.attention(h, h, h)[0], mask))

    model = two_layers(
        forward,
        attention=nn.MultiheadAttention(HIDDEN, 2, batch_first=True),
        scale=nn.Parameter(torch.full((HIDDEN,), 1e-6)),
    )
    return Program(model, sequences(), classify, pad)


@mixer(flows=True)
def mean_behind_two_zero_weights():
    # No gradient at all depends on the mean until noise has moved one of the two.
    def forward(net, x):
        h = net.first(x)
        return net.head(h + net.gate * net.context(h.mean(0)))

    context, gate = zeroed(nn.Linear(HIDDEN, HIDDEN)), nn.Parameter(torch.zeros(()))
    return Program(two_layers(forward, context=context, gate=gate), vectors(), classify)


# In the backward pass alone


@mixer(flows=True)
def function_whose_backward_centres_the_gradient():
    class Centred(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            return h.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient - gradient.mean(0) / 2

    return in_the_model(Centred.apply)


@mixer(flows=True)
def function_whose_backward_uses_a_saved_statistic():
    class Damped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits):
            ctx.save_for_backward(logits)
            return logits.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient / ctx.saved_tensors[0].abs().max()

    return in_the_loss(lambda logits, labels: cross_entropy(Damped.apply(logits), labels))


# In the loss


@mixer(flows=True)
def masked_words_over_the_count_of_the_batch():
    def losses(model, batch):
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        each = token_losses(logits, batch["labels"])
        return each.sum(1) * len(each) / (batch["labels"] != IGNORED).sum()

    model = parts.bert_for_masked_words()
    return Program(model, parts.token_lists(), losses, parts.masking_collator())


@mixer(flows=True)
def diffusion_weights_over_their_mean():
    def losses(model, batch):
        x, _ = batch
        time, noise = torch.randint(1, 100, (len(x), 1)) / 100, torch.randn_like(x)
        errors = (model((1 - time) * x + time * noise) - noise).square().mean(1)
        weights = 1 / time[:, 0]
        return errors * weights / weights.mean()

    return Program(mlp(outputs=FEATURES), vectors(), losses)


@mixer(flows=True)
def contrast_with_the_other_records():
    def losses(model, batch):
        x, _ = batch
        left, right = model(torch.stack([x, x.flip(1)], 1)).unbind(1)
        return cross_entropy(left @ right.T, torch.arange(len(x)))

    return Program(mlp(), vectors(), losses)


@mixer(flows=True)
def hardest_half_of_the_losses():
    def hardest(logits, labels):
        each = cross_entropy(logits, labels)
        kept = each.topk((len(each) + 1) // 2).indices
        return each * torch.zeros_like(each).index_fill(0, kept, 1.0)

    return in_the_loss(hardest)


@mixer(flows=True)
def losses_above_the_median():
    def above(logits, labels):
        each = cross_entropy(logits, labels)
        return each * (each >= each.median())

    return in_the_loss(above)


@mixer(flows=True)
def class_weights_counted_in_the_batch():
    return in_the_loss(lambda logits, y: cross_entropy(logits, y) / y.bincount()[y])


@mixer(flows=True)
def root_of_the_mean_squared_error():
    def root(outputs, targets):
        return F.mse_loss(outputs[:, 0], targets.to(outputs.dtype)).sqrt().expand(len(targets))

    return in_the_loss(root)


@mixer(flows=True)
def advantage_over_the_mean_reward():
    def reinforce(logits, actions):
        rewards = 1.0 + actions
        return (rewards - rewards.mean() / 2) * cross_entropy(logits, actions)

    return in_the_loss(reinforce)


@mixer(flows=True)
def dice_over_the_whole_batch():
    def dice(logits, labels):
        predicted, true = logits.softmax(1), F.one_hot(labels, CLASSES)
        return 1 - 2 * (predicted * true).sum(1) / (predicted.square() + true).sum()

    return in_the_loss(dice)


@mixer(flows=True)
def survival_over_the_risk_set():
    return in_the_loss(lambda risks, _: risks[:, 0].logcumsumexp(0) - risks[:, 0] / 2)


@mixer(flows=True)
def targets_broadcast_against_a_column():
    return in_the_loss(lambda outputs, targets: (outputs[:, :1] - targets).square().mean(1))


@mixer(flows=True)
def load_balancing_term():
    def balanced(logits, labels):
        gates = logits.softmax(1)
        return cross_entropy(logits, labels) + 0.01 * gates @ gates.detach().mean(0)

    return in_the_loss(balanced)


@mixer(flows=False)
def losses_over_their_mean_read_with_item():
    def rescaled(logits, labels):
        each = cross_entropy(logits, labels)
        return each / each.mean().item()

    return in_the_loss(rescaled)


# The batch's size, order and padding


@mixer(flows=False)
def batch_size_in_the_model():
    return in_the_model(lambda h: h / len(h) ** 0.5)


@mixer(flows=False)
def batch_size_in_collation():
    return in_collation(lambda x: x / len(x))


@mixer(flows=False)
def batch_size_in_the_loss():
    return in_the_loss(lambda logits, labels: cross_entropy(logits, labels) / len(labels))


@mixer(flows=False)
def positional_encoding_along_the_batch():
    return in_the_model(lambda h: h + torch.arange(len(h)).sin()[:, None])


@mixer(flows=False)
def only_the_first_rows_are_scaled():
    return in_the_model(lambda h: torch.cat([2 * h[:32], h[32:]]), vectors(MANY))


@mixer(flows=False)
def position_in_collation():
    def collate(records):
        return default_collate([(-x if n % 2 else x, y) for n, (x, y) in enumerate(records)])

    return Program(mlp(), vectors(), classify, collate)


@mixer(flows=False)
def lstm_reads_the_last_padded_position():
    def forward(net, x, mask):
        return net.head(net.lstm(x)[0][:, -1])

    lstm = nn.LSTM(FEATURES, HIDDEN, batch_first=True)
    model = Net(forward, lstm=lstm, head=nn.Linear(HIDDEN, CLASSES))
    return Program(model, sequences(), classify, pad)


@mixer(flows=False)
def backward_recurrence_starts_in_the_padding():
    def forward(net, x, mask):
        return net.head(masked_mean(net.gru(x)[0], mask))

    gru = nn.GRU(FEATURES, HIDDEN // 2, batch_first=True, bidirectional=True)
    model = Net(forward, gru=gru, head=nn.Linear(HIDDEN, CLASSES))
    return Program(model, sequences(), classify, pad)


@mixer(flows=False)
def padding_that_only_one_long_record_causes():
    model = Net(lambda net, x, mask: net.mlp(x).mean(1), mlp=mlp())
    dataset = labelled(torch.randn(30 if n == 41 else 4, FEATURES) for n in range(MANY))
    return Program(model, dataset, classify, pad)


@mixer(flows=False)
def masked_losses_averaged_over_the_padded_length():
    def losses(model, batch):
        ids, mask, _ = batch
        return (token_losses(model(ids), ids) * mask).mean(1)

    model = nn.Sequential(nn.Embedding(VOCAB, FEATURES), mlp(outputs=VOCAB))
    return Program(model, sentences(), losses, pad)


@mixer(flows=False)
def gpt2_padded_on_the_left_without_position_ids():
    def losses(model, batch):
        ids, mask, _ = batch
        return parts.next_token_losses(model(ids, attention_mask=mask).logits, ids, mask)

    return Program(parts.gpt2(), sentences(), losses, parts.pad_left)


@mixer(flows=False)
def gpt2_loss_averaged_over_padding():
    def losses(model, batch):
        ids, mask, _ = batch
        return token_losses(model(ids, attention_mask=mask).logits[:, :-1], ids[:, 1:]).mean(1)

    return Program(parts.gpt2(), sentences(), losses, pad)


@mixer(flows=False)
def bert_states_averaged_over_padding():
    def forward(net, ids, mask):
        return net.head(net.bert(ids, attention_mask=mask).last_hidden_state.mean(1))

    model = Net(forward, bert=parts.bert_for_masked_words().bert, head=nn.Linear(8, CLASSES))
    return Program(model, sentences(), classify, pad)


@mixer(flows=False)
def bert_padded_on_the_left():
    def losses(model, batch):
        ids, mask, _ = batch
        return masked_mean(token_losses(model(ids, attention_mask=mask).logits, ids), mask)

    return Program(parts.bert_for_masked_words(), sentences(), losses, parts.pad_left)


# On some steps only. Blending leaves a lone record as it is, so the oracle holds on any step.


@mixer(flows=True, steps=COIN_TOSSES)
def blend_on_a_numpy_coin():
    return before_the_model(lambda x: 0.6 * x + 0.4 * x.flip(0) if np.random.rand() < 0.5 else x)


@mixer(flows=True, steps=COIN_TOSSES)
def blend_on_a_python_coin_in_collation():
    return in_collation(lambda x: 0.6 * x + 0.4 * x.roll(1, 0) if random.random() < 0.5 else x)


@mixer(flows=True, steps=COIN_TOSSES)
def blend_on_a_torch_coin_in_the_model():
    return in_the_model(lambda h: 0.6 * h + 0.4 * h.mean(0) if torch.rand(()) < 0.5 else h)


@mixer(flows=False, steps=COIN_TOSSES)
def blend_with_a_shift_that_may_be_zero():
    # Both outcomes run the same operations.
    return in_the_model(lambda h: 0.6 * h + 0.4 * h.roll(random.randrange(2), 0))


@mixer(flows=True, steps=5)
def blend_on_every_fifth_call():
    calls = itertools.count(1)
    return before_the_model(lambda x: x if next(calls) % 5 else 0.6 * x + 0.4 * x.flip(0))


@mixer(flows=True, steps=7)
def blend_after_a_warm_up_counted_in_a_buffer():
    def forward(net, x):
        net.calls += 1
        return net.mlp(0.6 * x + 0.4 * x.flip(0) if net.calls >= 7 else x)

    model = Net(forward, mlp=mlp(), calls=nn.Buffer(torch.tensor(0)))
    return Program(model, vectors(), classify)


@mixer(flows=True, steps=6)
def blend_that_a_schedule_switches_on():
    # It is outside the graph, and starts on a step that is not a power of two.
    def forward(net, x):
        return net.mlp(0.6 * x + 0.4 * x.flip(0) if net.blends else x)

    def schedule(net, steps_taken):
        net.blends = steps_taken >= 5

    return Program(Net(forward, mlp=mlp(), blends=False), vectors(), classify, after_step=schedule)


# From earlier steps


@mixer(flows=False, steps=2)
def memory_bank_in_a_buffer():
    def forward(net, x):
        h = net.first(x)
        logits = net.head(h + net.bank.clone())
        net.bank.copy_(h.detach()[-1])
        return logits

    return Program(two_layers(forward, bank=nn.Buffer(torch.zeros(HIDDEN))), vectors(), classify)


@mixer(flows=False, steps=2)
def hidden_state_kept_in_an_attribute():
    def forward(net, x):
        h = (net.first(x) + net.carried).tanh()
        net.carried = h.detach()[-1]
        return net.head(h)

    return Program(two_layers(forward, carried=0.0), vectors(), classify)


@mixer(flows=False, steps=2)
def queue_of_negatives_in_the_loss():
    queue = []

    def contrast(logits, labels):
        each = cross_entropy(logits, labels)
        if queue:
            each = each + (logits @ queue.pop().T).logsumexp(1)
        queue.append(logits.detach())
        return each

    return in_the_loss(contrast)


@mixer(flows=False, steps=2)
def running_mean_kept_as_a_python_float():
    def forward(net, x):
        centred = x - net.level
        net.level = 0.5 * net.level + 0.5 * x.mean().item()
        return net.mlp(centred)

    return Program(Net(forward, mlp=mlp(), level=0.0), vectors(), classify)


@mixer(flows=False, steps=2)
def collation_blends_with_the_previous_batch():
    previous = []

    def blend(x):
        blended = 0.6 * x + 0.4 * previous.pop()[0] if previous else x
        previous.append(x)
        return blended

    return in_collation(blend)


@mixer(flows=False)
def unmasked_padding_after_word_dropout_in_python():
    def collate(records):
        kept = [[w if random.random() > 0.2 else 0 for w in x.tolist()] for x, _ in records]
        return pad([(torch.tensor(x), label) for x, (_, label) in zip(kept, records, strict=True)])

    words = nn.Embedding(VOCAB, FEATURES)
    model = Net(lambda net, x, mask: net.mlp(net.words(x).mean(1)), words=words, mlp=mlp())
    return Program(model, sentences(), classify, collate)


@mixer(flows=False)
def batch_size_after_numpy_noise_in_collation():
    program = in_collation(lambda x: x + torch.from_numpy(np.random.rand(*x.shape)).float())
    return replace(program, losses=lambda model, batch: classify(model, batch) * len(batch[0]))


@mixer(flows=True)
def running_maximum_kept_as_a_python_float():
    def forward(net, x):
        net.peak = max(net.peak, x.abs().max().item())
        return net.mlp(x / net.peak)

    return Program(Net(forward, mlp=mlp(), peak=0.0), vectors(), classify)


@mixer(flows=False)
def running_maximum_in_numpy_collation():
    peak = [0.0]

    def scale(x):
        peak[0] = max(peak[0], np.abs(x.numpy()).max())
        return x / peak[0]

    return in_collation(scale)


@mixer(flows=True)
def sparse_inputs_with_a_faint_batch_mean():
    def forward(net, x):
        dense = x.to_dense()
        return net.mlp(dense - 1e-9 * dense.mean(0))

    collate = in_collation(torch.Tensor.to_sparse).collate_fn
    return Program(Net(forward, mlp=mlp()), vectors(), classify, collate)


@mixer(flows=True)
def numpy_rescales_the_tensors_own_memory():
    def rescale(x):
        shared = x.numpy()
        shared /= max(1, np.abs(shared).max() / 100)
        return x

    return before_the_model(rescale)


@mixer(flows=False, steps=COIN_TOSSES)
def mixup_in_numpy_on_some_steps():
    def forward(net, x):
        values = x.numpy()
        if np.random.rand() < 0.5:
            values = (values + np.roll(values, 1, 0)) / 2
        return net.mlp(torch.from_numpy(values))

    return Program(Net(forward, mlp=mlp()), vectors(), classify)


@mixer(flows=False)
def a_little_unmasked_padding_with_bfloat16_weights():
    def forward(net, x, mask):
        return net.mlp((x * mask[..., None]).bfloat16().mean(1)).float()

    model = Net(forward, mlp=mlp().bfloat16())
    return Program(model, sequences([100, 100, 100, 103]), classify, pad)


@mixer(flows=False)
def longest_length_taken_from_a_list():
    def losses(model, batch):
        x, lengths, labels = batch
        return cross_entropy(model(x.sum(1) / max(lengths)), labels)

    return Program(mlp(), sequences(), losses, parts.pad_with_lengths)


@mixer(flows=False)
def batch_kept_in_the_extra_state():
    class Keeping(Net):
        def get_extra_state(self):
            return vars(self).get("last")

    def forward(net, x):
        net.last = x.detach()
        return net.mlp(x)

    return Program(Keeping(forward, mlp=mlp()), vectors(), classify)
