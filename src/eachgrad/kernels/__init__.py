"""Array code that knows nothing of autograd. Every tuned kernel has a stock PyTorch twin."""

from eachgrad.kernels.switch import tuned_kernels

__all__ = ["tuned_kernels"]
