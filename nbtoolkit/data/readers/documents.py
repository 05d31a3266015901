"""Reading JSON, JSON Lines and YAML, and finding the records inside a document, which may wrap them in many ways.

JSON and JSON Lines are told apart by their content. In YAML every value stays text, so that "no" is not False.
"""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import yaml

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.data.columns import listed, normalize_name
from nbtoolkit.data.images import looks_like_image
from nbtoolkit.data.messages import image_sources, is_conversation, is_message
from nbtoolkit.data.readers.decoding import bounded_lines, open_text
from nbtoolkit.data.records import (
    MAX_NESTING,
    TOO_DEEP,
    TOO_LARGE,
    BadRecord,
    CellValue,
    Fields,
    Reading,
    Record,
    TypedNumber,
    shortened,
)

# Of several lists in a document, the one under the first of these keys is read.
_WRAPPER_KEYS = ("train", "data", "records", "rows", "examples", "items")
_MAX_WRAPPER_DEPTH = 4

_LINES_INSPECTED = 20
_PADDING = " \t\r\n,\ufeff\x1e\x1a"
# What may stand between records: padding, a comment, or the code fence of text copied from a chat.
_GAP = re.compile(f"(?:[{_PADDING}]+|(?://|#|```)[^\\n]*)*+")

MAX_YAML_CHARACTERS = 100_000_000
_YAML_NODE_CHARACTERS = 20  # What a value costs apart from its text, so that many empty ones count too.
_YAML_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


# The records of a document


def document_records(document: object, name: str, reading: Reading) -> Iterator[Record]:
    """The records of a parsed document, numbered from 1. `name` is what messages call the document."""
    values = _unwrap(document, name, reading)
    if values is None:
        values = [document]
    for number, value in enumerate(values, 1):
        yield Record(f"{name}, record {number}", value)


def _unwrap(document: object, name: str, reading: Reading, *, depth: int = 0) -> list[CellValue] | None:
    """The records inside a document, or None if it is itself one record."""
    if isinstance(document, list):
        return None if is_conversation(document) else document
    if not isinstance(document, Mapping) or not document or depth > _MAX_WRAPPER_DEPTH:
        return None
    values = list(document.values())
    if any(map(is_conversation, values)):
        return None
    if isinstance(document.get("columns"), list) and _is_list_of(document.get("data"), list):  # pandas' "split" form.
        columns = list(map(str, document["columns"]))
        return [dict(zip(columns, row, strict=False)) if isinstance(row, list) else row for row in document["data"]]
    lists = {str(key): value for key, value in document.items() if _is_list_of(value, (Mapping, list))}
    if reading.is_header(map(str, document)) and not any(_holds_records(items, reading) for items in lists.values()):
        return _records_from_columns(document)
    if lists:
        images = [source for key in ("image", "images") for source in image_sources(document.get(key))]
        return None if any(map(looks_like_image, images)) else _choose_list(lists, name, reading)
    objects = [value for value in values if isinstance(value, Mapping)]
    if len(objects) == len(values) and reading.is_header(map(str, objects[0])):
        return values  # Records under their ids.
    for inner in objects:
        if records := _unwrap(inner, name, reading, depth=depth + 1):
            return records
    return None if _is_one_named_object(values) else _records_from_columns(document)


def _choose_list(lists: dict[str, list[CellValue]], name: str, reading: Reading) -> list[CellValue]:
    """The list of training records among a document's lists, with a warning if another holds records too."""
    usable = [key for key, items in lists.items() if _holds_records(items, reading)] or list(lists)
    known = [key for key in usable if normalize_name(key) in _WRAPPER_KEYS]
    if len(usable) > 1 and not known:
        raise ToolkitError(f"{name} holds several lists of records: {listed(usable)}. Name the one to use 'train'.")
    chosen = min(known, key=lambda key: _WRAPPER_KEYS.index(normalize_name(key)), default=usable[0])
    if others := [key for key in usable if key != chosen]:
        reading.note(f"The records under {chosen!r} in {name} were read, and not those under {listed(others)}.")
    return lists[chosen]


def _records_from_columns(document: Fields) -> list[CellValue] | None:
    """Records from one list for each column, or from one object for each as pandas writes by default."""
    columns = list(document.values())
    if all(isinstance(cells, list) and len(cells) == len(columns[0]) for cells in columns):
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    if all(isinstance(cells, Mapping) and cells.keys() == columns[0].keys() for cells in columns):
        return [_row_at(index, document) for index in columns[0]]
    return None


def _row_at(index: object, columns: Fields) -> Fields:
    return {name: cells[index] for name, cells in columns.items()}


def _is_one_named_object(values: list[object]) -> bool:
    """Whether a document's only field is an object with named parts, as "translation" is. pandas would number them."""
    return len(values) == 1 and isinstance(values[0], Mapping) and not all(str(key).isdigit() for key in values[0])


def _is_list_of(value: object, item_type: type | tuple[type, ...]) -> bool:
    return isinstance(value, list) and isinstance(_first_sound_item(value), item_type)


def _holds_records(items: list[object], reading: Reading) -> bool:
    first = _first_sound_item(items)
    return is_conversation(first) or (isinstance(first, Mapping) and reading.is_header(map(str, first)))


def _first_sound_item(items: list[object]) -> object:
    """The item that shows what a list holds: the first that is neither broken nor null."""
    return next((item for item in items if not isinstance(item, BadRecord | None)), None)


# JSON and JSON Lines


def read_json(path: Path, reading: Reading) -> Iterator[Record]:
    """The records of a JSON or JSON Lines file, whatever its ending."""
    name = str(path)
    with open_text(path, reading) as file:
        filled_lines = (line for line in bounded_lines(file) if line is None or not _GAP.fullmatch(line))
        is_json_lines = _is_json_lines(list(itertools.islice(filled_lines, _LINES_INSPECTED)))
        file.seek(0)
        records = _read_by_line(bounded_lines(file), name) if is_json_lines else _read_by_value(file.read(), name)
        first = list(itertools.islice(records, 2))
        only_value = first[0].value if len(first) == 1 else None
        if isinstance(only_value, dict) and _unwrap(only_value, name, reading) is not None:
            yield from document_records(only_value, name, reading)
        else:
            yield from itertools.chain(first, records)


def _is_json_lines(head: list[str | None]) -> bool:
    """Whether there is a value on each line, even if the first line is a broken one."""
    if len(head) < 2:
        return False
    first = head[0]
    if first is not None:
        if not isinstance(_parse_line(first), BadRecord):
            return True
        if first.lstrip().startswith("[") or first.rstrip().endswith(("{", "[")):
            return False
    return any(line and line.startswith("{") and isinstance(_parse_line(line), dict) for line in head[1:])


def _read_by_line(lines: Iterable[str | None], name: str) -> Iterator[Record]:
    """The records of JSON Lines. A line may also hold a list of them."""
    for number, line in enumerate(lines, 1):
        if line is not None and _GAP.fullmatch(line):
            continue
        place = f"{name}, line {number}"
        value = BadRecord(TOO_LARGE) if line is None else _parse_line(line)
        if isinstance(value, str) and value.startswith('{"'):  # Perhaps written with json.dumps twice.
            inner = _parse_line(value)
            value = inner if isinstance(inner, dict) else value
        if isinstance(value, list) and value and isinstance(value[0], dict) and not is_conversation(value):
            yield from (Record(place, item) for item in value)
        else:
            yield Record(place, value)


def _read_by_value(text: str, name: str) -> Iterator[Record]:
    """Values one after another, or the items of an array one at a time, so that each has a line number."""
    position = 0
    line = 1
    counted_to = 0  # The position up to which `line` has counted the line ends.
    in_array = False
    number = 0
    while True:
        position = _skip_gap(text, position)
        if position >= len(text):
            break
        line += text.count("\n", counted_to, position)
        counted_to = position
        closes_array = in_array and text[position] == "]"
        opens_array = not in_array and text[position] == "[" and not _opens_conversation(text, position)
        if opens_array or closes_array:
            in_array = opens_array
            position += 1
            continue
        number += 1
        try:
            value, position = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            place = f"{name}, line {getattr(error, 'lineno', line)}"
            next_start = _start_of_next_record(text, position)
            if next_start is None:
                raise ToolkitError(f"{place}: {_as_bad_record(error)}. Correct it; the rest cannot be read.") from None
            yield Record(place, _as_bad_record(error))
            position = next_start
            in_array = in_array and position < len(text)
        else:
            # Where a whole array is on one line, the line's number does not tell its records apart.
            place = f"{name}, line 1, record {number}" if in_array and line == 1 else f"{name}, line {line}"
            yield Record(place, value)
    if in_array:
        yield Record(f"{name}, line {line}", BadRecord("the file ends before its closing ], so it may be cut short"))


def _skip_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _opens_conversation(text: str, position: int) -> bool:
    """Whether the array at `position` starts with a message, so that the whole array is one record."""
    try:
        first_item, _ = _DECODER.raw_decode(text, _skip_gap(text, position + 1))
        return is_message(first_item)
    except (ValueError, RecursionError):
        return False


def _start_of_next_record(text: str, broken_start: int) -> int | None:
    """Where to go on after a broken record: at the next object with its indentation, or else at the end.

    None if records do not start lines, or if the broken one is the whole file.
    """
    line_start = text.rfind("\n", 0, broken_start) + 1
    indent = text[line_start:broken_start]
    if indent.strip():
        return None
    next_start = text.find(f"\n{indent}{{", broken_start)
    if next_start >= 0:
        return next_start
    return len(text) if text[:broken_start].strip() else None


def _parse_line(line: str) -> CellValue:
    """The value on a line, or a `BadRecord`."""
    try:
        return _DECODER.decode(line.strip(_PADDING))
    except (ValueError, RecursionError) as error:
        return _as_bad_record(error)


def _as_bad_record(error: ValueError | RecursionError) -> BadRecord:
    if isinstance(error, json.JSONDecodeError):
        return BadRecord(f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})")
    return BadRecord(TOO_DEEP if isinstance(error, RecursionError) else "a number has too many digits")


def _object_without_repeats(pairs: list[tuple[str, CellValue]]) -> Fields | BadRecord:
    """Refuse a repeated key: it means that a lost brace has joined two objects, and one would vanish."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] is not value and fields[key] != value:
                return BadRecord(f"the key {shortened(key)!r} is repeated, with another value")
    return fields


_DECODER = json.JSONDecoder(parse_float=TypedNumber, object_pairs_hook=_object_without_repeats, strict=False)


# YAML


class _YamlMapping(dict[str, CellValue]):
    """A mapping that knows the line where it starts."""

    line = 0


def read_yaml(path: Path, reading: Reading) -> Iterator[Record]:
    """The records of a YAML file: InstructLab's qna.yaml, or records of any other format."""
    for document in filter(None, _load_yaml(path, reading)):
        if isinstance(document, dict) and isinstance(document.get("seed_examples"), list):
            yield from _seed_examples(document["seed_examples"], path)
            continue
        values = _unwrap(document, str(path), reading)
        if values is None:
            values = [document]
        for value in values:
            yield Record(_yaml_place(path, value), value)


def _load_yaml(path: Path, reading: Reading) -> list[CellValue]:
    """All the documents of a file."""
    with open_text(path, reading) as file:
        text = file.read(MAX_YAML_CHARACTERS + 1)
    if len(text) > MAX_YAML_CHARACTERS:
        raise ToolkitError(f"{path} is over the limit of {MAX_YAML_CHARACTERS:,} characters. Save it as JSON Lines.")
    try:
        _check_yaml_limits(text, path)
        return [_yaml_value(node, {}) for node in yaml.compose_all(text, _YAML_LOADER)]
    except (yaml.YAMLError, UnicodeError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else str(path)
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise ToolkitError(f"{place}: not valid YAML ({cause}). Check the indentation and quotes there.") from None


def _check_yaml_limits(text: str, path: Path) -> None:
    """Measure the nesting, and what the aliases would expand to, before anything is built."""
    anchor_sizes: dict[str | None, float] = {}
    open_collections: list[tuple[str | None, float]] = []  # The anchor of each, and the size at its start.
    size = 0.0
    for event in yaml.parse(text, _YAML_LOADER):
        size += _YAML_NODE_CHARACTERS
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, size))
            anchor_sizes[event.anchor] = math.inf  # An alias inside its own anchor never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size_at_start = open_collections.pop()
            anchor_sizes[anchor] = size - size_at_start
        elif isinstance(event, yaml.ScalarEvent):
            anchor_sizes[event.anchor] = len(event.value)
            size += len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            size += anchor_sizes.get(event.anchor, 0)

        if len(open_collections) > MAX_NESTING:
            cause = f"it is nested deeper than the limit of {MAX_NESTING} levels"
        elif size > MAX_YAML_CHARACTERS:
            cause = f"its values and aliases expand past the limit of {MAX_YAML_CHARACTERS:,} characters"
        else:
            continue
        line = event.start_mark.line + 1 if event.start_mark else 1
        raise ToolkitError(f"{path}, line {line}: {cause}. Write the records out plainly, as JSON Lines.")


def _yaml_value(node: yaml.Node, built: dict[int, CellValue]) -> CellValue:
    """The Python value of a node. `built` has the collections that are done, so that aliases share them."""
    if isinstance(node, yaml.ScalarNode):
        is_null = not node.style and node.value in ("null", "~")
        return None if is_null else node.value
    if id(node) not in built:
        if isinstance(node, yaml.SequenceNode):
            built[id(node)] = [_yaml_value(item, built) for item in node.value]
        else:
            built[id(node)] = _yaml_mapping(node, built)
    return built[id(node)]


def _yaml_mapping(node: yaml.Node, built: dict[int, CellValue]) -> _YamlMapping:
    """The value of a mapping, with the defaults that it merges in under "<<"."""
    mapping = _YamlMapping()
    mapping.line = node.start_mark.line + 1
    for key, value in node.value:
        name = str(_yaml_value(key, built))
        if name in mapping:  # A forgotten dash joins two records, and the first would be lost.
            raise yaml.MarkedYAMLError(problem=f"the key {name!r} is repeated", problem_mark=key.start_mark)
        mapping[name] = _yaml_value(value, built)
    for defaults in _as_list(mapping.pop("<<", [])):
        if isinstance(defaults, dict):
            for name, value in defaults.items():
                mapping.setdefault(name, value)
    return mapping


def _seed_examples(examples: list[object], path: Path) -> Iterator[Record]:
    """A record for each question of InstructLab's seed examples. One may have several, about the same context."""
    for example in map(_with_normalized_keys, examples):
        pairs = example.get("questions_and_answers", [example]) if isinstance(example, dict) else [example]
        for pair in map(_with_normalized_keys, _as_list(pairs)):
            if not isinstance(pair, dict) or "question" not in pair:
                yield Record(_yaml_place(path, example), BadRecord("a seed example needs a question and an answer"))
                continue
            fields = {"context": example.get("context"), "answer": None, **pair}
            # A block of text in YAML ends with a line break that is not part of the answer.
            trimmed = {key: cell.rstrip("\n") if isinstance(cell, str) else cell for key, cell in fields.items()}
            yield Record(_yaml_place(path, pair), trimmed)


def _with_normalized_keys(value: object) -> CellValue:
    if not isinstance(value, _YamlMapping):
        return value
    renamed = _YamlMapping({normalize_name(key): cell for key, cell in value.items()})
    renamed.line = value.line
    return renamed


def _yaml_place(path: Path, value: object) -> str:
    return f"{path}, line {value.line}" if isinstance(value, _YamlMapping) else str(path)


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
