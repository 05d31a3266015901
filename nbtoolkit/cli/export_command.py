"""``nbtoolkit export``"""

from __future__ import annotations

import argparse

from nbtoolkit import api
from nbtoolkit.cli.outcome import Outcome
from nbtoolkit.display import listening
from nbtoolkit.events import Event, Note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="a run folder")
    parser.add_argument("path", metavar="PATH", help="the folder or .gguf file to write")
    parser.add_argument("--format", help="adapter, merged or gguf (default: gguf for a .gguf path, else merged)")
    parser.add_argument("--precision", help="the stored type, such as bf16, or q8_0 and q4_k_m for gguf")
    parser.add_argument("--base", default="trained", help="merge into the trained (default) or the original weights")
    parser.add_argument("--overwrite", action="store_true", help="replace what is at PATH")
    parser.add_argument("--no-check", action="store_true", help="do not compare the export with the trained model")
    parser.add_argument("--model", dest="base_model", help="where the run's base model is now, if it has moved")
    parser.add_argument("--device", help="where to merge (default: cpu)")
    parser.add_argument("--trust-remote-code", action="store_true")


def run(args: argparse.Namespace) -> Outcome:
    names = ("format", "precision", "base", "overwrite", "base_model", "device", "trust_remote_code")
    options = {name: getattr(args, name) for name in names if getattr(args, name)}
    notes = []
    with listening("auto") as terminal:

        def listen(event: Event) -> None:
            terminal(event)
            if isinstance(event, Note):
                notes.append({"severity": event.severity, "message": event.message})

        path = api.export(args.source, args.path, check=not args.no_check, progress=listen, **options)
    return Outcome(str(path), {"path": path, "notes": notes})
