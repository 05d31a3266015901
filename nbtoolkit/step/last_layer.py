"""The last layer's MLP on the scored tokens only: no later layer attends to the others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nbtoolkit.step.indices import Indices
from nbtoolkit.step.modules import aligned, swapped


def last_forward(layer: Any, align: int) -> Callable[..., Any]:
    """A forward for the layer that takes the `scored` keyword of the model's forward."""
    whole, mlp = layer.forward, layer.mlp.forward

    def forward(*args: Any, scored: Indices | None = None, **kwargs: Any) -> Any:
        if scored is None:
            return whole(*args, **kwargs)

        def where_scored(x: Tensor) -> Tensor:
            at = scored.on(x.device, "predictors")
            y = mlp(aligned(x.index_select(1, at), align))[:, : len(at)]
            return torch.zeros_like(x, dtype=y.dtype).index_copy_(1, at, y)

        with swapped(layer.mlp, "forward", where_scored):
            return whole(*args, **kwargs)

    return forward
