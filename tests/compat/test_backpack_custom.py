"""Users' own module extensions, under both libraries."""

from importlib import import_module

import pytest
import torch
from torch import nn

import eachgrad as eg
from eachgrad.compat.backpack import backpack, extend, extensions
from eachgrad.compat.backpack.extensions.firstorder.base import FirstOrderBackpropExtension
from eachgrad.compat.backpack.extensions.module_extension import ModuleExtension
from tests.compat.backpack_problems import (
    OURS,
    THEIRS,
    attribute,
    default_float64,  # noqa: F401
    doubles,
)

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([1.5, -0.5, 2.0, 1.0]))

    def forward(self, x):
        return self.weight * x


def network(api):
    torch.manual_seed(0)
    layers = [nn.Linear(3, 4), Gain(), nn.Tanh(), nn.Linear(4, 4), Gain(), nn.Linear(4, 3)]
    return api.extend(nn.Sequential(*layers).double())


def script(library, name, weight, backpropagate=None, kind=Gain, **options):
    """Run an extension whose rule for ``kind`` has the two given methods."""
    api = import_module(library)
    methods = {"weight": weight, "backpropagate": backpropagate}
    methods = {key: staticmethod(method) for key, method in methods.items() if method}
    base = import_module(f"{library}.extensions.module_extension").ModuleExtension
    extension, model = getattr(api.extensions, name)(**options), network(api)
    rule = type("Rule", (base,), methods)(params=["weight"] if weight else None)
    extension.set_module_extension(kind, rule, overwrite=kind is not Gain)
    with api.backpack(extension):
        api.extend(nn.MSELoss())(model(doubles(5, 3)), doubles(5, 3)).backward()
    return attribute(model, extension.savefield)


def assert_same(*arguments, **options):
    ours, theirs = (script(library, *arguments, **options) for library in (OURS, THEIRS))
    assert len(ours) == 8
    torch.testing.assert_close(ours, theirs)


def test_first_order():
    def weight(ext, module, g_inp, g_out, _):
        return (7 * g_out[0] * module.input0 + g_inp[0] * module.output)[ext.get_subsampling()]

    assert_same("BatchGrad", weight, subsampling=[3, 1])


def diagonal(ext, module, g_inp, g_out, root):
    return 7 * (root * module.input0).square().sum((0, 1))


@pytest.mark.parametrize("factor", [1.0, 0.5])
def test_second_order_follows_the_users_backpropagate(factor):
    # The squares of a diagonal are those of any square root.
    assert_same("DiagGGNExact", diagonal, lambda _, m, i, o, root: factor * m.weight * root)


def test_square_roots_hold_the_chosen_samples():
    def weight(ext, module, g_inp, g_out, root):
        return root * module.input0[ext.get_subsampling()]

    assert_same("SqrtGGNExact", weight, lambda _, m, i, o, root: root, subsampling=[4, 0])


def test_kronecker_factors():
    assert_same("KFLR", diagonal, lambda _, m, i, o, root: m.weight * root)
    assert_same("KFRA", lambda *given: [given[-1]], lambda _, m, i, o, matrix: 3 * matrix)
    with pytest.raises(eg.InvalidArgument, match="transposed Jacobian"):
        script(OURS, "KFLR", diagonal, lambda _, m, i, o, root: root)


def test_the_hessian_arrives_as_signed_square_roots():
    def weight(ext, module, g_inp, g_out, held):
        pairs = zip(held["matrices"], held["signs"], strict=True)
        return sum(sign * diagonal(ext, module, g_inp, g_out, root) for root, sign in pairs)

    def backpropagate(ext, module, g_inp, g_out, held):
        return held | {"matrices": [module.weight * root for root in held["matrices"]]}

    assert_same("DiagHessian", weight, backpropagate)


@pytest.mark.parametrize("name", ["GGNMP", "HMP"])
def test_closures_arrive_as_products(name):
    def weight(ext, module, g_inp, g_out, product):
        return product(module.output[None].detach())

    def backpropagate(ext, module, g_inp, g_out, product):
        return lambda mat: module.weight * product(module.weight * mat)

    ours, theirs = (script(library, name, weight, backpropagate) for library in (OURS, THEIRS))
    torch.testing.assert_close(ours["1.weight"], theirs["1.weight"])


def test_a_rule_for_the_loss_gives_the_columns():
    def columns(ext, module, g_inp, g_out, _):
        return torch.eye(3).double()[:, None].expand(3, 5, 3)

    own = script(OURS, "DiagGGNExact", None, columns, nn.MSELoss)
    usual = script(OURS, "DiagGGNExact", None)
    torch.testing.assert_close(own, {name: 15 / 2 * value for name, value in usual.items()})


class Size(ModuleExtension):
    def weight(self, ext, module, g_inp, g_out, _):
        return module.input0.shape


def test_a_users_own_quantity():
    model = network(import_module(OURS))
    extension = FirstOrderBackpropExtension("size", {Gain: Size(["weight"])})
    extension.savefield = "input_size"
    with pytest.warns(UserWarning, match="no rule for Linear"), backpack(extension):
        model(doubles(5, 3)).sum().backward()
    assert attribute(model, "input_size") == {"1.weight": (5, 4), "4.weight": (5, 4)}


def test_mistakes():
    extension = extensions.BatchGrad()
    extension.set_module_extension(Gain, Size(["weight"]))
    for kind in (Gain, nn.Linear):
        with pytest.raises(ValueError, match="overwrite=True"):
            extension.set_module_extension(kind, Size())
    with pytest.raises(ValueError, match="an instance"):
        extension.set_module_extension(nn.GELU, Size)
    with pytest.raises(NotImplementedError, match="'bias'"):
        Size(["bias"])
    with pytest.raises(eg.InvalidArgument, match=r"returned shape \[5, 4\]"):
        script(OURS, "DiagGGNExact", diagonal, lambda *given: given[-1][0])
    gain = extend(Gain())
    with pytest.raises(eg.InvalidArgument, match="several calls"), backpack(extension):
        gain(gain(torch.randn(2, 4))).sum().backward()
