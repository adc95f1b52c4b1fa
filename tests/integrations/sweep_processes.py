"""The frameworks on several ranks, and killed. Each process takes seconds to import them."""

import os
import signal
import subprocess
import sys
from functools import partial

import lightning.pytorch as pl
import pytest
import torch.distributed as dist
import transformers as hf
from torch.utils.data import DataLoader

import eachgrad as eg
from tests.integrations import hugging_face, lightning_runs, oracle
from tests.integrations.hugging_face import NOISY
from tests.ranks import Group

IDS = [0, 1, 2, 3, 4, 5, 0, 0, 3]
spent = partial(eg.privacy.epsilon_for, delta=1e-6, **NOISY)


@pytest.fixture(scope="module", params=[1, 2, 3], ids="{} ranks".format)
def ranks(request):
    group = Group(request.param)
    yield group
    group.close()


def as_torchrun_would():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}  # The group exists already.
    return int(size)


def in_transformers(mesh, folder, ids):
    size = as_torchrun_would()
    model, data = hugging_face.gpt2(), hugging_face.texts(len(ids or range(6)))
    rows = hugging_face.rows_of(model, data)
    rows = oracle.of_people(rows, ids) if ids else rows
    privacy = {"max_norm": oracle.bound_for(rows), "user_ids": ids}
    sizes = {"per_device_train_batch_size": 2 if size == 3 else 3, "learning_rate": 6}
    sizes["gradient_accumulation_steps"] = 2 if size == 1 else 1
    trainer = hugging_face.trainer_for(folder, model, data, privacy, **sizes)
    assert trainer.args.world_size == size
    found = hugging_face.movement(trainer)
    oracle.assert_near(found, oracle.clipped_sum(rows, privacy["max_norm"]), 1e-5)


def in_lightning(mesh, folder, ids):
    size = as_torchrun_would()
    model, data = lightning_runs.Tagger(), lightning_runs.sequences(len(ids or range(6)))
    rows = lightning_runs.rows_of(model, data)
    rows = oracle.of_people(rows, ids) if ids else rows
    privacy = {"max_norm": oracle.bound_for(rows), "user_ids": ids}
    trainer = lightning_runs.trainer_for(folder, privacy, strategy="ddp", devices=size)
    found = lightning_runs.movement(trainer, model, data, 6 // size)
    oracle.assert_near(found, oracle.clipped_sum(rows, privacy["max_norm"]))


@pytest.mark.parametrize("ids", [None, IDS], ids=["records", "people"])
@pytest.mark.parametrize("job", [in_transformers, in_lightning])
def test_the_update_is_that_of_one_record_at_a_time(ranks, job, ids, tmp_path):
    ranks.run(job, tmp_path, ids)


def resumed_in_transformers(mesh, folder):
    """Some ranks have no record in some steps."""
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
    options |= {"max_steps": 4, "eval_strategy": "steps"}
    as_torchrun_would()
    for checkpoint in (None, f"{folder}/checkpoint-2"):
        given = hugging_face.gpt2(), hugging_face.texts(12), NOISY
        trainer = hugging_face.noisy_trainer(
            folder, *given, given={"eval_dataset": hugging_face.texts(3)}, **options
        )
        trainer.train(checkpoint)
        dist.barrier()
    return trainer.epsilon(), oracle.weights(trainer.model).tolist()


def resumed_in_lightning(mesh, folder):
    options = {"strategy": "ddp", "devices": as_torchrun_would(), "enable_checkpointing": True}
    for checkpoint in (None, folder / "step=2.ckpt"):
        saving = pl.callbacks.ModelCheckpoint(
            folder, "{step}", every_n_train_steps=2, save_top_k=-1
        )
        trainer = lightning_runs.trainer_for(
            folder, NOISY, max_steps=4, callbacks=saving, val_check_interval=2, **options
        )
        loaders = (DataLoader(lightning_runs.sequences(count)) for count in (12, 3))
        trainer.fit(lightning_runs.Scheduled(0.01), *loaders, ckpt_path=checkpoint)
    return trainer.epsilon(), oracle.weights(trainer.model).tolist()


@pytest.mark.parametrize("job", [resumed_in_transformers, resumed_in_lightning])
def test_ranks_evaluate_resume_and_end_alike(ranks, job, tmp_path):
    found = ranks.run(job, tmp_path)
    assert found == [(spent(steps=4, sample_rate=ranks.size / 12), found[0][1])] * ranks.size


def test_spawned_ranks_send_epsilon_back_with_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"MASTER_ADDR": "127.0.0.1"})
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    trainer = lightning_runs.trainer_for(tmp_path, NOISY, strategy="ddp_fork", devices=2)
    found = lightning_runs.movement(trainer, lightning_runs.Tagger(), lightning_runs.sequences(), 1)
    assert found.norm() > 0
    assert trainer.epsilon() == spent(steps=3, sample_rate=1 / 3)


def die(*args, **kwargs):
    os.kill(os.getpid(), signal.SIGKILL)


def run_transformers(folder, resume=None):
    """It dies in the middle of the checkpoint of step 4, once the weights are written."""

    class Dying(hugging_face.Trainer):
        def _save_optimizer_and_scheduler(self, output_dir):
            if self.state.global_step == 4 and not resume:
                die()
            super()._save_optimizer_and_scheduler(output_dir)

    class Watch(hf.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            at_first.append(trainer.epsilon())

    given, at_first = (hugging_face.gpt2(), hugging_face.texts(12), NOISY, Dying), []
    trainer = hugging_face.noisy_trainer(folder, *given, {"callbacks": [Watch()]})
    trainer.train(resume)
    return *at_first, trainer.epsilon()


def run_lightning(folder, resume=None):
    """It dies in step 3, between two checkpoints, once that step is charged."""
    at_first = []
    watch = pl.callbacks.LambdaCallback(
        on_train_start=lambda trainer, _: at_first.append(trainer.epsilon()),
        on_after_backward=lambda trainer, _: trainer.global_step == 2 and not resume and die(),
    )
    trainer = lightning_runs.noisy_run(folder, resume=resume, callbacks=[watch])
    return *at_first, trainer.epsilon()


@pytest.mark.parametrize(
    ("run", "name"), [(run_transformers, "checkpoint-2"), (run_lightning, "step=2.ckpt")]
)
def test_a_killed_run_resumes_with_what_it_had_spent(run, name, tmp_path):
    code = f"from {__spec__.name} import *; {run.__name__}({str(tmp_path)!r})"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    died = subprocess.run([sys.executable, "-c", code], env=env, timeout=300)
    assert died.returncode == -signal.SIGKILL
    if run is run_transformers:
        half_written = tmp_path / "checkpoint-4"
        assert (half_written / "model.safetensors").exists()
        found = eg.privacy.Report.load(half_written / "privacy.json").epsilon()
        assert found == spent(steps=4, sample_rate=1 / 3)
    found = run(tmp_path, str(tmp_path / name))
    assert found == (spent(steps=2, sample_rate=1 / 3), spent(steps=6, sample_rate=1 / 3))
