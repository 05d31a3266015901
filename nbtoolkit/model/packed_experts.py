"""The experts of a mixture in 4 bits. They are 3-D parameters and no linear layers, so transformers leaves them out.

Each stack of experts becomes a parametrization of bitsandbytes, and is dequantized for one call at a time.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from nbtoolkit.model.precision import CastToFp32, ExpertsModule
from nbtoolkit.pretrained.modules import DynamicModule


def quantize_experts(experts: ExpertsModule, name: str, weight: Tensor, quantization: str, device: str) -> None:
    """Make a (experts, rows, columns) `weight` the 4-bit parameter `name`. Reading that attribute dequantizes it.

    It is quantized where it is, and then kept on `device`.
    """
    from bitsandbytes.functional import quantize_4bit
    from bitsandbytes.nn.parametrize import replace_parameter_4bit_prequantized

    packed, state = quantize_4bit(weight, compress_statistics=True, quant_type=quantization)
    setattr(experts, name, nn.Parameter(torch.empty(0)))
    with _new_forward_hooks_removed(experts):
        replace_parameter_4bit_prequantized(experts, name, state.as_dict(packed=True), torch.device(device))
    experts.parametrizations[name].original = nn.Parameter(packed.to(device), requires_grad=False)
    type(experts).forward = _forward_dequantized  # torch gives each parametrized module a class of its own.
    if "_old_forward" in vars(experts):  # On a split model, accelerate's forward moves the input and then calls this.
        experts._old_forward = types.MethodType(_forward_dequantized, experts)


@contextlib.contextmanager
def _new_forward_hooks_removed(module: nn.Module) -> Iterator[None]:
    """Remove the forward hooks that are added in this block.

    bitsandbytes' hooks switch torch's process-wide cache of parametrizations on before a call and off after it. An
    interrupt skips the second, and in 0.49 so does a checkpoint that stops early. All experts then stay dequantized.
    """
    before = {*module._forward_pre_hooks, *module._forward_hooks}
    yield
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in hooks.keys() - before:
            del hooks[key]


def _forward_dequantized(experts: ExpertsModule, /, *args: Tensor, **kwargs: object) -> Tensor:
    """Run the stock forward on a temporary copy of the module, whose weights are dequantized once for this call.

    Where the tokens have chosen few of the experts, as in decoding, the copy has only those.
    """
    stand_in: nn.Module = object.__new__(parametrize.type_before_parametrizations(experts))
    vars(stand_in).update(vars(experts))
    if not _may_leave_experts_packed(experts, args):
        vars(stand_in).update({name: getattr(experts, name) for name in experts.parametrizations})
        return type(stand_in).forward(stand_in, *args, **kwargs)

    hidden_states, top_k_index, top_k_weights = args
    chosen, index_among_chosen = top_k_index.unique(return_inverse=True)
    vars(stand_in)["num_experts"] = len(chosen)
    for name, steps in experts.parametrizations.items():
        vars(stand_in)[name] = _dequantize_some(steps, chosen)
    for name, bias in experts.named_parameters(recurse=False):
        vars(stand_in)[name] = bias[chosen]
    return type(stand_in).forward(stand_in, hidden_states, index_among_chosen, top_k_weights, **kwargs)


def _may_leave_experts_packed(experts: ExpertsModule, args: tuple[Tensor, ...]) -> bool:
    """Whether this call is likely to use few experts, and all that they compute with can be cut along that axis."""
    has_usual_interface = hasattr(experts, "has_gate") and len(args) == 3  # transformers' ExpertsInterface
    if torch.is_grad_enabled() or not has_usual_interface or args[1].numel() > experts.num_experts:
        return False
    for name, weight in experts.named_parameters():
        is_bias_for_each = "." not in name and len(weight) == experts.num_experts
        if not (is_bias_for_each or name.startswith("parametrizations.")):
            return False
    for dequantize, *later_steps in experts.parametrizations.values():
        state = dequantize.quant_state
        has_adapter = not all(isinstance(step, CastToFp32) for step in later_steps)
        if has_adapter or state.shape[1:].numel() % state.blocksize:
            return False
    return True


def _dequantize_some(steps: DynamicModule, chosen: Tensor) -> Tensor:
    """The `chosen` (count,) experts of a 4-bit stack, as (count, rows, columns)."""
    from bitsandbytes.functional import QuantState, dequantize_4bit

    dequantize, *later_steps = steps
    state = dequantize.quant_state
    blocks_each = state.shape[1:].numel() // state.blocksize
    blocks = (chosen[:, None] * blocks_each + torch.arange(blocks_each, device=chosen.device)).flatten()
    # A block's scale is an 8-bit code, times the scale of a block of such codes, plus their mean.
    outer = state.state2
    scales = outer.code[state.absmax[blocks].long()] * outer.absmax[blocks // outer.blocksize] + state.offset
    shape = torch.Size([len(chosen), *state.shape[1:]])
    packed = steps.original.view(state.shape[0], -1)[chosen].view(-1, 1)
    weight = dequantize_4bit(
        packed, QuantState(scales, shape, state.code, state.blocksize, state.quant_type, state.dtype)
    )
    for step in later_steps:
        weight = step(weight)
    return weight
