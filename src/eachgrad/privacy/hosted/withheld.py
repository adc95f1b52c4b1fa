"""What the user's code and the framework get in place of a raw training value."""

from typing import Any, NoReturn, Self

from eachgrad.errors import EachgradError
from eachgrad.privacy.containers import Opaque

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor"
_OTHER_OPERATORS = "neg pos abs invert round call getitem setitem eq ne lt le gt ge"
_READS = "bool int float index complex len iter contains hash"


class Withheld(Opaque):
    """Whatever is computed from it is withheld too, so code that only logs it runs unchanged.

    Nothing can depend on it unnoticed: a branch, a conversion or a write to a tensor raises.
    """

    def __init__(self, what: str, prints: bool = True) -> None:
        self._what, self._prints = what, prints

    def refusal(self) -> EachgradError:
        return EachgradError(
            f"The code needs {self._what}, which is withheld, since ε does not cover raw training "
            "values. Base it on the trainer's step count or on public data, or follow the loss "
            "with privacy=dict(log=True)."
        )

    def _absorb(self, *args: Any, **kwargs: Any) -> Self:
        return self

    def _refuse(self, *args: Any) -> NoReturn:
        raise self.refusal()

    def __getattr__(self, name: str) -> Self:
        if name.startswith("_"):  # Libraries look for their protocols by such names.
            raise AttributeError(name)
        return self

    def __repr__(self) -> str:
        return "<withheld>" if self._prints else self._refuse()

    def __format__(self, specification: str) -> str:
        return repr(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        given += [item for some in given if isinstance(some, list | tuple) for item in some]
        found = next(value for value in given if isinstance(value, cls))
        name = getattr(func, "__name__", "")
        writes = name.startswith(("__i", "__set")) or name.endswith("_") != name.endswith("__")
        if writes or "out" in (kwargs or {}):
            raise found.refusal()
        return found


for _name in (*_ARITHMETIC.split(), *_OTHER_OPERATORS.split()):
    setattr(Withheld, f"__{_name}__", Withheld._absorb)
for _name in _ARITHMETIC.split():
    setattr(Withheld, f"__r{_name}__", Withheld._absorb)
for _name in _READS.split():
    setattr(Withheld, f"__{_name}__", Withheld._refuse)


def without_withheld(values: Any) -> dict[str, Any]:
    """The entries of a log that may be shown."""
    if isinstance(values, Withheld):
        return {}
    return {name: value for name, value in values.items() if not isinstance(value, Withheld)}
