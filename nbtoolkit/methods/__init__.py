"""The training methods: SFT, DPO and GRPO. Each is one file, named as in `Recipe.method`, that defines `METHOD`.

Other packages ask a `Method` what they need to know, and never compare its name.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nbtoolkit.data import Data
    from nbtoolkit.methods.base import Method


def method_named(name: str) -> Method:
    """The Method for a value of `Recipe.method`. Its file is imported now, because it brings torch."""
    return importlib.import_module(f"{__name__}.{name}").METHOD


def likely_method(data: Data) -> str:
    """Guess the method from the rows: DPO if most are pairs, GRPO for prompts without any answer, else SFT."""
    from nbtoolkit.data.chat.pairs import are_pairs

    if are_pairs(data):
        return "dpo"
    has_only_prompts = all(row.get("messages") and row["messages"][-1]["role"] != "assistant" for row in data)
    return "grpo" if has_only_prompts else "sft"
