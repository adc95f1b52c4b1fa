"""One call of an operator, as a rule for its marks sees it, and the table of those rules."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eachgrad import internals
from eachgrad.privacy.flow.marks import Marks, public

_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")


class Operator:
    """What the schema and tags of one of torch's operators say."""

    def __init__(self, func: Any) -> None:
        schema = internals.schema(func)
        self.func = func
        self.name: str = func.overloadpacket.__name__.rstrip("_")
        self.argument_names = [argument.name for argument in schema.arguments]
        self.defaults = {a.name: a.default_value for a in schema.arguments}
        self.writes = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        self.out_names = [a.name for a in schema.arguments if a.is_out]
        self.is_pointwise = torch.Tag.pointwise in func.tags
        self.is_random = torch.Tag.nondeterministic_seeded in func.tags
        self.decides_shape = torch.Tag.dynamic_output_shape in func.tags
        self.returns_numbers = torch.Tag.data_dependent_output in func.tags
        self.only_checks = not (schema.returns or self.writes)
        self.is_collective = "c10d" in func.namespace
        self.is_view = (
            func.is_view
            or torch.Tag.inplace_view in func.tags
            or self.name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
        )

    def bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.argument_names, args, strict=False)), **kwargs}

    def written(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        if self.name in _BATCH_NORMS:
            given = self.bound(args, kwargs)  # Its schema does not own up to these.
            return tensors_among([given["running_mean"], given["running_var"]] * given["training"])
        if not self.writes:
            return []
        given = self.bound(args, kwargs)
        return tensors_among([given[name] for name in self.writes])


operator_of = cache(Operator)


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int):
            found += tensors_among(value)
    return found


class Operation:
    """``operation["dim"]`` is an argument by its name, and ``operation[0]`` by its position."""

    def __init__(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        marked: Mapping[int, Marks],
        outputs: Sequence[Tensor],
    ) -> None:
        self.operator, self.args, self.kwargs, self.outputs = operator, args, kwargs, outputs
        self.marked = marked  # By the id of each argument that has marks.

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return self.operator.bound(self.args, self.kwargs)

    def __getitem__(self, key: str | int) -> Any:
        return self.arguments.get(key) if isinstance(key, str) else self.args[key]

    def marks(self, value: Any) -> Marks:
        found = self.marked.get(id(value))
        return public(getattr(value, "ndim", 0)) if found is None else found

    def is_marked(self, value: Any) -> bool:
        return id(value) in self.marked


def values_of(index: Tensor) -> NDArray[Any]:
    """This waits for the device, so rules call it only for an index that runs across records."""
    return np.asarray(index.detach().cpu().numpy())


MarkRule: TypeAlias = Callable[[Operation], Marks | list[Marks] | None]
"""Gives the marks of all outputs, or of each. None leaves them to be measured."""

AnyRule = TypeVar("AnyRule", bound=MarkRule)

RULES: dict[str, MarkRule] = {}
COARSE: set[str] = set()
"""Operators whose rule may see mixing where there is none. Measuring then decides."""

BY_SHAPES: set[MarkRule] = set()
"""Rules that read no values, so that their answers can be remembered."""


def rule(
    names: str, coarse: bool = False, reads_values: bool = False
) -> Callable[[AnyRule], AnyRule]:
    def register(function: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(names.split(), function))
        COARSE.update(names.split() if coarse else ())
        BY_SHAPES.update(() if reads_values else [function])
        return function

    return register
