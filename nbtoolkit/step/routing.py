"""Taking a model's attention over, through transformers' attention interface."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nbtoolkit.step.modules import no_autocast

_NAME = "nbtoolkit"


@dataclass(frozen=True)
class Scoring:
    """How a layer turns queries and keys into attention weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0


@contextlib.contextmanager
def routed_attention(backbone: Any) -> Iterator[None]:
    """Have every layer call the `attend` keyword of the model's forward, in place of its own attention.

    It gets the layer's number, its queries, keys and values as (tokens, heads, head size), and its `Scoring`.
    """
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
