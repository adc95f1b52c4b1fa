"""Numba's cache on disk, with a checksum. Numba itself would run whatever bytes it found there."""

import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache

_LOG = logging.getLogger("eachgrad")


def compiled(compiler: Any, function: Any, signature: Any, options: Mapping[str, Any]) -> Any:
    """`compiler` is `numba.njit` or `numba.cfunc`. No other function has this one's qualname."""
    try:
        folder, name = Path(FunctionCache(function).cache_path), function.__qualname__
        seal = _seal(folder, name)
        if not seal.exists():
            for path in (*_files(folder, name), *folder.glob(f"{name}.*.seal")):
                path.unlink(missing_ok=True)
        result = compiler(signature, cache=True, **options)(function)
        if not (new_seal := _seal(folder, name)).exists():
            new_seal.touch()
        return result
    except Exception as error:  # a real fault in the kernel comes back below
        _LOG.info("Compiling without Numba's cache, which failed: %s", error)
    return compiler(signature, **options)(function)


def _files(folder: Path, name: str) -> list[Path]:
    return sorted(folder.glob(f"*.{name}-*.nb[ic]"))


def _seal(folder: Path, name: str) -> Path:
    """An empty file, whose name is the checksum of the function's files, vouches for them."""
    digest = hashlib.sha256()
    for path in _files(folder, name):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return folder / f"{name}.{digest.hexdigest()[:32]}.seal"
