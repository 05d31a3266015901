"""From a source to a Data: telling documents, prompts and examples apart, and marking the rows that a teacher wrote."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from nbtoolkit.common.errors import ToolkitError, count, not_one_of, one_of
from nbtoolkit.common.files import PathLike, user_path
from nbtoolkit.common.messages import setting
from nbtoolkit.data import Data, load_data
from nbtoolkit.data.chat.row_kinds import RowDict, is_short
from nbtoolkit.data.columns import EXTRAS, UnclearColumns, listed
from nbtoolkit.data.messages import ChatMessage, has_content, prompt_end, say
from nbtoolkit.data.places import Places
from nbtoolkit.data.provenance import Provenance
from nbtoolkit.data.readers.decoding import open_text
from nbtoolkit.data.readers.sources import NOT_DATA, READERS, visible_files
from nbtoolkit.data.records import Reading, counted
from nbtoolkit.data.rows import Origin
from nbtoolkit.data.splitting import digest
from nbtoolkit.events import Listener, Note
from nbtoolkit.model.generation import Conversation
from nbtoolkit.model.labels import listed_labels
from nbtoolkit.model.teachers import Teacher
from nbtoolkit.synthesis.passages import DOCUMENT_ENDINGS, Excerpt, read_documents
from nbtoolkit.synthesis.sifting import groups_of
from nbtoolkit.synthesis.writing import Pair, Writer

KINDS = ("auto", "documents", "prompts", "examples")
_READING_OPTIONS = {"prompt", "response", "system", "on_error", "encoding", "ignore", "parse_chat"}
_USUAL_EXAMPLES = 100
_LARGER = " Try a larger teacher."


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
        files = _documents_in(source, kind, reading)
        if self._labels:
            if kind in ("documents", "examples") or any(file.suffix.lower() != ".txt" for file in files):
                raise ToolkitError(setting("labels") + " are for prompts without answers alone. Leave them out.")
            self._kind = "prompts"
        elif files:
            self._kind = "documents"
            self._excerpts = read_documents(files, reading)
            name = ", ".join(map(str, source)) if isinstance(source, list | tuple) else str(source)
            self._origin = Origin(name, "", (), notes=tuple(reading.notes))
            return
        self._given = _rows_in(source, options)
        self._origin = self._given.origin
        self._system = self._given.usual_system
        if self._kind == "auto":
            self._kind = "examples" if all(map(_answer_of, self._given)) else "prompts"
        self._replaces_answers = all(map(_answer_of, self._given))

    def filled_by(self, source: object, output_dir: PathLike, progress: Listener) -> Data:
        """The rows that this Model or Endpoint writes."""
        writer = Writer(Teacher(source, output_dir), progress)
        for warning in self._origin.warnings():
            progress(Note(warning, "warning"))
        if self._kind == "prompts":
            records, places = self._answered(writer)
        elif self._kind == "documents":
            pairs = writer.from_passages({excerpt: [] for excerpt in self._excerpts}, self._rows)
            records, places = self._as_records(pairs, self._rows, writer.teacher.name)
        else:
            records, places = self._like_the_examples(writer)

        dropped = tuple(writer.sieve.dropped.most_common())
        listing = ", ".join(f"{number:,} {fault}" for fault, number in dropped) or "none"
        retry = f" The same call asks again for what failed. {writer.sieve.failure}" if writer.sieve.failure else ""
        if "cut short" in writer.sieve.dropped and self._kind == "prompts" and not self._labels:
            retry = " To keep longer answers, raise " + setting("max_new_tokens") + "." + retry
        if not records:
            raise ToolkitError(f"No row of {writer.teacher.name} was kept. Dropped: {listing}." + (retry or _LARGER))
        is_few = len(records) < (self._rows or 0)
        kept = f"Kept {counted(len(records), 'row')}" + f" of the {self._rows} asked for" * is_few
        progress(Note(f"{kept}. Dropped: {listing}." + retry, "warning" if retry or is_few else "info"))
        data = load_data(records)
        data.places = Places(pa.chunked_array([places], pa.large_string()))
        layout = "prompts with a teacher's answers" if self._kind == "prompts" else f"written from the {self._kind}"
        data.origin = dataclasses.replace(self._origin, layout=layout, read_with=None, dropped=dropped)
        return data

    def _answered(self, writer: Writer) -> tuple[list[RowDict], list[str]]:
        """The prompts in their order, with the teacher's answers. Among prompts, a row with an answer keeps it."""
        sieve, teacher, rows = writer.sieve, writer.teacher, list(self._given)
        prompts = [row["messages"][: prompt_end(row["messages"])] for row in rows]
        texts = [_text_of(messages, self._system) for messages in prompts]
        answers: dict[int, ChatMessage | None] = {}
        waiting = iter(range(len(rows)))
        while True:
            asked: list[int] = []
            while len(answers) + len(asked) < (self._rows or len(rows)) and (index := next(waiting, None)) is not None:
                if _answer_of(rows[index]) and not self._replaces_answers:
                    answers[index] = None
                elif sieve.is_new(texts[index]):
                    asked.append(index)
            if not asked:
                break
            conversations = [Conversation(prompts[index], rows[index].get("tools")) for index in asked]
            if self._labels:
                replies = teacher.pick(conversations, self._labels, writer.progress, task="Labelling")
            else:
                replies = teacher.ask(conversations, [self._max_new_tokens] * len(asked), writer.progress)
            for index, reply in zip(asked, replies, strict=True):
                if sieve.is_whole(reply) and (self._labels or reply.tool_calls or sieve.is_answer(reply.content)):
                    reply.reasoning = ""
                    answers[index] = reply.message

        written = {index: answer for index, answer in answers.items() if answer}
        questions = [texts[index] for index in written]
        groups = dict(zip(written, groups_of(questions, [each["content"] for each in written.values()]), strict=True))
        kept = self._given.rows_at(sorted(answers))
        records = list(kept.records())
        for index, record in zip(sorted(answers), records, strict=True):
            if index in written:
                mark = Provenance(teacher.name, group=_group_name(questions[groups[index]]))
                record["messages"] = [*prompts[index], written[index]]
                record[EXTRAS] = record.get(EXTRAS, {}) | mark.as_extras()
        return records, list(map(str, kept.places))

    def _like_the_examples(self, writer: Writer) -> tuple[list[RowDict], list[str]]:
        """New rows alone. Examples that each have a context, as InstructLab's knowledge has, keep to those contexts."""
        given, rows = self._given, self._rows or _USUAL_EXAMPLES
        if given.multi_turn or given.kinds.calls or not all(map(_answer_of, given)):
            raise ToolkitError("Each example must be one prompt with its answer, without tool calls. Give only such.")
        seeds = [Pair(row["messages"][-2]["content"], _answer_of(row)) for row in given]
        template = given.origin.prompt_template
        if template and "context" in template.context and all("\n\n" in seed.question for seed in seeds):
            asked: dict[Excerpt, list[str]] = {}
            for seed, place in zip(seeds, given.places, strict=True):
                question, _, context = seed.question.partition("\n\n")
                asked.setdefault(Excerpt(os.path.basename(place.source), None, None, context), []).append(question)
                writer.sieve.note_seed(question, seed.answer)
            return self._as_records(writer.from_passages(asked, self._rows), self._rows, writer.teacher.name)
        for seed in seeds:
            writer.sieve.note_seed(seed.question, seed.answer)
        labels = given.kinds.labels if all(is_short(seed.answer) for seed in seeds) else ()
        return self._as_records(writer.from_seeds(seeds, labels, rows), rows, writer.teacher.name)

    def _as_records(self, pairs: list[Pair], most: int | None, teacher: str) -> tuple[list[RowDict], list[str]]:
        """A row for each wording of each pair. Where there are too many, the last wordings go first."""
        wordings = [(0, at, pair.question) for at, pair in enumerate(pairs)]
        wordings += [(rank, at, text) for at, pair in enumerate(pairs) for rank, text in enumerate(pair.rewordings, 1)]
        wordings = sorted(sorted(wordings)[:most], key=lambda wording: wording[1])
        links = [(row - 1, row) for row, (rank, _, _) in enumerate(wordings) if rank]
        questions = [text for _, _, text in wordings]
        groups = groups_of(questions, [pairs[at].answer for _, at, _ in wordings], links)
        records: list[RowDict] = []
        places: list[str] = []
        for (_, at, question), group in zip(wordings, groups, strict=True):
            _, answer, excerpt, _ = pairs[at]
            if excerpt and self._kind == "examples":
                question += f"\n\n{excerpt.passage}"
            messages = [say("system", self._system)] if self._system else []
            messages += [say("user", question), say("assistant", answer)]
            mark = Provenance(teacher, **excerpt._asdict() if excerpt else {}, group=_group_name(questions[group]))
            records.append({"messages": messages, EXTRAS: mark.as_extras()})
            places.append(excerpt.place if excerpt else f"the list, row {len(places)}")
        return records, places


def check_output(output: str, sources: Sequence[str]) -> None:
    """Refuse a file that the rows cannot be saved in, before they are made."""
    path = user_path(output, "a .jsonl file")
    if path.suffix.lower() != ".jsonl" or path.resolve() in [Path(name).expanduser().resolve() for name in sources]:
        raise ToolkitError(f"The rows cannot be saved as {path}. Give a .jsonl file other than their source.")


def _documents_in(source: object, kind: str, reading: Reading) -> list[Path]:
    """The files of a source that is documents. Empty for any other."""
    names = source if isinstance(source, list | tuple) else [source]
    paths = [Path(os.path.expanduser(name)) for name in names if isinstance(name, str | os.PathLike) and name]
    are_paths = len(paths) == len(names) and all(map(os.path.exists, paths))
    missing = [path for path in paths if not os.path.exists(path)]
    if missing and all(path.suffix.lower() in DOCUMENT_ENDINGS for path in paths) and " " not in missing[0].name:
        raise ToolkitError(f"There is no file or folder {missing[0]}. Check the path.")
    files = []
    for path in paths if are_paths and kind in ("auto", "documents") else ():
        files += [path / file for file in visible_files(path)] if path.is_dir() else [path]
    documents = [file for file in files if file.suffix.lower() in DOCUMENT_ENDINGS and file.is_file()]
    others = [file for file in files if file.suffix.lower() not in DOCUMENT_ENDINGS]
    if kind == "auto":
        describes_tables = any(file.suffix.lower() in READERS for file in others)
        if all((describes_tables and NOT_DATA.match(file.name)) or _is_log(file, reading) for file in documents):
            return []
    elif kind == "documents" and not documents:
        raise ToolkitError(
            f"Found no document in {source!r:.200}. Give files or a folder of {listed(DOCUMENT_ENDINGS)}."
        )
    if documents and others:
        reading.note(f"Not read, being no documents: {listed([file.name for file in others])}.")
    return documents


def _is_log(file: Path, reading: Reading) -> bool:
    """Whether it is a text file in which most lines are questions."""
    with contextlib.suppress(ToolkitError, OSError):
        if file.suffix.lower() == ".txt":
            with open_text(file, reading) as text:
                lines = text.read(100_000).splitlines()
            return 2 * sum("?" in line or "\uff1f" in line for line in lines) > sum(map(bool, lines))
    return False


def _rows_in(source: object, options: dict[str, Any]) -> Data:
    """The source as conversations. A plain text is a prompt, and so is the only column."""
    if "prompt" in options:
        options = {"response": ""} | options
    try:
        data = load_data(source, **options)
    except UnclearColumns as error:
        only_column = {"prompt": error.columns[0]} if len(error.columns) == 1 else {}
        options = only_column | {"response": ""} | options
        data = load_data(source, **options)
    if data.system_prompts.total() == len(data):
        return data
    if any(name.lower().endswith(".md") for name in data.places.sources):
        raise ToolkitError(f"{data.origin.name} is Markdown, and no list of prompts. Give its path as documents.")
    system = [say("system", options["system"])] if options.get("system") else []
    records = [
        {"messages": row.get("messages") or [*system, say("user", row["text"])], EXTRAS: extras}
        for row, extras in zip(data, data.extras, strict=True)
    ]
    prompts = load_data(records)
    prompts.places, prompts.origin = data.places, dataclasses.replace(data.origin, answer_column=None)
    return prompts


def _answer_of(row: RowDict) -> str:
    """The text of a row's closing answer, or a mark for one that only calls tools. Empty if it has none."""
    *prompt, last = row["messages"]
    return last["content"] or "calls" if prompt and last["role"] == "assistant" and has_content(last) else ""


def _text_of(messages: Sequence[ChatMessage], usual_system: str | None) -> str:
    return "\n".join(message["content"] for message in messages if message["content"] != usual_system)


def _group_name(question: str) -> str:
    """It comes from a question's words, so that groups stay apart when data sets are mixed."""
    return f"{digest(question) % 2**48:012x}"
