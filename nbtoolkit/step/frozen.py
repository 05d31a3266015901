"""Products with a frozen linear layer's weight, however it is stored."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nbtoolkit.step.thin import times_transposed

KINDS = ("Linear", "Conv1D", "Linear4bit", "Linear8bitLt")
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


def frozen_output(base: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The output for `x` (tokens, in), in the dtype of `x`. `dtype` is the model's."""
    if x.shape[0] <= _FEW_TOKENS:
        kind = type(base).__name__
        if kind == "Linear4bit" or (kind != "Linear8bitLt" and x.dtype != dtype):
            return type(base).forward(base, x.to(dtype)).to(x.dtype)
    weight, bias = dense_weight(base, x.dtype), base.bias
    return times_transposed(x, weight) if bias is None else torch.addmm(bias.to(x.dtype), x, weight.T)
