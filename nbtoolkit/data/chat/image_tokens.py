"""The tokens that stand for images in a row, and `RowInputs`, which says whose features belong on which of them.

A chat template writes one placeholder for an image. The model's processor turns that into a run of tokens, whose
length depends only on the picture's size. So a blank picture of each size serves, and tokenising opens no file.
"""

from __future__ import annotations

import functools
import hashlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import setting
from nbtoolkit.data.chat.template import Refused
from nbtoolkit.data.images import ImageFile
from nbtoolkit.pretrained.processors import Processors


class Expansion(NamedTuple):
    """What the processor makes of a picture of some size."""

    text: str
    """It takes the placeholder's place."""
    tokens: int
    """How many of its tokens get the image's features. Others mark the image's ends and its tiles."""
    grid: tuple[int, int] | None
    """For Qwen: in how many rows and columns those tokens lie."""
    pixel_shape: tuple[int, ...]
    """The shape of `pixel_values`."""


@dataclass(frozen=True, eq=False)
class PlacedImage:
    """An image in a sequence of tokens."""

    file: ImageFile
    image_size: int
    expansion: Expansion
    places: np.ndarray
    """The indices of the tokens that get its features."""

    @property
    def digest(self) -> str:
        """Equal for images that have the same features."""
        return hashlib.sha256(f"{self.file.digest} {self.image_size}".encode()).hexdigest()


@dataclass(frozen=True, eq=False)
class RowInputs:
    """What the model needs for a row besides its token ids: its images."""

    images: tuple[PlacedImage, ...]

    @property
    def digest(self) -> str:
        """Equal for equal inputs."""
        return hashlib.sha256("".join(image.digest for image in self.images).encode()).hexdigest()

    def grid_positions(self, length: int) -> np.ndarray:
        """Qwen's rotary positions of the first tokens, as (3, length): in time, down and across.

        Text counts up in all three. An image's tokens count its rows and columns, from the position where it starts.
        """
        positions = np.tile(np.arange(length), (3, 1))
        for image in self.images:
            assert image.expansion.grid is not None
            start = positions[0, image.places[0]]
            positions[:, image.places] = start + np.indices((1, *image.expansion.grid)).reshape(3, -1)
            positions[:, image.places[-1] + 1 :] -= len(image.places) - max(image.expansion.grid)
        return positions

    @property
    def position_shift(self) -> int:
        """What to add to the index of a token behind all images, for its rotary position."""
        return sum(max(image.expansion.grid) - len(image.places) for image in self.images if image.expansion.grid)


@dataclass(frozen=True)
class ImageTokens:
    """Writes images into the text and the tokens of one model's rows."""

    processors: Processors
    image_size: int | None
    """None gives each picture the size that "auto" would choose for it alone."""

    def expanded(self, texts: Sequence[str], images: Sequence[ImageFile]) -> list[str]:
        """The pieces of a rendered conversation, with each placeholder as its image's tokens. May raise `Refused`.

        A sequence that ends with an earlier turn has only the first of the `images`.
        """
        placeholder = self.processors.placeholder
        remaining = iter(images)
        pieces = []
        for text in texts:
            first, *others = text.split(placeholder)
            for other in others:
                image = next(remaining, None)
                if image is None:
                    raise Refused(f"it writes {placeholder} where there is no image")
                first += self._expansion(image).text + other
            pieces.append(first)
        return pieces

    def inputs(self, ids: Sequence[int] | np.ndarray, images: Sequence[ImageFile]) -> RowInputs | None:
        """Find the images among a sequence's ids. The later ones may be missing. None if all are."""
        if not images:
            return None
        places = np.flatnonzero(np.asarray(ids) == self.processors.config.image_token_id)
        placed = []
        for image in images:
            if len(places):
                expansion = self._expansion(image)
                placed.append(PlacedImage(image, self._size_for(image), expansion, places[: expansion.tokens]))
                places = places[expansion.tokens :]
        if len(places) or any(len(image.places) < image.expansion.tokens for image in placed):
            raise ToolkitError(
                f"The tokenizer of {self.processors.model} does not write images as its processor does, or a text "
                "spells its image token. Use the model's own tokenizer."
            )
        return RowInputs(tuple(placed)) if placed else None

    def require_written(self, texts: Sequence[str], images: Sequence[ImageFile]) -> None:
        """Refuse a whole conversation's text if the chat template has left an image out."""
        if sum(text.count(self.processors.placeholder) for text in texts) < len(images):
            way_out = setting("chat_template", verb="set") + " to one that takes image parts"
            raise Refused(f"it does not write {self.processors.placeholder} for each image (" + way_out + ")")

    def _size_for(self, image: ImageFile) -> int:
        return self.image_size or self.processors.size_rule.auto([max(image.size)])[0]

    def _expansion(self, image: ImageFile) -> Expansion:
        image_size = self._size_for(image)
        of_size = functools.partial(_expansion, self.processors, id(self.processors.config), image_size)
        scale = self.processors.size_rule.surely_scaled_down(image_size) / min(image.size)
        try:
            if scale < 0.5:  # Only its shape counts then. A slightly taller and a wider small one are much quicker.
                width, height = (round(side * scale) for side in image.size)
                taller = of_size((width, height + 2 + 2 * height // width))
                if taller == of_size((width + 2 + 2 * width // height, height)):
                    return taller
            return of_size(image.size)
        except ValueError as error:
            raise Refused(f"its processor does not take the image {image.path}: {error}") from None


@functools.lru_cache(maxsize=2**16)
def _expansion(processors: Processors, config_id: int, image_size: int, size: tuple[int, int]) -> Expansion:
    """Process a blank picture of this size, as cheaply as can be. `config_id` only keys the cache."""
    result = processors.process(
        Image.new("RGB", size), image_size, resample=Image.Resampling.NEAREST, do_normalize=False
    )
    processor = processors.at(image_size)
    image_token_id = processors.config.image_token_id
    ids = result["input_ids"][0].tolist()
    if image_token_id not in ids:
        raise ValueError(f"it writes no token {image_token_id}, which config.json names for images")
    grid = None
    if "image_grid_thw" in result:
        _, rows, columns = (result["image_grid_thw"][0] // processor.image_processor.merge_size).tolist()
        grid = rows, columns
    text = processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    return Expansion(sys.intern(text), ids.count(image_token_id), grid, tuple(result["pixel_values"].shape))
