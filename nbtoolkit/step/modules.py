"""Finding one's way around a model, and changing it for a while."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

TORCH_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def causal_model(module: Any) -> Any:
    """The transformers model, whether or not peft wraps it."""
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def language_model(module: Any) -> Any:
    """The part that turns tokens into final hidden states, without the output head and any towers."""
    model = causal_model(module)
    inner = model.base_model if model.config.get_text_config() is model.config else model.get_decoder()
    return getattr(inner, "model", inner) if model.get_output_embeddings() in inner.children() else inner


def decoder_layers(module: Any) -> nn.ModuleList:
    """The repeated blocks of the language model: its heaviest list of modules."""
    model = causal_model(module)
    decoder = model.get_decoder() if model.config.get_text_config() is not model.config else model
    lists = list(_outermost_lists(decoder))
    return max(lists, key=lambda layers: sum(map(Tensor.numel, layers.parameters()))) if lists[1:] else lists[0]


def _outermost_lists(parent: nn.Module) -> Iterator[nn.ModuleList]:
    for child in parent.children():
        yield from [child] if isinstance(child, nn.ModuleList) else _outermost_lists(child)


def trained_weights(module: Any) -> dict[str, Tensor]:
    """The live parameters that have `requires_grad`, under the names that peft saves them by."""
    return {
        re.sub(r"(?<=magnitude_vector)\.default\.weight$|\.default\b", "", name): weight
        for name, weight in module.named_parameters()
        if weight.requires_grad
    }


def aligned(x: Tensor, align: int) -> Tensor:
    """(..., tokens, width) with tokens of zeros appended, up to a multiple of `align`."""
    missing = -x.shape[-2] % align
    return nn.functional.pad(x, (0, 0, 0, missing)) if missing else x


def is_one_cpu_token(x: Tensor) -> bool:
    """As when a CPU writes one answer. Setting an operation going then takes longer than most operations do."""
    return x.is_cpu and x.numel() == x.shape[-1] and not torch.is_grad_enabled()


def product_into(out: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    """Fill an empty `out` with `scale * left @ right`, for matrices or batches of them."""
    if out.is_mps:  # In torch 2.13, MPS reads it in spite of beta=0, which would bring NaNs in.
        out.zero_()
    return (out.addmm_ if out.dim() == 2 else out.baddbmm_)(left, right, beta=0, alpha=scale)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    if dtype == torch.float32:
        return no_autocast(device)
    return torch.autocast(device.type, dtype=dtype)


def no_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)


@contextlib.contextmanager
def swapped(target: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute on this one instance, and afterwards leave the instance exactly as it was."""
    own = vars(target)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)
