"""Turning the records of one file into rows. Each record gets a layout, which may differ from one to the next."""

from __future__ import annotations

import contextlib
import itertools
import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nbtoolkit.data.columns import CONVERSATIONS, UnclearColumns, UnusedFields, find_column, listed, normalize_name
from nbtoolkit.data.layouts.assembling import BuiltRow, RowBuilder
from nbtoolkit.data.layouts.cells import lacks_prompt, may_be_structure
from nbtoolkit.data.layouts.fields import ColumnKind, Layout, LayoutOptions, no_prompt_cause, unclear_columns_error
from nbtoolkit.data.layouts.image_columns import find_image_columns
from nbtoolkit.data.layouts.nesting import Flattener, with_object_opened
from nbtoolkit.data.messages import holds_conversation, is_conversation, say
from nbtoolkit.data.records import BadRecord, Fields, Reading, check_nesting, is_filled, shortened

# So many of a column's cells are parsed to see whether they spell conversations.
_CELLS_INSPECTED = 20


class Converter:
    """Makes rows of one file's records. The first ones set the usual layout; another record may have its own.

    Attributes:
        columns: The fields of the first records.
        usual_layout: Their layout. None if none of them can be read.
    """

    def __init__(
        self, options: LayoutOptions, first_values: Sequence[object], reading: Reading, unused: UnusedFields
    ) -> None:
        """Raises `UnclearColumns` if the first records do not say what to train on."""
        self._reading = reading
        self._unused = unused
        self._layout_by_keys: dict[tuple[str, ...], Layout] = {}
        self._flattener = Flattener(options, reading.note)
        records = self._flat_records(first_values)
        self.columns = _all_columns(records)
        options = replace(options, kinds=_column_kinds(records))
        self._options = replace(options, images=find_image_columns(options, self.columns, records, reading))
        try:
            self.usual_layout = self._find_usual_layout(records)
        except UnclearColumns as error:
            raise self._error_about_inner_fields(records) or error from None
        if self.usual_layout and self.usual_layout.has_prompt_in_sides:
            chosen = str(self.usual_layout.conversation)
            if all(lacks_prompt(record.get(chosen)) for record in records):
                raise UnclearColumns(no_prompt_cause(chosen, self.columns) + ".", self.columns)

    def convert(self, value: object) -> list[BuiltRow]:
        """A row for each example in a record. Raises `BadRecord` if it cannot be used."""
        check_nesting(value)
        record = _as_record(value)
        usual = self.usual_layout
        is_stray_text = isinstance(value, str) and usual and (usual.prompt or usual.conversation)
        if record is None or is_stray_text:
            raise BadRecord(f"a record must be an object with named fields, but this is {shortened(repr(value))}")
        if self._reading.keeps_empty_rows and usual and usual.conversation and not any(map(is_filled, record.values())):
            record = {**record, usual.conversation: [say("user", "")]}
        known_layout = self._layout_by_keys.get(tuple(record))
        if known_layout and known_layout.conversation:  # There is nothing to flatten.
            return [self._build_row(record)]
        return list(map(self._build_row, self._flattener.flatten(record)))

    # The usual layout

    def _flat_records(self, values: Sequence[object]) -> list[Fields]:
        """The flat records of the first values. A broken one is reported later, when its place is known."""
        with_fields = [value for value in values if not isinstance(value, str | BadRecord)]
        records = []
        for record in filter(None, map(_as_record, with_fields or values)):
            with contextlib.suppress(BadRecord):
                records += self._flattener.flatten(record)
        return records

    def _find_usual_layout(self, records: list[Fields]) -> Layout | None:
        """The layout of all the records' columns together, or if that is unclear, of the most common set of them."""
        if not records:
            return None
        key_counts = Counter(map(tuple, records))
        ((commonest_keys, _),) = key_counts.most_common(1)
        commonest = list(map(str, commonest_keys))
        columns = commonest if len(key_counts) == 1 else _in_one_spelling(self.columns)
        if not self._options.try_layout(columns) and self._options.is_header(commonest):
            columns = commonest
        return self._options.layout(columns, needs_answer=False)

    def _error_about_inner_fields(self, records: list[Fields]) -> UnclearColumns | None:
        """The error that lists the fields of an object, where those are what the user must choose from."""
        opened = list(map(with_object_opened, records))
        columns = _all_columns(opened)
        if columns == self.columns:
            return None
        options = replace(self._options, kinds=_column_kinds(opened))
        try:
            layout = options.layout(columns)
        except UnclearColumns as error:
            return error
        return unclear_columns_error(columns, layout.prompt, layout.response, options)

    # One record

    def _build_row(self, record: Fields) -> BuiltRow:
        if not all(type(key) is str for key in record):
            record = {str(key): cell for key, cell in record.items()}
        keys = tuple(record)
        if keys not in self._layout_by_keys:
            self._layout_by_keys[keys] = self._find_layout(keys)
        layout = self._layout_by_keys[keys]
        if layout.conversation and len(keys) > 1 and not is_filled(record[layout.conversation]):
            # A table of mixed rows has every column in every row, so the filled ones decide.
            layout = self._options.try_layout([key for key in keys if is_filled(record[key])]) or layout
        return RowBuilder(record, layout, self._options, self._reading, self._unused).build()

    def _find_layout(self, keys: tuple[str, ...]) -> Layout:
        """The layout of records with these keys. Unless their names are clear, the usual layout has a say in it."""
        layout = self._options.try_layout(keys)
        if layout:
            is_pair = layout.rejected and layout.has_chosen_column
            if layout.conversation or is_pair or layout.has_sure_answer_name:
                return layout
        layout = self._layout_with_usual_columns(keys) or layout or self._options.try_layout(keys, needs_answer=False)
        if layout:
            return layout
        if self._reading.keeps_empty_rows and self.usual_layout and not self.usual_layout.conversation:
            return self.usual_layout
        expected = f"; the others have {self.usual_layout}" if self.usual_layout else ""
        raise BadRecord(f"the record's fields ({listed(keys)}) do not say what to train on{expected}")

    def _layout_with_usual_columns(self, keys: tuple[str, ...]) -> Layout | None:
        """The layout of a record that has the usual prompt, as if it had all the usual columns.

        One that lacks its answer thus gets an empty one, and not another field in its place.
        """
        usual = self.usual_layout
        if not (usual and usual.prompt and usual.response):
            return None
        if not any(find_column(column, keys) for column in usual.prompt.columns):
            return None
        usual_columns = dict.fromkeys(usual.prompt.columns + usual.response.columns)
        absent = [column for column in usual_columns if not find_column(column, keys)]
        return self._options.try_layout([*keys, *absent])


def _as_record(value: object) -> Fields | None:
    """The value as an object with fields. A bare text or conversation gets one field, and anything else gives None."""
    if isinstance(value, dict | Mapping):  # The check for a dict is the faster one.
        return value
    if isinstance(value, str):
        return {"text": value}
    return {"messages": value} if is_conversation(value) else None


def _all_columns(records: list[Fields]) -> list[str]:
    return list(dict.fromkeys(map(str, itertools.chain.from_iterable(records))))


def _in_one_spelling(columns: list[str]) -> list[str]:
    """Each name as it was first spelled. "Prompt" in one record and "prompt" in the next would be two candidates."""
    spellings = {normalize_name(column): column for column in reversed(columns)}
    return list(reversed(spellings.values()))


def _column_kinds(records: list[Fields]) -> dict[str, ColumnKind]:
    """What the columns hold, where that is not ordinary text."""
    filled_cells: dict[str, list[object]] = {}
    for record in records:
        for key, cell in record.items():
            if isinstance(cell, bytes) or is_filled(cell):
                filled_cells.setdefault(str(key), []).append(cell)
    kinds: dict[str, ColumnKind] = {}
    for column, cells in filled_cells.items():
        if normalize_name(column) in CONVERSATIONS and not any(map(may_be_structure, cells)):
            kinds[column] = "plain"
        elif any(map(holds_conversation, cells[:_CELLS_INSPECTED])):
            kinds[column] = "conversation"
        elif any(may_be_structure(cell) and not isinstance(cell, str | bytes) for cell in cells):
            kinds[column] = "nested"
        elif all(isinstance(cell, numbers.Number) for cell in cells):
            kinds[column] = "numbers"
    return kinds
