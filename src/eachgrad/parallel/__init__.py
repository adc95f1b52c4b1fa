"""Model parallelism for convolutional models, on `torch.distributed`."""

from eachgrad.parallel import operations  # noqa: F401 (importing registers them)
from eachgrad.parallel.reducing import reduce
from eachgrad.parallel.sharding import shard
from eachgrad.parallel.split_tensor import GatherWarning

__all__ = ["GatherWarning", "reduce", "shard"]
