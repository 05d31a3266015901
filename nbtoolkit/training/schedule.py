"""Which rows each optimiser step sees, and at what learning rate: pure functions of the step's number."""

from __future__ import annotations

import math

import numpy as np

from nbtoolkit.planning.workload import epoch_order, total_steps, warmup_steps
from nbtoolkit.recipe import Recipe


class Schedule:
    def __init__(self, recipe: Recipe, rows: int, groups: np.ndarray | None = None) -> None:
        """`groups` numbers the rows from 0 upward. Those with one number are shuffled as one."""
        self._recipe, self._groups = recipe, np.arange(rows) if groups is None else groups
        self._epoch, self._order = -1, np.arange(0)
        self.steps, self._steps_per_epoch = total_steps(recipe, rows), math.ceil(rows / recipe.batch_size)

    def rows(self, done: int) -> list[int]:
        """The rows of the step that follows `done` steps. An epoch's last step may be short."""
        size = self._recipe.batch_size
        epoch, step = divmod(done, self._steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, epoch_order(self._recipe, self._groups, epoch)
        return self._order[step * size : (step + 1) * size].tolist()

    def first_epoch(self) -> list[list[int]]:
        return [self.rows(done) for done in range(min(self.steps, self._steps_per_epoch))]

    def rate_factor(self, done: int) -> float:
        """The same as transformers' schedules, whose warm-up starts at 0."""
        warmup, kind = warmup_steps(self._recipe, self.steps), self._recipe.schedule
        if done < warmup:
            return done / warmup
        share = (done - warmup) / max(1, self.steps - warmup)
        return {"linear": max(0.0, 1 - share), "cosine": (1 + math.cos(math.pi * share)) / 2, "constant": 1.0}[kind]

    def seed(self, done: int, rank: int) -> int:
        """Dropout is seeded anew for each step, so no random state needs saving."""
        return int(np.random.SeedSequence([self._recipe.seed, done, rank]).generate_state(1)[0])
