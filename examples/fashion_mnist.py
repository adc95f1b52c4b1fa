"""Private training on Fashion-MNIST, with the tanh CNN and recipe of Tramèr and Boneh (2021)."""

import argparse
import time
from pathlib import Path

import fashion_data
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import eachgrad as eg

PUBLISHED_NOISE = 2.15


def tanh_cnn() -> nn.Sequential:
    """26,010 parameters."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


@torch.no_grad()
def accuracy(model: nn.Module, dataset: TensorDataset) -> float:
    images, labels = dataset.tensors
    predicted = torch.cat([model(batch).argmax(1) for batch in images.split(512)])
    return float((predicted == labels).float().mean())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--data", type=Path, default=fashion_data.DEBIAN_FOLDER, help="IDX folder")
    parser.add_argument("--epsilon", type=float, help=f"in place of noise {PUBLISHED_NOISE}")
    parser.add_argument("--sparsity", type=float, default=0.0, help="the last mask's dropped share")
    parser.add_argument("--epochs", type=float, default=40, help="passes over the data")
    parser.add_argument("--batch-size", type=int, default=2048, help="expected records per step")
    parser.add_argument("--rate", type=float, default=4.0, help="the learning rate")
    parser.add_argument("--seed", type=int, help="repeat a run; ε needs the seed to stay secret")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    train, test = fashion_data.load(arguments.data)
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)  # For the initial weights.
    model = tanh_cnn().to(memory_format=torch.channels_last)  # Pooling is far faster this way.
    trainer = eg.PrivateTrainer(
        model,
        torch.optim.SGD(model.parameters(), lr=arguments.rate, momentum=0.9),
        train,
        lambda batch: F.cross_entropy(model(batch[0]), batch[1], reduction="none"),
        batch_size=arguments.batch_size,
        max_norm=0.1,
        delta=1e-5,
        epochs=arguments.epochs,
        epsilon=arguments.epsilon,
        noise_multiplier=PUBLISHED_NOISE if arguments.epsilon is None else None,
        sparsity=arguments.sparsity,
        micro_batch=512,
        seed=arguments.seed,
    )
    start, start_cpu = time.perf_counter(), time.process_time()
    trainer.fit()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - start_cpu
    print(f"Test accuracy  {accuracy(model, test):.2%}")
    print(f"Privacy        ε = {trainer.epsilon():.3f} at δ = {trainer.delta:g}, for one image")
    print(f"Noise          {trainer.noise_multiplier} over {trainer.steps} steps")
    print(f"Training       {seconds:.0f} s, with {cpu_seconds:.0f} s of CPU time")


if __name__ == "__main__":
    try:
        main()
    except eg.EachgradError as error:
        raise SystemExit(f"error: {error}") from None
