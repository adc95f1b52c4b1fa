import pytest

from eachgrad.nn import _tuned_group_norm


@pytest.fixture(autouse=True)
def tuned_at_every_size(monkeypatch):
    monkeypatch.setattr(_tuned_group_norm, "FEWEST_VALUES", 1)
