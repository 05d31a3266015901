"""Which models can be written as GGUF, judged from the config and the tokenizer, so that a plan can tell.

A model can if its family's record names an architecture in llama.cpp, and it has nothing that llama.cpp's version of
that architecture lacks. `exporters/gguf/` writes the file.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from nbtoolkit.pretrained.families import family_in, type_of
from nbtoolkit.pretrained.gguf_tokenizers import unknown_tokenizer

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

RopeParameters = dict[str, Any]
"""A config's `rope_parameters`."""

ORIGINAL_CONTEXT = "original_max_position_embeddings"
# The rope parameters that every type of scaling may have. Those of a multimodal rotary embedding change nothing on
# text, where its three axes all hold the same position.
_COMMON_ROPE_FIELDS = {
    "rope_type",
    "type",
    "rope_theta",
    "mrope_section",
    "mrope_interleaved",
    "max_position_embeddings",
    ORIGINAL_CONTEXT,
}
_ROPE_FIELDS_BY_TYPE = {
    "linear": {"factor"},
    "yarn": {"factor", "attention_factor", "mscale", "mscale_all_dim"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "longrope": {"factor", "attention_factor", "long_factor", "short_factor"},
    "proportional": {"partial_rotary_factor"},
}
_ROPE_FIELDS_BY_ARCHITECTURE = {
    "mistral3": {"llama_4_scaling_beta", "beta_fast", "beta_slow"},
    **{name: {"partial_rotary_factor"} for name in ("phi3", "qwen35", "qwen35moe")},
}
# A parameter with this value counts as not given.
_ROPE_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "partial_rotary_factor": 1}
# The types of rope scaling that llama.cpp has for most architectures, and for the others.
_USUAL_ROPE_TYPES = ("default", "linear", "yarn")
_ROPE_TYPES = {
    "llama": (*_USUAL_ROPE_TYPES, "llama3"),
    "phi3": ("default", "longrope"),
    "gemma3": ("default", "linear"),
    "gemma4": ("proportional",),
    "lfm2": ("default", "linear"),  # Ollama's LFM2 has another attention factor for YaRN than llama.cpp's.
}
# llama.cpp looks each of these up as one token, and puts them around SmolVLM's images.
_AROUND_AN_IMAGE = ("\n\n", "<fake_token_around_image>", "<global-img>")


def why_no_gguf(
    config: PretrainedConfig,
    tokenizer: PreTrainedTokenizerBase | None,
    *,
    trust_remote_code: bool,
    with_images: bool = False,
) -> str | None:
    """What keeps a model from being written as GGUF, as the end of "nbtoolkit does not know", or None if nothing does.

    Without a `tokenizer`, only the config is judged. A model that is trained `with_images` also needs its projector.
    """
    if with_images and (tower := unknown_tower(config, tokenizer)):
        return tower
    if trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return "its architecture, which comes from its own code"
    if not architecture_name(config):
        return f"its architecture ({type_of(config)})"
    return lacking_feature(config) or (None if tokenizer is None else unknown_tokenizer(tokenizer))


def unknown_tower(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase | None) -> str | None:
    """What keeps a model's vision tower from being written, in the form of `why_no_gguf`. Only SmolVLM's can be."""
    if config.model_type not in ("idefics3", "smolvlm"):
        cause = f"its vision tower ({config.model_type})"
    elif (vision := config.vision_config).hidden_act != "gelu_pytorch_tanh":
        cause = f"its vision tower's activation function ({vision.hidden_act})"
    elif vision.intermediate_size == vision.hidden_size:  # llama.cpp would swap the MLP's two matrices.
        cause = "a vision tower whose MLP is as wide as its layers"
    elif tokenizer is not None and any(len(tokenizer.tokenize(text)) > 1 for text in _AROUND_AN_IMAGE):
        cause = "the way its tokenizer marks an image"
    else:
        return None
    return f"{cause}, so the file would not see images"


def architecture_name(config: PretrainedConfig) -> str | None:
    """llama.cpp's name for a model's architecture. A Granite 4 without Mamba layers is one of the earlier Granites."""
    name = family_in(config).gguf
    text_config = config.get_text_config()
    if name == "granitehybrid" and all(attention_layers(text_config)):
        return "granitemoe" if text_config.num_local_experts else "granite"
    return name


def lacking_feature(config: PretrainedConfig) -> str | None:
    """What a model has that llama.cpp's version of its architecture lacks. None too if the architecture is unknown."""
    name = architecture_name(config)
    if not name:
        return None
    config = config.get_text_config()
    rope = rope_parameters(config)
    rope_type = rope.get("rope_type", "default")
    known_fields = _COMMON_ROPE_FIELDS.union(
        _ROPE_FIELDS_BY_TYPE.get(rope_type, ()), _ROPE_FIELDS_BY_ARCHITECTURE.get(name, ())
    )
    unknown_fields = sorted(set(rope) - known_fields)
    if rope_type not in _ROPE_TYPES.get(name, _USUAL_ROPE_TYPES) or unknown_fields:
        return f"its rope scaling ({', '.join([rope_type, *unknown_fields])})"

    activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "silu")
    if activation not in (("gelu_pytorch_tanh",) if name.startswith("gemma") else ("silu", "swish")):
        return f"its activation function ({activation})"
    for prefix, lacking_features in _CHECKS.items():
        if name.startswith(prefix):
            return next(lacking_features(name, config), None)
    return None


def has_rope(text_config: PretrainedConfig) -> bool:
    """Whether a model has a rotary embedding. Most hybrids of Granite 4 have no position embedding at all."""
    return text_config.model_type != "granitemoehybrid" or text_config.position_embedding_type == "rope"


def rope_parameters(text_config: PretrainedConfig) -> RopeParameters:
    """The rope parameters of the layers with full attention, without those that change nothing."""
    parameters = text_config.rope_parameters.get("full_attention", text_config.rope_parameters)
    if not has_rope(text_config):
        return {"rope_theta": parameters["rope_theta"]}
    return {name: value for name, value in parameters.items() if value not in (None, _ROPE_DEFAULTS.get(name))}


def attention_layers(text_config: PretrainedConfig) -> list[bool]:
    """For each layer of a hybrid, whether it attends."""
    return [layer_type not in ("mamba", "linear_attention", "conv") for layer_type in text_config.layer_types]


def full_attention_interval(text_config: PretrainedConfig) -> int:
    """N if the layers with full attention are every Nth, and 0 if they follow no such rule."""
    is_full = [layer_type == "full_attention" for layer_type in text_config.layer_types]
    first_full = is_full.index(True) if any(is_full) else len(is_full)
    interval = first_full + 1
    is_regular = is_full == [index % interval == first_full for index in range(len(is_full))]
    return interval if is_regular else 0


# What llama.cpp lacks, family by family. Each function takes llama.cpp's name and the language model's config.


def _lacking_for_qwen(name: str, config: PretrainedConfig) -> Iterator[str]:
    if name == "qwen2" and not _heads_add_up(config):
        yield "a Qwen2 whose heads do not add up to its width"
    if name == "qwen3moe" and (config.mlp_only_layers or config.decoder_sparse_step != 1 or not config.norm_topk_prob):
        yield "a Qwen3-MoE with dense layers, or without norm_topk_prob"
    if name.startswith("qwen35") and not full_attention_interval(config):
        yield "a Qwen3.5 whose full attention does not come at even steps"
    if name.startswith("qwen3") and config.attention_bias:
        yield "a Qwen3 with attention biases"


def _lacking_for_smollm3(name: str, config: PretrainedConfig) -> Iterator[str]:
    # In spite of its name, the config's list is true for the layers that do have a rotary embedding.
    if list(config.no_rope_layers) != [index % 4 != 3 for index in range(config.num_hidden_layers)]:
        yield "a SmolLM3 whose layers without a rotary embedding are not every fourth"


def _lacking_for_gemma(name: str, config: PretrainedConfig) -> Iterator[str]:
    if getattr(config, "attn_logit_softcapping", None) or config.attention_bias:
        yield "a Gemma with attention biases or a cap on attention"
    if config.rope_parameters["sliding_attention"].get("rope_type", "default") != "default":
        yield "a Gemma whose sliding layers have rope scaling"
    if name == "gemma3" and not full_attention_interval(config):
        yield "a Gemma 3 whose full attention does not come at even steps"


def _lacking_for_granite_hybrid(name: str, config: PretrainedConfig) -> Iterator[str]:
    if not any(attention_layers(config)):
        yield "a Granite 4 without attention"
    if config.mamba_proj_bias or not config.mamba_conv_bias:
        yield "a Granite 4 with mamba_proj_bias, or without mamba_conv_bias"
    if config.mamba_expand != 2 or 2 * config.hidden_size % config.mamba_d_state:
        yield "a Granite 4 whose Mamba layers are not twice its width, in a multiple of mamba_d_state"
    if getattr(config, "time_step_limit", None) not in (None, (0, math.inf)):
        yield "a Granite 4 with a time_step_limit"
    if config.mamba_n_groups > 1:
        from transformers.models.granitemoehybrid.modeling_granitemoehybrid import GraniteMoeHybridRMSNormGated

        # llama.cpp normalizes each group by itself, and older versions of transformers all groups together.
        if "group_size" not in inspect.signature(GraniteMoeHybridRMSNormGated).parameters:
            yield "a Granite 4 with several mamba_n_groups, as this old transformers computes it"


def _lacking_for_lfm2(name: str, config: PretrainedConfig) -> Iterator[str]:
    if len(set(attention_layers(config))) == 1:
        yield "an LFM2 without attention, or without convolutions"
    if config.conv_bias or config.conv_L_cache < 2:
        yield "an LFM2 whose convolutions have biases, or span a single token"
    if not _heads_add_up(config):
        yield "an LFM2 whose heads do not add up to its width"


def _heads_add_up(config: PretrainedConfig) -> bool:
    return getattr(config, "head_dim", None) in (None, config.hidden_size / config.num_attention_heads)


# By the beginning of the architecture's name.
_CHECKS: dict[str, Callable[[str, PretrainedConfig], Iterator[str]]] = {
    "qwen": _lacking_for_qwen,
    "smollm3": _lacking_for_smollm3,
    "gemma": _lacking_for_gemma,
    "granitehybrid": _lacking_for_granite_hybrid,
    "lfm2": _lacking_for_lfm2,
}
