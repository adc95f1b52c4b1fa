"""Writing files so that a failure or a kill never leaves half of one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from eachgrad.errors import InvalidArgument


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of ``path`` if the block ends without error.

    The draft has the final name, in a hidden folder beside ``path``.
    """
    target = Path(path)
    if not target.parent.is_dir():
        raise InvalidArgument(f"Cannot write {target}: its folder does not exist. Create it first.")
    if target.is_dir():
        raise InvalidArgument(f"Cannot write {target}: it is a folder. Give a file name.")
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)
