"""Finding the records in a whole JSON or YAML document."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from nbtoolkit.data.columns import listed, normal
from nbtoolkit.data.messages import is_conversation
from nbtoolkit.data.records import BadRecord, Reading, Record
from nbtoolkit.errors import ToolkitError

_WRAPPERS = ("train", "data", "records", "rows", "examples", "items")
_WRAPPER_DEPTH = 4


def document_records(document: Any, name: str, reading: Reading) -> Iterator[Record]:
    found = unwrap(document, name, reading)
    for number, value in enumerate([document] if found is None else found, 1):
        yield Record(f"{name}, record {number}", value)


def unwrap(document: Any, name: str, reading: Reading, *, depth: int = 0) -> list[Any] | None:
    """The records of a document, or None if it is itself one record."""
    if isinstance(document, list):
        return None if is_conversation(document) else document
    if not isinstance(document, Mapping) or not document or depth > _WRAPPER_DEPTH:
        return None
    values = list(document.values())
    if any(map(is_conversation, values)):
        return None
    if isinstance(document.get("columns"), list) and _is_list_of(document.get("data"), list):  # pandas' "split" form
        names = list(map(str, document["columns"]))
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in document["data"]]
    lists = {str(key): value for key, value in document.items() if _is_list_of(value, (Mapping, list))}
    if reading.is_header(map(str, document)) and not any(_holds_records(value, reading) for value in lists.values()):
        return _from_columns(document)
    if lists:
        return _choose(lists, name, reading)
    if all(isinstance(value, Mapping) for value in values) and reading.is_header(map(str, values[0])):
        return values  # Records under their ids.
    inner = (unwrap(value, name, reading, depth=depth + 1) for value in values if isinstance(value, Mapping))
    return next(filter(None, inner), None) or _from_columns(document)


def _is_list_of(value: object, kind: type | tuple[type, ...]) -> bool:
    return isinstance(value, list) and isinstance(_first(value), kind)


def _first(items: list[Any]) -> Any:
    """The item that shows what a list holds."""
    return next((item for item in items if not isinstance(item, BadRecord | None)), None)


def _holds_records(items: list[Any], reading: Reading) -> bool:
    first = _first(items)
    return is_conversation(first) or (isinstance(first, Mapping) and reading.is_header(map(str, first)))


def _choose(lists: dict[str, list[Any]], name: str, reading: Reading) -> list[Any]:
    usable = [key for key, items in lists.items() if _holds_records(items, reading)] or list(lists)
    known = [key for wrapper in _WRAPPERS for key in usable if normal(key) == wrapper]
    if len(usable) > 1 and not known:
        raise ToolkitError(f"{name} holds several lists of records: {listed(usable)}. Name the one to use 'train'.")
    chosen = (known or usable)[0]
    if others := [key for key in usable if key != chosen]:
        reading.note(f"The records under {chosen!r} in {name} were read, and not those under {listed(others)}.")
    return lists[chosen]


def _from_columns(document: Mapping[Any, Any]) -> list[Any] | None:
    """Records from one list for each column, or from one object for each as pandas writes by default."""
    values = list(document.values())
    if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if all(isinstance(value, Mapping) and value.keys() == values[0].keys() for value in values):
        return [{column: cells[key] for column, cells in document.items()} for key in values[0]]
    return None
