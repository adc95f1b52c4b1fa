"""Opacus's errors for a module. Each is a ``SamplesInteract`` too."""

from eachgrad.errors import SamplesInteract

__all__ = [
    "IllegalModuleConfigurationError",
    "NotYetSupportedModuleError",
    "ShouldReplaceModuleError",
    "UnsupportableModuleError",
    "UnsupportedError",
    "UnsupportedModuleError",
]


class UnsupportedError(SamplesInteract, ValueError):
    """The base of the others."""


class UnsupportedModuleError(UnsupportedError):
    """A layer mixes or stores records."""


class ShouldReplaceModuleError(UnsupportedModuleError):
    """Another layer must take its place, as for BatchNorm."""


class IllegalModuleConfigurationError(UnsupportedModuleError):
    """The layer would do with other settings."""


class UnsupportableModuleError(UnsupportedModuleError):
    """The replacement that was asked for does not exist."""


class NotYetSupportedModuleError(UnsupportedModuleError):
    """eachgrad never raises this one, since it takes any layer."""
