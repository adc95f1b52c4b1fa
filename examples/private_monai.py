"""Privately train MONAI's UNet to find white matter, through Lightning, with an id for each tile.

The data is one MRI template, so it has no patients. An id is an axial slice, which stands in for a
patient: ε covers a slice with all its tiles. With your own scans, pass the patients' ids.
"""

import argparse
import time
from pathlib import Path

import lightning
import mri_tiles
import torch
from monai.data import DataLoader, Dataset
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.transforms import RandFlipd
from torch import Tensor
from torchmetrics.classification import BinaryF1Score

import eachgrad as eg
from eachgrad.integrations.lightning import Trainer

DELTA = 1e-5


class Segmenter(lightning.LightningModule):
    """Nothing here knows of privacy."""

    def __init__(self) -> None:
        super().__init__()
        self.unet = UNet(2, 1, 1, channels=(4, 8), strides=(2,), num_res_units=1, norm=None)
        self.criterion, self.dice = DiceCELoss(sigmoid=True), BinaryF1Score()

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.criterion(self.unet(batch["image"]), batch["label"])

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        self.dice.update(self.unet(batch["image"]) > 0, batch["label"].bool())
        self.log("held_out_dice", self.dice, batch_size=len(batch["image"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.03)


def tiles_and_ids(slices: mri_tiles.Slices) -> tuple[list[dict[str, Tensor]], list[str]]:
    tiles, ids = [], []
    for number in range(len(slices.images)):
        for image, label in zip(*slices[torch.tensor([number])].tiles(), strict=True):
            tiles.append({"image": image, "label": label})
            ids.append(f"slice {number}")
    return tiles, ids


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--image", type=Path, default=mri_tiles.template("t1"), help="NIfTI")
    parser.add_argument("--mask", type=Path, default=mri_tiles.template("wm"), help="NIfTI")
    parser.add_argument("--output", type=Path, default=Path("outputs/monai"), help="for the logs")
    parser.add_argument("--epsilon", type=float, default=8.0, help="the privacy budget")
    parser.add_argument("--epochs", type=int, default=30, help="passes over the ids")
    parser.add_argument("--batch-size", type=int, default=32, help="expected ids per step")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    train, held_out = mri_tiles.split(mri_tiles.load(arguments.image, arguments.mask))
    tiles, ids = tiles_and_ids(train)
    flipped = Dataset(tiles, RandFlipd(["image", "label"], prob=0.5, spatial_axis=1))
    validation = DataLoader(tiles_and_ids(held_out)[0], batch_size=256)
    privacy = {"max_norm": 0.1, "epsilon": arguments.epsilon, "delta": DELTA}
    trainer = Trainer(
        max_epochs=arguments.epochs,
        default_root_dir=arguments.output,
        devices=1,
        privacy=privacy | {"user_ids": ids, "max_per_user": 4, "micro_batch": 256},
    )
    model, start = Segmenter(), time.process_time()
    trainer.fit(model, DataLoader(flipped, batch_size=arguments.batch_size))
    seconds = time.process_time() - start
    (scores,) = trainer.validate(model, validation, verbose=False)
    print(f"Data      {len(tiles)} tiles of {len(set(ids))} slices, which are the ids")
    print(f"Dice      {scores['held_out_dice']:.3f} on {len(held_out.images)} held-out slices")
    print(f"Privacy   ε = {trainer.epsilon():.2f} at δ = {DELTA:g}, for one id with all its tiles")
    print(f"Training  {trainer.global_step} steps in {seconds:.0f} s of CPU time")


if __name__ == "__main__":
    try:
        main()
    except (eg.EachgradError, mri_tiles.BadVolume) as error:
        raise SystemExit(f"error: {error}") from None
