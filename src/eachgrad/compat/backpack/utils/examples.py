"""What BackPACK's tutorials import: MNIST, and a reference for the GGN's diagonal."""

from collections.abc import Iterable
from importlib import import_module

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from eachgrad.compat.backpack.hessianfree.ggnvp import ggn_vector_product_from_plist
from eachgrad.compat.backpack.utils.convert_parameters import vector_to_parameter_list

__all__ = [
    "autograd_diag_ggn_exact",
    "get_mnist_dataloader",
    "load_mnist_dataset",
    "load_one_batch_mnist",
]

_MEAN, _DEVIATION = 0.1307, 0.3081  # Of the training images' pixels.


def load_mnist_dataset() -> Dataset[tuple[Tensor, int]]:
    """Return the standardised training set, which torchvision downloads into ``./data``."""
    try:
        datasets, transforms = (
            import_module(f"torchvision.{n}") for n in ("datasets", "transforms")
        )
    except ModuleNotFoundError as error:
        message = f"Loading MNIST needs {error.name}. Install it: pip install torchvision."
        raise ModuleNotFoundError(message, name=error.name) from error
    steps = [transforms.ToTensor(), transforms.Normalize([_MEAN], [_DEVIATION])]
    dataset: Dataset[tuple[Tensor, int]] = datasets.MNIST(
        "data", train=True, transform=transforms.Compose(steps), download=True
    )
    return dataset


def get_mnist_dataloader(
    batch_size: int = 64, shuffle: bool = True
) -> DataLoader[tuple[Tensor, int]]:
    return DataLoader(load_mnist_dataset(), batch_size, shuffle)


def load_one_batch_mnist(
    batch_size: int = 64, shuffle: bool = True, flat: bool = False
) -> tuple[Tensor, Tensor]:
    """Return images, as [N, 1, 28, 28] or ``flat`` as [N, 784], and their labels."""
    images, labels = next(iter(get_mnist_dataloader(batch_size, shuffle)))
    return images.flatten(1) if flat else images, labels


def autograd_diag_ggn_exact(
    X: Tensor,
    y: Tensor,
    model: nn.Module,
    loss_function: nn.Module,
    idx: Iterable[int] | None = None,
) -> Tensor:
    """Return the entries ``idx`` of the flat diagonal, or all, from one product for each."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    size, outputs = sum(map(Tensor.numel, parameters)), model(X)
    loss, entries = loss_function(outputs, y), []
    for index in range(size) if idx is None else idx:
        unit = loss.new_zeros(size)
        unit[index] = 1
        direction = vector_to_parameter_list(unit, parameters)
        column = ggn_vector_product_from_plist(loss, outputs, parameters, direction)
        entries.append(torch.cat([part.flatten() for part in column])[index].clone())
    return torch.stack(entries)
