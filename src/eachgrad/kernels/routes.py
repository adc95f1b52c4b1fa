"""The cheapest way, on a GPU, to one weight's norms and clipped sum.

Costs are for one sample, in multiplications. They do not depend on the number of samples, or a
record's rounding would. The rates are an H100's published ones.
"""

from enum import Enum
from functools import lru_cache

_PER_BYTE = {2: 100, 4: 10, 8: 8}  # Multiplications that take as long as moving one byte.
_GRAM_BYTES = 16  # Two float32 matrices, written and then read.
_WIDEST_GRAM = 1 << 14  # Longer inner products are seldom trusted, and would be done again.
_SQUARING = 32  # Multiplications on tensor cores that take as long as squaring one value.


class Route(Enum):
    WRITTEN = "written out"  # One product. Its result is read for the norm, and for the sum.
    GRAM = "Gram matrices"  # For the norm. The sum takes one product.
    RECOMPUTED = "product for the norm, and again for the sum"


@lru_cache(maxsize=1024)
def cheapest(
    positions: int, rows: int, columns: int, groups: int, held: int, itemsize: int
) -> Route:
    """Each group's gradient adds up `positions` outer products, from `held` values in all."""
    size, factors = groups * rows * columns, groups * positions * (rows + columns)
    if size <= held:
        return Route.WRITTEN  # It saves memory too, and takes the fewest launches.
    per_byte = _PER_BYTE[itemsize]
    unfolding = 2 * max(factors - held, 0) * itemsize
    moved = groups * positions**2 * _GRAM_BYTES + factors * itemsize + unfolding
    beyond_one_product = {
        Route.WRITTEN: per_byte * 3 * size * itemsize,
        Route.GRAM: positions * factors + per_byte * moved,
        Route.RECOMPUTED: (positions + _SQUARING) * size + per_byte * held * itemsize,
    }
    if rows + columns > _WIDEST_GRAM:
        del beyond_one_product[Route.GRAM]
    return min(beyond_one_product, key=beyond_one_product.__getitem__)
