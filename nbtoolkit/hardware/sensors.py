"""The present state of one of torch's GPUs, taken from the system where that spares a context on the card."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any

from nbtoolkit.hardware import system
from nbtoolkit.hardware.limits import memory_bytes
from nbtoolkit.hardware.system import Sighting

_SMI_SECONDS = 5.0  # nvidia-smi is a process of its own, too costly for every refresh of a gauge.
_last_smi: tuple[float, list[Sighting]] = (-math.inf, [])


def runtime(device: str) -> Any:
    """torch.cuda, torch.xpu or torch.mps."""
    import torch

    return getattr(torch, device.partition(":")[0])


def recent_sightings() -> list[Sighting]:
    global _last_smi
    import torch

    if torch.version.hip:
        return system.amd_gpus()
    if time.monotonic() - _last_smi[0] > _SMI_SECONDS:
        found = system.nvidia_gpus()
        _last_smi = (time.monotonic(), found)
    return _last_smi[1]


def match(device: str, sightings: Sequence[Sighting]) -> Sighting | None:
    """The system's view of a device. Masks renumber devices, so the index says nothing."""
    if not device.startswith("cuda"):
        return None
    properties = runtime(device).get_device_properties(device)
    keys = {str(getattr(properties, "uuid", ""))}
    if hasattr(properties, "pci_bus_id"):
        keys.add(system.pci_address(properties.pci_domain_id, properties.pci_bus_id, properties.pci_device_id))
    return next((sighting for sighting in sightings if keys & set(sighting.keys)), None)


def gpu_bytes(device: str, sighting: Sighting | None) -> tuple[int, int]:
    """Total memory, and the part that no process holds."""
    gpu = runtime(device)
    if device == "mps":  # The GPU's share of the one memory is a ceiling; other programs can leave less.
        total = gpu.recommended_max_memory()
        return total, max(0, min(total - gpu.driver_allocated_memory(), memory_bytes()[1]))
    total, held = gpu.get_device_properties(device).total_memory, gpu.memory_reserved(device)
    # Asking torch makes a context, which takes hundreds of MiB on a card that this process may never use. Where the
    # totals differ, the system describes something else: a MIG slice's parent, or an APU's small carve-out.
    whole_card = sighting and math.isclose(sighting.total_bytes or 0, total, rel_tol=0.1)
    if not held and sighting and whole_card and sighting.free_bytes is not None:
        return total, min(sighting.free_bytes, total)
    try:
        return total, min(gpu.mem_get_info(device)[0], total)
    except RuntimeError as error:  # Some Intel GPUs cannot tell; a full card has no room for the context.
        return total, 0 if "out of memory" in str(error) else total - held


def activity(device: str) -> tuple[int | None, int | None]:
    """Utilisation in percent and temperature in °C, where the system offers them."""
    import torch

    if not device.startswith("cuda"):
        return None, None
    if not torch.version.hip:
        with contextlib.suppress(Exception):  # These need the nvidia-ml-py package, and fail under MIG.
            return torch.cuda.utilization(device), torch.cuda.temperature(device)
    sighting = match(device, recent_sightings())
    return (sighting.utilisation, sighting.temperature) if sighting else (None, None)
