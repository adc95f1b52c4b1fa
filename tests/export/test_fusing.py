"""Fusing and lowering keep a graph's outputs, and leave near misses alone."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eachgrad import InvalidArgument, export
from eachgrad.export.forms import TARGETS
from tests.export.graphs import (
    NORMALISATIONS,
    VARIANCES,
    Norm,
    build,
    expansion,
    instance_body,
    instance_form,
    moments_body,
    moments_form,
    save,
    standard_form,
)
from tests.export.runtimes import error, group_norm, onnx_runtime, open_vino, operators
from tests.export.tensorrt_limits import violations

TOLERANCES = {np.float16: 4e-3, np.float32: 2e-5}
NORM = Norm()
RANK_2 = {"Unsqueeze", "Squeeze"}  # OpenVINO needs them around a layer of rank 2.


@st.composite
def norms(draw, channels_last=False):
    groups = draw(st.integers(1, 4))
    spatial = tuple(draw(st.lists(st.integers(1, 4), max_size=3)))
    # In groups of one or two elements, E[x²] − E[x]² has no digits left.
    per_group = draw(st.integers(1 if np.prod(spatial) > 3 else 4, 5))
    return Norm(
        groups,
        groups * per_group,
        spatial,
        batch=draw(st.integers(1, 3)),
        dynamic=draw(st.booleans()),
        affine=draw(st.booleans()),
        dtype=draw(st.sampled_from([np.float32, np.float16])),
        epsilon=draw(st.sampled_from([2.0**-3, 2.0**-10])),
        channels_last=channels_last and draw(st.booleans()),
    )


def converted(model, folder, **options):
    return export.convert(save(model, Path(folder, "in.onnx")), Path(folder, "out.onnx"), **options)


def assert_computes(norm, path, runtime=onnx_runtime):
    run = runtime(path)
    for x in norm.inputs():
        (y,) = run(x)
        assert y.dtype == norm.dtype
        assert error(y, norm.expected(x)) < TOLERANCES[norm.dtype]


@given(norms(), st.sampled_from([11, 13, 17, 20, 22]))
def test_pytorchs_form_becomes_one_operator(norm, opset):
    with tempfile.TemporaryDirectory() as folder:
        report = converted(instance_form(norm, opset), folder)
        assert report.opset == max(opset, 21)
        assert set(operators(report.path)) - {"Identity", *RANK_2} == {"GroupNormalization"}
        (layer,) = report.layers
        assert (layer.groups, layer.channels) == (norm.groups, norm.channels)
        assert_computes(norm, report.path)


@given(norms(channels_last=True), st.sampled_from([*VARIANCES]), st.sampled_from([*NORMALISATIONS]))
def test_means_and_variances_become_one_operator(norm, variance, normalisation):
    with tempfile.TemporaryDirectory() as folder:
        report = converted(moments_form(norm, moments_body(norm, variance, normalisation)), folder)
        assert set(operators(report.path)) - {"Transpose", *RANK_2} == {"GroupNormalization"}
        assert_computes(norm, report.path)


@settings(max_examples=60)
@given(norms(), st.sampled_from(TARGETS), st.sampled_from([17, 18, 20, 21, 23]))
def test_lowering_keeps_the_outputs_and_can_be_undone(norm, target, opset):
    awkward = target == "tensorrt" and (norm.groups == 1 or not norm.spatial)
    standard = opset >= 21 and target != "onnxruntime" and not awkward
    with tempfile.TemporaryDirectory() as folder:
        report = converted(standard_form(norm), folder, target=target, opset=opset)
        assert onnx.load(report.path).opset_import == [onnx.helper.make_opsetid("", opset)]
        counts = operators(report.path)
        assert (counts["GroupNormalization"], counts["InstanceNormalization"]) == (
            (1, 0) if standard else (0, 1)
        )
        assert_computes(norm, report.path, open_vino if target == "openvino" else onnx_runtime)
        if target == "tensorrt":
            assert violations(report.path) == []

        export.convert(report.path, report.path)
        assert set(operators(report.path)) - RANK_2 == {"GroupNormalization"}
        assert_computes(norm, report.path)


@pytest.mark.parametrize(
    "name", ["keras2_static", "keras2_dynamic", "keras3_static", "keras3_dynamic"]
)
def test_real_keras_files_are_fused(name, tmp_path):
    source = Path(__file__).with_name("data") / f"{name}.onnx"
    report = export.convert(source, tmp_path / "out.onnx")
    assert [(layer.groups, layer.channels) for layer in report.layers] == [(2, 8), (3, 6), (1, 4)]
    assert report.notes == ()
    assert operators(report.path) == {"Conv": 3, "GroupNormalization": 3, "Relu": 1, "Transpose": 4}
    for shape in [(2, 6, 5, 3), (1, 4, 7, 3)][: 1 + name.endswith("dynamic")]:
        x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        assert error(onnx_runtime(report.path)(x), onnx_runtime(source)(x)) < 1e-5


@pytest.mark.parametrize("mean", [1e3, -1003.7])
@pytest.mark.parametrize(
    ("groups", "channels", "spatial"), [(32, 320, (64, 64)), (1, 16, (256, 256)), (8, 8, (999,))]
)
def test_the_onnxruntime_form_is_accurate_at_a_large_mean(
    groups, channels, spatial, mean, tmp_path
):
    norm = Norm(groups, channels, spatial, batch=1, dynamic=False, epsilon=1e-5)
    report = converted(instance_form(norm), tmp_path, target="onnxruntime")
    (x,) = norm.inputs(mean)
    assert np.abs(onnx_runtime(report.path)(x)[0] - norm.expected(x)).max() < 1e-3


@pytest.mark.parametrize(
    ("opset", "channels"), [(18, "6"), (18, "C"), (20, "6"), (21, "6")], ids=str
)
def test_scales_per_group_are_spread_over_the_channels(opset, channels, tmp_path):
    """Opset 21 with such scales is what onnx.version_converter leaves."""
    scale, bias = np.float32([2, 3]), np.float32([-1, 5])
    signature = f"(float[N, {channels}, H, W] x) => (float[N, {channels}, H, W] y)"
    report = converted(standard_form(NORM, opset, signature, scale=scale, bias=bias), tmp_path)
    assert report.layers[0].found == "GroupNormalization scaled per group"
    x = NORM.inputs()[0]
    expected = group_norm(x, 2, scale.repeat(3), bias.repeat(3), NORM.epsilon)
    assert error(onnx_runtime(report.path)(x)[0], expected) < 1e-5


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("silu", [0, 1])
@pytest.mark.parametrize("channels_last", [0, 1])
def test_microsofts_operator_is_replaced(channels_last, silu, dtype, tmp_path):
    norm = Norm(dtype=dtype, channels_last=bool(channels_last))
    layout = "" if channels_last else ", channels_last=0"
    settings = f"groups=2, epsilon={norm.epsilon}, activation={silu}{layout}"
    body = f"y = com.microsoft.GroupNorm<{settings}>(x, gamma, beta)"
    model = build(
        norm.signature, body, 14, gamma=np.float32(norm.scale), beta=np.float32(norm.bias)
    )
    report = converted(model, tmp_path)
    assert [opset.domain for opset in onnx.load(report.path).opset_import] == [""]
    for x in norm.inputs():
        expected = norm.expected(x) / (1 + silu * np.exp(-norm.expected(x)))
        assert error(onnx_runtime(report.path)(x)[0], expected) < TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("skip", "channels_last", "silu", "adds_bias"),
    [("N, D, H, 6", 1, 1, 1), ("N, 1, 1, 6", 1, 0, 0), ("N, 6", 1, 1, 1), ("N, 6", 0, 0, 1)],
)
@pytest.mark.parametrize("rank_is_known", [True, False])
def test_microsofts_skip_operator_is_replaced(
    skip, channels_last, silu, adds_bias, rank_is_known, tmp_path
):
    norm, shift = Norm(channels_last=bool(channels_last)), np.linspace(1, 2, 6, dtype=np.float32)
    settings = f"groups=2, epsilon={norm.epsilon}, activation={silu}, channels_last={channels_last}"
    added = "skip, shift" if adds_bias else "skip"
    # ONNX infers no shape for what one of Microsoft's operators returns.
    body = f"""
        skip = {"Identity" if rank_is_known else "com.microsoft.Gelu"}(given)
        y, total = com.microsoft.SkipGroupNorm<{settings}>(x, gamma, beta, {added})
    """
    signature = (
        f"({norm.declared} x, float[{skip}] given) => ({norm.declared} y, {norm.declared} total)"
    )
    model = build(signature, body, 17, gamma=norm.scale, beta=norm.bias, shift=shift)
    report = converted(model, tmp_path)
    assert [layer.found for layer in report.layers] == ["com.microsoft.SkipGroupNorm"]

    x, along = norm.inputs()[0], (-1, 1, 1, 6) if channels_last else (-1, 6, 1, 1)
    shape = x.shape if "D" in skip else (2, 1, 1, 6) if "1" in skip else (2, 6)
    given = np.random.default_rng(1).uniform(8, 12, shape).astype(np.float32)  # Gelu keeps these.
    total = x + (given if "D" in skip else given.reshape(along)) + adds_bias * shift.reshape(along)
    y = norm.expected(total)
    results = onnx_runtime(report.path)(x, given)
    assert max(map(error, results, [y / (1 + silu * np.exp(-y)), total])) < 2e-5


@pytest.mark.parametrize("target", ["onnx", "onnxruntime", "tensorrt"])
@pytest.mark.parametrize("as_inputs", [False, True])
@pytest.mark.parametrize(("opset", "groups"), [(18, 2), (18, 1), (18, 6), (21, 2)])
def test_onnxs_own_expansion_is_fused(opset, groups, as_inputs, target, tmp_path):
    norm, size = Norm(groups=groups), groups if opset == 18 else 6
    affine = [norm.scale[:size], norm.bias[:size]]
    model = expansion(norm, opset, *affine)
    while as_inputs and model.graph.initializer:
        name = model.graph.initializer.pop(0).name
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, 1, [size]))
    report = converted(model, tmp_path, target=target)
    assert (len(report.layers), report.notes, operators(report.path)["Sqrt"]) == (1, (), 0)
    for x in norm.inputs():
        expected = group_norm(x, groups, *(np.repeat(v, 6 // size) for v in affine), norm.epsilon)
        assert error(onnx_runtime(report.path)(x, *affine * as_inputs)[0], expected) < 2e-5


def also_returning(name, rank, dtype="float"):
    return f"{NORM.signature[:-1]}, {dtype}[{', '.join('?' * rank)}] {name})"


NEAR_MISSES = {
    "scale along the width": instance_form(NORM, scale=np.float32([1, 2, 3, 4])),
    "bias along the height": instance_form(NORM, bias=np.float32([[1], [2], [3], [4], [5]])),
    "groups across the batch": instance_form(NORM, grouping=[1, 2, -1]),
    "groups that split channels": instance_form(Norm(groups=4)),
    "grouped is an output": instance_form(NORM, signature=also_returning("grouped", 3)),
    "normalised is an output": instance_form(NORM, signature=also_returning("normalised", 3)),
    "restored is an output": instance_form(NORM, signature=also_returning("restored", 4)),
    "scaled feeds another node": instance_form(
        NORM, body=instance_body(NORM) + "z = Relu(scaled)", signature=also_returning("z", 4)
    ),
    "mean is an output": moments_form(NORM, signature=also_returning("mean", 5)),
    "statistics per channel": moments_form(NORM, axes=[3, 4]),
    "statistics over the batch": moments_form(NORM, axes=[0, 2, 3, 4]),
    "strided groups": moments_form(NORM, axes=[1, 3, 4]),
    "scale along an image axis": moments_form(Norm(dynamic=False), scale=np.float32([1, 2, 3, 4])),
    "no mean taken off": moments_form(
        NORM, moments_body(NORM).replace("Div(centred", "Div(grouped")
    ),
    "root mean square": moments_form(
        NORM, moments_body(NORM).replace("Mul(centred, centred)", "Mul(grouped, grouped)")
    ),
    "epsilon outside the root": moments_form(
        NORM,
        moments_body(NORM).replace(
            "guarded = Add(variance, epsilon) deviation = Sqrt(guarded)",
            "root = Sqrt(variance) deviation = Add(root, epsilon)",
        ),
    ),
    "a sum for a mean": moments_form(
        NORM, moments_body(NORM).replace("ReduceMean(squares", "ReduceSum(squares")
    ),
    "a floor on the variance": moments_form(NORM, moments_body(NORM, "raw"), zero=np.float32(0.9)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name, tmp_path):
    report = converted(NEAR_MISSES[name], tmp_path)
    assert report.layers == ()
    (note,) = report.notes
    assert "left alone" in note
    assert operators(report.path) == operators(tmp_path / "in.onnx")
    x = NORM.inputs()[0]
    results = onnx_runtime(report.path)(x), onnx_runtime(tmp_path / "in.onnx")(x)
    for result, expected in zip(*results, strict=True):
        assert error(result, expected) < 1e-6


def test_a_reshape_to_another_shape_is_kept(tmp_path):
    """An optimiser merges the first Reshape with an attention block's flattening."""
    norm = Norm(spatial=(20,), dynamic=False)
    model = instance_form(norm, signature="(float[2, 6, 5, 4] x) => (float[2, 6, 20] y)")
    report = converted(model, tmp_path)
    (x,) = norm.inputs()
    assert report.forms == {"GroupNormalization": 1}
    assert error(onnx_runtime(report.path)(x.reshape(2, 6, 5, 4))[0], norm.expected(x)) < 1e-5


def test_a_conditioned_scale_is_no_part_of_the_layer(tmp_path):
    norm = Norm(affine=False)
    body = instance_body(norm).replace("Identity(restored)", "Mul(restored, style)")
    signature = f"({norm.declared} x, float[N, 6, 1, 1] style) => ({norm.declared} y)"
    report = converted(instance_form(norm, body=body, signature=signature), tmp_path)
    assert operators(report.path) == {"GroupNormalization": 1, "Mul": 1}
    x, style = norm.inputs()[0], np.arange(12, dtype=np.float32).reshape(2, 6, 1, 1)
    assert error(onnx_runtime(report.path)(x, style)[0], norm.expected(x) * style) < 1e-5


@pytest.mark.parametrize("target", ["onnx", "onnxruntime", "tensorrt"])
def test_a_weight_that_is_an_input_can_still_be_overridden(target, tmp_path):
    signature = f"({NORM.declared} x, float[6, 1, 1] scale) => ({NORM.declared} y)"
    report = converted(instance_form(NORM, signature=signature), tmp_path, target=target)
    assert len(report.layers) == 1
    assert [port.name for port in report.inputs] == ["x"]
    model = onnx.load(report.path)
    (scale,) = [tensor for tensor in model.graph.initializer if tensor.name == "scale"]
    model.graph.initializer.remove(scale)
    x = NORM.inputs()[0]
    (y,) = onnx_runtime(save(model, report.path))(x, np.full((6, 1, 1), 7, np.float32))
    assert error(y, group_norm(x, 2, 7, NORM.bias, NORM.epsilon)) < 1e-5


@pytest.mark.parametrize(("target", "opset"), [("onnx", None), ("onnxruntime", 17)])
@pytest.mark.parametrize("source_opset", [13, 18])
def test_layers_in_branches_and_loops_are_found(source_opset, target, opset, tmp_path):
    layer = instance_body(NORM).replace("y =", "result =")
    again = layer.replace("(x", "(carried")
    body = f"""
        first = If(flag) <
            then_branch = yes () => ({NORM.declared} result) {{ {layer} }},
            else_branch = no () => ({NORM.declared} same) {{ same = Identity(x) }}>
        y = Loop(times, "", first) <
            body = step (int64 i, bool go, {NORM.declared} carried)
                => (bool on, {NORM.declared} result) {{ on = Identity(go) {again} }}>
    """
    signature = f"({NORM.declared} x, bool flag) => ({NORM.declared} y)"
    model = instance_form(NORM, source_opset, body, signature, times=2)
    report = converted(model, tmp_path, target=target, opset=opset)
    assert len(report.layers) == 2
    x, run = NORM.inputs()[1], onnx_runtime(report.path)
    twice = NORM.expected(NORM.expected(x))
    assert error(run(x, False)[0], twice) < 1e-5
    assert error(run(x, True)[0], NORM.expected(twice)) < 1e-5


def test_layers_in_local_functions_are_found(tmp_path):
    arguments = "x, grouping, ones, zeros, scale, bias"
    model = instance_form(NORM, body=f"y = local.Norm({arguments})")
    header = '<domain: "local", opset_import: ["": 17]>'
    function = f"{header} Norm ({arguments}) => (y) {{ {instance_body(NORM)} }}"
    model.functions.append(onnx.parser.parse_function(function))
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    report = converted(model, tmp_path)
    assert operators(report.path) == {"GroupNormalization": 1}
    assert_computes(NORM, report.path)


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_a_layer_of_unknown_rank_is_lowered(target, tmp_path):
    body = f"""r = Reshape(x, shape)
               n = GroupNormalization<num_groups=2, epsilon={NORM.epsilon}>(r, scale, bias)
               y = Flatten(n)"""
    signature = "(float[M] x, int64[R] shape) => (float[N, K] y)"
    model = build(signature, body, 21, scale=NORM.scale, bias=NORM.bias)
    run = onnx_runtime(converted(model, tmp_path, target=target).path)
    for spatial in [(), (7,), (5, 4)]:
        x = dataclasses.replace(NORM, spatial=spatial).inputs()[0]
        assert error(run(x.ravel(), x.shape)[0], NORM.expected(x).reshape(2, -1)) < 1e-5


def test_float64_keeps_its_digits(tmp_path):
    norm = Norm(dtype=np.float64)
    run, x = onnx_runtime(converted(moments_form(norm), tmp_path).path), norm.inputs()[0]
    assert error(run(x)[0], norm.expected(x)) < 1e-13


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (standard_form(Norm(groups=4)), "4 groups do not divide 6 channels"),
        (standard_form(Norm(groups=0)), "num_groups is 0"),
        (standard_form(NORM, scale=np.ones(4, np.float32)), "4 scales for 6 channels"),
    ],
    ids=["indivisible", "no groups", "short scale"],
)
def test_a_malformed_layer_is_refused(model, message, tmp_path):
    with pytest.raises(InvalidArgument, match=f"in.onnx.*{message}"):
        converted(model, tmp_path)
    assert not (tmp_path / "out.onnx").exists()
