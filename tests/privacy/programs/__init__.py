"""Whole training programs, from collation to the loss, that either route can run.

``mixers`` holds those in which one record changes the others' gradients, and ``valid`` those in
which none does.
"""

from tests.privacy.programs.oracle import clipped_sum_alone, gradient_alone, gradients_alone
from tests.privacy.programs.program import Program
from tests.privacy.programs.routes import (
    ROUTES,
    DropInRoute,
    TrainerRoute,
    through_drop_in,
    through_trainer,
)

__all__ = [
    "ROUTES",
    "DropInRoute",
    "Program",
    "TrainerRoute",
    "clipped_sum_alone",
    "gradient_alone",
    "gradients_alone",
    "through_drop_in",
    "through_trainer",
]
