"""Per-sample gradients of a sharded model. Importing this hands such graphs to `run_sharded`.

Every rank runs the engine's one pass on its own graph of local tensors. All ranks must then make
the same collective calls in the same order, so nothing here may depend on a rank's data or on the
size of its shards.
"""

from eachgrad.gradients import api
from eachgrad.parallel._per_sample.backward import run_sharded

api.run_sharded = run_sharded
