"""Telling what a source is: documents, or rows that are prompts or examples."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import setting
from nbtoolkit.data import Data, load_data
from nbtoolkit.data.columns import EXTRAS, SUREST_ANSWERS, UnclearColumns, guess_column, listed
from nbtoolkit.data.images import looks_like_image
from nbtoolkit.data.messages import say
from nbtoolkit.data.places import Place, Places
from nbtoolkit.data.readers.decoding import open_text
from nbtoolkit.data.readers.sources import NOT_DATA, READERS, visible_files
from nbtoolkit.data.records import Reading, is_filled
from nbtoolkit.synthesis.passages import DOCUMENT_ENDINGS
from nbtoolkit.synthesis.sifting import QUESTION_MARKS

_SAMPLE_CHARACTERS = 100_000
# With a smaller share of questions among its lines, a paragraph may be one prompt, such as a dialogue.
_QUESTIONS_IN_A_LOG = 0.75


def documents_in(source: object, kind: str, reading: Reading) -> list[Path]:
    """The files of a source that is documents. Empty for any other."""
    if kind not in ("auto", "documents"):
        return []
    files = _files_in(source)
    documents = [file for file in files if _is_document(file) and file.is_file()]
    others = [file for file in files if not _is_document(file)]
    if kind == "documents" and not documents:
        endings = listed(DOCUMENT_ENDINGS)
        raise ToolkitError(f"Found no document in {source!r:.200}. Give files or a folder of {endings}.")
    if kind == "auto" and _belong_to_rows(documents, others, reading):
        return []
    if others:
        reading.note(f"Not read, being no documents: {listed([file.name for file in others])}.")
    return documents


def _files_in(source: object) -> list[Path]:
    """The files that a source names, with those in its folders. Empty if it is data in memory, or a Hub name."""
    names: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(name, str | os.PathLike) and name for name in names):
        return []
    paths = [Path(os.path.expanduser(name)) for name in names]
    missing = [path for path in paths if not os.path.exists(path)]
    if missing and _are_meant_as_paths(paths, missing):
        otherwise = " If these are prompts, set " + setting("kind") + ' to "prompts".' if names is source else ""
        raise ToolkitError(f"There is no file or folder {missing[0]}. Check the path." + otherwise)
    if missing:
        return []
    files = []
    for path in paths:
        files += [path / file for file in visible_files(path)] if path.is_dir() else [path]
    return files


def _are_meant_as_paths(paths: list[Path], missing: list[Path]) -> bool:
    """Whether these are paths with a slip in one, and not prompts of which one happens to name a folder."""
    if any(_is_document(path) and os.path.exists(path) for path in paths):
        return True
    if any(map(os.path.isdir, paths)):
        return not any(_is_question(str(path)) or " " in path.name for path in missing)
    return all(map(_is_document, paths))


def _is_document(path: Path) -> bool:
    return path.suffix.lower() in DOCUMENT_ENDINGS


def _belong_to_rows(documents: list[Path], others: list[Path], reading: Reading) -> bool:
    """Whether each document is a log of questions, or the README or licence of the tables beside it."""
    if any(file.suffix.lower() in READERS for file in others):
        documents = [file for file in documents if not NOT_DATA.match(file.name)]
    return all(_is_log(file, reading) for file in documents)


def _is_log(file: Path, reading: Reading) -> bool:
    """Whether it is a text file in which most lines are questions."""
    if file.suffix.lower() != ".txt":
        return False
    try:
        with open_text(file, reading) as text:
            lines = [line for line in text.read(_SAMPLE_CHARACTERS).splitlines() if line.strip()]
    except (ToolkitError, OSError):  # Reading it as a document names the fault.
        return False
    return sum(map(_is_question, lines)) > len(lines) / 2


def _is_question(text: str) -> bool:
    return any(mark in text for mark in QUESTION_MARKS)


def rows_in(source: object, kind: str, options: dict[str, Any]) -> Data:
    """The source as conversations. A plain text is a prompt, and so is the only column."""
    data = _read(source, kind, options)
    are_conversations = data.system_prompts.total() == len(data)
    if are_conversations:
        return data
    if any(name.lower().endswith(".md") for name in data.places.sources):
        raise ToolkitError(f"{data.origin.name} is Markdown, and no list of prompts. Give its path as documents.")
    system = [say("system", options["system"])] if options.get("system") else []
    records = []
    places = []
    for row, extras, place in zip(data, data.extras, data.places, strict=True):
        for offset, text in enumerate(_prompts_in(row.get("text", ""), place)):
            messages = row.get("messages") or [*system, say("user", text)]
            records.append({"messages": messages, EXTRAS: extras})
            places.append(str(place._replace(number=place.number and place.number + offset)))
    prompts = load_data(records)
    prompts.places = Places.of(places)
    prompts.origin = dataclasses.replace(data.origin, answer_column=None)
    return prompts


def _read(source: object, kind: str, options: dict[str, Any]) -> Data:
    """Load the rows, which need no answers."""
    if isinstance(source, list | tuple) and source and all(map(_is_image_file, source)):
        options = {"image": "images", "response": ""} | options
        return load_data([{"images": image} for image in source], **options)
    if "prompt" in options and "response" not in options:
        return _with_any_answers(source, kind, options)
    try:
        return load_data(source, **options)
    except UnclearColumns as error:
        only_column = {"prompt": error.columns[0]} if len(error.columns) == 1 else {}
        options = only_column | {"response": ""} | options
        return load_data(source, **options)


def _is_image_file(item: object) -> bool:
    """Whether it is an image or names one, and is no prompt such as "Describe cat.png"."""
    return looks_like_image(item) and (not isinstance(item, str) or " " not in item or os.path.isfile(item))


def _with_any_answers(source: object, kind: str, options: dict[str, Any]) -> Data:
    """Load rows of which the user has named only the prompt. A column such as "answer" counts if it has gaps to fill.

    One without gaps is what the teacher is to replace, unless the rows are examples.
    """
    source = list(source) if isinstance(source, Iterator) and not hasattr(source, "read") else source
    prompts = load_data(source, **options, response="")
    extras = prompts.extras
    column = guess_column([SUREST_ANSWERS], list(dict.fromkeys(name for cells in extras for name in cells)))
    if column and (kind == "examples" or not all(is_filled(cells.get(column)) for cells in extras)):
        return load_data(source, **options, response=column)
    return prompts


def _prompts_in(text: str, place: Place) -> list[str]:
    """The text as one prompt, or its lines if it is a part of a log that `load_data` took for one paragraph."""
    lines = text.split("\n")
    are_questions = len(lines) > 2 and sum(map(_is_question, lines)) >= _QUESTIONS_IN_A_LOG * len(lines)
    return lines if are_questions and place.source.lower().endswith(".txt") else [text]
