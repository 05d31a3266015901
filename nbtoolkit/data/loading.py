"""`load_data`: `readers/` turns a source into records, `layouts/` turns those into rows, and `Data` holds the rows."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa

from nbtoolkit import events
from nbtoolkit.common.errors import ToolkitError, not_one_of, refused, switch
from nbtoolkit.common.messages import message_of, setting
from nbtoolkit.common.units import MIB
from nbtoolkit.data.columns import CELLS, PROMPTING, NeedsMedia, UnclearColumns, UnusedFields, normalize_name
from nbtoolkit.data.images import BadImage
from nbtoolkit.data.layouts.converter import Converter
from nbtoolkit.data.layouts.fields import Layout, LayoutOptions
from nbtoolkit.data.prompt_template import PromptTemplate
from nbtoolkit.data.readers.sources import SourcePart, open_source
from nbtoolkit.data.records import (
    MAX_RECORD_CHARACTERS,
    TOO_LARGE,
    BadRecord,
    CellValue,
    Fields,
    PathToAnswer,
    Reading,
    Record,
    to_json,
)
from nbtoolkit.data.rows import BATCH_ROWS, Data, Origin
from nbtoolkit.events import Listener, Note, Progress

ON_ERROR = ("raise", "skip")
# A file's layout is found from so many of its first records.
_RECORDS_INSPECTED = 200
_MOST_BYTES_INSPECTED = 64 * MIB  # Records that hold their images can be large.
_NO_ANSWERS = "No column is clearly the answer, so the rows are read as prompts alone, which only GRPO trains on."


def load_data(
    source: object,
    *,
    prompt: str | None = None,
    response: str | None = None,
    system: str | None = None,
    image: str | Iterable[str] | None = None,
    on_error: str = "raise",
    encoding: str | None = None,
    ignore: str | Iterable[str] = (),
    parse_chat: bool = False,
    progress: Listener = events.ignore,
) -> Data:
    """Read training data in any common format, as conversations or plain texts.

    The columns of the prompt and the answer are found by their names, unless `prompt` and `response` say which.

    Args:
        source: A file, a folder, a list of paths, the name of a Hub data set, a `datasets.Dataset`, a DataFrame or a
            list of dicts.
        prompt: A column, or a template such as ``"{title}: {body}"``. "" trains on `response` as plain text. Beside
            images, it may also be words without a column, and "" leaves the image alone in the message.
        response: A column or a template. "" reads prompts without answers, for GRPO.
        system: A system prompt, a column or a template.
        image: The column of images, or a list of such columns. Paths in them are relative to the file.
        on_error: "raise" stops at a broken record. "skip" leaves it out and lists it in ``data.skipped``.
        encoding: The encoding of text files, such as "cp1250". By default it is guessed for each file.
        ignore: Fields to set aside, such as "images". They stay in ``data.extras``.
        parse_chat: Read texts that are written in a chat format, such as ChatML, as conversations.
        progress: A function that receives the progress and the warnings as events.

    >>> tickets = nbt.load_data("tickets.csv", prompt="Ticket: {text}", response="category")
    >>> tickets[0]["messages"]
    """
    if on_error not in ON_ERROR:
        raise not_one_of("on_error", on_error, ON_ERROR)
    _check_texts(prompt=prompt, response=response, system=system)
    _check_encoding(encoding)
    ignored = _names("ignore", ignore)
    image_columns = _names("image", () if image is None else image)
    options = LayoutOptions(
        prompt,
        response,
        system,
        ignore=frozenset(map(normalize_name, ignored)),
        parse_chat=switch("parse_chat", parse_chat),
        image=tuple(image_columns),
        source_in_code=to_json(os.fspath(source)) if isinstance(source, str | os.PathLike) else "source",
    )
    if isinstance(source, Data) and options == LayoutOptions():
        return source
    if isinstance(source, list | tuple) and source and isinstance(source[0], Data):
        raise ToolkitError(
            "This is several Data, as split returns. Take one, as in train, test = data.split(), or join their rows "
            "with mix([first, second])."
        )

    loader = _SourceLoader(source, options, encoding, skips_broken=on_error == "skip")
    rows, extras, source_cells, places = loader.read(progress)
    origin = loader.origin()
    if path := _local_path(source):
        arguments = {
            "prompt": prompt,
            "response": response,
            "system": system,
            "on_error": on_error,
            "path": path,
            "encoding": encoding,
            "ignore": ignored,
            "parse_chat": parse_chat,
        }
        if image_columns:
            arguments["image"] = image_columns
        origin = replace(origin, read_with=json.dumps(arguments))
    for warning in origin.warnings():
        progress(Note(warning, "warning"))
    return Data(rows, origin, extras, source_cells, places)


def load_for(source: object, *, needs_answers: bool, **options: Any) -> Data:
    """Read `source` for a method. If that needs no answers and no column clearly has them, read the prompts alone.

    `options` are the arguments of `load_data`.
    """
    try:
        return load_data(source, **options)
    except UnclearColumns:
        if needs_answers or options.get("response"):
            raise
        options["response"] = ""
        return load_data(source, **options)


def load_for_any(source: object, **options: Any) -> Data:
    """Read `source` for a preview, where the method is not known yet. It takes whatever some method would train on."""
    try:
        return load_data(source, **options)
    except UnclearColumns as error:
        with contextlib.suppress(UnclearColumns):
            data = load_for(source, needs_answers=False, **options)
            note = f"{_NO_ANSWERS} For SFT: " + message_of(error)
            data.origin = replace(data.origin, notes=(*data.origin.notes, note))
            return data
        raise


# Arguments


def _check_texts(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, str | None):
            raise ToolkitError(f"{name}= must be text, such as a column's name, not {value!r}.")


def _check_encoding(encoding: str | None) -> None:
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except (LookupError, TypeError, ValueError):
        raise ToolkitError(
            f"Unknown encoding {encoding!r}. Give one of Python's names for a text encoding, such as 'utf-8', "
            "'utf-16', 'cp1252' or 'shift_jis', or leave it out to have it guessed."
        ) from None


def _names(argument: str, given: str | Iterable[str]) -> list[str]:
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(name, str) for name in names):
        raise refused(argument, given, "a field's name or a list of names")
    return names


def _local_path(source: object) -> str | None:
    """The absolute path of a source that is a file or a folder on this computer."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = os.path.abspath(os.path.expanduser(source))
    return path if os.path.exists(path) else None


# Reading


class _EncodedRow(NamedTuple):
    """A row as `Data` stores it: its place, after three pieces of JSON. Two are None if they would be empty."""

    row: bytes
    extras: str | None
    source_cells: str | None
    place: bytes


class _SourceLoader:
    """Reads one source to its end. `read` gives the rows, and after it, `origin` tells how they were read."""

    def __init__(self, source: object, options: LayoutOptions, encoding: str | None, *, skips_broken: bool) -> None:
        self._options = options
        self._skips_broken = skips_broken
        self._reading = Reading(options.is_header, encoding, keeps_empty_rows=isinstance(source, PathToAnswer))
        self._unused = UnusedFields(options.ignore)
        if isinstance(source, Data):
            self._name = source.origin.name
            self._parts = iter([SourcePart(self._name, map(Record, map(str, source.places), source.records()))])
        else:
            self._name, self._parts = open_source(source, self._reading)
        self._layouts: list[Layout] = []  # The usual one of each file.
        self._columns: dict[str, None] = {}  # A set that keeps its order.
        self._skipped: list[str] = []
        self._saved_prompting: list[CellValue] = []  # What `Data.save` wrote under `PROMPTING`.

    def read(self, progress: Listener) -> list[pa.ChunkedArray]:
        """An Arrow column for each field of `_EncodedRow`. Only one batch of rows is in Python objects at a time."""
        chunks: list[list[pa.Array]] = [[] for _ in _EncodedRow._fields]
        count = 0
        rows = itertools.chain.from_iterable(itertools.starmap(self._rows_of_part, self._parts))
        try:
            while batch := list(itertools.islice(rows, BATCH_ROWS)):
                for column_chunks, values in zip(chunks, zip(*batch, strict=True), strict=True):
                    column_chunks.append(pa.array(values, pa.large_string()))
                count += len(batch)
                progress(Progress("Reading", count, None))
        except MemoryError:
            raise ToolkitError(
                f"{self._name} does not fit in memory. Give a part of it, or save it as JSON Lines, which needs the "
                "least."
            ) from None
        if not count:
            cause = "Add at least one example."
            if self._skipped:
                cause = "Every record is broken, starting with " + self._skipped[0] + "."
            raise ToolkitError(f"There are no rows in {self._name}. " + cause)
        progress(Progress("Reading", count, count))
        return [pa.chunked_array(column_chunks) for column_chunks in chunks]

    def origin(self) -> Origin:
        """Where the rows came from, in which layouts, and what was guessed or left out."""
        notes = [*self._reading.notes, self._unused.warning()]
        origin = Origin(
            name=self._name,
            layout="; ".join(dict.fromkeys(map(str, self._layouts))),
            columns=tuple(self._columns),
            notes=tuple(filter(None, notes)),
            skipped=tuple(self._skipped),
            unused=self._unused.keys,
            harmless=self._unused.harmless_list(),
        )
        return self._with_prompting(origin)

    def _rows_of_part(self, part_name: str, records: Iterable[Record]) -> Iterator[_EncodedRow]:
        """The rows of one file or table."""
        remaining = map(self._split_off_saved_keys, records)
        first = []
        size = 0
        for item in remaining:
            first.append(item)
            size += _size_of(item[0].value)
            if len(first) == _RECORDS_INSPECTED or size > _MOST_BYTES_INSPECTED:
                break
        converter = self._converter_for(part_name, [record for record, _ in first])
        for record, saved_cells in itertools.chain(first, remaining):
            try:
                # A list, so that a record with several rows is taken or skipped as a whole.
                rows = [
                    _EncodedRow(
                        _encode_row(built.row, self._reading.encoding),
                        _encode_extras(built.extras),
                        _encode_extras(saved_cells | built.source_cells),
                        record.place.encode(errors="backslashreplace"),  # A file's name need not be UTF-8.
                    )
                    for built in converter.convert(record.value)
                ]
            except BadRecord as cause:
                if not self._skips_broken:
                    raise _broken_record_error(record.place, cause) from None
                self._skipped.append(f"{record.place}: " + message_of(cause))
            else:
                self._reading.has_images |= any(b'"images": [{"path"' in row.row for row in rows)
                yield from rows

    def _split_off_saved_keys(self, record: Record) -> tuple[Record, dict[str, CellValue]]:
        """The record without the keys that `Data.save` adds, and the source cells that were saved with it."""
        if not (isinstance(record.value, dict) and (PROMPTING in record.value or CELLS in record.value)):
            return record, {}
        fields = dict(record.value)
        if prompting := fields.pop(PROMPTING, None):
            self._saved_prompting.append(prompting)
        cells = fields.pop(CELLS, None)
        return Record(record.place, fields), cells if isinstance(cells, dict) else {}

    def _converter_for(self, part_name: str, first_records: list[Record]) -> Converter:
        """Find the layout of a file from its first records, and remember it for the origin."""
        values = [record.value for record in first_records]
        try:
            converter = Converter(self._options, values, self._reading, self._unused)
        except UnclearColumns as error:
            place, value = first_records[0]
            if isinstance(value, BadRecord) and not self._skips_broken:
                raise _broken_record_error(place, value) from None
            raise UnclearColumns(f"In {part_name}, " + message_of(error), error.columns) from None
        if converter.usual_layout:
            self._layouts.append(converter.usual_layout)
            self._warn_if_prompt_is_answer(converter.usual_layout)
        self._columns.update(dict.fromkeys(converter.columns))
        return converter

    def _warn_if_prompt_is_answer(self, layout: Layout) -> None:
        """Warn of a column that is on both sides. It is no error, as learning to repeat a text may be what is meant."""
        column = layout.response.column if layout.response else None
        if not column:
            return
        for role, template in (("prompt", layout.prompt), ("system prompt", layout.system)):
            if template and template.column == column:
                self._reading.note(
                    f"The column {column!r} is both the {role} and the answer, so the model learns to repeat it."
                )

    def _with_prompting(self, origin: Origin) -> Origin:
        """Add the columns of the prompt and the answer, and the prompt template if all files have the same one."""
        saved = self._saved_prompting
        templates = [
            PromptTemplate(layout.prompt, layout.context, layout.images) for layout in self._layouts if layout.prompt
        ]
        try:
            templates += [PromptTemplate.from_json(entry["template"]) for entry in saved if entry["template"]]
            names_system = self._options.system is not None or any(entry["names_system"] for entry in saved)
            saved_columns = [(entry.get("prompt_column"), entry.get("answer_column")) for entry in saved]
            if not all(isinstance(column, str | None) for column in itertools.chain.from_iterable(saved_columns)):
                raise TypeError("a column's name is not text")
        except (KeyError, TypeError, ValueError):
            raise ToolkitError(f"In {origin.name}, the field {PROMPTING!r} is damaged. Delete it.") from None

        prompt_column = None
        answer_column = None
        if saved_columns:
            prompt_column, answer_column = saved_columns[0]
        elif self._layouts:
            layout = self._layouts[0]
            prompt_column = layout.prompt.column if layout.prompt else None
            answer_column = layout.response.column if layout.response else None
        template = PromptTemplate.shared_by(templates)
        if (
            template and self._reading.has_images and not template.images
        ):  # They were not in a column of the first records.
            template = replace(template, images=("images",))
        return replace(
            origin,
            prompt_column=prompt_column,
            answer_column=answer_column,
            prompt_template=template,
            names_system=names_system,
        )


def _size_of(value: object, depth: int = 6) -> int:
    """About how many bytes a record's texts and binary cells have."""
    if isinstance(value, dict | list) and depth:
        return sum(_size_of(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 0


def _broken_record_error(place: str, cause: BadRecord) -> ToolkitError:
    problem = f"{place}: " + message_of(cause)
    skip = setting('on_error="skip"', verb="pass")
    if isinstance(cause, NeedsMedia):
        return ToolkitError(problem + ". To leave out such records, " + skip + ".")
    advice = ". Correct it, or " + skip + " to leave out such records."
    if isinstance(cause, BadImage):
        advice += " If the rows make sense without images, " + setting('ignore=["images"]', verb="pass") + "."
    return ToolkitError(problem + advice)


def _encode_row(row: Fields, encoding: str | None) -> bytes:
    """The row as a line of JSON in UTF-8. `encoding` is the one that the user gave for the file, for the error."""
    try:
        line = to_json(row)
    except TypeError as error:
        raise BadRecord(f"the record cannot be written as JSON: {error}") from None
    if len(line) > MAX_RECORD_CHARACTERS:
        raise BadRecord(TOO_LARGE)
    try:
        return line.encode()
    except UnicodeEncodeError as error:
        raise _undecodable_error(ord(line[error.start]), encoding) from None


def _undecodable_error(surrogate: int, encoding: str | None) -> BadRecord:
    """The error for a text with a lone surrogate, which UTF-8 cannot hold."""
    if not 0xDC80 <= surrogate <= 0xDCFF:  # That range has Python's stand-ins for bytes that could not be decoded.
        return BadRecord(f"the text has half a character (\\u{surrogate:04x}), which is not valid UTF-8")
    expected = encoding or "the encoding that was guessed"
    problem = f"the text has the byte 0x{surrogate - 0xDC00:02X}, which is not valid in {expected}"
    return BadRecord(problem + " (" + setting("encoding=") + " names another)")


def _encode_extras(fields: Fields) -> str | None:
    """Fields that are not trained on, as JSON. They never make a record a broken one."""
    return json.dumps(fields, skipkeys=True, default=_extra_as_json) if fields else None


def _extra_as_json(value: object) -> object:
    """What to write for a value that the json module does not know. Binary cells and other objects become null."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, Mapping):
        return dict(value)
    return value.isoformat() if hasattr(value, "isoformat") else None
