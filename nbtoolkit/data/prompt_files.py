"""Rows that are to be answered, with the cells that go into the table of answers beside them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from nbtoolkit.common.files import PathLike
from nbtoolkit.common.messages import setting
from nbtoolkit.data import columns as column_names
from nbtoolkit.data.columns import UnclearColumns
from nbtoolkit.data.layouts.fields import LayoutOptions
from nbtoolkit.data.loading import load_for
from nbtoolkit.data.prompt_template import PromptTemplate
from nbtoolkit.data.readers.sources import open_source
from nbtoolkit.data.records import BadRecord, PathToAnswer, Reading, Record
from nbtoolkit.data.rows import Data
from nbtoolkit.data.trained_columns import SourceForModel
from nbtoolkit.events import Listener, Note

Cells = dict[str, Any]
"""A row of a data file, by the names of its columns."""


class PromptRows(NamedTuple):
    data: Data
    cells: list[Cells]


class PromptFile:
    """A file of prompts. Unless `options` name their column, it is read by the columns that training took.

    `options` are arguments of `load_data`. Making one reads the file, so that a wrong path or a broken line is found
    before a model has loaded.
    """

    def __init__(self, path: PathLike, options: Mapping[str, Any]) -> None:
        self._path = PathToAnswer(os.fspath(path))
        self._options = dict(options)
        self._last_options = self._options
        self._source = SourceForModel(self._read, options.get("prompt"), options.get("response"), options.get("image"))

    @property
    def path(self) -> str:
        return self._path

    def rows(self, template: PromptTemplate | None, progress: Listener) -> PromptRows:
        """The rows for a model that was trained with this template. No column is an answer unless it was named one."""
        data = self._read_prompts(template)
        for warning in data.origin.warnings():
            progress(Note(warning, "warning"))
        return PromptRows(data, self._cells_of(data))

    def _cells_of(self, data: Data) -> list[Cells]:
        """For each row, the file's cells as they were, except those that hold its messages."""
        is_plain_text = self._path.lower().endswith((".txt", ".md")) and data.origin.columns == ("text",)
        if is_plain_text:  # It has no columns.
            return data.extras
        records = self._records_of(data)
        if len(records) != len(data):  # A nested record gives several rows, whose fields are in the extras.
            return data.extras
        return [_with_plain_cells(extras, record) for extras, record in zip(data.extras, records, strict=True)]

    def _read(self, needs_answers: bool, **changes: object) -> Data:
        self._last_options = self._options | changes
        return load_for(self._path, needs_answers=needs_answers, **self._last_options)

    def _read_prompts(self, template: PromptTemplate | None) -> Data:
        template = self._source.take_images(template)
        if self._source.image:
            self._options["image"] = self._source.image
        prompt = self._source.prompt_argument(template)
        response = self._options.get("response") or ""
        detected = self._source.detected
        if detected is not None and prompt == self._options.get("prompt"):
            is_chat_or_text = not (prompt or detected.origin.prompt_column or _has_image_columns(detected))
            if is_chat_or_text or response:
                return detected
        try:
            return self._read(needs_answers=True, prompt=prompt, response=response)
        except UnclearColumns:
            if prompt or response:
                raise
        prompt = only_column_of_prompts(self._path, self._source.columns, template)
        return self._read(needs_answers=True, prompt=prompt, response="")

    def _records_of(self, data: Data) -> list[object]:
        """Read the file again as it was last read, and give the raw records that became rows of `data`."""
        options = self._last_options
        ignore = options.get("ignore") or ()
        ignored = frozenset(map(column_names.normalize_name, [ignore] if isinstance(ignore, str) else ignore))
        image = options.get("image") or ()
        request = LayoutOptions(options.get("prompt"), options.get("response"), options.get("system"), ignored)
        request = replace(request, image=(image,) if isinstance(image, str) else tuple(image))
        _, parts = open_source(self._path, Reading(request.is_header, options.get("encoding"), keeps_empty_rows=True))
        records = []
        for _, part in parts:
            records += [_without_structures(record) for record in part if not isinstance(record.value, BadRecord)]
        if len(records) > len(data):
            records = [record for record in records if not _was_skipped(record.place, data)]
        return [record.value for record in records]


def only_column_of_prompts(source: str, columns: list[str], template: PromptTemplate | None) -> str:
    """The one column that is not an id, a date or the like. Raises if there is no such single one."""
    candidates = [column for column in columns if not column_names.is_metadata(column)]
    if len(candidates) == 1:
        return candidates[0]
    trained_on = f" The model was trained on prompts from {str(template)!r}." if template else ""
    raise UnclearColumns(
        f"In {source}, it is not clear which column holds the prompts: there are {column_names.listed(columns)}."
        f"{trained_on} Name the column, or a template such as '{{title}}: {{body}}', with " + setting("prompt=") + ".",
        columns,
    )


def _has_image_columns(data: Data) -> bool:
    return bool(data.origin.prompt_template and data.origin.prompt_template.images)


def _without_structures(record: Record) -> Record:
    """The record with only the names of the cells that are not plain, since those may hold whole images."""
    fields = record.value if isinstance(record.value, dict) else {}
    return record._replace(value={name: cell if _is_plain(cell) else () for name, cell in fields.items()})


def _is_plain(cell: object) -> bool:
    return cell is None or isinstance(cell, str | int | float)


def _was_skipped(place: str, data: Data) -> bool:
    return any(entry.startswith(f"{place}: ") for entry in data.skipped)


def _with_plain_cells(extras: Cells, record: object) -> Cells:
    """A row's extras and the plain cells that its prompt was made of, in the file's order."""
    fields = record if isinstance(record, dict) else {}
    cells = {}
    for name, cell in fields.items():
        if _is_plain(cell):
            cells[str(name)] = cell
        elif name in extras:
            cells[name] = extras[name]
    return cells | {name: cell for name, cell in extras.items() if name not in cells}
