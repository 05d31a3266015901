"""What a run starts with besides the base weights: the adapter of `start_from`, and the tokenizer.

The adapter fixes the LoRA shape, and must suit the model. The tokenizer is the model's own, with the recipe's or the
adapter's new tokens and chat template.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nbtoolkit.adapters.peft_adapter import MERGE_IT, PEFT_PREFIX, PeftAdapter
from nbtoolkit.adapters.portable import adapted_layers, layer_paths, renamed
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import user_path
from nbtoolkit.common.messages import in_code, setting
from nbtoolkit.data import ChatFormat, Examples, load_tokenizer
from nbtoolkit.data.messages import say
from nbtoolkit.planning.anatomy import Anatomy, choose_targets
from nbtoolkit.planning.vision import tower_sizes
from nbtoolkit.pretrained import hub
from nbtoolkit.pretrained.families import IMAGE_FAMILIES
from nbtoolkit.recipe import FIELDS, Recipe

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase


# The adapter of `start_from`


def with_adapter_shape(
    recipe: Recipe, start: PeftAdapter, config: PretrainedConfig, anatomy: Anatomy
) -> tuple[Recipe, dict[str, str]]:
    """The recipe with the adapter's rank, alpha, variant, targets and new tokens, and the reasons for those.

    A field that asks for something else is an error. One that is at its default counts as not given.
    """
    shape = {
        "lora_rank": start.rank,
        "lora_alpha": start.config["lora_alpha"],
        "lora_variant": start.variant,
        "lora_targets": _adapter_targets(recipe, start, config, anatomy),
        "new_tokens": tuple(start.tokens.values()),
        "train_vision": bool(_adapted_in_tower(recipe, start, config)),
    }
    for name, value in shape.items():
        asked = getattr(recipe, name)
        if asked in (value, FIELDS[name].default):
            continue
        if name == "lora_targets" and choose_targets(anatomy, asked).layers == choose_targets(anatomy, value).layers:
            continue
        raise ToolkitError(
            setting(name)
            + f" is {asked!r}, but the adapter {start.source} has {value!r:.300}, and training goes on in its shape. "
            + ("Leave " + setting(name) + " out; or export that adapter merged, and train the result as the model.")
        )
    reason = "As in the adapter of " + setting("start_from") + "."
    reasons: dict[str, str] = {name: reason for name, value in shape.items() if value not in ((), "lora", False)}
    reasons["start_from"] = f"Its adapter (digest {start.digest[:8]}) is copied into a new run, and stays as it is."
    return recipe.replace(**shape, start_from=start.source), reasons


def check_base(recipe: Recipe, start: PeftAdapter) -> list[str]:
    """Refuse an adapter of another base model, as far as that shows before any download, and give the warnings."""
    warnings = []
    if not start.is_finished:
        warnings.append(f"The run in {start.source} is not finished, so its adapter is the one that it saved last.")
    digest = _digest_if_downloaded(recipe)
    base = start.base
    if start.trained.base:
        require_same_weights(start, recipe.model, digest)
    elif base and digest and hub.is_folder(base) and (Path(base) / "config.json").exists():
        if hub.digest(Path(hub.locate(base))) != digest:
            raise _wrong_base(start, recipe.model, "the weights differ")
    elif base and _plain_name(base) != _plain_name(recipe.model):
        if hub.is_hub_name(base) and not hub.is_folder(recipe.model):
            raise _wrong_base(start, recipe.model, "it names another one")
        warnings.append(
            f"The adapter {start.source} was trained on {base}. Its sizes suit {recipe.model}, but unless that "
            "is a copy of the same model, its answers are wrong."
        )
    return warnings


def require_same_weights(start: PeftAdapter, model: str, digest: str | None) -> None:
    """Refuse a model whose files' digest is not the one that the adapter has recorded of its base."""
    if start.trained.base and digest not in (None, start.trained.base.digest):
        raise _wrong_base(start, model, "the weights differ")


def _digest_if_downloaded(recipe: Recipe) -> str | None:
    snapshot = hub.local_snapshot(recipe.model, revision=recipe.revision)
    if not snapshot:
        return None
    files = hub.weight_files(snapshot)
    is_complete = files and all(file.exists() for file in files)
    return hub.digest(snapshot) if is_complete else None


def _adapted_in_tower(recipe: Recipe, start: PeftAdapter, config: PretrainedConfig) -> set[str]:
    """The vision tower's linear layers, if the adapter is on all of them as `train_vision` puts it."""
    if config.model_type not in IMAGE_FAMILIES:
        return set()
    linears = set(tower_sizes(recipe).linears)
    return linears if linears <= adapted_layers(start.shapes) else set()


def _adapter_targets(
    recipe: Recipe, start: PeftAdapter, config: PretrainedConfig, anatomy: Anatomy
) -> str | tuple[str, ...]:
    """The shortest `lora_targets` for the adapter's layers. Its tensors tell which, as its config may use a pattern."""
    to_loaded_names = layer_paths(config, recipe.trust_remote_code)[::-1]
    shapes = {renamed(key, to_loaded_names): shape for key, shape in start.shapes.items()}
    experts = tuple(renamed(name, to_loaded_names) for name in start.config.get("target_parameters") or ())
    layers = sorted(adapted_layers(shapes) - _adapted_in_tower(recipe, start, config))
    if experts:
        layers = [name for name in layers if not name.endswith(".experts")]

    linears = {linear.name: linear for linear in anatomy.linears}
    for name in layers:
        if name not in linears and name in anatomy.module_names:
            raise ToolkitError(
                f"The adapter {start.source} adapts {name}, which is no linear layer of the decoder. " + MERGE_IT
            )
        if name not in linears:
            raise _wrong_base(start, recipe.model, f"it adapts {name}, which this language model lacks")
        inputs = shapes.get(f"{PEFT_PREFIX}{name}.lora_A.weight", (0, 0))[-1]
        outputs = shapes.get(f"{PEFT_PREFIX}{name}.lora_B.weight", (0, 0))[0]
        linear = linears[name]
        if (inputs, outputs) != (linear.inputs, linear.outputs):
            cause = f"its {name} is {inputs} by {outputs}, not {linear.inputs} by {linear.outputs}"
            raise _wrong_base(start, recipe.model, cause)

    wanted = choose_targets(anatomy, (*layers, *experts)).layers
    leaves = dict.fromkeys(name.rpartition(".")[2] for name in layers)
    spellings: list[str | tuple[str, ...]] = ["all-linear", (*leaves, *experts), (*layers, *experts)]
    return next(spelling for spelling in spellings if choose_targets(anatomy, spelling).layers == wanted)


def _wrong_base(start: PeftAdapter, model: str, cause: str) -> ToolkitError:
    """The error for an adapter that does not suit `model`. It recommends the adapter's base only if that can help."""
    base = start.base
    if not base:
        way_out = "Give the model that it was trained on."
    elif os.path.realpath(os.path.expanduser(base)) == os.path.realpath(os.path.expanduser(model)):
        return ToolkitError(
            f"The adapter {start.source} names {model} as its base, but does not suit it: {cause}. It was trained on "
            "another revision of that model, or on one that was changed or loaded as another class. Give the model "
            "as it was in that training."
        )
    elif hub.is_folder(base) or hub.is_hub_name(base):
        way_out = f"Use {base} as the model."
    else:
        way_out = f"Give the model that it was trained on, which was in {base}."
    return ToolkitError(f"The adapter {start.source} is not for {model}: {cause}. {way_out}")


def _plain_name(model: str) -> str:
    """A model's name without the account, and without the ending of a quantized copy."""
    return re.sub(r"(-unsloth)?(-bnb)?(-[48]bit)?$", "", os.path.basename(model.rstrip("/")).lower())


# The tokenizer


class TokenizerArguments(NamedTuple):
    """The arguments of `tokenizer_for`, which are all that a run's tokenizer depends on."""

    model: str
    revision: str | None
    trust_remote_code: bool
    tokens: tuple[str, ...]
    template: str | None


def tokenizer_arguments(settings: Recipe, start: PeftAdapter | None) -> TokenizerArguments:
    """Describe a recipe's tokenizer. An adapter goes on with the chat template that it was trained with."""
    return TokenizerArguments(
        model=hub.locate(settings.model),
        revision=settings.revision,
        trust_remote_code=settings.trust_remote_code,
        tokens=settings.new_tokens,
        template=settings.chat_template or (start.chat_template if start else None),
    )


def tokenizer_for(
    model: str, revision: str | None, trust_remote_code: bool, tokens: tuple[str, ...], template: str | None
) -> PreTrainedTokenizerBase:
    """Load a model's tokenizer, add the new `tokens`, and put any other chat `template` in place of its own."""
    from tokenizers import AddedToken

    tokenizer = load_tokenizer(model, revision=revision, trust_remote_code=trust_remote_code)
    # They are not special tokens, which decoding would leave out of the answers.
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens if token not in known])
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer


def template_text(given: str | None) -> str | None:
    """A recipe's `chat_template`, read from its file if it names one."""
    if given is None or "{{" in given or "{%" in given:
        return given
    try:
        text = user_path(given, "a chat template's file").read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ToolkitError(
            f"chat_template is {given!r:.80}, which is neither a Jinja template nor a file in UTF-8 that can be read "
            f"({error}). Give the template's text, or its file."
        ) from error
    if "{{" not in text:
        raise ToolkitError(f"{os.path.abspath(given)} is no Jinja template: it has no {{{{ ... }}}}. Give one that is.")
    return text


def vocabulary_size(stored: int, tokenizer: PreTrainedTokenizerBase, tokens: tuple[str, ...]) -> int:
    """How many rows the embeddings will have. New tokens fill any unused rows before the table grows."""
    highest_id = max(tokenizer.convert_tokens_to_ids(list(tokens)), default=-1)
    return max(stored, highest_id + 1)


def check_tokens(
    settings: Recipe, start: PeftAdapter | None, tokenizer: PreTrainedTokenizerBase, config: PretrainedConfig
) -> None:
    """Refuse new tokens whose ids are not the adapter's, or for which the embeddings cannot grow."""
    ids = tokenizer.convert_tokens_to_ids(list(settings.new_tokens))
    if start and list(start.tokens) != ids:
        raise ToolkitError(
            f"The adapter {start.source} has its tokens at other ids than the tokenizer of {settings.model} gives "
            "them. " + MERGE_IT
        )
    text_config = config.get_text_config()
    if max(ids, default=0) >= text_config.vocab_size and getattr(text_config, "hidden_size_per_layer_input", None):
        raise ToolkitError(
            f"{settings.model} has embeddings for each layer, which cannot grow. In new_tokens, name tokens that its "
            "vocabulary keeps spare, such as <unused0>."
        )


def check_embeddings(
    model: str, tokenizer: PreTrainedTokenizerBase, embeddings: int, examples: Examples | None
) -> list[str]:
    """Warn if some tokens have no embedding, and refuse if one of those is used. Gemma 3 1B has one that never is."""
    if len(tokenizer) <= embeddings:
        return []
    sizes = f"The tokenizer of {model} has {len(tokenizer):,} tokens, and the model has embeddings for {embeddings:,}"
    sample = ChatFormat(tokenizer).encode_prompt([say("user", "Q"), say("assistant", "A"), say("user", "Q")])
    highest_id = max(*sample, examples.highest_id if examples else 0)
    if highest_id >= embeddings:
        token = tokenizer.convert_ids_to_tokens(highest_id)
        other_way = in_code(
            "call resize_token_embeddings(len(tokenizer)) on the model and save it", otherwise="choose another model"
        )
        raise ToolkitError(
            f"{sizes}. The rows or the chat template use {token!r}, which has none. "
            "Use the model's own tokenizer, or " + other_way + "."
        )
    return [f"{sizes}. A prompt must not use the others, such as {tokenizer.convert_ids_to_tokens(embeddings)!r}."]
