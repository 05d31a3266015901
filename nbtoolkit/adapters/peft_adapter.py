"""Finding, checking and reading a saved LoRA adapter: a run's, an exported one, or anyone's from peft.

The last part of the module is about how an adapter names a base model that is a folder, and how that is found again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import math
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from nbtoolkit.adapters.trained_adapter import TrainedAdapter
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import JsonValue, cache_directory, user_path, write_text
from nbtoolkit.common.messages import in_code, message_of
from nbtoolkit.data import RowKinds, load_tokenizer
from nbtoolkit.pretrained import hub

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

CONFIG = "adapter_config.json"
FACTS = "nbtoolkit.json"
"""The file beside an exported adapter that holds its `TrainedAdapter`."""
FACTS_FORMAT = 2
PROCESSOR_FILES = "*processor_config.json"
IMAGE_SIZE_FIELD = "nbtoolkit_image_size"
"""The field of a merged export's config.json that holds the size of training. An upload has no other record of it."""

PEFT_PREFIX = "base_model.model."
"""How the name of each of peft's saved tensors begins."""
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
"""How the name of the trained embeddings of new tokens ends."""
MAGNITUDES = ".lora_magnitude_vector"
"""How the name of DoRA's magnitudes ends."""

MERGE_IT = "Merge it with peft's merge_and_unload, save the result, and use that as the model."
"""The advice for an adapter that peft can load and nbtoolkit cannot."""

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_TOKENIZER_FILES = ("tokenizer*", "*.jinja", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt")
_SUPPORTED_TENSOR = re.compile(rf".*(\.lora_[AB]\.weight|{MAGNITUDES}(\.weight)?|{TOKEN_ROWS})")
_UNSUPPORTED_OPTIONS = ("alora_invocation_tokens", "layer_replication", "use_qalora", "use_bdlora", "arrow_config")
_INITIALISATIONS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
# What torch.compile, FSDP and activation checkpointing put into a tensor's name, and what DDP and peft put before it.
_INNER_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.)+")
# A state dict has the adapter's name, "default", where a file that peft saved has none.
_ADAPTER_NAME = re.compile(r"(\.lora_[AB]|\.lora_magnitude_vector|\.trainable_tokens_delta)\.default\b")

_Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class PeftAdapter:
    """A LoRA adapter in peft's format on disk, which `find` has checked. `weights` reads its tensors."""

    source: str
    """The absolute path or the Hub name that it was asked for by."""
    file: Path
    """The file of its weights."""
    config: dict[str, JsonValue]
    """The content of adapter_config.json."""
    trained: TrainedAdapter
    """What nbtoolkit recorded of its training. It has no `base` for anyone else's adapter."""
    is_finished: bool
    """False for the adapter of a run that was stopped."""
    shapes: _Shapes
    """The shape of each stored tensor, by its name."""
    digest: str
    """A SHA-256 of the weights and of the settings that scale them."""

    @property
    def base(self) -> str | None:
        """Its base model's Hub name or folder. A folder that is not found keeps the relative name of the config."""
        recorded = self.trained.base
        recorded_name = recorded.name if recorded else None
        name = recorded_name or self.config.get("base_model_name_or_path")
        if not name:
            return None
        base_digest = recorded.digest if recorded else None
        return _base_folder(name, base_digest or self.digest, digest=base_digest, adapter=self.file.parent)

    @property
    def variant(self) -> str:
        """One of "lora", "rslora" and "dora"."""
        return variant_of(self.config)

    @property
    def rank(self) -> int:
        """The highest rank of any of its layers."""
        rank_pattern = self.config.get("rank_pattern") or {}
        return int(max([self.config["r"], *rank_pattern.values()]))

    @property
    def chat_template(self) -> str | None:
        """The chat template of its training, if it came with one."""
        template = self.trained.chat_template
        if not template and self._tokenizer is not None:
            template = self._tokenizer.chat_template
        return template if template and isinstance(template, str) else None

    @property
    def tokens(self) -> dict[int, str]:
        """The tokens whose embeddings it trains, by their ids."""
        # peft takes one list of ids, or a list for each embedding table.
        indices = self.config.get("trainable_token_indices") or []
        ids_of_tables = list(indices.values()) if isinstance(indices, dict) else [indices]
        ids = ids_of_tables[0]
        if not ids:
            return {}
        tokenizer = self._tokenizer
        if tokenizer is None or any(other_ids != ids for other_ids in ids_of_tables):
            raise ToolkitError(
                f"The adapter {self.source} trains some tokens, but has no tokenizer that names them, or other ones "
                f"for input and output. {MERGE_IT}"
            )
        return {token_id: tokenizer.convert_ids_to_tokens(token_id) for token_id in ids}

    def weights(self) -> dict[str, Tensor]:
        """Read its tensors in fp32, converted so that every layer has the same rank and the same scale.

        Each lora_A is (rank, in_features) and each lora_B is (out_features, rank). A layer of a lower rank is filled
        with zeros, and a layer's own scale goes into its lora_B, so that it computes the same.
        """
        is_rslora = bool(self.config.get("use_rslora"))
        common_scale = scale_of(self.config["lora_alpha"], self.rank, self.variant == "rslora")
        weights = {}
        for stored_name, stored in _read_tensors(self.file).items():
            name = stored_name.replace(f"{MAGNITUDES}.weight", MAGNITUDES)
            weight = stored.float()
            rank, alpha = self._rank_and_alpha(name.partition(".lora_")[0])
            if name.endswith(".lora_A.weight"):
                weight = functional.pad(weight, (0, 0, 0, self.rank - rank))
            elif name.endswith(".lora_B.weight"):
                weight = weight * (scale_of(alpha, rank, is_rslora) / common_scale)
                weight = functional.pad(weight, (0, self.rank - rank))
            weights[name] = weight
        return weights

    def copy_to(self, folder: Path) -> None:
        """Copy the adapter into a new folder, with its tokenizer and the record of its training."""
        folder.mkdir()
        for pattern in (CONFIG, self.file.name, PROCESSOR_FILES, *_TOKENIZER_FILES):
            for file in self.file.parent.glob(pattern):
                shutil.copyfile(file, folder / file.name)
        if self.trained.base:
            write_facts(folder, self.trained)

    @functools.cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase | None:
        folder = self.file.parent
        return load_tokenizer(folder) if (folder / "tokenizer_config.json").exists() else None

    def _rank_and_alpha(self, layer: str) -> tuple[int, float]:
        """The rank and the alpha with which peft runs this layer."""
        from peft.utils.other import get_pattern_key

        ranks = self.config.get("rank_pattern") or {}
        alphas = self.config.get("alpha_pattern") or {}
        rank_key = get_pattern_key(ranks, layer)
        alpha_key = get_pattern_key(alphas, layer)
        rank = ranks[rank_key] if rank_key in ranks else self.config["r"]
        alpha = alphas[alpha_key] if alpha_key in alphas else self.config["lora_alpha"]
        return rank, alpha


def variant_of(config: dict[str, JsonValue]) -> str:
    """The `lora_variant` of a Recipe that this config of peft stands for."""
    if config.get("use_dora"):
        return "dora"
    return "rslora" if config.get("use_rslora") else "lora"


def scale_of(alpha: float, rank: int, is_stabilised: bool) -> float:
    """The factor on a layer's product of B and A. Rank-stabilised LoRA divides by the root of the rank."""
    return alpha / (math.sqrt(rank) if is_stabilised else rank)


def write_facts(folder: Path, trained: TrainedAdapter) -> None:
    """Write nbtoolkit.json beside an adapter, so that it is checked against its base and prompted as its run is."""
    facts = {"format": FACTS_FORMAT} | trained.to_record()
    (folder / FACTS).write_text(json.dumps(facts, indent=1) + "\n", encoding="utf-8")


def merged_prompting(source: str, config: PretrainedConfig) -> TrainedAdapter:
    """The labels, prompt template and image size that a merged export records. Its chat template holds the rest."""
    try:
        facts = _read_facts(Path(source) / FACTS)
        trained = TrainedAdapter.from_record(facts) if facts else TrainedAdapter()
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise ToolkitError(
            f"Cannot read {Path(source) / FACTS}: {error}. Export the model again, or delete it."
        ) from None
    kinds = RowKinds(labels=trained.kinds.labels, image_size=getattr(config, IMAGE_SIZE_FIELD, None))
    return TrainedAdapter(prompt_template=trained.prompt_template, kinds=kinds)


# Finding an adapter


def find(source: str) -> PeftAdapter:
    """Find and check the adapter in a run's folder, in a folder of its own, or on the Hub."""
    path = user_path(source, "a run's folder or an adapter")
    if os.path.isdir(path):
        source = os.path.realpath(path)
        folder = Path(source)
        if (folder / "run.json").exists():
            folder = folder / "adapter"
    elif not os.path.exists(path) and hub.is_meant_as_run(path):
        raise hub.no_such_folder(path)
    elif os.path.exists(path) or not hub.is_hub_name(source):
        raise ToolkitError(
            f"{source!r} is neither a folder nor a Hub name. Give a Run, a run's folder, or a peft adapter's folder."
        )
    else:
        folder = _download(source)

    if _is_from_mlx(folder):
        raise ToolkitError(
            f"{source} is an adapter of MLX, and nbtoolkit reads those of peft. Fuse it into its base with "
            "mlx_lm.fuse, dequantized, and use the result as the model."
        )
    weights_file = next((folder / name for name in _WEIGHT_FILES if (folder / name).is_file()), None)
    config_file = folder / CONFIG
    if weights_file is None or not config_file.is_file():
        raise _no_adapter(source, folder)
    run = _run_around(folder)
    facts_file = run / "run.json" if run else folder / FACTS
    modified = tuple(file.stat().st_mtime_ns for file in (weights_file, config_file, facts_file) if file.exists())
    return _open(source, weights_file, config_file, facts_file, modified)


def is_bare_adapter(given: object) -> bool:
    """Whether it is an adapter's folder outside any run, or can only be a name on the Hub."""
    if not isinstance(given, str | os.PathLike):
        return False
    path = user_path(given, "a run's folder or an adapter")
    if not os.path.exists(path):
        return isinstance(given, str) and hub.is_hub_name(given) and not hub.is_meant_as_run(path)
    return os.path.exists(path / CONFIG) and _run_around(path.absolute()) is None


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        with hub.hub_errors(name), hub.without_bars():
            return Path(snapshot_download(name, allow_patterns=[CONFIG, FACTS, *_WEIGHT_FILES, *_TOKENIZER_FILES]))
    except ToolkitError as error:
        why = f"There is no folder {os.path.abspath(name)}, so the Hub was asked. "
        raise ToolkitError(why + message_of(error)) from error


def _is_from_mlx(folder: Path) -> bool:
    """Whether mlx-lm saved it. Its config has peft's name but other fields, and its weights have another name."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        config = json.loads((folder / CONFIG).read_bytes())
        return "peft_type" not in config and ("lora_parameters" in config or "fine_tune_type" in config)
    return (folder / "adapters.safetensors").exists()


def _run_around(folder: Path) -> Path | None:
    """The folder of the run whose adapter this is, if there is one."""
    return folder.parent if folder.name == "adapter" and os.path.exists(folder.parent / "run.json") else None


def _no_adapter(source: str, folder: Path) -> ToolkitError:
    problem = f"{source} has no adapter ({CONFIG} and {_WEIGHT_FILES[0]})."
    if _run_around(folder):
        train_again = in_code("Make that run's train call again", otherwise="Train that run again")
        return ToolkitError(f"{problem} " + train_again + ", which saves one.")
    if (folder / "config.json").exists():
        return ToolkitError(f"{problem} It is a whole model, so give it as the model.")
    return ToolkitError(problem)


# Reading and checking its files


@functools.lru_cache(maxsize=4)
def _open(
    source: str, weights_file: Path, config_file: Path, facts_file: Path, modified: tuple[int, ...]
) -> PeftAdapter:
    """Read and check an adapter's files. `facts_file` is its nbtoolkit.json or its run's run.json, and may be absent.

    The result is cached, because a panel plans again at every change. The `modified` times only key that cache.
    """
    try:
        config = _read_config(source, config_file)
        facts = _read_facts(facts_file)
        trained = TrainedAdapter.from_record(facts) if facts else TrainedAdapter()
        shapes = {name: tuple(tensor.shape) for name, tensor in _read_tensors(weights_file).items()}
        with weights_file.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        if not _is_as_recorded(facts, config, digest.hexdigest()):
            raise ValueError("its files are not those that its run wrote")
    except ToolkitError:
        raise
    except Exception as error:  # safetensors and torch have classes of their own for a file that is cut short.
        train_again = in_code("make its run's train call again", otherwise="train its run again")
        problem = f"Cannot read the adapter {source}: {error}."
        raise ToolkitError(f"{problem} Copy it again, or " + train_again + ".") from error

    damage = _damage(shapes)
    if damage:
        raise ToolkitError(f"Cannot use the adapter {source}, because {damage}.")
    unsupported = _unsupported_feature(config, shapes)
    if unsupported:
        raise ToolkitError(f"Cannot use the adapter {source}, because {unsupported}. {MERGE_IT}")

    scaling = [float(config["lora_alpha"]), bool(config.get("use_rslora")), config.get("alpha_pattern") or {}]
    digest.update(json.dumps(scaling, sort_keys=True).encode())
    is_finished = facts.get("status", "finished") == "finished"
    return PeftAdapter(source, weights_file, config, trained, is_finished, shapes, digest.hexdigest())


def _read_config(source: str, file: Path) -> dict[str, JsonValue]:
    """Read the config of a LoRA adapter, with the layers in its patterns named as in the bare model."""
    config = json.loads(file.read_bytes())
    if config.get("peft_type") != "LORA":
        raise ToolkitError(f"{source} is a {config.get('peft_type')} adapter, and not a LoRA one. {MERGE_IT}")
    for option in ("rank_pattern", "alpha_pattern"):
        pattern = config.get(option) or {}
        config[option] = {_unwrapped(layer): value for layer, value in pattern.items()}
    return config


def _read_facts(file: Path) -> dict[str, JsonValue]:
    """Read what nbtoolkit recorded of an adapter, which is nothing for anyone else's."""
    if not file.exists():
        return {}
    facts = json.loads(file.read_bytes())
    if file.name == FACTS and facts.get("format", FACTS_FORMAT) not in range(1, FACTS_FORMAT + 1):
        raise ToolkitError(f"{file} has format {facts['format']!r}; this release reads up to {FACTS_FORMAT}. Upgrade.")
    return facts


def _read_tensors(file: Path) -> dict[str, Tensor]:
    """Read the tensors under the names that peft saves them by, whatever the model was wrapped in at the time."""
    from safetensors.torch import load

    stored = torch.load(file, "cpu", weights_only=True) if file.suffix == ".bin" else load(file.read_bytes())
    tensors = {PEFT_PREFIX + _ADAPTER_NAME.sub(r"\1", _unwrapped(name)): tensor for name, tensor in stored.items()}
    if len(tensors) < len(stored):
        raise ToolkitError(f"{file} holds two adapters of the same layers, one wrapped in the other. Save only one.")
    return tensors


def _unwrapped(name: str) -> str:
    """The name of a layer or a tensor as the bare model has it."""
    return _OUTER_WRAPPERS.sub("", _INNER_WRAPPERS.sub("", name))


def _is_as_recorded(facts: dict[str, JsonValue], config: dict[str, JsonValue], weights_sha256: str) -> bool:
    """Whether the weights and the config agree with the run's record, in as far as that has anything on them."""
    recorded = dict(facts.get("identity", {}))
    if "lora_rank" in recorded:
        recorded.setdefault("lora_variant", "lora")  # A run's identity leaves out the default.
    on_disk = {"lora_rank": config["r"], "lora_alpha": config["lora_alpha"], "lora_variant": variant_of(config)}
    has_same_settings = all(recorded.get(name, value) == value for name, value in on_disk.items())
    return has_same_settings and facts.get("adapter_sha256", weights_sha256) == weights_sha256


def _damage(shapes: _Shapes) -> str | None:
    """What shows that the weights were not saved whole, and what to do. Neither merging nor another base mends that."""
    gather = (
        "That happens when a model that DeepSpeed ZeRO-3 or FSDP has sharded is saved without gathering its weights. "
        "Save it again from the training's checkpoint, with the weights gathered"
    )
    if not shapes:
        return f"it has no weights. {gather}"
    empty = [name for name, shape in shapes.items() if 0 in shape]
    if empty:
        return f"{len(empty)} of its {len(shapes)} tensors are empty, such as {_unwrapped(empty[0])}. {gather}"
    for name, shape in shapes.items():
        if not name.endswith((".lora_A.weight", ".lora_B.weight")):
            continue
        if len(shape) < 2:
            return f"its {_unwrapped(name)} is flat, and not a matrix. {gather}"
        layer = name.rpartition(".lora_")[0]
        for matrix in (f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"):
            if matrix not in shapes:
                return f"it lacks {_unwrapped(matrix)}. Save it again, or ask its author for a whole copy"
    return None


def _unsupported_feature(config: dict[str, JsonValue], shapes: _Shapes) -> str | None:
    """What this adapter uses of peft that nbtoolkit cannot run, as a clause."""
    for name in shapes:
        if not _SUPPORTED_TENSOR.fullmatch(name):
            return f"it holds more than LoRA matrices of linear layers, such as {name.removeprefix(PEFT_PREFIX)}"
    initialisation = str(config.get("init_lora_weights"))
    if initialisation.startswith(_INITIALISATIONS_THAT_CHANGE_THE_BASE):
        return f"it was begun with {initialisation}, which changes the base model's weights too"
    for option in _UNSUPPORTED_OPTIONS:
        if config.get(option):
            return f"it uses peft's {option}"
    if config.get("target_parameters") and (config.get("rank_pattern") or config.get("alpha_pattern")):
        return "its experts have ranks or scales of their own"
    return None


# A base model that is a folder
#
# An export is passed on, and an absolute path gives away user and project names. So it names the folder from the
# working directory, which is where peft looks. To open it from elsewhere, an index in the cache keeps the whole path.


def is_path(model: str) -> bool:
    """Whether the name of a model stands for a folder, which need not exist, and not for a model on the Hub."""
    return hub.is_folder(model) or os.path.isabs(model) or model.startswith(("./", "../"))


def shown_name(model: str) -> str:
    """A Hub name as it is, and of a folder only the last part."""
    return Path(model).name if is_path(model) else model


def bare_name(folder: str) -> str:
    """The folder's last part, behind "./". Without that, peft would download whatever has this name on the Hub."""
    return f"./{Path(folder).name}"


def relative_name(folder: str) -> str:
    """The folder's path from the working directory, or `bare_name` if that would spell out its whole path."""
    target = Path(os.path.realpath(folder))
    home = Path(os.path.realpath(os.path.expanduser("~")))
    try:
        common_parent = Path(os.path.commonpath([target, Path.cwd()]))
    except (OSError, ValueError):  # The working directory is gone, or on another drive.
        return bare_name(folder)
    passes_the_root = common_parent == common_parent.parent
    names_the_user = target.is_relative_to(home) and not common_parent.is_relative_to(home)
    if passes_the_root or names_the_user:
        return bare_name(folder)
    relative = Path(os.path.relpath(target)).as_posix()
    return relative if relative.startswith("../") else f"./{relative}"


def remember(name: str, key: str, folder: str) -> None:
    """Note in the index that `name` stands for `folder`. `key` is the base's digest, or else the adapter's."""
    with contextlib.suppress(ToolkitError):  # With a read-only cache, the relative name has to do.
        write_text(_index_entry(name, key), json.dumps(os.path.realpath(folder)))


def _base_folder(name: str, key: str, *, digest: str | None, adapter: Path) -> str:
    """The folder that an adapter's relative `name` stands for. Any other name, and one that is not found, stays.

    It is sought in the index, from the working directory, and from each folder around the `adapter`, as after a whole
    project has been moved. With a `digest`, only a folder with those weights counts.
    """
    if not name.startswith(("./", "../")):
        return name
    candidates = []
    with contextlib.suppress(OSError, ValueError, TypeError):
        candidates.append(Path(json.loads(_index_entry(name, key).read_bytes())))
    candidates.append(Path(name))
    if digest:
        candidates += [parent / name for parent in adapter.parents]
    for folder in candidates:
        with contextlib.suppress(OSError, ValueError, LookupError):
            if (folder / "config.json").is_file() and (digest is None or hub.digest(folder) == digest):
                return os.path.realpath(folder)
    return name


def _index_entry(name: str, key: str) -> Path:
    """The file in the cache that holds the whole path for this name and key."""
    return cache_directory() / "base_models" / hashlib.sha256(json.dumps([name, key]).encode()).hexdigest()
