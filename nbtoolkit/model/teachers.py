"""Asking a Model or an Endpoint many conversations, with each answer kept on disk so that none is asked for twice.

`synthesize` and the judge of `evaluate` ask through a `Teacher`. `generate` and `classify` end here for an Endpoint.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nbtoolkit.adapters.peft_adapter import shown_name
from nbtoolkit.common.errors import ToolkitError, count, refused
from nbtoolkit.common.files import PathLike, user_path, writing
from nbtoolkit.data.chat.answers import Answer
from nbtoolkit.data.images import without_paths
from nbtoolkit.data.messages import say
from nbtoolkit.data.records import to_json
from nbtoolkit.events import Event, Listener, Note, Progress
from nbtoolkit.model import prompt_forms
from nbtoolkit.model.endpoint import Endpoint, Keep, Manner, NoAnswer, Query, check_failures
from nbtoolkit.model.generation import LEFT_OPEN, TO_CLOSE, Conversation, ModelResponder
from nbtoolkit.model.handle import Model
from nbtoolkit.model.labels import Label, listed_labels
from nbtoolkit.model.schemas import checked_schema, schema_as_dict
from nbtoolkit.pretrained.modules import trained_weights
from nbtoolkit.step.decoding import Sampler

ANSWERS_FOLDER = "teacher-answers"
CHARACTERS_PER_TOKEN = 4
_FORMAT = 1
_PARTS = ("reasoning", "content", "tool_calls", "was_cut", "was_refused")
# A Model answers so many conversations between two writes to the disk.
_BATCH = 16
# From so many requests on, a job is announced.
_LONG_JOB = 10
# A teacher that was cut short after reasoning is asked again with so many more tokens.
_ROOM_TO_REASON = 4096
_CANNOT_TAKE = "A prompt is too long for the model, or its chat template refuses it."


class Cost(NamedTuple):
    """The size of a job: its requests, the characters in them, and the most tokens that their answers may have."""

    requests: int = 0
    characters: int = 0
    written: int = 0


class Teacher:
    """A Model or an Endpoint as a Responder whose answers are kept in `output_dir`. With None, they are not kept.

    It reserves a Model while it asks, unless that `is_reserved` by the caller. Without `adapter`, a Model's base
    answers. `role` is the argument that errors name, such as "judge".
    """

    def __init__(
        self,
        source: object,
        output_dir: PathLike | None,
        *,
        role: str = "teacher",
        adapter: bool = True,
        is_reserved: bool = False,
    ) -> None:
        if not isinstance(source, Model | Endpoint):
            raise refused(role, source, "a Model from load or load_run, or an Endpoint(url, model)")
        self.source = source
        self.name = shown_name(source.model if isinstance(source, Endpoint) else source.plan.model)
        """For cards and reports. It has neither an address nor a private path."""
        if isinstance(source, Model) and source.has_adapter and adapter:
            self.name += " with an adapter"
        self.digest = _digest(_identity(source, adapter))[:16]
        """Differs between teachers that may answer differently."""
        folder = None if output_dir is None else user_path(output_dir, "a folder") / ANSWERS_FOLDER / self.digest
        self._kept = _KeptAnswers(folder)
        self._has_answered = False
        self._announced_requests = 0  # Those that are still to be made.
        self._uses_adapter = adapter
        self._is_reserved = is_reserved

    def answer(self, conversations: Sequence[Conversation], limits: Sequence[int], progress: Listener) -> list[Answer]:
        """The likeliest answer to each conversation, as a Responder gives it."""
        return self.ask(conversations, limits, progress)

    def ask(
        self,
        conversations: Sequence[Conversation],
        limits: Sequence[int],
        progress: Listener,
        manner: Manner | list[Manner] = Manner(),  # noqa: B008 (it is a tuple)
        *,
        task: str = "Generating",
        then: Cost = Cost(),  # noqa: B008
    ) -> list[Answer]:
        """The answer to each conversation. Under a schema, its `content` fits unless it is empty or `was_cut`.

        A request that fails gets a `NoAnswer`. It raises if the teacher has not given any answer at all. `task` is the
        progress bar's title. `then` is the most that these requests lead to, for the note on a long job.
        """
        manners = manner if isinstance(manner, list) else itertools.repeat(manner)
        queries = list(map(Query, conversations, limits, manners))
        answers = self._kept_or_asked(queries, progress, task, then)
        # Some services hide the reasoning, so that nothing at all has come when the tokens run out.
        cut = [at for at, answer in enumerate(answers) if answer.was_cut and (answer.reasoning or not answer)]
        longer = [queries[at]._replace(limit=limits[at] + _ROOM_TO_REASON) for at in cut]
        for at, answer in zip(cut, self._kept_or_asked(longer, progress, task, Cost()), strict=True):
            answers[at] = answer
        return answers

    def pick(
        self, conversations: Sequence[Conversation], labels: Sequence[str], progress: Listener, *, task: str
    ) -> list[Answer]:
        """One of the labels for each conversation, or an empty answer. The labels are listed before its question."""
        instruction = f"Choose the label that fits the text best. The labels are {to_json(list(labels))}."
        instruction += ' Reply with JSON: {"label": ...}\n\nText:\n'
        asked = []
        for conversation in conversations:
            *earlier, last = conversation.messages
            images = {"images": last["images"]} if "images" in last else {}
            asked.append(Conversation([*earlier, say("user", instruction + last["content"]) | images]))
        manner = Manner(object_schema(label={"type": "string", "enum": list(labels)}))
        limit = 128 + max(len(json.dumps(label)) for label in labels)
        answers = self.ask(asked, [limit] * len(asked), progress, manner, task=task)
        return list(map(_label_in, answers))

    def _kept_or_asked(self, queries: list[Query], progress: Listener, task: str, then: Cost) -> list[Answer]:
        keys = list(map(_key_of, queries))
        known = self._kept.answers
        place_of = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        missing = {key: query for key, query in zip(keys, queries, strict=True) if key not in known}
        missing_keys = list(missing)

        def under_title(event: Event) -> None:
            if isinstance(event, Progress):
                event = Progress(task, len(keys) - len(missing) + event.done, len(keys))
            progress(event)

        if missing:
            asked = list(missing.values())
            places = [place_of[key] for key in missing]
            self.announce(asked, then, progress)
            with self._kept.adding() as add:
                new = self._ask(asked, places, under_title, lambda at, answer: add(missing_keys[at], answer))
            known = known | dict(zip(missing, new, strict=True))
        answers = [known[key] for key in keys]
        self._has_answered |= not all(isinstance(answer, NoAnswer) for answer in answers)
        if not self._has_answered:
            check_failures(answers, progress)
        return answers

    def _ask(self, queries: list[Query], places: list[int], progress: Listener, keep: Keep) -> list[Answer]:
        if isinstance(self.source, Endpoint):
            return self.source.ask(queries, progress, keep, places=places, is_lenient=True)
        return _ask_model(self.source, self._uses_adapter, self._is_reserved, queries, progress, keep)

    def announce(self, queries: list[Query], then: Cost, progress: Listener) -> None:
        """Say how large a job is, unless it is short, or within what an earlier note has announced."""
        requests = len(queries) + then.requests
        if requests > self._announced_requests and requests >= _LONG_JOB:
            texts = [message["content"] for query in queries for message in query.conversation.messages]
            read = (sum(map(len, texts)) + then.characters) / CHARACTERS_PER_TOKEN
            written = sum(query.limit for query in queries) + then.written
            where = f" at {self.source.url}" if isinstance(self.source, Endpoint) else ""
            size = f"{'up to ' if then.requests else ''}{requests:,} requests to {self.name}{where}"
            tokens = f"about {round(read, -1):,.0f} tokens to read and up to {written:,} to write"
            progress(Note(f"This takes {size}, with {tokens}."))
            self._announced_requests = requests
        self._announced_requests -= len(queries)


def object_schema(**properties: object) -> dict[str, object]:
    """The JSON Schema of an object with just these properties, in this order."""
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _label_in(answer: Answer) -> Answer:
    """The label in a whole reply. Any other reply stays as it is."""
    if answer.was_cut or not answer.content:
        return answer
    return Label(json.loads(answer.content)["label"])


def _identity(source: Model | Endpoint, uses_adapter: bool) -> list[object]:
    """All that a teacher's answers depend on."""
    if isinstance(source, Endpoint):
        return [source.url, source.model]
    adapter = hashlib.sha256()
    if source.has_adapter and uses_adapter:
        for weight in trained_weights(source.module).values():
            adapter.update(weight.detach().float().cpu().numpy().tobytes())
    prompting = [source.tokenizer.chat_template, source.system, source.reasoning]
    return [source.digest, source.quantization, source.plan.dtype, adapter.hexdigest(), *prompting]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _key_of(query: Query) -> str:
    """The digest under which a query's answer is kept. An image counts by its content, wherever its file lies."""
    messages = without_paths({"messages": query.conversation.messages})["messages"]
    return _digest(query._replace(conversation=query.conversation._replace(messages=messages)))


def _ask_model(
    model: Model, uses_adapter: bool, is_reserved: bool, queries: Sequence[Query], progress: Listener, keep: Keep
) -> list[Answer]:
    """What `Endpoint.ask` does, with a loaded Model. Queries of one manner share their batches."""
    responder = ModelResponder(model, model.trained.kinds, uses_adapter)
    answers: dict[int, Answer] = {}
    by_manner: dict[str, list[int]] = {}
    for index, query in enumerate(queries):
        by_manner.setdefault(_digest(query.manner), []).append(index)
    batches = [alike[at : at + _BATCH] for alike in by_manner.values() for at in range(0, len(alike), _BATCH)]

    def of_all(event: Event) -> None:
        progress(Progress(event.task, len(answers) + event.done, None) if isinstance(event, Progress) else event)

    def encoded(conversation: Conversation) -> prompt_forms.EncodedPrompt:
        prompted = conversation._replace(messages=model.trained.with_system(conversation.messages))
        return responder.encode(prompted)

    with contextlib.nullcontext() if is_reserved else model.reserved("generating"):
        for batch in batches:
            schema, temperature, top_p, seed = queries[batch[0]].manner
            schema = None if schema is None else checked_schema(schema)
            prompts = [encoded(queries[index].conversation) for index in batch]
            limits = [queries[index].limit for index in batch]
            written = responder.write(prompts, limits, of_all, sampler=Sampler(temperature, top_p, seed), schema=schema)
            for index, prompt, answer in zip(batch, prompts, written, strict=True):
                answers[index] = answer if prompt.tokens else NoAnswer(_CANNOT_TAKE)
                if prompt.tokens:
                    keep(index, answer)
    return [answers[index] for index in range(len(queries))]


class _KeptAnswers:
    """A teacher's answers by the digests of their requests. Each call writes a file of its own, a line an answer."""

    def __init__(self, folder: Path | None) -> None:
        self.answers: dict[str, Answer] = {}
        self._folder = folder
        for file in sorted(folder.glob("*.jsonl")) if folder else ():
            with contextlib.suppress(OSError), file.open("rb") as lines:
                for line in lines:
                    self._take(line)

    def _take(self, line: bytes) -> None:
        with contextlib.suppress(ValueError, KeyError, TypeError):  # A crash may have left half a line.
            stored = json.loads(line)
            answer = Answer(stored["text"])
            vars(answer).update({part: stored[part] for part in _PARTS})
            if stored["format"] == _FORMAT:
                self.answers[stored["request"]] = answer

    @contextlib.contextmanager
    def adding(self) -> Iterator[Callable[[str, Answer], None]]:
        """Give the function that keeps an answer. The file is opened first, so that a full disk costs no request."""
        if self._folder is None:
            yield self.answers.__setitem__
            return
        path = self._folder / f"{uuid.uuid4().hex[:12]}.jsonl"
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            file = path.open("wb", buffering=0)

        def add(key: str, answer: Answer) -> None:
            parts = {part: getattr(answer, part) for part in _PARTS}
            with writing(path):
                file.write(json.dumps({"format": _FORMAT, "request": key, "text": answer, **parts}).encode() + b"\n")
            self.answers[key] = answer

        with file:
            yield add


# `generate` and `classify` with an Endpoint


def generate(
    endpoint: Endpoint,
    prompt: object,
    progress: Listener,
    *,
    max_new_tokens: int,
    temperature: float,
    top_p: float,
    seed: int | None,
    adapter: bool,
    stream: Callable[[str], object] | None,
    tools: object,
    schema: object,
) -> Answer | list[Answer]:
    """Answer one prompt or a list of them. The public `generate` explains the arguments."""
    Sampler(temperature, top_p, seed)
    manner = Manner(None if schema is None else schema_as_dict(schema), temperature, top_p, seed)
    conversations, is_single = _conversations(prompt, tools, adapter)
    if stream is not None and not (callable(stream) and is_single):
        raise ToolkitError("stream takes a function, which gets one answer. Give one prompt with it.")
    limit = count("max_new_tokens", max_new_tokens)
    queries = [Query(conversation, limit, manner) for conversation in conversations if conversation.messages]
    Teacher(endpoint, None).announce(queries, Cost(), progress)
    answers = _in_their_places(endpoint.ask(queries, progress), conversations, progress)
    if manner.schema is not None and any(answer.was_cut for answer in answers):
        raise ToolkitError(f"An answer {LEFT_OPEN}. " + TO_CLOSE)
    if stream:
        stream(answers[0])
    return answers[0] if is_single else answers


def classify(
    endpoint: Endpoint, prompt: object, labels: object, progress: Listener, *, adapter: bool
) -> Label | list[Label]:
    """Give one prompt, or each of a list, one of the labels. An Endpoint tells no probabilities."""
    conversations, is_single = _conversations(prompt, None, adapter)
    asked = [conversation for conversation in conversations if conversation.messages]
    picked = Teacher(endpoint, None).pick(asked, listed_labels(labels), progress, task="Classifying")
    answers = _in_their_places(picked, conversations, progress)
    chosen = [answer if isinstance(answer, Label) else Label() for answer in answers]
    return chosen[0] if is_single else chosen


def _conversations(prompt: object, tools: object, adapter: bool) -> tuple[list[Conversation], bool]:
    if adapter is not True:
        raise ToolkitError("An Endpoint has no adapter to switch off. Name the base model in another Endpoint.")
    prompts, is_single = prompt_forms.as_list(prompt, None)
    offered = prompt_forms.tool_schemas(tools)
    return [Conversation(*prompt_forms.messages_and_tools(each, offered)) for each in prompts], is_single


def _in_their_places(answers: list[Answer], conversations: list[Conversation], progress: Listener) -> list[Answer]:
    """The answers, with an empty one for each empty prompt. Failed requests get a warning, or an error if all did."""
    check_failures(answers, progress)
    remaining = iter(answers)
    return [next(remaining) if conversation.messages else Answer() for conversation in conversations]
