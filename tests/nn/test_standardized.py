import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call

import eachgrad as eg
from eachgrad.nn import WSConv2d
from eachgrad.nn.functional import standardize_weight
from tests.nn import definitions
from tests.nn.definitions import assert_near, derivatives

OPTIONS = st.fixed_dictionaries(
    {
        "kernel_size": st.integers(1, 3),
        "stride": st.integers(1, 2),
        "padding": st.integers(0, 1),
        "groups": st.integers(1, 2),
        "padding_mode": st.sampled_from(["zeros", "reflect", "circular"]),
    }
)


@given(st.integers(1, 3), OPTIONS, st.sampled_from([1.0, 0.3]))
def test_values_and_two_derivatives_match_the_definition(rank, options, gain):
    torch.manual_seed(0)
    layer = getattr(eg.nn, f"WSConv{rank}d")(6, 2, eps=1e-3, gain=gain, **options).double()
    plain = getattr(torch.nn, f"Conv{rank}d")(6, 2, **options).double()
    plain.load_state_dict(layer.state_dict())

    def function(x, weight):
        return functional_call(layer, {"weight": weight}, x)

    def definition(x, weight):
        own = {"weight": gain * definitions.standardize_weight(weight, 1e-3)}
        return torch.stack([functional_call(plain, own, sample) for sample in x])

    inputs = [torch.randn(2, 6, *[3] * rank).double().requires_grad_(), layer.weight]
    for own, true in zip(
        derivatives(function, inputs), derivatives(definition, inputs), strict=True
    ):
        assert_near(own, true, 1e-10)
    assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_low_precision(dtype):
    weight = (torch.randn(4, 3, 3, 3) * 2000).to(dtype)
    standard = standardize_weight(weight)
    assert standard.dtype == dtype
    assert_near(standard, definitions.standardize_weight(weight), torch.finfo(dtype).eps)
    layer, x = WSConv2d(3, 4, 3), torch.randn(2, 3, 5, 5)
    with torch.autocast("cpu", dtype):
        output = layer(x)
    assert output.dtype == dtype
    assert_near(output, layer(x), 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: WSConv2d(4, 4, 1, groups=4), "standardises to zero"),
        (lambda: WSConv2d(4, 6, 3, groups=3), "WSConv2d: in_channels must be divisible by groups"),
        (lambda: WSConv2d(4, 0, 3), "out_channels must be an integer"),
        (lambda: WSConv2d(4, 4, 3, eps=-1), "eps must be a finite number"),
        (lambda: WSConv2d(4, 4, 3, gain=None), "gain must be a finite number"),
        (lambda: WSConv2d(4, 4, 3)(torch.ones(2, 3, 5, 5)), r"input must be \[N, 4\]"),
        (lambda: standardize_weight(torch.ones(3)), r"weight must be \[out, in"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(eg.InvalidArgument, match=message):
        call()
