"""The learning rate, the epochs and the warm-up that "auto" stands for, and warnings about values far from those.

All enter a run's fingerprint, so they depend on the model and the data alone, and never on the machine.
docs/tuning.md states the rules, and docs/performance.md has the measurements behind them.
"""

from __future__ import annotations

import math
from dataclasses import replace

from nbtoolkit.common.messages import joined, setting
from nbtoolkit.data import Examples, Tokenized
from nbtoolkit.data.records import counted
from nbtoolkit.methods import method_named
from nbtoolkit.methods.base import UsualLength
from nbtoolkit.methods.replay import rows_per_epoch
from nbtoolkit.planning.workload import total_steps
from nbtoolkit.recipe import Recipe

AUTO_RULES = 2
"""The version of these rules, which a run records. Version 1 had no warm-up, and no rule for many labels."""

# SFT's rate at this hidden size and this alpha. It falls with the square root of each.
_BASE_RATE = 1.5e-3
_BASE_WIDTH = 576
_BASE_ALPHA = 32
_HIGHEST_RATE = 3e-3
# Large data repeats each kind of answer by itself, so `least_epochs` gives way at this many steps.
_PLENTY_OF_STEPS = 1500
# More labels than this take longer to tell apart. They get these epochs, and twice the steps count as plenty.
_FEW_LABELS = 20
_EPOCHS_FOR_MANY_LABELS = 5
# The warm-up of a run on labels, as a share of its steps, and the fewest steps with which it was measured.
_WARMUP = 0.1
_STEPS_FOR_WARMUP = 100
# An easy task is learned with a fraction of the usual training, so only below this share is the warning sure.
_FAR_TOO_LITTLE = 0.1


def resolve_auto(recipe: Recipe, width: int, examples: Examples | None) -> tuple[Recipe, dict[str, str]]:
    """The recipe with numbers in place of "auto", and the reason for each. `width` is the model's hidden size."""
    values: dict[str, float] = {}
    reasons: dict[str, str] = {}
    if recipe.learning_rate == "auto":
        values["learning_rate"], reasons["learning_rate"] = _auto_learning_rate(recipe, width)
    if recipe.epochs == "auto":
        values["epochs"], reasons["epochs"] = _auto_epochs(recipe, examples)
    if recipe.warmup == "auto":
        values["warmup"], reasons["warmup"] = _auto_warmup(recipe, values.get("epochs", recipe.epochs), examples)
    return recipe.replace(**values), reasons


def values_by_first_rules(recipe: Recipe, examples: Examples) -> dict[str, float]:
    """What version 1 of the rules gave for this recipe's "auto" epochs and warm-up."""
    values: dict[str, float] = {}
    if recipe.epochs == "auto" and not recipe.max_steps:
        usual = method_named(recipe.method).usual_length(examples)
        values["epochs"], _ = _epochs_for(usual, math.ceil(len(examples) / recipe.batch_size), _PLENTY_OF_STEPS)
    if recipe.warmup == "auto":
        values["warmup"] = 0
    return values


def usual_learning_rate(method: str, lora_alpha: float, width: int | None) -> float:
    """The rate of "auto". Where the model's hidden size is not known, the highest that it can be."""
    for_width = min(_HIGHEST_RATE, _BASE_RATE * math.sqrt(_BASE_WIDTH / (width or 1)))
    for_sft = for_width * math.sqrt(_BASE_ALPHA / lora_alpha)
    return float(f"{for_sft * method_named(method).rate_factor:.2g}")


def is_too_high(rate: float, usual: float, method: str) -> bool:
    """Whether a learning rate is so far above the usual one that it is likely to wreck the model."""
    return rate > method_named(method).too_high_factor * usual


def high_rate_warning(settings: Recipe, width: int) -> str | None:
    """A warning, if the learning rate is likely to wreck the model."""
    rate = float(settings.learning_rate)
    usual = usual_learning_rate(settings.method, settings.lora_alpha, width)
    if not is_too_high(rate, usual, settings.method):
        return None
    problem = f"A learning rate of {rate:g} is {rate / usual:,.0f} times the usual one, and may wreck the model."
    if method_named(settings.method).rate_factor < 1:
        problem += f" {settings.method.upper()} needs a much lower rate than SFT."
    return problem + " Set " + _rate_to_auto(usual) + "."


def weak_training_warning(settings: Recipe, width: int, examples: Examples | None) -> str | None:
    """A warning, if these settings will hardly move the adapter. How far it moves is about the rate times the steps."""
    if examples is None:
        return None
    rate = float(settings.learning_rate)
    steps = total_steps(settings, rows_per_epoch(settings.replay, len(examples)))
    steps_of_task = total_steps(settings, len(examples))  # Those that replay adds teach it nothing.
    usual_rate = usual_learning_rate(settings.method, settings.lora_alpha, width)
    too_few_steps = method_named(settings.method).usual_length(examples).too_few_steps
    share_of_enough = rate * steps_of_task / (usual_rate * too_few_steps)
    if share_of_enough >= 1:
        return None
    if settings.start_from:
        effect: str = "will change the adapter of " + setting("start_from") + " only a little"
    elif share_of_enough < _FAR_TOO_LITTLE:
        effect = "will very likely teach too little"
    else:
        effect = "may teach too little, unless the task is easy"
    problem = f"{counted(steps, 'step')} at a learning rate of {rate:g} " + effect + ". "
    return problem + _how_to_train_more(settings, examples, steps, usual_rate)


def _how_to_train_more(settings: Recipe, examples: Examples, steps: int, usual_rate: float) -> str:
    unlimited = settings.replace(max_steps=None)
    usual_epochs, _ = _auto_epochs(unlimited, examples)
    usual_steps = total_steps(unlimited.replace(epochs=usual_epochs), rows_per_epoch(settings.replay, len(examples)))
    to_auto = []
    if float(settings.learning_rate) < usual_rate:
        to_auto.append(_rate_to_auto(usual_rate))
    if steps < usual_steps and not settings.max_steps:
        to_auto.append(setting("epochs") + f' to "auto" ({usual_epochs:g} here)')
    remedies: list[str] = []
    if to_auto:
        remedies.append("Set " + joined(" and ", to_auto) + ".")
    if steps < usual_steps and settings.max_steps:
        remedies.append("Clear " + setting("max_steps") + f", or raise it to {usual_steps:,}.")
    return joined(" ", remedies) or "Add rows, or lower " + setting("batch_size") + "."


def _rate_to_auto(usual_rate: float) -> str:
    return setting("learning_rate") + f' to "auto" ({usual_rate:g} here)'


def _auto_learning_rate(recipe: Recipe, width: int) -> tuple[float, str]:
    reason = f"For a model {width:,} wide and " + setting("lora_alpha") + f" {recipe.lora_alpha:g}: "
    reason += "a wider model or a larger alpha takes a lower rate. At one alpha the rank makes little difference."
    factor = method_named(recipe.method).rate_factor
    if factor != 1:
        reason += f" {recipe.method.upper()} takes {factor:.0%} of the rate of SFT."
    return usual_learning_rate(recipe.method, recipe.lora_alpha, width), reason


def _auto_epochs(recipe: Recipe, examples: Examples | None) -> tuple[float, str]:
    if recipe.max_steps:
        return 1, "Not used, because " + setting("max_steps") + " is set."
    if examples is None:
        return 1, "Assumed, until there is data to measure."
    usual = method_named(recipe.method).usual_length(examples)
    steps_per_epoch = math.ceil(len(examples) / recipe.batch_size)
    labels = _label_count(examples)
    if labels <= _FEW_LABELS or usual.most_epochs < _EPOCHS_FOR_MANY_LABELS:  # Labels after reasoning are long answers.
        return _epochs_for(usual, steps_per_epoch, _PLENTY_OF_STEPS)
    longer = replace(usual, least_epochs=_EPOCHS_FOR_MANY_LABELS)
    epochs, reason = _epochs_for(longer, steps_per_epoch, 2 * _PLENTY_OF_STEPS)
    return epochs, reason + f" With {labels:,} labels to tell apart, they get more epochs than with a few."


def _epochs_for(usual: UsualLength, steps_per_epoch: int, plenty_of_steps: int) -> tuple[float, str]:
    least = min(usual.least_epochs, math.ceil(plenty_of_steps / steps_per_epoch))
    epochs = min(max(round(usual.steps / steps_per_epoch), least), usual.most_epochs)

    reason = f"{usual.who_needs} about {usual.steps} steps, in {least} to {usual.most_epochs} epochs. "
    epoch = counted(steps_per_epoch, "step")
    if usual.answer_tokens is None:
        return epochs, reason + f"An epoch is {epoch}."
    return epochs, reason + f"These have {usual.answer_tokens:,.0f} tokens on average, and an epoch is {epoch}."


def _auto_warmup(recipe: Recipe, epochs: float | str, examples: Examples | None) -> tuple[float, str]:
    if recipe.learning_rate != "auto":
        return 0, "None, unless " + setting("learning_rate") + ' is "auto".'
    if examples is None:
        return 0, "Assumed, until there is data to measure."
    if not _label_count(examples) or total_steps(recipe.replace(epochs=epochs), len(examples)) < _STEPS_FOR_WARMUP:
        return 0, f"None: it is for runs of {_STEPS_FOR_WARMUP} steps or more whose answers are labels."
    return _WARMUP, f"The rate rises over the first {_WARMUP:.0%} of the steps, which makes labels more accurate."


def _label_count(examples: Examples) -> int:
    return examples.label_count if isinstance(examples, Tokenized) else 0
