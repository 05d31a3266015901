"""Rendering conversations with a model's chat template.

Templates differ in what they accept: a system role, tools, reasoning, content as a list of parts. None says so, and
many drop what they do not know without complaint. So `ChatTemplate` renders small probe conversations, whose texts are
markers such as "NbtProbe", sees which markers come out, and adapts real conversations to match.
"""

from __future__ import annotations

import contextlib
import datetime
import json
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import JsonValue
from nbtoolkit.data.chat.tokenizer import fallback_template
from nbtoolkit.data.images import IMAGE_MARK
from nbtoolkit.data.messages import REASONING, THINK, THINK_END, ChatMessage, say, split_reasoning
from nbtoolkit.data.records import to_json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tools = list[JsonValue] | None
"""The schemas of the tools that a conversation offers, as `apply_chat_template` takes them."""

TOOLS_LEAD = "Tools: "
"""Begins the system message that lists the tools, where the template has no form for them."""
REASONING_BLOCK = "nbtoolkit_block"
"""A message's key for reasoning that the template would drop. It holds the whole block, with its tags."""

# The variables by which templates switch reasoning on, and the keys of a message from which they read it.
_REASONING_SWITCHES = ("enable_thinking", "thinking")
_REASONING_FIELDS = (REASONING, "thinking", "reasoning")
# The reasoning tags of models whose templates may never write them around a last answer.
_OTHER_REASONING_TAGS = (
    ("<|channel>thought\n", "\n<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)

# The date that Llama 3's template prints when it has no clock.
_FIXED_DATE = datetime.datetime(2024, 7, 26)
_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

_PROBE = "NbtProbe"
_QUESTION = "NbtQuestion"
_THOUGHT = "NbtThought"

# JSON Schema's types for those that xLAM's tools name. Any other is a string.
_SCHEMA_TYPES = {
    "int": "integer",
    "integer": "integer",
    "float": "number",
    "number": "number",
    "bool": "boolean",
    "boolean": "boolean",
    "dict": "object",
    "object": "object",
    "list": "array",
    "tuple": "array",
    "set": "array",
    "array": "array",
}


class Refused(ToolkitError):
    """The chat template cannot write this conversation. The message is the template's reason."""


class ChatTemplate:
    """A tokenizer's chat template, with what it can write. It runs with a fixed date, so that tokens never change.

    With `thinks`, the template's own switch for reasoning is on where that matters.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, thinks: bool = False) -> None:
        self._tokenizer = tokenizer
        self.options: dict[str, bool] = {}
        """The variables that every rendering is given."""
        self.source = self._source(None)
        self.source_with_tools = self._source([{}])

        exchange = [say("user", f"{_PROBE}1"), say("assistant", f"{_PROBE}2")]
        self.takes_parts = False
        """Whether it reads content only as a list of parts, as templates of models that also see images may."""
        if not self._writes_probes(exchange, 2):
            self.takes_parts = True
            if not self._writes_probes(exchange, 2):
                self.takes_parts = False
                raise self._unusable(exchange)

        question = say("user", "Q")
        answer = say("assistant", "A")
        self.takes_system = self._writes_probes([say("system", _PROBE), question, answer], 1)
        up_to_call = [question, calling((_PROBE, {"x": "y"}))]
        past_call = [*up_to_call, tool_result("NbtResult"), answer]
        self.takes_tools = self._writes_probes(up_to_call, 1) and self._writes_probes(past_call, 1)

        undescribed_tool = {"type": "function", "function": {"name": "f"}}
        self._needs_descriptions = not self._writes_probes(exchange, 2, [undescribed_tool])
        xlam_tool = {"name": "f", "description": "", "parameters": {"x": {"type": "str", "description": _PROBE}}}
        self._needs_schemas = not self._writes_probes(exchange, 3, [wrapped(xlam_tool)])

        self.reasoning = ReasoningForm(self.source, self._render_or_empty)
        if thinks:
            self.options = self.reasoning.switch

    def render(self, messages: list[ChatMessage], tools: Tools, *, prompt: bool = False, **options: bool) -> str:
        """The conversation's text, followed by the generation prompt if `prompt` is set. May raise `Refused`."""
        messages = [as_parts(message) if self.takes_parts or "images" in message else message for message in messages]
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.source_with_tools if tools else self.source,
                add_generation_prompt=prompt,
                tokenize=False,
                **(self.options | options),
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Refused(str(error).strip().rstrip(".") or type(error).__name__) from error
        return str(text)

    def adapt(self, messages: list[ChatMessage], tools: Tools, *, wrap: bool = True) -> tuple[list[ChatMessage], Tools]:
        """Rewrite a conversation in the roles that the template has. `wrap` gives bare tool schemas OpenAI's form."""
        if tools:
            tools = self._adapted_tools(tools, wrap)
        if uses_tools(messages, tools):
            messages = [with_parsed_arguments(message) for message in messages]
            if not self.takes_tools:
                messages = _with_tools_as_text(messages, tools)
                tools = None
        if not self.takes_system and any(message["role"] == "system" for message in messages):
            messages = _with_system_as_user(messages)
        return messages, tools

    def _adapted_tools(self, tools: list[JsonValue], wrap: bool) -> list[JsonValue]:
        """The schemas with whatever this template fails without. It may need them wrapped even without `wrap`."""
        if wrap or (self.takes_tools and not self._render_or_empty([say("user", "Q")], tools)):
            tools = [wrapped(tool) for tool in tools]
        if self.takes_tools and self._needs_descriptions:
            tools = [_with_description(tool) for tool in tools]
        if self.takes_tools and self._needs_schemas:
            tools = [_with_json_schema(tool) for tool in tools]
        return tools

    def _source(self, tools: Tools) -> str:
        """The Jinja source that transformers picks for these tools, with the fixed date in place of its clock."""
        if not self._tokenizer.chat_template:
            return fallback_template(self._tokenizer)
        try:
            source = self._tokenizer.get_chat_template(tools=tools)
        except ValueError:
            names = ", ".join(self._tokenizer.chat_template)
            raise ToolkitError(
                f"{self._tokenizer.name_or_path} has named chat templates ({names}) and no default one. Save the one "
                "to use as chat_template.jinja in the model's folder."
            ) from None
        return _CLOCK_CALL.sub(_fixed_date_literal, source)

    def _writes_probes(self, messages: list[ChatMessage], count: int, tools: Tools = None) -> bool:
        """Whether so many of the probe markers come out as text, and not inside a printed list of parts."""
        text = self._render_or_empty(messages, tools)
        return text.count(_PROBE) >= count and "'type': 'text'" not in text

    def _render_or_empty(self, messages: list[ChatMessage], tools: Tools = None, **options: bool) -> str:
        try:
            return self.render(messages, tools, **options)
        except Refused:
            return ""

    def _unusable(self, exchange: list[ChatMessage]) -> ToolkitError:
        """The error for a template that cannot write this plain question and answer."""
        cause = "it changes or leaves out their text"
        try:
            self.render(exchange, None)
        except Refused as refusal:
            cause = str(refusal)
        return ToolkitError(
            f"The chat template of {self._tokenizer.name_or_path} fails on a plain question and answer ({cause}). "
            "Correct the model's chat_template.jinja, or delete it to get a simple template."
        )


class ReasoningForm:
    """How a chat template must be given an answer's reasoning, so that it comes out in the model's own form.

    A template reads reasoning from a field of the message, takes it inline between <think> tags, or drops it, in which
    case it is put back into the rendered text.

    Attributes:
        field: The key of a message from which the template reads reasoning, if there is one.
        tags: The texts that open and close the reasoning in this model's answers.
        takes_inline: Whether reasoning between <think> tags in the content comes out right.
        switch: The template's variables that turn reasoning on. Empty where training needs none.
    """

    def __init__(self, source: str, render: Callable[..., str]) -> None:
        def rendered_answer(content: str, fields: Mapping[str, JsonValue], **options: bool) -> str:
            """All that follows the question, without any white space."""
            text = render([say("user", _QUESTION), say("assistant", content) | dict(fields)], **options)
            return "".join(text.rpartition(_QUESTION)[2].split())

        switched_on = dict.fromkeys(_REASONING_SWITCHES, True)
        self.field: str | None = None
        for field in _REASONING_FIELDS:
            if _THOUGHT in rendered_answer("A", {field: _THOUGHT}, **switched_on):
                self.field = field
                break
        self.tags = _reasoning_tags_in(source)

        inline = rendered_answer(f"{THINK}{_THOUGHT}{THINK_END}A", {})
        if _THOUGHT not in inline:
            self.takes_inline = False
        elif self.field:
            self.takes_inline = inline == rendered_answer("A", {self.field: _THOUGHT})
        else:
            self.takes_inline = inline.count(THINK_END) == 1 and self.tags[0] == THINK

        call = {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]}
        self._writes_text_beside_calls = _THOUGHT in rendered_answer(_THOUGHT, call)

        plain_when_switched_on = rendered_answer("A", {}, **switched_on)
        switch_leaves_block_open = THINK in plain_when_switched_on and THINK_END not in plain_when_switched_on
        self.switch = {} if self.takes_inline or switch_leaves_block_open else switched_on

        opening, closing = (re.escape(tag.strip()) for tag in self.tags)
        self._empty_block_at_end = re.compile(rf"(?:{opening}\s*)?{closing}\s*\Z")

    def arranged(self, message: ChatMessage) -> ChatMessage:
        """The answer with its reasoning where this template looks for it."""
        inline_reasoning, text = split_reasoning(message["content"])
        is_inline = text != message["content"]
        if not is_inline and REASONING not in message:
            return message
        takes_inline = self.takes_inline and (self._writes_text_beside_calls or "tool_calls" not in message)
        if is_inline and takes_inline:
            return message

        reasoning = message.get(REASONING, inline_reasoning)
        answer = {key: value for key, value in message.items() if key != REASONING}
        opening, closing = self.tags
        if takes_inline and not self.field:
            return answer | {"content": opening + reasoning + closing + text}
        if not reasoning.strip():
            return answer | {"content": text.lstrip()}
        if self.field:
            return answer | {"content": text.lstrip(), self.field: reasoning.strip()}
        # The template would drop it, so the whole block goes along for `put_back`.
        block = opening + (reasoning if opening == THINK else reasoning.strip()) + closing
        return answer | {"content": text, REASONING: reasoning.strip(), REASONING_BLOCK: block}

    def put_back(self, block: str, text: str, head: str) -> str:
        """Insert a reasoning block before the last answer of `text`, in place of any empty block there.

        `head` is all that the template writes before a plain last answer.
        """
        empty_block = self._empty_block_at_end.search(head)
        start = empty_block.start() if empty_block else len(head)
        if not text.startswith(head[:start]):
            return text
        return text[:start] + block + text[start:].removeprefix(head[start:])


def as_parts(message: ChatMessage) -> ChatMessage:
    """The message with its content as a list of text and image parts."""
    if "images" not in message:
        return {**message, "content": [{"type": "text", "text": message["content"]}]}
    parts: list[dict[str, str]] = []
    for text in re.split(f"({IMAGE_MARK})", message["content"]):
        if text:
            parts.append({"type": "image"} if text == IMAGE_MARK else {"type": "text", "text": text})
    return {**message, "content": parts}


# Tools and their calls


def uses_tools(messages: list[ChatMessage], tools: Tools) -> bool:
    """Whether a conversation offers a tool, calls one, or has a tool's result."""
    return bool(tools) or any("tool_calls" in message or message["role"] == "tool" for message in messages)


def is_bare(tool: object) -> bool:
    """Whether a tool's schema lacks OpenAI's wrapper, `{"type": "function", "function": ...}`."""
    return isinstance(tool, Mapping) and "name" in tool and "function" not in tool


def wrapped(tool: JsonValue) -> JsonValue:
    """A bare schema in OpenAI's form, in which Anthropic's "input_schema" is "parameters". Others stay as they are."""
    if not is_bare(tool):
        return tool
    function = {}
    for key, value in tool.items():
        if key != "type":
            function["parameters" if key == "input_schema" else key] = value
    return {"type": "function", "function": function}


def with_parsed_arguments(message: ChatMessage) -> ChatMessage:
    """The message with its calls' arguments as objects. OpenAI files hold JSON text, which a template would quote."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        function = dict(call["function"])
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            function["arguments"] = json.loads(function["arguments"] or "{}")
        calls.append({**call, "function": function})
    return {**message, "tool_calls": calls}


def calling(*calls: tuple[str, JsonValue], content: str = "") -> ChatMessage:
    """For probes: an answer that calls each name with its arguments."""
    tool_calls = [
        {"id": _probe_call_id(number), "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {**say("assistant", content), "tool_calls": tool_calls}


def tool_result(content: str, *, call: int = 0, name: str = "f") -> ChatMessage:
    """For probes: a tool's reply to the call with this number in an answer from `calling`."""
    return {**say("tool", content), "tool_call_id": _probe_call_id(call), "name": name}


def probe_tools(*names: str) -> Tools:
    """For probes: tools with these names, each of which takes one string, "key"."""
    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "Any"}}}
    return [
        {"type": "function", "function": {"name": name, "description": "Any", "parameters": schema}} for name in names
    ]


def _probe_call_id(number: int) -> str:
    return f"NbtCall{number}x"  # Mistral's templates want ids of nine characters.


def _function_of(tool: object) -> Mapping[str, JsonValue] | None:
    """The "function" of a schema in OpenAI's form, or None if the schema has another form."""
    function = tool.get("function") if isinstance(tool, Mapping) else None
    return function if isinstance(function, Mapping) else None


def _with_description(tool: JsonValue) -> JsonValue:
    """The schema with an empty description and empty parameters, where it has none."""
    function = _function_of(tool)
    if function is None:
        return tool
    completed = dict(function)
    completed.setdefault("description", "")
    completed.setdefault("parameters", {"type": "object", "properties": {}})
    return {**tool, "function": completed}


def _with_json_schema(tool: JsonValue) -> JsonValue:
    """Write xLAM's parameters, ``{"port": {"type": "str, optional"}}``, as the JSON Schema that some templates need."""
    function = _function_of(tool) or {}
    parameters = function.get("parameters")
    if not (isinstance(parameters, Mapping) and parameters and all(map(_names_a_type, parameters.values()))):
        return tool
    properties = {}
    required = []
    for name, parameter in parameters.items():
        declared_type = parameter["type"].lower()
        python_type = re.split(r"\W", declared_type)[0]
        properties[name] = {**parameter, "type": _SCHEMA_TYPES.get(python_type, "string")}
        if "optional" not in declared_type:
            required.append(name)
    schema = {"type": "object", "properties": properties, "required": required}
    return {**tool, "function": {**function, "parameters": schema}}


def _names_a_type(parameter: object) -> bool:
    return isinstance(parameter, Mapping) and isinstance(parameter.get("type"), str)


# Roles that a template lacks


def _with_tools_as_text(messages: list[ChatMessage], tools: Tools) -> list[ChatMessage]:
    """The conversation with its tools in a system message, its calls as lines of JSON, and results as the user's."""
    as_text = [say("system", TOOLS_LEAD + to_json(tools))] if tools else []
    for message in messages:
        calls = [to_json(call["function"]) for call in message.get("tool_calls", [])]
        content = "\n".join(filter(None, [message["content"], *calls]))
        role = "user" if message["role"] == "tool" else message["role"]
        other_fields = {key: message[key] for key in ("weight", "train", "images", REASONING) if key in message}
        as_text.append(say(role, content) | other_fields)
    return _with_neighbours_merged(as_text)


def _with_system_as_user(messages: list[ChatMessage]) -> list[ChatMessage]:
    """The conversation with each system prompt as a part of the user's message beside it."""
    as_user = [{**message, "role": "user"} if message["role"] == "system" else message for message in messages]
    return _with_neighbours_merged(as_user)


def _with_neighbours_merged(messages: list[ChatMessage]) -> list[ChatMessage]:
    """The conversation with neighbouring user messages as one, and system messages likewise."""
    merged: list[ChatMessage] = []
    for message in messages:
        if merged and merged[-1]["role"] == message["role"] and message["role"] in ("system", "user"):
            merged[-1] = _merged(merged[-1], message)
        else:
            merged.append(message)
    return merged


def _merged(first: ChatMessage, second: ChatMessage) -> ChatMessage:
    images = [*first.get("images", ()), *second.get("images", ())]
    if not images:
        return {**second, "content": f"{first['content']}\n\n{second['content']}"}
    texts = [one["content"] if "images" in one else one["content"].replace(IMAGE_MARK, "") for one in (first, second)]
    return {**second, "content": "\n\n".join(texts), "images": images}


# A template's source


def _fixed_date_literal(clock_call: re.Match[str]) -> str:
    """The Jinja string that takes the place of a call of `strftime_now`."""
    quote, date_format = clock_call.groups()
    return f"({quote}{_FIXED_DATE.strftime(date_format)}{quote})"


def _reasoning_tags_in(source: str) -> tuple[str, str]:
    for opening, closing in _OTHER_REASONING_TAGS:
        if closing.strip() in source:
            return opening, closing
    return THINK, THINK_END
