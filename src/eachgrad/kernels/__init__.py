"""Array code that knows nothing of autograd.

Each job has one function here, which picks from `cpu/` or `cuda/`, or the twin in `stock/`.
"""

from eachgrad.kernels.switch import tuned_kernels

__all__ = ["tuned_kernels"]
