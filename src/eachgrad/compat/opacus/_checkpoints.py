"""Checkpoints with Opacus's keys. Those that Opacus itself wrote load too."""

from collections.abc import Mapping
from typing import Any

from eachgrad.compat.opacus.accountants import IAccountant
from eachgrad.errors import EachgradError, InvalidArgument
from eachgrad.privacy import checkpoint

_FORMAT = "eachgrad.compat.opacus.PrivacyEngine"
_VERSION = 1
_HEADER = "eachgrad"  # One key, to leave "format" and "version" to the user's own entries.
_ACCOUNTANT = "privacy_accountant_state_dict"

StatefulParts = Mapping[str, checkpoint.Stateful | None]


def save(
    file: checkpoint.File,
    accountant: IAccountant,
    module_state: Mapping[str, Any],
    parts: StatefulParts,
    extras: Mapping[str, Any],
    report: Mapping[str, Any],
) -> None:
    states = {f"{name}_state_dict": part.state_dict() for name, part in parts.items() if part}
    contents = checkpoint.plain({**extras, **states}) | {
        _HEADER: {"format": _FORMAT, "version": _VERSION, "report": report},
        _ACCOUNTANT: accountant.state_dict(),
        "module_state_dict": module_state,
    }
    checkpoint.write(file, contents)


def load(
    file: checkpoint.File,
    accountant: IAccountant,
    module: Any,
    parts: StatefulParts,
    module_options: Mapping[str, Any],
    load_options: Mapping[str, Any],
) -> dict[str, Any]:
    refused = [name for name in load_options if name != "map_location"]
    if refused:
        raise InvalidArgument(
            f"torch_load_kwargs may hold only map_location, not {refused}: eachgrad always loads "
            "with weights_only=True. Leave the others out."
        )
    contents = checkpoint.read(file, **load_options)
    if not isinstance(contents, dict) or _ACCOUNTANT not in contents:
        raise EachgradError(f"Cannot load {file}: save_checkpoint did not write it. Use another.")
    if _HEADER in contents:
        checkpoint.check_format(file, contents.pop(_HEADER), _FORMAT, _VERSION)
    loaded = {name: part for name, part in parts.items() if part is not None}
    states = {name: contents.pop(f"{name}_state_dict", None) for name in loaded}
    for name in (name for name, state in states.items() if state is None):
        raise EachgradError(
            f"Cannot load {file}: it was saved without {name}, which would stay as it is now. "
            f"If you mean that, leave {name}= out. Nothing has changed."
        )
    with checkpoint.all_or_nothing(file, {"module": module, **loaded}):
        module.load_state_dict(contents["module_state_dict"], **module_options)
        for name, part in loaded.items():
            part.load_state_dict(states[name])
        accountant.load_state_dict(contents[_ACCOUNTANT])
    return contents
