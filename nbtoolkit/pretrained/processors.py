"""A multimodal model's processor: loading it, setting it to an `image_size`, and saving it with that size.

The size is applied through the processor's own settings alone. So with the saved files, stock transformers prepares
every picture as training did. Each family limits its pictures in another way, and has a `SizeRule` for that.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import json
import math
import statistics
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import setting
from nbtoolkit.pretrained import hub
from nbtoolkit.pretrained.families import IMAGE_FAMILIES
from nbtoolkit.recipe import SMALLEST_IMAGE_SIZE, Recipe

if TYPE_CHECKING:
    from PIL import Image
    from transformers import BaseImageProcessor, BatchFeature, PretrainedConfig, ProcessorMixin

Settings = dict[str, Any]
"""Fields of an image processor's config."""

LARGEST_AUTO_SIZE = 1024
_CONFIG_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# Older Qwen configs have these, and they outrank "size".
_OLD_LIMITS = ("min_pixels", "max_pixels")
_GEMMA4_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)
# A processor's tokenizer must not be called by two of the step's worker threads at once.
_processing = threading.Lock()


@dataclass(frozen=True)
class Processors:
    """The processor of one model, at any `image_size`. Nothing is read until it is needed."""

    model: str
    """A Hub name, or a folder as an absolute path."""
    revision: str | None = None
    trust_remote_code: bool = False

    @classmethod
    def of(cls, recipe: Recipe) -> Processors:
        return cls(hub.locate(recipe.model), recipe.revision, recipe.trust_remote_code)

    @functools.cached_property
    def config(self) -> PretrainedConfig:
        """The model's config. It is an error if nbtoolkit cannot give this model images."""
        config = hub.load_config(self.model, revision=self.revision, trust_remote_code=self.trust_remote_code)
        if config.model_type in IMAGE_FAMILIES:
            return config
        cause = "takes no images" if not hub.is_multimodal(config) else "takes images in a way that is not known here"
        raise ToolkitError(
            f"{self.model} ({config.model_type}) {cause}. Choose a model of the type {', '.join(IMAGE_FAMILIES)}, "
            "such as HuggingFaceTB/SmolVLM-256M-Instruct, or leave the images out."
        )

    @property
    def size_rule(self) -> SizeRule:
        return _size_rule_of(self.at(None).image_processor)

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""
        return str(getattr(self.at(None), IMAGE_FAMILIES[self.config.model_type].placeholder))

    def process(self, picture: Image.Image, image_size: int, **options: object) -> BatchFeature:
        """What the processor gives for one picture and its placeholder."""
        processor = self.at(image_size)
        options |= {"add_special_tokens": False, "return_tensors": "pt"}
        with _processing:
            return processor(text=[self.placeholder], images=[[picture]], **options)

    def at(self, image_size: int | None) -> ProcessorMixin:
        """The stock processor at this size, or at its own. It has its own tokenizer, and takes no video or sound."""
        if image_size is None:
            return _own_processor(self, id(self.config))
        return _processor_at(self, id(self.config), image_size)

    def save(self, folder: Path, image_size: int) -> None:
        """Write the processor's configs, with this size, into a folder that gets the tokenizer too."""
        settings = self.size_rule.settings(image_size)
        source = hub.local_snapshot(self.model, revision=self.revision)
        assert source is not None  # The processor was read from there.
        for name in _CONFIG_FILES:
            if not (source / name).is_file():
                continue
            config = json.loads((source / name).read_bytes())
            config.pop("chat_template", None)  # The tokenizer's is that of training.
            if name == "preprocessor_config.json":
                config = _with_settings(config, settings)
            elif "image_processor" in config:
                config["image_processor"] = _with_settings(config["image_processor"], settings)
            (folder / name).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


# Sizes


@dataclass(frozen=True)
class SizeRule:
    """How a processor limits its pictures. This one only ever scales them down, to a longest side, as Pixtral's."""

    own: BaseImageProcessor
    """The image processor as the model's files have it."""

    def settings(self, image_size: int) -> Settings:
        return {"size": {"longest_edge": image_size}}

    def auto(self, longest_sides: Sequence[int]) -> tuple[int, str]:
        """The size for pictures with these longest sides, and the reason."""
        largest = max(longest_sides)
        limit = min(LARGEST_AUTO_SIZE, self._own_limit())
        if largest > limit:
            return limit, f"The largest picture has {largest:,} pixels a side, and more costs much time and memory."
        return self._covering(largest), f"The largest picture has {largest:,} pixels a side, so none is scaled down."

    def surely_scaled_down(self, image_size: int) -> int:
        """A shorter side from which on a picture's tokens depend on its shape alone."""
        return image_size + 1

    def _own_limit(self) -> int:
        return int(self.own.size["longest_edge"])

    def _covering(self, side: int) -> int:
        return max(side, SMALLEST_IMAGE_SIZE)


class _ByArea(SizeRule):
    """Qwen limits a picture's area, so it keeps as many pixels as a square of the size has."""

    def settings(self, image_size: int) -> Settings:
        area = max(image_size, self._token_side) ** 2
        return {"size": {"shortest_edge": min(area, self.own.size["shortest_edge"]), "longest_edge": area}}

    def surely_scaled_down(self, image_size: int) -> int:
        return max(image_size, self._token_side) + self._token_side

    @property
    def _token_side(self) -> int:
        return int(self.own.patch_size * self.own.merge_size)

    def _own_limit(self) -> int:
        return math.isqrt(self.own.size["longest_edge"])

    def _covering(self, side: int) -> int:
        side = max(side, math.isqrt(self.own.size["shortest_edge"]))
        return math.ceil(side / self._token_side) * self._token_side


class _ByTokens(SizeRule):
    """Gemma 4 scales every picture to one of five budgets of tokens. It gets the least that holds such a square."""

    def settings(self, image_size: int) -> Settings:
        enough = [budget for budget in _GEMMA4_TOKEN_BUDGETS if self._side_of(budget) >= image_size]
        return {"max_soft_tokens": min(enough, default=max(_GEMMA4_TOKEN_BUDGETS))}

    def _side_of(self, budget: int) -> int:
        return int(math.sqrt(budget) * self.own.patch_size * self.own.pooling_kernel_size)

    def _own_limit(self) -> int:
        return self._side_of(self.own.max_soft_tokens)


class _ByTiles(SizeRule):
    """SmolVLM scales every picture to the size, up as well as down, and cuts it into tiles."""

    @property
    def _tile(self) -> int:
        return int(self.own.max_image_size["longest_edge"])

    def auto(self, longest_sides: Sequence[int]) -> tuple[int, str]:
        usual = statistics.median_low(longest_sides)
        most_tiles = min(LARGEST_AUTO_SIZE, self._own_limit()) // self._tile
        tiles = max(1, min(round(usual / self._tile), most_tiles))
        result = "one tile" if tiles == 1 else f"up to {tiles} by {tiles} tiles"
        return tiles * self._tile, f"The usual picture has {usual:,} pixels a side, so each becomes {result}."


class _ByTileCount(_ByTiles):
    """Llama 4 limits the number of tiles."""

    def settings(self, image_size: int) -> Settings:
        return {"max_patches": math.ceil(image_size / self._tile) ** 2}

    def surely_scaled_down(self, image_size: int) -> int:
        return image_size + self._tile

    @property
    def _tile(self) -> int:
        return int(self.own.size["height"])

    def _own_limit(self) -> int:
        return math.isqrt(self.own.max_patches) * self._tile


class _Fixed(SizeRule):
    """Gemma 3 scales every picture to one square."""

    def settings(self, image_size: int) -> Settings:
        if image_size < self._own_limit():
            raise ToolkitError(
                setting(f"image_size={image_size}")
                + f' cannot be met: this model scales every picture to {self._own_limit()} pixels a side. Use "auto".'
            )
        return {}

    def auto(self, longest_sides: Sequence[int]) -> tuple[int, str]:
        return self._own_limit(), "This model scales every picture to that size."

    def _own_limit(self) -> int:
        return int(self.own.size["height"])


def _size_rule_of(own: BaseImageProcessor) -> SizeRule:
    """The SizeRule that suits an image processor, by the setting that only its kind has."""
    kinds = {
        "max_image_size": _ByTiles,
        "max_patches": _ByTileCount,
        "max_soft_tokens": _ByTokens,
        "merge_size": _ByArea,
    }
    for name, kind in kinds.items():
        if hasattr(own, name):
            return kind(own)
    return SizeRule(own) if own.size.get("longest_edge") else _Fixed(own)


def _with_settings(config: Settings, settings: Settings) -> Settings:
    return {name: value for name, value in config.items() if name not in _OLD_LIMITS} | settings


# Loading. A config's `id` only keys the caches, so that an edited model is read again.


@functools.lru_cache(maxsize=8)
def _processor_at(source: Processors, config_id: int, image_size: int) -> ProcessorMixin:
    own = _own_processor(source, config_id)
    config = _with_settings(own.image_processor.to_dict(), source.size_rule.settings(image_size))
    processor = object.__new__(type(own))
    vars(processor).update(vars(own), image_processor=type(own.image_processor).from_dict(config))
    return processor


@functools.lru_cache(maxsize=2)
def _own_processor(source: Processors, config_id: int) -> ProcessorMixin:
    """Load the processor without its parts for video and sound. `AutoProcessor` needs torchvision for those."""
    from transformers import AutoTokenizer
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    name = source.model
    options = {"revision": source.revision, "trust_remote_code": source.trust_remote_code}
    failure = f"Cannot load the image processor of {name}"
    advice = "Images need its preprocessor_config.json or processor_config.json, and for Llama 4 also torchvision."
    with hub.hub_errors(name, failure=failure, advice=advice), hub.without_bars():
        stock = _processor_class(IMAGE_FAMILIES[source.config.model_type].processor)
        accepted = inspect.signature(stock.__init__).parameters
        saved, _ = stock.get_processor_dict(name, revision=source.revision)
        arguments = {key: value for key, value in saved.items() if key in accepted}
        arguments |= dict.fromkeys(stock.get_attributes())
        arguments["image_processor"] = AutoImageProcessor.from_pretrained(name, **options)
        arguments["tokenizer"] = AutoTokenizer.from_pretrained(name, **options)
        lenient = type(stock.__name__, (stock,), {"check_argument_for_proper_class": lambda *part: None})
        return lenient(**arguments)


def _processor_class(name: str) -> type[ProcessorMixin]:
    """Import a processor's class. Pixtral's takes one helper from torchvision's backend, which Pillow's has too."""
    package, class_name = name.split(".")
    prefix = f"transformers.models.{package}"
    with contextlib.ExitStack() as stack:
        if package == "pixtral" and not importlib.util.find_spec("torchvision"):
            backend = f"{prefix}.image_processing_pixtral"
            sys.modules[backend] = importlib.import_module(f"{prefix}.image_processing_pil_pixtral")
            stack.callback(sys.modules.pop, backend)
        return getattr(importlib.import_module(f"{prefix}.processing_{package}"), class_name)
