"""What images add to a plan: their size, and the vision tower's memory and work.

The images' tokens need nothing here. They are in the rows, and count as any others.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from dataclasses import dataclass

from torch import nn

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import setting
from nbtoolkit.common.units import GIB, format_bytes
from nbtoolkit.data import Data, Examples, Tokenized
from nbtoolkit.data.chat.image_tokens import Expansion
from nbtoolkit.methods import method_named
from nbtoolkit.pretrained import modules
from nbtoolkit.pretrained.processors import Processors
from nbtoolkit.recipe import Recipe

FEATURE_BUDGET = 1 * GIB
"""The RAM in which a process keeps the features of images. Those beyond it are computed in each epoch."""

# For each patch, one layer of a tower holds so many tensors of its hidden size and of its MLP's width at once.
_TENSORS_WITHOUT_GRADIENT = (6, 2)
_TENSORS_WITH_GRADIENT = (14, 4)
# A trained tower runs forward, forward again from its checkpoints, and backward.
_PASSES_WITH_GRADIENT = 3.3


def choose_image_size(recipe: Recipe, data: Data, inherited: int | None) -> tuple[int, str]:
    """The `image_size` for rows with images, and the reason. `inherited` is that of `start_from`."""
    method_named(recipe.method).check_images(data)
    size_rule = Processors.of(recipe).size_rule
    if recipe.image_size != "auto":
        size_rule.settings(recipe.image_size)  # It refuses a size that it cannot meet.
        return recipe.image_size, "As asked."
    if inherited:
        return inherited, "As in the adapter of " + setting("start_from") + "."
    return size_rule.auto([max(image.size) for image in data.images])


@dataclass(frozen=True)
class TowerSizes:
    """The vision tower with its projector."""

    parameters: int
    linears: tuple[str, ...]
    """The full names of the layers that `train_vision` adapts."""
    sides: int
    """The inputs and outputs of all those."""
    layers: int
    layer_parameters: int
    hidden: int
    mlp_width: int
    heads: int
    patch_values: int
    """How many numbers of `pixel_values` make one patch."""
    feature_width: int
    """How many numbers an image's features have for each token."""


@dataclass(frozen=True)
class ImageWork:
    """What the estimates need to know about a run's images. A patch is a token of the vision tower."""

    tower: TowerSizes
    is_trained: bool
    most_patches: int = 0
    """Those of the largest image."""
    attended_patches: int = 0
    """The most that attend to one another: those of a tile, or of a whole image."""
    patches_per_token: float = 0
    """The most that a row has for each of its tokens."""
    epoch_patches: int = 0
    distinct_patches: int = 0
    distinct_tokens: int = 0

    @classmethod
    def of(cls, recipe: Recipe, examples: Examples | None) -> ImageWork | None:
        """None for a run that needs no tower."""
        has_images = isinstance(examples, Tokenized) and examples.has_images
        if not (has_images or recipe.train_vision):
            return None
        if recipe.train_vision and recipe.lora_dropout:
            way_out = setting("lora_dropout=0", verb="Set") + ", or leave the tower frozen."
            raise ToolkitError("An adapter on the vision tower takes no dropout. " + way_out)
        tower = tower_sizes(recipe)
        if examples is None:
            return cls(tower, is_trained=True)
        if not has_images:
            if recipe.start_from:  # Its adapter's part on the tower is carried along.
                return cls(tower, is_trained=True)
            way_out = setting("train_vision=False", verb="Set") + ", or read the rows with their images."
            raise ToolkitError("The vision tower cannot be trained on rows without images. " + way_out)

        assert isinstance(examples, Tokenized)
        expansions: dict[str, Expansion] = {}
        uses: Counter[str] = Counter()
        patches_per_token = 0.0
        for row in examples:
            images = row.inputs.images if row.inputs else ()
            expansions |= {image.digest: image.expansion for image in images}
            uses.update(image.digest for image in images)
            values = sum(math.prod(image.expansion.pixel_shape) for image in images)
            patches_per_token = max(patches_per_token, values / tower.patch_values / len(row.input_ids))
        shapes = {digest: expansion.pixel_shape for digest, expansion in expansions.items()}
        patches = {digest: math.prod(shape) // tower.patch_values for digest, shape in shapes.items()}
        # Tiles come as (..., 3, height, width), and a whole image as a list of patches.
        attended = (math.prod(shape[-3:]) // tower.patch_values for shape in shapes.values())
        return cls(
            tower,
            recipe.train_vision,
            most_patches=max(patches.values(), default=0),
            attended_patches=max(attended, default=0),
            patches_per_token=patches_per_token,
            epoch_patches=sum(patches[digest] * count for digest, count in uses.items()),
            distinct_patches=sum(patches.values()),
            distinct_tokens=sum(expansion.tokens for expansion in expansions.values()),
        )

    def reason(self, size: int) -> str:
        """The plan's line on `train_vision`. `size` is the bytes of one number, here and below."""
        tower = f"The vision tower takes {format_bytes(self.tower.parameters * size)}, unquantized."
        if self.is_trained:
            return f"{tower} Its linear layers get adapters, so it runs on every image in every epoch."
        kept = f"{format_bytes(self.kept_bytes(size))} of RAM"
        if self._kept_share(size) == 1:
            return f"{tower} It is frozen, so each image's features are computed once, and kept in {kept}."
        share = f"{self._kept_share(size):.0%}"
        return f"{tower} It is frozen, so the features of {share} of the images are kept for later epochs, in {kept}."

    def kept_bytes(self, size: int) -> int:
        """The RAM for the images' features."""
        return 0 if self.is_trained else min(FEATURE_BUDGET, self.distinct_tokens * self.tower.feature_width * size)

    def layer_bytes(self, size: int, *, quadratic_attention: bool) -> float:
        """What one layer of the tower holds while it works on the largest image."""
        tower = self.tower
        hidden_tensors, mlp_tensors = _TENSORS_WITH_GRADIENT if self.is_trained else _TENSORS_WITHOUT_GRADIENT
        for_each_patch = (hidden_tensors * tower.hidden + mlp_tensors * tower.mlp_width + tower.patch_values) * size
        if quadratic_attention:
            for_each_patch += tower.heads * self.attended_patches * (4 + 2 * size)
        return self.most_patches * for_each_patch

    def saved_bytes(self, tokens: int, size: int) -> float:
        """The checkpoints of a trained tower, for a micro-batch of so many tokens."""
        tower = self.tower
        for_each_patch = ((tower.layers + 3) * tower.hidden + tower.patch_values) * size
        return tokens * self.patches_per_token * for_each_patch if self.is_trained else 0

    def flops(self, epochs: float, size: int) -> tuple[float, float]:
        """The tower's work in so many epochs: in its linear layers, and in its attention."""
        patches = epochs * self.epoch_patches
        if self.is_trained:
            patches *= _PASSES_WITH_GRADIENT
        else:
            patches -= self._kept_share(size) * max(0, patches - self.distinct_patches)
        tower = self.tower
        return 2 * patches * tower.layer_parameters, 4 * patches * self.attended_patches * tower.layers * tower.hidden

    def _kept_share(self, size: int) -> float:
        return min(1, FEATURE_BUDGET / max(1, self.distinct_tokens * self.tower.feature_width * size))


def tower_sizes(recipe: Recipe) -> TowerSizes:
    processors = Processors.of(recipe)
    return _measure_tower(processors, id(processors.config))


@functools.lru_cache(maxsize=8)
def _measure_tower(source: Processors, config_id: int) -> TowerSizes:
    """Measure the tower on the meta device. `config_id` only keys the cache."""
    whole = modules.skeleton_of(source.config, source.trust_remote_code, whole=True)
    parts = {name: whole.get_submodule(name) for name in modules.vision_parts(whole)}
    inside = [named for name, part in parts.items() for named in part.named_modules(prefix=name)]
    linears = {name: module for name, module in inside if type(module) is nn.Linear}
    layers = modules.tower_layers(parts.values())
    vision = source.config.vision_config
    later_layers = len(getattr(vision, "deepstack_visual_indexes", None) or ())
    return TowerSizes(
        parameters=sum(map(_parameters, parts.values())),
        linears=tuple(linears),
        sides=sum(linear.in_features + linear.out_features for linear in linears.values()),
        layers=len(layers),
        layer_parameters=_parameters(layers),
        hidden=vision.hidden_size,
        mlp_width=vision.intermediate_size,
        heads=getattr(vision, "num_attention_heads", None) or vision.num_heads,
        patch_values=3 * vision.patch_size**2 * getattr(vision, "temporal_patch_size", 1),
        feature_width=source.config.get_text_config().hidden_size * (1 + later_layers),
    )


def _parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
