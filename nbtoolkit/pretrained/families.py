"""What is known about each family of models: which optimisations are safe, and how it is exported.

docs/architecture.md shows how to add a family.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from transformers import PretrainedConfig


@dataclass(frozen=True)
class Family:
    """The record of one family of models.

    The defaults assume nothing, so an unknown model trains on the stock path. Each capability stands alone.
    """

    packing: bool = False
    """Rows may lie end to end and share a prefix. Recurrent layers must be in step/recurrent_layers.py for that."""
    delta_rule: bool = False
    """Its recurrent layers follow the gated delta rule, for which flash-linear-attention has a kernel."""
    blockwise_head: bool = False
    """The logits are known to be the last hidden states times the output embeddings, with at most this divisor and cap.

    Any other model gets that head if it equals the model's own when the model is loaded.
    """
    logit_divisor: str | None = None
    """The field of the config that the logits are divided by."""
    logit_cap: str | None = None
    """The field of the config that holds the logits' softcap."""
    fused_layers: bool = False
    """The layers have Llama's rotary embedding and gated MLP, wherever they have those names."""
    norm: Literal["weight", "1 + weight"] | None = None
    """What the RMS norms multiply by. None leaves them stock."""
    attention_sinks: bool = False
    """Each head has a score of its own that takes part in the softmax."""
    wraps_text: bool = False
    """Without images or sound it computes just what its language model does, so that one's record applies."""
    overflows_fp16: bool = False
    """Activations exceed fp16's 65,504. The source is unsloth_zoo/model_lists.py."""
    no_quantization: str | None = None
    """Why it cannot be quantized, as the end of a sentence that begins like "rwkv models"."""
    no_offload: str | None = None
    """Why its layers cannot be offloaded, in the same form."""
    gguf: str | None = None
    """llama.cpp's name for the architecture. `gguf_support.py` says which of the family's models can be written."""
    gguf_interleaves: bool = False
    """llama.cpp rotates neighbouring pairs of a head, where transformers rotates its two halves."""
    ollama_renderer: str | None = None
    """Ollama's own code for the family's prompts, which alone can read calls that are not JSON."""
    ollama_forces_renderer: bool = False
    """Ollama uses its renderer whatever the Modelfile's TEMPLATE says."""
    turn_mark: str = ""
    """Text in every prompt that the renderer writes."""

    @property
    def guards_fp16(self) -> bool:
        """Whether in fp16 it keeps its activations in fp32, with only the weights and their products in fp16.

        That needs every product to be a linear layer's, as quantization does.
        """
        return self.overflows_fp16 and not self.no_quantization


_LIKE_LLAMA = Family(packing=True, blockwise_head=True, fused_layers=True, norm="weight")
_LIKE_GEMMA = replace(_LIKE_LLAMA, norm="1 + weight")
_QWEN3_NEXT = replace(_LIKE_GEMMA, delta_rule=True)
_QWEN3_5 = replace(_QWEN3_NEXT, overflows_fp16=True, ollama_renderer="qwen3.5", turn_mark="<|im_start|>")
_OVERFLOWING = Family(overflows_fp16=True)
_BYPASSES_LAYERS = "compute with some matrices directly, which is not safe once they are packed"
_CAP_FIELD = "final_logit_softcapping"

# Each key is the model types that share the record, with spaces between them.
_RECORDS = {
    "llama mistral": replace(_LIKE_LLAMA, gguf="llama", gguf_interleaves=True),
    "ministral3": replace(_LIKE_LLAMA, gguf="mistral3", gguf_interleaves=True),
    "smollm3": replace(_LIKE_LLAMA, gguf="smollm3", gguf_interleaves=True),
    "qwen2": replace(_LIKE_LLAMA, gguf="qwen2"),
    "qwen3 qwen3_vl": replace(_LIKE_LLAMA, gguf="qwen3"),
    "qwen3_moe": replace(_LIKE_LLAMA, overflows_fp16=True, gguf="qwen3moe"),
    "qwen3_5 qwen3_5_text": replace(_QWEN3_5, gguf="qwen35"),
    "qwen3_5_moe qwen3_5_moe_text": replace(_QWEN3_5, gguf="qwen35moe"),
    "qwen3_next": _QWEN3_NEXT,
    "llama4 llama4_text": replace(_LIKE_LLAMA, packing=False),  # Some of its layers attend in chunks.
    "lfm2": replace(_LIKE_LLAMA, gguf="lfm2"),
    "granite": replace(_LIKE_LLAMA, logit_divisor="logits_scaling", gguf="granite", gguf_interleaves=True),
    "granitemoehybrid": replace(
        _LIKE_LLAMA, logit_divisor="logits_scaling", gguf="granitehybrid", gguf_interleaves=True
    ),
    "gemma2": replace(_LIKE_GEMMA, logit_cap=_CAP_FIELD),
    "gemma3": replace(_LIKE_GEMMA, overflows_fp16=True, gguf="gemma3"),  # Its multimodal class applies no cap.
    "gemma3_text": replace(_LIKE_GEMMA, logit_cap=_CAP_FIELD, overflows_fp16=True, gguf="gemma3"),
    "gemma4 gemma4_text": replace(
        _LIKE_LLAMA,
        logit_cap=_CAP_FIELD,
        overflows_fp16=True,
        gguf="gemma4",
        ollama_renderer="gemma4",
        ollama_forces_renderer=True,
        turn_mark="<|turn>",
    ),
    "gpt_oss": replace(_LIKE_LLAMA, attention_sinks=True, overflows_fp16=True),
    "phi3": replace(_LIKE_LLAMA, gguf="phi3"),
    "gpt2": replace(_LIKE_LLAMA, norm=None),
    "mistral3 smolvlm idefics3 llava": Family(wraps_text=True),
    "gemma3n gemma3n_text": replace(_OVERFLOWING, no_quantization=_BYPASSES_LAYERS),
    "gemma4_assistant gemma4_unified gemma4_unified_text gemma4_unified_assistant": _OVERFLOWING,
    "glm4_moe glm4_moe_lite": _OVERFLOWING,
    "mamba": Family(no_quantization=_BYPASSES_LAYERS),
    "rwkv": Family(
        no_quantization=_BYPASSES_LAYERS,
        no_offload="rescale their layers' weights in place, which needs them all on the device",
    ),
}


@dataclass(frozen=True)
class ImageFamily:
    """How a multimodal family gives images to its language model. By default their features are just embeddings."""

    processor: str
    """Its processor's class, behind the name of its package in `transformers.models`."""
    placeholder: str = "image_token"
    """The processor's attribute with the text that a chat template writes for an image."""
    grid_positions: bool = False
    """An image's tokens have a rotary position for their row and for their column."""
    two_way: tuple[str, ...] = ()
    """The types of layer in which an image's tokens all see one another."""
    two_way_field: str | None = None
    """The field of the text config that must be "vision" for that."""

    def two_way_layers(self, text_config: PretrainedConfig) -> tuple[str, ...]:
        is_off = self.two_way_field and getattr(text_config, self.two_way_field) != "vision"
        return () if is_off else self.two_way


_LIKE_QWEN_VL = ImageFamily("qwen3_vl.Qwen3VLProcessor", grid_positions=True)
IMAGE_FAMILIES = {
    "idefics3": ImageFamily("idefics3.Idefics3Processor"),
    "smolvlm": ImageFamily("smolvlm.SmolVLMProcessor"),
    "qwen3_vl": _LIKE_QWEN_VL,
    "qwen3_5": _LIKE_QWEN_VL,
    "qwen3_5_moe": _LIKE_QWEN_VL,
    "gemma3": ImageFamily("gemma3.Gemma3Processor", "boi_token", two_way=("sliding_attention", "full_attention")),
    "gemma4": ImageFamily(
        "gemma4.Gemma4Processor", two_way=("sliding_attention",), two_way_field="use_bidirectional_attention"
    ),
    "mistral3": ImageFamily("pixtral.PixtralProcessor"),
    "llama4": ImageFamily("llama4.Llama4Processor"),
}
"""By the type of the whole model. Any other model is refused images, since its features might need more."""


def _by_model_type(records: dict[str, Family]) -> dict[str, Family]:
    families: dict[str, Family] = {}
    for model_types, family in records.items():
        families |= dict.fromkeys(model_types.split(), family)
    return families


FAMILIES = _by_model_type(_RECORDS)


def family_in(config: PretrainedConfig) -> Family:
    """The record that applies to a model's config."""
    return family_of(type_of(config))


def family_of(model_type: str | None) -> Family:
    """The record of a model type, or the defaults if it has none."""
    return FAMILIES.get(model_type or "", Family())


def type_of(config: PretrainedConfig) -> str:
    """The model type whose record applies to a config: its own, or that of the language model that it wraps."""
    if family_of(config.model_type).wraps_text:
        return str(config.get_text_config().model_type)
    return str(config.model_type)
