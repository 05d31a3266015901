"""Causal attention by batched matmuls, one tile of queries at a time.

It needs no special kernel, honours sliding windows and softcaps, and its memory is linear in the row's length,
because the backward pass computes each tile's probabilities again.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nbtoolkit.step.modules import no_autocast

TILE = {"cpu": 128, "gpu": 512}


@dataclass(frozen=True)
class Scoring:
    """How a layer turns queries and keys into attention weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """Takes and gives (rows, tokens, heads, head size). The queries stand at the last of the keys' positions."""
    rows, tokens, heads, size = query.shape
    key_heads = key.shape[2]

    def fold(tensor: Tensor) -> Tensor:
        """The query heads that share a key head become rows of one matrix, so keys are not repeated."""
        return tensor.reshape(rows, tensor.shape[1], key_heads, -1).transpose(1, 2).reshape(rows * key_heads, -1, size)

    output = _Tiled.apply(fold(query), fold(key), fold(value), heads // key_heads, scoring)
    return output.view(rows, key_heads, tokens, -1).transpose(1, 2).reshape(query.shape)


def _tiles(query: Tensor, key: Tensor, group: int, scoring: Scoring) -> Iterator[tuple[slice, slice, Tensor, Any]]:
    """For each tile: its queries, the keys that they can see, the probabilities and the softcap's tanh."""
    tokens = query.shape[1] // group
    prefix = key.shape[1] - tokens
    step = TILE["cpu" if query.is_cpu else "gpu"]
    for start in range(0, tokens, step):
        count = min(step, tokens - start)
        first = prefix + start
        earliest = first - scoring.window + 1 if scoring.window else -count
        queries, keys = slice(start * group, (start + count) * group), slice(max(0, earliest), first + count)
        scale = scoring.scale / (scoring.softcap or 1)
        scores = torch.baddbmm(query.new_empty(()), query[:, queries], key[:, keys].mT, beta=0, alpha=scale)
        capped = None
        if scoring.softcap:
            capped = scores.tanh_()
            scores = capped * scoring.softcap
        by_token = scores.view(len(scores), count, group, -1)
        hidden = scores.new_full((count, count), -torch.inf)
        by_token[..., -count:].add_(hidden.triu(1)[:, None])
        if earliest + count > 1:
            by_token[..., :count].add_(hidden.tril(earliest - keys.start - 1)[:, None])
        yield queries, keys, scores.softmax(-1), capped


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, group: int, scoring: Scoring) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.group, ctx.scoring = group, scoring
        with no_autocast(query.device):
            tiles = [weights @ value[:, keys] for _, keys, weights, _ in _tiles(query, key, group, scoring)]
        return torch.cat(tiles, 1) if len(tiles) > 1 else tiles[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        grad = grad.contiguous()
        d_query = torch.empty_like(query)
        d_key, d_value = torch.zeros((2, *key.shape), dtype=torch.float32, device=key.device)
        for queries, keys, weights, capped in _tiles(query, key, ctx.group, ctx.scoring):
            d_value[:, keys] += weights.mT @ grad[:, queries]
            d_weights = grad[:, queries] @ value[:, keys].mT
            d_scores = torch.ops.aten._softmax_backward_data(d_weights, weights, -1, weights.dtype)
            if capped is not None:
                d_scores = torch.ops.aten.tanh_backward(d_scores, capped)
            torch.mul(d_scores @ key[:, keys], ctx.scoring.scale, out=d_query[:, queries])
            d_key[:, keys].add_(d_scores.mT @ query[:, queries], alpha=ctx.scoring.scale)
        return d_query, d_key.to(key.dtype), d_value.to(value.dtype), None, None
