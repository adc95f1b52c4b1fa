"""Hypothesis-drawn layers and programs."""

import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.gradients.battery import assert_case_exact, assert_losses_exact
from tests.zoo.cases import N, chain, make_case

CONVOLUTIONS = {
    False: [nn.Conv1d, nn.Conv2d, nn.Conv3d],
    True: [nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d],
}


@given(st.data(), st.integers(1, 3), st.booleans(), st.integers(1, 3), st.booleans())
@settings(max_examples=60)
def test_convolutions(data, rank, transposed, groups, channels_last):
    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    kernel, stride, dilation, padding = each(1, 3), each(1, 3), each(1, 2), each(0, 2)
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    if transposed:
        limits = (max(s, d) - 1 for s, d in zip(stride, dilation, strict=True))
        options["output_padding"] = tuple(data.draw(st.integers(0, limit)) for limit in limits)
    else:
        options["padding_mode"] = data.draw(st.sampled_from(["zeros", "reflect", "circular"]))
    inputs, outputs = (groups * data.draw(st.integers(1, 3)) for _ in range(2))
    conv = CONVOLUTIONS[transposed][rank - 1](inputs, outputs, kernel, **options)
    x = torch.randn(N, *each(5, 6), inputs, dtype=torch.float64).movedim(-1, 1)
    x = x if channels_last else x.contiguous()
    assert_case_exact(make_case(chain(nn.PReLU(inputs), conv), x))


def steps(p, a, b):
    """Steps on a [3, 3, 3] tensor, which move, fold, mix or simply transform its dimensions."""
    return [
        lambda x: x.transpose(a, b),
        lambda x: x.flip(a),
        lambda x: x.softmax(a),
        lambda x: x + x.mean(a, keepdim=True).sin(),
        lambda x: x * x.transpose(a, b).cos(),
        lambda x: x.index_select(a, torch.tensor([1, 2, 0])),
        lambda x: torch.cat([x.narrow(a, 1, 2), x.narrow(a, 0, 1).tanh()], a),
        lambda x: F.linear(x, p["matrix"], p["vector"]),
        lambda x: p["matrix"].T @ x,
        lambda x: F.linear(x, p["cube"][a] * 2, p["matrix"][:, b]),
        lambda x: F.linear(x, p["cube"].flatten(0, 1)[2 * a : 2 * a + 3]).relu_(),
        lambda x: x @ (p["matrix"] + p["matrix"].T),
        lambda x: x @ F.normalize(p["matrix"], dim=a % 2),
        lambda x: F.conv1d(x, p["cube"].transpose(a, b), p["vector"], padding=1),
        lambda x: F.conv_transpose1d(x, p["matrix"][..., None]),
        lambda x: x * p["matrix"].unsqueeze(a),
        lambda x: x + p["cube"],
        lambda x: x + F.embedding(torch.arange(9).view(3, 3) // 4, p["matrix"]),
        lambda x: F.layer_norm(x, (3,), p["vector"], p["vector"]),
        lambda x: F.group_norm(x, 1, p["vector"], p["matrix"][a]),
        lambda x: torch.einsum("abc,bcd->abd", x, p["cube"]),
    ]


dimension = st.integers(0, 2)


@given(
    st.lists(st.tuples(st.integers(0, 20), dimension, dimension), min_size=1, max_size=6), dimension
)
@settings(max_examples=250)
def test_programs_with_tied_weights_and_moving_samples(program, samples):
    assume(any(step >= 7 for step, _, _ in program))
    shapes = {"vector": (3,), "matrix": (3, 3), "cube": (3, 3, 3)}
    parameters = {
        n: torch.randn(s, dtype=torch.float64, requires_grad=True) for n, s in shapes.items()
    }
    x = torch.randn(3, 3, 3, dtype=torch.float64)
    for step, a, b in program:
        x = steps(parameters, a, b)[step](x)
    losses = (x * torch.randn_like(x)).movedim(samples, 0).sum((1, 2))
    assert_losses_exact(losses, parameters, 1e-7)
