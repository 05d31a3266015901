"""Products with a frozen layer's matrix, however it is stored."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nbtoolkit.step.modules import no_autocast, swapped

GUARDED = "multiplies_in_fp16"
"""Marks a layer with an fp16 weight in a model that otherwise computes in fp32."""
KINDS = ("Linear", "Conv1D", "Linear4bit", "Linear8bitLt")
# Up to this many tokens a product is bound by reading the weights, and the stock layer reads the fewest bytes.
_FEW_TOKENS = 4
# Up to this many, bitsandbytes may multiply on a GPU without unpacking the matrix. It knows when that is faster.
_FUSED_4BIT_TOKENS = 512
_SLICED_TOKENS = 128
_TYPICAL_TOKENS = 256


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


@contextlib.contextmanager
def unpacked_scales(model: Any) -> Iterator[None]:
    """Otherwise two of the three kernels that unpack a 4-bit matrix go to its scales. The values are the same."""
    from bitsandbytes.functional import QuantState, dequantize_blockwise

    with contextlib.ExitStack() as stack:
        for layer in model.modules():
            if type(layer).__name__ == "Linear4bit" and (state := layer.weight.quant_state).nested:
                scales = dequantize_blockwise(state.absmax, state.state2).add_(state.offset).float()
                plain = QuantState(scales, state.shape, state.code, state.blocksize, state.quant_type, state.dtype)
                stack.enter_context(swapped(layer.weight, "quant_state", plain))
        yield


def weight_for(base: Any, dtype: torch.dtype) -> Tensor:
    """The dense matrix as it multiplies tokens of this dtype."""
    return dense_weight(base, torch.float16 if GUARDED in vars(base) else dtype)


def frozen_output(base: Any, x: Tensor, dtype: torch.dtype, weight: Tensor | None = None) -> Tensor:
    """The output for `x` (tokens, in), in the dtype of `x`. `dtype` is the model's, and `weight` the dense one."""
    kind, bias = type(base).__name__, base.bias
    stays_4bit = weight is None and kind == "Linear4bit" and len(x) <= (_FEW_TOKENS if x.is_cpu else _FUSED_4BIT_TOKENS)
    if GUARDED in vars(base):
        scaled, largest = _within_fp16(x)
        with no_autocast(x.device):
            if stays_4bit:
                from bitsandbytes import matmul_4bit

                y = matmul_4bit(scaled, base.weight.t(), base.weight.quant_state) * largest
            else:
                y = (scaled @ (weight_for(base, x.dtype) if weight is None else weight).T) * largest
        return y if bias is None else y.add_(bias)
    if stays_4bit or (x.dtype != dtype and weight is None and len(x) <= _FEW_TOKENS and kind != "Linear8bitLt"):
        return type(base).forward(base, x.to(dtype)).to(x.dtype)
    weight = dense_weight(base, x.dtype) if weight is None else weight
    return times_transposed(x, weight) if bias is None else torch.addmm(bias.to(x.dtype), x, weight.T)


def add_input_gradient(total: Tensor | None, base: Any, grad: Tensor, weight: Tensor | None = None) -> Tensor:
    """`total` plus the gradient of the layer's input, given that of its output."""
    weight = weight_for(base, grad.dtype) if weight is None else weight
    if GUARDED not in vars(base):
        return torch.mm(grad, weight) if total is None else total.addmm_(grad, weight)
    scaled, largest = _within_fp16(grad)
    with no_autocast(grad.device):
        return (scaled @ weight) * largest if total is None else total.addcmul_(scaled @ weight, largest)


def _within_fp16(x: Tensor) -> tuple[Tensor, Tensor]:
    """fp32 tokens of any size, each divided into fp16's range, and the divisors."""
    largest = torch.linalg.vector_norm(x, torch.inf, dim=1, keepdim=True).clamp_(min=1e-30)
    return (x / largest).half(), largest


def times_transposed(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, for (tokens, in) and (out, in).

    With few tokens, as in decoding, the time goes into reading the weights. A CPU's fp32 BLAS reads them on one thread,
    or copies them first. As a batch of slices, each thread reads its own once.
    """
    if not (x.dtype == torch.float32 and x.is_cpu and len(x) <= _SLICED_TOKENS and weight.is_contiguous()):
        return torch.nn.functional.linear(x, weight)
    slices = torch.get_num_threads()
    if slices == 1 or len(weight) % slices:
        return x @ weight.T
    products = torch.bmm(weight.view(slices, -1, weight.shape[1]), x.T.expand(slices, -1, -1))
    return products.view(len(weight), -1).T.contiguous()


class PrepackedWeights:
    """Copies of frozen matrices in the layout that oneDNN multiplies by, which a CPU otherwise makes for each product.

    Each is made at its first use: one for the forward pass, and one for the backward pass.
    """

    def __init__(self) -> None:
        self._copies: dict[tuple[Any, bool], Tensor] = {}

    @staticmethod
    def suits(base: Any, x: Tensor) -> bool:
        is_plain = type(base).__name__ in ("Linear", "Conv1D") and base.weight.dtype == x.dtype
        return is_plain and x.is_cpu and len(x) > 1 and torch.backends.mkldnn.is_available()

    def output(self, base: Any, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, self._copy(base, False), base.bias, "none", [], "")

    def add_input_gradient(self, total: Tensor | None, base: Any, grad: Tensor) -> Tensor:
        if total is None:
            return torch.ops.mkldnn._linear_pointwise.default(grad, self._copy(base, True), None, "none", [], "")
        return torch.ops.mkldnn._linear_pointwise.binary(grad, total, self._copy(base, True), None, "add")

    def _copy(self, base: Any, transposed: bool) -> Tensor:
        if (base, transposed) not in self._copies:
            weight = dense_weight(base, base.weight.dtype)
            weight = (weight.T if transposed else weight).contiguous()
            self._copies[base, transposed] = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_TOKENS)
        return self._copies[base, transposed]
