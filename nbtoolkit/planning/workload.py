"""The work of a run: how many optimiser steps it has, in which order it takes the rows, and its heaviest step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.data import Examples, Pairs, Prompts, Row, Tokenized
from nbtoolkit.methods import method_named
from nbtoolkit.methods.replay import (
    ANSWER_TOKENS,
    PROMPT_COUNT,
    ReplayPrompt,
    WithReplay,
    interleaved,
    replayed_per_epoch,
    replayed_row,
    rows_per_epoch,
)
from nbtoolkit.planning.vision import ImageWork
from nbtoolkit.recipe import Recipe
from nbtoolkit.step.batches import Packer

ASSUMED_ROWS = 1000
"""Without data or `max_steps`, the time is given for so many rows."""

# So many rows or steps, evenly spaced, stand for all of them.
_SAMPLE = 32
_MOST_STEPS = 10**15
# The search for the heaviest step ends after so many epochs or rows.
_MOST_EPOCHS = 100
_MOST_ROWS = 100_000
# The time is worked out from at most so many rows, and from at most so many examples of a step.
_TIMED_ROWS = 128
_TIMED_EXAMPLES = 32
# Without data, a general prompt in its chat template is taken to have so many tokens.
_ASSUMED_PROMPT_TOKENS = 32


@dataclass(frozen=True)
class Workload:
    """What the estimates of memory and time need to know about the data and the method. Lengths are in tokens."""

    longest_row: int
    batch_size: int
    """The rows that the model is run on in one step. A pair counts as two."""
    step_tokens: int
    """The tokens of the heaviest step."""
    prefix: int = 0
    """How many tokens all rows start with."""
    target_share: float = 1.0
    """The largest share of a row's tokens that the loss is taken on."""
    rows_vary: bool = False
    """Whether the rows differ in length."""
    steps: int | None = None
    timed_steps: int = 1
    """`steps`, or if that is not known the steps that `ASSUMED_ROWS` take."""
    timed_tokens: int = 1
    """The tokens of those steps."""
    sampled_steps: tuple[list[Row], ...] = field(default=(), compare=False, repr=False)
    """The rows of some steps, which stand for all in the time. An answer that is yet to be written has its limit."""
    together: int = 1
    """How many rows must be in one micro-batch."""
    generated_rows: int = 0
    """How many answers the model generates for a step."""
    keeps_reference: bool = False
    """Whether a copy of the adapter is kept as the reference policy."""
    reference_share: float = 1.0
    """The share of the steps in which that reference scores the rows. What it gives a fixed row is kept."""
    shared_history_tokens: int = 0
    """If turns of a conversation are separate examples, the size of a heavy step in which they share their start."""
    replayed: tuple[Row, ...] = field(default=(), compare=False, repr=False)
    """The general prompts that are answered before the first step, each with an answer as long as its limit."""
    replay_cut_at: int | None = None
    """`max_length`, if that shortens replayed rows."""
    images: ImageWork | None = None
    """The vision tower's part, if the run needs one."""
    epochs: float = 1

    @classmethod
    def assumed(cls, recipe: Recipe, max_length: int) -> Workload:
        """The workload without data, where every row is taken to have `max_length` tokens."""
        rows_per_example = method_named(recipe.method).rows_per_example(recipe)
        rows = recipe.batch_size * rows_per_example
        step_tokens = rows * max_length
        epoch_rows = rows_per_epoch(recipe.replay, ASSUMED_ROWS)
        steps = total_steps(recipe, epoch_rows)
        steps_per_epoch = math.ceil(epoch_rows / recipe.batch_size)
        replayed_rows = _replayed_in(recipe, ASSUMED_ROWS, steps)
        task_rows = assumed_rows(recipe) - (replayed_rows if recipe.max_steps else 0)
        replayed_length = min(max_length, _ASSUMED_PROMPT_TOKENS + ANSWER_TOKENS)
        numbers = range(min(replayed_rows, PROMPT_COUNT))
        return cls(
            longest_row=max_length,
            batch_size=rows,
            step_tokens=step_tokens,
            steps=recipe.max_steps,
            timed_steps=steps,
            timed_tokens=task_rows * rows_per_example * max_length + replayed_rows * replayed_length,
            replayed=tuple(replayed_row([n] * _ASSUMED_PROMPT_TOKENS, [0] * ANSWER_TOKENS) for n in numbers),
            sampled_steps=(_assumed_step(_timed_examples(recipe), rows_per_example, max_length),),
        )._for_method(recipe, steps / steps_per_epoch)

    @classmethod
    def of(cls, recipe: Recipe, task: Examples, prompts: Sequence[ReplayPrompt] = ()) -> Workload:
        """The workload of the task's tokenised examples, and of the general prompts that the recipe replays."""
        rows_per_example = method_named(recipe.method).rows_per_example(recipe)
        epoch_rows = rows_per_epoch(recipe.replay, len(task))
        steps = total_steps(recipe, epoch_rows)
        steps_per_epoch = math.ceil(epoch_rows / recipe.batch_size)
        replayed = [replayed_row(prompt.tokens, [0] * prompt.limit) for prompt in prompts]
        examples = with_replay(task, replayed)
        row_lengths = examples.side_lengths if isinstance(examples, Pairs) else examples.lengths
        example_lengths = examples.lengths * rows_per_example if isinstance(examples, Prompts) else examples.lengths
        longest_row = int(row_lengths.max())
        examples_per_step = min(recipe.batch_size, epoch_rows)
        turns = turn_groups(task)
        groups = np.arange(len(task)) if turns is None else turns
        sampled = np.linspace(0, len(task) - 1, min(_SAMPLE, len(task)))
        sampled_rows = [task[int(index)] for index in sampled]
        prefix = Packer(sampled_rows, share=True).prefix
        # Memory is worked out as if all rows began with `prefix`. What replayed rows lack of it is added to them.
        unshared = prefix - min(prefix, Packer(sampled_rows + replayed[:_SAMPLE], share=True).prefix)
        in_memory = example_lengths + unshared * (np.arange(len(examples)) >= len(task))
        replayed_in_step = math.ceil(examples_per_step * (1 - len(task) / epoch_rows))
        history_tokens = 0
        if turns is not None:
            history_tokens = _joined_tokens(task, min(examples_per_step, len(task)))
            history_tokens += replayed_in_step * max((len(row.input_ids) for row in replayed), default=0)
        is_cut = any(prompt.limit < ANSWER_TOKENS for prompt in prompts)
        # Where the rows of an example share a prompt that is computed once, nearly all other tokens are scored.
        target_share = float((examples.trained_counts / example_lengths).max()) if rows_per_example == 1 else 1.0
        return cls(
            longest_row=longest_row,
            batch_size=examples_per_step * rows_per_example,
            step_tokens=_heaviest_step(recipe, in_memory, groups, steps),
            prefix=prefix,
            shared_history_tokens=history_tokens,
            target_share=target_share,
            rows_vary=bool(rows_per_example > 1 or example_lengths.mean() < 0.95 * longest_row),
            steps=steps,
            timed_steps=steps,
            timed_tokens=_total_tokens(recipe, example_lengths, groups, steps),
            sampled_steps=_sampled_steps(recipe, examples, groups, steps),
            replayed=tuple(replayed[: _replayed_in(recipe, len(task), steps)]),
            replay_cut_at=max(len(row.input_ids) for row in replayed) if is_cut else None,
        )._for_method(recipe, steps / steps_per_epoch)

    def of_one_rank(self, world_size: int, rows_per_example: int) -> Workload:
        """The heaviest step of the busiest rank. Each example goes to the rank with the fewest tokens so far."""
        if world_size == 1:
            return self
        rows = math.ceil(self.batch_size / rows_per_example / world_size) * rows_per_example
        longest_example = rows_per_example * self.longest_row

        def share(tokens: int) -> int:
            evenly = (tokens - longest_example) // world_size + longest_example
            return min(tokens, evenly, rows * self.longest_row)

        return replace(
            self,
            batch_size=rows,
            step_tokens=share(self.step_tokens),
            shared_history_tokens=min(self.shared_history_tokens, share(self.step_tokens)),
            generated_rows=min(self.generated_rows, rows),
        )

    def _for_method(self, recipe: Recipe, epochs: float) -> Workload:
        method = method_named(recipe.method)
        return replace(
            self,
            epochs=epochs,
            together=method.rows_together,
            generated_rows=self.batch_size if method.uses_rewards else 0,
            keeps_reference=bool(method.options(recipe).get("beta")),
            reference_share=1 if method.uses_rewards else min(1, 1 / epochs),
        )


def total_steps(settings: Recipe, rows: int) -> int:
    """The optimiser steps of a run with so many rows in an epoch. `max_steps` outranks `epochs`, as in trl."""
    steps = settings.max_steps or float(settings.epochs) * math.ceil(rows / settings.batch_size)
    if not settings.max_steps and steps > _MOST_STEPS:
        raise ToolkitError(f"epochs is {settings.epochs:g}, which makes over {_MOST_STEPS:,} steps. Try 1 to 3 epochs.")
    return max(1, math.ceil(round(steps, 9)))


def with_replay(task: Examples, replayed: Sequence[Row]) -> Examples:
    """The rows that `epoch_order` indexes: the task's examples, and then any replayed ones."""
    if not replayed:
        return task
    assert isinstance(task, Tokenized)  # Only a method with a token loss replays.
    return WithReplay(task, replayed)


def assumed_rows(settings: Recipe) -> int:
    """How many rows a run without data is taken to train on, over all its epochs."""
    if settings.max_steps:
        return settings.max_steps * settings.batch_size
    return math.ceil(round(ASSUMED_ROWS * float(settings.epochs), 9))


def warmup_steps(settings: Recipe, steps: int) -> int:
    """The steps of the warmup. `settings.warmup` is a number of steps, or below 1 a share of all `steps`."""
    warmup = float(settings.warmup)
    return int(warmup) if warmup >= 1 else math.ceil(round(warmup * steps, 9))


def turn_groups(examples: Examples) -> np.ndarray | None:
    """Each example's conversation, numbered from 0. None unless the template splits one into several examples."""
    if not (isinstance(examples, Tokenized) and examples.report.count("rewritten")):
        return None
    # The windows of a long plain text come from one sequence, and share nothing.
    continues_previous = (np.diff(examples.source_rows) == 0) & (np.diff(examples.sequences) > 0)
    return np.concatenate([[0], np.cumsum(~continues_previous)])


def epoch_order(recipe: Recipe, groups: np.ndarray, epoch: int) -> np.ndarray:
    """The examples' indices in the order of training. `groups` numbers them from 0, and equal numbers stay together.

    Indices beyond those of `groups` are the rows that the recipe replays.
    """
    group_count = groups[-1] + 1
    if recipe.shuffle:
        # NumPy keeps this generator's stream fixed across releases, so a run resumes alike after an upgrade.
        group_order = np.random.RandomState([recipe.seed, epoch]).permutation(group_count)
    else:
        group_order = np.arange(group_count)
    place_of_group = np.argsort(group_order)
    return interleaved(np.argsort(place_of_group[groups], kind="stable"), recipe.replay, epoch)


def _steps_per_epoch(recipe: Recipe, examples: int) -> int:
    return math.ceil(rows_per_epoch(recipe.replay, examples) / recipe.batch_size)


def _replayed_in(recipe: Recipe, examples: int, steps: int) -> int:
    """How many rows a run of so many steps replays."""
    whole_epochs, further_steps = divmod(steps, _steps_per_epoch(recipe, examples))
    last_rows = interleaved(np.arange(examples), recipe.replay, 0)[: further_steps * recipe.batch_size]
    return whole_epochs * replayed_per_epoch(recipe.replay, examples) + int((last_rows >= examples).sum())


def _heaviest_step(recipe: Recipe, lengths: np.ndarray, groups: np.ndarray, steps: int) -> int:
    """The tokens of the heaviest step. In a very long run, that of the first epochs is as good as any."""
    epoch_rows = rows_per_epoch(recipe.replay, len(groups))
    step_starts = np.arange(0, epoch_rows, recipe.batch_size)
    epochs = min(math.ceil(steps / len(step_starts)), _MOST_EPOCHS, math.ceil(_MOST_ROWS / epoch_rows))
    heaviest = int(lengths.max())
    for epoch in range(epochs):
        tokens_by_step = np.add.reduceat(lengths[epoch_order(recipe, groups, epoch)], step_starts)
        steps_left = steps - epoch * len(step_starts)
        heaviest = max(heaviest, int(tokens_by_step[:steps_left].max()))
    return heaviest


def _total_tokens(recipe: Recipe, lengths: np.ndarray, groups: np.ndarray, steps: int) -> int:
    """The tokens of all steps. The replayed rows of one epoch stand for those of the others."""
    whole_epochs, further_steps = divmod(steps, _steps_per_epoch(recipe, len(groups)))
    last_epoch = lengths[epoch_order(recipe, groups, min(whole_epochs, _MOST_EPOCHS))]
    return whole_epochs * int(last_epoch.sum()) + int(last_epoch[: further_steps * recipe.batch_size].sum())


def _timed_examples(recipe: Recipe) -> int:
    """How many of a step's examples stand for all of them in the time."""
    rows_per_example = method_named(recipe.method).rows_per_example(recipe)
    return min(recipe.batch_size, _TIMED_EXAMPLES, math.ceil(_TIMED_ROWS / rows_per_example))


def _sampled_steps(recipe: Recipe, examples: Examples, groups: np.ndarray, steps: int) -> tuple[list[Row], ...]:
    """The rows of evenly spaced steps of the first epoch."""
    rows_per_example = method_named(recipe.method).rows_per_example(recipe)
    order = epoch_order(recipe, groups, 0)
    size = _timed_examples(recipe)
    available = min(steps, _steps_per_epoch(recipe, len(groups)))
    count = min(available, max(1, _TIMED_ROWS // (size * rows_per_example)))
    sampled = []
    for number in range(count):
        start = int((number + 0.5) * available / count) * recipe.batch_size
        indices = order[start : start + size].tolist()
        sampled.append([row for index in indices for row in _rows_of(examples, index, rows_per_example)])
    return tuple(sampled)


def _rows_of(examples: Examples, index: int, count: int) -> list[Row]:
    """The `count` rows that the model is run on for one example."""
    if isinstance(examples, Pairs):
        return examples.both(index)
    if isinstance(examples, Prompts):
        prompt = examples.prompts[index]
        return [prompt.with_answer([answer] * prompt.limit) for answer in range(min(count, _TIMED_ROWS))]
    return [examples[index]]


def _assumed_step(examples: int, rows_per_example: int, length: int) -> list[Row]:
    """Made-up rows of one length. Those of one example share their first half as a prompt, and train on the rest."""
    length = max(2, length)
    is_answer = np.arange(length) >= (length // 2 if rows_per_example > 1 else 1)
    answers = range(min(rows_per_example, _TIMED_ROWS))
    return [Row(np.where(is_answer, answer, example), is_answer) for example in range(examples) for answer in answers]


def _joined_tokens(examples: Examples, count: int) -> int:
    """The most tokens in `count` consecutive examples that share their starts, judged by a sample of such steps."""
    longest = int(examples.lengths.argmax())
    last_start = len(examples) - count
    evenly_spaced = np.linspace(0, last_start, _SAMPLE)
    around_longest = np.linspace(longest - count + 1, longest, 4)
    starts = np.append(evenly_spaced, around_longest).clip(0, last_start)
    sizes = []
    for start in set(starts.astype(int).tolist()):
        step = [examples[index] for index in range(start, start + count)]
        sizes.append(Packer(step, share=True).size(range(count)))
    return math.ceil(max(sizes))
