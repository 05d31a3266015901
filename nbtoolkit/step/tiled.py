"""Causal attention by batched matmuls, one tile of queries at a time.

It needs no special kernel, honours sliding windows and softcaps, and skips the keys that a tile cannot see. Its memory
is linear in the row's length, because the backward pass computes the probabilities again, but for a row's first tiles.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nbtoolkit.step.modules import no_autocast
from nbtoolkit.step.options import CPU_TILE, KEPT_KEYS

_GPU_TILE = 512


@dataclass(frozen=True)
class Scoring:
    """How a layer turns queries and keys into attention weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0


@dataclass(frozen=True)
class _Tile:
    queries: slice
    keys: slice
    count: int
    window_edge: int | None
    """The diagonal below which the window hides the first keys."""


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """Takes and gives (rows, tokens, heads, head size). The queries stand at the last of the keys' positions."""
    rows, tokens, heads, size = query.shape
    key_heads = key.shape[2]

    def fold(tensor: Tensor) -> Tensor:
        """The query heads that share a key head become rows of one matrix, so keys are not repeated."""
        return tensor.reshape(rows, tensor.shape[1], key_heads, -1).transpose(1, 2).reshape(rows * key_heads, -1, size)

    tiles = _tiles(tokens, key.shape[1], heads // key_heads, CPU_TILE if query.is_cpu else _GPU_TILE, scoring.window)
    output = _Tiled.apply(fold(query), fold(key), fold(value), tiles, scoring)
    return output.view(rows, key_heads, tokens, -1).transpose(1, 2).reshape(query.shape)


def _tiles(tokens: int, keys: int, group: int, step: int, window: int | None) -> list[_Tile]:
    tiles = []
    for start in range(0, tokens, step):
        count, first = min(step, tokens - start), keys - tokens + start
        earliest = first - window + 1 if window else -count
        edge = min(0, earliest) - 1 if earliest + count > 1 else None
        queries = slice(start * group, (start + count) * group)
        tiles.append(_Tile(queries, slice(max(0, earliest), first + count), count, edge))
    return tiles


@functools.lru_cache(maxsize=1)
def _future(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((size, size), -torch.inf, dtype=dtype, device=device).triu_(1)[:, None]


def _probabilities(query: Tensor, key: Tensor, tile: _Tile, scoring: Scoring) -> tuple[Tensor, Tensor | None]:
    """A tile's attention weights, and the softcap's tanh."""
    scale, count, capped = scoring.scale / (scoring.softcap or 1), tile.count, None
    scores = torch.baddbmm(query.new_empty(()), query[:, tile.queries], key[:, tile.keys].mT, beta=0, alpha=scale)
    if scoring.softcap:
        capped = scores.tanh_()
        scores = capped * scoring.softcap
    by_token = scores.view(len(scores), count, -1, scores.shape[-1])
    future = _future(CPU_TILE if query.is_cpu else _GPU_TILE, scores.dtype, scores.device)
    by_token[..., -count:].add_(future[:count, :, :count])
    if tile.window_edge is not None:
        by_token[..., :count].add_(scores.new_full((count, count), -torch.inf).tril_(tile.window_edge)[:, None])
    return scores.softmax(-1), capped


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: list[_Tile], scoring: Scoring) -> Tensor:
        outputs, kept = [], []
        may_keep = query.is_cpu and not scoring.softcap and any(ctx.needs_input_grad)
        with no_autocast(query.device):
            for tile in tiles:
                weights, _ = _probabilities(query, key, tile, scoring)
                outputs.append(torch.bmm(weights, value[:, tile.keys]))
                kept.append(weights if may_keep and tile.keys.stop <= KEPT_KEYS else None)
        ctx.save_for_backward(query, key, value, *kept)
        ctx.tiles, ctx.scoring = tiles, scoring
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        grad, scale = grad.contiguous(), ctx.scoring.scale
        d_query = torch.empty_like(query)
        d_key, d_value = torch.zeros((2, *key.shape), dtype=torch.float32, device=key.device)
        for tile, saved in zip(ctx.tiles, kept, strict=True):
            weights, capped = _probabilities(query, key, tile, ctx.scoring) if saved is None else (saved, None)
            d_output = grad[:, tile.queries]
            d_value[:, tile.keys].add_(torch.bmm(weights.mT, d_output))
            d_weights = torch.bmm(d_output, value[:, tile.keys].mT)
            d_scores = torch.ops.aten._softmax_backward_data(d_weights, weights, -1, weights.dtype)
            if capped is not None:
                d_scores = torch.ops.aten.tanh_backward(d_scores, capped)
            torch.mul(torch.bmm(d_scores, key[:, tile.keys]), scale, out=d_query[:, tile.queries])
            d_key[:, tile.keys].add_(torch.bmm(d_scores.mT, query[:, tile.queries]), alpha=scale)
        return d_query, d_key.to(key.dtype), d_value.to(value.dtype), None, None
