"""Every kernel compiles for an A100 and an H100, with or without one."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import eachgrad

pytest.importorskip("triton")

PRODUCTS = [f"{name}:bfloat16" for name in ("layer rounded", "layer masked", "linear sum")]
OTHERS = [
    "noise:float32",
    "layer sum:float32",
    "convolution written unaligned:float32",
    "convolution sum tiny:float16",  # Triton turns each size of one into a constant.
    "gram unaligned:bfloat16",
    "dense norms large:bfloat16",
    "dense sums tiny:float16",
    "channel sums unaligned:float32",
    "layer sums large:bfloat16",
    "group norm tiny:float32",
    "group norm large, channels last:bfloat16",
]
SHARED_MEMORY = 99 * 1024  # The least that a GPU since Ampere gives one program.


def compiled(capability, cases):
    """In a process of its own, since the interpreter leaves its mark on Triton."""
    root, source = Path(__file__).parents[2], Path(eachgrad.__file__).parents[1]
    paths = os.pathsep.join([str(source), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "tests.device.compiler", str(capability), *cases]
    environment = os.environ | {"PYTHONPATH": paths}
    done = subprocess.run(
        command, cwd=root, env=environment, capture_output=True, text=True, timeout=1500
    )
    assert done.returncode == 0, done.stderr
    launches = list(map(json.loads, done.stdout.splitlines()))
    assert all(launch["binary"] and launch["shared"] <= SHARED_MEMORY for launch in launches)
    return launches


def launched_kernels():
    """Those of Triton's functions that no other one calls."""
    from triton.runtime.jit import JITFunction

    from eachgrad.kernels import cuda
    from tests.device.compiler import kernel_name

    modules = [getattr(cuda, name) for name in cuda._MODULES]
    functions = {
        f for module in modules for f in vars(module).values() if isinstance(f, JITFunction)
    }
    bodies = "".join(function.src.partition("(")[2] for function in functions)
    called = set(re.findall(r"(\w+)\(", bodies))
    return {kernel_name(f) for f in functions if f.fn.__name__ not in called}


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_products_use_tensor_cores(capability):
    launches = compiled(capability, PRODUCTS + OTHERS)
    assert {launch["kernel"] for launch in launches} >= launched_kernels()
    assert len(launched_kernels()) >= 14
    for launch in launches:
        if launch["case"] in PRODUCTS:
            assert launch["tensor_cores"]
            assert launch["asynchronous_loads"]
        if launch["kernel"] in ("dense._square", "dense._weigh"):
            assert launch["vector_loads"]
