"""From recorded calls to compiled code, which serves every size at which the same calls recur."""

import logging
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from eachgrad import internals
from eachgrad.kernels.devices import is_host
from eachgrad.privacy.tracing import calls
from eachgrad.privacy.tracing.calls import OperatorCall, RecordedCall

aten = torch.ops.aten

_LOG = logging.getLogger("eachgrad")
_MOST_FAMILIES = 32  # That wait to be seen again.
_MOST_SEEN = 64
_FIRST_SHAPES = 4
# A compiler may lay a tensor out in another order, in which the same view takes a copy.
_AS_RESHAPE = dict.fromkeys([aten.view.default, aten._unsafe_view.default], aten.reshape.default)
_OPTIONS = {
    "fallback_random": True,  # The same draws as an eager pass.
    "emulate_precision_casts": True,  # A norm and its sum must see the same 16-bit values.
    # Each of these would hold activations for longer than an eager pass does.
    "reorder_for_locality": False,
    "cpp.max_horizontal_fusion_size": 4,
    "layout_optimization": False,  # The tuned kernels take the model's own layout.
}

Code = Callable[..., Sequence[Tensor]]


def compiled(module: fx.GraphModule, replays: bool) -> Code:
    """With ``replays``, as a CUDA graph."""
    tags = (getattr(node.target, "tags", ()) for node in module.graph.nodes)
    # Older releases of torch would change the order of the draws along with the rest.
    may_reorder = sum(torch.Tag.nondeterministic_seeded in own for own in tags) < 2
    options: dict[str, Any] = {"triton.cudagraphs": replays, "reorder_for_peak_memory": may_reorder}
    return torch.compile(module.forward, fullgraph=True, dynamic=False, options=_OPTIONS | options)


class Size(NamedTuple):
    """An integer among the calls' arguments, by its place among a stretch's numbers."""

    place: int


class Stretch:
    """The calls that lead to some slots, parted into their form and their integers."""

    def __init__(
        self, lines: Sequence[RecordedCall], wanted: list[int], whole: Sequence[RecordedCall]
    ) -> None:
        """``whole`` is the pass so far, which says what each slot holds."""
        outlines = calls.outlines(whole)
        self.lines, self.inputs = calls.needed(lines, wanted)
        self.wanted, self.numbers = wanted, list[int]()
        self.shapes = [tuple(map(self._size, outlines[slot].shape)) for slot in self.inputs]
        self.calls = [(line.faster or line.call).with_values(self._size) for line in self.lines]
        kinds = [outlines[slot][2:] for slot in self.inputs]
        self.form: Hashable = tuple(self.calls), tuple(self.shapes), tuple(kinds), tuple(wanted)
        self.device = next((d for _, d in kinds if not is_host(d)), torch.device("cpu"))

    def _size(self, value: Any) -> Any:
        if type(value) is not int:
            return value
        self.numbers.append(value)
        return Size(len(self.numbers) - 1)


class Variant:
    """Code for the stretches whose integers are fixed, or equal, wherever those of ``seen`` are."""

    def __init__(self, stretch: Stretch, seen: Sequence[list[int]], replays: bool) -> None:
        self._fixed: dict[int, int] = {}
        self._leaders: dict[int, int] = {}  # For each varying number, the first that equals it.
        firsts: dict[tuple[int, ...], int] = {}
        for place, values in enumerate(zip(*seen, strict=True)):
            if len(set(values)) == 1:
                self._fixed[place] = values[0]
            else:
                self._leaders[place] = firsts.setdefault(values, place)
        self._dims = [
            (number, dim, size.place)
            for number, shape in enumerate(stretch.shapes)
            for dim, size in enumerate(shape)
            if size.place in self._leaders
        ]
        # A size that no input has comes in as that of an empty tensor.
        self._others = sorted({*firsts.values()} - {place for *_, place in self._dims})
        self._signs = {place: stretch.numbers[place] < 0 for place in self._others}
        self._device, self._replays = stretch.device, replays
        self._shapes = 0
        self._code = compiled(self._module(stretch), replays)

    def serves(self, numbers: list[int]) -> bool:
        return (
            all(numbers[place] == value for place, value in self._fixed.items())
            and all(numbers[place] == numbers[first] for place, first in self._leaders.items())
            and all((numbers[place] < 0) == sign for place, sign in self._signs.items())
        )

    @property
    def is_proven(self) -> bool:
        """Whether it has been compared at enough shapes to serve some that were never recorded."""
        return self._shapes >= _FIRST_SHAPES

    def is_due_a_comparison(self, numbers: list[int]) -> bool:
        """At its first shapes, then at the 8th, 16th and so on, and where torch compiles anew."""
        self._shapes += 1
        is_special = any(abs(numbers[place]) < 2 for place in self._leaders)
        return is_special or self._shapes <= _FIRST_SHAPES or self._shapes.bit_count() == 1

    def run(self, inputs: list[Tensor], numbers: Sequence[int]) -> list[Tensor]:
        sizes = [torch.empty(abs(numbers[n]), 0, device=self._device) for n in self._others]
        for size in sizes:
            internals.maybe_dynamic(size, 0)
        inputs = [x if type(x) is nn.Parameter else x.detach() for x in inputs]
        for number, dim, _ in self._dims:
            internals.maybe_dynamic(inputs[number], dim)
        if not self._replays:
            return list(self._code(*inputs, *sizes))
        torch.compiler.cudagraph_mark_step_begin()
        return [x.clone() for x in self._code(*inputs, *sizes)]  # The next replay overwrites them.

    def _module(self, stretch: Stretch) -> fx.GraphModule:
        graph = fx.Graph()
        values = {slot: graph.placeholder(f"input_{slot}") for slot in stretch.inputs}
        others = {place: graph.placeholder(f"size_{place}") for place in self._others}
        sizes = {
            place: graph.call_method("size", (values[stretch.inputs[number]], dim))
            for number, dim, place in self._dims
            if self._leaders[place] == place
        }
        for place, holder in others.items():
            size = graph.call_method("size", (holder, 0))
            sizes[place] = (
                graph.call_function(operator.neg, (size,)) if self._signs[place] else size
            )

        def sized(value: Any) -> Any:
            if not isinstance(value, Size):
                return value
            place = value.place
            return self._fixed[place] if place in self._fixed else sizes[self._leaders[place]]

        for line, call in zip(stretch.lines, stretch.calls, strict=True):
            args, kwargs = call.with_values(sized).arguments(values)
            args = tuple(list(x) if type(x) is tuple else x for x in args)
            result = graph.call_function(_AS_RESHAPE.get(call.func, call.func), args, kwargs)
            for slot, place in line.new_slots():
                is_alone = line.sequence is None
                values[slot] = (
                    result if is_alone else graph.call_function(operator.getitem, (result, place))
                )
        graph.output(tuple(values[slot] for slot in stretch.wanted))
        return fx.GraphModule(nn.Module(), graph)


class CompiledProgram(NamedTuple):
    """A variant at one size."""

    variant: Variant
    inputs: tuple[int, ...]
    numbers: tuple[int, ...]

    def run(self, values: dict[int, Tensor]) -> list[Tensor]:
        return self.variant.run([values[slot] for slot in self.inputs], self.numbers)


@dataclass
class _Family:
    """The stretches of one form."""

    calls: list[OperatorCall]
    seen: list[list[int]] = field(default_factory=list)
    unserved: int = 0
    variants: list[Variant] = field(default_factory=list)


class CompiledPrograms:
    """A form is compiled when it comes for the second time, which shows the sizes that vary.

    Later compilations wait for ever more passes that need them.
    """

    def __init__(self) -> None:
        self.compilations = 0
        self.misses = 0  # Stretches in a row that no code served.
        self._difference: RecordedCall | None = None  # Where the last of them left the one before.
        self._families: dict[Hashable, _Family] = {}

    def serving(self, stretch: Stretch, replays: bool) -> CompiledProgram | None:
        family, numbers = self._family(stretch), stretch.numbers
        variant = next((v for v in family.variants if v.serves(numbers)), None)
        if variant is None:
            family.unserved += 1
            family.seen += [] if numbers in family.seen else [numbers]
            del family.seen[_MOST_SEEN:-1]
            if family.unserved < 2 * 4 ** max(0, self.compilations - 1):
                self.misses += 1
                return None
            _LOG.warning(
                "eachgrad: compiling the private step, which can take a minute or more. The code "
                "is cached for later runs."
            )
            variant = Variant(stretch, family.seen, replays)
            family.variants.append(variant)
            family.unserved, self.compilations = 0, self.compilations + 1
        self.misses = 0
        return CompiledProgram(variant, tuple(stretch.inputs), tuple(numbers))

    def why_not(self) -> str:
        place = self._difference and self._difference.place
        if place is None:
            return "its operations differ from one pass to the next"
        return f"a number changes from one pass to the next ({place}). Keep it in a tensor"

    def _family(self, stretch: Stretch) -> _Family:
        family = self._families.get(stretch.form)
        if family is not None:
            return family
        waiting = [form for form, other in self._families.items() if not other.variants]
        if waiting:
            last = self._families[waiting[-1]].calls
            lines = zip(stretch.lines, stretch.calls, last, strict=False)
            self._difference = next((line for line, ours, old in lines if ours != old), None)
        if len(waiting) >= _MOST_FAMILIES:
            del self._families[waiting[0]]
        return self._families.setdefault(stretch.form, _Family(stretch.calls))
