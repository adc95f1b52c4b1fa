import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import eachgrad as eg
from tests.nn.definitions import assert_near


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.GroupNorm(2, 4), nn.SiLU())

    def width(self):
        return self[0].num_channels


class Residual(Block):
    def forward(self, x):
        return x + super().forward(x)


class ShiftedNorm(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x) + 1


class Tangle(nn.Module):
    """Shares layers, and calls a Sequential's layers alone as well as together."""

    def __init__(self):
        super().__init__()
        self.norm, relu = nn.GroupNorm(2, 4), nn.ReLU(inplace=True)
        self.chain = nn.Sequential(self.norm, relu, nn.Conv1d(4, 4, 1), relu, self.norm, nn.GELU())
        self.rest = nn.Sequential(Block(), Residual(), ShiftedNorm(2, 4), nn.ReLU())

    def forward(self, x):
        alone = self.chain[0](x) + self.chain[:1](x) + self.chain[1](x - 1) + self.norm(x)
        return alone + self.rest(self.chain(x))


def is_fused(output):
    return getattr(output.grad_fn, "activation", None) is not None


@pytest.mark.parametrize("fuse", [True, False])
def test_the_model_computes_what_it_did(fuse):
    model, x = Tangle(), torch.randn(3, 4, 9)
    parameters = [nn.init.normal_(parameter) for parameter in model.parameters()]
    expected, keys = model(x), list(model.state_dict())
    true_grads = torch.autograd.grad(expected.square().sum(), parameters)

    assert eg.nn.replace_group_norm(model, fuse=fuse) is model
    assert list(model.state_dict()) == keys
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert (type(model.norm), type(model.rest[2])) == (eg.nn.GroupNorm, ShiftedNorm)
    assert is_fused(model.chain[:2](x)) == is_fused(model.rest[0](x)) == fuse
    output = model(x)
    assert_near(output, expected, 1e-5)
    grads = torch.autograd.grad(output.square().sum(), parameters)
    for own, true in zip(grads, true_grads, strict=True):
        assert_near(own, true, 1e-4)


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_a_hook_suspends_fusion(kind, index):
    block, calls = eg.nn.replace_group_norm(Block()), []
    x = torch.randn(2, 4, 5, requires_grad=True)
    with getattr(block[index], f"register_{kind}")(lambda *arguments: calls.append(kind)):
        block(x).sum().backward()
    assert calls == [kind]
    assert is_fused(block(x))


def test_a_global_hook_sees_every_layer():
    block, seen = eg.nn.replace_group_norm(Block()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        block(torch.randn(2, 4, 5))
    assert seen == [*block, block]


@pytest.mark.parametrize("build", [Block, lambda: nn.Sequential(*Block())])
def test_copies_pickles_traces_and_a_second_call(build):
    model, x = build(), torch.randn(2, 4, 5)
    original, expected = type(model), model(x)
    eg.nn.replace_group_norm(eg.nn.replace_group_norm(model))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(twin, original)
        assert is_fused(twin(x))
        assert_near(twin(x), expected, 1e-5)
    with warnings.catch_warnings(action="ignore"):  # torch 2.16 scripts nothing.
        scripted = [torch.jit.script(model)] if hasattr(torch.jit, "script") else []
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    exported = torch.export.export(model, (x,)).module()
    for twin in (*scripted, compiled, exported, torch.fx.symbolic_trace(model)):
        assert_near(twin(x), expected, 1e-5)


def test_a_bare_layer_and_a_wrong_argument():
    assert type(eg.nn.replace_group_norm(nn.GroupNorm(2, 4))) is eg.nn.GroupNorm
    with pytest.raises(eg.InvalidArgument, match="not dict"):
        eg.nn.replace_group_norm({})
