"""A table of prompts and their answers that grows as those come, and can be continued after a stop.

Beside an unfinished table lies its journal, NAME.progress. Its first line says which model, input and settings the
table is of, and each further line has the answers to one chunk of rows. A chunk goes into the journal first, so after a
kill the table can always be written again from there. The journal is deleted once the table is whole.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from nbtoolkit.common.errors import ANOTHER_PATH, AlreadyExists
from nbtoolkit.common.files import JsonObject, PathLike, remove, staged, user_path, write_text, writing
from nbtoolkit.data.chat.answers import Answer, final_form
from nbtoolkit.data.images import images_in, with_file_names, without_paths
from nbtoolkit.data.messages import ChatMessage, is_message, parse_conversation, say
from nbtoolkit.data.prompt_files import Cells
from nbtoolkit.data.records import BadRecord
from nbtoolkit.data.row_files import checked_target, table_lines, write_rows
from nbtoolkit.model.generation import Request
from nbtoolkit.model.handle import Model
from nbtoolkit.model.labels import Label
from nbtoolkit.model.lora import adapter_weights
from nbtoolkit.model.prompt_forms import NO_PROMPT
from nbtoolkit.planning.memory import MOST_GENERATED_ROWS

_JOURNAL_FORMAT = 1
CHUNK_ROWS = MOST_GENERATED_ROWS
_KEPT_ATTRIBUTES = ("content", "reasoning", "tool_calls", "was_cut", "confidence")


@dataclass(frozen=True)
class InputRow:
    """A prompt as `generate` takes it, and what the table shows beside its answer."""

    prompt: object
    place: str
    cells: Cells = field(default_factory=dict)
    file: str | None = None

    @property
    def question(self) -> str:
        """The last message before the answer, with the names of its images' files."""
        messages = self._with_images or self._messages
        if not messages:
            return ""
        message = messages[-2 if self._has_answer else -1]
        return with_file_names(str(message["content"]), images_in([message]) if self._with_images else ())

    @property
    def system(self) -> object:
        """The row's own system prompt, or None."""
        return next((message.get("content") for message in self._messages[:1] if message.get("role") == "system"), None)

    @property
    def identity(self) -> object:
        """The prompt as the journal knows it, which is by the digests of its images."""
        if self._with_images:
            row = self.prompt if isinstance(self.prompt, Mapping) else {}
            return without_paths({**row, "messages": self._with_images})
        return None if self.prompt is NO_PROMPT else self.prompt

    @functools.cached_property
    def _with_images(self) -> list[ChatMessage] | None:
        """The messages in nbtoolkit's form, if they have images. A fault is named when the row is answered."""
        with contextlib.suppress(BadRecord):
            messages = parse_conversation(self._messages)
            return messages if images_in(messages) else None
        return None

    @property
    def expected(self) -> str:
        return final_form(self._messages[-1]).scored if self._has_answer else ""

    @functools.cached_property
    def _messages(self) -> Sequence[ChatMessage]:
        if isinstance(self.prompt, str):
            return [say("user", self.prompt)]
        if isinstance(self.prompt, Mapping):
            return self.prompt.get("messages", ())
        if isinstance(self.prompt, list | tuple) and all(map(is_message, self.prompt)):
            with contextlib.suppress(BadRecord):
                return parse_conversation(self.prompt)
        return ()

    @property
    def _has_answer(self) -> bool:
        return len(self._messages) > 1 and self._messages[-1]["role"] == "assistant"


def answer_columns(answers: Sequence[Answer], request: Request, *, with_reasoning: bool) -> dict[str, Sequence[object]]:
    is_free = request.schema is None and not request.labels
    texts = [final_form(answer.message).scored if is_free else answer.content for answer in answers]
    columns: dict[str, Sequence[object]] = {"answer": texts}
    if request.labels:
        confidences = [getattr(answer, "confidence", None) for answer in answers]
        columns["confidence"] = [confidence and round(confidence, 6) for confidence in confidences]
    if request.schema is not None:  # JSON that was ended early looks whole.
        columns["was_cut"] = [answer.was_cut for answer in answers]
    if with_reasoning:
        columns["reasoning"] = [answer.reasoning for answer in answers]
    return columns


def require_free_or_unfinished(output: PathLike, *, overwrite: bool) -> None:
    """Refuse a path that holds a finished file, which may well be training data."""
    target = checked_target(output)
    if target.exists() and not (overwrite or _journal_of(target).exists()):
        raise AlreadyExists(target, is_export=False)


def _journal_of(target: Path) -> Path:
    return user_path(f"{target}.progress", "the journal of an output")


class _NotContinued(AlreadyExists):
    """An unfinished table that another call began, or that was changed since."""

    def __init__(self, path: Path, why: str) -> None:
        super().__init__(path, is_export=False)
        self.args = (f"{path} is unfinished, but cannot be continued: {why}. " + ANOTHER_PATH,)


class GrowingTable:
    """The output: the prompts, their answers, and then the input's columns."""

    def __init__(self, output: PathLike, model: Model, rows: Sequence[InputRow], request: Request) -> None:
        self.target = checked_target(output)
        is_input = any(_is_same_file(file, self.target) for file in {row.file for row in rows} if file)
        self.path = self.target.with_suffix(".unfinished" + self.target.suffix) if is_input else self.target
        """Where the table grows. The input is replaced only by a whole table."""
        self._journal = _journal_of(self.target)
        self._request = request
        self._answers: list[Answer] = []
        self._has_reasoning = False
        self._is_written = False
        self._questions = [row.question for row in rows]
        self._other_columns = _other_columns(rows, self._questions)
        prompts = [row.identity for row in rows]
        self._heading = {
            "format": _JOURNAL_FORMAT,
            "model": _model_digest(model, request.adapter),
            "input": _digest([prompts, self._other_columns]),
            "settings": _digest(dataclasses.asdict(request)),
        }

    def open(self, *, overwrite: bool) -> list[Answer]:
        """The answers that an earlier call of the same kind has left. Nothing is written before the next answers."""
        require_free_or_unfinished(self.target, overwrite=overwrite)
        try:
            self._take_over()
        except AlreadyExists:
            if not overwrite:
                raise
            self._answers = []
        self._has_reasoning = any(answer.reasoning for answer in self._answers)
        with writing(self.path):  # A folder that cannot be made is found before the first answers.
            self.path.parent.mkdir(parents=True, exist_ok=True)
        return list(self._answers)

    def add(self, answers: Sequence[Answer]) -> None:
        """Write the next answers to the journal, and then to the table."""
        start = len(self._answers)
        self._answers += answers
        gains_column = not self._has_reasoning and any(answer.reasoning for answer in answers)
        self._has_reasoning |= gains_column
        if self._is_written and not gains_column:
            _append(self._journal, [_journal_line(answers).encode()])
            _append(self.path, table_lines(self.path, self._columns(self._has_reasoning, start), with_header=False))
            return
        # Whole files replace those of an earlier call, whose last lines may be torn.
        chunks = [self._answers[first : first + CHUNK_ROWS] for first in range(0, len(self._answers), CHUNK_ROWS)]
        write_text(self._journal, json.dumps(self._heading) + "\n" + "".join(map(_journal_line, chunks)))
        with staged(self.path) as scratch, scratch.open("wb") as file:
            file.writelines(table_lines(self.path, self._columns(self._has_reasoning)))
        self._is_written = True

    def finish(self) -> None:
        write_rows(self.target, self._columns(self._has_reasoning), overwrite=True)
        remove(self._journal)
        if self.path != self.target:
            remove(self.path)

    def _take_over(self) -> None:
        """Read the journal's answers, if it is of this call and the table holds nothing else."""
        if not self._journal.exists():
            if self.path.exists():
                raise AlreadyExists(self.path, is_export=False)
            return
        heading, *chunks = _read_journal(self._journal) or [None]
        if not isinstance(heading, dict) or heading.get("format") != _JOURNAL_FORMAT:
            raise _NotContinued(self.target, f"{self._journal} is damaged, or is not a journal of this version")
        if others := [name for name, digest in self._heading.items() if heading.get(name) != digest]:
            if not (self.path.exists() or self.target.exists()):  # It was deleted, to start afresh.
                return
            words = {"model": "another model", "input": "another input", "settings": "other settings"}
            raise _NotContinued(self.target, "it was begun with " + " and ".join(words[name] for name in others))
        with contextlib.suppress(KeyError, TypeError):
            for chunk in chunks:
                self._answers += [_stored_answer(fields, self._request) for fields in chunk]
        del self._answers[len(self._questions) :]
        with writing(self.path):
            written = self.path.read_bytes() if self.path.exists() else b""
        tables = (b"".join(table_lines(self.path, self._columns(with_reasoning))) for with_reasoning in (False, True))
        if not any(table.startswith(written) for table in tables):
            raise _NotContinued(self.path, "it has been changed since")

    def _columns(self, with_reasoning: bool, start: int = 0) -> dict[str, Sequence[object]]:
        """The rows from `start` to the last answered one. An input column whose name is taken gets "input_" first."""
        part = slice(start, len(self._answers))
        columns: dict[str, Sequence[object]] = {"prompt": self._questions[part]}
        columns |= answer_columns(self._answers[part], self._request, with_reasoning=with_reasoning)
        names = {name for name, _ in self._other_columns}
        for name, values in self._other_columns:
            free_name = name
            while free_name in columns or (free_name != name and free_name in names):
                free_name = f"input_{free_name}"
            columns[free_name] = values[part]
        return columns


def _other_columns(rows: Sequence[InputRow], questions: list[str]) -> list[tuple[str, Sequence[object]]]:
    """Any expected answers, and those of the input's columns that do not merely repeat them or the prompts."""
    expected = [row.expected for row in rows]
    columns: list[tuple[str, Sequence[object]]] = [("expected", expected)] if any(expected) else []
    shown = dict(columns, prompt=questions)
    for name in dict.fromkeys(name for row in rows for name in row.cells):
        values = [row.cells.get(name) for row in rows]
        if [value or "" for value in values] != shown.get(name):
            columns.append((name, values))
    return columns


def _is_same_file(file: str, target: Path) -> bool:
    with contextlib.suppress(OSError):
        return target.samefile(os.path.expanduser(file))
    return False


def _append(path: Path, lines: Iterable[bytes]) -> None:
    with writing(path), path.open("ab") as file:
        file.write(b"".join(lines))
        file.flush()
        os.fsync(file.fileno())


def _journal_line(answers: Sequence[Answer]) -> str:
    records = []
    for answer in answers:
        attributes = {name: value for name, value in vars(answer).items() if name in _KEPT_ATTRIBUTES}
        records.append({"text": str(answer), "end": answer.tokens[-1:], **attributes})
    return json.dumps(records) + "\n"


def _stored_answer(fields: JsonObject, request: Request) -> Answer:
    answer = Label(fields["text"]) if request.labels else Answer(fields["text"])
    vars(answer).update({name: fields[name] for name in _KEPT_ATTRIBUTES if name in fields}, tokens=fields["end"])
    return answer


def _read_journal(path: Path) -> list[Any]:
    """Its lines up to the first that is torn."""
    lines = []
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        for line in file:
            lines.append(json.loads(line))
    return lines


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


def _model_digest(model: Model, uses_adapter: bool) -> str:
    """Identifies the weights as they are now, and how the model is prompted. The device plays no part."""
    prompting = [model.tokenizer.chat_template, model.system, model.reasoning]
    digest = hashlib.sha256(_digest([model.digest, model.quantization, prompting]).encode())
    if model.has_adapter and uses_adapter:
        digest.update(str(model.plan.lora_alpha).encode())
        for _, weight in sorted(adapter_weights(model.module).items()):
            digest.update(weight.detach().to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()
