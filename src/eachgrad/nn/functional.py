"""The functions behind the layers of `eachgrad.nn`."""

from eachgrad.nn._group_norm import group_norm
from eachgrad.nn._modulated import demodulation_coefficients, modulated_conv
from eachgrad.nn._standardized import standardize_weight

__all__ = ["demodulation_coefficients", "group_norm", "modulated_conv", "standardize_weight"]
