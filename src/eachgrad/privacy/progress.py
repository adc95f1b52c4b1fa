"""The progress bar of ``fit``. It shows only what is public: steps and ε."""

import math
import time
from collections.abc import Callable

from tqdm.auto import tqdm

_ACCOUNTING_SHARE = 0.02  # Of the time, at most: the accountant can cost more than a step.


def rounded_up(epsilon: float, decimals: int = 3) -> str:
    """Format ε so that the text is still an upper bound."""
    if math.isinf(epsilon):
        return "inf"
    return f"{math.ceil(round(epsilon * 10**decimals, 6)) / 10**decimals:.{decimals}f}"


def run_with_bar(
    step: Callable[[], bool], done: Callable[[], int], total: int, epsilon: Callable[[], float]
) -> None:
    """Call ``step`` until it takes none, and show ``done()`` out of ``total``."""
    due = 0.0
    with tqdm(total=total, initial=done(), unit="step", desc="private training") as bar:

        def show_epsilon() -> None:
            bar.set_postfix_str(f"ε={rounded_up(epsilon())} at step {done()}", refresh=False)

        while step():
            if (start := time.monotonic()) >= due:
                before = time.thread_time()
                show_epsilon()
                due = start + max(1.0, (time.thread_time() - before) / _ACCOUNTING_SHARE)
            bar.update(done() - bar.n)
        show_epsilon()
