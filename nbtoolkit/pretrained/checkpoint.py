"""Reading a pretrained model's weights from its files, a block of rows at a time, without loading the model.

Three readers build on one another:

    PretrainedWeights   parameters under the model's own names, which the files may name and split otherwise
    DenseFiles          the files' tensors as they would be without quantization
    WeightFiles         the files' tensors as they are stored
"""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import math
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING

import torch
from safetensors import safe_open
from torch import Tensor

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.libraries import guard_bitsandbytes
from nbtoolkit.pretrained import hub
from nbtoolkit.pretrained.modules import swapped

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel
    from transformers.core_model_loading import WeightConverter

RowBlock = slice | EllipsisType
"""Some rows of a tensor, or `...` for all of it."""

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
"""By their names in a safetensors header."""
_BLOCK_ELEMENTS = 2**22
_BNB_STATE = ".quant_state.bitsandbytes__"


class PretrainedWeights:
    """A model's parameters by name, matched to the keys of its files by transformers' own rules.

    `skeleton` is the model on the meta device.

    Attributes:
        files: The tensors under the keys of the files.
        names: For each key of the files, the parameter that it belongs to.
        shapes: The shape of each of the model's parameters that the files hold.
    """

    def __init__(self, folder: Path, config: PretrainedConfig, skeleton: PreTrainedModel) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        self.files = DenseFiles(folder, config)
        self._skeleton = skeleton
        parameters = skeleton.state_dict()
        rules = get_model_conversion_mapping(skeleton)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._converter_by_pattern: dict[str, WeightConverter] = {}
        for converter in converters:
            self._converter_by_pattern |= dict.fromkeys(converter.source_patterns, converter)

        # For each parameter its keys, each with the pattern of its converter if it has one.
        self._sources: dict[str, dict[str, str | None]] = defaultdict(dict)
        for key in sorted(self.files.layout, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(
                key, renamings, converters, skeleton.base_model_prefix, parameters
            )
            if key in parameters and name not in parameters:  # The key was right as it stood.
                self._sources[key][key] = None
            else:
                self._sources[name][key] = pattern
        self.names: dict[str, str] = {}
        for name, keys in self._sources.items():
            self.names |= dict.fromkeys(keys, name)
        self.shapes = {name: parameters[name].shape for name in self._sources if name in parameters}

    def is_packed(self, name: str) -> bool:
        """Whether the files hold this parameter quantized."""
        return any(key in self.files.packed for key in self._sources[name])

    def is_converted(self, name: str) -> bool:
        """Whether the files hold this parameter in another shape, such as one tensor for each expert."""
        return any(self._sources[name].values())

    def blocks(self, name: str) -> Iterator[tuple[RowBlock, Tensor]]:
        """The parameter in pieces, each with the rows that it fills."""
        key = next(iter(self._sources[name]))
        if self.is_converted(name):
            whole = self._converted(name)
        elif self.is_packed(name):
            whole = self.files.read(key)
        else:
            return ((rows, self.files.read(key, rows)) for rows in row_blocks(self.files.layout[key]))
        return ((rows, whole[rows]) for rows in row_blocks(whole))

    def tensor(self, name: str, dtype: torch.dtype, device: torch.device | str) -> Tensor:
        """The whole parameter, in this dtype on this device."""
        result = torch.empty(self.shapes[name], dtype=dtype, device=device)
        for rows, block in self.blocks(name):
            result[rows].copy_(block)
        return result

    def four_bit(self, name: str) -> tuple[Tensor, dict[str, Tensor]]:
        """A parameter that the files hold in bitsandbytes' 4 bits: its bytes, and the parts of its `QuantState`."""
        (key,) = self._sources[name]
        return self.files.four_bit(key)

    def as_stored(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Split a new value of a converted parameter into its parts, under the keys of the files."""
        from transformers.core_model_loading import dot_natural_key, revert_weight_conversion

        with swapped(self._skeleton, "_weight_conversions", [self._converter(name)]):
            parts = revert_weight_conversion(self._skeleton, {name: tensor})
        in_key_order = [parts[key] for key in sorted(parts, key=dot_natural_key)]
        return dict(zip(self._sources[name], in_key_order, strict=True))

    def _converted(self, name: str) -> Tensor:
        """Put a converted parameter together from its parts."""
        converter = self._converter(name)
        for key, pattern in self._sources[name].items():
            converter.add_tensor(name, key, pattern, self.files.read(key))
        result = converter.convert(name, model=self._skeleton, config=self._skeleton.config)[name]
        return result[0] if isinstance(result, list) else result

    def _converter(self, name: str) -> WeightConverter:
        """A copy of the parameter's converter, since a converter collects the tensors that it is given."""
        pattern = next(pattern for pattern in self._sources[name].values() if pattern)
        return copy.deepcopy(self._converter_by_pattern[pattern])


class DenseFiles:
    """A model's files as they would be without quantization. bitsandbytes, FP8 and MXFP4 are unpacked when read.

    Attributes:
        layout: An empty (meta) tensor for each key.
        packed: For each key that is stored quantized, the function that unpacks it.
    """

    def __init__(self, folder: Path, config: PretrainedConfig) -> None:
        self._files = WeightFiles(folder)
        self.layout = dict(self._files.layout)
        self.packed: dict[str, Callable[[], Tensor]] = {}
        self._fp8_block_size = hub.quantization_settings(config).get("weight_block_size")
        if hub.stored_quantization(config):
            for key in self._files.layout:
                self._register_if_packed(key)
            self._require_all_unpacked(folder)

    def read(self, key: str, rows: RowBlock = ...) -> Tensor:
        if key in self.packed:
            return self.packed[key]()[rows]
        return self._files.read(key, rows)

    def four_bit(self, key: str) -> tuple[Tensor, dict[str, Tensor]]:
        """A 4-bit tensor as it is stored, and the parts of its `QuantState`."""
        parts = [other for other in self._files.layout if other.startswith(f"{key}.")]
        return self._files.read(key), {part: self._files.read(part) for part in parts}

    def _register_if_packed(self, key: str) -> None:
        """Register the packed tensor that this key marks, if any. Each format has one such key for each tensor."""
        stored = self._files.layout
        if _BNB_STATE in key:
            name = key.partition(_BNB_STATE)[0]
            shape = json.loads(self._files.read(key).numpy().tobytes())["shape"]
            parts = [other for other in stored if other.startswith(f"{name}.")]
            self._register(name, shape, self._unpack_4bit, parts)
        elif key.endswith(".SCB"):
            name = f"{key.removesuffix('.SCB')}.weight"
            self._register(name, stored[name].shape, self._unpack_int8, [key, f"{name}_format"])
        elif key.endswith("_scale_inv"):
            name = key.removesuffix("_scale_inv")
            activation_scales = [f"{name.removesuffix('weight')}activation_scale", f"{name}_activation_scale"]
            self._register(name, stored[name].shape, self._unpack_fp8, [key, *activation_scales])
        elif key.endswith("_blocks"):
            name = key.removesuffix("_blocks")
            if f"{name}_scales" in stored:
                experts, outputs, blocks, block_bytes = stored[key].shape
                inputs = blocks * block_bytes * 2
                self._register(name, (experts, inputs, outputs), self._unpack_mxfp4, [key, f"{name}_scales"])

    def _register(
        self, name: str, shape: Sequence[int], unpack: Callable[[str, list[str]], Tensor], parts: list[str]
    ) -> None:
        """Show one dense tensor in the layout, in place of the stored `parts` that go with it."""
        for part in parts:
            self.layout.pop(part, None)
        self.layout[name] = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        self.packed[name] = functools.partial(unpack, name, parts)

    def _require_all_unpacked(self, folder: Path) -> None:
        for key, tensor in self.layout.items():
            if tensor.element_size() == 1 and tensor.ndim > 1:
                raise ToolkitError(
                    f"{key} in {folder} is quantized in a form that nbtoolkit does not read. "
                    "Choose the 16-bit model that it was made from."
                )

    def _unpack_4bit(self, name: str, parts: list[str]) -> Tensor:
        guard_bitsandbytes()
        from bitsandbytes.functional import QuantState, dequantize_4bit

        state = QuantState.from_dict({part: self._files.read(part) for part in parts}, torch.device("cpu"))
        state.dtype = torch.float32
        return dequantize_4bit(self._files.read(name), state).view(state.shape)

    def _unpack_int8(self, name: str, parts: list[str]) -> Tensor:
        row_scales = self._files.read(parts[0])
        return self._files.read(name) * (row_scales[:, None] / 127)

    def _unpack_fp8(self, name: str, parts: list[str]) -> Tensor:
        """Multiply by the scales, of which there is one for the matrix, or one for each block of it."""
        weight = self._files.read(name).float()
        scales = self._files.read(parts[0]).float()
        if self._fp8_block_size and scales.ndim == weight.ndim:
            for axis, size in zip((-2, -1), self._fp8_block_size, strict=True):
                scales = scales.repeat_interleave(size, axis).narrow(axis, 0, weight.shape[axis])
        missing_axes = (1,) * (weight.ndim - scales.ndim)
        return weight.mul_(scales.view(*scales.shape, *missing_axes))

    def _unpack_mxfp4(self, name: str, parts: list[str]) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        blocks, scales = map(self._files.read, parts)
        return convert_moe_packed_tensors(blocks, scales, rows_per_chunk=2**18)


class WeightFiles:
    """A model's safetensors or pickled files. `layout` holds an empty (meta) tensor for each key.

    A file is opened anew for each read: the pages of a mapped file count as this process's memory until it is closed.
    """

    def __init__(self, folder: Path) -> None:
        self.layout: dict[str, Tensor] = {}
        self._file_of: dict[str, Path] = {}
        for file in hub.weight_files(folder):
            with _reading(file):
                file_layout = _layout_of(file)
            self.layout |= file_layout
            self._file_of |= dict.fromkeys(file_layout, file)

    def read(self, key: str, rows: RowBlock = ...) -> Tensor:
        file = self._file_of[key]
        with _reading(file):
            if file.suffix != ".safetensors":
                return _unpickled(file)[key][rows].clone()
            with safe_open(file, "pt") as handle:
                mapped = handle.get_tensor(key) if rows is ... else handle.get_slice(key)[rows]
                return mapped.clone()


def row_blocks(tensor: Tensor) -> list[RowBlock]:
    """Indices that cover a tensor in pieces of a few megabytes."""
    if tensor.numel() <= _BLOCK_ELEMENTS:
        return [...]
    rows_per_block = max(1, _BLOCK_ELEMENTS // math.prod(tensor.shape[1:]))
    return [slice(start, min(start + rows_per_block, len(tensor))) for start in range(0, len(tensor), rows_per_block)]


def _layout_of(file: Path) -> dict[str, Tensor]:
    if file.suffix != ".safetensors":
        return {key: tensor.to("meta") for key, tensor in _unpickled(file).items()}
    layout = {}
    with safe_open(file, "pt") as handle:
        for key in handle.offset_keys():
            header = handle.get_slice(key)
            layout[key] = torch.empty(header.get_shape(), dtype=DTYPES[header.get_dtype()], device="meta")
    return layout


def _unpickled(file: Path) -> dict[str, Tensor]:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    """Turn any failure in the block into a ToolkitError that names the file."""
    try:
        yield
    except Exception as error:  # safetensors and pickle have error classes of their own.
        raise ToolkitError(f"Cannot read the weights in {file}: {error}. Get a whole copy of that file.") from error
