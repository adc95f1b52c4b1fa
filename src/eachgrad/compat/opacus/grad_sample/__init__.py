"""Laid out as in Opacus, so that its import paths carry over."""

from eachgrad.compat.opacus._module import GradSampleModule

__all__ = ["GradSampleModule"]
