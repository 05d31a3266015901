"""`Memory`: what a plan will hold, part by part. memory.py estimates it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Memory:
    """An estimate in bytes, for one process: on its device, or summed over the devices of a split model."""

    weights_bytes: int
    adapter_bytes: int
    """The adapter with its gradients and optimiser state."""
    activation_bytes: int
    loss_bytes: int
    runtime_bytes: int
    """On a CPU: Python, the libraries, compiled kernels, prepacked matrices and the heap's waste."""
    headroom_bytes: int
    """On a GPU: what the allocator and the driver hold on top of `peak_bytes`."""
    loading_bytes: int
    """The peak while the weights are loaded."""
    host_bytes: int
    """The RAM for offloaded layers, the pinned buffers through which they travel, and embedding tables."""
    download_bytes: int = 0
    node_ram_bytes: int = 0
    """The RAM that all processes of one computer need together, with Python and the libraries."""
    available_bytes: int = 0
    least_bytes: int = 0
    """What the run could do with if every "auto" gave way. Offloading counts only if the plan uses it."""

    @property
    def peak_bytes(self) -> int:
        """The prediction of `Run.peak_bytes`: allocated tensors on a GPU, the whole process on a CPU."""
        return self.weights_bytes + self.adapter_bytes + self.activation_bytes + self.loss_bytes + self.runtime_bytes

    @property
    def required_bytes(self) -> int:
        """What must be available, for loading and for training."""
        return max(self.peak_bytes, self.loading_bytes) + self.headroom_bytes

    @property
    def shortfall_bytes(self) -> int:
        """How much is missing. It is 0 or less if the run fits."""
        return self.required_bytes - self.available_bytes

    def parts(self) -> dict[str, int]:
        """The parts that take any memory, by the names that users see."""
        named = {
            "Weights": self.weights_bytes,
            "Adapter and optimiser": self.adapter_bytes,
            "Activations": self.activation_bytes,
            "Logits": self.loss_bytes,
            "Python and libraries": self.runtime_bytes,
            "Headroom": self.headroom_bytes,
        }
        return {name: size for name, size in named.items() if size}

    def __add__(self, other: Memory) -> Memory:
        return Memory(**{name: size + getattr(other, name) for name, size in vars(self).items()})
