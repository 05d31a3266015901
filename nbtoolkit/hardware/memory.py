"""Measuring and giving back this process's memory on a device."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from nbtoolkit.hardware import sensors
from nbtoolkit.hardware.limits import memory_bytes
from nbtoolkit.hardware.system import read_counters

_STATUS, _CLEAR_REFS = Path("/proc/self/status"), Path("/proc/self/clear_refs")
_SAMPLE_SECONDS = 0.005

# A device has one peak counter. Whoever resets it first credits its value to everyone else who is watching.
_lock = threading.RLock()
_highest: dict[str, int] = {}
_meters: list[PeakMeter] = []


@dataclass(frozen=True)
class Reading:
    """Bytes held by this process and by everything else, this process's highest so far, and the device's capacity."""

    process: int
    other: int
    peak: int
    capacity: int
    utilisation: int | None = None  # percent
    temperature: int | None = None  # °C


def read_memory(device: str) -> Reading:
    """On a GPU, `process` is what torch has reserved, cache included; on the CPU it is the resident size."""
    device = _indexed(device)
    if device == "cpu":
        capacity, free = memory_bytes()
    else:
        unused = device.startswith("cuda") and not _held(device)
        capacity, free = sensors.gpu_bytes(
            device, sensors.match(device, sensors.recent_sightings()) if unused else None
        )
    process = _held(device)
    other = max(capacity - free - process, 0)
    return Reading(process, other, max(_note_peak(device), process), capacity, *sensors.activity(device))


class PeakMeter:
    """`peak_bytes` is the peak within the block: resident memory on the CPU, allocated tensors on a GPU.

    It is exact where the system keeps a peak that can be reset, and sampled elsewhere. Meters can be nested.
    """

    def __init__(self, device: str) -> None:
        self.device = _indexed(device)
        self._peak = 0
        self._exact = False
        self._done = threading.Event()
        self._sampler: threading.Thread | None = None

    @property
    def peak_bytes(self) -> int:
        with _lock:
            if self in _meters:
                self._peak = max(self._peak, _counted_peak(self.device) if self._exact else bytes_in_use(self.device))
            return self._peak

    def __enter__(self) -> Self:
        with _lock:
            _note_peak(self.device)
            for meter in _meters:
                meter._peak = meter.peak_bytes
            self._exact, self._peak = _reset_peak(self.device), bytes_in_use(self.device)
            _meters.append(self)
        if not self._exact:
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
                _meters.remove(self)

    def _sample(self) -> None:
        while not self._done.wait(_SAMPLE_SECONDS):
            with _lock:
                self._peak = self.peak_bytes


def release_cached(device: str) -> None:
    """Give back what is no longer referenced, so that a reading shows it as free."""
    gc.collect()
    if device != "cpu":
        with contextlib.suppress(RuntimeError):  # After a device fault this fails too, and would hide the fault.
            sensors.runtime(device).empty_cache()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):  # glibc only
        trim(0)


def _indexed(device: str) -> str:
    return {"cuda": "cuda:0", "xpu": "xpu:0", "mps:0": "mps"}.get(str(device), str(device))


def bytes_in_use(device: str) -> int:
    if device == "cpu":
        return psutil.Process().memory_info().rss
    gpu = sensors.runtime(device)
    return gpu.current_allocated_memory() if device == "mps" else gpu.memory_allocated(device)


def _held(device: str) -> int:
    if device == "cpu":
        return bytes_in_use(device)
    gpu = sensors.runtime(device)
    return gpu.driver_allocated_memory() if device == "mps" else gpu.memory_reserved(device)


def _counted_peak(device: str) -> int:
    if device == "cpu":
        return read_counters(_STATUS).get("VmHWM", 0) * 1024
    return 0 if device == "mps" else sensors.runtime(device).max_memory_allocated(device)


def _note_peak(device: str) -> int:
    """The most that this process has ever held."""
    with _lock:
        counted = (
            _counted_peak(device) if device in ("cpu", "mps") else sensors.runtime(device).max_memory_reserved(device)
        )
        _highest[device] = max(_highest.get(device, 0), counted, _held(device))
        return _highest[device]


def _reset_peak(device: str) -> bool:
    """Restart the device's peak counter. False if it has none that can be restarted."""
    if device == "mps":
        return False
    if device != "cpu":
        sensors.runtime(device).init()  # Until then the allocator knows no devices.
        sensors.runtime(device).reset_peak_memory_stats(device)
        return True
    try:
        _CLEAR_REFS.write_text("5")
    except OSError:
        return False
    return 0 < _counted_peak(device) <= 1.02 * bytes_in_use(device)  # Some sandboxes accept the write and ignore it.
