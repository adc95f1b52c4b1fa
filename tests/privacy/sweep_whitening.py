"""Whitening on every model of the zoo."""

import pytest

from tests.privacy.test_whitening import assert_exact
from tests.zoo import CASES


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("block", "sparsity"), [(512, 0.0), (3, 0.5)])
def test_any_model_gets_the_clipped_sum_of_its_whitened_gradients(name, block, sparsity):
    assert_exact(CASES[name](), block, sparsity=sparsity)
