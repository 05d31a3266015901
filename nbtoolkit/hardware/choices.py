"""What the rules answer: always a value together with its reason."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from nbtoolkit.hardware.machine import Device

Level = Literal["native", "emulated", "unavailable"]


@dataclass(frozen=True)
class Choice:
    value: str
    reason: str


@dataclass(frozen=True)
class Support:
    """Whether a device can do something. What is emulated works, but slowly, for lack of the hardware."""

    level: Level
    reason: str


def trial_failure(device: Device, trial: str) -> str | None:
    """What went wrong in a trial, as a clause. None if it passed or has not run."""
    result = device.trials.get(trial, "ok")
    if result == "ok":
        return None
    return f"the {trial} trial hung" if result == "timeout" else f"the {trial} trial failed ({result.rstrip('.')})"
