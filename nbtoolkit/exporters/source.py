"""What an export is made from: an adapter's weights, its tokenizer and its base model.

`open_export_source` gives the same `ExportSource` for a loaded Model, a run's folder and any other peft adapter.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from nbtoolkit import hardware
from nbtoolkit.adapters import peft_adapter
from nbtoolkit.adapters.peft_adapter import PEFT_PREFIX, TOKEN_ROWS, PeftAdapter, scale_of
from nbtoolkit.adapters.portable import layer_paths, renamed
from nbtoolkit.adapters.trained_adapter import BaseModel, TrainedAdapter
from nbtoolkit.common import messages
from nbtoolkit.common.errors import ToolkitError, not_one_of
from nbtoolkit.common.files import JsonObject
from nbtoolkit.common.messages import if_offered, message_of, setting
from nbtoolkit.data import ChatFormat
from nbtoolkit.data.messages import ChatMessage
from nbtoolkit.events import Listener, Note
from nbtoolkit.exporters.jinja_template import ExportPrompts
from nbtoolkit.model.handle import Model
from nbtoolkit.model.lora import adapter_weights, lora_config
from nbtoolkit.planning.anatomy import anatomy_of, choose_targets
from nbtoolkit.planning.starting import (
    check_base,
    check_tokens,
    require_same_weights,
    tokenizer_arguments,
    tokenizer_for,
    vocabulary_size,
    with_adapter_shape,
)
from nbtoolkit.pretrained import hub
from nbtoolkit.pretrained.families import family_in
from nbtoolkit.pretrained.gguf_support import why_no_gguf
from nbtoolkit.pretrained.modules import TORCH_DTYPES
from nbtoolkit.pretrained.processors import Processors
from nbtoolkit.recipe import Recipe
from nbtoolkit.runs import reopening, saved_adapter
from nbtoolkit.runs.run import Run

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import GenerationConfig, PretrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

EXPORT_AS_ADAPTER = setting('format="adapter"', verb="export with")
"""The way out of any trouble with the base model's files, which an adapter does not need."""

_EXPORT_OPTIONS = ("format", "precision", "base", "overwrite", "check", "check_data", "llama_cpp", "schema")
# The Recipe fields that `export` may change. It says base_model for `model`, which is its own first argument.
_CHANGES = ("base_model", "revision", "trust_remote_code", "device")


@dataclass
class ExportSource:
    """A trained adapter with all that the exporters need. The base model's files are fetched only on first use."""

    recipe: Recipe
    """Names the base model, and the dtype and quantization that the adapter was trained with."""
    tokenizer: PreTrainedTokenizerBase
    adapter: dict[str, Tensor]
    """The adapter's weights, under peft's keys."""
    adapter_config: LoraConfig
    trained: TrainedAdapter
    recorded_base: str
    """The base model as training recorded it. `recipe.model` differs if the user has named another place."""
    require_same_base: Callable[[str], None]
    """Takes the digest of the base model's files, and objects if they are not those of training."""
    # Exactly one of these three is set: what the adapter came from.
    model: Model | None = None
    run: Run | None = None
    peft_adapter: PeftAdapter | None = None
    is_for_upload: bool = False
    """If so, the files say nothing of this computer's folders, and of the rows only what prompting needs."""
    schema: JsonObject | None = None
    """The JSON Schema that the user gave for the request in the card."""

    # The base model

    @functools.cached_property
    def folder(self) -> Path:
        """The folder with the base model's files, downloaded if need be. An adapter is exported without them."""
        folder = _base_folder(self.recipe)
        self.require_same_base(hub.digest(folder))
        return folder

    @functools.cached_property
    def config(self) -> PretrainedConfig:
        return hub.load_config(str(self.folder), trust_remote_code=self.recipe.trust_remote_code)

    @functools.cached_property
    def merged_config(self) -> PretrainedConfig:
        """The base model's config, with room for any new tokens."""
        config = copy.deepcopy(self.config)
        text_config = config.get_text_config()
        text_config.vocab_size = vocabulary_size(text_config.vocab_size, self.tokenizer, self.recipe.new_tokens)
        return config

    @property
    def why_no_gguf(self) -> str | None:
        """What keeps nbtoolkit from writing the model as GGUF, if anything does."""
        trusted = self.recipe.trust_remote_code
        return why_no_gguf(self.config, self.tokenizer, trust_remote_code=trusted, with_images=self.sees)

    @property
    def merged_dtype(self) -> str:
        """The default dtype of merged weights: that of training, unless fp16 may overflow.

        Other programs would not guard against that overflow, as training did.
        """
        may_overflow = self.recipe.dtype == "fp16" and family_in(self.config).guards_fp16
        return "bf16" if may_overflow else self.recipe.dtype

    def generation_config(self) -> GenerationConfig:
        from transformers import GenerationConfig

        if (self.folder / "generation_config.json").is_file():
            return GenerationConfig.from_pretrained(self.folder)
        return GenerationConfig.from_model_config(self.config)

    @functools.cached_property
    def layer_paths(self) -> list[str]:
        """For a multimodal model, where its layers are in the class that is trained and in the checkpoint's own.

        An adapter is exported without the base model, so a run's record serves where it has them.
        """
        if self.model:
            return self.model.layer_paths
        if self.run and self.run.record.layer_paths:
            return self.run.record.layer_paths
        with contextlib.suppress(ToolkitError):
            return layer_paths(_base_config(self.recipe), self.recipe.trust_remote_code)
        return []

    # The adapter

    @functools.cached_property
    def lora(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Each adapted layer's A, (rank, inputs), and its B times LoRA's scale, (outputs, rank)."""
        config = self.adapter_config
        scale = scale_of(config.lora_alpha, config.r, config.use_rslora)
        lora_a = self.tensors_by_layer(".lora_A.weight")
        lora_b = self.tensors_by_layer(".lora_B.weight")
        return {layer: (lora_a[layer], lora_b[layer] * scale) for layer in lora_a}

    def tensors_by_layer(self, suffix: str) -> dict[str, Tensor]:
        """The adapter's tensors whose keys end in `suffix`, in fp32, by the name of their layer."""
        return {
            key.removesuffix(suffix).removeprefix(PEFT_PREFIX): weight.float()
            for key, weight in self.adapter.items()
            if key.endswith(suffix)
        }

    # Prompting

    @property
    def sees(self) -> bool:
        """Whether the adapter was trained on images."""
        return self.trained.kinds.image_size is not None

    @property
    def processors(self) -> Processors:
        return Processors(self.recipe.model, self.recipe.revision, self.recipe.trust_remote_code)

    @property
    def processor(self) -> ProcessorMixin:
        """The base model's processor, set to the size of training."""
        return self.processors.at(self.trained.kinds.image_size)

    @functools.cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self.trained.kinds, self.processors)

    @functools.cached_property
    def prompts(self) -> ExportPrompts:
        """The prompts that a GGUF file and its Modelfile must write."""
        # A run of format 1 did not record its kinds of rows, and may have been trained on tools.
        is_unrecorded = self.trained.kinds.reasoning is None
        return ExportPrompts(self.chat, self.trained.system, tools=is_unrecorded)

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        """The tokens at which `generate` ends an answer, with the end of a turn first."""
        eos_ids = self.generation_config().eos_token_id
        if isinstance(eos_ids, int):
            eos_ids = [eos_ids]
        unique_ids = dict.fromkeys([*self.chat.stop_ids, *(eos_ids or [])])
        return [token for token in unique_ids if 0 <= token < len(self.tokenizer)]

    def conversation(self, *turns: str) -> list[ChatMessage]:
        """Turns of the user and the assistant in alternation, after the system prompt of the training data."""
        roles = ("user", "assistant")
        conversation = [{"role": roles[index % 2], "content": text} for index, text in enumerate(turns)]
        return self.prompts.with_system(conversation)


@contextlib.contextmanager
def open_export_source(given: object, progress: Listener, changes: Mapping[str, object]) -> Iterator[ExportSource]:
    """Read a Model, a Run, a run's folder or a peft adapter for an export. A Model stays reserved for the block.

    `changes` are the keyword arguments of `export` that override the Recipe of a run or an adapter.
    """
    for name in changes:
        if name not in _CHANGES:
            raise not_one_of("export option", name, (*_EXPORT_OPTIONS, *_CHANGES))
    if isinstance(given, Model):
        if changes:
            raise ToolkitError(f"{', '.join(changes)} applies to a run folder. Leave it out for a loaded Model.")
        with given.reserved("exporting"):
            yield _from_model(given)
    elif isinstance(given, Run | str | os.PathLike):
        fields = {name.removeprefix("base_"): value for name, value in changes.items() if value not in (None, "auto")}
        if peft_adapter.is_bare_adapter(given):
            yield _from_adapter(peft_adapter.find(str(given)), progress, fields)
        else:
            directory = given.directory if isinstance(given, Run) else given
            yield _from_run(Run.open(directory), progress, fields)
    else:
        raise ToolkitError(
            f"Expected a trained Model, a Run, a run's folder or an adapter, but got a {type(given).__name__}."
        )


def _from_model(model: Model) -> ExportSource:
    plan = model.plan
    if not model.has_adapter:
        raise ToolkitError("This model has no adapter to export. Train it first, or open a run with load_run.")

    def require_same_base(digest: str) -> None:
        if model.digest not in (digest, plan.model):
            problem = f"The files of {plan.model} have changed since the model was loaded, and merging reads them."
            raise ToolkitError(f"{problem} Put them back, or " + EXPORT_AS_ADAPTER + ".")

    recipe = plan.recipe.replace(dtype=plan.dtype, quantization=model.quantization, device="cpu")
    recipe = recipe.replace(model=plan.blueprint.source, new_tokens=plan.new_tokens)
    template = model.tokenizer.chat_template
    # These facts are taken afresh, because the user's own trainer may have trained the model since it was loaded.
    trained = dataclasses.replace(
        model.trained,
        base=BaseModel(recipe.model, recipe.revision, model.digest, model.quantization, recipe.dtype),
        chat_template=template if isinstance(template, str) else None,
        new_tokens=plan.new_tokens,
        longest_row=_longest_row(model),
    )
    return ExportSource(
        recipe=recipe,
        tokenizer=model.tokenizer,
        adapter={name: weight.detach().cpu() for name, weight in adapter_weights(model.module).items()},
        adapter_config=copy.deepcopy(model.module.peft_config["default"]),
        trained=trained,
        recorded_base=recipe.model,
        require_same_base=require_same_base,
        model=model,
    )


def _longest_row(model: Model) -> int | None:
    """The tokens in the longest row that the model was trained on, if that is known.

    Of the rows that the user's own trainer saw, only the plan knows anything: by its data or its `max_length`.
    """
    plan = model.plan
    recorded = model.trained.longest_row
    plan_knows_length = plan.blueprint.data is not None or plan.recipe.max_length != "auto"
    if model.run_directory or not plan_knows_length:
        return recorded
    return max(recorded or 0, plan.max_length)


def _from_run(run: Run, progress: Listener, changes: dict[str, object]) -> ExportSource:
    record = run.record
    recipe = reopening.trained_recipe(run, {"dtype": record.settings["dtype"], "device": "cpu"} | changes)
    if "model" in changes:
        recipe = recipe.replace(model=hub.locate(recipe.model))
    if recipe.device != "cpu":
        recipe = recipe.replace(device=_device_here(recipe.device))
    weights = reopening.trained_weights(run, progress)
    tokenizer = reopening.tokenizer_of(run, recipe, progress)
    adapter_config = _peft_config(recipe, record.identity["lora_targets"], weights, tokenizer)
    adapter_config.fan_in_fan_out = saved_adapter.stores_transposed(run.directory)

    def require_same_base(digest: str) -> None:
        with _errors_name_base_model():
            reopening.require_same_base(run, digest, recipe.model, progress, chosen="model" in changes)

    return ExportSource(
        recipe=recipe,
        tokenizer=tokenizer,
        adapter=weights,
        adapter_config=adapter_config,
        trained=record.trained,
        recorded_base=record.model,
        require_same_base=require_same_base,
        run=run,
    )


def _from_adapter(adapter: PeftAdapter, progress: Listener, changes: dict[str, object]) -> ExportSource:
    with _errors_name_base_model():
        recipe = reopening.adapter_recipe(adapter, changes)
    base_config = _base_config(recipe)
    anatomy = anatomy_of(base_config, trust_remote_code=recipe.trust_remote_code)
    if adapter.trained.base:
        dtype = adapter.trained.base.dtype
        quantization = recipe.quantization
    else:  # Another program trained it, and left no record of how.
        dtype = next((name for name, stored in TORCH_DTYPES.items() if stored == base_config.dtype), "fp32")
        quantization = "none"
    with_lora_settings, _ = with_adapter_shape(recipe, adapter, base_config, anatomy)
    recipe = with_lora_settings.replace(
        model=hub.locate(recipe.model),
        device=_device_here(recipe.device) if "device" in changes else "cpu",
        dtype=dtype,
        quantization=quantization,
    )
    for warning in check_base(recipe, adapter):
        progress(Note(warning, "warning"))

    tokenizer = tokenizer_for(*tokenizer_arguments(recipe, adapter))
    paths_back = layer_paths(base_config, recipe.trust_remote_code)[::-1]
    check_tokens(recipe, adapter, tokenizer, base_config)
    weights = {renamed(key, paths_back): weight for key, weight in adapter.weights().items()}
    targets = choose_targets(anatomy, recipe.lora_targets).for_peft
    adapter_config = _peft_config(recipe, targets, weights, tokenizer)
    adapter_config.fan_in_fan_out = bool(adapter.config.get("fan_in_fan_out"))
    return ExportSource(
        recipe=recipe,
        tokenizer=tokenizer,
        adapter=weights,
        adapter_config=adapter_config,
        trained=adapter.trained,
        recorded_base=recipe.model,
        require_same_base=functools.partial(require_same_weights, adapter, recipe.model),
        peft_adapter=adapter,
    )


def _device_here(device: str) -> str:
    return hardware.choose_device(hardware.probe(), device).value


def _peft_config(
    recipe: Recipe, targets: Sequence[str], weights: dict[str, Tensor], tokenizer: PreTrainedTokenizerBase
) -> LoraConfig:
    """peft's config for these weights, which also says which rows of the embeddings were trained."""
    token_ids = tokenizer.convert_tokens_to_ids(list(recipe.new_tokens))
    tables = [key.removesuffix(TOKEN_ROWS).rpartition(".")[2] for key in weights if key.endswith(TOKEN_ROWS)]
    ids_by_table = dict.fromkeys(tables, token_ids)
    if len(ids_by_table) > 1:  # The output head is not tied, and has trained rows of its own.
        return lora_config(recipe, targets, trainable_token_indices=ids_by_table)
    return lora_config(recipe, targets, trainable_token_indices=token_ids or None)


def _base_config(recipe: Recipe) -> PretrainedConfig:
    """The base model's config, without downloading its weights."""
    return hub.load_config(recipe.model, revision=recipe.revision, trust_remote_code=recipe.trust_remote_code)


def _base_folder(recipe: Recipe) -> Path:
    name = recipe.model
    if Path(name).is_absolute() and not hub.is_folder(name):
        way_out = if_offered(
            "base_model",
            "Export the run's folder and say where the base is now with " + setting("base_model="),
            otherwise="Put it back there",
        )
        raise ToolkitError(
            f"The base model was in {name}, which is not there. " + way_out + ", or " + EXPORT_AS_ADAPTER + "."
        )
    folder = hub.download(name, revision=recipe.revision, trust_remote_code=recipe.trust_remote_code)
    if not folder:
        way_out = if_offered(
            "base_model",
            "Name a complete copy with " + setting("base_model=") + ".",
            otherwise="Put the missing files back.",
        )
        raise ToolkitError(f"{name} lacks its config.json or some of its weights. " + way_out)
    return folder


@contextlib.contextmanager
def _errors_name_base_model() -> Iterator[None]:
    """Make the errors of code that is shared with `load_run` say base_model=, where that function has model=."""
    try:
        yield
    except ToolkitError as error:
        raise ToolkitError(_with_base_model(message_of(error))) from None


def _with_base_model(part: messages.Part) -> str:
    """A message, or a part of one, with the setting `model` renamed to `base_model`."""
    if isinstance(part, messages.Message):
        return messages.Message(*map(_with_base_model, part.parts))
    if isinstance(part, messages.Alternatives):
        name = "base_model" if part.name == "model" else part.name
        return messages.Message(messages.Alternatives(_with_base_model(part.offered), part.otherwise, name))
    if isinstance(part, messages.Setting):
        return setting("base_model=", verb=part.verb) if part.name == "model" else messages.Message(part)
    return part
