"""Private training on Fashion-MNIST, by default with the recipe of Tramèr and Boneh (2021)."""

import argparse
import time
from dataclasses import fields
from pathlib import Path

import fashion_data
from fashion_models import MODELS
from fashion_recipe import Recipe, accuracy, datasets_for

import eachgrad as eg

PUBLISHED_NOISE = 2.15


def bands(text: str) -> int | str:
    return text if text == "auto" else int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--data", type=Path, default=fashion_data.DEBIAN_FOLDER, help="IDX folder")
    parser.add_argument("--epsilon", type=float, help=f"in place of noise {PUBLISHED_NOISE}")
    parser.add_argument("--seed", type=int, help="repeat a run; ε needs the seed to stay secret")
    parser.add_argument("--model", choices=MODELS, help="see fashion_models.py")
    parser.add_argument("--epochs", type=float, help="passes over the data")
    parser.add_argument("--batch-size", type=int, help="expected records per step")
    parser.add_argument("--rate", type=float, help="the learning rate")
    parser.add_argument("--momentum", type=float, help="of SGD")
    parser.add_argument("--decay", action="store_true", help="lower the rate linearly to zero")
    parser.add_argument("--sparsity", type=float, help="the last mask's dropped share")
    parser.add_argument("--clip-quantile", type=float, help="adapt the bound to this quantile")
    parser.add_argument("--whiten", action="store_true", help="by synthetic images")
    parser.add_argument("--damping", type=float, help="the more, the milder the whitening")
    parser.add_argument("--bands", type=bands, help="of correlated noise: a number, or auto")
    parser.set_defaults(**vars(Recipe()))
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    recipe = Recipe(**{field.name: getattr(arguments, field.name) for field in fields(Recipe)})
    train, test = datasets_for(recipe.model, arguments.data)
    noise = PUBLISHED_NOISE if arguments.epsilon is None else None
    model, trainer = recipe.trainer(
        train, arguments.seed, epsilon=arguments.epsilon, noise_multiplier=noise
    )
    start, start_cpu = time.perf_counter(), time.process_time()
    trainer.fit()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - start_cpu
    print(f"Test accuracy  {accuracy(model, test):.2%}")
    print(f"Privacy        ε = {trainer.epsilon():.3f} at δ = {trainer.delta:g}, for one image")
    print(f"Noise          {trainer.noise_multiplier} over {trainer.steps} steps")
    print(f"Training       {seconds:.0f} s, with {cpu_seconds:.0f} s of CPU time")


if __name__ == "__main__":
    try:
        main()
    except eg.EachgradError as error:
        raise SystemExit(f"error: {error}") from None
