"""The training loop. `Loop.step` is one optimiser step; the rest evaluates, and survives running out of memory."""

from __future__ import annotations

import contextlib
import math
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import cast

import torch

from nbtoolkit import hardware
from nbtoolkit.data import Examples
from nbtoolkit.errors import ToolkitError
from nbtoolkit.evaluation.rewards import RewardFailed
from nbtoolkit.events import Listener, Note, Step
from nbtoolkit.objectives.lessons import Lesson, Objective, without_dropout
from nbtoolkit.objectives.sft import mean_loss
from nbtoolkit.planning import Plan
from nbtoolkit.step.batches import MicroBatch
from nbtoolkit.step.options import draws_random_numbers
from nbtoolkit.step.stepper import Stepper
from nbtoolkit.training.optimiser import Optimiser
from nbtoolkit.training.ranks import Ranks
from nbtoolkit.training.schedule import Schedule
from nbtoolkit.training.stopping import Stop
from nbtoolkit.training.team import RankTeam

_EVALUATIONS = 5


class Diverged(ToolkitError):
    """The loss or the gradient is not finite."""


class TornUpdate(Exception):
    """Memory ran out halfway through an update, so training must go back to its last checkpoint."""


@dataclass
class Loop:
    plan: Plan
    schedule: Schedule
    stepper: Stepper
    objective: Objective
    optimiser: Optimiser
    rows: Examples
    eval_rows: Examples | None
    history: list[Step]
    ranks: Ranks
    stop: Stop
    progress: Listener
    on_step: Callable[[Step, float], None]
    """Receives each finished step, and the norm of its gradient."""
    best: dict[str, torch.Tensor] = field(default_factory=dict)
    """With early stopping, the adapter that had the lowest evaluation loss."""

    def __post_init__(self) -> None:
        self._has_dropout = draws_random_numbers(self.stepper.module.config, self.plan.lora_dropout)
        self._team = RankTeam(self.ranks, self.stop, self.progress, self.stepper.device)
        self._lesson: Lesson | None = None  # Kept until its step is done, so that a retry writes no answers again.
        self._best: Step | None = None
        self._failed_evaluation: RewardFailed | None = None
        self._evaluations_since_best = 0
        for step in self.history:
            self._is_best_so_far(step)

    @property
    def done(self) -> int:
        return len(self.history)

    @property
    def best_step(self) -> int | None:
        return self._best.step if self._best else None

    @property
    def is_over(self) -> bool:
        return self.done >= self.schedule.steps or self._evaluations_since_best >= (
            self.plan.early_stopping or math.inf
        )

    def run(self) -> None:
        """Take the remaining steps, giving something up each time that memory runs out."""
        self.optimiser.rewind(self.done)
        while not self.is_over:
            try:
                self.step()
            except Exception as error:
                if not hardware.is_out_of_memory(error):
                    raise
                traceback.clear_frames(error.__traceback__)
                hardware.release_cached(self.plan.device)
                self._give_up_something(error)
                if not self.optimiser.is_whole():
                    raise TornUpdate from error
                self.optimiser.rewind(self.done)
        # The last update is the only one that no later step has tried.
        with without_dropout(self.stepper):
            loss = mean_loss(self.stepper, self.rows, self.schedule.rows(self.done - 1)[:1], self._team)
        if not math.isfinite(loss):
            raise self._diverged("loss after the last update")

    def catch_up(self) -> bool:
        """Make the evaluation that a stop cut short, and say whether there was one."""
        if not self.history or self.history[-1].eval_loss is not None:
            return False
        self.history[-1] = self._evaluated(self.history[-1])
        if self._failed_evaluation:
            raise self._failed_evaluation
        self._keep_if_best()
        return self.history[-1].eval_loss is not None

    def step(self) -> None:
        """One optimiser step: the gradient over its rows, the update, and an evaluation if one is due."""
        began, number = time.perf_counter(), self.done + 1
        lesson = self._lesson = self._lesson or self.objective.lesson(
            self.schedule.rows(self.done), self.done, self._team
        )
        seeded = self.stepper.seeded(self.schedule.seed(self.done, self.ranks.rank))
        dropout = seeded if lesson.has_dropout else without_dropout(self.stepper)
        with self.stop.droppable(), dropout if self._has_dropout else contextlib.nullcontext():
            total, norm = self._gradient(lesson)
        loss, metrics = lesson.outcome(total)
        for what, value in (("loss", loss), ("gradient", norm)):
            if not math.isfinite(value):
                raise self._diverged(f"{what} of step {number}")
        rate = self.plan.learning_rate * self.schedule.rate_factor(self.done)
        self.optimiser.update(rate)
        seconds = time.perf_counter() - began
        step = self._evaluated(Step(number, self.schedule.steps, loss, rate, lesson.tokens, seconds, None, metrics))
        self.history.append(step)
        self._lesson = None
        self._keep_if_best()
        self.optimiser.recorded()
        for event in lesson.events:
            self.progress(event)
        self.on_step(step, norm)
        if self._failed_evaluation:
            raise self._failed_evaluation

    def _gradient(self, lesson: Lesson) -> tuple[float, float]:
        """Leave the step's clipped gradient on the weights, and return the summed loss and the norm before clipping.

        An fp16 step that overflows is done again at half the scale, not skipped.
        """
        optimiser, scaler = self.optimiser, self.optimiser.scaler
        was_stopped = False

        def unless_stopped(batches: list[MicroBatch]) -> Iterator[MicroBatch]:
            nonlocal was_stopped
            for batch in batches:
                if self.stop.wanted:
                    was_stopped = True
                    return
                yield batch

        while True:
            optimiser.zero_gradients()
            lanes = list(map(unless_stopped, self.stepper.lanes(lesson.rows, lesson.together)))
            total = self.stepper.add_gradients(lanes, lesson.loss, scaler.scale)
            # The loss, and how many ranks want to stop.
            totals = torch.stack([total, torch.full_like(total, was_stopped)])
            self.ranks.add_up([totals, *optimiser.gradients])
            loss, stops = totals.tolist()
            if stops:
                raise KeyboardInterrupt
            norm = optimiser.clip()
            if math.isfinite(norm) or not (scaler.is_enabled() and scaler.get_scale() >= 1 and math.isfinite(loss)):
                return loss, norm

    def _evaluated(self, step: Step) -> Step:
        """With its evaluation, if one is due. A stop or a failed reward waits until the step is recorded."""
        every = self.plan.eval_steps or math.ceil(step.total_steps / _EVALUATIONS)
        if not (self.eval_rows and (step.step % every == 0 or step.step == step.total_steps)):
            return step
        try:
            with without_dropout(self.stepper):
                loss, metrics = self.objective.held_out(step.step, self._team)
        except KeyboardInterrupt:
            self.stop.request()
            return step
        except RewardFailed as error:
            error.args = (f"On the held-out rows: {error}",)
            self._failed_evaluation = error
            return step
        if not math.isfinite(loss):
            raise self._diverged(f"evaluation loss after step {step.step}")
        return replace(step, eval_loss=loss, metrics=step.metrics | {f"eval_{name}": metrics[name] for name in metrics})

    def _is_best_so_far(self, step: Step) -> bool:
        """Take note of a step's evaluation, for early stopping."""
        if step.eval_loss is None or not self.plan.early_stopping:
            return False
        is_best = self._best is None or step.eval_loss < cast(float, self._best.eval_loss)
        self._best = step if is_best else self._best
        self._evaluations_since_best = 0 if is_best else self._evaluations_since_best + 1
        return is_best

    def _keep_if_best(self) -> None:
        if self._is_best_so_far(self.history[-1]):
            self.best = {name: weight.detach().to("cpu", copy=True) for name, weight in self.optimiser.weights.items()}

    def _give_up_something(self, error: Exception) -> None:
        stepper = self.stepper
        rows, together = (self._lesson.rows, self._lesson.together) if self._lesson else ([], 1)
        may_checkpoint = self.plan.recipe.gradient_checkpointing is not False
        if stepper.give_up_spare():
            change = "less memory spent on speed"
        elif stepper.shrink(rows, together):
            change = f"micro-batches of at most {stepper.micro_batch_tokens:,} tokens"
        elif may_checkpoint and not stepper.checkpointing:
            stepper.checkpointing, change = True, "gradient checkpointing"
        else:
            longest = max((len(row.input_ids) for row in rows), default=self.rows.max_length)
            ways = ["free memory on the device"] + ["set gradient_checkpointing='auto'"] * (not may_checkpoint)
            ways += ["set offload=True"] * (self.plan.device != "cpu" and not self.plan.offload)
            raise ToolkitError(
                f"Out of memory in step {self.done + 1}, with one {'pair' if together > 1 else 'row'} of "
                f"{longest:,} tokens at a time and nothing left to give up. To continue this run, "
                f"{' or '.join(ways)}. For a new one, lower max_length, quantize, or choose a smaller model."
            ) from error
        self.progress(
            Note(
                f"Out of memory in step {self.done + 1}; doing it again with {change}. The result is the same.",
                "warning",
            )
        )

    def _diverged(self, what: str) -> Diverged:
        plan = self.plan
        overflow = "this model overflows fp16: set dtype='bf16' or 'fp32'"
        too_fast = f"the learning rate ({plan.learning_rate:g}) is too high: try {min(plan.learning_rate / 10, 2e-4):g}"
        if not self.done:
            cause = (
                overflow
                if plan.dtype == "fp16"
                else "the model's own weights are damaged, or the device miscalculates: run `nbtoolkit doctor`"
            )
        else:
            cause = f"{too_fast}. Otherwise {overflow}" if plan.dtype == "fp16" else too_fast
        return Diverged(f"Training stopped: the {what} is not finite (NaN or infinite). Most likely {cause}.")
