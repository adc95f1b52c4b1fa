"""A new sampler needs one file, and none can run without saying how it is charged."""

from types import SimpleNamespace

import pytest
import torch

import eachgrad as eg
from eachgrad.privacy import epsilon_for
from eachgrad.privacy.mechanism import (
    Clipper,
    GaussianNoise,
    Mechanism,
    PoissonSampler,
    Sampler,
    sampling,
)
from tests.privacy.helpers import linear_trainer


class EveryRecord(Sampler):
    def draw(self, stream, grouping=None, step=0):
        return torch.arange(self.size)

    def charged_as(self, multiplier):
        return multiplier, 1.0


def trainer_of(**options):
    return linear_trainer(torch.eye(8), batch_size=2, steps=3, delta=1e-5, **options)[0]


def test_a_new_sampler_is_calibrated_drawn_charged_reported_and_saved(monkeypatch):
    monkeypatch.setattr(sampling, "sampler_for", lambda size, *_: EveryRecord(size, 1.0))
    sizes = []
    trainer = trainer_of(
        epsilon=2.0, noise_multiplier=None, non_private_callback=lambda x, _: sizes.append(len(x))
    )
    trainer.fit(progress=False)
    noise = trainer.noise_multiplier
    spent = epsilon_for(noise_multiplier=noise, sample_rate=1.0, steps=3, delta=1e-5)
    assert sizes == [8, 8, 8]
    assert trainer.epsilon() == spent == pytest.approx(2.0, rel=1e-3)
    assert "EveryRecord drew the batches" in str(trainer.report())
    monkeypatch.setattr(sampling, "sampler_for", lambda size, *_: PoissonSampler(size, 0.25))
    with pytest.raises(eg.EachgradError, match="sampler is EveryRecord in the file"):
        trainer_of(noise_multiplier=noise).load_state_dict(trainer.state_dict())


class Shuffling:
    def draw(self, stream, grouping=None, step=0):
        return torch.randperm(self.size)[:2]


@pytest.mark.parametrize("base", [Sampler, PoissonSampler])
def test_a_sampler_cannot_inherit_its_charge(base):
    equal_split = {"grouping": lambda self, stream: torch.arange(self.size) % self.groups}
    for bases, members in (
        ((base,), {"draw": Shuffling.draw}),
        ((Shuffling, base), {}),
        ((base,), equal_split),
    ):
        with pytest.raises(TypeError, match="charged_as"):
            type("Shuffler", bases, members)


def test_a_look_alike_makes_no_mechanism():
    alike = SimpleNamespace(size=8, rate=0.25, groups=1, expected=2, draw=Shuffling.draw)
    with pytest.raises(eg.InvalidArgument, match="must be a Sampler"):
        Mechanism(alike, Clipper.create("flat", 1), GaussianNoise(1), divisor=1)
