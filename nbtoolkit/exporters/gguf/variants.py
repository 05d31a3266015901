"""The architectures that depart from Llama's, each as a subclass of `Architecture`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nbtoolkit.exporters.gguf.architecture import Architecture, Part, Transform, gate_and_up
from nbtoolkit.pretrained.families import family_in
from nbtoolkit.pretrained.gguf_support import (
    ORIGINAL_CONTEXT,
    attention_layers,
    full_attention_interval,
    has_rope,
)

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PretrainedConfig


def architecture_of(config: PretrainedConfig) -> Architecture:
    """The architecture of a model against which `why_no_gguf` has nothing."""
    return _SUBCLASSES.get(str(family_in(config).gguf), Architecture)(config)


class _Ministral3(Architecture):
    """Ministral 3, which scales its queries by their position, as Llama 4 does."""

    def write(self, writer: GGUFWriter) -> None:
        super().write(writer)
        parameters = self.rope.parameters
        writer.add_rope_scaling_yarn_beta_fast(parameters.get("beta_fast", 32.0))
        writer.add_rope_scaling_yarn_beta_slow(parameters.get("beta_slow", 1.0))
        writer.add_attn_temperature_scale(parameters.get("llama_4_scaling_beta", 0.0))
        if self.rope.type != "yarn":  # With yarn, the rope has written it already.
            writer.add_rope_scaling_orig_ctx_len(parameters[ORIGINAL_CONTEXT])


class _Phi3(Architecture):
    """Phi-3 and Phi-4, which may rotate only a part of each head."""

    def write(self, writer: GGUFWriter) -> None:
        super().write(writer)
        writer.add_sliding_window(0)


class _Gemma3(Architecture):
    """Gemma 3, in which most layers attend within a sliding window, and have a rotary embedding of their own."""

    applies_sliding_window = True

    def write(self, writer: GGUFWriter) -> None:
        super().write(writer)
        writer.add_sliding_window(self.config.sliding_window)
        writer.add_sliding_window_pattern(self.window_pattern())
        writer.add_rope_freq_base_swa(float(self.config.rope_parameters["sliding_attention"]["rope_theta"]))
        if logit_cap := getattr(self.config, self.family.logit_cap or "", None):
            writer.add_final_logit_softcapping(logit_cap)

    def window_pattern(self) -> int | list[bool]:
        """Which layers have the window: all but every Nth, or a flag for each."""
        return full_attention_interval(self.config)

    def transforms(self, gguf_name: str) -> Iterator[Transform]:
        yield from super().transforms(gguf_name)
        if self.name == "gemma3" and "attn_q_norm" in gguf_name:
            # llama.cpp does not read the attention's scale, so the queries' norm makes up for the one that it assumes.
            # That is from the head's size, except in the 27B model, which it knows by its 62 layers.
            config = self.config
            assumed = config.hidden_size // config.num_attention_heads if len(self.layers) == 62 else self.head_dim
            yield lambda weight: weight * (assumed / config.query_pre_attn_scalar) ** 0.5


class _Gemma4(_Gemma3):
    """Gemma 4, whose sliding layers have smaller heads, and whose last layers may share keys and values."""

    def write(self, writer: GGUFWriter) -> None:
        super().write(writer)
        sliding_head_dim = self.layers[0].head_dim
        writer.add_key_length_swa(sliding_head_dim)
        writer.add_value_length_swa(sliding_head_dim)
        writer.add_rope_dimension_count_swa(sliding_head_dim)
        writer.add_shared_kv_layers(self.config.num_kv_shared_layers)
        writer.add_embedding_length_per_layer_input(self.config.hidden_size_per_layer_input or 0)

    def window_pattern(self) -> int | list[bool]:
        return [layer_type == "sliding_attention" for layer_type in self.config.layer_types]

    def mlp_width(self) -> int | list[int]:
        """Each layer's intermediate size. It may be doubled in the last layers, which share keys and values."""
        config = self.config
        doubled_layers = config.num_kv_shared_layers if config.use_double_wide_mlp else 0
        first_doubled = len(self.layers) - doubled_layers
        width = config.intermediate_size
        return [2 * width if index >= first_doubled else width for index in range(len(self.layers))]

    def parts(self, name: str) -> Iterator[Part]:
        name = name.replace("router.scale", "router.proj.scale")
        name = name.replace("router.per_expert_scale", "experts.down_proj.scale")
        if not name.endswith((".weight", ".scale")):
            name = f"{name}.weight"
        yield name, []


class _Qwen35(Architecture):
    """Qwen3.5, in which most layers have linear attention. llama.cpp treats those as state-space (ssm) layers."""

    def write(self, writer: GGUFWriter) -> None:
        super().write(writer)
        config = self.config
        # The three axes take turns at the frequencies, and agree on text. llama.cpp would not rotate by a frequency
        # that is left over, so all of them are dealt out.
        frequencies = self.rope.rotary_dim // 2
        sections = [len(range(axis, frequencies, 3)) for axis in range(3)]
        writer.add_rope_dimension_sections([*sections, 0])
        writer.add_full_attention_interval(full_attention_interval(config))
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        if shared_expert_width := getattr(config, "shared_expert_intermediate_size", None):
            writer.add_expert_shared_feed_forward_length(shared_expert_width)

    def parts(self, name: str) -> Iterator[Part]:
        if "linear_attn" not in name or name.endswith("norm.weight"):
            yield from super().parts(name)
        elif name.endswith("A_log"):
            yield name, [self._reorder_value_heads, lambda log: -log.exp()]
        elif "out_proj" in name:  # Its value heads are its columns.
            yield name, [lambda weight: self._reorder_value_heads(weight.T).T]
        elif "in_proj_qkv" in name or "conv1d" in name:
            yield name, [self._reorder_fused_qkv]
        else:
            yield name.replace("dt_bias", "dt_proj.bias"), [self._reorder_value_heads]

    def _reorder_value_heads(self, tensor: Tensor) -> Tensor:
        """Reorder rows that belong to value heads, (value heads * size, ...), for llama.cpp.

        transformers keeps the value heads of one key head together, and llama.cpp goes round the key heads.
        """
        key_heads = self.config.linear_num_key_heads
        values_per_key = self.config.linear_num_value_heads // key_heads
        return tensor.unflatten(0, (key_heads, values_per_key, -1)).transpose(0, 1).flatten(0, 2)

    def _reorder_fused_qkv(self, weight: Tensor) -> Tensor:
        """Do that to the values' rows of a weight that has the queries' and the keys' first, and make it a matrix."""
        first_value_row = 2 * self.config.linear_num_key_heads * self.config.linear_key_head_dim
        values = self._reorder_value_heads(weight[first_value_row:])
        return torch.cat([weight[:first_value_row], values]).flatten(1)


class _Granite(Architecture):
    """Granite, which has a multiplier each for its embeddings, attention, residuals and logits."""

    def write(self, writer: GGUFWriter) -> None:
        super().write(writer)
        config = self.config
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)


class _Granite4(_Granite):
    """Granite 4, whose layers attend or are Mamba-2. Each has a "shared" MLP, beside its experts if there are any."""

    def write(self, writer: GGUFWriter) -> None:
        super().write(writer)
        config = self.config
        writer.add_rope_scaling_finetuned(has_rope(config))  # For the Granites, this field switches rope on or off.
        if config.num_local_experts:
            writer.add_expert_count(config.num_local_experts)
            writer.add_expert_used_count(config.num_experts_per_tok)
            writer.add_expert_shared_feed_forward_length(config.shared_intermediate_size)
        if self.name == "granitehybrid":
            writer.add_ssm_conv_kernel(config.mamba_d_conv)
            writer.add_ssm_state_size(config.mamba_d_state)
            writer.add_ssm_group_count(config.mamba_n_groups)
            writer.add_ssm_time_step_rank(config.mamba_n_heads)
            writer.add_ssm_inner_size(config.mamba_n_heads * config.mamba_d_head)

    def key_heads(self) -> list[int]:
        return _key_heads_of_hybrid(self.config)

    def mlp_width(self) -> int | list[int]:
        """The intermediate size of an expert, or without experts that of the shared MLP."""
        config = self.config
        return int(config.intermediate_size if config.num_local_experts else config.shared_intermediate_size)

    def parts(self, name: str) -> Iterator[Part]:
        mlp = "mlp.shared_expert" if self.config.num_local_experts else "mlp"
        name = name.replace("shared_mlp", mlp).replace("output_linear", "down_proj")
        name = name.replace("block_sparse_moe.router", "mlp.gate").replace("block_sparse_moe", "mlp")
        if "input_linear" in name:
            yield from gate_and_up(name, "input_linear.weight")
        elif name.endswith("mamba.A_log"):
            yield name, [lambda log: -log.exp()[:, None]]
        elif name.endswith("mamba.D"):
            yield name, [lambda skip: skip[:, None]]
        elif name.endswith("mamba.norm.weight"):
            yield name, [lambda weight: weight.unflatten(0, (self.config.mamba_n_groups, -1))]
        else:
            yield from super().parts(name.replace("dt_bias", "dt_proj.bias"))


class _Lfm2(Architecture):
    """LFM2, in which most layers have a short, gated convolution in the place of attention."""

    norm_eps_field = "norm_eps"

    def write(self, writer: GGUFWriter) -> None:
        super().write(writer)
        writer.add_shortconv_l_cache(self.config.conv_L_cache)

    def key_heads(self) -> list[int]:
        return _key_heads_of_hybrid(self.config)

    def mlp_width(self) -> int | list[int]:
        """The MLP's intermediate size, which the layer works out from several fields of the config."""
        from transformers.models.lfm2.modeling_lfm2 import Lfm2MLP

        with torch.device("meta"):
            return int(Lfm2MLP(self.config).w1.out_features)


def _key_heads_of_hybrid(config: PretrainedConfig) -> list[int]:
    """Each layer's number of key heads. llama.cpp takes a layer that has none for a recurrent one."""
    return [config.num_key_value_heads if attends else 0 for attends in attention_layers(config)]


# By the `gguf` of the family's record.
_SUBCLASSES: dict[str, type[Architecture]] = {
    "mistral3": _Ministral3,
    "phi3": _Phi3,
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
    "qwen35": _Qwen35,
    "qwen35moe": _Qwen35,
    "granite": _Granite,
    "granitehybrid": _Granite4,
    "lfm2": _Lfm2,
}
