"""The compiled step gives the eager update, or says why it runs eagerly."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import eachgrad as eg
from eachgrad.privacy.tracing import programs
from tests.privacy.compiling import drop_in, gradients, small, tracer_of, twins
from tests.privacy.helpers import clipped, gradient_rows, small_case, trainer_for, weights
from tests.privacy.real_models import MODELS
from tests.zoo import CASES, RAGGED, trainable

pytestmark = pytest.mark.usefixtures("without_inductor")

EAGER = {
    "spectral_normed_eval": "looking at values",
    "custom_function": "ScaledSine has a backward pass in Python",
    "embedding_bag": "values that the model computed are read",
    "mixture_of_experts": "a shape depends on values",
    "patients_slices": "values of an index",
    "graph_network": "values that the model computed are read",
    "masked_tokens": "a shape depends on values",
    "uneven_bags": "values that the model computed are read",
    "packed_lstm": "a shape depends on values",
    "loop_over_records": "values of an index",
}


@pytest.fixture(autouse=True)
def mostly_without_comparisons(request):
    if "mixing" not in request.node.name and "drop_in" not in request.node.name:
        request.getfixturevalue("without_comparisons")


def squares(output, y):
    return (output - y).square().flatten(1).sum(1)


def plain(model, x, y):
    return squares(model(x), y)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES | RAGGED)
def test_the_zoo_agrees_with_one_record_at_a_time(name, said):
    case = (CASES | RAGGED)[name]()
    rows = gradient_rows(case)
    bound = rows.norm(dim=1).median().item()
    optimizer = torch.optim.SGD(trainable(case.model).values(), lr=0)
    trainer = trainer_for(case, optimizer, steps=4, max_norm=bound, compile=True)
    expected = clipped(rows, bound).mean(0)
    for found in gradients(trainer, case.model, 4):
        assert (found - expected).norm() <= case.tolerance * expected.norm()
    (message,) = said()
    assert EAGER.get(name, "compiling") in message
    assert (tracer_of(trainer).compiled_passes > 0) == (name not in EAGER)


@pytest.mark.parametrize("build", MODELS)
def test_real_models_are_compiled(build, said):
    tracer = twins(*build(), tolerance=1e-4)
    assert tracer.compiled_passes >= 2, said()


OPTIONS = {
    "per layer": {"clipping": "per_layer"},
    "bounds by name": {
        "clipping": "per_layer",
        "max_norm": {"0.weight": 0.1, "0.bias": 0.2, "3.weight": 0.3, "3.bias": 0.4},
    },
    "automatic": {"clipping": "automatic"},
    "adaptive": {"clipping": "adaptive"},
    "masks": {"sparsity": 0.6, "mask_every": 1},
    "views": {"views": 2},
    "micro-batches": {"micro_batch": 5},
    "whitening": {"whiten": [[torch.randn(9, 3).double(), torch.randn(9, 2).double()]]},
    "people": {"user_ids": [0, 0, 0, 0, 0, 1, 1, 2, 2, 3, 4, 4], "batch_size": 5, "micro_batch": 4},
    "noise": {"noise_multiplier": 1.0},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_compiles_with_dropout(name):
    tracer = twins(*small(dropout=0.3), plain, steps=7, **OPTIONS[name])
    assert tracer.compiled_passes >= 3


def test_autocast():
    def losses(model, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return squares(model(x).float(), y)

    model, (x, y) = small()
    assert twins(model.float(), (x.float(), y.float()), losses, tolerance=1e-5).compiled_passes == 3


@pytest.mark.parametrize(
    "dropout", [lambda h: F.dropout(h, 0.4), lambda h: torch.native_dropout(h, 0.4, True)[0]]
)
def test_a_checkpoint_draws_the_same_masks_in_its_second_run(dropout):
    def losses(model, x, y):
        def block(x):
            h = dropout(model[1](model[0](x * (x > -1))))
            return model[3](dropout(h) + 0.1 * torch.randn(h.shape, dtype=h.dtype)).tanh()

        return squares(checkpoint(block, x, use_reentrant=False), y)

    assert twins(*small(), losses).compiled_passes == 3


def test_a_draw_from_computed_values_is_compiled_and_fresh():
    def losses(model, x, y):
        h = model[0](x)
        return squares(model[3](F.dropout(h * torch.bernoulli(h.detach().sigmoid()), 0.2)), y)

    assert twins(*small(), losses).compiled_passes == 3


def test_sizes_and_lengths_share_one_compilation():
    def losses(model, x, lengths):
        x = x[:, : int(lengths.max())]
        present = torch.arange(x.shape[1]) < lengths[:, None]
        return (model(x).square().sum(2) * present).sum(1)

    data = torch.randn(60, 6, 3).double(), torch.randint(2, 7, (60,)).clamp(max=4)
    data[1][:6] = 5
    tracer = twins(small()[0], data, losses, steps=40, batch_size=8)
    assert tracer.programs.compilations <= 2
    assert tracer.compiled_passes >= 15


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(3, 2).double(), 0
        self.register_buffer("steps", torch.zeros((), dtype=torch.float64))


def _by_counter(model, x, y):
    model.calls += 1
    return squares(model.layer(x), y) * (1 + model.calls // 5)


def _by_buffer(model, x, y):
    model.steps += 1
    return squares(model.layer(x) * model.steps, y)


def _by_branch(model, x, y):
    h = model.layer(x)
    return squares(h.tanh() if random.random() < 0.5 else h.sin(), y)


def _written_into_zeros(model, x, y):
    out = torch.zeros(len(x), 2, dtype=x.dtype)
    out[:, 1] = model.layer(x)[:, 0]
    out += model.layer(x).tanh_()
    return squares(out, y)


def _sometimes_without_grad(model, x, y):
    h = model.layer(x)
    with torch.set_grad_enabled(random.random() < 0.5):
        other = h.tanh()
    return squares(h + other, y)


def _changed_beside_a_detached_alias(model, x, y):
    h = model.layer(x) * 2
    alias = h.detach().unsqueeze_(1)
    return squares(h.add_(1) * alias[:, 0].detach(), y)


def _sometimes_detached(model, x, y):
    h = model.layer(x)
    return squares(h * (h.detach() if random.random() < 0.5 else h), y)


def _sometimes_printed(model, x, y):
    h = model.layer(x)
    assert random.random() < 0.7 or "nan" not in str(h)
    return squares(h, y)


def _by_numpy(model, x, y):
    return squares(model.layer(x) + torch.from_numpy(np.random.rand(2)), y)


def _by_a_number_in_a_checkpoint(model, x, y):
    model.calls += 1
    scale = 1.0 + model.calls // 7

    def block(x):
        return (model.layer(x * scale) / torch.tensor(scale + 1)).tanh()

    return squares(checkpoint(block, x, use_reentrant=False), y)


def _by_an_array_that_is_filled_twice(model, x, y):
    h, array = model.layer(x), np.zeros(2)
    for _ in range(2):
        array[:] = np.random.rand(2) if random.random() < 0.3 or not array.any() else array
        h = (h + torch.from_numpy(array)).tanh()
    return squares(h, y)


def _sometimes_into_a_buffer(model, x, y):
    model.calls += 1
    size = model.layer.bias.sum().detach()
    model.steps = size if model.calls > 9 else model.steps
    return squares(model.layer(x) * size + model.steps, y)


@pytest.mark.parametrize(
    "losses",
    [
        _by_a_number_in_a_checkpoint,
        _by_an_array_that_is_filled_twice,
        _sometimes_into_a_buffer,
        _by_counter,
        _by_buffer,
        _by_branch,
        _by_numpy,
        _written_into_zeros,
        _sometimes_without_grad,
        _changed_beside_a_detached_alias,
        _sometimes_detached,
        _sometimes_printed,
    ],
)
def test_python_runs_in_every_pass_so_nothing_is_frozen(losses):
    assert twins(Counting(), small()[1], losses, steps=14).compiled_passes >= 3


def _set_weight(model, step):
    model.weight = 0.1 if step < 4 else 0.01


@pytest.mark.parametrize(
    "change",
    [
        lambda model, step: model.train(step < 4),
        lambda model, step: model[0].requires_grad_(step < 4),
        lambda model, step: setattr(model[2], "p", 0.5 if step < 4 else 0.1),
        _set_weight,
    ],
)
def test_a_change_between_steps_is_noticed(change):
    def losses(model, x, y):
        return plain(model, x, y) * getattr(model, "weight", 1.0)

    assert twins(*small(dropout=0.5), losses, steps=8, between=change).compiled_passes == 4


@settings(max_examples=10)
@given(st.lists(st.integers(0, 3), min_size=8, max_size=8), st.integers(0, 4))
def test_any_order_of_programs_that_part_at_any_depth(choices, depth):
    functions = [torch.tanh, torch.sin, torch.detach, lambda h: h[:, [1, 0, 2, 3, 5, 4]]]

    def losses(model, x, y):
        h = first = model[0](x)
        for level in range(5):
            h = functions[model.choice if level == depth else 0](h).mul(1.5).unsqueeze_(0)[0]
        return squares(model[3](h + first), y)

    def choose(model, step):
        model.choice = choices[step]

    twins(*small(), losses, steps=8, between=choose)


def _number_from_python(model, x, y):
    return plain(model, x, y) * random.random()


def _branch_on_a_value(model, x, y):
    h = model(x)
    assert h.isfinite().all()
    return squares(h, y)


def _computed_in_a_list(model, x, y):
    return squares(model(x) * torch.tensor([1, model[0].bias.sum().detach()]), y)


def _checked_by_torch(model, x, y):
    factor = torch.linalg.cholesky(model[3].weight @ model[3].weight.T + torch.eye(2))
    return squares(model(x) @ factor, y)


def _kept(model, x, y):
    h = model(x)
    vars(model)["last"] = h.detach()
    return squares(h, y)


def _hooked(model, x, y):
    h = model(x)
    h.register_hook(lambda grad: None)
    return squares(h, y)


@pytest.mark.parametrize(
    ("losses", "reason"),
    [
        (_number_from_python, "a number changes from one pass to the next (mul, at"),
        (_branch_on_a_value, "Python reads a value that the model computed"),
        (_computed_in_a_list, "values that the model computed are read"),
        (_checked_by_torch, "torch checks a value"),
        (_kept, "is kept after the pass"),
        (_hooked, "registers a hook"),
    ],
)
def test_what_cannot_be_traced_runs_eagerly_and_says_why_once(losses, reason, said):
    assert twins(*small(), losses, steps=12).compiled_passes == 0
    (message,) = said()
    assert reason in message


@pytest.mark.parametrize(
    "scale_unseen",
    [
        lambda h, factor: h.detach().mul_(factor),
        lambda h, factor: h.data[:, :2].mul_(factor),
        torch.no_grad()(lambda h, factor: h.mul_(factor)),
        lambda h, factor: torch.no_grad()(lambda: h[:])().detach().mul_(factor),
    ],
)
def test_a_write_that_autograd_does_not_follow_runs_eagerly(scale_unseen, said):
    def losses(model, x, y):
        h = model(x) + 0
        for factor in (2, 3):
            scale_unseen(h, factor) if factor == model.unseen else h.mul_(factor)
        return squares(h, y)

    def swap(model, step):
        model.unseen = 2 if step < 4 else 3

    assert twins(*small(), losses, steps=6, between=swap, max_norm=1e3).compiled_passes == 0
    (message,) = said()
    assert "changed in place under no_grad, detach() or .data (mul_, at" in message


def test_a_tensor_that_is_kept_only_now_and_then_has_its_values():
    kept = []

    def losses(model, x, y):
        h = model(x)
        each = squares(h, y)
        kept.extend([h] if model.keeps else [])
        kept.append(each.detach())
        return each

    tracer = twins(*small(), losses, between=lambda model, step: setattr(model, "keeps", step == 4))
    assert tracer.compiled_passes == 3
    half = len(kept) // 2
    torch.testing.assert_close(kept[half:], kept[:half])


def test_a_fused_lstm_stays_eager(said):
    def losses(model, x):
        return model(x)[0].square().sum((1, 2))

    twins(nn.LSTM(3, 4, batch_first=True), (torch.randn(6, 5, 3),), losses, tolerance=1e-6)
    assert "recurrent" in said()[0] or not torch.backends.mkldnn.is_available()


def test_a_read_by_another_thread_raises_and_spends_nothing():
    case = small_case()

    def losses(batch):
        size = case.model[0].weight.sum().detach()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(size.abs).result()
        return plain(case.model, *batch)

    trainer = trainer_for(case, batch_losses=losses, steps=3, compile=True)
    gradients(trainer, case.model, 2)
    with pytest.raises(RuntimeError, match="read by another thread"):
        trainer.step()
    assert trainer.steps_taken == 2


def train_with_the_trainer():
    twins(*small(), lambda model, x, y: plain(model, x, y).log1p(), steps=6)


def train_with_the_drop_in():
    drop_in(WAYS["wrapped"](small()[0]), lambda model, x, y: F.mse_loss(model(x), y))


@pytest.mark.parametrize("train", [train_with_the_trainer, train_with_the_drop_in])
def test_a_profiler_gets_the_shapes_of_compiled_passes(train, capfd, said):
    with torch.profiler.profile(record_shapes=True) as profiler:
        train()
        torch.ones(17, 19).cumsum(0)
    assert "RecordFunction" not in capfd.readouterr().err
    assert all("compiling" in message for message in said())
    shapes = {event.name: event.input_shapes for event in profiler.events()}
    assert shapes["aten::cumsum"][0] == [17, 19]


def test_the_drop_in_refuses_a_hook_that_comes_after_the_models_call():
    model, seen, calls = small()[0], [], []
    model[1].register_forward_hook(lambda module, x, h: seen.append(h))

    def loss_of(model, x, y):
        seen.clear()
        calls.append(loss := F.mse_loss(model(x), y))
        if len(calls) > 13:
            seen[0].register_hook(lambda grad: 2 * grad)
        return loss

    with pytest.raises(eg.EachgradError, match="gradient hook changes"):
        drop_in(WAYS["wrapped"](model), loss_of)
    assert len(calls) == 14


def test_a_record_that_is_not_finite_adds_nothing():
    model, (x, y) = small()

    def spoil(model, step):
        x[3] = torch.nan if step == 3 else 1.0

    assert twins(model, (x, y), plain, between=spoil).compiled_passes == 2


def test_a_tied_weight_whose_uses_begin_to_cancel_is_mended():
    def losses(model, ids):
        hidden = model(ids)
        logits = F.linear(torch.ones_like(hidden), model.weight)
        return hidden.sum((1, 2)) - model.share * logits.gather(2, ids[..., None]).sum((1, 2))

    def set_share(model, step):
        model.share = torch.tensor(0.1 if step < 4 else 0.999)

    data = (torch.randint(50, (6, 2)),)
    tracer = twins(nn.Embedding(50, 9).double(), data, losses, between=set_share, max_norm=1e-4)
    assert tracer.compiled_passes == 2


@pytest.mark.parametrize("bad", [-1, 2])
def test_a_bad_label_raises_torchs_error(bad):
    case = small_case()
    case.targets, case.losses = torch.zeros(12).long(), nn.CrossEntropyLoss(reduction="none")
    trainer = trainer_for(case, steps=5, compile=True)
    gradients(trainer, case.model, 3)
    case.targets[5], before = bad, weights(case.model)
    with pytest.raises(IndexError, match="out of bounds"):
        trainer.step()
    assert (tracer_of(trainer).compiled_passes, trainer.steps_taken) == (1, 3)
    assert torch.equal(weights(case.model), before)


def test_mixing_by_an_index_is_refused_in_a_pass_that_is_compiled():
    case, order = small_case(), torch.arange(12)

    def losses(batch):
        x, y = batch
        return squares(case.model(x + x[order[: len(x)] % len(x)]), y)

    trainer = trainer_for(case, batch_losses=losses, steps=9, compile=True)
    gradients(trainer, case.model, 5)
    order[0] = 1
    with pytest.raises(eg.SamplesInteract):
        trainer.step()
    assert (tracer_of(trainer).compiled_passes, trainer.steps_taken) == (3, 5)


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        (lambda module: lambda *inputs: 1 / 0, "could not be compiled (ZeroDivisionError"),
        (
            lambda module: lambda *inputs: [x * 1.001 for x in module(*inputs)],
            "differs from the eager one",
        ),
    ],
)
def test_a_compiler_that_fails_or_is_wrong_changes_nothing(compiler, reason, monkeypatch, said):
    monkeypatch.setattr(programs, "compiled", lambda module, replays: compiler(module))
    assert twins(*small(), plain).compiled_passes == 0
    assert reason in said()[1]
    assert len(said()) == 2


def _in_parts(model):
    model[0] = torch.compile(model[0], backend="aot_eager")
    return model


WAYS = {
    "wrapped": lambda model: torch.compile(model, backend="aot_eager"),
    "in place": lambda model: model.compile(backend="aot_eager") or model,
    "in parts": _in_parts,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_compiled_model_takes_the_route_unasked(way):
    case, eager = small_case(), small_case()
    case.model = WAYS[way](case.model)
    trainers = [trainer_for(each, steps=4) for each in (case, eager)]
    found = [gradients(t, each.model, 4) for t, each in zip(trainers, (case, eager), strict=True)]
    torch.testing.assert_close(*found)
    assert [tracer_of(trainer).compiled_passes for trainer in trainers] == [2, 0]


class WithOwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = small(dropout=0.2)[0]

    def forward(self, x, y):
        output = self.layers(x)
        return F.mse_loss(output, y), output


@pytest.mark.parametrize("way", [*WAYS, "own loss"])
def test_the_drop_in_compiles_a_compiled_model(way):
    def run(compiles):
        if way == "own loss":
            model = WAYS["wrapped"](WithOwnLoss()) if compiles else WithOwnLoss()
            return drop_in(model, lambda model, x, y: model(x, y)[0])
        model = small(dropout=0.2)[0]
        return drop_in(WAYS[way](model) if compiles else model, lambda m, x, y: F.mse_loss(m(x), y))

    *found, tracer = run(True)
    *expected, _ = run(False)
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert tracer.compiled_passes >= 4
