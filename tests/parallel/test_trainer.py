"""Private training across ranks, against the same seeded run in one process."""

import copy
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import Dataset, Subset

import eachgrad as eg
from eachgrad.parallel import reduce
from eachgrad.privacy.tracing import programs
from tests.parallel.models import UNet
from tests.parallel.oracle import SPLITS, assert_same, randn, sharded_copy, unsettled, whole
from tests.privacy.helpers import clipped, movement
from tests.privacy.people import IDS, Clinic
from tests.ranks import Group, Traffic

WAYS = ["batch", *SPLITS]


def small_model():
    return unsettled(nn.Sequential(nn.Conv1d(5, 7, 3), nn.GroupNorm(1, 7), nn.Tanh()))


def small_data():
    return randn(24, 5, 9)


def trainer_for(model, data, optimizer=None, **options):
    def losses(x):
        output = model(x)
        return reduce(output.sin(), range(1, output.ndim), "mean")

    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    usual = {"batch_size": 6, "max_norm": 0.1, "delta": 1e-5, "steps": 3, "noise_multiplier": 0.5}
    return eg.PrivateTrainer(model, optimizer, data, losses, **usual | {"seed": 3} | options)


def alone(model, data, **options):
    model = copy.deepcopy(model)
    trainer_for(model, data, distributed=False, **options).fit(progress=False)
    return model.state_dict()


def spread(model, mesh, way):
    return copy.deepcopy(model) if way == "batch" else sharded_copy(model, mesh, way)


def weights_of(model):
    return torch.cat([whole(parameter).detach().flatten() for parameter in model.parameters()])


def on_every_rank(value):
    values = [torch.empty_like(value) for _ in range(dist.get_world_size())]
    dist.all_gather(values, value)
    return values


def assert_identical_on_every_rank(value):
    assert all(torch.equal(value, other) for other in on_every_rank(value))


@pytest.mark.parametrize("way", WAYS)
def test_a_masked_noisy_run_matches_one_process(mesh, way):
    model, data, options = small_model(), small_data(), {"sparsity": 0.5, "mask_every": 1}
    trained = spread(model, mesh, way)
    trainer_for(trained, data, micro_batch=2, **options).fit(progress=False)
    assert_same(trained.state_dict(), alone(model, data, **options))
    assert not torch.equal(weights_of(trained), weights_of(model))


@pytest.mark.ranks(1, 2, 3)
def test_people_are_clipped_once_on_any_number_of_ranks(mesh):
    clinic = Clinic(crops=True)
    expected = clipped(clinic.gradients(), 0.5).sum(0)
    trainer = clinic.trainer(max_norm=0.5, micro_batch=4)
    torch.testing.assert_close(movement(clinic.model, trainer.step), expected)
    if mesh.size() > 1:
        with pytest.raises(eg.InvalidArgument, match="user_ids"):
            clinic.trainer(user_ids=IDS[::-1] if dist.get_rank() else IDS)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.ranks(2)
def test_a_run_on_people_matches_one_process(mesh, way):
    model, data = small_model(), small_data()
    options = {"user_ids": [n * n % 11 for n in range(24)], "max_per_user": 4, "batch_size": 4}
    trained = spread(model, mesh, way)
    trainer_for(trained, data, micro_batch=3, **options).fit(progress=False)
    assert_same(trained.state_dict(), alone(model, data, **options))


@pytest.mark.parametrize("way", ["batch", "height"])
@pytest.mark.ranks(2)
def test_one_rank_stops_them_all(mesh, way):
    model = spread(small_model(), mesh, way)
    callback = eg.PrivateTrainer.stop if dist.get_rank() else None
    trainer = trainer_for(model, small_data(), callback=callback)
    trainer.fit()
    assert trainer.steps_taken == 1


def train_a_unet(mesh, way):
    model, data, options = unsettled(UNet()), randn(8, 1, 12, 4), {"steps": 1, "batch_size": 4}
    trained = spread(model, mesh, way)
    trainer_for(trained, data, **options).step()
    assert_same(trained.state_dict(), alone(model, data, **options))


def test_a_unet_step_under_the_height_split(groups):
    groups[2].run(train_a_unet, "height")


def test_ddp_is_accepted_and_ranks_without_records_take_part(mesh):
    model, data = small_model().append(nn.BatchNorm1d(7).double().eval()), small_data()
    options = {"batch_size": 1, "steps": 8, "clipping": "per_layer"}
    wrapped, counts = DistributedDataParallel(copy.deepcopy(model)), []
    trainer = trainer_for(
        wrapped,
        data,
        max_norm={name: 0.1 for name, _ in wrapped.named_parameters()},
        non_private_callback=lambda losses, norms: counts.append(len(losses)),
        **options,
    )
    trainer.fit(progress=False)
    bounds = {name: 0.1 for name, _ in model.named_parameters()}
    assert_same(wrapped.module.state_dict(), alone(model, data, max_norm=bounds, **options))
    busy_steps = torch.stack(on_every_rank(torch.tensor(len(counts))))
    assert busy_steps[-1] < busy_steps[0] < 8
    wrapped(data).sum().backward()  # DDP still works as it did


def test_a_step_splits_the_batch_and_sends_one_message(mesh):
    model, counts = small_model(), []
    note = {"non_private_callback": lambda losses, norms: counts.append(len(losses))}
    trainer = trainer_for(model, small_data(), batch_size=24, **note)
    trainer.step()
    with Traffic() as traffic:
        trainer.step()
    assert counts == [24 // mesh.size()] * 2
    (message,) = traffic.messages
    assert (message.kind, message.shape) == (
        "allreduce",
        (len(weights_of(model)) + 2 * mesh.size(),),
    )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.ranks(2)
def test_secure_noise_is_added_once(mesh, way):
    """The gradients are zero, so the update is the noise: 20,000 draws give its spread to 0.5%."""
    torch.manual_seed(mesh.get_local_rank())
    model = spread(nn.Sequential(*(nn.Conv1d(100, 100, 1, bias=False) for _ in "ab")), mesh, way)
    options = {"seed": None, "noise_multiplier": 2.0, "max_norm": 3.0, "batch_size": 4}
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    trainer = trainer_for(model, torch.zeros(8, 100, 3), optimizer, **options)
    before = weights_of(model)
    trainer.step()
    noise = (weights_of(model) - before).view(200, 100)
    assert float(noise.std()) == pytest.approx(2 * 3 / 4, rel=0.05)
    for rows in (noise, noise.T):  # no shard or parameter repeats another's noise
        assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 0.7
    assert_identical_on_every_rank(weights_of(model))


class Jittered(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return randn(5, 9)


@pytest.mark.parametrize("way", ["batch", "height"])
@pytest.mark.ranks(2)
def test_unseeded_ranks_keep_the_same_masks_and_weights(mesh, way):
    torch.manual_seed(mesh.get_local_rank())
    model = spread(small_model().append(nn.Dropout(0.2)), mesh, way)
    trainer_for(model, Jittered(), seed=None, sparsity=0.9, mask_every=1).fit(progress=False)
    assert_identical_on_every_rank(weights_of(model))
    assert 0.6 < float((model[0].weight.grad == 0).double().mean()) < 1


def train_on_a_square_mesh(mesh):
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    model, data = small_model(), small_data()
    trained = sharded_copy(model, square["model"], "in_channels")
    with pytest.raises(eg.InvalidArgument, match="Name the ranks that split the batch"):
        trainer_for(trained, data)
    trainer_for(trained, data, distributed=square["data"].get_group()).fit(progress=False)
    assert_same(trained.state_dict(), alone(model, data))


def test_batch_and_model_split_together(groups):
    groups[4].run(train_on_a_square_mesh)


@pytest.mark.parametrize("way", ["batch", "out_channels"])
@pytest.mark.ranks(2)
def test_checkpoints_move_between_any_number_of_ranks(mesh, way, tmp_path):
    def run(model, **options):
        optimizer, average = torch.optim.Adam(model.parameters()), AveragedModel(model)
        return model, average, trainer_for(model, data, optimizer, average=average, **options)

    model, data = small_model(), small_data()
    together, resumed = run(spread(model, mesh, way)), run(spread(model, mesh, way))
    single, expected = (run(copy.deepcopy(model), distributed=False) for _ in range(2))
    together[2].step()
    together[2].save(tmp_path / "together.pt")
    single[2].load(tmp_path / "together.pt")
    single[2].step()
    if mesh.get_local_rank() == 0:
        single[2].save(tmp_path / "single.pt")
    dist.barrier()
    resumed[2].load(tmp_path / "single.pt")
    assert resumed[2].steps_left == 1
    for _, _, trainer in (resumed, expected):
        trainer.fit(progress=False)
    for actual, wanted in zip(resumed[:2], expected[:2], strict=True):
        assert_same(actual.state_dict(), wanted.state_dict())
    together[2].load(tmp_path / "together.pt")
    assert together[2].steps_left == 2  # whichever rank wrote the file, its step counts once


@pytest.mark.ranks(2)
def test_a_checkpoint_that_one_rank_lacks_is_loaded_by_none(mesh, tmp_path):
    model, path = small_model(), tmp_path / f"rank {mesh.get_local_rank()}.pt"
    trainer = trainer_for(model, small_data())
    if mesh.get_local_rank() == 0:
        trainer.save(path)
    trainer.step()
    before = weights_of(model)
    with pytest.raises(FileNotFoundError if mesh.get_local_rank() else eg.InvalidArgument):
        trainer.load(path)
    assert torch.equal(weights_of(model), before)
    trainer.step()


@pytest.mark.parametrize("error", [KeyError, eg.SamplesInteract])
def test_an_error_on_one_rank_stops_the_step_on_all(mesh, error):
    is_last, armed = mesh.get_local_rank() == mesh.size() - 1, [True]

    def fail(losses, norms):
        if is_last and armed:
            raise error("here")

    model = small_model()
    trainer = trainer_for(model, small_data(), batch_size=24, non_private_callback=fail)
    before = weights_of(model)
    expected = eg.EachgradError if error is KeyError and not is_last else error
    with pytest.raises(expected, match="here" if is_last else f"ranks .{mesh.size() - 1}."):
        trainer.step()
    assert trainer.steps_left == 3
    assert torch.equal(weights_of(model), before)
    armed.clear()
    trainer.step()
    assert_identical_on_every_rank(weights_of(model))


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Remembering(nn.Conv1d):
    def forward(self, x):
        output = super().forward(x)
        self.bias.data.add_(output.detach().mean((0, 2)))
        return output


@pytest.mark.parametrize("way", ["batch", "out_channels", "height"])
@pytest.mark.ranks(2)
def test_models_that_mix_or_store_records_are_refused(mesh, way):
    for layer, message in [(Centred(), "Centred"), (Remembering(7, 7, 1).double(), "3.bias")]:
        model = spread(small_model().append(layer), mesh, way)
        with pytest.raises(eg.SamplesInteract, match=message):
            trainer_for(model, small_data()).step()


def foreign_dtensors(mesh, rank):
    model = small_model()
    model[0].weight = nn.Parameter(distribute_tensor(model[0].weight, mesh, [Shard(0)]))
    return trainer_for(model, small_data())


def own_share_of_the_data(mesh, rank):
    return trainer_for(small_model(), Subset(small_data(), range(rank, 24, mesh.size())))


MISMATCHES = {
    "settings differ": lambda mesh, rank: trainer_for(small_model(), small_data(), seed=rank),
    "parameters or buffers differ": lambda mesh, rank: trainer_for(
        nn.Conv1d(5, 5, 1 + rank), torch.ones(9, 5, 9)
    ),
    "datasets differ": own_share_of_the_data,
    "DTensor's own tools": foreign_dtensors,
    "a process group": lambda mesh, rank: trainer_for(
        small_model(), small_data(), distributed=mesh
    ),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_a_bad_start_is_refused_on_every_rank(mesh, message):
    with pytest.raises(eg.InvalidArgument, match=message):
        MISMATCHES[message](mesh, mesh.get_local_rank())


def test_a_launcher_without_a_process_group_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(eg.InvalidArgument, match="init_process_group"):
        trainer_for(small_model(), small_data())
    assert trainer_for(small_model(), small_data(), distributed=False).steps_left == 3


def train_until_killed(mesh, way, path):
    """After the first step, the last rank dies with its next checkpoint half written."""
    trainer = trainer_for(spread(small_model(), mesh, way), small_data())
    trainer.step()
    trainer.save(path)
    trainer.step()
    if mesh.get_local_rank() == mesh.size() - 1:

        def half_written(contents, draft):
            draft.write(path.read_bytes()[:100])
            draft.flush()
            os.kill(os.getpid(), signal.SIGKILL)

        torch.save = half_written
        trainer.save(path)
    elif way != "batch":
        trainer.save(path.with_name("elsewhere.pt"))  # gathering the shards takes every rank
    trainer.step()


@pytest.mark.parametrize(("way", "size"), [("batch", 3), ("out_channels", 2)])
def test_a_killed_rank_ends_the_others_and_leaves_the_checkpoint_whole(way, size, tmp_path):
    doomed, path, endings = Group(size, timeout=120), tmp_path / "run.pt", {}
    try:
        doomed.send(train_until_killed, way, path)
        for rank, succeeded, report in doomed.replies():
            endings[rank] = (succeeded, report, time.monotonic())
            doomed.processes[rank].kill()  # as an error would end a script
    finally:
        doomed.close()
    *survivors, (_, report, killed_at) = (endings[rank] for rank in range(size))
    assert report == "the process ended"
    for succeeded, report, ended_at in survivors:
        assert not succeeded
        assert "all_reduce" in report
        assert ended_at - killed_at < doomed.timeout
    model, data = small_model(), small_data()
    resumed = trainer_for(trained := copy.deepcopy(model), data)
    resumed.load(path)
    assert resumed.steps_taken == 1
    resumed.fit(progress=False)
    assert_same(trained.state_dict(), alone(model, data))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["batch", SPLITS[0]])
def test_a_compiled_run_matches_one_eager_process(mesh, way):
    model, data, options = small_model(), small_data(), {"batch_size": 18, "micro_batch": 2}
    trained = spread(model, mesh, way)
    with mock.patch.object(programs, "compiled", lambda module, replays: module.forward):
        trainer = trainer_for(trained, data, compile=True, **options)
        trainer.fit(progress=False)
    assert (trainer._run.tracer.compiled_passes > 0) == (way == "batch")
    assert_same(trained.state_dict(), alone(model, data, **options))
