"""Measuring a device's memory, load and temperature, and giving memory back.

On the CPU, memory and cores are those that this process may use: the host's, within the container's cgroup limits.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import math
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, Self

import psutil

from nbtoolkit.hardware import system
from nbtoolkit.hardware.machine import Machine
from nbtoolkit.hardware.system import ROOT, GpuState, read, read_counters, to_int


class _CgroupFiles(NamedTuple):
    """Where one version of cgroups keeps a group's memory figures."""

    limit: str
    usage: str
    counter_prefix: str
    """That of the counters in memory.stat which include child groups."""


_CGROUP_V2 = _CgroupFiles("memory.max", "memory.current", "")
_CGROUP_V1 = _CgroupFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_STATUS = Path("/proc/self/status")
_CLEAR_REFS = Path("/proc/self/clear_refs")
_SAMPLE_SECONDS = 0.005
_SMI_SECONDS = 5.0  # nvidia-smi is a process of its own, too costly for every refresh of a gauge.

# When nvidia-smi was last asked, and what it said.
_last_smi: tuple[float, list[GpuState]] = (-math.inf, [])
# The most that this process has ever held, by device.
_highest: dict[str, int] = {}
_open_meters: list[PeakMeter] = []
# It guards `_highest`, `_open_meters` and the devices' peak counters.
_lock = threading.RLock()


@dataclass(frozen=True)
class MemoryReading:
    """A device's memory at one moment, in bytes, with its load and temperature where the system tells them."""

    process: int
    """What this process holds: on a GPU what torch has reserved, cache included, and on the CPU the resident size."""
    other: int
    """What everything else holds."""
    peak: int
    """The most that this process has held so far."""
    capacity: int
    utilisation: int | None = None
    """In percent."""
    temperature: int | None = None
    """In °C."""


def read_memory(device: str) -> MemoryReading:
    """Measure a device's memory, load and temperature."""
    device = _canonical_id(device)
    if device == "cpu":
        capacity, free = memory_bytes()
    else:
        is_unused_card = device.startswith("cuda") and not reserved_bytes(device)
        state = state_of(device, recent_gpu_states()) if is_unused_card else None
        capacity, free = gpu_bytes(device, state)
    process = reserved_bytes(device)
    other = max(capacity - free - process, 0)
    peak = max(_note_highest(device), process)
    utilisation, temperature = _activity(device)
    return MemoryReading(process, other, peak, capacity, utilisation, temperature)


def bytes_in_use(device: str) -> int:
    """This process's resident memory on the CPU, or its allocated tensors on a GPU."""
    if device == "cpu":
        return psutil.Process().memory_info().rss
    gpu = device_module(device)
    return gpu.current_allocated_memory() if device == "mps" else gpu.memory_allocated(device)


def reserved_bytes(device: str) -> int:
    """What is in use, and on a GPU also what torch keeps cached."""
    if device == "cpu":
        return bytes_in_use(device)
    gpu = device_module(device)
    return gpu.driver_allocated_memory() if device == "mps" else gpu.memory_reserved(device)


def release_cached(device: str) -> None:
    """Give back the memory that is no longer referenced, so that a reading shows it as free."""
    gc.collect()
    if device != "cpu":
        import torch

        with contextlib.suppress(RuntimeError):  # After a device fault this fails too, and would hide the fault.
            device_module(device).empty_cache()
            if empty_pinned_cache := getattr(torch._C, "_host_emptyCache", None):  # CUDA builds only
                empty_pinned_cache()
    trim_heap()


def trim_heap() -> None:
    """Give the system the freed RAM that glibc keeps, also that between blocks which are in use."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):  # glibc only
            libc.malloc_trim(0)


def _canonical_id(device: str) -> str:
    """A device's id as a Machine spells it."""
    return {"cuda": "cuda:0", "xpu": "xpu:0", "mps:0": "mps"}.get(str(device), str(device))


# Peaks


class PeakMeter:
    """A context manager that measures the peak of `bytes_in_use` within its block.

    It is exact where the system keeps a peak that can be reset, and sampled elsewhere. Meters can be nested.
    """

    def __init__(self, device: str) -> None:
        self.device = _canonical_id(device)
        self._peak = 0
        self._is_exact = False
        self._done = threading.Event()
        self._sampler: threading.Thread | None = None

    @property
    def peak_bytes(self) -> int:
        """The peak so far, or after the block, the peak of the whole block."""
        with _lock:
            if self in _open_meters:
                latest = _counted_peak(self.device) if self._is_exact else bytes_in_use(self.device)
                self._peak = max(self._peak, latest)
            return self._peak

    def __enter__(self) -> Self:
        with _lock:
            # A device has one peak counter, so its value is passed on to all who need it before it is reset.
            _note_highest(self.device)
            for meter in _open_meters:
                meter._peak = meter.peak_bytes
            self._is_exact = _reset_peak(self.device)
            self._peak = bytes_in_use(self.device)
            _open_meters.append(self)
        if not self._is_exact:
            self._done.clear()
            self._sampler = threading.Thread(target=self._sample, name="nbtoolkit-peak", daemon=True)
            self._sampler.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        if self._sampler:
            self._sampler.join()
        with _lock:
            try:
                self._peak = self.peak_bytes
                _highest[self.device] = max(_highest.get(self.device, 0), self._peak)
            finally:
                _open_meters.remove(self)

    def _sample(self) -> None:
        while not self._done.wait(_SAMPLE_SECONDS):
            with _lock:
                self._peak = self.peak_bytes


def _counted_peak(device: str) -> int:
    """The peak counter that Linux or torch keeps for a device. 0 if there is none."""
    if device == "cpu":
        return read_counters(_STATUS).get("VmHWM", 0) * 1024
    if device == "mps":
        return 0
    return device_module(device).max_memory_allocated(device)


def _note_highest(device: str) -> int:
    """Bring the most that this process has ever held up to date, and return it."""
    with _lock:
        if device in ("cpu", "mps"):
            counted = _counted_peak(device)
        else:
            counted = device_module(device).max_memory_reserved(device)
        _highest[device] = max(_highest.get(device, 0), counted, reserved_bytes(device))
        return _highest[device]


def _reset_peak(device: str) -> bool:
    """Restart the device's peak counter. False if it has none that can be restarted."""
    if device == "mps":
        return False
    if device != "cpu":
        device_module(device).init()  # Until then the allocator knows no devices.
        device_module(device).reset_peak_memory_stats(device)
        return True
    try:
        _CLEAR_REFS.write_text("5")  # Linux's code for resetting the peak resident size.
    except OSError:
        return False
    return 0 < _counted_peak(device) <= 1.02 * bytes_in_use(device)  # Some sandboxes accept the write and ignore it.


# GPUs


def device_module(device: str) -> ModuleType:
    """The part of torch that drives a device: torch.cuda, torch.xpu or torch.mps."""
    import torch

    return getattr(torch, device.partition(":")[0])


def gpu_bytes(device: str, state: GpuState | None) -> tuple[int, int]:
    """A GPU's total memory, and the part that no process holds. `state` is the system's view of it, if there is one."""
    gpu = device_module(device)
    if device == "mps":  # The GPU may use only part of the shared RAM, and other programs can leave it less.
        total = gpu.recommended_max_memory()
        _, free_ram = memory_bytes()
        return total, max(0, min(total - gpu.driver_allocated_memory(), free_ram))

    total = gpu.get_device_properties(device).total_memory
    reserved = gpu.memory_reserved(device)
    # Asking torch makes a context, which takes hundreds of MiB on a card that this process may never use.
    if not reserved and state and state.free_bytes is not None:
        # Where the totals differ, the system describes a MIG slice's parent, or an APU's share set in the BIOS.
        describes_this_device = math.isclose(state.total_bytes or 0, total, rel_tol=0.1)
        if describes_this_device:
            return total, min(state.free_bytes, total)
    try:
        free, _ = gpu.mem_get_info(device)
    except RuntimeError as error:  # Some Intel GPUs cannot tell; on a full card the context cannot be made.
        is_full = "out of memory" in str(error)
        free = 0 if is_full else total - reserved
    return total, min(free, total)


def recent_gpu_states() -> list[GpuState]:
    """The system's view of the GPUs of torch's vendor. NVIDIA's may be a few seconds old."""
    global _last_smi
    import torch

    if torch.version.hip:
        return system.amd_gpus()
    asked_at, states = _last_smi
    if time.monotonic() - asked_at > _SMI_SECONDS:
        states = system.nvidia_gpus()
        _last_smi = (time.monotonic(), states)
    return states


def state_of(device: str, states: Sequence[GpuState]) -> GpuState | None:
    """The system's view of a device. CUDA_VISIBLE_DEVICES renumbers devices, so they are matched by address or UUID."""
    if not device.startswith("cuda"):
        return None
    properties = device_module(device).get_device_properties(device)
    keys = {str(getattr(properties, "uuid", ""))}
    if hasattr(properties, "pci_bus_id"):
        keys.add(system.pci_address(properties.pci_domain_id, properties.pci_bus_id, properties.pci_device_id))
    return next((state for state in states if keys & set(state.keys)), None)


def _activity(device: str) -> tuple[int | None, int | None]:
    """Utilisation in percent and temperature in °C, where the system offers them."""
    import torch

    if not device.startswith("cuda"):
        return None, None
    if not torch.version.hip:
        with contextlib.suppress(Exception):  # These need the nvidia-ml-py package, and fail under MIG.
            return torch.cuda.utilization(device), torch.cuda.temperature(device)
    state = state_of(device, recent_gpu_states())
    return (state.utilisation, state.temperature) if state else (None, None)


# The container's limits


def memory_bytes(*, root: Path = ROOT) -> tuple[int, int]:
    """The total and the free RAM. The page cache counts as free, since the kernel gives it up on demand."""
    host = psutil.virtual_memory()
    total = host.total
    free = host.available
    for group in _cgroups(root, "memory"):
        for files in (_CGROUP_V2, _CGROUP_V1):
            limit = to_int(read(group / files.limit))
            if limit and 0 < limit < host.total:
                total = min(total, limit)
                free = min(free, max(limit - _used_bytes(group, files), 0))
    return total, free


def core_count(*, root: Path = ROOT) -> int:
    """How many cores this process can keep busy, within its affinity and its CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        words = read(group / "cpu.max").split()
        if not words:  # cgroup v1 has a file for each number.
            words = [read(group / "cpu.cfs_quota_us"), read(group / "cpu.cfs_period_us")]
        quota = to_int(words[0]) or 0
        period = to_int(words[-1]) or 0
        if quota > 0 and period > 0:
            cores = min(cores, math.ceil(quota / period))
    return cores


@contextlib.contextmanager
def cpu_threads(machine: Machine) -> Iterator[None]:
    """Keep torch within the CPU quota. It starts a thread for each of the host's cores, which the quota throttles."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(max(1, min(before, machine.cpu.cores)))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _cgroups(root: Path, controller: str) -> list[Path]:
    """This process's cgroup and its ancestors. Any of them may hold the limit, as a Slurm job does for its steps."""
    base = root / "sys/fs/cgroup"
    groups = [base, base / controller]
    for line in read(root / "proc/self/cgroup").splitlines():  # Each is "id:controllers:path".
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            innermost = Path(path.lstrip("/"))
            groups += [base / controllers / group for group in (innermost, *innermost.parents)]
    return list(dict.fromkeys(groups))


def _used_bytes(group: Path, files: _CgroupFiles) -> int:
    """The memory that a cgroup uses, without its page cache."""
    counters = read_counters(group / "memory.stat")
    page_cache = sum(counters.get(files.counter_prefix + name, 0) for name in ("active_file", "inactive_file"))
    usage = to_int(read(group / files.usage)) or 0
    return max(usage - page_cache, 0)
