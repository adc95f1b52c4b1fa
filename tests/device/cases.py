"""A call of each Triton kernel, with its definition in float64: tiny, unaligned and large."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional as F

from eachgrad.kernels.cuda import convolution, dense, gram, group_norm, normalisation
from eachgrad.kernels.cuda.proof import Proven
from tests.kernels.oracle import channels_last, one_at_a_time, problem

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@dataclass
class Call:
    kernel: Proven
    arguments: tuple
    definition: Callable[[], object]


def weights_for(samples):
    return torch.rand(samples).where(torch.arange(samples) != 1, 0)


def _convolution(job, dtype, shape, layout, transposed=False, **settings):
    x, g, geometry = problem(*shape, **settings)
    g = g[..., :-1] if transposed else g  # With output padding, x reaches beyond the positions.
    x, g = (layout(tensor.to(dtype)) for tensor in (x, g))
    grads = partial(one_at_a_time, x, g, geometry)
    keep, weights = torch.rand(geometry.weight_shape) < 0.4, weights_for(len(x))

    def norms(mask):
        return (grads() * mask).square().flatten(1).sum(1)

    kernel, last, definition = {
        "written": (convolution.weight_grads, torch.float32, grads),
        "rounded": (convolution.weight_grads, dtype, grads),
        "norms": (convolution.squared_norms, None, partial(norms, 1)),
        "masked": (convolution.squared_norms, keep, partial(norms, keep)),
        "sum": (
            convolution.weighted_sum,
            weights,
            lambda: grads().movedim(0, -1) @ weights.double(),
        ),
    }[job]
    return Call(kernel, (x, g, geometry, last), definition)


def _factors(dtype, samples, positions, rows, columns):
    """The right factor is laid out as in a model whose batch comes second."""
    left = torch.randn(samples, positions, rows).to(dtype)
    right = torch.randn(positions, samples, columns).to(dtype).transpose(0, 1)
    return left, right, lambda: left.double().mT @ right.double()


def _outer_sum(dtype, shape):
    (left, right, grads), weights = _factors(dtype, *shape), weights_for(shape[0])
    arguments = left, right, weights
    return Call(convolution.outer_sum, arguments, lambda: grads().movedim(0, -1) @ weights.double())


def _gram(dtype, shape):
    left, right, grads = _factors(dtype, *shape)
    return Call(gram.squared_norms, (left, right), lambda: grads().square().sum((1, 2)))


def _written(dtype, samples, large):
    grads = [torch.randn(samples, *shape).to(dtype) for shape in [(), (8,), (3, 5), (16, 3), (9,)]]
    grads[3] = grads[3].mT
    grads[4] = grads[4][:, 1::2]
    return [*grads, *(torch.randn(samples, size).to(dtype) for size in large)]


def _dense_norms(dtype, samples, large=()):
    grads = _written(dtype, samples, large)
    keeps = [torch.rand(part.shape[1:]) < 0.5 if n % 2 else None for n, part in enumerate(grads)]
    kept = [part if keep is None else part * keep for part, keep in zip(grads, keeps, strict=True)]
    return Call(
        dense.squared_norms,
        (grads, keeps),
        lambda: [part.double().square().reshape(samples, -1).sum(1) for part in kept],
    )


def _dense_sums(dtype, samples, large=()):
    grads = _written(dtype, samples, large)
    weights = [weights_for(samples) for _ in grads]
    pairs = list(zip(grads, weights, strict=True))
    return Call(
        dense.weighted_sums,
        (grads, weights),
        lambda: [part.double().movedim(0, -1) @ each.double() for part, each in pairs],
    )


def _far_from_zero(shape, dtype):
    """As far as the dtype leaves some digits for the deviation."""
    mean = 1e4 if dtype == torch.float32 else 20
    return (torch.randn(shape) + mean).to(dtype), mean


def _channel_sums(dtype, shape, groups, layout):
    (x, centre), g = _far_from_zero(shape, dtype), torch.randn(shape).to(dtype)
    mean, scale = torch.randn(len(x), groups) + centre, torch.rand(len(x), groups)

    def definition():
        values, grads = (
            tensor.double().reshape(len(x), groups, shape[1] // groups, -1) for tensor in (x, g)
        )
        products = ((values - mean[..., None, None]) * grads).sum(3) * scale[..., None]
        return products.flatten(1), grads.sum(3).flatten(1)

    return Call(normalisation.channel_sums, (layout(x), layout(g), mean, scale), definition)


def _layer_sums(dtype, shape):
    (x, centre), g = _far_from_zero(shape, dtype), torch.randn(shape).to(dtype)
    mean, scale = torch.randn(*shape[:2], 1) + centre, torch.rand(*shape[:2], 1)
    return Call(
        normalisation.layer_sums,
        (x, g, mean, scale),
        lambda: (((x.double() - mean) * scale * g).sum(1), g.double().sum(1)),
    )


def _group_norm(dtype, shape, groups, layout, activation, mean=3.0):
    x, grad = (torch.randn(shape) + mean).to(dtype), torch.randn(shape).to(dtype)
    weight, bias = torch.randn(2, shape[1])

    def definition():
        given = [tensor.double().requires_grad_() for tensor in (x, weight, bias)]
        z = F.group_norm(given[0], groups, *given[1:], 1e-3)
        out = getattr(F, activation)(z) if activation else z
        return out.detach(), *torch.autograd.grad(out, given, grad.double())

    arguments = layout(x), grad, weight, bias, groups, 1e-3, activation
    return Call(group_norm.both_ways, arguments, definition)


planar = torch.Tensor.contiguous
_SETTINGS = {"stride": (2, 1), "padding": (0, 2), "dilation": (1, 2), "kernel": (2, 3), "groups": 3}
_CONVOLUTIONS = {
    "tiny": ((1, 1, 1, (1,)), planar, {"kernel": 1, "padding": 0}),
    "unaligned": ((3, 15, 21, (9, 7)), planar, _SETTINGS),
    "transposed": ((2, 8, 5, (11,)), channels_last, {"stride": 2, "transposed": True}),
    "volume": ((2, 3, 4, (3, 5, 6)), channels_last, {"stride": (1, 2, 1)}),
    "wide": ((2, 16, 136, (4, 16)), planar, {}),
    "large": ((2, 8, 16, (48, 48)), channels_last, {}),
}

CASES = {
    f"convolution {job} {name}": partial(_convolution, job, shape=shape, layout=layout, **settings)
    for job in ("written", "rounded", "norms", "masked", "sum")
    for name, (shape, layout, settings) in _CONVOLUTIONS.items()
    if job in ("written", "masked", "sum") or name == "wide"
}
for name, shape in {
    "tiny": (1, 2, 1, 1),
    "unaligned": (5, 7, 19, 33),
    "large": (18, 80, 144, 32),
}.items():
    CASES[f"outer sum {name}"] = partial(_outer_sum, shape=shape)
    CASES[f"gram {name}"] = partial(_gram, shape=shape)
for job, build in {"norms": _dense_norms, "sums": _dense_sums}.items():
    CASES[f"dense {job} tiny"] = partial(build, samples=1)
    CASES[f"dense {job} unaligned"] = partial(build, samples=11, large=[1031])
    CASES[f"dense {job} large"] = partial(build, samples=2, large=[(1 << 15) + 8])
for name, (shape, groups, layout, activation) in {
    "tiny": ((1, 3), 1, planar, None),
    "unaligned": ((3, 15, 5, 7), 5, planar, "silu"),
    "unaligned, channels last": ((2, 70, 3, 11), 2, channels_last, "relu"),
    "large": ((1, 2, 130, 131), 1, planar, "relu"),
    "large, channels last": ((1, 32, 24, 24), 8, channels_last, "silu"),
}.items():
    given = {"shape": shape, "groups": groups, "layout": layout}
    CASES[f"channel sums {name}"] = partial(_channel_sums, **given)
    CASES[f"group norm {name}"] = partial(_group_norm, **given, activation=activation)
for name, shape in {"tiny": (1, 1, 1), "unaligned": (3, 37, 70), "large": (1, 400, 64)}.items():
    CASES[f"layer sums {name}"] = partial(_layer_sums, shape=shape)

# Too slow for the interpreter, and compiled only.
_LAYER = {"shape": (2, 128, 128, (16, 32)), "layout": planar}
FULL_SIZE = {
    **{
        f"layer {job}": partial(_convolution, job, **_LAYER) for job in ("rounded", "masked", "sum")
    },
    "linear sum": partial(_outer_sum, shape=(2, 197, 768, 256)),
}
