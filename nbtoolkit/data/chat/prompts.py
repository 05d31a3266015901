"""GRPO's examples: prompts for the model to answer by itself, with the columns that reward functions get."""

from __future__ import annotations

import functools
import hashlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import message_of
from nbtoolkit.data.chat.answers import final_form
from nbtoolkit.data.chat.chat_format import ChatFormat
from nbtoolkit.data.chat.template import Tools
from nbtoolkit.data.chat.tokenized import Row
from nbtoolkit.data.messages import ChatMessage, has_content
from nbtoolkit.data.rows import Data

EXPECTED = "expected"
"""The column in which reward functions get the text of a row's own answer."""
# How the data's warnings about unused columns begin. They do not hold here, since rewards get every column.
_ABOUT_UNUSED_COLUMNS = ("Not trained on", "SFT trains on")

_Fields = dict[str, Any]
"""A row of a Data, or the values of some columns."""


@dataclass(frozen=True)
class Prompt:
    """A row without its last answer."""

    row: int
    """Its index in the data."""
    messages: list[ChatMessage]
    tools: Tools
    tokens: list[int]
    limit: int
    """The most tokens of an answer."""
    columns: _Fields
    """What reward functions get with each answer."""

    def with_answer(self, answer: list[int]) -> Row:
        """The Row that trains on these tokens after the prompt."""
        input_ids = np.array(self.tokens + answer)
        return Row(input_ids, np.arange(len(input_ids)) >= len(self.tokens))


class Prompts:
    """The prompts of the rows that have one, and room for an answer.

    Args:
        answer_tokens: The most tokens of an answer.
        most_tokens: The most tokens of a prompt and its answer together, if there is a limit.

    Attributes:
        limits: The most tokens of each prompt's answer.
        lengths: The tokens of each prompt with an answer of that length.
        source_rows: For each prompt, the index of its row in the data.
        columns: The names of all columns that reward functions get.
        trained_counts: 1 for each prompt, which stands for its answer until the model has written that.
        report: None. Only SFT's examples have a report on their tokens.
    """

    report = None

    def __init__(self, data: Data, chat: ChatFormat, *, answer_tokens: int, most_tokens: int | None) -> None:
        self.prompts, warning = _encode_prompts(data, chat, answer_tokens, most_tokens)
        if not self.prompts:
            raise ToolkitError(f"GRPO finds no prompt to answer in {data.origin.name}. " + warning)
        self._warnings = [text for text in data.origin.warnings() if not text.startswith(_ABOUT_UNUSED_COLUMNS)]
        if warning:
            self._warnings.append(warning)

        all_columns: _Fields = {}
        for prompt in self.prompts:
            all_columns |= prompt.columns
        self.columns = list(all_columns)
        self._template_columns = _template_columns(data)

        self.limits = np.array([prompt.limit for prompt in self.prompts])
        self.lengths = self.limits + [len(prompt.tokens) for prompt in self.prompts]
        self.trained_counts = np.ones(len(self.prompts), int)
        self.source_rows = np.array([prompt.row for prompt in self.prompts])
        self.highest_id = max(max(prompt.tokens) for prompt in self.prompts)
        self.max_length = int(self.lengths.max())
        self.max_length_reason = f"The longest prompt, with an answer of up to {self.limits.max():,} tokens."

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, index: int) -> Row:
        """The prompt, with one token in place of an answer."""
        return self.prompts[index].with_answer([0])

    def warnings(self) -> list[str]:
        return list(self._warnings)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the prompts and their columns.

        Columns that the user's `prompt=` or `response=` template took are left out: the tokens or `expected` have them.
        """
        content = []
        for prompt in self.prompts:
            columns = {name: value for name, value in prompt.columns.items() if name not in self._template_columns}
            content.append((prompt.tokens, prompt.limit, columns))
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def reward_columns(data: Data) -> list[_Fields]:
    """For each row, the columns that a reward function gets, each with the type that it has in the source.

    `expected` is always the text of the row's answer, so that it compares with what the model wrote.
    """
    columns_by_row = []
    # `extras` are the columns that the row did not use. `source_cells` are those that it did, with their own types.
    for row, extras, source_cells in zip(data, data.extras, data.source_cells, strict=True):
        prompt, answer = _prompt_and_answer(row)
        answer_text = final_form(answer).scored if answer else None
        columns: _Fields = {}
        if prompt and data.origin.prompt_column is not None:
            columns[data.origin.prompt_column] = prompt[-1]["content"]
        if answer and data.origin.answer_column is not None:
            columns[data.origin.answer_column] = answer_text
        columns.update(source_cells)
        if answer:
            columns[EXPECTED] = answer_text
        columns.pop("prompt", None)  # Reward functions get the prompt itself under that name.
        columns_by_row.append(columns | extras)
    return columns_by_row


def _encode_prompts(
    data: Data, chat: ChatFormat, answer_tokens: int, most_tokens: int | None
) -> tuple[list[Prompt], str]:
    """The prompts of the data, and a warning about the rows that are left out, which is empty if none is."""
    prompts = []
    left_out = []
    cause = "it is plain text, or has no prompt."
    for index, (row, columns) in enumerate(zip(data, reward_columns(data), strict=True)):
        messages, _ = _prompt_and_answer(row)
        tools = row.get("tools")
        tokens = []
        if any(map(has_content, messages)):
            try:
                tokens = chat.encode_prompt(messages, tools=tools)
            except ToolkitError as error:
                cause = _with_one_full_stop(message_of(error))
        limit = min(answer_tokens, most_tokens - len(tokens)) if most_tokens else answer_tokens
        if limit <= 0:
            cause = f"it leaves no room for an answer in {most_tokens:,} tokens."
        if tokens and limit > 0:
            prompts.append(Prompt(index, messages, tools, tokens, limit, columns))
        else:
            left_out.append(index)
    if not left_out:
        return prompts, ""
    return prompts, "Left out: " + data.places.some_rows(left_out) + ". One cause: " + cause


def _with_one_full_stop(message: str) -> str:
    if message.endswith(".."):
        return message.rstrip(".") + "."
    return message if message.endswith(".") else message + "."


def _prompt_and_answer(row: _Fields) -> tuple[list[ChatMessage], ChatMessage | None]:
    """A row's messages before its last answer, and that answer unless it is missing or empty."""
    messages = row.get("messages", [])
    if not messages or messages[-1]["role"] != "assistant":
        return messages, None
    *prompt, answer = messages
    return prompt, answer if has_content(answer) else None


def _template_columns(data: Data) -> set[str]:
    """The source's columns that a template put into the prompt or the answer."""
    names: set[str] = set()
    for source_cells in data.source_cells:
        names.update(source_cells)
    return names - {data.origin.prompt_column, data.origin.answer_column, EXPECTED}
