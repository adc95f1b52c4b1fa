"""What the best number of bands gains, on runs whose figures are known."""

import json

import pytest

from eachgrad.cli import main


@pytest.mark.parametrize(
    ("run", "epsilon", "error"),
    [
        ("--dataset-size 25600 --batch-size 100 --epochs 8", 1, 0.79),
        ("--dataset-size 25600 --batch-size 100 --epochs 8", 8, 0.37),
        ("--dataset-size 60000 --batch-size 2048 --epochs 40", 1, 1.00),
        ("--dataset-size 60000 --batch-size 2048 --epochs 40", 3, 0.96),
    ],
)
def test_the_error_of_the_running_sums_over_that_of_dp_sgd(capsys, run, epsilon, error):
    main(f"budget {run} --delta 1e-5 --epsilon {epsilon} --bands auto --json".split())
    assert json.loads(capsys.readouterr().out)["relative_error"] == pytest.approx(error, abs=0.005)
