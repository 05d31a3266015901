"""From a source to a Data, in which each row that a teacher wrote is marked."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from nbtoolkit.common.errors import ToolkitError, count, not_one_of, one_of
from nbtoolkit.common.files import PathLike, user_path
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
from nbtoolkit.synthesis.sifting import Sieve, groups_of
from nbtoolkit.synthesis.sources import documents_in, rows_in
from nbtoolkit.synthesis.writing import Pair, Writer

KINDS = ("auto", "documents", "prompts", "examples")
_READING_OPTIONS = {"prompt", "response", "system", "on_error", "encoding", "ignore", "parse_chat", "image"}
_USUAL_EXAMPLES = 100
_GROUP_NAME_DIGITS = 12


class _Made(NamedTuple):
    """Rows as `load_data` takes them, and where each comes from."""

    records: list[RowDict]
    places: list[str]


class _Wording(NamedTuple):
    """One way to ask a pair's question. The first has rank 0."""

    rank: int
    pair_index: int
    question: str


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
        self._given = rows_in(source, options)
        self._origin = self._given.origin
        self._system = self._given.usual_system
        self._all_have_answers = all(map(_has_answer, self._given))
        if self._kind == "auto":
            self._kind = "examples" if self._all_have_answers else "prompts"

    def filled_by(self, source: object, output_dir: PathLike, progress: Listener) -> Data:
        """The rows that this Model or Endpoint writes."""
        writer = Writer(Teacher(source, output_dir), progress)
        for warning in self._origin.warnings():
            progress(Note(warning, "warning"))
        if self._kind == "prompts":
            made = self._answered(writer)
        elif self._kind == "documents":
            pairs = writer.from_passages({excerpt: [] for excerpt in self._excerpts}, self._rows)
            made = self._as_records(pairs, self._rows, writer.teacher.name)
        else:
            made = self._like_the_examples(writer)
        self._report(len(made.records), writer)

        data = load_data(made.records)
        data.places = Places(pa.chunked_array([made.places], pa.large_string()))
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

        questions = [self._question_in(rows[index]) for index in written]
        answers = [message["content"] for message in written.values()]
        groups = dict(zip(written, _group_names(questions, answers), strict=True))
        indices = sorted([*with_own_answer, *written])
        kept = self._given.rows_at(indices)
        records = list(kept.records())
        for index, record in zip(indices, records, strict=True):
            if index in written:
                mark = Provenance(writer.teacher.name, group=groups[index])
                record["messages"] = [*_prompt_of(rows[index]), written[index]]
                record[EXTRAS] = record.get(EXTRAS, {}) | mark.as_extras()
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
        """New rows alone. Examples that each have a context, as InstructLab's knowledge has, keep to those contexts."""
        given = self._given
        if any(images_in(row["messages"]) for row in given):
            raise ToolkitError("A teacher cannot make new images. Give the images without answers, to have those made.")
        if given.multi_turn or given.kinds.calls or not self._all_have_answers:
            raise ToolkitError("Each example must be one prompt with its answer, without tool calls. Give only such.")
        seeds = [Pair(row["messages"][-2]["content"], row["messages"][-1]["content"]) for row in given]
        template = given.origin.prompt_template
        if template and "context" in template.context and all("\n\n" in seed.question for seed in seeds):
            return self._about_their_contexts(seeds, writer)
        for seed in seeds:
            writer.sieve.note_seed(seed.question, seed.answer)
        labels = given.kinds.labels if all(is_short(seed.answer) for seed in seeds) else ()
        rows = self._rows or _USUAL_EXAMPLES
        return self._as_records(writer.from_seeds(seeds, labels, rows), rows, writer.teacher.name)

    def _about_their_contexts(self, seeds: list[Pair], writer: Writer) -> _Made:
        asked: dict[Excerpt, list[str]] = {}
        for seed, place in zip(seeds, self._given.places, strict=True):
            question, _, context = seed.question.partition("\n\n")
            excerpt = Excerpt(os.path.basename(place.source), page=None, heading=None, passage=context)
            asked.setdefault(excerpt, []).append(question)
            writer.sieve.note_seed(question, seed.answer)
        return self._as_records(writer.from_passages(asked, self._rows), self._rows, writer.teacher.name)

    def _as_records(self, pairs: list[Pair], most: int | None, teacher: str) -> _Made:
        """A row for each wording of each pair."""
        wordings = _wordings(pairs, most)
        links = [(row - 1, row) for row, wording in enumerate(wordings) if wording.rank > 0]
        questions = [wording.question for wording in wordings]
        answers = [pairs[wording.pair_index].answer for wording in wordings]
        system = [say("system", self._system)] if self._system else []
        made = _Made([], [])
        for wording, group in zip(wordings, _group_names(questions, answers, links), strict=True):
            pair = pairs[wording.pair_index]
            prompt = wording.question
            if pair.excerpt and self._kind == "examples":
                prompt += f"\n\n{pair.excerpt.passage}"
            messages = [*system, say("user", prompt), say("assistant", pair.answer)]
            source = pair.excerpt._asdict() if pair.excerpt else {}
            mark = Provenance(teacher, **source, group=group)
            made.records.append({"messages": messages, EXTRAS: mark.as_extras()})
            made.places.append(pair.excerpt.place if pair.excerpt else f"the list, row {len(made.places)}")
        return made


def check_output(output: str, sources: Sequence[str]) -> None:
    """Refuse a file that the rows cannot be saved in, before they are made."""
    path = user_path(output, "a .jsonl file")
    if path.suffix.lower() != ".jsonl" or path.resolve() in [Path(name).expanduser().resolve() for name in sources]:
        raise ToolkitError(f"The rows cannot be saved as {path}. Give a .jsonl file other than their source.")


def _has_answer(row: RowDict) -> bool:
    *prompt, last = row["messages"]
    return bool(prompt) and last["role"] == "assistant" and has_content(last)


def _prompt_of(row: RowDict) -> list[ChatMessage]:
    messages: list[ChatMessage] = row["messages"]
    return messages[: prompt_end(messages)]


def _wordings(pairs: list[Pair], most: int | None) -> list[_Wording]:
    """The wordings, pair by pair. Where there are too many, the rewordings go before any question does."""
    wordings = []
    for index, pair in enumerate(pairs):
        wordings += [_Wording(rank, index, question) for rank, question in enumerate(pair.wordings)]
    by_rank = sorted(wordings, key=lambda wording: wording.rank)
    return sorted(by_rank[:most], key=lambda wording: wording.pair_index)


def _group_names(questions: list[str], answers: list[str], links: Sequence[tuple[int, int]] = ()) -> list[str]:
    """Each question's group. Its name comes from its first question, so that groups stay apart in mixed data sets."""
    digests = [digest(questions[first]) for first in groups_of(questions, answers, links)]
    return [f"{number % 16**_GROUP_NAME_DIGITS:0{_GROUP_NAME_DIGITS}x}" for number in digests]
