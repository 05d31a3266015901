"""Which rows each optimiser step sees, and at what learning rate: pure functions of the step's number."""

from __future__ import annotations

import math

import numpy as np

from nbtoolkit.planning.workload import total_steps
from nbtoolkit.recipe import Recipe


class Schedule:
    def __init__(self, recipe: Recipe, rows: int) -> None:
        self._recipe, self._rows = recipe, rows
        self._epoch, self._order = -1, np.arange(0)
        self.steps = total_steps(recipe, rows)

    def rows(self, done: int) -> list[int]:
        """The rows of the step that follows `done` steps. An epoch's last step may be short."""
        size = self._recipe.batch_size
        epoch, step = divmod(done, math.ceil(self._rows / size))
        if epoch != self._epoch:
            # NumPy keeps this generator's stream fixed across releases, so a run resumes alike after an upgrade.
            shuffled = np.random.RandomState([self._recipe.seed, epoch]).permutation
            self._epoch, self._order = epoch, (shuffled if self._recipe.shuffle else np.arange)(self._rows)
        return self._order[step * size : (step + 1) * size].tolist()

    def rate_factor(self, done: int) -> float:
        """Linear decay without warm-up, as in trl."""
        return max(0.0, 1 - done / self.steps)

    def seed(self, done: int, rank: int) -> int:
        """Dropout is seeded anew for each step, so no random state needs saving."""
        return int(np.random.SeedSequence([self._recipe.seed, done, rank]).generate_state(1)[0])
