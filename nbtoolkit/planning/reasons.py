"""Putting the outcome of fitting into sentences."""

from __future__ import annotations

from collections.abc import Callable

from nbtoolkit.planning.fitting import Candidate, Room
from nbtoolkit.recipe import Recipe
from nbtoolkit.units import format_bytes

ASKED = "As asked."
_FITTED = ("quantization", "gradient_checkpointing", "micro_batch_tokens", "offload")


def fitting_reasons(recipe: Recipe, chosen: Candidate, tried: list[Candidate], no_quantization: str) -> dict[str, str]:
    setup = chosen.setup

    def because(situation: str, without: Callable[[Candidate], bool]) -> str | None:
        """Why the candidates that kept something had to be passed over."""
        rivals = [candidate for candidate in tried if without(candidate)]
        if not rivals:
            return None
        best = min(rivals, key=lambda candidate: candidate.shortfall).memory
        return f"{situation} the run needs {format_bytes(best.required_bytes)} of {format_bytes(best.available_bytes)}"

    def same_weights(candidate: Candidate) -> bool:
        same_place = (
            len(candidate.layer_counts) == len(chosen.layer_counts) and candidate.setup.offload == setup.offload
        )
        return same_place and candidate.setup.quantization == setup.quantization

    larger = because(
        "with more", lambda other: same_weights(other) and other.setup.checkpointing == setup.checkpointing
    )
    unchecked = because("without it", lambda other: same_weights(other) and not other.setup.checkpointing)
    unquantized = because("unquantized", lambda other: other.setup.quantization == "none")
    resident = because("with all layers on the device", lambda other: not other.setup.offload)
    single = because("on one", lambda other: len(other.layer_counts) == 1)
    reasons = {
        "micro_batch_tokens": f"Fewer tokens at once, because {larger}. The result is the same."
        if larger
        else "More would gain little speed on this kind of device. The result does not depend on it.",
        "gradient_checkpointing": "Offloaded layers are computed again in the backward pass."
        if setup.offload
        else f"On, because {unchecked}. It costs about half again the time and changes no result."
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
    if len(chosen.layer_counts) > 1 and single:
        reasons["device"] = f"The layers are split over {len(chosen.layer_counts)} GPUs, because {single}."
    return reasons


def verdict(recipe: Recipe, chosen: Candidate, room: Room, max_length: int, would_fit: Callable[..., bool]) -> str:
    """Whether it fits; if not, by how much and what would. `would_fit(**fields)` tries other settings."""
    memory = chosen.memory
    place = ", ".join(list(room.devices)[: len(chosen.layer_counts)])
    amounts = (
        f"{format_bytes(memory.required_bytes)} of the {format_bytes(memory.available_bytes)} available on {place}"
    )
    if chosen.fits:
        return f"Fits: it needs about {amounts}."
    if chosen.shortfall > 0:
        problem = f"Does not fit, by {format_bytes(chosen.shortfall)}: it needs about {amounts}."
    else:
        problem = (
            f"Does not fit, by {format_bytes(chosen.host_shortfall)}: the offloaded layers need "
            f"{format_bytes(memory.host_bytes)} of RAM, and {format_bytes(room.host_bytes)} is free."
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
