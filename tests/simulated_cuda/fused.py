"""The fused kernels that torch has for CUDA alone: variable-length attention and the RMS norm.

Each checks its arguments as CUDA's does, and then computes on the host in fp32.
"""

import functools
import itertools

import torch

aten = torch.ops.aten
_CAUSAL_FROM_THE_END = 2


def kernels_for(card):
    """Functions of host tensors, by the name of the operation."""
    return {
        "_flash_attention_forward": functools.partial(_flash, card),
        "_flash_attention_backward": _flash_backward,
        "_efficient_attention_forward": functools.partial(_efficient, card),
        "_efficient_attention_backward": _efficient_backward,
        "_fused_rms_norm": _norm,
        "_fused_rms_norm_backward": _norm_backward,
    }


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _rows(query, key, value, query_bounds, key_bounds, most_queries, most_keys, window):
    """For each row: the slices of its queries and keys, and its mask, with causality aligned at the end."""
    _require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    _require(query.stride(-1) == key.stride(-1) == value.stride(-1) == 1, "the last dimension must be contiguous")
    _require(query.shape[-1] % 8 == 0, "the head size must be a multiple of 8")
    _require(query_bounds.dtype == key_bounds.dtype == torch.int32, "cu_seqlens must have dtype int32")
    _require((query_bounds[-1], key_bounds[-1]) == (len(query), len(key)), "cu_seqlens must cover all tokens")
    _require(query_bounds.diff().max() <= most_queries and key_bounds.diff().max() <= most_keys, "max_seqlen is short")
    for queries, keys in zip(*(itertools.pairwise(ends.tolist()) for ends in (query_bounds, key_bounds)), strict=True):
        age = torch.arange(queries[0] - queries[1], 0)[:, None] - torch.arange(keys[0] - keys[1], 0)
        is_hidden = (age < 0) | (age > (torch.inf if window is None else window))
        yield slice(*queries), slice(*keys), torch.zeros(age.shape).masked_fill_(is_hidden, -torch.inf)


def _by_head(tensor):
    return tensor.float().transpose(0, 1)[None]


def _attend(query, key, value, rows, scale, window=None):
    """The output as (tokens, heads, size), and the scores' log-sum-exp as (heads, tokens)."""
    output, sums = torch.empty(query.shape, dtype=query.dtype), torch.empty(query.shape[1], len(query))
    for queries, keys, mask in _rows(query, key, value, *rows, window):
        inputs = map(_by_head, (query[queries], key[keys], value[keys]))
        own, sums[None, :, queries] = aten._scaled_dot_product_flash_attention_for_cpu(
            *inputs, attn_mask=mask, scale=scale
        )
        output[queries] = own[0].transpose(0, 1)
    return output, sums


def _gradients(grad, query, key, value, output, sums, rows, scale, window=None):
    totals = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in (query, key, value)]
    for queries, keys, mask in _rows(query, key, value, *rows, window):
        inputs = map(_by_head, (grad[queries], query[queries], key[keys], value[keys], output[queries]))
        parts = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *inputs, sums[None, :, queries], 0.0, False, attn_mask=mask, scale=scale
        )
        for total, place, part in zip(totals, (queries, keys, keys), parts, strict=True):
            total[place] = part[0].transpose(0, 1)
    return totals


def _flash(card, query, key, value, *rest, scale, window_size_left=None, window_size_right=None):
    *rows, dropout, is_causal, _ = rest
    _require(card.capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer.")
    _require(query.dtype != torch.float32, "FlashAttention only support fp16 and bf16 data type")
    assert is_causal and not dropout, "not simulated"
    return *_attend(query, key, value, rows, scale, window_size_left), *(torch.empty(0) for _ in range(3))


def _flash_backward(grad, query, key, value, output, sums, *rest, scale, window_size_left=None, window_size_right=None):
    return tuple(_gradients(grad, query, key, value, output, sums, rest[:4], scale, window_size_left))


def _efficient(card, query, key, value, bias, *rest, scale):
    rows, (dropout, mask, *keeps_sums) = rest[:4], rest[4:]
    _require(card.capability >= (8, 0) or query.dtype != torch.bfloat16, "cutlassF: no kernel found to launch!")
    _require(query.shape[2] == key.shape[2], "Expected query.size(2) == key.size(2)")
    _require(len(query) == 1, "cu_seqlen only supports batch_size=1")
    assert mask == _CAUSAL_FROM_THE_END and bias is None and not dropout, "not simulated"
    output, sums = _attend(query[0], key[0], value[0], rows, scale)
    return output[None], sums if any(keeps_sums) else sums[:, :0], torch.empty(()), torch.empty(()), *rows[2:]


def _efficient_backward(grad, query, key, value, bias, output, *rest, scale):
    totals = _gradients(grad[0], query[0], key[0], value[0], output[0], rest[4], rest[:4], scale)
    return *(total[None] for total in totals), None


def _norm(x, shape, weight, epsilon):
    _require(weight is None or weight.dtype == x.dtype, "expected the input's dtype for the weight")
    factor = x.float().square().mean(-1, keepdim=True).add(epsilon).rsqrt()
    return (x * factor * (1 if weight is None else weight)).to(x.dtype).contiguous(), factor


def _norm_backward(grad, x, shape, factor, weight, wanted):
    plain, weighted = x * factor, grad.float() * (1 if weight is None else weight)
    d_x = (weighted - plain * (weighted * plain).mean(-1, keepdim=True)) * factor
    return d_x.to(x.dtype), (grad * plain).reshape(-1, *shape).sum(0).to(x.dtype) if wanted[1] else None
