"""Stand-ins for the packages whose kernels need a GPU."""

import sys
import types

import torch


def install_flash_attn(monkeypatch, *, ignores=None):
    """flash-attn by its documented contract, one sequence at a time. It may ignore the "window" or the "softcap"."""

    def varlen(q, k, v, q_bounds, k_bounds, max_q, max_k, *, dropout_p, softmax_scale, causal, window_size, softcap):
        assert causal and not dropout_p and q_bounds.dtype == k_bounds.dtype == torch.int32
        assert (max_q, max_k) == (q_bounds.diff().max(), k_bounds.diff().max())
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        outputs = []
        for own, keys, values in zip(
            q.split(q_bounds.diff().tolist()), *(x.split(k_bounds.diff().tolist()) for x in (k, v)), strict=True
        ):
            scores = torch.einsum("qhd,khd->hqk", own, keys) * softmax_scale
            if softcap and ignores != "softcap":
                scores = softcap * torch.tanh(scores / softcap)
            age = torch.arange(len(own))[:, None] + len(keys) - len(own) - torch.arange(len(keys))
            hidden = age < 0
            if window_size[0] >= 0 and ignores != "window":
                hidden |= age > window_size[0]
            outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values))
        return torch.cat(outputs)

    monkeypatch.setitem(sys.modules, "flash_attn", types.SimpleNamespace(flash_attn_varlen_func=varlen))


def install_liger_swiglu(monkeypatch):
    """Liger's SwiGLU before 0.8.2, which launches on the current card and fails on another's memory."""

    def require_current(tensor):
        if tensor.get_device() != torch.cuda.current_device():
            raise ValueError("Pointer argument cannot be accessed from Triton")

    def forward(gate, up):
        require_current(gate)
        return gate, up, torch.nn.functional.silu(gate) * up

    def backward(gate, up, grad):
        require_current(gate)
        return torch.ops.aten.silu_backward(grad * up, gate), grad * torch.nn.functional.silu(gate)

    function = types.SimpleNamespace(apply=lambda gate, up: forward(gate, up)[-1])
    swiglu = types.SimpleNamespace(swiglu_forward=forward, swiglu_backward=backward, LigerSiLUMulFunction=function)
    monkeypatch.setitem(sys.modules, "liger_kernel", types.SimpleNamespace())
    monkeypatch.setitem(sys.modules, "liger_kernel.ops", types.SimpleNamespace(swiglu=swiglu))


def delta_rule_token_by_token(query, key, value, log_decay, strength, state, *, corrects=True):
    """The recurrence as it is defined, for (tokens, heads, ...) of one row. Gives the outputs and the last state."""
    outputs = []
    for q, k, v, g, beta in zip(query, key, value, log_decay, strength, strict=True):
        state = state * g.exp()[:, None, None]
        held = torch.einsum("hk,hkv->hv", k, state) if corrects else 0
        state = state + torch.einsum("hk,hv->hkv", k, beta[:, None] * (v - held))
        outputs.append(torch.einsum("hk,hkv->hv", q, state))
    return torch.stack(outputs), state


def install_fla(monkeypatch, *, drops_initial_state=False):
    """flash-linear-attention's gated delta rule by its documented contract, one sequence at a time."""

    def chunk_gated_delta_rule(q, k, v, *, g, beta, scale, initial_state, output_final_state, cu_seqlens):
        assert len(q) == 1 and q.dtype == k.dtype == v.dtype == torch.bfloat16 and g.dtype == torch.float32
        assert len(initial_state) == len(cu_seqlens) - 1 and cu_seqlens.dtype == torch.int64
        sequences = [x[0].float().split(cu_seqlens.diff().tolist()) for x in (q * scale, k, v, g, beta)]
        first_states = initial_state * (not drops_initial_state)
        results = [delta_rule_token_by_token(*row) for row in zip(*sequences, first_states, strict=True)]
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs)[None].to(v.dtype), torch.stack(states) if output_final_state else None

    module = types.SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", module)
