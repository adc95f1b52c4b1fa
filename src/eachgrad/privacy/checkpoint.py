"""Versioned checkpoint files that hold only tensors and plain data."""

import copy
import io
import os
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, Protocol

import numpy as np
import torch

from eachgrad.errors import EachgradError, InvalidArgument
from eachgrad.files import replacing
from eachgrad.internals import tree_map_only

File = str | os.PathLike[str] | IO[bytes]


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> Any: ...


def plain(state: Any) -> Any:
    """Replace NumPy scalars, such as a schedule's learning rate, which a safe load refuses."""
    return tree_map_only(np.generic, lambda scalar: scalar.item(), state)


def write(file: File, contents: Mapping[str, Any]) -> None:
    """Write only what ``read`` can load. A path is replaced in one move."""
    if isinstance(file, str | os.PathLike):
        with replacing(file) as draft, draft.open("wb+") as opened:
            _write_checked(file, opened, contents)
    else:
        buffer = io.BytesIO()
        _write_checked(file, buffer, contents)
        file.write(buffer.getbuffer())


def _write_checked(file: File, draft: IO[bytes], contents: Mapping[str, Any]) -> None:
    try:
        torch.save(contents, draft)
        draft.seek(0)
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(draft)
    except (pickle.PicklingError, AttributeError) as error:
        unsafe = [str(error)]
    if unsafe:
        raise InvalidArgument(
            f"Cannot save {file}: the state holds objects that cannot be loaded safely "
            f"({', '.join(unsafe)}). Keep only tensors, numbers, text and containers in it."
        )


def read(file: File, map_location: Any = "cpu") -> Any:
    """Load tensors and plain data. Nothing in the file can run code."""
    try:
        _verify_checksums(file)
        return torch.load(file, map_location, weights_only=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError):
        raise
    except Exception as error:  # A damaged archive or pickle can raise nearly anything.
        raise EachgradError(
            f"Cannot load {file}: it is truncated, damaged or not a checkpoint. Use another copy."
        ) from error


def check_format(file: File, contents: Any, kind: str, newest: int) -> None:
    if not isinstance(contents, dict) or contents.get("format") != kind:
        raise EachgradError(f"Cannot load {file}: it was not saved by {kind}. Use one that was.")
    version = contents.get("version")
    if not isinstance(version, int) or version > newest:
        raise EachgradError(
            f"Cannot load {file}: its format version is {version}, and this eachgrad reads up to "
            f"{newest}. Upgrade to a newer eachgrad."
        )


def _verify_checksums(file: File) -> None:
    """torch.load does not, and would take a damaged tensor as it is."""
    start = None if isinstance(file, str | os.PathLike) else file.tell()
    with zipfile.ZipFile(file) as archive:
        if any(entry.CRC for entry in archive.infolist()) and archive.testzip() is not None:
            raise zipfile.BadZipFile("a checksum does not match")
    if not isinstance(file, str | os.PathLike):
        file.seek(start or 0)


@contextmanager
def all_or_nothing(file: File, parts: Mapping[str, Stateful]) -> Iterator[None]:
    """If the block fails to load a part, put every part back as it was."""
    before = {name: copy.deepcopy(part.state_dict()) for name, part in parts.items()}
    try:
        yield
    except BaseException as error:
        for name, part in parts.items():
            part.load_state_dict(before[name])
        if isinstance(error, EachgradError) or not isinstance(error, Exception):
            raise
        raise EachgradError(
            f"Cannot load {file}: it does not fit the {' or '.join(parts)}. Build them as they "
            f"were when it was saved. Nothing has changed. ({type(error).__name__}: {error})"
        ) from error
