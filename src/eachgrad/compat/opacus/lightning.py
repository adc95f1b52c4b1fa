"""Poisson batches for Lightning, under either of its package names. It imports neither."""

from functools import cache
from typing import Any

import torch

from eachgrad.compat.opacus.data_loader import DPDataLoader
from eachgrad.errors import InvalidArgument

__all__ = ["DPLightningDataModule"]

_PASSED_ON = (
    *("prepare_data", "teardown", "state_dict", "load_state_dict"),
    *("val_dataloader", "test_dataloader", "predict_dataloader"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
)


class DPLightningDataModule:
    """A ``LightningDataModule`` like ``datamodule``, whose training loader is a ``DPDataLoader``.

    It gives the same loader until its next ``setup``. So Lightning trains on the one that
    ``configure_optimizers`` has given to ``make_private``.
    """

    trainer: Any

    def __new__(cls, datamodule: Any, *args: Any, **kwargs: Any) -> "DPLightningDataModule":
        bases = [
            kind for kind in type(datamodule).__mro__ if kind.__name__ == "LightningDataModule"
        ]
        if not bases:
            raise InvalidArgument(
                f"datamodule must be a LightningDataModule, not a {type(datamodule).__name__}."
            )
        return object.__new__(_joined(cls, bases[-1]))  # type: ignore[arg-type,no-any-return]

    def __init__(self, datamodule: Any, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.datamodule, self.generator = datamodule, generator
        self._loader: DPDataLoader | None = None
        for name in _PASSED_ON:
            setattr(self, name, getattr(datamodule, name))

    def setup(self, stage: str | None = None) -> None:
        if getattr(self.trainer, "reload_dataloaders_every_n_epochs", 0):
            raise InvalidArgument(
                "reload_dataloaders_every_n_epochs would change the records under the run that "
                "make_private began. Leave it out."
            )
        self.datamodule.trainer, self._loader = self.trainer, None
        self.datamodule.setup(stage)

    def train_dataloader(self) -> DPDataLoader:
        if self._loader is None:
            given = self.datamodule.train_dataloader()
            self._loader = DPDataLoader.from_data_loader(given, generator=self.generator)
        return self._loader


@cache
def _joined(own: type, lightnings: type) -> Any:
    return type(own.__name__, (own, lightnings), {})
