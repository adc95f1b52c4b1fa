import math
from itertools import combinations

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import eachgrad as eg
from eachgrad.parallel import reduce
from eachgrad.releases import dtensor_has_second_derivatives
from tests.parallel.oracle import assert_same, randn, whole
from tests.ranks import Traffic

MODES = ["sum", "mean", "prod", "max", "min"]
EVERY_SET = [axes for count in (1, 2, 3) for axes in combinations(range(3), count)]


def stock(x, dims, mode, keepdim=False):
    if mode != "prod":
        return getattr(x, {"max": "amax", "min": "amin"}.get(mode, mode))(dims, keepdim)
    kept = x
    for dim in dims:
        kept = kept.prod(dim, keepdim=True)
    return kept if keepdim else kept.squeeze(tuple(dims))


def orders(function, x):
    """A value, its gradient and a second derivative."""
    x = x.detach().requires_grad_()
    value = whole(function(x))
    weights = torch.arange(1, value.numel() + 1).view(value.shape)
    twice = dtensor_has_second_derivatives()
    (first,) = torch.autograd.grad((value.sin() * weights).sum(), x, create_graph=twice)
    if not twice:
        return [value, whole(first)]
    (second,) = torch.autograd.grad(whole(first).square().sum(), x)
    return [value, whole(first), whole(second)]


def assert_reduces(mesh, x, placements, dims, mode, keepdim=False):
    given = x if mesh is None else distribute_tensor(x, mesh, placements, src_data_rank=None)
    expected = orders(lambda x: stock(x, dims, mode, keepdim), x)
    assert_same(orders(lambda x: reduce(x, dims, mode, keepdim), given), expected)


@pytest.mark.parametrize("mode", MODES)
def test_plain_tensors(mode):
    for index, dims in enumerate(EVERY_SET):
        assert_reduces(None, randn(2, 3, 4), None, dims, mode, keepdim=index % 2 == 0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.ranks(3)
def test_every_set_of_axes(mesh, mode):
    x = randn(2, 5, 4)  # on 3 ranks, the last holds nothing of the first or last axis
    for placement in (Shard(0), Shard(1), Shard(2), Replicate()):
        for index, dims in enumerate(EVERY_SET):
            negative = [dim - 3 for dim in reversed(dims)]
            assert_reduces(
                mesh, x, [placement], negative if index % 3 else dims, mode, index % 2 == 1
            )


@pytest.mark.parametrize("mode", ["max", "min", "prod"])
def test_ties_and_zeros(mesh, mode):
    rows = [
        [2, 2, 2, 1, 1, 2, 1],
        [0, 3, 1, 2, 3, 1, 2],
        [0, 1, 2, 1, 3, 2, 0],
        [0, 0, 1, 0, 1, 1, 2],
    ]
    for dims in ([1], [0, 1]):
        assert_reduces(mesh, torch.tensor(rows).double(), [Shard(1)], dims, mode)


@pytest.mark.parametrize("mode", MODES)
def test_nan_and_infinity_on_any_rank(mesh, mode):
    x = torch.cat(
        [torch.eye(6).double().masked_fill(torch.eye(6) == 1, v) for v in (math.nan, math.inf)]
    )
    x = torch.cat([x, -x, torch.full((1, 6), -math.inf)]) + 1
    given = distribute_tensor(x, mesh, [Shard(1)]).requires_grad_()
    value, expected = reduce(given, 1, mode).full_tensor(), stock(x.requires_grad_(), [1], mode)
    assert_same(value, expected)
    if mode != "prod":
        assert_same(torch.autograd.grad(value.sum(), given), torch.autograd.grad(expected.sum(), x))


def test_result_types_are_pytorchs(mesh):
    for dtype in (torch.bool, torch.int16, torch.int64, torch.bfloat16, torch.float16):
        x = torch.randint(1 if dtype.is_floating_point else -2, 3, (2, 4)).to(dtype)
        for mode in MODES if dtype.is_floating_point else ["sum", "prod", "max", "min"]:
            result = reduce(distribute_tensor(x, mesh, [Shard(1)], src_data_rank=None), 1, mode)
            torch.testing.assert_close(result.to_local(), stock(x, [1], mode))


@pytest.mark.parametrize("mode", MODES)
def test_only_results_are_sent(mesh, mode):
    x = distribute_tensor(randn(4, 300, 9), mesh, [Shard(1)]).requires_grad_()
    with Traffic() as traffic:
        result = reduce(x, (1, 2), mode)
        result.to_local().sum().backward()
        kept = reduce(x, (0, 2), mode)
    assert traffic.kinds == {"allreduce"}
    assert len(traffic.messages) == (2 if mode in ("max", "min") else 1)
    assert max(math.prod(message.shape) for message in traffic.messages) <= 4 * mesh.size()
    assert (result.placements, kept.placements) == ((Replicate(),), (Shard(0),))


def test_a_pending_sum(mesh):
    parts = randn(mesh.size(), 3, 4)
    x = DTensor.from_local(parts[mesh.get_local_rank()], mesh, [Partial()])
    assert_same(reduce(x, 0, "max"), parts.sum(0).amax(0))


def reduce_on_a_square_mesh(mesh):
    square = init_device_mesh("cpu", (2, 2))
    x = torch.randint(-2, 3, (3, 5, 2)).double()
    for mode in MODES:
        for placements in ([Shard(0), Shard(1)], [Shard(1), Shard(1)]):
            for dims in ([0, 1], [1, 2], [0]):
                assert_reduces(square, x, placements, dims, mode)


def test_two_sharded_axes(groups):
    groups[4].run(reduce_on_a_square_mesh)


@pytest.mark.parametrize("mode", MODES)
def test_none_is_every_axis_and_an_empty_list_is_none(mode):
    x = randn(2, 3)
    assert_same(reduce(x, None, mode), stock(x, [0, 1], mode))
    assert_same(reduce(x, [], mode), x)
    assert_same(reduce(x[0, 0], -1, mode), x[0, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0], 0), "must be a tensor"),
        ((torch.ones(2), 0, "median"), "mode must be one of"),
        ((torch.ones(2, 3), 2), "from -2 to 1, not 2"),
        ((torch.ones(2, 3), [0.0]), "must be an integer"),
        ((torch.ones(2, 3), [1, -1]), "one axis twice"),
        ((torch.ones(2).long(), 0, "mean"), "needs floating point"),
        ((torch.ones(2, 0), 1, "max"), "have no max"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(eg.InvalidArgument, match=message):
        reduce(*arguments)
