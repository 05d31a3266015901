"""Above which confidence a model's labels are accurate enough to use unread, so that the rest can go to a person.

Among many possible thresholds, one always looks good by luck on the rows that chose it. So a threshold counts only if
the lower bound of its accuracy reaches the goal. tests/evaluation/test_thresholds.py holds that to a known truth.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbtoolkit.common.errors import number

# The bound's standard errors. For one threshold it would hold 93 times in 100, and for the best of many about 90 times.
_Z = 1.5
# A smaller share of the rows may well be all right in a model that is no good.
_SOME_ROWS = 0.1
_FEWEST_DECIMALS = 2
_MOST_DECIMALS = 15

_check_accuracy = number("a share above 0 and at most 1, such as 0.95", lambda value: 0 < value <= 1)


class Classified(NamedTuple):
    """What `classify` gave for one row of an evaluation."""

    label: str = ""
    confidence: float | None = None
    """None if it was not measured."""
    is_right: bool | None = None
    """None for a row that cannot tell: it has no expected answer, or it was trained on."""


class Threshold(NamedTuple):
    """Which of `classify`'s answers to accept, and what to expect of them on new rows."""

    confidence: float
    """Accept an answer whose confidence is at least this."""
    coverage: float
    """The share of the rows that are accepted."""
    accuracy: float
    """The least accuracy to expect of those on new rows. It holds about nine times in ten."""
    rows: int
    """How many of the evaluation's rows are accepted."""
    observed: float
    """The accuracy of those very rows, which flatters the threshold that they chose."""


class CoverageCurve:
    """The accuracy of the most confident answers, for each confidence that occurs, from the highest one down."""

    def __init__(self, confidences: Sequence[float], are_right: Sequence[bool]) -> None:
        self.total = len(confidences)
        # Equal confidences are accepted together or not at all.
        negated, level_of_row = np.unique(-np.array(confidences, float), return_inverse=True)
        self.confidences = -negated
        self.rows = np.cumsum(np.bincount(level_of_row))
        right = np.cumsum(np.bincount(level_of_row, np.array(are_right, float)))
        self.coverage = self.rows / self.total
        self.observed = right / self.rows
        self.at_least = _lower_bound(right, self.rows)

    def threshold(self, accuracy: float) -> Threshold | None:
        """The threshold that accepts the most rows at this accuracy. None if there is none."""
        reached = np.flatnonzero(self.at_least >= accuracy)
        if not len(reached):
            return None
        last = int(reached[-1])
        highest_refused = self.confidences[last + 1] if last + 1 < len(self.rows) else -1
        return Threshold(
            confidence=_short_decimal(float(highest_refused), float(self.confidences[last])),
            coverage=float(self.coverage[last]),
            accuracy=float(self.at_least[last]),
            rows=int(self.rows[last]),
            observed=float(self.observed[last]),
        )


def curve_of(classified: Sequence[Classified]) -> CoverageCurve | None:
    """The curve of the rows that have a confidence and were judged. None if there are none."""
    pairs = [(row.confidence, row.is_right) for row in classified if row.confidence is not None]
    judged = [(confidence, right) for confidence, right in pairs if right is not None and math.isfinite(confidence)]
    return CoverageCurve(*zip(*judged, strict=True)) if judged else None


def described(classified: Sequence[Classified], accuracy: float) -> str:
    """Say where the threshold for an accuracy lies, or why there is none."""
    goal = f"{100 * accuracy:g}% accuracy"
    curve = curve_of(classified)
    found = curve.threshold(accuracy) if curve else None
    if not found and 2 * sum(row.confidence is None for row in classified) > len(classified):
        return f"There is no threshold for {goal}: the model seldom gives a label, so train it further."
    if curve is None:
        return f"There is no threshold for {goal}: that takes rows which were not trained on."
    if found:
        return (
            f"For {goal}, accept the answers with a confidence of at least {found.confidence}. "
            f"Those are {found.coverage:.0%} of the rows ({found.rows:,} of {curve.total:,})."
        )
    needed = _rows_needed(accuracy)
    if needed is None:
        return f"No number of rows can show {goal}. Ask for less."
    if needed > curve.total:
        return f"It takes at least {needed:,} held-out rows to show {goal}, and this evaluation has {curve.total:,}."
    looks_so = ((curve.observed >= accuracy) & (curve.coverage >= _SOME_ROWS)).any()
    if looks_so:
        return f"The most confident answers reach {goal} here, but that could be chance. Evaluate on more rows."
    return f"These rows show {goal} at no confidence. Ask for less, or improve the model."


def checked_accuracy(accuracy: object) -> float:
    """The accuracy that a user asks for, as a float."""
    return float(_check_accuracy("accuracy", accuracy))


def _rows_needed(accuracy: float) -> int | None:
    """The fewest answers that can show this accuracy, if all of them are right. None if over a million."""
    rows = np.arange(1, 1_000_001)
    enough = np.flatnonzero(_lower_bound(rows, rows) >= accuracy)
    return int(rows[enough[0]]) if len(enough) else None


def _lower_bound(right: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Wilson's lower bound of each share. The half answer that it takes off keeps it honest on few rows."""
    corrected = np.maximum(right - 0.5, 0)
    spread = _Z * np.sqrt(corrected * (1 - corrected / rows) + _Z**2 / 4)
    return np.where(right > 0, (corrected + _Z**2 / 2 - spread) / (rows + _Z**2), 0)


def _short_decimal(above: float, most: float) -> float:
    """A number in this range with few decimals, so that it can be copied as it is shown."""
    for decimals in range(_FEWEST_DECIMALS, _MOST_DECIMALS):
        rounded = math.floor(most * 10**decimals) / 10**decimals
        if above < rounded <= most:
            return rounded
    return most
