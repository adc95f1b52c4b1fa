"""Export to ONNX and TensorRT, with each GroupNorm in the form that its runtime needs."""

from eachgrad.extras import needs_extra

with needs_extra("export"):
    from eachgrad.export.conversion import convert, inspect
    from eachgrad.export.engines import to_tensorrt
    from eachgrad.export.exporting import to_onnx
    from eachgrad.export.report import Comparison, Layer, Port, Report
    from eachgrad.export.runner import TensorRTRunner

__all__ = [
    "Comparison",
    "Layer",
    "Port",
    "Report",
    "TensorRTRunner",
    "convert",
    "inspect",
    "to_onnx",
    "to_tensorrt",
]
