import gc
import logging
import math
import os
import random
import runpy
import sys
import zlib
from collections import defaultdict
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


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, help="run this share of each folder's tests")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """A checksum of their names picks the sample, so it is the same on every run and worker."""
    folders, kept = defaultdict(list), set()
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        folders[item.path.parent].append(item)
    for folder in folders.values():
        kept.update(folder[: math.ceil(len(folder) / config.getoption("one_in"))])
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that stay. The garbage collector need not search them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_logfinish():
    """Nor need it search what a test leaves in caches."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_trace_log(monkeypatch):
    """pytest listens to loggers that do not propagate, and a listener makes torch trace slowly."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)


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
def without_comparisons(monkeypatch):
    """They run eagerly, take most of a tiny step's time, and have tests of their own."""
    policy = "eachgrad.privacy.checks.policy.Policy"
    monkeypatch.setattr(f"{policy}.compare_if_due", lambda *_: True)
    monkeypatch.setattr(f"{policy}.begin_step", lambda _: None)


@pytest.fixture
def said(caplog):
    """A function that gives what the user has been told of compiling."""
    caplog.set_level(logging.WARNING, "eachgrad")
    return lambda: [line for line in caplog.messages if "private step" in line]
