"""The JSON Schema of the answers that an adapter was trained on, for the request in an export's card.

It describes keys and types, and never values: a model that extracts must be free to give ones that it has not seen.
"""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Sequence

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import JsonObject, JsonValue
from nbtoolkit.data import Data
from nbtoolkit.data.chat.answers import final_form
from nbtoolkit.data.messages import is_answer
from nbtoolkit.data.records import check_nesting
from nbtoolkit.exporters.source import ExportSource
from nbtoolkit.runs import training_rows
from nbtoolkit.runs.run import Run

# If fewer of the answers are JSON, the others are part of the task, and a schema would forbid them.
_NEARLY_ALL = 0.95
# An object with more different keys is a table of the data's own words.
_MOST_KEYS = 200
_MOST_EARLY_KEYS = 3
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}


def trained_schema(source: ExportSource) -> JsonObject | None:
    """The schema of the trained answers. None unless they are JSON, and are at hand."""
    if source.trained.kinds.calls:
        return None
    return schema_of_answers(source.trained.kinds.labels or _trained_answers(source))


def schema_of_answers(answers: Sequence[str]) -> JsonObject | None:
    """A schema that these answers fit. None unless nearly all of them are JSON objects or lists."""
    values = []
    for answer in answers:
        if answer.startswith(("{", "[")):
            with contextlib.suppress(ValueError, RecursionError, ToolkitError):
                value = json.loads(answer)
                check_nesting(value)
                values.append(value)
    if not values or len(values) < _NEARLY_ALL * len(answers):
        return None
    return _schema_of(values)


def _schema_of(values: Sequence[JsonValue]) -> JsonObject:
    """A schema for one place in the answers, from all values that stand there."""
    types = {_TYPES[type(value)] for value in values if type(value) in _TYPES}
    if "number" in types:
        types.discard("integer")
    choices: list[JsonObject] = [{"type": name} for name in sorted(types)]
    if lists := [value for value in values if isinstance(value, list)]:
        items = list(itertools.chain.from_iterable(lists))
        choices.append({"type": "array", "items": _schema_of(items)} if items else {"type": "array"})
    if objects := [value for value in values if isinstance(value, dict)]:
        choices.append(_object_schema(objects))
    return choices[0] if len(choices) == 1 else {"anyOf": choices}


def _object_schema(objects: Sequence[JsonObject]) -> JsonObject:
    """The schema of these objects. Servers write keys in the schema's order, so that is the order of training."""
    keys = _keys_in_order(objects)
    if keys is None:
        values = [value for item in objects for value in item.values()]
        return {"type": "object", "additionalProperties": _schema_of(values)}
    properties = {key: _schema_of([item[key] for item in objects if key in item]) for key in keys}
    required = [key for key in keys if all(key in item for item in objects)]
    # llama.cpp writes all required keys first, which would crowd out an optional key that comes before one of them.
    # So each choice among such keys is a schema of its own. If they are many, what follows them is optional too.
    early = [key for key in keys[: keys.index(required[-1])] if key not in required] if required else []
    if len(early) > _MOST_EARLY_KEYS:
        return _with_keys(properties, keys[: keys.index(early[0])])
    choices = []
    for count in range(len(early) + 1):
        for absent in itertools.combinations(early, count):
            present = {key: schema for key, schema in properties.items() if key not in absent}
            choices.append(_with_keys(present, [key for key in present if key in required or key in early]))
    return choices[0] if len(choices) == 1 else {"anyOf": choices}


def _with_keys(properties: JsonObject, required: list[str]) -> JsonObject:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _keys_in_order(objects: Sequence[JsonObject]) -> list[str] | None:
    """All keys, each after those that come before it in the objects. None if they are data rather than fields."""
    different = len(set().union(*objects))
    is_mostly_new = different > max(map(len, objects)) and 2 * different > sum(map(len, objects))
    if different > _MOST_KEYS or is_mostly_new:
        return None
    orders = list(dict.fromkeys(map(tuple, objects)))
    keys: list[str] = []
    while orders := [order for order in orders if order]:
        not_yet = {key for order in orders for key in order[1:]}
        # Where the objects disagree, no key is free to come next, and the earliest object decides.
        key = next((order[0] for order in orders if order[0] not in not_yet), orders[0][0])
        keys.append(key)
        orders = list(dict.fromkeys(tuple(other for other in order if other != key) for order in orders))
    return keys


def _trained_answers(source: ExportSource) -> Sequence[str]:
    """The answers of the training rows. Where those are gone, the expected ones of the run's evaluation."""
    run = _run_of(source)
    if run is None:
        return ()
    data = _rows_of(run)
    if data is None:
        evaluation = run.evaluation
        return list(filter(None, evaluation.expected)) if evaluation else ()
    messages = itertools.chain.from_iterable(row.get("messages", ()) for row in data)
    return [final_form(message).scored for message in messages if is_answer(message)]


def _run_of(source: ExportSource) -> Run | None:
    """The run that trained the adapter, if this computer has it."""
    if source.run:
        return source.run
    directory = source.model.run_directory if source.model else None
    adapter = source.model.plan.blueprint.start if source.model else source.peft_adapter
    if directory is None and adapter:
        directory = training_rows.run_of(adapter)
    with contextlib.suppress(ToolkitError):  # A model outlives its run's folder.
        return Run.open(directory) if directory else None
    return None


def _rows_of(run: Run) -> Data | None:
    """A run's training rows: from their file if that still has them all, or from memory if they had no file."""
    in_file = training_rows.read_again(run.directory)
    if in_file is not None:
        return in_file
    candidates = training_rows.candidates(run.directory, run.record, None)
    return next((data for data in candidates if not data.origin.read_with), None)
