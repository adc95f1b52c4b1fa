"""Models for private training on Fashion-MNIST, and synthetic images to whiten by."""

import torch
from torch import Tensor, nn

SIDE = 28


def tanh_cnn() -> nn.Sequential:
    """The CNN of Tramèr and Boneh (2021), with 26,010 parameters."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


def small_cnn() -> nn.Sequential:
    """12,074 parameters. Each image's features are centred, which needs no statistics."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 4, stride=2, padding=1), nn.MaxPool2d(3, stride=2)),
        *(nn.GroupNorm(32, 32, affine=False), nn.Flatten(), nn.Linear(32 * 6 * 6, 10)),
    )


def fine_cnn() -> nn.Sequential:
    """26,474 parameters. Its filters start as detectors of edges, blind to brightness."""
    first = nn.Conv2d(1, 32, 4, padding=1)
    with torch.no_grad():
        first.weight -= first.weight.mean((2, 3), keepdim=True)
    return nn.Sequential(
        *(first, nn.MaxPool2d(3), nn.GroupNorm(32, 32, affine=False), nn.Tanh()),
        *(nn.Flatten(), nn.Linear(32 * 9 * 9, 10)),
    )


def scattering_linear() -> nn.Linear:
    """39,690 parameters, on the features of fashion_scattering.py."""
    layer = nn.Linear(81 * 7 * 7, 10, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def pink_noise(count: int, generator: torch.Generator | None = None) -> Tensor:
    """Images from 0 to 1 whose amplitudes fall as 1 / frequency, as those of photographs do."""
    frequency = torch.hypot(torch.fft.fftfreq(SIDE)[:, None], torch.fft.rfftfreq(SIDE))
    white = torch.randn(count, 1, SIDE, SIDE, generator=generator)
    images = torch.fft.irfft2(torch.fft.rfft2(white) / frequency.clamp(min=1 / SIDE))
    least, most = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return (images - least) / (most - least)


MODELS = {"tanh": tanh_cnn, "small": small_cnn, "fine": fine_cnn, "scattering": scattering_linear}
