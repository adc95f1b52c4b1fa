"""A Laplace approximation makes a GroupNorm network less sure of itself where it is wrong.

Train a small network on a few Fashion-MNIST images, put a Gaussian with Kronecker-factored
precision around its weights (Ritter, Botev and Barber 2018), and predict with the network
linearised there (Immer, Korzepa and Bauer 2021). The test images are rotated further and further
from anything that it has seen. The prior's precision is chosen on held-out upright images.
"""

import argparse
import math
from pathlib import Path

import fashion_data
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F

import eachgrad as eg
from eachgrad.curvature import Block
from eachgrad.files import replacing

ANGLES = [0, 10, 20, 30, 45, 60, 90]
PRIORS = [10 ** (step / 2) for step in range(-1, 7)]
BATCH = 100
MEASURES = ["accuracy", "confidence", "negative log-likelihood"]


def network() -> nn.Sequential:
    layers: list[nn.Module] = []
    for width_in, width in [(1, 8), (8, 16), (16, 32)]:
        convolution = nn.Conv2d(width_in, width, 3, padding=1, bias=False)
        layers += [convolution, nn.GroupNorm(4, width), nn.SiLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 3 * 3, 10))


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()


def curvature(model: nn.Module, images: Tensor, labels: Tensor) -> dict[str, Block]:
    """The Gauss-Newton blocks of the summed loss: the posterior's precision, less the prior's."""
    criterion, total = nn.CrossEntropyLoss(reduction="sum"), {}
    for x, y in zip(images.split(BATCH), labels.split(BATCH), strict=True):
        blocks = eg.ggn(model(x), y, criterion, model).kronecker()
        total = {name: total[name] + block for name, block in blocks.items()} if total else blocks
    return total


def predict(
    model: nn.Module, blocks: dict[str, Block], images: Tensor, priors: list[float]
) -> Tensor:
    """Log-probabilities, [1 + priors, N, classes]: the network's own, then each posterior's."""
    logits = model(images)
    centred = logits - logits.mean(1, keepdim=True)  # Softmax ignores what all classes share.
    variances = torch.zeros(1 + len(priors), *logits.shape)
    for label in range(logits.shape[1]):
        jacobians = eg.per_sample(centred[:, label], model, retain_graph=True).stack()
        for row, prior in enumerate(priors, 1):
            for name, jacobian in jacobians.items():
                spread = jacobian * blocks[name].solve(jacobian, damping=prior)
                variances[row, :, label] += spread.flatten(1).sum(1)
    # The probit approximation to the mean of a softmax (MacKay 1992).
    return (centred.detach() / (1 + math.pi / 8 * variances).sqrt()).log_softmax(2)


def evaluate(
    model: nn.Module, blocks: dict[str, Block], images: Tensor, labels: Tensor, priors: list[float]
) -> Tensor:
    """The ``MEASURES`` for each row of ``predict``."""
    found = torch.cat([predict(model, blocks, x, priors) for x in images.split(BATCH)], dim=1)
    best, guesses = found.max(2)
    truth = found[:, torch.arange(len(labels)), labels]
    return torch.stack([(guesses == labels).float(), best.exp(), -truth], dim=1).mean(2)


def rotated(images: Tensor, degrees: float) -> Tensor:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    turn = torch.tensor([[cos, -sin, 0.0], [sin, cos, 0.0]]).expand(len(images), 2, 3)
    grid = F.affine_grid(turn, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


def plot(results: Tensor, path: Path) -> None:
    """``results`` is [angles, (network, Laplace), measures]."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    for row, name in enumerate(["trained network", "Laplace approximation"]):
        left.plot(ANGLES, results[:, row, 1], "o-", label=name)
        right.plot(ANGLES, results[:, row, 2], "o-")
    left.plot(ANGLES, results[:, 1, 0], "k--", label="accuracy (Laplace)")
    left.set(title="Confidence should follow accuracy", ylabel="mean confidence", ylim=(0, 1))
    right.set(title="Negative log-likelihood (lower is better)", ylabel="nats", ylim=(0, None))
    for axes in (left, right):
        axes.set_xlabel("rotation of the test images, degrees")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=110)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=fashion_data.DEBIAN_FOLDER, help="the IDX files' folder"
    )
    parser.add_argument("--train", type=count, default=2000, help="training images")
    parser.add_argument("--test", type=count, default=500, help="test images, and held-out ones")
    parser.add_argument("--epochs", type=count, default=30, help="passes over the training images")
    parser.add_argument("--output", type=Path, default=Path("outputs/laplace.png"), help="PNG")
    options = parser.parse_args()
    training, test = fashion_data.load(options.data)
    if options.train + options.test > len(training):
        parser.error(f"--train and --test must add up to at most {len(training)}")
    options.output.parent.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    model = network()
    train(model, *training[: options.train], options.epochs)
    blocks = curvature(model, *training[: options.train])
    held_out = evaluate(model, blocks, *training[-options.test :], PRIORS)
    prior = PRIORS[int(held_out[1:, 2].argmin())]

    print(f"prior precision {prior:.3g}; each pair is the trained network, then Laplace")
    print("degrees" + "".join(f"{name:>25}" for name in MEASURES))
    images, labels = test[: options.test]
    results = []
    for angle in ANGLES:
        results.append(evaluate(model, blocks, rotated(images, angle), labels, [prior]))
        print(f"{angle:7}" + "".join(f"{a:18.3f}{b:7.3f}" for a, b in results[-1].T))
    plot(torch.stack(results), options.output)
    print(f"wrote {options.output}")


if __name__ == "__main__":
    main()
