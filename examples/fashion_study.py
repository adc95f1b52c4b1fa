"""Compare private training methods on Fashion-MNIST: tune each, then score three seeds.

Every run is added to a file of JSON lines, and none is run twice, so a stopped study goes on.
"""

import argparse
import json
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import fashion_data
from fashion_recipe import Recipe, accuracy, datasets_for
from torch.utils.data import TensorDataset

import eachgrad as eg
from eachgrad.files import replacing

TUNING_SEED = 0
VALIDATION_SHARE = 0.25
LADDERS = {
    "rate": [2.0**power for power in range(-8, 12)],
    "batch_size": [128, 256, 512, 1024, 2048, 4096, 8192],
    "damping": [0.01, 0.1, 1.0, 10.0],
    "sparsity": [0.1, 0.3, 0.5, 0.7, 0.9],
    "clip_quantile": [0.1, 0.3, 0.5, 0.7, 0.9],
}


@dataclass(frozen=True)
class Row:
    title: str
    starts: dict[float, Recipe]  # For each ε, where its search begins.
    tuned: tuple[str, ...] = ("rate",)
    scale: float = 0.25  # The share of the training set that a tuning run trains on.
    seeds: tuple[int, ...] = (1, 2, 3)


def starts(recipe: Recipe, *rates: float) -> dict[float, Recipe]:
    return {
        epsilon: replace(recipe, rate=rate) for epsilon, rate in zip((1, 3), rates, strict=False)
    }


TEN = Recipe("small", epochs=10, decay=True)
TWO = replace(TEN, epochs=2, batch_size=512)
FINE = Recipe("fine", decay=True, whiten=True, damping=1.0)
ROWS = {
    "plain": Row("DP-SGD", starts(TEN, 16, 32)),
    "sparse": Row("Sparsified", starts(replace(TEN, sparsity=0.3), 8, 32), ("rate", "sparsity")),
    "sparse-no-momentum": Row(
        "Sparsified, no momentum",
        starts(replace(TEN, sparsity=0.3, momentum=0), 64, 128),
        ("rate", "sparsity"),
    ),
    "adaptive": Row(
        "Adaptive clipping",
        {1: replace(TEN, clip_quantile=0.5, rate=1), 3: replace(TEN, clip_quantile=0.7, rate=1)},
        ("rate", "clip_quantile"),
    ),
    "whitened": Row("Whitened", starts(replace(TEN, whiten=True), 8, 16), ("rate", "damping")),
    "short": Row("DP-SGD", starts(TWO, 4, 8), ("rate", "batch_size"), 0.75),
    "banded": Row(
        "Banded noise", starts(replace(TWO, bands="auto"), 4, 8), ("rate", "batch_size"), 0.75
    ),
    "cnn": Row(
        "Fine CNN, whitened",
        {1: replace(FINE, epochs=20, rate=8), 3: replace(FINE, epochs=30, rate=16)},
        tuned=(),
        seeds=(1,),
    ),
    "scattering": Row("Linear, on scattering", {3: Recipe("scattering", 40, 8192, 16, decay=True)}),
}


class Study:
    def __init__(self, data: Path, results: Path) -> None:
        self.data, self.results = data, results
        self.lines = results.read_text().splitlines() if results.exists() else []

    def score(self, recipe: Recipe, epsilon: float, seed: int, scale: float = 1) -> dict:
        """The run's line in the results. Only a run at full scale is scored on the test set."""
        key = {"epsilon": epsilon, "seed": seed, "scale": scale}
        for entry in map(json.loads, self.lines):
            if key.items() <= entry.items() and Recipe(**entry["recipe"]) == recipe:
                return entry
        entry = {"recipe": asdict(recipe), **key, **self.run(recipe, epsilon, seed, scale)}
        self.lines.append(json.dumps(entry))
        with replacing(self.results) as draft:
            draft.write_text("\n".join(self.lines) + "\n")
        print(self.lines[-1], flush=True)
        return entry

    def run(self, recipe: Recipe, epsilon: float, seed: int, scale: float) -> dict:
        train, held_out = datasets_for(recipe.model, self.data)
        start = time.process_time()
        model, trainer = recipe.trainer(train, seed, epsilon=epsilon)
        noise, bands = trainer.noise_multiplier, trainer.bands
        if scale < 1:
            # The same steps, sample rate and noise in the mean gradient, from fewer records.
            held_out = TensorDataset(*train[-round(VALIDATION_SHARE * len(train)) :])
            part = TensorDataset(*train[: round(scale * len(train))])
            smaller = replace(recipe, batch_size=round(scale * recipe.batch_size), bands=bands)
            model, trainer = smaller.trainer(part, seed, noise_multiplier=scale * noise)
        trainer.fit(progress=False)
        return {
            "noise_multiplier": noise,
            "bands": bands,
            "validation" if scale < 1 else "test": accuracy(model, held_out),
            "cpu_seconds": round(time.process_time() - start, 1),
        }

    def tune(self, row: Row, epsilon: float) -> Recipe:
        """Climb until no setting is better one rung up or down."""

        def validation(recipe: Recipe) -> float:
            return self.score(recipe, epsilon, TUNING_SEED, row.scale)["validation"]

        best, last = row.starts[epsilon], None
        while best != last:
            last = best
            for name in row.tuned:
                best = max(best, *neighbours(best, name), key=validation)
        return best

    def table_line(self, row: Row, epsilon: float) -> str:
        recipe = self.tune(row, epsilon)
        runs = [self.score(recipe, epsilon, seed) for seed in row.seeds]
        scores = [100 * run["test"] for run in runs]
        cells = (
            row.title,
            f"{recipe.epochs:g}",
            f"{epsilon:g}",
            f"{statistics.mean(scores):.2f}",
            ", ".join(f"{score:.2f}" for score in scores),
            ", ".join(f"{name} {getattr(recipe, name):g}" for name in row.tuned or ["rate"]),
            f"{statistics.median(run['cpu_seconds'] for run in runs):.0f} s",
        )
        return f"| {' | '.join(cells)} |"


def neighbours(recipe: Recipe, name: str) -> Iterator[Recipe]:
    ladder = LADDERS[name]
    rung = ladder.index(getattr(recipe, name))
    return (replace(recipe, **{name: x}) for at, x in enumerate(ladder) if abs(at - rung) == 1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--data", type=Path, default=fashion_data.DEBIAN_FOLDER, help="IDX folder")
    parser.add_argument("--results", type=Path, default="outputs/fashion.jsonl", help="the runs")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="what to run")
    arguments = parser.parse_args()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    study = Study(arguments.data, arguments.results)
    rows = [ROWS[name] for name in arguments.rows]
    lines = [study.table_line(row, epsilon) for row in rows for epsilon in row.starts]
    print("| Method | Epochs | ε | Test accuracy, % | Each seed | Settings | CPU time |")
    print("| --- " * 7 + "|", *lines, sep="\n")


if __name__ == "__main__":
    try:
        main()
    except (eg.EachgradError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
