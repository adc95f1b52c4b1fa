import logging
import os
import random
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

# Both runtimes report to their makers as soon as they are imported, and MONAI imports one of them.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino.tools.ovc"] = None  # the converter; openvino loads without it

# MONAI 1.6 decorates a class with this when it is imported, and torch 2.16 has removed it.
vars(torch.jit).setdefault("interface", lambda cls: cls)

EXAMPLES = Path(__file__).parents[1] / "examples"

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


@pytest.fixture(autouse=True)
def repeatable_keys(monkeypatch):
    """Trainers without a seed still get keys of their own, but the same ones in every test run."""
    entropy = SimpleNamespace(**vars(os) | {"urandom": random.Random(0).randbytes})
    for module in ("mechanism.keystream", "processes"):
        monkeypatch.setattr(f"eachgrad.privacy.{module}.os", entropy)


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    """Runs a script of examples/ in an empty folder, and returns what it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def without_inductor(monkeypatch):
    """The traced graph runs as it is."""
    monkeypatch.setattr(
        "eachgrad.privacy.tracing.programs.compiled", lambda module, replays: module.forward
    )


@pytest.fixture
def said(caplog):
    """A function that gives what the user has been told of compiling."""
    caplog.set_level(logging.WARNING, "eachgrad")
    return lambda: [line for line in caplog.messages if "private step" in line]
