"""One traced pass.

The user's Python runs in every pass, and is followed as ever. A pass that is not known runs
eagerly, and is recorded. New code must give that pass's result before later ones are left to it.
"""

import gc
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from eachgrad import internals
from eachgrad.graph import hooks
from eachgrad.kernels.devices import is_host
from eachgrad.kernels.switch import tuned_enabled
from eachgrad.privacy.flow.modes import FunctionMode, Modes, OperatorMode, eagerly
from eachgrad.privacy.flow.runner import AT_ONCE, Runner
from eachgrad.privacy.flow.trail import READS_MEMORY, Trail
from eachgrad.privacy.tracing import agreement, limits
from eachgrad.privacy.tracing.calls import END, OperatorCall, RecordedCall
from eachgrad.privacy.tracing.known import KnownPass
from eachgrad.privacy.tracing.programs import CompiledProgram, CompiledPrograms, Stretch
from eachgrad.privacy.tracing.recording import Recording, Untraceable, as_recorded, unseen
from eachgrad.privacy.tracing.runner import TracingRunner
from eachgrad.privacy.tracing.slots import on
from eachgrad.privacy.tracing.tracer import Tracer

_MOST_MISSES = 8
_FIRST_REPLAY = 3  # A CUDA graph's first run is a warm-up, and its second is captured.
_KEPT = "a tensor that the model computed is kept after the pass"
_QUIETLY = ""  # As a reason: there is nothing to tell the user.

Results = Sequence[Tensor]


class TracedPass:
    """Run the user's code with ``runner``, then call ``finish``, all under ``running``.

    A loop that needs the model's outputs before it has a loss calls ``give_outputs`` in between.
    """

    def __init__(self, tracer: Tracer, trail: Trail, records: int) -> None:
        def is_by_image(tensor: Tensor) -> bool:
            reading = trail.read(tensor)
            return reading is None or reading.marks.size == len(reading.marks)

        self._recording = Recording(tracer.known, records, is_by_image)
        self.runner = TracingRunner(self._recording)
        self._tracer, self._trail, self._draws = tracer, trail, self.runner.draws
        self._programs: list[CompiledProgram | None] = []  # One for each stretch that has ended.
        self._forward_lines = self._forward_slots = 0
        self._versions: list[tuple[Tensor, int]] = []
        self._eager_results: Results | None = None
        torch.clear_autocast_cache()  # A cast that it held would be an input with a graph.
        hooks.note_finished_pass()  # This pass looks for new hooks itself.
        self._hooks: int | None = RemovableHandle.next_id

    def give_outputs(self, outputs: Sequence[Tensor]) -> None:
        """Give every tensor that has been computed its values, and begin another stretch."""
        recording, self._trail.runner = self._recording, AT_ONCE
        self._check_the_forward_pass()
        alive = recording.unfilled()
        self._end(tuple(alive))
        found = self._run_if_known()
        if recording.reason is not None:
            return
        watched = (*outputs, *recording.values.values())
        self._versions = [(x, internals.version(x)) for x in watched if not x.is_inference()]
        with unseen():
            values = [on(*memory) for memory in alive.values()] if found is None else []
            values += [on(*memory).copy_(found.pop(0)) for memory in alive.values() if found]
        if found is None:
            programs, agree = self._tracer.output_programs, agreement.values_agree
            self._programs.append(self._proved(programs, list(alive), values, agree))
        recording.values |= dict(zip(alive, values, strict=True))
        recording.start = len(recording.lines)
        self._draws.forget()
        self._hooks = RemovableHandle.next_id

    def resume(self) -> None:
        """The loop has had its turn. Any hook from here on is eachgrad's own."""
        if self._recording.start:
            self._check_the_forward_pass()

    def end_call(self) -> None:
        """If the model's call has failed, its tensors still get their values."""
        if not self._recording.start:
            self.abandon()

    def abandon(self) -> None:
        self._recording.give_up(_QUIETLY)

    def finish(
        self,
        losses: Tensor,
        parameters: Mapping[str, Tensor],
        inputs: Sequence[Tensor],
        settings: Hashable,
        compute: Callable[[], Results],
    ) -> Results:
        """What ``compute`` gives: the losses, some sums, and last the norms.

        It may depend on the other arguments and the graph, and on nothing else.
        """
        recording = self._recording
        self._check_the_forward_pass()
        with internals.no_function_modes():
            self._end_at(losses, [*parameters.values(), *inputs], (tuple(parameters), settings))
        if (found := self._run_if_known()) is not None:
            count = len(parameters) + 2
            # A NaN spreads further in tuned kernels than in stock ones.
            is_finite = not is_host(losses.device) or found[count - 1].isfinite().all()
            if is_finite and all(found[count:]):
                self._tracer.compiled_passes += 1
                if is_host(losses.device):
                    self._tracer.heap.hold()
                self._fill(losses, found[0])
                return found[:count]
            self._draws.rewind()
            self.abandon()
        if recording.reason is not None:
            with eagerly():
                return compute()
        with self._recording_the_backward_pass():
            self._eager_results = compute()
        return self._eager_results

    def close(self) -> None:
        """Call this once the graph has been let go. A tensor that is still held is the user's."""
        recording, results = self._recording, self._eager_results or ()
        if results and self._has_kept(results) and not self._tracer.has_said(_KEPT):
            gc.collect()  # A kernel's compiler may have left its arguments in a cycle.
        if self._has_kept(results):
            with self._draws.again():
                recording.give_up(_KEPT)
        if recording.reason:
            self._tracer.note(recording.reason)
        elif recording.reason is None and results and results[-1].isfinite().all():
            self._learn(results)
        recording.values, self._eager_results, self._versions = {}, None, []

    def _has_kept(self, results: Results) -> bool:
        with internals.no_function_modes():
            memories = filter(None, map(self._recording.slots.memory, results))
            others = self._recording.unfilled().keys() - {memory.root for memory in memories}
        return any(root < self._forward_slots for root in others)

    def _check_the_forward_pass(self) -> None:
        torch.clear_autocast_cache()
        give_up, (made, self._hooks) = self._recording.give_up, (self._hooks, None)
        if made not in (None, RemovableHandle.next_id):
            give_up("the model registers a hook during the pass")
        if self._recording.reason is None and self._draws.have_moved():
            give_up("the model sets the state of a random generator")
        if self._recording.reason is None and self._recording.has_foreign_memory_changed():
            give_up("an array changes after the model has read it")
        if any(internals.version(tensor) != version for tensor, version in self._versions):
            give_up("the loop changes the model's inputs or outputs in place")

    def _end_at(self, losses: Tensor, inputs: list[Tensor], settings: Hashable) -> None:
        recording = self._recording
        if not recording.slots.is_computed(losses):
            recording.give_up("the losses do not come from operators that were seen")
        if recording.reason is not None:
            return
        try:
            graph = limits.shape_of_graph(losses, recording.slots)
            self._end(graph, tuple(map(recording.slot, [losses, *inputs])), settings)
        except Untraceable as error:
            recording.give_up(str(error))

    def _end(self, *facts: Hashable) -> None:
        recording, call = self._recording, OperatorCall(END, (*facts, tuned_enabled()))
        if recording.reason is None:
            recording.match(call)
            self._forward_lines, self._forward_slots = len(recording.lines), recording.slots.count

    def _run_if_known(self) -> list[Tensor] | None:
        known = self._recording.known
        if known is None or known.program is None:
            return None
        self._programs.append(known.program)
        try:
            return self._run(known.program)
        except Exception as error:
            self._draws.rewind()
            self._tracer.fail("compiled code failed", error)
        self.abandon()
        return None

    def _run(self, program: CompiledProgram) -> list[Tensor]:
        plainly = internals.no_subclass_functions
        with self._trail.modes.switched(False), plainly(), as_recorded():
            return program.run(self._recording.values)

    def _fill(self, losses: Tensor, values: Tensor) -> None:
        """The user may keep the losses, to look at them."""
        with unseen():
            memory = self._recording.slots.memory(losses)
            is_whole = memory and memory.outline[:2] == (losses.shape, (1,))
            if memory and is_whole and not losses.storage_offset():
                filled = on(losses.untyped_storage(), memory.outline).copy_(values)
                self._recording.values[memory.root] = filled

    @contextmanager
    def _recording_the_backward_pass(self) -> Iterator[None]:
        def run_function(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if (name := getattr(func, "__name__", "")) in READS_MEMORY:
                self.runner.before_read(name, args[:1])
            return func(*args, **kwargs)

        self._recording.is_backward = True
        operators = OperatorMode(self.runner.run, is_tracing=True)
        with Modes(operators, FunctionMode(run_function)).switched(True):
            yield

    def _learn(self, results: Results) -> None:
        recording, tracer = self._recording, self._tracer
        with internals.no_function_modes():
            wanted = [*map(recording.slot, results), *self.runner.assumed]
        replays = results[0].is_cuda and not self._programs
        last = self._proved(tracer.programs, wanted, results, agreement.sums_agree, replays)
        if last is not None and None not in self._programs:
            lines = tuple(recording.lines[: self._forward_lines])
            recorded = KnownPass(lines, (*filter(None, self._programs), last))
            tracer.known.learn(recorded, recording.records)

    def _proved(
        self,
        programs: CompiledPrograms,
        wanted: list[int],
        expected: Results,
        agree: Callable[[Results, Results, list[RecordedCall]], bool],
        replays: bool = False,
    ) -> CompiledProgram | None:
        """Compiled code for this stretch, if it is due, and gives what the eager calls gave."""
        lines = self._recording.lines
        stretch = Stretch(self._recording.pending(), wanted, lines)
        try:
            program = programs.serving(stretch, replays)
            if program is None:
                if programs.misses >= _MOST_MISSES:
                    self._tracer.note(programs.why_not())
                return None
            internals.storage_locks()  # Hollow tensors need them, and they may need a compiler.
            if not program.variant.is_due_a_comparison(stretch.numbers):
                return program
            for _ in range(_FIRST_REPLAY if replays else 1):
                with self._draws.again():
                    found = self._run(program)
            with unseen():
                if agree(found[: len(expected)], expected, lines):
                    return program
        except Exception as error:
            self._tracer.fail("it could not be compiled", error)
            return None
        self._tracer.fail("compiled code's result differs from the eager one by more than rounding")
        return None


def begin(tracer: Tracer, trail: Trail, records: int) -> TracedPass | None:
    """None if the pass is to run eagerly."""
    return TracedPass(tracer, trail, records) if tracer.is_on() else None


@contextmanager
def running(traced: TracedPass | None) -> Iterator[Runner]:
    """The runner of a pass, whose graph must not outlive the block."""
    if traced is None:
        yield AT_ONCE
        return
    try:
        traced.resume()
        yield traced.runner
    except BaseException:
        traced.abandon()  # A debugger may show its tensors.
        raise
    traced.close()
