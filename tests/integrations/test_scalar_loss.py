"""Whatever the code, a record's loss is the one that it gets alone. Only the speed differs."""

import copy
import random
import warnings
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate
from torchmetrics import Accuracy, MeanSquaredError

import eachgrad as eg
from eachgrad.privacy.hosted.run import HostedRun
from eachgrad.privacy.hosted.withheld import Withheld
from tests.integrations import oracle

FAST, LOOP, ALONE = None, "all of it but the model runs", "it and the model run"


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, x, y):
        return F.cross_entropy(self.head(self.body(x).tanh()).flatten(0, 1), y.flatten())


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
        self.headed, self.checkpointed = Headed(), Checkpointed(nn.Linear(4, 3), nn.Tanh())
        self.gru, self.scale = nn.GRU(4, 3, 2, batch_first=True), nn.Parameter(torch.ones(3))
        self.accuracy, self.error = Accuracy("multiclass", num_classes=3), MeanSquaredError()


def records(count=6):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, 5, 4, generator=generator, dtype=torch.float64)
    y = torch.randint(3, (count, 5), generator=generator)
    return [
        {"x": x[n], "y": y[n].masked_fill(torch.arange(5) > n % 5, -100), "name": "ab"[n % 2]}
        for n in range(count)
    ]


def tokens(m, b):
    return F.cross_entropy(m.net(b["x"]).flatten(0, 1), b["y"].flatten())


def hooked(m, b):
    seen = []
    with m.net[1].register_forward_hook(lambda *call: seen.append(call[2])):
        return tokens(m, b) + seen[-1].square().mean()


def logged(m, b):
    loss = tokens(m, b)
    assert not loss.isnan()
    m.accuracy(m.net(b["x"]).flatten(0, 1), b["y"].flatten().clamp(min=0))
    return {"loss": loss, "text": f"{loss:.2f} {round(loss.item() * 2, 1)}"}["loss"]


def added_up(m, b):
    loss = torch.tensor(0.0, dtype=torch.float64)
    loss += tokens(m, b)
    return loss / len(b["x"])


def written(m, b):
    b["x"] *= 2
    out = m.net(b.pop("x"))
    out += 1
    return out[b["y"] >= 0].square().mean()


def penalised(m, b):
    x = b["x"].requires_grad_()
    (slope,) = torch.autograd.grad(m.net(x).sum(), x, create_graph=True)
    return slope.square().mean()


def branching(m, b):
    out = m.net(b["x"])
    return out.square().mean() if b["x"].sum() > 0 else out.abs().mean()


def validated(m, b):
    drawn = torch.distributions.Normal(m.net(b["x"]), 1.0).rsample()
    assert drawn.isfinite().all()
    return -torch.distributions.Normal(m.net(b["x"]), 1.0).log_prob(b["x"][..., 1:]).mean()


CODE = {
    "a mean over tokens": (tokens, FAST),
    "the model's own loss": (lambda m, b: m.headed(b["x"], b["y"]), FAST),
    "a statistic of the inputs": (lambda m, b: m.net(b["x"] / b["x"].max()).std(), FAST),
    "a bare parameter": (lambda m, b: (m.net(b["x"]) * m.scale).square().mean(), FAST),
    "flattened inputs": (lambda m, b: m.net(b["x"].flatten(0, 1)).square().mean(), FAST),
    "records on dimension 1": (lambda m, b: m.gru(b["x"])[1][-1].square().mean(), FAST),
    "a checkpoint in a module": (lambda m, b: m.checkpointed(b["x"]).square().mean(), FAST),
    "a hook's features": (hooked, FAST),
    "values that are only logged": (logged, FAST),
    "a running total": (added_up, FAST),
    "assertions after a draw": (validated, FAST),
    "a branch after a draw": (lambda m, b: tokens(m, b) * (1 if torch.rand(()) < 2 else 0), LOOP),
    "a selection": (lambda m, b: m.net(b["x"])[b["y"] >= 0].square().mean(), LOOP),
    "a branch": (branching, LOOP),
    "a count in Python": (lambda m, b: m.net(b["x"]).sum() / (b["y"] >= 0).sum().item(), LOOP),
    "the batch's text": (lambda m, b: tokens(m, b) * len(f"{b['name'][0]}".strip("a") + "b"), LOOP),
    "a metric as the loss": (lambda m, b: m.error(m.net(b["x"]), b["x"][..., 1:] + 0), LOOP),
    "writes in place": (written, ALONE),
    "NumPy before the model": (lambda m, b: m.net(torch.tensor(b["x"].numpy())).std(), ALONE),
    "a gradient penalty": (penalised, ALONE),
    "a checkpoint of a module": (
        lambda m, b: checkpoint(m.net, b["x"], use_reentrant=False).square().mean(),
        ALONE,
    ),
}


def hosted(model, code, data, batch_size=None, collate_fn=None, **privacy):
    run = HostedRun({"max_norm": 1.0} | oracle.NOISELESS | privacy)
    loader = DataLoader(data, batch_size or len(data), collate_fn=collate_fn)
    run.blank_batches("loader", loader, loader.batch_sampler, 1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    run.start(model, optimizer, 4, lambda batch: code(model, batch), "step", model)
    return run


def summed(model, run, count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.backward()
    found = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]) * count
    return found, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("name", CODE)
def test_the_sum_is_that_of_each_record_alone(name):
    (code, way), model, data = CODE[name], Net().double(), records()
    rows = oracle.gradients(model, code, (default_collate([record]) for record in data))
    run = hosted(model, code, data, max_norm=oracle.bound_for(rows))
    found, said = summed(model, run, len(data))
    oracle.assert_near(found, oracle.clipped_sum(rows, oracle.bound_for(rows)))
    slow = [message for message in said if "slower" in message]
    assert [str(way) in message for message in slow] == [True] * bool(way), slow
    assert all(__file__ in message or "a metric" in message for message in slow)
    assert not model.accuracy.update_called
    assert not model.error.update_called


@pytest.mark.parametrize("name", ["a mean over tokens", "the model's own loss", "a selection"])
def test_the_model_runs_once_on_the_whole_batch(name):
    model, sizes = Net().double(), []
    run = hosted(model, CODE[name][0], records())
    for _ in range(2):
        summed(model, run, 1)
    for layer in (model.net[0], model.headed.body):
        layer.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    assert summed(model, run, 1)[1] == []  # Why it is slower is said once.
    assert sizes == [6]


@pytest.mark.parametrize("selects", [False, True])
def test_each_record_has_its_own_random_draws_in_the_inputs_and_the_loss(selects):
    def denoising(m, x):
        noise = torch.randn_like(x)
        error = m(x + noise) - noise
        return (error[x == 0] if selects else error).square().mean() + m(noise).mean()

    model, seen = nn.Linear(1, 1, bias=False), []
    nn.init.ones_(model.weight)  # It finds the noise exactly, which leaves the second term.
    run = hosted(
        model, denoising, torch.zeros(6, 1), non_private_callback=lambda *x: seen.append(x)
    )
    summed(model, run, 1)
    ((losses, norms),) = seen
    assert len(set(losses.tolist())) == 6
    torch.testing.assert_close(losses.abs(), norms)


def test_a_folded_result_answers_only_the_same_draws_of_python():
    def warmed_up(m, b):
        if random.random() < 0.5:
            with torch.no_grad():
                m.net(b["x"])
        return CODE["a selection"][0](m, b)

    model, norms = Net().double(), []
    options = {"seed": 0, "non_private_callback": lambda _, found: norms.append(found)}
    run = hosted(model, warmed_up, records(), **options)
    for _ in range(4):
        summed(model, run, 1)
    rows = oracle.gradients(model, warmed_up, (default_collate([record]) for record in records()))
    torch.testing.assert_close(torch.stack(norms), rows.norm(dim=1).expand(4, -1))


@pytest.mark.parametrize("skipped", [2, 6])
def test_a_record_without_a_loss_adds_nothing(skipped):
    model, data = Net().double(), records()
    rows = oracle.gradients(model, tokens, (default_collate([record]) for record in data))
    for record in data[:skipped]:
        record["y"].fill_(-100)
    run = hosted(model, lambda m, b: tokens(m, b) if (b["y"] >= 0).any() else None, data)
    torch.testing.assert_close(summed(model, run, 6)[0], oracle.clipped_sum(rows[skipped:], 1))


def crops(items):
    return default_collate([crop for item in items for crop in item])


def end_to_end(items):
    return {key: torch.cat([item[key] for item in items])[None] for key in "xy"}


@pytest.mark.parametrize(
    ("group", "collate_fn", "is_slow"),
    [(lambda data: [data[:2], data[2:4], data[4:]], crops, False), (list, end_to_end, True)],
    ids=["crops", "packed"],
)
def test_batches_whose_rows_are_not_records(group, collate_fn, is_slow, recwarn):
    model, data = Net().double(), group(records())
    rows = oracle.gradients(model, tokens, (collate_fn([item]) for item in data))
    run = hosted(model, tokens, data, collate_fn=collate_fn, max_norm=oracle.bound_for(rows))
    assert ["a pass of its own" in str(said.message) for said in recwarn] == [True] * is_slow
    found, _ = summed(model, run, len(data))
    oracle.assert_near(found, oracle.clipped_sum(rows, oracle.bound_for(rows)))


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward(x + 1e-6 * x.mean(0))


def contrastive(m, b):
    out = m.net(b["x"]).flatten(1)
    return F.cross_entropy(out @ out.T, torch.arange(len(out)))


def remembering(m, b):
    m.memory = 0.9 * m.memory + b["x"].mean()
    return tokens(m, b)


@pytest.mark.parametrize(
    ("layer", "code", "message"),
    [
        (Centred(4, 5), tokens, "Records meet in layer net.0"),
        (Centred(4, 5), CODE["a selection"][0], "Records meet in layer net.0"),
        (nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5)), tokens, "replace_batch_norm"),
        (nn.Linear(4, 5), contrastive, "compares records"),
        (nn.Linear(4, 5), remembering, "changes memory"),
    ],
)
def test_the_checks_see_everything(layer, code, message):
    model = Net()
    model.net[0] = layer
    model.register_buffer("memory", torch.zeros(()))
    before = copy.deepcopy(model.double().state_dict())
    run = hosted(model, code, records())
    with pytest.raises(eg.SamplesInteract, match=message):
        run.backward()
    assert run.epsilon() == 0
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_state_that_ignores_the_data_advances_once_a_step():
    model = Net().double()
    model.net[0] = nn.utils.parametrizations.spectral_norm(model.net[0], n_power_iterations=1)
    model.net[0].parametrizations.weight[0]._v.normal_()
    twin = copy.deepcopy(model)
    summed(model, hosted(model, tokens, records()), 1)
    twin.net(records()[0]["x"])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("name", ["a mean over tokens", "a selection"])
def test_what_the_code_keeps_is_taken_back(name):
    def keeping(m, b):
        loss = CODE[name][0](m, b)
        m.losses.append(loss)
        m.recent.append(loss.item())
        m.by_name[len(b["x"])].append(loss)
        m.total += loss.item()
        m.tensor += loss.detach()
        m.meter.count += 1
        m.last = b["x"]
        return loss

    model = Net().double()
    vars(model).update(losses=[], recent=deque([0.0], 1), by_name=defaultdict(list), total=0.0)
    vars(model).update(tensor=torch.zeros(()), meter=SimpleNamespace(count=0))
    _, said = summed(model, hosted(model, keeping, records()), 1)
    assert "step writes to self.total, self." in said[-1]
    assert (len(model.losses), len(model.recent), model.by_name) == (1, 1, {})
    means = torch.stack(model.losses).mean(), sum(model.recent) / 1, np.mean(model.losses)
    for value in (*means, model.total, model.tensor, model.meter.count, model.last.cpu()[0]):
        assert isinstance(value, Withheld)


def counting(m, b):
    m.count += 1
    return tokens(m, b) * min(1, m.count / 10)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (counting, r"needs self\.count, written during a training step"),
        (lambda m, b: m.net(b["x"]).mean(2), r"one number.*shape \[1, 5\]"),
        (lambda m, b: tokens(m, b).backward(), "calls backward"),
        (lambda m, b: tokens(m, b).detach(), "no autograd graph"),
    ],
)
def test_code_that_has_no_loss_for_a_record_is_refused(code, message):
    model = Net().double()
    model.count = 0
    with pytest.raises(eg.EachgradError, match=message):
        hosted(model, code, records()).backward()


@settings(max_examples=4)
@given(
    st.sampled_from(["a statistic of the inputs", "a selection", "a branch"]),
    st.sampled_from([1e6, float("inf"), float("nan")]),
    st.integers(0, 3),
)
def test_removing_a_record_moves_the_sum_by_at_most_the_bound(name, factor, place):
    model, data = Net().double(), records(4)
    data[place]["x"] = data[place]["x"] * factor
    sums = [
        summed(model, hosted(model, CODE[name][0], some, max_norm=0.1), len(some))[0]
        for some in (data, data[:place] + data[place + 1 :])
    ]
    assert sums[1].norm() > 0
    assert (sums[0] - sums[1]).norm() <= 0.1 * (1 + 1e-9)
