"""Saying in sentences why fitting.py chose each setting."""

from __future__ import annotations

from nbtoolkit.common.messages import setting
from nbtoolkit.common.units import format_bytes
from nbtoolkit.planning.fitting import FITTED, Candidate, Limits
from nbtoolkit.planning.memory import MemorySettings
from nbtoolkit.recipe import Recipe

AS_ASKED = "As asked."
_SHARDING_COSTS = "The processes gather each layer for its turn, which takes time and changes no result."


def fitting_reasons(
    recipe: Recipe, chosen: Candidate, rejected: list[Candidate], limits: Limits, why_no_nf4: str | None
) -> dict[str, str]:
    """The reason for each setting that `fit` chose. `why_no_nf4` is given if nf4 was no option."""
    settings = chosen.settings
    placed_alike = [other for other in rejected if other.placement == chosen.placement]
    reasons = {
        "micro_batch_tokens": _micro_batch_reason(settings, placed_alike),
        "gradient_checkpointing": _checkpointing_reason(settings, placed_alike),
        "quantization": _quantization_reason(settings, rejected, why_no_nf4),
        "sharding": _sharding_reason(chosen, rejected, limits),
        "offload": _offload_reason(settings, rejected),
    }
    reasons |= {name: AS_ASKED for name in FITTED if getattr(recipe, name) != "auto"}
    if recipe.quantization not in ("auto", "none"):
        reasons["quantization"] += " Quantized weights are smaller, slower and change the result a little."
    if recipe.sharding is True:
        reasons["sharding"] += " " + (limits.why_no_sharding or _SHARDING_COSTS)
    if recipe.offload is True and settings.on_cpu:
        reasons["offload"] += " On a CPU it saves no memory."
    if settings.embeddings_in_ram:
        need = _need("on the device", [other for other in rejected if not other.settings.embeddings_in_ram])
        because = f", because {need}" if need else ""
        reasons["offload"] += f" The embedding tables stay in RAM{because}, which costs little."
    need = _need("on one", [other for other in rejected if len(other.layer_counts) == 1])
    if len(chosen.layer_counts) > 1 and need:
        reasons["device"] = f"The layers are split over {len(chosen.layer_counts)} GPUs, because {need}."
    return reasons


def _micro_batch_reason(settings: MemorySettings, placed_alike: list[Candidate]) -> str:
    larger = [other for other in placed_alike if other.settings.checkpointing == settings.checkpointing]
    if larger:
        return f"Fewer tokens at once, because {_need('with more', larger)}. The result is the same."
    return "More would gain little speed on this kind of device. The result does not depend on it."


def _checkpointing_reason(settings: MemorySettings, placed_alike: list[Candidate]) -> str:
    if settings.offload:
        return "Offloaded layers are computed again in the backward pass."
    if not settings.checkpointing:
        return "Off, which is faster: the activations fit."
    need = _need("without it", [other for other in placed_alike if not other.settings.checkpointing])
    if settings.sharding:
        return f"On, because {need}. It makes room for larger micro-batches, which gather the layers less often."
    return f"On, because {need}. It costs up to half again the time and changes no result."


def _quantization_reason(settings: MemorySettings, rejected: list[Candidate], why_no_nf4: str | None) -> str:
    if settings.quantization != "none":
        need = _need("unquantized", [other for other in rejected if other.settings.quantization == "none"])
        return f"nf4, because {need}. It is the one automatic step that changes the result."
    if why_no_nf4:
        return "None: " + why_no_nf4
    return "None, which is faster and exact: the weights fit as they are."


def _sharding_reason(chosen: Candidate, rejected: list[Candidate], limits: Limits) -> str:
    settings = chosen.settings
    if settings.sharding:
        need = _need("with a whole copy in each process", [other for other in rejected if not other.settings.sharding])
        return f"Each process holds 1/{settings.world_size} of the frozen layers, because {need}. {_SHARDING_COSTS}"
    if limits.why_no_sharding:
        return "Off. " + limits.why_no_sharding
    if need := _need("even with it", [other for other in rejected if other.settings.sharding]):
        return f"Off, because {need}."
    reason = "Off, which is faster: each process has room for a whole copy"
    if any(other.settings.quantization != settings.quantization for other in rejected):
        exact = setting("quantization='none'", verb="set")
        return f"{reason} in nf4, which is also what one process would train. To try exact shards, " + exact + "."
    return f"{reason}."


def _offload_reason(settings: MemorySettings, rejected: list[Candidate]) -> str:
    if not settings.offload:
        return "Off: every layer stays on the device."
    need = _need("with all layers on the device", [other for other in rejected if not other.settings.offload])
    return f"Frozen layers wait in RAM and visit the GPU in turn, because {need}. It is much slower."


def _need(situation: str, faster: list[Candidate]) -> str | None:
    """A clause on what the smallest of these faster candidates needs, which is why they were passed over."""
    if not faster:
        return None
    memory = min(faster, key=lambda candidate: candidate.shortfall).memory
    return f"{situation} the run needs {format_bytes(memory.required_bytes)} of {format_bytes(memory.available_bytes)}"


def with_spending_reasons(
    reasons: dict[str, str], before: MemorySettings, after: MemorySettings, layer_count: int
) -> dict[str, str]:
    """The reasons, with what `spend_spare_memory` used the memory for."""
    reasons = dict(reasons)
    speed_ups = after.speed_ups
    threads = speed_ups.worker_threads
    uses = {
        f"up to {threads} micro-batches at once, each on cores of its own": threads > 1,
        "copies of the weights in the processor's layout": speed_ups.prepacked_weights,
        "keeping the MLP's activations": speed_ups.keep_mlp_activations,
        "unpacking a checkpointed layer's weights twice a micro-batch, not three times": speed_ups.dequantized_weights,
        "unpacking the weights' scales only once": speed_ups.dequantized_scales,
    }
    used = [words for words, is_used in uses.items() if is_used]
    if used:
        reasons["fast"] += f" Spare memory goes to {'; '.join(used)}."
    if speed_ups.layers_without_checkpoint:
        checkpointed = layer_count - speed_ups.layers_without_checkpoint
        reasons["gradient_checkpointing"] += f" Only {checkpointed} of the {layer_count} layers need it."
    if after.micro_batch_tokens < before.micro_batch_tokens:
        reasons["micro_batch_tokens"] = (
            "Fewer tokens at once, so that fewer layers need a checkpoint. The result is the same."
        )
    return reasons
