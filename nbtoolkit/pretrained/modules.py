"""Finding the parts of a transformers model, and changing them for a while.

The last section has the few tensor helpers that the step, loading and exporting share.
"""

from __future__ import annotations

import contextlib
import copy
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor, nn

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.libraries import without_hub_kernels
from nbtoolkit.pretrained import hub

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PretrainedConfig, PreTrainedModel

    ModelModule: TypeAlias = PreTrainedModel | PeftModel
    """A language model, with or without an adapter."""

DynamicModule: TypeAlias = Any
"""An `nn.Module` whose attributes are read by name. To a type checker, each would be `Tensor | Module`."""
AutogradContext: TypeAlias = Any
"""The `ctx` of an autograd function, which takes any attribute."""

TORCH_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# What peft leaves out of a parameter's name when it saves it: the adapter's name, and for DoRA the ".weight" after it.
_UNSAVED_NAME_PART = re.compile(r"(?<=magnitude_vector)\.default\.weight$|\.default\b")


def skeleton_of(config: PretrainedConfig, trust_remote_code: bool, *, whole: bool = False) -> PreTrainedModel:
    """Build the model that is trained on the meta device, where nothing is allocated.

    For a multimodal model that is transformers' class for the text alone, if it has one. `whole` gives the class with
    all the towers instead.
    """
    import transformers

    with_towers = hub.is_multimodal(config) and (whole or not hub.has_causal_class(config))
    auto_class = transformers.AutoModelForImageTextToText if with_towers else transformers.AutoModelForCausalLM
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"), without_hub_kernels():
            return auto_class.from_config(
                copy.deepcopy(config), attn_implementation="eager", trust_remote_code=trust_remote_code
            )
    except Exception as error:
        raise ToolkitError(
            f"transformers cannot build {config.name_or_path} from its config: {str(error).strip().rstrip('.')}. "
            "Check config.json, and install what the message asks for."
        ) from error


# The parts of a model


def causal_model(module: ModelModule) -> PreTrainedModel:
    """The transformers model, whether or not peft wraps it."""
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def language_model(module: ModelModule) -> PreTrainedModel:
    """The part that turns tokens into final hidden states, without the output head and any towers."""
    model = causal_model(module)
    inner = model.base_model if _is_text_only(model) else model.get_decoder()
    if model.get_output_embeddings() in inner.children():
        return getattr(inner, "model", inner)
    return inner


def decoder_layers(module: ModelModule) -> nn.ModuleList:
    """The repeated blocks of the language model: its list of modules with the most parameters."""
    model = causal_model(module)
    decoder = model if _is_text_only(model) else model.get_decoder()
    candidates = list(_outermost_lists(decoder))
    if len(candidates) > 1:
        return max(candidates, key=lambda layers: sum(weight.numel() for weight in layers.parameters()))
    return candidates[0]


def towers(model: PreTrainedModel) -> list[str]:
    """The names of the modules for images and sound: all that stand beside the language model and its head."""
    if _is_text_only(model):
        return []
    text_parts = {language_model(model), model.get_input_embeddings(), model.get_output_embeddings()}

    def towers_under(parent: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in parent.named_children():
            if text_parts.isdisjoint(child.modules()):
                yield prefix + name
            elif child not in text_parts:
                yield from towers_under(child, f"{prefix}{name}.")

    return list(towers_under(model, ""))


def vision_parts(model: PreTrainedModel) -> list[str]:
    """The names of the `towers` that are for images: the vision tower and its projector."""
    return [name for name in towers(model) if "audio" not in name]


def tower_layers(parts: Iterable[nn.Module]) -> nn.ModuleList:
    """The repeated blocks of a vision tower: the longest list of modules in its `vision_parts`."""
    return max((layers for part in parts for layers in _outermost_lists(part)), key=len)


def trained_weights(module: nn.Module) -> dict[str, Tensor]:
    """The live parameters that have `requires_grad`, under the names that peft saves them by."""
    return {
        _UNSAVED_NAME_PART.sub("", name): weight for name, weight in module.named_parameters() if weight.requires_grad
    }


def expert_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that hold one matrix for each expert."""
    return {name: weight for name, weight in model.named_parameters() if weight.ndim == 3 and is_of_experts(name)}


def is_of_experts(name: str) -> bool:
    """Whether the parameter of this name belongs directly to a module named "experts"."""
    return name.split(".")[-2:-1] == ["experts"]


def lookup_tables(model: PreTrainedModel) -> dict[str, Tensor]:
    """The embedding tables with a row for each token, but for one that the output head shares."""
    head_weight = model.get_output_embeddings().weight
    vocabulary = len(model.get_input_embeddings().weight)
    tables = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and module.weight is not head_weight and len(module.weight) == vocabulary:
            tables[f"{name}.weight"] = module.weight
    return tables


def _is_text_only(model: PreTrainedModel) -> bool:
    return model.config.get_text_config() is model.config


def _outermost_lists(parent: nn.Module) -> Iterator[nn.ModuleList]:
    for child in parent.children():
        if isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from _outermost_lists(child)


# Changing a model for a while


@contextlib.contextmanager
def swapped(target: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute on this one instance, and afterwards leave the instance exactly as it was."""
    attributes = vars(target)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)


def hide(model: nn.Module, name: str) -> None:
    """Make a module or a parameter a plain attribute, which loading, moving, counting and saving all pass over."""
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    part = getattr(owner, attribute)
    delattr(owner, attribute)
    vars(owner)[attribute] = part


def reveal(model: nn.Module, name: str, part: nn.Module | Tensor | None = None) -> None:
    """Undo `hide`. If a `part` is given, it takes the place of what was hidden."""
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    hidden = vars(owner).pop(attribute)
    setattr(owner, attribute, hidden if part is None else part)


class AdapterCopy:
    """A copy of the adapter's present weights, which can stand in for the live ones."""

    def __init__(self, module: nn.Module) -> None:
        self._weights = list(trained_weights(module).values())
        self._copies = [weight.detach().clone() for weight in self._weights]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Have the model compute with the copy in this block."""
        live = [weight.data for weight in self._weights]
        try:
            self._point_weights_at(self._copies)
            yield
        finally:
            self._point_weights_at(live)

    def _point_weights_at(self, tensors: list[Tensor]) -> None:
        for weight, tensor in zip(self._weights, tensors, strict=True):
            weight.data = tensor


# Tensor helpers


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Autocast to a model's dtype. For fp32 that means switching it off."""
    if dtype == torch.float32:
        return no_autocast(device)
    return torch.autocast(device.type, dtype=dtype)


def no_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)


def aligned(x: Tensor, align: int) -> Tensor:
    """Append tokens of zeros to `x` (..., tokens, width), up to a multiple of `align`."""
    missing = -x.shape[-2] % align
    return nn.functional.pad(x, (0, 0, 0, missing)) if missing else x


def is_one_cpu_token(x: Tensor) -> bool:
    """Whether `x` (..., width) is a single token without a gradient, as when a CPU writes one answer.

    Setting an operation going then takes longer than most operations do.
    """
    return x.is_cpu and x.numel() == x.shape[-1] and not torch.is_grad_enabled()


def product_into(out: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    """Fill an empty `out` with `scale * left @ right`, for matrices or batches of them."""
    if out.is_mps:  # In torch 2.13, MPS reads it in spite of beta=0, which would bring NaNs in.
        out.zero_()
    if out.dim() == 2:
        return out.addmm_(left, right, beta=0, alpha=scale)
    return out.baddbmm_(left, right, beta=0, alpha=scale)
