"""A model's rotary embedding in llama.cpp's terms."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nbtoolkit.pretrained.gguf_support import ORIGINAL_CONTEXT, rope_parameters

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PretrainedConfig


class Rope:
    """The rotary embedding of a language model's layers with full attention, as header fields and as tensors."""

    def __init__(self, config: PretrainedConfig, head_dim: int) -> None:
        self._config = config
        self.parameters = rope_parameters(config)
        self.type = self.parameters.get("rope_type", "default")
        self._rotated_share = self.parameters.get("partial_rotary_factor", 1)
        self.rotary_dim = head_dim if self.type == "proportional" else int(head_dim * self._rotated_share)

    def write(self, writer: GGUFWriter) -> None:
        """Add the rotary embedding to a header, with those scalings that llama.cpp computes itself."""
        import gguf
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        writer.add_rope_dimension_count(self.rotary_dim)
        writer.add_rope_freq_base(float(self.parameters["rope_theta"]))
        if self.type in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(self.type))
            writer.add_rope_scaling_factor(float(self.parameters["factor"]))
        if self.type in ("yarn", "longrope"):
            writer.add_rope_scaling_orig_ctx_len(self.parameters[ORIGINAL_CONTEXT])
            _, attention_factor = ROPE_INIT_FUNCTIONS[self.type](self._config)
            correction = attention_factor / self._built_in_attention_factor()
            if not math.isclose(correction, 1):
                writer.add_rope_scaling_attn_factors(correction)

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that hold the other scalings, by name. Each has a divisor per frequency, (rotary_dim / 2,)."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        dimensions = torch.arange(0, self.rotary_dim, 2)
        if self.type == "llama3":
            unscaled = self.parameters["rope_theta"] ** -(dimensions / self.rotary_dim)
            scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](self._config)
            return {"rope_freqs.weight": unscaled / scaled}
        if self.type == "proportional":  # A huge divisor stops the frequencies beyond its share from rotating.
            rotated_dim = self._rotated_share * self.rotary_dim // 2 * 2
            return {"rope_freqs.weight": torch.where(dimensions < rotated_dim, 1.0, 1e30)}
        if self.type == "longrope":
            return {
                "rope_factors_long.weight": torch.tensor(self.parameters["long_factor"]).float(),
                "rope_factors_short.weight": torch.tensor(self.parameters["short_factor"]).float(),
            }
        return {}

    def _built_in_attention_factor(self) -> float:
        """What llama.cpp multiplies the rotated vectors by without being asked."""
        if self.type == "yarn":
            return 1 + 0.1 * math.log(max(1, self.parameters["factor"]))
        return 1
