"""SageMaker's instance types with GPUs. A test holds them to moto's copy of EC2's own descriptions."""

from __future__ import annotations

from typing import NamedTuple

from nbtoolkit.common.units import GIB
from nbtoolkit.hardware import Machine


class Instance(NamedTuple):
    card: str
    cards: int
    ram_gib: int
    disk_gb: int
    """Its own NVMe disk, which a job gets whatever volume it asks for."""

    @property
    def machine(self) -> Machine:
        return Machine.describe(self.card, self.cards, self.ram_gib * GIB)


_SIZES = ("xlarge", "2xlarge", "4xlarge", "8xlarge", "16xlarge", "12xlarge", "24xlarge", "48xlarge")
_CARDS = (1, 1, 1, 1, 1, 4, 4, 8)
_RAM_GIB = (16, 32, 64, 128, 256, 192, 384, 768)


def _family(name: str, card: str, disks: tuple[int, ...], ram_factor: int = 1) -> dict[str, Instance]:
    sizes = zip(_SIZES, _CARDS, _RAM_GIB, disks, strict=False)
    return {f"ml.{name}.{size}": Instance(card, cards, ram_factor * ram, disk) for size, cards, ram, disk in sizes}


INSTANCES = {
    **_family("g4dn", "T4", (125, 225, 225, 900, 900, 900)),
    **_family("g5", "A10G", (250, 450, 600, 900, 1900, 3800, 3800, 7600)),
    **_family("g6", "L4", (250, 450, 600, 900, 1880, 3760, 3760, 7520)),
    **_family("g6e", "L40S", (250, 450, 600, 900, 1900, 3800, 3800, 7600), ram_factor=2),
    "ml.p4d.24xlarge": Instance("A100-40GB", 8, 1152, 8000),
    "ml.p4de.24xlarge": Instance("A100-80GB", 8, 1152, 8000),
    "ml.p5.4xlarge": Instance("H100", 1, 256, 3800),
    "ml.p5.48xlarge": Instance("H100", 8, 2048, 30400),
    "ml.p5e.48xlarge": Instance("H200", 8, 2048, 30400),
    "ml.p5en.48xlarge": Instance("H200", 8, 2048, 30400),
}
