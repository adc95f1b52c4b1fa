import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from eachgrad.nn.functional import modulated_conv
from tests.nn import definitions
from tests.nn.definitions import assert_near


@st.composite
def problems(draw):
    """Tensors, options for the function, and the same options as the definition takes them."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    rank = draw(st.integers(1, 3))

    def per_dimension(strategy):
        return [draw(strategy) for _ in range(rank)]

    batch, inputs, outputs, up, down = (draw(st.integers(1, 3)) for _ in range(5))
    kernel = per_dimension(st.integers(1, 3))
    pairs = per_dimension(st.tuples(st.integers(-1, 3), st.integers(-1, 3)))
    size = [
        max(1, -((sum(pair) - k - down + 1) // up)) + draw(st.integers(0, 2))
        for k, pair in zip(kernel, pairs, strict=True)
    ]
    taps = torch.rand(per_dimension(st.integers(1, 4))).double() if draw(st.booleans()) else None
    shapes = [(batch, inputs, *size), (outputs, inputs, *kernel), (batch, inputs)]
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    options = {
        "demodulate": draw(st.booleans()),
        "flip_weight": draw(st.booleans()),
        "up": up,
        "down": down,
        "resample_filter": taps,
        "eps": 1e-2,
    }
    flat = [side for pair in reversed(pairs) for side in pair]
    return tensors, options | {"padding": flat}, options | {"padding": pairs}


@settings(max_examples=150)
@given(problems())
def test_values_and_gradients_match_the_definition(problem):
    tensors, options, spelled_out = problem
    actual = modulated_conv(*tensors, **options)
    expected = definitions.modulated_conv(*tensors, **spelled_out)
    assert_near(actual, expected, 1e-12)
    grad = torch.randn_like(expected)
    for own, true in zip(
        torch.autograd.grad(actual, tensors, grad),
        torch.autograd.grad(expected, tensors, grad),
        strict=True,
    ):
        assert_near(own, true, 1e-11)
