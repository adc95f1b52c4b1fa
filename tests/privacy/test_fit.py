"""Training in stretches, stopping, and diffusers' average."""

import pytest
import torch

from eachgrad import InvalidArgument
from tests.privacy.helpers import small_case, trainer_for, weights

OPTIONS = {"batch_size": 5, "noise_multiplier": 1.0, "seed": 0}


def test_epoch_by_epoch_is_the_same_run():
    whole, parts, ends = small_case(), small_case(), []
    trainer_for(whole, epochs=5, **OPTIONS).fit(progress=False)
    trainer = trainer_for(parts, epochs=5, **OPTIONS)
    for _ in range(6):
        trainer.fit(epochs=1, progress=False)
        ends.append(trainer.steps_taken)
    assert ends == [3, 5, 8, 10, 12, 12]  # An epoch is 2.4 steps.
    assert torch.equal(weights(parts.model), weights(whole.model))
    with pytest.raises(InvalidArgument, match="epochs must be"):
        trainer.fit(False)


@pytest.mark.parametrize("progress", [False, True])
def test_stop_ends_one_fit(progress, capsys):
    def callback(trainer):
        if trainer.steps_taken == 2:
            trainer.stop()

    trainer = trainer_for(small_case(), steps=6, callback=callback, **OPTIONS)
    trainer.fit(progress=progress)
    assert (trainer.steps_taken, trainer.steps_left) == (2, 4)
    assert ("at step 2" in capsys.readouterr().err) == progress
    trainer.fit(epochs=1, progress=progress)
    assert trainer.steps_taken == 5


@pytest.fixture
def ema():
    kind = pytest.importorskip("diffusers.training_utils").EMAModel
    return lambda parameters: kind(parameters, decay=0.9, min_decay=0)


@pytest.mark.parametrize(
    "chosen",
    [
        lambda model: list(model.parameters()),
        lambda model: list(model.parameters())[1:],
        lambda model: list(model[3].parameters()),
    ],
    ids=["all", "trainable", "one layer"],
)
def test_an_ema_model_is_stepped_and_resumed(ema, chosen, tmp_path):
    def built():
        case = small_case()
        case.model[0].weight.requires_grad_(False)
        average = ema(chosen(case.model))
        return case.model, average, trainer_for(case, steps=4, average=average, **OPTIONS)

    (model, average, trainer), (_, resumed, second) = built(), built()
    by_hand = ema(chosen(model))
    for _ in range(4):
        trainer.save(tmp_path / "run.pt")
        trainer.step()
        by_hand.step(chosen(model))
    second.load(tmp_path / "run.pt")
    second.step()
    assert not torch.equal(by_hand.shadow_params[-1], model[3].bias)
    for found in (average, resumed):
        torch.testing.assert_close(found.shadow_params, by_hand.shadow_params, rtol=0, atol=0)


def test_an_ema_model_of_other_parameters_is_refused(ema):
    with pytest.raises(InvalidArgument, match="which parameters"):
        trainer_for(small_case(), average=ema([torch.zeros(7)]))
