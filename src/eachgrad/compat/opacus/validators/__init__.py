"""Laid out as in Opacus, so that its import paths carry over."""

from eachgrad.compat.opacus.validators.module_validator import ModuleValidator

__all__ = ["ModuleValidator"]
