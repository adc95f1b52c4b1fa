"""Rules: a node and its output gradient give a form. ``docs/rules.md`` shows how to add one."""

from eachgrad.forms import Dense, Form, Outer, Rows
from eachgrad.rules import (  # noqa: F401  (importing registers the rules)
    broadcast,
    convolution,
    embedding,
    experts,
    linear,
    normalisation,
    recurrent,
    sparse,
    whole_linear,
)
from eachgrad.rules.registry import SHARED, rule, sample_dims
from eachgrad.rules.site import Site

__all__ = ["SHARED", "Dense", "Form", "Outer", "Rows", "Site", "rule", "sample_dims"]
