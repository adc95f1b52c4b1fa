"""The sharded form of each family of torch operations. Importing a module registers its rules."""

from eachgrad.parallel.operations import (
    convolution,
    losses,
    normalisation,
    pointwise,
    products,
    reductions,
    rows,
    shapes,
    windows,
)

__all__ = [
    "convolution",
    "losses",
    "normalisation",
    "pointwise",
    "products",
    "reductions",
    "rows",
    "shapes",
    "windows",
]
