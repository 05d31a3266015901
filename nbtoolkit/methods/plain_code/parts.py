"""What a method is given to write its part of a script, what it gives back, and the code that several methods share.

A value enters code only through `!a`, which makes any text a literal. No text of a user's goes into a comment.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from nbtoolkit.common.files import JsonObject
from nbtoolkit.data import ChatFormat, Data, Examples
from nbtoolkit.recipe import Recipe

_ExamplesT = TypeVar("_ExamplesT", bound=Examples)
_T = TypeVar("_T")
_WIDTH = 120

SAMPLER = """\
class RunOrder(torch.utils.data.Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(order(0))

    def __iter__(self):
        return iter(order(self.epoch))"""
USES_SAMPLER = """\
def _get_train_sampler(self, dataset=None):
    return RunOrder()"""


@dataclass(frozen=True)
class CodeInputs(Generic[_ExamplesT]):
    """A run as it was trained."""

    settings: Recipe
    """The recipe with every "auto" resolved."""
    options: Mapping[str, object]
    """The checked `method_options`, with their defaults."""
    data: Data
    """The rows, as they were prompted."""
    examples: _ExamplesT
    chat: ChatFormat
    stop_tokens: list[int]
    steps: int
    rows_per_pass: int
    """How many of the longest rows a forward pass may take."""


@dataclass
class MethodCode:
    """A method's part of the script.

    Its code may use `model`, `tokenizer`, `rows`, `torch`, `np`, `Dataset`, `order(epoch)` and, if the method uses
    rewards, `rewards`.
    """

    trl_name: str
    """How the names of trl's config and trainer begin."""
    rows: list[JsonObject]
    """One for each example, for the file beside the script."""
    definitions: list[str]
    """Blocks of code. They must define `dataset`."""
    overrides: list[str]
    """Methods for a subclass of trl's trainer."""
    config: list[str]
    """Lines of arguments for trl's config."""
    trainer_arguments: list[str] = field(default_factory=list)
    imports: list[tuple[str, str]] = field(default_factory=list)
    """Each is a module and a name in it, or "" for the module itself."""
    has_reference: bool = False
    """Whether trl copies the adapter as a reference policy."""
    differences: list[str] = field(default_factory=list)
    """A sentence for each thing that the script cannot do as the run did."""


def packed(arguments: Mapping[str, object]) -> list[str]:
    """Keyword arguments on as few lines as they fit."""
    lines: list[str] = []
    for name, value in arguments.items():
        argument = f"{name}={value!a},"
        if lines and len(f"    {lines[-1]} {argument}") <= _WIDTH:
            lines[-1] += f" {argument}"
        else:
            lines.append(argument)
    return lines


def step_in_passes(step_rows: int, pass_rows: int) -> str:
    """The config's arguments for a step of so many rows, `pass_rows` at a time."""
    return f"per_device_train_batch_size={pass_rows}, gradient_accumulation_steps={step_rows // pass_rows},"


def largest_divisor(number: int, *, at_most: int) -> int:
    return next(divisor for divisor in range(max(1, min(number, at_most)), 0, -1) if number % divisor == 0)


def by_stock_template(chat: ChatFormat, render: Callable[[], _T]) -> _T | None:
    """What `render` makes with `apply_chat_template`. None if that fails, or could give other tokens on another day."""
    if "strftime_now" not in chat.template.source:
        with contextlib.suppress(Exception):  # A template may raise anything at a conversation that it does not take.
            return render()
    return None
