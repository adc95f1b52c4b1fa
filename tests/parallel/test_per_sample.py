"""Per-sample gradients of a sharded model, against each sample run alone in one process."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import eachgrad as eg
from eachgrad.gradients.api import one_process, run_pass
from eachgrad.parallel import GatherWarning, reduce
from eachgrad.releases import dtensor_has_second_derivatives
from tests.parallel.models import MODELS, Then, critic
from tests.parallel.oracle import SPLITS, assert_same, randn, sharded_copy, unsettled, whole
from tests.parallel.test_operations import ANY_SPLIT, SHAPE, after_convolution
from tests.ranks import Traffic


def on_the_whole_output(model, *inputs):
    return whole(model(*inputs)).sin().flatten(1).mean(1)


def on_the_shards(model, *inputs):
    output = model(*inputs)
    return reduce(output.sin(), range(1, output.ndim), "mean")


def in_dtensor_arithmetic(model, *inputs):
    output = model(*inputs)
    return output.sin().sum(list(range(1, output.ndim)))


NEEDS_SECOND = pytest.mark.skipif(not dtensor_has_second_derivatives(), reason="it is refused")


def with_a_gradient_penalty(model, x):
    x = x.detach().requires_grad_()
    scores = on_the_whole_output(model, x)
    (slope,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    return scores + slope.square().flatten(1).sum(1)


def called_twice(model, x):
    return on_the_whole_output(model, x) * on_the_whole_output(model, x.flip(2))


def one_at_a_time(losses_of, model, inputs):
    names, parameters = zip(*model.named_parameters(), strict=True)
    rows = [
        torch.autograd.grad(losses_of(model, *(x[n : n + 1] for x in inputs)), parameters)
        for n in range(len(inputs[0]))
    ]
    return dict(zip(names, map(torch.stack, zip(*rows, strict=True)), strict=True))


def flattened(stacks):
    return torch.cat([stack.reshape(len(stack), -1) for stack in stacks.values()], 1)


def gradients_and_truth(mesh, model, split, inputs, losses_of=on_the_whole_output):
    model = unsettled(model)
    sharded = sharded_copy(model, mesh, split)
    return eg.per_sample(losses_of(sharded, *inputs), sharded), one_at_a_time(
        losses_of, model, inputs
    )


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", ["unet", "style block", "critic"])
def test_norms_and_clipped_sum(mesh, name, split):
    model, *inputs = MODELS[name]()
    truth = one_at_a_time(on_the_shards, unsettled(model), inputs)
    norms = flattened(truth).norm(dim=1)
    weights = (norms.median() / norms).clamp(max=1)
    sharded = sharded_copy(model, mesh, split)
    result = eg.clipped_sum(on_the_shards(sharded, *inputs), sharded, norms.median())
    assert type(result.norms) is torch.Tensor
    assert_same(result.norms, norms)
    assert_same(result.grads, {name: torch.tensordot(weights, g, 1) for name, g in truth.items()})
    for name, parameter in sharded.named_parameters():
        assert isinstance(result.grads[name], DTensor) == isinstance(parameter, DTensor)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.ranks(3)
def test_every_quantity_under_a_mask(mesh, split):
    model, *inputs = MODELS["critic"]()
    with mock.patch("eachgrad.forms.base.CHUNK_VALUES", 1200):  # shards then chunk differently
        grads, truth = gradients_and_truth(mesh, model, split, inputs)
        keep = {name: torch.rand(g.shape[1:]) < 0.6 for name, g in truth.items()}
        grads, truth = grads.masked(keep), {name: g * keep[name] for name, g in truth.items()}
        direction, rows = {name: randn(*g.shape[1:]) for name, g in truth.items()}, flattened(truth)
        assert_same(grads.stack(), truth)
        assert_same(grads.sum_of_squares(), {n: g.square().sum(0) for n, g in truth.items()})
        assert_same(grads.variance(), {n: g.var(0, correction=0) for n, g in truth.items()})
        assert_same(
            grads.norms(by_parameter=True), {n: g.flatten(1).norm(dim=1) for n, g in truth.items()}
        )
        assert_same(grads.gram(), rows @ rows.T)
        assert_same(
            grads.dot(direction), rows @ torch.cat([d.flatten() for d in direction.values()])
        )
        assert_same(grads.dot(grads.sum()), rows @ rows.sum(0))


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    "losses_of",
    [
        in_dtensor_arithmetic,
        called_twice,
        pytest.param(with_a_gradient_penalty, marks=NEEDS_SECOND),
    ],
)
@pytest.mark.ranks(2)
def test_other_losses(mesh, losses_of, split):
    model = nn.Sequential(nn.Conv2d(5, 7, 3), nn.GroupNorm(1, 7), nn.Tanh(), nn.Conv2d(7, 5, 3))
    grads, truth = gradients_and_truth(mesh, model, split, [randn(3, 5, 11, 5)], losses_of)
    assert_same(grads.stack(), truth)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("count", [0, 1, 5])
@pytest.mark.ranks(2)
def test_any_number_of_samples(mesh, count, split):
    model, x = unsettled(critic()), randn(5, 5, 11, 6)
    sharded = sharded_copy(model, mesh, split)
    grads = eg.per_sample(on_the_whole_output(sharded, x[:count]), sharded)
    truth = {name: g[:count] for name, g in one_at_a_time(on_the_whole_output, model, [x]).items()}
    assert_same(grads.stack(), truth)
    assert_same(grads.sum(), {name: g.sum(0) for name, g in truth.items()})


PER_SAMPLE = [
    *("activations", "in place", "moments", "softmax", "layer norm", "instance norm", "max pool"),
    *("avg pool", "adaptive pool", "bilinear", "padding", "flip and roll", "short join", "linear"),
]
OPERATIONS = {name: ANY_SPLIT[name] for name in PER_SAMPLE} | {
    "one row": lambda x: x[:, 4, 7],
    "extremes": lambda x: x.amax((1, 2)) + x.prod(2).sum(1),
}


@pytest.mark.parametrize("split", ["out_channels", "height"])
@pytest.mark.ranks(3)
def test_through_the_sharded_operations(mesh, split):
    for operation in OPERATIONS.values():
        grads, truth = gradients_and_truth(
            mesh, after_convolution(operation), split, [randn(*SHAPE)]
        )
        assert_same(grads.stack(), truth)


class Gate(nn.Module):
    """`torch.lerp` has no rule, so its weight takes the generic path."""

    def __init__(self):
        super().__init__()
        self.share = nn.Parameter(torch.rand(5, 1))

    def forward(self, x):
        return torch.lerp(x, x.square(), self.share)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.ranks(3)
def test_a_nan_on_one_rank_spoils_only_its_sample(mesh, split):
    model, x = nn.Sequential(nn.Conv1d(5, 5, 1), Gate()), randn(3, 5, 7)
    x[1, 0, 0] = math.nan
    grads, truth = gradients_and_truth(mesh, model, split, [x])
    assert_same(grads.norms(), flattened(truth).norm(dim=1))
    assert_same(grads.sum(torch.tensor([1.0, 0, 1])), {n: g[0] + g[2] for n, g in truth.items()})


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.ranks(2)
def test_samples_that_interact_pass_the_checker(mesh, split):
    model = nn.Sequential(nn.Conv1d(5, 5, 3), nn.BatchNorm1d(5), nn.Tanh(), nn.Conv1d(5, 5, 3))
    sharded = sharded_copy(unsettled(model), mesh, split)
    with pytest.warns(GatherWarning, match="batch_norm"):
        losses = on_the_shards(sharded, randn(3, 5, 13))
    assert eg.check(losses, sharded) < 1e-9
    with pytest.raises(eg.SamplesInteract, match="BatchNorm"):
        eg.clipped_sum(losses, sharded, 1.0)


def test_weight_decay_on_dtensor_parameters(mesh):
    def losses_of(model, x):
        return on_the_whole_output(model, x) * whole(model.weight.square().sum())

    model, x = unsettled(nn.Conv1d(5, 5, 1)), randn(3, 5, 2)
    sharded = sharded_copy(model, mesh, "in_channels")
    truth = one_at_a_time(losses_of, model, [x])
    assert_same(eg.per_sample(losses_of(sharded, x), sharded).stack(), truth)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.ranks(2)
def test_one_pass_fast_rules_and_the_traffic_of_norms(mesh, split):
    model, x = MODELS["unet"]()
    sharded = sharded_copy(model.double(), mesh, split)
    explanation = eg.explain(losses := on_the_shards(sharded, x), sharded)
    assert explanation.passes == 1
    assert [t.why_slow for t in explanation.parameters.values() if t.why_slow] == []
    grads = eg.per_sample(losses, sharded)
    with Traffic() as traffic:
        grads.norms()
    sizes = [parameter.numel() for parameter in model.parameters()]
    sent = sum(math.prod(message.shape) for message in traffic.messages)
    assert traffic.kinds == {"allreduce"}
    assert sent == len(x) * sum(sizes) if split == "height" else sent < 2 * len(x) * len(sizes)


def test_reading_after_a_step_raises(mesh):
    sharded = sharded_copy(critic(), mesh, "in_channels")
    grads = eg.per_sample(on_the_whole_output(sharded, torch.randn(2, 5, 8, 4)), sharded)
    with torch.no_grad():
        torch._foreach_add_([sharded[0].weight], 1)
    with pytest.raises(eg.EachgradError, match="changed in place"):
        grads.norms()


class Opaque(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def sharded_batch(model, x):
    mesh = model(x).device_mesh
    return on_the_whole_output(model, distribute_tensor(x, mesh, [Shard(0)]))


def on_the_last_rank_only(model, x):
    losses = on_the_whole_output(model, x)
    is_last = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
    return Opaque.apply(losses) if is_last else losses


def dtensor_site(model, x):
    return (model(x) * model.layer.bias[:, None]).sum((1, 2))


REFUSED = {
    "probe": ("height", lambda m, x: Opaque.apply(on_the_whole_output(m, x)), "OpaqueBackward"),
    "probe on one rank": ("height", on_the_last_rank_only, "OpaqueBackward|cannot take"),
    "sharded batch": ("height", sharded_batch, "Keep the batch unsharded"),
    "site outside": ("out_channels", dtensor_site, "outside the sharded model"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_on_every_rank(mesh, name):
    split, losses_of, message = REFUSED[name]
    model = sharded_copy(Then(nn.Conv1d(5, 6, 1), F.silu), mesh, split)
    losses = losses_of(model, torch.randn(6, 5, 7))
    with pytest.raises(eg.EachgradError, match=message):
        eg.per_sample(losses, model)


@pytest.mark.ranks(2)
def test_curvature_is_refused(mesh):
    model = sharded_copy(nn.Conv1d(5, 6, 1), mesh, "height")
    with pytest.raises(eg.EachgradError, match="sharded across ranks"):
        eg.hessian(on_the_whole_output(model, torch.randn(2, 5, 7)), model).diagonal()


def match_with_tuned_kernels(mesh, split):
    convolutions = [nn.Conv2d(32, 32, 3, padding=1) for _ in range(2)]
    model = nn.Sequential(
        convolutions[0], eg.nn.GroupNorm(4, 32, activation="silu"), convolutions[1]
    )
    sharded, x = sharded_copy(model, mesh, split), torch.randn(2, 32, 35, 32)
    with eg.tuned_kernels(True):
        rows = flattened(
            {
                n: whole(g)
                for n, g in eg.per_sample(on_the_shards(sharded, x), sharded).stack().items()
            }
        )
    truth = flattened(one_at_a_time(on_the_shards, model.double(), [x.double()]))
    assert (rows - truth).norm() < 1e-4 * truth.norm()


@pytest.mark.parametrize("split", ["out_channels", "height"])
def test_tuned_kernels_in_float32(groups, split):
    groups[2].run(match_with_tuned_kernels, split)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("losses_of", [on_the_whole_output, on_the_shards, in_dtensor_arithmetic])
@pytest.mark.ranks(2)
def test_the_ranks_agree_on_float16_scales(mesh, losses_of, split):
    model = nn.Sequential(nn.Conv2d(5, 7, 3), nn.GroupNorm(1, 7), nn.Tanh(), nn.Conv2d(7, 5, 3))
    x, sizes = randn(3, 5, 9, 9) * torch.arange(9)[:, None], torch.tensor([1e-10, 1, 1e8])
    truth = flattened(one_at_a_time(losses_of, unsettled(model), [x])).norm(dim=1)
    sharded = sharded_copy(model.half(), mesh, split)
    losses = whole(losses_of(sharded, x.half())).float() * sizes
    norms = eg.per_sample(losses, sharded).norms()
    torch.testing.assert_close(norms.double(), truth * sizes, rtol=2e-2, atol=0)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.ranks(2)
def test_patients_with_different_numbers_of_slices(mesh, split):
    model, x = unsettled(nn.Conv2d(5, 7, 3)), randn(4, 5, 9, 9)
    owners, sharded = torch.tensor([2, 0, 2, 2]), sharded_copy(model, mesh, split)
    losses = x.new_zeros(3).index_add(0, owners, on_the_whole_output(sharded, x))
    slices = one_at_a_time(on_the_whole_output, model, [x])
    truth = {n: g.new_zeros(3, *g.shape[1:]).index_add(0, owners, g) for n, g in slices.items()}
    assert_same(eg.per_sample(losses, sharded).stack(), truth)


@pytest.mark.ranks(2)
def test_the_topology_is_the_graphs_own_unless_one_is_given(mesh):
    model = nn.Conv1d(4, 4, 1)
    sharded, x = sharded_copy(model, mesh, "out_channels"), torch.randn(3, 4, 5)
    found = eg.per_sample(sharded(x).full_tensor().sum((1, 2)), sharded).norms()
    assert_same(found, eg.per_sample(model(x).sum((1, 2)), model).norms())
    with pytest.raises(eg.EachgradError, match="sharded across ranks"):
        run_pass(sharded(x).full_tensor().sum((1, 2)), sharded, one_process, retain_graph=False)
