"""People as records: which of their items a step reads, and how those are laid out in passes.

What a person adds must not depend on anyone else. So each has a random stream of their own, and is
cut into parts only by their own size. A part never shares its pass.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from eachgrad import arguments
from eachgrad.errors import InvalidArgument
from eachgrad.privacy.data.batches import Records, Request, dataset_size
from eachgrad.privacy.data.collation import (
    BatchNotes,
    Collate,
    Collated,
    PersonInPass,
    Record,
    Row,
    Share,
    collated,
    stacked,
)
from eachgrad.privacy.data.user_ids import People
from eachgrad.privacy.mechanism.keystream import Stream
from eachgrad.privacy.randomness import seeded

Thing = TypeVar("Thing")


def records_of(
    dataset: Any,
    collate_fn: Collate | None,
    views: object,
    micro_batch: object,
    user_ids: Any,
    max_per_user: object,
) -> Records:
    """What a run samples and clips: people if there are ids, and otherwise items."""
    size, most = dataset_size(dataset), arguments.optional_count("micro_batch", micro_batch)
    given = dataset, collate_fn, arguments.count("views", views), most
    most_items = arguments.optional_count("max_per_user", max_per_user)
    if user_ids is not None:
        return PeopleRecords(*given, people=People.of(user_ids, size), most_items=most_items)
    if most_items is not None:
        raise InvalidArgument("max_per_user needs user_ids, with one id for each item. Pass both.")
    return Records(*given)


class _PersonPart(NamedTuple):
    member: PersonInPass
    rows: Record


@dataclass(frozen=True, kw_only=True)
class PeopleRecords(Records):
    """One record is a person, and ``micro_batch`` counts rows."""

    people: People
    most_items: int | None

    unit = "people"

    @property
    def size(self) -> int:
        return len(self.people)

    def settings(self) -> dict[str, object]:
        return {"the number of people": self.size, "max_per_user": self.most_items}

    def grouping(self) -> object:
        return self.people.checksum()

    def require_size(self, size: int) -> None:
        super().require_size(len(self.people.items))

    def requests(self, indices: Tensor, stream: Stream) -> list[Request]:
        most = max(1, self.most_in_a_pass // self.views)
        members = []
        for person in indices.tolist():
            items = self._chosen(person, stream)
            runs = [items[start : start + most] for start in range(0, len(items), most)]
            members += _in_parts(PersonInPass(person, items, len(items)), runs)
        groups = _in_passes(members, lambda member: member, lambda member: len(member.items), most)
        return list(map(_request, groups))

    def _chosen(self, person: int, stream: Stream) -> tuple[int, ...]:
        items = self.people.items_of(person)
        if self.most_items is not None and len(items) > self.most_items:
            generator = np.random.default_rng(stream.part(person).words(4))
            items = np.sort(generator.choice(items, self.most_items, replace=False))
        return tuple(items.tolist())

    def passes(self, request: Request) -> list[Collated]:
        members = request.members
        items = torch.tensor([item for member in members for item in member.items])
        if self.views <= self.most_in_a_pass and (batch := self._gathered(items)) is not None:
            counts = tuple(len(member.items) * self.views for member in members)
            shares = np.repeat([1 / (member.total * self.views) for member in members], counts)
            return [_of(members, stacked(batch, len(members), counts, shares))]
        with seeded(request.seed):
            with self._reading():
                pieces = [piece for member in members for piece in self._pieces(member)]
            groups = _in_passes(
                pieces, lambda p: p.member, lambda p: len(p.rows), self.most_in_a_pass
            )
            return [
                _of([p.member for p in group], collated(self.collate_fn, [p.rows for p in group]))
                for group in groups
            ]

    def _pieces(self, member: PersonInPass) -> list[_PersonPart]:
        """An item's rows stay together, unless they alone are too many for a pass."""
        most, runs = self.most_in_a_pass, []
        for item in member.items:
            for view in self._views_of(item):
                values = self._rows_of(item, view)
                share = Share(1 / (member.total * self.views * len(values)))
                rows = [Row(value, share) for value in values]
                runs += [rows[start : start + most] for start in range(0, len(rows), most)]
        records = [[row for run in group for row in run] for group in _packed(runs, len, most)]
        return list(map(_PersonPart, _in_parts(member, [member.items] * len(records)), records))

    def _rows_of(self, item: int, view: Any) -> list[Any]:
        """MONAI's collation takes any list for rows. To torch's, a list may be a row's fields."""
        is_monai = getattr(self.collate_fn, "__module__", "").startswith("monai.")
        if type(view) is not list:
            return [view]
        if not view:
            raise InvalidArgument(
                f"dataset[{item}] is an empty list, so it has no loss. Leave that item out."
            )
        return view if is_monai or all(isinstance(x, Mapping | tuple) for x in view) else [view]

    def first_rows(self) -> list[Any]:
        return self._rows_of(0, super().first_rows()[0])

    def sample(self, requests: list[Request]) -> Request:
        return _request(max((list(r.members) for r in requests), key=len, default=[self._one(0)]))

    def alone(self, index: int, notes: BatchNotes) -> Request:
        return _request([member for member in notes.members if member.person == index])

    def to_compare(self, indices: list[int], notes: BatchNotes, least: int) -> list[Record]:
        members = [*notes.members, *map(self._one, self._others(indices, least))]
        records = (self._pieces(member)[0].rows for member in members)
        with self._reading():
            return next(_packed(records, len, self.most_in_a_pass))

    def _one(self, person: int) -> PersonInPass:
        return PersonInPass(person, (int(self.people.items_of(person)[0]),), 1)


def _request(members: list[PersonInPass]) -> Request:
    return Request(torch.tensor([member.person for member in members]), None, tuple(members))


def _of(members: Iterable[PersonInPass], batch: Collated) -> Collated:
    batch.notes.members = tuple(members)
    return batch


def _in_parts(member: PersonInPass, runs: list[tuple[int, ...]]) -> list[PersonInPass]:
    if len(runs) == 1:
        return [member]
    return [
        member._replace(items=run, is_part=True, is_last=member.is_last and number == len(runs))
        for number, run in enumerate(runs, 1)
    ]


def _in_passes(
    things: list[Thing],
    member: Callable[[Thing], PersonInPass],
    size: Callable[[Thing], int],
    most: int,
) -> list[list[Thing]]:
    """Whole people by their size, so that equal ones are averaged together; then parts, in turn."""
    whole = sorted((thing for thing in things if not member(thing).is_part), key=size)
    return [*_packed(whole, size, most), *([thing] for thing in things if member(thing).is_part)]


def _packed(
    things: Iterable[Thing], size: Callable[[Thing], int], most: int
) -> Iterator[list[Thing]]:
    group: list[Thing] = []
    filled = 0
    for thing in things:
        if group and filled + size(thing) > most:
            yield group
            group, filled = [], 0
        group.append(thing)
        filled += size(thing)
    if group:
        yield group
