"""Closures that multiply [V, *shape] by one parameter's block on the curvature's diagonal."""

from eachgrad.compat.backpack.extensions.curvmatprod.ggnmp import GGNMP
from eachgrad.compat.backpack.extensions.curvmatprod.hmp import HMP
from eachgrad.compat.backpack.extensions.curvmatprod.pchmp import PCHMP

__all__ = ["GGNMP", "HMP", "PCHMP"]
