"""Each criterion's square root against its Hessian by autograd. The outputs are the parameter."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import eachgrad as eg
from eachgrad.curvature import criteria, memory
from tests.curvature.oracle import hessian

shapes = st.lists(st.integers(1, 3), min_size=1, max_size=3).map(tuple)
reductions = st.sampled_from(["mean", "sum", "none"])


def logits(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def positive(*shape):
    return torch.rand(shape, dtype=torch.float64) + 0.1


def curvature_of(outputs, targets, criterion, **options):
    return eg.ggn(outputs * 1, targets, criterion, {"x": outputs}, **options)


def check(outputs, targets, criterion):
    expected = hessian(criterion(outputs, targets).sum(), {"x": outputs})
    curvature = curvature_of(outputs, targets, criterion)
    root, v = curvature.sqrt()["x"].reshape(-1, outputs.numel()), torch.randn_like(expected[0])
    assert len(root) == outputs.numel()
    found = root.T @ root, curvature.kronecker()["x"].dense(), curvature.matvec(v)
    torch.testing.assert_close(found, (expected, expected, expected @ v), rtol=0, atol=1e-12)


@given(
    shapes,
    st.integers(1, 4),
    reductions,
    st.booleans(),
    st.sampled_from([0.0, 0.2]),
    st.sampled_from(["probabilities", -100, 1]),
    st.booleans(),
)
def test_cross_entropy(shape, classes, reduction, weighted, smoothing, ignored, as_module):
    outputs = logits(shape[0], classes, *shape[1:])
    options = {"reduction": reduction, "label_smoothing": smoothing}
    options["weight"] = positive(classes) if weighted else None
    if ignored == "probabilities":
        targets = positive(*outputs.shape)
    else:
        targets = torch.randint(classes, shape).masked_fill(torch.rand(shape) < 0.3, ignored)
        targets.view(-1)[0], options["ignore_index"] = 0, ignored
    criterion = nn.CrossEntropyLoss(**options) if as_module else partial(F.cross_entropy, **options)
    check(outputs, targets, criterion)


@given(shapes, reductions)
def test_squared_error(shape, reduction):
    check(logits(*shape), positive(*shape), nn.MSELoss(reduction=reduction))


@given(shapes, reductions, st.booleans())
def test_binary_cross_entropy(shape, reduction, weighted):
    weights = (
        {"weight": positive(*shape), "pos_weight": 3 * positive(shape[-1])} if weighted else {}
    )
    criterion = nn.BCEWithLogitsLoss(reduction=reduction, **weights)
    check(logits(*shape), torch.rand(shape).double(), criterion)


class Doubled(nn.MSELoss):
    def forward(self, outputs, targets):
        return 2 * super().forward(outputs, targets)


class Tripled(nn.MSELoss):
    def __call__(self, outputs, targets):
        return 3 * super().__call__(outputs, targets)


OTHERS = {
    "huber": (nn.HuberLoss(), ()),
    "poisson": (nn.PoissonNLLLoss(), ()),
    "subclass": (Doubled(), ()),
    "own call": (Tripled(), ()),
    "weighted": (partial(F.mse_loss, weight=torch.arange(24.0).view(2, 3, 4)), ()),
    "classes last": (lambda x, y: -(x.log_softmax(-1) * y).mean(), (2,)),
    "norm": (lambda x, y: (x - y).flatten(1).norm(dim=1), (1, 2)),
    "faint link": (lambda x, y: x.exp().sum() + 1e-9 * x.sum(1).square().sum(), (1,)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_convex_loss_in_the_smallest_blocks(name):
    (criterion, dims), outputs, targets = OTHERS[name], logits(2, 3, 4), positive(2, 3, 4)
    check(outputs, targets, criterion)
    product = criteria._hessian_product(outputs.detach(), targets, criterion, None)
    assert criteria._linked_dims(product, outputs.detach()) == dims


@pytest.mark.parametrize("criterion", [F.cross_entropy, F.mse_loss, F.huber_loss])
def test_monte_carlo_has_the_exact_mean(criterion):
    outputs, targets = logits(2, 3, 2), positive(2, 3, 2)
    v = torch.randn(12).double()
    exact, sampled = (
        curvature_of(outputs, targets, criterion, mc_samples=count).matvec(v)
        for count in (None, 3000)
    )
    assert 0 < (sampled - exact).norm() < 0.08 * exact.norm()


def test_confident_predictions_keep_their_digits():
    outputs = torch.tensor([[30.0, 0.0, -200.0], [-200.0, 0.0, 25.0]], requires_grad=True)
    labels, p = torch.tensor([0, 2]), outputs.detach().double().softmax(1)
    found = curvature_of(outputs, labels, F.cross_entropy).diagonal()["x"]
    expected = p * (p.roll(1, 1) + p.roll(2, 1)) / 2
    torch.testing.assert_close(found, expected.float(), rtol=1e-5, atol=0)
    # By autograd this Hessian is all rounding error, which is no sign of a concave loss.
    by_autograd = curvature_of(outputs, labels, lambda x, y: F.cross_entropy(x, y)).diagonal()["x"]
    assert by_autograd.max() < 1e-7


def test_a_linear_loss_warns_that_its_matrix_is_zero():
    with pytest.warns(UserWarning, match="pass the logits"):
        check(logits(2, 3), torch.arange(2), nn.NLLLoss())


def test_a_batch_of_ignored_labels_has_no_curvature():
    curvature = curvature_of(logits(2, 3), torch.full((2,), -100), F.cross_entropy)
    assert not curvature.diagonal()["x"].any()


@pytest.mark.parametrize(
    "criterion",
    [
        lambda x, y: x.sin().sum(),
        lambda x, y: 1e-12 * x.sin().sum(),
        lambda x, y: (x.softmax(1) - y).square().sum(),
        nn.CrossEntropyLoss(weight=-torch.ones(3)),
        nn.BCEWithLogitsLoss(weight=-torch.ones(3)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_refuses_a_loss_that_is_not_convex(criterion, dtype):
    with pytest.raises(eg.InvalidArgument, match="not convex"):
        curvature_of(logits(8, 3).to(dtype), positive(8, 3).to(dtype), criterion)


@pytest.mark.parametrize(
    ("criterion", "targets", "message"),
    [
        (F.mse_loss, torch.zeros(4, 1), "outputs' shape"),
        (nn.L1Loss(), torch.zeros(3), "outputs' shape"),
        (F.binary_cross_entropy_with_logits, None, "Give a tensor"),
        (F.cross_entropy, torch.zeros(4), "integer labels"),
        (F.cross_entropy, torch.zeros(5).long(), "integer labels"),
        (F.cross_entropy, torch.full((4,), 3), "between 0 and 2"),
        (nn.CrossEntropyLoss(torch.ones(2)), torch.zeros(4).long(), "weight does not fit"),
        (partial(F.mse_loss, reduction="avg"), torch.zeros(4, 3), "'avg'"),
        (F.nll_loss, torch.zeros(5).long(), "The criterion says"),
        (lambda x, y: 1.0, None, "did not return a tensor"),
        (lambda x, y: (x - x).sqrt().sum() + x.sqrt().sum(), None, "NaN or inf"),
    ],
)
def test_refuses_what_does_not_match(criterion, targets, message):
    with pytest.raises(eg.InvalidArgument, match=message):
        curvature_of(logits(4, 3), targets, criterion)


def test_a_loss_over_the_whole_batch_is_refused_and_its_remedy_works():
    def criterion(x, _):
        return x.flatten().logsumexp(0)

    with pytest.raises(eg.SamplesInteract, match=r"outputs\[None\]"):
        curvature_of(logits(4, 3), None, criterion)
    check(logits(1, 4, 3), None, criterion)


def test_dense_blocks_check_their_room(monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda device: 1000)
    with pytest.raises(eg.EachgradError, match="links 12 outputs"):
        curvature_of(logits(2, 3, 4), positive(2, 3, 4), OTHERS["norm"][0])
