"""Next-token predictions of an exported folder and of the trained model, for the checks to compare.

Neither model is loaded whole if that can be avoided: its weights stay on disk, and each is read when its layer runs.
"""

from __future__ import annotations

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import Tensor, nn

from nbtoolkit.adapters.peft_adapter import PEFT_PREFIX, scale_of
from nbtoolkit.adapters.portable import renamed
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import PARTIAL_PREFIX
from nbtoolkit.common.libraries import without_hub_kernels
from nbtoolkit.common.names import FOUR_BIT
from nbtoolkit.data import RowInputs
from nbtoolkit.data.chat.template import Tools
from nbtoolkit.data.messages import ChatMessage
from nbtoolkit.events import ignore
from nbtoolkit.exporters.merging import is_conv1d, quantization_round_trip, quantized_layers
from nbtoolkit.exporters.source import ExportSource
from nbtoolkit.model.handle import Model
from nbtoolkit.model.loading import bars_as_events, text_only_class
from nbtoolkit.pretrained import hub
from nbtoolkit.pretrained.checkpoint import WeightFiles
from nbtoolkit.pretrained.families import family_in
from nbtoolkit.pretrained.modules import autocast, expert_weights, language_model, skeleton_of, swapped, vision_parts
from nbtoolkit.pretrained.processors import Processors
from nbtoolkit.recipe import Recipe
from nbtoolkit.runs import reopening
from nbtoolkit.runs.run import Run
from nbtoolkit.step.head import Head
from nbtoolkit.step.images import taking_images
from nbtoolkit.step.stepper import Stepper

if TYPE_CHECKING:
    from transformers import PreTrainedModel, ProcessorMixin

_BATCH_SIZE = 4
_CPU = torch.device("cpu")


class CheckPrompt(NamedTuple):
    """A conversation as a user would send it, and the tokens and images that training makes of it."""

    messages: list[ChatMessage]
    tools: Tools
    ids: list[int]
    inputs: RowInputs | None

    def followed_by(self, tokens: list[int]) -> CheckPrompt:
        return self._replace(ids=self.ids + tokens)


class GreedyAnswer(NamedTuple):
    """A prompt and the token ids of its answer, which has no end token and at most `limit` tokens."""

    prompt: CheckPrompt
    tokens: list[int]
    limit: int


def log_probs_of_folder(source: ExportSource, folder: Path, rows: list[CheckPrompt], scratch: Path) -> list[Tensor]:
    """The log-probabilities of the model in `folder` after each token: (tokens, vocabulary) for each row."""
    with _model_on_disk(source, folder, scratch, rows) as module:
        return _stock_log_probs(module, rows, lambda: _processor_in(source, folder))


def log_probs_of_trained(source: ExportSource, rows: list[CheckPrompt], scratch: Path) -> list[Tensor]:
    """The log-probabilities of the trained model after each token: (tokens, vocabulary) for each row.

    The adapter comes from the Model or the run, and not from `source`, so that a mistake there shows in the check.
    """
    if source.model or not _can_run_from_disk(source):
        with trained_model(source) as model, model.computing() as stepper, autocast(stepper.device, stepper.dtype):
            return [_log_probs_in_step(stepper, row) for row in rows]
    hooks = _training_hooks(source)
    with _model_on_disk(source, source.folder, scratch, rows) as module:
        for name, layer in module.named_modules():
            if name in hooks:
                add_hook_to_module(layer, hooks[name], append=True)
        return _stock_log_probs(module, rows, lambda: source.processor)


def folder_gives_answers(source: ExportSource, folder: Path, answers: list[GreedyAnswer]) -> list[bool]:
    """For each answer, whether the model in `folder` would greedily write the same tokens and stop after them."""
    agrees = []
    with _model_on_disk(source, folder, folder.parent, [answer.prompt for answer in answers]) as module:
        for start in range(0, len(answers), _BATCH_SIZE):
            batch = answers[start : start + _BATCH_SIZE]
            rows = [answer.prompt.followed_by(answer.tokens) for answer in batch]
            predicted = _stock_log_probs(module, rows, lambda: _processor_in(source, folder))
            for answer, log_probs in zip(batch, predicted, strict=True):
                *chosen, next_token = log_probs[-len(answer.tokens) - 1 :].argmax(-1).tolist()
                stops_there = len(answer.tokens) == answer.limit or next_token in source.stop_ids
                agrees.append(chosen == answer.tokens and stops_there)
    return agrees


@contextlib.contextmanager
def trained_model(source: ExportSource) -> Iterator[Model]:
    """The source's Model, or else its run or adapter loaded for the length of the block."""
    if source.model:
        yield source.model
        return
    names = ("model", "revision", "device", "dtype", "trust_remote_code")
    changes = {name: getattr(source.recipe, name) for name in names}
    if source.peft_adapter:
        changes["quantization"] = source.recipe.quantization
        model = reopening.load_adapter(source.peft_adapter.source, ignore, changes, if_room=True)
    else:
        model = reopening.load_run(_reopened_run(source), ignore, changes, if_room=True)
    try:
        yield model
    finally:
        model.unload()


def _reopened_run(source: ExportSource) -> Run:
    assert source.run is not None
    return Run.open(source.run.directory)


@torch.no_grad()
def _log_probs_in_step(stepper: Stepper, row: CheckPrompt) -> Tensor:
    """One row's log-probabilities from a loaded Model, whose own tower gives the images' features."""
    if row.inputs is None:
        return _log_probs(stepper.module, [row.ids], stepper.device)[0]
    positions = np.arange(len(row.ids))
    images = stepper.images([(row.inputs, positions)], positions[None])
    input_ids = images.text_ids(torch.tensor([row.ids], device=stepper.device))
    with swapped(stepper.backbone, "forward", taking_images(stepper.backbone)):
        return _log_probs_behind_images(stepper.module, row.inputs, input_ids, {"images": images})


def _stock_log_probs(
    module: PreTrainedModel, rows: list[CheckPrompt], processor: Callable[[], ProcessorMixin]
) -> list[Tensor]:
    """The rows' log-probabilities from stock transformers. Those of a row with images begin after the last image."""
    text_rows = [row.ids for row in rows if row.inputs is None]
    of_text = iter(_log_probs(module, text_rows, _CPU) if text_rows else ())
    results = []
    for row in rows:
        if row.inputs is None:
            results.append(next(of_text))
        else:
            arguments = _image_arguments(processor(), row.inputs, len(row.ids))
            results.append(_log_probs_behind_images(module, row.inputs, torch.tensor([row.ids]), arguments))
    return results


def _processor_in(source: ExportSource, folder: Path) -> ProcessorMixin:
    """An export's own processor. If it has lost the size of training, its pictures do not fit the rows' tokens."""
    return Processors(str(folder.absolute()), None, source.recipe.trust_remote_code).at(None)


def _image_arguments(processor: ProcessorMixin, inputs: RowInputs, length: int) -> dict[str, object]:
    """What a processor gives for a row's images, besides the token ids."""
    pictures = [image.file.open() for image in inputs.images]
    given = processor(text=[processor.image_token * len(pictures)], images=[pictures], return_tensors="pt")
    is_image = torch.zeros(1, length, dtype=torch.long)
    for image in inputs.images:
        is_image[0, image.places] = 1
    names = given.keys() - {"input_ids", "attention_mask"}
    return {name: is_image if name.endswith("token_type_ids") else given[name] for name in names}


@torch.no_grad()
def _log_probs_behind_images(
    module: PreTrainedModel, inputs: RowInputs, input_ids: Tensor, arguments: dict[str, object]
) -> Tensor:
    """From the last image's last token on. Logits for all of the images' tokens could take gigabytes."""
    kept = input_ids.shape[1] - int(inputs.images[-1].places[-1])
    mask = torch.ones_like(input_ids)
    output = module(input_ids=input_ids, attention_mask=mask, use_cache=False, logits_to_keep=kept, **arguments)
    return output.logits[0, -kept:].float().log_softmax(-1).cpu()


@torch.no_grad()
def _log_probs(module: PreTrainedModel, rows: list[list[int]], device: torch.device) -> list[Tensor]:
    """Run the rows as one batch, and give (tokens, vocabulary) for each, on the CPU."""
    # Padding after a row's end cannot change what a causal model predicts before it, so it needs no mask.
    width = max(map(len, rows))
    input_ids = torch.tensor([row + row[-1:] * (width - len(row)) for row in rows], device=device)
    inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), "use_cache": False}
    head = module.get_output_embeddings()
    has_per_layer_inputs = getattr(module.config.get_text_config(), "hidden_size_per_layer_input", None)
    if head.weight.is_meta and has_per_layer_inputs and family_in(module.config).blockwise_head:
        # In transformers 5.15, Gemma 4's outer class reads an embedding directly, which fails while that is on disk.
        hidden_states = language_model(module)(**inputs).last_hidden_state
        logits = Head.of(module).finish(head(hidden_states))
    else:
        logits = module(**inputs).logits
    return [row_logits[: len(row)].float().log_softmax(-1).cpu() for row_logits, row in zip(logits, rows, strict=True)]


# The trained model as hooks on the base model


def _can_run_from_disk(source: ExportSource) -> bool:
    """Whether `_AsTrainedHook` can stand in for all that training changed in the base model."""
    recipe = source.recipe
    if source.peft_adapter or recipe.new_tokens or recipe.lora_variant == "dora":
        return False
    quantizes_experts = recipe.quantize_experts and recipe.quantization in FOUR_BIT
    changes_experts = quantizes_experts or any(".experts" in layer for layer in source.lora)
    if changes_experts and expert_weights(skeleton_of(source.config, recipe.trust_remote_code)):
        return False
    return not hub.stored_quantization(source.config)


def _training_hooks(source: ExportSource) -> dict[str, _AsTrainedHook]:
    """A hook for each layer of the base model that the run quantized or adapted, by the layer's name."""
    run = _reopened_run(source)
    identity = run.record.identity
    scale = scale_of(identity["lora_alpha"], identity["lora_rank"], identity.get("lora_variant") == "rslora")
    paths = source.layer_paths
    weights = {renamed(key, paths): weight for key, weight in reopening.trained_weights(run, ignore).items()}
    lora = {}
    for key, lora_a in weights.items():
        if key.endswith(".lora_A.weight"):
            prefixed_layer = key.removesuffix(".lora_A.weight")
            lora[prefixed_layer.removeprefix(PEFT_PREFIX)] = (lora_a, weights[f"{prefixed_layer}.lora_B.weight"])
    quantized = {renamed(layer, paths) for layer in quantized_layers(source)}
    return {
        layer: _AsTrainedHook(source.recipe, lora.get(layer), scale, is_quantized=layer in quantized)
        for layer in quantized | lora.keys()
    }


class _AsTrainedHook(ModelHook):
    """Makes a linear layer of the base model compute as in training: quantized, and with LoRA's A and B beside it."""

    def __init__(self, recipe: Recipe, lora: tuple[Tensor, Tensor] | None, scale: float, *, is_quantized: bool) -> None:
        self._recipe = recipe
        self._lora = lora
        self._scale = scale
        self._is_quantized = is_quantized
        self._lora_output: Tensor | int = 0

    def pre_forward(
        self, layer: nn.Linear, *args: Tensor, **kwargs: object
    ) -> tuple[tuple[Tensor, ...], dict[str, object]]:
        if self._is_quantized:
            weight = layer.weight.data.to(self._recipe.device)
            weight = quantization_round_trip(weight, self._recipe, transposed=is_conv1d(layer))
            layer.weight.data = weight.to(layer.weight)
        if self._lora:
            lora_a, lora_b = self._lora
            self._lora_output = args[0] @ lora_a.T @ lora_b.T * self._scale
        return args, kwargs

    def post_forward(self, layer: nn.Linear, output: Tensor) -> Tensor:
        output = output + self._lora_output
        self._lora_output = 0
        return output


# A model whose weights stay on disk


@contextlib.contextmanager
def _model_on_disk(
    source: ExportSource, folder: Path, scratch: Path, rows: list[CheckPrompt]
) -> Iterator[PreTrainedModel]:
    """Load `folder` in stock transformers to compute in fp32, with each weight left on disk until its layer runs."""
    trusted = source.recipe.trust_remote_code
    skeleton = skeleton_of(hub.load_config(str(folder), trust_remote_code=trusted), trusted, whole=True)
    model_class, config = text_only_class(skeleton, "eager", hidden=[])
    device_map = {"": "disk", "no layer": "cpu"}  # accelerate up to 1.14 refuses a map of only "disk".
    if any(row.inputs for row in rows):
        model_class, device_map = type(skeleton), _device_map_for_images(skeleton)
    # Asked for another dtype than the files', transformers reads and converts every weight while it loads.
    stored_dtype = max(WeightFiles(folder).layout.values(), key=Tensor.numel).dtype
    # Weights that transformers rearranges while loading, such as experts, are written out again, to this folder.
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=scratch) as offload_folder, without_hub_kernels():
        with _loading_quietly():
            module, loading_info = model_class.from_pretrained(
                folder,
                config=config,
                dtype=stored_dtype,
                use_kernels=False,
                device_map=device_map,
                offload_folder=offload_folder,
                output_loading_info=True,
            )
        if loading_info["missing_keys"]:
            raise ToolkitError(f"transformers finds no {min(loading_info['missing_keys'])} in it.")
        _forget_tied_weights(module)
        if hub.is_multimodal(config):
            _report_cpu_as_device(module)
        yield module.float()  # From here on, each weight is cast as it comes from the disk.


def _device_map_for_images(skeleton: PreTrainedModel) -> dict[str, str]:
    """All on disk but the vision tower and Gemma 4's embeddings, whose weights are read outside their own forward."""
    in_memory = vision_parts(skeleton)
    if getattr(skeleton.config.get_text_config(), "hidden_size_per_layer_input", None):
        tied = (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
        in_memory += [name for name, part in skeleton.named_modules() if part in tied]
    parents = {name.rsplit(".", depth)[0] for name in in_memory for depth in range(1, name.count(".") + 1)} | {""}
    return {
        name: "cpu" if name in in_memory else "disk"
        for name, _ in skeleton.named_modules()
        if name not in parents and name.rpartition(".")[0] in parents
    }


@contextlib.contextmanager
def _loading_quietly() -> Iterator[None]:
    """Hide transformers' progress bars, and what accelerate has to say about a model that is all on disk."""
    accelerate_log = logging.getLogger("accelerate.big_modeling")
    with bars_as_events(ignore), swapped(accelerate_log, "disabled", True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The following device_map keys do not match")
        yield


def _forget_tied_weights(module: nn.Module) -> None:
    """Clear accelerate's record of tied weights. Up to 1.14, it takes all weights on disk for tied ones."""
    for submodule in module.modules():
        hook = vars(submodule).get("_hf_hook")
        if getattr(hook, "tied_params_map", None):
            vars(hook).update(tied_params_map=None, tied_params_names=set())


def _report_cpu_as_device(module: nn.Module) -> None:
    """Give each model in `module` a first parameter on the CPU, since some send their inputs to that one's device."""
    from transformers import PreTrainedModel

    for submodule in module.modules():
        if isinstance(submodule, PreTrainedModel) and not list(submodule.parameters(recurse=False)):
            submodule.register_parameter("on_the_cpu", nn.Parameter(torch.zeros(1)))
