"""Running the user's code so that batches of any size and order can be compared."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eachgrad import internals
from eachgrad.graph import nodes
from eachgrad.precision import is_half, widened
from eachgrad.privacy.flow.modes import FunctionMode, Modes, OperatorMode
from eachgrad.privacy.flow.operation import operator_of
from eachgrad.privacy.flow.places import Place
from eachgrad.privacy.randomness import without_dropout

NamedArguments = dict[str, Any]

_SUMMING = ("mm", "addmm", "bmm", "baddbmm", "convolution", "sum", "mean")
_FAINT, _SATURATING = 1e-3, 4.0


def _uniform(given: NamedArguments) -> Any:
    low = given.get("from", 0)
    return low + 0.45 * (given.get("to", 1) - low)


def _normal(given: NamedArguments) -> Any:
    return given.get("mean", 0) + 0.5 * given.get("std", 1)


def _integer(given: NamedArguments) -> Any:
    low: Any = given.get("low", given.get("from", 0))
    return (low + (given.get("high", given.get("to")) or 2)) // 2


# A typical value of each distribution. The mean makes dropout the identity.
_TYPICAL: dict[str, Callable[[NamedArguments], Any]] = {
    "bernoulli": lambda given: given["p"] if "p" in given else given["self"],
    "exponential": lambda given: 1 / given["lambd"],
    "poisson": lambda given: given["self"].round(),
    "binomial": lambda given: (given["count"] * given["prob"]).round(),
    "_standard_gamma": lambda given: given["self"],
    "_sample_dirichlet": lambda given: given["self"] / given["self"].sum(-1, keepdim=True),
    "multinomial": lambda given: given["self"].argmax(-1, keepdim=True),
    "randperm": lambda given: torch.arange(given["n"]),
    **dict.fromkeys(["cauchy", "geometric", "log_normal"], lambda given: 1),
    **dict.fromkeys(["rand", "rand_like", "uniform"], _uniform),
    **dict.fromkeys(["randn", "randn_like", "normal"], _normal),
    **dict.fromkeys(["randint", "randint_like", "random"], _integer),
}


@dataclass
class Steadying:
    """Puts constants in place of torch's random draws, which follow a record's place in the batch.

    A single draw keeps the value that it had in the real step, so the same branches are taken.
    """

    draws: Mapping[Place, Tensor]
    here: Callable[[str], Place]
    widens: bool  # Arithmetic is in float32 at least, so that rounding hides less.
    pinned: dict[Place, Any] | None = None  # If given, Python's draws are steadied too.
    pins_numbers: bool = False
    jitter: torch.Generator | None = None  # Sums move by a few roundings.
    rounding: float = 2.0**-23  # The coarsest that was met.
    recomputes: bool = False  # Whether the backward pass may run the code again, as checkpoints do.

    @contextmanager
    def on(self) -> Iterator[None]:
        pinning = [FunctionMode(self._call)] if self.pins_numbers else []
        torch.clear_autocast_cache()
        try:
            with Modes(OperatorMode(self._run), *pinning).switched(True):
                yield
        finally:
            torch.clear_autocast_cache()

    def _run(self, func: Any, args: Any, kwargs: NamedArguments) -> Any:
        if not isinstance(func, internals.OpOverload):
            return func(*args, **kwargs)
        operator = operator_of(func)
        name = operator.name
        self.recomputes |= nodes.is_packing()
        if name == "_to_copy" and self.widens and is_half(kwargs.get("dtype")):
            kwargs = kwargs | {"dtype": torch.float32}
        if self.widens and not (operator.is_view or operator.writes):
            args = [widened(x) if isinstance(x, Tensor) else x for x in args]
        if operator.is_random or "dropout" in operator.defaults:
            return self._draw(func, *without_dropout(operator.argument_names, args, kwargs))
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if name == "lift_fresh" and self.pinned is not None:
            return torch.full_like(result, 0.5 if result.is_floating_point() else 1)
        if is_half(result.dtype) and not operator.is_view and name != "lift_fresh":
            self.rounding = max(self.rounding, torch.finfo(result.dtype).eps)
        if self.jitter is not None and name in _SUMMING and result.is_floating_point():
            steps = torch.randint(-4, 5, result.shape, generator=self.jitter, device="cpu")
            result.add_(result * steps.to(result) * torch.finfo(result.dtype).eps)
        return result

    def _call(self, func: Any, args: Any, kwargs: NamedArguments) -> Any:
        if self.pinned is not None and float in map(type, args):
            first = self.pinned.setdefault(self.here(func.__name__), {})
            args = [first.setdefault(n, x) if type(x) is float else x for n, x in enumerate(args)]
        return func(*args, **kwargs)

    def _draw(self, func: Any, args: Any, kwargs: NamedArguments) -> Any:
        operator = operator_of(func)
        name, given = operator.name, operator.bound(args, kwargs)
        if name == "native_dropout":
            return func(args[0], 0.0, *args[2:])
        if name == "rrelu_with_noise":
            return func(*args[:2], *[(given["lower"] + given["upper"]) / 2] * 2, given["training"])
        result = func(*args, **kwargs)
        if name not in _TYPICAL:
            return result
        value = _TYPICAL[name](given)
        if self.draws and (drawn := self.draws.get(self.here(name))) is not None:
            value = (
                drawn.reshape(()).clamp(max=given["high"] - 1) if "high" in given else drawn.sum()
            )
        return result.copy_(value) if isinstance(value, Tensor) else result.fill_(value)


def woken(weight: Tensor, generator: torch.Generator) -> Tensor | None:
    """Ordinary values for a weight that silences a path for now: zero, faint or saturated."""
    if not weight.numel():
        return None
    low, high = map(float, torch.aminmax(weight))
    size = max(-low, high)
    if size < _FAINT:
        values = torch.randn(weight.shape, generator=generator, device="cpu")
        scaled: Tensor = values * 0.5 * (len(weight) / weight.numel() if weight.ndim else 1) ** 0.5
        return scaled
    return weight / size if size > _SATURATING and weight.ndim < 2 else None
