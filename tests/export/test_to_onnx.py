"""Exporting small models: forms, sizes, names, precision, and refusals."""

import copy
import dataclasses
from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eachgrad as eg
from eachgrad import EachgradError, InvalidArgument
from eachgrad.export import to_onnx
from tests.export.runtimes import RUNTIMES, error, onnx_runtime, open_vino, operators, reference
from tests.export.tensorrt_limits import violations


class Apply(nn.Module):
    """A module from a function of the module and one input."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


class EveryNorm(nn.Module):
    """Ranks 5 to 2; stock, eachgrad's and functional; with both parameters, one and none."""

    def __init__(self):
        super().__init__()
        self.volume = nn.GroupNorm(2, 8)
        self.image = eg.nn.GroupNorm(8, 8, activation="silu")
        self.single = nn.GroupNorm(1, 8)
        self.plain = nn.GroupNorm(4, 8, affine=False, eps=1e-2)
        self.gain = nn.Parameter(torch.empty(8))
        self.vector = nn.GroupNorm(2, 8)
        for parameter in self.parameters():
            nn.init.normal_(parameter, 1, 0.5)

    def forward(self, volume):
        image = self.single(self.image(self.volume(volume)[:, :, 0]))
        sequence = F.group_norm(self.plain(image.flatten(2)), 2, self.gain)
        return sequence, self.vector(volume[:, :, 0, 0, 0])


@pytest.mark.parametrize(
    ("target", "opset", "dtype", "forms"),
    [
        ("onnx", None, torch.float32, {"GroupNormalization": 6}),
        ("openvino", 17, torch.float16, {"instance norm": 6}),
        ("onnxruntime", 23, torch.float32, {"centred instance norm": 6}),
        ("tensorrt", None, torch.float16, {"GroupNormalization": 4, "instance norm": 2}),
    ],
)
def test_each_layer_takes_its_targets_form(target, opset, dtype, forms, tmp_path):
    model, path = EveryNorm(), tmp_path / "model.onnx"
    report = to_onnx(
        model, torch.randn(1, 8, 2, 3, 4), path, target=target, opset=opset, dtype=dtype
    )
    assert report.forms == forms
    assert report.opset == onnx.load(path).opset_import[0].version == (opset or 21)
    counts = operators(path)
    assert counts["GroupNormalization"] == forms.get("GroupNormalization", 0)
    assert counts["GroupNormalization"] + counts["InstanceNormalization"] == 6
    assert [layer.name for layer in report.layers][:4] == ["volume", "image", "single", "plain"]
    assert report.inputs[0].shape == ("batch", 8, "depth", "height", "width")
    assert [c.shapes for c in report.comparisons] == [((1, 8, 2, 3, 4),), ((3, 8, 4, 6, 8),)]
    tolerance = 1e-2 if dtype == torch.float16 else 1e-4
    assert 0 < report.error < tolerance
    if target == "tensorrt":
        assert violations(path) == []

    x = torch.randn(5, 8, 1, 7, 2).to(dtype)
    for runtime in RUNTIMES.values():
        for result, expected in zip(runtime(path)(x), model(x.float()), strict=True):
            assert result.dtype == x.numpy().dtype
            assert error(result, expected.detach()) < tolerance


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.Dropout())
        self.body[0].bias.requires_grad = False
        self.body[0].eval()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.body(x.relu_())


def test_the_model_its_inputs_and_the_random_state_are_left_unchanged(tmp_path):
    model, x = Stateful(), torch.randn(2, 2, 5)
    before, original_x, random_state = copy.deepcopy(model), x.clone(), torch.get_rng_state()
    tensors = [*model.parameters(), *model.buffers()]
    report = to_onnx(model, x, tmp_path / "model.onnx", dtype=torch.float16, external_data=True)

    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(x, original_x)
    assert all(
        a is b for a, b in zip(tensors, [*model.parameters(), *model.buffers()], strict=True)
    )
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert [p.requires_grad for p in model.parameters()] == [True, False, True, True]
    assert model.calls == 0
    assert error(onnx_runtime(report.path)(x.half())[0], before.eval()(x).detach()) < 3e-3
    assert __file__.encode() not in report.path.read_bytes()


class Adapter(nn.Module):
    """Its mode is more than a flag, and it fills containers as it runs."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))
        self.strength, self.tables, self.seen = 1.0, {}, []

    def train(self, mode=True):
        if mode != self.training:
            self.strength = 1.0 if mode else 0.5
            self.weight.data += -1 if mode else 1
        return super().train(mode)

    def forward(self, x):
        if not torch.compiler.is_exporting():
            self.seen.append(x.shape)
        table = self.tables.setdefault("ramp", torch.arange(3, dtype=x.dtype))
        return x * self.weight * self.strength + table


def test_a_modules_own_eval_mode_is_exported_and_its_caches_are_left_unchanged(tmp_path):
    model, x = Adapter(), torch.randn(2, 3)
    report = to_onnx(model, x, tmp_path / "model.onnx", dtype=torch.float16)
    assert (model.training, model.strength, model.tables, model.seen) == (True, 1.0, {}, [])
    assert torch.equal(model.weight, torch.ones(3))
    assert error(onnx_runtime(report.path)(x.half())[0], model.eval()(x).detach()) < 2e-3


def test_a_module_from_torch_export_is_exported(tmp_path):
    x = torch.randn(2, 3)
    model = torch.export.export(nn.Linear(3, 2), (x,)).module()
    assert to_onnx(model, x, tmp_path / "model.onnx", dynamic=False).error < 1e-6


def test_a_buffer_that_the_file_cannot_update_is_refused(tmp_path):
    def run(self, x):
        self.calls.add_(1)
        return x - self.average.lerp_(x.mean(0), 1e-5)

    model = Apply(run, calls=nn.Buffer(torch.zeros(())), average=nn.Buffer(torch.ones(3)))
    with pytest.raises(EachgradError, match="changes its buffer average"):
        to_onnx(model, torch.randn(2, 3), tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []


def test_an_output_without_numbers_is_refused(tmp_path):
    with pytest.raises(InvalidArgument, match="output is all NaN"):
        to_onnx(Apply(lambda _, x: x / x.sum()), torch.zeros(2, 3), tmp_path / "model.onnx")


@dataclasses.dataclass
class Result:
    sample: torch.Tensor
    missing: None
    extras: dict


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 3)

    def forward(self, tokens, sample, extras, scale=1.0, unused=None):
        mixed = self.embed(tokens).sum(1) * scale + sample * extras["gain"]
        return Result(mixed, None, {"best": mixed.argmax(1)})


def test_inputs_keep_their_order_and_get_readable_names(tmp_path):
    inputs = {
        "sample": torch.randn(2, 3),
        "scale": 0.5,
        "unused": torch.zeros(()),
        "extras": {"gain": torch.randn(1, 3)},
        "tokens": torch.randint(9, (2, 5)),
    }
    report = to_onnx(Named(), inputs, tmp_path / "model.onnx")
    assert [str(port) for port in report.inputs + report.outputs] == [
        "sample: float32 [batch, 3]",
        "unused: float32 []",
        "extras_gain: float32 [1, 3]",
        "tokens: int64 [batch, length]",
        "output_sample: float32 [batch, 3]",
        "extras_best: int64 [batch]",
    ]
    assert "compared   error" in str(report)


def test_tensors_inside_objects_become_inputs(tmp_path):
    def arguments(a, b, c):
        return {"x": (a, Result(b, None, {"more": SimpleNamespace(shift=c, scale=2)}))}

    def run(_, x):
        return x[0] + x[1].sample * x[1].extras["more"].scale - x[1].extras["more"].shift

    first, second = torch.randn(2, 3, 2, 3)
    report = to_onnx(Apply(run), arguments(*first), tmp_path / "model.onnx")
    assert [port.name for port in report.inputs] == ["x_0", "x_1_sample", "x_1_extras_more_shift"]
    assert error(onnx_runtime(report.path)(*second)[0], run(None, **arguments(*second))) < 1e-6


@pytest.mark.parametrize(
    ("dynamic", "shape"),
    [
        (False, (1, 2, 4, 1)),
        ("batch", ("batch", 2, 4, 1)),
        ({"input": {-1: "time"}}, (1, 2, 4, "time")),
    ],
    ids=["static", "batch", "chosen"],
)
def test_users_choose_the_dynamic_sizes(dynamic, shape, tmp_path):
    report = to_onnx(
        nn.GroupNorm(1, 2), torch.randn(1, 2, 4, 1), tmp_path / "m.onnx", dynamic=dynamic
    )
    assert report.inputs[0].shape == report.outputs[0].shape == shape
    assert len(report.comparisons) == 1 + bool(dynamic)


def test_a_batch_that_the_model_fixes_is_reported(tmp_path):
    model, path = Apply(lambda _, x: x.view(len(x), -1) * 2), tmp_path / "model.onnx"
    with pytest.warns(UserWarning, match="fixes axis 0 of x at 1") as caught:
        report = to_onnx(model, torch.randn(1, 2, 3, 3), path)
    assert caught[0].filename == __file__
    assert report.inputs[0].shape == (1, 2, "height", "width")
    with pytest.raises(EachgradError, match="fixes axis 0 of x at 2, so it cannot be dynamic"):
        to_onnx(model, torch.randn(2, 2), path, dynamic={"x": [0]})


def statistics(self, x):
    variance, mean = torch.var_mean(x, 1, keepdim=True)
    return (
        x * (x.square().mean(1, keepdim=True) + 1e-8).rsqrt(),
        x * (1e-8 + F.linear(x * x, self.weight**2)).rsqrt(),
        x / x.pow(2).sum(1, keepdim=True).add_(1e-8).sqrt_(),
        (x - mean) / (variance + self.epsilon).sqrt(),
        F.normalize(x),
        (x.abs() + 1e-9).log(),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_small_epsilons_and_large_squares_survive_in_users_code(dtype, tmp_path):
    model = Apply(statistics, weight=nn.Parameter(torch.randn(4, 4)), epsilon=torch.tensor(1e-9))
    path = to_onnx(model, torch.randn(2, 4), tmp_path / "model.onnx", dtype=dtype).path
    for runtime in (reference, *RUNTIMES.values()):
        run = runtime(path)
        for size in (0, 1e-4, 3000):
            x = (size * torch.randn(3, 4)).to(dtype)
            for result, expected in zip(run(x), model(x.float()), strict=True):
                assert error(result, expected.detach()) < 2e-3


def test_derived_weights_are_computed_once_and_stored_in_float16(tmp_path):
    model = nn.Sequential(eg.nn.WSConv2d(32, 64, 3), nn.GroupNorm(4, 64))
    report = to_onnx(model, torch.randn(1, 32, 5, 5), tmp_path / "model.onnx", dtype=torch.float16)
    assert operators(report.path) == {"Conv": 1, "GroupNormalization": 1}
    types = {tensor.data_type for tensor in onnx.load(report.path).graph.initializer}
    assert types == {onnx.TensorProto.FLOAT16}


def test_a_float16_attention_projection_is_compared(tmp_path):
    """One of ONNX Runtime's optimisers ends the process on this graph."""
    model = Apply(lambda self, x: self.project(x.transpose(0, 1)), project=nn.Linear(8, 24))
    assert to_onnx(model, torch.randn(2, 7, 8), tmp_path / "m.onnx", dtype=torch.half).error < 2e-3


def by_groups(self, x):
    weight = self.weight * x.mean((2, 3))[:, None, :, None, None]
    y = F.conv2d(x.reshape(1, -1, *x.shape[2:]), weight.flatten(0, 1), groups=x.shape[0])
    return y.reshape(x.shape[0], -1, *y.shape[2:])


@pytest.mark.parametrize("batch", [1, 3])
def test_a_group_for_each_sample_points_to_modulated_conv(batch, tmp_path):
    model = nn.Sequential(Apply(by_groups, weight=nn.Parameter(torch.randn(5, 4, 3, 3))))
    with pytest.raises(EachgradError, match=r"^0 runs a convolution.*modulated_conv"):
        to_onnx(model, torch.randn(batch, 4, 6, 6), tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []


def test_a_group_for_each_sample_exports_at_a_fixed_size(tmp_path):
    model = Apply(by_groups, weight=nn.Parameter(torch.randn(5, 4, 3, 3)))
    assert to_onnx(model, torch.randn(2, 4, 6, 6), tmp_path / "m.onnx", dynamic=False).error < 1e-5


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: x * (np.nan if torch.compiler.is_exporting() else 2), "differs .* by inf"),
        (lambda _, x: x * 2 if x.sum() > 0 else x, "cannot capture Apply.*torch.where"),
        (lambda _, x: x.cummax(1)[0].digamma(), "cannot translate"),
    ],
    ids=["different when traced", "branch on a value", "unknown operation"],
)
def test_a_file_that_would_be_wrong_is_not_written(function, message, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_text("kept")
    model = Apply(function, weight=nn.Parameter(torch.ones(1)))
    weight = model.weight
    with pytest.raises(EachgradError, match=message):
        to_onnx(model, torch.randn(1, 2, 8, 8), path)
    assert path.read_text() == "kept"
    assert list(tmp_path.iterdir()) == [path]
    assert model.training
    assert model.weight is weight


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_no_file_is_left_to_onnx_runtimes_rounding(target, tmp_path):
    model, x = nn.GroupNorm(2, 4), torch.randn(2, 4, 16, 16) + 1e3
    report = to_onnx(model, x, tmp_path / "m.onnx", target=target, dynamic=False)
    assert report.forms == {
        "centred instance norm" if target == "onnx" else "GroupNormalization": 1
    }
    assert "inaccurate" in report.notes[0]
    run = (onnx_runtime if target == "onnx" else open_vino)(report.path)
    assert error(run(x)[0], model.double()(x.double()).detach()) < 1e-3
    assert list(tmp_path.iterdir()) == [report.path]


def test_a_random_model_is_compared_by_shape(tmp_path):
    model = Apply(lambda _, x: x + torch.randn_like(x))
    report = to_onnx(model, torch.randn(2, 3), tmp_path / "model.onnx")
    assert report.error is None
    assert len(report.comparisons) == 2
    assert "random numbers" in report.notes[0]


def test_random_draws_are_fresh_independent_and_as_likely_as_in_pytorch(tmp_path):
    def draw(self, x):
        return (
            torch.bernoulli(x),
            torch.bernoulli(x) * torch.bernoulli(x),
            torch.empty_like(x).bernoulli_(0.8),
            torch.bernoulli(self.chance),
            F.dropout(self.chance, 0.2, training=True),
        )

    x = torch.full((1, 4000), 0.8)
    model = Apply(draw, chance=nn.Parameter(x[0].clone()))
    run = onnx_runtime(to_onnx(model, x, tmp_path / "model.onnx", dynamic=False).path)
    first, second = run(x), run(x)
    assert all((a != b).any() for a, b in zip(first, second, strict=True))
    # The margin is over six standard errors.
    assert [y.mean() for y in first] == pytest.approx([0.8, 0.64, 0.8, 0.8, 0.8], abs=0.05)


def test_openvino_keeps_two_draws_of_one_shape_apart(tmp_path):
    model = Apply(lambda _, x: x + torch.randn_like(x) - torch.randn_like(x))
    x = torch.zeros(2, 2000)
    run = open_vino(to_onnx(model, x, tmp_path / "model.onnx", target="openvino").path)
    (first,), (second,) = run(x), run(x)
    assert first.var() == pytest.approx(2, abs=0.3)
    assert (first != second).any()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch scripts nothing")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 scripts nothing")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_layer_is_named(tmp_path):
    model = nn.Sequential(OrderedDict(head=torch.jit.script(nn.Linear(3, 3))))
    with pytest.raises(EachgradError, match="head is TorchScript"):
        to_onnx(model, torch.randn(2, 3), tmp_path / "model.onnx")


def scaled_by(value):
    return Apply(lambda self, x: x * self.factor, factor=nn.Parameter(torch.tensor([value])))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "model.pt"}, "Give a torch.nn.Module"),
        ({"model": nn.LazyLinear(2)}, "weight has no values yet"),
        ({"model": scaled_by(1e5), "dtype": torch.float16}, "factor overflows float16"),
        ({"model": scaled_by(-1e5), "dtype": torch.float16}, "factor overflows float16"),
        ({"model": scaled_by(1e-9), "dtype": torch.float16}, "factor is 1e-09, which is zero"),
        ({"model": Apply(lambda _, x: "text")}, "returns a str"),
        ({"example_inputs": np.ones((2, 3))}, "holds no tensor"),
        ({"example_inputs": torch.ones(2, 5)}, r"fails on example_inputs \(input .*\[2, 5\]"),
        ({"path": "absent/model.onnx"}, "folder does not exist"),
        ({"target": "coreml"}, "Unknown target"),
        ({"opset": 16}, "opset 16"),
        ({"dtype": torch.int8}, "Give torch.float16"),
        ({"tolerance": float("nan")}, "tolerance cannot be"),
        ({"dynamic": "all"}, "dynamic cannot be"),
        ({"dynamic": {"x": [0]}}, "The inputs are input"),
        ({"dynamic": {"input": {0: torch.export.Dim("batch")}}}, "each a string"),
        ({"dynamic": {"input": [2]}}, r"its shape is \[2, 3\]"),
    ],
)
def test_bad_arguments_are_refused(changes, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = {"model": nn.Linear(3, 2), "example_inputs": torch.ones(2, 3), "path": "model.onnx"}
    with pytest.raises(InvalidArgument, match=message):
        to_onnx(**arguments | changes)
    assert list(tmp_path.iterdir()) == []
