"""RMS norm with a frozen weight, in few passes over memory and keeping only its input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def norm_forward(norm: Any) -> Callable[[Tensor], Tensor]:
    is_gemma = type(norm).__name__.startswith("Gemma")
    epsilon = norm.eps if is_gemma else norm.variance_epsilon
    # The weight is read at each call, because an offloaded layer's weights come and go.
    return lambda x: _RMSNorm.apply(x, norm.weight.float() + 1 if is_gemma else norm.weight.float(), epsilon)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = x.float()
        factor = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, factor)
        return (wide * factor).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, factor = ctx.saved_tensors
        wide, weighted = x.float(), grad.float() * weight
        along = (weighted * wide).mean(-1, keepdim=True).mul_(factor.square())
        return weighted.addcmul_(wide, along, value=-1).mul_(factor).to(x.dtype), None, None
