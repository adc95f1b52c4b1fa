import json
import math
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader, Subset, WeightedRandomSampler

import eachgrad as eg
from eachgrad.integrations.transformers import Trainer
from tests.integrations import oracle
from tests.integrations.hugging_face import (
    NOISY,
    ROUNDING,
    assert_one_at_a_time,
    gpt2,
    movement,
    noisy_trainer,
    padded,
    rows_of,
    texts,
    trainer_for,
)

pytestmark = pytest.mark.filterwarnings("error:.*but slower")


def lora():
    config = LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False)
    return get_peft_model(gpt2(), config).double()


def test_the_update_is_that_of_one_record_at_a_time(tmp_path):
    options = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    assert_one_at_a_time(tmp_path, lora(), texts(), activation_checkpointing=True, **options)


def test_a_person_is_clipped_once_and_moves_the_sum_by_at_most_the_bound(tmp_path):
    data, ids, sums = texts(7), [0, 1, 0, 2, 1, 0, 3], []
    for kept in (range(7), [1, 3, 4, 6]):
        some, privacy = [data[n] for n in kept], {"user_ids": [ids[n] for n in kept]}
        people = len({*privacy["user_ids"]})
        sizes = {"per_device_train_batch_size": people, "learning_rate": people}
        sums.append(movement(trainer_for(tmp_path, gpt2(), some, privacy, **sizes)))
    rows = oracle.of_people(rows_of(gpt2(), data), ids)
    oracle.assert_near(sums[0], oracle.clipped_sum(rows, 1.0), ROUNDING)
    assert 0.999 < (sums[0] - sums[1]).norm() < 1 + ROUNDING


class Talkative(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **options):
        loss, outputs = super().compute_loss(model, inputs, True, **options)
        if model.training:
            self.log({"raw": loss.item()})
            self.losses.append(loss.item())
        return (loss, outputs) if return_outputs else loss

    def log(self, logs, start_time=None):
        if "learning_rate" in logs:
            logs["raw_mean"] = sum(self.losses) / len(self.losses)
        super().log(logs, start_time)


def files_of(folder):
    timed = ("runtime", "per_second")
    state = json.loads((folder / "checkpoint-6/trainer_state.json").read_text())
    for entry in state["log_history"]:
        for name in [name for name in entry if name.endswith(timed)]:
            del entry[name]
    random = torch.load(folder / "checkpoint-6/rng_state.pth", weights_only=False)
    return state, (folder / "README.md").read_text(), repr(random), random["cpu"].tolist()


def test_nothing_in_the_logs_or_files_follows_the_records(tmp_path):
    """With a learning rate of zero, all that is written must be the same for other records."""
    found = []
    for data in (texts(12), [{"input_ids": [3, 4], "labels": [3, 4]}] * 12):
        trainer = noisy_trainer(
            tmp_path,
            gpt2(resid_pdrop=0.1),
            data,
            NOISY,
            Talkative,
            {"eval_dataset": texts(3)},
            eval_strategy="epoch",
            learning_rate=0.0,
        )
        trainer.losses = []
        with pytest.warns(UserWarning, match="left out"):
            output = trainer.train()
        trainer.create_model_card()
        found.append(files_of(tmp_path))
    assert found[0] == found[1]
    assert "\n## Differential privacy\n\n    " in found[0][1]
    assert math.isnan(output.training_loss)
    assert not {"train_loss", "total_flos"} & output.metrics.keys()
    spent = partial(eg.privacy.epsilon_for, sample_rate=1 / 3, delta=1e-6, **NOISY)
    assert output.metrics["epsilon"] == trainer.epsilon() == spent(steps=6)
    logs = [entry for entry in trainer.state.log_history if "learning_rate" in entry]
    assert [entry["epsilon"] for entry in logs] == [spent(steps=n) for n in (2, 4, 6)]
    assert {*logs[0]} == {"epoch", "epsilon", "learning_rate", "step"}
    for name in ("privacy.json", "privacy.pt"):
        assert eg.privacy.Report.load(tmp_path / "checkpoint-4" / name).epsilon() == spent(steps=4)


def test_resuming_in_mid_epoch_ends_at_the_same_weights_and_epsilon(tmp_path):
    def trainer(**privacy):
        return noisy_trainer(tmp_path, gpt2(resid_pdrop=0.1), texts(12), NOISY | privacy)

    whole, resumed = trainer(seed=1), trainer(seed=1)
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-4"))
    assert (resumed.epsilon(), resumed.state.global_step) == (whole.epsilon(), 6)
    assert torch.equal(oracle.weights(resumed.model), oracle.weights(whole.model))
    with pytest.raises(eg.EachgradError, match="planned steps are spent"):
        whole.train()
    with pytest.raises(eg.EachgradError, match="other settings"):
        trainer(noise_multiplier=9.0).train(str(tmp_path / "checkpoint-4"))
    (tmp_path / "checkpoint-4/privacy.pt").unlink()
    with pytest.raises(eg.InvalidArgument, match="ε behind it is unknown"):
        trainer().train(str(tmp_path / "checkpoint-4"))


class Sampling(Trainer):
    def get_train_dataloader(self):
        sampler = WeightedRandomSampler([1] * 6, 6)
        return DataLoader(self.train_dataset, 2, sampler=sampler, collate_fn=padded)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"train_sampling_strategy": "group_by_length"}, "group_by_length"),
        ({"include_num_input_tokens_seen": "all"}, "include_num_input_tokens_seen"),
        ({"skip_memory_metrics": False}, "skip_memory_metrics"),
        ({"debug": "underflow_overflow"}, "underflow_overflow"),
        ({"optim": "lomo"}, "lomo"),
        ({"optim": "galore_adamw_layerwise"}, "layerwise"),
        ({"neftune_noise_alpha": 5.0}, "neftune_noise_alpha"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
        ({"kind": Sampling}, "WeightedRandomSampler"),
        ({"privacy": {"batch_size": 3}}, "privacy has batch_size"),
        ({"privacy": {"max_grad_norm": 3}}, "'max_grad_norm', which is no option"),
        ({"privacy": {"epsilon": 3}}, "exactly one of epsilon and noise_multiplier"),
    ],
)
def test_refusals(options, name, tmp_path):
    with pytest.raises(eg.InvalidArgument, match=name):
        trainer_for(tmp_path, gpt2(), texts(), **options).train()


def test_more_refusals(tmp_path):
    data = texts()
    given = {"eval_dataset": {"some": Subset(data, [5])}}
    with pytest.raises(eg.InvalidArgument, match="eval_dataset holds training records"):
        trainer_for(tmp_path, gpt2(), Subset(data, [0, 5]), given=given).train()
    trainer = trainer_for(tmp_path, gpt2(), data)
    with pytest.raises(eg.InvalidArgument, match="hyperparameter_search"):
        trainer.hyperparameter_search()
    for name in ("deepspeed", "fsdp"):
        setattr(trainer.args, name, "set")
        with pytest.raises(eg.InvalidArgument, match=f"^{name} cannot be used"):
            Trainer(gpt2(), trainer.args, privacy={"max_norm": 1} | oracle.NOISELESS)
        setattr(trainer.args, name, None)


def test_a_model_that_mixes_records_is_refused(tmp_path):
    model = gpt2()
    model.transformer.h[0].register_forward_hook(lambda *call: call[2] - call[2].mean())
    trainer = trainer_for(tmp_path, model, texts())
    with pytest.raises(eg.SamplesInteract, match=r"Records meet in layer transformer\.h\.0"):
        trainer.train()
    assert torch.equal(oracle.weights(model), oracle.weights(gpt2()))


@pytest.mark.parametrize("name", ["transformers", "lightning"])
def test_a_missing_framework_names_its_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match=f"'{name}' extra"):
        runpy.run_path(str(Path(eg.__file__).parent / f"integrations/{name}.py"))


def test_a_refused_resume_keeps_epsilon_true_and_the_trainer_usable(tmp_path):
    saving = {"max_steps": 3, "save_strategy": "steps", "save_steps": 3}
    other = trainer_for(tmp_path, gpt2(), texts(), NOISY, **saving)
    other.train()
    trainer = trainer_for(tmp_path / "again", gpt2(), texts(), NOISY)
    with pytest.raises(eg.EachgradError, match="other settings"):
        trainer.train(str(tmp_path / "checkpoint-3"))
    assert trainer.epsilon() == other.epsilon()
    trainer.train()
    assert trainer.epsilon() > other.epsilon()
    with pytest.raises(eg.InvalidArgument, match="eval_dataset"):
        trainer.evaluate(trainer.train_dataset)
