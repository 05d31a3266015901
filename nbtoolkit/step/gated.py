"""The gated MLP, keeping two of its four wide tensors for the backward pass and computing the others again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nbtoolkit.step.lora import FusedLinears

# Each activation with its backward, which takes (gradient, input).
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "silu": (functional.silu, torch.ops.aten.silu_backward),
    "gelu_pytorch_tanh": (
        lambda x: functional.gelu(x, approximate="tanh"),
        lambda grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
    ),
}


def gated_forward(mlp: Any, down: FusedLinears, config: Any) -> Callable[[Tensor], Tensor] | None:
    """A forward for a known family's MLP, or None if its activation is another one."""
    activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", None)
    if activation not in _ACTIVATIONS:
        return None

    def forward(x: Tensor) -> Tensor:
        gate, up = (
            mlp.gate_up_proj(x).chunk(2, -1) if hasattr(mlp, "gate_up_proj") else (mlp.gate_proj(x), mlp.up_proj(x))
        )
        if not torch.is_grad_enabled():
            return down.outputs(_ACTIVATIONS[activation][0](gate).mul_(up))[0]
        return _GatedDown.apply(down, activation, gate, up, *down.adapters)

    return forward


class _GatedDown(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, down: FusedLinears, activation: str, gate: Tensor, up: Tensor, *adapters: Tensor) -> Tensor:
        (y,), kept = down.forward(_ACTIVATIONS[activation][0](gate).mul_(up))
        ctx.save_for_backward(gate, up, *kept)
        ctx.down, ctx.activation = down, activation
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, *kept = ctx.saved_tensors
        activate, through_activation = _ACTIVATIONS[ctx.activation]
        opened = activate(gate)
        d_product, *d_adapters = ctx.down.backward([grad], opened * up, kept, wants_input=True)
        d_product = d_product.to(up.dtype)
        d_up = opened.mul_(d_product)
        return None, None, through_activation(d_product.mul_(up), gate), d_up, *d_adapters
