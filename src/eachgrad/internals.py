"""The one place that names torch's private parts."""

from torch import Tensor


def local_part(tensor: Tensor) -> Tensor:
    """A DTensor's shard, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)
