"""The Opacus drop-in under DistributedDataParallel, against each record alone in float64."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import eachgrad as eg
from eachgrad.compat.opacus import BatchMemoryManager, PrivacyEngine
from eachgrad.compat.opacus.data_loader import DPDataLoader
from eachgrad.compat.opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from tests.parallel.test_trainer import assert_identical_on_every_rank
from tests.privacy.helpers import clipped, gradient_rows, movement, small_case, weights
from tests.privacy.opacus_loop import spent

WRAPPERS = [DistributedDataParallel, DifferentiallyPrivateDistributedDataParallel]


def records():
    case = small_case()
    return TensorDataset(*case.inputs, case.targets, torch.arange(12))


def private(model=None, loader=None, lr=1.0, wrapper=DistributedDataParallel, **options):
    model, engine = wrapper(model or small_case().model), PrivacyEngine()
    return engine, *engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=lr),
        data_loader=loader or DataLoader(records(), 12),
        **{"noise_multiplier": 1e-12, "max_grad_norm": 1.0} | options,
    )


def epoch(model, optimizer, loader, loss=F.mse_loss):
    for x, y, _ in loader:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()


def from_all_ranks(numbers):
    counts = torch.bincount(torch.cat(numbers), minlength=12)
    dist.all_reduce(counts)
    return counts


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.ranks(1, 2, 3)
def test_the_update_is_one_processs(mesh, wrapper):
    expected = clipped(gradient_rows(small_case()), 1.0).sum(0) / 12
    model = small_case().model
    with torch.no_grad():
        model[0].bias += dist.get_rank()
    _, model, optimizer, loader = private(model, wrapper=wrapper)
    options = {"data_loader": loader, "optimizer": optimizer}
    with BatchMemoryManager(max_physical_batch_size=3, **options) as pieces:
        assert_close(movement(model, lambda: epoch(model, optimizer, pieces)), expected)
    assert "_module.module.0.bias" in model.state_dict()


@pytest.mark.parametrize("k", [1, 3])
def test_ranks_accumulate_shares_that_may_be_empty(mesh, k):
    rows, data = clipped(gradient_rows(small_case()), 1.0), records()
    loader = DataLoader(data, 6 // mesh.size(), sampler=DistributedSampler(data))
    assert private(loader=loader)[-1].sample_rate == 1 / 2
    engine, model, optimizer, loader = private(loader=DataLoader(data, 2), lr=0.0)
    if dist.get_rank() == 0:  # Its later draws then differ from the others'.
        assert sum(len(batch[0]) for batch in loader) >= 0
    drawn, releases = [], []
    for n, (x, y, numbers) in enumerate(loader, 1):
        with model.no_sync() if n % k else nullcontext():
            loss = F.mse_loss(model(x), y)
            (loss / k).backward()
        dist.all_reduce(loss.detach())  # As for a log.
        drawn.append(numbers)
        if n % k == 0:
            optimizer.step()
            releases.append((drawn, torch.cat([p.grad.flatten() for p in model.parameters()])))
            optimizer.zero_grad()
            drawn = []
    for drawn, grads in releases:
        assert (torch.cat(drawn) % mesh.size() == dist.get_rank()).all()
        assert_close(grads, from_all_ranks(drawn).double() @ rows / (2 * k))
    assert engine.accountant.history == [(1e-12, 1 / 6, 6)]


@pytest.mark.parametrize("is_seeded", [False, True])
@pytest.mark.ranks(2)
def test_noise_is_added_once(mesh, is_seeded):
    data = TensorDataset(torch.zeros(8, 200), torch.zeros(8, 100), torch.arange(8))
    generator = torch.Generator().manual_seed(dist.get_rank() + 1) if is_seeded else None
    options = {"noise_multiplier": 2.0, "max_grad_norm": 3.0, "noise_generator": generator}
    _, model, *rest = private(nn.Linear(200, 100, bias=False), DataLoader(data, 8), **options)
    noise = movement(model, lambda: epoch(model, *rest))
    assert float(noise.std()) == pytest.approx(2 * 3 / 8, rel=0.05)
    assert_identical_on_every_rank(weights(model))


@pytest.mark.ranks(2)
def test_the_first_ranks_checkpoint_resumes_all_and_must(mesh, tmp_path):
    engine, model, *rest = private(noise_multiplier=1.0)
    epoch(model, *rest)
    if dist.get_rank() == 0:
        engine.save_checkpoint(path=tmp_path / "run.pt", module=model)
    dist.barrier()
    engine.load_checkpoint(path=tmp_path / "run.pt", module=model)
    assert engine.get_epsilon(1e-5) == spent(1, rate=1.0)
    engine, model, *rest = private(noise_multiplier=1.0)
    if dist.get_rank() == 0:
        engine.load_checkpoint(path=tmp_path / "run.pt", module=model)
    with pytest.raises(eg.InvalidArgument, match="Load checkpoints"):
        epoch(model, *rest)
    engine.load_checkpoint(path=tmp_path / "run.pt", module=model)
    epoch(model, *rest)
    assert engine.get_epsilon(1e-5) == spent(2, rate=1.0)
    assert_identical_on_every_rank(weights(model))


def mixes_on_the_last_rank(out, y):
    return F.mse_loss(out, y - y.mean(0) if dist.get_rank() else y)


def mixes_across_ranks(out, y):
    first = y[0].clone()
    dist.all_reduce(first)
    return F.mse_loss(out, y)


@pytest.mark.parametrize(
    ("loss", "message"),
    [(mixes_on_the_last_rank, r"in mean|ranks \[1\]"), (mixes_across_ranks, "to other ranks")],
)
@pytest.mark.ranks(2)
def test_a_refusal_reaches_every_rank(mesh, loss, message):
    engine, model, *rest = private()
    with pytest.raises(eg.SamplesInteract, match=message):
        epoch(model, *rest, loss)
    assert len(engine.accountant) == 0
    assert_close(weights(model), weights(small_case().model))
    epoch(model, *rest)
    assert_identical_on_every_rank(weights(model))


@pytest.mark.ranks(2)
def test_ranks_that_would_each_spend_the_budget_are_refused(mesh):
    data = records()
    own = DPDataLoader(data, sample_rate=1.0, distributed=True)
    assert from_all_ranks([numbers for *_, numbers in own]).tolist() == [1] * 12
    for loader in (own, DataLoader(data, 3, sampler=DistributedSampler(data))):
        with pytest.raises(eg.InvalidArgument, match="Wrap the module"):
            private(loader=loader, wrapper=lambda model: model)
    _, model, *rest = private(wrapper=lambda model: model)
    with pytest.raises(eg.InvalidArgument, match="Wrap the model first"):
        epoch(DistributedDataParallel(model), *rest)
    with pytest.raises(eg.InvalidArgument, match="settings differ"):
        private(noise_multiplier=1.0 + dist.get_rank())


@pytest.mark.ranks(2)
def test_the_wrapper_works_as_before_once_the_hooks_are_gone(mesh):
    _, model, *rest = private()
    epoch(model, *rest)
    wrapper = model.to_standard_module()
    wrapper.zero_grad()
    wrapper(torch.full((1, 3), float(dist.get_rank())).double()).sum().backward()
    assert_identical_on_every_rank(wrapper.module[0].weight.grad)


@pytest.mark.ranks(2)
def test_the_bound_adapts_to_every_ranks_records(mesh):
    _, model, optimizer, loader = private(clipping="adaptive", noise_multiplier=0.0)
    epoch(model, optimizer, loader)
    unclipped = (gradient_rows(small_case()).norm(dim=1) <= 1).double().mean()
    assert optimizer.max_grad_norm == pytest.approx(float((-0.2 * (unclipped - 0.5)).exp()))
