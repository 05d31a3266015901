"""From a source to a Data, in which each row that a teacher wrote is marked."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nbtoolkit.common.errors import ToolkitError, count, not_one_of, one_of
from nbtoolkit.common.files import JsonObject, PathLike, user_path
from nbtoolkit.common.messages import setting
from nbtoolkit.data import Data, load_data
from nbtoolkit.data.chat.row_kinds import RowDict, is_short
from nbtoolkit.data.columns import EXTRAS
from nbtoolkit.data.images import images_in
from nbtoolkit.data.messages import ChatMessage, has_content, prompt_end, say
from nbtoolkit.data.places import Places
from nbtoolkit.data.provenance import Provenance
from nbtoolkit.data.records import Reading, counted
from nbtoolkit.data.rows import Origin
from nbtoolkit.data.splitting import digest
from nbtoolkit.events import Listener, Note
from nbtoolkit.model.generation import Conversation
from nbtoolkit.model.labels import listed_labels
from nbtoolkit.model.teachers import Teacher
from nbtoolkit.synthesis.passages import Excerpt, read_documents
from nbtoolkit.synthesis.sifting import Pair, Sieve, groups_of
from nbtoolkit.synthesis.sources import documents_in, rows_in
from nbtoolkit.synthesis.writing import Writer

KINDS = ("auto", "documents", "prompts", "examples")
_READING_OPTIONS = {"prompt", "response", "system", "on_error", "encoding", "ignore", "parse_chat", "image"}
_USUAL_EXAMPLES = 100
_GROUP_NAME_DIGITS = 12


class _Made(NamedTuple):
    """Rows as `load_data` takes them, and where each comes from."""

    records: list[RowDict]
    places: list[str]


class Order:
    """What is to be made, from the arguments of `synthesize`. Making one reads the source, and asks no teacher yet."""

    def __init__(
        self, source: object, rows: int | None, labels: object, kind: str, max_new_tokens: int, options: dict[str, Any]
    ) -> None:
        self._rows = None if rows is None else count("rows", rows, otherwise=", or None")
        self._labels = None if labels is None else listed_labels(labels)
        self._max_new_tokens = count("max_new_tokens", max_new_tokens)
        self._kind = one_of(*KINDS)("kind", kind)
        options = {name: value for name, value in options.items() if value is not None}
        if unknown := options.keys() - _READING_OPTIONS:
            raise not_one_of("argument", min(unknown), sorted(_READING_OPTIONS))
        self._system = options.get("system")
        reading = Reading(lambda names: False, options.get("encoding"))
        files = documents_in(source, kind, reading)
        if self._labels:
            has_documents = any(file.suffix.lower() != ".txt" for file in files)
            if has_documents or kind in ("documents", "examples"):
                raise ToolkitError(setting("labels") + " are for prompts without answers alone. Leave them out.")
            self._kind = "prompts"
        elif files:
            self._kind = "documents"
            self._excerpts = read_documents(files, reading)
            name = ", ".join(map(str, source)) if isinstance(source, list | tuple) else str(source)
            self._origin = Origin(name, "", (), notes=tuple(reading.notes))
            return
        self._given = rows_in(source, kind, options)
        self._origin = self._given.origin
        self._system = self._given.usual_system
        self._all_have_answers = all(map(_has_answer, self._given))
        if self._kind == "auto":
            self._kind = "examples" if self._all_have_answers else "prompts"

    def check_output(self, output: str, sources: Sequence[str]) -> None:
        """Refuse a file that the rows cannot be saved in, before they are made."""
        path = user_path(output, "a .jsonl file")
        # In a folder of rows, the same call would read its own output the next time.
        is_in_a_source = any(path.resolve().is_relative_to(Path(name).expanduser().resolve()) for name in sources)
        if path.suffix.lower() != ".jsonl" or (is_in_a_source and self._kind != "documents"):
            raise ToolkitError(f"The rows cannot be saved as {path}. Give a .jsonl file outside their source.")

    def filled_by(self, source: object, output_dir: PathLike, progress: Listener) -> Data:
        """The rows that this Model or Endpoint writes."""
        writer = Writer(Teacher(source, output_dir), progress)
        for warning in self._origin.warnings():
            progress(Note(warning, "warning"))
        if self._kind == "prompts":
            made = self._answered(writer)
        elif self._kind == "documents":
            pairs = writer.from_passages({excerpt: [] for excerpt in self._excerpts}, self._rows)
            made = self._as_records(pairs, writer.teacher.name)
        else:
            made = self._like_the_examples(writer)
        self._report(len(made.records), writer)

        data = load_data(made.records)
        data.places = Places.of(made.places)
        layout = "prompts with a teacher's answers" if self._kind == "prompts" else f"written from the {self._kind}"
        dropped = tuple(writer.sieve.dropped.most_common())
        data.origin = dataclasses.replace(self._origin, layout=layout, read_with=None, dropped=dropped)
        return data

    def _report(self, kept: int, writer: Writer) -> None:
        """Say how many rows were kept and dropped, or raise if none was kept."""
        faults = [f"{number:,} {fault}" for fault, number in writer.sieve.dropped.most_common()]
        dropped = f"Dropped: {', '.join(faults) or 'none'}."
        advice = self._advice(writer.sieve)
        if not kept:
            advice = advice or " Try a larger teacher."
            raise ToolkitError(f"No row of {writer.teacher.name} was kept. {dropped}" + advice)
        is_few = self._rows is not None and kept < self._rows
        shortfall = f" of the {self._rows} asked for" if is_few else ""
        summary = f"Kept {counted(kept, 'row')}{shortfall}. {dropped}" + advice
        writer.progress(Note(summary, "warning" if advice or is_few else "info"))

    def _advice(self, sieve: Sieve) -> str:
        """How to get back what was dropped. Each sentence begins with a space."""
        advice = ""
        if "cut short" in sieve.dropped and self._kind == "prompts" and not self._labels:
            advice = " To keep longer answers, raise " + setting("max_new_tokens") + "."
        if sieve.failure:
            advice += f" The same call asks again for what failed. {sieve.failure}"
        return advice

    # Prompts

    def _answered(self, writer: Writer) -> _Made:
        """The prompts in their order, with the teacher's answers. Among prompts, a row with an answer keeps it."""
        rows = list(self._given)
        wanted = self._rows or len(rows)
        with_own_answer: list[int] = []
        written: dict[int, ChatMessage] = {}
        waiting: dict[int, RowDict] = {}
        for index, row in enumerate(rows):
            if _has_answer(row) and not self._all_have_answers:
                with_own_answer.append(index)
            elif writer.sieve.is_new(self._question_in(row)):
                waiting[index] = row
            # Once enough are waiting, they are asked. Later prompts take the places of those that are dropped.
            if len(with_own_answer) + len(written) + len(waiting) == wanted:
                written |= self._good_answers(waiting, writer)
                waiting = {}
            if len(with_own_answer) + len(written) == wanted:
                break
        written |= self._good_answers(waiting, writer)

        pairs = [Pair(self._question_in(rows[index]), answer["content"]) for index, answer in written.items()]
        marks = dict(zip(written, _marks(pairs, writer.teacher.name, are_labels=bool(self._labels)), strict=True))
        indices = sorted([*with_own_answer, *written])
        kept = self._given.rows_at(indices)
        records = list(kept.records())
        for index, record in zip(indices, records, strict=True):
            if index in written:
                record["messages"] = [*_prompt_of(rows[index]), written[index]]
                record[EXTRAS] = record.get(EXTRAS, {}) | marks[index]
        return _Made(records, list(map(str, kept.places)))

    def _good_answers(self, rows: dict[int, RowDict], writer: Writer) -> dict[int, ChatMessage]:
        """The teacher's answers to these rows by their indices, without its reasoning and those that are dropped."""
        conversations = [Conversation(_prompt_of(row), row.get("tools")) for row in rows.values()]
        if self._labels:
            replies = writer.teacher.pick(conversations, self._labels, writer.progress, task="Labelling")
        else:
            replies = writer.teacher.ask(conversations, [self._max_new_tokens] * len(rows), writer.progress)
        answers = {}
        for index, reply in zip(rows, replies, strict=True):
            if not writer.sieve.is_whole(reply):
                continue
            is_free_text = not (self._labels or reply.tool_calls)
            if is_free_text and not writer.sieve.is_answer(reply.content):
                continue
            reply.reasoning = ""
            answers[index] = reply.message
        return answers

    def _question_in(self, row: RowDict) -> str:
        """A row's prompt as one text, without the system prompt that all rows have."""
        texts = [message["content"] for message in _prompt_of(row)]
        if images := images_in(_prompt_of(row)):  # One word, so that equal texts about other images are not alike.
            return str(abs(digest(*texts, *(image.digest for image in images))))
        return "\n".join(text for text in texts if text != self._system)

    # Examples and documents

    def _like_the_examples(self, writer: Writer) -> _Made:
        """New rows alone. Examples with a context, such as InstructLab's knowledge, give rows about that context."""
        given = self._given
        if any(images_in(row["messages"]) for row in given):
            raise ToolkitError("A teacher cannot make new images. Give the images without answers, to have those made.")
        if given.multi_turn or given.kinds.calls or not self._all_have_answers:
            raise ToolkitError("Each example must be one prompt with its answer, without tool calls. Give only such.")
        template = given.origin.prompt_template
        has_contexts = template is not None and "context" in template.context
        asked: dict[Excerpt, list[str]] = {}
        plain: list[Pair] = []
        for row, place in zip(given, given.places, strict=True):
            prompt, answer = (message["content"] for message in row["messages"][-2:])
            question, _, context = prompt.partition("\n\n") if has_contexts else (prompt, "", "")
            writer.sieve.note_seed(Pair(question, answer))
            if context:
                asked.setdefault(Excerpt(os.path.basename(place.source), None, None, context), []).append(question)
            else:
                plain.append(Pair(question, answer))

        # Each kind of example gets its share of the rows.
        plain_rows = round((self._rows or _USUAL_EXAMPLES) * len(plain) / len(given))
        labels = given.kinds.labels if all(is_short(seed.answer) for seed in plain) else ()
        pairs = writer.from_passages(asked, self._rows and self._rows - plain_rows) if asked else []
        pairs += writer.from_seeds(plain, labels, plain_rows) if plain_rows else []
        return self._as_records(pairs, writer.teacher.name, are_labels=bool(labels) and not asked)

    def _as_records(self, pairs: list[Pair], teacher: str, *, are_labels: bool = False) -> _Made:
        system = [say("system", self._system)] if self._system else []
        made = _Made([], [])
        for pair, mark in zip(pairs, _marks(pairs, teacher, are_labels=are_labels), strict=True):
            context = f"\n\n{pair.excerpt.passage}" if pair.excerpt and self._kind == "examples" else ""
            messages = [*system, say("user", pair.question + context), say("assistant", pair.answer)]
            made.records.append({"messages": messages, EXTRAS: mark})
            made.places.append(pair.excerpt.place if pair.excerpt else f"the list, row {len(made.places)}")
        return made


def _has_answer(row: RowDict) -> bool:
    *prompt, last = row["messages"]
    return bool(prompt) and last["role"] == "assistant" and has_content(last)


def _prompt_of(row: RowDict) -> list[ChatMessage]:
    messages: list[ChatMessage] = row["messages"]
    return messages[: prompt_end(messages)]


def _marks(pairs: list[Pair], teacher: str, *, are_labels: bool) -> list[JsonObject]:
    """Each pair's provenance. A group is named after its first question, so that groups stay apart in mixed data."""
    marks = []
    for pair, first in zip(pairs, groups_of(pairs, are_labels=are_labels), strict=True):
        group = f"{digest(pairs[first].question) % 16**_GROUP_NAME_DIGITS:0{_GROUP_NAME_DIGITS}x}"
        source = pair.excerpt._asdict() if pair.excerpt else {}
        marks.append(Provenance(teacher, **source, group=group).as_extras())
    return marks
