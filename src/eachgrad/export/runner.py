"""Running a TensorRT engine on torch tensors. Not yet run on a GPU."""

from pathlib import Path

import torch
from torch import Tensor

from eachgrad.errors import EachgradError, InvalidArgument
from eachgrad.export.engines import BuildLog, require_tensorrt
from eachgrad.export.storage import StrPath

_DTYPES = {
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "INT8": torch.int8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "UINT8": torch.uint8,
}


class TensorRTRunner:
    """An engine as a function of CUDA tensors. It has no gradients, and serves one thread.

    Inputs go by position or by name. The result is a tensor, or a tuple if there are several
    outputs. Work takes its turn on torch's current stream, with no wait or copy on the host.
    An engine is a program: load only those that you built or trust.
    """

    def __init__(self, engine_path: StrPath, *, device: torch.device | str = "cuda") -> None:
        path = Path(engine_path)
        if not path.is_file():
            raise InvalidArgument(f"There is no engine at {path}. Build one with to_tensorrt.")
        require_tensorrt()
        import tensorrt as trt

        self.device, self._log = _gpu(device), BuildLog()
        with torch.cuda.device(self.device):
            self._runtime = trt.Runtime(self._log.logger)
            self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
            if self._engine is None:
                raise self._log.error(
                    f"TensorRT cannot load {path}. Build it again with this GPU and this version."
                )
            self._context = self._engine.create_execution_context()
            if self._context is None:
                raise self._log.error(f"TensorRT cannot prepare {path}. Free some GPU memory.")
            # On the default stream, TensorRT would make the host wait in every call.
            self._stream = torch.cuda.Stream()
            # An empty tensor's address is null, which TensorRT takes for none.
            self._spare = torch.empty(1, dtype=torch.uint8, device=self.device)

        engine = self._engine
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        for name in names:
            on_host = engine.get_tensor_location(name) != trt.TensorLocation.DEVICE
            if on_host or engine.get_tensor_dtype(name).name not in _DTYPES:
                raise EachgradError(
                    f"{name} in {path} is a shape tensor or has a packed type, which this runner "
                    "cannot pass. Use TensorRT's own interface."
                )
        self._dtypes = {name: _DTYPES[engine.get_tensor_dtype(name).name] for name in names}
        self.input_names = [n for n in names if engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT]
        self.output_names = [name for name in names if name not in self.input_names]

    def __call__(self, /, *args: Tensor, **kwargs: Tensor) -> Tensor | tuple[Tensor, ...]:
        with torch.cuda.device(self.device):
            inputs = {name: self._admit(name, x) for name, x in self._bind(args, kwargs).items()}
            outputs = {name: self._allocate(name) for name in self.output_names}
            for name, tensor in (inputs | outputs).items():
                address = (tensor if tensor.numel() else self._spare).data_ptr()
                if not self._context.set_tensor_address(name, address):
                    raise self._log.error(f"TensorRT rejects the memory of {name}. Pass a clone.")
            # Memory that is freed later can be reused only by work that comes after these waits.
            current = torch.cuda.current_stream()
            self._stream.wait_stream(current)
            started = self._context.execute_async_v3(self._stream.cuda_stream)
            current.wait_stream(self._stream)
            if not started:
                raise self._log.error("TensorRT cannot run the engine. Check the inputs' sizes.")
        results = tuple(outputs.values())
        return results[0] if len(results) == 1 else results

    def _bind(self, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> dict[str, Tensor]:
        names = self.input_names
        if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
            raise InvalidArgument(
                f"The engine got {len(args)} inputs by position and {sorted(kwargs)} by name. "
                f"Give each of {', '.join(names)} once."
            )
        return dict(zip(names, args, strict=False)) | kwargs

    def _admit(self, name: str, x: Tensor) -> Tensor:
        dtype = self._dtypes[name]
        if not isinstance(x, Tensor) or x.dtype != dtype or x.device != self.device:
            given = f"{x.dtype} on {x.device}" if isinstance(x, Tensor) else type(x).__name__
            raise InvalidArgument(f"{name} is {given}. Give a {dtype} tensor on {self.device}.")
        if not self._context.set_input_shape(name, tuple(x.shape)):
            low, _, high = self._engine.get_tensor_profile_shape(name, 0)
            raise InvalidArgument(
                f"{name} has shape {list(x.shape)}, but the engine takes {low} to {high}. "
                "Build it again with wider shapes."
            )
        # A view may start at any address, and TensorRT's kernels need an aligned one.
        if x.is_contiguous() and x.data_ptr() % 256 == 0:
            return x
        return x.detach().clone(memory_format=torch.contiguous_format)

    def _allocate(self, name: str) -> Tensor:
        try:
            shape = self._context.get_tensor_shape(name)[:]
        except ValueError:  # An invalid shape has a negative length.
            shape = (-1,)
        if any(size < 0 for size in shape):
            raise self._log.error(
                f"The shape of {name} does not follow from the inputs' shapes. Check that they "
                "agree; for a shape that depends on values, use TensorRT's own interface."
            )
        return torch.empty(shape, dtype=self._dtypes[name], device=self.device)


def _gpu(device: torch.device | str) -> torch.device:
    device = torch.device(device)
    if device.type != "cuda" or not torch.cuda.is_available():
        raise EachgradError(
            f"TensorRT cannot run on {device}: it needs an NVIDIA GPU that PyTorch can use. "
            "Install a CUDA build of PyTorch, and give a CUDA device."
        )
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
