"""The same script under the real BackPACK and under the drop-in, wherever BackPACK is right."""

import inspect
from importlib import import_module

import backpack as real
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from eachgrad.compat.backpack import extensions
from eachgrad.compat.backpack.extensions.secondorder.hbp import hbp_options
from tests.compat import backpack_problems as problems
from tests.compat.backpack_problems import (
    OURS,
    THEIRS,
    default_float64,  # noqa: F401
    doubles,
    run,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*transpose"),
    pytest.mark.filterwarnings("ignore:Full backward hook"),
    pytest.mark.filterwarnings("ignore:Using a non-tuple sequence"),
]

FIRST_ORDER = ["BatchGrad", "BatchL2Grad", "SumGradSquared", "Variance"]
DIAG_GGN = ["DiagGGNExact", "BatchDiagGGNExact"]
EXACT = [*FIRST_ORDER, *DIAG_GGN, "SqrtGGNExact", "DiagHessian", "BatchDiagHessian"]
COVERED = {
    "mlp": [*EXACT, "KFLR", "KFRA", "GGNMP", "HMP"],
    "cnn": [*EXACT, "KFLR", "KFRA", "GGNMP", "HMP"],
    "conv1d": [*EXACT, "KFLR", "KFRA"],
    "conv3d": [*EXACT, "KFLR", "KFRA"],
    "grouped": [name for name in EXACT if name != "BatchL2Grad"],
    "residual": [*FIRST_ORDER, *DIAG_GGN, "SqrtGGNExact"],
    "recurrent": [*FIRST_ORDER, *DIAG_GGN],
}


def assert_same(build, make_loss, *arguments, **options):
    ours, theirs = (run(api, build, make_loss(), *arguments, **options) for api in (OURS, THEIRS))
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize(("model", "name"), [(m, n) for m in COVERED for n in COVERED[m]])
def test_every_extension_on_every_layer(model, name):
    assert_same(getattr(problems, model), nn.CrossEntropyLoss, name)


def test_grouped_norms_are_those_of_backpacks_gradients_unlike_its_own():
    ours, faulty, grads = (
        run(library, problems.grouped, nn.CrossEntropyLoss(), name)[0]
        for library, name in [(OURS, "BatchL2Grad"), (THEIRS, "BatchL2Grad"), (THEIRS, "BatchGrad")]
    )
    torch.testing.assert_close(ours, {n: g.flatten(1).square().sum(1) for n, g in grads.items()})
    assert not torch.allclose(ours["0.weight"], faulty["0.weight"])


@pytest.mark.parametrize("name", COVERED["mlp"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss, nn.MSELoss, nn.BCEWithLogitsLoss])
def test_every_loss_and_reduction(name, reduction, loss):
    if loss is nn.BCEWithLogitsLoss and name in ("KFRA", "GGNMP", "HMP"):
        name = "KFLR"  # BackPACK lacks these three.
    build = problems.one_logit if loss is nn.BCEWithLogitsLoss else problems.mlp
    assert_same(build, lambda: loss(reduction=reduction), name)


@pytest.mark.parametrize("name", [*EXACT, "KFLR"])
def test_a_label_per_position(name):
    assert_same(problems.tokens, nn.CrossEntropyLoss, name)


@pytest.mark.parametrize("name", ["BatchGrad", "SqrtGGNExact"])
def test_subsampling(name):
    assert_same(problems.cnn, nn.CrossEntropyLoss, name, subsampling=[2, 0, 2, -1])


@pytest.mark.parametrize(
    ("sampled", "exact"),
    [
        ("DiagGGNMC", "DiagGGNExact"),
        ("BatchDiagGGNMC", "BatchDiagGGNExact"),
        ("SqrtGGNMC", "SqrtGGNExact"),
        ("KFAC", "KFLR"),
    ],
)
def test_monte_carlo_converges_to_backpacks_exact_value(sampled, exact):
    ours = run(OURS, problems.mlp, nn.CrossEntropyLoss(), sampled, mc_samples=300)[0]
    theirs = run(THEIRS, problems.mlp, nn.CrossEntropyLoss(), exact)[0]
    for name, value in ours.items():
        pair = [value, theirs[name]]
        if sampled == "SqrtGGNMC":
            assert value.shape == (300, *theirs[name].shape[1:])
            pair = [torch.einsum("vni,vnj->nij", *[root.flatten(2)] * 2) for root in pair]
        found, expected = (factors[0] for factors in pair) if sampled == "KFAC" else pair
        assert 0 < (found - expected).norm() < 0.15 * expected.norm()


@pytest.mark.parametrize("curvature", ["hessian", "ggn", "pch-clip", "pch-abs"])
def test_hessian_backpropagation(curvature):
    expectation = hbp_options.ExpectationApproximation.BOTEV_MARTENS
    assert_same(problems.mlp, nn.MSELoss, "HBP", curvature, "sum", "average", expectation)


@pytest.mark.parametrize("modify", ["clip", "abs"])
@pytest.mark.parametrize("build", [problems.mlp, problems.cnn])
def test_pchmp_is_backpacks_without_its_second_factor_of_the_gradient(build, modify, monkeypatch):
    base = import_module("backpack.extensions.curvmatprod.pchmp.pchmpbase").PCHMPBase
    ours, faulty = (
        run(api, build, nn.CrossEntropyLoss(), "PCHMP", modify=modify)[0] for api in (OURS, THEIRS)
    )
    assert not all(map(torch.allclose, ours.values(), faulty.values()))

    def mended(self, ext, module, g_inp, g_out, mat, modify):
        residual = self.derivatives.hessian_diagonal(module, g_inp, g_out)
        return self.modifications[modify](residual) * mat

    monkeypatch.setattr(base, "modified_residual_mat_prod", mended)
    assert_same(build, nn.CrossEntropyLoss, "PCHMP", modify=modify)


@pytest.mark.parametrize("name", ["GGNMP", "HMP"])
def test_closures_through_training_mode_batch_norm(name):
    def build(_):
        return [nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3)], doubles(5, 3)

    assert_same(build, nn.MSELoss, name)


@pytest.mark.parametrize("name", real.extensions.__all__)
def test_extensions_have_the_same_home_and_arguments(name):
    ours, theirs = getattr(extensions, name), getattr(real.extensions, name)
    assert ours.__module__ == f"eachgrad.compat.{theirs.__module__}"
    ours_takes, theirs_takes = (
        [(p.name, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (ours, theirs)
    )
    assert ours_takes == theirs_takes
    if name != "HBP":
        assert ours().savefield == theirs().savefield
        # A script's own rule for a layer that BackPACK lacks must not need `overwrite`.
        assert set(ours._built_in) <= theirs()._BackpropExtension__module_extensions.keys()


def both(module):
    return [import_module(f"{library}.{module}") for library in (OURS, THEIRS)]


def test_hessianfree():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    model.spare = nn.Parameter(doubles(2))
    parameters, outputs = list(model.parameters()), model(doubles(5, 3))
    loss, v, w = outputs.logsumexp(1).sum(), [doubles(*p.shape) for p in parameters], doubles(5, 2)
    grads = torch.autograd.grad(loss, parameters[1:], create_graph=True)
    for module, name, arguments in [
        ("rop", "R_op", (outputs, parameters, v)),
        ("rop", "jacobian_vector_product", ((outputs, loss), parameters, v)),
        ("lop", "L_op", (outputs, parameters, w)),
        ("lop", "transposed_jacobian_vector_product", (outputs, parameters, w, True, False)),
        ("hvp", "hessian_vector_product", (loss, parameters, v)),
        ("hvp", "hessian_vector_product", (loss, parameters[1:], v[1:], grads, False)),
        ("ggnvp", "ggn_vector_product", (loss, outputs, model, v)),
        ("ggnvp", "ggn_vector_product_from_plist", (loss, outputs, parameters[1:3], v[1:3])),
    ]:
        ours, theirs = (getattr(api, name)(*arguments) for api in both(f"hessianfree.{module}"))
        torch.testing.assert_close(ours, theirs)
        assert type(ours) is tuple
        assert any(part.requires_grad for part in ours) == (arguments[-1] is False)


@given(st.integers(1, 3), *[st.integers(1, 2)] * 4, st.integers(0, 1), st.booleans())
def test_conv_utilities(rank, groups, kernel, stride, dilation, padding, sum_batch):
    ours, theirs = both("utils.conv")
    for name in ("get_conv_module", "get_conv_function"):
        assert getattr(ours, name)(rank) is getattr(theirs, name)(rank)
    module = ours.get_conv_module(rank)(2, 4, kernel, stride, padding, dilation, groups).double()
    x = doubles(3, 2, *[4, 3, 5][:rank])
    root = doubles(2, *module(x).shape)
    for name, arguments in [
        ("unfold_input", (module, x)),
        ("unfold_by_conv", (x, module)),
        ("get_weight_gradient_factors", (x, root[0], module)),
        ("extract_weight_diagonal", (module, theirs.unfold_input(module, x), root, sum_batch)),
        ("extract_bias_diagonal", (module, root, sum_batch)),
    ]:
        torch.testing.assert_close(
            getattr(ours, name)(*arguments), getattr(theirs, name)(*arguments)
        )


def test_other_utilities():
    x = doubles(2, 3, 4)
    torch.testing.assert_close(
        *(api.subsample(x, 1, [2, 2, 0]) for api in both("utils.subsampling"))
    )
    lists = (
        api.vector_to_parameter_list(x.flatten(), x) for api in both("utils.convert_parameters")
    )
    torch.testing.assert_close(*lists)


@pytest.mark.parametrize("retain_graph", [False, True])
def test_the_hook_sees_the_same_modules_in_the_same_order(retain_graph):
    def script(library):
        api, seen = import_module(library), []
        torch.manual_seed(0)
        layers, x = problems.mlp(library)
        model, loss = api.extend(nn.Sequential(*layers).double()), api.extend(nn.MSELoss())

        def hook(module):
            values = [p.batch_l2 for p in module.parameters()]
            seen.append({type(module).__name__: [module.input0, module.output, *values]})

        total = loss(model(x), doubles(4, 3))
        assert hasattr(model[0], "input0")
        options = {"extension_hook": hook, "retain_graph": retain_graph}
        with api.backpack(api.extensions.BatchL2Grad(), **options) as nothing:
            total.backward(retain_graph=retain_graph)
        assert nothing is None
        assert [hasattr(m, "output") for m in [*model, loss]] == [retain_graph] * 7
        return seen

    torch.testing.assert_close(script(OURS), script(THEIRS))


@pytest.mark.parametrize("name", FIRST_ORDER)
def test_first_order_quantities_are_differentiable(name):
    def script(library):
        api = import_module(library)
        torch.manual_seed(0)
        body, head = nn.Linear(3, 4).double(), api.extend(nn.Linear(4, 2).double())
        loss, extension = (
            head(body(doubles(5, 3)).tanh()).sin().mean(),
            getattr(api.extensions, name)(),
        )
        with api.backpack(extension):
            torch.autograd.grad(loss, [body.weight, head.weight], create_graph=True)
        value = getattr(head.weight, extension.savefield)
        return value, torch.autograd.grad(value.square().sum(), [body.weight, head.weight])

    torch.testing.assert_close(script(OURS), script(THEIRS))
