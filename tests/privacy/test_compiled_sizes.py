"""A batch size between recorded ones runs compiled at once, where its calls can be foreseen."""

import pytest
import torch

from tests.privacy.compiling import small, twins

pytestmark = pytest.mark.usefixtures("without_inductor", "without_comparisons")

RECORDED = [4, 20, 6, 8, 10, 4]  # The first is recorded again, once there is code for it.
NEW = [5, 13, 19, 7]


def compiled_passes(sizes, losses, monkeypatch, **options):
    """Take one step on each of these numbers of records."""
    monkeypatch.setattr(
        "eachgrad.privacy.run.Run.draw", lambda run, stream, step=0: torch.arange(sizes[step])
    )
    model, data = small(30, dropout=0.2)
    return twins(model, data, losses, steps=len(sizes), batch_size=10, **options).compiled_passes


def plain(model, x, y):
    return (model(x) - y).square().sum(1)


def by_rows(model, x, y):
    h = model[0](x).view(2 * len(x), 3).tanh().view(len(x), 6)
    return (model[3](h) - y).square().sum(1)


@pytest.mark.parametrize(("losses", "views"), [(plain, 1), (by_rows, 1), (plain, 2)])
def test_a_size_between_recorded_ones_needs_no_eager_pass(losses, views, monkeypatch):
    assert compiled_passes(RECORDED + NEW, losses, monkeypatch, views=views) == len(NEW)


@pytest.mark.parametrize("sizes", [[*RECORDED, 21, 3, 1], [4, 20, 6, 5]])
def test_a_size_beyond_them_or_before_the_proof_runs_eagerly(sizes, monkeypatch):
    assert compiled_passes(sizes, plain, monkeypatch) == 0


def _scaled_by_the_size(model, x, y):
    return plain(model, x, y) / len(x) * len(x)


def _another_way_at_odd_sizes(model, x, y):
    h = model[0](x)
    return (model[3](h.sin() if len(x) % 2 else h.tanh()) - y).square().sum(1)


def _another_number_at_odd_sizes(model, x, y):
    return (model(x).roll(len(x) % 2, 1) - y).square().sum(1)


def _in_chunks(model, x, y):
    h = torch.cat([part.tanh() for part in model[0](x).split(4)])
    return (model[3](h) - y).square().sum(1)


def _in_halves(model, x, y):
    h = torch.cat([part.tanh() for part in model[0](x).chunk(2)])
    return (model[3](h) - y).square().sum(1)


def _through_its_own_pairs(model, x, y):
    h = model(x)
    return (h[:, None] * torch.eye(len(x))[..., None]).flatten(1).square().sum(1)


@pytest.mark.parametrize(
    "losses",
    [
        _scaled_by_the_size,
        _another_way_at_odd_sizes,
        _another_number_at_odd_sizes,
        _in_chunks,
        _in_halves,
        _through_its_own_pairs,
    ],
)
def test_code_that_depends_on_the_size_gives_the_eager_update(losses, monkeypatch, said):
    compiled_passes(RECORDED + NEW + NEW, losses, monkeypatch)
    assert not [line for line in said() if "from now on" in line]
