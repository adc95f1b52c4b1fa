"""Peak memory, counted from the allocator's own events."""

import gc
import itertools
import os
from collections.abc import Callable

from torch.profiler import ProfilerActivity, profile

from eachgrad.kernels.cpu.threads import release_scratch

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each start and stop


def peak_bytes(run: Callable[[], object]) -> int:
    """The most that `run` holds at once of what it allocates through PyTorch.

    That is activations, gradients and every kernel's working memory, but not weights or data.
    """
    return max(_bytes_in_use(run))


def held_bytes(run: Callable[[], object]) -> int:
    """What `run` has allocated and its result still holds, such as a forward pass's activations."""
    results = []
    return _bytes_in_use(lambda: (results.append(run()), release_scratch()))[-1]


def _bytes_in_use(run: Callable[[], object]) -> list[int]:
    release_scratch()
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return list(itertools.accumulate(event.nbytes() for event in events))
