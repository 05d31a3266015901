"""The command line, `nbtoolkit COMMAND`.

A command NAME is two functions in its group's module: `add_NAME_arguments(parser)` and `run_NAME(args) -> Outcome`.
Beside the flags, `args` has `terminal`, which shows progress and words messages with the command's flags.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from nbtoolkit import __version__
from nbtoolkit.cli.terminal import Terminal
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import message_of

# Each command's group, whose module GROUP_commands.py holds it, and its summary.
COMMANDS = {
    "doctor": ("setup", "check this machine and print a fix for each problem"),
    "selftest": (
        "setup",
        "run the whole pipeline on this machine with a random model, and exit with 1 if anything is off",
    ),
    "plan": ("training", "resolve a recipe for a machine and say whether it fits"),
    "data": ("data", "show what would be trained on"),
    "audit": ("data", "find duplicates, contradictions, leaks and wrong labels in the data"),
    "synthesize": ("data", "have a larger model make training rows from documents, prompts or examples"),
    "train": ("training", "fine-tune a model"),
    "generate": ("model", "answer prompts with a model or a run"),
    "evaluate": ("model", "score a run against what came before it, and against cheap baselines"),
    "export": ("model", "write a run as an adapter, a merged model or a GGUF file"),
    "code": ("model", "write a run as a script or notebook that needs only transformers, peft and trl"),
    "launch": ("training", "train on several devices, or write a job for a cluster"),
    "notebooks": ("setup", "write the example notebooks to a folder, ready for Colab or anywhere else"),
}

_STATUS_OF_A_MISTAKE = 2
_STATUS_OF_AN_INTERRUPT = 130


@dataclass(frozen=True)
class Outcome:
    """What a command gives: the same result as `text` for people and as `data` for --json, and the exit status."""

    text: str
    data: object
    status: int = 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, print its result and return its exit status. Progress and errors go to standard error."""
    words = list(sys.argv[1:] if argv is None else argv)
    args = _parser(chosen=words[0] if words else None).parse_args(words)
    terminal: Terminal = args.terminal
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output carries the result alone.
            outcome: Outcome = args.run(args)
    except ToolkitError as error:
        print(f"nbtoolkit: {terminal.worded(message_of(error))}", file=sys.stderr)
        return _STATUS_OF_A_MISTAKE
    except KeyboardInterrupt as interrupt:
        print(f"nbtoolkit: {terminal.worded(message_of(interrupt)) or 'Interrupted.'}", file=sys.stderr)
        return _STATUS_OF_AN_INTERRUPT

    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' text may not exist in the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    print(json.dumps(outcome.data, indent=2, default=str) if args.json else outcome.text)
    return outcome.status


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    """The parser of all commands. Only the chosen one is imported and gets its flags, so that --help starts quickly."""
    parser = argparse.ArgumentParser(
        prog="nbtoolkit", description="Fine-tune a language model on the hardware you have."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (group, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{group}_commands")
            getattr(module, f"add_{name}_arguments")(command)
            command.add_argument("--json", action="store_true", help="print the result as JSON")
            command.set_defaults(run=getattr(module, f"run_{name}"), terminal=Terminal(command))
    return parser
