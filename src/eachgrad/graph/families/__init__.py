"""Derivations for torch's own operations, one module per family. Importing registers them."""

from eachgrad.graph.families import (
    indexing,
    layers,
    movement,
    pointwise,
    recurrent,
    reductions,
    strided,
    whole_linear,
)

__all__ = [
    "indexing",
    "layers",
    "movement",
    "pointwise",
    "recurrent",
    "reductions",
    "strided",
    "whole_linear",
]
