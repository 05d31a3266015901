"""nbtoolkit doctor: check a machine, and exit with 1 if something is in error."""

from __future__ import annotations

import argparse
import dataclasses

from nbtoolkit.cli.outcome import Outcome
from nbtoolkit.hardware import doctor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--machine", metavar="FILE", help="check a saved machine, or a named one such as colab-t4")
    parser.add_argument("--save", metavar="FILE", help="save the machine as JSON for a bug report; it holds no secrets")


def run(args: argparse.Namespace) -> Outcome:
    checkup = doctor(args.machine)
    parts = [repr(checkup.machine), repr(checkup)]
    if args.save is not None:
        parts.append(f"Saved to {checkup.machine.save(args.save)}")
    data = {"machine": checkup.machine.to_dict(), "findings": [dataclasses.asdict(finding) for finding in checkup]}
    return Outcome("\n\n".join(parts), data, status=int(any(finding.severity == "error" for finding in checkup)))
