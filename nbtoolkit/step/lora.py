"""A frozen linear layer and its LoRA adapter as one autograd function.

Stock peft keeps a cast copy of the input for each adapter and adds full-width temporaries. Here the adapter's product
accumulates into the base's output, and only the input and the rank-sized middle are kept. Adapters stay fp32.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nbtoolkit.step.modules import no_autocast
from nbtoolkit.step.thin import times_transposed

_BASES = ("Linear", "Conv1D", "Linear4bit", "Linear8bitLt")
# Up to this many tokens a product is bound by reading the weights, and the stock layer reads the fewest bytes.
_FEW_TOKENS = 4


def dense_weight(base: Any, dtype: torch.dtype) -> Tensor:
    """The (out, in) matrix of a plain, 4-bit or int8 layer."""
    weight, kind = base.weight, type(base).__name__
    if kind == "Linear4bit":
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(weight.data, weight.quant_state).to(dtype)
    if kind == "Linear8bitLt":
        scales = base.state.SCB if weight.SCB is None else weight.SCB
        return weight.data.to(dtype).mul_(scales[:, None] / 127)
    return (weight.T if kind == "Conv1D" else weight).to(dtype)


@dataclass(frozen=True)
class FusedLinear:
    """Stands in for a layer's forward. `a` and `b` are None where the layer has no active adapter."""

    base: Any
    a: Tensor | None
    b: Tensor | None
    scale: float
    dtype: torch.dtype
    work: torch.dtype

    @classmethod
    def of(cls, layer: Any, dtype: torch.dtype, *, widen: bool) -> FusedLinear | None:
        """None for a layer that is not a known linear one, or whose adapter is more than plain LoRA."""
        base = getattr(layer, "base_layer", layer)
        if type(base).__name__ not in _BASES:
            return None
        work = torch.float32 if widen else dtype
        if base is layer or layer.disable_adapters or layer.merged:
            return None if base is not layer and layer.merged else cls(base, None, None, 0.0, dtype, work)
        name, *others = layer.active_adapters
        if others or name not in layer.lora_A or name in layer.lora_variant or layer.lora_B[name].bias is not None:
            return None
        return cls(base, layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name], dtype, work)

    def __call__(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return _Linear.apply(x, self.a, self.b, self)
        return self.forward(x)[0]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output, and the adapter's middle for `backward`."""
        flat = x.reshape(-1, x.shape[-1])
        with no_autocast(x.device):
            kind = type(self.base).__name__
            if (
                len(flat) <= _FEW_TOKENS
                and kind != "Linear8bitLt"
                and (kind == "Linear4bit" or self.work != self.dtype)
            ):
                y = type(self.base).forward(self.base, flat.to(self.dtype)).to(self.work)
                flat = flat.to(self.work)
            else:
                flat, bias = flat.to(self.work), self.base.bias
                weight = dense_weight(self.base, self.work)
                y = times_transposed(flat, weight) if bias is None else torch.addmm(bias.to(self.work), flat, weight.T)
            middle = None
            if self.a is not None and self.b is not None:
                middle = flat @ self.a.to(self.work).T
                y.addmm_(middle, self.b.to(self.work).T, alpha=self.scale)
        return y.to(self.dtype).view(*x.shape[:-1], -1), middle

    def backward(self, grad: Tensor, x: Tensor, middle: Tensor | None, *, wants_input: bool) -> tuple[Any, Any, Any]:
        """Gradients of the input, `a` and `b`."""
        grad = grad.reshape(-1, grad.shape[-1]).to(self.work)
        d_x = grad @ dense_weight(self.base, self.work) if wants_input else None
        d_a = d_b = None
        if self.a is not None and self.b is not None and middle is not None:
            d_middle = (grad @ self.b.to(self.work)).mul_(self.scale)
            d_a = (d_middle.T @ x.reshape(-1, x.shape[-1]).to(self.work)).to(self.a.dtype)
            d_b = (grad.T @ middle).to(self.b.dtype).mul_(self.scale)
            if d_x is not None:
                d_x.addmm_(d_middle, self.a.to(self.work))
        return None if d_x is None else d_x.to(x.dtype).view(x.shape), d_a, d_b


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor | None, b: Tensor | None, linear: FusedLinear) -> Tensor:
        y, middle = linear.forward(x)
        ctx.save_for_backward(x, middle)
        ctx.linear = linear
        return y.detach()  # Autograd forbids in-place changes to a view made in here, and some models make them.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.linear.backward(grad, *ctx.saved_tensors, wants_input=ctx.needs_input_grad[0]), None
