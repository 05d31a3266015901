"""LoRA: putting an adapter on a Model with peft, reading and setting its weights, and taking it off.

Each adapted matrix W stays frozen, and gets two small trained ones: its layer computes (W + scale * B @ A) @ x.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from nbtoolkit.adapters.peft_adapter import PeftAdapter
from nbtoolkit.adapters.portable import renamed
from nbtoolkit.adapters.trained_adapter import TrainedAdapter
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.model import tokens
from nbtoolkit.model.handle import Model
from nbtoolkit.pretrained.modules import is_of_experts, no_autocast, trained_weights
from nbtoolkit.recipe import Recipe
from nbtoolkit.step.randomness import OwnGenerators

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel
    from peft.tuners.lora.layer import ParamWrapper
    from transformers import PreTrainedModel

    from nbtoolkit.model.precision import ExpertsModule


def lora_config(recipe: Recipe, targets: Sequence[str], **more: object) -> LoraConfig:
    """peft's config for a recipe's adapter. `targets` names linear layers and experts, and `more` goes to peft."""
    from peft import LoraConfig

    return LoraConfig(
        r=recipe.lora_rank,
        lora_alpha=recipe.lora_alpha,
        lora_dropout=recipe.lora_dropout,
        use_rslora=recipe.lora_variant == "rslora",
        use_dora=recipe.lora_variant == "dora",
        target_modules=[name for name in targets if not is_of_experts(name)],
        target_parameters=[name for name in targets if is_of_experts(name)] or None,
        task_type="CAUSAL_LM",
        **more,
    )


def add_adapter(model: Model) -> None:
    """Put an fp32 adapter on the model, in place of any earlier one.

    It is a copy of `start_from` if the plan has that. Otherwise it is new, and alike for one seed on any device.
    """
    from peft import get_peft_model

    remove_adapter(model)
    plan = model.plan
    trainable_tokens = tokens.trainable_token_indices(model.module, model.new_token_ids)
    if plan.train_vision and model.tower:
        model.tower.attach_to(model.module)
    config = lora_config(
        plan.settings,
        plan.blueprint.peft_targets,
        fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in model.module.modules()),
        trainable_token_indices=trainable_tokens,
    )
    try:
        with OwnGenerators(plan.seed), _experts_as_plain_modules(model.module):
            model.module = get_peft_model(model.module, config).eval()
    except ValueError as error:
        raise ToolkitError(f"peft cannot adapt {plan.model}: {error} Choose other lora_targets.") from error
    _mend_forward_of_expert_adapters(model.module)
    for weight in trained_weights(model.module).values():
        weight.data = weight.data.float()

    if start := plan.blueprint.start:
        take_weights_of(model, start)
        model.trained = start.trained
    elif trainable_tokens:
        tokens.initialise_from_pieces(model.module, model.tokenizer, model.new_token_ids)


def remove_adapter(model: Model) -> None:
    """Take any adapter off, and forget how and where it was trained."""
    if model.has_adapter:
        model.module = model.module.unload()
        vars(model.module).pop("peft_config", None)
        if model.tower:
            model.tower.detach_from(model.module)
    model.run_directory = None
    model.adapter_is_unsaved = False
    model.trained = TrainedAdapter()
    model.rewards = None


def adapter_weights(module: PeftModel) -> dict[str, Tensor]:
    """The adapter's tensors as peft saves them."""
    from peft import get_peft_model_state_dict

    return get_peft_model_state_dict(module, save_embedding_layers=False)  # "auto" would ask the Hub.


def set_adapter_weights(module: PeftModel, saved: Mapping[str, Tensor]) -> None:
    """Copy saved tensors into the adapter. They must be exactly those that `adapter_weights` gives, in shape too."""
    from peft import set_peft_model_state_dict

    expected_shapes = {name: weight.shape for name, weight in adapter_weights(module).items()}
    saved_shapes = {name: weight.shape for name, weight in saved.items()}
    if saved_shapes != expected_shapes:  # peft would leave a missing layer as it is, without a word.
        raise ToolkitError(
            "The saved adapter has other layers or sizes than its recipe gives on this model. "
            "Use the base model and the recipe.toml that it was trained with."
        )
    set_peft_model_state_dict(module, dict(saved))


def take_weights_of(model: Model, adapter: PeftAdapter) -> None:
    """Copy the weights of an adapter on disk into the model's adapter."""
    to_loaded_names = model.layer_paths[::-1]
    weights = {renamed(key, to_loaded_names): weight for key, weight in adapter.weights().items()}
    set_adapter_weights(model.module, weights)


# An adapter on experts. Each of their parameters stacks one matrix for each expert. In 4 bits, or under the fp16 guard,
# it is a torch parametrization, which computes the matrices whenever the attribute is read.


def expert_lora_factors(lora_a: Tensor, lora_b: Tensor, experts: nn.Module, count: int) -> tuple[Tensor, Tensor]:
    """Two stacks whose batched product is what peft adds to a parameter of `count` experts, before scaling.

    `lora_a` is (count * rank, inputs) and `lora_b` is (outputs, rank * count). The product has the parameter's shape.
    """
    a_by_expert = lora_a.unflatten(0, (count, -1))
    b_by_expert = lora_b.unflatten(1, (-1, count)).permute(2, 0, 1)
    if getattr(experts, "is_transposed", False):
        return a_by_expert.mT, b_by_expert.mT
    return b_by_expert, a_by_expert


@contextlib.contextmanager
def _experts_as_plain_modules(module: PreTrainedModel) -> Iterator[None]:
    """In this block parametrized experts look like plain ones, so that peft gives both the same adapter.

    peft 0.22 would pass them over, or nest their adapters in another order.
    """
    parametrized = [layer for layer in module.modules() if parametrize.is_parametrized(layer)]
    with contextlib.ExitStack() as undo:
        for experts in parametrized:
            parametrizations = experts.parametrizations
            undo.callback(setattr, experts, "__class__", type(experts))
            undo.callback(setattr, experts, "parametrizations", parametrizations)
            experts.__class__ = parametrize.type_before_parametrizations(experts)
            del experts.parametrizations
            for name, steps in parametrizations.items():
                shape = getattr(steps[0], "quant_state", steps.original).shape
                placeholder = torch.zeros((), device=steps.original.device).expand(shape)
                setattr(experts, name, nn.Parameter(placeholder, requires_grad=False))
                undo.callback(delattr, experts, name)
        yield


def _mend_forward_of_expert_adapters(module: PeftModel) -> None:
    """Replace peft's forward on parametrized experts, where it would keep adding each call's adapter."""
    for wrapper in module.modules():
        if type(wrapper).__name__ == "ParamWrapper" and parametrize.is_parametrized(wrapper.get_base_layer()):
            wrapper.forward = functools.partial(_forward_with_adapter, wrapper)


def _forward_with_adapter(wrapper: ParamWrapper, /, *args: object, **kwargs: object) -> Tensor:
    """Run the experts with the adapter as the last step of their parametrization, for this one call."""
    experts: ExpertsModule = wrapper.get_base_layer()
    steps = experts.parametrizations[wrapper.parameter_name]
    active = [] if wrapper.disable_adapters else [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    for name in active:
        lora_a = wrapper.lora_A[name].weight
        lora_b = wrapper.lora_B[name].weight
        left, right = expert_lora_factors(lora_a, lora_b, experts, wrapper.num_experts)
        steps.append(_AddLowRankUpdate(left, right, wrapper.scaling[name]))
    try:
        return wrapper.base_layer(*args, **kwargs)
    finally:
        del steps[len(steps) - len(active) :]


class _AddLowRankUpdate(nn.Module):
    """A parametrization that adds `scale * left @ right` to each expert's matrix."""

    def __init__(self, left: Tensor, right: Tensor, scale: float) -> None:
        super().__init__()
        self._left = left
        self._right = right
        self._scale = scale

    def forward(self, weight: Tensor) -> Tensor:
        left = self._left.to(weight.dtype)
        right = self._right.to(weight.dtype)
        with no_autocast(weight.device):
            return torch.baddbmm(weight, left, right, alpha=self._scale)
