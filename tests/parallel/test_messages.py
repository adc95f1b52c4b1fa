"""What is handed to the backend must suit NCCL: its dtypes, and the model's own device."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import eachgrad as eg
from eachgrad.parallel.dtensor import gathered
from tests.parallel.test_trainer import WAYS, small_model, spread, trainer_for

pytestmark = pytest.mark.ranks(2)

# The types in ncclDataType_t, and bool, which torch sends as bytes.
NCCL = {torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool}
NCCL |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


class Messages(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if func.namespace in ("c10d", "_c10d_functional", "_dtensor"):
            for tensor in (x for x in tree_leaves(args) if isinstance(x, torch.Tensor)):
                assert tensor.is_cpu, f"{func} was given a tensor on the current device"
                self.dtypes.add(tensor.dtype)
        return func(*args, **(kwargs or {}))


class Current(str):
    """A mesh's type of device."""


class OtherDeviceIsCurrent(TorchFunctionMode):
    """A type without an index names the current device. Here that is not the model's, but meta."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if any(isinstance(x, Current) for x in (*args, *(kwargs or {}).values())):
            args, kwargs = tree_map_only(Current, lambda _: "meta", (args, kwargs))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("way", WAYS)
def test_a_private_run_sends_only_from_the_models_device(mesh, way, tmp_path):
    model, messages = small_model(), Messages()
    model.register_buffer("counts", torch.arange(3, dtype=torch.int16))
    torch.manual_seed(mesh.get_rank())  # So that the ranks must pass their random state on.
    current = mock.patch.object(DeviceMesh, "device_type", Current("cpu"))
    with current, OtherDeviceIsCurrent(), messages:
        model = spread(model, mesh, way)
        trainer = trainer_for(model, torch.ones(24, 5, 9).double(), steps=1)
        trainer.step()
        trainer.save(tmp_path / "run.pt")
        trainer.load(tmp_path / "run.pt")
        model(torch.ones(1, 5, 9).double())
    assert {torch.uint8, torch.int64, torch.float64} <= messages.dtypes <= NCCL


class Scan(nn.Module):
    """Works on a scanner's int16 values, across the ranks' edges."""

    def forward(self, x):
        return x.flip(2).roll(1, 2), x.amax(2), x.sum(2, dtype=x.dtype), x.cumsum(2, dtype=x.dtype)


@pytest.mark.filterwarnings("ignore")
def test_int16_values_arrive_though_nccl_has_no_such_type(mesh):
    x = torch.randint(-30000, 30000, (2, 1, 6, 3), dtype=torch.int16)
    sharded = DTensor.from_local(x.chunk(2, 3)[0].contiguous(), mesh, [Shard(2)])
    with Messages() as messages:
        found = [gathered(y) for y in eg.parallel.shard(Scan(), mesh, "height")(x)]
        least = gathered(eg.parallel.reduce(sharded, 2, "min"))
    assert all(map(torch.equal, found, Scan()(x)))
    assert torch.equal(least, x.chunk(2, 3)[0].amin(2))
    assert {torch.uint8} <= messages.dtypes <= NCCL
