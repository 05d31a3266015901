"""``nbtoolkit notebooks``: copy the example notebooks out of the package."""

from __future__ import annotations

import argparse
from pathlib import Path

from nbtoolkit.cli.outcome import Outcome
from nbtoolkit.errors import ToolkitError
from nbtoolkit.files import write_text

_PACKAGE = Path(__file__).parents[1]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="the folder to copy them to; it is made if need be")
    parser.add_argument("--overwrite", action="store_true", help="replace notebooks that are already there")


def run(args: argparse.Namespace) -> Outcome:
    # A wheel has them inside the package, and a checkout beside it.
    sources = sorted(_PACKAGE.glob("notebooks/*.ipynb")) or sorted(_PACKAGE.parent.glob("notebooks/[0-9]*.ipynb"))
    if not sources:
        raise ToolkitError(f"The copy of the toolkit in {_PACKAGE} has no notebooks. Install it from its wheel.")
    result: dict[str, list[str]] = {"copied": [], "kept": []}
    for source in sources:
        target = Path(args.directory).expanduser() / source.name
        stays = target.exists() and not args.overwrite
        if not stays:
            write_text(target, source.read_text(encoding="utf-8"))
        result["kept" if stays else "copied"].append(str(target))
    lines = [f"Copied {path}" for path in result["copied"]]
    lines += [f"Kept {path}, which was already there; --overwrite replaces it." for path in result["kept"]]
    return Outcome("\n".join(lines), result)
