"""Float16 gradients neither underflow nor overflow, whatever the size of a record's loss."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import eachgrad as eg
from tests.gradients.battery import assert_quantities, in_dtype, joined, one_pass_per_loss
from tests.gradients.test_hazards import Reorder, opaque
from tests.zoo import CASES, RAGGED, oracle, trainable
from tests.zoo.cases import chain

SIZES = torch.tensor([1e-12, 1e-7, 1.0, 1e5, 1e9])  # Of each record's loss.


def assert_each_record_is_close(found, expected, tolerance=5e-3):
    for name, rows in expected.items():
        errors = (found[name] - rows).reshape(len(rows), -1).norm(dim=1)
        assert (errors <= tolerance * rows.reshape(len(rows), -1).norm(dim=1)).all(), name


def assert_as_in_float64(model, losses_of, x, tolerance=5e-3):
    twin = copy.deepcopy(model).double()
    expected = one_pass_per_loss(losses_of(twin, x.double()), trainable(twin))
    with torch.autocast("cpu", torch.float16):
        grads = eg.per_sample(losses_of(model, x), model)
    assert_each_record_is_close(grads.stack(), expected, tolerance)
    norms = joined(expected, 1).norm(dim=1)
    torch.testing.assert_close(grads.norms().double(), norms, rtol=tolerance, atol=0)


def test_a_mean_over_a_million_pixels():
    def losses_of(model, x):
        return (model(x).to(x.dtype) - 1).square().mean((1, 2)) * torch.tensor([1, 1e-4])

    assert_as_in_float64(
        chain(nn.Linear(1, 2), nn.Linear(2, 1)), losses_of, torch.rand(2, 2**20, 1)
    )


def test_a_value_that_is_spread_over_a_million_pixels_and_averaged_again():
    def losses_of(model, x):
        pixels = (model[0](x[:, :2]) + x.to(model[0](x[:, :2]).dtype)).tanh()
        return model[1](pixels.mean(1, keepdim=True)).to(x.dtype)[:, 0]

    model = nn.ModuleList([nn.Linear(2, 1), nn.Linear(1, 1)])
    assert_as_in_float64(model, losses_of, torch.rand(2, 2**20))


@pytest.mark.parametrize("gain", [2**-7, 2**7])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_gradient_that_vanishes_or_explodes_on_its_way(gain, frozen):
    def losses_of(model, x):
        for layer in model:
            x = layer(x)
            x = x.detach() + gain * (x - x.detach())
        return x.float().sum(1)

    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(6)))
    model[1:].requires_grad_(not frozen)
    assert_as_in_float64(model, losses_of, torch.randn(3, 6))


MODELS = {
    name: (CASES | RAGGED)[name]
    for name in """
        unet2d vit gru tied_embedding layer_called_twice custom_function weight_standardised
        checkpointing embedding_bag patients_slices masked_tokens loop_over_records
    """.split()  # noqa: SIM905
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("how", ["autocast", "half"])
def test_losses_of_every_size_in_one_batch(name, how):
    case = in_dtype(MODELS[name](), torch.float16)
    rows = joined(oracle(in_dtype(case, torch.float64)), 1) * SIZES[:, None]
    case = in_dtype(case, torch.float32) if how == "autocast" else case
    with torch.autocast("cpu", torch.float16, enabled=how == "autocast"):
        losses = case.losses(case.model(*case.inputs).float(), case.targets) * SIZES
    grads = eg.per_sample(losses, case.model)
    assert_each_record_is_close({name: joined(grads.stack(), 1)}, {name: rows}, 2e-2)
    torch.testing.assert_close(grads.norms().double(), rows.norm(dim=1), rtol=2e-2, atol=0)
    assert_each_record_is_close(
        {name: joined(grads.sum(1 / SIZES))[None]}, {name: (1 / SIZES.double() @ rows)[None]}, 2e-2
    )


def test_every_quantity_agrees_with_the_stack():
    model = chain(nn.Linear(8, 9), nn.Linear(9, 8))
    with torch.autocast("cpu", torch.float16):
        losses = model(torch.randn(5, 2, 8)).float().sum((1, 2)) * torch.arange(1, 6) ** 2 * 1e-9
    grads = eg.per_sample(losses, model)
    assert_quantities(grads, grads.stack(), 1e-5)


HARD_PATHS = {
    "probed": lambda m, x: Reorder.apply(opaque(m[0](x)).tanh(), torch.tensor([2, 0, 1, 4, 3])),
    "product of weights": lambda m, x: x @ (m[0].weight @ m[1].weight),
    "no rule": lambda m, x: torch.lerp(m[0](x), x.to(m[0](x).dtype), m[1].bias.to(m[0](x).dtype)),
    "interacting": lambda m, x: m[1](F.batch_norm(m[0](x).tanh(), None, None, training=True)),
    "two losses": lambda m, x: m[1](m[0](x)).float() * 1e-6 + m[0](x).float(),
}


@pytest.mark.parametrize("path", HARD_PATHS)
def test_the_probe_and_the_generic_path_are_scaled_too(path):
    def losses_of(model, x):
        return (HARD_PATHS[path](model, x).to(x.dtype) - 3).square().sum(1) * SIZES

    model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
    assert_as_in_float64(model, losses_of, torch.randn(5, 4), 5e-2)  # BatchNorm's terms cancel.


def test_one_record_changes_no_bit_of_another():
    model, x = chain(nn.Linear(4, 6), nn.Linear(6, 2)), torch.randn(3, 4)

    def stack(factor):
        with torch.autocast("cpu", torch.float16):
            losses = model(x).float().square().sum(1) * torch.tensor([factor, 1e-8, 1])
        return joined(eg.per_sample(losses, model).stack(), 1)

    for factor in (0.0, 1e12, math.inf, math.nan):
        assert torch.equal(stack(factor)[1:], stack(1.0)[1:])
        assert stack(factor)[0].isfinite().all() == math.isfinite(factor)


def test_a_nan_that_is_masked_further_down_spoils_nothing():
    def losses_of(model, x):
        return (model(x).relu().sqrt() * 0.5).to(x.dtype).sum(1) * 1e-9

    assert_as_in_float64(nn.Linear(4, 8), losses_of, torch.randn(5, 4), 5e-2)


def test_hooks_are_still_told_apart():
    model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def run(hook):
        with torch.autocast("cpu", torch.float16):
            hidden = model[0](torch.ones(3, 4))
            hidden.register_hook(hook)
            return eg.per_sample((hidden + model[1](hidden)).float().sum(1), model).norms()

    with pytest.raises(eg.EachgradError, match="hook changes"):
        run(lambda grad: grad.flip(1))
    assert (run(lambda grad: None) > 0).all()


def test_no_value_is_read():
    model = nn.ModuleList([nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)]).half().to("meta")
    hidden = model[0](torch.empty(3, 2, 4, dtype=torch.float16, device="meta"))
    hidden.register_hook(lambda grad: None)
    losses = (hidden + model[2](model[1](hidden))).float().mean((1, 2))
    assert eg.per_sample(losses, model).sum()["0.weight"].shape == (4, 4)


class Clamped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad.clamp(-0.01, 0.01))


def test_a_backward_function_that_clamps_is_given_true_sizes():
    def losses_of(model, x):
        return model[1](Clamped.apply(model[0](x))).to(x.dtype).sum(1) * torch.tensor([1e-2, 1, 9])

    model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
    assert_as_in_float64(model, losses_of, torch.randn(3, 4))


def test_check_scales_its_own_backward_passes():
    model = chain(nn.Linear(4, 6), nn.Linear(6, 2))
    with torch.autocast("cpu", torch.float16):
        losses = model(torch.randn(5, 4)).float().square().sum(1) * SIZES
    assert eg.check(losses, model, tolerance=5e-3) > 0


FACTORS = {
    "a wide tensor": lambda y, size: y * torch.full((3, 4), size),
    "a broadcast one": lambda y, size: torch.full((2, 3, 4), size).mul(y).sum(0),
    "a divisor": lambda y, size: y / torch.full((3, 4), 1 / size),
    "a number": lambda y, size: y * size,
    "a count": lambda y, size: y.sum(1, keepdim=True) / (1 / size),
    "a checkpoint": lambda y, size: checkpoint(y.mul, torch.full((4,), size), use_reentrant=False),
}


@pytest.mark.parametrize("factor", FACTORS)
@pytest.mark.parametrize("size", [1e-12, 1e9])
def test_one_operation_that_scales_and_narrows(factor, size):
    def losses_of(model, x):
        return FACTORS[factor](model(x), size).sum(1)

    assert_as_in_float64(nn.Linear(4, 4), losses_of, torch.randn(3, 4))


def test_a_slope_beyond_the_range_of_float16():
    weight = torch.ones(2, dtype=torch.float16, requires_grad=True)
    x = torch.tensor([[2.0**-18, 2.0**-22], [2.0**-20, 2.0**-17]], dtype=torch.float16)
    grads = eg.per_sample((x * weight).log().sum(1), {"w": weight})
    torch.testing.assert_close(grads.stack()["w"], torch.ones(2, 2), rtol=1e-3, atol=0)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex_halves():
    weight, x = torch.ones(2, 2, requires_grad=True), torch.randn(5, 2, 2)
    pairs = torch.view_as_real(torch.view_as_complex((x * weight).half()).clone())
    grads = eg.per_sample(pairs.float().sum((1, 2)) * SIZES, {"w": weight})
    assert_each_record_is_close(grads.stack(), {"w": x * SIZES[:, None, None]})
