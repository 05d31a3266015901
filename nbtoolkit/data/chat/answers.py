"""From the tokens that a model wrote to its answer: reasoning, text and tool calls.

Every model family writes tool calls in its own syntax. `CallSyntax` learns it from calls that the model's own chat
template renders, so there is no parser for each family.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from nbtoolkit.common.files import JsonValue
from nbtoolkit.data.chat.chat_format import ChatFormat
from nbtoolkit.data.chat.masking import AnswerPrefixes, common_end, common_start
from nbtoolkit.data.chat.template import Refused, Tools, calling, probe_tools, with_parsed_arguments, wrapped
from nbtoolkit.data.messages import REASONING, THINK, THINK_END, ChatMessage, reasoning_of, say, split_reasoning
from nbtoolkit.data.records import sorted_json

ToolCall = dict[str, JsonValue]
"""A call in OpenAI's form: `{"type": "function", "function": {"name": ..., "arguments": {...}}}`."""
_Arguments = dict[str, JsonValue]
_Schemas = Mapping[str, JsonValue]
_ArgumentsReader = Callable[[str, int, _Schemas], tuple[_Arguments, int]]
"""Takes a text, the place after a tool's name and the schemas of its arguments. Gives the arguments and their end."""

# The probe calls from which the syntax is learned.
_FIRST_TOOL = "NbtFirst"
_SECOND_TOOL = "NbtSecond"
_TEXT_KEY = "NbtKeyA"
_TEXT_VALUE = "NbtValueA"
_NUMBER_KEY = "NbtKeyB"
_NUMBER_VALUE = 54321
_LAST_VALUE = "NbtValueC"
_PROBE_ARGUMENTS = {_TEXT_KEY: _TEXT_VALUE, _NUMBER_KEY: _NUMBER_VALUE, "NbtKeyC": _LAST_VALUE}

_TOOL_NAME = r"([^\s<>()\[\]{}\"',=]+)"
_JSON_DECODER = json.JSONDecoder(strict=False)
_PARSING_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class Answer(str):
    """All that the model wrote, with any reasoning between <think> and </think>.

    `reasoning`, `content` and `tool_calls` are its parts, and `message` is the turn to add to a conversation.
    """

    reasoning: str = ""
    content: str
    tool_calls: list[ToolCall]
    was_cut: bool = False
    """Whether `max_new_tokens` ended it."""
    was_refused: bool = False
    """Whether an Endpoint has withheld it."""
    tokens: list[int]
    """The ids as the model wrote them, with the end token."""

    def __init__(self, text: str = "") -> None:
        self.content = text
        self.tool_calls = []
        self.tokens = []

    @property
    def message(self) -> ChatMessage:
        """The answer as an assistant's message."""
        message = say("assistant", self.content)
        if self.reasoning:
            message[REASONING] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message


@functools.lru_cache(maxsize=2)
def _call_syntax(prefixes: AnswerPrefixes) -> CallSyntax | None:
    """It is cached, because finding it renders the template several times, and each `generate` has a new reader."""
    try:
        return CallSyntax(prefixes)
    except (Refused, ValueError):
        return None


class AnswerReader:
    """Decodes generated tokens, and splits the text into reasoning, content and tool calls."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._prefixes = chat.answer_prefixes
        added_tokens = chat.tokenizer.added_tokens_decoder
        self._special_tokens = {token_id: token.content for token_id, token in added_tokens.items() if token.special}
        # What the template writes around an answer's parts, and a user never sees.
        self._marks = [mark for mark in (*self._prefixes.tags, self._prefixes.plain.strip()) if mark]

    @property
    def calls(self) -> CallSyntax | None:
        """The model's syntax for tool calls, or None if its template writes none that can be read."""
        return _call_syntax(self._prefixes)

    def read(self, tokens: list[int], tools: Tools = None, *, is_chat: bool = True, is_whole: bool = True) -> Answer:
        """The answer that these tokens spell.

        Args:
            tools: Those that the prompt offered.
            is_chat: False for the continuation of plain text, which has neither reasoning nor calls.
            is_whole: False while the answer is streamed. Its text then only ever grows, because an end that could
                still become a character or one of the template's marks is held back.
        """
        text = self._decode(tokens, tools, is_chat, is_whole)
        reasoning, content = apart(text.strip()) if is_chat else ("", text)
        tool_calls: list[ToolCall] = []
        if is_chat and is_whole and self._may_call(tools) and self.calls:
            content, tool_calls = self.calls.split(content, tools)

        special_tokens = {self._special_tokens[token] for token in tokens if token in self._special_tokens}
        special_tokens -= {THINK, THINK_END}
        answer = Answer(_without(special_tokens, text))
        answer.reasoning = _without(special_tokens, reasoning)
        answer.content = _without(special_tokens, content)
        answer.tool_calls = tool_calls
        return answer

    def _decode(self, tokens: list[int], tools: Tools, is_chat: bool, is_whole: bool) -> str:
        """The text with its special tokens, and with any reasoning between <think> and </think>."""
        text = self._chat.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        if not is_whole:
            text = text.rstrip("\ufffd")  # A character may span several tokens.
        if not is_chat:
            return text
        prefix_in_prompt = self._prefixes.fixed(self._chat.kinds, has_tools=bool(tools)) or ""
        text = prefix_in_prompt + text
        if not is_whole:
            text = self._without_unfinished_mark(text)
        return self._with_think_tags(text)

    def _may_call(self, tools: Tools) -> bool:
        """Whether to look for tool calls, which is pointless if none are on offer and the model was trained on none."""
        kinds = self._chat.kinds
        training_is_unknown = kinds.reasoning is None
        return bool(tools) or kinds.calls or training_is_unknown

    def _without_unfinished_mark(self, text: str) -> str:
        """The text without the longest end that is the beginning of one of the template's marks."""
        held_back = 0
        for mark in self._marks:
            for length in range(held_back + 1, len(mark)):
                if text.endswith(mark[:length]):
                    held_back = length
        return text[: len(text) - held_back]

    def _with_think_tags(self, text: str) -> str:
        """The text without the prefix of a plain answer, and with <think> and </think> for the template's own tags."""
        opening_tag, closing_tag = map(_loose_pattern, self._prefixes.tags)
        plain_prefix = _loose_pattern(self._prefixes.plain)

        def without_plain_prefix(part: str) -> str:
            return re.sub(rf"\A\s*{plain_prefix}", "", part) if plain_prefix else part

        text = without_plain_prefix(text)
        if not (opening_tag and closing_tag):
            return text
        opened = re.match(rf"\s*{opening_tag}", text)
        if not opened:
            return text
        reasoning, *after_reasoning = re.split(closing_tag, text[opened.end() :], maxsplit=1)
        if not after_reasoning:
            return THINK + reasoning
        return THINK + reasoning + THINK_END + without_plain_prefix(after_reasoning[0])


def apart(text: str) -> tuple[str, str]:
    """Split an answer's text into its reasoning and the rest. Reasoning that was cut short has no rest."""
    if text.startswith(THINK) and THINK_END not in text:
        return text.removeprefix(THINK).strip(), ""
    reasoning, rest = split_reasoning(text)
    return reasoning.strip(), rest.strip()


class AnswerParts(NamedTuple):
    reasoning: str
    scored: str
    """The tool calls in one spelling, or else the text without its reasoning."""


def final_form(message: ChatMessage) -> AnswerParts:
    """Split an assistant's message into its reasoning and the part that is scored.

    The built-in rewards call it by this name, which is part of the digest that runs of format 2 keep of them.
    """
    functions = [call["function"] for call in with_parsed_arguments(message).get("tool_calls", ())]
    calls = "\n".join(f"{function['name']}({sorted_json(function['arguments'])})" for function in functions)
    return AnswerParts(reasoning_of(message), calls or split_reasoning(message["content"])[1].strip())


class CallSyntax:
    """Reads tool calls from a model's text, in the syntax in which its chat template renders two probe calls.

    Attributes:
        lead: The text with which the calls of an answer begin, up to the first tool's name.
        is_json: Whether the arguments of a call are a JSON object.
    """

    def __init__(self, prefixes: AnswerPrefixes) -> None:
        """Raises `Refused` or ValueError if the template writes no calls that can be read."""
        try:
            sample = _rendered_calls(prefixes, _FIRST_TOOL, _SECOND_TOOL)
        except Refused:  # Some templates take only one call in an answer.
            sample = _rendered_calls(prefixes, _FIRST_TOOL)
        self.lead = sample.partition(_FIRST_TOOL)[0]
        before_first_key, _, after_first_key = sample.partition(_TEXT_KEY)
        before_first_name, _, name_to_key = before_first_key.rpartition(_FIRST_TOOL)
        after_first_call = after_first_key.partition(_LAST_VALUE)[2]
        before_second_name = after_first_call.partition(_TEXT_KEY)[0].rpartition(_SECOND_TOOL)[0]

        self.is_json = bool(re.search(r'\{\s*"\Z', name_to_key))
        self._read_arguments: _ArgumentsReader
        if self.is_json:
            self._read_arguments = _read_json
            name_to_brace = name_to_key[: name_to_key.rindex("{")]
            after_name = r"[^{}]*?" if "<" in name_to_brace else r"\s*" + _loose_pattern(name_to_brace)
            after_name += r"\s*(?=\{)"
        elif name_to_key == "(":
            self._read_arguments = _read_python
            after_name = r"(?=\()"
        elif name_to_key == "{":
            self._read_arguments = _read_gemma
            after_name = r"(?=\{)"
        else:
            self._read_arguments = _TaggedArguments(after_first_key).read
            after_name = r"(?=[\s\"<>]|\Z)"

        before_name = _loose_pattern(_before_every_name(before_first_name, before_second_name))
        self._call_pattern = re.compile(rf"{before_name}\s*{_TOOL_NAME}{after_name}")
        self._lead_pattern = re.compile(_loose_pattern(self.lead))

    def split(self, text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        """The text before the calls, and the calls. What cannot be read as a call stays text."""
        beginning = self._lead_pattern.search(text)
        if beginning is None and "<" in self.lead:  # A call's own tag is sign enough.
            beginning = self._call_pattern.search(text)
        if beginning is None:
            return text, []

        calls = []
        position = beginning.start()
        while call := self._call_pattern.search(text, position):
            name = call[1]
            try:
                arguments, position = self._read_arguments(text, call.end(), _argument_schemas(name, tools))
            except _PARSING_ERRORS:
                break
            calls.append({"type": "function", "function": {"name": name, "arguments": arguments}})
        if not calls:
            return text, []
        return text[: beginning.start()], calls


def _rendered_calls(prefixes: AnswerPrefixes, *names: str) -> str:
    """The text of an answer that calls each of these tools with the probe arguments."""
    answer = calling(*((name, _PROBE_ARGUMENTS) for name in names))
    return prefixes.turn([answer], probe_tools(*names)).trained


def _before_every_name(before_first: str, before_second: str) -> str:
    """The text that stands before every tool's name and not only before the first, from its last tag on."""
    shared = common_end(before_first, before_second or before_first).rpartition(_FIRST_TOOL)[2]
    if "<" in shared:
        return shared[shared.rindex("<") :]
    return shared.lstrip("\n}")


def _argument_schemas(name: str, tools: Tools) -> _Schemas:
    """The schema of each argument of the tool with this name. Empty if there is no such tool."""
    for tool in tools or ():
        with contextlib.suppress(KeyError, TypeError):
            function = wrapped(tool)["function"]
            if function["name"] == name:
                return dict(function["parameters"]["properties"])
    return {}


# The four ways in which templates write a call's arguments


def _read_json(text: str, start: int, schemas: _Schemas) -> tuple[_Arguments, int]:
    """Read ``{"city": "Oslo", "days": 2}``."""
    return _JSON_DECODER.raw_decode(text, start)


def _read_python(text: str, start: int, schemas: _Schemas) -> tuple[_Arguments, int]:
    """Read ``(city='Oslo', days=2)``, where true, false and null may stand for Python's words."""
    for bracket in re.finditer(r"\)", text[start:]):  # It may be inside a string, so each is tried in turn.
        end = start + bracket.end()
        with contextlib.suppress(SyntaxError):
            expression = ast.parse(f"f{text[start:end]}", mode="eval")
            call = _JsonConstants().visit(expression).body
            return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}, end
    raise ValueError("the call is not closed")


class _JsonConstants(ast.NodeTransformer):
    """Turns the names true, false and null into their values."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id)) if node.id in ("true", "false", "null") else node


def _read_gemma(text: str, start: int, schemas: _Schemas) -> tuple[_Arguments, int]:
    """Read ``{city:<|"|>Oslo<|"|>,days:2}``: JSON with bare keys, and with a token in place of quotation marks."""
    body = text[start:].partition("<tool_call|>")[0]
    as_json = []
    for place, part in enumerate(body.split('<|"|>')):
        is_string = place % 2 == 1
        if is_string:
            as_json.append(json.dumps(part))
        else:
            with_quoted_keys = re.sub(r"([{,])\s*([^{}\[\],:]+):", r'\1"\2":', part)
            as_json.append(with_quoted_keys.replace(":None", ":null"))
    arguments, _ = _JSON_DECODER.raw_decode("".join(as_json))
    return arguments, start + len(body)


class _TaggedArguments:
    """Reads arguments that have each key and value between tags, as in ``<parameter=city>Oslo</parameter>``."""

    def __init__(self, sample: str) -> None:
        """`sample` is the text of a probe call from behind its first key."""
        gaps = re.split(f"{_TEXT_VALUE}|{_NUMBER_KEY}|{_NUMBER_VALUE}", sample)
        key_to_text, value_to_key, key_to_number = gaps[:3]
        after_value, _, before_key = value_to_key.partition(">")

        # A word between the key and the value may depend on the value's type, as in string="true".
        before_type = common_start(key_to_text, key_to_number)
        after_type = common_end(key_to_text[len(before_type) :], key_to_number[len(before_type) :])
        key_to_value = _loose_pattern(before_type)
        if after_type:
            key_to_value += r"\w*" + _loose_pattern(after_type)

        # A line break that the template puts on either side of a value is no part of it.
        break_before = "\n?" if key_to_text.endswith("\n") else ""
        break_after = "\n?" if after_value.startswith("\n") else ""
        key = rf"[\s\">]*{_loose_pattern(before_key)}([^<>\"]+)"
        value = rf"{break_before}(.*?){break_after}{_loose_pattern(after_value)}>"
        self._argument_pattern = re.compile(key + key_to_value + value, re.DOTALL)

    def read(self, text: str, start: int, schemas: _Schemas) -> tuple[_Arguments, int]:
        arguments = {}
        position = start
        while argument := self._argument_pattern.match(text, position):
            key, value = argument.groups()
            arguments[key] = _typed_value(value, schemas.get(key))
            position = argument.end()
        if not re.match(r"[\s\">]*</", text[position:]):
            raise ValueError("the call is not closed")
        return arguments, position


def _typed_value(text: str, schema: object) -> JsonValue:
    """The value of a tagged argument. The text "7" and the number 7 are written alike, so the schema decides."""
    is_string = isinstance(schema, Mapping) and schema.get("type") == "string"
    if not is_string:
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(*_PARSING_ERRORS):
                return parse(text)
    return text


def _loose_pattern(text: str) -> str:
    """A pattern for `text` with any spacing, and with any id where it has that of a probe call."""
    with_any_spacing = r"\s*".join(map(re.escape, text.split()))
    return re.sub(r"NbtCall\dx", r"[\\w-]*", with_any_spacing)


def _without(special_tokens: set[str], text: str) -> str:
    for token in special_tokens:
        text = text.replace(token, "")
    return text.strip()
