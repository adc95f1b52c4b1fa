"""The words of a report. They are ASCII, since a pipe on Windows has no Greek letters.

What a check found on real batches depends on the records, so only the policy is stated.
"""

import math
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from eachgrad.privacy.accounting import rounded_up

CAVEATS = {
    "seed": "A seed was set. Whoever knows or guesses it can remove the noise, so the guarantee "
    "holds only if each run had its own long, random and secret seed.",
    "raw values": "Raw losses and gradient norms were handed to non_private_callback. The "
    "guarantee does not cover them, nor any choice that was based on them.",
    "whitened": "Whitening read batches that were declared public or synthetic. The guarantee "
    "holds only if those did not come from the private data.",
    "unrecorded": "For some steps, the file does not say whether a seed was set, which checks ran, "
    "or whether the training code acted on raw values.",
}
_CLIPPING = {
    "flat": "cut down to a norm of at most {}",
    "per_layer": "cut down layer by layer, to these bounds or this bound in all: {}",
    "automatic": "scaled to a norm just below {}",
    "adaptive": "cut down to a bound that began at {}, and followed a noisy count of those cut",
}
_CHECKS = [
    "Established at every step, before it was released: in each operation that could be followed, "
    "no {one}'s values reached another's loss, and none were written to the model.",
    "Only sampled: that no gradient changes with the batch's size, order or padding, and that "
    "nothing mixes in code that cannot be followed, such as Python's own arithmetic. This was "
    "tested by running some batches whole and in parts.",
]
_NOT_COVERED = [
    "Other uses of the data: tuning, normalising by its statistics, building a vocabulary, "
    "evaluating on it, and any run that this report does not count.",
    "Whatever the starting weights already reveal, and facts that hold of the population.",
    "Raw values that the training code logged or acted on, errors, running time and memory use.",
    "The number of {unit} and the settings above, which are taken as public.",
    "Rounding in floating-point arithmetic. The proof is for real numbers.",
]


def sections(
    epsilons: Mapping[float, float],
    phases: Sequence[Sequence[Any]],
    earlier: int,
    unit: str,
    settings: Mapping[str, Any],
    caveats: Collection[str],
    versions: Mapping[str, str],
) -> dict[str, list[str]]:
    one = "person" if unit == "people" else "record"
    warnings = [text for name, text in CAVEATS.items() if name in caveats]
    if "seed" not in caveats and "unrecorded" not in caveats:
        warnings.insert(0, "No seed was set. The noise's key came from the operating system.")
    found = {
        "Guarantee": list(_guarantee(epsilons, one, earlier)),
        "Unit of privacy": [
            "One person, with all their items, as the ids that were supplied group them."
            if unit == "people"
            else "One record: one item of the dataset. Someone with several is protected less.",
            f"Two datasets are neighbours if one is the other with one {one} added or removed.",
        ],
        "Sampling": list(_sampling(phases, one, unit, settings)),
        "Mechanism": list(_mechanism(phases, one, settings)),
        "Accountant": [
            "Privacy loss distributions from Google's dp-accounting, rounded pessimistically, or "
            "Renyi differential privacy where delta is too small for them. Both are upper bounds."
        ],
        "Checks": [] if "unrecorded" in caveats else [text.format(one=one) for text in _CHECKS],
        "Conditions": warnings,
        "Not covered": [text.format(unit=unit) for text in _NOT_COVERED],
        "Versions": [", ".join(f"{name} {number}" for name, number in sorted(versions.items()))],
    }
    return {title: list(filter(None, lines)) or ["Not recorded."] for title, lines in found.items()}


def page(sections: Mapping[str, list[str]]) -> str:
    """Control characters from a file are spelt out, so that they cannot redraw the page."""
    lines = ["Privacy statement"]
    for title, paragraphs in sections.items():
        lines += ["", title]
        for text in paragraphs:
            escaped = text.encode("unicode_escape").decode()
            lines += textwrap.wrap(
                escaped, 80, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
            )
    return "\n".join(lines)


def _guarantee(epsilons: Mapping[float, float], one: str, earlier: int) -> Iterator[str]:
    if all(map(math.isinf, epsilons.values())):
        yield "None. Some steps had too little noise, so epsilon is infinite."
        return
    yield (
        f"Training was differentially private. Adding or removing one {one} changes the "
        "probability of any outcome by at most a factor of exp(epsilon), plus delta. This covers "
        "the weights at every step, the checkpoints and the private log. All of these hold:"
    )
    for delta, epsilon in epsilons.items():
        yield f"epsilon = {rounded_up(epsilon)} at delta = {delta:g}"
    if earlier:
        yield f"They include {earlier} earlier run{'s' * (earlier > 1)} on the same data."


def _sampling(
    phases: Sequence[Sequence[Any]], one: str, unit: str, settings: Mapping[str, Any]
) -> Iterator[str]:
    bands, rates = settings.get("bands", 1), _span(rate for _, rate, _ in phases)
    count = sum(steps for *_, steps in phases)
    if size := settings.get("len(dataset)", settings.get("the number of people")):
        yield f"The data has {size:,} {unit}. A step takes {settings.get('batch_size')} on average."
    if not count:
        yield "No step has been taken."
    elif sampler := settings.get("sampler"):
        yield (
            f"{sampler} drew the batches. Charged as {count:,} steps of Poisson sampling, with "
            f"probability {rates}."
        )
    elif bands == 1:
        yield (
            f"Steps charged: {count:,}. Each took each {one} independently, with probability "
            f"{rates} (Poisson sampling)."
        )
    else:
        yield (
            f"Rounds of {bands} steps charged: {count:,}. Each {one} was put in one of {bands} "
            "groups at random. A round has a step for each group, which took each of its "
            f"{unit} independently, with probability {rates} (cyclic Poisson sampling)."
        )


def _mechanism(
    phases: Sequence[Sequence[Any]], one: str, settings: Mapping[str, Any]
) -> Iterator[str]:
    clipping = _CLIPPING.get(str(settings.get("clipping")), "cut down to a bound on its norm")
    yield f"Each {one}'s gradient was {clipping.format(settings.get('max_norm'))}."
    if phases:
        noise = _span(noise for noise, *_ in phases)
        yield f"Their sum got Gaussian noise, charged at a deviation of {noise} times the bound."
    if (bands := settings.get("bands", 1)) > 1:
        yield f"The noise was correlated across steps, by a Toeplitz matrix of {bands} bands."
    if settings.get("clipping") == "adaptive" or settings.get("log"):
        losses = ", and a noisy histogram of the losses" if settings.get("log") else ""
        yield f"Each step also released a noisy count of the gradients that were cut{losses}."
        yield "The sum got more noise to pay for that, so the charge covers it."
    if settings.get("whiten"):
        yield "Gradients were first whitened, by statistics of other batches."
    if settings.get("sparsity"):
        yield "Random coordinates were first dropped, by masks that ignore the data."


def _span(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{x:.6g}" for x in ordered[:1] + ordered[-1:]))
