"""Private training of fully_shard models, against each record alone in float64."""

import os
import signal
import weakref
from contextlib import chdir

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import eachgrad as eg
from eachgrad.compat.opacus import PrivacyEngine
from eachgrad.parallel.fsdp import exchange
from eachgrad.privacy.mechanism.bands import strategy
from tests.parallel.fsdp import (
    TOKENS,
    WAYS,
    flat,
    losses_of,
    nested,
    new_model,
    released,
    rows_of,
    trainer_for,
)
from tests.parallel.test_trainer import assert_identical_on_every_rank
from tests.privacy.helpers import clipped
from tests.ranks import Group
from tests.test_docs import EXAMPLE, ROOT

BOUND = 6.0  # Some records' norms are above it, and some below.


def step_sum(model, data=TOKENS, **options):
    trainer_for(model, data, **options).step()
    return released(model) * options.get("batch_size", len(data))


def check_update(mesh, way):
    rows = rows_of(new_model())
    assert rows.norm(dim=1).min() < BOUND < rows.norm(dim=1).max()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exchange, "BUNDLE_VALUES", 100)
        found = step_sum(WAYS[way](new_model(), mesh), max_norm=BOUND, micro_batch=5)
    assert_close(found, clipped(rows, BOUND).sum(0))


@pytest.mark.ranks(1, 2, 3)
def test_the_update_is_the_one_at_a_time_update(mesh):
    check_update(mesh, "nested")


@pytest.mark.parametrize("way", ["grouped", "checkpointed", "partly"])
@pytest.mark.ranks(2)
def test_other_ways_to_shard(mesh, way):
    check_update(mesh, way)


@pytest.mark.ranks(2)
def test_lora_on_frozen_weights_and_its_small_checkpoint(mesh, tmp_path):
    class Lora(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(400, 400).requires_grad_(False)
            self.a, self.b = nn.Linear(400, 1, bias=False), nn.Linear(1, 400, bias=False)

        def forward(self, x):
            return (self.base(x) + self.b(self.a(x))).tanh()

    def build(mesh=None, seed=0):
        torch.manual_seed(seed)
        model = nn.Sequential(Lora(), Lora()).double()
        nn.init.zeros_(model[0].b.weight)  # The check wakes it, but not in another rank's step.
        for module in (*model, model) if mesh else ():
            fully_shard(module, mesh=mesh)
        return model

    def losses(model, x):
        return model(x).square().mean(1)

    data, path = torch.randn(5, 400).double(), tmp_path / f"{dist.get_rank()}.pt"
    model, options = build(mesh), {"losses": losses, "max_norm": 0.01, "micro_batch": 2}
    trainer = trainer_for(model, data, **options)
    trainer.step()
    assert_close(5 * released(model), clipped(rows_of(build(), data, losses), 0.01).sum(0))
    trainer.save(path)
    assert path.stat().st_size < 100_000
    trainer_for(build(), data, distributed=False, **options).load(path)
    with pytest.raises(eg.EachgradError, match="frozen weights"):
        trainer_for(build(mesh, seed=1), data, **options).load(path)


@pytest.mark.ranks(2)
def test_mixed_precision(mesh):
    check_mixed_precision(mesh, torch.bfloat16)


def check_mixed_precision(mesh, dtype):
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=dtype, output_dtype=torch.float32)
    stored, seen = torch.float64 if dtype == torch.float32 else torch.float32, set()
    model = nested(new_model(stored), mesh, mp_policy=policy)
    model.head.register_forward_pre_hook(lambda head, x: x[0].to(dtype))
    model.blocks[0].up.register_forward_hook(lambda up, x, out: seen.add(up.weight.dtype))
    found, expected = step_sum(model, max_norm=BOUND), clipped(rows_of(new_model()), BOUND).sum(0)
    assert 0 < (found - expected).norm() / expected.norm() < 8 * torch.finfo(dtype).eps
    assert seen == {dtype}
    assert {p.grad.dtype for p in model.parameters()} == {stored}
    assert step_sum(model, TOKENS[:1], max_norm=0.5).norm() == pytest.approx(0.5, rel=1e-5)


def one_process_and_sharded(mesh, **options):
    for model, distributed in ((new_model(), False), (nested(new_model(), mesh), True)):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        settings = {"seed": 0, "steps": 3, "batch_size": 3, "distributed": distributed} | options
        trainer = trainer_for(model, optimizer=optimizer, **settings)
        trainer.fit(progress=False)
        yield flat(model.parameters())


OPTIONS = {
    "masks": {"sparsity": 0.5, "mask_every": 1, "clipping": "per_layer"},
    "automatic": {"clipping": "automatic", "batch_size": 1, "steps": 6},
    "people": {"user_ids": [0, 0, 0, 1, 2, 2, 3, 0, 4, 4, 0], "micro_batch": 3},
    "whiten": {"whiten": [TOKENS.flip(1)]},
    "adaptive": {"clipping": "adaptive", "max_norm": BOUND, "bands": 2, "log": True},
}
OPTIONS["all at once"] = OPTIONS["masks"] | OPTIONS["whiten"] | OPTIONS["adaptive"]


@pytest.mark.parametrize("name", ["people", "all at once"])
@pytest.mark.ranks(2)
def test_a_run_matches_one_process(mesh, name):
    check_run(mesh, name)


def check_run(mesh, name):
    """Its batches are small, so ranks have different numbers of passes, and often none."""
    expected, found = one_process_and_sharded(mesh, **OPTIONS[name])
    assert_close(found, expected)
    assert not torch.equal(found, flat(new_model().parameters()))


@pytest.mark.parametrize("people", [False, True])
@pytest.mark.ranks(2)
def test_removing_a_record_or_a_person_moves_the_sum_by_at_most_the_bound(mesh, people):
    ids = torch.tensor([0, 1, 0, 2, 0, 3, 3] if people else range(7))
    model = nested(new_model(), mesh)

    def total(kept):
        options = {"user_ids": ids[kept].tolist(), "micro_batch": 2} if people else {}
        return step_sum(model, TOKENS[:7][kept], batch_size=len(ids[kept].unique()), **options)

    assert (total(ids >= 0) - total(ids != 0)).norm() == pytest.approx(1.0, abs=1e-9)


def check_noise(mesh):
    """The gradients are zero, so the result is the noise: 30,000 draws give its spread to 0.4%."""
    model = nn.Sequential(*(nn.Linear(100, 100, bias=False) for _ in range(3)))
    for layer in model[:2]:
        fully_shard(layer, mesh=mesh)
    options = {"noise_multiplier": 2.0, "max_norm": 3.0, "batch_size": 4}
    noise = step_sum(model, torch.zeros(8, 100), losses=lambda m, x: m(x).sum(1), **options)
    assert float(noise.std()) == pytest.approx(2 * 3, rel=0.02)
    for rows in (noise.view(300, 100), noise.view(300, 100).T):  # None repeats another's.
        assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 0.6
    shards = noise[:20_000].view(2, 100, 100).split(-(-100 // mesh.shape[-1]), 1)
    starts = torch.stack([shard[0].flatten()[:3000] for shard in shards])
    assert (starts.corrcoef() - torch.eye(len(starts))).abs().max() < 0.08
    assert_identical_on_every_rank(noise)


def test_noise_has_its_deviation_and_is_independent_between_shards(mesh):
    check_noise(mesh)


@pytest.mark.ranks(3)
def test_banded_noise_is_correlated_within_each_shard_alone(mesh):
    """The last rank's shard of the second weight is empty."""
    model = nn.Sequential(nn.Linear(200, 150, bias=False), nn.Linear(150, 2, bias=False))
    options = {"noise_multiplier": 2.0, "batch_size": 4, "bands": 2, "log": True}
    fully_shard(model, mesh=mesh)
    trainer = trainer_for(model, torch.zeros(8, 200), losses=lambda m, x: m(x).sum(1), **options)
    first, second = ((trainer.step(), 4 * released(model)[:30_000])[1] for _ in range(2))
    now, before = strategy(2, 9).coefficients
    fresh = torch.stack([now * first, now * second + before * first]).view(6, -1)
    assert_close(fresh.std(1), torch.full((6,), 2 * 1.02).double(), rtol=0.03, atol=0)
    assert (fresh.corrcoef() - torch.eye(6)).abs().max() < 0.05
    assert_identical_on_every_rank(torch.tensor(list(trainer.last_entry.values())))


class Alive:
    """The most of some tensors that existed at once."""

    def __init__(self):
        self.storages, self.most = weakref.WeakSet(), 0

    def noted(self, by_key):
        self.storages.update(tensor.untyped_storage() for tensor in by_key.values())
        self.most = max(self.most, len(self.storages))
        return by_key


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.ranks(2)
def test_no_rank_holds_the_whole_model_or_gradient_or_draws_the_whole_noise(mesh, recomputes):
    layers = [nn.Linear(4, 4, bias=False) for _ in range(6)]
    model = nn.Sequential(*map(checkpoint_wrapper, layers) if recomputes else layers)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    options = {"losses": lambda m, x: m(x).sum(1), "noise_multiplier": 1.0}
    trainer = trainer_for(model, torch.randn(6, 4), **options)
    weights, sums, drawn = Alive(), Alive(), []
    gather, add_up = exchange.ShardExchange.gather, eg.PerSampleGradients.sum
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exchange, "BUNDLE_VALUES", 1)
        patch.setattr(exchange.ShardExchange, "gather", lambda *args: weights.noted(gather(*args)))
        patch.setattr(eg.PerSampleGradients, "sum", lambda *args: sums.noted(add_up(*args)))
        patch.setattr("eachgrad.kernels.cpu.noise.add_gaussian", lambda x, *_: drawn.append(len(x)))
        trainer.step()
    assert 0 < weights.most <= 2
    assert 0 < sums.most <= 2
    assert drawn == [8] * 6


@pytest.mark.ranks(2)
def test_an_error_on_one_rank_stops_the_step_on_all(mesh):
    check_error(mesh, "backward")


def check_error(mesh, place):
    model, armed = nested(new_model(), mesh), [True]

    def fail(*_):
        if armed and dist.get_rank() == 1:
            raise KeyError("here")

    def watch(block, inputs, output):
        output.register_hook(fail) if place == "backward" else fail()

    if place != "after":
        model.blocks[0].register_forward_hook(watch)
    trainer = trainer_for(model, micro_batch=2, non_private_callback=fail, max_norm=BOUND)
    with pytest.raises(KeyError if dist.get_rank() == 1 else eg.EachgradError, match=r"here|\[1\]"):
        trainer.step()
    assert trainer.steps_left == 9
    armed.clear()
    trainer.step()
    assert_close(11 * released(model), clipped(rows_of(new_model()), BOUND).sum(0))


@pytest.mark.ranks(2)
def test_ranks_may_take_different_layers(mesh):
    def losses(model, tokens):
        x = model.embedding(tokens)
        return model.blocks[int(tokens[0, 0]) % 2](x).square().mean((1, 2))

    found = step_sum(nested(new_model(), mesh), losses=losses, micro_batch=1)
    assert_close(found, clipped(rows_of(new_model(), losses=losses), 1.0).sum(0))


def mixes(model, tokens):
    return losses_of(model, tokens).softmax(0)


def writes_a_weight(model, tokens):
    losses = losses_of(model, tokens)
    model.head.bias.data.add_(losses.detach().sum())
    return losses


def sends_to_other_ranks(model, tokens):
    dist.all_reduce(tokens[0].clone())
    return losses_of(model, tokens)


def overwrites_an_activation(model, tokens):
    return losses_of(model, tokens).exp().mul_(2)


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        (mixes, "Records meet in"),
        (writes_a_weight, "changes head.bias in place"),
        (sends_to_other_ranks, "go to other ranks"),
        (overwrites_an_activation, "changed in place"),
    ],
)
@pytest.mark.ranks(2)
def test_bad_losses_are_refused(mesh, losses, message):
    model = nested(new_model(), mesh)
    with pytest.raises(eg.EachgradError, match=message):
        trainer_for(model, losses=losses).step()
    assert torch.equal(flat(model.parameters()), flat(new_model().parameters()))


def tensor_parallel(mesh):
    square = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "model"))
    model = new_model()
    parallelize_module(model.blocks[0].up, square["model"], ColwiseParallel())
    return trainer_for(fully_shard(model, mesh=square["data"]))


def tied_across_units(mesh):
    model = new_model()
    fully_shard(model.embedding, mesh=mesh)
    return trainer_for(fully_shard(model, mesh=mesh))


def in_the_drop_in(mesh):
    model = nested(new_model(), mesh)
    parts = {"module": model, "optimizer": torch.optim.SGD(model.parameters()), "data_loader": None}
    PrivacyEngine().make_private(**parts, noise_multiplier=1.0, max_grad_norm=1.0)


REFUSED = {
    "CPUOffloadPolicy": lambda mesh: trainer_for(
        nested(new_model(), mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    ),
    "tensor or expert parallelism": tensor_parallel,
    "share it in one": tied_across_units,
    "Leave distributed= out": lambda mesh: trainer_for(
        nested(new_model(), mesh), distributed=False
    ),
    "average must be sharded": lambda mesh: trainer_for(
        nested(new_model(), mesh), average=AveragedModel(new_model())
    ),
    "meta device": lambda mesh: trainer_for(nested(new_model().to("meta"), mesh)),
    "PrivateTrainer": in_the_drop_in,
}


@pytest.mark.parametrize("message", REFUSED)
@pytest.mark.ranks(2)
def test_what_cannot_work_is_refused_by_name(mesh, message):
    with pytest.raises(eg.InvalidArgument, match=message):
        REFUSED[message](mesh)


def go_on(mesh, steps, source=None, target=None, noise=0.0, dies=False):
    """Train with Adam and an average, in one process if there is no mesh."""
    model = new_model()
    average = AveragedModel(model)
    for module in (model, average.module) if mesh else ():
        nested(module, mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-4)
    options = {"average": average, "seed": 0, "batch_size": 5, "noise_multiplier": noise}
    trainer = trainer_for(model, optimizer=optimizer, **options)
    if source:
        trainer.load(source)
    for _ in range(steps):
        trainer.step()
    if target:
        trainer.save(target)
    if dies:
        dist.barrier()
        if dist.get_rank():
            model.blocks[1].register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        trainer.step()
    return flat([*model.parameters(), *average.parameters()]).tolist(), trainer.epsilon()


def test_a_checkpoint_resumes_on_other_ranks_and_in_one_process(groups, tmp_path):
    first, second, third = (tmp_path / f"{n}.pt" for n in range(3))
    go_on(None, 1, target=first)
    groups[2].run(go_on, 1, first, second)
    groups[3].run(go_on, 1, second, third)
    assert_close(go_on(None, 1, third)[0], go_on(None, 4)[0])


def test_a_killed_run_resumes_with_all_that_it_had_spent(groups, tmp_path):
    doomed, path, endings = Group(2, timeout=60), tmp_path / "run.pt", {}
    try:
        doomed.send(go_on, 2, target=path, noise=1.0, dies=True)
        endings = {rank: report for rank, _, report in doomed.replies()}
    finally:
        doomed.close()
    assert endings[1] == "the process ended"
    assert "all_reduce" in endings[0]
    spent = eg.privacy.epsilon_for(noise_multiplier=1.0, sample_rate=5 / 11, steps=2, delta=1e-5)
    assert go_on(None, 0, path, noise=1.0)[1] == spent
    assert [epsilon for _, epsilon in groups[1].run(go_on, 0, path, noise=1.0)] == [spent]


@pytest.mark.ranks(1)
def test_the_manuals_example(mesh, tmp_path):
    examples, names = EXAMPLE.findall((ROOT / "docs/parallel.md").read_text()), {}
    exec(examples[0] + next(code for code in examples if "fully_shard" in code), names)
    model = new_model(torch.float32)
    with chdir(tmp_path):
        names["train_fully_sharded"](model, model.blocks, TOKENS, lambda x: losses_of(model, x))
    assert 2.9 < eg.privacy.Report.load(tmp_path / "run.pt").epsilon() <= 3
