"""Whole private steps on the device: alone, through the drop-in, and over NCCL."""

import copy
import os
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import eachgrad as eg
from eachgrad.compat.opacus import PrivacyEngine
from eachgrad.nn import _tuned_group_norm
from tests.ranks import preloading

RECORDS, BOUND = 6, 0.5


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(50, 16), nn.LayerNorm(16)
        self.qkv = nn.Linear(16, 48)

    def forward(self, tokens):
        x = self.tokens(tokens)
        heads = self.qkv(self.norm(x)).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return F.linear(x + mixed, self.tokens.weight).mean(1) / 4


def problem(name):
    torch.manual_seed(0)
    labels = torch.randint(4, (RECORDS,))
    if name == "language":
        return Language(), TensorDataset(torch.randint(50, (RECORDS, 5)), labels)
    norm = eg.nn.GroupNorm(2, 4, activation="silu")
    model = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), norm, nn.Flatten(), nn.Linear(36, 4))
    return model, TensorDataset(torch.randn(RECORDS, 2, 5, 5), labels)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).cpu().double()


def clipped_mean_alone(model, data):
    model, total = copy.deepcopy(model).double(), 0
    for x, y in data:
        loss = F.cross_entropy(
            model(x[None].double() if x.is_floating_point() else x[None]), y[None]
        )
        row = flat(torch.autograd.grad(loss, list(model.parameters())))
        total = total + row * min(1, BOUND / row.norm())
    return total / RECORDS


def trainer_for(model, data, device, dtype=torch.float32, **options):
    def batch_losses(batch):
        with torch.autocast(torch.device(device).type, dtype, enabled=dtype != torch.float32):
            return F.cross_entropy(model(batch[0]).float(), batch[1], reduction="none")

    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.0)
    settings = {"batch_size": RECORDS, "max_norm": BOUND, "delta": 1e-5, "steps": 30, "seed": 1}
    return eg.PrivateTrainer(model, optimizer, data, batch_losses, **settings, **options)


def gradient(model):
    return flat(parameter.grad for parameter in model.parameters())


@contextmanager
def never_waiting(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("name", ["language", "images"])
def test_the_compiled_update_is_that_of_each_record_alone(name, device, request):
    if device != "cuda":
        request.getfixturevalue("without_inductor")
    model, data = problem(name)
    expected = clipped_mean_alone(model, data)
    trainer = trainer_for(model, data, device, torch.bfloat16, noise_multiplier=0.0, compile=True)
    for _ in range(6 if device == "cuda" else 3):  # A CUDA graph is replayed from its third run.
        trainer.step()
    assert trainer._run.tracer.compiled_passes == trainer.steps_taken - 2
    assert (gradient(model) - expected).norm() <= 0.03 * expected.norm()


@pytest.mark.parametrize("name", ["language", "images"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
def test_the_noiseless_update_is_that_of_each_record_alone(name, dtype, tolerance, device):
    model, data = problem(name)
    expected = clipped_mean_alone(model, data)
    trainer = trainer_for(model, data, device, dtype, noise_multiplier=0.0)
    for _ in range(2 if device == "cuda" else 1):
        trainer.step()
    if device == "cuda":  # The third step compares no records.
        with never_waiting(device):
            trainer.step()
    assert (gradient(model) - expected).norm() < tolerance * expected.norm()


def test_the_noise_has_its_deviation_and_spares_what_the_mask_drops(device):
    model, data = problem("language")
    trainer = trainer_for(model, data, device, noise_multiplier=1e3, sparsity=0.5, mask_every=30)
    trainer.step()
    noise = gradient(model) * RECORDS / (1e3 * BOUND)
    assert (noise == 0).double().mean() == pytest.approx(0.5, abs=0.05)
    assert noise[noise != 0].std() == pytest.approx(1, abs=0.1)


def test_the_drop_in_with_the_fused_group_norm(device, monkeypatch):
    model, data = problem("images")
    expected = clipped_mean_alone(model, data)
    monkeypatch.setattr(_tuned_group_norm, "FEWEST_VALUES", 1)
    private, optimizer, loader = PrivacyEngine().make_private(
        module=model.to(device),
        optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
        data_loader=DataLoader(data, RECORDS),
        noise_multiplier=0.0,
        max_grad_norm=BOUND,
    )
    for x, y in loader:
        F.cross_entropy(private(x.to(device)), y.to(device)).backward()
        optimizer.step()
    assert (gradient(model) - expected).norm() < 1e-4 * expected.norm()
    assert "TunedGroupNorm" in model[:2](data.tensors[0].to(device)).grad_fn.name()


def _rank(rank, ranks, kind, folder):
    os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    backend, device = ("nccl", f"cuda:{rank}") if kind == "cuda" else ("gloo", "cpu")
    torch.backends.cudnn.allow_tf32 = False
    # No set_device: messages must follow the model, or every rank would crowd the first GPU.
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=120), ranks, rank)
    model, data = problem("images")
    with eg.tuned_kernels(kind == "cuda"):
        trainer = trainer_for(model, data, device, noise_multiplier=1e-3)
        trainer.step()
    torch.save(gradient(model), f"{folder}/{rank}.pt")
    dist.destroy_process_group()


def test_ranks_share_a_step_and_its_noise(device, tmp_path):
    """NCCL takes one rank for each GPU. Gloo stands in for it on the CPU."""
    ranks = min(torch.cuda.device_count(), 4) if device == "cuda" else 2
    method = "spawn" if device == "cuda" else preloading().get_start_method()  # CUDA cannot fork.
    arguments = ranks, device, str(tmp_path)
    torch.multiprocessing.start_processes(_rank, arguments, ranks, start_method=method)
    first, *others = (torch.load(tmp_path / f"{rank}.pt") for rank in range(ranks))
    noise = (first - clipped_mean_alone(*problem("images"))) * RECORDS / (1e-3 * BOUND)
    assert noise.std() == pytest.approx(1, abs=0.2)
    assert all(torch.equal(first, other) for other in others)
