from collections.abc import Iterable

from torch import Tensor

from eachgrad.gradients.arguments import check_shape

__all__ = ["vector_to_parameter_list"]


def vector_to_parameter_list(vec: Tensor, parameters: Iterable[Tensor]) -> list[Tensor]:
    """Cut a flat vector into tensors of the parameters' shapes."""
    shapes = [parameter.shape for parameter in parameters]
    sizes = [shape.numel() for shape in shapes]
    check_shape("vec", vec, (sum(sizes),), "with the parameters' values end to end")
    return list(map(Tensor.view, vec.detach().split(sizes), shapes))
