"""Loading: `from_pretrained`, with the device, dtype, attention and quantization of a Plan.

transformers loads all that it can. What it would store in another way or place is hidden from it, and read afterwards,
one tensor at a time: experts in 4 bits, embedding tables that stay in RAM, matrices that change their quantization, and
layers that are sharded, each before the next is read.
"""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from nbtoolkit import hardware
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.kernel import Cell
from nbtoolkit.common.libraries import guard_bitsandbytes, without_hub_kernels
from nbtoolkit.common.messages import if_offered, in_code, setting
from nbtoolkit.common.names import FOUR_BIT
from nbtoolkit.events import Listener, Note, Progress
from nbtoolkit.hardware.quantization import quantization_config
from nbtoolkit.model import loaded_models, offloading, precision, replanning, tokens, verification
from nbtoolkit.model.handle import Model
from nbtoolkit.model.packed_experts import quantize_experts
from nbtoolkit.model.quantization import (
    cast_prequantized,
    detach_from_files,
    forbid_repacking,
    prequantized_config,
    prequantized_weight,
    quantize_linear,
)
from nbtoolkit.model.sharding import ShardedLayers
from nbtoolkit.planning import Plan
from nbtoolkit.planning.starting import require_same_weights, tokenizer_arguments, tokenizer_for
from nbtoolkit.pretrained import hub, modules
from nbtoolkit.pretrained.checkpoint import PretrainedWeights
from nbtoolkit.pretrained.modules import TORCH_DTYPES, decoder_layers, swapped
from nbtoolkit.step.cpu import tuned_heap
from nbtoolkit.step.parallel import Parallel

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

# Besides the matrices of linear layers and experts, any parameter of a layer with more elements is sharded.
_LARGEST_UNSHARDED = 2**22


def load(
    plan: Plan,
    progress: Listener,
    *,
    force: bool = False,
    quantized: bool = False,
    cell: Cell | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    evicts: bool = True,
) -> Model:
    """Load a plan's tokenizer and weights.

    Where the full weights fit, the plan's quantization waits for `quantize` or `train`, unless `quantized` asks for it
    now. `force` loads even by a plan that does not fit. With `evicts`, earlier models are unloaded if they are in the
    way, or were loaded by the same notebook `cell`.
    """
    _require_loadable(plan, force)
    if plan.recipe.device == "auto" and (warning := hardware.cpu_fallback_warning(plan.machine)):
        progress(Note(warning, "warning"))
    start = plan.blueprint.start
    settings = plan.settings.replace(model=plan.blueprint.source)
    tokenizer = tokenizer or tokenizer_for(*tokenizer_arguments(settings, start))
    model = Model(plan, tokenizer, _load_weights, forced=force)
    if evicts:
        loaded_models.make_room(plan, progress, cell=cell)
    _load_weights(model, _first_quantization(model, quantized, progress), progress)

    if start:
        require_same_weights(start, plan.model, model.digest)
    _require_causal(model)
    if plan.blueprint.options.head and not verification.has_plain_head(model):
        model.has_plain_head = False
        model.plan = replanning.replan_as_loaded(model)
    if model.shards:
        model.shards.join(Parallel())  # The others may still need this rank for their checks.
    loaded_models.register(model, cell)
    return model


def _require_loadable(plan: Plan, force: bool) -> None:
    if not plan.machine.same_hardware(hardware.probe(trials=False)):
        raise ToolkitError(
            f"This plan was made for {plan.machine.label}, which is not this computer. "
            "Plan for this one: load(plan.recipe), or plan(recipe, data) without machine=."
        )
    if plan.ranks.world_size > Parallel().world_size:
        raise ToolkitError(
            f"This plan was made for {plan.ranks.world_size} processes, and load runs in this one. Train by it with "
            f"launch(plan.recipe, data, processes={plan.processes}), or plan for one process: load(plan.recipe)."
        )
    if not (plan.fits or force):
        without_code = if_offered("force", " To try anyway, " + setting("force=True", verb="pass") + ".")
        way_out = in_code(" To try anyway: load(plan, force=True).", otherwise=without_code)
        raise ToolkitError(plan.verdict + " Nothing was downloaded." + way_out)


def _first_quantization(model: Model, is_wanted_now: bool, progress: Listener) -> str:
    """The form to load the weights in: "none" if the plan's quantization can wait."""
    plan = model.plan
    if plan.quantization == "none" or is_wanted_now or hub.stored_quantization(model.config) == plan.quantization:
        return str(plan.quantization)
    if plan.blueprint.unquantized_fits and not (plan.offload or plan.sharding) and len(plan.devices) == 1:
        return "none"
    progress(Note(f"Quantizing to {plan.quantization} while loading, because the full weights would not fit."))
    return str(plan.quantization)


def _require_causal(model: Model) -> None:
    """Refuse a model that lets text see what follows it, as PaliGemma does. Its loss would fall for nothing."""
    if verification.is_causal(model):
        return
    model.release("it is not a causal language model")
    raise ToolkitError(
        f"On text alone, {model.plan.model} lets each token see those after it, so it would learn to copy its answers "
        f"and not to write them. Choose a causal language model, such as {hub.EXAMPLE}."
    )


def _load_weights(model: Model, quantization: str, progress: Listener) -> None:
    """Read the weights in this form, and hand them to the Model."""
    plan = model.plan
    guard_bitsandbytes()
    shards = ShardedLayers(torch.device(plan.device)) if plan.sharding else None
    # Or the matrices as they were read would leave holes in the heap, which training would then fill and keep resident.
    heap = tuned_heap(frugal=True) if shards or quantization != "none" else contextlib.nullcontext()
    try:
        with hardware.explained(), hub.hub_errors(plan.model), without_hub_kernels(), bars_as_events(progress), heap:
            module = read_module(plan, model.config, quantization, progress, shards)
    except ToolkitError:
        raise
    except Exception as error:
        raise ToolkitError(
            f"Cannot load the weights of {plan.model}: {str(error).strip().rstrip('.')}. Check that its safetensors "
            "files are all there, whole, and belong to its config.json."
        ) from error
    if quantization != "none":
        detach_from_files(module)
    forbid_repacking(module)
    tokens.grow_embeddings(module, model.new_token_ids)
    model.hold(module, quantization, shards)
    snapshot = hub.local_snapshot(plan.blueprint.source, revision=plan.revision)
    model.digest = hub.digest(snapshot) if snapshot else plan.model
    hardware.release_cached(plan.device)


def read_module(
    plan: Plan, config: PretrainedConfig, quantization: str, progress: Listener, shards: ShardedLayers | None = None
) -> PreTrainedModel:
    """The transformers model, with its weights frozen and quantized as asked. `shards` takes its layers' matrices."""
    module = _WeightReader(plan, config, quantization, shards).read(progress)
    module.requires_grad_(False)
    if plan.blueprint.guards_fp16:
        precision.guard_fp16(module, plan.blueprint.anatomy.expert_names)
    return module


class _WeightReader:
    """Reads one model: by `from_pretrained`, and then by hand whatever that cannot store as the plan says."""

    def __init__(self, plan: Plan, config: PretrainedConfig, quantization: str, shards: ShardedLayers | None) -> None:
        self._plan = plan
        self._shards = shards
        self._config = config
        self._quantization = quantization
        self._dtype = TORCH_DTYPES[plan.dtype]
        self._skeleton = modules.skeleton_of(config, plan.trust_remote_code)
        is_four_bit = quantization in FOUR_BIT
        stored = hub.stored_quantization(config)
        self._keeps_stored_form = is_four_bit and stored == quantization
        self._dequantizes_files = bool(stored) and not self._keeps_stored_form
        # Offloaded layers load into RAM, where quantizing would take a hundred seconds for a billion weights.
        self._quantizes_on_gpu = plan.offload and plan.device != "cpu" and is_four_bit and not self._keeps_stored_form
        self._reads_layers = self._quantizes_on_gpu or shards is not None
        self._host_tables = modules.lookup_tables(self._skeleton) if plan.blueprint.embeddings_in_ram else {}
        self._four_bit_experts = modules.expert_weights(self._skeleton) if is_four_bit and plan.quantize_experts else {}

    def read(self, progress: Listener) -> PreTrainedModel:
        if not (self._host_tables or self._four_bit_experts or self._dequantizes_files or self._reads_layers):
            return self._from_pretrained(hidden=[])

        checkpoint = PretrainedWeights(self._folder(), self._config, self._skeleton)
        linears, parameters = self._to_read_by_hand(checkpoint)
        module = self._from_pretrained(hidden=[*linears, *parameters])
        for linear in linears:
            modules.reveal(module, linear)
        if linears and self._quantization != "none":  # This puts bitsandbytes' layers in their place.
            module.hf_quantizer.preprocess_model(model=module, dtype=self._dtype, device_map=None)

        names: list[str] = []
        for linear in linears:
            names += [f"{linear}.{leaf}" for leaf, _ in module.get_submodule(linear).named_parameters()]
        names += parameters
        self._refuse_missing([name for name in names if name not in checkpoint.shapes])
        unread = dict.fromkeys(names)

        def read_all_under(prefix: str) -> None:
            for name in [name for name in unread if name.startswith(prefix)]:
                self._read_tensor(module, name, checkpoint)
                del unread[name]
                progress(Progress("Loading weights", len(names) - len(unread), len(names)))

        if self._shards:
            for prefix, layer in self._prefixed_layers(module):
                earlier = set(layer.parameters())
                read_all_under(prefix)
                self._shards.add(layer, {new for new in set(layer.parameters()) - earlier if new.ndim > 1})
        read_all_under("")
        if self._keeps_stored_form:
            cast_prequantized(module, self._dtype)
        return module.eval()

    def _prefixed_layers(self, module: PreTrainedModel) -> list[tuple[str, nn.Module]]:
        """The module's decoder layers, each with the start of its parameters' names."""
        layers = decoder_layers(self._skeleton)  # They are known by their size, and the module's are still empty.
        path = next(name for name, part in self._skeleton.named_modules() if part is layers)
        return [(f"{path}.{number}.", layer) for number, layer in module.get_submodule(path).named_children()]

    def _from_pretrained(self, hidden: list[str]) -> PreTrainedModel:
        """Have transformers load all but the `hidden` modules and parameters."""
        plan = self._plan
        model_class, config = text_only_class(
            self._skeleton, plan.attention, hidden, is_multimodal=hub.is_multimodal(self._config)
        )
        bnb_config = None
        if self._keeps_stored_form:
            config.quantization_config = prequantized_config(self._config, self._dtype)
        else:
            bnb_config = quantization_config(self._quantization, self._dtype)
        # It would warn that it finds no layer to quantize.
        with swapped(logging.getLogger("transformers.integrations.bitsandbytes"), "disabled", bool(hidden)):
            module, loading_info = model_class.from_pretrained(
                plan.blueprint.source,
                config=config,
                revision=plan.revision,
                dtype=self._dtype,
                use_kernels=False,  # They are code from the Hub, and replace the layers' forward at each train().
                device_map=plan.blueprint.device_map or {"": "cpu" if plan.offload else plan.device},
                quantization_config=bnb_config,
                output_loading_info=True,
            )
        self._refuse_missing(sorted(loading_info["missing_keys"]))
        if self._keeps_stored_form:
            cast_prequantized(module, self._dtype)
        return module

    def _to_read_by_hand(self, checkpoint: PretrainedWeights) -> tuple[list[str], list[str]]:
        """The names of linear layers, which go whole because quantizing replaces them, and of single parameters."""
        skeleton = self._skeleton
        towers = tuple(f"{name}." for name in modules.towers(skeleton))
        in_decoder_layers = set(decoder_layers(skeleton).modules())
        wanted = {*self._host_tables, *self._four_bit_experts}
        if self._dequantizes_files:
            wanted.update(filter(checkpoint.is_packed, checkpoint.shapes))
        if self._shards:
            in_layers = set(decoder_layers(skeleton).parameters())
            wanted.update(modules.expert_weights(skeleton))
            for name, weight in skeleton.named_parameters():
                if weight in in_layers and weight.numel() > _LARGEST_UNSHARDED:
                    wanted.add(name)

        linears = []
        for name, layer in skeleton.named_modules():
            if type(layer).__name__ not in ("Linear", "Conv1D") or name.startswith(towers):
                continue
            if f"{name}.weight" in wanted or (self._reads_layers and layer in in_decoder_layers):
                linears.append(name)
                wanted.discard(f"{name}.weight")
        parameters = [name for name, _ in skeleton.named_parameters() if name in wanted and not name.startswith(towers)]
        return linears, parameters

    def _read_tensor(self, module: PreTrainedModel, name: str, checkpoint: PretrainedWeights) -> None:
        """Read one parameter from the files, and store it in the form and the place that the plan says."""
        plan = self._plan
        path, _, leaf = name.rpartition(".")
        owner = module.get_submodule(path)
        mapped = (device for prefix, device in plan.blueprint.device_map.items() if name.startswith(f"{prefix}."))
        compute_device = next(mapped, plan.device)
        storage_device = "cpu" if plan.offload else compute_device
        if name in self._host_tables:
            offloading.keep_table_in_ram(owner, checkpoint.tensor(name, self._dtype, "cpu"), storage_device)
            return

        empty = getattr(owner, leaf)
        kind = type(empty).__name__
        if kind == "Params4bit" and self._keeps_stored_form:
            setattr(owner, leaf, prequantized_weight(owner, checkpoint, name, storage_device))
            return
        weight = checkpoint.tensor(name, self._dtype, "cpu" if kind == "Int8Params" else compute_device)
        vars(owner).pop(leaf, None)  # A hidden parameter is a plain attribute.
        if name in self._four_bit_experts:
            quantize_experts(owner, leaf, weight, self._quantization, storage_device)
        elif kind in ("Params4bit", "Int8Params"):
            quantizing_device = compute_device if self._quantizes_on_gpu else storage_device
            setattr(owner, leaf, quantize_linear(owner, empty, weight, quantizing_device).to(storage_device))
        else:
            setattr(owner, leaf, nn.Parameter(weight.to(storage_device), requires_grad=False))

    def _folder(self) -> Path:
        plan = self._plan
        folder = hub.download(plan.blueprint.source, revision=plan.revision, trust_remote_code=plan.trust_remote_code)
        if not folder:
            raise FileNotFoundError("some are missing")
        return folder

    def _refuse_missing(self, missing: list[str]) -> None:
        if missing:
            raise ToolkitError(
                f"The files of {self._plan.model} lack {len(missing)} of the model's weights, such as {missing[0]}; "
                "these would be random. Choose a complete causal language model."
            )


def text_only_class(
    skeleton: PreTrainedModel, attention: str, hidden: list[str], *, is_multimodal: bool = False
) -> tuple[type[PreTrainedModel], PretrainedConfig]:
    """A model class whose `from_pretrained` skips the `hidden` parts and any towers, and the config to call it with.

    What it loads is an instance of the skeleton's own class.
    """
    stock_class = type(skeleton)
    skipped = [*modules.towers(skeleton), *hidden]

    def init_and_hide(model: PreTrainedModel, *args: object, **kwargs: object) -> None:
        stock_class.__init__(model, *args, **kwargs)
        model.__class__ = stock_class
        for name in skipped:
            modules.hide(model, name)
        if skipped or is_multimodal:
            model._keys_to_ignore_on_load_unexpected = {"."}

    config = copy.deepcopy(skeleton.config)
    text_config = config.get_text_config()
    vars(config).pop("quantization_config", None)
    vars(text_config).pop("quantization_config", None)
    if text_config is config:
        config._attn_implementation = attention
    else:  # A tower may lack the attention that the text uses.
        by_part = {name: attention if getattr(config, name) is text_config else "eager" for name in config.sub_configs}
        config._attn_implementation = {"": attention, **by_part}
    members = {"__init__": init_and_hide, "__module__": stock_class.__module__}
    return type(stock_class.__name__, (stock_class,), members), config


@contextlib.contextmanager
def bars_as_events(progress: Listener) -> Iterator[None]:
    """Report transformers' progress bars to the listener, and keep them out of the cell. Download bars stay."""
    from tqdm import tqdm
    from transformers.utils import logging as transformers_logging

    class ReportingBar(tqdm):
        monitor_interval = 0

        def display(self, *args: object, **kwargs: object) -> None:
            progress(Progress(self.desc or "Loading", self.n, self.total))

    def make_bar(factory: object, args: tuple[object, ...], kwargs: dict[str, Any]) -> ReportingBar:
        return ReportingBar(*args, **kwargs | {"leave": False, "disable": False})

    previous = transformers_logging.set_tqdm_hook(make_bar)
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)
