import re
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread

import eachgrad as eg
from tests.gradients.battery import assert_losses_exact, slow_parts
from tests.privacy.fashion_files import write_fashion_files


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    return import_module("style_gan")


def test_it_trains_and_saves_a_grid(example, monkeypatch, capsys, tmp_path):
    write_fashion_files(tmp_path)
    options = "--data . --steps 2 --batch-size 4 --epsilon 0.5 --seed 0"
    monkeypatch.setattr(sys, "argv", ["style_gan.py", *options.split()])
    with eg.tuned_kernels(False):
        example.main()
    assert 0.45 < float(re.search(r"ε = ([\d.]+)", capsys.readouterr().out)[1]) <= 0.5
    grid = imread("samples.png")
    assert grid.shape[:2] == (300, 360)
    assert grid[1:29, 1:29, 0].std() > 0


def test_the_critics_losses_take_the_fast_rules(example):
    critic, images, labels = example.Critic(), torch.rand(3, 1, 28, 28), torch.tensor([0, 7, 7])
    losses = example.critic_losses(critic, example.Generator(), images, labels)
    assert slow_parts(losses, critic) == []
    assert_losses_exact(losses, critic, 1e-4)


def test_a_bad_output_is_refused_before_training(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["style_gan.py", "--output", "missing/samples.png"])
    with pytest.raises(SystemExit):
        example.main()
    assert "a folder that exists" in capsys.readouterr().err
