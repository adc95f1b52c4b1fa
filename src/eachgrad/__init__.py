"""Exact per-sample gradients, curvature and private training for unmodified PyTorch models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eachgrad.errors import EachgradError, InvalidArgument, NotSeparable, SamplesInteract

if TYPE_CHECKING:
    from eachgrad import curvature, export, nn, parallel, privacy, rules  # noqa: F401
    from eachgrad.curvature import ggn, hessian
    from eachgrad.gradients import (
        ClippedSum,
        Explanation,
        PerSampleGradients,
        check,
        clipped_sum,
        explain,
        per_sample,
    )
    from eachgrad.gradients.record_losses import per_record
    from eachgrad.kernels import tuned_kernels
    from eachgrad.privacy import PrivateTrainer

# The sub-packages are public too. They are left out so that `import *` cannot replace torch's `nn`.
__all__ = [
    "ClippedSum",
    "EachgradError",
    "Explanation",
    "InvalidArgument",
    "NotSeparable",
    "PerSampleGradients",
    "PrivateTrainer",
    "SamplesInteract",
    "check",
    "clipped_sum",
    "explain",
    "ggn",
    "hessian",
    "per_record",
    "per_sample",
    "tuned_kernels",
]

# Everything loads on first use, so that `eachgrad --help` need not wait for torch.
_PACKAGES = ("curvature", "export", "nn", "parallel", "privacy", "rules")
_HOMES = {
    "PrivateTrainer": "privacy",
    "ggn": "curvature",
    "hessian": "curvature",
    "per_record": "gradients.record_losses",
    "tuned_kernels": "kernels",
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES.get(name, 'gradients')}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
