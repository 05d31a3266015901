"""Finding a model on the Hub or on disk, with one clear error for each way in which that fails."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbtoolkit.errors import ToolkitError

EXAMPLE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HUB_NAME = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}")
_CAUSAL_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_NETWORK_ERRORS = {"LocalEntryNotFoundError", "OfflineModeIsEnabled", "ConnectionError", "TransportError"}


def locate(name: str) -> str:
    """A model's folder as an absolute path, or its Hub name as it is."""
    path = os.path.expanduser(name)
    if is_folder(name):
        return os.path.realpath(path)
    if os.path.exists(path) or not _HUB_NAME.fullmatch(name):
        raise ToolkitError(
            f"The model {name!r} is neither a folder nor a Hub name. Give a folder that holds config.json and "
            f"safetensors weights, or a name such as {EXAMPLE!r}."
        )
    return name


def is_folder(name: str) -> bool:
    return os.path.isdir(os.path.expanduser(name))


@contextlib.contextmanager
def without_bars() -> Iterator[None]:
    """For files that take a moment, whose download bars would only clutter a cell."""
    from huggingface_hub import constants, utils

    group = "huggingface_hub"
    is_ours = constants.HF_HUB_DISABLE_PROGRESS_BARS is None and not utils.are_progress_bars_disabled(group)
    if is_ours:
        utils.disable_progress_bars(group)
    try:
        yield
    finally:
        if is_ours:
            utils.enable_progress_bars(group)


@contextlib.contextmanager
def hub_errors(name: str) -> Iterator[None]:
    """Turn a missing, gated or unreachable model into a ToolkitError."""
    try:
        yield
    except ToolkitError:
        raise
    except Exception as error:
        message = _hub_message(name, error)
        if message is None:
            raise
        raise ToolkitError(message) from error


def _hub_message(name: str, error: BaseException) -> str | None:
    causes: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__ or cause.__context__
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    if "GatedRepoError" in kinds:
        return (
            f"{name} is gated. Accept its terms at https://huggingface.co/{name} and log in with `hf auth login` "
            f"or HF_TOKEN, or choose an open model such as {EXAMPLE}."
        )
    if "RevisionNotFoundError" in kinds:
        return f"{name} has no such revision. Give a branch, tag or commit of that model, or leave revision out."
    if "RepositoryNotFoundError" in kinds or statuses & {401, 403, 404}:
        return (
            f"Found no model {name!r}, as a folder here or on the Hub. Check the spelling (names look like "
            f"{EXAMPLE!r}); for a private or gated model, log in with `hf auth login` or HF_TOKEN."
        )
    if kinds & _NETWORK_ERRORS or any(status and status >= 429 for status in statuses):
        return (
            f"The Hub cannot be reached, and {name} is neither in the cache nor a folder here. Check the network, "
            "the proxy and HF_HUB_OFFLINE, or copy the model to a folder and give that folder as the model."
        )
    if "trust_remote_code" in str(error):
        return f"{name} runs its own Python code. Read that code, and if you trust it set trust_remote_code=True."
    return None


def load_config(name: str, *, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """The config of a causal language model. It is cached and shared, so copy it before changing it."""
    source = locate(name)
    content = None
    if is_folder(source):
        file = Path(source, "config.json")
        if not file.is_file():
            is_run = any(Path(source, mark).exists() for mark in ("run.json", "adapter_config.json"))
            advice = "Open a trained run with load_run." if is_run else "Give the folder that holds the model's files."
            raise ToolkitError(f"The folder {name} has no config.json, so it is not a model. {advice}")
        content = file.read_bytes()
    return _load_config(source, revision, trust_remote_code, content)


@functools.lru_cache(maxsize=32)
def _load_config(source: str, revision: str | None, trust_remote_code: bool, content: bytes | None) -> Any:
    """`content` only keys the cache, so that an edited config.json is read again."""
    from transformers import AutoConfig

    try:
        with hub_errors(source), without_bars():
            config = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)
    except ToolkitError:
        raise
    except Exception as error:
        cause = " ".join(str(error).strip().partition("\n\n")[0].split()).rstrip(".")
        raise ToolkitError(
            f"Cannot read the config of {source}: {cause:.400}. A model needs a valid config.json of an architecture "
            "that the installed transformers knows."
        ) from error
    _require_trainable(source, config)
    return config


def _require_trainable(name: str, config: Any) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED

    classes = config.architectures or []
    has_causal_class = config.model_type in CAUSAL or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    was_saved_causal = not classes or any(item.endswith(_CAUSAL_CLASSES) for item in classes)
    is_encoder = getattr(config, "is_encoder_decoder", False) or (
        getattr(config, "is_decoder", None) is False and config.model_type in MASKED
    )
    if is_encoder or not (has_causal_class and was_saved_causal):
        raise ToolkitError(
            f"{name} is a {classes[0] if classes else config.model_type}, not a causal language model that "
            "AutoModelForCausalLM loads. Choose a text-generation model (Llama, Mistral, Qwen, Gemma, Granite, Phi, "
            f"GPT-2 and so on), such as {EXAMPLE}."
        )
    if getattr(config, "quantization_config", None):
        raise ToolkitError(
            f"{name} is stored already quantized. Choose the 16-bit model that it was made from and set "
            "quantization='nf4': that needs no more memory, and the result can be merged and exported."
        )


def context_length(config: Any) -> int | None:
    """The most tokens that the model takes at once, or None if it sets no limit."""
    text = config.get_text_config()
    limits = (getattr(text, name, None) for name in ("max_position_embeddings", "n_positions", "max_seq_len"))
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def local_snapshot(name: str, *, revision: str | None = None) -> Path | None:
    """The folder that holds whatever is on disk of the model. It never goes to the network."""
    from huggingface_hub import try_to_load_from_cache

    if is_folder(name):
        return Path(locate(name))
    config = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers reads the weights from, whether or not each shard is there yet."""
    for file in (folder / name for name in _WEIGHT_FILES):
        if file.is_file():
            shards = json.loads(file.read_bytes())["weight_map"].values() if file.suffix == ".json" else [file.name]
            return [folder / shard for shard in sorted(set(shards))]
    return []


def digest(folder: Path) -> str:
    """Identify a model by its content, wherever it lies. Files over 64 MiB are sampled at 1,024 even steps."""
    piece = 2**16
    result = hashlib.sha256()
    config = json.loads((folder / "config.json").read_bytes())
    result.update(json.dumps({key: config[key] for key in sorted(config) if key != "transformers_version"}).encode())
    for file in weight_files(folder):
        size = file.stat().st_size
        with file.open("rb") as handle:
            for offset in range(0, size, max(piece, size // 1024)):
                handle.seek(offset)
                result.update(handle.read(piece))
    return result.hexdigest()
