"""Answering every row of a file or a DataFrame, in chunks, which answer_tables.py writes as they come."""

from __future__ import annotations

import dataclasses
import math
import os
import signal
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from nbtoolkit.common.errors import ToolkitError, refused, switch
from nbtoolkit.common.files import PathLike
from nbtoolkit.common.messages import if_offered, message_of, setting
from nbtoolkit.common.stopping import signals_handled
from nbtoolkit.data import load_data
from nbtoolkit.data.chat.answers import Answer
from nbtoolkit.data.columns import SYSTEMS, UnclearColumns, find_column, normalize_name, quoted
from nbtoolkit.data.images import is_embedded
from nbtoolkit.data.layouts.image_columns import columns_for_model
from nbtoolkit.data.messages import image_sources
from nbtoolkit.data.places import ROWS_NAMED
from nbtoolkit.data.prompt_files import PromptFile, only_column_of_prompts
from nbtoolkit.data.prompt_template import PromptTemplate
from nbtoolkit.data.records import as_text, counted, is_filled, shortened
from nbtoolkit.data.row_files import checked_target
from nbtoolkit.data.rows import Data
from nbtoolkit.data.trained_columns import warn_of_other_images
from nbtoolkit.events import Event, Listener, Note, Progress
from nbtoolkit.model.answer_tables import CHUNK_ROWS, GrowingTable, InputRow, answer_columns
from nbtoolkit.model.generation import LEFT_OPEN, TO_CLOSE, Request, context_of
from nbtoolkit.model.handle import Model
from nbtoolkit.model.prompt_forms import NO_PROMPT, EncodedPrompt, asked_about, list_prompts, records_of

if TYPE_CHECKING:
    from pandas import DataFrame

# Why a row has no answer.
_EMPTY = "whose prompt is empty"
_TOO_LONG = "whose prompt is too long for the model"
_LEFT_OPEN = f"where the model {LEFT_OPEN}"


def label(
    model: Model,
    source: Any,
    output: PathLike | None,
    request: Request,
    progress: Listener,
    reading: Mapping[str, Any],
    *,
    overwrite: bool,
) -> DataFrame | Path:
    """Answer the rows of a file, a DataFrame or a column. `reading` has arguments of `load_data`."""
    if isinstance(source, str | os.PathLike):
        if output is None:
            raise ToolkitError('The answers to a file go into a file. Give its path as well, such as "labelled.csv".')
        rows = rows_of_file(model, PromptFile(source, reading), progress)
        answer_rows(model, rows, request, output, progress, overwrite=overwrite)
        return checked_target(output)
    if not hasattr(source, "iloc"):
        raise refused("source", source, "a data file's path, a pandas DataFrame, or one of its columns")

    import pandas as pd

    rows = _rows_of_table(model, source, reading["prompt"], progress, reading["ignore"])
    answers = answer_rows(model, rows, request, output, progress, overwrite=overwrite)
    columns = answer_columns(answers, request, with_reasoning=any(answer.reasoning for answer in answers))
    columns["answer"] = [text or None for text in columns["answer"]]
    return pd.DataFrame(columns, index=source.index).astype({"confidence": float} if request.labels else {})


# The rows


def rows_of(model: Model, texts: Sequence[str], progress: Listener, images: Sequence[str] = ()) -> list[InputRow]:
    """A row for each of these texts, in the prompt template of training. Each has all the `images`."""
    given = [text if text.strip() else NO_PROMPT for text in texts]
    if images:
        given = [asked_about(images, text, model.trained.prompt_template) for text in texts or [""]]
    prompts, _ = list_prompts(model, given, progress)
    return [InputRow(prompt, f"prompt {number}") for number, prompt in enumerate(prompts, 1)]


def rows_of_file(model: Model, file: PromptFile, progress: Listener) -> list[InputRow]:
    """The rows of a file, prompted as in training."""
    data, cells = file.rows(model.trained.prompt_template, progress)
    prompts = _prompts_in(model, data, progress)
    return [InputRow(*fields, file.path) for fields in zip(prompts, map(str, data.places), cells, strict=True)]


def _rows_of_table(
    model: Model, table: Any, prompt: str | None, progress: Listener, ignore: str | Iterable[str] = ()
) -> list[InputRow]:
    """The rows of a DataFrame, or the cells of one of its columns."""
    template = model.trained.prompt_template
    whole = _as_frame(table, template)
    ignored = set(map(normalize_name, [ignore] if isinstance(ignore, str) else map(str, ignore or ())))
    frame = whole.loc[:, [normalize_name(str(name)) not in ignored for name in whole.columns]]
    head: list[Any] = records_of(frame.head(CHUNK_ROWS).rename(columns=str))
    images = columns_for_model(template, head) if template and template.images and (prompt or table.ndim > 1) else ()
    template = template if images else template and template.for_text
    has_trained_columns = table.ndim > 1 and template is not None and not template.missing_in(dict.fromkeys(frame))
    if not len(frame) or (prompt is None and has_trained_columns):
        prompts, _ = list_prompts(model, frame, progress)
    elif prompt is None and len(frame.columns) == 1:
        prompts, _ = list_prompts(model, frame.iloc[:, 0], progress)
    else:
        prompts = _prompts_in(model, _read_frame(frame, prompt, images, template), progress)
    if len(prompts) != len(table):
        raise ToolkitError(f"The {counted(len(table), 'row')} give {counted(len(prompts), 'prompt')}. Give one column.")
    cells = [{str(name): _plain(cell) for name, cell in record.items()} for record in records_of(whole)]
    return [InputRow(*fields) for fields in zip(prompts, map("row {}".format, table.index), cells, strict=True)]


def _as_frame(table: Any, template: PromptTemplate | None) -> Any:
    """The table with its rows numbered. An index becomes a column if training's prompts were made of it."""
    if table.ndim == 1:
        return table.to_frame(table.name or "prompt").reset_index(drop=True)
    missing = template.missing_in(dict.fromkeys(table)) if template else []
    needed = [
        name
        for name in table.index.names
        if table.index.names.count(name) == 1 and name is not None and find_column(str(name), missing)
    ]
    return (table.reset_index(needed) if needed else table).reset_index(drop=True)


def _read_frame(frame: Any, prompt: str | None, images: Sequence[str], template: PromptTemplate | None) -> Data:
    """Read a DataFrame as a file of prompts is read."""
    try:
        return load_data(frame, prompt=prompt, response="", image=images)
    except UnclearColumns as error:
        if prompt:
            raise
        prompt = only_column_of_prompts("the DataFrame", error.columns, template)
    return load_data(frame, prompt=prompt, response="", image=images)


def _plain(cell: object) -> object:
    """A DataFrame's cell as JSON can hold it. An image is left out."""
    if isinstance(cell, str | int) or (isinstance(cell, float) and math.isfinite(cell)):
        return cell
    if any(map(is_embedded, image_sources(cell))):
        return None
    return (repr(cell) if isinstance(cell, bytes) else as_text(cell)) or None


def _prompts_in(model: Model, data: Data, progress: Listener) -> list[object]:
    """Each row's prompt. Where its cells are empty it has none, whatever words a template adds to them."""
    warn_of_other_images(model.trained.prompt_template, progress, data)
    template = data.origin.prompt_template and data.origin.prompt_template.for_text
    has_own_template = template is not None and not template.is_one_column
    prompts: list[object] = []
    for row, prompted, cells in zip(data, model.trained.prompted(data), data.source_cells, strict=True):
        texts = [row["text"] if "text" in row else InputRow(row, "").question]
        if template and has_own_template:
            texts = [cells.get(name) for name in (*template.columns, *template.context) if name in cells] or texts
        if template and not template.columns:  # Its words ask about an image.
            texts = []
        texts += [message["images"] for message in row.get("messages", ()) if "images" in message]
        is_one_question = sum(message["role"] == "user" for message in row.get("messages", ())) <= 1
        prompts.append(
            NO_PROMPT if is_one_question and not any(map(is_filled, texts)) else prompted.get("text", prompted)
        )
    return list_prompts(model, prompts, progress)[0]


# The answers


def answer_rows(
    model: Model,
    rows: Sequence[InputRow],
    request: Request,
    output: PathLike | None,
    progress: Listener,
    *,
    overwrite: bool,
) -> list[Answer]:
    """Answer the rows chunk by chunk. With an `output`, each chunk is written there, and earlier ones are taken over.

    An interrupt, SIGTERM or a listener that raises KeyboardInterrupt stops it, and loses only the running chunk.
    """
    _warn_of_other_system_prompts(model, rows, progress)
    answers: list[Answer] = []
    notes: set[Note] = set()

    def report(event: Event) -> None:
        if isinstance(event, Progress):
            event = Progress("Answering", len(answers) + event.done, len(rows))
        elif isinstance(event, Note):
            if event in notes:
                return
            notes.add(event)
        progress(event)

    with model.reserved("generating"), signals_handled([signal.SIGTERM], _interrupt):
        table = None if output is None else GrowingTable(output, model, rows, request)
        if table and (answers := table.open(overwrite=switch("overwrite", overwrite))):
            progress(Note(f"Continuing {table.target} after {len(answers):,} of {counted(len(rows), 'row')}."))
        try:
            while chunk := rows[len(answers) : len(answers) + CHUNK_ROWS]:
                seed = None if request.seed is None else (int(request.seed) + len(answers)) % 2**64
                prompts = [_encoded(model, row, request) for row in chunk]
                new_answers = dataclasses.replace(request, seed=seed).answer(model, prompts, report)
                if table:
                    table.add(new_answers)
                answers += new_answers
                progress(Progress("Answering", len(answers), len(rows)))
        except KeyboardInterrupt:
            if not (table and answers):
                raise
            kept = f"Stopped after {len(answers):,} of {counted(len(rows), 'row')}, which are in {table.path}."
            raise KeyboardInterrupt(kept + " Run it again to continue.") from None
        if table:
            table.finish()
    request.warn_about(answers, progress)
    _warn_of_unanswered(rows, answers, progress)
    return answers


def _warn_of_other_system_prompts(model: Model, rows: Sequence[InputRow], progress: Listener) -> None:
    """Warn where a column changes the system prompt of training. In a table of tickets, "system" may mean "CRM"."""
    trained = model.trained
    if not (trained.system or trained.some_rows_lacked_system):
        return
    columns = dict.fromkeys(name for row in rows for name in row.cells)
    system_columns = [name for name in columns if normalize_name(name) in SYSTEMS]
    for row in rows:
        for name in system_columns:
            cell = row.cells.get(name)
            if cell != trained.system and cell and cell == row.system:
                problem = (
                    f"The column {name!r} gives the system prompt, such as {shortened(cell)!r}, unlike in training."
                )
                advice = " If it is no such prompt, rename it"
                advice += if_offered("ignore", ", or pass " + setting(f"ignore=[{quoted(name)}]"))
                progress(Note(problem + advice + ".", "warning"))
                return


def _interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt


def _encoded(model: Model, row: InputRow, request: Request) -> EncodedPrompt:
    """A row's tokens. It has none if it is too long, since one such row must not keep a file from being finished."""
    try:
        (prompt,) = request.encoded(model, [row.prompt])
    except ToolkitError as error:
        raise ToolkitError(f"{row.place}: " + message_of(error)) from None
    return EncodedPrompt([]) if len(prompt.tokens) >= context_of(model) else prompt


def _warn_of_unanswered(rows: Sequence[InputRow], answers: Sequence[Answer], progress: Listener) -> None:
    places_by_cause: dict[str, list[str]] = {}
    for row, answer in zip(rows, answers, strict=True):
        if not (answer or answer.tokens):
            cause = _EMPTY if row.prompt is NO_PROMPT else _LEFT_OPEN if answer.was_cut else _TOO_LONG
            places_by_cause.setdefault(cause, []).append(row.place)
    for cause, places in places_by_cause.items():
        named = "; ".join(places[:ROWS_NAMED] + ["…"] * (len(places) > ROWS_NAMED))
        message = f"No answer for {counted(len(places), 'row')} {cause} ({named})."
        if cause == _LEFT_OPEN:
            message += " " + TO_CLOSE
        progress(Note(message, "info" if cause == _EMPTY else "warning"))
