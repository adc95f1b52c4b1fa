"""One parameter's per-sample gradients in factored form. Each form owns its algebra."""

from eachgrad.forms.base import Form
from eachgrad.forms.dense import Dense
from eachgrad.forms.moved import Move, Moved, Piece, Reorder, Reshape, move
from eachgrad.forms.outer import Outer
from eachgrad.forms.patches import Patches
from eachgrad.forms.ragged import Ragged, added, pooled
from eachgrad.forms.rows import Rows
from eachgrad.forms.scaled import Scaled, in_units
from eachgrad.forms.standardised import Standardised
from eachgrad.forms.total import Total, combine

__all__ = [
    "Dense",
    "Form",
    "Move",
    "Moved",
    "Outer",
    "Patches",
    "Piece",
    "Ragged",
    "Reorder",
    "Reshape",
    "Rows",
    "Scaled",
    "Standardised",
    "Total",
    "added",
    "combine",
    "in_units",
    "move",
    "pooled",
]
