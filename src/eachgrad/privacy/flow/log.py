"""What a trail notes of one pass through the user's code, beside the marks."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from eachgrad import internals
from eachgrad.privacy.flow.marks import Marks
from eachgrad.privacy.flow.places import Place, SourceLine


@dataclass(eq=False)
class Batch:
    """The records that some marks count. Marks of two batches never agree."""

    records: int
    views: int | tuple[int, ...] = 1  # The rows of every record, or of each.
    is_reordered: bool = False  # Whether row n may no longer be record n's.
    has_python_values: bool = False  # Such as text or arrays, which carry no marks.
    has_sparse_tensors: bool = False
    is_finished: bool = False

    @property
    def rows(self) -> int:
        return self.records * self.views if isinstance(self.views, int) else sum(self.views)


class SharedWithPython(NamedTuple):
    tensor: Tensor
    values: Tensor
    version: int

    @classmethod
    def of(cls, tensor: Tensor) -> "SharedWithPython":
        return cls(tensor.detach(), tensor.detach().clone(), internals.version(tensor))


class Escape(NamedTuple):
    """A value that left the tensors: for Python, a shape or an offset."""

    place: Place
    source: Place  # Where records met in it. If they have not, the place itself.
    is_branch: bool
    line: SourceLine  # The one that reads it, even if that is in torch's own Python.
    shared: "SharedWithPython | None" = None

    def was_written(self) -> bool:
        """Whether NumPy has since changed the tensor whose memory it was given."""
        if self.shared is None or internals.version(self.shared.tensor) != self.shared.version:
            return False
        return not self.shared.tensor.isclose(self.shared.values, 0, 0, equal_nan=True).all()


@dataclass
class TrialDetails:
    numbers: list[tuple[Place, list[Any]]] = field(default_factory=list)  # With ranges' ends.
    marks_by_shape: dict[tuple[int, ...], Marks] = field(default_factory=dict)


@dataclass
class PassLog:
    operations: list[Any] = field(default_factory=list)  # With the answer of each branch.
    numbers: list[Any] = field(default_factory=list)  # Those that Python put into the arithmetic.
    escapes: list[Escape] = field(default_factory=list)
    gaps: list[Place] = field(default_factory=list)  # Where marks cannot settle the matter.
    draws: dict[Place, Tensor] = field(default_factory=dict)  # Single ones may pick a branch.
    moves: list[Place] = field(default_factory=list)  # Where rows changed places.
    arranged_by: set[str] = field(default_factory=set)
    crosses_ranks: bool = False
    details: TrialDetails | None = None  # Kept on request, as they take time.
