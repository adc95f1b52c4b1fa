import gzip
import re
from importlib import import_module

import nibabel
import numpy as np
import pytest
import torch

from tests.conftest import EXAMPLES
from tests.privacy.fashion_files import write_fashion_files


@pytest.fixture(autouse=True)
def importable_examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def test_fashion_mnist_learns(run_example, tmp_path):
    write_fashion_files(tmp_path)
    options = ["--batch-size", 100, "--epochs", 6, "--epsilon", 20, "--sparsity", 0.3, "--seed", 0]
    out = run_example("fashion_mnist.py", "--data", tmp_path, "--rate", 1, *options)
    assert float(re.search(r"accuracy +([\d.]+)%", out)[1]) > 30  # Chance is 10.
    assert "ε = 19.9" in out


def test_the_fashion_loader(tmp_path):
    load = import_module("fashion_data").load
    with pytest.raises(SystemExit, match="dataset-fashion-mnist"):
        load(tmp_path)
    images, labels = write_fashion_files(tmp_path)
    torch.testing.assert_close(load(tmp_path)[1].tensors, (images[:, None] / 255, labels))
    path = tmp_path / "train-images-idx3-ubyte.gz"
    for damaged in (path.read_bytes()[:-9], gzip.compress(gzip.decompress(path.read_bytes())[:-9])):
        path.write_bytes(damaged)
        with pytest.raises(SystemExit, match="another copy"):
            load(tmp_path)


def write_volumes(folder, image=None, mask=None, mask_affine=None):
    noise = np.random.default_rng(0).random((30, 40, 12), np.float32)
    image = noise if image is None else image
    mask = (noise > 0.5).astype(np.uint8) if mask is None else mask
    paths = folder / "image.nii.gz", folder / "mask.nii"
    nibabel.save(nibabel.Nifti1Image(image, np.eye(4)), paths[0])
    nibabel.save(
        nibabel.Nifti1Image(mask, np.eye(4) if mask_affine is None else mask_affine), paths[1]
    )
    return paths


def test_the_demo_on_a_volume_given_by_flags(run_example, tmp_path):
    image, mask = write_volumes(tmp_path)
    out = run_example(
        "private_unet.py", "--image", image, "--mask", mask, "--epochs", 1, "--seed", 0
    )
    assert len(re.findall(r"weight .* tuned ", out)) == 10  # Every 3×3 convolution.
    assert "16 training tiles, 2 held-out slices" in out
    assert float(re.search(r"not private: ([\d.]+)", out)[1]) > 0.99
    assert "simulated" not in out
    assert out.index("Held-out Dice") < out.index("Privacy statement")
    assert 7.9 < float(re.search(r"epsilon = ([\d.]+)", out)[1]) <= 8
    assert (tmp_path / "outputs" / "private_unet.png").read_bytes().startswith(b"\x89PNG")
    assert "10 x group_norm -> GroupNormalization" in out
    assert (tmp_path / "outputs" / "private_unet.onnx").exists()


@pytest.mark.parametrize(
    ("volumes", "message"),
    [
        ({"mask": np.eye(30, 40, dtype=np.uint8)[:, :, None].repeat(11, 2)}, "different grids"),
        ({"mask_affine": np.diag([2.0, 2, 2, 1])}, "different grids"),
        ({"mask": np.zeros((30, 40, 12), np.uint8)}, "same value"),
        ({"image": np.ones((30, 40, 12, 2), np.float32)}, "three-dimensional"),
    ],
)
def test_the_demo_refuses_volumes_that_do_not_fit(run_example, tmp_path, volumes, message):
    image, mask = write_volumes(tmp_path, **volumes)
    with pytest.raises(SystemExit, match=message):
        run_example("private_unet.py", "--image", image, "--mask", mask)


def test_masks_may_be_flipped_labelled_or_probabilities(tmp_path):
    tiles = import_module("mri_tiles")
    image, mask = write_volumes(tmp_path)
    expected, noise = tiles.load(image, mask).masks, nibabel.load(image).get_fdata()
    flip = np.diag([-1.0, 1, 1, 1]) + 29 * np.eye(4, k=3)
    labels = (noise > 0.5) * np.ceil(noise * 9)
    for values, affine in [
        (labels[::-1, ..., None], flip),
        (255 * (2 * noise - 0.5).clip(0, 1), None),
    ]:
        paths = write_volumes(tmp_path, mask=values, mask_affine=affine)
        assert torch.equal(tiles.load(*paths).masks, expected)


def test_held_out_slices_are_never_next_to_training_ones():
    tiles = import_module("mri_tiles")
    assert all(tiles.template(tissue).is_file() for tissue in ("t1", "wm"))
    numbered = torch.arange(1.0, 156).view(-1, 1, 1, 1)
    train, test = tiles.split(tiles.Slices(numbered, numbered))
    assert (train.images.view(-1, 1) - test.images.view(1, -1)).abs().min() > 3
    slices = torch.randn(3, 1, 64, 96)
    assert torch.equal(tiles.join(tiles.cut(slices), slices.shape), slices)


def test_a_simulated_scan_has_the_stated_bias_and_noise():
    tiles = import_module("mri_tiles")
    even = torch.nn.functional.pad(torch.ones(20, 1, 60, 60), (2, 2, 2, 2), value=-1)
    slices, head = tiles.Slices(even, (even > 0).float()), even > 0
    biased, scan = tiles.simulate_scan(slices, noise=0), tiles.simulate_scan(slices)
    gain = (biased.images[head] + 1) / 2
    assert (gain.min(), gain.max()) == pytest.approx((0.7, 1.3), abs=1e-5)
    assert ((scan.images - biased.images)[head] / 2).std() == pytest.approx(0.06, rel=0.02)
    assert (scan.images[~head] == -1).all()
    assert torch.equal(scan.masks, slices.masks)


def test_the_baseline_undoes_bias_and_noise():
    tiles, baseline = import_module("mri_tiles"), import_module("mri_baseline")
    masks = (torch.arange(96) // 8 % 2).float().expand(12, 1, 96, 96)
    scan = tiles.simulate_scan(tiles.Slices(0.5 + masks / 2, masks), bias=0.4, noise=0.1)
    unfiltered = baseline.by_vote(scan.images + 1, masks, scan.images + 1)
    assert baseline.dice(unfiltered, masks) < 0.85
    assert baseline.dice(baseline.segment_by_intensity(scan, scan.images), masks) > 0.95


def test_the_shifted_grids_of_tiles_line_up():
    images = torch.rand(2, 1, 64, 96) * 2 - 1
    images[0, :, :48] = -1
    assert torch.equal(import_module("private_unet").segment(lambda x: x, images), images > 0)
