"""`Stepper` runs a model over rows, micro-batch by micro-batch, with the optimisations that `StepOptions` names.

It replaces the forwards of the model's own modules for the length of a `with` block, and never changes a class:

    with stepper.installed():
        for batch in stepper.split(rows):
            log_probs = stepper.log_probs(batch)
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nbtoolkit.data import Row, RowInputs
from nbtoolkit.pretrained.modules import (
    DynamicModule,
    autocast,
    causal_model,
    decoder_layers,
    language_model,
    swapped,
    trained_weights,
)
from nbtoolkit.step import batches
from nbtoolkit.step.attention import Attend, PackedAttention, attention_named, routed_attention
from nbtoolkit.step.batches import DeviceArrays, MicroBatch, Packer, work_in
from nbtoolkit.step.cpu import side_by_side
from nbtoolkit.step.head import (
    Head,
    blockwise_log_probs,
    embedding_forward,
    log_probs_with_trained_rows,
    trl_log_probs,
    unwrapped,
)
from nbtoolkit.step.images import BatchImages, ImageEncoder, taking_images
from nbtoolkit.step.layers import Forward, exact_angles, fast_forwards, frequency_groups, last_layer_forwards
from nbtoolkit.step.linears import FusedLinears, LinearCache, PrepackedWeights, dequantized_scales
from nbtoolkit.step.options import SpeedUps, StepOptions, rope_limit
from nbtoolkit.step.randomness import OwnGenerators, seeded
from nbtoolkit.step.recurrence import PackedRecurrence, Recurrence
from nbtoolkit.step.recurrent_layers import recurrent_forwards, recurrent_part

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

    from nbtoolkit.pretrained.modules import ModelModule

# Worker threads do their work in about three quarters of the time, so they pay unless they add more than this to it.
_MOST_THREADED_WORK = 1.25
_MLP_NAMES = ("mlp", "shared_mlp", "feed_forward")
# The `id` of every Stepper that is installed, in any thread.
_installed_steppers: set[int] = set()


def any_model_is_at_work() -> bool:
    """Whether any thread is training or running a model."""
    return bool(_installed_steppers)


@dataclass
class Stepper:
    """Computes the log-probabilities of rows under a model, and their gradients.

    `micro_batch_tokens`, `checkpointing` and `speed_ups` may change between steps, which changes no result.
    """

    module: ModelModule
    options: StepOptions
    device: torch.device
    dtype: torch.dtype
    micro_batch_tokens: int
    checkpointing: bool = False
    offloaded: bool = False
    """Whether the layers' weights are on the device only while their layer runs."""
    speed_ups: SpeedUps = field(default_factory=SpeedUps)
    image_encoder: ImageEncoder | None = None
    """It gives the features of the rows' images, if the model can see."""
    borrows_generators: bool = True
    """Whether dropout may draw from torch's default generators, and a checkpointed layer rewind them."""
    _generators: OwnGenerators | None = None
    _stock_attention: str | None = None
    """While the step is installed, the attention implementation that the model had before."""
    _is_installed: bool = False
    _linear_cache: LinearCache = field(default_factory=LinearCache)
    _unpacked_scales: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def backbone(self) -> PreTrainedModel:
        """The language model without its output head."""
        return language_model(self.module)

    @functools.cached_property
    def is_recurrent(self) -> bool:
        """Whether some layers have a scan or a convolution in place of attention."""
        return any(map(recurrent_part, decoder_layers(causal_model(self.module))))

    @property
    def is_alone(self) -> bool:
        """Whether no other thread is training or running a model."""
        return _installed_steppers == {id(self)}

    # Blocks that change the model for a while

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Put the fast forwards in place. Running the model needs this block.

        After it the model is stock again, whatever happened.
        """
        if self._is_installed:
            yield
            return
        model = causal_model(self.module)
        if self.options.head and _has_trained_head(model):
            self.options = replace(self.options, head=None)  # The fast heads give their weight no gradient.
        layers = self._layer_forwards(model)

        with contextlib.ExitStack() as stack:
            stack.enter_context(swapped(self, "_is_installed", True))
            stack.enter_context(swapped(self, "_stock_attention", self.backbone.config._attn_implementation))
            stack.enter_context(exact_angles(model))
            _installed_steppers.add(id(self))
            stack.callback(_installed_steppers.discard, id(self))
            if self.speed_ups.dequantized_scales:
                stack.enter_context(self._unpacked_scales)
                self._unpacked_scales.enter_context(dequantized_scales(model))
            if self.options.attention:
                stack.enter_context(routed_attention(self.backbone))
            if self.image_encoder:
                stack.enter_context(swapped(self.backbone, "forward", taking_images(self.backbone)))
            if self.options.head:
                embeddings = model.get_input_embeddings()
                if embed := embedding_forward(embeddings):
                    stack.enter_context(swapped(embeddings, "forward", embed))
            for layer in layers:
                self._install_layer(layer, stack)
            yield

    @contextlib.contextmanager
    def with_stock_attention(self) -> Iterator[None]:
        """Like `installed`, but the model takes transformers' own padded calls, as `generate` makes them."""
        with self.installed(), contextlib.ExitStack() as stack:
            if self._stock_attention:
                stack.enter_context(attention_named(self.backbone, self._stock_attention))
            head = causal_model(self.module).get_output_embeddings()
            stack.enter_context(head.register_forward_pre_hook(_contiguous))
            yield

    def fixed_adapters(self) -> contextlib.AbstractContextManager[None]:
        """Cast the LoRA matrices only once for the block. They must not change in it."""
        return swapped(self._linear_cache, "adapters", {})

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Make dropout in this block depend on the seed alone."""
        if self.borrows_generators:
            devices = {str(weight.device) for weight in trained_weights(self.module).values()}
            with seeded(seed, list(devices)):
                yield
        else:
            with OwnGenerators(seed) as generators, swapped(self, "_generators", generators):
                yield

    @contextlib.contextmanager
    def without_dropout(self) -> Iterator[None]:
        """Put the model in eval mode for the block."""
        was_training = self.module.training
        try:
            self.module.eval()
            yield
        finally:
            self.module.train(was_training)

    # Rows to micro-batches

    def split(self, rows: Sequence[Row], together: int = 1) -> list[MicroBatch]:
        """Divide rows into micro-batches. Each run of `together` rows stays in one."""
        if not rows:
            return []
        micro_batches = []
        for group in self._compatible_groups(rows, together):
            members = [rows[index] for index in group]
            if self.options.attention:
                group_batches = self._packer(members, together).batches(self.micro_batch_tokens)
            else:
                group_batches = batches.padded(members, self.micro_batch_tokens, together=together)
            for batch in group_batches:
                micro_batches.append(replace(batch, rows=[group[index] for index in batch.rows]))
        return micro_batches

    def split_per_worker(self, rows: Sequence[Row], together: int = 1) -> list[list[MicroBatch]]:
        """Divide rows into a list of micro-batches for each worker thread of a CPU, with as many threads as pay.

        Each worker gets the same number of torch's threads. On a GPU there is always one list.
        """
        for_one_worker = self.split(rows, together)
        if not self._may_use_workers(rows, together):
            return [for_one_worker]
        threads = torch.get_num_threads()
        for workers in range(min(self.speed_ups.worker_threads, threads), 1, -1):
            per_worker = self._packer(rows, together).batches_per_thread(self.micro_batch_tokens, workers)
            threads_each = threads // len(per_worker)
            slowest = max(map(work_in, per_worker)) * threads / threads_each
            if len(per_worker) == workers and slowest <= _MOST_THREADED_WORK * work_in(for_one_worker):
                return per_worker
        return [for_one_worker]

    # Using less memory

    def drop_speed_ups(self) -> bool:
        """Free the memory of the speed-ups, and go on without them. Returns False if there were none."""
        had_speed_ups = self.speed_ups != SpeedUps()
        self.speed_ups = SpeedUps()
        self._linear_cache.weights = PrepackedWeights()
        self._unpacked_scales.close()
        return had_speed_ups

    def shrink(self, rows: Sequence[Row], together: int = 1) -> bool:
        """Halve the micro-batches that these rows make. Returns False if each is already as small as it can be."""
        divisible_sizes = [batch.input_ids.size for batch in self.split(rows, together) if len(batch.rows) > together]
        if not divisible_sizes:
            return False
        largest = min(self.micro_batch_tokens, max(divisible_sizes))
        self.micro_batch_tokens = max(1, largest // 2)
        return True

    # Running the model

    def add_gradients(
        self,
        per_worker: Sequence[Iterable[MicroBatch]],
        loss: Callable[[MicroBatch], Tensor],
        scaled: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Add the gradient of each `scaled(loss(batch))` to the weights' existing `grad`, and return the summed loss.

        `per_worker` has the micro-batches of each worker thread. `scaled` applies fp16's loss scale.
        """
        weights = [weight for weight in self.module.parameters() if weight.requires_grad]
        # Each worker has sums of its own, so that the result does not depend on which one finishes first.
        gradient_sums = [[weight.grad for weight in weights]]
        for _ in per_worker[1:]:
            gradient_sums.append([torch.zeros_like(weight) for weight in weights])

        def run(worker: int) -> Tensor:
            total = torch.zeros((), device=self.device)
            for batch in per_worker[worker]:
                batch_loss = loss(batch)
                if self.options.fused_lora and not self.offloaded:
                    # This adds all gradients in one operation, where `backward` takes one for each matrix.
                    gradients = torch.autograd.grad(scaled(batch_loss), weights, materialize_grads=True)
                    torch._foreach_add_(gradient_sums[worker], gradients)
                    del gradients  # Or they would stay in memory during the next micro-batch.
                else:
                    scaled(batch_loss).backward()
                total += batch_loss.detach()
            return total

        with self.fixed_adapters():
            totals = side_by_side(run, range(len(per_worker)))
        for other_sums in gradient_sums[1:]:
            torch._foreach_add_(gradient_sums[0], other_sums)
        return sum(totals[1:], start=totals[0])

    def log_probs(self, batch: MicroBatch, temperature: float = 1) -> Tensor:
        """The log-probability of each of `batch.targets`, as (targets,) in fp32. The host does not wait for it."""
        if self.options.head is None:
            return self._log_probs_by_stock_head(batch, temperature)

        head = Head.of(causal_model(self.module)).at(temperature)
        hidden = self.scored_states(batch).to(head.weight.device)
        targets = DeviceArrays(targets=batch.targets).on(head.weight.device, "targets")
        blockwise = functools.partial(blockwise_log_probs, widen=self.options.widen, align=self.options.align)
        frozen_log_probs = trl_log_probs if self.options.head == "trl" else blockwise
        return log_probs_with_trained_rows(frozen_log_probs, hidden, targets, head).to(self.device)

    def scored_states(
        self, batch: MicroBatch, *, attend: Attend | None = None, recurrence: Recurrence | None = None
    ) -> Tensor:
        """The final hidden states at the batch's predictors, as (targets, hidden size).

        `attend` takes the place of `attention(batch)`, and `recurrence` that of a plain `PackedRecurrence`.
        """
        scored = _scored_indices(batch)
        hidden = self._forward(self.backbone, batch, scored, attend, recurrence).last_hidden_state.flatten(0, 1)
        return hidden.index_select(0, scored.on(hidden.device, "predictors"))

    def attention(self, batch: MicroBatch) -> Attend:
        """The attention that every layer uses for a packed micro-batch."""
        attend = PackedAttention(batch, self.options)
        return self.images(batch.inputs, batch.position_ids).two_way(attend) if batch.inputs else attend

    def images(
        self, rows: Sequence[tuple[RowInputs, np.ndarray]], position_ids: np.ndarray, is_real: np.ndarray | None = None
    ) -> BatchImages:
        assert self.image_encoder is not None  # Only a model that can see gets rows with images.
        return BatchImages(self.image_encoder, rows, position_ids, is_real)

    def _log_probs_by_stock_head(self, batch: MicroBatch, temperature: float) -> Tensor:
        scored = _scored_indices(batch)
        logits = self._forward(self.module, batch, scored).logits.flatten(0, 1)  # (tokens, vocabulary)
        log_probs = (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(-1)
        vocabulary = logits.shape[1]
        flat_indices = scored.on(logits.device, "predictors") * vocabulary + scored.on(logits.device, "targets")
        return log_probs.flatten().index_select(0, flat_indices).to(self.device)

    def _forward(
        self,
        model: ModelModule,
        batch: MicroBatch,
        scored: DeviceArrays,
        attend: Attend | None = None,
        recurrence: Recurrence | None = None,
    ) -> ModelOutput:
        """Call the whole model, or its backbone, on a micro-batch."""
        arrays = DeviceArrays(input_ids=batch.input_ids, position_ids=batch.position_ids)
        input_ids = arrays.on(self.device, "input_ids")
        # The mask hides nothing. Without one, some models read the tokens to look for padding, and the host would wait.
        arguments: dict[str, object] = {"attention_mask": torch.ones_like(input_ids)}
        if batch.inputs:
            images = self.images(batch.inputs, batch.position_ids)
            input_ids = images.text_ids(input_ids)
            arguments["images"] = images
        if self.options.attention:
            arguments["position_ids"] = arrays.on(self.device, "position_ids")
            arguments["attend"] = attend or self.attention(batch)
            arguments["scored"] = scored
            if self.is_recurrent:
                arguments["recurrence"] = recurrence or PackedRecurrence(batch, uses_fla=self.options.fla)
        with autocast(self.device, self.dtype):
            return model(input_ids=input_ids, use_cache=False, **arguments)

    # Helpers for dividing rows

    def _compatible_groups(self, rows: Sequence[Row], together: int) -> list[list[int]]:
        """The indices of the rows, in groups that may share a forward pass."""
        limit = rope_limit(causal_model(self.module).config.get_text_config())
        return frequency_groups(rows, limit, together)

    def _packer(self, rows: Sequence[Row], together: int) -> Packer:
        return Packer(rows, share=self.options.shared_prefix, align=self.options.align, together=together)

    def _may_use_workers(self, rows: Sequence[Row], together: int) -> bool:
        if not rows or self.checkpointing or not self.options.fused_lora or not self.options.attention:
            return False
        # The workers share the rotary embedding, which holds one set of frequencies at a time.
        return len(self._compatible_groups(rows, together)) == 1

    # The forwards of the decoder layers

    def _layer_forwards(self, model: PreTrainedModel) -> list[_LayerForwards]:
        """Choose the forwards for every decoder layer and its parts. The model stays as it is."""
        modules = decoder_layers(model)
        layers = []
        for number, module in enumerate(modules):
            from_end = len(modules) - number
            fuse = functools.partial(
                FusedLinears.of,
                dtype=self.dtype,
                widen=self.options.widen,
                speed_ups=functools.partial(self._speed_ups_of, from_end),
                cache=self._linear_cache,
            )
            parts = dict(fast_forwards(module, model.config, self.options, fuse))
            forward = module.forward
            if self.options.attention and self.is_recurrent:
                forward, recurrent = recurrent_forwards(module)
                parts |= recurrent
            layers.append(_LayerForwards(module, from_end, forward, parts))
        if self.options.attention:
            # A token reaches later ones through keys and values alone, and Gemma 4's last layers make none.
            without_keys = getattr(model.config.get_text_config(), "num_kv_shared_layers", 0) or 0
            for last in layers[-1 - without_keys :]:
                mlp = next(child for name, child in last.module.named_children() if name in _MLP_NAMES)
                mlp_forward = last.parts.get(mlp, mlp.forward)
                last.forward, last.parts[mlp] = last_layer_forwards(last.forward, mlp_forward, self.options.align)
        return layers

    def _install_layer(self, layer: _LayerForwards, stack: contextlib.ExitStack) -> None:
        """Put a layer's forwards in place until `stack` closes."""
        stack.enter_context(_with_forwards(layer.parts))
        for experts in _experts_with_computed_weights(layer.module):
            run_experts = functools.partial(self._run_experts, layer.from_end, experts.forward)
            stack.enter_context(swapped(experts, "forward", run_experts))
        stack.enter_context(swapped(layer.module, "gradient_checkpointing", False))  # `_run_layer` does that.
        stack.enter_context(swapped(layer.module, "forward", functools.partial(self._run_layer, layer)))

    def _run_layer(self, layer: _LayerForwards, /, *args: Any, **kwargs: Any) -> object:
        """A decoder layer's forward, under a checkpoint if the layer has one. `args[0]` is the hidden states."""
        if not (torch.is_grad_enabled() and self._is_checkpointed(layer.from_end)):
            return layer.forward(*args, **kwargs)

        # The second pass, for the gradient, must attend as the first one did, and drop out what that did.
        backbone = self.backbone
        implementation = backbone.config._attn_implementation
        draws = iter([None, self._generators.repeating() if self._generators else None])

        def run(hidden: Tensor) -> object:
            # A user's trainer runs the backward pass after `installed` has ended, so the forwards are swapped again.
            with (
                _with_forwards(layer.parts),
                attention_named(backbone, implementation) if self.options.attention else contextlib.nullcontext(),
                swapped(layer.module, "gradient_checkpointing", False),
                next(draws, None) or contextlib.nullcontext(),
            ):
                return layer.forward(hidden, *args[1:], **kwargs)

        # Only the reentrant form builds no graph at first; a graph would keep each offloaded layer on the device.
        hidden = args[0]
        if self.offloaded and not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_()
        return checkpoint(run, hidden, use_reentrant=self.offloaded, preserve_rng_state=self.borrows_generators)

    def _run_experts(self, from_end: int, forward: Forward, /, *args: object, **kwargs: Any) -> Tensor:
        """Run a layer's experts under a checkpoint. Without one, autograd would keep their weights in full size."""
        if not torch.is_grad_enabled() or self._is_checkpointed(from_end):
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    def _is_checkpointed(self, from_end: int) -> bool:
        return self.offloaded or (self.checkpointing and from_end > self.speed_ups.layers_without_checkpoint)

    def _speed_ups_of(self, from_end: int) -> SpeedUps:
        return _speed_ups_for_layer(self.speed_ups, self._is_checkpointed(from_end))


@dataclass
class _LayerForwards:
    """A decoder layer, and the forwards that it runs with while the step is installed."""

    module: DynamicModule
    from_end: int
    """1 for the last layer."""
    forward: Forward
    parts: dict[nn.Module, Forward]
    """The modules inside it that have a faster forward."""


@contextlib.contextmanager
def _with_forwards(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module, forward in forwards.items():
            stack.enter_context(swapped(module, "forward", forward))
        yield


def _contiguous(head: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Copy the last positions of a batch together. For a strided slice, a CPU copies the whole head for each row."""
    return tuple(tensor.contiguous() for tensor in inputs)


def _scored_indices(batch: MicroBatch) -> DeviceArrays:
    return DeviceArrays(predictors=batch.predictors, distinct=np.unique(batch.predictors), targets=batch.targets)


def _has_trained_head(model: PreTrainedModel) -> bool:
    head, _ = unwrapped(model.get_output_embeddings())
    return any(weight.requires_grad for weight in head.parameters())


@functools.cache
def _speed_ups_for_layer(speed_ups: SpeedUps, is_checkpointed: bool) -> SpeedUps:
    """The speed-ups without the one that is only for the other kind of layer."""
    if is_checkpointed:
        return replace(speed_ups, keep_mlp_activations=False)
    return replace(speed_ups, dequantized_weights=False)


def _experts_with_computed_weights(layer: nn.Module) -> list[nn.Module]:
    """The layer's experts whose weights are unpacked, widened or given an adapter for each call."""
    experts = [module for name, module in layer.named_modules() if name.rpartition(".")[2] == "experts"]
    return [module for module in experts if hasattr(module, "parametrizations") or hasattr(module, "base_layer")]
