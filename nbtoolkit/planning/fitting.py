"""Finding the fastest settings that fit, by giving up the cheapest things first."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from nbtoolkit.planning.anatomy import Anatomy
from nbtoolkit.planning.memory import Memory, Setup, estimate
from nbtoolkit.planning.workload import Workload
from nbtoolkit.recipe import Recipe

# Larger micro-batches are no faster: a CPU's tensors outgrow its caches, and a GPU is already kept busy.
FASTEST_TOKENS = {"cpu": 512, "gpu": 8192}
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


def fit(
    recipe: Recipe, anatomy: Anatomy, work: Workload, setup: Setup, room: Room
) -> tuple[Candidate, list[Candidate]]:
    """The first candidate that fits, or else the one that comes nearest; and all those tried before it."""
    tried: list[Candidate] = []
    for candidate in _candidates(recipe, anatomy, work, setup, room):
        if candidate.fits:
            return candidate, tried
        tried.append(candidate)
    nearest = min(tried, key=lambda candidate: max(candidate.shortfall, candidate.host_shortfall))
    return nearest, tried[: tried.index(nearest)]


def _candidates(recipe: Recipe, anatomy: Anatomy, work: Workload, base: Setup, room: Room) -> Iterator[Candidate]:
    automatic = ["none", "nf4"] if room.can_quantize else ["none"]
    quantizations = automatic if recipe.quantization == "auto" else [recipe.quantization]
    checkpointings = [False, True] if recipe.gradient_checkpointing == "auto" else [recipe.gradient_checkpointing]
    several = [len(room.layer_counts)] if room.layer_counts else range(2, len(room.devices) + 1)
    placements: list[tuple[int, str, bool]] = []  # (devices, quantization, offload)
    if recipe.offload is not True:
        placements += [(1, quantization, False) for quantization in quantizations if not room.layer_counts]
        placements += [(count, quantization, False) for quantization in quantizations for count in several]
    if recipe.offload is True:
        placements += [(1, quantization, True) for quantization in quantizations]
    elif recipe.offload == "auto" and room.can_offload and True in checkpointings:
        placements.append((1, quantizations[-1], True))
    for count, quantization, offload in placements:
        for checkpointing, tokens in itertools.product(
            [True] if offload else checkpointings, _budgets(recipe, work, base)
        ):
            setup = dataclasses.replace(
                base, quantization=quantization, offload=offload, checkpointing=checkpointing, micro_batch_tokens=tokens
            )
            yield _place(anatomy, work, setup, room, count)


def _budgets(recipe: Recipe, work: Workload, setup: Setup) -> list[int]:
    if recipe.micro_batch_tokens != "auto":
        return [recipe.micro_batch_tokens]
    fewest = max(work.longest_row, _FEWEST_TOKENS)
    # Rows share a long prefix only if there is room beside it.
    budgets = [max(FASTEST_TOKENS["cpu" if setup.on_cpu else "gpu"], fewest, 2 * work.prefix)]
    while budgets[-1] > fewest:
        budgets.append(max(budgets[-1] // 2, fewest))
    return budgets


def _place(anatomy: Anatomy, work: Workload, setup: Setup, room: Room, count: int) -> Candidate:
    available = list(room.devices.values())[:count]
    counts = room.layer_counts or _share_out(anatomy, work, setup, available)
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    memories = [
        dataclasses.replace(
            estimate(anatomy, work, setup, anatomy.layers[start:end], has_head=number == 0),
            available_bytes=available[number],
        )
        for number, (start, end) in enumerate(bounds)
    ]
    total = functools.reduce(operator.add, memories)
    shortfall = max(memory.shortfall_bytes for memory in memories)
    return Candidate(setup, counts, total, shortfall, total.host_bytes - room.host_bytes if total.host_bytes else 0)


def _share_out(anatomy: Anatomy, work: Workload, setup: Setup, available: list[int]) -> tuple[int, ...]:
    """Give each layer to the device with the most room left. The first also holds the embeddings and the loss."""
    if len(available) == 1:
        return (len(anatomy.layers),)
    first, other, with_two = (
        estimate(anatomy, work, setup, anatomy.layers[-layers:], has_head=has_head).required_bytes
        for layers, has_head in ((1, True), (1, False), (2, False))
    )
    left = [available[0] - first, *(size - other for size in available[1:])]
    counts = [0] * len(available)
    for _ in anatomy.layers:
        roomiest = left.index(max(left))
        counts[roomiest] += 1
        left[roomiest] -= with_two - other
    return tuple(counts)
