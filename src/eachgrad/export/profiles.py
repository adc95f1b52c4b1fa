"""The range of input shapes that a TensorRT engine is built for."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from eachgrad.errors import InvalidArgument
from eachgrad.export.report import Port

Shape = tuple[int, ...]
ShapeRanges = Mapping[str, Sequence[int] | Sequence[Sequence[int]]]


class Range(NamedTuple):
    minimum: Shape
    optimal: Shape
    maximum: Shape


def shape_ranges(inputs: Sequence[Port], shapes: ShapeRanges | None) -> dict[str, Range]:
    """Check ``shapes`` against a file's inputs, and return a range for each dynamic one."""
    shapes = {} if shapes is None else shapes
    listed = "; ".join(map(str, inputs))
    if not isinstance(shapes, Mapping):
        raise InvalidArgument(
            f"shapes must be a dict from input names to shapes. Inputs: {listed}."
        )
    for name in shapes:
        if all(name != port.name for port in inputs):
            raise InvalidArgument(f"The file has no input {name!r}. Its inputs are {listed}.")
    ranges = {}
    for port in inputs:
        if port.shape is None:
            raise InvalidArgument(f"Input {port.name} has no rank. Declare its shape in the file.")
        dynamic = not all(map(_is_fixed, port.shape))
        if port.name in shapes:
            given = _range(port, shapes[port.name])
            if dynamic:
                ranges[port.name] = given
        elif dynamic:
            raise InvalidArgument(
                f"Input {port} is dynamic. Give its minimum, optimal and maximum shapes, "
                "in shapes= or with --shape."
            )
    _check_named_sizes(inputs, ranges)
    return ranges


def _is_fixed(size: int | str | None) -> bool:
    return isinstance(size, int) and size >= 0


def _is_shape(shape: object) -> bool:
    return isinstance(shape, Sequence) and all(type(size) is int and size >= 0 for size in shape)


def _range(port: Port, given: object) -> Range:
    three = [given] * 3 if _is_shape(given) else given
    if not isinstance(three, Sequence) or len(three) != 3 or not all(map(_is_shape, three)):
        raise InvalidArgument(
            f"The shapes of {port.name} are {given!r}. Give one shape, or three: the minimum, the "
            "optimal and the maximum, each a tuple of sizes."
        )
    result, declared = Range(*map(tuple, three)), port.shape or ()
    for label, shape in result._asdict().items():
        if len(shape) != len(declared) or any(
            _is_fixed(fixed) and size != fixed for size, fixed in zip(shape, declared, strict=True)
        ):
            raise InvalidArgument(
                f"The {label} shape {list(shape)} does not fit input {port}. "
                "Keep its rank and its fixed sizes."
            )
    for axis, (low, best, high) in enumerate(zip(*result, strict=True)):
        if not low <= best <= high:
            raise InvalidArgument(
                f"Axis {axis} of {port.name} has minimum {low}, optimal {best} and maximum {high}. "
                "Give them in rising order."
            )
    return result


def _check_named_sizes(inputs: Sequence[Port], ranges: Mapping[str, Range]) -> None:
    """TensorRT takes sizes with one name to be equal, at each of the three shapes."""
    first: dict[str, tuple[str, Shape]] = {}
    for port in inputs:
        for axis, size in enumerate(port.shape or ()):
            if isinstance(size, str):
                values = tuple(shape[axis] for shape in ranges[port.name])
                owner, earlier = first.setdefault(size, (port.name, values))
                if earlier != values:
                    raise InvalidArgument(
                        f"The size {size!r} is {earlier} in {owner} but {values} in {port.name}. "
                        "Give it the same minimum, optimal and maximum in both."
                    )
