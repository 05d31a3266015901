"""The share that `replay="auto"` stands for, the prompts of a plan's replay, and the plan's reason for both.

The share enters a run's fingerprint, so it depends on the model and the data alone, and never on the machine.
"""

from __future__ import annotations

import functools
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import setting
from nbtoolkit.data import ChatFormat, Examples, RowKinds, has_fallback_template
from nbtoolkit.data.records import counted
from nbtoolkit.methods import method_named
from nbtoolkit.methods.replay import ANSWER_TOKENS, ReplayPrompt, encode_prompts, replayed_per_epoch
from nbtoolkit.planning.prompting import Prompting
from nbtoolkit.planning.reasons import AS_ASKED
from nbtoolkit.planning.workload import Workload, total_steps
from nbtoolkit.recipe import Recipe

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# One row in each step of the default batch size.
_USUAL_SHARE = 0.125
_SHORT_ANSWER_TOKENS = 32
# So many examples, evenly spaced, show how the answers begin.
_SAMPLE = 200


class ReplayChoice(NamedTuple):
    """How much a plan replays, and why."""

    share: float
    reason: str
    prompts: tuple[ReplayPrompt, ...] = ()
    """Empty if nothing is replayed, and in a plan without data."""


def choose_without_data(recipe: Recipe) -> ReplayChoice:
    """Resolve `replay` as far as the recipe alone tells."""
    if recipe.replay != "auto":
        return ReplayChoice(recipe.replay, AS_ASKED)
    method = method_named(recipe.method)
    if not method.has_token_loss:
        return ReplayChoice(0, f"None: {method.why_no_replay}")
    return ReplayChoice(_USUAL_SHARE, "Assumed, until there is data to measure.")


def choose(
    recipe: Recipe, examples: Examples, prompted: Prompting, tokenizer: PreTrainedTokenizerBase, context: int | None
) -> ReplayChoice:
    """Resolve `replay` for these examples. A share that cannot be obeyed is an error."""
    share, reason, _ = choose_without_data(recipe)
    if share and recipe.replay == "auto":
        share, reason = _auto_share(recipe, examples, prompted, tokenizer)
    if not share:
        return ReplayChoice(0, reason)

    most_tokens = most_replayed_tokens(recipe, context)
    state = str(tokenizer.chat_template), len(tokenizer)
    prompts = _cached_prompts(tokenizer, state, prompted.trained.kinds, most_tokens)
    if prompts:
        return ReplayChoice(share, reason, prompts)
    if _cached_prompts(tokenizer, state, prompted.trained.kinds, context):
        problem: str = setting("max_length") + f" of {most_tokens:,} leaves no room to answer a general prompt."
        way_out = " Raise it, or "
    else:
        problem = "the model and its chat template take no general prompt without a system prompt."
        way_out = " Choose another template, or "
    if recipe.replay == "auto":
        return ReplayChoice(0, "None: " + problem)
    raise ToolkitError("Nothing can be replayed: " + problem + way_out + setting("replay=0", verb="set") + ".")


def most_replayed_tokens(recipe: Recipe, context: int | None) -> int | None:
    """The most tokens of a replayed row. A `max_length` of "auto" covers the task's rows, and cuts no others."""
    return context if recipe.max_length == "auto" else recipe.max_length


def explained(choice: ReplayChoice, settings: Recipe, examples: Examples | None, work: Workload) -> str:
    """The plan's reason: why this share, and what it adds to the run."""
    if not choice.share or examples is None:
        return choice.reason
    added = counted(replayed_per_epoch(choice.share, len(examples)), "general prompt")
    if settings.max_steps:
        effect: str = "within the steps of " + setting("max_steps")
    else:
        effect = f"which makes {counted(work.timed_steps, 'step')} from {total_steps(settings, len(examples)):,}"
    model = "adapter of " + setting("start_from") if settings.start_from else "base model"
    return (
        choice.reason
        + f" Each epoch gets {added}, "
        + effect
        + ". The "
        + model
        + f" first writes {counted(len(work.replayed), 'answer')} of up to {ANSWER_TOKENS} tokens. "
        + "The time and the memory include them."
    )


def _auto_share(
    recipe: Recipe, examples: Examples, prompted: Prompting, tokenizer: PreTrainedTokenizerBase
) -> tuple[float, str]:
    """Replay where the answers have one form, because a model then learns to give that form to every prompt."""
    if has_fallback_template(tokenizer) and not recipe.start_from:
        return 0, "None: a model without a chat template has no general answers to keep."
    if not prompted.data.system_prompts:
        return 0, "None: plain text teaches no form of answer."
    kinds = prompted.trained.kinds
    if kinds.labels:
        form = "are labels"
    elif examples.trained_counts.mean() <= _SHORT_ANSWER_TOKENS:
        form = "are short"
    elif kinds.calls:
        form = "call tools"
    elif _most_begin_alike(examples):
        form = "mostly begin alike"
    else:
        return 0, "None: the answers are long and varied, and such answers seldom make a model forget."
    return _USUAL_SHARE, f"The answers {form}, so the model would learn to answer every prompt that way."


def _most_begin_alike(examples: Examples) -> bool:
    """Whether at least half of the answers begin with the same token, as JSON and SQL do."""
    indices = np.linspace(0, len(examples) - 1, min(_SAMPLE, len(examples))).astype(int)
    rows = [examples[index] for index in indices.tolist()]
    first_tokens = Counter(int(row.input_ids[row.trained.argmax()]) for row in rows)
    return 2 * max(first_tokens.values()) >= len(rows)


@functools.lru_cache(maxsize=2)
def _cached_prompts(
    tokenizer: PreTrainedTokenizerBase, state: tuple[str, int], kinds: RowKinds, most_tokens: int | None
) -> tuple[ReplayPrompt, ...]:
    """The prompts, cached because a panel plans again at every change. The tokenizer's `state` only keys the cache."""
    return tuple(encode_prompts(ChatFormat(tokenizer, kinds), most_tokens))
