"""A run's readable name: the one that the user gave it, or else one made of its method, its data and its start.

A given name is a file of its own in the run's folder. So renaming changes no path, and is safe during training.
"""

from __future__ import annotations

import contextlib
import datetime
from pathlib import Path, PureWindowsPath

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import write_text, writing
from nbtoolkit.data.records import shortened
from nbtoolkit.runs.folder import NAME, RunRecord

LONGEST_NAME = 60


def name_of(directory: Path, record: RunRecord) -> str:
    """The name of the run in `directory`, such as "SFT on tickets, Mar 4 14:05:09" if it was given none."""
    with contextlib.suppress(OSError, ValueError):
        given = _on_one_line((directory / NAME).read_text(encoding="utf-8-sig"))
        if given:
            return shortened(given, width=LONGEST_NAME)
    name = str(record.settings.get("method", "sft")).upper()
    if record.data_name:
        file_name = PureWindowsPath(record.data_name).stem  # It knows both kinds of slash.
        name += f" on {shortened(_on_one_line(file_name), width=24)}"
    try:
        began = datetime.datetime.fromisoformat(record.created).astimezone()
    except ValueError:
        return directory.name
    return f"{name}, {began:%b} {began.day} {began:%H:%M:%S}"


def rename(directory: Path, name: str) -> None:
    """Give the run in `directory` a name. An empty one brings back the name that it had at first."""
    name = _on_one_line(name)
    if len(name) > LONGEST_NAME:
        raise ToolkitError(f"The name has {len(name):,} characters, and may have {LONGEST_NAME}. Shorten it.")
    if name:
        write_text(directory / NAME, f"{name}\n")
    else:
        with writing(directory / NAME):
            (directory / NAME).unlink(missing_ok=True)


def _on_one_line(text: str) -> str:
    """The text with single spaces in place of line breaks and control characters."""
    return " ".join("".join(" " if ord(letter) < 32 or 127 <= ord(letter) < 160 else letter for letter in text).split())
