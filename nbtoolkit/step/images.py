"""`BatchImages`: giving the language model the images of a micro-batch, as its family's multimodal class would.

Each image's features take the place of its tokens' embeddings. After that the tokens are like any others, so rows with
images pack, share a prefix and decode as text does. Three things differ by family: Qwen's positions, the features that
Qwen3-VL adds to its first layers, and Gemma's attention in both directions within an image.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nbtoolkit.data.chat.image_tokens import PlacedImage, RowInputs
from nbtoolkit.pretrained.families import IMAGE_FAMILIES
from nbtoolkit.pretrained.modules import swapped
from nbtoolkit.step.attention import Attend
from nbtoolkit.step.batches import DeviceArrays
from nbtoolkit.step.layers import Forward
from nbtoolkit.step.options import Scoring

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel


class ImageEncoder(Protocol):
    """A model's vision tower and projector."""

    config: PretrainedConfig
    """The whole model's."""

    def features(self, image: PlacedImage) -> Tensor:
        """(tokens, 1 + layers, hidden size): the image's embeddings, and what is added after the first layers."""


class BatchImages:
    """The images of one forward pass.

    Args:
        rows: For each row with images, its inputs and the flat index of each of its tokens in the batch.
        position_ids: Each token's index in its row, in the shape of the batch.
        is_real: False for padding on the left.
    """

    def __init__(
        self,
        encoder: ImageEncoder,
        rows: Sequence[tuple[RowInputs, np.ndarray]],
        position_ids: np.ndarray,
        is_real: np.ndarray | None = None,
    ) -> None:
        self._encoder = encoder
        self._family = IMAGE_FAMILIES[encoder.config.model_type]
        self._text_config = encoder.config.get_text_config()
        self._two_way_layers = self._family.two_way_layers(self._text_config)
        # Rows that share a prefix have its images in the same places. Each counts once.
        by_place = {places[image.places[0]]: (image, places) for inputs, places in rows for image in inputs.images}
        self._images = [by_place[place] for place in sorted(by_place)]

        image_numbers = np.full(position_ids.size, -1)
        for number, (image, places) in enumerate(self._images):
            image_numbers[places[image.places]] = number
        positions = np.tile(position_ids.ravel(), (3, 1))
        if self._family.grid_positions:
            for inputs, places in rows:
                positions[:, places] = inputs.grid_positions(len(places))
        self._arrays = DeviceArrays(
            places=np.flatnonzero(image_numbers >= 0),
            image_numbers=image_numbers.reshape(position_ids.shape),
            positions=positions.reshape(3, *position_ids.shape),
            is_real=np.ones(position_ids.shape, bool) if is_real is None else is_real,
        )

    def text_ids(self, input_ids: Tensor) -> Tensor:
        """The ids with padding for the images' tokens. Gemma 4 looks that up for each layer's own embeddings."""
        is_image = self._arrays.on(input_ids.device, "image_numbers") >= 0
        return input_ids.masked_fill(is_image, self._text_config.pad_token_id or 0)

    def arguments(self, backbone: PreTrainedModel, given: dict[str, Any]) -> dict[str, Any]:
        """Turn the arguments of the language model's forward for `text_ids` into those with the images."""
        arguments = dict(given)
        embeddings = arguments.get("inputs_embeds")
        if embeddings is None:
            input_ids = arguments.pop("input_ids")
            embeddings = backbone.get_input_embeddings()(input_ids)
            if getattr(self._text_config, "hidden_size_per_layer_input", 0):
                arguments["per_layer_inputs"] = backbone.get_per_layer_inputs(input_ids, embeddings)

        device = embeddings.device
        features = torch.cat([self._encoder.features(image) for image, _ in self._images]).to(embeddings)
        with_images = embeddings.flatten(0, 1).index_copy(0, self._arrays.on(device, "places"), features[:, 0])
        arguments["inputs_embeds"] = with_images.view_as(embeddings)
        if features.shape[1] > 1:
            arguments["visual_pos_masks"] = self._arrays.on(device, "image_numbers") >= 0
            arguments["deepstack_visual_embeds"] = features[:, 1:].unbind(1)
        if self._family.grid_positions:
            arguments["position_ids"] = self._arrays.on(device, "positions")
        if self._two_way_layers and "attend" not in arguments:
            arguments["attention_mask"] = self._two_way_masks(embeddings)
        return arguments

    @contextlib.contextmanager
    def in_generate(self, backbone: PreTrainedModel) -> Iterator[None]:
        """Give the images to the first pass of transformers' `generate`, and the right positions to the later ones."""
        passes = itertools.count()
        stock_forward = backbone.forward

        def forward(**arguments: Any) -> object:
            written = next(passes)
            if not written:
                arguments = self.arguments(backbone, arguments)
            elif self._family.grid_positions:
                arguments["position_ids"] = self._arrays.on(backbone.device, "positions")[..., -1:] + written
            return stock_forward(**arguments)

        with swapped(backbone, "forward", forward):
            yield

    # Attention in both directions within an image

    def two_way(self, attend: Attend) -> Attend:
        """Wrap a packed batch's causal attention, so that an image's tokens see all of that image."""
        if not self._two_way_layers:
            return attend
        blocks = []
        for image, places in self._images:
            seen = np.arange(image.places[-1] + 1)
            blocks.append(
                DeviceArrays(queries=places[image.places], keys=places[seen], ages=image.places[:, None] - seen)
            )

        def attend_within_images(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            output = attend(layer, query, key, value, scoring)
            if self._text_config.layer_types[layer] not in self._two_way_layers:
                return output
            of_images = torch.cat([_attention_of_image(block, query, key, value, scoring) for block in blocks])
            return output.index_copy(0, self._arrays.on(query.device, "places"), of_images.to(output.dtype))

        return attend_within_images

    def _two_way_masks(self, embeddings: Tensor) -> dict[str, Tensor]:
        """For padded rows: an additive mask of (rows, 1, queries, keys) for each type of layer."""
        device = embeddings.device
        numbers = self._arrays.on(device, "image_numbers")
        in_same_image = (numbers[:, :, None] == numbers[:, None]) & (numbers[:, None] >= 0)
        columns = torch.arange(numbers.shape[1], device=device)
        ages = columns[:, None] - columns
        is_causal = ((ages > 0) & self._arrays.on(device, "is_real")[:, None]) | (ages == 0)
        masks = {}
        for kind in set(self._text_config.layer_types):
            visible = is_causal | in_same_image if kind in self._two_way_layers else is_causal
            if kind == "sliding_attention":
                visible = visible & (ages < self._text_config.sliding_window)
            masks[kind] = embeddings.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)[:, None]
        return masks


def taking_images(backbone: PreTrainedModel) -> Forward:
    """The language model's forward with one more keyword, `images`: a `BatchImages`."""
    stock_forward = backbone.forward

    def forward(*args: object, images: BatchImages | None = None, **arguments: Any) -> object:
        return stock_forward(*args, **(images.arguments(backbone, arguments) if images else arguments))

    return forward


def _attention_of_image(block: DeviceArrays, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """Attend from one image's tokens to all of its row up to the image's end. Returns (tokens, heads, head size)."""
    device = query.device
    heads_per_key = query.shape[1] // key.shape[1]
    queries = query.index_select(0, block.on(device, "queries"))
    keys = key.index_select(0, block.on(device, "keys")).repeat_interleave(heads_per_key, 1)
    values = value.index_select(0, block.on(device, "keys")).repeat_interleave(heads_per_key, 1)
    output = functional.scaled_dot_product_attention(
        queries.transpose(0, 1)[None],
        keys.transpose(0, 1)[None],
        values.transpose(0, 1)[None],
        attn_mask=block.on(device, "ages") < scoring.window if scoring.window else None,
        dropout_p=scoring.dropout,
        scale=scoring.scale,
    )
    return output[0].transpose(0, 1)
