"""What `shard` promises besides exact values: types, traffic, checkpoints and refusals."""

import copy
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import eachgrad as eg
from eachgrad.parallel import GatherWarning, reduce, shard
from eachgrad.releases import dtensor_has_second_derivatives
from tests.parallel.models import MODELS, Then, UNet
from tests.parallel.oracle import (
    SPLITS,
    assert_matches_one_process,
    assert_same,
    no_gathering,
    randn,
    sharded_copy,
    whole,
)
from tests.ranks import Traffic


@pytest.mark.parametrize(
    ("split", "weights", "output"),
    [
        ("out_channels", [Shard(0), Shard(1)], Shard(1)),
        ("in_channels", [Shard(1), Shard(0)], Shard(1)),
        ("height", None, Shard(2)),
    ],
)
def test_placements(mesh, split, weights, output):
    model = nn.Sequential(nn.Conv2d(5, 6, 1), nn.GroupNorm(2, 6), nn.ConvTranspose2d(6, 7, 1))
    assert shard(model, mesh, split) is model
    assert model(torch.randn(1, 5, 7, 2)).placements == (output,)
    if weights is None:
        assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    else:
        assert [layer.weight.placements[0] for layer in model] == [weights[0], Shard(0), weights[1]]


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.ranks(3)
def test_takes_a_dtensor_in_any_placement(mesh, split):
    model = nn.Sequential(nn.Conv2d(5, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.Tanh()).double()
    sharded, x = sharded_copy(model, mesh, split), randn(4, 5, 4, 7).requires_grad_()
    expected = model(x)
    expected = [expected, *torch.autograd.grad(expected.square().sum(), x)]
    for placement in (Replicate(), *map(Shard, range(4))):
        given = distribute_tensor(x.detach(), mesh, [placement]).requires_grad_()
        is_gathered = split != "height" and placement not in (Replicate(), Shard(1))
        with pytest.warns(GatherWarning) if is_gathered else no_gathering():
            output = sharded(given)
        (grad,) = torch.autograd.grad(reduce(output.square(), None), given)
        assert grad.placements == (placement,)
        assert_same([output, grad], expected)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.ranks(2)
def test_gradient_penalty_in_dtensor_arithmetic(mesh, split):
    model, x = nn.Sequential(nn.Conv2d(5, 7, 3), nn.Tanh()).double(), randn(2, 5, 9, 4)
    if not dtensor_has_second_derivatives():
        loss = sharded_copy(model, mesh, split)(x.requires_grad_()).sum()
        with pytest.raises(RuntimeError, match=r"Upgrade to torch 2\.13"):
            torch.autograd.grad(loss, x, create_graph=True)
        return
    results = []
    for contender in (sharded_copy(model, mesh, split), model):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(contender(x).sin().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), list(contender.parameters())))
    assert_same(*results)


def test_sharded_modules_chain(mesh):
    layers = [nn.Conv1d(5, 5, 3).double() for _ in range(3)]
    chain = [
        sharded_copy(layers[0], mesh, "out_channels"),
        sharded_copy(layers[1], mesh, "in_channels"),
    ]
    x = randn(2, 5, 9)
    with no_gathering():
        assert_same(nn.Sequential(*chain)(x), nn.Sequential(*layers[:2])(x))


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.ranks(2)
def test_parts_copies_and_inference_mode(mesh, split):
    model, x = MODELS["unet"]()
    sharded = sharded_copy(model.double(), mesh, split)
    assert_same(sharded.down[0](x), model.down[0](x))
    assert_same(copy.deepcopy(sharded)(x=x), model(x))
    with torch.inference_mode():
        assert_same(sharded(x), model(x))
        assert sharded(x[:0]).shape == (0, 1, 20, 8)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.ranks(2)
def test_checkpointed_blocks_and_tied_weights(mesh, split):
    blocks = [
        nn.Sequential(nn.Conv2d(5, 5, 3, padding=1), nn.GroupNorm(1, 5), nn.Dropout(), nn.SiLU())
        for _ in range(2)
    ]
    blocks[1][0].weight = blocks[0][0].weight
    sharded = assert_matches_one_process(mesh, Checkpointed(*blocks), split, randn(2, 5, 7, 3))
    assert sharded[0][0].weight is sharded[1][0].weight


def test_a_model_without_layers_is_split_at_its_input(mesh):
    pool = assert_matches_one_process(mesh, nn.AvgPool2d(2), "height", randn(2, 1, 12, 4))
    assert pool(randn(2, 1, 12, 4)).placements == (Shard(2),)


def test_a_layer_that_writes_to_its_input(mesh):
    x = torch.full((1, 1, 6), -1.0)
    with pytest.warns(GatherWarning, match="Writing in place"):
        shard(nn.ReLU(inplace=True), mesh, "height")(x)
    assert not x.any()


def test_the_first_ranks_weights_and_random_numbers_are_used(mesh):
    def build():
        return Then(nn.Conv1d(5, 5, 1), lambda x: x + torch.randn(x.shape)).double()

    x = torch.ones(2, 5, 3).double()
    expected = build()(x)
    torch.manual_seed(mesh.get_local_rank())
    model = shard(build(), mesh)
    before = torch.get_rng_state()
    assert_same(model(x), expected)
    assert torch.equal(torch.get_rng_state(), before) == (mesh.get_local_rank() > 0)


def test_no_activation_is_gathered_under_the_height_split(mesh):
    batch, height, width = 2, 96, 32
    model = shard(UNet(), mesh, "height")
    with Traffic() as traffic:
        reduce(model(torch.randn(batch, 1, height, width)).square(), None).backward()
    assert traffic.kinds == {"send", "allreduce"}
    # One row goes to each neighbour for each 3×3 convolution, and its gradient comes back, but
    # for the first one's.
    neighbours = 1 if mesh.get_local_rank() in (0, mesh.size() - 1) else 2
    assert [message.shape[2] for message in traffic.of("send")] == [1] * (neighbours * (10 + 9))
    # The check of the inputs, GroupNorm's statistics both ways, the loss, and each parameter.
    sizes = [math.prod(message.shape) for message in traffic.of("allreduce")]
    assert len(sizes) == 1 + 2 * 10 + 1 + len(list(model.parameters()))
    statistics = sum(sizes) - sum(parameter.numel() for parameter in model.parameters())
    assert statistics < batch * height * width / 4


def saved_bytes(model, x):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    return sum(storage.nbytes() for storage in storages.values())


def test_each_rank_keeps_only_its_share_of_the_activations(mesh):
    model, x = UNet(), torch.randn(2, 1, 192, 32)
    share = saved_bytes(sharded_copy(model, mesh, "height"), x) / saved_bytes(model, x)
    assert share < 1.1 / mesh.size()


def test_a_saved_shard_that_changed_is_noticed(mesh):
    def overwrite(x):
        result = torch.conv1d(x, torch.ones(1, 1, 3, requires_grad=True))
        x += 1
        return result

    output = shard(Then(nn.Conv1d(1, 1, 1), overwrite), mesh, "height")(torch.ones(1, 1, 9))
    with pytest.raises(eg.EachgradError, match="modified by an inplace operation"):
        output.full_tensor().sum().backward()


def train(model, optimizer, x):
    optimizer.zero_grad()
    whole(model(x)).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.ranks(2)
def test_training_and_checkpoints_move_between_sharded_and_plain(mesh, split, tmp_path):
    plain, x = MODELS["critic"]()
    models = [sharded_copy(plain.double(), mesh, split), copy.deepcopy(plain), plain]
    sharded, restored, _ = pairs = [(m, torch.optim.Adam(m.parameters(), eps=1e-3)) for m in models]
    for pair in (sharded, pairs[2]):
        train(*pair, x)

    def state(pair):
        return dict(zip(("model", "optimizer"), get_state_dict(*pair), strict=True))

    def move(source, target, folder):
        dcp.save(state(source), checkpoint_id=folder)
        dcp.load(loaded := state(target), checkpoint_id=folder)
        set_state_dict(
            *target, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )

    move(sharded, restored, tmp_path / "sharded")
    for pair in (restored, pairs[2]):
        train(*pair, x)
    assert_same(restored[0].state_dict(), plain.state_dict())
    assert not any(isinstance(parameter, DTensor) for parameter in restored[0].parameters())
    move(restored, sharded, tmp_path / "plain")
    assert_same(sharded[0].state_dict(), plain.state_dict())


def call(layer, split, *shape):
    return lambda mesh: shard(layer(), mesh, split)(torch.ones(shape))


BAD = {
    "too few outputs": (call(lambda: nn.Conv1d(5, 1, 1), "out_channels"), "empty shard"),
    "too few inputs": (call(lambda: nn.Conv1d(1, 5, 1), "in_channels"), "empty shard"),
    "too few rows": (call(lambda: nn.GroupNorm(1, 1), "height", 1, 1, 1, 9), "empty shard"),
    "too few rows left": (call(lambda: nn.Conv1d(1, 1, 6), "height", 1, 1, 6), "empty shard"),
    "pooled away": (call(lambda: nn.MaxPool1d(4), "height", 1, 1, 6), "empty shard"),
    "wide halo": (call(lambda: nn.Conv1d(1, 1, 9, padding=4), "height", 1, 1, 7), "halo of 4"),
    "wrong channels": (call(lambda: nn.Conv1d(5, 5, 1), "in_channels", 1, 6, 3), r"\[N, 5\]"),
    "nothing to split": (call(lambda: nn.Linear(6, 6), "out_channels"), "nothing to split"),
    "unknown split": (call(lambda: nn.Conv1d(5, 5, 1), "width"), "split must be one of"),
    "lazy": (call(lambda: nn.LazyConv1d(5, 1), "height"), "Initialise the model"),
    "twice": (lambda mesh: shard(shard(nn.Conv1d(5, 5, 1), mesh, "height"), mesh), "already"),
    "no mesh": (lambda mesh: shard(nn.Conv1d(5, 5, 1), mesh.get_group()), "must be a DeviceMesh"),
    "models differ": (
        lambda mesh: shard(nn.Conv1d(5, 5, 1 + mesh.get_local_rank()), mesh),
        "another model",
    ),
    "shapes differ": (
        lambda mesh: shard(nn.Conv1d(5, 5, 1), mesh)(torch.ones(1, 5, 1 + mesh.get_local_rank())),
        "other shapes",
    ),
    "batches differ": (
        lambda mesh: shard(nn.Conv1d(5, 5, 1), mesh)(torch.ones(1, 5, 1) + mesh.get_local_rank()),
        "other values",
    ),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_split_raises_on_every_rank(mesh, name):
    attempt, message = BAD[name]
    with pytest.raises(eg.InvalidArgument, match=message):
        attempt(mesh)
    assert reduce(distribute_tensor(torch.ones(6), mesh, [Shard(0)]), 0).item() == 6


def test_a_refused_model_is_left_as_it_was(mesh):
    torch.manual_seed(mesh.get_local_rank())
    layer = nn.Conv1d(5, 1, 1)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(eg.InvalidArgument):
        shard(layer, mesh)
    torch.testing.assert_close(layer.state_dict(), before)
    assert type(layer(torch.ones(1, 5, 1))) is torch.Tensor


def compile_and_compare(mesh):
    model, x = nn.Sequential(nn.Conv1d(5, 5, 3), nn.Tanh()).double(), randn(2, 5, 9)
    assert_same(torch.compile(sharded_copy(model, mesh, "height"), backend="eager")(x), model(x))


def test_torch_compile_leaves_a_sharded_model_eager(groups):
    groups[2].run(compile_and_compare)
