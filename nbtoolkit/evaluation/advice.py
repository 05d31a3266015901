"""What a run's settings and loss curves say about its learning rate and its length."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nbtoolkit.common.messages import Message, Setting, joined, setting
from nbtoolkit.methods import method_named
from nbtoolkit.planning.tuning import is_too_high

# The shares by which the held-out loss must fall or rise to be worth advice. The learning rate has all but run out by
# the last fifth of a run, so there even a small fall is a fast one.
_FALLING = 0.10
_RISING = 0.03
# Changes of the loss below these never are.
_NEGLIGIBLE_FALL = 0.01
_NEGLIGIBLE_RISE = 0.05

# Code and commands read these as plain words, and a widget names its control.
_RATE = Message(Setting("learning_rate", None, "", "the learning rate"))


class Advice(NamedTuple):
    """What was seen in a run, and what to change. Both are clauses, which may be Messages."""

    finding: str
    remedy: str

    @property
    def sentences(self) -> str:
        return capitalised(self.finding) + ". " + capitalised(self.remedy) + "."


@dataclass(frozen=True)
class TrainingFacts:
    """A run's settings and loss curves, and the advice that follows from them."""

    method: str
    learning_rate: float
    usual_learning_rate: float
    """What "auto" gives for this model and method."""
    epochs_are_auto: bool
    has_max_steps: bool
    losses: Sequence[float]
    held_out_losses: Mapping[int, float]
    """By step. Empty if the curve says nothing: the run is unfinished, or early stopping has dealt with it."""
    is_finished: bool = True

    @property
    def length_field(self) -> str:
        """The setting that decided how long the run was."""
        return setting("max_steps" if self.has_max_steps else "epochs")

    @property
    def rate_is_too_high(self) -> bool:
        return is_too_high(self.learning_rate, self.usual_learning_rate, self.method)

    def lower_the_rate(self) -> Advice:
        """The advice for a run whose `rate_is_too_high`."""
        return Advice(
            f"a learning rate of {self.learning_rate:g} is far too high for {self.method.upper()} on this model",
            rate_to_auto('set it to "auto"') + f", which is about {self.usual_learning_rate:g}",
        )

    def train_more(self) -> str:
        """What to change for a model that has learned too little."""
        if not self.is_finished:
            return "let the unfinished run finish, and evaluate it again"
        changes = []
        if self.learning_rate < self.usual_learning_rate:
            changes.append(rate_to_auto('set the learning rate to "auto"'))
        if self.has_max_steps:
            changes.append(setting("max_steps", verb="raise"))
        elif not self.epochs_are_auto:
            changes.append(Message(Setting("epochs", None, "raise", "train for more epochs")))
        return joined(" and ", changes) or "add more rows or try a larger model"

    def train_less(self) -> str:
        """What to change for a model that training has harmed."""
        if self.learning_rate > self.usual_learning_rate:
            return rate_to_auto()
        return "halve " + _RATE + " or " + self.length_field

    def trend(self) -> Advice | None:
        """What the end of the held-out loss curve says. None if it has levelled out."""
        curve = self.held_out_losses
        if len(curve) < 2 or method_named(self.method).uses_rewards:  # The rules are for a loss, which a reward is not.
            return None
        advice = self._rise() or self._fall()
        has_learned = curve[max(curve)] < self.losses[0]  # False for NaN too.
        if self.rate_is_too_high and (advice or not has_learned):
            return self.lower_the_rate()
        return advice

    def _rise(self) -> Advice | None:
        """The advice for a held-out loss that ended clearly above its lowest point."""
        curve = self.held_out_losses
        last_step = max(curve)
        best_step = min(curve, key=curve.__getitem__)
        last = curve[last_step]
        best = curve[best_step]
        if last - best <= max(_RISING * best, _NEGLIGIBLE_RISE):
            return None
        finding = f"the held-out loss rose from {best:.3f} at step {best_step:,} to {last:.3f} at the end"
        last_fifth = self.losses[-math.ceil(len(self.losses) / 5) :]
        if statistics.fmean(last_fifth) >= last:
            return Advice(f"{finding}, and the training loss is no lower", "halve " + _RATE)
        return Advice(
            f"{finding}, so the model is learning its rows by heart",
            "lower " + self.length_field + f" to about {best_step / last_step:.0%} of what it is, or add more rows",
        )

    def _fall(self) -> Advice | None:
        """The advice for a held-out loss that still fell fast over about the last fifth of the run."""
        curve = self.held_out_losses
        last_step = max(curve)
        earlier_step = min((step for step in curve if step < last_step), key=lambda step: abs(step - 0.8 * last_step))
        earlier = curve[earlier_step]
        last = curve[last_step]
        # The two evaluations may lie further apart than a fifth of the run, and then a larger fall is normal.
        fifths_apart = (last_step - earlier_step) / (0.2 * last_step)
        is_falling_fast = earlier - last > max(_FALLING * fifths_apart**2 * earlier, _NEGLIGIBLE_FALL)
        if fifths_apart > 2.5 or not is_falling_fast:
            return None
        finding = (
            f"the held-out loss was still falling fast at the end, from {earlier:.3f} at step {earlier_step:,} "
            f"to {last:.3f}"
        )
        remedy = "double " + self.length_field
        if self.learning_rate <= self.usual_learning_rate:
            remedy += " or " + _RATE
        return Advice(finding, remedy)


def rate_to_auto(words: str = 'lower the learning rate to "auto"') -> Message:
    """The advice to leave the learning rate to "auto", with the `words` that code has for it."""
    return Message(Setting("learning_rate", "auto", "set", words))


def capitalised(clause: str) -> str:
    """Raise the first letter. Unlike `str.capitalize`, it keeps names such as "TF-IDF", and a Message's settings."""
    if not isinstance(clause, Message):
        return clause[:1].upper() + clause[1:]
    first, *rest = clause.parts
    if isinstance(first, str):
        first = capitalised(first)
    elif isinstance(first, Setting) and first.verb:
        first = replace(first, verb=capitalised(first.verb), as_code=capitalised(first.as_code))
    return Message(first, *rest)
