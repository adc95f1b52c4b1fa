"""The demo's baseline, which is not private: segmenting by intensity, after classical filters."""

from itertools import product

import torch
from mri_tiles import Slices
from scipy.ndimage import gaussian_filter
from torch import Tensor

# Deviations of Gaussian filters, in voxels. Zero leaves that filter out.
NOISE_WIDTHS, BIAS_WIDTHS = (0, 0.7, 1, 1.5), (0, 8, 16, 24)
BINS = 256


def dice(predicted: Tensor, truth: Tensor) -> float:
    return float(2 * (predicted * truth).sum() / (predicted.sum() + truth.sum()))


def blurred(images: Tensor, width: float) -> Tensor:
    return torch.from_numpy(gaussian_filter(images.numpy(), (0, 0, width, width)))


def filtered(images: Tensor, noise_width: float, bias_width: float) -> Tensor:
    """Smooth the noise away, and divide by the head's local mean to undo a bias field."""
    signal = images + 1
    if bias_width:
        head = blurred((signal > 0).float(), bias_width)
        signal = signal * head / blurred(signal, bias_width).clamp(min=1e-6)
    return blurred(signal, noise_width)


def by_vote(train: Tensor, masks: Tensor, images: Tensor) -> Tensor:
    """Each intensity gets its commoner label in training."""
    edges = torch.linspace(0, float(train.max()), BINS - 1)
    votes = torch.bucketize(train, edges).flatten()
    balance = votes.bincount(2 * masks.flatten().double() - 1, minlength=BINS)
    return (balance > 0)[torch.bucketize(images, edges)]


def segment_by_intensity(train: Slices, images: Tensor) -> Tensor:
    """With the filters that do best on a dozen of the training slices."""
    few = train[torch.linspace(0, len(train.images) - 1, 12).long().unique()]

    def score(widths: tuple[float, float]) -> float:
        values = filtered(few.images, *widths)
        return dice(by_vote(values, few.masks, values), few.masks)

    best = max(product(NOISE_WIDTHS, BIAS_WIDTHS), key=score)
    return by_vote(filtered(train.images, *best), train.masks, filtered(images, *best))
