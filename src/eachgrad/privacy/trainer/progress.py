"""The progress bar of ``fit``. It shows only what is public: steps, ε and the private log."""

import time
from collections.abc import Callable, Mapping

from tqdm.auto import tqdm

from eachgrad.privacy.accounting import rounded_up

_ACCOUNTING_SHARE = 0.02  # Of the time, at most: the accountant can cost more than a step.
_DECAY = 0.9  # One step's entry is noisy, so the bar shows running means.


def run_with_bar(
    step: Callable[[], bool],
    done: Callable[[], int],
    total: int,
    epsilon: Callable[[], float],
    entry: Callable[[], Mapping[str, float]],
) -> None:
    """Call ``step`` until it takes none, and show ``done()`` out of ``total``."""
    due, spent, means = 0.0, "", dict[str, float]()
    with tqdm(total=total, initial=done(), unit="step", desc="private training") as bar:

        def show(accounts: bool) -> None:
            nonlocal spent
            spent = f"ε={rounded_up(epsilon())} at step {done()}" if accounts else spent
            parts = [f"{name}={value:.3g}" for name, value in means.items()]
            bar.set_postfix_str(", ".join([*parts, spent]), refresh=False)

        while step():
            for name, value in entry().items():
                if name != "step":
                    means[name] = _DECAY * means.get(name, value) + (1 - _DECAY) * value
            start, before = time.monotonic(), time.thread_time()
            show(accounts=start >= due)
            if start >= due:
                due = start + max(1.0, (time.thread_time() - before) / _ACCOUNTING_SHARE)
            bar.update(done() - bar.n)
        show(accounts=True)
