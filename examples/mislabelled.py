"""Flip some Fashion-MNIST labels, and find them again by their gradient norms.

A wrongly labelled image keeps a large gradient while the model learns the others. Ranking by that
norm is the GraNd score of Paul, Ganguli and Dziugaite (2021); the last bias alone gives their EL2N.
"""

import argparse
from pathlib import Path

import fashion_data
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

import eachgrad as eg

CLASSES = [
    *("T-shirt", "trouser", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "boot"),
]


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, stride=2, padding=1), nn.GroupNorm(4, 16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.GroupNorm(4, 32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, len(CLASSES))),
    )


def flip_labels(labels: Tensor, share: float) -> Tensor:
    chosen = torch.randperm(len(labels))[: max(round(share * len(labels)), 1)]
    flipped = labels.clone()
    flipped[chosen] += torch.randint(1, len(CLASSES), chosen.shape)
    return flipped % len(CLASSES)


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> None:
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(images)).split(128)]
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for rows in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()


def scores(model: nn.Module, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
    batches = []
    for x, y in zip(images.split(256), labels.split(256), strict=True):
        losses = F.cross_entropy(model(x), y, reduction="none")
        norms = torch.stack(list(eg.per_sample(losses, model).norms(by_parameter=True).values()))
        batches.append(torch.stack([norms.norm(dim=0), norms[-1], losses.detach()]))
    names = ["gradient norm", "gradient norm of the last bias", "loss"]
    return dict(zip(names, torch.cat(batches, dim=1), strict=True))


def draw(images: Tensor, given: Tensor, original: Tensor, path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    figure.suptitle("The largest gradient norms: the given label, and below it the original")
    for axes in figure.subplots(2, 8).flat:
        axes.set_axis_off()
    for axes, image, label, truth in zip(figure.axes, images, given, original, strict=False):
        axes.imshow(image[0].numpy(), cmap="gray_r")
        colour = "black" if label == truth else "firebrick"
        axes.set_title(f"{CLASSES[label]}\n{CLASSES[truth]}", color=colour, fontsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--data", type=Path, default=fashion_data.DEBIAN_FOLDER, help="IDX folder")
    parser.add_argument("--share", type=float, default=0.05, help="of the labels, to be flipped")
    parser.add_argument("--epochs", type=int, default=2, help="of training before the ranking")
    parser.add_argument("--output", type=Path, default=Path("outputs/mislabelled.png"), help="PNG")
    arguments = parser.parse_args()
    if not 0 < arguments.share < 1 or arguments.epochs < 1:
        parser.error("--share must lie between 0 and 1, and --epochs must be at least 1")

    torch.manual_seed(0)
    images, original = fashion_data.load(arguments.data)[0].tensors
    labels, model = flip_labels(original, arguments.share), network()
    train(model, images, labels, arguments.epochs)
    ranked = scores(model, images, labels)

    wrong = labels != original
    count = int(wrong.sum())
    print(f"Flipped {count} of {len(labels)} labels. Share of them among the {count} images with")
    for name, values in ranked.items():
        found = wrong[values.topk(count).indices].float().mean()
        print(f"  the largest {name + ':':32}{found:.1%}")
    top = ranked["gradient norm"].argsort(descending=True)[:16]
    draw(images[top], labels[top], original[top], arguments.output)
    print(f"Saved {arguments.output}")


if __name__ == "__main__":
    main()
