"""``eachgrad tensorrt``: build TensorRT engines."""

import argparse
import re
from typing import Any

from eachgrad.errors import InvalidArgument

_EXAMPLE = """\
example:
  eachgrad onnx inspect unet.onnx     # shows the inputs, and which sizes are dynamic
  eachgrad onnx convert unet.onnx unet-trt.onnx --target tensorrt
  eachgrad tensorrt build unet-trt.onnx unet.engine \\
      --shape x=1x1x32x32,8x1x64x64,16x1x256x256"""


def add_commands(commands: Any) -> None:
    about = "build TensorRT engines"
    actions = commands.add_parser("tensorrt", help=about, description=about).add_subparsers(
        title="commands", metavar="COMMAND", required=True
    )
    build = actions.add_parser(
        "build",
        help="build an engine from an ONNX file",
        description="Build a strongly typed engine, in the ONNX file's own precision, for this\n"
        "machine's GPU. It needs an NVIDIA GPU, and TensorRT 10.9 or later\n"
        "(pip install tensorrt-cu12 or tensorrt-cu13, to match torch's CUDA build).",
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    build.add_argument("source", help="the ONNX file to read, written for the target tensorrt")
    build.add_argument("engine", help="the engine file to write")
    build.add_argument(
        "--shape",
        action="append",
        default=[],
        type=_shape,
        metavar="NAME=MIN,OPT,MAX",
        help="an input's minimum, optimal and maximum shapes, or one shape for all three; "
        "a shape is its sizes joined by x; give it once for each dynamic input",
    )
    build.add_argument(
        "--workspace",
        type=_mebibytes,
        metavar="MIB",
        help="the most scratch memory that a layer may use, in MiB (default: all of the GPU's)",
    )
    build.add_argument(
        "--tf32", action="store_true", help="round float32 products to TensorFloat-32, for speed"
    )
    build.set_defaults(run=_build)


def _shape(text: str) -> tuple[str, list[tuple[int, ...]]]:
    name, _, shapes = text.rpartition("=")
    parts = ["".join(part.lower().split()) for part in shapes.split(",")]
    if (
        not name
        or len(parts) not in (1, 3)
        or not all(re.fullmatch(r"\d+(x\d+)*", p) for p in parts)
    ):
        raise argparse.ArgumentTypeError(
            f"cannot read {text!r}: write NAME=MIN,OPT,MAX or NAME=SHAPE, such as x=1x3,4x3,8x3"
        )
    sizes = [tuple(map(int, part.split("x"))) for part in parts]
    return name.strip(), sizes * (3 // len(sizes))


def _mebibytes(text: str) -> int:
    """Return the size in bytes."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(
            f"cannot use {text!r}: give a whole number of MiB, above 0"
        )
    return int(text) * 2**20


def _build(arguments: argparse.Namespace) -> None:
    shapes = dict(arguments.shape)
    if len(shapes) < len(arguments.shape):
        raise InvalidArgument("--shape names one input twice. Give each input once.")
    from eachgrad.export import to_tensorrt

    path = to_tensorrt(
        arguments.source,
        arguments.engine,
        shapes=shapes,
        workspace_bytes=arguments.workspace,
        tf32=arguments.tf32,
    )
    print(f"{path}: {path.stat().st_size / 2**20:.1f} MiB")
