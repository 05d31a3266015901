"""`DataPicker`: a path or an upload, and controls for the arguments of `load_data`."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ipywidgets
import traitlets

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError, one_of, refused
from nbtoolkit.common.files import PathLike, user_path
from nbtoolkit.data import Data, load_data
from nbtoolkit.data.columns import UnclearColumns, listed, normalize_name
from nbtoolkit.data.images import IMAGE_ENDINGS, path_of
from nbtoolkit.data.layouts.fields import LayoutOptions
from nbtoolkit.data.readers.sources import open_source
from nbtoolkit.data.records import Fields, Reading, as_text, shortened
from nbtoolkit.events import Event, Progress
from nbtoolkit.methods import method_named
from nbtoolkit.widgets.base import PAST_THE_LABELS, Panel, labelled, set_notice, wrapping_row
from nbtoolkit.widgets.picks import Picks, PicksFile
from nbtoolkit.widgets.uploader import UPLOAD_FOLDER, Uploader
from nbtoolkit.widgets.wording import CONTROL_LABELS, for_widgets

LoadArguments = dict[str, Any]
"""Keyword arguments of `load_data`, which are also stored as JSON."""

# Each control's label, by its name as an attribute of the picker and in a file of picks.
_LABELS = {
    "path": "Data",
    "prompt": CONTROL_LABELS["prompt"],
    "response": CONTROL_LABELS["response"],
    "image": CONTROL_LABELS["image"],
    "system": CONTROL_LABELS["system"],
    "encoding": CONTROL_LABELS["encoding"],
    "skip": CONTROL_LABELS["on_error"],
    "ignore": CONTROL_LABELS["ignore"],
    "parse_chat": CONTROL_LABELS["parse_chat"],
}
# The dropdowns' entries besides the columns, as (text, value).
_DETECT = ("Find the column by its name", None)
_NO_COLUMN = {
    "prompt": [("None: the answer is plain text, or is about an image alone", "")],
    "response": [("None: prompts alone, for GRPO", "")],
    "image": [],
}
COLUMN_ARGUMENTS = tuple(_NO_COLUMN)

ENCODING_HINT = "Optional: if letters look wrong, try utf-8 or cp1250"

_RECORDS_SHOWN = 3
_COLUMNS_SHOWN = 30


class DataPicker(Panel):
    """Choose a file and how it is read. `value` is the `Data`, or None while nothing loads.

    Uploads are kept in the folder "uploads".

    path: a file, a folder (also an imagefolder) or a Hub data set to start with.
    prompt, response, system, image, on_error, encoding, ignore, parse_chat: as in `load_data`. `image` is one column.
    remember: a file's name. The picks come back from it when the cell runs again, unless their argument was edited.

    >>> picker = nbt.DataPicker("tickets.csv", prompt="text", response="category")
    >>> picker.value
    """

    value = traitlets.Instance(Data, allow_none=True)

    def __init__(
        self,
        path: PathLike = "",
        *,
        prompt: str | None = None,
        response: str | None = None,
        system: str | None = None,
        image: str | None = None,
        on_error: str = "raise",
        encoding: str | None = None,
        ignore: str | Iterable[str] = (),
        parse_chat: bool = False,
        remember: PathLike | None = None,
    ) -> None:
        if not isinstance(path, str):  # Bad text is shown under the box, where it can be corrected.
            path = user_path(path, "the data")
        on_error = one_of("raise", "skip")("on_error", on_error)
        # A text box cannot tell system="" from no argument, nor a comma in a name from one between names.
        self._removes_system = system == ""
        self._ignored_in_code = _split_names(ignore) if isinstance(ignore, str) else list(ignore)
        self._values_in_code: dict[str, object] = {
            "path": os.fspath(path),
            "prompt": prompt,
            "response": response,
            "image": image,
            "system": system or "",
            "encoding": encoding or "",
            "skip": on_error == "skip",
            "ignore": ", ".join(self._ignored_in_code),
            "parse_chat": parse_chat,
        }
        self.picks = Picks() if remember is None else PicksFile(remember, "DataPicker", self._values_in_code, _LABELS)
        super().__init__()
        self.on_read: Callable[[], None] = lambda: None
        """Called after each reading, also one that fails or gives the same rows."""
        self.needs_columns = False
        """Whether the file is fine, and only waits for the user to choose the prompt and the answer."""
        self._needs_answers = True
        self._columns: list[str] = []
        # While the picker itself writes to its controls, their changes are not the user's edits.
        self._is_writing = False

        self._make_controls()
        for name, value in self._values_in_code.items():
            self._set_control(name, value)
        self.picks.restore(self._set_control, _LABELS)
        self._connect_and_show()
        self.guarded(self._read)()

    @property
    def source(self) -> str:
        """The path or name that is read."""
        return typed_path(self.path.value)

    @property
    def upload(self) -> ipywidgets.FileUpload:
        return self._uploader.button

    @property
    def arguments(self) -> LoadArguments:
        """The picks as arguments of `load_data`, without those that are at their default."""
        arguments: LoadArguments = {name: column for name, column in self._chosen_columns.items() if column is not None}
        if self._system_prompt() or self._removes_system:
            arguments["system"] = self._system_prompt()
        if self.skip.value:
            arguments["on_error"] = "skip"
        if encoding := self.encoding.value.strip():
            arguments["encoding"] = encoding
        if ignored := self._ignored_fields():
            arguments["ignore"] = ignored
        if self.parse_chat.value:
            arguments["parse_chat"] = True
        return arguments

    def follow_method(self, method: str) -> None:
        """Read as `train` does for this method. For GRPO that is prompts alone, if no column is clearly the answer."""
        needed_answers = self._needs_answers
        self._needs_answers = method_named(method).needs_answers
        has_failed = self.value is None and bool(self.source)
        if has_failed and needed_answers and not self._needs_answers:
            self.guarded(self._read)()

    def restore(self, source: str, arguments: LoadArguments) -> None:
        """Set every control from what `source` and `arguments` gave earlier, and read the data."""
        self._set_all_controls(
            {
                **{name: arguments.get(name) for name in _NO_COLUMN},
                "system": arguments.get("system", ""),
                "encoding": arguments.get("encoding", ""),
                "path": source,
                "ignore": ", ".join(arguments.get("ignore", ())),
                "skip": "on_error" in arguments,
                "parse_chat": "parse_chat" in arguments,
            }
        )
        self.guarded(self._remember_and_read)()

    def summary(self) -> str:
        return "DataPicker: no data chosen" if self.value is None else repr(self.value)

    def report(self, message: str) -> None:
        super().report(message)
        if message and self.needs_columns:
            set_notice(self.problem, "info", self.error)

    # The controls

    def _make_controls(self) -> None:
        self.path = _text_box("path", "Type a file, a folder or a Hub data set's name, and press Enter")
        self._uploader = Uploader(self._on_upload, self.guarded)
        self.reload = ipywidgets.Button(description="Read the file again")
        self.prompt = labelled(ipywidgets.Dropdown, _LABELS["prompt"], options=[_DETECT])
        self.response = labelled(ipywidgets.Dropdown, _LABELS["response"], options=[_DETECT])
        self.image = labelled(ipywidgets.Dropdown, _LABELS["image"], options=[_DETECT])
        self.system = labelled(ipywidgets.Textarea, _LABELS["system"], rows=2, continuous_update=False)
        self.system.placeholder = "Optional: text, or a column's name. Then click outside the box"
        self.ignore = _text_box("ignore", "Optional: columns to leave out, with commas between")
        self.encoding = _text_box("encoding", ENCODING_HINT)
        self.skip = labelled(ipywidgets.Checkbox, _LABELS["skip"])
        self.parse_chat = labelled(ipywidgets.Checkbox, _LABELS["parse_chat"])
        self.rows = ipywidgets.HTML()

    def _connect_and_show(self) -> None:
        columns = [self.prompt, self.response, self.image, self.system]
        options = [self.ignore, self.encoding, self.skip, self.parse_chat]
        self._observe_edits(self.path, self._on_new_path)
        for control in columns + options:
            self._observe_edits(control, self._remember_and_read)
        self.picks.reset.on_click(self.guarded(self._reset))
        self.reload.on_click(self.guarded(lambda button: self._remember_and_read()))
        self.buttons = wrapping_row([self._uploader, self.reload], margin=PAST_THE_LABELS)
        source = (self.picks, self.path, self.buttons, self._uploader.line)
        # The rows stand right under the columns that are chosen from them.
        self.children = (*source, *columns, self.problem, self.rows, *options)

    def _observe_edits(self, control: ipywidgets.Widget, handler: Callable[[], None]) -> None:
        def on_change(change: object) -> None:
            if not self._is_writing:
                self.guarded(handler)()

        control.observe(on_change, "value")

    def _set_all_controls(self, values: Mapping[str, object]) -> None:
        self._columns = []
        for name, value in values.items():
            self._set_control(name, value)

    def _set_control(self, name: str, value: object) -> None:
        """Check a value and put it into its control, without reading the data."""
        if name in _NO_COLUMN:
            if not isinstance(value, str | None) or (value == "" and not _NO_COLUMN[name]):
                raise refused(name, value, "text" if _NO_COLUMN[name] else "one column's name")
            self._fill_dropdowns(**{name: value})
            return
        if name in ("skip", "parse_chat"):
            if not isinstance(value, bool):
                raise refused(name, value, "True or False")
        elif not isinstance(value, str):
            raise refused(name, value, "text")
        self._is_writing = True
        getattr(self, name).value = value
        self._is_writing = False

    @property
    def _chosen_columns(self) -> dict[str, str | None]:
        return {name: getattr(self, name).value for name in _NO_COLUMN}

    def _fill_dropdowns(self, **changes: str | None) -> None:
        """List the data's columns in each dropdown. Its choice stays, unless `changes` has another."""
        self._is_writing = True
        try:
            for name, chosen in (self._chosen_columns | changes).items():
                # `chosen` is listed too, because it may be a template that was given in code.
                columns = dict.fromkeys([*self._columns, chosen])
                options = [_DETECT, *((column, column) for column in columns if column), *_NO_COLUMN[name]]
                dropdown = getattr(self, name)
                dropdown.options = options
                dropdown.index = [value for _, value in options].index(chosen)
        finally:
            self._is_writing = False

    def _system_prompt(self) -> str:
        """The box's text. An Enter at the end of what was typed must not turn a column's name into a text."""
        is_edited = self.system.value != self._values_in_code["system"]
        return self.system.value.rstrip("\n") if is_edited else self.system.value

    def _ignored_fields(self) -> list[str]:
        is_edited = self.ignore.value != self._values_in_code["ignore"]
        return _split_names(self.ignore.value) if is_edited else list(self._ignored_in_code)

    # Event handlers

    def _reset(self, button: object) -> None:
        self._set_all_controls(self._values_in_code)
        self._remember_and_read()

    def _on_new_path(self) -> None:
        """Read the new file by the chosen columns, or detect its own if it lacks those."""
        self._columns = []
        try:
            self._remember_and_read()
        except ToolkitError:
            has_chosen_columns = any(column is not None for column in self._chosen_columns.values())
            if not (self._columns and has_chosen_columns):
                raise
            self._fill_dropdowns(prompt=None, response=None, image=None)
            self._remember_and_read()

    def _on_upload(self, path: str) -> None:
        if self.path.value == path:
            self._remember_and_read()
        else:
            self.path.value = path

    def _on_progress(self, event: Event) -> None:
        if isinstance(event, Progress) and event.done % 20_000 == 0:
            self.rows.value = markup.muted(f"Read {event.done:,} rows…")

    # Reading

    def _remember_and_read(self) -> None:
        values = {name: getattr(self, name).value for name in _LABELS}
        picked = {name: value for name, value in values.items() if value != self._values_in_code[name]}
        self.picks.keep(picked, _LABELS)
        self._read()

    def _read(self) -> None:
        """Load the data into `value`, and show its first rows. After an error, `value` is None."""
        self._uploader.clear(images_left_behind(self.source))
        self.needs_columns = False
        usable_data = None
        rows_html = ""
        try:
            if self.source:
                data = self._load_data()
                self._columns = list(data.origin.columns)
                self._require_different_columns()
                usable_data = data
                rows_html = data.to_html(for_widgets)
        except UnclearColumns as error:
            self._columns = error.columns
            self.needs_columns = True
            raise ToolkitError(
                f"Choose the prompt and the answer above. The columns are {listed(error.columns)}."
            ) from None
        finally:
            self._fill_dropdowns()
            if not rows_html and self._columns:
                records = first_records(self.source, self.arguments.get("encoding"))
                rows_html = records_html(records, f"The first rows of {os.path.basename(self.source)}")
            self.rows.value = rows_html
            self.value = usable_data
            self.on_read()

    def _load_data(self) -> Data:
        """Call `load_data`. For a method that needs no answers, fall back on prompts alone."""
        try:
            return load_data(self.source, **self.arguments, progress=self._on_progress)
        except UnclearColumns:
            if self._needs_answers or self.response.value is not None:
                raise
        data = load_data(self.source, **self.arguments, response="", progress=self._on_progress)
        # The picks, and the code that is made of them, must say how the data was read.
        self._fill_dropdowns(response="")
        return data

    def _require_different_columns(self) -> None:
        prompt = self.prompt.value
        answer = self.response.value
        if prompt and answer and normalize_name(prompt) == normalize_name(answer):
            raise ToolkitError(
                f"The prompt and the answer are the same column, {answer!r}, so the model would only learn to repeat "
                "what it is asked. Choose another column for one of them."
            )


def typed_path(entry: str) -> str:
    """The path in a text box, without spaces or quotes around it. "Copy as path" on Windows adds quotes."""
    return entry.strip().strip("\"'")


def first_records(source: str, encoding: str | None = None) -> list[Fields]:
    """The first records of a file as they stand there. One that cannot be read has none, and loading it says why."""
    with contextlib.suppress(ToolkitError, LookupError):
        _, parts = open_source(source, Reading(LayoutOptions().is_header, encoding))
        values = (record.value for _, part in parts for record in part)
        return list(itertools.islice((value for value in values if isinstance(value, Mapping)), _RECORDS_SHOWN))
    return []


def images_left_behind(source: str) -> str:
    """What to do if `source` is an uploaded table that names images, which did not come with it. Else empty."""
    folder = Path(source).parent
    if folder.parent != Path(UPLOAD_FOLDER):
        return ""
    for name in _texts_in(first_records(source)):
        if name.lower().endswith(IMAGE_ENDINGS) and "://" not in name and not os.path.isfile(path_of(name, folder)):
            return (
                f"An upload brings the table alone, without images such as {shortened(name)!r}. Drag the table and its "
                "images into Jupyter's file browser, with their folders as on your computer, and type the table's "
                "path above."
            )
    return ""


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)
    elif isinstance(value, str):
        yield value


def records_html(records: list[Fields], title: str) -> str:
    """A table of records, to choose columns from. Empty if they have no columns."""
    columns = list(dict.fromkeys(itertools.chain.from_iterable(records)))[:_COLUMNS_SHOWN]
    if not columns:
        return ""
    rows = [[_cell_text(record.get(column)) for column in columns] for record in records]
    header = [shortened(str(column)) for column in columns]
    return markup.card(title, markup.table(rows, header))


def _cell_text(value: object) -> str:
    try:
        return shortened(" ".join(as_text(value).split()), width=80)
    except (ToolkitError, ValueError, TypeError, RecursionError):
        return "(not text)"


def _text_box(name: str, placeholder: str) -> ipywidgets.Text:
    return labelled(ipywidgets.Text, _LABELS[name], placeholder=placeholder, continuous_update=False)


def _split_names(entry: str) -> list[str]:
    return [name.strip() for name in entry.split(",") if name.strip()]
