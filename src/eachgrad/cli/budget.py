"""``eachgrad budget``: the ε of a noise level, or the noise for an ε."""

import argparse
import json
import math
import re
import sys
import unicodedata
import warnings
from decimal import Decimal, DecimalException
from typing import Any

from eachgrad.errors import InvalidArgument

# Help is in ASCII, since the output of a pipe on Windows has no Greek letters.
_EXAMPLES = """\
examples:
  eachgrad budget --dataset-size 50000 --batch-size 1000 --epochs 40 --delta 1e-5 \\
      --noise-multiplier 1.54
  eachgrad budget --dataset-size 50,000 --batch-size 1e3 --steps 2000 --delta 1/100000 \\
      --epsilon 3 --json
  eachgrad budget --people 4000 --batch-size 200 --epochs 20 --delta 1e-5 --epsilon 3
  eachgrad budget --dataset-size 25600 --batch-size 100 --epochs 8 --delta 1e-5 --epsilon 8 \\
      --bands auto --parameters 124M"""
_GROUPS = re.compile(r"[1-9]\d{0,2}([,. '’_])(?:\d{2,3}\1)*\d{3}((?!\1)[.,]\d*)?")  # noqa: RUF001
_POWER = re.compile(r"(?:(?<=\d) ?[x×*] ?|^)10 ?(?:\^|\*\*) ?\(?([-+]?\d+)\)?$")
_SUFFIXES = {"k": 10**3, "K": 10**3, "M": 10**6}


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "budget",
        help="give epsilon for a noise level, or the noise for an epsilon",
        description="Plan a DP-SGD run with Poisson sampling, exactly as PrivateTrainer would.\n"
        "Print its epsilon (rounded up), delta, noise multiplier, sample rate and steps.\n"
        "The guarantee is (epsilon, delta) for adding or removing one record, or one person.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    size = parser.add_mutually_exclusive_group(required=True)
    size.add_argument("--dataset-size", type=_whole, metavar="N", help="number of records")
    size.add_argument(
        "--people",
        type=_whole,
        metavar="N",
        help="number of people, for a run with user_ids; their items do not change epsilon",
    )
    parser.add_argument(
        "--batch-size",
        type=_whole,
        required=True,
        metavar="N",
        help="expected records, or people, per step",
    )
    parser.add_argument(
        "--delta",
        type=_real,
        required=True,
        help="the guarantee's delta; keep it well below 1 / (records or people)",
    )
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--epochs", type=_real, help="expected passes over the data")
    length.add_argument("--steps", type=_whole, help="number of updates, in place of --epochs")
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument(
        "--noise-multiplier",
        type=_real,
        metavar="SIGMA",
        help="find the epsilon of this noise: its standard deviation over the clipping bound",
    )
    given.add_argument("--epsilon", type=_real, help="find the least noise within this epsilon")
    parser.add_argument(
        "--bands",
        type=lambda text: "auto" if text.strip().lower() == "auto" else _whole(text),
        metavar="N",
        help="plan correlated noise, and give its error and memory; 'auto' finds how many bands "
        "help most, and needs --epsilon",
    )
    parser.add_argument(
        "--parameters",
        type=_whole,
        metavar="N",
        help="number of trained parameters, to give the bands' memory in bytes",
    )
    parser.add_argument(
        "--json", action="store_true", help="print JSON; epsilon is in full, or null if infinite"
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    # Here, so that the other commands work without the privacy extra.
    from eachgrad import arguments as checks
    from eachgrad.privacy.accounting import rounded_up
    from eachgrad.privacy.mechanism.budget import Budget

    if arguments.parameters is not None and arguments.bands is None:
        raise InvalidArgument("--parameters gives the memory of bands. Add --bands auto.")
    counts_people = arguments.people is not None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        budget = Budget.create(
            dataset_size=arguments.people if counts_people else arguments.dataset_size,
            unit="people" if counts_people else "records",
            batch_size=arguments.batch_size,
            delta=arguments.delta,
            epochs=arguments.epochs,
            steps=arguments.steps,
            epsilon=arguments.epsilon,
            noise_multiplier=arguments.noise_multiplier,
            bands=1 if arguments.bands is None else arguments.bands,
        )
    for warning in caught:
        print(f"eachgrad: warning: {warning.message}", file=sys.stderr)
    epsilon = budget.epsilon()
    facts: dict[str, object] = {
        "epsilon": epsilon if math.isfinite(epsilon) else None,
        "delta": budget.delta,
        "noise_multiplier": budget.noise_multiplier,
        "sample_rate": budget.sample_rate,
        "steps": budget.steps,
    }
    if counts_people:
        facts["protects"] = "one person"
    shown = {"epsilon": rounded_up(epsilon)}
    if arguments.bands is not None:
        error, each = budget.relative_error(), 4 * (budget.bands - 1)  # Past noise, in float32.
        facts |= {"bands": budget.bands, "relative_error": error, "bytes_per_weight": each}
        shown["relative_error"] = f"{error:.2f} of that with one band, at this epsilon"
        if arguments.parameters is not None:
            size = each * checks.count("--parameters", arguments.parameters)
            facts["memory"], shown["memory"] = size, f"{size / 1e6:,.1f} MB"
    if arguments.json:
        print(json.dumps(facts))
        return
    for name, value in (facts | shown).items():
        print(f"{name.replace('_', ' '):<18}{value}")


def _whole(text: str) -> int:
    value = _quotient(text, is_whole=True)
    if not (math.isfinite(value) and value == value.to_integral_value()):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a whole number. Write one, such as 60000."
        )
    return int(value)


def _real(text: str) -> float:
    return float(_quotient(text, is_whole=False))


def _quotient(text: str, is_whole: bool) -> Decimal:
    """A number as people type it: 60,000, 6e4, 60k, 1/60000, 10^-5 or 0,5."""
    raised = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^\g<0>", text)
    above, slash, below = unicodedata.normalize("NFKC", raised).replace("−", "-").partition("/")
    try:
        # What a fraction divides by is a count, such as the dataset's size.
        return _number(above, is_whole) / (_number(below, is_whole=True) if slash else 1)
    except DecimalException:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number. Write it as in 60000, 60,000, 6e4, 0.5 or 1/60000."
        ) from None


def _number(text: str, is_whole: bool) -> Decimal:
    text = _POWER.sub(lambda power: f"{'' if power.start() else 1}e{power[1]}", text.strip())
    if text[-1:] in _SUFFIXES:
        return _number(text[:-1], is_whole=False) * _SUFFIXES[text[-1]]
    if (grouped := _GROUPS.fullmatch(text)) is not None:
        mark, digits = grouped[1], text.replace(grouped[1], "").replace(",", ".")
        if grouped[2] or text.count(mark) > 1 or mark not in ",." or (is_whole and mark == ","):
            return Decimal(digits)
        if is_whole or mark == ",":
            raise argparse.ArgumentTypeError(
                f"{text!r} could mean {digits} or {float(text.replace(',', '.')):g}. Write one of "
                "those."
            )
    if is_whole and "," in text:  # A digit is missing or extra, since a count has no fraction.
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number. Check its commas.")
    return Decimal(text.replace(",", "."))
