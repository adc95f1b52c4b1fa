"""``linear`` as one node, which MPS keeps. Other devices break it up into matrix products."""

from eachgrad.graph.derive import SHARED, NodeStep, Verdict, derives


@derives("Linear")
def linear(step: NodeStep) -> Verdict:
    """``[..., in]`` and ``[out, in]`` give ``[..., out]``. A weight ``[in]`` gives ``[...]``."""
    if step.slot == 0:
        return step.to(step.dim) if step.dim < len(step.input_shape) - 1 else SHARED
    if step.slot == 1:
        is_output_feature = len(step.input_shape) == 2 and step.dim == len(step.shape) - 1
        return step.to(0) if is_output_feature else SHARED
    return step.broadcast()
