"""Writing the two exports that transformers reads: a peft adapter, and a model with the adapter merged in."""

from __future__ import annotations

import dataclasses
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from nbtoolkit.adapters import peft_adapter
from nbtoolkit.adapters.model_card import model_card
from nbtoolkit.adapters.portable import auto_class, how_to_load, portable, save_tokenizer, without_paths
from nbtoolkit.common.files import JsonObject, WriteError
from nbtoolkit.common.messages import in_code
from nbtoolkit.common.units import GIB
from nbtoolkit.events import Listener, Note
from nbtoolkit.exporters import serving
from nbtoolkit.exporters.destination import require_space
from nbtoolkit.exporters.jinja_template import ExportPrompts, template_as_trained
from nbtoolkit.exporters.merging import Merger
from nbtoolkit.exporters.source import ExportSource
from nbtoolkit.pretrained.checkpoint import DTYPES
from nbtoolkit.pretrained.modules import TORCH_DTYPES
from nbtoolkit.runs.folder import ADAPTER_WEIGHTS

# The base model's files that a merged model takes over unchanged.
_COPIED_FILES = ("LICENSE*", "NOTICE*", "tokenizer.model")
_SHARD_BYTES = 4 * GIB
_SAFETENSORS_DTYPES = {dtype: code for code, dtype in DTYPES.items()}


# The adapter


def write_adapter(source: ExportSource, folder: Path, progress: Listener) -> None:
    """Write a peft folder with the tokenizer and a model card, and nbtoolkit.json if the training is known."""
    folder.mkdir()
    weights, config = portable(source.adapter, source.adapter_config, source.layer_paths)
    is_local = peft_adapter.is_path(source.recipe.model)
    config.base_model_name_or_path = _name_of_local_base(source, progress) if is_local else source.recipe.model
    (folder / ADAPTER_WEIGHTS).write_bytes(save(weights, metadata={"format": "pt"}))
    config.save_pretrained(str(folder))
    if source.trained.base:
        _write_training_facts(source, folder)
    _save_tokenizer(source, folder)
    _save_processor(source, folder)
    loader = how_to_load(source.layer_paths, names_its_base=not is_local)
    card = card_text(source, "LoRA adapter", library="peft", loader=loader, serving=serving.for_adapter(source))
    (folder / "README.md").write_text(card, encoding="utf-8")


def remember_base(source: ExportSource, folder: Path) -> None:
    """Note where the local base model of the adapter in `folder` is, so that it opens from any working directory."""
    if not peft_adapter.is_path(source.recipe.model):
        return
    config = json.loads((folder / peft_adapter.CONFIG).read_bytes())
    digest = source.trained.base.digest if source.trained.base else peft_adapter.find(str(folder)).digest
    peft_adapter.remember(config["base_model_name_or_path"], digest, source.recipe.model)


def _name_of_local_base(source: ExportSource, progress: Listener) -> str:
    """What peft's config calls a base model in a local folder. It is never the whole path, which is private."""
    folder = source.recipe.model
    if source.is_for_upload:
        progress(Note('The base model is a local folder, which others need too; "merged" stands alone.', "warning"))
        return peft_adapter.bare_name(folder)
    name = peft_adapter.relative_name(folder)
    if Path(name).resolve() != Path(folder).resolve():
        loader = how_to_load(source.layer_paths, names_its_base=False)
        note = (
            f"The export calls its base model {name}, to keep the path {folder} private. "
            + in_code("load_run", otherwise="nbtoolkit")
            + f" finds it on this computer. Give peft the base model yourself: {loader}"
        )
        progress(Note(note))
    return name


def _write_training_facts(source: ExportSource, folder: Path) -> None:
    """Write nbtoolkit.json, which says how the adapter was trained and how to prompt it.

    Its chat template is the one that nbtoolkit reopens, and never has the system prompt built in. nbtoolkit supplies
    that itself, and so can also leave it out.
    """
    template = source.trained.chat_template or source.tokenizer.chat_template
    if not isinstance(template, str):  # The tokenizer has several named ones.
        template = template_as_trained(ExportPrompts(source.chat, None))
    trained = dataclasses.replace(source.trained, chat_template=template)
    peft_adapter.write_facts(folder, trained.for_publishing() if source.is_for_upload else trained)


# The merged model


def write_merged(source: ExportSource, folder: Path, progress: Listener, *, precision: str, base: str) -> None:
    """Write the base model with the adapter added to its weights, and its configs, tokenizer and model card.

    The files keep the base model's own names for its tensors, so whatever reads the base reads this too.
    """
    merger = Merger(source, base, progress)
    dtype = TORCH_DTYPES[precision]
    layout = _layout_in(dtype, merger.layout)
    require_space(folder.parent, sum(tensor.nbytes for tensor in layout.values()))
    folder.mkdir()
    blocks = {key: merger.stored(key, tensor.dtype) for key, tensor in layout.items()}
    _write_safetensors(folder, layout, blocks)
    _copy_base_files(source, folder)
    _write_config(source, folder, dtype)
    _write_generation_config(source, folder)
    if source.trained.base and not source.is_for_upload:  # `load` reads the labels and the prompt template there.
        peft_adapter.write_facts(folder, source.trained)
    _save_tokenizer(source, folder)
    _save_processor(source, folder)
    card = card_text(
        source,
        "Fine-tuned model",
        library="transformers",
        loader=f"{auto_class(source.layer_paths)}.from_pretrained(folder)",
        serving=serving.for_merged(source),
        more_facts={"merged into": f"the {base} weights", "precision": precision},
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


def _layout_in(dtype: torch.dtype, layout: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The layout with its floats in `dtype`. Vectors that a 16-bit model keeps in fp32 stay so."""
    has_16_bit_tensors = any(tensor.element_size() == 2 for tensor in layout.values())
    converted = {}
    for key, tensor in layout.items():
        stays_in_fp32 = has_16_bit_tensors and tensor.dtype == torch.float32 and tensor.ndim < 2
        converted[key] = tensor.to(dtype) if tensor.is_floating_point() and not stays_in_fp32 else tensor
    return converted


def _copy_base_files(source: ExportSource, folder: Path) -> None:
    """Copy the licence, the processors' configs and the like, and the model's own code if it is trusted."""
    patterns = list(_COPIED_FILES)
    if source.recipe.trust_remote_code:
        patterns.append("*.py")
    for pattern in patterns:
        for file in source.folder.glob(pattern):
            if file.is_file():
                shutil.copyfile(file, folder / file.name)
    for file in source.folder.glob(peft_adapter.PROCESSOR_FILES):
        _write_json(folder / file.name, json.loads(file.read_bytes()))


def _write_config(source: ExportSource, folder: Path, dtype: torch.dtype) -> None:
    """Write the base model's config.json, with the export's dtype and the size of its vocabulary."""
    dtype_name = str(dtype).removeprefix("torch.")
    config = json.loads((source.folder / "config.json").read_bytes()) | {"dtype": dtype_name}
    if source.sees:
        config[peft_adapter.IMAGE_SIZE_FIELD] = source.trained.kinds.image_size
    if source.recipe.new_tokens:
        vocab_size = source.merged_config.get_text_config().vocab_size
        config.get("text_config", config)["vocab_size"] = vocab_size
        if "vocab_size" in config:
            config["vocab_size"] = vocab_size
    _write_json(folder / "config.json", _unquantized_config(config, dtype_name))


def _unquantized_config(config: JsonObject, dtype_name: str) -> JsonObject:
    """The config of plain weights in this dtype. Nested configs change too."""
    result: JsonObject = {}
    for key, value in config.items():
        if key == "quantization_config":
            continue
        if key in ("dtype", "torch_dtype"):
            result[key] = dtype_name
        elif isinstance(value, dict):
            result[key] = _unquantized_config(value, dtype_name)
        else:
            result[key] = value
    return result


def _write_generation_config(source: ExportSource, folder: Path) -> None:
    """Write the base model's generation config, with the stop tokens of training."""
    config = source.generation_config().to_diff_dict() | {"eos_token_id": source.stop_ids}
    config.pop("_from_model_config", None)  # With it, transformers would take the model config's end token instead.
    _write_json(folder / "generation_config.json", config)


def _write_json(path: Path, content: JsonObject) -> None:
    path.write_text(json.dumps(without_paths(content), indent=2) + "\n", encoding="utf-8")


# What both folders have


def _save_tokenizer(source: ExportSource, folder: Path) -> None:
    """Save the tokenizer, with a chat template that prompts as training did."""
    try:
        save_tokenizer(source.tokenizer, folder)
    except Exception as error:  # The tokenizers library reports a full disk with the base class.
        raise WriteError(folder.parent, error) from error
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)  # The one below also serves for tools.
    template = template_as_trained(ExportPrompts(source.chat, source.trained.system))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")


def _save_processor(source: ExportSource, folder: Path) -> None:
    """Save the processor's configs with the size of training. A saved adapter has them, and so needs no base model."""
    image_size = source.trained.kinds.image_size
    if not image_size:
        return
    saved = source.run.adapter_path if source.run else source.peft_adapter and source.peft_adapter.file.parent
    files = list(saved.glob(peft_adapter.PROCESSOR_FILES)) if saved else []
    if not files:
        source.processors.save(folder, image_size)
    for file in files or list(folder.glob(peft_adapter.PROCESSOR_FILES)):
        _write_json(folder / file.name, json.loads(file.read_bytes()))


def card_text(
    source: ExportSource,
    title: str,
    *,
    library: str,
    loader: str | None,
    serving: list[str],
    more_facts: Mapping[str, str] | None = None,
) -> str:
    """The model card of an export. `model_card` describes the arguments."""
    recipe = source.recipe
    return model_card(
        title,
        library=library,
        tags=[] if source.peft_adapter else [recipe.method],
        base=recipe.model,
        facts={"revision": recipe.revision, "quantization in training": recipe.quantization, **(more_facts or {})},
        loader=loader,
        trained=source.trained,
        supplies_system=True,
        serving=serving,
    )


# The safetensors format


def _write_safetensors(folder: Path, layout: Mapping[str, Tensor], blocks: Mapping[str, Iterable[Tensor]]) -> None:
    """Write a model's weights a block of rows at a time, in shards with an index if they are large.

    `layout` has a meta tensor of each key's shape and dtype, and `blocks` its values. The safetensors library writes
    only tensors that are all in memory, so this writes the format directly.
    """
    shards = _split_into_shards(layout)
    is_sharded = len(shards) > 1
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if is_sharded else "model.safetensors"
        weight_map |= dict.fromkeys(keys, name)
        with (folder / name).open("wb") as file:
            file.write(_safetensors_header({key: layout[key] for key in keys}))
            for key in keys:
                file.writelines(raw_bytes(block) for block in blocks[key])
    if is_sharded:
        total_size = sum(tensor.nbytes for tensor in layout.values())
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1), encoding="utf-8")


def _split_into_shards(layout: Mapping[str, Tensor]) -> list[list[str]]:
    """The keys of each file. The widest dtypes come first, which keeps every tensor aligned."""
    shards: list[list[str]] = [[]]
    shard_bytes = 0
    for key in sorted(layout, key=lambda key: -layout[key].element_size()):
        if shards[-1] and shard_bytes + layout[key].nbytes > _SHARD_BYTES:
            shards.append([])
            shard_bytes = 0
        shards[-1].append(key)
        shard_bytes += layout[key].nbytes
    return shards


def _safetensors_header(layout: Mapping[str, Tensor]) -> bytes:
    """The start of a file: 8 bytes for the length of the header, and the header as JSON, padded to 8 bytes."""
    entries: JsonObject = {"__metadata__": {"format": "pt"}}
    start = 0
    for key, tensor in layout.items():
        end = start + tensor.nbytes
        entries[key] = {"dtype": _SAFETENSORS_DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header


def raw_bytes(tensor: Tensor) -> memoryview:
    """The bytes of a tensor on the CPU, without a copy if it is contiguous."""
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data
