"""Where a micro-batch's queries, keys and values lie for attention by tiles.

One gather puts every tile's queries, and another every group's keys and values, into the form that a batched product
takes: a matrix for each row and key head. The query heads that share a key head are lines of the same matrix, so keys
are not repeated for them.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nbtoolkit.step.indices import Indices


@dataclass(frozen=True)
class Tile:
    slots: slice
    matrices: int
    count: int
    """Its queries in each row, which stand at the last of its keys' positions."""
    keys: slice
    window_edge: int | None
    """The diagonal below which the window hides the first keys."""

    def part(self, queries: Tensor) -> Tensor:
        return queries[self.slots].view(self.matrices, -1, queries.shape[-1])


@dataclass(frozen=True)
class Group:
    slots: slice
    matrices: int
    tiles: list[Tile]

    @property
    def is_one_tile(self) -> bool:
        """Whether a single tile sees all the keys."""
        return len(self.tiles) == 1 and not self.tiles[0].keys.start

    def part(self, pairs: Tensor) -> Tensor:
        return pairs[:, self.slots].view(2, self.matrices, -1, pairs.shape[-1])


class Layout:
    """A line is one key head of one token, and a slot is a place that a line is gathered to."""

    def __init__(self, groups: list[np.ndarray], prefix: int, key_heads: int, step: int, window: int | None) -> None:
        self.groups: list[Group] = []
        self.future = functools.cache(_future)
        self._key_heads, self._prefix_lines = key_heads, prefix * key_heads
        queries: list[np.ndarray] = []
        keys: list[np.ndarray] = []

        def place(tokens: np.ndarray, earlier: list[np.ndarray]) -> slice:
            start = sum(map(len, earlier))
            earlier.append((tokens[:, None] * key_heads + np.arange(key_heads)[:, None]).ravel())
            return slice(start, start + len(earlier[-1]))

        for number, own in enumerate(groups):
            tokens = np.hstack([np.tile(np.arange(prefix if number else 0), (len(own), 1)), own])
            matrices, length, tiles = len(own) * key_heads, tokens.shape[1], []
            start = length - own.shape[1]
            for first, stop in itertools.pairwise([start, *range(start - start % step + step, length, step), length]):
                count = stop - first
                earliest = first - window + 1 if window else -count
                edge = min(0, earliest) - 1 if earliest + count > 1 else None
                seen = slice(max(0, earliest), stop)
                tiles.append(Tile(place(tokens[:, first:stop], queries), matrices, count, seen, edge))
            self.groups.append(Group(place(tokens, keys), matrices, tiles))

        query_lines, key_lines = np.concatenate(queries), np.concatenate(keys)
        padding = np.flatnonzero(query_lines < 0)
        key_slots = np.argsort(key_lines, kind="stable")[len(padding) :]
        copies = self._prefix_lines * sum(map(len, groups))
        self._indices = Indices(
            query_lines=query_lines.clip(min=0),
            query_slots=np.argsort(query_lines)[len(padding) :],
            padding=padding,
            key_lines=key_lines.clip(min=0),
            key_slots=np.concatenate([key_slots[: copies : sum(map(len, groups))], key_slots[copies:]]),
            prefix_slots=key_slots[:copies],
        )

    def queries(self, query: Tensor, *, zero_padding: bool = False) -> Tensor:
        """(tokens, heads, head size) as (slots, heads that share a key head, head size)."""
        lines = query.reshape(query.shape[0] * self._key_heads, -1, query.shape[-1])
        slots = lines.index_select(0, self._indices.on(query.device, "query_lines"))
        return slots.index_fill_(0, self._indices.on(query.device, "padding"), 0) if zero_padding else slots

    def by_token(self, queries: Tensor) -> Tensor:
        """The way back from `queries`."""
        lines = queries.index_select(0, self._indices.on(queries.device, "query_slots"))
        return lines.view(-1, self._key_heads * lines.shape[1], lines.shape[2])

    def pairs(self, key: Tensor, value: Tensor) -> Tensor:
        """Keys and values as (2, slots, head size). Each row has a copy of the prefix's."""
        return torch.stack([key, value]).flatten(1, 2).index_select(1, self._indices.on(key.device, "key_lines"))

    def summed_by_token(self, pairs: Tensor) -> tuple[Tensor, ...]:
        """The way back from `pairs` for a gradient. Gathers are far quicker than a scatter-add."""
        lines, size = pairs.index_select(1, self._indices.on(pairs.device, "key_slots")), pairs.shape[-1]
        if self._prefix_lines:
            copies = pairs.index_select(1, self._indices.on(pairs.device, "prefix_slots"))
            lines[:, : self._prefix_lines] = copies.view(2, self._prefix_lines, -1, size).sum(2)
        return lines.view(2, -1, self._key_heads, size).unbind()


def _future(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """What hides from each of `count` queries the keys after it."""
    return torch.full((count, count), -torch.inf, dtype=dtype, device=device).triu_(1)[:, None]
