"""`Machine`: the frozen facts about a computer on which every hardware decision rests, and their JSON form.

The fields of these dataclasses are the keys of a saved machine's file, so they cannot be renamed.
"""

from __future__ import annotations

import dataclasses
import json
import math
import os
import typing
from dataclasses import dataclass, field
from pathlib import Path
from types import UnionType
from typing import Any, Literal

from nbtoolkit.common import errors, markup
from nbtoolkit.common.errors import ToolkitError, not_one_of
from nbtoolkit.common.files import PathLike, user_path, write_text
from nbtoolkit.common.messages import message_of
from nbtoolkit.common.units import GIB, MIB, format_bytes, parse_bytes
from nbtoolkit.hardware import builds
from nbtoolkit.hardware.system import SystemGpu

FORMAT = 1
_SNAPSHOTS = Path(__file__).with_name("snapshots")
_COLUMNS = ("Device", "Name", "Backend", "Architecture", "Free", "Total")
# What a value in a machine's file must be, by its annotated type.
_EXPECTED: dict[object, str] = {int: "a number from 0", str: "text", bool: "true or false", tuple: "a list"}

# What `Machine.describe` takes a computer to have besides its cards.
_DESCRIBED_CORES = 8
_DESCRIBED_PACKAGES: dict[str, str | None] = {"bitsandbytes": "0.50.2"}
_LEAST_DESCRIBED_RAM = 32 * GIB
_FREE_SHARE_OF_RAM = 0.85
_CONTEXT_BYTES = 300 * MIB
_MOST_CARDS = 64

Backend = Literal["CUDA", "ROCm", "MPS", "XPU", "CPU"]


@dataclass(frozen=True)
class Cpu:
    """The processor, with its cores and memory within the container's limits."""

    cores: int
    total_bytes: int
    free_bytes: int
    features: tuple[str, ...] = ()
    name: str = "Processor"
    arch: str = ""
    host_bytes: int | None = None
    """The memory of the whole computer, whatever the limits."""
    trials: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class TorchBuild:
    """The versions of torch and of the GPU runtime that it was built for. All are None without torch."""

    version: str | None = None
    cuda: str | None = None
    hip: str | None = None
    arch_list: tuple[str, ...] = ()
    """The architectures that it has code for."""
    xpu: str | None = None


@dataclass(frozen=True)
class Device:
    """A device as torch sees it."""

    id: str
    name: str
    arch: str
    total_bytes: int
    free_bytes: int
    integrated: bool = False
    trials: dict[str, str] = field(default_factory=dict, hash=False)
    """By a trial's name, "ok" or what went wrong."""
    own_bytes: int = 0
    """The memory that the probing process itself held."""


@dataclass(frozen=True, repr=False, kw_only=True)
class Machine:
    """A computer as `probe` found it. Every hardware decision is a pure function of this.

    So a plan can be made for a machine that is not this one. `devices` are the GPUs that torch sees, and `system_gpus`
    those that the operating system sees. `env` holds only the environment variables that concern GPUs.

    >>> nbt.probe().save("machine.json")
    >>> nbt.Machine.load("colab-t4").device("cuda").total_bytes
    """

    label: str = "Unnamed machine"
    platform: str = "local"
    os: str = "linux"
    os_version: str | None = None
    cpu: Cpu
    torch: TorchBuild = TorchBuild()
    packages: dict[str, str | None] = field(default_factory=dict, hash=False)
    env: dict[str, str] = field(default_factory=dict, hash=False)
    system_gpus: tuple[SystemGpu, ...] = ()
    devices: tuple[Device, ...] = ()
    free_disk_bytes: int | None = None
    shm_bytes: int | None = None
    problems: dict[str, str] = field(default_factory=dict, hash=False)
    """What could not be probed, and why."""

    def device(self, id: str) -> Device:
        """The device with this id. "cuda" and "xpu" without an index stand for index 0, as in torch."""
        if id == "cpu":
            cpu = self.cpu
            return Device("cpu", cpu.name, cpu.arch, cpu.total_bytes, cpu.free_bytes, trials=cpu.trials)
        for device in self.devices:
            if device.id in (id, f"{id}:0", str(id).removesuffix(":0")):
                return device
        choices = ", ".join([*(f"{device.id} ({device.name})" for device in self.devices), "cpu"])
        message = f"There is no device {id!r} on this machine. Choose from: auto, {choices}."
        if self.torch.hip and not str(id).startswith("cuda"):
            message += " AMD cards go by cuda too."
        raise ToolkitError(message)

    def backend(self, id: str) -> Backend:
        """The software that drives a device. torch calls AMD's cards "cuda" too, so the id alone does not tell."""
        backends: dict[str, Backend] = {"cuda": "ROCm" if self.torch.hip else "CUDA", "mps": "MPS", "xpu": "XPU"}
        device_type = self.device(id).id.partition(":")[0]
        return backends.get(device_type, "CPU")

    def same_hardware(self, other: Machine) -> bool:
        """Whether both are the same kind of computer, whatever was free or had been tried at the time."""

        def fixed_parts(machine: Machine) -> object:
            gpus = [(gpu.id, gpu.name, gpu.arch, gpu.total_bytes) for gpu in machine.devices]
            return machine.os, machine.cpu.cores, sorted(machine.cpu.features), gpus

        # A virtual machine's total memory drifts a little.
        has_same_memory = math.isclose(self.cpu.total_bytes, other.cpu.total_bytes, rel_tol=0.02)
        return has_same_memory and fixed_parts(self) == fixed_parts(other)

    def to_dict(self) -> dict[str, Any]:
        """The machine as JSON values, as `save` writes it."""
        return {"format": FORMAT, **dataclasses.asdict(self)}

    def save(self, path: PathLike) -> Path:
        """Write the machine to a JSON file, which `Machine.load` reads on any computer."""
        return write_text(path, json.dumps(self.to_dict(), indent=1) + "\n")

    @classmethod
    def load(cls, path: PathLike) -> Machine:
        """Read a saved machine, or give one by its name: a snapshot's such as "colab-t4", or a card's such as "L4".

        The snapshots in the package are model-written. A card's name gives what `describe` does.
        """
        file = _machine_file(path)
        if file is None:
            return cls.describe(str(path))
        try:
            fields = json.loads(file.read_bytes())
            version = fields.get("format", FORMAT) if isinstance(fields, dict) else FORMAT
            if version != FORMAT:
                raise ToolkitError(f"{path} has machine format {version!r}; this release reads {FORMAT}. Upgrade it.")
            return _from_json(cls, fields, "machine")
        except (OSError, ValueError) as error:
            advice = "`nbtoolkit doctor --save FILE` writes such a file."
            raise ToolkitError(f"Cannot read the machine in {path}: {error}. {advice}") from error

    @classmethod
    def describe(cls, gpu: str, count: int = 1, ram: str | int | None = None) -> Machine:
        """A Linux computer with this card, to plan for. It has a build of torch that runs the card, and bitsandbytes.

        gpu: the card's name, such as "T4", "A100-80GB", "RTX 4090", "RX 7900 XTX" or "MI300X". Case and spacing do
            not matter. Without a size, a card that comes in several has its usual one, which for an A100 is 40 GB.
        count: how many such cards it has. torch sees each MI250 or MI250X as two devices.
        ram: its RAM, such as "64GiB". The default is twice the cards' memory, and at least 32 GiB.

        >>> nbt.Machine.describe("A100-80GB", count=2, ram="256GiB").devices
        """
        from nbtoolkit.hardware.cards import card_named

        card = card_named(gpu)
        count = errors.count("count", count)
        if count > _MOST_CARDS:
            raise errors.refused("count", count, f"the cards of one computer, from 1 to {_MOST_CARDS}")
        device_count = count * card.devices
        ram_bytes = (
            max(_LEAST_DESCRIBED_RAM, 2 * device_count * card.gigabytes * GIB) if ram is None else parse_bytes(ram)
        )
        if ram_bytes < GIB // 2:
            raise errors.refused("ram", ram, "a computer's RAM with its unit, such as '64GiB'")

        free_bytes = card.total_bytes - _CONTEXT_BYTES
        return cls(
            label=card.name if count == 1 else f"{count} of {card.name}",
            cpu=Cpu(_DESCRIBED_CORES, ram_bytes, int(_FREE_SHARE_OF_RAM * ram_bytes), features=("avx2",)),
            torch=_build_for(card.arch),
            packages=dict(_DESCRIBED_PACKAGES),
            system_gpus=(SystemGpu("amd" if card.is_amd else "nvidia", card.arch),) * device_count,
            devices=tuple(
                Device(f"cuda:{index}", card.name, card.arch, card.total_bytes, free_bytes)
                for index in range(device_count)
            ),
        )

    def _rows(self) -> list[tuple[str, ...]]:
        """A row of `_COLUMNS` for each GPU, and one for the CPU."""
        rows: list[tuple[str, ...]] = []
        for device in (*self.devices, self.device("cpu")):
            name = device.name
            if device.id == "cpu":
                name += " (1 core)" if self.cpu.cores == 1 else f" ({self.cpu.cores} cores)"
            elif device.integrated:
                name += " (integrated)"
            free = format_bytes(device.free_bytes)
            total = format_bytes(device.total_bytes)
            rows.append((device.id, name, self.backend(device.id), device.arch, free, total))
        return rows

    def _software(self) -> str:
        drivers = {f"{gpu.vendor.upper()} driver {gpu.driver}" for gpu in self.system_gpus if gpu.driver}
        return ", ".join([self.platform, self.os, f"torch {self.torch.version or 'missing'}", *sorted(drivers)])

    def __repr__(self) -> str:
        return f"{self.label} ({self._software()})\n{markup.text_table(self._rows(), _COLUMNS)}"

    def _repr_html_(self) -> str:
        return markup.card(self.label, markup.table(self._rows(), _COLUMNS), markup.muted(self._software()))


def machine_names() -> tuple[str, ...]:
    """The names of the model-written snapshots in the package."""
    return tuple(sorted(path.stem for path in _SNAPSHOTS.glob("*.json")))


def named_machine(name_or_path: PathLike | Machine, *, devices: int = 1) -> Machine:
    """A Machine as it is, or the one that a file or a snapshot's name stands for. A card's name gives so many."""
    if isinstance(name_or_path, Machine):
        return name_or_path
    if not names_a_card(name_or_path):
        return Machine.load(name_or_path)
    devices_of_a_card = len(Machine.describe(str(name_or_path)).devices)
    return Machine.describe(str(name_or_path), count=min(math.ceil(devices / devices_of_a_card), _MOST_CARDS))


def names_a_card(machine: PathLike | Machine) -> bool:
    """Whether this says only which card it is, and nothing about the computer around it."""
    return not isinstance(machine, Machine) and _machine_file(machine) is None


def with_ram(machine: Machine, total_bytes: int) -> Machine:
    """The machine with so much RAM in all. What is in use now stays so, and the system keeps its usual share."""
    cpu = machine.cpu
    free_bytes = int(_FREE_SHARE_OF_RAM * total_bytes)
    if total_bytes > cpu.total_bytes:
        free_bytes = min(free_bytes, cpu.free_bytes + total_bytes - cpu.total_bytes)
    return dataclasses.replace(machine, cpu=dataclasses.replace(cpu, total_bytes=total_bytes, free_bytes=free_bytes))


def _machine_file(path: PathLike) -> Path | None:
    """The file that `path` is, or else the snapshot that it names. None if it names a card."""
    if not isinstance(path, str | os.PathLike):
        raise not_one_of("machine", path, machine_names())
    file = user_path(path, "a saved machine's file, or a named machine")
    if os.path.isfile(file):
        return file
    if str(path) in machine_names():
        return _SNAPSHOTS / f"{path}.json"
    from nbtoolkit.hardware.cards import find_card, nearest_cards

    if os.path.basename(path) == str(path) and find_card(str(path)):
        return None
    if not os.path.exists(file):
        unknown = not_one_of("machine", str(path), machine_names())
        cards = " or ".join(map(repr, nearest_cards(str(path)) or ["A100-40GB"]))
        raise ToolkitError(message_of(unknown) + f" Or give a card's name, such as {cards}, or a saved machine's file.")
    return file


def _build_for(arch: str) -> TorchBuild:
    """The current build of torch for a card's architecture, taken to have code for it."""
    if arch.startswith("gfx"):
        hip = builds.ROCM_BUILD.removeprefix("rocm")
        return TorchBuild(f"{builds.TESTED_TORCH}+{builds.ROCM_BUILD}", hip=hip, arch_list=(arch,))
    build = next(build for build in builds.CUDA_BUILDS if builds.runs_on(build.targets, arch))
    cuda = f"{build.name[2:-1]}.{build.name[-1]}"
    return TorchBuild(f"{builds.TESTED_TORCH}+{build.name}", cuda=cuda, arch_list=build.targets)


def _from_json(annotation: object, value: object, where: str) -> Any:
    """Convert a JSON value to the annotated type, or raise a ValueError that says `where` it is wrong."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is UnionType:  # The only unions here are `X | None`.
        return None if value is None else _from_json(arguments[0], value, where)
    if origin is tuple and isinstance(value, list):
        return tuple(_from_json(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _from_json(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation) and isinstance(value, dict):
        return _dataclass_from_json(annotation, value, where)
    if annotation is int and isinstance(value, int | float):
        is_count = not isinstance(value, bool) and 0 <= value < math.inf
        if is_count:
            return int(value)
    if annotation in (str, bool) and type(value) is annotation:
        return value
    raise ValueError(f"{where} is {value!r:.60}, but must be {_EXPECTED.get(origin or annotation, 'an object')}")


def _dataclass_from_json(cls: type, values: dict[str, object], where: str) -> object:
    """Make a dataclass from a JSON object. Fields that a later release added are passed over."""
    for declared in dataclasses.fields(cls):
        is_required = declared.default is dataclasses.MISSING and declared.default_factory is dataclasses.MISSING
        if is_required and declared.name not in values:
            raise ValueError(f"{where} lacks the field {declared.name!r}")
    annotations = typing.get_type_hints(cls)
    known = {key: value for key, value in values.items() if key in annotations}
    return cls(**{key: _from_json(annotations[key], value, f"{where}.{key}") for key, value in known.items()})
