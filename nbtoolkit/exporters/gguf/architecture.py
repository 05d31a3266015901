"""A model's sizes and tensors in llama.cpp's terms.

`Architecture` describes Llama's and those that are nearly the same, and `variants.py` those that differ more.
`pretrained/gguf_support.py` decides which models can be written.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.exporters.gguf.rope import Rope
from nbtoolkit.pretrained.families import family_in
from nbtoolkit.pretrained.gguf_support import architecture_name

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PretrainedConfig

Transform = Callable[[Tensor], Tensor]
Part = tuple[str, list[Transform]]
"""A part of a parameter: a name for it that the gguf package knows, and the transforms that cut it out."""


class Unsupported(ToolkitError):
    """The model has something that cannot be written as GGUF with certainty. The message names it."""


class Piece(NamedTuple):
    """A tensor of the GGUF file: a `parameter` of the model, after the `transforms`."""

    parameter: str
    transforms: tuple[Transform, ...]

    def of(self, tensor: Tensor) -> Tensor:
        """Make this piece from the parameter's value."""
        for transform in self.transforms:
            tensor = transform(tensor)
        return tensor


class Architecture:
    """Llama's architecture, from which the others depart."""

    norm_eps_field = "rms_norm_eps"
    applies_sliding_window = False

    def __init__(self, config: PretrainedConfig) -> None:
        self.family = family_in(config)
        self.name = str(architecture_name(config))
        self.config = config = config.get_text_config()
        # Only some families' sizes differ from layer to layer. The last layer is one with full attention.
        self.layers = list(getattr(config, "per_layer_config", None) or [config] * config.num_hidden_layers)
        self.head_dim = getattr(self.layers[-1], "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.rope = Rope(config, self.head_dim)

    @property
    def ignored_window(self) -> int | None:
        """The size of a sliding window that is shorter than the context, and that llama.cpp will not apply."""
        window = getattr(self.config, "sliding_window", None)
        layer_types = getattr(self.config, "layer_types", None)
        has_sliding_layers = not layer_types or "sliding_attention" in layer_types
        if self.applies_sliding_window or not (window and has_sliding_layers):
            return None
        return window if window < self.config.max_position_embeddings else None

    def write(self, writer: GGUFWriter) -> None:
        """Add the model's sizes to a header."""
        config = self.config
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(self.mlp_width())
        writer.add_block_count(len(self.layers))
        writer.add_head_count(config.num_attention_heads)
        key_heads = self.key_heads()
        writer.add_head_count_kv(key_heads if len(set(key_heads)) > 1 else key_heads[0])
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        writer.add_layer_norm_rms_eps(getattr(config, self.norm_eps_field))
        self.rope.write(writer)
        if experts := getattr(config, "num_experts", None):
            writer.add_expert_count(experts)
            writer.add_expert_used_count(getattr(config, "top_k_experts", None) or config.num_experts_per_tok)
            writer.add_expert_feed_forward_length(config.moe_intermediate_size)

    def key_heads(self) -> list[int]:
        """Each layer's number of key heads."""
        return [layer.num_key_value_heads for layer in self.layers]

    def mlp_width(self) -> int | list[int]:
        """The MLP's intermediate size, or that of each layer if they differ."""
        return int(getattr(self.config, "intermediate_size", None) or self.config.moe_intermediate_size)

    def pieces(self, text_model_names: dict[str, str]) -> dict[str, Piece]:
        """The file's tensors by llama.cpp's names. The argument has each parameter's name in a model for text alone."""
        import gguf

        known_architectures = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
        if self.name not in known_architectures:
            raise Unsupported(f"its architecture, with this old gguf package ({self.name}; run `pip install -U gguf`)")
        name_map = gguf.get_tensor_name_map(known_architectures[self.name], len(self.layers))
        pieces = {}
        for parameter, text_model_name in text_model_names.items():
            for part_name, transforms in self.parts(text_model_name):
                gguf_name = name_map.get_name(part_name, try_suffixes=(".weight", ".bias", ".scale"))
                if not gguf_name:
                    raise Unsupported(f"its tensor {parameter}")
                pieces[gguf_name] = Piece(parameter, (*transforms, *self.transforms(gguf_name)))
        return pieces

    def parts(self, name: str) -> Iterator[Part]:
        """The tensors that a parameter becomes. Most become one, unchanged."""
        if name.endswith("experts.gate_up_proj"):
            yield from gate_and_up(name, "gate_up_proj")
        elif name.endswith(("conv1d.weight", "conv.weight")):  # It is (channels, 1, kernel size).
            yield name, [lambda kernel: kernel.flatten(1)]
        elif name.endswith((".weight", ".bias")):
            yield name, []
        else:
            yield f"{name}.weight", []

    def transforms(self, gguf_name: str) -> Iterator[Transform]:
        """What turns a tensor from transformers' convention into llama.cpp's."""
        if self.family.gguf_interleaves and gguf_name.split(".")[-2] in ("attn_q", "attn_k"):
            yield self.interleaved
        if self.family.norm == "1 + weight" and gguf_name.endswith("norm.weight") and "ssm_" not in gguf_name:
            yield lambda weight: weight + 1

    def interleaved(self, tensor: Tensor) -> Tensor:
        """Reorder the rows of a query or key projection, (heads * head_dim, ...), for llama.cpp's rotary embedding.

        That rotates neighbouring pairs of values, where transformers pairs the two halves of a head.
        """
        return tensor.unflatten(0, (-1, 2, self.head_dim // 2)).transpose(1, 2).flatten(0, 2)


def gate_and_up(name: str, fused_name: str) -> Iterator[Part]:
    """The two halves of a weight that has the gate's rows above the up projection's. `name` ends in `fused_name`."""
    yield name.replace(fused_name, "gate_proj.weight"), [lambda fused: fused.chunk(2, dim=-2)[0]]
    yield name.replace(fused_name, "up_proj.weight"), [lambda fused: fused.chunk(2, dim=-2)[1]]
