"""The time of an optimiser step: its work is counted from the model's anatomy and its rows, and priced by `Rates`.

The rows are divided into micro-batches by the step's own code, so shared prefixes and padding count as they will.
docs/reference/time-estimate.md explains each part.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nbtoolkit.common.names import FOUR_BIT
from nbtoolkit.data import Row
from nbtoolkit.methods import method_named
from nbtoolkit.planning.anatomy import Anatomy, choose_targets
from nbtoolkit.planning.memory import MOST_GENERATED_ROWS
from nbtoolkit.planning.rates import TRIAL_RANK, Link, Rates
from nbtoolkit.planning.workload import Workload
from nbtoolkit.recipe import Recipe
from nbtoolkit.step.batches import MicroBatch, Packer, padded
from nbtoolkit.step.options import CPU_TILE, GPU_TILE, SpeedUps, StepOptions, head_block_width

# The activations that a layer's elementwise operations read and write in a forward pass, for each of a token's
# numbers in the MLP and in the hidden state. They add up to what benchmarks/step_counts.py counts.
_MLP_TOUCHES = 5
_HIDDEN_TOUCHES = 14
# The same for norms and rotary embeddings without a fused kernel, for each input and output of one of peft's own LoRA
# layers, for a recurrent layer's state, and for each logit.
_UNFUSED_HIDDEN_TOUCHES = 40
_STOCK_LORA_TOUCHES = 5
_STATE_TOUCHES = 6
_LOGIT_TOUCHES = 12
_STOCK_LOGIT_TOUCHES = 20
# Zeroing, summing and clipping a gradient, and AdamW.
_UPDATE_TOUCHES = 20
# What a backward pass takes, as a multiple of the forward pass.
_BACKWARD_TOUCHES = 1.8
_BACKWARD_ATTENTION = 2.5
_BACKWARD_OPERATIONS = 1.5
# A fused attention kernel takes this many times as long for a FLOP as a plain product does.
_FUSED_ATTENTION = 1.5
# The Python around a forward pass, in units of `Rates.operation`. A CPU's were fitted to a tiny model's steps.
_LAYER_OPERATIONS = 130
_TILED_OPERATIONS = 60
_FURTHER_CPU_OPERATIONS = 200
_DEQUANTIZING_OPERATIONS = 12
_EXPERT_OPERATIONS = 12
_HEAD_BLOCK_OPERATIONS = 30
_UPDATE_OPERATIONS = 20
# Cores that share each operation take this many times as long as cores with micro-batches of their own.
_WITHOUT_WORKERS = 1.25
# What a usual PCIe slot carries in a second.
_OFFLOAD_BYTES = 11e9


@dataclass(frozen=True)
class _Pass:
    """The sizes of one micro-batch."""

    tokens: int
    scored: int
    """The tokens that go through the output head."""
    positions: np.ndarray
    """Each token's position in its row."""

    @classmethod
    def of(cls, batch: MicroBatch, options: StepOptions) -> _Pass:
        tokens = batch.input_ids.size
        return cls(tokens, len(batch.targets) if options.head else tokens, batch.position_ids.ravel())


class StepTimer:
    """Estimates the seconds of steps of one model under one plan's settings."""

    def __init__(
        self,
        settings: Recipe,
        anatomy: Anatomy,
        work: Workload,
        options: StepOptions,
        speed_ups: SpeedUps,
        rates: Rates,
        link: Link,
    ) -> None:
        """With several worker threads, `rates` are those of one of them."""
        self._settings = settings
        self._anatomy = anatomy
        self._work = work
        self._options = options
        self._speed_ups = speed_ups
        self._rates = rates
        self._link = link
        self._on_cpu = settings.device == "cpu"
        layers = anatomy.layers

        targets = choose_targets(anatomy, settings.lora_targets).layers
        self._adapted = [linear for linear in anatomy.linears if linear.name in targets]
        self._adapted_sides = sum(linear.inputs + linear.outputs for linear in self._adapted)
        self._weights = sum(layer.weights.total for layer in layers)
        self._quantized = 0
        if settings.quantization != "none":
            has_quantized_experts = settings.quantize_experts and settings.quantization in FOUR_BIT
            self._quantized = sum(
                layer.weights.quantizable + has_quantized_experts * layer.weights.experts for layer in layers
            )
        self._query_widths: Counter[int | None] = Counter()
        for layer in layers:
            if layer.attention:
                self._query_widths[layer.attention.window] += layer.attention.heads * layer.attention.head_size
        self._active_weights = sum(layer.active_weights for layer in layers)
        self._touches = self._count_touches()
        self._operations = self._count_operations()
        self._checkpointed_share = (
            1 - speed_ups.layers_without_checkpoint / len(layers) if settings.gradient_checkpointing else 0
        )

    def seconds(self, rows: Sequence[Row]) -> float:
        """The time of a step on these rows, with its share of what the method does besides training on them."""
        world_size = self._link.world_size
        if world_size == 1:
            return self._rank_seconds(rows)
        # A sample of a large step is shared by as few ranks as gives each its usual load, and the rest work alongside.
        sharers = math.ceil(world_size * len(rows) / self._work.batch_size)
        size = method_named(self._settings.method).rows_per_example(self._settings)
        examples = [rows[start : start + size] for start in range(0, len(rows), size)]
        shares: list[list[Row]] = [[] for _ in range(sharers)]
        for example in sorted(examples, key=_tokens, reverse=True):
            min(shares, key=_tokens).extend(example)
        return self._rank_seconds(max(shares, key=_tokens)) * sharers / world_size

    def _rank_seconds(self, rows: Sequence[Row]) -> float:
        workers = self._speed_ups.worker_threads
        per_worker = self._split(rows)
        by_worker = [sum(self._training(one) for one in passes) for passes in per_worker]
        # Where the rows do not divide evenly among the workers, the step runs them on all cores in turn.
        seconds = min(max(by_worker), _WITHOUT_WORKERS * sum(by_worker) / workers)
        if self._work.keeps_reference:
            scoring = sum(self._scoring(one) for passes in per_worker for one in passes)
            seconds += self._work.reference_share * scoring
        if self._work.generated_rows:
            seconds += self.generating_seconds(rows)
        return seconds

    def update_seconds(self) -> float:
        """The time of what follows the backward passes of a step."""
        numbers = _UPDATE_TOUCHES * self._settings.lora_rank * self._adapted_sides
        adding_up = 2 * self._link.gathering(4 * self._settings.lora_rank * self._adapted_sides)
        return self._overlapped(numbers * self._rates.number, _UPDATE_OPERATIONS * len(self._adapted)) + adding_up

    def tower_seconds(self) -> float:
        """The vision tower's time in the whole run."""
        if self._work.images is None:
            return 0
        size = 4 if self._settings.dtype == "fp32" or self._options.widen else 2
        in_linears, in_attention = self._work.images.flops(self._work.epochs, size)
        seconds = (in_linears + _FUSED_ATTENTION * in_attention) * self._rates.product
        return seconds * self._link.crowding / self._speed_ups.worker_threads / self._link.world_size

    def _split(self, rows: Sequence[Row]) -> list[list[_Pass]]:
        """The micro-batches of each worker thread."""
        options = self._options
        budget = int(self._settings.micro_batch_tokens)
        together = self._work.together
        if options.attention is None:
            per_worker = [padded(rows, budget, together=together)]
        else:
            packer = Packer(rows, share=options.shared_prefix, align=options.align, together=together)
            per_worker = packer.batches_per_thread(budget, self._speed_ups.worker_threads)
        return [[_Pass.of(batch, options) for batch in batches] for batches in per_worker]

    # Whole passes

    def _training(self, one: _Pass) -> float:
        """A micro-batch's forward and backward pass. Checkpointed layers go forward twice."""
        again = self._checkpointed_share
        unpackings = 2 if self._speed_ups.dequantized_weights else 2 + again
        computing = (
            (2 + again) * self._products(one.tokens)
            + (3 + again) * self._adapters(one.tokens)
            + (1 + again + _BACKWARD_ATTENTION) * self._attention(one.positions)
            + (1 + again + _BACKWARD_TOUCHES) * self._elementwise(one.tokens)
            + unpackings * self._quantized * self._rates.dequantizing
            + self._head(one.scored, products=3 if self._options.head == "trl" else 2)
        )
        operations = (1 + again + _BACKWARD_OPERATIONS) * self._operations + self._head_operations(one.scored)
        return self._with_transfers(self._overlapped(computing, operations), passes=2)

    def _scoring(self, one: _Pass) -> float:
        """A forward pass alone."""
        computing = (
            self._products(one.tokens)
            + self._adapters(one.tokens)
            + self._attention(one.positions)
            + self._elementwise(one.tokens)
            + self._quantized * self._rates.dequantizing
            + self._head(one.scored, products=1)
        )
        return self._with_transfers(self._overlapped(computing, self._operations), passes=1)

    def generating_seconds(self, rows: Sequence[Row]) -> float:
        """Writing the trained tokens of these rows: one pass over the prompts, and then one for each token."""
        anatomy = self._anatomy
        prompts = {row.input_ids[: row.trained.argmax()].tobytes(): int(row.trained.argmax()) for row in rows}
        positions = np.concatenate([np.arange(length) for length in prompts.values()])
        prefill = self._scoring(_Pass(len(positions), len(prompts), positions))

        answer_tokens = np.mean([row.trained.sum() for row in rows])
        mean_position = np.mean([len(row.input_ids) for row in rows]) - answer_tokens / 2
        batches = math.ceil(len(rows) / MOST_GENERATED_ROWS)
        at_once = math.ceil(len(rows) / batches)
        cached = 2 * len(anatomy.layers) * anatomy.key_heads * anatomy.head_size * mean_position * at_once
        one_token = (
            self._scoring(_Pass(at_once, at_once, np.full(at_once, mean_position))) + cached * self._rates.number
        )
        return float(prefill + batches * answer_tokens * one_token)

    def _overlapped(self, computing: float, operations: float) -> float:
        """A GPU computes while the host starts further operations. A CPU does both itself."""
        starting = operations * self._rates.operation
        return (computing + starting) * self._link.crowding if self._on_cpu else max(computing, starting)

    # The parts of one forward pass

    def _products(self, tokens: int) -> float:
        return self._matrix_seconds(tokens * self._active_weights, self._weights)

    def _matrix_seconds(self, multiplications: float, weights: int) -> float:
        multiplying = 2 * multiplications * self._rates.product
        fetching = weights * self._rates.weight
        return multiplying + fetching if self._on_cpu else max(multiplying, fetching)

    def _adapters(self, tokens: int) -> float:
        further_flops = 2 * max(0, self._settings.lora_rank - TRIAL_RANK)
        return tokens * self._adapted_sides * (self._rates.adapter + further_flops * self._rates.product)

    def _attention(self, positions: np.ndarray) -> float:
        is_tiled = self._on_cpu or self._options.attention == "matmul" or self._settings.attention == "eager"
        longest = positions.max() + 1
        if is_tiled and self._options.attention is None:  # The stock kernels score the hidden keys too.
            keys = np.full(len(positions), longest)
        elif is_tiled:
            keys = positions + min(CPU_TILE if self._on_cpu else GPU_TILE, longest) / 2
        else:
            keys = positions + 1
        flops = 4.0 * sum(
            width * float(keys.clip(max=window).sum() if window else keys.sum())
            for window, width in self._query_widths.items()
        )
        return flops * (self._rates.attention if is_tiled else _FUSED_ATTENTION * self._rates.product)

    def _elementwise(self, tokens: int) -> float:
        return tokens * self._touches * self._rates.number

    def _head(self, scored: int, *, products: int) -> float:
        anatomy = self._anatomy
        weights = anatomy.hidden * anatomy.vocabulary
        touches = _LOGIT_TOUCHES if self._options.head else _STOCK_LOGIT_TOUCHES
        logits = scored * anatomy.vocabulary * touches * self._rates.number
        return products * self._matrix_seconds(scored * weights, weights) + logits

    def _head_operations(self, scored: int) -> float:
        if self._options.head != "blocks":
            return 0
        return _HEAD_BLOCK_OPERATIONS * self._anatomy.vocabulary / head_block_width(scored, on_cpu=self._on_cpu)

    def _with_transfers(self, seconds: float, *, passes: int) -> float:
        """Each pass brings every offloaded or sharded layer to the device. A GPU computes meanwhile."""
        quantized_size = 0.5 if self._settings.quantization in FOUR_BIT else 1
        plain_size = 4 if self._settings.dtype == "fp32" else 2
        size = self._quantized * quantized_size + (self._weights - self._quantized) * plain_size
        if self._settings.sharding:
            gathering = passes * self._link.gathering(size, calls=len(self._anatomy.layers))
            return seconds + gathering if self._on_cpu else max(seconds, gathering)
        is_offloaded = self._settings.offload and not self._on_cpu
        return max(seconds, passes * size / _OFFLOAD_BYTES) if is_offloaded else seconds

    def _count_touches(self) -> float:
        """The activations that all layers' elementwise operations read and write for one token."""
        options = self._options
        is_fused = options.fused_layers and not self._on_cpu
        touches = (
            len(self._anatomy.layers)
            * self._anatomy.hidden
            * (_HIDDEN_TOUCHES if is_fused else _UNFUSED_HIDDEN_TOUCHES)
        )
        for layer in self._anatomy.layers:
            touches += _MLP_TOUCHES * (layer.mlp_width + layer.expert_width // 2) + _STATE_TOUCHES * layer.state_width
        if not options.fused_lora:
            touches += _STOCK_LORA_TOUCHES * self._adapted_sides // 2
        return touches

    def _count_operations(self) -> float:
        """The operations that a forward pass through all layers starts."""
        operations = 0
        for layer in self._anatomy.layers:
            operations += _LAYER_OPERATIONS * (3 if layer.state_width else 1)
            operations += _FURTHER_CPU_OPERATIONS if self._on_cpu else 0
            operations += _TILED_OPERATIONS if self._options.attention == "matmul" else 0
            operations += _DEQUANTIZING_OPERATIONS * len(layer.linears) if self._quantized else 0
            operations += _EXPERT_OPERATIONS * max((experts.count for experts in layer.experts), default=0)
        return operations


def _tokens(rows: Sequence[Row]) -> int:
    return sum(len(row.input_ids) for row in rows)
