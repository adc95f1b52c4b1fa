"""A scattering transform (Bruna and Mallat, 2013) of two scales: fixed features of an image."""

import torch
import torch.nn.functional as F
from fashion_models import pink_noise
from torch import Tensor

ANGLES = 8
POOL_WIDTH = 1.6  # Pixels.
GROUPS, DAMPING = 27, 0.2
SYNTHETIC_IMAGES = 4096


def _grid(radius: int) -> tuple[Tensor, ...]:
    line = torch.arange(-radius, radius + 1.0)
    return torch.meshgrid(line, line, indexing="ij")


def _wavelets(scale: int) -> Tensor:
    """Morlet wavelets with a mean of zero: [2 × angles, 1, side, side], the real parts first."""
    rows, columns = _grid(3 * scale)
    angles = torch.arange(ANGLES)[:, None, None] * torch.pi / ANGLES
    along = (rows * angles.cos() + columns * angles.sin()) / scale
    across = (columns * angles.cos() - rows * angles.sin()) / scale
    envelope = torch.exp(-(along**2 + (across / 2) ** 2) / (2 * 0.8**2))
    envelope /= envelope.sum((1, 2), keepdim=True)
    wave = torch.exp(0.75j * torch.pi * along)
    wavelets = envelope * (wave - (envelope * wave).sum((1, 2), keepdim=True))
    return torch.cat([wavelets.real, wavelets.imag])[:, None]


def _moduli(images: Tensor, scale: int) -> Tensor:
    """Every channel at every angle, sampled every ``scale`` pixels."""
    planes = images.flatten(0, 1)[:, None]
    parts = F.conv2d(planes, _wavelets(scale), stride=scale, padding=3 * scale).square()
    moduli = (parts[:, :ANGLES] + parts[:, ANGLES:]).sqrt()
    return moduli.reshape(len(images), -1, *moduli.shape[2:])


def _pooled(images: Tensor, scale: int) -> Tensor:
    """Gaussian means of every fourth pixel, from values at every ``scale``-th."""
    pixels = scale * torch.arange(images.shape[-1])
    centres = torch.arange(1.5, scale * images.shape[-1], 4)
    weights = torch.exp(-((centres[:, None] - pixels) ** 2) / (2 * POOL_WIDTH**2))
    weights /= weights.sum(1, keepdim=True)
    return weights @ images @ weights.T


def scattered(images: Tensor) -> Tensor:
    """From [N, 1, side, side] to [N, 81, side / 4, side / 4], each image by itself."""
    fine = _moduli(images, 1)
    orders = (images, 1), (fine, 1), (_moduli(images, 2), 2), (_moduli(fine, 2), 2)
    return torch.cat([_pooled(values, scale) for values, scale in orders], 1)


def _normalised(images: Tensor) -> Tensor:
    """[N, channels, places]. The root evens out the channels' heavy tails."""
    parts = (F.group_norm(scattered(part).sqrt(), GROUPS) for part in images.split(64))
    return torch.cat(list(parts)).flatten(2)


def features(images: Tensor) -> Tensor:
    """[N, 3969]. Each image's depend on no other: the channels are whitened by synthetic noise."""
    noise = _normalised(pink_noise(SYNTHETIC_IMAGES, torch.Generator().manual_seed(0)))
    moments = torch.einsum("ncp,ndp->cd", noise, noise)
    values, vectors = torch.linalg.eigh(moments / moments.diagonal().mean())
    whitening = (vectors * (values + DAMPING).rsqrt()) @ vectors.T
    parts = ((whitening @ _normalised(part)).flatten(1) for part in images.split(1024))
    return torch.cat([F.rms_norm(part, part.shape[1:]) for part in parts])
