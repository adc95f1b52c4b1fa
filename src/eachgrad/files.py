"""Writing files so that a failure or a kill never leaves half of one."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from eachgrad.errors import InvalidArgument


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of ``path`` if the block ends without error.

    The draft has the final name, in a hidden folder beside ``path``, and inherits the permissions
    of the file that it replaces. A link is replaced itself; the file that it leads to is kept.
    """
    target = Path(path)
    with _draft_folder(target) as folder:
        draft = Path(folder, target.name)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        copy_permissions(target, draft)
        draft.replace(target)
    _sync_folder(target.parent)


def check_writable(path: Path) -> None:
    """Raise now what ``replacing`` would otherwise raise after minutes of work."""
    _draft_folder(path).cleanup()


def copy_permissions(old: Path, new: Path) -> None:
    """Keep a private file private. There may be no old file, or no permissions on its disk."""
    with suppress(OSError):
        shutil.copymode(old, new)


def _draft_folder(target: Path) -> tempfile.TemporaryDirectory[str]:
    if not target.parent.is_dir():
        raise InvalidArgument(f"Cannot write {target}: its folder does not exist. Create it first.")
    if target.exists() and not target.is_file():
        kind = "a folder" if target.is_dir() else "a device or a pipe"
        raise InvalidArgument(f"Cannot write {target}: it is {kind}. Give a file name.")
    try:
        # Shortened, so that a name near the longest allowed still fits.
        return tempfile.TemporaryDirectory(prefix=f".{target.name[:32]}.", dir=target.parent)
    except OSError as error:
        advice = "Choose a folder that you can write to"
        raise OSError(error.errno, f"Cannot write {target}: {error.strerror}. {advice}.") from error


def _sync_folder(folder: Path) -> None:
    """Let the new name outlast a power cut, on the systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
