"""A gated MLP, `down(activation(gate(x)) * up(x))`, that keeps less for the backward pass.

Of its four tensors of the MLP's width, it keeps `gate` and `up`, and computes the activation and the product again.
All four are (..., MLP width).
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbtoolkit.pretrained.modules import AutogradContext, DynamicModule
from nbtoolkit.step.linears import FusedLinears

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# What the families call the layer that computes `gate` and `up` at once, and the last layer.
_JOINED_NAMES = ("gate_up_proj", "input_linear")
_DOWN_NAMES = ("down_proj", "output_linear")

GateBackward = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Turns the gradient of the product into those of `gate` and `up`."""


class Gate(Protocol):
    """Computes the product `activation(gate) * up`."""

    def with_autograd(self, gate: Tensor, up: Tensor) -> Tensor:
        """The product, with its gradient left to autograd."""

    def product(self, gate: Tensor, up: Tensor) -> Tensor:
        """The product, where autograd is off."""

    def again(self, gate: Tensor, up: Tensor) -> tuple[Tensor, GateBackward]:
        """For the backward pass: the product, and the function that takes its gradient."""


@dataclass(frozen=True)
class TorchGate:
    """A `Gate` in plain torch."""

    activation: Callable[[Tensor], Tensor]
    activation_backward: Callable[[Tensor, Tensor], Tensor]
    """Takes the gradient of the activation's output, and its input."""

    def with_autograd(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.activation(gate) * up

    def product(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.activation(gate).mul_(up)

    def again(self, gate: Tensor, up: Tensor) -> tuple[Tensor, GateBackward]:
        activated = self.activation(gate)

        def backward(grad: Tensor) -> tuple[Tensor, Tensor]:
            d_up = activated.mul_(grad)
            d_gate = self.activation_backward(grad.mul_(up), gate)
            return d_gate, d_up

        return activated * up, backward


class LigerGate:
    """A `Gate` for SiLU, by Liger's Triton kernels. Their backward pass writes over `gate` and `up`.

    Before 0.8.2 they launch on the current card, which on a split model need not be the tensors'.
    """

    def __init__(self) -> None:
        from liger_kernel.ops import swiglu

        self._kernels = swiglu

    def with_autograd(self, gate: Tensor, up: Tensor) -> Tensor:
        with torch.cuda.device_of(gate):
            return self._kernels.LigerSiLUMulFunction.apply(gate, up)

    def product(self, gate: Tensor, up: Tensor) -> Tensor:
        with torch.cuda.device_of(gate):
            return self._kernels.swiglu_forward(gate.contiguous(), up.contiguous())[-1]

    def again(self, gate: Tensor, up: Tensor) -> tuple[Tensor, GateBackward]:
        torch.autograd.graph.increment_version([gate, up])  # So that a second backward pass is refused.
        gate = gate.contiguous()
        up = up.contiguous()

        def backward(grad: Tensor) -> tuple[Tensor, Tensor]:
            with torch.cuda.device_of(gate):
                return self._kernels.swiglu_backward(gate, up, grad)

        return self.product(gate, up), backward


GATES = {
    "silu": TorchGate(functional.silu, torch.ops.aten.silu_backward),
    "gelu_pytorch_tanh": TorchGate(
        functools.partial(functional.gelu, approximate="tanh"),
        functools.partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
}
"""By the activation's name in a config."""


def down_projection(mlp: nn.Module) -> DynamicModule | None:
    """A gated MLP's last linear layer. None if the module is no gated MLP."""
    return _child(mlp, _DOWN_NAMES)


def _child(module: nn.Module, names: tuple[str, ...]) -> DynamicModule | None:
    return next((child for name, child in module.named_children() if name in names), None)


def gated_forward(
    mlp: DynamicModule, down: FusedLinears, config: PretrainedConfig, *, liger: bool
) -> Callable[[Tensor], Tensor] | None:
    """A forward for `mlp`, from (..., hidden size) to the same. None if its activation is not in `GATES`.

    `down` stands for its `down_projection`.
    """
    activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", None)
    if activation not in GATES:
        return None
    kernel: Gate = LigerGate() if liger and activation == "silu" else GATES[activation]
    joined_layer = _child(mlp, _JOINED_NAMES)
    down_layer: DynamicModule = down_projection(mlp)

    def forward(x: Tensor) -> Tensor:
        if joined_layer:
            gate, up = joined_layer(x).chunk(2, -1)
        else:
            gate = mlp.gate_proj(x)
            up = mlp.up_proj(x)
        if not torch.is_grad_enabled():
            return down_layer(kernel.product(gate, up))
        if down.speed_ups().keep_mlp_activations:
            return down_layer(kernel.with_autograd(gate, up))

        # What `down` needs for its backward pass. The list is filled when the output is computed, and is held by
        # reference, so it survives where a checkpoint's second pass stops before that.
        kept: list[Tensor] = []

        def compute_output() -> Tensor:
            outputs, kept_by_down = down.forward(kernel.product(gate, up))
            kept[:] = kept_by_down
            return outputs[0]

        placeholder = _GatedDown.apply(down, kernel, kept, gate, up, *down.adapters)
        return _FillPlaceholder.apply(placeholder, compute_output)

    return forward


class _GatedDown(torch.autograd.Function):
    """The gate and the down projection. It saves the inputs and has the whole backward pass, but computes no output.

    A checkpoint's second pass ends once all is saved. With the output left to `_FillPlaceholder`, that pass computes it
    only in a model whose layer needs it for a later gradient.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        down: FusedLinears,
        kernel: Gate,
        kept: list[Tensor],
        gate: Tensor,
        up: Tensor,
        *adapters: Tensor,
    ) -> Tensor:
        """Take `gate` and `up` of (..., MLP width), and return a placeholder of (..., hidden size) with no memory."""
        ctx.save_for_backward(gate, up)
        ctx.down = down
        ctx.kernel = kernel
        ctx.kept = kept
        shape = *gate.shape[:-1], down.bases[0].out_features
        return gate.new_empty_strided(shape, [0] * len(shape), dtype=down.dtype)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Turn `grad` (..., hidden size) into the gradients of `gate`, `up` and the adapters, in their shapes."""
        gate, up = ctx.saved_tensors
        product, gate_backward = ctx.kernel.again(gate, up)
        d_product, *d_adapters = ctx.down.backward([grad], product, ctx.kept, wants_input=True)
        del product
        d_gate, d_up = gate_backward(d_product.to(up.dtype))
        return None, None, None, d_gate, d_up, *d_adapters


class _FillPlaceholder(torch.autograd.Function):
    """Gives a placeholder its values."""

    @staticmethod
    def forward(ctx: AutogradContext, placeholder: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        """Return what `compute` gives, which has the placeholder's shape."""
        return compute().detach()  # Autograd forbids in-place changes to a view made in here, and Llama 4 makes them.

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Pass `grad` on to the placeholder as it is."""
        return grad, None
