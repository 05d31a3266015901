"""Picks that outlive the cell and the kernel: their file, and the line that says what was restored.

A pick is a value that the user chose in a widget, and that differs from the one in the code. It is stored with the
argument that the code gave at the time, so that an argument which has been edited since then wins.

    {"nbtoolkit_picks": 1, "ControlPanel": {"lora_rank": {"pick": 8, "code": 4}}, "DataPicker": {...}}
"""

from __future__ import annotations

import json
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypedDict

import ipywidgets

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import PathLike, user_path, write_text
from nbtoolkit.common.messages import message_of
from nbtoolkit.widgets.base import set_visible
from nbtoolkit.widgets.wording import for_widgets, value_in_words

FORMAT = 1
_FORMAT_KEY = "nbtoolkit_picks"
_FILE_START = f'{{\n "{_FORMAT_KEY}"'.encode()
_LARGEST_FILE = 2**20


class Picks(ipywidgets.HBox):
    """The line above a widget's controls that lists its picks, with a Reset button. This class stores nothing.

    `earlier` holds the picks to restore, and `shown_path` is the file that the line says they are kept in.
    """

    def __init__(self, shown_path: PathLike | None = None, earlier: Mapping[str, object] | None = None) -> None:
        self.shown_path = shown_path
        self.earlier = dict(earlier or {})
        self._notices: list[markup.Html] = []
        self._text = ipywidgets.HTML(layout={"flex": "1 1 auto"})
        self.reset = ipywidgets.Button(
            description="Reset", tooltip="Go back to the values in the code", layout={"width": "auto", "flex": "none"}
        )
        super().__init__([self._text, self.reset], layout={"display": "none"})

    def restore(self, apply: Callable[[str, object], None], labels: Mapping[str, str]) -> None:
        """Apply the earlier picks in the order of `labels`, and say which came back and which could not."""
        restored = {}
        for name in labels:
            if name not in self.earlier:
                continue
            value = self.earlier[name]
            try:
                apply(name, value)
                restored[name] = value
            except ToolkitError as error:
                self._warn(f"Not restored: {_listed({name: value}, labels)}. " + message_of(error))
        self._draw(f"Restored from {self.shown_path}: {_listed(restored, labels)}." if restored else "")

    def keep(self, picked: Mapping[str, object], labels: Mapping[str, str]) -> None:
        """Store these picks in place of the earlier ones, and say so."""
        self._notices = []
        listing = ""
        try:
            self._store(picked)
            if picked and self.shown_path:
                listing = f"Kept in {self.shown_path}: {_listed(picked, labels)}."
        except ToolkitError as error:
            self._warn("These picks will be lost when the cell runs again. " + message_of(error))
        self._draw(listing)

    def _store(self, picked: Mapping[str, object]) -> None:
        """Write the picks to their file. A subclass that has one does that."""

    def _warn(self, message: str) -> None:
        self._notices.append(markup.notice("warning", for_widgets(message)))

    def _draw(self, listing: str) -> None:
        notices = [markup.notice("info", listing), *self._notices] if listing else self._notices
        self._text.value = "".join(notices)
        set_visible(self, bool(notices))
        set_visible(self.reset, bool(listing))


class PicksFile(Picks):
    """Picks that are kept in a JSON file.

    Several kinds of widget may share a file, each with its own `section`. `in_code` holds the widget's arguments.
    """

    def __init__(self, path: PathLike, section: str, in_code: Mapping[str, object], labels: Mapping[str, str]) -> None:
        self._path = user_path(path, "a file for the picks (remember)").absolute()
        super().__init__(path)
        self._section = section
        # After a trip through JSON, the arguments compare equal to the stored ones: a tuple has become a list.
        self._in_code = json.loads(json.dumps(in_code))
        try:
            self._load(labels)
        except ToolkitError as error:
            self._warn(message_of(error))

    def _load(self, labels: Mapping[str, str]) -> None:
        """Read the earlier picks, and drop those whose argument has been edited since."""
        outdated = {}
        for name, stored in _read_file(self._path).get(self._section, {}).items():
            if stored["code"] == self._in_code.get(name):
                self.earlier[name] = stored["pick"]
            else:
                outdated[name] = stored["pick"]
        if outdated:
            message = f"The code has changed, so it replaces what was picked earlier: {_listed(outdated, labels)}."
            self._notices.append(markup.notice("info", message))
            self._store(self.earlier)

    def _store(self, picked: Mapping[str, object]) -> None:
        write_section(self._path, self._section, picked, self._in_code)


class _StoredPick(TypedDict):
    pick: object
    code: object


class _DamagedPicksFile(ToolkitError):
    """A file that cannot be read began as a file of picks, so it may be written over."""


def read_section(path: Path, section: str) -> dict[str, object]:
    """The picks in one section of a file, whatever the code gave at the time."""
    return {name: stored["pick"] for name, stored in _read_file(path).get(section, {}).items()}


def write_section(path: Path, section: str, picked: Mapping[str, object], in_code: Mapping[str, object]) -> None:
    """Replace one section of a file, and keep the others. No file is made while there is nothing to keep."""
    try:
        sections = _read_file(path)
    except _DamagedPicksFile:
        sections = {}
    if not (picked or sections):
        return
    sections[section] = {name: _StoredPick(pick=value, code=in_code.get(name)) for name, value in picked.items()}
    write_text(path, json.dumps({_FORMAT_KEY: FORMAT, **sections}, indent=1) + "\n")


def _read_file(path: Path) -> dict[str, dict[str, _StoredPick]]:
    """All sections of a file. One that is missing or empty has none."""
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ToolkitError(f"Cannot read the picks in {path}: {error.strerror}.") from None
    if not content.strip():
        return {}
    try:
        return _parse_file(path, content)
    except (ValueError, KeyError, TypeError, AttributeError):
        began_as_picks = _FILE_START.startswith(content) or f'"{_FORMAT_KEY}"'.encode() in content[:40]
        if began_as_picks:
            raise _DamagedPicksFile(f"The picks in {path} are damaged, so these are the values in the code.") from None
        raise ToolkitError(
            f"{path} is not a file of picks, and is left alone. Rename it to keep picks there."
        ) from None


def _parse_file(path: Path, content: bytes) -> dict[str, dict[str, _StoredPick]]:
    """Decode a file. Every pick is taken apart, so that JSON of another shape fails here."""
    document = json.loads(content.strip())
    version = document.pop(_FORMAT_KEY)
    if version != FORMAT:
        raise ToolkitError(f"{path} has picks in format {version!r}; this release reads {FORMAT}. Upgrade it.")
    sections = {}
    for section, picks in document.items():
        sections[section] = {
            name: _StoredPick(pick=stored["pick"], code=stored["code"]) for name, stored in picks.items()
        }
    return sections


def _listed(picked: Mapping[str, object], labels: Mapping[str, str]) -> str:
    """Picks as text, such as "Dtype bf16, LoRA rank 8"."""
    return ", ".join(f"{labels.get(name, name)} {_pick_in_words(value)}" for name, value in picked.items())


def _pick_in_words(value: object) -> str:
    """A value that can be told from its label: a switch is on or off, and several words are in quotes."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, str) and len(words := value.split()) > 1:
        return f'"{textwrap.shorten(" ".join(words), 100, placeholder="…")}"'
    return value_in_words(value)
