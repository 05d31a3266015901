"""Scores row by row, and the change between two models' scores on the same rows, with its 95% interval."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

# Student's t at 97.5%, as a series in one over the degrees of freedom. From two of them on it is within 1%.
_T_SERIES = (1.95996, 2.37227, 2.82250, 2.55585, 1.58953)
_T_AT_ONE = 12.706
# The least change that matters: one point of a share or of chrF, and otherwise 1% of the score, but enough to show.
_ONE_POINT = 0.01
_LEAST_CHANGE = {"chrf": 1.0, "loss": 0.01, "reward": 0.001}


@dataclass(frozen=True)
class Measure:
    """One score over a set of rows, with each row's contribution to it."""

    value: float
    parts: np.ndarray
    """One for each row that counts. Their mean is the value, and their spread is its uncertainty."""
    is_share: bool
    """Whether the score lies between 0 and 1, as accuracy does."""

    @classmethod
    def mean(cls, values: Iterable[float], *, is_share: bool = True) -> Measure:
        """The mean of one value for each row."""
        parts = np.fromiter(values, float)
        return cls(float(parts.mean()), parts, is_share)

    @classmethod
    def ratio(cls, sums: np.ndarray, counts: np.ndarray) -> Measure:
        """A mean over tokens, whose uncertainty comes from the draw of whole rows."""
        value = float(sums.sum() / counts.sum())
        with np.errstate(invalid="ignore"):
            return cls(value, value + (sums - value * counts) / counts.mean(), is_share=False)

    @classmethod
    def jackknifed(cls, value: float, without_each_row: Iterable[float]) -> Measure:
        """A share that is no mean over rows. Its parts come from its values with each row left out in turn."""
        others = np.fromiter(without_each_row, float)
        return cls(value, value + (len(others) - 1) * (others.mean() - others), is_share=True)


@dataclass(frozen=True)
class RowScores:
    """One score's values for the `rows` of the data that it applies to, which are in ascending order."""

    rows: np.ndarray
    values: np.ndarray
    is_share: bool = True
    counts: np.ndarray | None = None
    """For a mean over tokens: each row's number of tokens. `values` are then the rows' sums."""
    combine: Callable[[np.ndarray], Measure] | None = None
    """For a score that is no mean, such as macro F1: the function that computes it from the values."""

    def on_rows(self, rows: np.ndarray) -> RowScores:
        """The same score on those of `rows` that it applies to."""
        kept = np.isin(self.rows, rows)
        counts = None if self.counts is None else self.counts[kept]
        return replace(self, rows=self.rows[kept], values=self.values[kept], counts=counts)

    def measure(self) -> Measure:
        """The score over all of its rows."""
        if self.combine:
            return self.combine(self.values)
        if self.counts is not None:
            return Measure.ratio(self.values, self.counts)
        return Measure.mean(self.values, is_share=self.is_share)


@dataclass(frozen=True)
class Change:
    """A score before and after on the same rows, and the 95% interval of the difference."""

    name: str
    before: float
    after: float
    low: float
    high: float
    rows: int
    is_share: bool

    @property
    def direction(self) -> int:
        """1 if the score is better and -1 if it is worse. 0 if chance could have done it, or if it does not matter."""
        if self.name == "loss" and math.isfinite(self.before) and not math.isfinite(self.after):
            return -1
        least = _ONE_POINT if self.is_share else _ONE_POINT * max(abs(self.before), abs(self.after))
        if abs(self.after - self.before) < max(least, _LEAST_CHANGE.get(self.name, 0)):
            return 0
        rise = int(self.low > 0) - int(self.high < 0)
        return -rise if self.name == "loss" else rise


def restricted_to(scores: dict[str, RowScores], rows: set[int]) -> dict[str, RowScores]:
    """The scores on some of their rows, without any score that applies to none of those."""
    indices = np.array(sorted(rows))
    restricted = {name: values.on_rows(indices) for name, values in scores.items()}
    return {name: values for name, values in restricted.items() if len(values.rows)}


def changes(before: Mapping[str, RowScores], after: Mapping[str, RowScores]) -> dict[str, Change]:
    """The change of each score that both have, on the rows that both have it for."""
    by_name = {}
    for name in after:
        if name not in before:
            continue
        earlier = before[name].on_rows(after[name].rows)
        later = after[name].on_rows(earlier.rows)
        if not len(later.rows):
            continue
        if earlier.counts is not None and later.counts is not None and (earlier.counts != later.counts).any():
            continue  # A loss per token does not compare between tokenizers.
        first = earlier.measure()
        second = later.measure()
        low, high = interval(first, second)
        is_share = first.is_share and second.is_share
        by_name[name] = Change(name, first.value, second.value, low, high, len(later.rows), is_share)
    return by_name


def interval(before: Measure, after: Measure) -> tuple[float, float]:
    """Where the change lies, with 95% confidence, on all rows like these. Both are measured on the same rows."""
    rows = len(after.parts)
    is_share = before.is_share and after.is_share
    are_finite = math.isfinite(before.value) and math.isfinite(after.value)
    if not are_finite or (rows < 2 and not is_share):
        return -math.inf, math.inf
    differences = after.parts - before.parts
    change = after.value - before.value
    if not is_share:
        half_width = _students_t(rows - 1) * float(differences.std(ddof=1)) / math.sqrt(rows)
        return change - half_width, change + half_width
    # Agresti and Min (2005): add half a row that got worse, half a row that got better and one that stayed.
    # Without them, six rows that all got better would seem to prove a change of exactly 100 points.
    centre = float(differences.sum()) / (rows + 2)
    variance = (float(differences @ differences) + 1) / (rows + 2) - centre**2
    half_width = _students_t(rows + 1) * math.sqrt(variance) / math.sqrt(rows + 2)
    low = min(change, centre - half_width)
    high = max(change, centre + half_width)
    return max(-1.0, low), min(1.0, high)


def _students_t(degrees_of_freedom: int) -> float:
    """How many standard errors a 95% interval reaches to each side."""
    if degrees_of_freedom == 1:
        return _T_AT_ONE
    return sum(term / degrees_of_freedom**power for power, term in enumerate(_T_SERIES))
