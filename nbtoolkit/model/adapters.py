"""Putting a LoRA adapter on a Model, and taking it off."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nbtoolkit.errors import ToolkitError
from nbtoolkit.model.handle import Model


def add_adapter(model: Model) -> None:
    """A fresh fp32 adapter, the same for one seed on every device, in place of any earlier one."""
    from peft import LoraConfig, get_peft_model

    remove_adapter(model)
    plan = model.plan
    config = LoraConfig(
        r=plan.lora_rank,
        lora_alpha=plan.lora_alpha,
        lora_dropout=plan.lora_dropout,
        target_modules=list(plan._blueprint.peft_targets),
        fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in model.module.modules()),
        task_type="CAUSAL_LM",
    )
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(plan.seed)
            model._module = get_peft_model(model.module, config).eval()
    except ValueError as error:
        raise ToolkitError(f"peft cannot adapt {plan.model}: {error} Choose other lora_targets.") from error


def remove_adapter(model: Model) -> None:
    if model.has_adapter:
        model._module = model.module.unload()
        vars(model._module).pop("peft_config", None)
    model.run_directory, model.system, model._adapter_is_unsaved = None, None, False


def adapter_weights(module: Any) -> dict[str, Tensor]:
    """The live parameters, under the names that peft saves them by."""
    return {name.replace(".default.", "."): weight for name, weight in module.named_parameters() if ".lora_" in name}


def set_adapter_weights(module: Any, saved: Mapping[str, Tensor]) -> None:
    live = adapter_weights(module)
    if {name: weight.shape for name, weight in live.items()} != {name: weight.shape for name, weight in saved.items()}:
        raise ToolkitError(
            "The saved adapter has other layers or sizes than its recipe gives on this model. "
            "Use the base model and the recipe.toml that it was trained with."
        )
    with torch.no_grad():
        for name, weight in live.items():
            weight.copy_(saved[name])
