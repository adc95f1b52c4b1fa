"""Derivations for torch's own operations, one module per family. Importing registers them."""

from eachgrad.graph.families import (  # noqa: F401
    dtensor,
    indexing,
    layers,
    movement,
    pointwise,
    recurrent,
    reductions,
    segments,
    strided,
    whole_linear,
)
