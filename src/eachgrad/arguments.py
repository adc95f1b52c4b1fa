"""Checks of users' arguments. Those of numbers return them as plain Python numbers."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import TypeGuard

from eachgrad.errors import InvalidArgument


def number(name: str, value: object, expected: str, accepts: Callable[[float], bool]) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not accepts(float(value)):
        raise InvalidArgument(f"{name} must be {expected}, not {value!r}.")
    return float(value)


def positive(name: str, value: object) -> float:
    return number(name, value, "a positive, finite number", lambda x: 0 < x < math.inf)


def not_negative(name: str, value: object) -> float:
    return number(name, value, "a finite number, zero or more", lambda x: 0 <= x < math.inf)


def probability(name: str, value: object) -> float:
    return number(name, value, "a number above 0 and below 1", lambda x: 0 < x < 1)


def sample_rate(value: object) -> float:
    return number("sample_rate", value, "above 0 and at most 1", lambda x: 0 < x <= 1)


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, int | Integral) and not isinstance(value, bool)


def count(name: str, value: object, least: int = 1) -> int:
    if not is_integer(value) or value < least:
        raise InvalidArgument(f"{name} must be an integer, {least} or more, not {value!r}.")
    return int(value)


def one_of(**pair: object) -> None:
    given = [name for name, value in pair.items() if value is not None]
    if len(given) != 1:
        fault = "Both were given" if given else "Neither was given"
        raise InvalidArgument(f"Give exactly one of {' and '.join(pair)}. {fault}.")


def optional_count(name: str, value: object, least: int = 1) -> int | None:
    return None if value is None else count(name, value, least)


def instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise InvalidArgument(f"{name} must be a {kind.__name__}, not a {type(value).__name__}.")


def function(name: str, value: object) -> None:
    if not callable(value):
        raise InvalidArgument(f"{name} must be a function, not a {type(value).__name__}.")


def optional_functions(**values: object) -> None:
    for name, value in values.items():
        if value is not None:
            function(name, value)
