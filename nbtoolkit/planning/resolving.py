"""`make_plan`: resolving a Recipe for a Machine.

It reads the model's config, tokenises the data, and has planner.py choose the settings. `preview_training` stops after
the tokenising.
"""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from nbtoolkit import hardware
from nbtoolkit.adapters import peft_adapter
from nbtoolkit.adapters.peft_adapter import PeftAdapter
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import setting
from nbtoolkit.data import Data, Examples, Pairs, Prompts, Tokenized, has_fallback_template, tokenize
from nbtoolkit.data.preview import Preview
from nbtoolkit.events import Listener, ignore
from nbtoolkit.hardware import Machine
from nbtoolkit.methods import method_named
from nbtoolkit.planning import replaying, starting
from nbtoolkit.planning.anatomy import (
    anatomy_of,
)
from nbtoolkit.planning.limits import LoadedState, Occupancy
from nbtoolkit.planning.planner import Planner
from nbtoolkit.planning.plans import Plan
from nbtoolkit.planning.prompting import Prompting, prompting
from nbtoolkit.planning.ranks import ALONE, Ranks
from nbtoolkit.pretrained import hub
from nbtoolkit.pretrained.gguf_support import why_no_gguf
from nbtoolkit.recipe import Recipe

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase


def make_plan(
    recipe: Recipe,
    data: Data | None,
    machine: Machine,
    occupancy: Occupancy,
    *,
    ranks: Ranks = ALONE,
    config: PretrainedConfig | None = None,
    loaded: LoadedState | None = None,
    progress: Listener = ignore,
) -> Plan:
    """Resolve every "auto" of a recipe, and estimate the memory. A `config` saves reading the model's own."""
    loaded = loaded or LoadedState()
    hardware.choose_device(machine, recipe.device)  # This mistake needs no network to find.
    config = config or _load_config(recipe)
    _check_max_length(recipe, config)
    method = method_named(recipe.method)
    method.check_recipe(recipe)
    method_reason = method.describe(recipe)
    anatomy = anatomy_of(config, trust_remote_code=recipe.trust_remote_code)

    asked = recipe
    recipe, start, reasons = _with_template_and_adapter(asked, config)
    if method_reason:
        reasons["method"] = method_reason
    warnings = starting.check_base(recipe, start) if start else []

    tokenizer = loaded.tokenizer
    has_local_tokenizer = hub.is_folder(recipe.model) and Path(hub.locate(recipe.model), "tokenizer.json").exists()
    if data is not None or has_local_tokenizer or recipe.new_tokens:
        tokenizer = tokenizer or _cached_tokenizer(starting.tokenizer_arguments(recipe, start), id(config))
        starting.check_tokens(recipe, start, tokenizer, config)
    examples, cut_examples = None, None
    replay = replaying.choose_without_data(recipe)
    if data is not None:
        prompted, examples = _tokenize_for_training(recipe, data, start, tokenizer, config, progress)
        cut_examples = functools.partial(_examples, prompted=prompted, tokenizer=tokenizer, config=config)
        warnings += [*examples.warnings(), *prompted.warnings]
        if data.images:
            recipe = recipe.replace(image_size=prompted.trained.kinds.image_size)
            reasons["image_size"] = prompted.image_size_reason
        replay = replaying.choose(recipe, examples, prompted, tokenizer, hub.context_length(config))
        if has_fallback_template(tokenizer):
            warnings.append(
                f"{recipe.model} has no chat template, so it gets a simple one, which is saved with the run."
            )
    if tokenizer is not None:
        embeddings = starting.vocabulary_size(anatomy.vocabulary, tokenizer, recipe.new_tokens)
        warnings += starting.check_embeddings(recipe.model, tokenizer, embeddings, examples)

    planner = Planner(config, anatomy, machine, occupancy, ranks, examples, cut_examples, replay.prompts, loaded, start)
    plan = planner.plan(recipe.replace(replay=replay.share), data, warnings)
    if asked.replay:
        reasons["replay"] = replaying.explained(replay, plan.settings, examples, plan.blueprint.work)
    sees = bool((data is not None and data.images) or (start and start.trained.kinds.image_size))
    note = _export_note(recipe, config, tokenizer, with_images=sees)
    return dataclasses.replace(plan, recipe=asked, reasons=plan.reasons | reasons, export_note=note)


def preview_training(
    recipe: Recipe,
    data: Data,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    reasoning: str | None = None,
    progress: Listener = ignore,
) -> Preview:
    """Show the tokens that training would use: by the recipe's method, chat template, new tokens and `start_from`.

    It needs only the model's config and tokenizer. `tokenizer` and `reasoning` are those of a Model that is loaded.
    """
    config = _load_config(recipe)
    if tokenizer is None:
        recipe, start, _ = _with_template_and_adapter(recipe, config)
        tokenizer = starting.tokenizer_for(*starting.tokenizer_arguments(recipe, start))
    else:
        start = _starting_adapter(recipe)
    prompted, examples = _tokenize_for_training(recipe, data, start, tokenizer, config, progress, reasoning=reasoning)

    def tokenize_side(side: Data) -> Tokenized:
        context = hub.context_length(config)
        return tokenize(side, tokenizer, max_length=recipe.max_length, context=context, kinds=prompted.trained.kinds)

    if isinstance(examples, Pairs):
        preview = Preview.of_pairs(tokenizer, examples, prompted.data, tokenize_side)
    elif isinstance(examples, Prompts):
        preview = Preview.of_prompts(tokenizer, examples, prompted.data)
    else:
        preview = Preview.of_rows(tokenizer, examples)
    return preview.with_warnings(list(prompted.warnings))


# The model's files and the data


def _load_config(recipe: Recipe) -> PretrainedConfig:
    return hub.load_config(recipe.model, revision=recipe.revision, trust_remote_code=recipe.trust_remote_code)


def _check_max_length(recipe: Recipe, config: PretrainedConfig) -> None:
    context = hub.context_length(config)
    if recipe.max_length != "auto" and context and recipe.max_length > context:
        raise ToolkitError(
            setting("max_length")
            + f" is {recipe.max_length}, but {recipe.model} takes at most {context} tokens. Lower it."
        )


def _export_note(
    recipe: Recipe, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase | None, *, with_images: bool
) -> str:
    """The plan's line about a model that has no GGUF. It is no warning, because many users want none."""
    cause = why_no_gguf(config, tokenizer, trust_remote_code=recipe.trust_remote_code, with_images=with_images)
    if not cause:
        return ""
    return f"Export: as an adapter or a merged model, but not as GGUF, for which nbtoolkit does not know {cause}."


def _starting_adapter(recipe: Recipe) -> PeftAdapter | None:
    return peft_adapter.find(recipe.start_from) if recipe.start_from else None


def _with_template_and_adapter(
    recipe: Recipe, config: PretrainedConfig
) -> tuple[Recipe, PeftAdapter | None, dict[str, str]]:
    """Read the chat template's file and the adapter of `start_from`. Give the filled recipe, adapter and reasons."""
    recipe = recipe.replace(chat_template=starting.template_text(recipe.chat_template))
    start = _starting_adapter(recipe)
    if start is None:
        return recipe, None, {}
    anatomy = anatomy_of(config, trust_remote_code=recipe.trust_remote_code)
    recipe, reasons = starting.with_adapter_shape(recipe, start, config, anatomy)
    return recipe, start, reasons


@functools.lru_cache(maxsize=2)
def _cached_tokenizer(arguments: starting.TokenizerArguments, config_id: int) -> PreTrainedTokenizerBase:
    """The tokenizer, cached because a panel plans again at every change. `config_id` is only part of the key."""
    return starting.tokenizer_for(*arguments)


def _tokenize_for_training(
    recipe: Recipe,
    data: Data,
    start: PeftAdapter | None,
    tokenizer: PreTrainedTokenizerBase,
    config: PretrainedConfig,
    progress: Listener,
    *,
    reasoning: str | None = None,
) -> tuple[Prompting, Examples]:
    """Prompt the rows as training will, and turn them into the examples of the recipe's method."""
    prompted = prompting(recipe, data, start, tokenizer, reasoning=reasoning)
    return prompted, _examples(recipe, prompted, tokenizer, config, progress)


def _examples(
    recipe: Recipe,
    prompted: Prompting,
    tokenizer: PreTrainedTokenizerBase,
    config: PretrainedConfig,
    progress: Listener = ignore,
) -> Examples:
    method = method_named(recipe.method)
    context = hub.context_length(config)
    return method.examples(recipe, prompted.data, tokenizer, context, prompted.trained.kinds, progress)
