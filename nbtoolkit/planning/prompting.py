"""How a stage of training prompts the model: as its rows say, and as the stage before it did where they are silent."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nbtoolkit.adapters.peft_adapter import PeftAdapter
from nbtoolkit.adapters.trained_adapter import TrainedAdapter
from nbtoolkit.common.messages import if_offered, if_typed, in_code, setting
from nbtoolkit.data import Data, RowKinds
from nbtoolkit.data.messages import ChatMessage
from nbtoolkit.data.prompt_template import PromptTemplate
from nbtoolkit.data.records import counted, shortened
from nbtoolkit.methods import method_named
from nbtoolkit.planning.vision import choose_image_size
from nbtoolkit.recipe import Recipe

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Prompting:
    """The rows as they will be trained on, and what the adapter will have learned to expect."""

    data: Data
    trained: TrainedAdapter
    warnings: tuple[str, ...] = ()
    image_size_reason: str = ""
    supplies_prompts: bool = True
    """False for a run that was begun in run format 1 or 2, where all rows were taken as they came."""

    def held_out(self, data: Data) -> Data:
        """Evaluation rows, prompted as the training rows are."""
        return self.trained.prompted(data) if self.supplies_prompts else data


def prompting(
    recipe: Recipe,
    data: Data,
    start: PeftAdapter | None,
    tokenizer: PreTrainedTokenizerBase,
    *,
    reasoning: str | None = None,
) -> Prompting:
    """Give the rows the system prompt and the prompt template of the earlier stage, where they lack their own.

    `start` is the adapter of `start_from`. `reasoning` is the mode that the user has set on the Model.
    """
    parent = start.trained if start else TrainedAdapter()
    prompted = parent.prompted(data, fill_template=_is_the_parents_task(recipe, data, parent))
    method = method_named(recipe.method)
    image_size, image_size_reason = parent.kinds.image_size, ""
    if data.images:
        image_size, image_size_reason = choose_image_size(recipe, data, image_size)
    kinds = method.answer_kinds(prompted, parent)
    reasoning = method.reasoning_mode(recipe, kinds, parent, tokenizer, reasoning)
    kinds = replace(kinds, reasoning=reasoning, image_size=image_size)
    trained = _adapter_trained_on(prompted, kinds, parent)
    warnings = _inheritance_warnings(data, prompted) + _system_prompt_warnings(prompted, trained.system)
    return Prompting(prompted, trained, tuple(warnings), image_size_reason)


def prompting_of_format_2(recipe: Recipe, data: Data, start: PeftAdapter | None) -> Prompting:
    """Take the rows as they came, which is how an unfinished run of run format 1 or 2 continues."""
    parent = start.trained if start else TrainedAdapter()
    kinds = method_named(recipe.method).answer_kinds(data, parent)
    return Prompting(data, _adapter_trained_on(data, kinds, TrainedAdapter()), supplies_prompts=False)


def _is_the_parents_task(recipe: Recipe, data: Data, parent: TrainedAdapter) -> bool:
    """Whether the rows continue the earlier stage's task.

    DPO and GRPO always refine it. SFT may teach another one, unless its prompts have the same columns.
    """
    if method_named(recipe.method).refines:
        return True
    columns = dict.fromkeys(data.origin.columns)
    return parent.prompt_template is not None and not parent.prompt_template.missing_in(columns)


def _adapter_trained_on(data: Data, kinds: RowKinds, parent: TrainedAdapter) -> TrainedAdapter:
    """What an adapter expects of its prompts once it has gone on from `parent` with these rows."""
    teachers = tuple(dict.fromkeys([*parent.teachers, *data.teachers]))
    if not data.system_prompts:  # Plain text teaches nothing about prompts.
        return TrainedAdapter(
            system=parent.system,
            some_rows_lacked_system=parent.some_rows_lacked_system,
            prompt_template=parent.prompt_template,
            kinds=kinds,
            multi_turn=bool(parent.multi_turn),
            longest_row=parent.longest_row,
            teachers=teachers,
        )
    return TrainedAdapter(
        system=data.usual_system,
        some_rows_lacked_system=None in data.system_prompts,
        prompt_template=_prompt_template(data, parent.prompt_template),
        kinds=kinds,
        multi_turn=data.multi_turn or bool(parent.multi_turn),
        longest_row=parent.longest_row,
        teachers=teachers,
    )


def _prompt_template(data: Data, inherited: PromptTemplate | None) -> PromptTemplate | None:
    """The template that the rows were read with, or the inherited one if most prompts are already written in it."""
    template = data.origin.prompt_template
    has_template = template is not None and not template.is_one_column
    if has_template or not inherited or inherited.is_one_column:
        return template
    prompts = [message["content"] for message in _last_questions(data)]
    matching = sum(map(inherited.matches, prompts))
    return inherited if 2 * matching > len(prompts) else template


def _last_questions(data: Data) -> list[ChatMessage]:
    """The last message of the user in each conversation."""
    questions = []
    for row in data:
        asked = [message for message in row.get("messages", ()) if message["role"] == "user"]
        questions += asked[-1:]
    return questions


def _inheritance_warnings(given: Data, prompted: Data) -> list[str]:
    """Say what the rows have been given of the earlier stage's prompts."""
    warnings: list[str] = []
    supplied = given.system_prompts[None] - prompted.system_prompts[None]
    if supplied:
        warnings.append(
            "The system prompt of "
            + setting("start_from")
            + f" is given to the {counted(supplied, 'row')} without one."
            + if_typed(" To train them without it, read them with " + setting('system=""') + ".")
        )
    template = prompted.origin.prompt_template
    if template != given.origin.prompt_template and _last_questions(prompted) != _last_questions(given):
        warnings.append(
            "The prompts are put into the template of "
            + setting("start_from")
            + f", {shortened(str(template))!r}."
            + if_typed(" To train on other prompts, read the rows with a template of their own.")
        )
    return warnings


def _system_prompt_warnings(data: Data, usual: str | None) -> list[str]:
    """If the conversations differ in their system prompts, say which one a later prompt will get."""
    counts = data.system_prompts
    if len(counts) < 2:
        return []
    if usual:
        return [
            f"{counts[usual]:,} of {counts.total():,} conversations have the system prompt {shortened(usual)!r}. "
            "A prompt without one will get it, in generate, evaluate and the exports."
        ]
    without_code = if_offered(
        "system", "Give all rows the same " + setting("system=") + ".", otherwise="Give each prompt its own."
    )
    return [
        "The conversations differ in their system prompts, and none is the usual one, so none will be supplied. "
        + in_code("Give each prompt its own, or set model.system after training.", otherwise=without_code)
    ]
