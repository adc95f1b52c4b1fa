"""Tiny models of the kinds people really write, with a per-sample gradient oracle.

``CASES`` holds models whose samples are independent, so each sample has a gradient of its own, and
``RAGGED`` such models whose records differ in size. ``MIXING`` holds models where samples interact:
a private trainer must refuse them. Every entry is a function that builds a fresh float64 `Case`,
the same one each time, and leaves the global random state as it found it.
"""

from importlib import import_module

from tests.zoo.cases import CASES, MIXING, RAGGED, Case, N, oracle, trainable

__all__ = ["CASES", "MIXING", "RAGGED", "Case", "N", "oracle", "trainable"]

TOPICS = [
    "convolutions",
    "normalisation",
    "derived_weights",
    "bare_parameters",
    "attention",
    "embeddings",
    "layouts",
    "ragged",
    "mixing",
]
for topic in TOPICS:
    import_module(f"{__name__}.{topic}")
