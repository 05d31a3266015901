"""Finding the fastest settings that fit, by giving up the cheapest things first."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from nbtoolkit.planning.memory import Estimator, Memory, Setup
from nbtoolkit.planning.workload import Workload
from nbtoolkit.recipe import Recipe

# Larger micro-batches gain little for their memory: a CPU a few percent, and a GPU is already kept busy.
_AMPLE_TOKENS = {"cpu": 768, "gpu": 8192}
_FEWEST_TOKENS = 128


@dataclass(frozen=True)
class Room:
    """The bytes that may be used on each device, best device first."""

    devices: dict[str, int]
    host_bytes: int
    can_quantize: bool
    can_offload: bool
    layer_counts: tuple[int, ...] = ()
    """The split of a model that is already loaded."""


@dataclass(frozen=True)
class Candidate:
    setup: Setup
    layer_counts: tuple[int, ...]
    """How many layers each device holds."""
    memory: Memory
    shortfall: int
    """What the tightest device lacks; 0 or less fits."""
    host_shortfall: int

    @property
    def fits(self) -> bool:
        return self.shortfall <= 0 and self.host_shortfall <= 0


def fit(recipe: Recipe, estimator: Estimator, room: Room) -> tuple[Candidate, list[Candidate]]:
    """The fastest candidate that fits, or else the one that comes nearest; and those that were passed over for it."""
    budgets = _budgets(recipe, estimator.work, estimator.setup)
    tried: list[Candidate] = []
    for count, setup in _arrangements(recipe, estimator.setup, room):
        setups = (dataclasses.replace(setup, micro_batch_tokens=tokens) for tokens in reversed(budgets))
        fitting = None
        for candidate in (_place(estimator, setup, room, count) for setup in setups):
            if not candidate.fits:
                tried.append(candidate)
                break
            fitting = candidate
        if fitting:
            return fitting, tried
    nearest = min(tried, key=lambda candidate: max(candidate.shortfall, candidate.host_shortfall))
    return nearest, tried[: tried.index(nearest)]


def _arrangements(recipe: Recipe, base: Setup, room: Room) -> Iterator[tuple[int, Setup]]:
    """How many devices and which settings, fastest first."""
    automatic = ["none", "nf4"] if room.can_quantize else ["none"]
    quantizations = automatic if recipe.quantization == "auto" else [recipe.quantization]
    checkpointings = [False, True] if recipe.gradient_checkpointing == "auto" else [recipe.gradient_checkpointing]
    several = [len(room.layer_counts)] if room.layer_counts else range(2, len(room.devices) + 1)
    placements: list[tuple[int, str, bool]] = []  # (devices, quantization, offload)
    if recipe.offload is True:
        placements += [(1, quantization, True) for quantization in quantizations]
    else:
        placements += [(1, quantization, False) for quantization in quantizations if not room.layer_counts]
        placements += [(count, quantization, False) for quantization in quantizations for count in several]
    if recipe.offload == "auto" and room.can_offload and True in checkpointings and not room.layer_counts:
        placements.append((1, quantizations[-1], True))
    for count, quantization, offload in placements:
        for checkpointing in [True] if offload else checkpointings:
            yield (
                count,
                dataclasses.replace(base, quantization=quantization, offload=offload, checkpointing=checkpointing),
            )


def _budgets(recipe: Recipe, work: Workload, setup: Setup) -> list[int]:
    if recipe.micro_batch_tokens != "auto":
        return [recipe.micro_batch_tokens]
    fewest = max(work.longest_row, _FEWEST_TOKENS)
    # Rows share a long prefix only if there is room beside it.
    budgets = [max(_AMPLE_TOKENS["cpu" if setup.on_cpu else "gpu"], fewest, 2 * work.prefix)]
    while budgets[-1] > fewest:
        budgets.append(max(budgets[-1] // 2, fewest))
    return budgets


def _place(estimator: Estimator, setup: Setup, room: Room, count: int) -> Candidate:
    available = list(room.devices.values())[:count]
    counts = room.layer_counts or _share_out(estimator, setup, available)
    memories = [
        estimator.memory(setup, slice(*bounds), has_head=number == 0, available=available[number])
        for number, bounds in enumerate(itertools.pairwise(itertools.accumulate(counts, initial=0)))
    ]
    total = functools.reduce(operator.add, memories)
    shortfall = max(memory.shortfall_bytes for memory in memories)
    return Candidate(setup, counts, total, shortfall, total.host_bytes - room.host_bytes if total.host_bytes else 0)


def _share_out(estimator: Estimator, setup: Setup, available: list[int]) -> tuple[int, ...]:
    """Give each layer to the device with the most room left. The first also holds the embeddings and the loss."""
    layers = len(estimator.anatomy.layers)
    if len(available) == 1:
        return (layers,)
    first, other, with_two = (
        estimator.memory(setup, slice(-count, None), has_head=has_head).required_bytes
        for count, has_head in ((1, True), (1, False), (2, False))
    )
    left = [available[0] - first, *(size - other for size in available[1:])]
    counts = [0] * len(available)
    for _ in range(layers):
        roomiest = left.index(max(left))
        counts[roomiest] += 1
        left[roomiest] -= with_two - other
    return tuple(counts)
