"""Per-sample gradients: plans the backward pass, runs it, and answers questions about it."""

from eachgrad.gradients.api import ClippedSum, clipped_sum, per_sample
from eachgrad.gradients.checker import check
from eachgrad.gradients.explanation import Explanation, explain
from eachgrad.gradients.result import PerSampleGradients

__all__ = [
    "ClippedSum",
    "Explanation",
    "PerSampleGradients",
    "check",
    "clipped_sum",
    "explain",
    "per_sample",
]
