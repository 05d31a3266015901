"""Merging an adapter into the base model's weights, one tensor at a time and straight from the files.

An adapter that was trained on quantized weights corrects those weights. So each tensor is quantized again as it was for
training, and dequantized, before the adapter is added. Rounding the sum back to 4 bits, as peft's merge does, would
erase a short fine-tune.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from types import EllipsisType
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from nbtoolkit.adapters.peft_adapter import MAGNITUDES, TOKEN_ROWS
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.libraries import guard_bitsandbytes
from nbtoolkit.common.messages import if_offered, setting
from nbtoolkit.common.names import FOUR_BIT
from nbtoolkit.events import Listener, Progress
from nbtoolkit.exporters.source import EXPORT_AS_ADAPTER, ExportSource
from nbtoolkit.hardware.quantization import quantization_config
from nbtoolkit.model import lora
from nbtoolkit.pretrained import hub
from nbtoolkit.pretrained.checkpoint import PretrainedWeights, row_blocks
from nbtoolkit.pretrained.modules import TORCH_DTYPES, causal_model, expert_weights, hide, skeleton_of, towers
from nbtoolkit.recipe import Recipe
from nbtoolkit.step.linears import dense_weight

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Factors = tuple[Tensor, Tensor]
"""Two tensors whose product is added to a weight: (rows, rank) and (rank, columns). Experts add a first dimension."""


class Merger:
    """Computes the merged tensors, in blocks of rows so that little is in memory at once.

    A tensor is asked for by the model's name for it (`parameter`), or by its key in the base model's files (`stored`).
    `base` says whether to merge into the weights as they were "trained" on, which may be quantized, or the "original".
    """

    def __init__(self, source: ExportSource, base: str, progress: Listener) -> None:
        recipe = source.recipe
        self._source = source
        self._progress = progress
        self._tensors_done = 0
        self.skeleton = skeleton_of(source.config, recipe.trust_remote_code)
        """The model on the meta device."""
        self.checkpoint = PretrainedWeights(source.folder, source.config, self.skeleton)
        self._modules = dict(self.skeleton.named_modules())
        self._parameter_names = {name for name, _ in self.skeleton.named_parameters()}
        self._experts = expert_weights(self.skeleton)
        self._token_tables = TokenTables(source, self.skeleton)

        self.shapes = {name: self._token_tables.shape(name, shape) for name, shape in self.checkpoint.shapes.items()}
        """The merged shapes, by the model's names."""
        self.layout = {
            key: tensor.new_empty(self._token_tables.shape(self.checkpoint.names[key], tensor.shape))
            for key, tensor in self.checkpoint.files.layout.items()
        }
        """A meta tensor of the merged shape and the stored dtype, for each key in the files."""

        # What training changed, each by the model's name for the weight.
        self._quantized = self._quantized_weights() if base == "trained" else set()
        self._factors = dict(self._factors_of(layer, *matrices) for layer, matrices in source.lora.items())
        self._dora_magnitudes = {
            f"{layer}.weight": magnitudes for layer, magnitudes in source.tensors_by_layer(MAGNITUDES).items()
        }
        # Two are kept, because the files alternate between the experts' fused gate and up matrices and their down ones.
        self._cached_stored_tensors = functools.lru_cache(maxsize=2)(self._stored_tensors)

    def parameter(self, name: str, dtype: torch.dtype) -> Iterator[Tensor]:
        """The merged tensor that the model calls `name`, in blocks of rows on the CPU."""
        yield from self._blocks_in(dtype, name)
        self._report_one_of(len(self.checkpoint.shapes))

    def stored(self, key: str, dtype: torch.dtype) -> Iterator[Tensor]:
        """The merged tensor that the files call `key`, in blocks of rows on the CPU."""
        name = self.checkpoint.names[key]
        files = self.checkpoint.files
        is_changed = name in self._quantized or name in self._factors or name in self._token_tables.trained_rows
        if not is_changed:
            for rows in [...] if key in files.packed else row_blocks(self.layout[key]):
                yield self._cast(name, files.read(key, rows), dtype)
        elif self.checkpoint.is_converted(name):
            yield self._cached_stored_tensors(name, dtype)[key]
        else:
            yield from self._blocks_in(dtype, name)
        self._report_one_of(len(self.layout))

    def _report_one_of(self, total: int) -> None:
        self._tensors_done += 1
        self._progress(Progress("Merging", min(self._tensors_done, total), total))

    def _quantized_weights(self) -> set[str]:
        """The names of the weights that were quantized for training."""
        recipe = self._source.recipe
        names = {f"{layer}.weight" for layer in quantized_layers(self._source)}
        if recipe.quantization in FOUR_BIT and recipe.quantize_experts:
            names |= self._experts.keys()
        return names

    def _factors_of(self, layer: str, lora_a: Tensor, lora_b: Tensor) -> tuple[str, Factors]:
        """The name of the weight that an adapted layer adds to, and what it adds."""
        path = layer.replace(".base_layer", "")
        candidates = {f"{path}.weight": (lora_a.T, lora_b.T) if self._is_transposed(path) else (lora_b, lora_a)}
        # A module of experts has several weights, and only the shape shows which of them was adapted.
        for name, weight in self._experts.items():
            if name.rpartition(".")[0] == path:
                candidates[name] = lora.expert_lora_factors(
                    lora_a, lora_b, self.skeleton.get_submodule(path), len(weight)
                )
        for name, (left, right) in candidates.items():
            # The files also hold a vision tower that the class for text alone lacks.
            stored = self.layout[name].shape if self.checkpoint.names.get(name) == name else None
            if self.checkpoint.shapes.get(name, stored) == (*left.shape[:-1], right.shape[-1]):
                return name, (left, right)
        raise ToolkitError(
            f"The files of {self._source.recipe.model} hold no tensor that matches the adapter's {layer}, so it "
            "cannot be merged. Use the base model that it was trained on, or " + EXPORT_AS_ADAPTER + "."
        )

    def _is_transposed(self, layer: str) -> bool:
        return is_conv1d(self._modules.get(layer))

    def _stored_tensors(self, name: str, dtype: torch.dtype) -> dict[str, Tensor]:
        """A merged tensor that transformers rearranged while loading, as the files hold it, by their keys."""
        whole = torch.cat(list(self._blocks_in(dtype, name)))
        return self.checkpoint.as_stored(name, whole)

    def _blocks_in(self, dtype: torch.dtype, name: str) -> Iterator[Tensor]:
        return (self._cast(name, block, dtype) for block in self._merged_blocks(name))

    def _cast(self, name: str, block: Tensor, dtype: torch.dtype) -> Tensor:
        """Move a block to the CPU in `dtype`, and refuse a parameter that is not finite there."""
        cast = block.to("cpu", dtype)
        if dtype.is_floating_point and name in self._parameter_names and not cast.isfinite().all():
            if not block.isfinite().all():
                raise ToolkitError(f"{name} is not finite: the base model or the adapter is damaged. Train again.")
            way_out = if_offered(
                "precision", setting('precision="bf16"', verb="Export with"), otherwise='Choose the format "adapter"'
            )
            raise ToolkitError(f"{name} has values too large for 16-bit floats. " + way_out + ".")
        return cast

    def _merged_blocks(self, name: str) -> Iterator[Tensor]:
        """A tensor with all that training changed, before it is rounded to the export's dtype."""
        blocks = self._blocks_with_lora(name)
        if name in self._dora_magnitudes:
            return iter([self._with_dora_magnitudes(name, torch.cat(list(blocks)))])
        if name in self._token_tables.trained_rows:
            return self._token_tables.blocks(name, blocks)
        return blocks

    def _with_dora_magnitudes(self, name: str, weight: Tensor) -> Tensor:
        """Scale the weights of each output, in place, to the length that DoRA has learned for them."""
        input_dim = 0 if self._is_transposed(name.removesuffix(".weight")) else 1
        magnitudes = self._dora_magnitudes[name].to(weight.device).unsqueeze(input_dim)
        return weight.mul_(magnitudes / weight.norm(dim=input_dim, keepdim=True))

    def _blocks_with_lora(self, name: str) -> Iterator[Tensor]:
        """The base model's tensor plus the product of its LoRA factors, if it has any."""
        device = self._source.recipe.device
        blocks: Iterator[tuple[slice | EllipsisType, Tensor]]
        if name in self._quantized:
            weight = self._weight_as_trained(name)
            blocks = ((rows, weight[rows]) for rows in row_blocks(weight))
        else:
            blocks = self.checkpoint.blocks(name)
        for rows, block in blocks:
            if name in self._factors:
                left, right = (factor.to(device) for factor in self._factors[name])
                if right.ndim == 3:  # The rows are experts, and each has its own pair of factors.
                    right = right[rows]
                block = block.to(device, torch.float32) + left[rows] @ right
            yield block

    def _weight_as_trained(self, name: str) -> Tensor:
        """A weight that was quantized for training, dequantized."""
        model = self._source.model
        recipe = self._source.recipe
        path, _, attribute = name.rpartition(".")
        transposed = self._is_transposed(path)
        if model and not model.plan.offload:  # It holds the quantized weight already, and quantizing on a CPU is slow.
            layer = causal_model(model.module).get_submodule(path)
            if hasattr(layer, "base_layer"):
                layer = layer.get_base_layer()
            if name in self._experts:
                return getattr(layer, attribute)  # bitsandbytes' parametrization dequantizes it on access.
            return _dequantized(layer, recipe, transposed=transposed)
        weight = self.checkpoint.tensor(name, TORCH_DTYPES[recipe.dtype], recipe.device)
        return quantization_round_trip(weight, recipe, transposed=transposed)


class TokenTables:
    """Gives the embeddings and the output head the rows that were trained for new tokens, and grows them if need be."""

    def __init__(self, source: ExportSource, skeleton: PreTrainedModel) -> None:
        self._token_ids = source.tokenizer.convert_tokens_to_ids(list(source.recipe.new_tokens))
        self._vocab_size = source.merged_config.get_text_config().vocab_size if self._token_ids else 0
        self.trained_rows: dict[str, Tensor | None] = {}
        """For each parameter with a row per token: (new tokens, hidden), or None for a bias. Empty if none is new."""
        rows_by_layer = source.tensors_by_layer(TOKEN_ROWS)
        if not rows_by_layer:
            return
        tables = (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
        tied_rows = next(iter(rows_by_layer.values()))  # A tied head has the rows of the embeddings.
        for path, layer in skeleton.named_modules():
            if layer in tables:
                self.trained_rows[f"{path}.weight"] = rows_by_layer.get(path, tied_rows)
                self.trained_rows[f"{path}.bias"] = None

    def shape(self, name: str, stored_shape: torch.Size) -> torch.Size:
        """The shape of any parameter in the merged model."""
        if name not in self.trained_rows:
            return stored_shape
        return torch.Size([self._vocab_size, *stored_shape[1:]])

    def blocks(self, name: str, stored_blocks: Iterable[Tensor]) -> Iterator[Tensor]:
        """A table's blocks of rows. A row that is added and not trained is the mean of the others, as in training."""
        start = 0
        row_sum = torch.zeros(())
        for block in stored_blocks:
            yield self._with_trained_rows(name, block, start)
            start += len(block)
            row_sum = row_sum + block.float().sum(0).cpu()
        if start < self._vocab_size:
            added = (row_sum / start).expand(self._vocab_size - start, *row_sum.shape)
            yield self._with_trained_rows(name, added, start)

    def _with_trained_rows(self, name: str, block: Tensor, start: int) -> Tensor:
        """An fp32 copy of the block that begins at token `start`, with the trained rows that fall into it."""
        block = block.to("cpu", torch.float32, copy=True)
        rows = self.trained_rows[name]
        if rows is not None:
            for token, row in zip(self._token_ids, rows, strict=False):
                if start <= token < start + len(block):
                    block[token - start] = row
        return block


def quantized_layers(source: ExportSource) -> set[str]:
    """The layers that transformers quantizes when it loads this model for training. Empty if its files already are."""
    from transformers.quantizers import AutoHfQuantizer

    recipe = source.recipe
    is_stored_so = recipe.quantization == hub.stored_quantization(source.config) and recipe.quantization in FOUR_BIT
    if recipe.quantization == "none" or is_stored_so:
        return set()
    guard_bitsandbytes()
    skeleton = skeleton_of(source.config, recipe.trust_remote_code)
    for name in towers(skeleton):  # Training loads no vision or audio encoder, and so quantizes none.
        hide(skeleton, name)
    dtype = TORCH_DTYPES[recipe.dtype]
    quantizer = AutoHfQuantizer.from_config(quantization_config(recipe.quantization, dtype), pre_quantized=False)
    quantizer.preprocess_model(model=skeleton, dtype=dtype, device_map=None)
    return {name for name, layer in skeleton.named_modules() if type(layer).__name__ in ("Linear4bit", "Linear8bitLt")}


def quantization_round_trip(weight: Tensor, recipe: Recipe, *, transposed: bool) -> Tensor:
    """Quantize a weight as the recipe does and dequantize it again, which gives the values that training saw.

    `weight` is a matrix, or a stack of experts' matrices. The result has the same shape.
    """
    import bitsandbytes

    dtype = TORCH_DTYPES[recipe.dtype]
    if weight.ndim == 3:
        packed, state = bitsandbytes.functional.quantize_4bit(
            weight.to(dtype), compress_statistics=True, quant_type=recipe.quantization
        )
        return bitsandbytes.functional.dequantize_4bit(packed, state)

    matrix = (weight.T if transposed else weight).to(dtype)
    with torch.device("meta"):
        if recipe.quantization == "int8":
            layer = bitsandbytes.nn.Linear8bitLt(1, 1, has_fp16_weights=False)
        else:
            layer = bitsandbytes.nn.Linear4bit(1, 1, quant_type=recipe.quantization, compress_statistics=True)
    # bitsandbytes quantizes a parameter when it is moved to a device.
    parameter_class = type(layer.weight)
    layer.weight = parameter_class(matrix.cpu(), requires_grad=False, **vars(layer.weight)).to(weight.device)
    dense = _dequantized(layer, recipe, transposed=transposed)
    layer.weight = None  # The layer and its weight refer to each other, and would wait for the garbage collector.
    return dense


def is_conv1d(layer: nn.Module | None) -> bool:
    """Whether this is GPT-2's kind of linear layer, which stores its weight transposed, as (inputs, outputs)."""
    return type(layer).__name__ == "Conv1D"


def _dequantized(layer: nn.Module, recipe: Recipe, *, transposed: bool) -> Tensor:
    dense = dense_weight(layer, torch.float32 if recipe.quantization == "int8" else TORCH_DTYPES[recipe.dtype])
    return dense.T if transposed else dense
