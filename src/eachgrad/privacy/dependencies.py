"""The ``privacy`` extra's packages, imported on first use so that ``help(eachgrad)`` needs none."""

from functools import cache
from importlib import import_module
from typing import Any

from eachgrad.extras import needs_extra

ACCOUNTING = "dp_accounting"
CIPHERS = "cryptography.hazmat.primitives.ciphers"


@cache
def module(name: str) -> Any:
    with needs_extra("privacy"):
        return import_module(name)


def require() -> None:
    """Fail now, and not after the run, if the extra is missing."""
    module(CIPHERS)
    module(ACCOUNTING)
