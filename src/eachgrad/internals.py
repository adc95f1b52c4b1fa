"""The one place that names torch's private parts, which any release may change.

Three subjects are large enough for a reader of their own: autograd's nodes (``graph/nodes.py``),
FSDP2's state (``parallel/fsdp/units.py``) and the flags for TF32 (``kernels/full_precision.py``).
What only one feature needs is looked up when it is called, so that its loss breaks no other.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn, overrides
from torch._C import _functorch as functorch
from torch._functorch import pyfunctorch
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import FakeTensor
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.nn.modules.conv import _ConvNd as ConvBase
from torch.nn.modules.instancenorm import _InstanceNorm as InstanceNormBase
from torch.nn.modules.loss import _Loss as LossBase
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import (
    keystr,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_map_with_path,
    tree_unflatten,
)

__all__ = [  # Those that are only passed on.
    "BatchNormBase",
    "ConvBase",
    "FakeTensor",
    "HigherOrderOperator",
    "InstanceNormBase",
    "LossBase",
    "OpOverload",
    "TorchDispatchMode",
    "functorch",
    "keystr",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_map_with_path",
    "tree_unflatten",
]

_Subclass = TypeVar("_Subclass", bound=Tensor)
_C: Any = torch._C
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

# Tensors and their memory.


def version(tensor: Tensor) -> int:
    """Counts the writes in place, except those through ``.data``."""
    return tensor._version


def base(tensor: Tensor) -> Tensor | None:
    """The tensor that this is a view of."""
    return tensor._base


def root(tensor: Tensor) -> Tensor:
    """Its base, or itself if it is no view."""
    return tensor if tensor._base is None else tensor._base


def is_alias(first: Tensor, second: Tensor) -> bool:
    return bool(_C._is_alias_of(first, second))


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_plain_memory(tensor: Tensor) -> bool:
    """Whether its storage holds its values as they are. Under vmap it has none."""
    return torch._C._has_storage(tensor) and not (
        tensor.is_neg() or tensor._is_zerotensor() or torch._is_functional_tensor(tensor)
    )


def conjugate_view(tensor: Tensor) -> Tensor:
    return tensor._conj()


def negated_view(tensor: Tensor) -> Tensor:
    return tensor._neg_view()


def local_part(tensor: Tensor) -> Tensor:
    """A DTensor's shard, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def wrapper_tensor(kind: type[_Subclass], shape: Any, **options: Any) -> _Subclass:
    """A tensor of this class that has no memory of its own."""
    return Tensor._make_wrapper_subclass(kind, shape, **options)


# Older releases have no way to clear the flag, and an explicit instantiation may name it.
_LOCKS_SOURCE = """
#include <c10/core/StorageImpl.h>
using Flag = bool c10::StorageImpl::*;
Flag lock_flag();
template <Flag flag> struct Reach { friend Flag lock_flag() { return flag; } };
template struct Reach<&c10::StorageImpl::throw_on_immutable_data_ptr_>;
extern "C" C10_EXPORT void lock(c10::StorageImpl* storage, const char* message) {
  storage->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}
extern "C" C10_EXPORT void unlock(c10::StorageImpl* storage) { storage->*lock_flag() = false; }
"""


@cache
def storage_locks() -> tuple[Callable[[int, str], None], Callable[[int], None]]:
    """Only recent CUDA builds of torch offer these to Python. For the others they are compiled."""
    if hasattr(_C, "_clear_storage_data_ptr_access_error_msg"):
        return (
            _C._set_storage_data_ptr_access_error_msg,
            _C._clear_storage_data_ptr_access_error_msg,
        )
    from torch._inductor.codecache import CppCodeCache

    # torch 2.10 links c10 only by way of libraries that the linker would drop.
    flags = ["-Wl,--no-as-needed"] if sys.platform == "linux" else []
    library = CppCodeCache.load(_LOCKS_SOURCE, extra_flags=flags)
    locks = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)(("lock", library))
    unlocks = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("unlock", library))
    return lambda storage, message: locks(storage, message.encode()), unlocks


def lock(storage: torch.UntypedStorage, message: str) -> None:
    """Reading its address raises this, until ``unlock``."""
    storage_locks()[0](storage._cdata, message)


def unlock(storage: torch.UntypedStorage) -> None:
    storage_locks()[1](storage._cdata)


def is_profiled() -> bool:
    return bool(_C._autograd._profiler_enabled())


@contextmanager
def unprofiled() -> Iterator[None]:
    """A block whose operators this thread hides from the profiler."""
    _C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        _C._autograd._enable_record_function(True)


# Modes and transforms.

no_function_modes = torch._C.DisableTorchFunction
no_subclass_functions = torch._C.DisableTorchFunctionSubclass
no_dispatch_modes = torch._C._DisableTorchDispatch
no_transforms = torch._C._DisableFuncTorch
no_autocast = torch._C._DisableAutocast

function_modes: Callable[[], list[Any]] = overrides._get_current_function_mode_stack
function_mode_count = torch._C._len_torch_function_stack
push_function_mode: Callable[[Any], None] = overrides._push_mode
pop_function_mode: Callable[[], Any] = overrides._pop_mode

dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
dispatch_mode_count = torch._C._len_torch_dispatch_stack
push_dispatch_mode: Callable[[Any], None] = _python_dispatch._push_mode
pop_dispatch_mode: Callable[[], Any] = _python_dispatch._pop_mode

are_transforms_active = torch._C._are_functorch_transforms_active
is_forward_ad_enabled = torch._C._is_fwd_grad_enabled


def dispatch_modes_set_aside() -> Any:
    """A block in which the modes are off the stack, and not merely skipped."""
    return _python_dispatch._disable_current_modes()


def is_dispatch_hidden() -> bool:
    """Whether this thread is under ``no_dispatch_modes``."""
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.Python))


def outside_the_transform() -> Any:
    """A block in which the innermost transform, such as vmap, is paused."""
    return pyfunctorch.temporarily_pop_interpreter_stack()


def batched(values: Tensor, dim: int, level: int) -> Tensor:
    """What vmap at ``level`` would hand to its function for these values."""
    return functorch._add_batch_dim(values, dim, level)


def quiet_vmap(function: Callable[..., Any]) -> Any:
    """Unlike ``torch.vmap``, it loops without a warning where a batching rule is missing."""
    return torch._vmap_internals._vmap(function)


# Operators and devices.


def schema(operator: Any) -> Any:
    """None for what is not one of torch's operators."""
    return getattr(operator, "_schema", None)


def mps_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()


def library_path() -> str:
    return torch._C.__file__


# Modules.


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's table itself, without its children's."""
    return module._parameters


def set_own_parameters(module: nn.Module, table: Mapping[str, Any]) -> None:
    vars(module)["_parameters"] = table


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """Unlike ``named_children``, it has a child under each of its names."""
    return module._modules


def forward_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_hooks.values())


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def has_hooks(module: nn.Module) -> bool:
    """Of any kind, its own or those for all modules."""
    everyones = nn.modules.module
    return any(getattr(module, kind) or getattr(everyones, f"_global{kind}") for kind in _HOOKS)


def eager_call(module: nn.Module) -> Callable[..., Any]:
    """Its hooks and its ``forward``, whether or not it has been compiled."""
    return module._call_impl


MODULE_CALL: CodeType = nn.Module._call_impl.__code__
MODULE_ATTRIBUTES = frozenset([*vars(nn.Module()), "_compiled_call_impl"])


def is_compiled(module: nn.Module) -> bool:
    """Whether this very module has been given to ``torch.compile``, in any of three ways."""
    return (
        module._compiled_call_impl is not None
        or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
        or "_orig_mod" in module._modules
    )


def refresh_flat_weights(layer: nn.RNNBase) -> None:
    layer._init_flat_weights()


def padding_by_side(convolution: object) -> list[int] | None:
    """As ``F.pad`` takes it."""
    return getattr(convolution, "_reversed_padding_repeated_twice", None)


def is_inside_ddp() -> bool:
    return DistributedDataParallel._get_active_ddp_module() is not None


# GradScaler.


def scaler_state(scaler: torch.amp.GradScaler, caller: str) -> tuple[Tensor, Tensor]:
    """Its scale, and its count of steps without overflow."""
    return scaler._check_scale_growth_tracker(caller)


def set_overflow(scaler: torch.amp.GradScaler, optimizer: object, found: Tensor) -> None:
    scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = {found.device: found}


# Compiling and exporting.


def maybe_dynamic(tensor: Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def symbol_of(size: Any) -> Any:
    """The formula of a ``SymInt``'s node, before any replacement."""
    return size._expr


@contextmanager
def exporting_any_size() -> Iterator[None]:
    """Sizes of 0 and 1, and a recurrent layer's length, stay dynamic in ``torch.export``."""
    from torch.fx.experimental import _config

    with ExitStack() as stack:
        stack.enter_context(_config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
        with suppress(ImportError):  # Older releases lack these, and fix that length.
            from torch.export._patches import (
                register_gru_while_loop_decomposition,
                register_lstm_while_loop_decomposition,
            )

            stack.enter_context(register_lstm_while_loop_decomposition())
            stack.enter_context(register_gru_while_loop_decomposition())
        yield
