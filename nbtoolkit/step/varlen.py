"""Attention within packed rows by flash-attn's variable-length kernel: one call, and no padding at all."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from nbtoolkit.step.batches import MicroBatch
from nbtoolkit.step.indices import Indices
from nbtoolkit.step.routing import Scoring


class VarlenAttention:
    """The prefix is a sequence of its own, and also heads each row's keys; the kernel aligns causality at the end."""

    def __init__(self, batch: MicroBatch) -> None:
        prefix = np.arange(batch.prefix)
        ends = batch.prefix + np.cumsum(batch.lengths)
        own = [np.arange(end - length, end) for end, length in zip(ends, batch.lengths, strict=True)]
        first = [prefix] if batch.prefix else []
        queries, keys = first + own, first + [np.concatenate([prefix, tokens]) for tokens in own]
        self._has_prefix = bool(batch.prefix)
        self._longest = max(map(len, queries)), max(map(len, keys))
        self._indices = Indices(
            keys=np.concatenate(keys),
            query_bounds=np.cumsum([0, *map(len, queries)], dtype=np.int32),
            key_bounds=np.cumsum([0, *map(len, keys)], dtype=np.int32),
        )

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        from flash_attn import flash_attn_varlen_func

        if self._has_prefix:
            key, value = (tensor.index_select(0, self._indices.on(query.device, "keys")) for tensor in (key, value))
        return flash_attn_varlen_func(
            query,
            key,
            value,
            self._indices.on(query.device, "query_bounds"),
            self._indices.on(query.device, "key_bounds"),
            *self._longest,
            dropout_p=scoring.dropout,
            softmax_scale=scoring.scale,
            causal=True,
            window_size=(scoring.window - 1, 0) if scoring.window else (-1, -1),
            softcap=scoring.softcap or 0.0,
        )
