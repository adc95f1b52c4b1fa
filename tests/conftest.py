import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

# Both runtimes report to their makers as soon as they are imported, and MONAI imports one of them.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino.tools.ovc"] = None  # the converter; openvino loads without it

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)
