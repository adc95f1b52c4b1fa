"""Which of a pass's calls are recorded.

Only those that lead from a parameter are. All others run at once, so the user's Python has its real
data, random numbers and counters, and what they give comes in as inputs.
"""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from eachgrad import internals
from eachgrad.graph import nodes
from eachgrad.kernels.devices import is_host
from eachgrad.kernels.full_precision import full_precision
from eachgrad.privacy.flow.operation import Operator, operator_of, tensors_among
from eachgrad.privacy.flow.runner import Runner
from eachgrad.privacy.flow.shadows import is_followable
from eachgrad.privacy.tracing import limits
from eachgrad.privacy.tracing.calls import Slot
from eachgrad.privacy.tracing.draws import TracedDraws, draws_numbers
from eachgrad.privacy.tracing.recording import Recording, Untraceable
from eachgrad.privacy.tracing.slots import Slots

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.mv.default)
_ROUNDED_BY_FLAGS = ("addmm", "baddbmm", "addbmm", "convolution", "convolution_backward")
_MOST_LINES = 50_000
_BY_AN_INDEX = "the records' rows are told apart by the values of an index"


class TracingRunner(Runner):
    def __init__(self, recording: Recording) -> None:
        self.recording, self.draws = recording, TracedDraws(recording)
        self.assumed: list[int] = []  # Slots that the backward pass has read, and found true.
        self._remade = Slots()  # Tensors that a checkpoint's second run will make for itself.
        self._constants = Slots()  # Numbers that autograd saved. The forward calls hold them too.

    def before_read(self, name: str, tensors: Iterable[Tensor]) -> None:
        recording = self.recording
        if recording.is_backward:
            recording.give_up(_BY_AN_INDEX)
        elif any(map(recording.slots.is_computed, tensors)):
            recording.give_up("values that the model computed are read", name)

    def before_write(self, name: str, tensor: Tensor) -> None:
        if self.recording.slots.memory(tensor) is not None:
            self.recording.give_up("a tensor may change after the model has read it", name)

    def run_function(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The profiler would ask for the addresses of tensors that have no memory yet."""
        if internals.is_profiled() and self._may_put_off([*args, *kwargs.values()]):
            with internals.unprofiled():
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _may_put_off(self, arguments: list[Any]) -> bool:
        recording, tensors = self.recording, tensors_among(arguments)
        with internals.no_function_modes():
            return recording.known is not None and any(
                _is_of_a_parameter(x) or recording.slots.is_computed(x) for x in tensors
            )

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.recording.reason is None:
            try:
                return self._run(func, args, kwargs)
            except Untraceable as error:
                self.recording.give_up(str(error), func.__name__.split(".")[0])
        return func(*args, **kwargs)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recording = self.recording
        if type(func) is not internals.OpOverload:
            raise Untraceable("an operator holds a program of its own")
        memory = recording.slots.memory(args[0]) if func is aten.detach.default else None
        if memory is not None and memory.is_computed:
            memory.has_alias = True
            return func(*args)  # It shares the slot. Autograd makes one of each result it saves.
        operator, tensors = operator_of(func), tensors_among([*args, *kwargs.values()])
        if operator.is_collective:
            raise Untraceable("the pass exchanges values between ranks")
        if len(recording.lines) > _MOST_LINES:
            raise Untraceable(f"a pass has more than {_MOST_LINES:,} operations")
        is_traced = recording.is_backward or any(map(recording.slots.is_computed, tensors))
        if not (is_traced or operator.returns_numbers) and torch.is_grad_enabled():
            is_traced = any(map(_is_of_a_parameter, tensors))
        if draws_numbers(operator, args, kwargs) and (is_traced or self.draws.must_see()):
            return self.draws.run(operator, args, kwargs, tensors, is_traced)
        if not is_traced:
            return self._run_at_once(operator, args, kwargs, tensors)
        if recording.is_backward:
            return self._run_in_backward(operator, args, kwargs, tensors)
        limits.check_operator(operator, tensors)
        if not operator.is_view:
            limits.check_writes(operator.written(args, kwargs), recording.slots)
        if operator.only_checks:
            raise Untraceable("torch checks a value that the model computed")
        if limits.takes_indices(operator):
            self._check_indices(operator, args, kwargs, tensors)
        return recording.record(operator, args, kwargs, tensors)

    def _run_at_once(
        self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        slots, written = self.recording.slots, operator.written(args, kwargs)
        if any(slots.memory(tensor) is not None for tensor in written):
            raise Untraceable("a tensor changes after the model has read it")
        if not nodes.is_packing():
            return operator.func(*args, **kwargs)
        # A checkpoint's second run is recorded, with this call in it, so it must match too.
        if not all(map(is_followable, tensors)):
            raise Untraceable("a tensor is sparse or nested")
        is_made = operator.func is aten.lift_fresh.default
        given = [args[0].tolist() if args[0].ndim == 0 else None] if is_made else args
        self.recording.note(operator.func, given, kwargs, self._in_a_checkpoint)
        result = operator.func(*args, **kwargs)
        for tensor in filter(is_followable, tensors_among([result])):
            if slots.memory(tensor) is None or operator.is_view:
                self._remade.add(tensor, True)
        return result

    def _in_a_checkpoint(self, tensor: Tensor) -> Hashable:
        remade = self._remade.find(tensor)
        return Slot(self.recording.slot(tensor)) if remade is None else (remade, "remade")

    def _run_in_backward(
        self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        func, recording = operator.func, self.recording
        if func is aten.lift_fresh.default:
            if args[0].ndim or not args[0].is_cpu:
                raise Untraceable(_BY_AN_INDEX)
            options = {"dtype": args[0].dtype, "device": args[0].device}
            constant = self._run(aten.scalar_tensor.default, (args[0].item(),), options)
            self._constants.add(constant, True)
            return constant
        if func is aten._local_scalar_dense.default:
            return self._read_in_backward(args[0])
        if full_precision.is_on and func in _PRODUCTS and args[0].dtype == torch.float32:
            return recording.call(torch.ops.eachgrad.exact_product.default, operator.name, *args)
        if full_precision.is_on and operator.name in _ROUNDED_BY_FLAGS:
            raise Untraceable(f"a gradient goes through {operator.name} on its way to the norm")
        limits.check_operator(operator, tensors)
        return recording.record(operator, args, kwargs, tensors)

    def _read_in_backward(self, value: Tensor) -> Any:
        """A guard's usual answer is assumed, and compiled code says whether that was right."""
        answer = value.item()
        if value.dtype == torch.bool:
            holds = value if answer else self.recording.call(aten.logical_not.default, value)
            self.assumed.append(self.recording.slot(holds))
        elif self._constants.memory(value) is None:
            raise Untraceable("the per-sample gradients are worked out by looking at values")
        return answer

    def _check_indices(
        self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> None:
        integers = (tensor for tensor in tensors[1:] if not tensor.is_floating_point())
        if any(map(self.recording.slots.is_computed, integers)):
            raise Untraceable("an index is computed by the model")
        for index, least, end in limits.index_ranges(operator, args, kwargs):
            is_in_range = ((index >= least) & (index < end)).all()
            if not is_host(index.device):
                torch._assert_async(is_in_range)
            elif not is_in_range:
                raise Untraceable("an index is out of range")


def _is_of_a_parameter(tensor: Tensor) -> bool:
    base = internals.root(tensor)
    return tensor.requires_grad or isinstance(base, nn.Parameter)
