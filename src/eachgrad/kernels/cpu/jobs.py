"""Run Python functions that release the GIL, such as a cipher, on PyTorch's threads."""

import ctypes
import itertools
from collections.abc import Callable

from eachgrad.kernels.cpu.threads import run_on_threads

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def run_each(job: Callable[[int], None], count: int, threaded: bool) -> None:
    """Call ``job`` once on each of ``range(count)``, or raise. Jobs start no threads themselves."""
    if not threaded:
        for number in range(count):
            job(number)
        return
    numbers, done = itertools.count(), []
    errors: list[BaseException] = []

    def work(_: int) -> None:
        try:
            for number in numbers:
                if number >= count or errors:
                    return
                job(number)
                done.append(number)
        except BaseException as error:  # ctypes would print it and carry on.
            errors.append(error)

    callback = _Callback(work)
    run_on_threads(ctypes.cast(callback, ctypes.c_void_p).value or 0, 0, count)
    if errors:
        raise errors[0]
    if len(done) != count:  # An interrupt can land outside the try block.
        raise KeyboardInterrupt
