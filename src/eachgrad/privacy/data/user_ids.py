"""Which items belong to one person. The ids themselves are not kept."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from eachgrad.errors import InvalidArgument


@dataclass(frozen=True, eq=False)
class People:
    """People are numbered as they first appear. Person p has ``items[starts[p]:starts[p + 1]]``."""

    items: NDArray[np.int64]
    starts: NDArray[np.int64]

    @classmethod
    def of(cls, user_ids: Any, size: int) -> Self:
        ids = user_ids.tolist() if hasattr(user_ids, "tolist") else user_ids
        if not isinstance(ids, Iterable) or isinstance(ids, str | bytes | Mapping | Set):
            raise InvalidArgument(
                f"user_ids is a {type(user_ids).__name__}. Pass one id for each item, in the "
                "dataset's order, as a list, an array or a Series."
            )
        numbers: dict[Hashable, int] = {}
        try:
            owners = [numbers.setdefault(_plain(value), len(numbers)) for value in ids]
        except TypeError as error:
            raise InvalidArgument(
                f"user_ids holds an id that cannot be hashed ({error}). Use numbers, text or "
                "tuples of them."
            ) from None
        if len(owners) != size:
            raise InvalidArgument(
                f"user_ids has {len(owners)} ids, but the dataset has {size} items. Give one id "
                "for each item, and take the same subset of both."
            )
        _check_spelling(numbers, owners)
        each = np.array(owners, np.int64)
        return cls(each.argsort(kind="stable"), np.append(0, np.bincount(each).cumsum()))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def items_of(self, person: int) -> NDArray[np.int64]:
        return self.items[self.starts[person] : self.starts[person + 1]]

    def checksum(self) -> str:
        """Of which items share a person."""
        grouping = np.concatenate([self.starts, self.items]).astype("<i8")
        return hashlib.sha256(grouping.tobytes()).hexdigest()


def _plain(value: Any) -> Any:
    """A tensor hashes by its address, so equal ones would be different people."""
    if type(value) in (int, str):
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _check_spelling(numbers: Mapping[Hashable, int], owners: list[int]) -> None:
    """A person who is taken for two would be clipped twice. The errors quote no id."""
    spelled: dict[Hashable, int] = {}
    for value, person in numbers.items():
        if _is_missing(value):
            raise InvalidArgument(
                f"user_ids[{owners.index(person)}] is missing (None, NaN or blank), so that item's "
                "person is unknown. Give it an id, or leave the item out."
            )
        if (other := spelled.setdefault(_spelling(value), person)) != person:
            raise InvalidArgument(
                f"user_ids[{owners.index(other)}] and user_ids[{owners.index(person)}] differ only "
                "in their type or in spaces, so one person might count as two. Write each "
                "person's id in one way."
            )


def _is_missing(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_missing, value))
    if isinstance(value, str):
        return not value.strip()
    return value is None or (value == value) is not True  # pandas's NA is not even unequal.


def _spelling(value: Hashable) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(_spelling, value))
    return str(value).strip().removesuffix(".0") if isinstance(value, str | Real) else value
