"""Every case of every kernel, in every dtype, compiles for an A100 and an H100."""

import pytest

from tests.device.cases import CASES, FULL_SIZE
from tests.device.test_compilation import compiled


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_every_case_compiles(capability, dtype):
    cases = [f"{name}:{dtype}" for name in CASES | FULL_SIZE]
    assert {launch["case"] for launch in compiled(capability, cases)} == set(cases)
