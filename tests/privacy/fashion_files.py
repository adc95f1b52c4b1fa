"""A tiny stand-in for Fashion-MNIST's files, for the examples' smoke tests."""

import gzip
import struct

import torch


def write_fashion_files(folder, records=200):
    """Class c has a bright band in rows 2c and 2c + 1, over faint noise."""
    labels = torch.arange(records) % 10
    band = (torch.arange(28) // 2 == labels[:, None])[:, :, None]
    images = torch.randint(40, (records, 28, 28)) + 200 * band
    for part in ("train", "t10k"):
        for kind, values in (("images", images), ("labels", labels)):
            header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
            data = gzip.compress(header + values.byte().numpy().tobytes())
            (folder / f"{part}-{kind}-idx{values.ndim}-ubyte.gz").write_bytes(data)
    return images, labels
