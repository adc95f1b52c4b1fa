"""A private step of MONAI's UNet with DiceCELoss, over a plain step."""

import copy
from collections.abc import Callable

import torch
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import eachgrad as eg
from benchmarks.timing import interleaved

CRITERION = DiceCELoss(to_onehot_y=True, softmax=True)
SHAPES = {"2-D, 16 × 96²": (16, 1, 96, 96), "3-D, 4 × 48³": (4, 1, 48, 48, 48)}
Step = Callable[[], object]


def plain(model: nn.Module, images: Tensor, masks: Tensor) -> Step:
    optimizer = torch.optim.Adam(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        CRITERION(model(images), masks).backward()
        optimizer.step()

    return step


def private(model: nn.Module, images: Tensor, masks: Tensor, losses: Callable[..., Tensor]) -> Step:
    return eg.PrivateTrainer(
        model,
        torch.optim.Adam(model.parameters()),
        TensorDataset(images, masks),
        lambda batch: losses(model(batch[0]), batch[1]),
        batch_size=len(images),
        max_norm=1.0,
        steps=100,
        noise_multiplier=1.0,
        delta=1e-5,
    ).step


def by_hand(outputs: Tensor, masks: Tensor) -> Tensor:
    return torch.stack([CRITERION(outputs[n : n + 1], masks[n : n + 1]) for n in range(len(masks))])


def main(rounds: int = 11) -> None:
    torch.manual_seed(0)
    print("Median (quartiles) over a plain step, from the fifth step on")
    for name, shape in SHAPES.items():
        model = UNet(len(shape) - 2, 1, 3, (16, 32, 64, 128), (2, 2, 2), num_res_units=2)
        data = torch.randn(shape), torch.randint(3, shape).float()
        steps = {
            "plain": plain(copy.deepcopy(model), *data),
            "per_record": private(copy.deepcopy(model), *data, eg.per_record(CRITERION)),
            "a loop by hand": private(copy.deepcopy(model), *data, by_hand),
        }
        (_, base), *ratios = interleaved(steps, rounds, warmups=4).items()
        found = ", ".join(f"{way} {ratio}" for way, ratio in ratios)
        print(f"{name:<16}plain {base.seconds:.2f} s, {found}", flush=True)


if __name__ == "__main__":
    main()
