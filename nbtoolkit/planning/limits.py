"""What one process of a run may use: its devices, their memory, its share of the RAM and the cores."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from nbtoolkit import hardware
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import setting
from nbtoolkit.common.names import FOUR_BIT, QUANTIZATIONS
from nbtoolkit.common.units import MIB, parse_bytes
from nbtoolkit.hardware import Machine
from nbtoolkit.hardware.machine import Cpu
from nbtoolkit.planning.anatomy import (
    Anatomy,
    why_no_offload,
    why_no_quantization,
)
from nbtoolkit.planning.fitting import Limits
from nbtoolkit.planning.ranks import Ranks, require_devices, why_no_sharding
from nbtoolkit.pretrained import hub
from nbtoolkit.recipe import Recipe
from nbtoolkit.step.options import StepOptions

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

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


@dataclass(frozen=True)
class Allowance:
    """What a machine has to offer to each of the processes that train one model."""

    config: PretrainedConfig
    anatomy: Anatomy
    machine: Machine
    occupancy: Occupancy
    ranks: Ranks
    loaded: LoadedState

    def device_to_plan_for(self, requested: str) -> str:
        """The recipe's device. For several processes it is the card with the least room, which all must fit."""
        if not self.ranks.are_yet_to_start or self.ranks.world_size == 1:
            return requested
        by_name = " A card's name, as in " + setting("machine='T4'") + ", gives one to each process."
        other_way = "" if self.occupancy.is_this_computer else by_name
        devices = require_devices(self.machine, requested, self.ranks.per_node, other_way)
        return requested if devices == ["cpu"] else min(devices, key=self._free_bytes)

    def limits(self, recipe: Recipe, device: str) -> Limits:
        """What the process may use. A way to save memory that is asked for and impossible is an error."""
        obstacles = {name: self.why_not(device, name) for name in QUANTIZATIONS if name != "none"}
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
        no_sharding: str | None = "One process holds all the layers. Only the processes of `launch` can share them out."
        if self.ranks.world_size > 1:
            no_sharding = why_no_sharding(recipe, self.config, self.anatomy, self.machine, device)
            if recipe.sharding is True and no_sharding:
                way_out = " Set " + setting("sharding") + " to False or 'auto'."
                raise ToolkitError(setting("sharding=True") + " cannot be used: " + no_sharding + way_out)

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
            host_bytes=self._free_bytes("cpu") - self.process_bytes(),
            can_quantize="nf4" in possible,
            can_offload=has_own_memory and not no_offload,
            why_no_sharding=no_sharding,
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
        if recipe.device not in ("auto", "cuda", "xpu") or self.ranks.world_size > 1 or self.ranks.reserve_cards:
            return [first], ()
        # One dtype, attention and quantization must suit them all, so only cards of one architecture join.
        arch = self.machine.device(first).arch
        alike = [gpu.id for gpu in hardware.usable_devices(self.machine) if gpu.arch == arch and not gpu.integrated]
        return list(dict.fromkeys([first, *alike])), ()

    def why_not(self, device: str, quantization: str) -> str | None:
        """Why the device or the architecture rules a quantization out. None if neither does."""
        support = hardware.quantization_support(self.machine, device, quantization)
        if support.level == "unavailable":
            return support.reason
        return why_no_quantization(self.config, self.anatomy, quantization)

    def _free_bytes(self, name: str) -> int:
        device = self.machine.device(name)
        sharers = self.ranks.per_node if name == "cpu" else 1
        reusable = 0 if self.ranks.are_yet_to_start else self.occupancy.reusable.get(name, 0)
        return min(device.total_bytes // sharers, device.free_bytes // sharers + reusable)

    def process_bytes(self) -> int:
        """The RAM that the training process holds without any model."""
        build = self.machine.torch
        libraries = _LIBRARY_BYTES["gpu" if build.cuda or build.hip or build.xpu else "cpu"]
        return libraries if self.ranks.are_yet_to_start else max(libraries, self.occupancy.process_bytes)

    def usable_cpu(self) -> Cpu:
        """The CPU with the cores that training may use. On this computer, torch may have been given fewer threads."""
        cpu = dataclasses.replace(self.machine.cpu, cores=max(1, self.machine.cpu.cores // self.ranks.per_node))
        if not self.occupancy.is_this_computer:
            return cpu
        return dataclasses.replace(cpu, cores=min(cpu.cores, torch.get_num_threads()))
