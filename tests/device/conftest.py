"""These tests run on a GPU if there is one.

Otherwise they are a rehearsal: CPU tensors take a GPU's routes, and Triton's interpreter runs the
kernels.
"""

import logging

import pytest
import torch

from eachgrad.kernels import devices


@pytest.fixture
def device(monkeypatch, caplog):
    """The test also fails if a kernel gave way because it was wrong or did not compile."""
    pytest.importorskip("triton")
    from tests.device.interpreter import interpreting

    # At these sizes, launching would decide the timing, and the tests would see only twins.
    monkeypatch.setattr("eachgrad.kernels.cuda.proof.seconds", lambda *_: 0.0)
    if torch.cuda.is_available():
        yield "cuda"
    else:
        monkeypatch.setitem(devices.KINDS, "cpu", devices.DeviceKind.CUDA)
        with interpreting():
            yield "cpu"
    records = caplog.get_records("call")
    warnings = [r.getMessage() for r in records if r.levelno >= logging.WARNING]
    assert not [message for message in warnings if "stock kernel" in message]
