"""Telling what a source is: documents, or rows that are prompts or examples."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.data import Data, load_data
from nbtoolkit.data.columns import EXTRAS, UnclearColumns, listed
from nbtoolkit.data.messages import say
from nbtoolkit.data.readers.decoding import open_text
from nbtoolkit.data.readers.sources import NOT_DATA, READERS, visible_files
from nbtoolkit.data.records import Reading
from nbtoolkit.synthesis.passages import DOCUMENT_ENDINGS
from nbtoolkit.synthesis.sifting import QUESTION_MARKS

_SAMPLE_CHARACTERS = 100_000


def documents_in(source: object, kind: str, reading: Reading) -> list[Path]:
    """The files of a source that is documents. Empty for any other."""
    files = _files_in(source)
    if kind not in ("auto", "documents"):
        return []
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
    if missing and _are_meant_as_documents(paths):
        raise ToolkitError(f"There is no file or folder {missing[0]}. Check the path.")
    if missing:
        return []
    files = []
    for path in paths:
        files += [path / file for file in visible_files(path)] if path.is_dir() else [path]
    return files


def _are_meant_as_documents(paths: list[Path]) -> bool:
    """Whether these are paths with a slip in one, and not prompts such as "Summarise report.pdf"."""
    if any(_is_document(path) and os.path.exists(path) for path in paths):
        return True
    return all(_is_document(path) and " " not in path.name for path in paths)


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
    questions = [line for line in lines if any(mark in line for mark in QUESTION_MARKS)]
    return len(questions) > len(lines) / 2


def rows_in(source: object, options: dict[str, Any]) -> Data:
    """The source as conversations. A plain text is a prompt, and so is the only column."""
    if "prompt" in options:
        options = {"response": ""} | options
    try:
        data = load_data(source, **options)
    except UnclearColumns as error:
        only_column = {"prompt": error.columns[0]} if len(error.columns) == 1 else {}
        options = only_column | {"response": ""} | options
        data = load_data(source, **options)
    are_conversations = data.system_prompts.total() == len(data)
    if are_conversations:
        return data
    if any(name.lower().endswith(".md") for name in data.places.sources):
        raise ToolkitError(f"{data.origin.name} is Markdown, and no list of prompts. Give its path as documents.")
    system = [say("system", options["system"])] if options.get("system") else []
    records = []
    for row, extras in zip(data, data.extras, strict=True):
        messages = row.get("messages") or [*system, say("user", row["text"])]
        records.append({"messages": messages, EXTRAS: extras})
    prompts = load_data(records)
    prompts.places = data.places
    prompts.origin = dataclasses.replace(data.origin, answer_column=None)
    return prompts
