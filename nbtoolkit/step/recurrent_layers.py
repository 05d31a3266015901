"""Forwards for the layers that hybrid models have in place of attention, so that their rows can be packed.

Each computes what the family's own forward does, but leaves the passing from token to token to a `Recurrence`. All take
(tokens, hidden size) and return the same.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbtoolkit.pretrained.modules import DynamicModule, no_autocast
from nbtoolkit.step.layers import Forward, passing_on
from nbtoolkit.step.recurrence import Recurrence, ScanInputs

# What Qwen adds to the squared length of a query or a key before it divides by that length.
_UNIT_EPSILON = 1e-6
# Carries the recurrence from a decoder layer to its recurrent part, in each worker thread apart.
_recurrence: contextvars.ContextVar[Recurrence | None] = contextvars.ContextVar("recurrence", default=None)


def recurrent_part(layer: nn.Module) -> DynamicModule | None:
    """The module that a decoder layer has in place of attention, if it is of a known kind."""
    return next((child for child in layer.children() if type(child).__name__ in _FORWARDS), None)


def recurrent_forwards(layer: nn.Module) -> tuple[Forward, dict[nn.Module, Forward]]:
    """New forwards for a decoder layer of a hybrid model, and for its `recurrent_part` if it has one.

    The layer takes a `Recurrence` as its keyword `recurrence`. Without it both are stock.
    """
    layer_forward = passing_on(layer.forward, "recurrence", _recurrence)
    part = recurrent_part(layer)
    if part is None:
        return layer_forward, {}
    stock_forward = part.forward
    compute = functools.partial(_FORWARDS[type(part).__name__], part)

    def forward(hidden_states: Tensor, **kwargs: object) -> Tensor:
        recurrence = _recurrence.get()
        if recurrence is None:
            return stock_forward(hidden_states, **kwargs)
        return compute(hidden_states.flatten(0, 1), recurrence).view(hidden_states.shape)

    return layer_forward, {part: forward}


def _qwen3_5(net: DynamicModule, x: Tensor, recurrence: Recurrence) -> Tensor:
    return _gated_delta_net(net, net.in_proj_qkv(x), net.in_proj_z(x), net.in_proj_b(x), net.in_proj_a(x), recurrence)


def _qwen3_next(net: DynamicModule, x: Tensor, recurrence: Recurrence) -> Tensor:
    """The same layer with its projections joined, head by head."""
    parts = net.fix_query_key_value_ordering(net.in_proj_qkvz(x[None]), net.in_proj_ba(x[None]))
    query, key, value, z, b, a = (part[0].flatten(1) for part in parts)
    return _gated_delta_net(net, torch.cat([query, key, value], -1), z, b, a, recurrence)


def _gated_delta_net(
    net: DynamicModule, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, recurrence: Recurrence
) -> Tensor:
    """All that follows the projections, which have the names that Qwen gives them."""
    with no_autocast(qkv.device):
        convolved = functional.silu(_convolved(net.conv1d, net.layer_idx, qkv, recurrence))
        query, key, value = convolved.split([net.key_dim, net.key_dim, net.value_dim], -1)
        inputs = ScanInputs(
            query=_for_each_head(_with_length(query, net.head_k_dim, net.head_k_dim**-0.5), net.num_v_heads),
            key=_for_each_head(_with_length(key, net.head_k_dim, 1), net.num_v_heads),
            value=value.unflatten(-1, (net.num_v_heads, -1)),
            log_decay=-net.A_log.float().exp() * functional.softplus(a.float() + net.dt_bias),
            strength=b.float().sigmoid(),
        )
        output = recurrence.scan(net.layer_idx, inputs, delta_rule=True).to(z.dtype)
    gated = net.norm(output.flatten(0, 1), z.reshape(-1, net.head_v_dim))
    return net.out_proj(gated.view(len(z), -1))


def _mamba2(mixer: DynamicModule, x: Tensor, recurrence: Recurrence) -> Tensor:
    """Mamba-2 is linear attention too: its C is the query, its B the key, and its time step the strength."""
    gate, mixed, time_step = mixer.in_proj(x).split([mixer.intermediate_size, mixer.conv_dim, mixer.num_heads], -1)
    with no_autocast(x.device):
        convolved = mixer.act(_convolved(mixer.conv1d, mixer.layer_idx, mixed, recurrence))
        group_width = mixer.n_groups * mixer.ssm_state_size
        value, key, query = convolved.split([mixer.intermediate_size, group_width, group_width], -1)
        time_step = functional.softplus(time_step.float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
        inputs = ScanInputs(
            query=_for_each_head(query.unflatten(-1, (mixer.n_groups, -1)), mixer.num_heads),
            key=_for_each_head(key.unflatten(-1, (mixer.n_groups, -1)), mixer.num_heads),
            value=value.unflatten(-1, (mixer.num_heads, -1)),
            log_decay=-mixer.A_log.float().exp() * time_step,
            strength=time_step,
        )
        output = recurrence.scan(mixer.layer_idx, inputs, delta_rule=False)
        output = torch.addcmul(output, inputs.value, mixer.D.float()[:, None])
    return mixer.out_proj(mixer.norm(output.flatten(1), gate).to(x.dtype))


def _short_convolution(block: DynamicModule, x: Tensor, recurrence: Recurrence) -> Tensor:
    """LFM2's layer: a convolution between two gates, without a scan."""
    gate_in, gate_out, value = block.in_proj(x).chunk(3, -1)
    with no_autocast(x.device):
        convolved = _convolved(block.conv, block.layer_idx, gate_in * value, recurrence)
    return block.out_proj(gate_out * convolved.to(gate_out.dtype))


# By the name of the module's class.
_FORWARDS: dict[str, Callable[[DynamicModule, Tensor, Recurrence], Tensor]] = {
    "Qwen3_5GatedDeltaNet": _qwen3_5,
    "Qwen3_5MoeGatedDeltaNet": _qwen3_5,
    "Qwen3NextGatedDeltaNet": _qwen3_next,
    "GraniteMoeHybridMambaLayer": _mamba2,
    "Lfm2ShortConv": _short_convolution,
}


def _convolved(conv: DynamicModule, layer: int, x: Tensor, recurrence: Recurrence) -> Tensor:
    """What a causal, depthwise Conv1d makes of (tokens, channels), in fp32."""
    taps = conv.weight[:, 0].T.contiguous().flip(0).float()
    output = recurrence.convolve(layer, x.float(), taps)
    return output if conv.bias is None else output + conv.bias


def _with_length(x: Tensor, head_size: int, length: float) -> Tensor:
    """Divide (tokens, width) into heads, and scale each to this length."""
    heads = x.unflatten(-1, (-1, head_size))
    squared_length = torch.linalg.vector_norm(heads, dim=-1, keepdim=True).square()
    return heads * ((squared_length + _UNIT_EPSILON).rsqrt() * length)


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    """Repeat (tokens, groups, size) as (tokens, heads, size). Neighbouring heads share a group."""
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1).flatten(1, 2)
