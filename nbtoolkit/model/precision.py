"""How a plan's arithmetic is set up: torch's settings for its GPU, and fp16 for models that overflow it."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from nbtoolkit.hardware import torch_settings
from nbtoolkit.planning import Plan
from nbtoolkit.step.linears import GUARDED, KINDS, FusedLinears

if TYPE_CHECKING:
    from transformers import PreTrainedModel

ExpertsModule = Any
"""The nn.Module that holds a mixture's experts. Each family has a class of its own, which parametrizing replaces."""


def gpu_settings(plan: Plan) -> contextlib.AbstractContextManager[None]:
    """Apply the settings of torch that a plan computes with."""
    return torch_settings.gpu_settings(plan.machine, plan.device, plan.compute_dtype)


def guard_fp16(module: PreTrainedModel, expert_names: list[str]) -> None:
    """Make fp16 safe for a family whose activations overflow it, on a card without bf16.

    The large weights stay in fp16, and the linear layers multiply in it, which is nearly all of the memory and the
    work. What lies between those products is fp32. So are the products of the experts, since their MLP is one call.
    """
    stay_in_fp16: set[Tensor] = set()
    for name in expert_names:
        path, _, leaf = name.rpartition(".")
        experts = module.get_submodule(path)
        _read_as_fp32(experts, leaf)
        stay_in_fp16.add(experts.parametrizations[leaf].original)
    for layer in list(module.modules()):
        if type(layer).__name__ in KINDS:
            vars(layer)[GUARDED] = True
            stay_in_fp16.add(layer.weight)
            # On a split model accelerate has put its own forward in front, which moves the input.
            slot = "_old_forward" if "_old_forward" in vars(layer) else "forward"
            vars(layer)[slot] = FusedLinears((layer,), (), 0, torch.float32, torch.float32).forwards()[0]
        elif isinstance(layer, nn.Embedding):
            stay_in_fp16.add(layer.weight)
            layer.register_forward_hook(lambda embedding, inputs, output: output.float())
    for weight in set(module.parameters()) - stay_in_fp16:
        weight.data = weight.data.float()


def _read_as_fp32(experts: ExpertsModule, name: str) -> None:
    """Make the attribute `name` give fp32 when it is read, while the parameter stays as it is stored."""
    if not parametrize.is_parametrized(experts, name):
        stored = getattr(experts, name)
        setattr(experts, name, nn.Parameter(torch.empty(0)))
        parametrize.register_parametrization(experts, name, nn.Identity())
        experts.parametrizations[name].original = stored
    experts.parametrizations[name].append(CastToFp32())


class CastToFp32(nn.Module):
    """The last parametrization of guarded experts."""

    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()
