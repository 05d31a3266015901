"""Attention within each row of a packed micro-batch.

Rows of similar length are laid side by side and padded on the right, so a few calls serve any number of rows, and
causality alone keeps the padding unseen: no mask depends on the rows.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nbtoolkit.step.batches import MicroBatch
from nbtoolkit.step.modules import no_autocast
from nbtoolkit.step.options import StepOptions
from nbtoolkit.step.tiled import Scoring, tiled_attention

_NAME = "nbtoolkit"
_SIMILAR_LENGTH = 0.75
_FREE_PADDING = 12


@contextlib.contextmanager
def routed_attention(backbone: Any) -> Iterator[None]:
    """Have every layer call the `attend` keyword of the model's forward, in place of its own attention."""
    from transformers import AttentionInterface

    AttentionInterface.register(_NAME, _route)
    stock = backbone.config._attn_implementation
    backbone.config._attn_implementation = _NAME
    try:
        yield
    finally:
        backbone.config._attn_implementation = stock


def _route(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **kwargs: Any) -> tuple[Tensor, None]:
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    scoring = Scoring(scale, kwargs.get("sliding_window"), kwargs.get("softcap"), kwargs.get("dropout", 0.0))
    by_token = (tensor.transpose(1, 2).flatten(0, 1).to(value.dtype) for tensor in (query, key, value))
    with no_autocast(query.device):
        output = kwargs["attend"](module.layer_idx, *by_token, scoring)
    return output.unflatten(0, (len(query), -1)), None


class Indices:
    """Index arrays, each sent to a device once: a model may be split over several."""

    def __init__(self, **arrays: np.ndarray) -> None:
        self._arrays = arrays
        self._sent: dict[tuple[str, torch.device], Tensor] = {}

    def on(self, device: torch.device, name: str) -> Tensor:
        if (name, device) not in self._sent:
            # A blocking copy would wait for all earlier work on the device.
            self._sent[name, device] = torch.from_numpy(self._arrays[name]).to(
                device, non_blocking=device.type == "cuda"
            )
        return self._sent[name, device]


class GroupedAttention:
    """Called by each layer with tensors of shape (tokens, heads, head size)."""

    def __init__(self, batch: MicroBatch, options: StepOptions) -> None:
        self._options, self._prefix = options, batch.prefix
        self._groups = [(1, batch.prefix)] if batch.prefix else []  # (rows, width)
        token_of_slot = [np.arange(batch.prefix)]
        start = batch.prefix
        for lengths in _similar(batch.lengths):
            width = max(lengths) + -max(lengths) % options.align
            self._groups.append((len(lengths), width))
            for length in lengths:
                token_of_slot += [np.arange(start, start + length), np.full(width - length, -1)]
                start += length
        tokens = np.concatenate(token_of_slot)
        self._has_padding = bool((tokens < 0).any())
        self._indices = Indices(
            tokens=tokens.clip(min=0), slots=np.flatnonzero(tokens >= 0), padding=np.flatnonzero(tokens < 0)
        )

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        queries, keys, values = (self._side_by_side(tensor) for tensor in (query, key, value))
        outputs = []
        for number, (own_query, *own) in enumerate(zip(queries, keys, values, strict=True)):
            if self._prefix and number:
                shared = (tensor[0].expand(len(own_query), -1, -1, -1) for tensor in (keys, values))
                own = [torch.cat(pair, 1) for pair in zip(shared, own, strict=True)]
            outputs.append(self._attend(own_query, own[0], own[1], scoring).flatten(0, 1))
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        if self._has_padding:
            slots, tokens, padding = (self._indices.on(query.device, name) for name in ("slots", "tokens", "padding"))
            output = _Rearrange.apply(output, slots, tokens, padding)
        return output

    def _side_by_side(self, tensor: Tensor) -> list[Tensor]:
        if self._has_padding:
            tokens, slots = (self._indices.on(tensor.device, name) for name in ("tokens", "slots"))
            tensor = _Rearrange.apply(tensor, tokens, slots, None)
        parts = tensor.split([rows * width for rows, width in self._groups]) if len(self._groups) > 1 else [tensor]
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._groups, strict=True)]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        dtype = query.dtype
        if self._options.widen:
            query, key, value = query.float(), key.float(), value.float()
        needs_mask = scoring.window is not None and key.shape[1] > scoring.window
        prefers_tiles = self._options.attention == "matmul" and query.shape[1] > self._options.sdpa_up_to
        use_tiles = prefers_tiles or scoring.softcap or needs_mask
        kernel = tiled_attention if use_tiles and not scoring.dropout else _sdpa
        return kernel(query, key, value, scoring).to(dtype)


def _similar(lengths: list[int]) -> list[list[int]]:
    groups: list[list[int]] = []
    for length in lengths:
        if groups and length >= min(_SIMILAR_LENGTH * groups[-1][0], groups[-1][0] - _FREE_PADDING):
            groups[-1].append(length)
        else:
            groups.append([length])
    return groups


def _sdpa(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    queries, keys = query.shape[1], key.shape[1]
    mask: Any = None
    windowed = scoring.window is not None and keys > scoring.window
    if windowed or (keys > queries and not query.is_cuda):
        mask = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
        mask = mask.triu(keys - queries - (scoring.window or keys) + 1)
    elif keys > queries:
        from torch.nn.attention.bias import causal_lower_right

        mask = causal_lower_right(queries, keys)
    group = query.shape[2] // key.shape[2]
    if group > 1 and not query.is_cpu:  # The memory-efficient GPU kernel takes no grouped heads.
        key, value, group = key.repeat_interleave(group, 2), value.repeat_interleave(group, 2), 1
    return functional.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=mask,
        dropout_p=scoring.dropout,
        is_causal=mask is None,
        scale=scoring.scale,
        enable_gqa=group > 1,
    ).transpose(1, 2)


class _Rearrange(torch.autograd.Function):
    """A gather whose gradient is the opposite gather, which is far quicker than autograd's scatter-add."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, there: Tensor, back: Tensor, unused: Tensor | None) -> Tensor:
        ctx.back, ctx.unused = back, unused
        return tensor.index_select(0, there)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.index_select(0, ctx.back)
        return grad if ctx.unused is None else grad.index_fill_(0, ctx.unused, 0), None, None, None
