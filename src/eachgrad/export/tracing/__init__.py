"""From a PyTorch model to an ONNX graph with a marker for each GroupNorm."""
