"""Chat messages: the one form that nbtoolkit uses, and how other formats are brought into it.

`parse_conversation` reads what OpenAI, Anthropic, Gemini, Bedrock, ShareGPT and ms-swift write. Their content may be a
list of parts (text, reasoning, tool calls, tool results, media), and each spells those parts in its own way.
"""

from __future__ import annotations

import ast
import contextlib
import json
import os
import re
from collections.abc import Iterable, Mapping

import numpy as np
from PIL import Image

from nbtoolkit.common.messages import setting
from nbtoolkit.data.columns import FieldOwner, UnusedFields, media_type
from nbtoolkit.data.images import IMAGE_MARK, ImageFile, looks_like_image, place_images, source_in
from nbtoolkit.data.records import BadRecord, CellValue, Fields, as_text, check_nesting, is_filled, shortened

ChatMessage = dict[str, CellValue]
"""A message as chat templates take it, with a "role" and a "content" that is text.

An assistant's may have "tool_calls", its reasoning under `REASONING`, and a "weight" of 0 if it is not trained on.
Any other may have "train": True, and a tool's may have a "name" and a "tool_call_id".
A user's or a tool's may have "images", as images.py describes.
"""

REASONING = "reasoning_content"
THINK = "<think>"
THINK_END = "</think>"
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
NAME_OTHER_COLUMNS = "for other columns, give " + setting("prompt=") + " and " + setting("response=")

_THE_CONVERSATION = "the conversation (" + NAME_OTHER_COLUMNS + ")"
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_REASONING_KEYS = (REASONING, "reasoning", "thinking")
_RESULT_KEYS = (*_CONTENT_KEYS, "response", "output", "result")
_CALL_ID_KEYS = ("tooluseid", "toolcallid")
# The keys with which a message says whether it is trained on.
_TRAINING_SWITCHES = ("weight", "train", "training", "loss", "loss_weight")
_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "tool_response", "ipython"], "tool"),
    **dict.fromkeys(["function_call", "tool_call"], "function_call"),
    **dict.fromkeys(["pretraining", "pretrain"], "pretraining"),
}

_CALL = "tool_call"
_RESULT = "tool_result"
# Without "_" and "-", since each comes as tool_use, tool-use and toolUse.
_TOOL_PART_TYPES = {
    **dict.fromkeys(["toolcall", "toolcalls", "tooluse", "functioncall"], _CALL),
    **dict.fromkeys(["toolresult", "toolresponse", "functionresponse", "functioncalloutput"], _RESULT),
}
# Bedrock's and Gemini's parts have no "type". They are an object under one of these keys.
_PART_WRAPPERS = {"image", "video", "audio", "document", "inlinedata", "filedata"}
_PART_WRAPPERS |= {"reasoningcontent", "guardcontent", "cachepoint", "json"}

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_OPENS_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")
# A string literal, in the group, or else two objects with no comma between them.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}\s++\{""")


# Messages in nbtoolkit's form


def say(role: str, content: str) -> ChatMessage:
    """A message that has only text."""
    return {"role": role, "content": content}


def prompt_end(messages: list[ChatMessage]) -> int:
    """How many messages come before the assistant's closing one, or all of them if there is none."""
    return len(messages) - 1 if messages and messages[-1]["role"] == "assistant" else len(messages)


def is_answer(message: ChatMessage) -> bool:
    """Whether a message is an answer that is trained on."""
    return message["role"] == "assistant" and "weight" not in message and has_content(message)


def has_content(message: ChatMessage) -> bool:
    """Whether a message has text or a tool call."""
    return bool(message["content"].strip()) or "tool_calls" in message


def split_reasoning(content: str) -> tuple[str, str]:
    """The reasoning that opens an answer, and the rest. The opening tag may have been left in the prompt."""
    block, closing_tag, rest = content.partition(THINK_END)
    if not closing_tag:
        return "", content
    block = block.lstrip()
    if THINK in block and not block.startswith(THINK):
        return "", content
    return block.removeprefix(THINK), rest


def reasoning_of(message: ChatMessage) -> str:
    """An answer's reasoning, from its field or from between its tags."""
    return str(message.get(REASONING) or split_reasoning(message["content"])[0]).strip()


def add_reasoning(message: ChatMessage, reasoning: str) -> None:
    """Put `reasoning` before any that the answer has. Some files hold the same twice, as a field and between tags."""
    if not reasoning.strip():
        return
    existing = reasoning_of(message)
    if reasoning.strip() == existing:
        return
    if THINK_END in reasoning:
        reasoning = "".join(split_reasoning(reasoning)).strip()
        if reasoning == existing:
            return
    message[REASONING] = f"{reasoning}\n\n{existing}" if existing else reasoning
    _, answer = split_reasoning(message["content"])
    if answer != message["content"]:
        message["content"] = answer.lstrip()


def with_calls_joined(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Join each tool call to the assistant's message just before it.

    ShareGPT and ms-swift write every call as a message of its own. A chat template would end the turn after each,
    and the model would learn to stop there.
    """
    turns: list[ChatMessage] = []
    for message in messages:
        is_call_after_answer = "tool_calls" in message and turns and turns[-1]["role"] == "assistant"
        if is_call_after_answer and turns[-1].get("weight") == message.get("weight"):
            turns[-1] = _as_one_turn(turns[-1], message)
        else:
            turns.append(message)
    return turns


def _as_one_turn(first: ChatMessage, second: ChatMessage) -> ChatMessage:
    texts = [split_reasoning(message["content"])[1].strip() for message in (first, second)]
    turn = say("assistant", "\n\n".join(filter(None, texts)))
    turn["tool_calls"] = [*first.get("tool_calls", ()), *second["tool_calls"]]
    distinct_reasoning = dict.fromkeys([reasoning_of(first), reasoning_of(second)])
    if reasoning := "\n\n".join(filter(None, distinct_reasoning)):
        turn[REASONING] = reasoning
    if "weight" in first:
        turn["weight"] = first["weight"]
    return turn


# Recognising messages of any format


def is_message(value: object) -> bool:
    """Whether a value is a message in any known format."""
    if not isinstance(value, Mapping):
        return False
    fields = {str(key).strip().lower(): cell for key, cell in value.items()}
    if fields.keys() in ({"role", "content"}, {"from", "value"}):
        return True
    # An e-mail also has "from" and "text", so the role must be a known one.
    has_role = any(str(fields[key]).strip().lower() in _ROLES for key in _ROLE_KEYS if key in fields)
    return has_role and not fields.keys().isdisjoint((*_CONTENT_KEYS, "tool_calls"))


def is_conversation(cell: CellValue) -> bool:
    """Whether a cell is a list that starts with a message."""
    return _is_list(cell) and len(cell) > 0 and is_message(cell[0])


def holds_conversation(cell: object) -> bool:
    """Whether a cell is a list of messages, or spells one as text, as a CSV file's cell must."""
    if not isinstance(cell, str):
        return is_conversation(cell)
    try:
        return _OPENS_LIST_OF_OBJECTS.match(cell) is not None and is_conversation(parse_structure(cell, "the cell"))
    except BadRecord:
        return False


def role_of(turn: Fields) -> str | None:
    """The role of a message in any format, under its usual name: "gpt" gives "assistant"."""
    written = as_text(_pop_first(fields_of(turn), _ROLE_KEYS))
    return _ROLES.get(written.strip().lower())


def are_parts(content: CellValue) -> bool:
    """Whether a message's content is a list of parts. Any other list is data, and is trained as JSON."""
    return _is_list(content) and all(map(_is_part, content))


def fields_of(item: Fields) -> dict[str, CellValue]:
    """An object's fields under lower-case names, without the None that Arrow adds for other objects' fields."""
    return {str(key).strip().lower(): value for key, value in item.items() if value is not None}


def parse_boolean(value: object) -> bool | None:
    """A yes or no as JSON, a table or a number spells it. None for anything else."""
    return _BOOLEANS.get(as_text(value).strip().lower())


# Reading messages of any format


def parse_structure(value: CellValue, what: str) -> CellValue:
    """A list or object, also from text that spells it as JSON or as pandas prints it. `what` names it in the error."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    for parse in (json.loads, _parse_printed):
        try:
            parsed = parse(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        check_nesting(parsed)
        return parsed
    raise BadRecord(what + f" must be JSON, but is the text {shortened(value)!r}")


def _parse_printed(text: str) -> CellValue:
    """Read a Python literal, after adding the commas that NumPy does not print between an array's items."""
    return ast.literal_eval(_STRING_OR_GAP.sub(lambda match: match[1] or "}, {", text))


def image_sources(cell: CellValue) -> list[object]:
    """The images in a cell, which holds one, a list of them, or such a list written as text."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and cell.rstrip().endswith("]"):
        with contextlib.suppress(BadRecord):
            cell = parse_structure(cell, "the cell")
    items = list(cell) if _is_list(cell) else [cell]
    return [item for item in items if is_filled(item)]


def parse_conversation(value: object, unused: UnusedFields | None = None) -> list[ChatMessage]:
    """Bring a list of messages of any format into nbtoolkit's form. `unused` is told of every key that is left over."""
    messages = parse_turns(value, unused, folder="")
    if any(None in message.get("images", ()) for message in messages):
        raise BadRecord('an image part has no image (write it as {"type": "image", "image": path or PIL image})')
    return messages


def parse_turns(value: object, unused: UnusedFields | None, folder: str) -> list[ChatMessage]:
    """`parse_conversation` for a file in `folder`. An image part that is bare is left for `place_images` to fill."""
    turns = parse_structure(value, _THE_CONVERSATION)
    if not isinstance(turns, list | tuple) or not turns:
        raise BadRecord(f"the conversation must be a list of messages, but is {shortened(as_text(turns)) or 'empty'}")
    messages: list[ChatMessage] = []
    for number, turn in enumerate(turns, 1):
        if not isinstance(turn, Mapping):
            raise BadRecord(f"message {number} must be an object with a role and content, not {shortened(repr(turn))}")
        # Most messages have the right form already, and take this fast path.
        if len(turn) == 2 and turn.get("role") in ("system", "user", "assistant") and type(turn.get("content")) is str:
            messages.append(say(turn["role"], turn["content"]))
        else:
            messages += _MessageParser(f"message {number}", unused or UnusedFields(), folder).parse(turn)
    return with_calls_joined(messages)


class _MessageParser:
    """Reads one message. It takes each key out as it is used, so that the unused ones remain to be counted."""

    def __init__(self, name: str, unused: UnusedFields, folder: str) -> None:
        """`name` is what errors call the message, such as "message 3"."""
        self._name = name
        self._unused = unused
        self._folder = folder
        self._messages: list[ChatMessage] = []
        # These two wait for the assistant's message that they belong to.
        self._calls: list[Fields] = []
        self._reasoning: list[str] = []

    def parse(self, turn: Fields) -> list[ChatMessage]:
        """The message in nbtoolkit's form. Tool results inside it become messages of their own."""
        fields = fields_of(turn)
        if fields.keys().isdisjoint(_ROLE_KEYS):
            fields = _tool_item_as_message(fields)
        role = self._pop_role(fields)
        content = _pop_first(fields, (*_CONTENT_KEYS, "refusal"))
        if role in ("assistant", "function_call"):
            self._read_answer(content, fields, text_holds_calls=role == "function_call")
        else:
            self._read_other_message(role, content, fields)
        self._read_training_switches(fields)
        self._count_unused(fields, "message")
        return self._messages

    def _pop_role(self, fields: dict[str, CellValue]) -> str:
        written = as_text(_pop_first(fields, _ROLE_KEYS))
        if role := _ROLES.get(written.strip().lower()):
            return role
        finding = f"the role {shortened(written)!r}" if written else "no role"
        raise BadRecord(f"{self._name} has {finding}; the roles are system, user, assistant and tool")

    def _read_answer(self, content: CellValue, fields: dict[str, CellValue], *, text_holds_calls: bool) -> None:
        """Add the assistant's message, with its reasoning and its tool calls."""
        text = self._read_answer_parts(content) if are_parts(content) else as_text(content)
        if text_holds_calls:
            text = self._read_calls_in_text(text)
        for key in ("tool_calls", "function_call"):
            self._read_calls(fields.pop(key, None))
        answer = self._finish_answer(text)
        for key in _REASONING_KEYS:
            add_reasoning(answer, as_text(fields.pop(key, None)))
        if answer != say("assistant", "") or not self._messages:
            self._messages.append(answer)

    def _read_answer_parts(self, parts: Iterable[CellValue]) -> str:
        """Read an answer's parts, and return the text after the last tool result among them."""
        text = ""
        for part in parts:
            count_before = len(self._messages)
            text += self._read_content([part])
            was_result = len(self._messages) > count_before
            if was_result and (text or self._calls or self._reasoning):
                # What came before a tool's result is a turn of its own.
                self._messages.insert(count_before, self._finish_answer(text))
                text = ""
        return text

    def _read_calls_in_text(self, text: str) -> str:
        """Read the text of a "function_call" message, and return the words that stand beside its calls."""
        reasoning, calls = split_reasoning(text)
        self._reasoning.append(reasoning.strip())
        if calls.lstrip().startswith(("{", "[")) or not _TAGGED_CALL.search(calls):
            self._read_calls(calls)
            return ""
        self._read_calls(_TAGGED_CALL.findall(calls))
        return _TAGGED_CALL.sub("", calls).strip()

    def _finish_answer(self, text: str) -> ChatMessage:
        """An assistant's message with the calls and the reasoning that were read since the last one."""
        answer = say("assistant", text)
        if self._calls:
            answer["tool_calls"] = self._calls
        add_reasoning(answer, "".join(self._reasoning))
        self._calls = []
        self._reasoning = []
        return answer

    def _read_other_message(self, role: str, content: CellValue, fields: dict[str, CellValue]) -> None:
        """Add a message that is not the assistant's."""
        message = self._read_with_images(role, content)
        if role in ("user", "tool") and not self._unused.ignores_images:
            self._read_images_beside(message, fields)
        if self._calls or self._reasoning:
            raise BadRecord(f"{self._name} has reasoning or a tool call, which only the assistant's messages can have")
        if not message["content"] and self._messages:
            return  # It held nothing but tool results.
        if role == "tool":
            for key in ("tool_call_id", "name"):
                if key in fields:
                    message[key] = as_text(fields.pop(key))
            if "tool_name" in fields:
                message["name"] = as_text(fields.pop("tool_name"))
        self._messages.append(message)

    def _read_with_images(self, role: str, content: CellValue) -> ChatMessage:
        """A message with this content, and with a mark and a record for each image among its parts."""
        if role not in ("user", "tool") or self._unused.ignores_images or not are_parts(content):
            return say(role, self._read_content(content))
        texts = [""]
        images = []
        for part in content:
            part_type, fields = ("", {}) if isinstance(part, str) else _type_and_fields(part)
            if media_type(part_type) != "image":
                texts[-1] += self._read_content([part])
                continue
            source = source_in(fields)
            images.append(None if source is None else ImageFile.of(source, self._folder).to_record())
            texts.append("")
        if not images:
            return say(role, texts[0])
        return say(role, IMAGE_MARK.join(text.replace(IMAGE_MARK, "") for text in texts)) | {"images": images}

    def _read_images_beside(self, message: ChatMessage, fields: dict[str, CellValue]) -> None:
        """Add the images under a message's own key, where Ollama and nbtoolkit itself have them."""
        keys = [key for key in fields if media_type(key) == "image"]
        images = [ImageFile.of(source, self._folder) for key in keys for source in image_sources(fields.pop(key))]
        if images:
            if marks := message["content"].count(IMAGE_MARK):
                message.setdefault("images", [None] * marks)
            place_images([message], images)

    def _read_training_switches(self, fields: dict[str, CellValue]) -> None:
        """Mark what is trained on. Answers are, unless they say no. Other messages are only if they say yes."""
        answers = [message for message in self._messages if message["role"] == "assistant"]
        for key in _TRAINING_SWITCHES:
            if key not in fields or parse_boolean(fields[key]) is None:
                continue
            is_on = parse_boolean(fields.pop(key))
            if not is_on:
                for answer in answers:
                    answer["weight"] = 0
            elif not answers and key != "weight":  # A weight of 1 is not an explicit yes.
                self._messages[-1]["train"] = True

    def _count_unused(self, fields: Fields, owner: FieldOwner) -> None:
        for key, value in fields.items():
            if not is_filled(value):
                continue
            if media := media_type(key):
                self._unused.drop_media(media, key, f"{self._name} has {key!r}", name_to_ignore=f"{media}s")
            else:
                self._unused.add(owner, key)

    def _read_content(self, content: CellValue) -> str:
        """The text of a message's content, which may be a list of parts."""
        if not are_parts(content):
            return as_text(content)
        return "".join([part if isinstance(part, str) else self._read_part(part) for part in content])

    def _read_part(self, part: Fields) -> str:
        """The part's text. Reasoning, calls and results give none, and are kept for their messages."""
        part_type, fields = _type_and_fields(part)
        if media := media_type(part_type):
            finding = f"{self._name} has a part of type {part_type!r}"
            self._unused.drop_media(media, f"{media}s", finding, name_to_ignore=f"{media}s")
            return ""
        text = ""
        if part_type == _CALL:
            calls = _pop_first(fields, ["value"] if "name" in fields else ["value", "content", "text"])
            if not is_filled(calls):  # The part is itself the call.
                self._calls.append(self._parse_call(fields))
                return ""
            self._read_calls(calls)
        elif part_type == _RESULT:
            fields = self._read_result(fields)
        else:
            text = self._read_text_or_reasoning(part_type, fields)
        self._count_unused(fields, "part")
        return text

    def _read_text_or_reasoning(self, part_type: str, fields: dict[str, CellValue]) -> str:
        words = _pop_first(fields, (*_CONTENT_KEYS, "refusal", *_REASONING_KEYS))
        if words is None:
            raise BadRecord(f"{self._name} has a part of type {part_type!r} without text, which cannot be trained on")
        if part_type in _REASONING_KEYS or parse_boolean(fields.pop("thought", None)):
            self._reasoning.append(self._read_content(words))
            return ""
        text = as_text(words)
        if not part_type.endswith("text") and part_type != "refusal":
            self._unused.add("part", f"type: {part_type}")
        return text

    def _read_result(self, fields: dict[str, CellValue]) -> dict[str, CellValue]:
        """Add a tool's message, and return the fields that it leaves over."""
        inner = fields.get("value")
        if isinstance(inner, Mapping) and not fields_of(inner).keys().isdisjoint(_RESULT_KEYS):
            del fields["value"]
            fields = fields | fields_of(inner)
        result = self._read_with_images("tool", _pop_first(fields, _RESULT_KEYS))
        if call_id := _pop_first(fields, ("tool_use_id", "tool_call_id", *_CALL_ID_KEYS)):
            result["tool_call_id"] = as_text(call_id)
        if name := _pop_first(fields, ("name", "toolname")):
            result["name"] = as_text(name)
        self._messages.append(result)
        return fields

    def _read_calls(self, value: CellValue) -> None:
        """Read one call or a list of them. The whole, and each call, may be written as JSON text."""
        if not is_filled(value):
            return
        what = f"{self._name}'s tool call"
        calls = parse_structure(value, what)
        if not isinstance(calls, list | tuple):
            calls = [calls] if calls else []
        for call in calls:
            self._calls.append(self._parse_call(parse_structure(call, what)))

    def _parse_call(self, call: object) -> Fields:
        """One tool call in OpenAI's form. Its name and arguments may be under "function", or beside its id."""
        outer = fields_of(call) if isinstance(call, Mapping) else {}
        function = fields_of(outer.pop("function")) if isinstance(outer.get("function"), Mapping) else outer
        name = _pop_first(function, ("name", "toolname"))
        if not name:
            raise BadRecord(f"{self._name} has a tool call without a function name")
        arguments = _pop_first(function, ARGUMENT_KEYS)
        call_id = _pop_first(outer, (*_CALL_ID_KEYS, "id"))
        left_over = outer | function
        left_over.pop("type", None)
        self._count_unused(left_over, "call")
        parsed = {"type": "function", "function": {"name": name, "arguments": {} if arguments is None else arguments}}
        return {"id": call_id} | parsed if call_id else parsed


def _tool_item_as_message(fields: dict[str, CellValue]) -> dict[str, CellValue]:
    """Give a role to a call or a result of OpenAI's Responses API, which lists them among the messages."""
    part_type = _TOOL_PART_TYPES.get(_squashed(fields.get("type")))
    if part_type is None:
        return fields
    part = {"toolcallid" if key == "call_id" else key: value for key, value in fields.items()}
    return {"role": "assistant" if part_type == _CALL else "tool", "content": [part]}


def _is_part(value: object) -> bool:
    if isinstance(value, str) or _is_bare_image(value):
        return True
    if not isinstance(value, Mapping):
        return False
    keys = {_squashed(key) for key in value}
    return not keys.isdisjoint(("type", "text", *_TOOL_PART_TYPES)) or _wrapper_key(fields_of(value)) is not None


def _is_bare_image(part: object) -> bool:
    """Whether a part is an image without a type: the image itself, or {"image": "a.png"} as Qwen's files have it."""
    if isinstance(part, Mapping):
        return fields_of(part).keys() == {"image"} and looks_like_image(fields_of(part)["image"])
    return isinstance(part, os.PathLike | Image.Image)


def _type_and_fields(part: Fields) -> tuple[str, dict[str, CellValue]]:
    """A part's type and its other fields. What a part holds under the name of its type is put under "value"."""
    if _is_bare_image(part):
        return "image", {"image": part}
    fields = fields_of(part)
    part_type = as_text(fields.pop("type", None))
    wrapper = None if part_type else _wrapper_key(fields)
    if wrapper:
        (inside,) = fields.values()
        return _unwrap_part(wrapper, inside)
    tool_key = next((key for key in fields if _squashed(key) in _TOOL_PART_TYPES), None)
    if tool_type := _TOOL_PART_TYPES.get(_squashed(part_type or tool_key)):
        if tool_key:
            fields["value"] = fields.pop(tool_key)
        return tool_type, fields
    if part_type == "function" and "function" in fields:
        return _CALL, fields
    return part_type or "text", fields


def _wrapper_key(fields: Fields) -> str | None:
    """The only key of a Bedrock or Gemini part. None for any other object."""
    if len(fields) != 1:
        return None
    ((key, value),) = fields.items()
    return _squashed(key) if _squashed(key) in _PART_WRAPPERS and isinstance(value, Mapping) else None


def _unwrap_part(wrapper: str, inside: Fields) -> tuple[str, dict[str, CellValue]]:
    """The type and the fields of a Bedrock or Gemini part."""
    fields = fields_of(inside)
    if wrapper in ("inlinedata", "filedata"):
        mime_type = as_text(_pop_first(fields, ("mimetype", "mime_type")))
        return mime_type.partition("/")[0] or wrapper, fields
    if wrapper == "json":
        return "text", {"text": inside}
    if wrapper == "cachepoint":
        return "text", {"text": ""}
    text = _pop_first(fields, ("reasoningtext", "text"))
    if isinstance(text, Mapping):
        part_type = "reasoning" if wrapper == "reasoningcontent" else "text"
        return part_type, fields | fields_of(text)
    return wrapper, fields


def _pop_first(fields: dict[str, CellValue], keys: Iterable[str]) -> CellValue:
    """Remove and return the value of the first of `keys` that `fields` has, or None."""
    for key in keys:
        if key in fields:
            return fields.pop(key)
    return None


def _is_list(value: object) -> bool:
    """Whether a value is a list, or the array that pandas makes of one."""
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _squashed(name: object) -> str:
    """A name in lower case, without "_" and "-"."""
    return str(name).lower().replace("_", "").replace("-", "")
