import pytest

from tests.privacy.helpers import torch_is_as_it_was


@pytest.fixture(autouse=True)
def no_mode_is_left_on():
    yield
    assert torch_is_as_it_was()
