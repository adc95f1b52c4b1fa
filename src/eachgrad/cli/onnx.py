"""``eachgrad onnx``: convert and inspect ONNX files."""

import argparse
from typing import Any

_TARGETS = """\
targets, and the form that each GroupNorm takes:
  onnx, openvino  one GroupNormalization
  tensorrt        the same; an instance norm for one group or rank 2
  onnxruntime     a centred instance norm, which its CPU provider runs faster and more accurately
Below opset 21 there is no usable GroupNormalization, so an instance norm is written.

example:
  eachgrad onnx convert unet.onnx unet-trt.onnx --target tensorrt"""


def add_commands(commands: Any) -> None:
    about = "convert and inspect the GroupNorm layers of ONNX files"
    actions = commands.add_parser("onnx", help=about, description=about).add_subparsers(
        title="commands", metavar="COMMAND", required=True
    )

    convert = actions.add_parser(
        "convert",
        help="rewrite every GroupNorm for a runtime or an opset",
        description="Find every GroupNorm in an ONNX file, whether PyTorch or Keras wrote it out\n"
        "in steps or it is an old or Microsoft operator, and write it in the target's form.\n"
        "The destination is replaced only once ONNX's checker has passed the result.\n"
        "The model is not run.",
        epilog=_TARGETS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    convert.add_argument("source", help="the ONNX file to read")
    convert.add_argument("destination", help="the ONNX file to write; it may be the source")
    convert.add_argument(
        "--target",
        choices=("onnx", "onnxruntime", "openvino", "tensorrt"),
        default="onnx",
        help="the runtime that will run the file (default: onnx)",
    )
    convert.add_argument(
        "--opset",
        type=int,
        help="17 or later (default: the source's, raised to 21, or to 17 for onnxruntime)",
    )
    convert.add_argument(
        "--external-data",
        action=argparse.BooleanOptionalAction,
        help="keep the weights in DESTINATION.data, or DESTINATION.1.data if that exists "
        "(default: if the source has such a file, or they exceed 1.5 GiB)",
    )
    convert.set_defaults(run=_convert)

    inspect = actions.add_parser(
        "inspect",
        help="list a file's inputs, outputs and GroupNorm layers",
        description="List an ONNX file's inputs and outputs, the forms of its GroupNorm layers, "
        "and any nodes that resemble one but that convert would leave alone. Nothing is written.",
    )
    inspect.add_argument("file", help="the ONNX file to read")
    inspect.add_argument(
        "--layers", action="store_true", help="also list each layer's groups, channels and epsilon"
    )
    inspect.set_defaults(run=_inspect)


def _convert(arguments: argparse.Namespace) -> None:
    from eachgrad.export import convert

    report = convert(
        arguments.source,
        arguments.destination,
        target=arguments.target,
        opset=arguments.opset,
        external_data=arguments.external_data,
    )
    print(report)


def _inspect(arguments: argparse.Namespace) -> None:
    from eachgrad.export import inspect

    report = inspect(arguments.file)
    print(report)
    if arguments.layers and report.layers:
        width = max(len(layer.form) for layer in report.layers)
        print(f"\n  groups  channels  epsilon  {'form':<{width}}  name")
        for layer in report.layers:
            print(
                f"  {layer.groups:>6}  {layer.channels or '?':>8}  {layer.epsilon:>7.2g}  "
                f"{layer.form:<{width}}  {layer.name}"
            )
