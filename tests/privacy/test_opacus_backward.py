"""A loop that starts its backward pass with ``torch.autograd.backward``."""

import pytest
import torch

from eachgrad import EachgradError, releases
from tests.privacy.helpers import small_case, weights
from tests.privacy.opacus_loop import Loop, expected_sum


def test_it_trains_or_is_refused_where_torch_hides_it():
    loop = Loop()
    before, expected = weights(loop.case.model), expected_sum(small_case())

    def epoch():
        for batch in loop.loader:
            torch.autograd.backward(loop.loss(batch))
            loop.optimizer.step()

    if releases.HIDES_BACKWARD:
        with pytest.raises(EachgradError, match=r"Call loss\.backward"):
            epoch()
        assert torch.equal(weights(loop.case.model), before)
    else:
        epoch()
        torch.testing.assert_close(before - weights(loop.case.model), expected)
