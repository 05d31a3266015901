"""A model's architecture, as planning needs it: its sizes, which layers take an adapter, and what it rules out.

The sizes are read from the real module tree, which is built on the meta device so that nothing is allocated.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

from torch import nn

from nbtoolkit.common.errors import ToolkitError, not_one_of
from nbtoolkit.pretrained import hub, modules
from nbtoolkit.pretrained.families import family_in

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

# These occur in the names of the modules that mix tokens, by attention or otherwise.
_MIXING_WORDS = ("attn", "attention", "mixer", "mamba", "conv.")
# These are written out in Python, so autograd keeps four tensors for them and not one.
_UNFUSED_ACTIVATIONS = ("gelu_new", "gelu_fast")
# State-space layers read these weights directly, past any adapter.
_READ_DIRECTLY = ("out_proj", "dt_proj")

_anatomy_by_config: dict[str, Anatomy] = {}


class InputTensor(NamedTuple):
    """Identifies the input of a linear layer. Siblings of one input width share theirs, all but the last."""

    parent: str
    width: int
    is_of_last_sibling: bool


@dataclass(frozen=True)
class LinearSizes:
    """A linear layer inside a decoder layer."""

    name: str
    inputs: int
    outputs: int
    in_attention: bool
    source: InputTensor
    """Equal for the linear layers that read the same tensor, such as q_proj and k_proj."""

    @property
    def parameters(self) -> int:
        return self.inputs * self.outputs


@dataclass(frozen=True)
class ParameterCounts:
    """How many parameters are in plain linear layers, in the experts' stacked matrices, and elsewhere."""

    quantizable: int
    experts: int
    other: int

    @property
    def total(self) -> int:
        return self.quantizable + self.experts + self.other


@dataclass(frozen=True)
class ExpertSizes:
    """A parameter of shape (count, *sides), which stacks one matrix for each expert."""

    name: str
    count: int
    sides: tuple[int, ...]


@dataclass(frozen=True)
class AttentionSizes:
    """The attention of one decoder layer."""

    heads: int
    key_heads: int
    head_size: int
    window: int | None
    """How many tokens back it reaches, if it slides."""
    gate_width: int = 0
    """The width of a gate on its output, if it has one."""


@dataclass(frozen=True)
class ScanSizes:
    """The state of a recurrent layer that the fast step can scan: a (key size, value size) matrix for each head."""

    heads: int
    key_size: int
    value_size: int
    delta_rule: bool

    @property
    def state_size(self) -> int:
        return self.heads * self.key_size * self.value_size


@dataclass(frozen=True)
class LayerSizes:
    """One decoder layer. Each width counts numbers for each token."""

    name: str
    weights: ParameterCounts
    linears: tuple[LinearSizes, ...]
    experts: tuple[ExpertSizes, ...]
    attention: AttentionSizes | None
    norm_width: int
    """The summed widths of the tensors that are normalised."""
    mlp_width: int
    is_gated: bool
    expert_width: int
    """What a token's chosen experts keep for the backward pass."""
    state_width: int
    """The fp32 numbers that a recurrent layer's stock scan keeps for each token."""
    scan: ScanSizes | None
    active_weights: int
    """How many weights each token is multiplied with. Of experts, only those that are chosen for it count."""


@dataclass(frozen=True)
class Anatomy:
    """The sizes of a whole model. Where its layers differ in their heads, it gives the largest."""

    layers: tuple[LayerSizes, ...]
    outside: ParameterCounts
    """The parameters outside the decoder layers, without any towers for images or sound."""
    tables: int
    """How many of those are in embedding tables that are only looked up, and so may stay in RAM."""
    stored_parameters: int
    """The parameters in the model's files, with the towers."""
    outside_names: tuple[str, ...]
    """Every module and tensor outside the decoder layers, as a device map names them."""
    module_names: tuple[str, ...]
    largest_linear: int
    largest_tensor: int
    hidden: int
    vocabulary: int
    heads: int
    key_heads: int
    head_size: int
    token_width: int
    """What a token brings to every layer: its rotary angles, and any embeddings for single layers."""
    has_logit_cap: bool
    has_softcap: bool
    activation_tensors: int
    """How many tensors of the MLP's width its activation function keeps."""
    supports_sdpa: bool
    supports_flash: bool
    layers_share_weights: bool

    @property
    def parameters(self) -> int:
        return self.outside.total + sum(layer.weights.total for layer in self.layers)

    @property
    def linears(self) -> list[LinearSizes]:
        """The linear layers of all decoder layers."""
        return [linear for layer in self.layers for linear in layer.linears]

    @property
    def expert_names(self) -> list[str]:
        """The names of the parameters that stack the experts' matrices."""
        return [experts.name for layer in self.layers for experts in layer.experts]


@dataclass(frozen=True)
class LoraTargets:
    """The layers that get an adapter."""

    field: str | tuple[str, ...]
    """The value of `lora_targets` in the plan."""
    layers: frozenset[str]
    """The full names of the linear layers and of the experts' parameters."""
    for_peft: tuple[str, ...]
    """The shortest names by which peft finds exactly these."""
    reason: str


def anatomy_of(config: PretrainedConfig, *, trust_remote_code: bool = False) -> Anatomy:
    """Measure the model that a config describes. The result is cached."""
    key = config.to_json_string(use_diff=False)
    if key not in _anatomy_by_config:
        skeleton = modules.skeleton_of(config, trust_remote_code)
        never_quantized = hub.quantization_settings(config).get("llm_int8_skip_modules") or []
        _anatomy_by_config[key] = _measure_model(skeleton, never_quantized)
    return _anatomy_by_config[key]


def why_no_quantization(config: PretrainedConfig, anatomy: Anatomy, quantization: str) -> str | None:
    """The reason why this architecture cannot be quantized in this way, or None if it can."""
    if not any(layer.weights.quantizable for layer in anatomy.layers):
        return f"transformers quantizes none of the layers of {config.model_type} models, whose classes are their own."
    if reason := family_in(config).no_quantization:
        return f"{config.model_type} models {reason}."
    if quantization == "int8" and any(name.endswith(".kv_b_proj") for name in anatomy.module_names):
        return f"The latent attention of {config.model_type} models has 4-D inputs, which int8 layers do not take."
    return None


def why_no_offload(config: PretrainedConfig, anatomy: Anatomy) -> str | None:
    """The reason why this architecture's layers cannot be offloaded, or None if they can.

    An offloaded layer must own its weights, and pass gradients back through its hidden states alone.
    """
    if getattr(config.get_text_config(), "num_kv_shared_layers", 0):
        return "This model's later layers reuse the keys and values of earlier ones, whose gradients would be lost."
    if anatomy.layers_share_weights:
        return "This model's layers share weights, so they cannot visit the device one at a time."
    if reason := family_in(config).no_offload:
        return f"{config.model_type} models {reason}."
    return None


# Which layers take an adapter


def choose_targets(anatomy: Anatomy, requested: str | tuple[str, ...]) -> LoraTargets:
    """Find the layers that a value of `lora_targets` stands for."""
    linears = _adaptable_linears(anatomy)
    experts: set[str] = set()
    field = requested
    if requested != "all-linear":
        linears, experts = _named_targets(requested, linears, anatomy.expert_names)
        reason = "As asked."
    elif _is_mixture_of_experts(anatomy):
        linears = [linear for linear in linears if linear.in_attention]
        field = _leaf_names(linears)
        reason = (
            "Attention layers only: in a mixture of experts, all-linear would also adapt each expert and the router."
        )
        if anatomy.expert_names:
            reason += " To adapt the experts, add 'experts' to these in lora_targets."
    else:
        reason = f"Every linear layer of the decoder that takes an adapter: {', '.join(_leaf_names(linears))}."
    if not (linears or experts):
        raise ToolkitError("This model has no linear layer that LoRA can adapt. Choose another architecture.")
    full_names = frozenset(linear.name for linear in linears) | experts
    return LoraTargets(field, full_names, _names_for_peft(anatomy, linears, experts), reason)


def _adaptable_linears(anatomy: Anatomy) -> list[LinearSizes]:
    linears: list[LinearSizes] = []
    for layer in anatomy.layers:
        excluded = _READ_DIRECTLY if layer.state_width else ()
        linears += [linear for linear in layer.linears if _leaf_name(linear.name) not in excluded]
    return linears


def _is_mixture_of_experts(anatomy: Anatomy) -> bool:
    has_stacked_experts = any(layer.expert_width for layer in anatomy.layers)
    return has_stacked_experts or any(".experts." in linear.name for linear in anatomy.linears)


def _named_targets(
    names: Iterable[str], linears: list[LinearSizes], expert_names: list[str]
) -> tuple[list[LinearSizes], set[str]]:
    """The linear layers and the experts' parameters that the user has named. A name that means neither is an error."""
    chosen_linears: set[str] = set()
    chosen_experts: set[str] = set()
    for name in names:
        matching = {linear.name for linear in linears if _ends_with(linear.name, name)}
        if matching:
            chosen_linears |= matching
            continue
        matching = {full_name for full_name in expert_names if _means_experts(name, full_name)}
        if not matching:
            short_names = dict.fromkeys(map(_short_expert_name, expert_names))
            raise not_one_of("lora_targets layer", name, ["all-linear", *_leaf_names(linears), *short_names])
        chosen_experts |= matching
    return [linear for linear in linears if linear.name in chosen_linears], chosen_experts


def _means_experts(name: str, full_name: str) -> bool:
    """Whether `name` is that of this parameter, of its module, or of one half of a fused gate_up_proj."""
    fused_name = name if "gate_up" in name else re.sub(r"(gate|up)_proj$", "gate_up_proj", name)
    module_name = full_name.rpartition(".")[0]
    return _ends_with(full_name, name) or _ends_with(full_name, fused_name) or _ends_with(module_name, name)


def _names_for_peft(anatomy: Anatomy, linears: list[LinearSizes], experts: set[str]) -> tuple[str, ...]:
    """Short names where they reach nothing else, such as a vision tower's layers. Otherwise the full names."""
    full_names = {linear.name for linear in linears}
    leaves = _leaf_names(linears)
    reached = {name for name in anatomy.module_names if _leaf_name(name) in leaves}
    of_linears = leaves if reached == full_names else sorted(full_names)

    short_names = set(map(_short_expert_name, experts))
    reached = {name for name in anatomy.expert_names if _short_expert_name(name) in short_names}
    of_experts = short_names if reached == experts else experts
    return (*of_linears, *sorted(of_experts))


def _short_expert_name(full_name: str) -> str:
    return ".".join(full_name.split(".")[-2:])


def _leaf_name(full_name: str) -> str:
    return full_name.rpartition(".")[2]


def _leaf_names(linears: list[LinearSizes]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_leaf_name(linear.name) for linear in linears))


def _ends_with(full_name: str, name: str) -> bool:
    return f".{full_name}".endswith(f".{name}")


# Measuring the module tree


def _measure_model(model: PreTrainedModel, never_quantized: list[str]) -> Anatomy:
    """Measure a model on the meta device. `never_quantized` names the modules that its files leave unquantized."""
    from transformers.quantizers.quantizers_utils import should_convert_module

    text_config = _with_largest_sizes(model.config.get_text_config())
    names = {module: name for name, module in model.named_modules()}
    stored_parameters = sum(weight.numel() for weight in model.parameters())
    for name in modules.towers(model):
        modules.hide(model, name)
    unquantized = {module for module, name in names.items() if not should_convert_module(name, never_quantized)}
    unquantized.add(model.get_output_embeddings())

    embedding = model.get_input_embeddings().weight
    hidden = getattr(text_config, "hidden_size", embedding.shape[1])
    attention = _attention_in_config(text_config, hidden)
    stack = modules.decoder_layers(model)
    meter = _LayerMeter(text_config, names, unquantized, hidden, attention)
    layers = tuple(map(meter.measure, stack))
    whole = _count_parameters(model, unquantized)

    tables = modules.lookup_tables(model).values()
    angle_width = 2 * sum({layer.attention.head_size for layer in layers if layer.attention})
    layer_embedding_width = sum(table.shape[1] for table in tables if table is not embedding)
    activation = getattr(text_config, "activation_function", None) or getattr(text_config, "hidden_act", None)
    has_softcap = bool(getattr(text_config, "attn_logit_softcapping", None))
    declares_sdpa = bool(model._supports_sdpa and modules.language_model(model)._supports_sdpa)
    declares_flash = bool(getattr(model, "_supports_flash_attn", False))
    return Anatomy(
        layers=layers,
        outside=ParameterCounts(
            quantizable=whole.quantizable - sum(layer.weights.quantizable for layer in layers),
            experts=0,
            other=whole.other - sum(layer.weights.other for layer in layers),
        ),
        tables=sum(table.numel() for table in tables),
        stored_parameters=stored_parameters,
        outside_names=_names_outside(model, names[stack]),
        module_names=tuple(names.values()),
        largest_linear=max((linear.parameters for layer in layers for linear in layer.linears), default=0),
        largest_tensor=max(weight.numel() for weight in model.parameters()),
        hidden=hidden,
        vocabulary=len(embedding),
        heads=attention.heads,
        key_heads=attention.key_heads,
        head_size=attention.head_size,
        token_width=angle_width + layer_embedding_width,
        has_logit_cap=bool(getattr(text_config, "final_logit_softcapping", None)),
        has_softcap=has_softcap,
        activation_tensors=4 if activation in _UNFUSED_ACTIVATIONS else 1,
        supports_sdpa=declares_sdpa and not has_softcap,
        supports_flash=declares_flash and not family_in(model.config).attention_sinks,
        layers_share_weights=len(list(stack.parameters())) < sum(len(list(layer.parameters())) for layer in stack),
    )


@dataclass(frozen=True)
class _LayerMeter:
    """Measures the decoder layers of one model."""

    text_config: PretrainedConfig
    names: dict[nn.Module, str]
    unquantized: set[nn.Module]
    hidden: int
    largest_attention: AttentionSizes

    def measure(self, layer: nn.Module) -> LayerSizes:
        hidden = self.hidden
        attention = self._attention(layer)
        linears = self._linears(layer)
        in_mlp = [linear for linear in linears if not linear.in_attention and ".experts." not in linear.name]
        mlp_width = max((linear.inputs for linear in in_mlp if linear.outputs == hidden), default=0)
        # A gated MLP has two projections from the hidden size. If it is that wide itself, down_proj is a third.
        widened = sum(linear.outputs for linear in in_mlp if linear.inputs == hidden)
        if mlp_width == hidden:
            widened -= hidden
        experts = [
            ExpertSizes(f"{self.names[layer]}.{name}", len(weight), weight.shape[1:])
            for name, weight in modules.expert_weights(layer).items()
        ]
        return LayerSizes(
            name=self.names[layer],
            weights=_count_parameters(layer, self.unquantized),
            linears=tuple(linears),
            experts=tuple(experts),
            attention=attention,
            norm_width=self._norm_width(layer, attention or self.largest_attention),
            mlp_width=mlp_width,
            is_gated=widened >= 2 * mlp_width,
            expert_width=self._expert_width(layer),
            state_width=self._state_width(layer),
            scan=self._scan() if self._state_width(layer) else None,
            active_weights=self._active_weights(layer),
        )

    def _linears(self, layer: nn.Module) -> list[LinearSizes]:
        linears = []
        for parent in layer.modules():
            siblings = [child for child in parent.children() if _is_linear(child)]
            for child in siblings:
                outputs, inputs = child.weight.shape
                if not isinstance(child, nn.Linear):  # GPT-2's Conv1D stores its matrix transposed.
                    inputs, outputs = outputs, inputs
                name = self.names[child]
                words = name.removeprefix(self.names[layer]) + type(parent).__name__.lower()
                in_attention = "router" not in words and any(word in words for word in _MIXING_WORDS)
                source = InputTensor(self.names[parent], inputs, child is siblings[-1])
                linears.append(LinearSizes(name, inputs, outputs, in_attention, source))
        return linears

    def _attention(self, layer: nn.Module) -> AttentionSizes | None:
        """The layer's own sizes if its attention has the usual attributes, else the model's largest."""
        largest = self.largest_attention
        candidates = (module for module in layer.modules() if hasattr(module, "q_proj") and hasattr(module, "head_dim"))
        module: PreTrainedModel | None = next(candidates, None)
        if module is None:
            return None if self._state_width(layer) else largest
        if not hasattr(module, "num_key_value_groups") or module.q_proj is None:
            return largest
        return AttentionSizes(
            heads=largest.heads,
            key_heads=largest.heads // module.num_key_value_groups,
            head_size=module.head_dim,
            window=getattr(module, "sliding_window", largest.window),
            gate_width=max(0, module.q_proj.out_features - largest.heads * module.head_dim),
        )

    def _norm_width(self, layer: nn.Module, attention: AttentionSizes) -> int:
        heads_by_prefix = {"q_": attention.heads, "k_": attention.key_heads, "v_": attention.key_heads}
        total = 0
        for norm in layer.modules():
            if "Norm" not in type(norm).__name__:
                continue
            # A norm such as q_norm may be applied to each head in turn.
            heads = heads_by_prefix.get(_leaf_name(self.names[norm])[:2], 0)
            width_without_weight = attention.head_size if heads else self.hidden
            width = next((weight.numel() for weight in norm.parameters()), width_without_weight)
            is_for_each_head = heads and width == attention.head_size
            total += heads * width if is_for_each_head else width
        return total

    def _chosen_experts(self) -> int:
        config = self.text_config
        return _largest(getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 2)

    def _active_weights(self, layer: nn.Module) -> int:
        idle = 0.0
        for weight in modules.expert_weights(layer).values():
            idle += weight.numel() * max(0, 1 - self._chosen_experts() / len(weight))
        for name, experts in layer.named_modules():
            if _leaf_name(name) == "experts" and isinstance(experts, nn.ModuleList | nn.ModuleDict):
                in_experts = sum(weight.numel() for weight in experts.parameters())
                idle += in_experts * max(0, 1 - self._chosen_experts() / len(experts))
        return sum(weight.numel() for weight in layer.parameters()) - int(idle)

    def _expert_width(self, layer: nn.Module) -> int:
        stacked = [weight for name, weight in layer.named_parameters() if weight.ndim == 3 and "expert" in name]
        width = self._chosen_experts() * sum(sum(weight.shape[1:]) for weight in stacked)
        # A gate that clamps its inputs keeps half as much again.
        clamps = any(hasattr(module, "limit") for module in layer.modules())
        return int(1.5 * width) if clamps else width

    def _scan(self) -> ScanSizes | None:
        config = self.text_config
        if hasattr(config, "linear_key_head_dim"):
            heads = config.linear_num_value_heads
            return ScanSizes(heads, config.linear_key_head_dim, config.linear_value_head_dim, delta_rule=True)
        if hasattr(config, "mamba_d_head"):
            return ScanSizes(config.mamba_n_heads, config.mamba_d_state, config.mamba_d_head, delta_rule=False)
        return None

    def _state_width(self, layer: nn.Module) -> int:
        config = self.text_config
        decay = next((weight for name, weight in layer.named_parameters() if name.endswith("A_log")), None)
        if decay is None:
            return 0
        if key_size := getattr(config, "linear_key_head_dim", None):
            # The gated delta rule, in chunks of 64: 23 tensors as wide as the values, the state and 5 chunk matrices.
            return int(decay.numel() * (config.linear_value_head_dim * (23 + key_size / 64) + 5 * 64))
        # With one decay a head the scan runs in chunks, and a token keeps a row of each head's five chunk matrices.
        chunk = 1 if decay.ndim > 1 else getattr(config, "chunk_size", 256)
        return int(5 * decay.numel() * chunk)


def _is_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether it is an nn.Linear, or the Conv1D that GPT-2 has in its place."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def _with_largest_sizes(text_config: PretrainedConfig) -> PretrainedConfig:
    """A config with the largest of each size. One whose sizes differ by layer, as Gemma 4's, refuses to give them."""
    if not getattr(text_config, "is_heterogeneous", False):
        return text_config
    layer_configs = list(text_config.per_layer_config)
    largest = copy.copy(layer_configs[0])
    for name in text_config.per_layer_attributes:
        values = [getattr(config, name, None) for config in layer_configs]
        sizes = [value for value in values if type(value) is int]
        if sizes:
            setattr(largest, name, max(sizes))
    return largest


def _attention_in_config(text_config: PretrainedConfig, hidden: int) -> AttentionSizes:
    heads = _largest(getattr(text_config, "num_attention_heads", 0))
    return AttentionSizes(
        heads=heads,
        key_heads=_largest(getattr(text_config, "num_key_value_heads", None) or heads),
        head_size=_largest(getattr(text_config, "head_dim", None) or hidden // max(heads, 1)),
        window=_largest(getattr(text_config, "sliding_window", None)) or None,
    )


def _largest(value: int | list[int] | None) -> int:
    """A config's size, which may be a list with one for each layer."""
    if isinstance(value, list | tuple):
        return max(value)
    return value or 0


def _count_parameters(module: PreTrainedModel, unquantized: set[nn.Module]) -> ParameterCounts:
    # transformers quantizes only these very classes, and none of their subclasses.
    linears = [child for child in module.modules() if type(child).__name__ in ("Linear", "Conv1D")]
    quantizable = sum(linear.weight.numel() for linear in linears if linear not in unquantized)
    experts = sum(weight.numel() for weight in modules.expert_weights(module).values())
    total = sum(weight.numel() for weight in module.parameters())
    return ParameterCounts(quantizable, experts, total - quantizable - experts)


def _names_outside(model: nn.Module, stack_name: str) -> tuple[str, ...]:
    """The names of all that branches off on the way from the model down to its list of decoder layers."""
    names: list[str] = []
    module = model
    prefix = ""
    for step in stack_name.split("."):
        members = [
            *module.named_children(),
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        ]
        names += [prefix + name for name, _ in members if name != step]
        module = getattr(module, step)
        prefix += f"{step}."
    return tuple(names)
