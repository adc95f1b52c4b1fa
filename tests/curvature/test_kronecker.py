"""Kronecker factors: their definitions, the cases in which they are exact, and their algebra."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import eachgrad as eg
from eachgrad.curvature import Block
from eachgrad.forms import moments
from eachgrad.kernels.convolution import Geometry
from tests.curvature.oracle import ExplicitGGN, few_logits, problem
from tests.gradients.battery import assert_close
from tests.zoo import CASES, trainable


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


def assert_algebra(block):
    matrix, v = block.dense(), doubles(2, *block.shape)
    damped, flat = matrix + 0.1 * torch.eye(len(matrix)).double(), v.reshape(2, -1)
    solved = torch.linalg.solve(damped, flat.T).T.view_as(v)
    assert_close(block.matvec(v), (flat @ matrix).view_as(v), 1e-10)
    assert_close(block.solve(v[0], 0.1), solved[0], 1e-9)
    assert_close(block.solve(block.solve(v, 0.1, power=0.5), 0.1, power=0.5), solved, 1e-9)
    assert_close(block.logdet(0.1), damped.logdet(), 1e-9)


@pytest.mark.parametrize("name", CASES)
def test_every_parameter_of_every_model_has_a_block(name):
    case = CASES[name]()
    arguments, parameters = few_logits(case), trainable(case.model)
    truth = ExplicitGGN(*arguments, parameters)
    blocks = eg.ggn(*arguments, case.model).kronecker(full_up_to=40)
    assert list(blocks) == list(parameters)
    for key, block in blocks.items():
        exact = truth.block(key)
        if block.kind == "kronecker":
            # Whatever the factors neglect, they must span what the exact block spans.
            missed = block.solve(exact.view(-1, *block.shape), 1e-10) * 1e-10
            assert missed.norm() <= 1e-3 * exact.norm()
        else:
            assert (block.kind == "full") == (len(exact) <= 40 and "spare" not in key)
            exact = exact if block.kind == "full" else exact.diag().diag()
            torch.testing.assert_close(block.dense(), exact, rtol=1e-9, atol=1e-12)
        if len(exact) < 100:
            assert_algebra(block)


class Product(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return self.function(x, self.weight)


LAYERS = {
    "linear": (lambda: nn.Linear(3, 2), (4, 3)),
    "weight first": (lambda: Product(lambda x, w: x @ w, 3, 2), (4, 3)),
    "scaled": (lambda: Product(lambda x, w: F.linear(x, 0.3 * w), 4, 3), (2, 3)),
    "vector": (lambda: Product(lambda x, w: (x @ w)[..., None], 3), (4, 3)),
    "einsum": (
        lambda: Product(lambda x, w: torch.einsum("ntd,hde->nthe", x, w).flatten(2), 2, 3, 2),
        (2, 3),
    ),
    "heads": (
        lambda: Product(lambda x, w: torch.einsum("nthd,hde->nthe", x, w).flatten(2), 2, 3, 2),
        (2, 2, 3),
    ),
    "conv1d": (lambda: nn.Conv1d(4, 2, 3, stride=2, padding=1, groups=2), (4, 6)),
    "conv2d": (lambda: nn.Conv2d(8, 2, (3, 2), padding=1, dilation=(1, 2)), (8, 3, 2)),
    "conv3d": (lambda: nn.Conv3d(2, 4, 2, groups=2), (2, 3, 2, 3)),
    "transposed1d": (lambda: nn.ConvTranspose1d(4, 2, 2, stride=2, groups=2), (4, 3)),
    "transposed2d": (lambda: nn.ConvTranspose2d(3, 2, 2, stride=2), (3, 2, 1)),
    "transposed3d": (lambda: nn.ConvTranspose3d(2, 1, 2, stride=2), (2, 1, 2, 1)),
}


def assert_weight_exact(layer, outputs, approximation):
    arguments = outputs, torch.zeros_like(outputs), F.mse_loss
    block = eg.ggn(*arguments, layer).kronecker(approximation)["weight"]
    assert block.kind == "kronecker"
    assert_close(block.dense(), ExplicitGGN(*arguments, trainable(layer)).block("weight"), 1e-10)
    assert_algebra(block)


@pytest.mark.parametrize("name", LAYERS)
def test_expand_is_exact_for_a_linear_model_with_a_loss_per_position(name):
    build, shape = LAYERS[name]
    layer = build().double()
    assert_weight_exact(layer, layer(doubles(3, *shape)), "expand")


@pytest.mark.parametrize("name", [name for name in LAYERS if "transposed" not in name])
def test_reduce_is_exact_for_a_linear_model_that_pools(name):
    build, shape = LAYERS[name]
    layer = build().double()
    outputs = layer(doubles(3, *shape))
    pooled = outputs.flatten(2).mean(2) if "conv" in name else outputs.mean(1)
    assert_weight_exact(layer, pooled, "reduce")


@pytest.mark.parametrize("name", ["linear", "conv1d"])
def test_further_uses_and_frames_are_further_positions(name):
    build, shape = LAYERS[name]
    layer = build().double()
    outputs = [layer(doubles(count, *shape)).reshape(3, -1) for count in (3, 6)]
    assert_weight_exact(layer, torch.cat(outputs, 1), "expand")


def test_an_expert_averages_over_its_own_rows():
    layer, rows = nn.Linear(3, 2).double(), torch.tensor([0, 1, 2, 3, 5, 10])
    outputs = torch.zeros(12, 2).double().index_add(0, rows, layer(doubles(6, 3)))
    assert_weight_exact(layer, outputs.view(3, 8), "expand")


def test_the_factors_are_summed_gradients_and_mean_inputs():
    layer, x = nn.Conv2d(2, 3, 2).double(), doubles(4, 2, 3, 3)
    outputs, patches = layer(x), F.unfold(x, 2)
    criterion = nn.CrossEntropyLoss(reduction="sum")
    curvature = eg.ggn(outputs, torch.randint(3, (4, 2, 2)), criterion, layer)
    p = outputs.detach().softmax(1).flatten(2)
    gradients = p.sum((0, 2)).diag() - (p @ p.mT).sum(0)
    means = patches.mean(2)
    inputs = {"expand": (patches @ patches.mT).sum(0) / 16, "reduce": means.T @ means / 4}
    for approximation, expected in inputs.items():
        found = curvature.kronecker(approximation)["weight"].factors
        torch.testing.assert_close(found, (gradients, expected))


def test_a_weight_that_is_also_used_transposed_gets_its_exact_block():
    layer = nn.Linear(3, 2).double()
    outputs = layer(doubles(4, 3)).tanh() @ layer.weight
    assert eg.ggn(outputs, doubles(4, 3), F.mse_loss, layer).kronecker()["weight"].kind == "full"


def test_monte_carlo_converges():
    arguments = problem(CASES["time_folded_into_batch"]())
    exact, sampled = (eg.ggn(*arguments, mc_samples=count).kronecker() for count in (None, 300))
    for name, block in exact.items():
        assert 0 < (sampled[name].dense() - block.dense()).norm() < 0.08 * block.dense().norm()


@pytest.mark.parametrize("approximation", ["expand", "reduce"])
def test_the_blocks_of_two_batches_add_up(approximation):
    case = CASES["time_folded_into_batch"]()

    def blocks(part):
        arguments = case.model(case.inputs[0][part]), case.targets[part], case.losses, case.model
        return eg.ggn(*arguments).kronecker(approximation, full_up_to=3)

    first, second = blocks(slice(2)), blocks(slice(2, None))
    for name, block in blocks(slice(None)).items():
        torch.testing.assert_close((first[name] + second[name]).factors, block.factors)


def test_a_block_follows_its_factors_as_they_are_averaged():
    block = eg.ggn(*problem(CASES["mlp"]())).kronecker()["2.weight"]
    assert_algebra(block)
    block.factors[0].mul_(3)
    assert_algebra(block)
    block.factors = (block.factors[0], block.factors[1] / 2)
    assert_algebra(block)


def test_a_block_ignores_autocast_and_stays_differentiable():
    block = Block("kronecker", (torch.rand(3).diag(), torch.rand(2).diag()), (3, 2))
    v = torch.randn(3, 2, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        found = block.matvec(v), block.solve(v, 0.1)
    torch.testing.assert_close(found, (block.matvec(v), block.solve(v, 0.1)))
    assert all(result.requires_grad for result in found)


dimension = st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(0, 3), st.integers(1, 2))


@given(st.lists(dimension, min_size=1, max_size=3), st.integers(1, 2))
def test_shifts_give_what_unfolding_gives(dimensions, groups):
    size, kernel, padding, dilation = zip(*dimensions, strict=True)
    positions = [n + 2 * p - d * (k - 1) for n, k, p, d in dimensions]
    assume(min(positions) > 0)
    geometry = Geometry((groups, 2, *kernel), (1,) * len(size), padding, dilation, groups)
    arguments = doubles(2, 2 * groups, *size), positions, geometry
    torch.testing.assert_close(moments.by_shifts(*arguments), moments.by_unfolding(*arguments))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda g, b: g.kronecker("mean"), "'expand' or 'reduce'"),
        (lambda g, b: g.kronecker(full_up_to=-1), "0 or more"),
        (lambda g, b: b.solve(doubles(6, 4), 1.0), r"shape, \[4, 6\]"),
        (lambda g, b: b.solve(doubles(4, 6), -1.0), "damping is"),
        (lambda g, b: b.solve(doubles(4, 6), 0), "singular"),
        (lambda g, b: b + g.kronecker()["0.weight"], "Cannot add"),
    ],
)
def test_bad_arguments(ask, message):
    curvature = eg.ggn(*problem(CASES["mlp"]()))
    with pytest.raises(eg.InvalidArgument, match=message):
        ask(curvature, curvature.kronecker()["2.weight"])
