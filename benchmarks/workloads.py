"""The benchmark workloads: float32, random data, the batch on dimension 0."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tests.networks import cifar_cnn


@dataclass
class Workload:
    model: nn.Module
    inputs: Tensor
    targets: Tensor
    losses: Callable[[Tensor, Tensor], Tensor]  # one loss per sample

    def to(self, dtype: torch.dtype) -> "Workload":
        data = (t.to(dtype) if t.is_floating_point() else t for t in (self.inputs, self.targets))
        return Workload(copy.deepcopy(self.model).to(dtype), *data, self.losses)


def class_losses(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


def mask_losses(logits: Tensor, masks: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, masks, reduction="none").mean((1, 2, 3))


def double_conv(width_in: int, width: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (width_in, width):
        conv = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        layers += [conv, nn.GroupNorm(32, width), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """Four levels, 32 to 512 channels, GroupNorm with 32 groups: 7.8 M parameters."""

    def __init__(self) -> None:
        super().__init__()
        widths = [32, 64, 128, 256]
        self.down = nn.ModuleList(map(double_conv, [1, *widths[:-1]], widths))
        self.bottleneck = double_conv(256, 512)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[::-1])
        self.up = nn.ModuleList(double_conv(2 * w, w) for w in widths[::-1])
        self.pool = nn.MaxPool2d(2)
        self.head = nn.Conv2d(32, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = self.pool(skips[-1])
        x = self.bottleneck(x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], dim=1))
        return self.head(x)


class AttentionBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class TextClassifier(nn.Module):
    """Four blocks of width 384 over an 8,000-token vocabulary: 10 M parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(8000, 384)
        self.blocks = nn.Sequential(*(AttentionBlock(384, 6) for _ in range(4)))
        self.head = nn.Linear(384, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(tokens)).mean(1))


def unet(batch: int = 16, size: int = 64) -> Workload:
    images = torch.randn(batch, 1, size, size)
    return Workload(UNet(), images, (torch.rand_like(images) > 0.5).float(), mask_losses)


def cnn(batch: int = 128) -> Workload:
    model = cifar_cnn()
    return Workload(model, torch.randn(batch, 3, 32, 32), torch.randint(10, (batch,)), class_losses)


def transformer(batch: int = 32, length: int = 64) -> Workload:
    tokens = torch.randint(8000, (batch, length))
    return Workload(TextClassifier(), tokens, torch.randint(10, (batch,)), class_losses)


def mlp(batch: int = 256) -> Workload:
    hidden = [nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(1024, 10))
    return Workload(model, torch.randn(batch, 784), torch.randint(10, (batch,)), class_losses)


WORKLOADS: dict[str, Callable[..., Workload]] = {
    "unet": unet,
    "cnn": cnn,
    "transformer": transformer,
    "mlp": mlp,
}
