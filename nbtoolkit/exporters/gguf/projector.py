"""SmolVLM's vision tower and projector as the second GGUF file, which llama.cpp takes with --mmproj."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from nbtoolkit.exporters.gguf.file import write_tensors
from nbtoolkit.exporters.merging import Merger
from nbtoolkit.exporters.pictures import tiling_of
from nbtoolkit.exporters.source import ExportSource
from nbtoolkit.pretrained.modules import towers

if TYPE_CHECKING:
    from gguf import GGUFWriter


def write(source: ExportSource, merger: Merger, path: Path, precision: str) -> None:
    """Write the tower with its adapters merged in. It is small, and stays in 16 bits beside a quantized model."""
    import gguf

    writer = gguf.GGUFWriter(path, "clip")
    _add_metadata(writer, source)
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, source.config.vision_config.num_hidden_layers)
    prefixes = tuple(f"{tower}." for tower in towers(merger.skeleton))
    parameters = {
        str(name_map.get_name(name, try_suffixes=(".weight", ".bias"))): name
        for name in merger.shapes
        if name.startswith(prefixes)
    }
    layout = {name: torch.empty(merger.shapes[parameter], device="meta") for name, parameter in parameters.items()}
    stored = precision if precision in ("f32", "bf16") else "f16"
    write_tensors(writer, path, layout, stored, lambda name, dtype: merger.parameter(parameters[name], dtype))


def _add_metadata(writer: GGUFWriter, source: ExportSource) -> None:
    vision = source.config.vision_config
    writer.add_type("mmproj")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_projection_dim(source.config.get_text_config().hidden_size)
    writer.add_vision_projector_scale_factor(source.config.scale_factor)
    writer.add_vision_patch_size(vision.patch_size)
    writer.add_vision_embedding_length(vision.hidden_size)
    writer.add_vision_feed_forward_length(vision.intermediate_size)
    writer.add_vision_block_count(vision.num_hidden_layers)
    writer.add_vision_head_count(vision.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(vision.layer_norm_eps)
    writer.add_vision_use_gelu(True)

    writer.add_vision_image_mean(list(source.processor.image_processor.image_mean))
    writer.add_vision_image_std(list(source.processor.image_processor.image_std))
    size, tile = tiling_of(source)
    writer.add_vision_image_size(tile)
    if size > tile:  # Given a size of one tile, llama.cpp shows the picture twice: as that tile, and as the overview.
        writer.add_vision_preproc_image_size(math.ceil(size / tile) * tile)
