"""The doctor: every check, run over a Machine."""

from __future__ import annotations

from nbtoolkit.hardware.finding import Finding
from nbtoolkit.hardware.machine import Machine


class Checkup(tuple[Finding, ...]):
    pass


def doctor(machine: Machine | None = None) -> Checkup:
    raise NotImplementedError


def cpu_fallback_warning(machine: Machine) -> str | None:
    return None
