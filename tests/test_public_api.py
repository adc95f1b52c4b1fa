"""Public names, arguments and flags are kept for good, so each change to them must be deliberate.

After adding one, run `python -m tests.test_public_api > tests/public_api.txt`.
"""

import argparse
import dataclasses
import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import eachgrad.cli
import eachgrad.compat

PACKAGES = ["", ".privacy", ".curvature", ".nn", ".nn.functional", ".parallel", ".export", ".rules"]
BUILT_FOR_THE_USER = {"PerSampleGradients", "GGN", "Hessian", "Block", "Site"}
ONLY_CONSTRUCTED = {"Form", "Dense", "Outer", "Rows"}


def public_modules():
    drop_ins = pkgutil.walk_packages(eachgrad.compat.__path__, "eachgrad.compat.")
    names = [f"eachgrad{name}" for name in PACKAGES]
    names += ["eachgrad.integrations.lightning", "eachgrad.integrations.transformers"]
    return names + sorted(module.name for module in drop_ins if "._" not in module.name)


def arguments(function):
    signature = inspect.signature(function)
    listed = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = str(inspect.Signature([p for p in listed if p.name not in ("self", "cls")]))
    return re.sub(r" at 0x\w+", "", text)


def is_documented(kind, name, member):
    """The API page shows fields, and what has a docstring. A drop-in's original documents it."""
    if kind.__module__.startswith("eachgrad.compat.") or name == "forward":
        return True
    is_field = name in getattr(kind, "__dataclass_fields__", getattr(kind, "_fields", ()))
    return is_field or (hasattr(member, "__get__") and bool(member.__doc__))


def members(kind):
    """Only those that eachgrad defines: torch's differ between its releases."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("eachgrad"):
            fields = dataclasses.fields(base) if dataclasses.is_dataclass(base) else ()
            found |= {field.name: None for field in fields} | dict(vars(base))
    for name, member in sorted(found.items()):
        if name == "__init__" and kind.__name__ not in BUILT_FOR_THE_USER:
            yield arguments(member)
        elif not name.startswith("_") and kind.__name__ not in ONLY_CONSTRUCTED:
            if not is_documented(kind, name, member):
                continue
            is_method = inspect.isfunction(getattr(member, "__func__", member))
            yield f".{name}{arguments(getattr(kind, name)) if is_method else ''}"


def names():
    described = set()
    for module in map(import_module, public_modules()):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_new = id(value) not in described
            described.add(id(value))
            yield path + (arguments(value) if is_new and inspect.isfunction(value) else "")
            if is_new and inspect.isclass(value):
                yield from (path + member for member in members(value))


def flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags(command)
        elif action.dest != "help":
            choices = f" {{{','.join(map(str, action.choices))}}}" if action.choices else ""
            yield f"{parser.prog} {' '.join(action.option_strings) or action.dest}{choices}"


def surface():
    parser = argparse.ArgumentParser(prog="eachgrad")
    commands = parser.add_subparsers()
    for module in pkgutil.iter_modules(eachgrad.cli.__path__, "eachgrad.cli."):
        import_module(module.name).add_commands(commands)
    return [*names(), *flags(parser)]


def test_the_public_surface_is_the_recorded_one():
    recorded = Path(__file__).with_name("public_api.txt").read_text(encoding="utf-8")
    assert surface() == recorded.splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")
