"""Time ratios from interleaved runs, so that a drifting machine slows every contender alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Ratio:
    """A contender's time over the baseline's in the same round: the median and the quartiles."""

    median: float
    low: float
    high: float
    seconds: float  # the contender's own median time

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f}-{self.high:.2f})"


def interleaved(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 9, warmups: int = 2
) -> dict[str, Ratio]:
    """Run every contender once per round. The first one is the baseline."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for index in range(-warmups, rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            if index >= 0:
                times[name].append(time.perf_counter() - start)
    baseline = next(iter(times.values()))
    results = {}
    for name, seconds in times.items():
        ratios = [own / base for own, base in zip(seconds, baseline, strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        results[name] = Ratio(median, low, high, statistics.median(seconds))
    return results
