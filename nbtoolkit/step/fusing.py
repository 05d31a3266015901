"""Putting the fused layers into a model for the length of a block."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nbtoolkit.step.gated import gated_forward
from nbtoolkit.step.lora import FusedLinears
from nbtoolkit.step.modules import swapped
from nbtoolkit.step.norm import norm_forward
from nbtoolkit.step.options import StepOptions
from nbtoolkit.step.rotary import rotary_forward

# In the known families, the layers of each set read the same tensor.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@contextlib.contextmanager
def fused(layers: Any, config: Any, options: StepOptions, dtype: torch.dtype) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer, forward in _replacements(layers, config, options, dtype):
            stack.enter_context(swapped(layer, "forward", forward))
        yield


def _replacements(parent: Any, config: Any, options: StepOptions, dtype: torch.dtype) -> Iterator[tuple[Any, Callable]]:
    def linears(*layers: Any) -> FusedLinears | None:
        return FusedLinears.of(layers, dtype, widen=options.widen) if options.fused_lora else None

    children = dict(parent.named_children())
    for names in _SIBLINGS if options.fused_layers else ():
        if children.keys() >= set(names) and (siblings := linears(*(children[name] for name in names))):
            yield from zip(map(children.pop, names), siblings.forwards(), strict=True)
    for child in children.values():
        if alone := linears(child):
            yield child, alone.forwards()[0]
        elif options.fused_layers and type(child).__name__.endswith("RMSNorm"):
            yield child, norm_forward(child)
        elif not hasattr(child, "base_layer"):
            if options.fused_layers:
                down = linears(child.down_proj) if hasattr(child, "down_proj") else None
                if forward := gated_forward(child, down, config) if down else rotary_forward(child):
                    yield child, forward
            yield from _replacements(child, config, options, dtype)
