"""Small ONNX graphs, written in ONNX's text syntax: GroupNorm as each exporter spells it."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx.inliner
from onnx import numpy_helper

from tests.export.runtimes import group_norm

TYPES = {np.float16: "float16", np.float32: "float", np.float64: "double"}


def build(signature, body, opset=18, **constants):
    """A model from a signature such as ``(float[N] x) => (float[N] y)`` and its nodes."""
    domains = ', "com.microsoft": 1' if "com.microsoft" in body else ""
    header = f'<ir_version: 10, opset_import: ["": {opset}{domains}]>'
    model = onnx.parser.parse_model(f"{header} model {signature} {{ {body} }}")
    used = body.replace("(", " ").replace(")", " ").replace(",", " ").split()
    for name, value in constants.items():
        if name in used:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def save(model, path):
    onnx.save(model, path)
    return path


@dataclass(frozen=True)
class Norm:
    """One GroupNorm layer, with inputs to try it on."""

    groups: int = 2
    channels: int = 6
    spatial: tuple[int, ...] = (5, 4)
    batch: int = 2
    dynamic: bool = True
    affine: bool = True
    dtype: type = np.float32
    epsilon: float = 2.0**-10
    channels_last: bool = False

    @property
    def shape(self):
        return self._arrange(self.batch, self.channels, self.spatial)

    def _arrange(self, batch, channels, spatial):
        return (batch, *spatial, channels) if self.channels_last else (batch, channels, *spatial)

    @property
    def declared(self):
        named = self._arrange("N", self.channels, "DHW"[: len(self.spatial)])
        sizes = named if self.dynamic else self.shape
        return f"{TYPES[self.dtype]}[{', '.join(map(str, sizes))}]"

    @property
    def signature(self):
        return f"({self.declared} x) => ({self.declared} y)"

    @property
    def scale(self):
        values = np.linspace(0.5, 2, self.channels) if self.affine else np.ones(self.channels)
        return values.astype(self.dtype)

    @property
    def bias(self):
        return (np.linspace(-1, 3, self.channels) * self.affine).astype(self.dtype)

    def inputs(self, mean=0.5):
        other = self._arrange(self.batch + 1, self.channels, [size + 2 for size in self.spatial])
        generator = np.random.default_rng(0)
        shapes = [self.shape, other] if self.dynamic else [self.shape]
        return [generator.normal(mean, 1, shape).astype(self.dtype) for shape in shapes]

    def expected(self, x):
        axis = -1 if self.channels_last else 1
        y = group_norm(np.moveaxis(x, axis, 1), self.groups, self.scale, self.bias, self.epsilon)
        return np.moveaxis(y, 1, axis)


def instance_body(norm):
    shape = "shape = Shape(x)" if norm.dynamic else "shape = Identity(static_shape)"
    affine = "scaled = Mul(restored, scale) y = Add(bias, scaled)"
    return f"""
        grouped = Reshape(x, grouping)
        normalised = InstanceNormalization<epsilon={norm.epsilon}>(grouped, ones, zeros)
        {shape}
        restored = Reshape(normalised, shape)
        {affine if norm.affine else "y = Identity(restored)"}
    """


def instance_form(norm, opset=17, body=None, signature=None, **changes):
    """As PyTorch's exporters write it."""
    along_channels = [-1] + [1] * len(norm.spatial)
    constants = {
        "grouping": [0, norm.groups, -1],
        "static_shape": norm.shape,
        "ones": np.ones(norm.groups, norm.dtype),
        "zeros": np.zeros(norm.groups, norm.dtype),
        "scale": norm.scale.reshape(along_channels),
        "bias": norm.bias.reshape(along_channels),
    }
    body = body or instance_body(norm)
    return build(signature or norm.signature, body, opset, **constants | changes)


VARIANCES = {
    "centred": "squares = Mul(centred, centred) variance = ReduceMean(squares, axes)",
    "raw": """squares = Pow(grouped, two) second = ReduceMean(squares, axes)
              square = Mul(mean, mean) difference = Sub(second, square)
              variance = Max(difference, zero)""",
}
NORMALISATIONS = {
    "divide": "unit = Div(centred, deviation) scaled = Mul(unit, scale) z = Add(scaled, bias)",
    "fold": """inverse = Reciprocal(deviation) factor = Mul(scale, inverse)
               shift = Mul(mean, factor) offset = Sub(bias, shift)
               scaled = Mul(grouped, factor) z = Add(scaled, offset)""",
}


def moments_body(norm, variance="centred", normalisation="divide"):
    parts = "batch, spatial, split" if norm.channels_last else "batch, split, spatial"
    spatial = "start=1, end=-1" if norm.channels_last else "start=2"
    return f"""
        shape = Shape(x) batch = Shape<end=1>(x) spatial = Shape<{spatial}>(x)
        grouping = Concat<axis=0>({parts})
        grouped = Reshape(x, grouping)
        mean = ReduceMean(grouped, axes) centred = Sub(grouped, mean)
        {VARIANCES[variance]}
        guarded = Add(variance, epsilon) deviation = Sqrt(guarded)
        {NORMALISATIONS[normalisation]}
        y = Reshape(z, shape)
    """


def moments_form(norm, body=None, signature=None, **changes):
    """As Keras and hand-written layers have it."""
    split, ones = [norm.groups, norm.channels // norm.groups], [1] * len(norm.spatial)
    shape = [1, *ones, *split] if norm.channels_last else [1, *split, *ones]
    group_axis = len(shape) - 2 if norm.channels_last else 1
    constants = {
        "split": split,
        "axes": [axis for axis in range(1, len(shape)) if axis != group_axis],
        "scale": norm.scale.reshape(shape),
        "bias": norm.bias.reshape(shape),
        "epsilon": norm.dtype(norm.epsilon),
        "zero": norm.dtype(0),
        "two": norm.dtype(2),
    }
    return build(signature or norm.signature, body or moments_body(norm), **constants | changes)


def standard_form(norm, opset=21, signature=None, **changes):
    settings = f"num_groups={norm.groups}, epsilon={norm.epsilon}"
    body = f"y = GroupNormalization<{settings}>(x, scale, bias)"
    constants = {"scale": norm.scale, "bias": norm.bias} | changes
    return build(signature or norm.signature, body, opset, **constants)


def expansion(norm, opset, scale, bias):
    """The standard operator, replaced by the nodes with which ONNX itself defines it."""
    model = standard_form(norm, opset, scale=scale, bias=bias)
    kind = onnx.helper.make_tensor_type_proto(model.graph.initializer[0].data_type, None)
    body = onnx.defs.get_schema("GroupNormalization", opset).get_context_dependent_function(
        model.graph.node[0].SerializeToString(), [kind.SerializeToString()] * 3
    )
    function = model.functions.add()
    function.ParseFromString(body)
    function.domain = model.graph.node[0].domain = "local"
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    return onnx.inliner.inline_local_functions(model)
