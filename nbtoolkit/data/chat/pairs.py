"""Preference pairs: one prompt with a chosen and a rejected answer.

`sides_of` finds the two conversations in each row of the data, and `Pairs` holds their tokens for DPO.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import joined, setting
from nbtoolkit.data import columns as names
from nbtoolkit.data.chat.row_kinds import RowKinds
from nbtoolkit.data.chat.tokenized import Row, Tokenized
from nbtoolkit.data.loading import load_data
from nbtoolkit.data.messages import ChatMessage, is_answer
from nbtoolkit.data.records import is_filled
from nbtoolkit.data.rows import Data

_Fields = dict[str, Any]
"""A row of a Data, or its extra columns."""


@dataclass(frozen=True)
class Sides:
    """Conversations that end in the one answer or the other. Number i of each comes from row `rows[i]` of the data."""

    chosen: Data
    rejected: Data
    rows: list[int]
    kinds: RowKinds
    """Those of both sides together."""


class Pairs:
    """The tokens of both sides. As in trl, all that follows the prompt is scored, to the end of the template's text.

    Attributes:
        source_rows: For each pair, the index of its row in the data.
        side_lengths: (pairs, 2): the tokens of the chosen and of the rejected side.
        lengths: The tokens of each pair.
        trained_counts: The targets of each chosen side.
    """

    report = None

    def __init__(self, data: Data, tokenize: Callable[[Data], Tokenized]) -> None:
        sides = sides_of(data)
        self._chosen = tokenize(sides.chosen)
        self._rejected = tokenize(sides.rejected)

        # A side has no example if it was refused or cut off, and several if the template rewrites its earlier turns.
        chosen_counts = np.bincount(self._chosen.source_rows, minlength=len(sides.rows))
        rejected_counts = np.bincount(self._rejected.source_rows, minlength=len(sides.rows))
        whole_pairs = np.flatnonzero((chosen_counts == 1) & (rejected_counts == 1))
        self._chosen_examples = np.searchsorted(self._chosen.source_rows, whole_pairs)
        self._rejected_examples = np.searchsorted(self._rejected.source_rows, whole_pairs)

        self.source_rows = np.array(sides.rows)[whole_pairs]
        chosen_lengths = self._chosen.lengths[self._chosen_examples]
        rejected_lengths = self._rejected.lengths[self._rejected_examples]
        self.side_lengths = np.stack([chosen_lengths, rejected_lengths], 1)
        self.lengths = chosen_lengths + rejected_lengths
        self.trained_counts = self._chosen.trained_counts[self._chosen_examples]
        longer = max(self._chosen, self._rejected, key=lambda side: side.max_length)
        self.max_length = longer.max_length
        self.max_length_reason = longer.max_length_reason
        self.highest_id = max(self._chosen.highest_id, self._rejected.highest_id)

        pair_warnings = self._warnings_about(sides, data)
        if not len(whole_pairs):
            raise ToolkitError(joined(" ", [f"No pair of {data.origin.name} is left to train on.", *pair_warnings]))
        self._warnings = [*data.origin.warnings(), *pair_warnings]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Row:
        """The chosen side of a pair."""
        return self.both(index)[0]

    def both(self, index: int) -> list[Row]:
        """The chosen side and the rejected one."""
        rows = [self._chosen[self._chosen_examples[index]], self._rejected[self._rejected_examples[index]]]
        prompt_length = min(int(np.argmax(row.trained)) for row in rows)
        return [replace(row, trained=np.arange(len(row.input_ids)) >= prompt_length) for row in rows]

    def warnings(self) -> list[str]:
        return list(self._warnings)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of both sides' fingerprints."""
        return hashlib.sha256((self._chosen.fingerprint + self._rejected.fingerprint).encode()).hexdigest()

    def _warnings_about(self, sides: Sides, data: Data) -> list[str]:
        """A sentence for each way in which rows are left out, cut or useless."""
        is_cut = _is_cut(self._chosen)[self._chosen_examples] | _is_cut(self._rejected)[self._rejected_examples]
        conversations = zip(sides.rows, sides.chosen, sides.rejected, strict=True)
        with_equal_answers = [index for index, chosen, rejected in conversations if chosen == rejected]
        limit = f"{self.max_length:,} tokens"
        not_whole = f"Left out, because the chat template does not take a side whole, or its prompt is over {limit}"
        findings = {
            "Left out, for lacking two answers to one prompt": np.setdiff1d(range(len(data)), sides.rows),
            not_whole: np.setdiff1d(sides.rows, self.source_rows),
            "Cut at " + setting("max_length") + f", {limit}": self.source_rows[is_cut],
            "Both answers are the same, which teaches nothing": with_equal_answers,
        }
        return [what + ": " + data.places.some_rows(rows) + "." for what, rows in findings.items() if len(rows)]


def has_pairs(data: Data) -> bool:
    """Whether any row has a column for a rejected answer."""
    return any(names.column_matching(names.REJECTED, list(extras)) for extras in data.extras)


def are_pairs(data: Data) -> bool:
    """Whether most rows have a chosen and a rejected answer."""
    return has_pairs(data) and 2 * sum(map(bool, map(pair_in, data, data.extras))) > len(data)


def sides_of(data: Data) -> Sides:
    """The chosen and the rejected conversation of every row that has both. The data keeps the result."""
    if data.sides is None:
        data.sides = _find_sides(data)
    return data.sides


def _find_sides(data: Data) -> Sides:
    rows = []
    chosen_rows = []
    rejected_rows = []
    for index, (row, extras) in enumerate(zip(data, data.extras, strict=True)):
        if pair := pair_in(row, extras):
            rows.append(index)
            chosen_rows.append(pair[0])
            rejected_rows.append(pair[1])
    if not rows:
        raise ToolkitError(
            f"DPO needs a chosen and a rejected answer to the same prompt, and no row of {data.origin.name} has "
            f"both (it has {data.origin.layout}). Give it the columns prompt, chosen and rejected, or "
            + setting("method='sft'", verb="set")
            + "."
        )
    chosen = load_data(chosen_rows)
    rejected = load_data(rejected_rows)
    chosen.origin = rejected.origin = replace(data.origin, notes=(), skipped=())
    return Sides(chosen, rejected, rows, RowKinds.of(itertools.chain(chosen, rejected)))


def pair_in(row: _Fields, extras: _Fields) -> tuple[_Fields, _Fields] | None:
    """A row's chosen conversation and its rejected one, if it has both.

    Usually the row's own messages are the chosen side, and the rejected answer is in its extras.
    """
    messages: list[ChatMessage] = row.get("messages", [])
    rejected_column = names.column_matching(names.REJECTED, list(extras))
    if not (messages and rejected_column and is_filled(extras[rejected_column])):
        return None
    rejected = extras[rejected_column]
    if chosen_column := names.column_matching(names.CHOSEN, list(extras)):
        return _pair_beside_third_answer(row, extras[chosen_column], rejected)

    answer_turns = [turn for turn, message in enumerate(messages) if is_answer(message)]
    chosen_turns = answer_turns[extras.get("shared_answers", 0) :]
    if not (chosen_turns and _begins_with_answer(rejected)):
        return None
    prompt_end = chosen_turns[0]
    # Answers that both sides share are part of the prompt, and are not scored.
    prompt = [message | {"weight": 0} if is_answer(message) else message for message in messages[:prompt_end]]
    return row | {"messages": prompt + messages[prompt_end:]}, row | {"messages": prompt + rejected}


def _pair_beside_third_answer(row: _Fields, chosen: object, rejected: object) -> tuple[_Fields, _Fields] | None:
    """The pair of a row whose own answer is a third one, for SFT. Both sides are then still as the file has them."""
    messages = row["messages"]
    prompt = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    record = {"prompt": prompt, "chosen": chosen, "rejected": rejected, "tools": row.get("tools")}
    if prompt and prompt[0]["role"] == "system":
        record["system"] = prompt[0]["content"]
    try:
        as_pair = load_data([record])
    except ToolkitError:
        return None
    return pair_in(row | as_pair[0], as_pair.extras[0]) if is_filled(chosen) else None


def _begins_with_answer(side: object) -> bool:
    """Whether a side is messages, of which the first is an answer.

    A cell that could not be read as messages is in the extras as it came, and may be anything.
    """
    first = side[0] if isinstance(side, list) else None
    if not isinstance(first, dict):
        return False
    return "role" in first and isinstance(first.get("content"), str) and is_answer(first)


def _is_cut(side: Tokenized) -> np.ndarray:
    """For each example, whether `max_length` cut it."""
    return side.uncut_lengths[side.sequences] > side.lengths
