"""Index arrays that are made on the host and used on a device."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


class Indices:
    """Each array is sent to a device once: a model may be split over several."""

    def __init__(self, **arrays: np.ndarray) -> None:
        self._arrays = arrays
        self._sent: dict[tuple[str, torch.device], Tensor] = {}

    def on(self, device: torch.device, name: str) -> Tensor:
        if (name, device) not in self._sent:
            # A blocking copy would wait for all earlier work on the device.
            self._sent[name, device] = torch.from_numpy(self._arrays[name]).to(
                device, non_blocking=device.type == "cuda"
            )
        return self._sent[name, device]
