"""``eachgrad budget``: the ε of a noise level, or the noise for an ε."""

import argparse
import json
import math
import sys
import warnings
from typing import Any


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "budget",
        help="give ε for a noise level, or the noise for an ε",
        description="Plan a DP-SGD run with Poisson sampling, exactly as PrivateTrainer would.",
    )
    parser.add_argument("--dataset-size", type=int, required=True, help="number of records")
    parser.add_argument("--batch-size", type=int, required=True, help="expected records per step")
    parser.add_argument("--delta", type=float, required=True, help="well below 1 / dataset size")
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--epochs", type=float, help="expected passes over the data")
    length.add_argument("--steps", type=int, help="number of updates")
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("--noise-multiplier", type=float, help="find the ε of this noise")
    given.add_argument("--epsilon", type=float, help="find the least noise within this ε")
    parser.add_argument("--json", action="store_true", help="print JSON; an infinite ε is null")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    # Here, so that the other commands work without the privacy extra.
    from eachgrad.privacy.plan import Budget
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
    epsilon = budget.epsilon(budget.steps)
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
