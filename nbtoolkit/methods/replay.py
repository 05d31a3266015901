"""Replay: general prompts with the starting model's own answers, trained alongside the task against forgetting.

The prompts in replay_prompts.txt are model-written. Their kinds take turns, so the first few dozen are varied too.
They come without the task's system prompt and prompt template, under which the task's answer is the right one.

Replayed rows are added to the examples only for the steps. Whatever describes the task, such as its labels, its longest
row or its fingerprint, is taken from the task's own rows.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.data import ChatFormat, Row, Tokenized
from nbtoolkit.data.messages import say

PROMPT_COUNT = 320
"""After so many replayed rows, a run begins again with the first. Stored runs rely on this number."""
ANSWER_TOKENS = 16
"""The most tokens of an answer. Forgetting shows in how answers begin, so many short ones do more than a few long."""
ANSWERED_AT_ONCE = 32
"""The prompts in a batch. More would save little time, and take more memory than short rows do in training."""

_MOST_ROWS_IN_AN_EPOCH = 10**7


@dataclass(frozen=True)
class ReplayPrompt:
    """A general prompt, as the tuned model will be given it."""

    text: str
    tokens: list[int]
    limit: int
    """The most tokens of its answer."""


def prompt_texts() -> list[str]:
    """The general prompts, in the order in which they are used."""
    return Path(__file__).with_name("replay_prompts.txt").read_text(encoding="utf-8").splitlines()


def encode_prompts(chat: ChatFormat, most_tokens: int | None) -> list[ReplayPrompt]:
    """`PROMPT_COUNT` prompts, or none if none leaves room for an answer in a row of `most_tokens`.

    Those that leave no room, or that the chat template refuses, are replaced by others.
    """
    prompts = []
    for text in prompt_texts():
        with contextlib.suppress(ToolkitError):
            tokens = chat.encode_prompt([say("user", text)])
            limit = min(ANSWER_TOKENS, most_tokens - len(tokens)) if most_tokens else ANSWER_TOKENS
            if limit > 0:
                prompts.append(ReplayPrompt(text, tokens, limit))
    return list(itertools.islice(itertools.cycle(prompts), PROMPT_COUNT))


def replayed_row(prompt: list[int], answer: list[int]) -> Row:
    """The Row that trains on exactly the tokens that the model wrote.

    An answer that was cut short gets no end token, so the model does not learn to stop there.
    """
    input_ids = np.array(prompt + answer, dtype=np.int64)
    return Row(input_ids, np.arange(len(input_ids)) >= len(prompt))


def replayed_per_epoch(share: float | str, examples: int) -> int:
    """How many rows an epoch over so many examples replays, so that they are this share of all its rows."""
    if not share:
        return 0
    count = max(1, round(examples * float(share) / (1 - float(share))))
    if count > max(examples, _MOST_ROWS_IN_AN_EPOCH):
        raise ToolkitError(f"replay is {share}, which adds {count:,} rows to each epoch. Try 0.1 to 0.3, or 'auto'.")
    return count


def rows_per_epoch(share: float | str, examples: int) -> int:
    """The rows of an epoch over so many examples, with the replayed ones."""
    return examples + replayed_per_epoch(share, examples)


def interleaved(order: np.ndarray, share: float | str, epoch: int) -> np.ndarray:
    """An epoch's order of the examples, with replayed rows evenly spread between them.

    Those are numbered from `len(order)` upward, and each epoch goes on with the prompts where the last one ended.
    """
    count = replayed_per_epoch(share, len(order))
    if not count:
        return order
    numbers = (epoch * count + np.arange(count)) % PROMPT_COUNT
    return np.insert(order, np.arange(count) * len(order) // count, len(order) + numbers)


class WithReplay(Tokenized):
    """The task's examples, followed by the replayed rows, as the steps index them."""

    def __init__(self, task: Tokenized, replayed: Sequence[Row]) -> None:
        vars(self).update(vars(task))
        self._task = task
        self._replayed = replayed
        self.lengths = np.append(task.lengths, [len(row.input_ids) for row in replayed])
        self.trained_counts = np.append(task.trained_counts, [row.trained.sum() for row in replayed])

    def __getitem__(self, index: int) -> Row:
        own = len(self._task)
        return self._task[index] if index < own else self._replayed[index - own]
