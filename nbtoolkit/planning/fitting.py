"""Finding the fastest settings that fit, by giving up the cheapest things first, and saying why in sentences."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nbtoolkit.planning.memory import Estimator, Memory, Setup
from nbtoolkit.planning.workload import Workload
from nbtoolkit.recipe import Recipe
from nbtoolkit.units import format_bytes

ASKED = "As asked."
_FITTED = ("quantization", "gradient_checkpointing", "micro_batch_tokens", "offload")
# Larger micro-batches gain little for their memory: a CPU a few percent, and a GPU is already kept busy.
_AMPLE_TOKENS = {"cpu": 768, "gpu": 8192}
_FEWEST_TOKENS = 128
# A conversation with all its answers' reasoning is taken to be at most this many times its longest example.
_JOINED_ROWS = 4


@dataclass(frozen=True)
class Limits:
    """What a run may use: the bytes on each device (best device first) and in RAM, and the ways to save memory."""

    devices: dict[str, int]
    host_bytes: int
    can_quantize: bool
    can_offload: bool
    host_tables: tuple[bool, ...] = (False,)
    """Whether the embedding tables may be on the device, in RAM, or either."""
    stored: str | None = None
    """The 4-bit form that the model's files hold, which "auto" keeps."""
    layer_counts: tuple[int, ...] = ()
    """The split of a model that is already loaded."""


@dataclass(frozen=True)
class Candidate:
    setup: Setup
    layer_counts: tuple[int, ...]
    """How many layers each device holds."""
    memory: Memory
    shortfall: int
    """The most bytes that any device lacks; 0 or less fits."""
    host_shortfall: int

    @property
    def fits(self) -> bool:
        return self.shortfall <= 0 and self.host_shortfall <= 0


def fit(recipe: Recipe, estimator: Estimator, limits: Limits) -> tuple[Candidate, list[Candidate]]:
    """The fastest candidate that fits, or else the one that comes nearest; and those that were passed over for it."""
    budgets = budgets_for(recipe, estimator.work, estimator.setup)
    tried: list[Candidate] = []
    for count, setup in _setups_to_try(recipe, estimator.setup, limits):
        fitting = None
        for tokens in reversed(budgets):
            candidate = place(estimator, dataclasses.replace(setup, micro_batch_tokens=tokens), limits, count)
            if not candidate.fits:
                tried.append(candidate)
                break
            fitting = candidate
        if fitting:
            return fitting, tried
    nearest = min(tried, key=lambda candidate: max(candidate.shortfall, candidate.host_shortfall))
    return nearest, tried[: tried.index(nearest)]


def _setups_to_try(recipe: Recipe, base: Setup, limits: Limits) -> Iterator[tuple[int, Setup]]:
    """How many devices and which settings, fastest first."""
    automatic = ["none"] if not limits.can_quantize else [limits.stored] if limits.stored else ["none", "nf4"]
    quantizations = automatic if recipe.quantization == "auto" else [recipe.quantization]
    checkpointings = [False, True] if recipe.gradient_checkpointing == "auto" else [recipe.gradient_checkpointing]
    several = [len(limits.layer_counts)] if limits.layer_counts else range(2, len(limits.devices) + 1)
    tables = limits.host_tables
    placements: list[tuple[int, str, bool, bool]] = []  # (devices, quantization, offload, tables in RAM)
    if recipe.offload is True:
        placements += [(1, quantization, True, in_ram) for quantization in quantizations for in_ram in tables]
    else:
        placements += [(1, quantization, False, tables[0]) for quantization in quantizations if not limits.layer_counts]
        placements += [(count, quantization, False, tables[0]) for quantization in quantizations for count in several]
        placements += [(1, quantizations[-1], False, True) for _ in tables[1:] if not limits.layer_counts]
    if recipe.offload == "auto" and limits.can_offload and True in checkpointings and not limits.layer_counts:
        placements += [(1, quantizations[-1], True, in_ram) for in_ram in tables]
    for count, quantization, offload, in_ram in placements:
        for checkpointing in [True] if offload else checkpointings:
            storage = {"quantization": quantization, "offload": offload, "host_tables": in_ram}
            yield count, dataclasses.replace(base, checkpointing=checkpointing, **storage)  # type: ignore[arg-type]


def budgets_for(recipe: Recipe, work: Workload, setup: Setup) -> list[int]:
    if recipe.micro_batch_tokens != "auto":
        return [recipe.micro_batch_tokens]
    fewest = max(work.longest_row, _FEWEST_TOKENS)
    # Rows share a long start only if their own tokens fit in the micro-batch beside it.
    joined = setup.options.shared_prefix * min(work.joined_tokens, _JOINED_ROWS * work.longest_row)
    budgets = [max(_AMPLE_TOKENS["cpu" if setup.on_cpu else "gpu"], fewest, 2 * work.prefix, joined)]
    while budgets[-1] > fewest:
        budgets.append(max(budgets[-1] // 2, fewest))
    return budgets


def place(estimator: Estimator, setup: Setup, limits: Limits, count: int) -> Candidate:
    available = list(limits.devices.values())[:count]
    counts = limits.layer_counts or _split_layers(estimator, setup, available)
    memories = [
        estimator.memory(setup, slice(*bounds), has_head=number == 0, available=available[number])
        for number, bounds in enumerate(itertools.pairwise(itertools.accumulate(counts, initial=0)))
    ]
    total = sum(memories[1:], start=memories[0])
    shortfall = max(memory.shortfall_bytes for memory in memories)
    return Candidate(setup, counts, total, shortfall, total.host_bytes - limits.host_bytes if total.host_bytes else 0)


def _split_layers(estimator: Estimator, setup: Setup, available: list[int]) -> tuple[int, ...]:
    """Give each layer to the device with the most memory left. The first also holds the embeddings and the loss."""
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
        emptiest = left.index(max(left))
        counts[emptiest] += 1
        left[emptiest] -= with_two - other
    return tuple(counts)


def fitting_reasons(recipe: Recipe, chosen: Candidate, tried: list[Candidate], no_quantization: str) -> dict[str, str]:
    setup = chosen.setup

    def because(situation: str, rivals: list[Candidate]) -> str | None:
        """Why these faster candidates had to be passed over."""
        if not rivals:
            return None
        best = min(rivals, key=lambda candidate: candidate.shortfall).memory
        return f"{situation} the run needs {format_bytes(best.required_bytes)} of {format_bytes(best.available_bytes)}"

    def storage(candidate: Candidate) -> tuple[int, bool, str, bool]:
        own = candidate.setup
        return len(candidate.layer_counts), own.offload, own.quantization, own.host_tables

    alike = [other for other in tried if storage(other) == storage(chosen)]
    larger = because("with more", [other for other in alike if other.setup.checkpointing == setup.checkpointing])
    unchecked = because("without it", [other for other in alike if not other.setup.checkpointing])
    unquantized = because("unquantized", [other for other in tried if other.setup.quantization == "none"])
    resident = because("with all layers on the device", [other for other in tried if not other.setup.offload])
    single = because("on one", [other for other in tried if len(other.layer_counts) == 1])
    reasons = {
        "micro_batch_tokens": f"Fewer tokens at once, because {larger}. The result is the same."
        if larger
        else "More would gain little speed on this kind of device. The result does not depend on it.",
        "gradient_checkpointing": "Offloaded layers are computed again in the backward pass."
        if setup.offload
        else f"On, because {unchecked}. It costs up to half again the time and changes no result."
        if setup.checkpointing
        else "Off, which is faster: the activations fit.",
        "quantization": f"nf4, because {unquantized}. It is the one automatic step that changes the result."
        if setup.quantization != "none"
        else no_quantization or "None, which is faster and exact: the weights fit as they are.",
        "offload": f"Frozen layers wait in RAM and visit the GPU in turn, because {resident}. It is much slower."
        if setup.offload
        else "Off: every layer stays on the device.",
    }
    reasons |= {name: ASKED for name in _FITTED if getattr(recipe, name) != "auto"}
    if recipe.quantization not in ("auto", "none"):
        reasons["quantization"] += " Quantized weights are smaller, slower and change the result a little."
    if recipe.offload is True and setup.on_cpu:
        reasons["offload"] += " On a CPU it saves no memory."
    if setup.host_tables:
        whole = because("on the device", [other for other in tried if not other.setup.host_tables])
        reasons["offload"] += (
            f" The embedding tables stay in RAM{f', because {whole}' * bool(whole)}, which costs little."
        )
    if len(chosen.layer_counts) > 1 and single:
        reasons["device"] = f"The layers are split over {len(chosen.layer_counts)} GPUs, because {single}."
    return reasons


def verdict(recipe: Recipe, chosen: Candidate, limits: Limits, max_length: int, would_fit: Callable[..., bool]) -> str:
    """Whether it fits; if not, by how much and what would. `would_fit(**fields)` tries other settings."""
    memory = chosen.memory
    where = ", ".join(list(limits.devices)[: len(chosen.layer_counts)])
    required, available = format_bytes(memory.required_bytes), format_bytes(memory.available_bytes)
    amounts = f"{required} of the {available} available on {where}"
    if chosen.fits:
        return f"Fits: it needs about {amounts}."
    if chosen.shortfall > 0:
        problem = f"Does not fit, by {format_bytes(chosen.shortfall)}: it needs about {amounts}."
    else:
        problem = (
            f"Does not fit, by {format_bytes(chosen.host_shortfall)}: the weights that stay off the device need "
            f"{format_bytes(memory.host_bytes)} of RAM, and {format_bytes(limits.host_bytes)} is free."
        )
    explicit = [name for name in (*_FITTED, "dtype", "attention", "device") if getattr(recipe, name) != "auto"]
    shorter = [{"max_length": length} for length in (2**power for power in range(16, 5, -1)) if length < max_length]
    alternatives: list[list[dict[str, object]]] = [
        [*({name: "auto"} for name in explicit), dict.fromkeys(explicit, "auto")] if explicit else [],
        [{"memory_limit": None}] if recipe.memory_limit else [],
        [{"fast": True}] if not recipe.fast else [],
        [{"dtype": "bf16"}] if chosen.setup.dtype == "fp32" else [],
        shorter,
        [{"lora_rank": rank} for rank in (16, 8, 4) if rank < recipe.lora_rank],
    ]
    # The last of each group saves the most, so a group is searched only if that one fits.
    ways = [
        next(fields for fields in group if would_fit(**fields))
        for group in alternatives
        if group and would_fit(**group[-1])
    ]
    fixes = [", ".join(f"{name}={value!r}" for name, value in fields.items()) for fields in ways]
    fixes += ["a smaller model", f"{format_bytes(max(chosen.shortfall, chosen.host_shortfall))} more memory"]
    return f"{problem} What would fit: {'; or '.join(fixes)}."
