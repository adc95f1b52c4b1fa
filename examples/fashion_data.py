"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017) from its gzipped IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read_idx(path: Path, dimensions: int) -> Tensor:
    """An IDX file of bytes: two zeros, the type 8, the rank, big-endian sizes, then the values."""
    try:
        data = gzip.decompress(path.read_bytes())
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", data)
    except FileNotFoundError:
        raise SystemExit(
            f"error: {path} is missing. Install Debian's dataset-fashion-mnist, or give the "
            "folder of the four .gz files with --data."
        ) from None
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise SystemExit(f"error: cannot read {path} ({error}). Get another copy.") from None
    values = bytearray(data[4 + 4 * dimensions :])
    if magic != 0x800 + dimensions or len(values) != math.prod(shape):
        raise SystemExit(f"error: {path} is not a whole IDX file of bytes. Get another copy.")
    return torch.frombuffer(values, dtype=torch.uint8).view(shape)


def load(folder: Path = DEBIAN_FOLDER) -> tuple[TensorDataset, TensorDataset]:
    """The training and test sets: images [N, 1, 28, 28] from 0 to 1, and labels [N]."""

    def part(name: str) -> TensorDataset:
        images = read_idx(folder / f"{name}-images-idx3-ubyte.gz", 3)
        labels = read_idx(folder / f"{name}-labels-idx1-ubyte.gz", 1)
        return TensorDataset(images[:, None] / 255, labels.long())

    return part("train"), part("t10k")
