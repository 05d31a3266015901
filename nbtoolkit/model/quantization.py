"""Quantization: storing the frozen weights in 4 or 8 bits with bitsandbytes.

transformers quantizes while it loads, as the BitsAndBytesConfig of hardware/quantization.py tells it. So `quantize`
frees a model's weights and has them loaded again. The rest of this file covers what that config leaves undone: files
that are quantized already, and single layers. packed_experts.py has the experts of a mixture.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from nbtoolkit.common.errors import ToolkitError, not_one_of
from nbtoolkit.common.messages import in_code
from nbtoolkit.common.names import QUANTIZATIONS
from nbtoolkit.events import Listener, Note
from nbtoolkit.model import replanning
from nbtoolkit.model.handle import Model
from nbtoolkit.pretrained import hub
from nbtoolkit.pretrained.checkpoint import PretrainedWeights

if TYPE_CHECKING:
    from bitsandbytes.nn import Int8Params, Linear4bit, Linear8bitLt, Params4bit
    from transformers import PretrainedConfig, PreTrainedModel


def quantize(model: Model, quantization: str | None, progress: Listener) -> Model:
    """Store a model's weights as "nf4", "fp4", "int8" or "none". With None or "auto", as its plan says."""
    if quantization not in (None, "auto", *QUANTIZATIONS):
        raise not_one_of("quantization", quantization, QUANTIZATIONS)
    with model.reserved("quantizing"):
        model.require_loaded()
        plan = model.plan
        if quantization in (None, "auto"):
            quantization = plan.quantization
        if model.has_adapter and quantization != model.quantization:
            raise ToolkitError(
                f"This model is already trained, and its adapter suits the weights as they are ({model.quantization}). "
                f"To train on {quantization} weights, load the model again and quantize it first; "
                "for a small file to share, export it to GGUF."
            )
        if quantization == model.quantization == plan.quantization:
            note = f"Nothing to do: the weights' quantization is already {quantization}."
            if quantization == "none":
                note += in_code(' The plan needs none; to see it anyway, call quantize(model, "nf4").')
            progress(Note(note))
            return model
        if quantization != plan.quantization:
            plan = replanning.replan_for_data(model, plan.blueprint.data, progress, quantization=quantization)
        replanning.adopt(model, plan, progress)
    return model


# After loading


def detach_from_files(module: nn.Module) -> None:
    """Copy the weights that stayed unquantized in RAM.

    One that is still a view of its memory-mapped file would keep the pages of all the original weights resident.
    """
    for weight in module.parameters():
        is_placeholder = not all(weight.stride())
        if weight.is_cpu and weight.is_floating_point() and not is_placeholder:
            weight.data = weight.data.clone()


def forbid_repacking(module: PreTrainedModel) -> None:
    """Keep a CPU from repacking 4-bit weights in place at the first forward in eval mode. That spoils the gradients."""
    for layer in module.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False


# Files that hold 4-bit weights already


def prequantized_config(config: PretrainedConfig, dtype: torch.dtype) -> dict[str, object]:
    """The files' own quantization settings, but computing in `dtype`."""
    return hub.quantization_settings(config) | {"bnb_4bit_compute_dtype": str(dtype).removeprefix("torch.")}


def prequantized_weight(layer: Linear4bit, checkpoint: PretrainedWeights, name: str, device: str) -> Params4bit:
    """One layer's weight, just as the files have it."""
    packed, state = checkpoint.four_bit(name)
    return type(layer.weight).from_prequantized(packed, state, device=device, module=layer)


def cast_prequantized(module: PreTrainedModel, dtype: torch.dtype) -> None:
    """Bring such a model to `dtype`, since transformers leaves it in that of the files."""
    for weight in module.parameters():
        if hasattr(weight, "quant_state"):
            weight.quant_state.dtype = dtype
        elif weight.element_size() == 2:
            weight.data = weight.data.to(dtype)


# Quantizing one tensor at a time


def quantize_linear(
    layer: Linear4bit | Linear8bitLt, empty: Params4bit | Int8Params, weight: Tensor, device: str
) -> Params4bit | Int8Params:
    """Quantize a matrix for a layer of bitsandbytes, with the settings of that layer's `empty` parameter."""
    if layer.source_cls.__name__ == "Conv1D":  # GPT-2 stores its matrices transposed.
        weight = weight.T
    parameter = type(empty)(weight, requires_grad=False, **vars(empty))
    return parameter.to(device)  # It quantizes itself when it is sent to a device.
