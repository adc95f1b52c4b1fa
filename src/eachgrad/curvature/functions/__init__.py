"""Whether autograd sees all that a custom Function's backward depends on."""

from eachgrad.curvature.functions.trial import hidden_from_autograd

__all__ = ["hidden_from_autograd"]
