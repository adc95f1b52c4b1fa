from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from eachgrad import InvalidArgument
from eachgrad.nn.functional import demodulation_coefficients, modulated_conv
from tests.nn import definitions
from tests.nn.definitions import assert_near, derivatives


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


@settings(max_examples=60)
@given(problems())
def test_values_and_two_derivatives_match_the_definition(problem):
    tensors, options, spelled_out = problem
    actual = derivatives(partial(modulated_conv, **options), tensors)
    expected = derivatives(partial(definitions.modulated_conv, **spelled_out), tensors)
    for own, true in zip(actual, expected, strict=True):
        assert_near(own, true, 1e-10)


@given(problems())
def test_gradcheck_and_gradgradcheck(problem):
    tensors, options, _ = problem
    noise = torch.randn_like(modulated_conv(*tensors, **options)[:, :1]).requires_grad_()

    def function(x, weight, styles, noise):
        return modulated_conv(x, weight, styles, noise=noise, **options)

    assert gradcheck(function, [*tensors, noise], fast_mode=True)
    assert gradgradcheck(function, [*tensors, noise], fast_mode=True)


def draw(size=(6, 7), kernel=(3, 3), channels=4):
    return (
        torch.randn(2, channels, *size),
        torch.randn(5, channels, *kernel),
        torch.randn(2, channels),
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", [0, 2, (1, 3), "same"])
def test_plain_styles_give_f_conv2d(padding):
    x, weight, styles = draw(kernel=(2, 5))
    output = modulated_conv(x, weight, torch.ones_like(styles), demodulate=False, padding=padding)
    assert_near(output, F.conv2d(x, weight, padding=padding), 1e-6)


@pytest.mark.parametrize(
    ("options", "stock"),
    [
        ({"up": 2, "resample_filter": (1, 3, 3, 1)}, {"scale_factor": 2, "mode": "bilinear"}),
        ({"up": 3, "resample_filter": (1, 1, 1)}, {"scale_factor": 3, "mode": "nearest"}),
        ({"down": 2, "resample_filter": torch.tensor([0.5, 0.5])}, {"size": 3, "mode": "area"}),
    ],
)
def test_resampling_lines_up_with_f_interpolate(options, stock):
    x = torch.randn(2, 1, 6, 6)
    output = modulated_conv(x, torch.ones(1, 1, 1, 1), torch.ones(2, 1), **options)
    inside = (..., slice(1, -1), slice(1, -1))  # the edge is padded with zeros, not repeated
    assert_near(output[inside], F.interpolate(x, **stock)[inside], 1e-6)


@pytest.mark.parametrize("shape", [(), (4, 5), (2, 1, 4, 5), (2, 5, 4, 5)])
def test_noise_is_added_after_demodulation(shape):
    tensors, noise = draw(), torch.randn(shape)
    expected = definitions.modulated_conv(*tensors, noise=noise)
    assert_near(modulated_conv(*tensors, noise=noise), expected, 1e-6)


def test_coefficients_give_each_modulated_filter_unit_length():
    _, weight, styles = draw()
    lengths = (weight * styles[:, None, :, None, None]).flatten(2).norm(dim=2)
    assert_near(demodulation_coefficients(weight, styles) * lengths, torch.ones(2, 5), 1e-6)
    with torch.autocast("cpu", torch.float16):
        extremes = demodulation_coefficients(
            weight.half(), torch.tensor([[0.0], [6e4]]).expand(2, 4)
        )
    assert_near(extremes[0], torch.full([5], 1e4), 1e-6)
    assert_near(extremes[1] * 6e4, 1 / weight.half().float().flatten(1).norm(dim=1), 1e-6)


@pytest.mark.parametrize("mode", ["half", "half input", "autocast"])
@pytest.mark.parametrize("demodulate", [True, False])
@pytest.mark.parametrize("size", [0, 1e-4, 1, 300, 12_000])
def test_float16_is_safe_for_any_styles(size, demodulate, mode):
    x, weight, styles = draw(channels=32)
    styles[0] *= size
    tensors = [(10 * x).half(), (weight * (1 if demodulate else 1e-3)).half(), styles.half()]
    options = {"demodulate": demodulate, "up": 2, "resample_filter": torch.full((2, 2), 0.25)}
    wide = [tensor.double().requires_grad_() for tensor in tensors]
    expected = definitions.modulated_conv(*wide, **options)
    grad = torch.randn_like(expected).mul(1e-3).half()

    first_float32 = {"half": 3, "half input": 1, "autocast": 0}[mode]
    tensors[first_float32:] = [tensor.float() for tensor in tensors[first_float32:]]
    with torch.autocast("cpu", torch.float16, enabled=mode == "autocast"):
        output = modulated_conv(*[tensor.requires_grad_() for tensor in tensors], **options)
    assert output.dtype == torch.float16
    actual = [output, *torch.autograd.grad(output, tensors, grad)]
    truth = [expected, *torch.autograd.grad(expected, wide, grad.double())]
    for own, true in zip(actual, truth, strict=True):
        assert_near(own / true.abs().max(), true / true.abs().max(), 5e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_two_derivatives_under_autocast(dtype):
    tensors = draw()
    with torch.autocast("cpu", dtype):
        actual = derivatives(partial(modulated_conv, down=2, resample_filter=(1, 1)), tensors)
    definition = partial(definitions.modulated_conv, down=2, resample_filter=torch.ones(2, 2) / 4)
    assert actual[0].dtype == dtype
    for own, true in zip(actual, derivatives(definition, tensors), strict=True):
        assert_near(own, true, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("options", [{"up": 2}, {"down": 2}, {"up": 3, "down": 2}])
def test_a_learned_filter_forward_mode_and_batched_gradients(options):
    x, weight, styles = (tensor.double() for tensor in draw(size=(4, 4), channels=2))
    taps = torch.rand(3).double()

    def function(x, taps):
        return modulated_conv(x, weight, styles, resample_filter=taps, padding=1, **options)

    checks = {"fast_mode": True, "check_forward_ad": True, "check_batched_grad": True}
    assert gradcheck(function, (x.requires_grad_(), taps), **checks)
    assert gradcheck(function, (x, taps.requires_grad_()), **checks)


def test_second_derivatives_do_not_loop_over_channels():
    def convolutions(channels):
        tensors = (
            torch.randn(1, channels, 4, 4),
            torch.randn(2, channels, 3, 3),
            torch.randn(1, channels),
        )
        with torch.autograd.profiler.profile() as profile:
            derivatives(partial(modulated_conv, down=2, resample_filter=(1, 1)), tensors)
        return sum(event.name == "aten::_convolution" for event in profile.function_events)

    assert convolutions(2) == convolutions(6) > 0


def test_no_tensor_outgrows_the_weight():
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes = [leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
            self.largest = max([self.largest, *sizes])
            return result

    tensors = torch.randn(4, 16, 2, 2), torch.randn(16, 16, 3, 3), torch.randn(4, 16)
    with Sizes() as seen:
        derivatives(partial(modulated_conv, padding=1), tensors)
    assert seen.largest == tensors[1].numel()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_empty_batches_and_channels_last(dtype):
    x, weight, styles = (tensor.to(dtype) for tensor in draw())
    function = partial(modulated_conv, up=2, padding=1, resample_filter=(1, 3, 3, 1))
    assert function(x[:0], weight, styles[:0]).shape == (0, 5, 12, 14)
    output = function(x.contiguous(memory_format=torch.channels_last), weight, styles)
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert_near(output, function(x, weight, styles), 8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(4, 6, 7)}, r"x must be \[N, 4\] and 2 spatial"),
        ({"x": torch.ones(2, 3, 6, 7)}, r"x must be \[N, 4\]"),
        ({"x": torch.ones(2, 4, 2, 7)}, "too small"),
        ({"x": torch.ones(2, 4, 6, 7, dtype=torch.uint8)}, "x must be floating-point"),
        ({"weight": torch.ones(5, 4)}, r"weight must be \[out, in, \*kernel\]"),
        ({"weight": torch.ones(0, 4, 3, 3)}, "none empty"),
        ({"styles": torch.ones(2, 5)}, r"styles must be \[N, 4\]"),
        ({"styles": torch.ones(4)}, r"styles must be \[N, 4\]"),
        ({"styles": torch.ones(1, 4)}, "x has 2 samples and styles has 1"),
        ({"styles": None}, "styles must be a tensor"),
        ({"up": 0}, "up must be an integer of 1 or more"),
        ({"up": True}, "up must be an integer"),
        ({"down": 0.5}, "down must be an integer"),
        ({"padding": (1, 2, 3)}, "padding must be"),
        ({"padding": "full"}, "padding must be"),
        ({"padding": 1.5}, "padding must be"),
        ({"resample_filter": (1, -1)}, "whose sum is finite and not zero"),
        ({"resample_filter": "bilinear"}, "resample_filter must be a tensor, or numbers"),
        ({"resample_filter": torch.ones(2, 2, 2)}, "a vector of taps or have 2 dimensions"),
        ({"noise": torch.ones(2, 1, 6, 7)}, r"The usual shape is \[2, 1, 4, 5\]"),
        ({"noise": torch.ones(3, 2, 5, 4, 5)}, "does not broadcast"),
        ({"eps": float("nan")}, "eps must be a finite number"),
    ],
)
def test_bad_arguments(change, message):
    arguments = dict(zip(["x", "weight", "styles"], draw(), strict=True))
    with pytest.raises(InvalidArgument, match=message):
        modulated_conv(**arguments | change)
