"""What runs the operators that a trail follows."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


class Runner:
    """This one runs them at once. A traced pass may put some off, until their values are read."""

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def run_function(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a torch function, whose operators then come to ``run``."""
        return func(*args, **kwargs)

    def before_read(self, name: str, tensors: Iterable[Tensor]) -> None:
        """These values are about to be read by other means than an operator."""

    def before_write(self, name: str, tensor: Tensor) -> None:
        """This tensor may be about to change, or be read, by other means than an operator."""


AT_ONCE = Runner()


def size_of(storage: Any) -> int:
    """Its bytes, or those that it will have once an operator that was put off has run."""
    return int(storage.nbytes() or getattr(storage, "promised_bytes", 0))
