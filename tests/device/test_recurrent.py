"""cuDNN's recurrent layers and CUDA's fused cells, against each sample alone on the CPU."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch import nn

import eachgrad as eg
from eachgrad.rules import audit
from eachgrad.rules.audit_cases import DEVICE_CASES, Operands
from tests.gradients.battery import assert_close, in_dtype, joined, losses_of, one_pass_per_loss
from tests.gradients.device_nodes import like_cuda
from tests.gradients.recurrent_models import KINDS, assert_fast, cell_case, layer_case
from tests.privacy.helpers import clipped, gradient_rows, movement, trainer_for
from tests.zoo import trainable

CUDNN = "CudnnRnnBackward0"
DEEP = {"num_layers": 2, "bidirectional": True}


def device_kernels(device):
    return nullcontext() if device == "cuda" else like_cuda()


def autocast(device):
    return torch.autocast("cuda", torch.float16) if device == "cuda" else like_cuda(torch.float16)


def moved(case, device, dtype=torch.float64):
    case = in_dtype(case, dtype)
    inputs, targets = tuple(x.to(device) for x in case.inputs), case.targets.to(device)
    return replace(case, model=case.model.to(device), inputs=inputs, targets=targets)


def assert_rows(losses, model, expected, tolerance):
    grads = eg.per_sample(losses, model, retain_graph=True)
    assert_close(joined(grads.stack(), 1).cpu(), expected, tolerance)
    assert_close(grads.norms().cpu(), expected.norm(dim=1), tolerance)
    assert_close(joined(grads.sum()).cpu(), expected.sum(0), tolerance)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [{"bias": False}, {"batch_first": True, **DEEP}, {"packing": "unsorted", **DEEP}],
    ids=["plain", "deep", "packed"],
)
def test_layers(device, kind, options):
    case = layer_case(kind, **options)
    expected, there = gradient_rows(case), moved(case, device)
    with device_kernels(device):
        losses = losses_of(there)
        assert_fast(losses, there.model, CUDNN)
        assert_rows(losses, there.model, expected, 1e-9)


@pytest.mark.parametrize("kind", ["gru", "lstm", "projected"])
def test_layers_under_autocast(device, kind):
    case = layer_case(kind, **DEEP)
    expected, there = gradient_rows(case), moved(case, device, torch.float32)
    with autocast(device):
        losses = losses_of(there)
        assert_fast(losses, there.model, CUDNN)
        assert_rows(losses, there.model, expected, 2e-2)


def test_dropout_between_layers(device):
    there = moved(layer_case("lstm", num_layers=2, dropout=0.5), device)
    with device_kernels(device):
        losses = losses_of(there)
        expected = joined(one_pass_per_loss(losses, trainable(there.model)), 1).cpu()
        assert_rows(losses, there.model, expected, 1e-9)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_cells(device, kind):
    case = cell_case(kind)
    expected, there = gradient_rows(case), moved(case, device)
    with device_kernels(device):
        losses = losses_of(there)
        assert_fast(losses, there.model, f"ThnnFused{kind.__name__[:-4].title()}CellBackward0")
        assert_rows(losses, there.model, expected, 1e-9)


@pytest.mark.parametrize("packing", [None, "unsorted"])
def test_a_private_step(device, packing):
    case = layer_case("lstm", packing, **DEEP)
    expected, there = clipped(gradient_rows(case), 0.1).sum(0), moved(case, device)
    with device_kernels(device):
        trainer = trainer_for(replace(case, model=there.model), max_norm=0.1)
        assert_close(movement(there.model, trainer.step).cpu(), expected, 1e-5)


@pytest.mark.parametrize("operation", sorted(DEVICE_CASES.keys() - {"Linear", "MkldnnRnnLayer"}))
def test_what_a_newer_release_would_be_checked_on(device, operation):
    with device_kernels(device):
        assert audit.disagreements(operation, Operands(torch.device(device), torch.float32)) == []
