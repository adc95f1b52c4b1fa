"""Exact per-sample gradients and differentially private training for unmodified PyTorch models."""

from importlib import import_module
from typing import Any

from eachgrad import rules
from eachgrad.errors import EachgradError, InvalidArgument, NotSeparable, SamplesInteract
from eachgrad.gradients import (
    ClippedSum,
    Explanation,
    PerSampleGradients,
    check,
    clipped_sum,
    explain,
    per_sample,
)

__all__ = [
    "ClippedSum",
    "EachgradError",
    "Explanation",
    "InvalidArgument",
    "NotSeparable",
    "PerSampleGradients",
    "SamplesInteract",
    "check",
    "clipped_sum",
    "explain",
    "per_sample",
    "rules",
]

_LAZY_MODULES = ("curvature", "export", "nn", "parallel", "privacy")
_LAZY_NAMES = {
    "PrivateTrainer": "privacy",
    "ggn": "curvature",
    "hessian": "curvature",
    "tuned_kernels": "kernels",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _LAZY_NAMES:
        return getattr(import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
