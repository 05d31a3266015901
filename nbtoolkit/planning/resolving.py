"""`make_plan`: resolving a Recipe for a Machine.

It reads the model's config, tokenises the data, chooses the device, dtype and attention, and has fitting.py find the
settings that fit in memory. `preview_training` stops after the tokenising.
"""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from nbtoolkit import hardware
from nbtoolkit.adapters import peft_adapter
from nbtoolkit.adapters.peft_adapter import PeftAdapter
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import setting
from nbtoolkit.common.names import FOUR_BIT, QUANTIZATIONS
from nbtoolkit.common.units import MIB, format_bytes, parse_bytes
from nbtoolkit.data import Data, Examples, Pairs, Prompts, Tokenized, has_fallback_template, tokenize
from nbtoolkit.data.preview import Preview
from nbtoolkit.events import Listener, ignore
from nbtoolkit.hardware import Machine
from nbtoolkit.hardware.machine import Cpu
from nbtoolkit.hardware.setup import PipelineSetup
from nbtoolkit.hardware.storage import folder_warning
from nbtoolkit.methods import method_named
from nbtoolkit.methods.replay import ReplayPrompt
from nbtoolkit.planning import fitting, replaying, starting, tuning
from nbtoolkit.planning.anatomy import (
    Anatomy,
    LoraTargets,
    anatomy_of,
    choose_targets,
    why_no_offload,
    why_no_quantization,
)
from nbtoolkit.planning.fitting import AS_ASKED, Candidate, Changes, Limits
from nbtoolkit.planning.memory import Estimator, MemorySettings
from nbtoolkit.planning.plans import Blueprint, Plan
from nbtoolkit.planning.prompting import Prompting, prompting
from nbtoolkit.planning.ranks import ALONE, Ranks
from nbtoolkit.planning.workload import Workload
from nbtoolkit.pretrained import hub
from nbtoolkit.pretrained.families import family_in, type_of
from nbtoolkit.recipe import Recipe
from nbtoolkit.step.options import Backend, StepOptions, choose_options

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

# Without data or `max_length`, every row is taken to have so many tokens.
_ASSUMED_LENGTH = 1024
# The RAM of a process that has imported all libraries and run torch's kernels once, by the kind of torch's build.
_LIBRARY_BYTES = {"cpu": 600 * MIB, "gpu": 1000 * MIB}


@dataclass(frozen=True)
class Occupancy:
    """What the planning process itself holds on this computer."""

    reusable: dict[str, int] = field(default_factory=dict)
    """By device: memory that is in use now, but would be there for this run."""
    process_bytes: int = 0
    """The RAM that it would hold anyway, without any model. 0 if the plan is for another computer."""

    @property
    def is_this_computer(self) -> bool:
        return bool(self.process_bytes)


@dataclass(frozen=True)
class LoadedState:
    """What stays as it is when a loaded model is planned again. The defaults are for a model that is not loaded."""

    tokenizer: PreTrainedTokenizerBase | None = None
    device_map: dict[str, str] = field(default_factory=dict)
    attention: str | None = None
    plain_head: bool = True
    """False if the fast step's output head does not give this model's logits."""
    embeddings_in_ram: bool = False
    options: StepOptions | None = None
    """These replace the fast step's own, after parts of it have failed their check."""


def make_plan(
    recipe: Recipe,
    data: Data | None,
    machine: Machine,
    occupancy: Occupancy,
    *,
    ranks: Ranks = ALONE,
    config: PretrainedConfig | None = None,
    loaded: LoadedState | None = None,
    progress: Listener = ignore,
) -> Plan:
    """Resolve every "auto" of a recipe, and estimate the memory. A `config` saves reading the model's own."""
    loaded = loaded or LoadedState()
    hardware.choose_device(machine, recipe.device)  # This mistake needs no network to find.
    config = config or _load_config(recipe)
    _check_max_length(recipe, config)
    method = method_named(recipe.method)
    method.check_recipe(recipe)
    method_reason = method.describe(recipe)
    anatomy = anatomy_of(config, trust_remote_code=recipe.trust_remote_code)

    asked = recipe
    recipe, start, reasons = _with_template_and_adapter(asked, config)
    if method_reason:
        reasons["method"] = method_reason
    warnings = starting.check_base(recipe, start) if start else []

    tokenizer = loaded.tokenizer
    has_local_tokenizer = hub.is_folder(recipe.model) and Path(hub.locate(recipe.model), "tokenizer.json").exists()
    if data is not None or has_local_tokenizer or recipe.new_tokens:
        tokenizer = tokenizer or _cached_tokenizer(starting.tokenizer_arguments(recipe, start), id(config))
        starting.check_tokens(recipe, start, tokenizer, config)
    examples = None
    replay = replaying.choose_without_data(recipe)
    if data is not None:
        prompted, examples = _tokenize_for_training(recipe, data, start, tokenizer, config, progress)
        warnings += [*examples.warnings(), *prompted.warnings]
        replay = replaying.choose(recipe, examples, prompted, tokenizer, hub.context_length(config))
        if has_fallback_template(tokenizer):
            warnings.append(
                f"{recipe.model} has no chat template, so it gets a simple one, which is saved with the run."
            )
    if tokenizer is not None:
        embeddings = starting.vocabulary_size(anatomy.vocabulary, tokenizer, recipe.new_tokens)
        warnings += starting.check_embeddings(recipe.model, tokenizer, embeddings, examples)

    planner = _Planner(config, anatomy, machine, occupancy, ranks, examples, replay.prompts, loaded, start)
    plan = planner.plan(recipe.replace(replay=replay.share), data, warnings)
    if asked.replay:
        reasons["replay"] = replaying.explained(replay, plan.settings, examples, plan.blueprint.work)
    return dataclasses.replace(plan, recipe=asked, reasons=plan.reasons | reasons)


def preview_training(
    recipe: Recipe,
    data: Data,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    reasoning: str | None = None,
    progress: Listener = ignore,
) -> Preview:
    """Show the tokens that training would use: by the recipe's method, chat template, new tokens and `start_from`.

    It needs only the model's config and tokenizer. `tokenizer` and `reasoning` are those of a Model that is loaded.
    """
    config = _load_config(recipe)
    if tokenizer is None:
        recipe, start, _ = _with_template_and_adapter(recipe, config)
        tokenizer = starting.tokenizer_for(*starting.tokenizer_arguments(recipe, start))
    else:
        start = _starting_adapter(recipe)
    prompted, examples = _tokenize_for_training(recipe, data, start, tokenizer, config, progress, reasoning=reasoning)

    def tokenize_side(side: Data) -> Tokenized:
        context = hub.context_length(config)
        return tokenize(side, tokenizer, max_length=recipe.max_length, context=context, kinds=prompted.trained.kinds)

    if isinstance(examples, Pairs):
        preview = Preview.of_pairs(tokenizer, examples, prompted.data, tokenize_side)
    elif isinstance(examples, Prompts):
        preview = Preview.of_prompts(tokenizer, examples, prompted.data)
    else:
        preview = Preview.of_rows(tokenizer, examples)
    return preview.with_warnings(list(prompted.warnings))


# The model's files and the data


def _load_config(recipe: Recipe) -> PretrainedConfig:
    return hub.load_config(recipe.model, revision=recipe.revision, trust_remote_code=recipe.trust_remote_code)


def _check_max_length(recipe: Recipe, config: PretrainedConfig) -> None:
    context = hub.context_length(config)
    if recipe.max_length != "auto" and context and recipe.max_length > context:
        raise ToolkitError(
            setting("max_length")
            + f" is {recipe.max_length}, but {recipe.model} takes at most {context} tokens. Lower it."
        )


def _starting_adapter(recipe: Recipe) -> PeftAdapter | None:
    return peft_adapter.find(recipe.start_from) if recipe.start_from else None


def _with_template_and_adapter(
    recipe: Recipe, config: PretrainedConfig
) -> tuple[Recipe, PeftAdapter | None, dict[str, str]]:
    """Read the chat template's file and the adapter of `start_from`. Give the filled recipe, adapter and reasons."""
    recipe = recipe.replace(chat_template=starting.template_text(recipe.chat_template))
    start = _starting_adapter(recipe)
    if start is None:
        return recipe, None, {}
    anatomy = anatomy_of(config, trust_remote_code=recipe.trust_remote_code)
    recipe, reasons = starting.with_adapter_shape(recipe, start, config, anatomy)
    return recipe, start, reasons


@functools.lru_cache(maxsize=2)
def _cached_tokenizer(arguments: starting.TokenizerArguments, config_id: int) -> PreTrainedTokenizerBase:
    """The tokenizer, cached because a panel plans again at every change. `config_id` is only part of the key."""
    return starting.tokenizer_for(*arguments)


def _tokenize_for_training(
    recipe: Recipe,
    data: Data,
    start: PeftAdapter | None,
    tokenizer: PreTrainedTokenizerBase,
    config: PretrainedConfig,
    progress: Listener,
    *,
    reasoning: str | None = None,
) -> tuple[Prompting, Examples]:
    """Prompt the rows as training will, and turn them into the examples of the recipe's method."""
    prompted = prompting(recipe, data, start, tokenizer, reasoning=reasoning)
    method = method_named(recipe.method)
    context = hub.context_length(config)
    return prompted, method.examples(recipe, prompted.data, tokenizer, context, prompted.trained.kinds, progress)


# The machine


class _BeforeFitting(NamedTuple):
    """All that is settled before the search for settings that fit."""

    settings: Recipe
    reasons: dict[str, str]
    estimator: Estimator
    limits: Limits


@dataclass(frozen=True)
class _Planner:
    """Resolves recipes for one model, one machine and one set of examples."""

    config: PretrainedConfig
    anatomy: Anatomy
    machine: Machine
    occupancy: Occupancy
    ranks: Ranks
    examples: Examples | None
    replay_prompts: tuple[ReplayPrompt, ...]
    loaded: LoadedState
    start: PeftAdapter | None

    def plan(self, recipe: Recipe, data: Data | None, data_warnings: list[str]) -> Plan:
        settings, reasons, estimator, limits = self._before_fitting(recipe)
        fitted, rejected = fitting.fit(recipe, estimator, limits)
        chosen = fitting.spend_spare_memory(recipe, estimator, limits, fitted, self._usable_cpu())

        reasons |= fitting.fitting_reasons(recipe, fitted, rejected, self._why_not(settings.device, "nf4"))
        reasons = fitting.with_spending_reasons(reasons, fitted.settings, chosen.settings, len(self.anatomy.layers))
        stored = hub.stored_quantization(self.config)
        if stored and stored == chosen.settings.quantization == limits.stored:
            reasons["quantization"] = f"{stored}, as the model's files hold it."
        elif stored:
            reasons["quantization"] += f" The files hold {stored}, which is unpacked while loading."

        fits = chosen.fits
        would_fit = functools.partial(self._would_fit, recipe)
        verdict = fitting.memory_verdict(recipe, chosen, limits, estimator.work.longest_row, would_fit)
        download = self._download_bytes(recipe)
        free_disk = self.machine.free_disk_bytes
        if fits and free_disk is not None and download > free_disk:
            fits = False
            verdict = (
                f"Does not fit, by {format_bytes(download - free_disk)}: the download is {format_bytes(download)} "
                f"and the disk has {format_bytes(free_disk)} free. Free some space, or point HF_HOME at a larger disk."
            )
        return Plan(
            recipe=recipe,
            settings=settings.replace(
                quantization=chosen.settings.quantization,
                micro_batch_tokens=chosen.settings.micro_batch_tokens,
                gradient_checkpointing=chosen.settings.checkpointing,
                offload=chosen.settings.offload,
                sharding=recipe.sharding is True and self.ranks.world_size > 1,
            ),
            machine=self.machine,
            ranks=self.ranks,
            reasons=reasons,
            memory=dataclasses.replace(chosen.memory, download_bytes=download),
            fits=fits,
            verdict=verdict,
            warnings=self._warnings(recipe, settings, data_warnings),
            report=self.examples.report if self.examples else None,
            blueprint=self._blueprint(recipe, data, estimator, limits, chosen),
        )

    def _would_fit(self, recipe: Recipe, changes: Changes) -> bool:
        try:
            changed = recipe.replace(**changes)
            settled = self._before_fitting(changed)
            candidate, _ = fitting.fit(changed, settled.estimator, settled.limits)
        except ToolkitError:
            return False
        return candidate.fits

    def _warnings(self, recipe: Recipe, settings: Recipe, data_warnings: list[str]) -> tuple[str, ...]:
        warnings: list[str | None] = []
        if recipe.device == "auto":
            warnings.append(hardware.cpu_fallback_warning(self.machine))
        warnings += data_warnings
        if self.occupancy.is_this_computer:
            warnings.append(folder_warning(self.machine, recipe.output_dir))
        warnings.append(tuning.weak_training_warning(settings, self.anatomy.hidden, self.examples))
        warnings.append(tuning.high_rate_warning(settings, self.anatomy.hidden))
        return tuple(warning for warning in warnings if warning)

    def _blueprint(
        self, recipe: Recipe, data: Data | None, estimator: Estimator, limits: Limits, chosen: Candidate
    ) -> Blueprint:
        unquantized = estimator.memory(dataclasses.replace(chosen.settings, quantization="none"))
        # The extra tenth is for generating with the model before it is quantized.
        unquantized_bytes = 1.1 * unquantized.loading_bytes + unquantized.headroom_bytes
        on_first_device = next(iter(limits.devices.values()))
        return Blueprint(
            source=hub.locate(recipe.model),
            data=data,
            model_type=type_of(self.config),
            anatomy=self.anatomy,
            work=estimator.work,
            options=chosen.settings.options,
            speed_ups=chosen.settings.speed_ups,
            peft_targets=choose_targets(self.anatomy, recipe.lora_targets).for_peft,
            device_map=self._device_map(list(limits.devices), chosen.layer_counts),
            unquantized_fits=unquantized_bytes <= on_first_device,
            guards_fp16=chosen.settings.guards_fp16,
            embeddings_in_ram=chosen.settings.embeddings_in_ram,
            start=self.start,
        )

    def _device_map(self, devices: list[str], layer_counts: tuple[int, ...]) -> dict[str, str]:
        """The `device_map` for `from_pretrained`. It is empty for a model on one device."""
        if len(layer_counts) == 1:
            return {}
        device_map = dict.fromkeys(self.anatomy.outside_names, devices[0])
        layers = iter(self.anatomy.layers)
        for device, count in zip(devices, layer_counts, strict=False):
            for _ in range(count):
                device_map[next(layers).name] = device
        return device_map

    def _download_bytes(self, recipe: Recipe) -> int:
        """How much of the weights is not on this disk yet."""
        snapshot = hub.local_snapshot(recipe.model, revision=recipe.revision)
        files = hub.weight_files(snapshot) if snapshot else []
        present = [file for file in files if file.exists()]
        if hub.is_folder(recipe.model) or (files and len(present) == len(files)):
            return 0
        size = 2 if "16" in str(getattr(self.config, "dtype", None)) else 4
        total = self.anatomy.stored_parameters * size
        if quantization := hub.stored_quantization(self.config):
            in_linears = sum(layer.weights.quantizable for layer in self.anatomy.layers)
            in_experts = sum(layer.weights.experts for layer in self.anatomy.layers)
            quantized = {"mxfp4": in_experts, "fp8": in_linears + in_experts}.get(quantization, in_linears)
            quantized_size = 1 if "8" in quantization else 0.53
            total -= int(quantized * (size - quantized_size))
        return max(0, total - sum(file.stat().st_size for file in present))

    # What is settled before fitting

    def _before_fitting(self, recipe: Recipe) -> _BeforeFitting:
        machine = self.machine
        recipe, reasons = tuning.resolve_auto(recipe, self.anatomy.hidden, self.examples)
        setup = PipelineSetup(
            recipe.device, recipe.dtype, recipe.quantization, machine, model_type=type_of(self.config)
        )
        device = setup.names["device"]
        dtype = setup.names["dtype"]
        guards_fp16 = dtype == "fp16" and family_in(self.config).guards_fp16
        compute_dtype = "fp32" if guards_fp16 else dtype
        attention = hardware.choose_attention(
            machine,
            device,
            compute_dtype,
            self.loaded.attention or recipe.attention,
            head_size=self.anatomy.head_size,
            model_sdpa=self.anatomy.supports_sdpa,
            model_flash=self.anatomy.supports_flash,
        )
        if recipe.offload is True and recipe.gradient_checkpointing is False:
            conflict = (
                " computes each layer again, so " + setting("gradient_checkpointing") + " must be True or 'auto'."
            )
            raise ToolkitError(setting("offload=True") + conflict)
        targets = self._lora_targets(recipe)
        max_length, length_reason, work = self._workload(recipe)
        settings = recipe.replace(
            device=device,
            dtype=dtype,
            attention=attention.value,
            max_length=max_length,
            lora_targets=targets.field,
        )
        backend = self._backend(recipe, device, compute_dtype, attention.value)
        options, fast_reason = self._step_options(recipe, backend, work)
        reasons |= {
            "device": setup.reasons["device"],
            "dtype": setup.reasons["dtype"],
            "attention": attention.reason,
            "max_length": length_reason,
            "lora_targets": targets.reason,
            "fast": fast_reason,
        }
        is_unfused_sdpa = attention.value == "sdpa" and not backend.efficient_sdpa
        memory_settings = MemorySettings(
            options=options,
            dtype=compute_dtype,
            on_cpu=backend.is_cpu,
            quadratic_attention=attention.value == "eager" or is_unfused_sdpa,
            fused_sdpa=backend.efficient_sdpa,
            repeats_keys=hardware.sdpa_needs_repeated_keys(machine, device, compute_dtype),
            targets=targets.layers,
            rank=recipe.lora_rank,
            dropout=recipe.lora_dropout > 0,
            dora=recipe.lora_variant == "dora",
            trains_tokens=bool(recipe.new_tokens),
            process_bytes=self._process_bytes(),
            compiles_kernels=backend.is_cpu and compute_dtype != "fp32" and backend.native_dtype,
            guards_fp16=guards_fp16,
            quantizes_experts=recipe.quantize_experts,
        )
        limits = self._limits(recipe, device)
        return _BeforeFitting(settings, reasons, Estimator(self.anatomy, work, memory_settings), limits)

    def _lora_targets(self, recipe: Recipe) -> LoraTargets:
        targets = choose_targets(self.anatomy, recipe.lora_targets)
        if targets.layers.isdisjoint(self.anatomy.expert_names):
            return targets
        other_way = ", or leave the experts out."
        if recipe.lora_dropout:
            change = setting("lora_dropout=0", verb="Set")
            raise ToolkitError("An adapter on experts takes no dropout. " + change + other_way)
        if recipe.lora_variant == "dora":
            change = setting("lora_variant='lora'", verb="Set")
            raise ToolkitError("peft has no DoRA for experts. " + change + other_way)
        return targets

    def _workload(self, recipe: Recipe) -> tuple[int, str, Workload]:
        """The resolved `max_length`, its reason, and the workload at that length."""
        if self.examples is not None:
            work = Workload.of(recipe, self.examples, self.replay_prompts)
            if recipe.max_length != "auto" and recipe.max_length < work.longest_row:  # A shorter length is being tried.
                return recipe.max_length, AS_ASKED, Workload.assumed(recipe, recipe.max_length)
            return self.examples.max_length, self.examples.max_length_reason, work
        if recipe.max_length != "auto":
            reason = f"{AS_ASKED} Without data, every row is taken to be this long."
            return recipe.max_length, reason, Workload.assumed(recipe, recipe.max_length)
        length = min(_ASSUMED_LENGTH, hub.context_length(self.config) or _ASSUMED_LENGTH)
        return length, "Assumed for every row, until there is data to measure.", Workload.assumed(recipe, length)

    def _backend(self, recipe: Recipe, device: str, dtype: str, attention: str) -> Backend:
        trials = self.machine.device(device).trials
        return Backend(
            is_cpu=device == "cpu",
            dtype=dtype,
            native_dtype=hardware.dtype_support(self.machine, device, dtype).level == "native",
            attention=attention,
            attention_is_explicit=recipe.attention != "auto",
            efficient_sdpa=hardware.efficient_sdpa(self.machine, device, dtype),
            passed=frozenset(name for name, result in trials.items() if result == "ok"),
        )

    def _step_options(self, recipe: Recipe, backend: Backend, work: Workload) -> tuple[StepOptions, str]:
        """Which parts of the fast step to use, and why."""
        if self.loaded.options:
            return self.loaded.options, "Only the parts that passed their check on this device."
        if not recipe.fast:
            return StepOptions(), f"{AS_ASKED} Padded rows go through the stock model."
        return choose_options(
            self.config,
            backend,
            lora_dropout=recipe.lora_dropout,
            longest_row=work.longest_row,
            plain_head=self.loaded.plain_head,
            dora=recipe.lora_variant == "dora",
        )

    def _limits(self, recipe: Recipe, device: str) -> Limits:
        """What the run may use. A quantization or an offload that is asked for and impossible is an error."""
        obstacles = {name: self._why_not(device, name) for name in QUANTIZATIONS if name != "none"}
        possible = [name for name, obstacle in obstacles.items() if not obstacle]
        if obstacle := obstacles.get(recipe.quantization):
            choices = ", ".join(["auto", "none", *possible])
            raise ToolkitError(
                f"{recipe.quantization} cannot be used on {device}: " + obstacle + f" Choose from: {choices}."
            )
        no_offload = why_no_offload(self.config, self.anatomy)
        if recipe.offload is True and no_offload:
            raise ToolkitError(
                setting("offload=True") + f" cannot be used: {no_offload} Set offload to False or 'auto'."
            )

        has_own_memory = device != "cpu" and not self.machine.device(device).integrated
        embeddings_in_ram: tuple[bool, ...] = (False,)
        if self.loaded.embeddings_in_ram:
            embeddings_in_ram = (True,)
        elif has_own_memory and self.anatomy.tables and not recipe.new_tokens:
            embeddings_in_ram = (False, True)

        devices, layer_counts = self._devices(recipe, device)
        available = {name: self._free_bytes(name) for name in devices}
        if recipe.memory_limit:
            limit = parse_bytes(recipe.memory_limit)
            available = {name: min(size, limit) for name, size in available.items()}
        stored = hub.stored_quantization(self.config)
        return Limits(
            devices=available,
            host_bytes=self._free_bytes("cpu") - self._process_bytes(),
            can_quantize="nf4" in possible,
            can_offload=has_own_memory and not no_offload,
            embeddings_in_ram=embeddings_in_ram,
            stored=stored if stored in FOUR_BIT else None,
            layer_counts=layer_counts,
        )

    def _devices(self, recipe: Recipe, first: str) -> tuple[list[str], tuple[int, ...]]:
        """The devices that may hold layers, and for a model that is loaded and split, how many each has."""
        if self.loaded.device_map:
            places = [self.loaded.device_map[layer.name] for layer in self.anatomy.layers]
            devices = list(dict.fromkeys([first, *places]))
            return devices, tuple(map(places.count, devices))
        if recipe.device not in ("auto", "cuda", "xpu"):
            return [first], ()
        # One dtype, attention and quantization must suit them all, so only cards of one architecture join.
        arch = self.machine.device(first).arch
        alike = [gpu.id for gpu in hardware.usable_devices(self.machine) if gpu.arch == arch and not gpu.integrated]
        return list(dict.fromkeys([first, *alike])), ()

    def _why_not(self, device: str, quantization: str) -> str | None:
        """Why the device or the architecture rules a quantization out. None if neither does."""
        support = hardware.quantization_support(self.machine, device, quantization)
        if support.level == "unavailable":
            return support.reason
        return why_no_quantization(self.config, self.anatomy, quantization)

    def _free_bytes(self, name: str) -> int:
        device = self.machine.device(name)
        return min(device.total_bytes, device.free_bytes + self.occupancy.reusable.get(name, 0))

    def _process_bytes(self) -> int:
        """The RAM that the training process holds without any model."""
        build = self.machine.torch
        libraries = _LIBRARY_BYTES["gpu" if build.cuda or build.hip or build.xpu else "cpu"]
        return max(libraries, self.occupancy.process_bytes)

    def _usable_cpu(self) -> Cpu:
        """The CPU with the cores that training may use. On this computer, torch may have been given fewer threads."""
        cpu = self.machine.cpu
        if not self.occupancy.is_this_computer:
            return cpu
        return dataclasses.replace(cpu, cores=min(cpu.cores, torch.get_num_threads()))
