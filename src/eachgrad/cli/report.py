"""``eachgrad report``: the privacy statement of a checkpoint or a saved report."""

import argparse
from pathlib import Path
from typing import Any

_EXAMPLES = """\
examples:
  eachgrad report run.pt
  eachgrad report run.pt --json > report.json"""


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="print the privacy statement of a checkpoint",
        description="Print what a private run guarantees, for whom, and what it does not cover.\n"
        "Epsilon is worked out afresh from the steps that the file has charged.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "file",
        type=Path,
        help="a checkpoint of PrivateTrainer or of the Opacus drop-in, or a report saved as JSON",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, which previous= can read")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    # Here, so that the other commands work without the privacy extra.
    from eachgrad.privacy import Report

    report = Report.load(arguments.file)
    print(report.to_json() if arguments.json else report)
