import errno
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import AveragedModel

from eachgrad import EachgradError
from eachgrad.privacy import epsilon_for
from tests.privacy.helpers import movement, small_case, trainer_for, weights

FIXTURE = Path(__file__).parent / "fixtures" / "trainer-v1.pt"


class Run:
    """A run that uses every part of a checkpoint."""

    def __init__(self, steps_now=0, optimizer=torch.optim.Adam, model=None, **options):
        case = small_case(dropout=0.2)
        self.model = case.model = model or case.model
        self.optimizer = optimizer(self.model.parameters(), lr=0.05)
        self.average = AveragedModel(self.model)
        scheduler = LambdaLR(self.optimizer, lambda step: np.exp(-step / 4))
        settings = {
            "batch_size": 4,
            "steps": 8,
            "noise_multiplier": 1.0,
            "sparsity": 0.6,
            "seed": 5,
        }
        settings |= {"scheduler": scheduler, "average": self.average} | options
        self.trainer = trainer_for(case, self.optimizer, **settings)
        for _ in range(steps_now):
            self.trainer.step()


def spent(steps):
    return epsilon_for(noise_multiplier=1.0, sample_rate=1 / 3, steps=steps, delta=1e-6)


@pytest.fixture
def path(tmp_path):
    Run(4).trainer.save(tmp_path / "run.pt")
    return tmp_path / "run.pt"


@pytest.mark.parametrize("stop", [0, 3, 4])
def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path, stop):
    whole, resumed = Run(8), Run()
    Run(stop).trainer.save(tmp_path / "run.pt")
    resumed.trainer.load(tmp_path / "run.pt")
    assert (resumed.trainer.steps_taken, resumed.trainer.epsilon()) == (stop, spent(stop))
    resumed.trainer.fit(progress=False)
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert torch.equal(weights(resumed.average), weights(whole.average))
    assert resumed.trainer.epsilon() == whole.trainer.epsilon()


def test_a_loop_that_keeps_the_model_and_optimiser_itself_resumes_from_the_state(tmp_path):
    whole, first, second = (Run(steps, scheduler=None) for steps in (8, 3, 0))
    torch.save(first.trainer.state_dict(), tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt", weights_only=True)
    assert not state.keys() & {"model", "optimizer"}
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.trainer.load_state_dict(state)
    while second.trainer.steps_left:
        assert not movement(second.model, second.trainer.backward).any()
        second.optimizer.step()
        second.trainer.end_step()
    assert torch.equal(weights(second.model), weights(whole.model))
    assert torch.equal(weights(second.average), weights(whole.average))
    second.trainer.load_state_dict(state)
    assert second.trainer.epsilon() == spent(8)


def test_the_first_format_still_loads():
    run, saved = Run(), torch.load(FIXTURE, weights_only=True)
    run.trainer.load(FIXTURE)
    assert (saved["version"], run.trainer.steps_taken, run.trainer.epsilon()) == (1, 4, spent(4))
    assert torch.equal(run.model[0].weight, saved["model"]["0.weight"])
    run.trainer.step()
    assert torch.equal(run.model[0].weight.grad != 0, saved["mask"]["0.weight"])


def adapted(steps_now=0, **options):
    """A small head on a frozen table of 1.3 MB, which is the same on every machine."""
    table = nn.Linear(3, 40_000, dtype=torch.float64).requires_grad_(False)
    for parameter in table.parameters():
        parameter.copy_(torch.arange(parameter.numel()).view_as(parameter) % 7 / 8)
    head = small_case().model
    return Run(steps_now, model=nn.Sequential(table, nn.AdaptiveAvgPool1d(3), head), **options)


def test_the_second_format_still_loads():
    path = FIXTURE.with_name("trainer-v2.pt")
    run, saved = adapted(user_ids=[0, 0, *range(1, 11)]), torch.load(path, weights_only=True)
    run.trainer.load(path)
    assert (saved["version"], run.trainer.steps_taken, run.trainer.steps_left) == (2, 2, 6)
    for part, module in [("model", run.model), ("average", run.average)]:
        assert len(saved["frozen"][part]) == 2
        assert all(torch.equal(module.state_dict()[k], x) for k, x in saved[part].items())


def test_frozen_weights_are_left_out_and_checked(tmp_path):
    path, whole, resumed, other = tmp_path / "run.pt", adapted(2), adapted(), adapted()
    whole.trainer.save(path)
    assert path.stat().st_size < 20_000
    resumed.average.module[0].bias.zero_()
    resumed.trainer.load(path)
    for run in (whole, resumed):
        run.trainer.step()
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert torch.equal(weights(resumed.average), weights(whole.average))
    other.model[0].weight[-1, -1] += 1e-12
    assert_load_fails(other, path, r"0\.weight is not the one")
    whole.trainer.save(path, frozen=True)
    other.trainer.load(path)
    assert torch.equal(weights(other.model), weights(whole.model))


def test_a_frozen_weight_that_has_changed_is_saved(tmp_path):
    path, first = tmp_path / "run.pt", adapted()
    first.model[0].bias.data.add_(1)
    first.trainer.save(path)
    for _ in range(2):  # A resumed run saves it too.
        resumed = adapted()
        resumed.trainer.load(path)
        resumed.trainer.save(path)
        assert torch.equal(weights(resumed.model), weights(first.model))


def test_a_few_frozen_weights_are_saved(tmp_path):
    first, resumed = (
        nn.Sequential(nn.Linear(3, 9).requires_grad_(False), nn.Linear(9, 2)) for _ in range(2)
    )
    Run(model=first).trainer.save(tmp_path / "run.pt")
    Run(model=resumed).trainer.load(tmp_path / "run.pt")
    assert torch.equal(weights(resumed), weights(first))


def test_neither_key_nor_seed_is_saved(tmp_path):
    secure, path = Run(1, seed=None), tmp_path / "run.pt"
    secure.trainer.save(path)
    secret = secure.trainer._run._key._secret
    assert secret not in path.read_bytes()
    secure.trainer.load(path)
    assert secure.trainer._run._key._secret != secret
    Run(1, seed=0x5EC2E7AB).trainer.save(path)
    assert (0x5EC2E7AB).to_bytes(4, "little") not in path.read_bytes()


def test_a_rollback_keeps_epsilon_and_meets_new_noise(tmp_path):
    run = Run(2, optimizer=torch.optim.SGD)
    run.trainer.save(tmp_path / "run.pt")
    first = movement(run.model, run.trainer.step)
    for _ in range(2):
        run.trainer.load(tmp_path / "run.pt")
    assert (run.trainer.steps_taken, run.trainer.steps_left) == (2, 5)
    assert run.trainer.epsilon() == spent(3)
    assert not torch.allclose(movement(run.model, run.trainer.step), first)
    run.trainer.fit(progress=False)
    assert (run.trainer.steps_taken, run.trainer.epsilon()) == (7, spent(8))


def test_another_runs_steps_add_to_those_taken_here(path):
    run = Run(5)
    run.trainer.load(path)
    run.trainer.fit()
    assert (run.trainer.steps_left, run.trainer.epsilon()) == (0, spent(9))


def test_a_kill_during_save_leaves_the_old_file(path, monkeypatch):
    def die_halfway(contents, file):
        file.write(old[:100])
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    old, run = path.read_bytes(), Run(1)
    monkeypatch.setattr(torch, "save", die_halfway)
    for name in (path.name, "step-1.pt", "step-2.pt"):
        if (child := os.fork()) == 0:
            try:
                run.trainer.save(path.with_name(name))
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        assert len(list(path.parent.iterdir())) == 2  # The old file, and the latest draft.
    assert path.read_bytes() == old
    monkeypatch.undo()
    run.trainer.save(path)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("room", [0, 100, 5000, 50_000])
def test_a_full_disk_gives_an_os_error_and_leaves_the_old_file(path, room):
    resource = pytest.importorskip("resource")
    old, run = path.read_bytes(), Run(model=nn.Linear(100, 100))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match=r"Cannot write .*run\.pt.*Free some space") as caught:
            run.trainer.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert (path.read_bytes(), list(path.parent.iterdir())) == (old, [path])


def test_state_that_could_not_be_loaded_is_not_saved(path):
    old, run = path.read_bytes(), Run()
    run.optimizer.param_groups[0]["note"] = Path("anything")
    with pytest.raises(EachgradError, match="PosixPath"):
        run.trainer.save(path)
    assert path.read_bytes() == old


def rewritten(**changes):
    return lambda path: torch.save(torch.load(path, weights_only=True) | changes, path)


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path)["model"]["0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(data)


def assert_load_fails(run, path, message):
    before = weights(run.model), run.trainer.epsilon(), run.optimizer.param_groups[0]["lr"]
    with pytest.raises(EachgradError, match=message):
        run.trainer.load(path)
    assert torch.equal(weights(run.model), before[0])
    assert (run.trainer.epsilon(), run.optimizer.param_groups[0]["lr"]) == before[1:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (flip_a_weight, "damaged"),
        (rewritten(extra=Path("code")), "not a checkpoint"),
        (lambda path: torch.save(nn.Linear(1, 1).state_dict(), path), "not saved by"),
        (rewritten(version=3), "version is 3"),
        (rewritten(frozen={"optimizer": {}}), "damaged"),
        (rewritten(ledger={"a": 1}), "damaged"),
        (rewritten(average={}), "does not fit"),
    ],
)
def test_bad_files_change_nothing(path, damage, message):
    damage(path)
    assert_load_fails(Run(1), path, message)


@pytest.mark.parametrize(
    "change",
    [
        {"noise_multiplier": 2.0},
        {"batch_size": 5},
        {"max_norm": 2.0},
        {"delta": 1e-7},
        {"steps": 9},
        {"sparsity": 0.1},
        {"scheduler": None},
        {"optimizer": torch.optim.SGD},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_settings_are_refused(path, change):
    assert_load_fails(Run(**change), path, f"{next(iter(change))} is .* in the file")


def test_another_model_is_refused_whole(path):
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Tanh(), nn.Linear(6, 3)).double()
    assert_load_fails(Run(model=model), path, r"(?s)does not fit.*3\.weight")
