"""torch's random numbers in a traced pass. They are the ones that an eager pass would draw.

A draw that reads no computed value is made at once, and comes in as an input. Any other is
recorded, and then so must be all later ones, to keep their order.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from eachgrad.generators import default_generators
from eachgrad.graph import nodes
from eachgrad.privacy.flow.operation import Operator
from eachgrad.privacy.tracing import limits
from eachgrad.privacy.tracing.recording import Recording, Untraceable

aten = torch.ops.aten

_FILLING = frozenset({"bernoulli", "uniform", "normal", "exponential", "random"})  # In place.


def draws_numbers(operator: Operator, args: Any, kwargs: dict[str, Any]) -> bool:
    """Attention counts as random even without dropout."""
    given = operator.bound(args, kwargs) if operator.is_random else {"dropout": 0}
    return bool(given.get("dropout_p", given.get("dropout", 1)))


class TracedDraws:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._generators: list[torch.Generator] = []  # None, until a draw is recorded.
        self._before_first: list[Tensor] = []
        self._after_last: Hashable = ()
        self._in_checkpoints: dict[Hashable, Tensor] = {}  # By the generators' states.

    def must_see(self) -> bool:
        """Whether even a draw that has nothing to do with the parameters matters."""
        return bool(self._generators) or nodes.is_packing()

    def have_moved(self) -> bool:
        """Whether something else has used or set the generators since a draw was recorded."""
        return self._after_last != _states(self._generators)

    def forget(self) -> None:
        """The recorded draws have been made."""
        self._generators, self._before_first, self._after_last = [], [], ()

    @contextmanager
    def again(self) -> Iterator[None]:
        """In the block, the recorded draws give what they gave before."""
        now = [generator.get_state() for generator in self._generators]
        try:
            self.rewind()
            yield
        finally:
            self._set(now)

    def rewind(self) -> None:
        self._set(self._before_first)

    def _set(self, states: list[Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)

    def run(
        self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor], is_traced: bool
    ) -> Any:
        limits.check_operator(operator, tensors)
        device = tensors[0].device if tensors else torch.device(kwargs.get("device") or "cpu")
        fills = operator.name in _FILLING and operator.writes == ["self"]
        reads = tensors[fills or operator.name.endswith("_like") :]
        is_repeated = self._recording.is_backward or nodes.is_packing()
        if is_repeated and operator.func is aten.native_dropout.default and not self._generators:
            return self._dropout(args[0], args[1], device)
        if not (self._generators or reads):
            return self._as_an_input(operator, args, kwargs, device, is_repeated)
        if is_repeated:
            raise Untraceable("an operator in a checkpoint draws random numbers for its inputs")
        if not is_traced or self.have_moved():
            raise Untraceable("random numbers are drawn both inside and outside the model's work")
        if not self._generators:
            self._generators = list(default_generators(device))
            self._before_first = [generator.get_state() for generator in self._generators]
        result = self._recording.record(operator, args, kwargs, tensors)
        self._after_last = _states(self._generators)
        return result

    def _as_an_input(
        self, operator: Operator, args: Any, kwargs: Any, device: torch.device, is_repeated: bool
    ) -> Any:
        if is_repeated and kwargs.get("generator") is not None:
            raise Untraceable("a checkpoint draws from a generator of its own")

        def draw() -> Tensor:
            given = (torch.empty_like(args[0]), *args[1:]) if operator.writes else args
            drawn: Tensor = operator.func(*given, **kwargs)
            return drawn.bool() if operator.name == "bernoulli" else drawn

        drawn = self._once(draw, device) if is_repeated else draw()
        if operator.writes:
            return self._recording.call(aten.copy_.default, args[0], drawn)
        return self._recording.call(aten.clone.default, drawn)

    def _dropout(self, x: Tensor, rate: float, device: torch.device) -> tuple[Tensor, Tensor]:
        """A GPU's fused dropout, in parts, so that a checkpoint's second run has the same mask."""
        mask = self._once(lambda: aten.native_dropout(torch.empty_like(x), rate, True)[1], device)
        call, scale = self._recording.call, 0.0 if rate == 1 else 1 / (1 - rate)
        kept = call(aten.mul.Tensor, call(aten.mul.Tensor, x, mask), scale)
        return kept, call(aten.clone.default, mask)

    def _once(self, draw: Callable[[], Tensor], device: torch.device) -> Tensor:
        """A checkpoint's second run gets the tensor that its first drew."""
        key = _states(default_generators(device))
        if (key in self._in_checkpoints) != self._recording.is_backward:
            raise Untraceable("a checkpoint's two runs do not draw the same random numbers")
        # It draws again all the same, since the next draw is known by where this one ends.
        return self._in_checkpoints.setdefault(key, draw())


def _states(generators: list[torch.Generator]) -> Hashable:
    return tuple(generator.get_state().numpy().tobytes() for generator in generators)
