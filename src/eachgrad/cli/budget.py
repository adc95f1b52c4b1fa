"""``eachgrad budget``: the ε of a noise level, or the noise for an ε."""

import argparse
import json
import math
import sys
import warnings
from typing import Any

# Help is in ASCII, since the output of a pipe on Windows has no Greek letters.
_EXAMPLES = """\
examples:
  eachgrad budget --dataset-size 50000 --batch-size 1000 --epochs 40 --delta 1e-5 \\
      --noise-multiplier 1.54
  eachgrad budget --dataset-size 50000 --batch-size 1000 --steps 2000 --delta 1e-5 \\
      --epsilon 3 --json"""


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "budget",
        help="give epsilon for a noise level, or the noise for an epsilon",
        description="Plan a DP-SGD run with Poisson sampling, exactly as PrivateTrainer would.\n"
        "Print its epsilon (rounded up), delta, noise multiplier, sample rate and steps.\n"
        "The guarantee is (epsilon, delta) for adding or removing one record.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--dataset-size", type=int, required=True, metavar="N", help="number of records"
    )
    parser.add_argument(
        "--batch-size", type=int, required=True, metavar="N", help="expected records per step"
    )
    parser.add_argument(
        "--delta",
        type=float,
        required=True,
        help="the guarantee's delta; keep it well below 1 / dataset size",
    )
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--epochs", type=float, help="expected passes over the data")
    length.add_argument("--steps", type=int, help="number of updates, in place of --epochs")
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument(
        "--noise-multiplier",
        type=float,
        metavar="SIGMA",
        help="find the epsilon of this noise: its standard deviation over the clipping bound",
    )
    given.add_argument("--epsilon", type=float, help="find the least noise within this epsilon")
    parser.add_argument(
        "--json", action="store_true", help="print JSON; epsilon is in full, or null if infinite"
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    # Here, so that the other commands work without the privacy extra.
    from eachgrad.privacy.budget import Budget
    from eachgrad.privacy.progress import rounded_up

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        budget = Budget.create(
            dataset_size=arguments.dataset_size,
            batch_size=arguments.batch_size,
            delta=arguments.delta,
            epochs=arguments.epochs,
            steps=arguments.steps,
            epsilon=arguments.epsilon,
            noise_multiplier=arguments.noise_multiplier,
        )
    for warning in caught:
        print(f"eachgrad: warning: {warning.message}", file=sys.stderr)
    epsilon = budget.epsilon()
    facts = {
        "epsilon": epsilon if math.isfinite(epsilon) else None,
        "delta": budget.delta,
        "noise_multiplier": budget.noise_multiplier,
        "sample_rate": budget.sample_rate,
        "steps": budget.steps,
    }
    if arguments.json:
        print(json.dumps(facts))
        return
    for name, value in (facts | {"epsilon": rounded_up(epsilon)}).items():
        print(f"{name.replace('_', ' '):<18}{value}")
