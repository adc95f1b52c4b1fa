"""DTensor's own Functions, which move a tensor between ranks and keep its dimensions."""

from eachgrad.graph.derive import NodeStep, Verdict, derives

DTENSOR_NODES = (
    "RedistributeBackward",
    "NestedRedistributeBackward",
    "_ToTorchTensorBackward",
    "_FromTorchTensorBackward",
)


@derives(*DTENSOR_NODES)
def in_place(step: NodeStep) -> Verdict:
    """Where the samples themselves are sharded, the lengths differ and this gives no answer."""
    return step.to(step.dim)
