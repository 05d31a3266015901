"""`Model`: the stock module and tokenizer, with the Plan that they were loaded by.

A Model also knows where its adapter is saved, so that the only copy of one is never unloaded. Folders get deleted and
exports replaced while a model stays in memory, so the disk is asked each time.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from nbtoolkit import hardware
from nbtoolkit.adapters import peft_adapter
from nbtoolkit.adapters.peft_adapter import PeftAdapter
from nbtoolkit.adapters.portable import layer_paths
from nbtoolkit.adapters.trained_adapter import TrainedAdapter
from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError, one_of, refused
from nbtoolkit.common.libraries import without_hub_kernels
from nbtoolkit.common.messages import in_code
from nbtoolkit.common.units import format_bytes
from nbtoolkit.data import ChatFormat, Data, Examples, RowKinds, Tokenized, tokenize
from nbtoolkit.data.chat.row_kinds import REASONING_KINDS
from nbtoolkit.data.images import ImageFile
from nbtoolkit.events import Listener
from nbtoolkit.hardware.torch_settings import int8_outside_autocast
from nbtoolkit.methods import method_named
from nbtoolkit.methods.rewards import Rewards
from nbtoolkit.model.offloading import OffloadedLayers, host_table_bytes
from nbtoolkit.model.precision import gpu_settings
from nbtoolkit.model.sharding import ShardedLayers
from nbtoolkit.model.tower import Tower
from nbtoolkit.model.verification import sound_options
from nbtoolkit.planning import Plan
from nbtoolkit.pretrained import hub
from nbtoolkit.pretrained.families import IMAGE_FAMILIES
from nbtoolkit.pretrained.modules import TORCH_DTYPES, trained_weights
from nbtoolkit.pretrained.processors import Processors
from nbtoolkit.step.cpu import bound_kernel_caches
from nbtoolkit.step.options import SpeedUps
from nbtoolkit.step.stepper import Stepper

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

WeightLoader = Callable[["Model", str, Listener], None]
"""Reads a model's weights with the given quantization, and passes them to its `hold`."""


class Model:
    """A loaded model, made by `load` and `load_run`. `module` and `tokenizer` are the stock objects.

    >>> model.module, model.tokenizer
    >>> model.quantization, model.has_adapter, model.weights_bytes
    """

    def __init__(
        self, plan: Plan, tokenizer: PreTrainedTokenizerBase, load_weights: WeightLoader, *, forced: bool = False
    ) -> None:
        self.plan = plan
        self.tokenizer = tokenizer
        self.config = hub.load_config(
            plan.blueprint.source, revision=plan.revision, trust_remote_code=plan.trust_remote_code
        )
        """The config as the model's files have it."""
        self.quantization = "none"
        """How the weights are stored now. `plan.quantization` is how they will be trained."""
        self.trained = TrainedAdapter()
        """How the adapter was trained, and so how the model is to be prompted."""
        self.chosen_reasoning: str | None = None
        """The reasoning mode that the user has set, which GRPO then samples in."""
        self.run_directory: Path | None = None
        """The folder of the run that the adapter comes from."""
        self.rewards: Rewards | None = None
        """The `Rewards` that the adapter was trained with, or None if they are not known."""
        self.forced = forced
        """Whether to train even by a plan that does not fit."""
        self.digest = ""
        """Identifies the base model's files."""
        self.has_plain_head = True
        """False if the fast step's output head does not give this model's logits."""
        self.shards: ShardedLayers | None = None
        """This process's share of the layers, if the plan shards them."""
        self.tower: Tower | None = None
        """The vision tower, if the model can see. Its weights are read at the first image."""

        self._load_weights = load_weights
        self._module: PreTrainedModel | PeftModel | None = None
        self._offloaded: OffloadedLayers | None = None
        self._unquantized_bytes: int | None = None
        self._why_unloaded = "its weights could not be loaded"

        self._is_marked_unsaved = False
        self._checksums_when_stored: tuple[int, ...] | None = None
        self._exports: list[_ExportedAdapter] = []

        self._busy = threading.Lock()
        self._activity = ""
        self._chat_formats: dict[tuple[str, RowKinds], ChatFormat] = {}

    # The weights

    @property
    def module(self) -> PreTrainedModel | PeftModel:
        """The transformers model, or the peft model once there is an adapter."""
        self.require_loaded()
        return self._module

    @module.setter
    def module(self, module: PreTrainedModel | PeftModel) -> None:
        self._module = module

    @property
    def has_adapter(self) -> bool:
        """Whether a LoRA adapter is on the model."""
        return hasattr(self._module, "get_base_model")

    @property
    def weights_bytes(self) -> int:
        """What the weights and the adapter take, over all devices. 0 once unloaded."""
        return sum(self.bytes_by_device().values())

    @property
    def is_idle(self) -> bool:
        """Whether it holds weights, and nothing is using them."""
        return self._module is not None and not self._busy.locked()

    @property
    def is_dispensable(self) -> bool:
        """Whether it holds weights that may be freed for another model without losing anything."""
        return self.is_idle and (not self.has_adapter or self.adapter_place is not None)

    @functools.cached_property
    def layer_paths(self) -> list[str]:
        """For a multimodal model, where the decoder layers are in this module and in its files' own class."""
        return layer_paths(self.config, self.plan.trust_remote_code)

    def unload(self) -> None:
        """Free the weights, even while a traceback or a cell's output still refers to this Model."""
        with self.reserved("unloading"):
            self.release(in_code("unload() was called", otherwise="another one took its place"))

    def require_loaded(self) -> None:
        """Refuse to go on if the weights have been freed."""
        if self._module is None:
            way_out = in_code(
                "Use the newer one, or call load or load_run again.", otherwise="Load it again, and open a new chat."
            )
            raise ToolkitError("This model is unloaded: " + self._why_unloaded + ". " + way_out)

    def hold(self, module: PreTrainedModel, quantization: str, shards: ShardedLayers | None = None) -> None:
        """Take freshly loaded weights."""
        self.shards = shards
        self._offloaded = OffloadedLayers(module, torch.device(self.plan.device)) if self.plan.offload else None
        self._module = module
        self.tower = Tower(self.plan, self.processors) if self.config.model_type in IMAGE_FAMILIES else None
        if self.tower and self.plan.blueprint.work.images:
            self.tower.load()
        self.quantization = quantization
        if quantization == "none":
            self._unquantized_bytes = self.weights_bytes

    def release(self, reason: str) -> None:
        """Free the weights. Any later use of the model is refused with this reason."""
        self._module = None
        self._offloaded = None
        self.shards = None
        self.tower = None
        self._why_unloaded = reason
        for device in self.plan.devices:
            hardware.release_cached(device)

    def reload_weights(self, progress: Listener) -> None:
        """Load the weights as the plan stores them. The old ones are freed first, so the two never share the memory."""
        self.release("loading its weights again failed")
        self._load_weights(self, self.plan.quantization, progress)

    def bytes_by_device(self) -> dict[str, int]:
        """What the weights and the adapter take on each device, and in RAM."""
        if self._module is None:
            return {}
        sizes = dict.fromkeys([*self.plan.devices, "cpu"], 0)
        sizes["cpu"] += host_table_bytes(self._module)
        if self._offloaded:
            sizes["cpu"] += self._offloaded.host_bytes
        if self.shards:
            sizes[self.plan.device] += self.shards.own_bytes
        for tensor in _tensors_of(nn.ModuleList([self._module, *(self.tower.parts.values() if self.tower else ())])):
            device = str(tensor.device) if str(tensor.device) in sizes else self.plan.device
            # A placeholder's storage is smaller than its shape, and a view's is larger.
            sizes[device] += min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())
        return sizes

    # Computing

    @contextlib.contextmanager
    def reserved(self, activity: str) -> Iterator[None]:
        """Claim the model for an activity such as "training". Only one may run at a time: each changes the module."""
        if not self._busy.acquire(blocking=False):
            way_out = in_code(
                "For a background run, call run.wait() to let it finish or run.stop() to save and pause it.",
                otherwise='Let it finish, or click "Stop" to save and pause a run.',
            )
            raise ToolkitError(f"The model is busy {self._activity}, so {activity} has to wait. " + way_out)
        self._activity = activity
        try:
            yield
        finally:
            self._busy.release()

    @contextlib.contextmanager
    def computing(self, *, training: bool = False, adapter: bool = True) -> Iterator[Stepper]:
        """Set the process and the module up as the plan says, and put both back afterwards.

        It gives the Stepper that runs the forward passes. Without `adapter`, those are the base model's.
        """
        plan = self.plan
        module = self.module
        device = torch.device(plan.device)
        speed_ups = plan.blueprint.speed_ups if training else SpeedUps()
        with contextlib.ExitStack() as stack:
            stack.enter_context(hardware.explained())
            stack.enter_context(hardware.cpu_threads(plan.machine))
            stack.enter_context(without_hub_kernels())
            if self.quantization == "int8":
                stack.enter_context(int8_outside_autocast(module))
            stack.enter_context(torch.set_grad_enabled(training))
            if device.type == "cpu":
                bound_kernel_caches()
            if device.type in ("cuda", "xpu"):  # Triton and bitsandbytes launch on the current device.
                stack.enter_context(torch.get_device_module(device).device(device))
            stack.enter_context(gpu_settings(plan))
            if self.has_adapter and not adapter:
                stack.enter_context(module.disable_adapter())
            if self._offloaded:
                stack.callback(self._offloaded.free_device)
            if self.shards:
                stack.enter_context(self.shards.in_use())
            if training or any(layer.training for layer in module.modules()):  # Looking is far quicker than setting.
                stack.callback(module.eval)
                module.train(training)
            yield Stepper(
                module,
                sound_options(self),
                device,
                TORCH_DTYPES[plan.compute_dtype],
                plan.micro_batch_tokens,
                checkpointing=plan.gradient_checkpointing,
                offloaded=plan.offload,
                speed_ups=speed_ups,
                image_encoder=self.tower,
            )

    # Prompts and tokens

    @property
    def system(self) -> str | None:
        """The system prompt that is supplied where a prompt has none. Training sets it, and so may you."""
        return self.trained.system

    @system.setter
    def system(self, text: str | None) -> None:
        if not isinstance(text, str | None):
            raise refused("system", text, "a system prompt as text, or None")
        self.trained = dataclasses.replace(self.trained, system=text or None)

    @property
    def reasoning(self) -> str | None:
        """Whether answers begin with reasoning: "never", "always" or "mixed". Training sets it, and so may you."""
        return self.trained.kinds.reasoning

    @reasoning.setter
    def reasoning(self, kind: str) -> None:
        self.chosen_reasoning = one_of(*REASONING_KINDS)("reasoning", kind)
        kinds = dataclasses.replace(self.trained.kinds, reasoning=self.chosen_reasoning)
        self.trained = dataclasses.replace(self.trained, kinds=kinds)

    @property
    def chat_format(self) -> ChatFormat:
        """What turns conversations into tokens. It is made again when the template or the kinds of row change."""
        key = str(self.tokenizer.chat_template), self.trained.kinds
        if key not in self._chat_formats:
            self._chat_formats = {key: self.chat_format_for(self.trained.kinds)}
        return self._chat_formats[key]

    def chat_format_for(self, kinds: RowKinds) -> ChatFormat:
        """The format for other kinds of row than those that the adapter was trained on."""
        return ChatFormat(self.tokenizer, self._with_image_size(kinds), self.processors)

    @property
    def processors(self) -> Processors:
        """The base model's processor, for images."""
        return Processors(self.plan.blueprint.source, self.plan.revision, self.plan.trust_remote_code)

    def require_sight(self, images: Iterable[ImageFile]) -> None:
        """Refuse images that this model cannot take, or that have changed since their rows were read."""
        for image in images:
            self.processors.at(None)
            image.require_unchanged()

    def _with_image_size(self, kinds: RowKinds) -> RowKinds:
        """Images are seen at the size that the recipe names, unless another adapter was trained at one of its own."""
        asked = self.plan.recipe.image_size
        is_anothers = kinds.image_size not in (None, self.trained.kinds.image_size)
        return kinds if asked == "auto" or is_anothers else dataclasses.replace(kinds, image_size=asked)

    @property
    def new_token_ids(self) -> list[int]:
        """The ids of the recipe's `new_tokens`."""
        return list(self.tokenizer.convert_tokens_to_ids(list(self.plan.new_tokens)))

    def examples(self, data: Data, progress: Listener, kinds: RowKinds, **changes: object) -> Examples:
        """Tokenise data into the Tokenized, Pairs or Prompts of the plan's method. `changes` are Recipe fields."""
        recipe = self.plan.recipe.replace(model=self.plan.blueprint.source, **changes)
        context = hub.context_length(self.module.config)
        return method_named(recipe.method).examples(recipe, data, self.tokenizer, context, kinds, progress)

    def tokenized(self, data: Data, progress: Listener, kinds: RowKinds) -> Tokenized:
        """Tokenise data as SFT does, whatever the plan's method."""
        context = hub.context_length(self.module.config)
        max_length = self.plan.recipe.max_length
        return tokenize(
            data,
            self.tokenizer,
            max_length=max_length,
            context=context,
            progress=progress,
            kinds=self._with_image_size(kinds),
            processors=self.processors,
        )

    # Where the adapter is saved

    @property
    def adapter_place(self) -> str | None:
        """The folder or Hub repository that holds the adapter now. None if the one in memory is the only copy."""
        if not self.has_adapter:
            return None
        start = self.plan.blueprint.start
        if not self._has_changed_since_stored():
            if self.run_directory and _run_has_weights(self.run_directory):
                return str(self.run_directory)
            if not self.run_directory and start and _is_still_on_disk(start):
                return start.source
        for export in reversed(self._exports):
            if export.holds(self.module):
                return export.place
        return None

    @property
    def adapter_is_unsaved(self) -> bool:
        """Whether the adapter has been trained beyond its run or its start, and no adapter export holds the result."""
        return self._has_changed_since_stored() and self.adapter_place is None

    @adapter_is_unsaved.setter
    def adapter_is_unsaved(self, is_unsaved: bool) -> None:
        self._is_marked_unsaved = is_unsaved
        self._checksums_when_stored = None
        self._exports = []

    def note_adapter_as_stored(self) -> None:
        """Record that the adapter is now that of its run or start, so that training by any other means is noticed."""
        self._checksums_when_stored = _checksums(self.module)

    def note_adapter_export(self, place: str, file: Path | None) -> None:
        """Record that the adapter, as it is now, was written to `place`. `file` has its weights on this disk."""
        stamp = _file_stamp(file) if file else None
        self._exports.append(_ExportedAdapter(place, _checksums(self.module), file, stamp))

    def _has_changed_since_stored(self) -> bool:
        if self._is_marked_unsaved:
            return True
        if not self.has_adapter or self._checksums_when_stored is None:
            return False
        return _checksums(self.module) != self._checksums_when_stored

    # Display

    def __repr__(self) -> str:
        return f"Model {self.plan.model}\n{markup.text_table(self._summary_rows())}"

    def _repr_html_(self) -> str:
        return markup.card(f"Model {self.plan.model}", markup.table(self._summary_rows()))

    def _summary_rows(self) -> list[tuple[str, str]]:
        if self._module is None:
            return [("State", f"unloaded: {self._why_unloaded}")]
        plan = self.plan
        devices = ", ".join(plan.devices)
        if plan.offload:
            devices += " (layers offloaded to RAM)"
        quantization = self.quantization
        if plan.quantization != self.quantization:
            quantization += f" ({plan.quantization} is pending)"
        weights = format_bytes(self.weights_bytes)
        if self._unquantized_bytes and self.quantization != "none":
            weights += f", down from {format_bytes(self._unquantized_bytes)}"
        adapter = f"rank {plan.lora_rank}, from {self._adapter_origin()}" if self.has_adapter else "none"
        return [
            ("Device", devices),
            ("Dtype", plan.dtype),
            ("Quantization", quantization),
            ("Weights", weights),
            ("Adapter", adapter),
        ]

    def _adapter_origin(self) -> str:
        if self.run_directory:
            return str(self.run_directory)
        start = self.plan.blueprint.start
        return start.source if start and not self._has_changed_since_stored() else "your own trainer"


def _tensors_of(module: nn.Module) -> list[Tensor]:
    """A module's parameters and buffers, and the scales of those that are in 4 bits."""
    tensors = [*module.parameters(), *module.buffers()]
    # A linear layer's scales are found through its weight, and those of experts through their parametrization.
    holders = [*tensors, *(layer for layer in module.modules() if not hasattr(layer, "weight"))]
    for holder in holders:
        quant_state = getattr(holder, "quant_state", None)
        scales = getattr(quant_state, "absmax", None)
        if scales is not None:
            tensors.append(scales)
    return tensors


@dataclass(frozen=True)
class _ExportedAdapter:
    """An adapter export or upload that was made of a loaded Model. Merged weights and GGUF files do not count."""

    place: str
    """A folder, or an address on the Hub."""
    checksums: tuple[int, ...]
    file: Path | None
    """The file of the weights. None for an upload, which the repository's history keeps."""
    stamp: tuple[int, ...] | None

    def holds(self, module: nn.Module) -> bool:
        """Whether it is still as it was written, and the module has not been trained since."""
        if self.file and (self.stamp is None or _file_stamp(self.file) != self.stamp):
            return False
        return _checksums(module) == self.checksums


def _run_has_weights(directory: Path) -> bool:
    """Whether a run's folder still has an adapter or a checkpoint."""
    with contextlib.suppress(OSError):
        return any(directory.glob("adapter/*.safetensors")) or any(directory.glob("checkpoints/*.safetensors"))
    return False


def _is_still_on_disk(adapter: PeftAdapter) -> bool:
    """Whether the files that an adapter was opened from still hold it. It never goes to the network."""
    with contextlib.suppress(ToolkitError, OSError):
        return adapter.file.is_file() and peft_adapter.find(str(adapter.file.parent)).digest == adapter.digest
    return False


def _checksums(module: nn.Module) -> tuple[int, ...]:
    """The sum of each trained weight's bits, which is exact, and is taken on the weight's own device."""
    weights = trained_weights(module).values()
    return tuple(int(weight.detach().flatten().view(torch.int16).sum()) for weight in weights)


def _file_stamp(file: Path) -> tuple[int, ...] | None:
    """Numbers that change when a file is replaced or written to. None if it is gone."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
