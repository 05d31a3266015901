"""`Rates`: how long a device takes for each kind of work in a step, and those that follow from its specifications.

speed_trial.py measures the same rates on this computer.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from nbtoolkit import hardware
from nbtoolkit.hardware import Machine
from nbtoolkit.hardware.cards import CardFacts
from nbtoolkit.planning.ranks import Ranks

TRIAL_RANK = 16
"""The adapters' rank that `Rates.adapter` holds for."""

# The share of its memory's bandwidth that a card's kernels reach.
_BANDWIDTH_SHARE = 0.75
# Attention in tiles passes its scores through memory several times.
_SCORE_BYTES_PER_FLOP = 0.08
# What Python and the driver take to launch one kernel, on a usual host.
_LAUNCH_SECONDS = 10e-6
# bitsandbytes unpacks a weight in the time in which the card moves so many bytes.
_DEQUANTIZING_BYTES = 4
# A usual core's FLOP/s in large products, by the first of these features that it has.
_CORE_FLOPS = {"avx512f": 80e9, "avx2": 65e9}
_PLAIN_CORE_FLOPS = 35e9
# Beyond a few, each further core adds less: n cores do the work of n to this power.
_CORE_SCALING = 0.85
# Bytes a second: between processes on a CPU, over PCIe, between nodes, and over NVLink or Infinity Fabric.
_LINK_BYTES = {"gloo": 1e9, "pcie": 8e9, "network": 8e9, "own": 100e9}
_LINKED_CARDS = re.compile(r"\b(V100|A100|H100|H200|MI250X?|MI3\d\dX)\b")
# What the ranks take to meet for a collective.
_MEETING_SECONDS = 1.5e-3


@dataclass(frozen=True)
class Rates:
    """The seconds that each unit of work takes."""

    product: float
    """A FLOP of a product with a frozen matrix."""
    weight: float
    """Fetching one frozen weight for a product, however many tokens it is multiplied with."""
    adapter: float
    """One input or output of one token in one of an adapter's thin products."""
    attention: float
    """A FLOP of attention in tiles, with its softmax."""
    number: float
    """Reading or writing one activation in an elementwise operation."""
    operation: float
    """Starting an operation, however small."""
    dequantizing: float = 0.0
    """Unpacking one quantized weight."""


@dataclass(frozen=True)
class Link:
    """What joins the ranks. The figures are judgements of what collectives reach, not measurements."""

    world_size: int = 1
    bytes_per_second: float = math.inf
    """What each rank receives."""
    crowding: float = 1.0
    """How many times as long a rank computes because it shares the cores with the others."""

    def gathering(self, size: float, calls: int = 1) -> float:
        """The seconds in which each rank receives the others' parts of so many bytes."""
        if self.world_size == 1:
            return 0
        return size * (1 - 1 / self.world_size) / self.bytes_per_second + calls * _MEETING_SECONDS


def link_between(ranks: Ranks, machine: Machine, device: str, *, threads: int) -> Link:
    """The slowest link between these ranks. On a CPU, each is timed as if it had so many `threads`."""
    if device == "cpu":
        return Link(ranks.world_size, _LINK_BYTES["gloo"], max(1, ranks.per_node * threads / machine.cpu.cores))
    name = machine.device(device).name
    has_own_link = bool(_LINKED_CARDS.search(name)) and "pcie" not in name.lower()
    kind = "network" if ranks.nodes > 1 else "own" if has_own_link else "pcie"
    return Link(ranks.world_size, _LINK_BYTES[kind])


def card_rates(card: CardFacts, machine: Machine, device: str, dtype: str) -> Rates:
    """The rates that a card's published figures lead one to expect."""
    fp32_flops = 1e12 * card.fp32_tflops * card.sustained
    flops = 1e12 * card.half_tflops * card.sustained
    if dtype == "fp32":
        flops = flops / 2 if hardware.use_tf32(machine, device) else fp32_flops
    elif hardware.dtype_support(machine, device, dtype).level != "native":
        flops = fp32_flops / 2
    byte = 1 / (1e9 * card.bandwidth * _BANDWIDTH_SHARE)
    number = byte * (4 if dtype == "fp32" else 2)
    return Rates(
        product=1 / flops,
        weight=number,
        adapter=number + 2 * TRIAL_RANK / flops,
        attention=1 / fp32_flops + _SCORE_BYTES_PER_FLOP * byte,
        number=number,
        operation=_LAUNCH_SECONDS,
        dequantizing=_DEQUANTIZING_BYTES * byte,
    )


def usual_cpu_rates(machine: Machine, dtype: str, *, cores: float) -> Rates:
    """The rates of so many cores of a usual processor with this one's features. Those for AVX2 were measured."""
    features = machine.cpu.features
    fp32_flops = next((flops for name, flops in _CORE_FLOPS.items() if name in features), _PLAIN_CORE_FLOPS)
    is_native_half = dtype != "fp32" and hardware.dtype_support(machine, "cpu", dtype).level == "native"
    flops = 2 * fp32_flops if is_native_half else fp32_flops
    speed = cores**_CORE_SCALING
    return Rates(
        product=1 / flops / speed,
        weight=1.2e-9 / speed,
        adapter=6 * TRIAL_RANK / flops / speed,
        attention=2.2 / fp32_flops / speed,
        number=0.3e-9 / speed,
        operation=4e-6,
        dequantizing=1e-9 / speed,
    )
