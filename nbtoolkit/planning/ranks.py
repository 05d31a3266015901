"""`Ranks`: the processes of a launch, which devices they take, and whether they can shard the frozen layers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from nbtoolkit import hardware
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import setting
from nbtoolkit.hardware import Machine
from nbtoolkit.hardware.builds import is_older
from nbtoolkit.hardware.choices import MASKS
from nbtoolkit.planning.anatomy import Anatomy
from nbtoolkit.pretrained.families import family_in
from nbtoolkit.recipe import Recipe

if TYPE_CHECKING:
    from transformers import PretrainedConfig


@dataclass(frozen=True)
class Ranks:
    """How many processes train together. Each has a card of its own, and those of one node share its RAM and CPU."""

    per_node: int = 1
    nodes: int = 1
    are_running: bool = False
    """Whether the planning process is one of them. Then the recipe names its device, and they hold RAM already."""
    is_job: bool = False
    """Whether they are those of a cluster job."""
    reserve_cards: bool = False
    """Whether a scheduler gives a node only one card for each process, so that a lone one cannot split the layers."""

    @property
    def world_size(self) -> int:
        return self.per_node * self.nodes

    @property
    def are_yet_to_start(self) -> bool:
        """Whether they will be new processes, which cannot use the memory that the planning one holds."""
        return (self.world_size > 1 or self.is_job) and not self.are_running


ALONE = Ranks()


def devices_for(machine: Machine, requested: str) -> list[str]:
    """The devices that ranks may take. Free memory plays no part in the order, so every rank finds the same."""
    best = hardware.choose_device(machine, requested).value
    if ":" in requested or ":" not in best:  # One card by its index, or "cpu" or "mps".
        return [best]
    device_type = best.partition(":")[0]
    integrated = machine.device(best).integrated
    usable = hardware.usable_devices(machine)
    like_the_best = [gpu for gpu in usable if gpu.integrated == integrated and gpu.id.startswith(device_type)]
    return [gpu.id for gpu in machine.devices if gpu in like_the_best]


def refuse_one_device(requested: str, processes: int) -> None:
    """Refuse several processes on one named GPU."""
    if processes > 1 and (":" in requested or requested == "mps"):
        way_out = setting("device='auto'", verb="Set") + ", or " + setting("processes=1")
        raise ToolkitError(
            f"The recipe asks for {requested}, but {processes} processes need a device each. "
            + way_out
            + ". To choose among the cards, set CUDA_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES."
        )


def require_devices(machine: Machine, requested: str, processes: int, other_way: str = "") -> list[str]:
    """The devices that so many processes take. Too few GPUs are an error, but any number may share the CPU."""
    refuse_one_device(requested, processes)
    devices = devices_for(machine, requested)
    if devices == ["cpu"] or processes <= len(devices):
        return devices[:processes]
    problem = f"{processes} processes need a GPU each, but this machine offers {len(devices)}: {', '.join(devices)}."
    masks = "".join(f" {name} is {machine.env[name]!r}." for name in MASKS if name in machine.env)
    way_out = " Set " + setting("processes") + f" to {len(devices)}, or " + setting("device='cpu'") + "."
    raise ToolkitError(problem + masks + way_out + other_way)


def idle_warning(batch_size: int, world_size: int) -> str | None:
    """A warning if some processes would get no rows."""
    if world_size <= batch_size:
        return None
    problem = f" is {batch_size} over all {world_size} processes, so {world_size - batch_size} of them get no rows."
    return setting("batch_size") + problem + " Raise " + setting("batch_size") + ", or use fewer processes."


def why_no_sharding(
    recipe: Recipe, config: PretrainedConfig, anatomy: Anatomy, machine: Machine, device: str
) -> str | None:
    """Why this model's layers cannot be sharded with this recipe, or None if they can."""
    if recipe.offload is True:
        return setting("offload=True") + " keeps whole layers in each process's RAM."
    if recipe.lora_variant == "dora":
        return "peft reads every whole matrix to make an adapter with " + setting("lora_variant='dora'") + "."
    if device == "mps":
        return "torch cannot gather tensors between Apple's GPUs."
    if device == "cpu" and is_older(machine.torch.version, (2, 7)):
        return f"On a CPU it needs torch 2.7 or later, and this is {machine.torch.version}."
    if anatomy.layers_share_weights:
        return "This model's layers share weights, so they cannot be gathered one at a time."
    if reason := family_in(config).no_offload:
        return f"{config.model_type} models {reason}."
    return None
