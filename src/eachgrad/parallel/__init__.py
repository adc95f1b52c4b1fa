"""Model parallelism for convolutional models, on `torch.distributed`."""

from eachgrad.parallel import _operations  # noqa: F401 (importing registers them)
from eachgrad.parallel._reduce import reduce
from eachgrad.parallel._shard import shard
from eachgrad.parallel._split_tensor import GatherWarning

__all__ = ["GatherWarning", "reduce", "shard"]
