"""Which slices of a tensor each rank holds."""

from dataclasses import dataclass, replace
from itertools import pairwise

from eachgrad.errors import InvalidArgument
from eachgrad.parallel.ranks import Holdings, Ranks


@dataclass(frozen=True)
class Partition:
    """Rank r holds the indices ``bounds[r]:bounds[r + 1]`` of dimension ``dim``."""

    ranks: Ranks
    dim: int
    bounds: tuple[int, ...]

    @classmethod
    def chunked(cls, ranks: Ranks, dim: int, size: int) -> "Partition":
        """DTensor's own: full chunks first, which may leave the last ranks with nothing."""
        chunk = -(-size // ranks.size)
        return cls(ranks, dim, tuple(min(rank * chunk, size) for rank in range(ranks.size + 1)))

    @classmethod
    def usual(cls, ranks: Ranks, dim: int, size: int) -> "Partition":
        """Channels line up with the weights' chunks if they can; all else is shared out evenly."""
        chunked = cls.chunked(ranks, dim, size)
        if dim < 2 and chunked.narrowest:
            return chunked
        return cls(ranks, dim, tuple(-(-r * size // ranks.size) for r in range(ranks.size + 1)))

    @property
    def size(self) -> int:
        return self.bounds[-1]

    @property
    def spans(self) -> list[tuple[int, int]]:
        return list(pairwise(self.bounds))

    @property
    def own(self) -> tuple[int, int]:
        return self.spans[self.ranks.rank]

    @property
    def narrowest(self) -> int:
        return min(stop - start for start, stop in self.spans)

    @property
    def holdings(self) -> Holdings:
        return tuple((span,) for span in self.spans)

    @property
    def everything(self) -> Holdings:
        return (((0, self.size),),) * self.ranks.size

    def moved(self, dim: int) -> "Partition":
        return replace(self, dim=dim)

    def scaled(self, numerator: int, denominator: int = 1) -> "Partition | None":
        """The same cuts in a finer or coarser unit, or None if one falls inside a new index."""
        if any(bound * numerator % denominator for bound in self.bounds):
            return None
        return replace(self, bounds=tuple(b * numerator // denominator for b in self.bounds))

    def resized(self, size: int, place: str) -> "Partition":
        """That of an operation's result. Every rank raises alike if it has an empty shard."""
        partition = self if size == self.size else Partition.usual(self.ranks, self.dim, size)
        if not partition.narrowest:
            raise InvalidArgument(
                f"{place}: dimension {self.dim} would have length {size}, which leaves an empty "
                f"shard on {self.ranks.size} ranks. Use fewer ranks, a larger input or another "
                "split."
            )
        return partition

    def check_halo(self, halo: int, place: str) -> None:
        if self.ranks.size > 1 and halo > self.narrowest:
            raise InvalidArgument(
                f"{place}: its halo of {halo} rows is wider than a shard, which has "
                f"{self.narrowest} of the {self.size} rows. Use fewer ranks, a larger input or a "
                "channel split."
            )
