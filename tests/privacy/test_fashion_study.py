"""The comparison of methods on Fashion-MNIST: its search, its results file and its features."""

import json
import math
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch
from scipy.ndimage import correlate

from tests.conftest import EXAMPLES
from tests.privacy.fashion_files import write_fashion_files


@pytest.fixture
def study(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return import_module("fashion_study")


def test_the_page_gives_the_recorded_results(study, tmp_path):
    """There is no data here, so a run that is not on record fails."""
    recorded = study.Study(tmp_path, EXAMPLES / "fashion_results.jsonl")
    page = (EXAMPLES.parent / "docs" / "fashion-mnist.md").read_text().splitlines()
    for row in study.ROWS.values():
        for epsilon in row.starts:
            assert recorded.table_line(row, epsilon) in page


def test_settings_are_chosen_on_validation_and_no_run_is_repeated(study, tmp_path, monkeypatch):
    runs = []

    def run(self, recipe, epsilon, seed, scale):
        runs.append((recipe, seed, scale))
        peak = -abs(math.log2(recipe.rate)) - abs(recipe.sparsity - 0.7)
        return {"validation": peak} if scale < 1 else {"test": seed / 10, "cpu_seconds": 5}

    monkeypatch.setattr(study.Study, "run", run)
    for _ in range(2):
        line = study.Study(tmp_path, tmp_path / "runs").table_line(study.ROWS["sparse"], 1)
        assert "| 20.00 | 10.00, 20.00, 30.00 | rate 1, sparsity 0.7 |" in line
    assert len(runs) == len(set(runs)) == len((tmp_path / "runs").read_text().splitlines())
    assert {(r.rate, r.sparsity) for r, _, scale in runs if scale == 1} == {(1, 0.7)}


@pytest.mark.parametrize("name", ["adaptive", "banded", "cnn", "scattering"])
def test_a_row_learns(study, name, tmp_path, monkeypatch):
    write_fashion_files(tmp_path)
    monkeypatch.setattr("fashion_recipe.SYNTHETIC_IMAGES", 64)
    monkeypatch.setattr("fashion_scattering.SYNTHETIC_IMAGES", 64)
    recipe = replace(study.ROWS[name].starts[3], batch_size=40, epochs=2, rate=1)
    entry = study.Study(tmp_path, tmp_path / "runs").score(recipe, 20, seed=0, scale=0.75)
    assert entry["validation"] > 0.5  # Chance is 0.1.
    assert json.loads((tmp_path / "runs").read_text()) == entry


def test_scattering_agrees_with_its_definition(study):
    def modulus(plane, scale, angle):
        rows, columns = np.mgrid[-3 * scale : 3 * scale + 1, -3 * scale : 3 * scale + 1]
        turned = (rows + 1j * columns) * np.exp(-1j * np.pi * angle / 8) / scale
        envelope = np.exp(-(turned.real**2 + turned.imag**2 / 4) / 1.28)
        wave = np.exp(0.75j * np.pi * turned.real)
        wavelet = envelope * (wave - np.average(wave, weights=envelope)) / envelope.sum()
        return abs(correlate(plane, wavelet, mode="constant"))[::scale, ::scale]

    images = torch.rand(2, 1, 28, 28)
    second = modulus(modulus(images[1, 0].double().numpy(), 1, 3), 2, 5)
    rows, columns = np.mgrid[:28:2, :28:2]
    window = np.exp(-((rows - 9.5) ** 2 + (columns - 17.5) ** 2) / (2 * 1.6**2))
    found = import_module("fashion_scattering").scattered(images)[1, 17 + 3 * 8 + 5, 2, 4]
    assert found == pytest.approx(np.average(second, weights=window), rel=1e-4)


def test_an_images_features_depend_on_no_other(study, monkeypatch):
    scattering, images = import_module("fashion_scattering"), torch.rand(3, 1, 28, 28)
    monkeypatch.setattr(scattering, "SYNTHETIC_IMAGES", 64)
    together, alone = scattering.features(images), scattering.features(images[:1])
    torch.testing.assert_close(together[:1], alone, rtol=0, atol=1e-4)
