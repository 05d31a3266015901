"""Turning rows into micro-batches, which are either padded or packed.

A padded micro-batch has its rows side by side, as transformers takes them. A packed one lays them end to end, and holds
only once whatever several of them start with: a system prompt, the prompt of a pair or a group, or the earlier turns of
a conversation.

Both leave out a row's last target and all that follows it, since nothing is predicted from those tokens.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbtoolkit.data import Row, RowInputs

REPEATED_SHARE = 1 / 8
"""Attention gives each row its own copy of the shared keys and values, which takes this share of a token's memory."""
# Below this share of the tokens, sharing prefixes does not pay for those copies.
_WORTHWHILE_SHARE = 0.03
# Rows stay in one micro-batch if they share this many tokens more than all rows do.
_RELATED_TOKENS = 16
# The output head's work on a target, as a share of the layers' work on a token.
_TARGET_WORK = 0.2
# transformers' label for a token that is not a target.
_IGNORED_LABEL = -100


class Span(NamedTuple):
    """Where a row lies in a packed micro-batch."""

    places: np.ndarray
    """For each of the row's tokens, its index in the micro-batch."""
    shared: int
    """How many tokens at the start belong to an earlier row."""

    @property
    def own(self) -> np.ndarray:
        """The places of the tokens that this row added to the micro-batch."""
        return self.places[self.shared :]


@dataclass(frozen=True)
class MicroBatch:
    """The tokens of one forward pass, on the host, and which of its outputs are scored."""

    input_ids: np.ndarray
    """(1, tokens) when packed, and (rows, longest) when padded."""
    rows: list[int]
    """Which of the step's rows these are."""
    position_ids: np.ndarray
    """Each token's position in its row, in the shape of `input_ids`."""
    predictors: np.ndarray
    """(targets,): flat indices of the tokens whose output is scored. A shared token may be there several times."""
    targets: np.ndarray
    """(targets,): the token that each predictor should predict."""
    spans: Sequence[Span] = ()
    """One for each row, if they are packed."""
    inputs: Sequence[tuple[RowInputs, np.ndarray]] = ()
    """For each row that has `inputs`: those, and the flat index of each of its tokens."""


class DeviceArrays:
    """Named arrays that are made on the host and used on a device.

    Each is sent to a device at its first use there, and only once. A model may be split over several devices.
    """

    def __init__(self, **arrays: np.ndarray) -> None:
        self._arrays = arrays
        self._sent: dict[tuple[str, torch.device], Tensor] = {}

    def on(self, device: torch.device, name: str) -> Tensor:
        if (name, device) not in self._sent:
            on_host = torch.from_numpy(self._arrays[name])
            # A blocking copy would wait for all earlier work on the device.
            self._sent[name, device] = on_host.to(device, non_blocking=device.type == "cuda")
        return self._sent[name, device]


def padded(rows: Sequence[Row], budget: int, *, together: int = 1) -> list[MicroBatch]:
    """Put rows of similar length side by side, in micro-batches of up to `budget` tokens.

    The padding is on the right, where no real token can see it. Each run of `together` rows stays in one micro-batch.
    """
    tokens = [fed_tokens(row) for row in rows]
    widths = longest_of_runs([len(ids) for ids in tokens], together).tolist()
    waiting = sorted(range(len(rows)), key=lambda index: -widths[index])
    batches = []
    while waiting:
        width = widths[waiting[0]]
        count = max(1, budget // width // together) * together
        members = waiting[:count]
        waiting = waiting[count:]

        member_rows = [rows[index] for index in members]
        input_ids = np.stack([_padded_to(width, tokens[index]) for index in members])
        positions = np.tile(np.arange(width), (len(members), 1))
        places = np.arange(positions.size).reshape(positions.shape)
        predictors, targets = _predictors_and_targets(member_rows, places)
        inputs = _placed_inputs(member_rows, places)
        batches.append(MicroBatch(input_ids, members, positions, predictors, targets, inputs=inputs))
    return batches


class Packer:
    """Lays rows end to end, with each shared prefix there only once.

    In sorted order, each row shares most with the one before it, so it takes its start from that one and adds only the
    rest. Sharing ends at the first image that differs. Methods name rows by their index in `rows`.

    Args:
        share: Whether rows may share a prefix at all.
        align: Fill each micro-batch up to a multiple of this many tokens.
        together: Each run of this many rows stays in one micro-batch.
    """

    def __init__(self, rows: Sequence[Row], *, share: bool, align: int = 1, together: int = 1) -> None:
        self._rows = rows
        self._align = align
        self._together = together
        self._tokens = [fed_tokens(row) for row in rows]
        self._lengths = np.array([len(ids) for ids in self._tokens])

        self._identities = list(map(_identities, rows, self._tokens))
        order = sorted(range(len(rows)), key=lambda index: self._identities[index].tobytes())
        self._order = np.array(order)
        self._place_in_order = np.argsort(order)
        # How many tokens each row in that order shares with the next.
        self._overlaps = np.array([self._overlap(*neighbours) for neighbours in itertools.pairwise(order)], dtype=int)
        if not share or self._overlaps.sum() < _WORTHWHILE_SHARE * self._lengths.sum():
            self._overlaps[:] = 0

    @property
    def prefix(self) -> int:
        """How many tokens all rows share."""
        return int(min(self._overlaps, default=0))

    def size(self, members: Sequence[int]) -> float:
        """The memory of these rows in one micro-batch, in tokens."""
        members, shared = self._sorted(members)
        return float(self._lengths[members].sum() - (1 - REPEATED_SHARE) * shared.sum())

    def batches(self, budget: int) -> list[MicroBatch]:
        """Pack all rows into micro-batches of up to `budget` tokens."""
        return self._first_fit(self._related_sets(budget), budget)

    def batches_per_thread(self, budget: int, threads: int) -> list[list[MicroBatch]]:
        """Pack all rows into up to `threads` lists of micro-batches, with about the same work in each."""
        assigned: list[list[list[int]]] = [[] for _ in range(threads)]
        loads = [0.0] * threads
        for members in sorted(self._related_sets(budget), key=self._work, reverse=True):
            lightest = loads.index(min(loads))
            assigned[lightest].append(members)
            loads[lightest] = self._work(list(itertools.chain.from_iterable(assigned[lightest])))
        return [self._first_fit(sets, budget) for sets in assigned if sets]

    def _first_fit(self, sets: list[list[int]], budget: int) -> list[MicroBatch]:
        """Pack sets of rows by first-fit decreasing. A set that is over the budget is a micro-batch of its own."""
        bins: list[list[int]] = []
        for members in sorted(sets, key=self.size, reverse=True):
            for contents in bins:
                if self.size(contents + members) <= budget:
                    contents.extend(members)
                    break
            else:
                bins.append(list(members))
        return [self._packed(contents) for contents in bins]

    def _related_sets(self, budget: int) -> list[list[int]]:
        """Group the rows into sets that belong in one micro-batch, each within the budget if it can be."""
        least_saving = (1 - REPEATED_SHARE) * (self.prefix + _RELATED_TOKENS)
        run_starts = self._order[self._order % self._together == 0].tolist()
        sets: list[list[int]] = []
        for start in run_starts:
            run = list(range(start, start + self._together))
            if sets:
                size_apart = self.size(sets[-1]) + self.size(run)
                if self.size(sets[-1] + run) <= min(budget, size_apart - least_saving):
                    sets[-1] += run
                    continue
            sets.append(run)
        return sets

    def _packed(self, members: list[int]) -> MicroBatch:
        """Lay these rows end to end."""
        members, shared_counts = self._sorted(members)
        spans = []
        tokens = []
        positions = []
        previous_places = np.arange(0)
        used = 0
        for index, shared in zip(members, shared_counts.tolist(), strict=True):
            row_tokens = self._tokens[index]
            added = row_tokens[shared:]
            if index == members[-1]:  # The filler trails the last row, so no real token sees it.
                filler = -(used + len(added)) % self._align
                added = np.concatenate([added, np.full(filler, row_tokens[-1])])
            places = np.concatenate([previous_places[:shared], used + np.arange(len(added))])
            spans.append(Span(places, shared))
            tokens.append(added)
            positions.append(np.arange(shared, shared + len(added)).clip(max=len(row_tokens) - 1))
            previous_places = places
            used += len(added)

        member_rows = [self._rows[index] for index in members]
        row_places = [span.places for span in spans]
        predictors, targets = _predictors_and_targets(member_rows, row_places)
        inputs = _placed_inputs(member_rows, row_places)
        input_ids = np.concatenate(tokens)[None]
        position_ids = np.concatenate(positions)[None]
        return MicroBatch(input_ids, members, position_ids, predictors, targets, spans, inputs)

    def _sorted(self, members: Sequence[int]) -> tuple[list[int], np.ndarray]:
        """These rows in sorted order, and how many tokens each shares with the one before it."""
        places = np.sort(self._place_in_order[list(members)])
        shared = np.zeros(len(places), dtype=int)
        if len(places) > 1:
            # Two rows share the least that any neighbours between them share.
            shared[1:] = np.minimum.reduceat(self._overlaps[: places[-1]], places[:-1])
        return self._order[places].tolist(), shared

    def _overlap(self, first: int, second: int) -> int:
        """How many tokens at the start of two rows give the same hidden states."""
        length = min(self._lengths[first], self._lengths[second])
        is_equal = self._identities[first][:length] == self._identities[second][:length]
        return int(np.argmin(np.append(is_equal, False)))

    def _work(self, members: list[int]) -> float:
        targets = sum(int(self._rows[index].trained.sum()) for index in members)
        return self.size(members) + _TARGET_WORK * targets


def unpadded(
    ids: np.ndarray, labels: np.ndarray, mask: np.ndarray | None, positions: np.ndarray | None
) -> tuple[list[Row], list[np.ndarray]] | None:
    """Recover the rows of a batch in transformers' form. All four arrays are (lines, width).

    A line is one row that `mask` pads, or several rows at whose starts `positions` return to 0. Returns the rows, and
    for each the flat indices of its targets in `labels[:, 1:]`. Returns None if the batch is not just rows.
    """
    if mask is not None and (mask.ndim != 2 or positions is not None):
        return None
    width = ids.shape[1]
    rows = []
    target_places = []
    for line in range(len(ids)):
        real = np.arange(width) if mask is None else np.flatnonzero(mask[line])
        row_columns = [real] if positions is None else np.split(real, np.flatnonzero(positions[line] == 0))
        for columns in row_columns:
            row_positions = columns if positions is None else positions[line, columns]
            has_gap = (np.diff(row_positions) != 1).any()
            if has_gap:
                return None
            trained = labels[line, columns] != _IGNORED_LABEL
            trained[:1] = False
            if trained.any():
                rows.append(Row(ids[line, columns], trained))
                target_places.append(line * (width - 1) + columns[trained] - 1)

    recovered_targets = sum(map(len, target_places))
    all_targets = (labels[:, 1:] != _IGNORED_LABEL).sum()
    if not recovered_targets or recovered_targets != all_targets:
        return None
    return rows, target_places


def fed_tokens(row: Row) -> np.ndarray:
    """The tokens of a row that the model reads: those before its last target."""
    last_target = np.flatnonzero(row.trained)[-1]
    return np.asarray(row.input_ids[:last_target], dtype=np.int64)


def longest_of_runs(lengths: Sequence[int], together: int) -> np.ndarray:
    """For each row, the length of the longest in its run of `together` rows."""
    return np.reshape(lengths, (-1, together)).max(1).repeat(together)


def work_in(batches: Sequence[MicroBatch]) -> float:
    """A measure of the time that these micro-batches take, in tokens."""
    return sum(batch.input_ids.size + _TARGET_WORK * len(batch.targets) for batch in batches)


def _predictors_and_targets(rows: Sequence[Row], places: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Those two fields of a MicroBatch, given the flat indices of each row's tokens in it."""
    predictors = []
    targets = []
    for row, row_places in zip(rows, places, strict=True):
        predictors.append(row_places[np.flatnonzero(row.trained) - 1])
        targets.append(row.input_ids[row.trained])
    return np.concatenate(predictors), np.concatenate(targets).astype(np.int64)


def _placed_inputs(rows: Sequence[Row], places: Iterable[np.ndarray]) -> list[tuple[RowInputs, np.ndarray]]:
    return [(row.inputs, row_places) for row, row_places in zip(rows, places, strict=True) if row.inputs]


def _identities(row: Row, tokens: np.ndarray) -> np.ndarray:
    """The tokens, with a negative number from its image's digest in place of each image token."""
    if row.inputs is None:
        return tokens
    identities = tokens.copy()
    for image in row.inputs.images:
        identities[image.places] = -1 - int(image.digest[:15], 16)
    return identities


def _padded_to(width: int, array: np.ndarray) -> np.ndarray:
    """Lengthen the first axis to `width` by repeating the last entry."""
    return array[np.arange(width).clip(max=len(array) - 1)]
