"""The ``eachgrad`` command.

Each module of this package has ``add_commands(commands)``, which adds its parsers and gives each
a default ``run(arguments)``.
"""

import argparse
import pkgutil
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from eachgrad.errors import EachgradError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="eachgrad",
        description="Plan and report privacy budgets, and prepare models for deployment.",
        epilog="For a command's arguments and an example, run: eachgrad COMMAND --help",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}").add_commands(commands)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except (EachgradError, ModuleNotFoundError, OSError) as error:
        print(f"eachgrad: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
