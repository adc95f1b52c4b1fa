"""Moving a whole model between opsets keeps its outputs, or is refused."""

import numpy as np
import pytest
import torch

from eachgrad import EachgradError, InvalidArgument, export
from tests.export.graphs import Norm, build, instance_form, save
from tests.export.runtimes import error, onnx_runtime

SIGNATURE = "(float[N, 5, H, W] x) => (float[?, ?, ?, ?] y)"
CONSTANTS = {
    "last": [-1],
    "pads": [1, 2],
    "all_pads": [0, 0, 0, 1, 0, 0, 0, 1],
    "scales": np.float32([1, 1, 2, 1.5]),
    "grid": np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 2, 3, 2),
    "gain": np.float32([1, 2, 3, 4]),
    "axis": 2,
    "one": [1],
    "zero": [0],
    "weight": np.linspace(-1, 1, 5 * 5 * 16, dtype=np.float32).reshape(5, 5, 4, 4),
}
NEWER = {
    "reduction": (18, "y = ReduceMax(x, last)"),
    "full reduction": (18, "y = ReduceMean<noop_with_empty_axes=0>(x)"),
    "uneven split": (18, "a, y = Split<axis=1, num_outputs=2>(x)"),
    "dynamic split": (18, "a, y = Split<axis=-2, num_outputs=2>(x)"),
    "pad": (19, 'y = Pad<mode="reflect">(x, pads, "", last)'),
    "resize": (19, 'y = Resize<mode="linear", antialias=0>(x, "", scales)'),
    "mish": (18, "y = Mish(x)"),
    "gelu": (20, "y = Gelu(x)"),
    "tanh gelu": (20, 'g = Gelu<approximate="tanh">(x) y = Gelu(g)'),
    "grid sample": (20, 'y = GridSample<mode="cubic">(x, grid)'),
    "fourier": (20, 'r = Slice(x, zero, one, last) y = DFT(r, "", axis)'),
    "cast": (21, "h = Cast<to=10, saturate=1>(x) y = Cast<to=1>(h)"),
    "rms norm": (23, "y = RMSNormalization(x, gain)"),
}
OLDER = {
    "softmax": (11, "y = Softmax<axis=1>(x)"),
    "reduction": (11, "r = ReduceSum<axes=[1]>(x) y = ReduceMean<axes=[2]>(r)"),
    "large weight": (9, "y = Conv(x, weight)"),
    "split": (13, "a, y = Split<axis=3>(x)"),
    "grid sample": (16, 'y = GridSample<mode="bicubic">(x, grid)'),
    "later grid sample": (18, 'y = GridSample<mode="bilinear">(x, grid)'),
}


@pytest.mark.parametrize(
    ("source_opset", "body", "opset"),
    [
        *(pytest.param(*case, 17, id=f"down-{name}") for name, case in NEWER.items()),
        *(pytest.param(*case, 21, id=f"up-{name}") for name, case in OLDER.items()),
    ],
)
def test_outputs_are_kept(source_opset, body, opset, tmp_path):
    source = save(build(SIGNATURE, body, source_opset, **CONSTANTS), tmp_path / "in.onnx")
    report = export.convert(source, tmp_path / "out.onnx", opset=opset)
    assert export.inspect(report.path).opset == opset
    assert report.inputs == export.inspect(source).inputs
    x = np.random.default_rng(0).normal(size=(2, 5, 7, 4)).astype(np.float32)
    assert error(onnx_runtime(report.path)(x), onnx_runtime(source)(x)) < 1e-5


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("scales", [(0.6, 0.75), (1.5, 2), (0.6, 1.5)])
def test_a_nearest_resize_of_opset_10_keeps_its_pixels(scales, constant, tmp_path):
    x, scales = torch.randn(2, 5, 8, 4), np.float32([1, 1, *scales])
    given = "" if constant else ", float[4] given"
    signature = f"(float[2, 5, 8, 4] x{given}) => (float[?, ?, ?, ?] y)"
    model = build(
        signature, f"y = Resize(x, {'scales' if constant else 'given'})", 10, scales=scales
    )
    source, inputs = save(model, tmp_path / "in.onnx"), [x] if constant else [x, scales]
    result = export.convert(source, tmp_path / "out.onnx").path
    assert error(onnx_runtime(result)(*inputs)[0], onnx_runtime(source)(*inputs)[0]) == 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('y = Resize<mode="linear", antialias=1>(x, "", scales)', "attribute antialias came later"),
        ('y = Pad<mode="wrap">(x, all_pads)', "mode='wrap' came later"),
        ("i = Cast<to=6>(x) n = BitwiseNot(i) y = Cast<to=1>(n)", "operator came later"),
        ("s = Shape<end=1>(x) y = ReduceMax(x, s)", "is not constant"),
        ("b = Cast<to=9>(x) m = ReduceMax(b, last) y = Cast<to=1>(m)", "would not be valid"),
    ],
)
def test_what_an_older_opset_lacks_is_refused(body, message, tmp_path):
    source = save(build(SIGNATURE, body, 20, **CONSTANTS), tmp_path / "in.onnx")
    with pytest.raises(EachgradError, match=message):
        export.convert(source, tmp_path / "out.onnx", opset=17)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    "options", [{"opset": 16}, {"opset": 99}, {"opset": "21"}, {"target": "tflite"}], ids=str
)
def test_bad_targets_and_opsets_are_refused(options, tmp_path):
    source = save(instance_form(Norm()), tmp_path / "in.onnx")
    with pytest.raises(InvalidArgument, match="Choose"):
        export.convert(source, tmp_path / "out.onnx", **options)
