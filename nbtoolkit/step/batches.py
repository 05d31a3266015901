"""Micro-batches, and rows in their padded form. `packing` lays them end to end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbtoolkit.data import Row


class Span(NamedTuple):
    """Where a row lies in a packed micro-batch."""

    places: np.ndarray
    """For each of the row's tokens, its index in the micro-batch."""
    shared: int
    """This many at the start are an earlier row's."""

    @property
    def own(self) -> np.ndarray:
        return self.places[self.shared :]


@dataclass(frozen=True)
class MicroBatch:
    """Tokens of shape (1, tokens) when packed and (rows, longest) when padded."""

    input_ids: np.ndarray
    rows: list[int]
    """Which of the step's rows these are."""
    position_ids: np.ndarray
    predictors: np.ndarray
    """Flat indices of the tokens whose output is scored. A shared token may be there several times."""
    targets: np.ndarray
    spans: Sequence[Span] = ()
    """One for each row, if they are packed."""


def padded(rows: Sequence[Row], budget: int, *, together: int = 1) -> list[MicroBatch]:
    """Rows of similar length side by side. The padding is on the right, where no real token can see it.

    Each run of `together` rows stays in one micro-batch.
    """
    inputs = [inputs_of(row) for row in rows]
    widths = np.reshape(list(map(len, inputs)), (-1, together)).max(1).repeat(together).tolist()
    order = sorted(range(len(rows)), key=lambda index: -widths[index])
    batches = []
    while order:
        width = widths[order[0]]
        count = max(1, budget // width // together) * together
        members, order = order[:count], order[count:]
        input_ids = np.stack([np.pad(inputs[index], (0, width - len(inputs[index])), "edge") for index in members])
        positions = np.tile(np.arange(width), (len(members), 1))
        scored = targets_of([rows[index] for index in members], np.arange(positions.size).reshape(positions.shape))
        batches.append(MicroBatch(input_ids, members, positions, *scored))
    return batches


def unpadded(ids: Any, labels: Any, mask: Any, positions: Any) -> tuple[list[Row], list[np.ndarray]] | None:
    """The rows of a batch in transformers' form, which `mask` pads or `positions` restart in; both may be None.

    With each row come the flat indices of its targets in `labels[:, 1:]`. None if the batch is not just rows.
    """
    if mask is not None and (mask.ndim != 2 or positions is not None):
        return None
    rows, places, width = [], [], ids.shape[1]
    for line in range(len(ids)):
        real = np.arange(width) if mask is None else np.flatnonzero(mask[line])
        for own in [real] if positions is None else np.split(real, np.flatnonzero(positions[line] == 0)):
            trained = (labels[line, own] != -100) & (np.arange(len(own)) > 0)
            has_gap = np.diff(own if positions is None else positions[line, own]) != 1
            if has_gap.any():
                return None
            if trained.any():
                rows.append(Row(ids[line, own], trained))
                places.append(line * (width - 1) + own[trained] - 1)
    return (rows, places) if 0 < sum(map(len, places)) == (labels[:, 1:] != -100).sum() else None


def inputs_of(row: Row) -> np.ndarray:
    """A row up to its last target: nothing is predicted from that token or from those after it."""
    return np.asarray(row.input_ids[: np.flatnonzero(row.trained)[-1]], dtype=np.int64)


def targets_of(rows: Sequence[Row], places: Any) -> tuple[np.ndarray, np.ndarray]:
    """Predictors and targets, given the flat indices of each row's tokens."""
    predictors = [own[np.flatnonzero(row.trained) - 1] for row, own in zip(rows, places, strict=True)]
    return np.concatenate(predictors), np.concatenate([row.input_ids[row.trained] for row in rows]).astype(np.int64)
