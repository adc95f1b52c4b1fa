"""Per-sample gradients of a sharded model. `run_sharded` is the engine's topology for one.

Every rank runs the engine's one pass on its own graph of local tensors. All ranks must then make
the same collective calls in the same order, so nothing here may depend on a rank's data or on the
size of its shards.
"""

from eachgrad.parallel.per_sample.backward import run_sharded

__all__ = ["run_sharded"]
