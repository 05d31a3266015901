"""Naming a model to use: a run folder, or an untrained model."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from nbtoolkit import api
from nbtoolkit.recipe import Recipe

if TYPE_CHECKING:
    from nbtoolkit.model.handle import Model


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="a run folder, or a model's Hub name or folder")
    parser.add_argument("--model", help="where the run's base model is now, if it has moved")
    parser.add_argument("--device")
    parser.add_argument("--dtype")
    parser.add_argument("--trust-remote-code", action="store_true")


def model_from(args: argparse.Namespace) -> Model:
    given = {
        name: getattr(args, name) for name in ("model", "device", "dtype", "trust_remote_code") if getattr(args, name)
    }
    folder = Path(args.source).expanduser()
    if folder.is_dir() and not (folder / "config.json").exists():
        return api.load_run(folder, **given)
    # Answering needs far less memory than the training that a plan is made for, so a pending quantization stays so.
    return api.load(Recipe(args.source).replace(**given), force=True)
