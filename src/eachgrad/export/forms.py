"""The targets, and the names of the forms that a GroupNorm takes."""

import onnx

from eachgrad.errors import InvalidArgument

TARGETS = ("onnx", "onnxruntime", "openvino", "tensorrt")
LOWEST_OPSET = 17
PER_CHANNEL_OPSET = 21  # GroupNormalization has had one scale per channel since this opset

STANDARD = "GroupNormalization"
INSTANCE = "instance norm"
CENTRED = "centred instance norm"
# These are read, and never written.
PER_GROUP = "GroupNormalization scaled per group"
MICROSOFT = "com.microsoft.GroupNorm"
MICROSOFT_SKIP = "com.microsoft.SkipGroupNorm"
MOMENTS = "mean and variance"
PYTORCH = "group_norm"


def check_target(target: str, opset: int | None) -> None:
    if target not in TARGETS:
        raise InvalidArgument(f"Unknown target {target!r}. Choose one of {', '.join(TARGETS)}.")
    highest = onnx.defs.onnx_opset_version()
    if opset is not None and not (isinstance(opset, int) and LOWEST_OPSET <= opset <= highest):
        raise InvalidArgument(
            f"Cannot write opset {opset!r}. Choose an integer from {LOWEST_OPSET} to {highest}."
        )
