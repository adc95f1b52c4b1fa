"""Where in the user's code an operation ran."""

import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FrameType
from typing import TypeAlias

import torch

from eachgrad import internals

SourceLine: TypeAlias = tuple[str, int]

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[2]
_STANDARD_LIBRARY = Path(linecache.__file__).parent


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


@cache
def is_library(file: str) -> bool:
    """Whether the file is torch's, eachgrad's or Python's own."""
    folders = _LIBRARIES if _is_installed(file) else (*_LIBRARIES, _STANDARD_LIBRARY)
    return any(map(Path(file).is_relative_to, folders))


def frames() -> Iterator[FrameType]:
    """The running frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_line() -> SourceLine:
    """The line that called torch's function, be it the user's or one of torch's own layers."""
    frame = next(frame for frame in frames() if not _only_forwards(frame.f_code.co_filename))
    return frame.f_code.co_filename, frame.f_lineno


@cache
def _only_forwards(file: str) -> bool:
    is_own = Path(file).is_relative_to(_LIBRARIES[1])
    return is_own or (
        is_library(file) and Path(file).name in ("overrides.py", "_tensor.py", "_ops.py")
    )


def user_line() -> tuple[SourceLine, bool]:
    """The innermost line outside the libraries, and whether no layer lies between it and here."""
    frame, is_direct = sys._getframe(1), True
    while frame.f_back is not None and is_library(frame.f_code.co_filename):
        frame, is_direct = frame.f_back, is_direct and frame.f_code is not internals.MODULE_CALL
    return (frame.f_code.co_filename, frame.f_lineno), is_direct


@dataclass(frozen=True)
class Place:
    """An operation, and the line that called it."""

    operation: str
    line: SourceLine
    caller: SourceLine | None = field(
        default=None, compare=False
    )  # The user's, if that is a package's.
    layer: int | None = field(default=None, compare=False)  # The id of the innermost module.

    @classmethod
    def here(cls, operation: str, recorded: SourceLine | None = None) -> "Place":
        """``recorded`` is the line that first made a call which eachgrad is now repeating."""
        lines, layer = [] if recorded is None else [recorded], None
        for frame in frames():
            if frame.f_code is internals.MODULE_CALL and layer is None:
                layer = id(frame.f_locals["self"])
            elif not is_library(frame.f_code.co_filename):
                lines.append((frame.f_code.co_filename, frame.f_lineno))
        first = lines[0] if lines else ("<unknown>", 0)
        own = next((line for line in lines if not _is_installed(line[0])), first)
        return cls(operation, first, None if own == first else own, layer)

    def __str__(self) -> str:
        text = f"{self.operation}, at {quoted(self.line)}"
        return text if self.caller is None else f"{text}, called from {quoted(self.caller)}"


def quoted(line: SourceLine) -> str:
    source = linecache.getline(*line).strip()
    return f"{line[0]}:{line[1]}" + (f" (`{source}`)" if source else "")
