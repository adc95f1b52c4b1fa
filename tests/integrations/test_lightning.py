import copy
import pickle
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

import eachgrad as eg
from tests.integrations import oracle
from tests.integrations.lightning_runs import (
    Scheduled,
    Tagger,
    movement,
    noisy_run,
    rows_of,
    sequences,
    trainer_for,
)

pytestmark = pytest.mark.filterwarnings("error:.*but slower", "ignore:.*left out")
spent = partial(eg.privacy.epsilon_for, noise_multiplier=1.5, sample_rate=1 / 3, delta=1e-6)


@pytest.mark.parametrize("accumulation", [1, 3])
def test_the_update_is_that_of_one_record_at_a_time(accumulation, tmp_path):
    model, data = Tagger(), sequences()
    rows = rows_of(model, data)
    bound = oracle.bound_for(rows)
    trainer = trainer_for(tmp_path, {"max_norm": bound}, accumulate_grad_batches=accumulation)
    found = movement(trainer, model, data, 6 // accumulation)
    oracle.assert_near(found, oracle.clipped_sum(rows, bound))
    assert vars(model).keys() - vars(Tagger()).keys() <= {"_hparams"}


def float16_with_a_scaler():
    return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))}


@pytest.mark.parametrize("options", [lambda: {"precision": "bf16-mixed"}, float16_with_a_scaler])
def test_mixed_precision(options, tmp_path):
    model, data, dtypes = Tagger().float(), sequences(), set()
    rows = rows_of(model, data)
    model.net[0].register_forward_hook(lambda *call: dtypes.add(call[2].dtype.itemsize))
    found = movement(trainer_for(tmp_path, **options()), model, data)
    oracle.assert_near(found, oracle.clipped_sum(rows, 1.0), 0.02)
    assert 2 in dtypes


class Scaling(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(sequences(), 6)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        x, y = batch
        return x / x.abs().max(), y


def test_a_data_module_and_its_hooks_see_one_record_at_a_time(tmp_path):
    model = Tagger()
    rows, before = rows_of(model, [(x / x.abs().max(), y) for x, y in sequences()]), Tagger()
    trainer_for(tmp_path).fit(model, Scaling())
    oracle.assert_near(oracle.weights(before) - oracle.weights(model), oracle.clipped_sum(rows, 1))


def test_a_person_is_clipped_once_and_moves_the_sum_by_at_most_the_bound(tmp_path):
    data, ids, sums = sequences(7), [0, 1, 0, 2, 1, 0, 3], []
    for kept in (range(7), [1, 3, 4, 6]):
        privacy = {"user_ids": [ids[n] for n in kept], "max_norm": 0.1}
        people = len({*privacy["user_ids"]})
        trainer = trainer_for(tmp_path, privacy)
        sums.append(movement(trainer, Tagger(people), Subset(data, kept), people))
    rows = oracle.of_people(rows_of(Tagger(), data), ids)
    oracle.assert_near(sums[0], oracle.clipped_sum(rows, 0.1))
    assert 0.0999 < (sums[0] - sums[1]).norm() < 0.1 + 1e-9


class Spy(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.seen.append(f"{batch[0]}")

    def on_before_backward(self, trainer, module, loss):
        self.seen.append(f"{loss}")

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.seen.append(f"{outputs['loss'].item():.3f} {len(module.outputs)}")
        module.log("from_outputs", outputs["loss"])
        pickle.dumps(copy.deepcopy(module))

    def state_dict(self):
        return {"seen": self.seen}


def test_nothing_in_the_logs_or_files_follows_the_records(tmp_path):
    """With a learning rate of zero, all that is written must be the same for other records."""
    found = []
    for seed in (0, 1):
        folder, options = tmp_path / str(seed), {"log_every_n_steps": 2, "max_epochs": 2}
        logger = CSVLogger(folder)
        trainer = trainer_for(
            folder, {"noise_multiplier": 1.5}, logger=logger, callbacks=Spy(), **options
        )
        loaders = DataLoader(sequences(12, seed), 4), DataLoader(sequences(3, 2))
        with pytest.warns(UserWarning, match="train_loss.*left out"):
            trainer.fit(Tagger(0.0, 0.1), *loaders)
        trainer.save_checkpoint(folder / "last.ckpt")
        saved = torch.load(folder / "last.ckpt")
        assert sum(saved.pop("eachgrad")["ledger"].values()) == 6
        text = (folder / "lightning_logs/version_0/metrics.csv").read_text()
        found.append((text, repr(saved), torch.get_rng_state().tolist()))
    assert found[0] == found[1]
    header, *lines = (line.split(",") for line in text.splitlines())
    assert header == ["epoch", "epsilon", "step", "val_loss"]
    logged = [float(line[1]) for line in lines if line[1]]
    assert logged == [spent(steps=n) for n in (2, 3, 4, 6)]
    assert trainer.callback_metrics["epsilon"] == trainer.epsilon() == logged[-1]


@pytest.mark.parametrize("length", [{}, {"max_epochs": None, "max_steps": 6}])
def test_resuming_ends_at_the_same_weights_and_epsilon(length, tmp_path):
    whole = noisy_run(tmp_path, {"seed": 1}, **length)
    assert whole.optimizers[0].param_groups[0]["lr"] == pytest.approx(0)
    for step in (3, 4, 6):  # At the end of an epoch, within one, and at the end of the run.
        resumed = noisy_run(
            tmp_path / "more", {"seed": 1}, tmp_path / f"step={step}.ckpt", **length
        )
        assert (resumed.epsilon(), resumed.global_step) == (spent(steps=6), 6)
        assert torch.equal(oracle.weights(resumed.model), oracle.weights(whole.model))


def test_no_checkpoint_and_no_second_fit_loses_the_budget(tmp_path):
    def stop(private):
        return private.steps_taken == 3 and not stopped and (stopped.append(1), private.stop())

    stopped, loader = [], DataLoader(sequences(12), 2)
    trainer = noisy_run(tmp_path, {"callback": stop})
    assert trainer.epsilon() == spent(steps=3)
    trainer.fit(Scheduled(0.01), loader, ckpt_path=tmp_path / "step=2.ckpt")
    assert (trainer.epsilon(), trainer.global_step) == (spent(steps=6), 5)
    with pytest.raises(eg.EachgradError, match="other settings"):
        noisy_run(tmp_path, resume=tmp_path / "step=2.ckpt", max_epochs=3)
    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    tester = trainer_for(tmp_path)
    tester.validate(Tagger(), DataLoader(sequences(1)), tmp_path / "weights.ckpt", verbose=False)
    tester.save_checkpoint(tmp_path / "again.ckpt")
    assert tester.epsilon() == eg.privacy.Report.load(tmp_path / "again.ckpt").epsilon() > 0
    saved = torch.load(tmp_path / "again.ckpt")
    assert sum(saved.pop("eachgrad")["ledger"].values()) == 6
    torch.save(saved, tmp_path / "bare.ckpt")
    with pytest.raises(eg.InvalidArgument, match="ε behind it is unknown"):
        noisy_run(tmp_path, resume=tmp_path / "bare.ckpt")


def test_the_private_log_reaches_the_loggers(tmp_path):
    entries, logger = [], CSVLogger(tmp_path)
    privacy = {"log": entries.append, "previous": noisy_run(tmp_path, max_epochs=1).report()}
    trainer = trainer_for(tmp_path, privacy | {"noise_multiplier": 0.5}, logger=logger)
    assert trainer.epsilon() == spent(steps=3)
    movement(trainer, Tagger(), sequences(60))
    logged = {name: float(value) for name, value in trainer.logged_metrics.items()}
    del entries[0]["step"]
    assert logged == entries[0] | {"epsilon": trainer.report().epsilon()}
    assert {"loss", "clipped"} < logged.keys()
    assert len(trainer.report().previous) == 1


def test_a_compiled_module_takes_the_compiled_step(tmp_path, without_inductor):
    found = []
    for model in (Tagger(0.1), torch.compile(Tagger(0.1), backend="eager")):
        trainer = trainer_for(tmp_path, max_epochs=6)
        found.append(movement(trainer, model, sequences()))
    assert trainer._hosted._trainer._run.tracer.compiled_passes >= 2
    oracle.assert_near(*found)


def test_empty_batches_are_steps_of_noise(tmp_path):
    sizes, moves = [], []

    class Watch(pl.Callback):
        def on_train_batch_start(self, *args):
            sizes.append(0)

        def on_after_backward(self, trainer, module):
            moves.append(float(module.net[0].weight.grad.norm()))

    def count(losses, norms):
        sizes[-1] += len(losses)

    privacy = {"noise_multiplier": 1.5, "seed": 0, "non_private_callback": count}
    movement(trainer_for(tmp_path, privacy, callbacks=Watch()), Tagger(0.01), sequences(), 1)
    assert 0 in sizes
    assert [move > 1 for move in moves] == [True] * 6


class Manual(Tagger):
    automatic_optimization = False


class OwnBackward(Tagger):
    def backward(self, loss):
        loss.backward()


DATA = sequences()


@pytest.mark.parametrize(
    ("options", "given", "name"),
    [
        ({"max_epochs": None}, {}, "without max_epochs or max_steps"),
        ({"overfit_batches": 1}, {}, "overfit_batches"),
        ({"reload_dataloaders_every_n_epochs": 1}, {}, "reload_dataloaders_every_n_epochs"),
        ({"strategy": pl.strategies.ModelParallelStrategy()}, {}, "ModelParallelStrategy"),
        ({"callbacks": pl.callbacks.GradientAccumulationScheduler({1: 2})}, {}, "Accumulation"),
        ({"callbacks": pl.callbacks.LearningRateFinder()}, {}, "LearningRateFinder"),
        ({}, {"model": Manual()}, "automatic_optimization"),
        ({}, {"model": OwnBackward()}, "own backward"),
        ({}, {"train_dataloaders": [DataLoader(DATA)] * 2}, "is a list"),
        ({}, {"train_dataloaders": DataLoader(DATA, sampler=SubsetRandomSampler([1]))}, "Subset"),
        ({}, {"val_dataloaders": DataLoader(Subset(DATA, [1]))}, "holds training records"),
    ],
)
def test_refusals(options, given, name, tmp_path):
    given = {"model": Tagger(), "train_dataloaders": DataLoader(DATA, 6)} | given
    with pytest.raises(eg.InvalidArgument, match=name):
        trainer_for(tmp_path, **options).fit(**given)
    assert torch.equal(oracle.weights(given["model"]), oracle.weights(Tagger()))
