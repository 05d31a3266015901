"""Putting the fused layers into a model for the length of a block."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nbtoolkit.step.gated import gated_forward
from nbtoolkit.step.lora import FusedLinear
from nbtoolkit.step.modules import swapped
from nbtoolkit.step.norm import norm_forward
from nbtoolkit.step.options import StepOptions
from nbtoolkit.step.rotary import rotary_forward


@contextlib.contextmanager
def fused(layers: Any, config: Any, options: StepOptions, dtype: torch.dtype) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer, forward in _replacements(layers, config, options, dtype):
            stack.enter_context(swapped(layer, "forward", forward))
        yield


def _replacements(parent: Any, config: Any, options: StepOptions, dtype: torch.dtype) -> Iterator[tuple[Any, Callable]]:
    def linear(layer: Any) -> FusedLinear | None:
        return FusedLinear.of(layer, dtype, widen=options.widen) if options.fused_lora else None

    for child in parent.children():
        if replacement := linear(child):
            yield child, replacement
        elif options.fused_layers and type(child).__name__.endswith("RMSNorm"):
            yield child, norm_forward(child)
        elif not hasattr(child, "base_layer"):
            if options.fused_layers:
                down = linear(child.down_proj) if hasattr(child, "down_proj") else None
                if forward := gated_forward(child, down, config) if down else rotary_forward(child):
                    yield child, forward
            yield from _replacements(child, config, options, dtype)
