"""Direct preference optimisation (DPO): raise the chosen answer's log-probability against the rejected one's.

Both are measured against a reference policy, which is the adapter as training began. `dpo_loss.py` has the losses.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import Tensor

from nbtoolkit.common.errors import Check, any_number, flag, name_or_switch, number, one_or_several, positive, share
from nbtoolkit.data import Data, Pairs, RowKinds, tokenize
from nbtoolkit.data.chat.pairs import sides_of
from nbtoolkit.events import Listener
from nbtoolkit.methods.base import Batch, Method, Metrics, Objective, TrainingInputs, UsualLength
from nbtoolkit.methods.dpo_loss import DpoLoss
from nbtoolkit.methods.log_prob_table import LogProbTable, StepLoss, padded
from nbtoolkit.methods.rewards import Rewards
from nbtoolkit.pretrained.modules import AdapterCopy
from nbtoolkit.recipe import Recipe
from nbtoolkit.step.batches import MicroBatch
from nbtoolkit.step.scoring import PAIRED, pair_log_probs

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from nbtoolkit.adapters.trained_adapter import TrainedAdapter
    from nbtoolkit.methods.plain_code.parts import CodeInputs, MethodCode

PairLogProbs = tuple[np.ndarray, np.ndarray]
"""The per-token log-probabilities of a pair's chosen answer, and of its rejected one."""


class Dpo(Method[Pairs]):
    """Learn from pairs of a chosen and a rejected answer."""

    name = "dpo"
    why_no_replay = "DPO learns from pairs, which a general prompt lacks. Its beta keeps the model near its start."
    needs_pairs = True
    refines = True
    rows_together = PAIRED
    # DPO pushes on answers that the model already gives, and nothing in its loss keeps the language sound.
    rate_factor = 0.1
    too_high_factor = 3
    # The names are those of trl's DPOConfig.
    option_checks: ClassVar[Mapping[str, Check]] = {
        "beta": positive,
        "loss_type": one_or_several(name_or_switch),
        "loss_weights": one_or_several(any_number),
        "label_smoothing": number("at least 0 and below 0.5", lambda value: 0 <= value < 0.5),
        "ld_alpha": share,
        "f_divergence_type": name_or_switch,
        "f_alpha_divergence_coef": any_number,
        "discopop_tau": positive,
        "use_weighting": flag,
        "disable_dropout": flag,
    }
    # trl's defaults for the options that planning needs. The loss has the others.
    option_defaults: ClassVar[Mapping[str, Any]] = {"beta": 0.1, "disable_dropout": True}

    def examples(
        self,
        recipe: Recipe,
        data: Data,
        tokenizer: PreTrainedTokenizerBase,
        context: int | None,
        kinds: RowKinds,
        progress: Listener,
    ) -> Pairs:
        tokenize_side = functools.partial(
            tokenize, tokenizer=tokenizer, max_length=recipe.max_length, context=context, progress=progress, kinds=kinds
        )
        return Pairs(data, tokenize_side)

    def check_rows(self, data: Data) -> None:
        sides_of(data)

    def check_loss(self, recipe: Recipe, examples: Pairs, eval_examples: Pairs | None, rewards: Rewards) -> None:
        DpoLoss(self.options(recipe))

    def answer_kinds(self, data: Data, parent: TrainedAdapter) -> RowKinds:
        sides = sides_of(data)
        return replace(sides.kinds, labels=parent.kinds.labels or sides.chosen.kinds.labels)

    def usual_length(self, examples: Pairs) -> UsualLength:
        return UsualLength("Preferences need", steps=40, least_epochs=1, most_epochs=3, too_few_steps=3)

    def describe(self, recipe: Recipe) -> str:
        reference = "the adapter of start_from" if recipe.start_from else "the base model"
        return f"{recipe.batch_size:,} pairs a step. The reference is {reference}, without a second model."

    def objective(self, inputs: TrainingInputs[Pairs]) -> Objective:
        return DpoObjective(inputs, DpoLoss(self.options(inputs.settings)))

    def plain_code(self, inputs: CodeInputs[Pairs]) -> MethodCode:
        from nbtoolkit.methods.plain_code import dpo

        return dpo.plain_code(inputs, is_mean_over_pairs=DpoLoss(inputs.options).is_mean_over_pairs)


class DpoObjective:
    """The DPO objective. Create it before the first update: it copies the adapter as the reference policy."""

    def __init__(self, inputs: TrainingInputs[Pairs], loss: DpoLoss) -> None:
        self._inputs = inputs
        self._stepper = inputs.stepper
        self._parallel = inputs.parallel
        self._loss = loss
        self._reference_adapter = AdapterCopy(inputs.stepper.module)
        # Rounding depends on a pair's neighbours, so after a resume its reference is computed beside the same ones.
        self._first_batch_of: dict[int, list[int]] = {}
        for indices in inputs.first_epoch():
            self._first_batch_of |= dict.fromkeys(indices, indices)
        self._references: dict[int, PairLogProbs] = {}
        self._eval_references: list[PairLogProbs] = []

    def batch(self, indices: list[int], steps_done: int) -> Batch:
        pairs = self._inputs.examples
        count = len(indices)
        references = [self._reference_of(index) for index in indices]
        # A loss that compares pairs with one another needs the other pairs' real values in the table from the start.
        initial = self._log_probs(pairs, indices) if self._loss.compares_pairs else references
        step_loss = self._step_loss(pairs, indices, references)

        rows = []
        own_lines = []
        for place in self._parallel.share(range(count), pairs.lengths[indices]):
            rows += pairs.both(indices[place])
            own_lines += [place, count + place]
        table = LogProbTable(_chosen_then_rejected(initial), own_lines, self._stepper)

        def loss(micro_batch: MicroBatch) -> Tensor:
            value, _ = step_loss(table.with_micro_batch(micro_batch))
            return value.to(self._stepper.device)

        def outcome(total: float) -> tuple[float, Metrics]:
            value, metrics = step_loss(table.gathered(self._parallel, range(2 * count)))
            return float(value), metrics

        tokens = int(pairs.lengths[indices].sum())
        return Batch(rows, tokens, loss, outcome, together=PAIRED, has_dropout=self._loss.has_dropout)

    def held_out(self, steps_done: int) -> tuple[float, Metrics]:
        """Average the loss and the metrics over batches of the training's size, as trl does."""
        pairs = self._inputs.require_eval_examples()
        indices = list(range(len(pairs)))
        if not self._eval_references:
            self._eval_references = self._log_probs(pairs, indices, of_reference=True)
        log_probs = self._log_probs(pairs, indices)
        batch_size = self._inputs.settings.batch_size
        means: Metrics = {}
        for start in range(0, len(indices), batch_size):
            part = slice(start, start + batch_size)
            step_loss = self._step_loss(pairs, indices[part], self._eval_references[part])
            loss, metrics = step_loss(padded(_chosen_then_rejected(log_probs[part])))
            for name, value in (metrics | {"loss": float(loss)}).items():
                means[name] = means.get(name, 0.0) + value * len(indices[part]) / len(indices)
        return means.pop("loss"), means

    def _reference_of(self, index: int) -> PairLogProbs:
        """A training pair's log-probabilities under the reference policy, which are computed once."""
        if index not in self._references:
            neighbours = self._first_batch_of[index]
            log_probs = self._log_probs(self._inputs.examples, neighbours, of_reference=True)
            self._references.update(zip(neighbours, log_probs, strict=True))
        return self._references[index]

    def _step_loss(self, pairs: Pairs, indices: list[int], references: list[PairLogProbs]) -> StepLoss:
        """The loss function for these pairs. With `use_weighting`, it needs their log-probabilities at 0.5 too."""
        sharpened = self._log_probs(pairs, indices, temperature=0.5) if self._loss.weighs_pairs else references
        return self._loss.for_step(_chosen_then_rejected(references), _chosen_then_rejected(sharpened))

    def _log_probs(
        self, pairs: Pairs, indices: list[int], *, of_reference: bool = False, temperature: float = 1
    ) -> list[PairLogProbs]:
        """Run the model on these pairs without a gradient. The processes divide the work."""

        def run(own: list[int], listener: Listener) -> list[PairLogProbs]:
            adapter = self._reference_adapter.in_use() if of_reference else contextlib.nullcontext()
            with self._stepper.without_dropout(), adapter:
                return pair_log_probs(self._stepper, pairs, own, listener, temperature)

        return self._parallel.map(run, indices, pairs.lengths)


def _chosen_then_rejected(pairs: Sequence[PairLogProbs]) -> list[np.ndarray]:
    """The lines of the step's table: all chosen answers, and then all rejected ones."""
    return [chosen for chosen, _ in pairs] + [rejected for _, rejected in pairs]


METHOD = Dpo()
