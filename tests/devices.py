"""The devices that a test runs on, so that one body serves the CPU in CI and real GPUs under ``pytest -m gpu``."""

import pytest

from nbtoolkit.hardware import cpu_fallback_warning, probe, usable_devices

# Without trials: collecting tests starts no child process, and a card that fails them should fail its tests.
_machine = probe(trials=False)
_reason = cpu_fallback_warning(_machine) or f"no GPU: torch {_machine.torch.version} and the system see none"
_gpus = [pytest.param(gpu.id, marks=pytest.mark.gpu) for gpu in usable_devices(_machine)]

DEVICES = [
    pytest.param("cpu"),
    *(_gpus or [pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.skip(reason=_reason)])]),
]
