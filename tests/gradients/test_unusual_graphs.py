"""Whatever `backward()` handles is exact, or refused with a remedy."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import eachgrad as eg
from eachgrad.forms import base
from tests.gradients.battery import (
    assert_close,
    assert_exact,
    assert_losses_exact,
    joined,
    one_pass_per_loss,
    slow_parts,
)
from tests.zoo import CASES, RAGGED, N, oracle, trainable
from tests.zoo.cases import chain, floats, make_case, tokens

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage|invariant checks)")


class Tagged(torch.Tensor):
    """Every result inherits the class, as with torchvision's and fastai's tensors."""


class Wrapper(torch.Tensor):
    """It has no memory of its own, as with quantised and logging tensors."""

    def __new__(cls, inner):
        options = {"dtype": inner.dtype, "strides": inner.stride()}
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **options)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = unwrapped((args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


def unwrapped(tree):
    return tree_map_only(Wrapper, lambda tensor: tensor.inner, tree)


def meta_tensor(x):
    from monai.data import MetaTensor

    return MetaTensor(x)


def volumes():
    return make_case(
        chain(nn.Conv3d(1, 4, 2), nn.InstanceNorm3d(4, affine=True)), floats(1, 4, 4, 4)
    )


SUBCLASS_CASES = {"volumes": volumes, "slices": RAGGED["patients_slices"]} | {
    name: CASES[name] for name in ["unet2d", "custom_function", "weight_standardised"]
}


@pytest.mark.parametrize("name", SUBCLASS_CASES)
@pytest.mark.parametrize(
    "wrap", [meta_tensor, lambda x: x.as_subclass(Tagged)], ids=["monai", "tag"]
)
def test_a_batch_of_a_tensor_subclass(name, wrap):
    case = SUBCLASS_CASES[name]()
    expected = oracle(case)
    for dtype, tolerance in [(torch.float64, 1e-9), (torch.float32, 1e-4)]:
        outputs = case.model.to(dtype)(wrap(case.inputs[0].to(dtype)), *case.inputs[1:])
        grads = eg.per_sample(case.losses(outputs, wrap(case.targets.to(dtype))), case.model)
        assert_exact(grads, expected, tolerance)
        assert {type(value) for value in (grads.norms(), *grads.sum().values())} == {torch.Tensor}


def test_parameters_of_a_tensor_subclass():
    weight = nn.Parameter(torch.randn(3, 2, dtype=torch.float64).as_subclass(Tagged))
    assert_losses_exact((floats(3) @ weight + floats(3) @ weight.exp()).sum(1), {"w": weight})


@pytest.mark.parametrize("name", ["mlp", "unet2d"])
def test_a_batch_that_wraps_another_tensor(name):
    case = CASES[name]()
    rows = joined(oracle(case), 1)
    grads = eg.per_sample(case.losses(case.model(Wrapper(*case.inputs)), case.targets), case.model)
    assert_close(unwrapped(grads.norms()), rows.norm(dim=1), 1e-9)
    assert_close(joined(unwrapped(grads.sum())), rows.sum(0), 1e-9)
    assert_close(joined(unwrapped(grads.stack()), 1), rows, 1e-9)


@pytest.mark.parametrize("chunk", [10, base.CHUNK_VALUES])
def test_a_derived_weight_and_dropout_in_a_checkpoint(chunk, monkeypatch):
    monkeypatch.setattr(base, "CHUNK_VALUES", chunk)
    weight, calls = torch.randn(3, 4, dtype=torch.float64, requires_grad=True), []

    def block(x):
        calls.append(1)
        return F.dropout(x @ weight.exp(), 0.5)

    losses = checkpoint(block, torch.randn(30, 3).double(), use_reentrant=False).sin().sum(1)
    eg.per_sample(losses, {"w": weight}, retain_graph=True).norms()
    assert len(calls) <= 4  # Not once for each sample.
    assert_losses_exact(losses, {"w": weight})


def test_dora_with_dropout_and_checkpoints():
    from peft import LoraConfig, get_peft_model

    from tests.gradients.test_libraries import tiny_gpt2

    options = {"use_dora": True, "lora_dropout": 0.1, "init_lora_weights": False}
    config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, **options)
    model = tiny_gpt2()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(model, config).double().train()
    assert_losses_exact(model(tokens(4), use_cache=False).logits.sin().sum((1, 2)), model)


SPARSE = {
    "linear": lambda make, x, layer: layer(make(x)),
    "matmul": lambda make, x, layer: make(x) @ layer.weight.exp(),
    "sparse.mm": lambda make, x, layer: torch.sparse.mm(make(x), layer.weight),
    "addmm": lambda make, x, layer: torch.addmm(layer.bias, make(x), layer.weight, alpha=2),
    "on the right": lambda make, x, layer: (layer.weight @ make(x.T)).T,
    "activations": lambda make, x, layer: make(layer(x)) @ layer.weight,
    "weight": lambda make, x, layer: (make(layer.weight) @ x.T).T,
    "checkpoint": lambda make, x, layer: checkpoint(layer, make(x), use_reentrant=False),
}


@pytest.mark.parametrize("use", SPARSE)
@pytest.mark.parametrize("make", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_tensors(use, make):
    layer, x = nn.Linear(4, 4).double(), floats(4).relu()
    x[1] = 0
    dense = SPARSE[use](torch.clone, x, layer).sin().sum(1)
    grads = eg.per_sample(SPARSE[use](make, x, layer).sin().sum(1), layer)
    assert_exact(grads, one_pass_per_loss(dense, trainable(layer)))


def test_a_sparse_batch_is_never_made_dense():
    entries = torch.stack([torch.arange(10**5), torch.randperm(10**6)[: 10**5]])
    x = torch.sparse_coo_tensor(entries, torch.randn(10**5), (10**5, 10**6))  # Or 400 GB.
    weight = torch.zeros(10**6, 1, requires_grad=True)
    norms = eg.per_sample((x @ weight)[:, 0], {"w": weight}).norms()
    torch.testing.assert_close(norms, x._values().abs())


def test_a_batch_of_graphs_with_one_sparse_adjacency_matrix():
    layers, sizes = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)]).double(), [2, 5, 1]
    adjacency, h = torch.block_diag(*(torch.rand(n, n) for n in sizes)), torch.randn(8, 3).double()
    for layer, product in zip(layers, [torch.mm, torch.sparse.mm], strict=True):
        h = product(adjacency.double().to_sparse(), layer(h)).tanh()
    losses = torch.segment_reduce(h.sum(1), "sum", lengths=torch.tensor(sizes))
    assert slow_parts(losses, layers) == []
    assert_losses_exact(losses, layers)


def test_a_sparse_gradient_of_an_activation():
    weight = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    x, index = floats(3), torch.randint(4, (N, 2))
    sparse, dense = ((x @ weight).gather(1, index, sparse_grad=s).sum(1) for s in (True, False))
    assert_exact(eg.per_sample(sparse, {"w": weight}), one_pass_per_loss(dense, {"w": weight}))


def test_a_sparse_parameter_is_refused_and_the_remedy_works():
    weight, x = torch.randn(3, 4).double().relu().to_sparse().requires_grad_(), floats(4)
    with pytest.raises(eg.EachgradError, match=r"'w' is a torch.sparse_coo.*values in a dense one"):
        eg.per_sample(torch.sparse.mm(weight, x.T).sum(0), {"w": weight})
    values = weight.detach().values().clone().requires_grad_()
    built = torch.sparse_coo_tensor(weight.indices(), values, weight.shape)
    assert_losses_exact(torch.sparse.mm(built, x.T).sin().sum(0), {"values": values})


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors_are_refused_and_the_remedy_works(layout):
    layer, records = nn.Linear(4, 3).double(), [torch.randn(n, 4).double() for n in (2, 5, 1)]
    x = torch.nested.nested_tensor(records, layout=layout)
    with pytest.raises(eg.EachgradError, match=r"nested tensor.*values\(\).*segment_reduce"):
        eg.per_sample(torch.nested.to_padded_tensor(layer(x), 0.0).sum((1, 2)), layer)
    rows = layer(x.values().view(-1, 4)).sin().sum(1)
    losses = torch.segment_reduce(rows, "sum", lengths=torch.tensor([2, 5, 1]))
    alone = torch.stack([layer(record).sin().sum() for record in records])
    assert_exact(eg.per_sample(losses, layer), one_pass_per_loss(alone, trainable(layer)))


@pytest.mark.parametrize("depth", range(9, 17))
@pytest.mark.parametrize("dim", [0, 1])
def test_a_view_changed_in_place_wherever_a_probe_ends(depth, dim):
    layer = nn.Linear(3, 4).double()
    h = layer(floats(2, 3))
    h += h.flip(dim)
    for _ in range(depth):
        h = h.tanh()
    assert_losses_exact(torch.linalg.cross(h[..., :3], floats(2, 3)).sum((1, 2)), layer)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("ids", [[], [0, 0]], ids=["no ids", "only padding"])
def test_bags_that_are_all_empty(mode, ids):
    model = nn.ModuleList(
        [nn.EmbeddingBag(5, 3, mode=mode, padding_idx=0), nn.Linear(3, 2)]
    ).double()
    bags = model[0](torch.tensor(ids, dtype=torch.long), torch.zeros(N, dtype=torch.long))
    assert_losses_exact((model[1](bags) * floats(2)).sum(1), model)
