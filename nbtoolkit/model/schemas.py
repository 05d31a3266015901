"""Answers that fit a JSON Schema. llguidance says which tokens may come next, and `SchemaGuide` keeps to those.

An answer has up to three parts. Its opening is what the chat template writes before reasoning or before plain text. Any
reasoning is free. The JSON follows it, and is closed as soon as the schema allows if it reaches its limit.
"""

from __future__ import annotations

import functools
import itertools
import json
import re
import string
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from nbtoolkit.common.errors import ToolkitError, refused
from nbtoolkit.common.files import JsonObject
from nbtoolkit.data import ChatFormat
from nbtoolkit.data.chat.answers import Answer
from nbtoolkit.data.messages import REASONING, say
from nbtoolkit.data.readers.typed_tables import LARGEST_EXACT_FLOAT
from nbtoolkit.installing import features

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer
    from transformers import PreTrainedTokenizerBase

# Earlier releases let whitespace run on, and can fail on a SentencePiece model's answer.
_OLDEST_LLGUIDANCE = "1.8"
_ACCEPTED = 'a JSON Schema such as {"type": "object", "properties": {"city": {"type": "string"}}}, or a pydantic class'
# There is room for indented JSON, but none for endless whitespace. No keyword of a schema is passed over.
_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,32}", "lenient": False}
# A schema without any of these keywords takes any JSON at all.
_KEYWORDS = {
    "type",
    "properties",
    "items",
    "prefixItems",
    "required",
    "enum",
    "const",
    "anyOf",
    "oneOf",
    "allOf",
    "$ref",
}
_TOKENS_TO_CLOSE = 128
# Past its limit, a model gets so many tokens to finish a string that cannot end yet. Then characters are tried in turn.
_TOKENS_TO_END_A_STRING = 24
_FILLERS = "@.-_:/ " + string.digits + string.ascii_letters
_IN_PLACE_OF_CLASSES = {r"\d": "0", r"\w": "a", r"\s": " "}
_ESCAPES = re.compile(rb"\\.", re.DOTALL)
_THOUGHT = "NbtThought"
_ANSWER = "NbtAnswer"


def schema_as_dict(given: object) -> JsonObject:
    """The JSON Schema that a dict, its JSON text or a pydantic class stands for. It does not need llguidance."""
    try:
        if isinstance(given, type) and hasattr(given, "model_json_schema"):
            schema = given.model_json_schema()
        else:
            schema = json.loads(given) if isinstance(given, str) else given
        schema = json.loads(json.dumps(dict(schema) if isinstance(schema, Mapping) else None, allow_nan=False))
    except Exception as error:  # pydantic has classes of its own for a field that has no schema.
        raise ToolkitError(f"The schema cannot be read as JSON: {error}. Give {_ACCEPTED}.") from None
    if not isinstance(schema, dict) or (schema and not _KEYWORDS & schema.keys()):
        raise refused("schema", given, _ACCEPTED)
    return schema


def checked_schema(given: object) -> JsonObject:
    """`schema_as_dict`, which also refuses a schema that llguidance cannot hold."""
    schema = schema_as_dict(given)
    features.require("llguidance", "A schema", at_least=_OLDEST_LLGUIDANCE)
    from llguidance import LLMatcher

    if problem := LLMatcher.validate_grammar(_grammar(schema)):
        raise _cannot_hold(problem)
    json.loads(json.dumps(schema), object_hook=_refuse_inexact_constants)
    return schema


def _refuse_inexact_constants(part: JsonObject) -> JsonObject:
    """llguidance keeps a number as a float, which would give an answer with other last digits."""

    def check(digits: str) -> None:
        if abs(int(digits)) > LARGEST_EXACT_FLOAT:
            raise _cannot_hold(f"it cannot write {digits} exactly, except as a string")

    if "const" in part or isinstance(part.get("enum"), list):
        json.loads(json.dumps([part.get("const"), part.get("enum")]), parse_int=check)
    return part


def _grammar(schema: JsonObject) -> str:
    """The schema in llguidance's Lark. A SentencePiece model begins its answer with a space."""
    from llguidance import LLMatcher

    own_options = schema.get("x-guidance")
    options = (own_options if isinstance(own_options, dict) else {}) | _OPTIONS
    return LLMatcher.grammar_from_lark(
        'start: " "? value\nvalue: %json ' + json.dumps(schema | {"x-guidance": options})
    )


def _tokens_to_close(schema: JsonObject) -> int:
    """About the most tokens that it takes to close JSON: all keys for each item that is due, and the least strings."""
    text = json.dumps(schema)
    items = max([1, *map(int, re.findall(r'"min(?:Items|Properties)": (\d+)', text))])
    characters = sum(map(int, re.findall(r'"minLength": (\d+)', text)))
    return _TOKENS_TO_CLOSE + items * (len(text) // 2 + characters)


def _literals_of_patterns(schema: JsonObject) -> str:
    """The characters that the schema's patterns ask for, in their order and without the syntax around them."""
    patterns = "".join(map(json.loads, re.findall(r'"pattern": ("(?:\\.|[^"\\])*")', json.dumps(schema))))
    return re.sub(r'\\[dws]|[][\\^$*+?(){}|"]', lambda match: _IN_PLACE_OF_CLASSES.get(match[0], ""), patterns)


def _repeats_a_key(text: bytes) -> bool:
    objects: list[list[tuple[str, object]]] = []
    json.loads(text, object_pairs_hook=objects.append)
    return any(len(dict(pairs)) < len(pairs) for pairs in objects)


def _cannot_hold(problem: str) -> ToolkitError:
    reason = re.sub(r"\Aat \d+\(\d+\): |\n\s*\d+ \|.*|\n<state>.*", "", problem, flags=re.DOTALL).strip()
    reason = re.sub(r"Enable '(\w+)' option.*", r'Write anyOf, or add "x-guidance": {"\1": true}', reason)
    return ToolkitError(
        f"llguidance cannot keep answers to this schema: {reason:.500}. Change that part or leave it out."
    )


@functools.lru_cache(maxsize=1)
def _vocabulary(tokenizer: PreTrainedTokenizerBase, size: int, end_id: int) -> LLTokenizer:
    """The tokenizer in llguidance's form, which takes about a second to make."""
    from llguidance import LLTokenizer

    try:
        description = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        decoder = description["decoder"] or {}
        if decoder.get("type") == "Metaspace":  # llguidance knows SentencePiece only in the form of Llama's.
            spaces = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
            description["decoder"] = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]}
        return LLTokenizer(json.dumps(description), n_vocab=size, eos_token=end_id)
    except (ValueError, AttributeError) as error:  # A slow tokenizer has no backend.
        problem = f"llguidance cannot read the tokenizer of {tokenizer.name_or_path}: {error}."
        raise ToolkitError(problem + " Choose another model, or generate without a schema.") from None


class SchemaGuide:
    """Picks the tokens of several answers so that each fits the schema.

    `limits` hold for reasoning and JSON apart. `rooms` are the tokens that the model's context leaves for each answer.
    """

    def __init__(
        self, chat: ChatFormat, schema: JsonObject, stop_ids: set[int], limits: Sequence[int], rooms: Sequence[int]
    ) -> None:
        from llguidance import LLMatcher

        self.chat = chat
        self.stop_ids = stop_ids
        self.end_id = chat.stop_ids[0]
        self.vocabulary = _vocabulary(chat.tokenizer, len(chat.tokenizer), self.end_id)
        self.matcher = LLMatcher(self.vocabulary, _grammar(schema), log_level=0)
        self._answers: dict[int, GuidedAnswer] = {}
        self.fillers = self.spelling(_literals_of_patterns(schema) + _FILLERS)
        """The tokens that are tried in turn in a string that has to end, but may not yet."""
        self.counts_keys = '"minProperties"' in json.dumps(schema)
        parts = 1 + chat.kinds.thinks
        to_close = _tokens_to_close(schema)
        # Up to half of a tight context is kept for closing the JSON.
        self._limits = [
            min(limit, (room - min(to_close, room // 2)) // parts) for limit, room in zip(limits, rooms, strict=True)
        ]
        self.most_tokens = [limit * parts + to_close for limit in self._limits]

        prefixes = chat.answer_prefixes
        in_prompt = prefixes.fixed(chat.kinds, has_tools=False) or ""
        reasoned = prefixes.reasoned + prefixes.turn([say("assistant", _ANSWER) | {REASONING: _THOUGHT}]).trained
        opening, _, closing = reasoned.partition(_ANSWER)[0].partition(_THOUGHT)
        self.closing_tag = prefixes.tags[1]
        self.closing = closing
        """All that stands between reasoning and the JSON."""
        self.openings: list[tuple[list[int], bool]] = []
        """The ways in which an answer may begin, and whether reasoning follows each."""
        if chat.kinds.thinks and closing:
            self.openings.append((self.encoded(opening.removeprefix(in_prompt).rstrip(" ")), True))
        if chat.kinds.reasoning != "always" or not closing:
            self.openings.append((self.encoded("" if in_prompt else prefixes.plain), False))

    def __getitem__(self, index: int) -> GuidedAnswer:
        return self._answers[index]

    def begin(self, index: int) -> None:
        """Start the answer to the prompt with this index afresh."""
        self._answers[index] = GuidedAnswer(self, self._limits[index])

    def pick(self, logits: Tensor, indices: Sequence[int], sample: Callable[[Tensor], Tensor]) -> Tensor:
        """Choose these answers' next tokens by `sample`, from the (answers, vocabulary) logits of those allowed."""
        is_banned = np.ones(logits.shape, bool)
        for row, index in enumerate(indices):
            allowed = self[index].allowed()[: logits.shape[1]]
            is_banned[row, : len(allowed)] = ~allowed
        sampled = sample(logits.masked_fill(torch.from_numpy(is_banned).to(logits.device), -torch.inf)).tolist()
        tokens = [self[index].take(token) for index, token in zip(indices, sampled, strict=True)]
        return torch.tensor(tokens, device=logits.device)

    def encoded(self, text: str) -> list[int]:
        """The tokens of a text within an answer."""
        return self.chat.encoder.encode([["\n", text]])[0][1]

    def only(self, tokens: Sequence[int]) -> np.ndarray:
        """A mask over the vocabulary that allows these tokens."""
        allowed = np.zeros(self.vocabulary.vocab_size, bool)
        allowed[list(tokens)] = True
        return allowed

    def spelling(self, characters: str) -> list[int]:
        """The token of each of these characters."""
        return [token for character in characters for token in self.vocabulary.greedy_tokenize(character)[-1:]]


class GuidedAnswer:
    """One answer while it is written."""

    def __init__(self, guide: SchemaGuide, limit: int) -> None:
        self.json = b""
        self.was_cut = False
        self._guide = guide
        self._limit = limit
        self._matcher: LLMatcher = guide.matcher.deep_copy()
        self._openings = guide.openings
        """What is left of each opening that fits the tokens so far."""
        self._reasoning: list[int] | None = None
        """Its tokens, while it is being written."""
        self._forced: list[int] = []
        self._json_tokens = 0
        self._string_tokens = 0
        """Those of the open string that came past the limit."""
        self._fillers = itertools.cycle(guide.fillers)
        self._has_reasoned = False
        self._has_ended = False
        self._settle_opening()

    def allowed(self) -> np.ndarray:
        """Which tokens of the vocabulary may come next."""
        guide = self._guide
        if self._has_ended or self._forced:
            return guide.only(self._forced[:1] or [guide.end_id])
        if self._reasoning is not None:
            return ~guide.only([])
        allowed = guide.only([tokens[0] for tokens, _ in self._openings if tokens])
        is_json_next = not self._openings or not all(tokens for tokens, _ in self._openings)
        return allowed | self._allowed_in_json() if is_json_next else allowed

    def take(self, token: int) -> int:
        """Go on with a sampled token, or with the one that is returned in its place."""
        if self._reasoning is not None:
            self._reason(token)
        if self._forced:
            return self._forced.pop(0)
        if self._reasoning is not None or self._has_ended:
            return token
        self._openings = [(tokens[1:], reasons) for tokens, reasons in self._openings if tokens[:1] == [token]]
        if self._openings:
            self._settle_opening()
        elif token == self._guide.end_id:
            self._has_ended = True
        else:
            self._matcher.consume_token(token)
            self.json += self._guide.vocabulary.decode_bytes([token])
            self._json_tokens += 1
        return token

    def completed(self, answer: Answer) -> Answer:
        """Correct what was read from the tokens alone: JSON may look like a tool call, or hold a reasoning tag.

        JSON that could not be closed gives an empty answer that `was_cut`.
        """
        # llguidance counts a repeated key each time.
        if not self._matcher.is_accepting() or (self._guide.counts_keys and _repeats_a_key(self.json)):
            answer = Answer()
            answer.was_cut = True
            return answer
        answer.content = self.json.decode(errors="replace").strip()
        answer.tool_calls = []
        answer.reasoning = answer.reasoning if self._has_reasoned else ""
        answer.was_cut |= self.was_cut
        return answer

    def _settle_opening(self) -> None:
        if ([], True) in self._openings:
            self._has_reasoned = True
            self._openings = []
            self._reasoning = []

    def _reason(self, token: int) -> None:
        """Add a token to the reasoning, or else end that in the template's words."""
        guide = self._guide
        assert self._reasoning is not None
        recent = self._reasoning[-len(guide.closing_tag) :]
        before = guide.chat.tokenizer.decode(recent, clean_up_tokenization_spaces=False)
        with_token = guide.chat.tokenizer.decode([*recent, token], clean_up_tokenization_spaces=False)
        through_tag, tag, _ = with_token.partition(guide.closing_tag)
        if tag:  # The token may reach beyond the tag.
            rest = (through_tag + tag)[len(before) :] + guide.closing.partition(tag)[2]
        elif token in guide.stop_ids or len(self._reasoning) >= self._limit:
            rest = guide.closing
        else:
            self._reasoning.append(token)
            return
        self.was_cut = not tag and token not in guide.stop_ids
        self._forced = guide.encoded(rest.rstrip(" "))
        self._reasoning = None

    def _allowed_in_json(self) -> np.ndarray:
        guide = self._guide
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: guide.vocabulary.vocab_size] > 0
        if self._matcher.is_error():
            raise _cannot_hold(self._matcher.get_error())
        allowed[[token for token in guide.stop_ids if token < len(allowed)]] = False
        allowed[guide.end_id] = self._matcher.is_accepting()
        if not allowed.any():
            raise _cannot_hold("it asks for the text of a token that ends the model's answer")
        if self._json_tokens < self._limit or allowed.sum() == allowed[guide.end_id]:
            return allowed

        self.was_cut = True
        is_in_string = _ESCAPES.sub(b"", self.json).count(b'"') % 2 == 1
        self._string_tokens = self._string_tokens + 1 if is_in_string else 0
        for token in guide.spelling('"') if is_in_string else [guide.end_id, *guide.spelling("}],n")]:
            if allowed[token]:
                return guide.only([token])
        if not is_in_string:
            allowed[guide.spelling(" \n\t")] = False
        elif self._string_tokens > _TOKENS_TO_END_A_STRING:
            for token in itertools.islice(self._fillers, len(guide.fillers)):
                if allowed[token]:
                    return guide.only([token])
        return allowed
