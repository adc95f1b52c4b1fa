import sys

import pytest

from tests.privacy.conftest import no_mode_is_left_on  # noqa: F401


@pytest.fixture(autouse=True)
def fresh_accelerator():
    """accelerate keeps the first trainer's precision for the whole process."""
    yield
    if (state := sys.modules.get("accelerate.state")) is not None:
        state.AcceleratorState._reset_state(reset_partial_state=True)
