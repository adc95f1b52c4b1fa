"""Each valid program on Poisson batches as they fall, until every small size has come."""

import pytest

from tests.privacy.test_programs import (
    check_poisson_batches,
    seeded_python_and_numpy,  # noqa: F401
    valid_cases,
)


@pytest.mark.parametrize(("name", "route"), valid_cases())
def test_a_valid_program_takes_every_poisson_batch(name, route):
    check_poisson_batches(name, route)
