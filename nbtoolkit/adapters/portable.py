"""Saving an adapter and its tokenizer so that other tools load them: peft, trl, vLLM and older transformers.

A multimodal checkpoint is trained as its language model alone, but servers and trl load an adapter on the checkpoint's
own class, where the layers have other names. `paths`, in this module, is the pair of those two places that
`layer_paths` gives. For any other model it is empty.
"""

from __future__ import annotations

import copy
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from nbtoolkit.adapters.peft_adapter import PEFT_PREFIX, TOKEN_ROWS
from nbtoolkit.common.files import JsonValue
from nbtoolkit.pretrained import hub
from nbtoolkit.pretrained.modules import decoder_layers, skeleton_of

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

# The keys under which transformers notes in a config where its files were loaded from.
_PATH_KEY = re.compile(r".*name_or_path|.*_file|cache_dir")


# The adapter


def portable(weights: Mapping[str, Tensor], lora: LoraConfig, paths: list[str]) -> tuple[dict[str, Tensor], LoraConfig]:
    """The weights and a copy of peft's config, in the names of the checkpoint's own class."""
    weights = {renamed(name, paths): weight for name, weight in weights.items()}
    lora = copy.deepcopy(lora)
    lora.inference_mode = True
    if paths:
        # Each layer is named in full, since a short name such as q_proj would reach the vision tower too.
        lora.target_modules = {layer for layer in adapted_layers(weights) if not layer.endswith(".experts")}
        lora.target_parameters = [renamed(name, paths) for name in lora.target_parameters or ()] or None
    return weights, lora


def layer_paths(config: PretrainedConfig, trust_remote_code: bool) -> list[str]:
    """Where the decoder layers are in the class that is trained, and in a multimodal checkpoint's own class.

    For instance ["model.layers.", "model.language_model.layers."]. Empty for a model that is not multimodal.
    """
    if not hub.is_multimodal(config):
        return []
    paths = []
    for whole in (False, True):
        model = skeleton_of(config, trust_remote_code, whole=whole)
        names = {module: name for name, module in model.named_modules()}
        paths.append(f"{names[decoder_layers(model)]}.")
    return paths


def renamed(name: str, paths: list[str]) -> str:
    """A tensor's name with the second of the `paths` in place of the first. Reverse them to go back."""
    if not paths:
        return name
    if name.endswith(TOKEN_ROWS):  # The embeddings lie beside the layers, one level up.
        paths = [f"{path.rsplit('.', 2)[0]}." for path in paths]
    # Only at the start: Llama 4's vision tower has "model.layers." inside its names.
    return re.sub(f"^({re.escape(PEFT_PREFIX)})?{re.escape(paths[0])}", rf"\1{paths[1]}", name)


def adapted_layers(keys: Iterable[str]) -> set[str]:
    """The names in the bare model of the layers that these tensors of peft adapt."""
    layers = set()
    for key in keys:
        if ".lora_" in key:
            layer = key.removeprefix(PEFT_PREFIX).partition(".lora_")[0]
            layers.add(layer.replace(".base_layer", ""))
    return layers


def how_to_load(paths: list[str], *, names_its_base: bool = True) -> str:
    """A line of Python that loads the adapter. peft finds the base model itself only where the config leads to it."""
    if names_its_base and not paths:
        return "peft.AutoPeftModelForCausalLM.from_pretrained(folder)"
    return f"peft.PeftModel.from_pretrained({auto_class(paths)}.from_pretrained(base), folder)"


def auto_class(paths: list[str]) -> str:
    """The class of transformers that loads the whole checkpoint."""
    return "transformers.AutoModelForImageTextToText" if paths else "transformers.AutoModelForCausalLM"


# The tokenizer


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Save a tokenizer so that transformers 4 and 5 both load it, and without a path of this computer in its config.

    The config that `save_pretrained` writes fails in transformers 4.57, which older vLLM servers have.
    """
    tokenizer.save_pretrained(str(folder))
    config_file = folder / "tokenizer_config.json"
    if config_file.is_file():  # Mistral's own tokenizer saves none.
        config = without_paths(json.loads(config_file.read_bytes()))
        config = _for_transformers_4(config, tokenizer)
        config_file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def without_paths(config: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """A config of transformers without the entries in which it notes where its files were loaded from."""
    kept = {}
    for key, value in config.items():
        if isinstance(value, dict):
            kept[key] = without_paths(value)
        elif not (isinstance(value, str) and _PATH_KEY.fullmatch(key) and os.path.isabs(value)):
            kept[key] = value
    return kept


def _for_transformers_4(config: dict[str, JsonValue], tokenizer: PreTrainedTokenizerBase) -> dict[str, JsonValue]:
    """A tokenizer's config in the spellings of transformers 4, all of which version 5 still reads."""
    config = dict(config)
    # In version 4, "extra" tokens are those with a name, such as image_token, and the list is "additional".
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    named_tokens = config.pop("model_specific_special_tokens", None)
    if named_tokens:
        config["extra_special_tokens"] = named_tokens

    # Given add_prefix_space, version 4's Llama class ignores tokenizer.json and wants a SentencePiece model.
    needs_sentencepiece = config["tokenizer_class"] == "LlamaTokenizer" and config.get("add_prefix_space") is not None
    if config["tokenizer_class"] == "TokenizersBackend" or needs_sentencepiece:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config["padding_side"] = tokenizer.padding_side
        config["model_input_names"] = tokenizer.model_input_names  # Or it adds token_type_ids, which generate refuses.

    # Version 4's Llama and Gemma classes add a start token unless told not to, whatever tokenizer.json says.
    ids = tokenizer.encode("a")
    config["add_bos_token"] = ids[:1] == [tokenizer.bos_token_id]
    config["add_eos_token"] = ids[-1:] == [tokenizer.eos_token_id]
    return config
