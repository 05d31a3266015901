"""Generation: answering prompts with the chat template that training uses.

From the top down: `generate` and `classify` take what users give, and a `ModelResponder` turns encoded prompts into
answers or labels. answer_tokens.py, schemas.py and labels.py do that work for it.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

from nbtoolkit.adapters.peft_adapter import PeftAdapter
from nbtoolkit.common.errors import ToolkitError, count
from nbtoolkit.common.files import JsonObject
from nbtoolkit.common.messages import setting
from nbtoolkit.data import ChatFormat, RowKinds
from nbtoolkit.data.chat.answers import Answer, AnswerReader
from nbtoolkit.data.chat.chat_format import Omissions
from nbtoolkit.data.chat.template import Tools
from nbtoolkit.data.images import images_in
from nbtoolkit.data.messages import ChatMessage, parse_conversation
from nbtoolkit.events import Listener, Note
from nbtoolkit.model import lora
from nbtoolkit.model.answer_tokens import answer_tokens, stop_tokens
from nbtoolkit.model.handle import Model
from nbtoolkit.model.labels import Label, LabelTokens, checked_labels, label_log_probs
from nbtoolkit.model.prompt_forms import EncodedPrompt, encode_prompt, list_prompts, tool_schemas
from nbtoolkit.model.schemas import SchemaGuide, checked_schema
from nbtoolkit.pretrained import hub
from nbtoolkit.pretrained.modules import AdapterCopy, causal_model
from nbtoolkit.step.decoding import Sampler
from nbtoolkit.step.stepper import Stepper

# Where prompts share a long start, their micro-batches are so many times as large as those of training.
_LARGER_MICRO_BATCHES = 4
_NO_CONTEXT_LIMIT = 2**31

LEFT_OPEN = "ran out of tokens before its JSON could fit the schema"
TO_CLOSE = "Raise " + setting("max_new_tokens") + ", shorten the prompt, or ask for less in a pattern or a minimum."


def generate(
    model: Model,
    prompt: object,
    progress: Listener,
    *,
    max_new_tokens: int,
    temperature: float,
    top_p: float,
    seed: int | None = None,
    adapter: bool,
    stream: Callable[[str], object] | None,
    tools: object = None,
    schema: object = None,
) -> Answer | list[Answer]:
    """Answer one prompt or a list of them. The public `generate` explains the arguments."""
    request = Request.checked(
        model, max_new_tokens, adapter, temperature=temperature, top_p=top_p, seed=seed, tools=tools, schema=schema
    )
    prompts, is_single = list_prompts(model, prompt, progress)
    if stream is not None and not (callable(stream) and is_single):
        raise ToolkitError("stream takes a function, which gets each new piece of one answer. Give one prompt with it.")

    streamer = _Streamer(stream)
    with model.reserved("generating"):
        answers = request.answer(model, request.encoded(model, prompts), progress, streamer.send if stream else None)
    if request.schema is not None and (left_open := [answer.was_cut and not answer for answer in answers]).count(True):
        which = "The answer" if is_single else f"The answer to prompts[{left_open.index(True)}]"
        raise ToolkitError(f"{which} {LEFT_OPEN}. " + TO_CLOSE)
    request.warn_about(answers, progress)
    if not is_single:
        return answers
    streamer.send(answers[0])
    return answers[0]


def classify(
    model: Model, prompt: object, labels: object, progress: Listener, *, adapter: bool, max_new_tokens: int
) -> Label | list[Label]:
    """Give one prompt, or each of a list, the likeliest label. The public `classify` explains the arguments."""
    request = Request.checked(model, max_new_tokens, adapter, labels=labels, classifies=True)
    prompts, is_single = list_prompts(model, prompt, progress)
    with model.reserved("classifying"):
        encoded = request.encoded(model, prompts)
        chosen = cast(list[Label], request.answer(model, encoded, progress))
    if too_long := [len(item.tokens) for item, label in zip(encoded, chosen, strict=True) if item.tokens and not label]:
        problem = f"A prompt has {max(too_long):,} tokens, and the model takes {context_of(model):,} with the label."
        raise ToolkitError(problem + " Shorten it.")
    request.warn_about(chosen, progress)
    return chosen[0] if is_single else chosen


def context_of(model: Model) -> int:
    """The most tokens that the model takes: a prompt with its answer."""
    return hub.context_length(causal_model(model.module).config) or _NO_CONTEXT_LIMIT


@dataclass(frozen=True)
class Request:
    """What a user has asked of the answers, whichever the prompts. With `labels`, they are classified."""

    max_new_tokens: int
    adapter: bool
    temperature: float
    top_p: float
    seed: int | None
    tools: Tools
    schema: JsonObject | None
    labels: list[str] | None

    @classmethod
    def checked(
        cls,
        model: Model,
        max_new_tokens: int,
        adapter: bool,
        *,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        tools: object = None,
        schema: object = None,
        labels: object = None,
        classifies: bool = False,
    ) -> Request:
        """Make one from a user's arguments. If it `classifies`, the labels are by default those of training."""
        Sampler(temperature, top_p, seed)
        if adapter not in (True, False):
            accepted = "True (the trained model) or False (the base model)"
            raise ToolkitError(f"adapter is {adapter!r}, but must be {accepted}.")
        if classifies and (temperature or schema is not None):
            other = setting("temperature=") if temperature else setting("schema=")
            raise ToolkitError("The likeliest label is chosen, so " + other + " has no use. Leave it out.")
        return cls(
            count("max_new_tokens", max_new_tokens),
            bool(adapter),
            temperature,
            top_p,
            seed,
            tool_schemas(tools),
            None if schema is None else checked_schema(schema),
            checked_labels(labels, model) if classifies else None,
        )

    def encoded(self, model: Model, prompts: Sequence[object]) -> list[EncodedPrompt]:
        """The prompts' tokens. Plain text is continued only where the answer is free."""
        is_free = self.schema is None and self.labels is None
        encoded = [encode_prompt(model, prompt, self.tools, continues_text=is_free) for prompt in prompts]
        if self.schema is not None and any(prompt.tools for prompt in encoded):
            raise ToolkitError("An answer that fits a schema cannot call a tool. Give either tools or a schema.")
        return encoded

    def answer(
        self,
        model: Model,
        prompts: Sequence[EncodedPrompt],
        progress: Listener,
        watch: Callable[[Answer], None] | None = None,
    ) -> list[Answer]:
        """Answer the prompts with a model that the caller has reserved."""
        if any(prompt.tools for prompt in prompts):
            _warn_if_template_drops_tools(model, progress)
        responder = ModelResponder(model, model.trained.kinds, uses_adapter=self.adapter)
        limits = [self.max_new_tokens] * len(prompts)
        if self.labels:
            return list(responder.choose(prompts, self.labels, limits, progress))
        sampler = Sampler(self.temperature, self.top_p, self.seed)
        return responder.write(prompts, limits, progress, sampler=sampler, watch=watch, schema=self.schema)

    def warn_about(self, answers: Sequence[Answer], progress: Listener) -> None:
        """Warn of answers that `max_new_tokens` has cut in a way that their text does not show."""
        cut = sum(answer.was_cut for answer in answers if answer)
        if self.labels:
            problem = "the label follows reasoning that was cut short"
        elif self.schema is not None:
            problem = "the JSON or the reasoning had to be ended early, so values may be cut short or empty"
        else:
            problem = "nothing follows the reasoning"
            cut = sum(bool(answer.reasoning) and not (answer.content or answer.tool_calls) for answer in answers)
        if cut:
            advice = "Raise " + setting("max_new_tokens") + f", which is {self.max_new_tokens:,}."
            progress(Note(f"In {cut:,} of {len(answers):,} answers {problem}. " + advice, "warning"))


def _warn_if_template_drops_tools(model: Model, progress: Listener) -> None:
    exchange = parse_conversation([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}])
    any_tools: list[dict[str, object]] = [{}]
    if "dropped_tools" in Omissions(model.chat_format).of(exchange, any_tools):
        warning = "The model's chat template leaves out the list of tools, so the model does not see it."
        progress(Note(warning, "warning"))


class _Streamer:
    """Passes on the new part of a growing answer. Joined, the pieces are the answer."""

    def __init__(self, stream: Callable[[str], object] | None) -> None:
        self._stream = stream
        self._sent_length = 0

    def send(self, text: str) -> None:
        if self._stream and len(text) > self._sent_length:
            piece = text[self._sent_length :]
            self._sent_length = len(text)
            self._stream(piece)


# From conversations to answers


class Conversation(NamedTuple):
    """The messages before an answer, and the tools on offer."""

    messages: list[ChatMessage]
    tools: Tools = None


class Responder(Protocol):
    """Anything that answers conversations. The tuned model, its base and its parent are each one."""

    def answer(self, conversations: Sequence[Conversation], limits: Sequence[int], progress: Listener) -> list[Answer]:
        """The likeliest answer to each conversation, of at most its limit in tokens."""


@dataclass(frozen=True, eq=False)
class ModelResponder:
    """A loaded Model as a Responder: with its own adapter, without one, or with another adapter's weights."""

    model: Model
    kinds: RowKinds
    """They say where a prompt ends: before, inside or after a block of reasoning."""
    uses_adapter: bool = True
    other_weights: PeftAdapter | None = None

    def answer(self, conversations: Sequence[Conversation], limits: Sequence[int], progress: Listener) -> list[Answer]:
        """The likeliest answer to each conversation. One that the model cannot take gets an empty answer."""
        prompts = [self.encode(conversation) for conversation in conversations]
        return self.write(prompts, limits, progress)

    def classify(
        self, conversations: Sequence[Conversation], labels: Sequence[str], limits: Sequence[int], progress: Listener
    ) -> list[Label]:
        """The likeliest label for each conversation. One that the model cannot take gets an empty one.

        A model that reasons does so first, for at most each conversation's limit in tokens.
        """
        prompts = [self.encode(conversation) for conversation in conversations]
        return self.choose(prompts, labels, limits, progress)

    def encode(self, conversation: Conversation, *, room: int = 1) -> EncodedPrompt:
        """The prompt. It has no tokens if the template refuses it, or if the context leaves no `room` for an answer."""
        unusable = EncodedPrompt([], conversation.tools)
        if not conversation.messages:
            return unusable
        if images := images_in(conversation.messages):
            self.model.require_sight(images)  # An empty answer would pass for a wrong one.
        try:
            tokens, inputs = self.chat.prompt_with_inputs(conversation.messages, conversation.tools)
        except ToolkitError:
            return unusable
        fits = len(tokens) + room <= context_of(self.model)
        return EncodedPrompt(tokens, conversation.tools, inputs=inputs) if fits else unusable

    def write(
        self,
        prompts: Sequence[EncodedPrompt],
        limits: Sequence[int],
        progress: Listener,
        *,
        sampler: Sampler | None = None,
        watch: Callable[[Answer], None] | None = None,
        schema: JsonObject | None = None,
    ) -> list[Answer]:
        """Generate the answer to each encoded prompt, or an empty one if it has no tokens.

        `watch` sees the answer to a single prompt as it grows. With a `schema`, each answer's content is JSON of it,
        or else the answer is empty and `was_cut`.
        """

        def on_token(tokens: list[int]) -> None:
            if watch and tokens[-1] not in self._stop_ids:
                watch(self._reader.read(tokens, prompts[0].tools, is_chat=prompts[0].is_chat, is_whole=False))

        usable = [index for index, prompt in enumerate(prompts) if prompt.tokens]
        prompt_tokens = [prompts[index].tokens for index in usable]
        limits = [limits[index] for index in usable]
        sampler = sampler or Sampler()
        rooms = [context_of(self.model) - len(tokens) for tokens in prompt_tokens]
        guide = None if schema is None else SchemaGuide(self.chat, schema, self._stop_ids, limits, rooms)
        limits = guide.most_tokens if guide else limits
        with self.computing() as stepper:
            self._make_room_for_a_shared_start(stepper, prompt_tokens)
            generated = answer_tokens(
                self.model,
                stepper,
                prompt_tokens,
                limits,
                sampler,
                progress,
                watch=on_token,
                with_end=True,
                guide=guide,
                inputs=[prompts[index].inputs for index in usable],
            )
        answers = [Answer() for _ in prompts]
        for place, (index, tokens) in enumerate(zip(usable, generated, strict=True)):
            answer = self.read(tokens, prompts[index].tools, is_chat=prompts[index].is_chat)
            answers[index] = guide[place].completed(answer) if guide else answer
        return answers

    def choose(
        self, prompts: Sequence[EncodedPrompt], labels: Sequence[str], limits: Sequence[int], progress: Listener
    ) -> list[Label]:
        """Score the labels after each encoded prompt. One without tokens, or without room, gets an empty label."""
        written = self.write(prompts, limits, progress) if self.kinds.thinks else [Answer()] * len(prompts)
        # The prompt of a model that always reasons may end inside the block, so that needs some content.
        reasonings = [answer.reasoning or "." * (self.kinds.reasoning == "always") for answer in written]
        alike: dict[tuple[bool, bool], list[int]] = {}
        for index, prompt in enumerate(prompts):
            if prompt.tokens:
                alike.setdefault((bool(reasonings[index]), bool(prompt.tools)), []).append(index)

        context = context_of(self.model)
        chosen = [Label() for _ in prompts]
        for (reasons, _), indices in alike.items():
            tokens = LabelTokens(self.chat, labels, prompts[indices[0]].tools, reasons=reasons)
            starts = {index: prompts[index].tokens + tokens.start(reasonings[index]) for index in indices}
            starts = {index: start for index, start in starts.items() if len(start) + tokens.tree.depth <= context}
            with self.computing() as stepper:
                self._make_room_for_a_shared_start(stepper, list(starts.values()))
                inputs = [prompts[index].inputs for index in starts]
                log_probs = label_log_probs(self.model, stepper, list(starts.values()), tokens.tree, progress, inputs)
            for index, row in zip(starts, log_probs, strict=True):
                chosen[index] = Label.likeliest(tokens.labels, row)
                chosen[index].reasoning = written[index].reasoning
                chosen[index].was_cut = written[index].was_cut and not written[index].content
        return chosen

    def read(self, tokens: list[int], tools: Tools, *, is_chat: bool = True) -> Answer:
        """Decode an answer's tokens, which close with an end token unless they were cut."""
        has_ended = bool(tokens) and tokens[-1] in self._stop_ids
        answer = self._reader.read(tokens[:-1] if has_ended else tokens, tools, is_chat=is_chat)
        answer.tokens = tokens
        answer.was_cut = bool(tokens) and not has_ended
        return answer

    @contextlib.contextmanager
    def computing(self) -> Iterator[Stepper]:
        """Set the model up for forward passes with this responder's weights."""
        with contextlib.ExitStack() as stack:
            if self.other_weights:
                stack.enter_context(AdapterCopy(self.model.module).in_use())
                lora.take_weights_of(self.model, self.other_weights)
            yield stack.enter_context(self.model.computing(adapter=self.uses_adapter))

    @functools.cached_property
    def chat(self) -> ChatFormat:
        """The model's chat template, for this responder's kinds of answer."""
        if self.kinds == self.model.trained.kinds:
            return self.model.chat_format
        return self.model.chat_format_for(self.kinds)

    @functools.cached_property
    def _reader(self) -> AnswerReader:
        return AnswerReader(self.chat)

    @functools.cached_property
    def _stop_ids(self) -> set[int]:
        return stop_tokens(self.model)

    def _make_room_for_a_shared_start(self, stepper: Stepper, prompts: list[list[int]]) -> None:
        """Enlarge the micro-batches where a long start that all prompts share would be computed again in each.

        Their size was planned for training, which keeps every layer's activations. Answering keeps one layer's.
        """
        plan = self.model.plan
        has_room = plan.recipe.micro_batch_tokens == "auto" and not plan.gradient_checkpointing
        shared = len(os.path.commonprefix(prompts)) if len(prompts) > 1 else 0  # noqa: RUF071 (tokens, not paths)
        if has_room and _LARGER_MICRO_BATCHES * shared > stepper.micro_batch_tokens:
            stepper.micro_batch_tokens *= _LARGER_MICRO_BATCHES
