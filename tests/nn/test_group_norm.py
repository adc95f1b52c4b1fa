import copy
import inspect
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import eachgrad as eg
from eachgrad.kernels.stock import group_norm as stock
from eachgrad.nn.functional import group_norm
from tests.nn import definitions
from tests.nn.definitions import assert_near, derivatives

ACTIVATIONS = st.sampled_from([None, "relu", "silu"])
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@st.composite
def problems(draw, dtype, longest):
    """x in some layout, with a weight and a bias or without, and a function of them."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    groups, size = draw(st.integers(1, 3)), draw(st.lists(st.integers(1, longest), max_size=4))
    shape = (draw(st.integers(1, 2)), groups * draw(st.integers(1, 3)), *size)
    order = draw(st.permutations(range(len(shape))))
    x = torch.randn(*[shape[dim] for dim in order], draw(st.integers(1, 2)), dtype=dtype)[..., 0]
    tensors = {"input": x.movedim(list(range(len(shape))), order)}
    for name in draw(st.sampled_from([["weight", "bias"], ["weight"], ["bias"], []])):
        tensors[name] = torch.randn(shape[1], dtype=dtype)
    options = {"eps": 0.1, "activation": draw(ACTIVATIONS)}

    def bound(function):
        def call(x, *rest):
            return function(x, groups, **dict(zip(list(tensors)[1:], rest, strict=True)), **options)

        return call

    inputs = [tensor.detach().requires_grad_() for tensor in tensors.values()]
    return bound(group_norm), bound(definitions.group_norm), inputs


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
@settings(max_examples=60)
@given(data=st.data())
def test_values_and_two_derivatives_match_the_definition(dtype, tolerance, data):
    function, definition, inputs = data.draw(problems(dtype, longest=5))
    for own, true in zip(
        derivatives(function, inputs), derivatives(definition, inputs), strict=True
    ):
        assert_near(own, true, tolerance)


@given(problems(torch.float64, longest=2))
def test_gradcheck_and_gradgradcheck(problem):
    function, _, inputs = problem
    inputs = [tensor.detach().clone().requires_grad_() for tensor in inputs]
    assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


def layer(activation="silu", **options):
    module = eg.nn.GroupNorm(2, 6, activation=activation, **options)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module


def defined(module, x):
    return definitions.group_norm(x, 2, module.weight, module.bias, activation=module.activation)


@pytest.mark.parametrize("options", [{}, {"affine": False}, {"bias": False}, {"eps": 0.5}])
def test_it_is_a_drop_in(options):
    if not options.keys() <= inspect.signature(torch.nn.GroupNorm).parameters.keys():
        pytest.skip("this release's own layer lacks the option")
    ours, theirs = layer(None, **options), torch.nn.GroupNorm(2, 6, **options)
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(3, 6, 5)
    assert_near(ours(x), theirs(x), 1e-6)
    assert repr(ours) == repr(theirs)
    assert repr(layer("relu")).endswith("activation='relu')")


def test_a_layer_without_a_bias():
    module, x = layer(None, bias=False), torch.randn(3, 6, 5)
    assert list(module.state_dict()) == ["weight"]
    assert_near(module(x), torch.group_norm(x, 2, module.weight), 1e-6)
    module.reset_parameters()
    assert torch.equal(module.weight, torch.ones(6))


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("size", [(40,), (9, 11), (3, 4, 5)])
def test_dtype_and_format_are_kept_and_a_large_mean_is_survived(size, channels_last, dtype, tuned):
    mean = 100 if dtype == torch.bfloat16 else 1000
    module = layer().to(dtype)
    x = stock.packed((torch.randn(2, 6, *size) + mean).to(dtype), channels_last).requires_grad_()
    grad, inputs = torch.randn_like(x), [x, *module.parameters()]
    with eg.tuned_kernels(tuned):
        output = module(x)
        grads = torch.autograd.grad(output, inputs, grad)
    assert (output.dtype, output.stride()) == (dtype, x.stride())
    expected = defined(module, x)
    # Stock kernels err by about the input's own rounding.
    tolerance = max(TOLERANCES[dtype], 0 if tuned or dtype == torch.float64 else 5e-4)
    assert_near(output, expected, tolerance)
    for own, true in zip(grads, torch.autograd.grad(expected, inputs, grad.double()), strict=True):
        assert_near(own, true, tolerance)


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("shape", [(2, 1, 9, 9), (2, 64, 1, 1), (2, 8, 1, 9), (2, 1, 3, 4, 5)])
def test_a_large_mean_where_the_format_is_ambiguous(shape, tuned):
    x = torch.randn(shape[0], *shape[2:], shape[1]).add_(1000).movedim(-1, 1)
    with eg.tuned_kernels(tuned):
        assert_near(group_norm(x, 1), definitions.group_norm(x, 1), 5e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_two_derivatives_under_autocast(dtype):
    module, x = layer(), torch.randn(2, 6, 30).to(dtype)
    inputs = [x, *module.parameters()]

    def function(x, weight, bias):
        return group_norm(x, 2, weight, bias, activation="silu")

    with torch.autocast("cpu", dtype):
        actual = derivatives(function, inputs)
    assert actual[0].dtype == dtype
    expected = derivatives(function, [tensor.double() for tensor in inputs])
    for own, true in zip(actual, expected, strict=True):
        assert_near(own, true, 2 * TOLERANCES[dtype])


@pytest.mark.parametrize("shape", [(0, 6, 4), (0, 6), (2, 6, 0)])
def test_empty_inputs(shape):
    x = torch.empty(shape, requires_grad=True)
    layer()(x).sum().backward()
    assert x.grad.shape == shape


def test_the_output_may_change_in_place_but_not_the_input():
    module, x = layer(None), torch.randn(2, 6, 5, requires_grad=True)
    (grad,) = torch.autograd.grad(module(x).relu_().sum(), x)
    assert_near(grad, torch.autograd.grad(defined(module, x).relu().sum(), x)[0], 1e-5)
    hidden = x * 1
    output = module(hidden)
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def through_hooks(pack, unpack):
    def run(module, x):
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return module(x)

    return run


def traced(trace):
    def run(module, x):
        with warnings.catch_warnings(action="ignore"):
            return trace(module, torch.randn_like(x))(x)

    return run


WRAPPERS = {
    "checkpoint": lambda module, x: checkpoint(module, x, use_reentrant=False),
    "reentrant checkpoint": lambda module, x: checkpoint(module, x, use_reentrant=True),
    "restriding hooks": through_hooks(lambda t: t.mT.contiguous(), lambda t: t.mT),
    "narrowing hooks": through_hooks(lambda t: t.float(), lambda t: t),
    "vmap": lambda module, x: torch.vmap(module)(x[:, None])[:, 0],
    "deepcopy": lambda module, x: copy.deepcopy(module)(x),
    "fx": traced(lambda module, x: torch.fx.symbolic_trace(module)),
    "make_fx": traced(lambda module, x: make_fx(module)(x)),
}
if hasattr(torch.jit, "script"):  # torch 2.16 has neither.
    WRAPPERS["jit.trace"] = traced(torch.jit.trace)
    WRAPPERS["jit.script"] = traced(lambda module, x: torch.jit.script(module))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.filterwarnings("ignore:`torch.jit.:DeprecationWarning")
def test_under_pytorchs_own_machinery(wrapper):
    module, x = layer(), torch.randn(2, 6, 4, 5, requires_grad=True)
    output, expected = WRAPPERS[wrapper](module, x), defined(module, x)
    output.square().sum().backward()
    assert_near(output, expected, 1e-5)
    assert_near(x.grad, torch.autograd.grad(expected.square().sum(), x)[0], 1e-5)


def test_forward_mode_and_batched_gradients():
    module, x, tangent = layer(), torch.randn(2, 6, 3), torch.randn(2, 6, 3)
    jacobian = torch.autograd.functional.jacobian(lambda x: defined(module, x), x)
    assert_near(torch.autograd.functional.jacobian(module, x, vectorize=True), jacobian, 1e-5)
    assert_near(torch.func.jacrev(module)(x), jacobian, 1e-5)
    with forward_ad.dual_level():
        pushed = forward_ad.unpack_dual(module(forward_ad.make_dual(x, tangent))).tangent
    assert_near(pushed, torch.tensordot(jacobian, tangent, 3), 1e-5)


def test_inference_mode_and_the_meta_device():
    module, x = layer(), torch.randn(2, 6, 3)
    with torch.inference_mode():
        assert_near(module(x.clone()), defined(module, x), 1e-5)
    assert module.to("meta")(x.to("meta")).shape == x.shape


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eg.nn.GroupNorm(4, 6), r"6 channels do not divide into 4 groups.*\[1, 2, 3, 6\]"),
        (lambda: eg.nn.GroupNorm(0, 6), "num_groups must be an integer of 1 or more"),
        (lambda: eg.nn.GroupNorm(2.0, 6), "num_groups must be an integer"),
        (lambda: eg.nn.GroupNorm(2, -6), "num_channels must be an integer"),
        (lambda: eg.nn.GroupNorm(2, 6, eps=-1), "eps must be a finite number"),
        (lambda: eg.nn.GroupNorm(2, 6, activation="gelu"), "'relu', 'silu' or None, not 'gelu'"),
        (lambda: eg.nn.GroupNorm(2, 6, activation=torch.nn.ReLU()), "'relu', 'silu' or None"),
        (lambda: layer()(torch.randn(6)), "Add a batch dimension"),
        (lambda: layer()(torch.randn(2, 4, 6)), r"has 4 channels, but weight is \[6\]"),
        (lambda: layer(affine=False)(torch.randn(2, 5, 6)), "5 channels do not divide"),
        (lambda: layer()(torch.ones(2, 6, dtype=torch.int64)), "must be floating-point"),
        (lambda: layer()([1.0]), "input must be a tensor, not list"),
        (lambda: group_norm(torch.randn(2, 6), 2, None, torch.ones(6, 1)), r"bias is \[6, 1\]"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(eg.InvalidArgument, match=message):
        call()
