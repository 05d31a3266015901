"""Building a row, ``{"messages": [...]}`` or ``{"text": ...}``, from a record whose layout is known."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from nbtoolkit.common.messages import if_typed, setting
from nbtoolkit.data import columns as names
from nbtoolkit.data.columns import Template, UnusedFields, media_type, normalize_name, quoted
from nbtoolkit.data.images import ImageFile, place_images
from nbtoolkit.data.layouts import cells
from nbtoolkit.data.layouts.fields import Layout, LayoutOptions, no_prompt_cause
from nbtoolkit.data.layouts.image_columns import says_where_from
from nbtoolkit.data.layouts.joining import join_prompt_and_answer, shared_length
from nbtoolkit.data.messages import (
    ChatMessage,
    add_reasoning,
    holds_conversation,
    image_sources,
    is_answer,
    is_conversation,
    is_message,
    parse_boolean,
    parse_turns,
    role_of,
    say,
    with_calls_joined,
)
from nbtoolkit.data.records import BadRecord, CellValue, Fields, Reading, as_text, is_filled, without_nulls

# A column named "reasoning" may say how hard the model was told to think, in place of what it thought.
_REASONING_EFFORTS = ("on", "off", "true", "false", "none", "low", "medium", "high")
_MEDIA_PLACEHOLDER = re.compile(r"<(image|video|audio)>\n?")
_TEXTS_IN_CHAT_FORMAT = (
    "Texts are written in a model's chat format. As plain text they teach the model to spell the markers. "
    + setting("parse_chat=True", verb="Pass")
    + " to read them as conversations."
)
_PROMPTS_IN_CHAT_FORMAT = (
    "Prompts are written in a model's chat format. " + setting("parse_chat=True") + " reads them as such."
)


class BuiltRow(NamedTuple):
    """What is made of one flat record."""

    row: dict[str, CellValue]
    """What is trained on."""
    extras: dict[str, CellValue]
    """The rest of the record, with the rejected answer as messages."""
    source_cells: dict[str, CellValue]
    """The cells of the prompt and the answer that the row's text does not give back. Reward functions get them.

    Those are numbers, lists and objects, and the columns of a template.
    """


class RowBuilder:
    """Builds the row of one record. It marks each column as it uses it, and the others go into the extras."""

    def __init__(
        self, record: Fields, layout: Layout, options: LayoutOptions, reading: Reading, unused: UnusedFields
    ) -> None:
        self._record = record
        self._layout = layout
        self._options = options
        self._reading = reading
        self._unused = unused
        self._used_columns: set[str | None] = set()
        self._extras: dict[str, CellValue] = {}
        self._prompt: list[ChatMessage] = []  # What stands before the answer, if the answer has a column of its own.

    def build(self) -> BuiltRow:
        """Build the row. Raises `BadRecord` if the cells do not hold what the layout expects."""
        layout = self._layout
        content: list[ChatMessage] | str
        if layout.conversation:
            content = self._read_conversation(layout.conversation)
        elif layout.prompt:
            content = self._read_prompt_and_answer(layout.prompt)
        else:
            content = self._read_text()
        row = {"text": content} if isinstance(content, str) else self._conversation_row(content)
        source_cells = self._source_cells() if layout.prompt else {}
        if len(self._record) > len(self._used_columns):
            self._keep_unused_columns(row)
        return BuiltRow(row, self._extras, source_cells)

    # Cells

    def _peek(self, column: str | None) -> CellValue:
        """A column's cell, or None if the record lacks it. The column is not marked as used."""
        return self._record.get(column or "")

    def _use(self, column: str | None) -> CellValue:
        """Like `_peek`, and mark the column as used."""
        if column in self._record:
            self._used_columns.add(column)
        return self._record.get(column or "")

    def _use_template(self, template: Template) -> str:
        """Fill a template, and mark its columns as used."""
        self._used_columns.update(column for column in template.columns if column in self._record)
        return template.fill(self._record)

    def _parse_messages(self, cell: object) -> list[ChatMessage]:
        turns = without_nulls(cell) if self._reading.has_filled_in_nulls else cell
        return parse_turns(turns, self._unused, self._reading.folder)

    # The messages or the text, for each form of layout

    def _read_conversation(self, column: str) -> list[ChatMessage]:
        """The messages of a conversation, with the chosen answer if it has one and ends without its own."""
        cell = self._use(column)
        messages = self._read_whole_side(column) if self._layout.has_prompt_in_sides else self._parse_messages(cell)
        chosen = self._layout.response
        if not chosen or not is_filled(self._peek(str(chosen))):
            return messages
        if messages[-1]["role"] != "assistant":
            return self._with_answer(messages, chosen, is_chat=True)
        if as_text(self._peek(str(chosen))) == as_text(cell):  # The chosen side is a copy of the conversation.
            self._use(str(chosen))
        return messages

    def _read_whole_side(self, column: str) -> list[ChatMessage]:
        """One side of a preference pair that has no column of prompts."""
        cell = self._use(column)
        if cells.lacks_prompt(cell):
            raise BadRecord(no_prompt_cause(column, list(self._record)))
        if isinstance(cell, str) and not holds_conversation(cell):
            return cells.read_transcript(cell)
        return self._parse_messages(cell)

    def _read_text(self) -> list[ChatMessage] | str:
        """The plain text of a record, or its messages if the column turns out to hold a conversation."""
        template = self._layout.response
        if template and template.column and holds_conversation(self._peek(template.column)):
            return self._parse_messages(self._use(template.column))
        text = self._use_template(template) if template else ""
        if self._options.parse_chat and text.strip():
            return cells.read_transcript(text)
        if cells.has_turn_markers(text):
            self._reading.note(_TEXTS_IN_CHAT_FORMAT)
        return text

    def _read_prompt_and_answer(self, prompt: Template) -> list[ChatMessage]:
        """The earlier turns, the prompt, and the answer if the layout has one."""
        history = self._read_history()
        prompt_messages, is_chat = self._read_prompt(prompt)
        messages = history + prompt_messages
        response = self._layout.response
        return self._with_answer(messages, response, is_chat=is_chat) if response else messages

    def _read_history(self) -> list[ChatMessage]:
        column = self._layout.history
        cell = self._peek(column)
        turns = cells.earlier_turns(cell)
        if turns is not None:
            self._use(column)
        elif cells.may_be_structure(cell) and not self._options.prompt and self._options.response != "":
            raise BadRecord(f"{column!r} must be a list of [prompt, answer] pairs, or of messages")
        return self._parse_messages(turns) if turns else []

    def _read_prompt(self, prompt: Template) -> tuple[list[ChatMessage], bool]:
        """The prompt's messages, and whether the record has it as a conversation and not as one user's text."""
        column = prompt.column
        if column and holds_conversation(self._peek(column)):
            return self._parse_messages(self._use(column)), True
        context = [as_text(self._use(name)) for name in self._layout.context]
        paragraphs = [self._use_template(prompt), *filter(str.strip, context)]
        text = "\n\n".join(filter(None, paragraphs))
        if cells.has_turn_markers(text):
            if self._options.parse_chat:
                return [message for message in cells.read_transcript(text) if message["content"]], True
            self._reading.note(_PROMPTS_IN_CHAT_FORMAT)
        return [say("user", text)], False

    def _with_answer(self, prompt: list[ChatMessage], response: Template, *, is_chat: bool) -> list[ChatMessage]:
        """The prompt followed by its answer. Answers inside a prompt that is a conversation are context, as in trl."""
        self._prompt = prompt
        messages, prompt_length = join_prompt_and_answer(prompt, self._read_answer(response, is_chat=is_chat))
        if is_chat:
            _exclude_from_loss(messages[:prompt_length])
        return messages

    def _read_answer(self, response: Template, *, is_chat: bool) -> list[ChatMessage]:
        """The messages of an answer, which may be written as messages, as tool calls or as text.

        `is_chat` says whether the prompt is a conversation. After a plain prompt, an answer in JSON text stays text.
        """
        cell = self._use(response.column) if response.column else None
        if is_chat and isinstance(cell, str) and cell.lstrip().startswith("{") and '"' in cell:
            cell = cells.message_or_text(cell)
        if isinstance(cell, Mapping) and is_message(cell) and role_of(cell) in ("assistant", "function_call"):
            return self._parse_messages([cell])
        has_messages = holds_conversation(cell) if is_chat else is_conversation(cell)
        if has_messages:
            return self._parse_messages(cell)
        calls = cells.calls_in(cell) if self._layout.tools else None
        if calls is not None and self._read_tools():
            return self._parse_messages([say("assistant", "") | {"tool_calls": calls}])
        return [say("assistant", self._read_answer_text(response, cell))]

    def _read_answer_text(self, response: Template, cell: CellValue) -> str:
        """The text of an answer that is neither messages nor calls. `cell` is None for a template."""
        is_unanswerable = isinstance(cell, list) and not cell and "is_impossible" in self._record  # As in SQuAD 2.
        spans = [] if is_unanswerable else cells.answer_spans(cell)
        if spans is not None:
            self._extras[str(response)] = cell
            self._reading.note(f"The first text in {str(response)!r} is trained as the answer.")
            return as_text(spans[0]) if spans else ""
        if cells.is_list_of_texts(cell) and isinstance(self._peek(self._layout.label), list):
            return "\n".join(cell)  # trl's stepwise form.
        if not self._options.response and not isinstance(cell, str | bytes) and cells.may_be_structure(cell):
            self._reading.note(f"Answers in {str(response)!r} are lists or objects, and are trained as JSON text.")
        text = self._use_template(response)
        if not response.column and not any(as_text(self._peek(column)).strip() for column in response.columns):
            return ""  # All of a template's cells are empty, and its fixed words alone are not an answer.
        return text

    # What other columns add to a conversation

    def _conversation_row(self, messages: list[ChatMessage]) -> dict[str, CellValue]:
        """The row of these messages, with the record's reasoning, label, system prompt and tools."""
        if any(message["role"] == "pretraining" for message in messages):
            return self._pretraining_row(messages)
        self._add_reasoning(messages[-1])
        shared_messages = self._set_rejected_aside(messages)
        is_labelled_bad = self._apply_label(messages)
        # SFT trains on the answers before a pair's two sides too, but they belong to neither.
        if shared_answers := sum(map(is_answer, shared_messages)):
            self._extras["shared_answers"] = shared_answers
        if "unmask" in self._record and "unmask" not in self._options.ignore:
            self._apply_unmask(messages)
        self._add_system(messages)
        self._add_images(messages)

        row: dict[str, CellValue] = {"messages": with_calls_joined(messages)}
        if tools := self._read_tools():
            row["tools"] = without_nulls(tools) if self._reading.has_filled_in_nulls else tools
            cells.drop_foreign_nulls(row)
        if is_labelled_bad:
            row["label"] = False
        return row

    def _pretraining_row(self, messages: list[ChatMessage]) -> dict[str, CellValue]:
        """InstructLab's "pretraining" messages, as plain text."""
        if any(message["role"] not in ("system", "pretraining") for message in messages):
            raise BadRecord("a 'pretraining' message cannot share a conversation with user or assistant messages")
        if any(message["role"] == "system" for message in messages):
            self._unused.add("message", "role: system", is_harmless=True)
        return {"text": "\n\n".join(message["content"] for message in messages if message["role"] != "system")}

    def _add_reasoning(self, last_message: ChatMessage) -> None:
        """Give the closing answer the text of the reasoning column."""
        column = self._layout.reasoning
        cell = self._peek(column)
        text = "\n".join(cell) if cells.is_list_of_texts(cell) else cell
        is_reasoning = isinstance(text, str) and text.strip().lower() not in ("", *_REASONING_EFFORTS)
        if not is_reasoning or last_message["role"] != "assistant":
            return
        self._use(column)
        add_reasoning(last_message, text)
        if "weight" in last_message:
            # Rows are compared as text, so the keys keep the order in which they are read back.
            last_message["weight"] = last_message.pop("weight")
        self._reading.note(_reasoning_note(column))

    def _apply_label(self, messages: list[ChatMessage]) -> bool:
        """Apply KTO's label, which judges the last answer, and return whether it calls that answer bad.

        A number under "label" is more often a class, so it is not read.
        """
        column = self._layout.label
        if not column:
            return False
        cell = self._peek(column)
        labels = cell if isinstance(cell, list) else [cell]
        verdicts = list(map(parse_boolean, labels))
        if not verdicts or None in verdicts:
            return False
        has_numbers = any(as_text(label).strip().lower() not in ("true", "false") for label in labels)
        if has_numbers and normalize_name(column) != "kto_tag":
            return False
        self._use(column)
        is_good = all(verdicts)
        self._extras["label"] = is_good
        _exclude_from_loss(messages[:-1] if is_good else messages)
        return not is_good

    def _apply_unmask(self, messages: list[ChatMessage]) -> None:
        """Train on all but the system prompt if the record's "unmask" is true, as InstructLab does."""
        if parse_boolean(self._use("unmask")):
            for message in messages:
                if message["role"] not in ("system", "assistant"):
                    message["train"] = True

    def _add_system(self, messages: list[ChatMessage]) -> None:
        """Put the system prompt first. The user's replaces a conversation's own, and a guessed column's does not."""
        template = self._layout.system
        if self._layout.replaces_system and messages[0]["role"] == "system":
            del messages[0]
        if not template:
            return
        if written := cells.system_messages(self._peek(template.column)):
            system = "\n\n".join(message["content"] for message in self._parse_messages(written))
        else:
            system = template.fill(self._record)
        has_system = messages and messages[0]["role"] == "system"
        if system.strip() and not has_system:
            messages.insert(0, say("system", system))
        if messages and messages[0]["content"] == system:  # Otherwise its columns are reported as unused.
            self._use_template(template)

    def _add_images(self, messages: list[ChatMessage]) -> None:
        """Put the images of the record's columns into the messages. In rows without any, "<image>" is only text."""
        columns = list(self._layout.images)
        if not (self._options.image or self._unused.ignores_images):
            # A file's first records may not have shown all its columns.
            others = [name for name in self._record if name not in self._used_columns and name not in columns]
            columns += [
                name for name in others if media_type(name) == "image" and not (columns and says_where_from(name))
            ]
        filled = [column for column in columns if image_sources(self._peek(column))]
        sources = [source for column in filled for source in image_sources(self._use(column))]
        images = [ImageFile.of(source, self._reading.folder) for source in sources]
        if self._reading.keeps_empty_rows and not images and self._layout.prompt and not self._layout.prompt.columns:
            return  # The row is empty, whatever marks the words of the prompt have.
        if images or self._options.images or any("images" in message for message in messages):
            place_images(messages, images, turn=-1 if self._layout.history else 0)

    def _read_tools(self) -> list[CellValue]:
        column = self._layout.tools
        tools = cells.tools_in(self._peek(column), column) if column else None
        if tools is None:
            return []
        self._use(column)
        return tools

    # Preference pairs

    def _set_rejected_aside(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        """Put the rejected answer into the extras, and return the messages before it, which both sides share."""
        column = self._layout.rejected
        rejected = self._read_rejected(column, messages) if column else []
        if not column or not rejected:
            return []
        if rejected[0]["role"] == "assistant":
            start = self._start_of_chosen(messages, rejected)
        else:  # It repeats the prompt, which is all that the two sides share.
            rejected, _ = join_prompt_and_answer(self._prompt, rejected)
            if messages[0]["role"] == "system" and rejected[0]["role"] != "system":
                rejected.insert(0, messages[0])
            start = shared_length(messages, rejected)
            rejected = rejected[start:]
            if self._layout.has_chosen_column:
                _exclude_from_loss(messages[:start])
        self._extras["rejected"] = rejected
        self._unused.add("record", column, is_harmless=True)
        return messages[:start]

    def _read_rejected(self, column: str, messages: list[ChatMessage]) -> list[ChatMessage]:
        """The rejected side as the record has it, with or without the prompt. Empty if the record is no pair."""
        layout = self._layout
        cell = self._peek(column)
        if not is_filled(cell):
            return []
        if layout.conversation and layout.response and str(layout.response) not in self._used_columns:
            return []  # The conversation has an answer of its own, which may be neither side.
        if layout.has_prompt_in_sides and isinstance(cell, str) and cells.is_transcript(cell):
            return self._read_whole_side(column)
        if layout.has_chosen_column:
            return self._read_answer(Template.of_column(column), is_chat=True)
        return self._read_lone_rejected(column, messages)

    def _read_lone_rejected(self, column: str, messages: list[ChatMessage]) -> list[ChatMessage]:
        """The rejected side of a row whose own answer is the chosen one, as in ms-swift. Empty if it is no answer."""
        cell = self._peek(column)
        is_text = isinstance(cell, str) and cell.strip().lower() not in ("true", "false")
        is_turn = is_message(cell) or is_conversation(cell) or bool(cells.calls_in(cell))
        if messages[-1]["role"] == "assistant" and (is_text or is_turn):
            with contextlib.suppress(BadRecord):  # The row is whole without it, and it is then named as unused.
                return self._read_answer(Template.of_column(column), is_chat=True)
        self._used_columns.discard(column)
        return []

    def _start_of_chosen(self, messages: list[ChatMessage], rejected: list[ChatMessage]) -> int:
        """Where the chosen side begins: the part of `messages` that `rejected` would replace."""
        prompt_length = len(self._prompt)
        if 0 < prompt_length < len(messages) and messages[prompt_length - 1] is self._prompt[-1]:
            return prompt_length
        # Calls stand in for all that followed the user's last message. A text stands in for the last answer.
        roles_before = ("user",) if "tool_calls" in rejected[0] else ("user", "tool")
        return max((index + 1 for index, message in enumerate(messages) if message["role"] in roles_before), default=0)

    # What is not trained on

    def _source_cells(self) -> dict[str, CellValue]:
        source_cells = {}
        for template in filter(None, (self._layout.prompt, self._layout.response)):
            for column in template.columns:
                cell = self._record.get(column)
                if column not in self._extras and (cells.is_typed(cell) or not template.column):
                    source_cells[column] = cell
        return source_cells

    def _keep_unused_columns(self, row: Fields) -> None:
        """Put the columns that the row has not used into the extras, and report the filled ones."""
        for column, cell in self._record.items():
            if column in self._used_columns or cell is None:
                continue
            if column == names.EXTRAS and isinstance(cell, Mapping):  # As `Data.save` writes them.
                self._extras |= cell
                continue
            self._extras[column] = cell
            if isinstance(cell, bytes) or is_filled(cell):
                self._report_unused(column, row)

    def _report_unused(self, column: str, row: Fields) -> None:
        media = media_type(column)
        if media == "image" and (self._layout.images or not image_sources(self._peek(column))):
            self._unused.add("record", column, is_harmless=True)
        elif media:
            self._unused.drop_media(media, column, f"the record has {column!r}", name_to_ignore=column)
            for message in row.get("messages", ()):
                message["content"] = _MEDIA_PLACEHOLDER.sub("", message["content"])
        elif self._is_omitted_context(column):
            self._reading.note(_omitted_context_note(str(self._layout.prompt), column))
            self._unused.add("record", column, is_harmless=True)
        else:
            self._unused.add("record", column, is_harmless=self._is_left_out_on_purpose(column))

    def _is_omitted_context(self, column: str) -> bool:
        """Whether a column such as "input" would be part of the prompt, had the user not named the prompt's column."""
        prompt = self._layout.prompt
        if not (self._options.prompt and prompt and prompt.column):
            return False
        name = normalize_name(column)
        return name in names.CONTEXTS and name not in self._options.ignore

    def _is_left_out_on_purpose(self, column: str) -> bool:
        """Whether the user surely does not mean a column to be trained on, so that it needs no warning."""
        layout = self._layout
        if layout.prompt is not None and layout.response is None:
            return True  # Beside prompts alone, the other columns are for reward functions.
        if self._options.prompt is None or not self._options.response:
            return False
        # Whoever names both columns has chosen against the others, but may not know what these four mean.
        system = layout.system.column if layout.system and not layout.replaces_system else None
        is_reasoning = names.REASONING.fullmatch(normalize_name(column))
        return not is_reasoning and column not in (layout.label, layout.history, system)


def _exclude_from_loss(messages: list[ChatMessage]) -> None:
    """Mark the answers among these messages as context, which is not trained on."""
    for message in messages:
        if message["role"] == "assistant":
            message["weight"] = 0


# Every record of a file gives these two warnings again, so they are cached.


@functools.lru_cache(maxsize=64)
def _reasoning_note(column: str) -> str:
    ignoring = setting(f"ignore=[{quoted(column)}]")
    return f"The column {column!r} is trained as reasoning before the answer; " + ignoring + " leaves it out."


@functools.lru_cache(maxsize=64)
def _omitted_context_note(prompt_column: str, column: str) -> str:
    template = quoted(f"{{{prompt_column}}}\n\n{{{column}}}")
    way_out = if_typed(
        "; " + setting(f"prompt={template}") + " includes it.",
        otherwise=". To include it, join the two columns in the file.",
    )
    return f"The column {column!r} is not part of the prompts" + way_out
