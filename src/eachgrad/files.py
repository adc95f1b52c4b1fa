"""Writing files so that a failure or a kill never leaves half of one."""

import errno
import os
import platform
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from eachgrad.errors import InvalidArgument

_PREFIX, _CONTENTS = ".eachgrad-draft-", "contents"
_STALE_SECONDS = 3600  # On a shared disk, another machine's lock may not show.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of ``path`` if the block ends without error.

    The draft has the final name, in a hidden folder beside ``path``, and inherits the permissions
    of the file that it replaces. A link is replaced itself; the file that it leads to is kept.
    Drafts that killed processes left beside ``path`` are removed first.
    """
    target = Path(path)
    with _explaining_a_full_disk(target), _draft_folder(target) as folder:
        draft = folder / target.name
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        copy_permissions(target, draft)
        draft.replace(target)
    _sync_folder(target.parent)


def check_writable(path: Path) -> None:
    """Raise now what ``replacing`` would otherwise raise after minutes of work."""
    with _draft_folder(path):
        pass


def copy_permissions(old: Path, new: Path) -> None:
    """Keep a private file private. There may be no old file, or no permissions on its disk."""
    with suppress(OSError):
        shutil.copymode(old, new)


@contextmanager
def _draft_folder(target: Path) -> Iterator[Path]:
    """Its lock tells other writers that it is in use, and ends with the process."""
    if not target.parent.is_dir():
        raise InvalidArgument(f"Cannot write {target}: its folder does not exist. Create it first.")
    if target.exists() and not target.is_file():
        kind = "a folder" if target.is_dir() else "a device or a pipe"
        raise InvalidArgument(f"Cannot write {target}: it is {kind}. Give a file name.")
    _remove_abandoned_drafts(target.parent)
    with ExitStack() as stack:
        try:  # Another writer may come to remove the folder just as this one does.
            made = tempfile.TemporaryDirectory(
                prefix=_own_prefix(), dir=target.parent, ignore_cleanup_errors=True
            )
        except OSError as error:
            raise _explained(error, target, "Choose a folder that you can write to") from error
        folder = Path(stack.enter_context(made))
        with suppress(OSError, NotImplementedError):  # Where nobody can lock, nobody removes it.
            stack.enter_context(FileLock(folder / "lock"))
        (folder / _CONTENTS).mkdir()
        yield folder / _CONTENTS


def _own_prefix() -> str:
    return f"{_PREFIX}{zlib.crc32(platform.node().encode()):08x}-"


def _remove_abandoned_drafts(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError, NotImplementedError):  # filelock's Timeout is an OSError.
            contents = folder / _CONTENTS  # It is made once the lock is held.
            last_change = max(path.stat().st_mtime for path in (contents, *contents.iterdir()))
            if folder.name.startswith(_own_prefix()) or time.time() - last_change > _STALE_SECONDS:
                with FileLock(folder / "lock", timeout=0):
                    pass
                shutil.rmtree(folder)


@contextmanager
def _explaining_a_full_disk(target: Path) -> Iterator[None]:
    """A writer that meets one may then fail to close, with an error of its own, as torch's does."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and getattr(cause, "errno", None) not in _NO_ROOM:
            cause = cause.__context__
        if not isinstance(cause, OSError):
            raise
        advice = "Any earlier file is unchanged. Free some space, or choose another disk"
        raise _explained(cause, target, advice) from error


def _explained(error: OSError, target: Path, advice: str) -> OSError:
    return OSError(
        error.errno, f"Cannot write {target}: {os.strerror(error.errno or 0)}. {advice}."
    )


def _sync_folder(folder: Path) -> None:
    """Let the new name outlast a power cut, on the systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
