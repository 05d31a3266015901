"""The training loop. `TrainingLoop.step` is one optimiser step, and reads from top to bottom.

A step's result does not depend on how its rows are split into micro-batches or over processes. Fitting into memory, the
retry after running out of it, resuming and data parallelism all rest on that, which is why this is not a Trainer.
"""

from __future__ import annotations

import contextlib
import math
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from nbtoolkit import hardware
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import joined, message_of, setting
from nbtoolkit.common.stopping import Stop
from nbtoolkit.data import Examples
from nbtoolkit.events import Listener, Note, Step
from nbtoolkit.methods.base import Batch, Objective
from nbtoolkit.methods.rewards import RewardFailed
from nbtoolkit.planning import Plan
from nbtoolkit.planning.workload import epoch_order, total_steps, warmup_steps
from nbtoolkit.recipe import Recipe
from nbtoolkit.step.batches import MicroBatch
from nbtoolkit.step.options import draws_random_numbers
from nbtoolkit.step.parallel import Parallel, mean_loss
from nbtoolkit.step.stepper import Stepper
from nbtoolkit.training.optimiser import Optimiser

# Without `eval_steps`, a run has about so many evaluations.
_EVALUATIONS = 5


class Diverged(ToolkitError):
    """The loss or the gradient is not finite."""


class PartialUpdate(Exception):
    """Memory ran out halfway through an update, so training must go back to its last checkpoint."""


@dataclass
class TrainingLoop:
    """Takes a run's remaining steps. `history` has the steps that are done, and grows by one with each."""

    plan: Plan
    schedule: Schedule
    stepper: Stepper
    objective: Objective
    optimiser: Optimiser
    examples: Examples
    has_eval_examples: bool
    history: list[Step]
    parallel: Parallel
    stop: Stop
    progress: Listener
    on_step: Callable[[Step, float], None]
    """Receives each finished step, and the norm of its gradient."""
    best_adapter: dict[str, torch.Tensor] = field(default_factory=dict)
    """With early stopping, the weights that had the lowest held-out loss."""

    def __post_init__(self) -> None:
        self._has_dropout = draws_random_numbers(self.stepper.module.config, self.plan.lora_dropout)
        # The batch is kept until its step is done, so that GRPO samples no answers again for a retry.
        self._batch: Batch | None = None
        self._failed_reward: RewardFailed | None = None
        self.best_step: int | None = None
        self._best_eval_loss = math.inf
        self._evaluations_since_best = 0
        for step in self.history:
            self._note_evaluation(step)

    @property
    def steps_done(self) -> int:
        return len(self.history)

    @property
    def is_over(self) -> bool:
        """Whether the last step is done, or early stopping has ended the run."""
        patience = self.plan.early_stopping or math.inf
        return self.steps_done >= self.schedule.steps or self._evaluations_since_best >= patience

    def run(self) -> None:
        """Take the remaining steps. If memory runs out, do that step again in a way that needs less."""
        self.optimiser.rewind(self.steps_done)
        while not self.is_over:
            try:
                self.step()
            except Exception as error:
                if not hardware.is_out_of_memory(error):
                    raise
                traceback.clear_frames(error.__traceback__)
                hardware.release_cached(self.plan.device)
                self._use_less_memory(error)
                if not self.optimiser.is_consistent():
                    raise PartialUpdate from error
                self.optimiser.rewind(self.steps_done)
        self._check_last_update()

    def step(self) -> None:
        """Take one optimiser step, and evaluate if that is due."""
        began = time.perf_counter()
        number = self.steps_done + 1

        # 1. The method turns the step's examples into rows and a loss.
        if self._batch is None:
            indices = self.schedule.indices(self.steps_done)
            self._batch = self.objective.batch(indices, self.steps_done)
        batch = self._batch

        # 2. Forward and backward. An fp16 step that overflows is done again at half the loss scale, not skipped.
        with self.stop.interruptible(), self._dropout_for(batch):
            while True:
                self.optimiser.zero_gradients()
                summed_loss = self._accumulate_gradients(batch)
                gradient_norm = self.optimiser.unscale_and_clip()
                has_overflowed = math.isfinite(summed_loss) and not math.isfinite(gradient_norm)
                if not (has_overflowed and self.optimiser.can_lower_loss_scale):
                    break
        loss, metrics = batch.outcome(summed_loss)
        if not math.isfinite(loss):
            raise self._diverged(f"loss of step {number}")
        if not math.isfinite(gradient_norm):
            raise self._diverged(f"gradient of step {number}")

        # 3. AdamW updates the adapter.
        learning_rate = self.plan.learning_rate * self.schedule.rate_factor(self.steps_done)
        self.optimiser.update(learning_rate)
        seconds = time.perf_counter() - began

        # 4. Evaluate, and record the step.
        step = Step(number, self.schedule.steps, loss, learning_rate, batch.tokens, seconds, metrics=metrics)
        step = self._with_evaluation(step)
        self.history.append(step)
        self._batch = None
        self._keep_adapter_if_best()
        self.optimiser.recorded()

        # 5. Report it. `on_step` also saves a checkpoint when one is due.
        for event in batch.events:
            self.progress(event)
        self.on_step(step, gradient_norm)
        if self._failed_reward:
            raise self._failed_reward

    def _accumulate_gradients(self, batch: Batch) -> float:
        """Add up the gradients of the batch's micro-batches, over all processes, and return their summed loss."""
        was_stopped = False

        def until_stopped(micro_batches: list[MicroBatch]) -> Iterator[MicroBatch]:
            nonlocal was_stopped
            for micro_batch in micro_batches:
                if self.stop.wanted:
                    was_stopped = True
                    return
                yield micro_batch

        # There is one list of micro-batches for each thread. On a GPU that is one list.
        per_thread = self.stepper.split_per_worker(batch.rows, batch.together)
        own_loss = self.stepper.add_gradients(
            [until_stopped(micro_batches) for micro_batches in per_thread], batch.loss, self.optimiser.scaler.scale
        )
        # One all-reduce carries the gradients, the loss, and how many processes want to stop.
        totals = torch.stack([own_loss, torch.full_like(own_loss, was_stopped)])
        self.parallel.add_up([totals, *self.optimiser.gradients])
        summed_loss, stopped_processes = totals.tolist()
        if stopped_processes:
            raise KeyboardInterrupt
        return summed_loss

    def _dropout_for(self, batch: Batch) -> contextlib.AbstractContextManager[None]:
        """Seed the step's dropout, or switch it off if the method wants none."""
        if not self._has_dropout:
            return contextlib.nullcontext()
        if not batch.has_dropout:
            return self.stepper.without_dropout()
        return self.stepper.seeded(self.schedule.seed(self.steps_done, self.parallel.rank))

    def evaluate_if_missed(self) -> bool:
        """Make the last step's evaluation if a stop cut it short, and say whether there was one to make."""
        if not self.history or self.history[-1].eval_loss is not None:
            return False
        self.history[-1] = self._with_evaluation(self.history[-1])
        if self._failed_reward:
            raise self._failed_reward
        self._keep_adapter_if_best()
        return self.history[-1].eval_loss is not None

    def _with_evaluation(self, step: Step) -> Step:
        """Add the held-out loss and metrics to a step, if an evaluation is due.

        A stop or a failed reward function is not raised here. It waits until the step has been recorded.
        """
        interval = self.plan.eval_steps or math.ceil(step.total_steps / _EVALUATIONS)
        is_due = step.step % interval == 0 or step.step == step.total_steps
        if not (self.has_eval_examples and is_due):
            return step
        try:
            with self.stepper.without_dropout():
                loss, metrics = self.objective.held_out(step.step)
        except KeyboardInterrupt:
            self.stop.request()
            return step
        except RewardFailed as error:
            error.args = ("On the held-out rows: " + message_of(error),)
            self._failed_reward = error
            return step
        if not math.isfinite(loss):
            raise self._diverged(f"held-out loss after step {step.step}")
        eval_metrics = {f"eval_{name}": value for name, value in metrics.items()}
        return replace(step, eval_loss=loss, metrics=step.metrics | eval_metrics)

    def _note_evaluation(self, step: Step) -> bool:
        """Count a step's evaluation towards early stopping, and say whether it is the best so far."""
        if step.eval_loss is None or not self.plan.early_stopping:
            return False
        if step.eval_loss >= self._best_eval_loss:
            self._evaluations_since_best += 1
            return False
        self.best_step = step.step
        self._best_eval_loss = step.eval_loss
        self._evaluations_since_best = 0
        return True

    def _keep_adapter_if_best(self) -> None:
        if self._note_evaluation(self.history[-1]):
            weights = self.optimiser.weights
            self.best_adapter = {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}

    def _check_last_update(self) -> None:
        """Run the final adapter on one row. A later step would have noticed a ruined update, and the last has none."""
        one_example = self.schedule.indices(self.steps_done - 1)[:1]
        with self.stepper.without_dropout():
            loss = mean_loss(self.stepper, self.examples, one_example, self.parallel)
        if not math.isfinite(loss):
            raise self._diverged("loss after the last update")

    def _use_less_memory(self, error: Exception) -> None:
        """Make the cheapest change that lowers a step's memory, or raise if none is left."""
        stepper = self.stepper
        may_checkpoint = self.plan.recipe.gradient_checkpointing is not False
        if stepper.drop_speed_ups():
            change = "less memory spent on speed"
        elif self._batch and stepper.shrink(self._batch.rows, self._batch.together):
            change = f"micro-batches of at most {stepper.micro_batch_tokens:,} tokens"
        elif may_checkpoint and not stepper.checkpointing:
            stepper.checkpointing = True
            change = "gradient checkpointing"
        else:
            raise self._out_of_memory(may_checkpoint) from error
        retry = f"Out of memory in step {self.steps_done + 1}; doing it again with {change}. The result is the same."
        self.progress(Note(retry, "warning"))

    def _out_of_memory(self, may_checkpoint: bool) -> ToolkitError:
        """The error for a step that does not fit even in its smallest form."""
        rows = self._batch.rows if self._batch else []
        longest = max((len(row.input_ids) for row in rows), default=self.examples.max_length)
        unit = "pair" if self._batch and self._batch.together > 1 else "row"
        ways = ["free memory on the device"]
        if not may_checkpoint:
            ways.append(setting("gradient_checkpointing='auto'", verb="set"))
        if self.plan.sharding:
            ways.append("launch more processes")
        elif self.parallel.world_size > 1 and not self.plan.offload:
            ways.append(setting("sharding=True", verb="set"))
        elif self.plan.device != "cpu" and not self.plan.offload:
            ways.append(setting("offload=True", verb="set"))
        return ToolkitError(
            f"Out of memory in step {self.steps_done + 1}, with one {unit} of {longest:,} tokens at a time and nothing "
            "left to give up. To continue this run, "
            + joined(" or ", ways)
            + ". For a new one, lower "
            + setting("max_length")
            + ", quantize, or choose a smaller model."
        )

    def _diverged(self, what: str) -> Diverged:
        """The error for a value that is not finite, with its likeliest cause."""
        rate = self.plan.learning_rate
        is_fp16 = self.plan.dtype == "fp16"
        overflow = "this model overflows fp16: " + setting("dtype='bf16'", verb="set") + " or 'fp32'"
        if self.steps_done:
            cause = f"the learning rate ({rate:g}) is too high: try {min(rate / 10, 2e-4):g}"
            if is_fp16:
                cause += ". Otherwise " + overflow
        elif is_fp16:
            cause = overflow
        else:
            cause = "the model's own weights are damaged, or the device miscalculates: run `nbtoolkit doctor`"
        return Diverged(f"Training stopped: the {what} is not finite (NaN or infinite). Most likely " + cause + ".")


class Schedule:
    """Which examples each step sees, at what learning rate and with what seed.

    All of that follows from the number of steps done, so a checkpoint needs no state of a sampler or scheduler.
    """

    def __init__(self, recipe: Recipe, example_count: int, groups: np.ndarray | None = None) -> None:
        """`groups` numbers the examples from 0 upward. Those with the same number are shuffled as one."""
        self._recipe = recipe
        self._groups = np.arange(example_count) if groups is None else groups
        self.steps = total_steps(recipe, example_count)
        self._steps_per_epoch = math.ceil(example_count / recipe.batch_size)
        # The order of the examples in the epoch that was asked for last.
        self._epoch = -1
        self._order = np.arange(0)

    def indices(self, steps_done: int) -> list[int]:
        """The examples of the next step. An epoch's last step may have fewer."""
        epoch, step = divmod(steps_done, self._steps_per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = epoch_order(self._recipe, self._groups, epoch)
        size = self._recipe.batch_size
        return self._order[step * size : (step + 1) * size].tolist()

    def first_epoch(self) -> list[list[int]]:
        """The examples of each step of the first epoch."""
        return [self.indices(steps_done) for steps_done in range(min(self.steps, self._steps_per_epoch))]

    def rate_factor(self, steps_done: int) -> float:
        """The next step's share of the peak learning rate, as in transformers' schedules: the warm-up starts at 0."""
        warmup = warmup_steps(self._recipe, self.steps)
        if steps_done < warmup:
            return steps_done / warmup
        progress = (steps_done - warmup) / max(1, self.steps - warmup)
        if self._recipe.schedule == "linear":
            return max(0.0, 1 - progress)
        if self._recipe.schedule == "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        return 1.0

    def seed(self, steps_done: int, rank: int) -> int:
        """The seed of the next step's dropout on this rank."""
        return int(np.random.SeedSequence([self._recipe.seed, steps_done, rank]).generate_state(1)[0])
