"""`Tower`: a multimodal model's vision tower and projector, which turn an image into features for its tokens.

They are loaded beside the language model at the first image, so text alone never pays for them. They stay unquantized.
While they have no adapter, an image's features are computed once and kept in RAM, up to `FEATURE_BUDGET`.
"""

from __future__ import annotations

import copy
import functools
import inspect
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.libraries import without_hub_kernels
from nbtoolkit.data.chat.image_tokens import PlacedImage
from nbtoolkit.hardware.memory import trim_heap
from nbtoolkit.planning import Plan
from nbtoolkit.planning.vision import FEATURE_BUDGET
from nbtoolkit.pretrained import hub, modules
from nbtoolkit.pretrained.checkpoint import PretrainedWeights
from nbtoolkit.pretrained.processors import Processors
from nbtoolkit.step.randomness import OwnGenerators

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput


class Tower:
    """The `ImageEncoder` of one Model. The step's worker threads may call it at once."""

    def __init__(self, plan: Plan, processors: Processors) -> None:
        self.config = processors.config
        self.processors = processors
        self.parts: dict[str, nn.Module] = {}
        """The loaded modules, by their names in the checkpoint's own class."""
        self._device = torch.device(plan.device)
        self._dtype = torch.float32 if plan.blueprint.options.widen else modules.TORCH_DTYPES[plan.compute_dtype]
        self._attention = "eager" if plan.attention == "eager" else "sdpa"
        self._whole: PreTrainedModel | None = None
        self._is_trained = False
        self._kept: dict[str, tuple[str, Tensor]] = {}
        """By an image's digest: that of its file, and its features."""
        self._kept_bytes = 0
        self._lock = threading.Lock()

    def features(self, image: PlacedImage) -> Tensor:
        """(tokens, 1 + layers, hidden size): the image's embeddings, and what is added after the first layers."""
        if self._is_trained:
            return self._computed_with_adapter(image)
        if image.digest in self._kept:
            return self._kept[image.digest][1].to(self._device)
        with torch.no_grad():
            features = self._computed(image)
        with self._lock:
            if self._kept_bytes + features.nbytes <= FEATURE_BUDGET and image.digest not in self._kept:
                self._kept[image.digest] = image.file.digest, features.cpu()
                self._kept_bytes += features.nbytes
        return features

    def keep_only(self, file_digests: Iterable[str]) -> None:
        """Forget the features of all other files, so that a run has the whole budget."""
        wanted = set(file_digests)
        self._kept = {digest: kept for digest, kept in self._kept.items() if kept[0] in wanted}
        self._kept_bytes = sum(features.nbytes for _, features in self._kept.values())

    def load(self) -> PreTrainedModel:
        """Read the weights if that is yet to do. Returns the checkpoint's own class, in which only `parts` have any."""
        with self._lock:
            if self._whole is None:
                self._whole = self._read()
            return self._whole

    def attach_to(self, model: PreTrainedModel) -> None:
        """Make the parts modules of the language model's class, so that peft adapts and saves them with it.

        From then on each layer is computed again for its gradient, and no features are kept.
        """
        self.load()
        for name, part in self.parts.items():
            path, _, attribute = name.rpartition(".")
            owner = model.get_submodule(path)
            vars(owner).pop(attribute, None)  # Where the class has this part, it is hidden and empty.
            setattr(owner, attribute, part)
        for layer in modules.tower_layers(self.parts.values()):
            vars(layer)["forward"] = functools.partial(
                checkpoint, type(layer).forward, layer, use_reentrant=False, preserve_rng_state=False
            )
        self._is_trained = True
        self.keep_only(())

    def detach_from(self, model: PreTrainedModel) -> None:
        """Undo `attach_to`, once the adapter is off."""
        if self._is_trained:
            for layer in modules.tower_layers(self.parts.values()):
                del layer.forward
            for name, part in self.parts.items():
                modules.hide(model, name)
                part.eval()
        self._is_trained = False

    def _computed_with_adapter(self, image: PlacedImage) -> Tensor:
        """Compute the features. On a CPU, trim the heap after the forward pass and before the backward pass.

        The layers' checkpoints pin the freed tensors between them, which would take several times their own RAM.
        """
        features = self._computed(image)
        if features.is_cpu and features.requires_grad:
            trim_heap()
            features.register_hook(lambda gradient: trim_heap())
        return features

    def _computed(self, image: PlacedImage) -> Tensor:
        whole = self.load()
        encode = getattr(whole.base_model, "get_image_features", None) or whole.get_image_features
        accepted = inspect.signature(encode).parameters
        inputs: dict[str, object] = {
            name: tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)
            for name, tensor in self.processors.process(image.file.open(), image.image_size).items()
            if name in accepted
        }
        # In older releases of transformers, Llama 4 needs this argument, and leaves its projector to the caller.
        if "vision_feature_select_strategy" in accepted:
            inputs["vision_feature_select_strategy"] = self.config.vision_config.vision_feature_select_strategy
        with modules.autocast(self._device, self._dtype):
            output = encode(**inputs, return_dict=True)
            if output.pooler_output is None:
                output.pooler_output = whole.multi_modal_projector(output.last_hidden_state)
        features = _by_token(output)
        if (len(features), features.shape[-1]) != (len(image.places), self.config.get_text_config().hidden_size):
            raise ToolkitError(
                f"The vision tower of {self.processors.model} gives features of {tuple(features.shape)} for "
                f"{len(image.places)} image tokens. Use the model's own processor files."
            )
        return features

    def _read(self) -> PreTrainedModel:
        from accelerate import init_empty_weights
        from transformers import AutoModelForImageTextToText

        source = self.processors
        config = copy.deepcopy(source.config)
        vars(config).pop("quantization_config", None)
        attention = dict.fromkeys(["", *config.sub_configs], "eager") | {"vision_config": self._attention}
        # Unlike the meta device, this leaves the buffers that are in no file with their values.
        with init_empty_weights(include_buffers=False), OwnGenerators(0), without_hub_kernels():
            whole = AutoModelForImageTextToText.from_config(config, dtype=self._dtype, attn_implementation=attention)
        folder = hub.download(source.model, revision=source.revision, trust_remote_code=source.trust_remote_code)
        if not folder:
            raise ToolkitError(f"The files of {source.model} are gone, and images need them. Put them back.")
        files = PretrainedWeights(folder, self.config, whole)
        parts = {name: whole.get_submodule(name) for name in modules.vision_parts(whole)}
        for name, part in parts.items():
            empty = part.state_dict()
            if missing := [f"{name}.{key}" for key in empty if f"{name}.{key}" not in files.shapes]:
                raise ToolkitError(
                    f"The files of {source.model} lack {len(missing)} of its vision weights, such as {missing[0]}. "
                    "Choose a complete model, or leave the images out."
                )
            weights = {key: files.tensor(f"{name}.{key}", empty[key].dtype, self._device) for key in empty}
            part.load_state_dict(weights, assign=True)
            part.to(self._device).requires_grad_(False).eval()
        self.parts = parts
        return whole


def _by_token(output: ModelOutput) -> Tensor:
    """Bring one image's output into the shape of `features`. Families split it by image or by tile, or not at all."""
    layers = []
    for layer in (output.pooler_output, *(output.get("deepstack_features") or ())):
        layers.append(torch.cat([part.reshape(-1, part.shape[-1]) for part in layer]))
    return torch.stack(layers, 1)
