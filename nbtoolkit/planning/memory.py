"""The memory that a training step needs, counted from a model's anatomy.

docs/reference/memory-estimate.md explains each part.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import dataclass

from nbtoolkit.common.names import FOUR_BIT
from nbtoolkit.common.units import MIB
from nbtoolkit.methods.replay import ANSWERED_AT_ONCE
from nbtoolkit.planning.anatomy import Anatomy, AttentionSizes, LayerSizes, LinearSizes, ParameterCounts, ScanSizes
from nbtoolkit.planning.footprint import Memory
from nbtoolkit.planning.workload import Workload
from nbtoolkit.step.batches import REPEATED_SHARE
from nbtoolkit.step.cpu import KEPT_KERNELS, KERNEL_BYTES, LARGEST_FROM_HEAP
from nbtoolkit.step.options import (
    CPU_TILE,
    GPU_TILE,
    KEPT_KEYS,
    SCAN_CHUNK,
    SpeedUps,
    StepOptions,
    head_block_width,
    varlen_takes,
)

MOST_GENERATED_ROWS = 128
"""Generation writes at most so many answers at once."""

_FP32 = 4
_HALF = 2
# Bytes a weight. 4 bits, one 8-bit scale for 64 weights, and one fp32 scale for 256 of those.
_SCALE_BYTES = 1 / 64 + 4 / 64 / 256
_QUANTIZED_BYTES = {"nf4": 0.5 + _SCALE_BYTES, "fp4": 0.5 + _SCALE_BYTES, "int8": 1.002}
# An adapter's weight, its gradient and AdamW's two moments, all fp32.
_TRAINED_BYTES = 16
# Padding when rows of similar length attend side by side.
_GROUP_PADDING = 1.1

# The share of short-lived memory that an allocator holds beyond what is in use.
_HEAP_WASTE = 0.65
_GPU_WASTE = 0.25
# When micro-batches keep changing in size, few of the holes that one leaves in the heap suit the next.
_RAGGED_HEAP_WASTE = 1.1
_RAGGED_TILED_WASTE = 0.55
# Micro-batches that run at once are counted as if all peaked together and were the largest, which covers most waste.
_CONCURRENT_WASTE = 0.15
# Attention's small tiles fill the holes, and with checkpointing most tensors leave the heap. Then this much remains.
_REMAINING_SHARE = 0.65
# glibc cannot reuse an aligned block's hole for a block of the same size. So this share of the weight matrices that are
# dequantized in turn stays in the heap, unless they are large enough for mappings of their own.
_DEQUANTIZED_WASTE = 0.55

# A CPU compiles a kernel for each shape of product: this many if all rows have one length, else a full cache.
_FEWEST_KERNELS = 96
# The GPU's kernels and library workspaces, which load at first use.
DRIVER_BYTES = 512 * MIB
# Offloaded layers travel through this many pinned buffers, each of the largest layer's size.
_STAGING_BUFFERS = 2
# Beside its shards, a process holds so many whole layers: one at work, one arriving, and on a CPU gloo's own buffer.
_GATHERED_LAYERS = {"gpu": 2, "cpu": 3}
# What NCCL's communicator takes on each card.
_NCCL_BYTES = 256 * MIB


@dataclass(frozen=True)
class MemorySettings:
    """The settings that bear on memory. Fitting varies those from `quantization` on."""

    options: StepOptions
    dtype: str
    """The dtype of the activations."""
    on_cpu: bool
    quadratic_attention: bool
    """Whether the stock attention keeps its (tokens, tokens) matrices."""
    fused_sdpa: bool
    repeats_keys: bool
    """Whether the stock attention gives each query head a copy of its keys and values."""
    targets: frozenset[str]
    """The full names of the layers that get an adapter."""
    rank: int
    dropout: bool
    process_bytes: int
    """The RAM that the process holds without any model."""
    compiles_kernels: bool
    """Whether this is a CPU that compiles a kernel for each shape of product, as it does in 16 bits."""
    guards_fp16: bool = False
    """Whether the weights are fp16 although the activations are fp32."""
    quantizes_experts: bool = True
    dora: bool = False
    trains_tokens: bool = False
    world_size: int = 1
    quantization: str = "none"
    micro_batch_tokens: int = 1
    checkpointing: bool = False
    offload: bool = False
    sharding: bool = False
    embeddings_in_ram: bool = False
    """Whether the embedding tables stay in RAM."""
    speed_ups: SpeedUps = dataclasses.field(default_factory=SpeedUps)

    @property
    def has_quantized_experts(self) -> bool:
        """Whether the experts are stored in 4 bits."""
        return self.quantizes_experts and self.quantization in FOUR_BIT

    @property
    def activation_size(self) -> int:
        """The bytes of one activation."""
        return _FP32 if self.dtype == "fp32" else _HALF

    @property
    def weight_size(self) -> int:
        """The bytes of one weight that is not quantized."""
        return _HALF if self.guards_fp16 else self.activation_size

    @property
    def matmul_size(self) -> int:
        """The bytes of one number while it is multiplied."""
        return _FP32 if self.options.widen else self.activation_size

    @property
    def dequantized_size(self) -> int:
        """The extra bytes of one weight while its matrix is dequantized or cast to fp32 for a product."""
        size = 0 if self.quantization == "none" else self.weight_size
        return size + _FP32 if self.options.widen else size


class Estimator:
    """Estimates the memory of one model and workload under different settings.

    It counts once what does not change while fitting, so that trying a setting costs next to nothing.
    """

    def __init__(self, anatomy: Anatomy, work: Workload, settings: MemorySettings) -> None:
        self.anatomy = anatomy
        self.work = work
        self.settings = settings
        self._saved_by_layer = [_saved_bytes(anatomy, layer, work, settings) for layer in anatomy.layers]
        self._trained_by_layer = [_adapter_parameters(layer, settings) for layer in anatomy.layers]
        self._matrix_sizes = Counter(linear.parameters for linear in anatomy.linears)
        self._adapts_experts = any(name in settings.targets for name in anatomy.expert_names)
        index_by_shape = {
            dataclasses.replace(layer, name="", linears=(), experts=()): index
            for index, layer in enumerate(anatomy.layers)
        }
        self._one_layer_of_each_shape = list(index_by_shape.values())

    def memory(
        self, settings: MemorySettings, layers: slice = slice(None), *, has_head: bool = True, available: int = 0
    ) -> Memory:
        """The estimate for the device that holds these decoder layers and, with `has_head`, all outside them."""
        anatomy = self.anatomy
        speed_ups = settings.speed_ups
        layer_count = len(anatomy.layers[layers]) or 1
        weights, host = self._weight_bytes(settings, layers, has_head)
        adapter = self._adapter_bytes(settings, layers)
        activations, loss = self._step_bytes(settings, layers, has_head)
        if has_head and (images := self.work.images):
            size = settings.matmul_size
            weights += images.tower.parameters * size
            if settings.on_cpu:
                weights += images.kept_bytes(size)
            else:
                host += images.kept_bytes(size)
            adapter += _TRAINED_BYTES * settings.rank * images.tower.sides if images.is_trained else 0
            # The tower's layers work before the language model's forward pass, and after its backward pass.
            workers = speed_ups.worker_threads
            in_one_layer = workers * images.layer_bytes(size, quadratic_attention=settings.quadratic_attention)
            activations = max(activations, in_one_layer - loss)
            activations += workers * images.saved_bytes(_micro_batch_tokens(self.work, settings), size)
        # Answers are generated while no loss or activation is held, so only the larger of the two counts.
        generating = self._generation_bytes(settings, layer_count, free=available - weights - adapter)
        activations = max(activations, generating - loss)

        short_lived = activations + loss
        loading = weights + anatomy.largest_tensor * 2
        runtime = 0.0
        headroom = 0.0
        if settings.on_cpu:
            loading += settings.process_bytes
            runtime = settings.process_bytes + self._heap_waste(short_lived, settings)
        else:
            headroom = DRIVER_BYTES + _GPU_WASTE * short_lived + 0.02 * weights
            headroom += _NCCL_BYTES if settings.world_size > 1 else 0
        if settings.compiles_kernels:
            runtime += KERNEL_BYTES * (KEPT_KERNELS if self.work.rows_vary else _FEWEST_KERNELS)

        in_all_matrices = sum(size * count for size, count in self._matrix_sizes.items())
        in_matrices = in_all_matrices * layer_count / len(anatomy.layers)
        if speed_ups.prepacked_weights:
            runtime += in_matrices * 2 * settings.activation_size
        if speed_ups.dequantized_scales:
            activations += in_matrices * _FP32 / 64
        return Memory(
            weights_bytes=int(weights),
            adapter_bytes=int(adapter),
            activation_bytes=int(activations),
            loss_bytes=int(loss),
            runtime_bytes=int(runtime),
            headroom_bytes=int(headroom),
            loading_bytes=int(loading),
            host_bytes=int(host),
            available_bytes=available,
        )

    def _weight_bytes(self, settings: MemorySettings, layers: slice, has_head: bool) -> tuple[float, float]:
        """What the frozen weights take on the device, and in RAM besides."""
        anatomy = self.anatomy
        stored = [_stored_bytes(layer.weights, settings) for layer in anatomy.layers[layers]]
        offloaded = [_offloaded_bytes(layer.weights, settings) for layer in anatomy.layers[layers]] or [0.0]
        in_ram = sum(offloaded)
        # An offloaded layer arrives while the one before it is being freed.
        on_device = sum(stored) - in_ram + 2 * max(offloaded)
        if settings.sharding:
            matrices = [dataclasses.replace(layer.weights, other=0) for layer in anatomy.layers]
            sharded = [_stored_bytes(weights, settings) for weights in matrices]
            gathered = min(len(sharded) + 1, _GATHERED_LAYERS["cpu" if settings.on_cpu else "gpu"]) * max(sharded)
            on_device += gathered - sum(sharded) * (1 - 1 / settings.world_size)
        if has_head:
            on_device += _stored_bytes(anatomy.outside, settings)
        if has_head and settings.embeddings_in_ram:
            tables = anatomy.tables * settings.weight_size
            on_device -= tables
            in_ram += tables
        if settings.on_cpu:
            return on_device + in_ram, 0
        return on_device, in_ram + _STAGING_BUFFERS * max(offloaded)

    def _adapter_bytes(self, settings: MemorySettings, layers: slice) -> int:
        size = _TRAINED_BYTES
        size += _FP32 * (
            settings.speed_ups.worker_threads - 1
        )  # Each further micro-batch at once has gradients of its own.
        if settings.options.fused_lora:  # The fused layers keep a copy in the dtype that they multiply in.
            size += settings.matmul_size
        if self.work.keeps_reference:
            size += _FP32
        return size * sum(self._trained_by_layer[layers])

    def _step_bytes(self, settings: MemorySettings, layers: slice, has_head: bool) -> tuple[float, float]:
        """What the activations and the loss take at the peak of a step."""
        anatomy = self.anatomy
        speed_ups = settings.speed_ups
        size = settings.activation_size
        tokens = _micro_batch_tokens(self.work, settings)
        saved = self._saved_by_layer[layers] or [0.0]
        loss = _loss_bytes(anatomy, tokens, self.work, settings) if has_head else 0
        scratch = max(self._scratch_bytes(index, tokens, settings) for index in self._one_layer_of_each_shape)

        activations: float
        without_checkpoint = 0.0
        if settings.checkpointing:
            activations = (len(saved) - speed_ups.layers_without_checkpoint) * tokens * anatomy.hidden * size
            # The last layers, which have no checkpoint, are freed before any other is computed again.
            without_checkpoint = tokens * sum(saved[::-1][: speed_ups.layers_without_checkpoint])
            scratch += max(0, without_checkpoint - tokens * max(saved))
        else:
            for_each_token = sum(saved)
            if self._recomputes_experts(settings):
                for_each_token -= sum(layer.expert_width for layer in anatomy.layers[layers]) * size
            if speed_ups.keep_mlp_activations:
                for_each_token += 2 * sum(layer.mlp_width for layer in anatomy.layers[layers]) * size
            activations = tokens * for_each_token
        # A micro-batch's gradients grow as activations go. Ranks add theirs up in a copy, after all have gone.
        if (settings.options.fused_lora and not settings.offload) or settings.world_size > 1:
            activations = max(activations, _FP32 * sum(self._trained_by_layer[layers]))
        # The loss is over before any layer's backward pass begins, so only the larger of the two counts.
        activations += tokens * anatomy.token_width * size + max(without_checkpoint, scratch - loss)
        return speed_ups.worker_threads * activations, speed_ups.worker_threads * loss

    def _generation_bytes(self, settings: MemorySettings, layer_count: int, *, free: float) -> float:
        """What writing GRPO's answers or the replayed ones takes. At once, they fill at most half of `free`."""
        replayed = self.work.replayed
        longest = max((len(row.input_ids) for row in replayed), default=self.work.longest_row)
        whole_row = generated_row_bytes(self.anatomy, longest, settings.matmul_size)
        row = whole_row * layer_count / len(self.anatomy.layers)
        rows = min(self.work.generated_rows, MOST_GENERATED_ROWS) or min(len(replayed), ANSWERED_AT_ONCE)
        return min(rows * row, max(row, free / 2))

    def _heap_waste(self, short_lived: float, settings: MemorySettings) -> float:
        """The RAM that the C allocator holds beyond what is in use."""
        work = self.work
        is_ragged = settings.micro_batch_tokens < work.step_tokens < 0.95 * work.batch_size * work.longest_row
        share = _RAGGED_HEAP_WASTE if is_ragged else _HEAP_WASTE
        if settings.checkpointing or settings.sharding:  # Either has large tensors mapped outside the heap.
            return _REMAINING_SHARE * share * short_lived

        largest = LARGEST_FROM_HEAP / settings.matmul_size
        in_small_matrices = sum(count * size for size, count in self._matrix_sizes.items() if size < largest)
        copy_size = min(settings.dequantized_size, settings.matmul_size)
        dequantized = _DEQUANTIZED_WASTE * in_small_matrices * copy_size * settings.speed_ups.worker_threads
        if _uses_tiled_kernel(work, settings):
            dequantized *= _REMAINING_SHARE
            share = _RAGGED_TILED_WASTE if is_ragged else _REMAINING_SHARE * share
        if settings.speed_ups.worker_threads > 1:
            share = _CONCURRENT_WASTE
        # The holes that dequantized matrices leave can take activations, and the other way round.
        return max(dequantized, share * short_lived)

    def _recomputes_experts(self, settings: MemorySettings) -> bool:
        """Whether the experts' matrices are made for each call, and so their work is done again for the gradient."""
        return settings.has_quantized_experts or settings.guards_fp16 or self._adapts_experts

    def _scratch_bytes(self, index: int, tokens: int, settings: MemorySettings) -> float:
        """What one layer's backward pass adds: the gradients in flight in its widest part, and what is recomputed."""
        anatomy = self.anatomy
        layer = anatomy.layers[index]
        options = settings.options

        gradient_size = settings.matmul_size if options.fused_lora else _FP32
        matrix_copies = settings.dequantized_size + (3 * _FP32 if settings.dora else 0)
        mlp = tokens * (3 * layer.mlp_width + 2 * anatomy.hidden) * gradient_size
        mlp += anatomy.largest_linear * matrix_copies
        attention = _tile_bytes(anatomy, layer.attention, tokens, self.work, settings) if layer.attention else 0
        if settings.checkpointing:  # By the attention's turn, all that came after it is freed.
            attention -= tokens * (2 * layer.mlp_width + layer.expert_width) * settings.activation_size
        scratch = max(mlp, attention, self._expert_scratch_bytes(layer, tokens, settings))

        if settings.speed_ups.dequantized_weights:
            sizes = [linear.parameters for linear in layer.linears]
            if options.fused_layers and layer.is_gated:  # The last matrix is dequantized by the backward pass itself.
                sizes = sizes[:-1]
            scratch += sum(sizes) * (_FP32 if options.widen else settings.weight_size)
        if settings.checkpointing:
            scratch += tokens * self._saved_by_layer[index]
        return scratch

    def _expert_scratch_bytes(self, layer: LayerSizes, tokens: int, settings: MemorySettings) -> float:
        activations = tokens * layer.expert_width * settings.activation_size
        if not self._recomputes_experts(settings):
            return activations * 0.5
        scratch = activations * (0.8 if settings.checkpointing else 1.8)
        copies = 2 if self._adapts_experts else 1
        scratch += layer.weights.experts * settings.activation_size * copies
        if settings.guards_fp16 and settings.has_quantized_experts:  # The larger two thirds pass through fp16.
            scratch += layer.weights.experts * _HALF * 2 / 3
        return scratch


def generated_row_bytes(anatomy: Anatomy, tokens: int, size: int) -> int:
    """The cached keys and values, of `size` bytes each, the states and the logits of one answer as it is generated."""
    scans = [layer.scan for layer in anatomy.layers if layer.scan and not layer.attention]
    cache = 2 * (len(anatomy.layers) - len(scans)) * anatomy.key_heads * anatomy.head_size * size * tokens
    return cache + _FP32 * (sum(scan.state_size for scan in scans) + 3 * anatomy.vocabulary)


# Weights


def _quantized_parameters(weights: ParameterCounts, settings: MemorySettings) -> int:
    return weights.quantizable + (weights.experts if settings.has_quantized_experts else 0)


def _stored_bytes(weights: ParameterCounts, settings: MemorySettings) -> float:
    quantized = _quantized_parameters(weights, settings)
    size = settings.weight_size
    return (weights.total - quantized) * size + quantized * _QUANTIZED_BYTES.get(settings.quantization, size)


def _offloaded_bytes(weights: ParameterCounts, settings: MemorySettings) -> float:
    """What offload keeps of a layer in RAM: all but the scales of its 4-bit matrices, which stay on the device."""
    if not settings.offload:
        return 0.0
    if settings.quantization not in FOUR_BIT:
        return _stored_bytes(weights, settings)
    return _stored_bytes(weights, settings) - _quantized_parameters(weights, settings) * _SCALE_BYTES


def _adapted_linears(layer: LayerSizes, settings: MemorySettings) -> list[LinearSizes]:
    return [linear for linear in layer.linears if linear.name in settings.targets]


def _adapter_parameters(layer: LayerSizes, settings: MemorySettings) -> int:
    """LoRA adds a (rank, inputs) and an (outputs, rank) matrix to each matrix that it adapts."""
    sides = sum(linear.inputs + linear.outputs for linear in _adapted_linears(layer, settings))
    sides += sum(experts.count * sum(experts.sides) for experts in layer.experts if experts.name in settings.targets)
    return settings.rank * sides


# Activations


def _micro_batch_tokens(work: Workload, settings: MemorySettings) -> int:
    """The tokens in the largest micro-batch. Where several run at once, it is their mean."""
    budget = settings.micro_batch_tokens
    indivisible = work.together * work.longest_row
    if settings.options.attention is None:  # The rows are padded.
        return max(indivisible, min(budget, work.batch_size * work.longest_row))
    shares_prefix = settings.options.shared_prefix
    prefix = work.prefix * (1 - REPEATED_SHARE) if shares_prefix else 0
    step = work.step_tokens - prefix * (work.batch_size - 1)
    if shares_prefix and work.shared_history_tokens:
        step = work.shared_history_tokens
    concurrent = settings.speed_ups.worker_threads
    mean = (step + prefix * (concurrent - 1)) / concurrent  # Each of them has the prefix.
    return int(max(indivisible / concurrent, min(budget, mean)))


def _saved_bytes(anatomy: Anatomy, layer: LayerSizes, work: Workload, settings: MemorySettings) -> float:
    """What one layer saves of one token for the backward pass."""
    options = settings.options
    size = settings.activation_size
    adapted = _adapted_linears(layer, settings)
    has_fused_mlp = options.fused_layers and options.fused_lora and layer.is_gated and anatomy.activation_tensors == 1

    if options.fused_lora:
        input_width = sum(source.width for source in {linear.source for linear in layer.linears})
    elif size == _FP32 and not settings.dropout:
        input_width = sum(source.width for source in {linear.source for linear in adapted})
    else:  # Each adapter keeps a copy of its own, cast or dropped out.
        input_width = sum(linear.inputs for linear in adapted)

    mlp_tensors = anatomy.activation_tensors
    if has_fused_mlp:
        mlp_tensors += 1
        input_width -= layer.mlp_width  # It computes the input of the down projection again.
    elif layer.is_gated:
        mlp_tensors += 2

    saved: float = (input_width + mlp_tensors * layer.mlp_width + layer.expert_width) * size
    saved += layer.norm_width * (size if options.fused_layers else _FP32)
    saved += settings.rank * len(adapted) * settings.matmul_size
    saved += _FP32 * (_packed_scan_width(layer.scan, work) if layer.scan and options.attention else layer.state_width)
    if settings.dropout:
        mask_size = _FP32 if settings.on_cpu else 1
        saved += mask_size * sum(linear.inputs for linear in adapted)
    if settings.dora:  # It scales the outputs of both the frozen layer and the adapter, and so keeps them.
        saved += 2 * size * sum(linear.outputs for linear in adapted)
    if layer.attention is None:
        return saved
    if options.attention is None:
        return saved + _stock_attention_bytes(anatomy, layer.attention, work, settings)
    return saved + _packed_attention_bytes(anatomy, layer.attention, work, settings)


def _packed_scan_width(scan: ScanSizes, work: Workload) -> float:
    """The fp32 numbers that the fast step's scan saves of one token, with its convolution and its norm."""
    if scan.delta_rule:
        for_each_head = 8 * scan.key_size + 8 * scan.value_size + 9 * SCAN_CHUNK
    else:
        for_each_head = 2 * scan.key_size + 9 * scan.value_size + 6 * SCAN_CHUNK
    # On average, half of a row's last chunk is padding.
    own_tokens = max(work.step_tokens / work.batch_size - work.prefix, SCAN_CHUNK)
    padding = 1 + SCAN_CHUNK / 2 / own_tokens if work.rows_vary else 1
    return (scan.heads * for_each_head + scan.state_size / SCAN_CHUNK) * padding


def _loss_bytes(anatomy: Anatomy, tokens: int, work: Workload, settings: MemorySettings) -> float:
    """What the output head and the loss take for a micro-batch of so many tokens."""
    size = settings.activation_size
    if settings.options.head is None:
        # The log-softmax, its gradient and the logits' gradient, each fp32.
        loss = tokens * (anatomy.hidden * (_FP32 + size) + anatomy.vocabulary * 3 * _FP32)
        if settings.trains_tokens:  # peft copies the whole table.
            loss += 3 * anatomy.vocabulary * anatomy.hidden * size
        return loss

    if settings.options.head == "trl":
        logit_size = 3 * _FP32
    else:  # The logits in fp32, with their 16-bit form and the cap's slope.
        logit_size = _FP32
        logit_size += _HALF if settings.weight_size == _HALF else 0
        logit_size += _FP32 if anatomy.has_logit_cap else 0
    targets = max(1, int(tokens * work.target_share))
    block = min(anatomy.vocabulary, head_block_width(targets, on_cpu=settings.on_cpu))
    during_a_block = block * logit_size + 6 * anatomy.hidden
    after_the_last_block = 14 * anatomy.hidden  # The parts of the gradient.
    return tokens * anatomy.hidden * size + targets * max(during_a_block, after_the_last_block)


# Attention


def _stock_attention_bytes(
    anatomy: Anatomy, attention: AttentionSizes, work: Workload, settings: MemorySettings
) -> float:
    """What transformers' attention saves of one token."""
    size = settings.activation_size
    query_width = attention.heads * attention.head_size
    has_mask = attention.window is not None and work.longest_row > attention.window
    width = 2 * attention.gate_width
    if has_mask:
        width += work.longest_row
    if not settings.quadratic_attention:
        # A mask makes transformers repeat the keys for each query head.
        key_heads = attention.heads if has_mask or settings.repeats_keys else attention.key_heads
        return (width + 2 * query_width + 2 * key_heads * attention.head_size) * size

    # Eager attention has no output to keep, but the softmax in fp32, its 16-bit copy, and the softcap's tanh.
    score_size = _FP32
    score_size += _HALF if size == _HALF else 0
    score_size += size if anatomy.has_softcap else 0
    return (width + 3 * query_width) * size + attention.heads * work.longest_row * score_size


def _packed_attention_bytes(
    anatomy: Anatomy, attention: AttentionSizes, work: Workload, settings: MemorySettings
) -> float:
    """What the fast step's attention saves of one token."""
    kernel = settings.options.attention
    longest = work.longest_row
    in_tiles = _attends_in_tiles(anatomy, attention, work, settings)
    in_one_call = _attends_in_one_call(anatomy, attention, work, settings)
    takes_grouped_keys = settings.on_cpu or in_tiles or (in_one_call and kernel != "efficient")
    key_heads = attention.key_heads if takes_grouped_keys else attention.heads
    width = (attention.heads + 2 * key_heads) * attention.head_size
    padding = _GROUP_PADDING if work.rows_vary else 1

    if in_one_call:  # Its output is the very tensor that the next layer keeps.
        return width * settings.activation_size
    if in_tiles:
        # A CPU keeps the probabilities of a row's first tokens.
        first_tokens = min(longest, KEPT_KEYS) if settings.on_cpu and not anatomy.has_softcap else 0
        probabilities = attention.heads * first_tokens * (first_tokens + min(first_tokens, CPU_TILE)) / 2 / longest
        return (width * settings.activation_size + probabilities * _FP32) * padding
    if kernel == "sdpa" and not settings.fused_sdpa:  # torch's math backend keeps its inputs and its softmax, in fp32.
        return (width + attention.heads * longest) * _FP32 * padding
    if work.rows_vary or work.prefix:  # Otherwise the output needs no padding, and is what the next layer keeps.
        width += attention.heads * attention.head_size
    return width * settings.matmul_size * padding


def _tile_bytes(
    anatomy: Anatomy, attention: AttentionSizes, tokens: int, work: Workload, settings: MemorySettings
) -> float:
    """What attention's backward pass adds: a tile's probabilities with two gradients, and its inputs in fp32."""
    longest = work.longest_row
    if settings.on_cpu:  # Its tiles are small.
        return 0
    if not _attends_in_tiles(anatomy, attention, work, settings):
        uses_math_backend = settings.options.attention == "sdpa" and not settings.fused_sdpa
        return 2 * _FP32 * tokens * attention.heads * longest if uses_math_backend else 0  # That is one whole tile.
    queries = min(longest, GPU_TILE)
    keys = min(longest, (attention.window or longest) + GPU_TILE)
    scores = attention.heads * queries * keys * tokens / longest
    score_tensors = 4 if anatomy.has_softcap else 3
    inputs_and_gradients = 4 * tokens * (attention.heads + attention.key_heads) * attention.head_size
    return _FP32 * (score_tensors * scores + inputs_and_gradients)


def _uses_tiled_kernel(work: Workload, settings: MemorySettings) -> bool:
    """Whether all layers attend in tiles, whatever their kind."""
    return settings.options.attention == "matmul" and work.longest_row > settings.options.sdpa_up_to


def _attends_in_tiles(anatomy: Anatomy, attention: AttentionSizes, work: Workload, settings: MemorySettings) -> bool:
    is_beyond_sdpa = anatomy.has_softcap or _exceeds_window(attention, work)
    has_other_kernel = settings.options.attention is None or _attends_in_one_call(anatomy, attention, work, settings)
    return _uses_tiled_kernel(work, settings) or (is_beyond_sdpa and not has_other_kernel)


def _attends_in_one_call(anatomy: Anatomy, attention: AttentionSizes, work: Workload, settings: MemorySettings) -> bool:
    """Whether a variable-length kernel takes all rows of a micro-batch at once."""
    windowed = _exceeds_window(attention, work)
    return varlen_takes(settings.options, attention.head_size, windowed=windowed, softcap=anatomy.has_softcap)


def _exceeds_window(attention: AttentionSizes, work: Workload) -> bool:
    return work.longest_row > (attention.window or work.longest_row)
