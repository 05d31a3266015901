"""fp16 for a family whose activations overflow it, on a card without bf16.

The large weights stay in fp16, and the linear layers multiply in it, which is nearly all of the memory and the work.
What lies between those products is fp32.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from nbtoolkit.model import experts
from nbtoolkit.step.frozen import GUARDED, KINDS
from nbtoolkit.step.linears import FusedLinears


def install(module: Any, stacked: list[str]) -> None:
    """`stacked` names the experts' parameters. Their products are fp32 too, since their MLP is one call."""
    narrow: set[Tensor] = set()
    for name in stacked:
        path, _, leaf = name.rpartition(".")
        experts.widen_at_use(owner := module.get_submodule(path), leaf)
        narrow.add(owner.parametrizations[leaf].original)
    for part in list(module.modules()):
        if type(part).__name__ in KINDS:
            vars(part)[GUARDED] = True
            narrow.add(part.weight)
            # On a split model accelerate has put its own forward in front, which moves the input.
            slot = "_old_forward" if "_old_forward" in vars(part) else "forward"
            vars(part)[slot] = FusedLinears((part,), (), 0, torch.float32, torch.float32).forwards()[0]
        elif isinstance(part, nn.Embedding):
            narrow.add(part.weight)
            part.register_forward_hook(lambda embedding, inputs, output: output.float())
    for weight in set(module.parameters()) - narrow:
        weight.data = weight.data.float()
