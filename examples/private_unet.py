"""Train a GroupNorm UNet to segment MRI, with DP-SGD and random sparsification.

By default it finds the white matter in the MRI template that ships with nilearn, under a simulated
bias field and noise.
"""

import argparse
import copy
import itertools
import math
import statistics
import time
from pathlib import Path

import mri_tiles
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from mri_baseline import dice, segment_by_intensity
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import eachgrad as eg
from eachgrad.files import replacing

BATCH_SIZE = 64
SPARSITY = 0.5


def block(width_in: int, width: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (width_in, width):
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """Stock PyTorch layers: eachgrad needs no change to a model."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.down = nn.ModuleList([block(1, width), block(width, 2 * width)])
        self.bottom = block(2 * width, 2 * width)
        self.grow = nn.ModuleList(
            nn.ConvTranspose2d(2 * width, channels, 2, stride=2) for channels in (2 * width, width)
        )
        self.up = nn.ModuleList([block(4 * width, 2 * width), block(2 * width, width)])
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


def tile_losses(model: nn.Module, images: Tensor, masks: Tensor) -> Tensor:
    """One loss for each tile."""
    each_voxel = F.binary_cross_entropy_with_logits(model(images), masks, reduction="none")
    return each_voxel.mean((1, 2, 3))


def private_trainer(
    model: nn.Module, dataset: TensorDataset, epochs: int, **options
) -> eg.PrivateTrainer:
    batch_size = min(BATCH_SIZE, len(dataset))
    steps = math.ceil(epochs * len(dataset) / batch_size)
    optimizer = torch.optim.Adam(model.parameters(), lr=4e-3)
    return eg.PrivateTrainer(
        model,
        optimizer,
        dataset,
        lambda batch: tile_losses(model, *batch),
        batch_size=batch_size,
        max_norm=0.5,
        delta=min(1e-5, 0.1 / len(dataset)),
        steps=steps,
        sparsity=SPARSITY,
        scheduler=torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps),
        **options,
    )


@torch.no_grad()
def segment(model: nn.Module, images: Tensor) -> Tensor:
    """Add up the logits of four grids of tiles, so that no voxel is seen only at a tile's edge."""
    total, (height, width) = torch.zeros_like(images), images.shape[2:]
    for top, left in itertools.product((0, mri_tiles.TILE // 2), repeat=2):
        padded = F.pad(images, (left, left, top, top), value=-1)
        tiles = mri_tiles.cut(padded)
        logits, has_head = torch.zeros_like(tiles), tiles.amax((1, 2, 3)) > -1
        logits[has_head] = torch.cat([model(part) for part in tiles[has_head].split(BATCH_SIZE)])
        total += mri_tiles.join(logits, padded.shape)[..., top : top + height, left : left + width]
    return total > 0


def time_over_plain_step(model: nn.Module, rounds: int) -> float:
    """The median ratio over alternating steps, on copies of the model and made-up tiles."""
    images = torch.randn(BATCH_SIZE, 1, mri_tiles.TILE, mri_tiles.TILE)
    masks = (images > 0).float()
    plain = copy.deepcopy(model)
    optimizer = torch.optim.Adam(plain.parameters())
    trainer = private_trainer(
        copy.deepcopy(model), TensorDataset(images, masks), rounds + 1, noise_multiplier=1.0
    )
    ratios = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        optimizer.zero_grad()
        tile_losses(plain, images, masks).mean().backward()
        optimizer.step()
        middle = time.perf_counter()
        trainer.step()
        ratios.append((time.perf_counter() - middle) / (middle - start))
    return statistics.median(ratios[1:])  # The first step includes the independence check.


def save_picture(test: mri_tiles.Slices, predictions: dict[str, Tensor], path: Path) -> None:
    """Show the held-out slice with the most foreground."""
    index = int(test.masks.sum((1, 2, 3)).argmax())
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    panels = {"Held-out slice": test.images, "Truth": test.masks, **predictions}
    for axes, (name, slices) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(slices[index, 0].float().numpy(), cmap="gray", origin="lower")
        axes.set_title(name)
        axes.set_axis_off()
    with replacing(path) as draft:
        figure.savefig(draft, dpi=110)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", type=Path, help="a NIfTI volume of your own")
    parser.add_argument("--mask", type=Path, help="its labels or probability map, on the same grid")
    parser.add_argument("--epsilon", type=float, default=8.0, help="default: %(default)s")
    parser.add_argument("--epochs", type=int, default=12, help="default: %(default)s")
    parser.add_argument("--seed", type=int, help="repeat a run; ε needs the seed to stay secret")
    parser.add_argument("--output", type=Path, default="outputs", help="default: %(default)s/")
    arguments = parser.parse_args()
    if (arguments.image is None) != (arguments.mask is None):
        parser.error("give --image and --mask together")
    if arguments.epochs < 1:
        parser.error("--epochs must be 1 or more")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    image = arguments.image or mri_tiles.template("t1")
    slices, name = mri_tiles.load(image, arguments.mask or mri_tiles.template("wm")), image.name
    if arguments.image is None:
        slices, name = mri_tiles.simulate_scan(slices), "ICBM152, with simulated bias and noise"
    train, test = mri_tiles.split(slices)
    arguments.output.mkdir(parents=True, exist_ok=True)
    dataset = TensorDataset(*train.tiles())
    print(f"{name}: {len(dataset)} training tiles, {len(test.images)} held-out slices\n")

    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)  # For the initial weights.
    model = UNet()
    blank = torch.zeros(BATCH_SIZE, 1, mri_tiles.TILE, mri_tiles.TILE)
    convolutions = {name: weight for name, weight in model.named_parameters() if weight.ndim == 4}
    print(eg.explain(tile_losses(model, blank, blank), convolutions), end="\n\n", flush=True)

    trainer = private_trainer(
        model, dataset, arguments.epochs, epsilon=arguments.epsilon, seed=arguments.seed
    )
    start = time.perf_counter()
    trainer.fit()
    seconds = time.perf_counter() - start

    predicted, baseline = segment(model, test.images), segment_by_intensity(train, test.images)
    picture = arguments.output / "private_unet.png"
    title = f"Private UNet, ε = {trainer.epsilon():.3g}"
    save_picture(test, {"Intensity, not private": baseline, title: predicted}, picture)
    ratio = time_over_plain_step(model, rounds=min(15, trainer.steps))
    tiles, side = mri_tiles.cut(test.images), mri_tiles.TILE
    example = tiles[len(tiles) // 2][None]
    print(f"\n{eg.export.to_onnx(model, example, arguments.output / 'private_unet.onnx')}\n")
    score, to_beat = dice(predicted, test.masks), dice(baseline, test.masks)
    print(
        f"Held-out Dice   {score:.3f} (intensity alone, not private: {to_beat:.3f})",
        f"Training        {seconds:.0f} s, {trainer.steps} steps",
        f"Private step    {ratio:.2f} times a plain PyTorch step",
        f"Picture         {picture}",
        f"One record      a {side}×{side} tile of one slice, not a person",
        "Not protected   the intensity range, the number of tiles and the held-out slices",
        sep="\n",
        end="\n\n",
    )
    print(trainer.report())


if __name__ == "__main__":
    try:
        main()
    except (mri_tiles.BadVolume, eg.EachgradError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
