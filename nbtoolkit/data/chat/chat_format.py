"""`ChatFormat`: the one way in which conversations become tokens, for training and for generation alike.

`Omissions` finds what the chat template silently leaves out on that way, for the report on the data.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import JsonValue
from nbtoolkit.common.messages import message_of
from nbtoolkit.data.chat.image_tokens import ImageTokens, RowInputs
from nbtoolkit.data.chat.masking import AnswerPrefixes, Masker, TextPiece
from nbtoolkit.data.chat.row_kinds import RowKinds
from nbtoolkit.data.chat.template import ChatTemplate, Refused, Tools, calling, probe_tools, tool_result
from nbtoolkit.data.chat.tokenizer import Encoder, start_ids
from nbtoolkit.data.images import IMAGE_MARK, images_in
from nbtoolkit.data.messages import (
    REASONING,
    ChatMessage,
    is_answer,
    parse_conversation,
    reasoning_of,
    say,
    split_reasoning,
)
from nbtoolkit.data.records import BadRecord
from nbtoolkit.pretrained.processors import Processors

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The parts that a piece of text can play. All but the first are trained.
CONTEXT = 0
ANSWER = 1
ANSWER_PREFIX = 2
"""What the template writes before an answer, where the model must choose between several. See `AnswerPrefixes`."""
UNMASKED = 3
"""The text of a message that is no answer, but that its row marks for training."""

Pieces = list[tuple[str, int]]
"""One example's text in pieces, each with the part that it plays."""

_SHAPES_CACHED = 1000


class ChatFormat:
    """Writes conversations as tokens, for a model that is trained on rows of these `kinds`.

    Attributes:
        start_ids: The BOS token, if plain text begins with one.
        text_end_id: The token that ends plain text.
        pad_id: The token that fills batches.
        image_tokens: It writes the images in, given the model's `processors`. Without those, images are refused.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, kinds: RowKinds | None = None, processors: Processors | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.kinds = kinds or RowKinds()
        self.image_tokens = ImageTokens(processors, self.kinds.image_size) if processors else None
        self.template = ChatTemplate(tokenizer, thinks=self.kinds.thinks)
        self.encoder = Encoder(tokenizer, self.template.source)
        self.masker = Masker(self.template, self.encoder.control, tokenizer.eos_token)
        if not self.masker.end_of_turn:
            raise ToolkitError(
                f"Neither the chat template nor the tokenizer of {tokenizer.name_or_path} has an end token, so an "
                "answer could never end. Set eos_token in the model's tokenizer_config.json."
            )
        self.answer_prefixes = AnswerPrefixes(self.template, self.masker, self.encoder.control)
        end_of_turn_id = tokenizer.convert_tokens_to_ids(self.masker.end_of_turn)
        self._end_ids = [token for token in (end_of_turn_id, tokenizer.eos_token_id) if token is not None]
        self.text_end_id: int = self._end_ids[-1]
        self.pad_id: int = self.text_end_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self.start_ids = start_ids(tokenizer)

    # Training

    def sequences(self, messages: list[ChatMessage], tools: Tools) -> list[Pieces]:
        """The training examples of a conversation: usually one, and none without an answer. May raise `Refused`."""
        trains_prefixes = self._model_chooses_prefix(tools)
        messages, tools = self._prepare(messages, tools)
        answer_turns = {turn for turn, message in enumerate(messages) if turn > 0 and is_answer(message)}
        if not answer_turns:
            return []
        trained_messages = messages[: max(answer_turns) + 1]
        examples = []
        for pieces in self._with_images(self.masker.sequences(trained_messages, tools), trained_messages):
            if any(piece.turn in answer_turns for piece in pieces):
                examples.append(self._example(pieces, answer_turns, trains_prefixes))
        unmasked_texts = [text.strip() for message in messages if "train" in message for text in _texts_in(message)]
        if unmasked_texts:
            examples[-1] = _with_unmasked(examples[-1], unmasked_texts)
        return examples

    def _example(self, pieces: list[TextPiece], answer_turns: set[int], trains_prefixes: bool) -> Pieces:
        """Give each piece its part. With `trains_prefixes`, an answer's prefix is cut from the context before it."""
        example: Pieces = []
        for text, turn in pieces:
            if turn not in answer_turns:
                example.append((text, CONTEXT))
                continue
            if trains_prefixes:
                context, _ = example[-1]
                prefix = self.answer_prefixes.at_end_of(context)
                if prefix:
                    example[-1] = (context.removesuffix(prefix), CONTEXT)
                    example.append((prefix, ANSWER_PREFIX))
            example.append((text, ANSWER))
        return example

    # Generation

    def encode_prompt(self, messages: Sequence[Mapping[str, JsonValue]], *, tools: Tools = None) -> list[int]:
        """The tokens that come before the answer to these messages in training."""
        return self.prompt_with_inputs(messages, tools)[0]

    def prompt_with_inputs(
        self, messages: Sequence[Mapping[str, JsonValue]], tools: Tools
    ) -> tuple[list[int], RowInputs | None]:
        """What `encode_prompt` gives, and the images among those tokens."""
        try:
            parsed = parse_conversation(messages)
            pieces = self.prompt_pieces(parsed, tools)
        except BadRecord as cause:
            raise ToolkitError("Cannot use this prompt: " + message_of(cause) + ".") from None
        except Refused as cause:
            raise ToolkitError(
                "The model's chat template refuses this conversation: " + message_of(cause) + "."
            ) from None
        (ids_of_pieces,) = self.encoder.encode([pieces])
        ids = list(itertools.chain.from_iterable(ids_of_pieces))
        return ids, self.image_tokens.inputs(ids, images_in(parsed)) if self.image_tokens else None

    def prompt_pieces(self, messages: list[ChatMessage], tools: Tools) -> list[str]:
        """The text before the answer to these messages, in the pieces of training. May raise `Refused`."""
        stops_before_prefix = self._model_chooses_prefix(tools)
        messages, tools = self._prepare(messages, tools)
        pieces = self.masker.prompt(messages, tools, reasons=self.kinds.reasoning == "always")
        texts = [piece.text for piece in self._with_images([pieces], messages)[0]]
        if stops_before_prefix:
            texts[-1] = texts[-1].removesuffix(self.answer_prefixes.plain)
        return texts

    def encode_text(self, text: str) -> list[int]:
        """The tokens of plain text as it starts in training, without an end token."""
        return self.start_ids + self.encoder.encode([[self.encoder.shield(text)]])[0][0]

    @functools.cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end an answer. A tool call may end in a token of its own, which hands over to the tool."""
        stop_ids = list(self._end_ids)
        call = calling(("f", {"key": "value"}))
        for turns in ([call], [call, tool_result("1"), say("assistant", "A")]):
            with contextlib.suppress(Refused):
                text = self.answer_prefixes.turn(turns, probe_tools("f")).trained
                final_token = [token[0] for token in self.encoder.control.finditer(text) if token.end() == len(text)]
                stop_ids += self.tokenizer.convert_tokens_to_ids(final_token)
        return tuple(dict.fromkeys(stop_ids))

    def default_reasoning(self) -> str:
        """The reasoning mode of the template's own generation prompt, which is what trl's GRPO samples from."""
        opening_tag = self.answer_prefixes.tags[0]
        knows_reasoning = self.template.reasoning.field or opening_tag in self.template.source
        if not (opening_tag and knows_reasoning):
            return "never"
        question = [say("user", "NbtQuestion")]
        stock_prompt = ChatTemplate(self.tokenizer).render(question, None, prompt=True).rstrip()
        if stock_prompt.endswith(opening_tag):
            return "always"
        mixed_format = ChatFormat(self.tokenizer, RowKinds(reasoning="mixed"))
        mixed_prompt = "".join(mixed_format.prompt_pieces(question, None)).rstrip()
        return "mixed" if mixed_prompt == stock_prompt else "never"

    # Both

    def _model_chooses_prefix(self, tools: Tools) -> bool:
        return self.answer_prefixes.fixed(self.kinds, has_tools=bool(tools)) is None

    def _with_images(self, sequences: list[list[TextPiece]], messages: list[ChatMessage]) -> list[list[TextPiece]]:
        """The sequences of a conversation with each image's tokens in place of its placeholder."""
        images = images_in(messages)
        if not images:
            return sequences
        if self.image_tokens is None:
            raise ToolkitError("Images need a model that can see. Leave them out here.")
        self.image_tokens.require_written([piece.text for piece in sequences[-1]], images)
        expanded = []
        for pieces in sequences:
            texts = self.image_tokens.expanded([piece.text for piece in pieces], images)
            expanded.append([TextPiece(text, piece.turn) for text, piece in zip(texts, pieces, strict=True)])
        return expanded

    def _prepare(self, messages: list[ChatMessage], tools: Tools) -> tuple[list[ChatMessage], Tools]:
        """The conversation as the template is given it: in roles that it has, and with users' text kept as text."""
        messages, tools = self.template.adapt(messages, tools, wrap=self.kinds.wraps_tools)
        shield = self.encoder.shield
        prepared = []
        for message in messages:
            is_assistant = message["role"] == "assistant"
            shielded = {
                key: value if key in ("role", "images") else shield(value, is_answer=is_assistant)
                for key, value in message.items()
            }
            prepared.append(self.template.reasoning.arranged(shielded) if is_assistant else shielded)
        return prepared, shield(tools)


class _MessageShape(NamedTuple):
    """All that decides whether a template writes the parts of a message."""

    role: str
    has_text: bool
    calls: int = 0
    has_reasoning: bool = False
    is_trained: bool = False


class _Marker(NamedTuple):
    """Stands for one part of a conversation."""

    text: str
    finding: str
    """What the report says if the marker is missing."""
    must_be_trained: bool


class Omissions:
    """Finds what a chat template leaves out of a conversation without complaint.

    The conversation is rendered again with a marker in place of each part. That is done once for each shape of row.
    """

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._cached_findings = functools.lru_cache(maxsize=_SHAPES_CACHED)(self._findings)

    def of(self, messages: list[ChatMessage], tools: Tools) -> frozenset[str]:
        """The report's findings for one conversation, such as "dropped_calls"."""
        return self._cached_findings(tuple(map(_shape_of, messages)), bool(tools))

    def _findings(self, shapes: tuple[_MessageShape, ...], has_tools: bool) -> frozenset[str]:
        messages, tools, markers = _conversation_of_markers(shapes, has_tools)
        try:
            pieces = list(itertools.chain.from_iterable(self._chat.sequences(messages, tools)))
        except Refused:
            return frozenset()
        whole_text = "".join(text for text, _ in pieces)
        trained_text = "".join(text for text, part in pieces if part != CONTEXT)
        findings = set()
        for marker in markers:
            if marker.text not in (trained_text if marker.must_be_trained else whole_text):
                findings.add(marker.finding)
        return frozenset(findings)


def _texts_in(message: ChatMessage) -> list[str]:
    """The texts between a message's images, or all its content."""
    return message["content"].split(IMAGE_MARK) if "images" in message else [message["content"]]


def _with_unmasked(example: Pieces, texts: list[str]) -> Pieces:
    """The example with these texts of its context trained too. They are in the order of their messages."""
    remaining = list(texts)
    pieces: Pieces = []
    for text, part in example:
        while part == CONTEXT and remaining and remaining[0] in text:
            unmasked = remaining.pop(0)
            before = ""
            if unmasked:
                # The last occurrence, because a short message may also be a word of the template or the system prompt.
                before, _, text = text.rpartition(unmasked)
            pieces += [(before, CONTEXT), (unmasked, UNMASKED)]
        pieces.append((text, part))
    return pieces


def _shape_of(message: ChatMessage) -> _MessageShape:
    if message["role"] != "assistant":
        return _MessageShape(message["role"], bool(message["content"].strip()))
    _, text = split_reasoning(message["content"])
    calls = len(message.get("tool_calls", ()))
    return _MessageShape("assistant", bool(text.strip()), calls, bool(reasoning_of(message)), is_answer(message))


def _conversation_of_markers(
    shapes: tuple[_MessageShape, ...], has_tools: bool
) -> tuple[list[ChatMessage], Tools, list[_Marker]]:
    """A conversation of this shape up to its last trained answer, its tools, and the markers that they are made of."""
    markers: list[_Marker] = []

    def new_marker(finding: str, must_be_trained: bool) -> str:
        markers.append(_Marker(f"NbtPart{len(markers)}x", finding, must_be_trained))
        return markers[-1].text

    last_trained = max((turn for turn, shape in enumerate(shapes) if shape.is_trained), default=-1)
    messages = []
    results_in_a_row = 0
    for shape in shapes[: last_trained + 1]:
        text = new_marker("dropped_text", shape.is_trained) if shape.has_text else ""
        if shape.role == "tool":
            message = tool_result(text, call=results_in_a_row)
            results_in_a_row += 1
        else:
            message = say(shape.role, text)
            results_in_a_row = 0
        if shape.calls:
            calls = [(new_marker("dropped_calls", shape.is_trained), {"key": "value"}) for _ in range(shape.calls)]
            message = calling(*calls, content=text)
        if shape.role == "assistant" and not shape.is_trained:
            message["weight"] = 0
        elif shape.has_reasoning:
            message[REASONING] = new_marker("dropped_reasoning", must_be_trained=True)
        messages.append(message)
    tools = probe_tools(new_marker("dropped_tools", must_be_trained=False)) if has_tools else None
    return messages, tools, markers
