"""Spending on speed the memory that is left once a run fits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from nbtoolkit.hardware.machine import Cpu
from nbtoolkit.planning.fitting import Candidate, Limits, budgets_for, place
from nbtoolkit.planning.memory import Estimator, Setup
from nbtoolkit.recipe import FOUR_BIT, Recipe

# The share of the available memory that a run may grow to. The rest allows for the estimate's error.
_MOST_USED = 0.9
# For anything but fewer checkpoints a CPU stays within this share, because other programs need its RAM too.
_MOST_USED_RAM = 0.5
# Only one lane at a time runs Python, which is about a tenth of a lane's work.
_MOST_LANES = 4
# With fewer tokens, lanes spend their gain on waiting for their turn at Python.
_FEWEST_LANE_TOKENS, _LANE_TOKENS = 256, 1024
# A checkpoint adds about this share to a layer's time, and a micro-batch costs about this many tokens to set going.
_RECOMPUTING, _SET_UP_TOKENS = 0.4, 128


def spend(recipe: Recipe, estimator: Estimator, limits: Limits, chosen: Candidate, cpu: Cpu) -> Candidate:
    if not chosen.fits or chosen.setup.offload:
        return chosen

    def within(share: float) -> Callable[[Setup], Candidate | None]:
        smaller = replace(limits, devices={name: int(share * size) for name, size in limits.devices.items()})
        held = replace(limits, layer_counts=chosen.layer_counts)

        def placed(setup: Setup) -> Candidate | None:
            count = len(chosen.layer_counts)
            fits = place(estimator, setup, replace(smaller, layer_counts=chosen.layer_counts), count).fits
            return place(estimator, setup, held, count) if fits else None

        return placed

    placed = within(_MOST_USED_RAM if chosen.setup.on_cpu and not chosen.setup.checkpointing else _MOST_USED)
    for fields, spare in _wishes(recipe, estimator, chosen.setup, cpu):
        chosen = placed(replace(_with(chosen.setup, **spare), **fields)) or chosen
    if chosen.setup.checkpointing and recipe.gradient_checkpointing == "auto" and len(chosen.layer_counts) == 1:
        chosen = _with_fewest_checkpoints(recipe, estimator, chosen, placed)
    if chosen.setup.options.fused_lora and chosen.setup.quantization in FOUR_BIT and not chosen.setup.on_cpu:
        chosen = placed(_with(chosen.setup, unpacked_scales=True)) or chosen
    return chosen


def _wishes(recipe: Recipe, estimator: Estimator, setup: Setup, cpu: Cpu) -> Iterator[tuple[dict, dict]]:
    """Changes to the Setup and to its Spare, those that gain most for their memory first."""
    options, layers = setup.options, estimator.anatomy.layers
    if not options.fused_lora:
        return
    if setup.checkpointing:
        yield from [({}, {"unpacked_weights": True})] * (setup.quantization != "none")
        return
    # The other losses and the experts' unpacking keep state that two threads cannot share.
    is_separable = recipe.method == "sft" and options.shared_prefix and not any(layer.experts for layer in layers)
    work = estimator.work
    own_tokens = work.joined_tokens or work.step_tokens - work.prefix * work.batch_size
    lanes = min(cpu.cores, work.batch_size, own_tokens // _FEWEST_LANE_TOKENS, _MOST_LANES)
    if setup.on_cpu and lanes > 1 and is_separable and options.head and recipe.micro_batch_tokens == "auto":
        yield from (({}, {"lanes": count}) for count in range(2, lanes + 1))
        yield {"micro_batch_tokens": max(setup.micro_batch_tokens, _LANE_TOKENS)}, {}
    is_multiplied_as_stored = setup.quantization == "none" and setup.dtype != "fp16" and not options.widen
    # With AVX2 alone, oneDNN multiplies a tenth slower than torch's BLAS, prepacked or not.
    if setup.on_cpu and is_multiplied_as_stored and not setup.guards_fp16 and "avx512f" in cpu.features:
        yield {"compiles_kernels": True}, {"prepacked_weights": True}
    if options.fused_layers and not setup.on_cpu:  # A CPU computes them again as fast as it fetches them.
        yield {}, {"whole_mlp": True}


def _with_fewest_checkpoints(
    recipe: Recipe, estimator: Estimator, chosen: Candidate, placed: Callable[[Setup], Candidate | None]
) -> Candidate:
    """Smaller micro-batches leave room for more layers without a checkpoint. This is the quickest of those trades."""
    layers, trades = len(estimator.anatomy.layers), [chosen]
    for tokens in budgets_for(recipe, estimator.work, chosen.setup):
        setup = replace(chosen.setup, micro_batch_tokens=tokens)
        for count in range(1, layers * (tokens <= chosen.setup.micro_batch_tokens)):
            if not (candidate := placed(_with(setup, plain_layers=count))):
                break
            trades.append(candidate)

    def time(candidate: Candidate) -> float:
        tokens = min(candidate.setup.micro_batch_tokens, estimator.work.step_tokens)
        return (1 + _RECOMPUTING * (1 - candidate.setup.spare.plain_layers / layers)) * (1 + _SET_UP_TOKENS / tokens)

    return min(trades, key=time)


def _with(setup: Setup, **spare: Any) -> Setup:
    return replace(setup, spare=replace(setup.spare, **spare))


def with_spending(reasons: dict[str, str], fitted: Setup, spent: Setup, layers: int) -> dict[str, str]:
    """The reasons, with what the spare memory went to."""
    spare, reasons = spent.spare, dict(reasons)
    bought = {
        f"up to {spare.lanes} micro-batches at once, each on cores of its own": spare.lanes > 1,
        "copies of the weights in the processor's layout": spare.prepacked_weights,
        "keeping the MLP's activations": spare.whole_mlp,
        "unpacking a checkpointed layer's weights twice a micro-batch, not three times": spare.unpacked_weights,
        "unpacking the weights' scales only once": spare.unpacked_scales,
    }
    if any(bought.values()):
        reasons["fast"] += f" Spare memory goes to {'; '.join(words for words in bought if bought[words])}."
    if spare.plain_layers:
        reasons["gradient_checkpointing"] += f" Only {layers - spare.plain_layers} of the {layers} layers need it."
    if spent.micro_batch_tokens < fitted.micro_batch_tokens:
        reasons["micro_batch_tokens"] = (
            "Fewer tokens at once, so that fewer layers need a checkpoint. The result is the same."
        )
    return reasons
