"""Models and losses that mix records are refused before any update. Harmless ones train."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

import eachgrad
from eachgrad import EachgradError, SamplesInteract
from tests.privacy.helpers import assert_state, movement, state_of, trainer_for
from tests.zoo import CASES, MIXING, Case
from tests.zoo.cases import squared_error


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Stateful(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.register_buffer("memory", torch.zeros(()))
        self.gain = nn.Parameter(torch.ones(4))
        self.write = write

    def forward(self, x):
        with torch.no_grad():
            self.write(self, x)
        return x * self.gain


class Cached(nn.Module):
    """Fills a buffer on first use, as rotary position tables do."""

    length = 0

    def forward(self, x):
        if x.shape[1] > self.length:
            self.length = x.shape[1]
            self.register_buffer("table", torch.arange(self.length).cos(), persistent=False)
        return x * self.table


def around(layer, first=False, dropout=0.0):
    layers = [nn.Linear(4, 4), nn.Dropout(dropout), nn.Linear(4, 2)]
    layers.insert(0 if first else 1, layer)
    return Case(nn.Sequential(*layers), (torch.randn(12, 4),), torch.randn(12, 2), squared_error)


def assert_refused(case, message, trainer=None):
    trainer = trainer or trainer_for(case, noise_multiplier=1.0)
    before, epsilon, random_state = state_of(case.model), trainer.epsilon(), torch.get_rng_state()
    with pytest.raises(SamplesInteract, match=message):
        trainer.step()
    assert_state(case.model, before)
    assert trainer.epsilon() == epsilon
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("batch_norm_train", r"2\.running_mean \(BatchNorm2d\).*replace_batch_norm"),
        ("minibatch_stddev", r"layer 2 \(MinibatchStddev\)"),
        ("contrastive_loss", r"mm, at .*mixing\.py:\d+ \(`return -\(first @ second"),
        ("input_batch_mean", r"layer 0 \(SubtractBatchMean\)"),
    ],
)
def test_the_zoo(name, message):
    assert_refused(MIXING[name](), message)


MIXERS = {
    "maximum": lambda x: x / x.abs().max(),
    "position": lambda x: x + torch.arange(len(x))[:, None],
    "size": lambda x: x / len(x),
    "neighbour": lambda x: x + x.roll(1, 0).detach(),
    "large_batches_only": lambda x: x * (torch.arange(len(x)) < 9)[:, None],
    "mixup": lambda x: x + np.random.beta(2, 2) * x[torch.randperm(len(x))],
    "sorted_shuffle": lambda x: x + x[torch.rand(len(x)).argsort(descending=True)],
    "random_partner": lambda x: x + x[torch.randint(len(x), (len(x),))],
}


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("name", MIXERS)
def test_mixing_outside_the_graph(name, dropout):
    assert_refused(around(Apply(MIXERS[name]), first=True, dropout=dropout), r"layer 0 \(Apply\)")


def test_a_maximum_that_all_records_share():
    case = around(Apply(MIXERS["maximum"]), first=True)
    case.inputs[0].clamp_(-1, 1)[:, 0] = 1
    assert_refused(case, "layer 0")


def test_mixing_in_the_backward_pass_alone():
    def scale_gradient(x):
        return x.detach() + (x - x.detach()) * x.detach().std()

    assert_refused(around(Apply(scale_gradient)), r"layer 1 \(Apply\), in std")


@pytest.mark.parametrize("options", [{"affine": False}, {"track_running_stats": False}, {}])
def test_frozen_batch_norm_in_training_mode(options):
    assert_refused(around(nn.BatchNorm1d(4, **options).requires_grad_(False)), "BatchNorm1d")


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("masked", [False, True])
def test_dynamic_padding_must_be_masked(masked, dropout):
    case = around(nn.Tanh(), dropout=dropout)
    sequences = [torch.randn(length, 4) for length in range(1, 13)]

    def batch_losses(padded):
        each, real = case.model(padded).square().sum(2), padded.ne(0).any(2)
        return (each * real).sum(0) / real.sum(0) if masked else each.mean(0)

    trainer = trainer_for(
        case, dataset=sequences, batch_losses=batch_losses, collate_fn=pad_sequence
    )
    if masked:
        assert movement(case.model, trainer.step).any()
    else:
        assert_refused(case, "unmasked padding", trainer)


WRITES = {
    "in_place": lambda layer, x: layer.memory.add_(x.sum()),
    "through_data": lambda layer, x: layer.memory.data.add_(x.sum()),
    "replaced": lambda layer, x: setattr(layer, "memory", x.sum(0)),
    "added": lambda layer, x: layer.register_buffer("memo", x.sum()),
    "parameter": lambda layer, x: layer.gain.data.add_(x.sum()),
}


@pytest.mark.parametrize("micro_batch", [None, 1])
@pytest.mark.parametrize("name", WRITES)
def test_state_that_follows_the_data(name, micro_batch):
    case = around(Stateful(WRITES[name]))
    trainer = trainer_for(case, micro_batch=micro_batch)
    assert_refused(case, r"changes 1\.(memo|gain).*Stateful", trainer)


def test_a_count_of_rows_reveals_the_batch_size():
    assert_refused(around(Stateful(lambda layer, x: layer.memory.add_(len(x)))), r"1\.memory")


def test_stock_layers_that_store_data():
    norm = nn.InstanceNorm1d(2, track_running_stats=True)
    layers = nn.Sequential(nn.Unflatten(1, (2, 2)), norm, nn.Flatten())
    assert_refused(around(layers), "track_running_stats=False")
    table = nn.Sequential(nn.Embedding(12, 2, max_norm=100.0))
    assert_refused(Case(table, (torch.arange(12),), torch.randn(12, 2), squared_error), "max_norm")


def test_a_write_that_the_check_missed_is_caught_and_undone():
    case = around(Stateful(lambda layer, x: None))
    trainer = trainer_for(case, steps=2)
    trainer.step()
    case.model[1].write = WRITES["through_data"]
    assert_refused(case, r"1\.memory", trainer)


def test_state_outside_buffers():
    seen = []

    def remember(x):
        seen.append(x.detach().mean())
        return x + sum(seen)

    assert_refused(around(Apply(remember)), "in mean")


def test_state_outside_tensors():
    seen = []

    def remember(x):
        total = sum(seen)
        seen.append(x.detach()[0, 0].item())
        return x + total

    assert_refused(around(Apply(remember)), "keeps state between batches")


@pytest.mark.parametrize("micro_batch", [None, 1])
def test_state_that_ignores_the_data_advances_once_a_step(micro_batch):
    case = around(Stateful(lambda layer, x: layer.memory.add_(1)))
    trainer_for(case, batch_size=1, steps=10, micro_batch=micro_batch, seed=0).fit(progress=False)
    assert case.model[1].memory == 10


HARMLESS = {
    "dropout": lambda: nn.Dropout(0.5),
    "eval_batch_norm": lambda: nn.BatchNorm1d(4).eval(),
    "cache": Cached,
    "in_place_relu": lambda: nn.ReLU(inplace=True),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "old_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "clamped_weights": lambda: Stateful(lambda layer, x: layer.gain.data.clamp_(max=0.5)),
    "noise": lambda: Apply(lambda x: x + torch.randn_like(x) * torch.rand(len(x), 1)),
    "gumbel": lambda: Apply(F.gumbel_softmax),
    "sampled_feature": lambda: Apply(lambda x: x * x.softmax(1).multinomial(1)),
    "random_slope": lambda: nn.RReLU(),
    "numpy": lambda: Apply(lambda x: x * torch.tensor(np.random.rand(4, len(x))).float().T),
    "python": lambda: Apply(lambda x: torch.stack([row * random.random() for row in x])),
    "own_generator": lambda generator=torch.Generator(): Apply(  # noqa: B008
        lambda x: x + torch.randn(x.shape, generator=generator)
    ),
    "checkpointed_dropout": lambda: Apply(
        lambda x: checkpoint(lambda x: F.dropout(x.T, 0.5).T.tanh(), x, use_reentrant=False)
    ),
    "sequence_first_attention": lambda: nn.Sequential(
        Apply(lambda x: x.view(-1, 2, 2).transpose(0, 1)),
        nn.TransformerEncoderLayer(2, 1, 4, dropout=0.2, norm_first=True),
        Apply(lambda x: x.transpose(0, 1).flatten(1)),
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_layers_train(name):
    case = around(HARMLESS[name]())
    trainer = trainer_for(case, torch.optim.SGD(case.model.parameters(), lr=0.1), steps=2)
    assert movement(case.model, lambda: trainer.fit(progress=False)).any()


def test_autocast_passes_and_does_not_hide_mixing():
    def under_autocast(case):
        def batch_losses(batch):
            with torch.autocast("cpu", torch.bfloat16):
                return squared_error(case.model(batch[0]), batch[1])

        return trainer_for(case, batch_losses=batch_losses)

    case = around(nn.Tanh())
    assert movement(case.model, under_autocast(case).step).any()
    case = around(Apply(lambda x: x - x.mean(0)), first=True)
    assert_refused(case, "layer 0", under_autocast(case))


def test_a_record_whose_gradient_is_mostly_rounding_does_not_stop_the_run():
    case = CASES["encoder_batch_first"]()
    case.inputs[0][0] *= 1e8
    case.targets[0] *= 1e8
    assert movement(case.model, trainer_for(case, seed=0).step).any()


def test_sensitivity_to_the_last_bits_excuses_no_more_than_one_record():
    case = around(Apply(lambda x: (2 * x).floor() - x.mean(0)), first=True)
    case.inputs[0].floor_().add_(0.5)
    assert_refused(case, "layer 0")


def test_micro_batches_of_one_are_independent_by_construction():
    case = around(Apply(MIXERS["maximum"]))
    assert movement(case.model, trainer_for(case, micro_batch=1).step).any()


def test_a_change_of_mode_is_checked():
    case = around(nn.BatchNorm1d(4).eval())
    trainer = trainer_for(case, steps=3)
    trainer.step()
    case.model.train()
    assert_refused(case, "BatchNorm1d", trainer)
    case.model.eval()
    trainer.fit(progress=False)
    assert trainer.steps_taken == 3


@pytest.mark.parametrize("mixer", [lambda x: x - x.mean(0), lambda x: x / x.detach().std()])
def test_a_change_of_graph_is_checked(mixer):
    case = around(Apply(torch.tanh))
    trainer = trainer_for(case, steps=2)
    trainer.step()
    case.model[1].function = mixer
    assert_refused(case, r"layer 1 \(Apply\)", trainer)


def test_records_are_compared_at_doubling_intervals_and_on_request():
    calls = []
    case = around(Apply(lambda x: calls.append(None) or x), first=True)
    trainer, compared = trainer_for(case, steps=17), []
    while trainer.steps_left:
        calls.clear()
        trainer.step()
        compared += [trainer.steps_taken] * (len(calls) > 1)
    assert compared == [1, 2, 4, 8, 16]
    case.model[0].function = MIXERS["maximum"]
    with pytest.raises(SamplesInteract):
        trainer.check()


def test_check_says_what_was_established_and_what_was_only_sampled():
    def guarded(x):
        assert x.isfinite().all()
        return x

    plain, branching = (trainer_for(around(layer)).check() for layer in (nn.Tanh(), Apply(guarded)))
    assert "no record's values reach another record's loss" in plain.established[0]
    assert ["size, order or padding" in fact for fact in plain.sampled] == [True]
    assert "assert x.isfinite().all()" in branching.sampled[1]
    assert str(branching).splitlines()[-1] == f"- {branching.sampled[1]}"


@pytest.mark.parametrize("name", ["through_data", "parameter"])
def test_a_write_is_seen_without_reading_any_value(name):
    """A write of the same values stands for a device, where comparing them would mean waiting."""
    case = around(Stateful(lambda layer, x: WRITES[name](layer, 0 * x)))
    assert_refused(case, r"changes 1\.(memory|gain)")


@torch.library.custom_op("eachgrad_tests::fused_rnn", mutates_args=())
def fused_rnn(x: torch.Tensor, dropout: float) -> torch.Tensor:
    """Draws inside, under the argument's name in cuDNN's and MPS's LSTM."""
    return F.dropout(x.cumsum(1), dropout)


def test_dropout_inside_a_fused_operator_is_accepted():
    fused = (torch.ops.aten._cudnn_rnn, torch.ops.aten._lstm_mps)
    assert all("float dropout," in str(operator.default._schema) for operator in fused)
    case = around(Apply(lambda x: fused_rnn(x, 0.5)), first=True)
    assert movement(case.model, trainer_for(case).step).any()


def test_trainers_in_two_threads_pass_and_leave_the_generators_alone():
    def train(case):
        trainer = trainer_for(case, torch.optim.SGD(case.model.parameters(), lr=0.01), steps=8)
        trainer.fit(progress=False)
        return trainer.steps_taken

    cases = [around(HARMLESS["numpy"](), dropout=0.3) for _ in range(2)]
    torch.manual_seed(1234)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, cases, timeout=120)) == [8, 8]
    assert torch.initial_seed() == 1234


@pytest.mark.parametrize("batch_size", [3, 12])
def test_a_run_in_which_nothing_is_finite_stops_early(batch_size):
    case = around(nn.Tanh())
    case.targets.fill_(torch.nan)
    trainer = trainer_for(case, batch_size=batch_size, steps=1000, noise_multiplier=9.0, seed=0)
    with pytest.raises(EachgradError, match="all NaN or infinite"):
        trainer.fit(progress=False)
    assert trainer.steps_taken <= (0 if batch_size == 12 else 20)


def test_the_checks_read_each_record_a_fixed_number_of_times():
    def rows_run(records):
        model, rows = nn.Linear(4, 1), []
        model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
        data = (torch.randn(records, 4),), torch.randn(records, 1)
        trainer_for(Case(model, *data, squared_error)).step()
        return len(rows), sum(rows)

    (passes, _), (large_passes, large_rows) = rows_run(80), rows_run(8192)
    assert large_passes == passes
    assert large_rows <= 4 * 8192 + 10


def test_a_compiled_model_is_followed_and_still_compiles_afterwards():
    graphs, case = [], around(Apply(lambda x: x / x.abs().max()))
    case.model.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    assert_refused(case, "in max")
    case.model(*case.inputs)
    torch.compiler.reset()
    assert len(graphs) == 1


def test_monais_tensors_give_the_update_of_plain_ones():
    from monai.data import MetaTensor

    def moved(wrap):
        torch.manual_seed(0)
        case = Case(
            nn.Conv2d(1, 2, 3), (torch.randn(4, 1, 5, 5),), torch.randn(4, 2, 3, 3), squared_error
        )
        records = [(wrap(x), wrap(y)) for x, y in zip(case.inputs[0], case.targets, strict=True)]
        return movement(case.model, trainer_for(case, dataset=records).step)

    torch.testing.assert_close(moved(MetaTensor), moved(torch.clone))


def test_the_tuned_group_norm_runs_and_is_followed():
    def losses(mixer):
        norm, seen = eachgrad.nn.GroupNorm(2, 4, activation="silu"), []
        model = nn.Sequential(nn.Conv1d(1, 4, 1), norm, Apply(mixer))
        norm.register_forward_hook(lambda *call: seen.append(type(call[2].grad_fn).__name__))
        data = (torch.randn(4, 1, 20_000),), torch.randn(4, 4, 20_000)
        trainer_for(Case(model, *data, squared_error)).step()
        return seen

    assert losses(torch.tanh)[0] == "TunedGroupNormBackward"
    with pytest.raises(SamplesInteract, match="in mean"):
        losses(lambda x: x + 1e-9 * x.mean(0))
