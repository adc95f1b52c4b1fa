"""The tuned kernels' rounding errors, and the time that their first use takes."""

import os
import subprocess
import sys
import tempfile
import time

import torch
from torch.nn import functional as F

import eachgrad as eg
from benchmarks import private_steps, workloads
from eachgrad.kernels import convolution
from eachgrad.kernels.geometry import Geometry


def error(found, exact):
    return f"{float((found - exact).norm() / exact.norm()):.0e}"


def winograd_errors():
    x, g = torch.randn(2, 4, 64, 32, 32)
    weight = torch.randn(64, 64, 3, 3)
    geometry = Geometry.of(weight.shape, [1], [1], [1], 1)
    weight_grads = [
        convolution.weight_grads(*xg, geometry) for xg in [(x, g), (x.double(), g.double())]
    ]
    input_grads = convolution.tuned_input_grads(x, g, weight, geometry)
    exact = F.conv_transpose2d(g.double(), weight.double(), padding=1)
    print(f"  Winograd weight gradients  {error(*weight_grads)}")
    print(f"  Winograd input gradients   {error(input_grads, exact)}")


def group_norm_errors():
    x = torch.randn(4, 64, 32, 32).add(1000).contiguous(memory_format=torch.channels_last)
    exact = F.group_norm(x.double(), 32)
    for label, tuned in [("tuned kernels", True), ("stock kernels", False)]:
        with eg.tuned_kernels(tuned):
            found = eg.nn.functional.group_norm(x, 32)
        print(f"  GroupNorm at mean 1,000, {label}  {error(found, exact)}")
    print(f"  PyTorch's channels-last GroupNorm there  {error(F.group_norm(x, 32), exact)}")


def unet_step():
    return private_steps.built(private_steps.trainer, workloads.unet())


def group_norm():
    layer = eg.nn.GroupNorm(32, 64, activation="silu")
    return lambda: layer(torch.randn(4, 64, 32, 32)).sum().backward()


def first_use(name):
    """In a new process each time, so that only the cache on disk carries over."""
    command = [sys.executable, "-m", __spec__.name, name]
    with tempfile.TemporaryDirectory() as cache:
        options = {"env": {**os.environ, "NUMBA_CACHE_DIR": cache}, "capture_output": True}
        runs = [subprocess.run(command, text=True, check=True, **options) for _ in range(2)]
    cold, cached = (float(run.stdout) for run in runs)
    kernels = runs[0].stderr.count("compiling the kernel")
    print(f"  {name:12}{cold:5.1f} s, compiling {kernels}; {cached:.1f} s from the cache")


FIRST_USES = {build.__name__: build for build in (unet_step, group_norm)}

if __name__ == "__main__":
    torch.manual_seed(0)
    if len(sys.argv) > 1:
        call, start = FIRST_USES[sys.argv[1]](), time.perf_counter()
        call()
        print(time.perf_counter() - start)
    else:
        print("The error's norm in float32, over the exact result's, on normal data")
        winograd_errors()
        group_norm_errors()
        print("The first call in a process")
        for name in FIRST_USES:
            first_use(name)
