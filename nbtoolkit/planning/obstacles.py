"""What a model's architecture rules out, on any machine. Each answer is a sentence, or None for no obstacle."""

from __future__ import annotations

from typing import Any

from nbtoolkit.planning.anatomy import Anatomy

# These model types compute with a linear layer's matrix, or rescale it in place, without calling the layer.
_USE_WEIGHTS_DIRECTLY = ("gemma3n", "gemma3n_text", "mamba", "rwkv")


def quantization_obstacle(config: Any, anatomy: Anatomy, method: str) -> str | None:
    if not any(layer.weights.quantizable for layer in anatomy.layers):
        return f"transformers quantizes none of the layers of {config.model_type} models, whose classes are their own."
    if config.model_type in _USE_WEIGHTS_DIRECTLY:
        return (
            f"{config.model_type} models compute with some matrices directly, which is not safe once they are packed."
        )
    if method == "int8" and any(name.endswith(".kv_b_proj") for name in anatomy.module_names):
        return f"The latent attention of {config.model_type} models has 4-D inputs, which int8 layers do not take."
    return None


def offload_obstacle(config: Any, anatomy: Anatomy) -> str | None:
    """An offloaded layer must own its weights, and pass gradients back through its hidden states alone."""
    if getattr(config.get_text_config(), "num_kv_shared_layers", 0):
        return "This model's later layers reuse the keys and values of earlier ones, whose gradients would be lost."
    if anatomy.layers_share_weights:
        return "This model's layers share weights, so they cannot visit the device one at a time."
    if config.model_type == "rwkv":
        return "rwkv models rescale their layers' weights in place, which needs them all on the device."
    return None
