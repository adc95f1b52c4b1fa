"""Train a small style-based generator on Fashion-MNIST against a privately trained critic.

Only the critic sees the images. The generator learns from the critic alone, so the critic's ε
covers it and every sample that it draws.
"""

import argparse
import time
from pathlib import Path

import fashion_data
import torch
import torch.nn.functional as F
from matplotlib.image import imsave
from torch import Tensor, nn
from torch.optim.lr_scheduler import LinearLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import eachgrad as eg
from eachgrad.files import replacing

CLASSES, LATENT, STYLE = 10, 16, 64
PENALTY = 3.0  # the weight of R1, the squared gradient at real images
CRITIC_STEPS = 2  # for each of the generator's, because the noise slows the critic down
GENERATOR_BATCH = 32
COLUMNS = 12


class Generator(nn.Module):
    """A learned 7 × 7 constant, grown to 28 × 28 by convolutions that a style modulates."""

    def __init__(self) -> None:
        super().__init__()
        self.mapping = nn.Sequential(
            nn.Linear(LATENT + CLASSES, STYLE), nn.LeakyReLU(0.2), nn.Linear(STYLE, STYLE)
        )
        self.constant = nn.Parameter(torch.randn(32, 7, 7))
        self.layers = nn.ModuleList(
            eg.nn.ModulatedConv2d(before, after, 3, STYLE, up=up)
            for before, after, up in [(32, 32, 1), (32, 24, 2), (24, 8, 2)]
        )
        self.to_grey = eg.nn.ModulatedConv2d(8, 1, 1, STYLE, demodulate=False)

    def optimizer(self) -> torch.optim.Optimizer:
        """Weights with an equalised learning rate are of size 1, and take larger steps."""
        synthesis = [self.constant, *self.layers.parameters(), *self.to_grey.parameters()]
        groups = [{"params": synthesis}, {"params": self.mapping.parameters(), "lr": 1e-3}]
        return torch.optim.Adam(groups, lr=1e-2, betas=(0.5, 0.99))

    def forward(self, labels: Tensor) -> Tensor:
        """Draw one image, from −1 to 1, of each given class."""
        latents = torch.randn(len(labels), LATENT)
        style = self.mapping(torch.cat([latents, 2.0 * F.one_hot(labels, CLASSES)], 1))
        x = self.constant.expand(len(labels), -1, -1, -1)
        x = x.contiguous(memory_format=torch.channels_last)
        for layer in self.layers:
            x = F.leaky_relu(layer(x, style), 0.2)
        return self.to_grey(x, style).tanh()


class Critic(nn.Module):
    """Scores an image as one of its class. GroupNorm keeps the samples apart."""

    def __init__(self) -> None:
        super().__init__()
        self.scores = nn.Sequential(
            nn.Conv2d(1, 12, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            eg.nn.WSConv2d(12, 24, 4, stride=2, padding=1),
            eg.nn.GroupNorm(4, 24, activation="silu"),
            nn.Flatten(),
            nn.Linear(24 * 7 * 7, CLASSES + 1),  # the last score is for all classes
        )

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        scores = self.scores(images)
        return scores.gather(1, labels[:, None])[:, 0] + scores[:, -1]


def critic_losses(critic: Critic, generator: Generator, images: Tensor, labels: Tensor) -> Tensor:
    """One loss per record: its image, a generated one of its class, and the penalty.

    The three terms are added before clipping, so a record's label is protected too.
    """
    with torch.no_grad():
        fakes = generator(labels)
    reals = (2 * images - 1).requires_grad_()
    real_scores = critic(reals, labels)
    (slopes,) = torch.autograd.grad(real_scores.sum(), reals, create_graph=True)
    penalties = PENALTY / 2 * slopes.square().sum((1, 2, 3))
    return F.softplus(-real_scores) + F.softplus(critic(fakes, labels)) + penalties


def update_generator(
    generator: Generator, critic: Critic, optimizer: torch.optim.Optimizer
) -> None:
    labels = torch.randint(CLASSES, (GENERATOR_BATCH,))  # not the data's labels
    loss = F.softplus(-critic(generator(labels), labels)).mean()
    optimizer.zero_grad()
    loss.backward(inputs=list(generator.parameters()))
    optimizer.step()


@torch.no_grad()
def save_grid(generator: nn.Module, path: Path) -> None:
    """One row for each class."""
    images = generator(torch.arange(CLASSES).repeat_interleave(COLUMNS))
    cells = F.pad(images, (1, 1, 1, 1), value=-1).reshape(CLASSES, COLUMNS, 30, 30)
    grid = cells.transpose(1, 2).reshape(CLASSES * 30, COLUMNS * 30)
    with replacing(path) as draft:
        imsave(draft, grid.numpy(), cmap="gray", vmin=-1, vmax=1)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--data", type=Path, default=fashion_data.DEBIAN_FOLDER, help="IDX folder")
    parser.add_argument("--output", type=Path, default=Path("samples.png"), help="the grid")
    parser.add_argument("--epsilon", type=float, default=8.0, help="the privacy budget")
    parser.add_argument("--steps", type=int, default=1200, help="updates of the critic")
    parser.add_argument("--batch-size", type=int, default=64, help="expected records per step")
    parser.add_argument("--seed", type=int, help="repeat a run; ε needs the seed to stay secret")
    arguments = parser.parse_args()
    output = arguments.output  # checked now, so that a slip cannot waste the run
    if output.suffix != ".png" or output.is_dir() or not output.parent.is_dir():
        parser.error(f"--output must be a .png file in a folder that exists, not {output}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    train, _ = fashion_data.load(arguments.data)
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)
    generator, critic = Generator(), Critic()
    optimizer = generator.optimizer()
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.99))
    # Both rates fall to zero, or the noise would go on piling up in the critic's weights.
    schedule = LinearLR(optimizer, 1.0, 0.0, arguments.steps // CRITIC_STEPS)
    average = AveragedModel(generator, multi_avg_fn=get_ema_multi_avg_fn(0.98))

    def after_step(trainer: eg.PrivateTrainer) -> None:
        if trainer.steps_taken % CRITIC_STEPS == 0:
            update_generator(generator, critic, optimizer)
            schedule.step()
            average.update_parameters(generator)

    trainer = eg.PrivateTrainer(
        critic,
        critic_optimizer,
        train,
        lambda batch: critic_losses(critic, generator, *batch),
        batch_size=arguments.batch_size,
        max_norm=1.0,
        delta=1e-5,
        steps=arguments.steps,
        epsilon=arguments.epsilon,
        scheduler=LinearLR(critic_optimizer, 1.0, 0.0, arguments.steps),
        seed=arguments.seed,
        callback=after_step,
    )
    start = time.process_time()
    trainer.fit()
    save_grid(average, arguments.output)
    print(f"Samples   {arguments.output}")
    print(f"Privacy   ε = {trainer.epsilon():.2f} at δ = {trainer.delta:g}, for one labelled image")
    print(f"Noise     {trainer.noise_multiplier:.3f} over {trainer.steps} steps")
    print(f"CPU time  {time.process_time() - start:.0f} s")


if __name__ == "__main__":
    try:
        main()
    except eg.EachgradError as error:
        raise SystemExit(f"error: {error}") from None
