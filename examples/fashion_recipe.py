"""One private run on Fashion-MNIST: its settings, its trainer and its score."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import fashion_data
import torch
import torch.nn.functional as F
from fashion_models import MODELS, pink_noise
from fashion_scattering import features
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import eachgrad as eg

DELTA = 1e-5
SYNTHETIC_IMAGES = 2048


@dataclass(frozen=True)
class Recipe:
    """The defaults are the recipe of Tramèr and Boneh (2021)."""

    model: str = "tanh"
    epochs: float = 40
    batch_size: int = 2048
    rate: float = 4.0
    momentum: float = 0.9
    decay: bool = False  # Whether the rate falls linearly to zero.
    sparsity: float = 0.0
    clip_quantile: float | None = None  # For adaptive clipping.
    whiten: bool = False
    damping: float = 0.1
    bands: int | str = 1

    def trainer(
        self, dataset: TensorDataset, seed: int | None, **budget: float | None
    ) -> tuple[nn.Module, eg.PrivateTrainer]:
        """A new model and its trainer. The budget is ``epsilon`` or ``noise_multiplier``."""
        if seed is not None:
            torch.manual_seed(seed)  # For the initial weights and the synthetic images.
        model = MODELS[self.model]().to(memory_format=torch.channels_last)  # Pools far faster.
        optimizer = torch.optim.SGD(model.parameters(), lr=self.rate, momentum=self.momentum)
        options = {"max_norm": 0.1, "sparsity": self.sparsity, "bands": self.bands}
        if self.decay:
            options["scheduler"] = torch.optim.lr_scheduler.LambdaLR(
                optimizer,
                lambda step: max(0, 1 - step * self.batch_size / (self.epochs * len(dataset))),
            )
        if self.clip_quantile is not None:
            options |= {"clipping": "adaptive", "clip_quantile": self.clip_quantile}
        if self.whiten:
            images, labels = pink_noise(SYNTHETIC_IMAGES), torch.randint(10, (SYNTHETIC_IMAGES,))
            batches = list(
                zip(inputs_for(self.model, images).split(512), labels.split(512), strict=True)
            )
            options["whiten"] = eg.privacy.Whitening(batches, self.damping)
        return model, eg.PrivateTrainer(
            model,
            optimizer,
            dataset,
            lambda batch: F.cross_entropy(model(batch[0]), batch[1], reduction="none"),
            batch_size=self.batch_size,
            delta=DELTA,
            epochs=self.epochs,
            micro_batch=600,
            seed=seed,
            **options,
            **budget,
        )


def inputs_for(model: str, images: Tensor) -> Tensor:
    return features(images) if model == "scattering" else images


@cache
def datasets_for(model: str, folder: Path) -> tuple[TensorDataset, ...]:
    """The training and test sets, as the model takes them."""
    parts = (part.tensors for part in fashion_data.load(folder))
    return tuple(TensorDataset(inputs_for(model, images), labels) for images, labels in parts)


@torch.no_grad()
def accuracy(model: nn.Module, dataset: TensorDataset) -> float:
    images, labels = dataset.tensors
    predicted = torch.cat([model(batch).argmax(1) for batch in images.split(512)])
    return int((predicted == labels).sum()) / len(labels)
