"""The rotary position embedding in two passes over the queries and keys, where the stock one makes five."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_STOCK = "apply_rotary_pos_emb"


def rotary_forward(attention: Any) -> Callable[..., Any] | None:
    """This module's own forward, calling our embedding. Patching its Python module would reach other models too."""
    forward = inspect.unwrap(type(attention).forward)
    if _STOCK not in forward.__code__.co_names or "forward" in vars(attention):
        return None
    stock = forward.__globals__[_STOCK]

    def embed(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        if cos.shape[-1] != query.shape[-1]:  # Only a part of each head turns.
            return stock(query, key, cos, sin)
        cos, sin = cos[:, None].to(query.dtype), sin[:, None, :, : sin.shape[-1] // 2].to(query.dtype)
        return _Rotate.apply(query, cos, sin), _Rotate.apply(key, cos, sin)

    names = forward.__globals__ | {_STOCK: embed}
    copy = types.FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return types.MethodType(copy, attention)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    half, result = sin.shape[-1], x * cos
    result[..., :half].addcmul_(x[..., half:], sin, value=-direction)
    result[..., half:].addcmul_(x[..., :half], sin, value=direction)
    return result


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return _rotated(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.angles
        return _rotated(grad, cos, sin, -1), None, None
