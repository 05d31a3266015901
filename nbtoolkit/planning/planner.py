"""`Planner`: choosing the device, dtype and attention, having fitting.py find what fits, and making the Plan."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from nbtoolkit import hardware
from nbtoolkit.adapters.peft_adapter import PeftAdapter
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import setting
from nbtoolkit.common.units import format_bytes
from nbtoolkit.data import Data, Examples
from nbtoolkit.hardware import Machine
from nbtoolkit.hardware.setup import PipelineSetup
from nbtoolkit.hardware.storage import folder_warning
from nbtoolkit.methods import method_named
from nbtoolkit.methods.replay import ReplayPrompt
from nbtoolkit.planning import fitting, tuning
from nbtoolkit.planning.advice import Advisor
from nbtoolkit.planning.anatomy import (
    Anatomy,
    LoraTargets,
    choose_targets,
)
from nbtoolkit.planning.fitting import Candidate, Limits
from nbtoolkit.planning.limits import Allowance, LoadedState, Occupancy
from nbtoolkit.planning.memory import Estimator, MemorySettings
from nbtoolkit.planning.plans import Blueprint, Plan
from nbtoolkit.planning.ranks import Ranks, idle_warning
from nbtoolkit.planning.reasons import AS_ASKED, fitting_reasons, with_spending_reasons
from nbtoolkit.planning.vision import ImageWork
from nbtoolkit.planning.workload import Workload
from nbtoolkit.pretrained import hub
from nbtoolkit.pretrained.families import family_in, type_of
from nbtoolkit.recipe import Recipe
from nbtoolkit.step.options import Backend, StepOptions, choose_options

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# Without data or `max_length`, every row is taken to have so many tokens.
_ASSUMED_LENGTH = 1024


class _BeforeFitting(NamedTuple):
    """All that is settled before the search for settings that fit."""

    settings: Recipe
    reasons: dict[str, str]
    work: Workload
    estimator: Estimator
    """For one process, with its share of the work."""
    limits: Limits


@dataclass(frozen=True)
class Planner:
    """Resolves recipes for one model, one machine and one set of examples."""

    config: PretrainedConfig
    anatomy: Anatomy
    machine: Machine
    occupancy: Occupancy
    ranks: Ranks
    examples: Examples | None
    cut_examples: Callable[[Recipe], Examples] | None
    """Gives the examples under another `max_length`."""
    replay_prompts: tuple[ReplayPrompt, ...]
    loaded: LoadedState
    start: PeftAdapter | None

    @property
    def allowance(self) -> Allowance:
        return Allowance(self.config, self.anatomy, self.machine, self.occupancy, self.ranks, self.loaded)

    def plan(self, recipe: Recipe, data: Data | None, data_warnings: list[str]) -> Plan:
        settings, reasons, work, estimator, limits = self._before_fitting(recipe)
        fitted, rejected = fitting.fit(recipe, estimator, limits)
        chosen = fitting.spend_spare_memory(recipe, estimator, limits, fitted, self.allowance.usable_cpu())

        reasons |= fitting_reasons(recipe, fitted, rejected, limits, self.allowance.why_not(settings.device, "nf4"))
        reasons = with_spending_reasons(reasons, fitted.settings, chosen.settings, len(self.anatomy.layers))
        stored = hub.stored_quantization(self.config)
        if stored and stored == chosen.settings.quantization == limits.stored:
            reasons["quantization"] = f"{stored}, as the model's files hold it."
        elif stored:
            reasons["quantization"] += f" The files hold {stored}, which is unpacked while loading."

        download = self._download_bytes(recipe)
        no_room = disk_shortfall(download, self.machine.free_disk_bytes)
        fit_otherwise = functools.partial(self._fit_otherwise, recipe.max_length)
        advisor = Advisor(recipe, self.machine, self.ranks, chosen, limits, work.longest_row, no_room, fit_otherwise)
        settings = settings.replace(
            quantization=chosen.settings.quantization,
            micro_batch_tokens=chosen.settings.micro_batch_tokens,
            gradient_checkpointing=chosen.settings.checkpointing,
            offload=chosen.settings.offload,
            sharding=chosen.settings.sharding,
        )
        memory = chosen.memory
        ram = memory.required_bytes if chosen.settings.on_cpu else chosen.settings.process_bytes + memory.host_bytes
        return Plan(
            recipe=recipe,
            settings=settings,
            machine=self.machine,
            ranks=self.ranks,
            reasons=reasons,
            memory=dataclasses.replace(memory, download_bytes=download, node_ram_bytes=self.ranks.per_node * ram),
            fits=chosen.fits and not no_room,
            advisor=advisor,
            warnings=self._warnings(recipe, settings, data_warnings),
            report=self.examples.report if self.examples else None,
            blueprint=self._blueprint(recipe, data, work, estimator, limits, chosen),
        )

    def _fit_otherwise(self, max_length: int | str, recipe: Recipe, machine: Machine, ranks: Ranks) -> Candidate:
        """What fitting chooses in other circumstances. `max_length` is the one that the examples were cut at."""
        other = dataclasses.replace(self, machine=machine, ranks=ranks)
        if self.cut_examples and recipe.max_length != max_length:
            other = dataclasses.replace(other, examples=self.cut_examples(recipe))
        if ranks != self.ranks:  # Other processes load the model afresh.
            other = dataclasses.replace(other, loaded=LoadedState())
        settled = other._before_fitting(recipe)
        return fitting.fit(recipe, settled.estimator, settled.limits)[0]

    def _warnings(self, recipe: Recipe, settings: Recipe, data_warnings: list[str]) -> tuple[str, ...]:
        warnings: list[str | None] = []
        if recipe.device == "auto":
            warnings.append(hardware.cpu_fallback_warning(self.machine))
        if self.ranks.are_yet_to_start:
            warnings.append(idle_warning(recipe.batch_size, self.ranks.world_size))
        if recipe.sharding is True and self.ranks.world_size == 1 and not self.ranks.are_running:
            warnings.append(setting("sharding=True") + " has no effect in one process. It takes `launch` with several.")
        if settings.sharding and method_named(recipe.method).uses_rewards:
            warnings.append("Sharded layers are gathered for each token that the model writes, so answers come slowly.")
        warnings += data_warnings
        if self.occupancy.is_this_computer:
            warnings.append(folder_warning(self.machine, recipe.output_dir))
        warnings.append(tuning.weak_training_warning(settings, self.anatomy.hidden, self.examples))
        warnings.append(tuning.high_rate_warning(settings, self.anatomy.hidden))
        return tuple(warning for warning in warnings if warning)

    def _blueprint(
        self, recipe: Recipe, data: Data | None, work: Workload, estimator: Estimator, limits: Limits, chosen: Candidate
    ) -> Blueprint:
        unquantized = estimator.memory(dataclasses.replace(chosen.settings, quantization="none"))
        # The extra tenth is for generating with the model before it is quantized.
        unquantized_bytes = 1.1 * unquantized.loading_bytes + unquantized.headroom_bytes
        on_first_device = next(iter(limits.devices.values()))
        targets = choose_targets(self.anatomy, recipe.lora_targets)
        peft_targets = targets.for_peft
        if work.images and work.images.is_trained:  # Short names would be ambiguous beside the tower's.
            peft_targets = (*sorted(targets.layers), *work.images.tower.linears)
        return Blueprint(
            source=hub.locate(recipe.model),
            data=data,
            model_type=type_of(self.config),
            anatomy=self.anatomy,
            work=work,
            options=chosen.settings.options,
            speed_ups=chosen.settings.speed_ups,
            peft_targets=peft_targets,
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
        return max(0, weight_file_bytes(self.config, self.anatomy) - sum(file.stat().st_size for file in present))

    # What is settled before fitting

    def _before_fitting(self, recipe: Recipe) -> _BeforeFitting:
        machine = self.machine
        recipe, reasons = tuning.resolve_auto(recipe, self.anatomy.hidden, self.examples)
        requested = self.allowance.device_to_plan_for(recipe.device)
        setup = PipelineSetup(requested, recipe.dtype, recipe.quantization, machine, model_type=type_of(self.config))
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
        work = dataclasses.replace(work, images=ImageWork.of(recipe, self.examples))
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
        if self.ranks.world_size > 1 and not self.ranks.are_running and device != "cpu":
            name = machine.device(device).name
            reasons["device"] = f"Each process has a GPU of its own. None has less free memory than this {name}."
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
            process_bytes=self.allowance.process_bytes(),
            compiles_kernels=backend.is_cpu and compute_dtype != "fp32" and backend.native_dtype,
            guards_fp16=guards_fp16,
            quantizes_experts=recipe.quantize_experts,
            world_size=self.ranks.world_size,
        )
        if work.images:
            reasons["train_vision"] = work.images.reason(memory_settings.matmul_size)
        limits = self.allowance.limits(recipe, device)
        own_work = work.of_one_rank(self.ranks.world_size, method_named(recipe.method).rows_per_example(recipe))
        return _BeforeFitting(settings, reasons, work, Estimator(self.anatomy, own_work, memory_settings), limits)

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
            packages=frozenset(self.machine.packages),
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


def weight_file_bytes(config: PretrainedConfig, anatomy: Anatomy) -> int:
    """What a model's weights take on a disk."""
    size = 2 if "16" in str(getattr(config, "dtype", None)) else 4
    total = anatomy.stored_parameters * size
    if quantization := hub.stored_quantization(config):
        in_linears = sum(layer.weights.quantizable for layer in anatomy.layers)
        in_experts = sum(layer.weights.experts for layer in anatomy.layers)
        quantized = {"mxfp4": in_experts, "fp8": in_linears + in_experts}.get(quantization, in_linears)
        quantized_size = 1 if "8" in quantization else 0.53
        total -= int(quantized * (size - quantized_size))
    return total


def disk_shortfall(download: int, free: int | None) -> str:
    """A clause on the room that a download lacks. It is empty if there is enough, or if that is not known."""
    if free is None or download <= free:
        return ""
    sizes = f"the download is {format_bytes(download)} and the disk has {format_bytes(free)} free"
    return f"by {format_bytes(download - free)}: {sizes}"
