"""Compiles kernels for a GPU that need not be there: `python -m tests.device.compiler 90 ...`.

Each further argument is "case:dtype". It prints what each launch became, as a line of JSON.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from eachgrad.kernels.cuda import noise
from tests.device.cases import CASES, FULL_SIZE

INSTRUCTIONS = {
    "tensor_cores": r"wgmma\.mma|mma\.sync",
    "asynchronous_loads": r"cp\.async\.c[ag]",
    "vector_loads": r"ld\.global[.\w]*\.v[24]",
}


def compile_only(capability):
    target, run = GPUTarget("cuda", capability, 32), JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
        )
    )

    def build(kernel, *arguments, grid, warmup, **options):
        built = run(kernel, *arguments, grid=grid, warmup=True, **options)
        facts = {key: len(re.findall(text, built.asm["ptx"])) for key, text in INSTRUCTIONS.items()}
        facts |= {"shared": built.metadata.shared, "binary": len(built.asm["cubin"])}
        print(json.dumps({"case": build.case, "kernel": kernel_name(kernel), **facts}), flush=True)

    JITFunction.run = build
    return build


def kernel_name(kernel):
    return f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"


def main(capability, *cases):
    build = compile_only(int(capability))
    for build.case in cases:
        name, dtype = build.case.split(":")
        if name == "noise":
            noise.add_noise.tuned([torch.empty(9)], [None], bytes(32), 1.0, 1.0)
            noise.fill_masks.tuned([torch.empty(9, dtype=torch.bool)], bytes(32), 1)
        else:
            call = (CASES | FULL_SIZE)[name](getattr(torch, dtype))
            call.kernel.tuned(*call.arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
