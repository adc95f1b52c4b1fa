"""GroupNorm, modulated convolution and weight-standardised convolution."""

from eachgrad.nn import functional
from eachgrad.nn._group_norm import GroupNorm
from eachgrad.nn._modulated_layers import ModulatedConv1d, ModulatedConv2d, ModulatedConv3d
from eachgrad.nn._replace import replace_group_norm
from eachgrad.nn._standardized import WSConv1d, WSConv2d, WSConv3d

__all__ = [
    "GroupNorm",
    "ModulatedConv1d",
    "ModulatedConv2d",
    "ModulatedConv3d",
    "WSConv1d",
    "WSConv2d",
    "WSConv3d",
    "functional",
    "replace_group_norm",
]
