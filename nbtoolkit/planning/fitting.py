"""Finding the fastest settings that fit in memory. reasons.py says why, and advice.py what else would fit.

`fit` gives up the cheapest things first: large micro-batches, saved activations, exact weights, a whole copy on
each device, and at last keeping the layers on the device. `spend_spare_memory` then spends what is left on speed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from nbtoolkit.common.names import FOUR_BIT
from nbtoolkit.hardware.machine import Cpu
from nbtoolkit.methods import method_named
from nbtoolkit.planning.footprint import Memory
from nbtoolkit.planning.memory import Estimator, MemorySettings
from nbtoolkit.planning.workload import Workload
from nbtoolkit.recipe import Recipe

FITTED = ("quantization", "gradient_checkpointing", "micro_batch_tokens", "sharding", "offload")
"""The Recipe fields that fitting resolves."""
# Larger micro-batches gain little for their memory: a CPU a few percent, and a GPU is already kept busy.
_AMPLE_TOKENS = {"cpu": 768, "gpu": 8192}
_FEWEST_TOKENS = 128
# Where each answer of a conversation is an example of its own, the examples share their history in one micro-batch.
# Together they are taken to be at most this many times as long as the longest example.
_JOINED_ROWS = 4

# The share of the available memory that a run may grow to. The rest allows for the estimate's error.
_MOST_USED = 0.9
# Without checkpointing, a CPU run stays within this share, because other programs need its RAM too.
_MOST_USED_RAM = 0.5
# Of the micro-batches that a CPU runs at once, only one at a time runs Python, which is about a tenth of its work.
_MOST_CONCURRENT = 4
# With fewer tokens each, they spend their gain on waiting for their turn at Python.
_FEWEST_CONCURRENT_TOKENS = 256
_AMPLE_CONCURRENT_TOKENS = 1024
# A checkpoint adds about this share to a layer's time.
_RECOMPUTING = 0.4
# To set a micro-batch going costs about as much as this many tokens.
_SET_UP_TOKENS = 128


@dataclass(frozen=True)
class Limits:
    """What a process may use: the bytes on each device (the best first) and in RAM, and the ways to save memory."""

    devices: dict[str, int]
    host_bytes: int
    can_quantize: bool
    can_offload: bool
    why_no_sharding: str | None
    """None if there are several processes, and they can shard the layers."""
    embeddings_in_ram: tuple[bool, ...] = (False,)
    """The values that `MemorySettings.embeddings_in_ram` may take, the faster one first."""
    stored: str | None = None
    """The 4-bit form that the model's files hold, which "auto" keeps."""
    layer_counts: tuple[int, ...] = ()
    """How many layers each device holds, if the model is already loaded and split."""


class Placement(NamedTuple):
    """Where the frozen weights are kept, and in which form."""

    device_count: int
    quantization: str
    offload: bool
    embeddings_in_ram: bool
    sharding: bool = False


@dataclass(frozen=True)
class Candidate:
    """Settings that were tried, with their memory estimate."""

    settings: MemorySettings
    layer_counts: tuple[int, ...]
    """How many layers each device holds."""
    memory: Memory
    shortfall: int
    """The most bytes that any device lacks; 0 or less fits."""
    host_shortfall: int
    """The bytes that RAM lacks for what stays off the devices."""

    @property
    def fits(self) -> bool:
        return self.worst_shortfall <= 0

    @property
    def worst_shortfall(self) -> int:
        return max(self.shortfall, self.host_shortfall)

    @property
    def placement(self) -> Placement:
        settings = self.settings
        kept = settings.quantization, settings.offload, settings.embeddings_in_ram, settings.sharding
        return Placement(len(self.layer_counts), *kept)


# Fitting


def fit(recipe: Recipe, estimator: Estimator, limits: Limits) -> tuple[Candidate, list[Candidate]]:
    """The fastest candidate that fits, or else the one that comes nearest; and those that were passed over for it."""
    chosen, rejected = _fastest(recipe, estimator, limits)
    return _with_least_bytes(chosen, _least_bytes(recipe, estimator, limits, chosen)), rejected


def _fastest(recipe: Recipe, estimator: Estimator, limits: Limits) -> tuple[Candidate, list[Candidate]]:
    sizes = _micro_batch_sizes(recipe, estimator.work, estimator.settings)
    rejected: list[Candidate] = []
    for device_count, settings in _settings_to_try(recipe, estimator.settings, limits):
        largest_that_fits = None
        for tokens in reversed(sizes):
            candidate = place(estimator, replace(settings, micro_batch_tokens=tokens), limits, device_count)
            if not candidate.fits:
                rejected.append(candidate)
                break
            largest_that_fits = candidate
        if largest_that_fits and not _gathers_too_often(recipe, estimator, limits, largest_that_fits, sizes[0]):
            return largest_that_fits, rejected
    nearest = min(rejected, key=lambda candidate: candidate.worst_shortfall)
    return nearest, rejected[: rejected.index(nearest)]


def _gathers_too_often(recipe: Recipe, estimator: Estimator, limits: Limits, fitted: Candidate, most: int) -> bool:
    """Whether checkpoints would make room for larger micro-batches, each of which gathers all sharded layers twice."""
    settings = fitted.settings
    may_change = settings.sharding and not settings.checkpointing and recipe.gradient_checkpointing == "auto"
    if not may_change or settings.micro_batch_tokens == most:
        return False
    larger = replace(settings, checkpointing=True, micro_batch_tokens=min(most, 2 * settings.micro_batch_tokens + 1))
    return place(estimator, larger, limits, 1).fits


def _least_bytes(recipe: Recipe, estimator: Estimator, limits: Limits, chosen: Candidate) -> int:
    """The memory of the smallest settings that keep the weights where `chosen` does, or if that fails on the device."""
    tokens = _micro_batch_sizes(recipe, estimator.work, estimator.settings)[-1]
    variants = list(_settings_to_try(recipe, estimator.settings, limits))
    like_count, like = (len(chosen.layer_counts), chosen.settings) if chosen.fits else variants[0]
    sizes = [chosen.memory.required_bytes] if chosen.fits else []
    for device_count, settings in variants:
        if device_count <= like_count and (settings.offload, settings.embeddings_in_ram) == (
            like.offload,
            like.embeddings_in_ram,
        ):
            smallest = place(estimator, replace(settings, micro_batch_tokens=tokens), limits, device_count)
            sizes.append(smallest.memory.required_bytes)
    return min(sizes)


def _with_least_bytes(candidate: Candidate, least_bytes: int) -> Candidate:
    return replace(candidate, memory=replace(candidate.memory, least_bytes=least_bytes))


def place(estimator: Estimator, settings: MemorySettings, limits: Limits, device_count: int) -> Candidate:
    """Spread the layers over the best so many devices, and estimate the memory on each."""
    available = list(limits.devices.values())[:device_count]
    layer_counts = limits.layer_counts or _split_layers(estimator, settings, available)
    memories = []
    first_layer = 0
    for index, count in enumerate(layer_counts):
        layers = slice(first_layer, first_layer + count)
        memories.append(estimator.memory(settings, layers, has_head=index == 0, available=available[index]))
        first_layer += count
    total = sum(memories[1:], start=memories[0])
    shortfall = max(memory.shortfall_bytes for memory in memories)
    return Candidate(settings, layer_counts, total, shortfall, total.host_bytes - limits.host_bytes)


def _settings_to_try(recipe: Recipe, base: MemorySettings, limits: Limits) -> Iterator[tuple[int, MemorySettings]]:
    """Each number of devices with each variant of the settings, fastest first."""
    allowed = [False, True] if recipe.gradient_checkpointing == "auto" else [bool(recipe.gradient_checkpointing)]
    for placement in _placements_to_try(recipe, limits):
        placed = replace(
            base,
            quantization=placement.quantization,
            offload=placement.offload,
            embeddings_in_ram=placement.embeddings_in_ram,
            sharding=placement.sharding,
        )
        for checkpointing in [True] if placement.offload else allowed:
            yield placement.device_count, replace(placed, checkpointing=checkpointing)


def _placements_to_try(recipe: Recipe, limits: Limits) -> Iterator[Placement]:
    """The ways to keep the weights that the recipe and the limits allow, fastest first."""
    quantizations = _quantizations_to_try(recipe, limits)
    if recipe.offload is True:
        for quantization in quantizations:
            for embeddings_in_ram in limits.embeddings_in_ram:
                yield Placement(1, quantization, offload=True, embeddings_in_ram=embeddings_in_ram)
        return

    usual_tables = limits.embeddings_in_ram[0]
    if limits.layer_counts:  # A model that is loaded and split stays so.
        for quantization in quantizations:
            yield Placement(len(limits.layer_counts), quantization, offload=False, embeddings_in_ram=usual_tables)
        return

    # A whole copy in nf4 comes before exact shards. It gathers nothing, and it is what one process would train. So the
    # losses do not depend on the number of processes, and the run continues with any.
    can_shard = bool(recipe.sharding) and not limits.why_no_sharding
    must_shard = can_shard and recipe.sharding is True
    ways = [True] if must_shard else [False, True] if can_shard else [False]
    for sharding in ways:
        for quantization in quantizations:
            yield Placement(1, quantization, offload=False, embeddings_in_ram=usual_tables, sharding=sharding)
    for quantization in quantizations:
        for device_count in range(2, len(limits.devices) + 1):
            yield Placement(device_count, quantization, offload=False, embeddings_in_ram=usual_tables)
    smallest = quantizations[-1]
    if len(limits.embeddings_in_ram) > 1:
        for sharding in ways:
            yield Placement(1, smallest, offload=False, embeddings_in_ram=True, sharding=sharding)
    may_offload = recipe.offload == "auto" and limits.can_offload and not must_shard
    if may_offload and recipe.gradient_checkpointing in ("auto", True):
        for embeddings_in_ram in limits.embeddings_in_ram:
            yield Placement(1, smallest, offload=True, embeddings_in_ram=embeddings_in_ram)


def _quantizations_to_try(recipe: Recipe, limits: Limits) -> list[str]:
    if recipe.quantization != "auto":
        return [recipe.quantization]
    if not limits.can_quantize:
        return ["none"]
    return [limits.stored] if limits.stored else ["none", "nf4"]


def _micro_batch_sizes(recipe: Recipe, work: Workload, settings: MemorySettings) -> list[int]:
    """The values of `micro_batch_tokens` to try, largest first."""
    if recipe.micro_batch_tokens != "auto":
        return [recipe.micro_batch_tokens]
    fewest = max(work.longest_row, _FEWEST_TOKENS)
    # Rows share a long start only if their own tokens fit in the micro-batch beside it.
    most = max(_AMPLE_TOKENS["cpu" if settings.on_cpu else "gpu"], fewest, 2 * work.prefix)
    if settings.options.shared_prefix:
        most = max(most, min(work.shared_history_tokens, _JOINED_ROWS * work.longest_row))
    sizes = [most]
    while sizes[-1] > fewest:
        sizes.append(max(sizes[-1] // 2, fewest))
    return sizes


def _split_layers(estimator: Estimator, settings: MemorySettings, available: list[int]) -> tuple[int, ...]:
    """Give each layer to the device with the most memory left. The first also holds the embeddings and the loss."""
    layer_count = len(estimator.anatomy.layers)
    if len(available) == 1:
        return (layer_count,)

    def required(layers: int, *, has_head: bool) -> int:
        return estimator.memory(settings, slice(-layers, None), has_head=has_head).required_bytes

    on_first_device = required(1, has_head=True)
    on_other_device = required(1, has_head=False)
    for_each_layer = required(2, has_head=False) - on_other_device
    left = [available[0] - on_first_device] + [size - on_other_device for size in available[1:]]
    counts = [0] * len(available)
    for _ in range(layer_count):
        emptiest = left.index(max(left))
        counts[emptiest] += 1
        left[emptiest] -= for_each_layer
    return tuple(counts)


# Spending spare memory on speed


def spend_spare_memory(recipe: Recipe, estimator: Estimator, limits: Limits, chosen: Candidate, cpu: Cpu) -> Candidate:
    """The chosen candidate with every speed-up that there is memory for, those that gain most for it first."""
    if not chosen.fits or chosen.settings.offload:
        return chosen
    share = _MOST_USED_RAM if chosen.settings.on_cpu and not chosen.settings.checkpointing else _MOST_USED
    spender = _Spender(recipe, estimator, limits, chosen, share)
    fitted = chosen.settings
    if fitted.options.fused_lora and not fitted.checkpointing:
        if not fitted.sharding:  # These run several layers at once, or keep a copy of every layer's matrices.
            spender.run_micro_batches_at_once(cpu)
            spender.prepack_weights(cpu)
        spender.keep_mlp_activations()
    if fitted.options.fused_lora and fitted.checkpointing and fitted.quantization != "none":
        spender.keep_dequantized_weights()
    if fitted.checkpointing and recipe.gradient_checkpointing == "auto" and len(chosen.layer_counts) == 1:
        spender.checkpoint_fewer_layers()
    if fitted.options.fused_lora and fitted.quantization in FOUR_BIT and not (fitted.on_cpu or fitted.sharding):
        spender.keep_dequantized_scales()
    return _with_least_bytes(spender.best, min(chosen.memory.least_bytes, spender.best.memory.required_bytes))


class _Spender:
    """Tries speed-ups one after another, and keeps each with which the run stays within a share of the memory."""

    def __init__(self, recipe: Recipe, estimator: Estimator, limits: Limits, chosen: Candidate, share: float) -> None:
        self.best = chosen
        self._recipe = recipe
        self._estimator = estimator
        self._limits = replace(limits, layer_counts=chosen.layer_counts)
        reduced = {device: int(share * size) for device, size in limits.devices.items()}
        self._reduced_limits = replace(self._limits, devices=reduced)

    @property
    def _settings(self) -> MemorySettings:
        return self.best.settings

    def run_micro_batches_at_once(self, cpu: Cpu) -> None:
        """On a CPU, run several micro-batches at once, each on cores of its own."""
        options = self._settings.options
        work = self._estimator.work
        # The other losses and the experts' dequantizing keep state that two threads cannot share.
        is_stateless = method_named(self._recipe.method).has_token_loss and not self._estimator.anatomy.expert_names
        can_split = options.shared_prefix and options.head and self._recipe.micro_batch_tokens == "auto"
        unshared_tokens = work.shared_history_tokens or work.step_tokens - work.prefix * work.batch_size
        most = min(cpu.cores, work.batch_size, unshared_tokens // _FEWEST_CONCURRENT_TOKENS, _MOST_CONCURRENT)
        if not (self._settings.on_cpu and is_stateless and can_split and most > 1):
            return
        tokens = max(self._settings.micro_batch_tokens, _AMPLE_CONCURRENT_TOKENS)
        for count in range(2, most + 1):
            self._try(replace(self._settings, speed_ups=replace(self._settings.speed_ups, worker_threads=count)))
        self._try(replace(self._settings, micro_batch_tokens=tokens))

    def prepack_weights(self, cpu: Cpu) -> None:
        """On a CPU, keep copies of the frozen matrices in the layout that oneDNN multiplies fastest."""
        settings = self._settings
        is_converted = settings.quantization != "none" or settings.options.widen
        has_fp16_weights = settings.dtype == "fp16" or settings.guards_fp16
        # With AVX2 alone, oneDNN multiplies a tenth slower than torch's BLAS, prepacked or not.
        if settings.on_cpu and "avx512f" in cpu.features and not (is_converted or has_fp16_weights):
            speed_ups = replace(settings.speed_ups, prepacked_weights=True)
            self._try(replace(settings, speed_ups=speed_ups, compiles_kernels=True))

    def keep_mlp_activations(self) -> None:
        """On a GPU, save the MLP's wide tensors. A CPU computes them again as fast as it fetches them."""
        settings = self._settings
        if settings.options.fused_layers and not settings.on_cpu:
            self._try(replace(settings, speed_ups=replace(settings.speed_ups, keep_mlp_activations=True)))

    def keep_dequantized_weights(self) -> None:
        """Keep the matrices that a checkpointed layer dequantizes for its second pass until its backward pass."""
        self._try(replace(self._settings, speed_ups=replace(self._settings.speed_ups, dequantized_weights=True)))

    def keep_dequantized_scales(self) -> None:
        """Dequantize the scales of the 4-bit matrices once for the whole run."""
        self._try(replace(self._settings, speed_ups=replace(self._settings.speed_ups, dequantized_scales=True)))

    def checkpoint_fewer_layers(self) -> None:
        """Take the quickest trade between large micro-batches and layers that go without a checkpoint."""
        settings = self._settings
        trades = [self.best]
        for tokens in _micro_batch_sizes(self._recipe, self._estimator.work, settings):
            if tokens > settings.micro_batch_tokens or (settings.sharding and tokens < settings.micro_batch_tokens):
                continue
            for count in range(1, len(self._estimator.anatomy.layers)):
                speed_ups = replace(settings.speed_ups, layers_without_checkpoint=count)
                candidate = self._if_it_fits(replace(settings, micro_batch_tokens=tokens, speed_ups=speed_ups))
                if candidate is None:
                    break
                trades.append(candidate)
        self.best = min(trades, key=self._relative_time)

    def _relative_time(self, candidate: Candidate) -> float:
        tokens = min(candidate.settings.micro_batch_tokens, self._estimator.work.step_tokens)
        checkpointed_share = 1 - candidate.settings.speed_ups.layers_without_checkpoint / len(
            self._estimator.anatomy.layers
        )
        return (1 + _RECOMPUTING * checkpointed_share) * (1 + _SET_UP_TOKENS / tokens)

    def _try(self, settings: MemorySettings) -> None:
        self.best = self._if_it_fits(settings) or self.best

    def _if_it_fits(self, settings: MemorySettings) -> Candidate | None:
        device_count = len(self._limits.layer_counts)
        if not place(self._estimator, settings, self._reduced_limits, device_count).fits:
            return None
        return place(self._estimator, settings, self._limits, device_count)
