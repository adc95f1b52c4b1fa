"""The one policy: what is checked in every pass, and when records are compared as well."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn

from eachgrad.precision import is_half
from eachgrad.privacy.checks.comparison import BatchComparison
from eachgrad.privacy.checks.passes import FollowedPass, LossProgram
from eachgrad.privacy.checks.state import attributes_restored
from eachgrad.privacy.checks.steadying import woken
from eachgrad.privacy.checks.trials import GROUP, Trials
from eachgrad.privacy.data.batches import Records
from eachgrad.privacy.data.collation import Record
from eachgrad.privacy.processes import Processes
from eachgrad.privacy.randomness import seeded
from eachgrad.privacy.refusals import ThroughPython, is_verdict, sent_to_other_ranks

_MOST_REMEMBERED = 4096
_FIRST_NUMBERS = 4  # Sets of numbers beyond these are taken for a schedule or for random draws.


@dataclass(frozen=True)
class Findings:
    """What the independence check found. Printing it gives both lists."""

    established: tuple[str, ...]
    """What follows from the operations that ran, whatever the records' values and the weights."""
    sampled: tuple[str, ...]
    """What was only tried, on some of the records."""

    def __str__(self) -> str:
        established, sampled = (
            "".join(f"\n- {fact}" for fact in facts) for facts in (self.established, self.sampled)
        )
        return f"Established:{established}\nOnly sampled:{sampled}"


@dataclass
class _Path:
    """What has passed the comparison with one sequence of operations."""

    numbers: set[int] = field(default_factory=set)
    numbers_and_sizes: set[int] = field(default_factory=set)


class Policy:
    """Every pass is followed. Its records are compared too at steps 1, 2, 4 and so on, for each new
    sequence of operations, and whenever marks leave the matter open.
    """

    def __init__(self, model: nn.Module, records: Records, processes: Processes) -> None:
        self._model, self._records, self._processes = model, records, processes
        self._paths: dict[int, _Path] = {}
        self._steps, self.is_scheduled = 0, False

    def begin_step(self) -> None:
        self._steps += 1
        self.is_scheduled |= self._steps.bit_count() == 1

    def compare_if_due(
        self,
        real: FollowedPass,
        indices: list[int],
        program: LossProgram,
        parameters: Mapping[str, Tensor],
        always: bool = False,
    ) -> bool:
        """Raise ``SamplesInteract``, or return whether every size of batch could be compared."""
        log, notes = real.log, real.notes
        if (
            log.crosses_ranks
            and self._processes.replicas > 1
            and not self._processes.shares_batches
        ):
            raise sent_to_other_ranks(program.description)
        scale = min(len(indices), GROUP), *(size.bit_length() for size in notes.sizes)
        key = hash((*log.operations, *scale, *notes.outline, *parameters))
        path, numbers = self._paths.get(key, _Path()), hash(repr(log.numbers))
        both = hash((numbers, *notes.sizes))
        # Once values have left the tensors, any new number may come from the data.
        reads_data = bool(log.escapes or log.arranged_by) or real.batch.has_python_values
        is_new = both not in path.numbers_and_sizes and len(path.numbers_and_sizes) < _FIRST_NUMBERS
        is_new |= reads_data and numbers not in path.numbers
        is_open = len(indices) > 1 and (bool(log.gaps) or not notes.is_settled)
        due = _Due(
            *self._processes.anywhere(
                always or self.is_scheduled or key not in self._paths,
                is_new or is_open,
                real.suspicion is not None,
            )
        )
        if not any(due):
            return True
        with seeded(self._steps):
            records = self._records.to_compare(indices, notes, GROUP)
        is_complete = self._compare(due, real, records, program, parameters)
        self.is_scheduled = False
        if max(len(self._paths), len(path.numbers_and_sizes)) >= _MOST_REMEMBERED:
            self._paths, path = {}, _Path()
        self._paths[key] = path
        path.numbers.add(numbers)
        path.numbers_and_sizes.add(both)
        return is_complete

    def _compare(
        self,
        due: "_Due",
        real: FollowedPass,
        records: list[Record],
        program: LossProgram,
        parameters: Mapping[str, Tensor],
    ) -> bool:
        leaves = self._processes.leaves(parameters).values()
        tensors = chain(self._model.parameters(), self._model.buffers(), leaves)
        is_narrow = any(is_half(tensor.dtype) for tensor in tensors)
        trials = partial(Trials, real, self._model, parameters, self._records, self._processes)

        errors: list[Exception] = []

        def compare(losses_of: Callable[[Any, int], Tensor], widens: bool) -> bool:
            given = records, program.most_records, program.description
            # No gradient can be taken through widened weights, and memory would double.
            is_forward_only = widens and is_narrow
            comparison = BatchComparison(trials(losses_of, widens, is_forward_only), *given)
            # A quick look spares another search for the cause.
            if any(map(is_verdict, errors)) and not comparison.may_agree():
                raise next(filter(is_verdict, errors))
            if is_forward_only:
                comparison.split_the_group(gradients=False)
                return compare(losses_of, False)
            return due.run(comparison)

        with self._processes.altered(parameters, woken), attributes_restored(self._model):
            for losses_of in program.variants():
                for widens in (True, False):
                    try:
                        return compare(losses_of, widens)
                    except ThroughPython:
                        raise
                    except Exception as error:
                        errors.append(error)
                    if is_verdict(errors[-1]):  # Any other error may mean that it needs its dtype.
                        break
        raise next(filter(is_verdict, errors), errors[0])


class _Due(NamedTuple):
    everything: bool
    losses: bool  # Splitting the batch, with forward passes alone.
    suspicion: bool

    def run(self, comparison: BatchComparison) -> bool:
        if self.suspicion:
            comparison.confirm_suspicion()
        if self.everything:
            comparison.split_the_group(gradients=True)
        if self.everything or self.losses:
            comparison.split_the_batch(gradients=self.everything)
        if self.everything:
            comparison.force_escapes()
        return not comparison.is_partial


def findings(real: FollowedPass, is_complete: bool) -> Findings:
    log, records = real.log, real.batch.records
    sampled = [
        f"No gradient changes with the batch's size, order or padding: {records} records ran "
        "together, in halves, and some alone."
    ]
    if not is_complete:
        sampled = [
            "No gradient changes with the other records of a batch of the same size. Other sizes "
            "could not be compared, as Python takes a random branch for each record."
        ]
    sampled += [
        f"Values leave the tensors in {place}. The other records' were forced to extremes."
        for place in dict.fromkeys(escape.place for escape in log.escapes)
    ]
    sampled += [
        f"Records could not be followed through {place}, so every step is split and compared."
        for place in dict.fromkeys(log.gaps)
    ]
    if real.batch.has_python_values:
        sampled.append("The batch holds values outside tensors, which cannot be followed.")
    if log.crosses_ranks:
        sampled.append("Records are followed only as far as the first exchange between ranks.")
    followed = sum(not isinstance(operation, bool) for operation in log.operations)
    established = (
        f"In the {followed} operations that were followed, no record's values reach another "
        "record's loss. Every step's operations are followed in this way before it is released.",
        "They write no record's values to a parameter or a buffer.",
    )
    return Findings(established, tuple(sampled))
