"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap imports, so that a missing package names the extra that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This feature needs {error.name}, which is not installed. "
            f"Install eachgrad with its '{extra}' extra: pip install \".[{extra}]\" in a clone.",
            name=error.name,
        ) from error
