"""A few good ungated models of several sizes. Their shapes are listed, so that showing which fit needs no network."""

from __future__ import annotations

import functools
from typing import Any

_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "tie_word_embeddings",
    "max_position_embeddings",
)
_SHAPES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", 576, 1536, 30, 9, 3, 64, 49152, True, 8192),
    "HuggingFaceTB/SmolLM2-360M-Instruct": ("llama", 960, 2560, 32, 15, 5, 64, 49152, True, 8192),
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", 1536, 8960, 28, 12, 2, 128, 151936, True, 32768),
    "Qwen/Qwen3-4B-Instruct-2507": ("qwen3", 2560, 9728, 36, 32, 8, 128, 151936, True, 262144),
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", 3584, 18944, 28, 28, 4, 128, 152064, False, 32768),
}
SUGGESTED = tuple(_SHAPES)


@functools.cache
def suggested_config(name: str) -> Any:
    """None for any other model. Loading never uses this: it reads the model's own config."""
    from transformers import AutoConfig

    if name not in _SHAPES:
        return None
    family, *shape = _SHAPES[name]
    return AutoConfig.for_model(family, dtype="bfloat16", **dict(zip(_FIELDS, shape, strict=True)))
