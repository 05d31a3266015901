"""Writing a GGUF file. The gguf package writes the header; the merged tensors follow, a block of rows at a time."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.events import Listener
from nbtoolkit.exporters.destination import require_space
from nbtoolkit.exporters.folders import raw_bytes
from nbtoolkit.exporters.gguf import llama_cpp
from nbtoolkit.exporters.gguf.architecture import Unsupported
from nbtoolkit.exporters.gguf.variants import architecture_of
from nbtoolkit.exporters.gguf.vocabulary import Vocabulary
from nbtoolkit.exporters.merging import Merger
from nbtoolkit.exporters.source import ExportSource
from nbtoolkit.pretrained.modules import language_model

if TYPE_CHECKING:
    from gguf import GGMLQuantizationType, GGUFWriter

DIRECT_TYPES = ("f16", "bf16", "q8_0", "f32")
"""The precisions that can be written without llama-quantize."""

_FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Q8_0 quantizes a row in blocks of so many values.
_Q8_BLOCK = 32
# Beside vectors, llama.cpp wants these in F32: convolutions, experts' routers, and the vectors that Mamba-2 reshapes.
_ALWAYS_F32 = {"ssm_conv1d", "conv", "ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_a", "ssm_d", "ssm_norm"}
_ALWAYS_F32 |= {"patch_embd", "position_embd"}  # Those of a vision tower.


def require_tools(precision: str) -> None:
    """Raise unless the package and the program that this precision needs are installed."""
    if importlib.util.find_spec("gguf") is None:
        raise ToolkitError("Writing GGUF needs the gguf package. Install it with `%pip install gguf`, and try again.")
    if precision not in DIRECT_TYPES and not llama_cpp.find("llama-quantize"):
        raise ToolkitError(
            f"The precision {precision} needs llama-quantize on the PATH. {llama_cpp.INSTALL} "
            f"Without it, choose from: {', '.join(DIRECT_TYPES)}."
        )


class GgufFile:
    """A merged model that is ready to be written as GGUF. Making one raises `Unsupported` if it cannot be."""

    def __init__(self, source: ExportSource, base: str, progress: Listener) -> None:
        if source.why_no_gguf:
            raise Unsupported(source.why_no_gguf)
        self.architecture = architecture_of(source.merged_config)
        self.vocabulary = Vocabulary(source)
        self.merger = Merger(source, base, progress)
        self._pieces = self.architecture.pieces(_text_model_names(self.merger))

    def write(self, path: Path, title: str, precision: str, *, room: float = 1) -> None:
        """Write the file in one of `DIRECT_TYPES`. `room` times its size must be free on the disk."""
        import gguf

        writer = gguf.GGUFWriter(path, self.architecture.name)
        self._add_metadata(writer, title, precision)
        rope_tensors = self.architecture.rope.tensors()

        def blocks(name: str, dtype: torch.dtype) -> Iterable[Tensor]:
            return [rope_tensors[name]] if name in rope_tensors else self._blocks(name, dtype)

        write_tensors(writer, path, self._layout() | rope_tensors, precision, blocks, room=room)

    def _add_metadata(self, writer: GGUFWriter, title: str, precision: str) -> None:
        import gguf

        writer.add_name(self.vocabulary.model_name(title))
        file_type = "ALL_F32" if precision == "f32" else f"MOSTLY_{precision.upper()}"
        writer.add_file_type(gguf.LlamaFileType[file_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self.architecture.write(writer)
        self.vocabulary.write(writer)

    def _layout(self) -> dict[str, Tensor]:
        """A meta tensor of the right shape for each of the model's tensors, by llama.cpp's name."""
        shapes = self.merger.shapes
        return {
            name: piece.of(torch.empty(shapes[piece.parameter], device="meta")) for name, piece in self._pieces.items()
        }

    def _blocks(self, name: str, dtype: torch.dtype) -> Iterable[Tensor]:
        """A tensor's blocks of rows. One that llama.cpp arranges differently has to come whole."""
        piece = self._pieces[name]
        blocks = self.merger.parameter(piece.parameter, dtype)
        if piece.transforms:
            return [piece.of(torch.cat(list(blocks)))]
        return blocks


def write_tensors(
    writer: GGUFWriter,
    path: Path,
    layout: Mapping[str, Tensor],
    precision: str,
    blocks: Callable[[str, torch.dtype], Iterable[Tensor]],
    *,
    room: float = 1,
) -> None:
    """Write the header in `writer`, and the tensors of `layout`, whose values `blocks` gives in a dtype."""
    import gguf

    types = {name: _stored_type(name, tensor, precision) for name, tensor in layout.items()}
    total_bytes = 0
    for name, tensor in layout.items():
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[types[name]]
        size = tensor.numel() // block_values * block_bytes
        writer.add_tensor_info(name, tensor.shape, np.dtype("float32"), size, raw_dtype=types[name])
        total_bytes += size
    require_space(path.parent, int(total_bytes * room))

    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    with path.open("ab") as file:
        writer.write_padding(file, file.tell())
        for name, stored_type in types.items():
            file.writelines(_encoded(blocks(name, _FLOAT_DTYPES.get(stored_type.name, torch.float32)), stored_type))
            writer.write_padding(file, file.tell())


def _text_model_names(merger: Merger) -> dict[str, str]:
    """For each parameter of the language model and its head, the name that it has in a model for text alone."""
    prefixes = {module: f"{name}." for name, module in merger.skeleton.named_modules()}
    body = prefixes[language_model(merger.skeleton)]
    head = prefixes[merger.skeleton.get_output_embeddings()]
    names = {name: f"model.{name.removeprefix(body)}" for name in merger.shapes if name.startswith(body)}
    names |= {name: name.replace(head, "lm_head.") for name in merger.shapes if name.startswith(head)}
    return names


def _stored_type(name: str, tensor: Tensor, precision: str) -> GGMLQuantizationType:
    """The type that a tensor is stored in."""
    from gguf import GGMLQuantizationType

    if tensor.ndim < 2 or _ALWAYS_F32.intersection(name.split(".")):
        return GGMLQuantizationType.F32
    if precision == "q8_0" and tensor.shape[-1] % _Q8_BLOCK:
        return GGMLQuantizationType.F16
    return GGMLQuantizationType[precision.upper()]


def _encoded(blocks: Iterable[Tensor], stored_type: GGMLQuantizationType) -> Iterator[memoryview]:
    import gguf

    for block in blocks:
        if stored_type.name not in _FLOAT_DTYPES:
            block = torch.from_numpy(gguf.quantize(block.numpy(), stored_type))
        yield raw_bytes(block)
