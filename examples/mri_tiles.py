"""Cut an MRI volume and its mask into square tiles of axial slices, with slabs held out.

The default volume is the ICBM152 2009 template (Fonov et al., Montreal Neurological Institute),
which ships inside nilearn, with its white matter map.
"""

from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import nibabel
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

TILE = 32
WAVES = 4  # The bias field has up to one and a half periods along each axis.
MOST_LABELS = 32  # A mask with more distinct values is a probability map.


class BadVolume(ValueError):
    """The files cannot be used. The message says which, why and what to do."""


@dataclass(frozen=True)
class Slices:
    images: Tensor  # [slices, 1, height, width], both sides multiples of TILE
    masks: Tensor  # the same shape, 0 or 1

    def __getitem__(self, chosen: Tensor) -> "Slices":
        return Slices(self.images[chosen], self.masks[chosen])

    def tiles(self) -> tuple[Tensor, Tensor]:
        """The tiles that are not blank. They do not overlap, so a voxel is in one record."""
        images, masks = cut(self.images), cut(self.masks)
        shows_something = images.amax((1, 2, 3)) > images.amin((1, 2, 3))
        return images[shows_something], masks[shows_something]


def cut(slices: Tensor) -> Tensor:
    return slices.unfold(2, TILE, TILE).unfold(3, TILE, TILE).reshape(-1, 1, TILE, TILE)


def join(tiles: Tensor, shape: torch.Size) -> Tensor:
    """Undo ``cut``."""
    grid = tiles.view(shape[0], shape[2] // TILE, shape[3] // TILE, TILE, TILE)
    return grid.transpose(2, 3).reshape(shape)


def template(tissue: str) -> Path:
    """The file of "t1", "wm" or "gm"."""
    name = f"nilearn/datasets/data/mni_icbm152_{tissue}_tal_nlin_sym_09a_converted.nii.gz"
    return Path(distribution("nilearn").locate_file(name))


def read_volume(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The voxels, turned so that the last axis runs from foot to head, and their affine."""
    try:
        volume = nibabel.as_closest_canonical(nibabel.squeeze_image(nibabel.load(path)))
        voxels = np.nan_to_num(volume.get_fdata(dtype=np.float32), nan=0, posinf=0, neginf=0)
    except Exception as error:  # Each of nibabel's formats has errors of its own.
        raise BadVolume(f"Cannot read {path} as NIfTI: {error}") from error
    if voxels.ndim != 3:
        raise BadVolume(f"{path} has shape {voxels.shape}. Give one three-dimensional volume.")
    if voxels.min() == voxels.max():
        raise BadVolume(f"Every voxel of {path} has the same value. Give another file.")
    return voxels, volume.affine


def load(image_path: Path, mask_path: Path) -> Slices:
    """Every label above zero is foreground; in a probability map, all above half its maximum."""
    image, image_affine = read_volume(image_path)
    mask, mask_affine = read_volume(mask_path)
    if image.shape != mask.shape or not np.allclose(image_affine, mask_affine, atol=1e-2):
        raise BadVolume(
            f"{image_path} {image.shape} and {mask_path} {mask.shape} lie on different grids. "
            "Resample the mask to the image, with nilearn.image.resample_to_img."
        )
    mask = mask > (mask.max() / 2 if len(np.unique(mask)) > MOST_LABELS else 0)
    image = image - image.min()
    image = 2 * image / np.percentile(image[image > 0], 99) - 1

    def as_slices(voxels: np.ndarray, blank: float) -> Tensor:
        slices = torch.from_numpy(np.ascontiguousarray(voxels.T, np.float32))[:, None]
        return F.pad(slices, (0, -slices.shape[3] % TILE, 0, -slices.shape[2] % TILE), value=blank)

    slices = Slices(as_slices(image, -1), as_slices(mask, 0))
    return slices[slices.images.amax((1, 2, 3)) > -1]


def simulate_scan(slices: Slices, bias: float = 0.3, noise: float = 0.06) -> Slices:
    """Add two faults of a real scan, which the template has averaged away. They never vary.

    A smooth field scales the intensities by 1 ± ``bias`` at its extremes in the head. The noise is
    Rician, with a deviation of ``noise`` times the brightest tissue. The background stays blank.
    """
    generator = torch.Generator().manual_seed(0)
    signal = (slices.images[:, 0] + 1) / 2
    field = torch.randn(WAVES, WAVES, WAVES, generator=generator)
    for size in signal.shape:  # A sum of the slowest cosines along each axis.
        waves = torch.outer(torch.arange(WAVES), torch.linspace(0, torch.pi, size)).cos()
        field = torch.tensordot(field, waves, dims=([0], [0]))
    least, most = field[signal > 0].aminmax()
    gain = 1 - bias + 2 * bias * (field - least) / (most - least)
    real, imaginary = noise * torch.randn(2, *signal.shape, generator=generator)
    scan = torch.hypot(gain * signal + real, imaginary) * (signal > 0)
    return Slices(2 * scan[:, None] - 1, slices.masks)


def split(slices: Slices) -> tuple[Slices, Slices]:
    """Hold out a fifth of the slices in slabs, with an unused gap on either side of each.

    Neighbouring slices are nearly alike, and the template's left half mirrors its right, so a
    split by slice or by side would test on the training data.
    """
    count = len(slices.images)
    if count < 10:
        raise BadVolume(f"The volume has {count} axial slices that are not blank. It needs 10.")
    period = max(10, count // 5)
    tenth = torch.arange(count) % period * 10 // period
    train, test = slices[(tenth < 3) | (tenth > 6)], slices[(tenth == 4) | (tenth == 5)]
    if not (train.masks.any() and test.masks.any()):
        raise BadVolume("The mask misses the training or the held-out slabs. Use a larger one.")
    return train, test
