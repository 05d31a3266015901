"""Writing, reading and checking a run's adapter folder: a stock peft adapter, with its tokenizer and model card."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbtoolkit.adapters.model_card import model_card
from nbtoolkit.adapters.peft_adapter import variant_of
from nbtoolkit.adapters.portable import how_to_load, portable, renamed, save_tokenizer
from nbtoolkit.common.files import WriteError, checksum, staged
from nbtoolkit.events import Step
from nbtoolkit.model.handle import Model
from nbtoolkit.model.lora import adapter_weights
from nbtoolkit.recipe import SHOWN
from nbtoolkit.runs.folder import ADAPTER, ADAPTER_WEIGHTS, RunRecord

if TYPE_CHECKING:
    from torch import Tensor

CONFIG = "adapter_config.json"
_TEMPLATE = "chat_template.jinja"
_CARD = "README.md"


def write(model: Model, directory: Path, record: RunRecord, history: list[Step]) -> None:
    """Save the model's adapter in the run's folder.

    The record gets the checksums of the files and a copy of the chat template. The caller has to write it.
    """
    from safetensors.torch import save_file

    record.layer_paths = model.layer_paths
    weights, config = portable(adapter_weights(model.module), model.module.peft_config["default"], model.layer_paths)
    with staged(directory / ADAPTER) as scratch:
        try:
            config.save_pretrained(str(scratch))
            save_file(weights, scratch / ADAPTER_WEIGHTS, metadata={"format": "pt"})
            save_tokenizer(model.tokenizer, scratch)
            if image_size := record.trained.kinds.image_size:
                model.processors.save(scratch, image_size)
        except Exception as error:  # safetensors and tokenizers report a full disk with classes of their own.
            raise WriteError(directory / ADAPTER, error) from error
        files = {path.relative_to(scratch).as_posix(): path for path in sorted(scratch.rglob("*")) if path.is_file()}
        checksums = {name: checksum(path) for name, path in files.items() if name != _CARD}
        (scratch / _CARD).write_text(_card(record, history), encoding="utf-8")
    record.adapter_sha256 = checksums.pop(ADAPTER_WEIGHTS)
    record.adapter_files = list(checksums)
    record.adapter_checksums = checksums
    template = model.tokenizer.chat_template
    record.chat_template = template if isinstance(template, str) else None


def read(directory: Path, record: RunRecord) -> dict[str, Tensor] | None:
    """The adapter's weights under the model's names. None if the file is missing, or not the one that was written."""
    from safetensors.torch import load

    path = directory / ADAPTER / ADAPTER_WEIGHTS
    with contextlib.suppress(OSError):
        if checksum(path) == record.adapter_sha256:
            weights = load(path.read_bytes())
            return {renamed(key, record.layer_paths[::-1]): weight for key, weight in weights.items()}
    return None


def damaged_files(directory: Path, record: RunRecord, template: object) -> list[str]:
    """The files beside the weights that are lost or cut short, and a config that gives another adapter.

    `template` is the chat template of training, if it is known. A part of one is still text, and may even run.
    """
    names = record.adapter_files
    if not names:  # The record of an earlier format does not list them.
        place = directory / ADAPTER
        names = [path.name for path in [*place.glob("*.json"), *place.glob("*.jinja")]]
    return [name for name in names if not _is_whole(name, directory, record, template)]


def edited_files(directory: Path, record: RunRecord) -> list[str]:
    """The files that are there, and differ from those that were written."""
    paths = {name: directory / ADAPTER / name for name in record.adapter_checksums}
    return [name for name, path in paths.items() if path.is_file() and checksum(path) != record.adapter_checksums[name]]


def stores_transposed(directory: Path) -> bool:
    """Whether the config has `fan_in_fan_out`, which peft also corrects by itself when it loads an adapter."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads((directory / ADAPTER / CONFIG).read_bytes())["fan_in_fan_out"] is True
    return False


def _is_whole(name: str, directory: Path, record: RunRecord, template: object) -> bool:
    """Whether one file of the adapter can be used."""
    try:
        text = (directory / ADAPTER / name).read_text(encoding="utf-8")
        content: Any = json.loads(text) if name.endswith(".json") else text
        if name == CONFIG:
            # The default is for `lora_variant`, which earlier runs lack.
            trained = [record.settings.get(field, "lora") for field in ("lora_rank", "lora_alpha", "lora_variant")]
            return [content["r"], content["lora_alpha"], variant_of(content)] == trained
    except UnicodeDecodeError:  # A binary file, such as tokenizer.model, can only be judged by its checksum.
        return not name.endswith((".json", ".jinja")) and name not in edited_files(directory, record)
    except (OSError, ValueError, LookupError, TypeError):
        return False
    is_cut = name == _TEMPLATE and isinstance(template, str) and template != text and template.startswith(text)
    return bool(content) and "\0" not in text and not is_cut


def _card(record: RunRecord, history: list[Step]) -> str:
    """The text of the adapter's README.md."""
    facts = {"revision": record.revision} | {name: record.settings[name] for name in SHOWN}
    if history:
        facts |= {"steps": f"{len(history)} of {record.total_steps}", "last loss": round(history[-1].loss, 4)}
    return model_card(
        "LoRA adapter",
        library="peft",
        tags=[record.settings.get("method", "sft")],
        base=record.model,
        facts=facts | record.versions,
        loader=how_to_load(record.layer_paths),
        trained=record.trained,
        supplies_system=False,
    )
