"""The forms of prompt that `generate` takes, and how each becomes tokens.

A prompt is a string, an image, a conversation, a dict of columns or a row of a Data. Several come as a list, a
DataFrame or a Data. Strings, images and columns are written into the prompt template of training.
"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import message_of
from nbtoolkit.data import Data, RowInputs, load_data
from nbtoolkit.data.chat.row_kinds import RowDict
from nbtoolkit.data.chat.template import Tools, wrapped
from nbtoolkit.data.columns import (
    PROMPTS,
    SYSTEMS,
    TOOLS,
    find_column,
    guess_column,
    listed,
    normalize_name,
)
from nbtoolkit.data.images import BadImage, ImageFile, is_embedded, looks_like_image
from nbtoolkit.data.layouts.image_columns import columns_for_model
from nbtoolkit.data.messages import (
    ChatMessage,
    image_sources,
    is_conversation,
    is_message,
    parse_conversation,
    parse_structure,
)
from nbtoolkit.data.prompt_template import PromptTemplate
from nbtoolkit.data.readers.typed_tables import with_whole_numbers
from nbtoolkit.data.records import BadRecord, as_text, is_filled
from nbtoolkit.data.trained_columns import warn_of_other_images
from nbtoolkit.events import Listener, Note
from nbtoolkit.model.handle import Model
from nbtoolkit.pretrained.processors import Processors

_PROMPT_FORMS = 'a string, a conversation such as [{"role": "user", "content": "Hi"}], or a list of either'
_TOOL_FORMS = 'a list of JSON schemas such as {"name": "tide", "parameters": {...}}, or of documented functions'
_PART_KEYS = {"type", "text", "image", "image_url", "url", "path"}

NO_PROMPT = object()
"""Stands for a table's row whose cells for the prompt are empty."""


class EncodedPrompt(NamedTuple):
    """A prompt's tokens, with what is needed to read its answer."""

    tokens: list[int]
    tools: Tools = None
    is_chat: bool = True
    """False for plain text that is to be continued."""
    inputs: RowInputs | None = None
    """The images among the tokens."""


def list_prompts(model: Model, given: object, progress: Listener) -> tuple[list[object], bool]:
    """The prompts in what the user gave, written as in training, and whether it was a single one."""
    template = model.trained.prompt_template
    if isinstance(given, Data):
        warn_of_other_images(template, progress, given)
        prompts = _rows_of(model.trained.prompted(given), template and template.for_text)
        is_single = False
    else:
        prompts, is_single = as_list(given, template)
        prompts = [_with_images(model, prompt) for prompt in prompts]
        if template and template.images and any(_lacks_images(prompt, template) for prompt in prompts):
            warn_of_other_images(template, progress)
    if template := template and template.for_text:
        _warn_if_strings_lack_columns(template, prompts, progress)
        prompts = [_in_template(template, prompt) for prompt in prompts]
    return prompts, is_single


def encode_prompt(model: Model, prompt: object, tools: Tools, *, continues_text: bool = True) -> EncodedPrompt:
    """Tokenise one prompt by the model's chat template. `NO_PROMPT` has no tokens.

    Plain text, as {"text": ...}, is left to be continued, or else taken for a user's message.
    """
    if prompt is NO_PROMPT:
        return EncodedPrompt([])
    if isinstance(prompt, Mapping) and _is_plain_text(prompt):
        _check_unicode(prompt)
        if not continues_text:
            return encode_prompt(model, model.trained.user_message(prompt["text"]), tools)
        tokens = model.chat_format.encode_text(prompt["text"])
        if not tokens:
            raise ToolkitError("A prompt's text is empty, so there is nothing to continue. Give at least one word.")
        return EncodedPrompt(tokens, is_chat=False)

    messages, tools = messages_and_tools(prompt, tools)
    tokens, inputs = model.chat_format.prompt_with_inputs(model.trained.with_system(messages), tools)
    return EncodedPrompt(tokens, tools, inputs=inputs)


def messages_and_tools(prompt: object, tools: Tools) -> tuple[list[ChatMessage], Tools]:
    """One prompt as checked messages, with these tools or else its own. `NO_PROMPT` has no messages."""
    if prompt is NO_PROMPT:
        return [], None
    _check_unicode(prompt)
    if isinstance(prompt, Mapping):  # A row of a Data, or a single message.
        if tools is None:
            tools = tool_schemas(prompt.get("tools"))
        prompt = prompt["text"] if _is_plain_text(prompt) else prompt.get("messages", [prompt])
    return _messages_before_answer(prompt), tools


def _is_plain_text(prompt: Mapping[str, object]) -> bool:
    return isinstance(prompt.get("text"), str) and not is_message(prompt)


def _check_unicode(prompt: object) -> None:
    try:
        json.dumps(prompt, ensure_ascii=False, skipkeys=True, default=str).encode()
    except UnicodeEncodeError:
        raise ToolkitError(f"The prompt {prompt!r:.80} is not valid Unicode. Read its source as UTF-8.") from None


def tool_schemas(given: object) -> Tools:
    """The JSON schema of each tool. A schema stays as it is, and transformers describes a function."""
    from transformers.utils import get_json_schema

    if given is None:
        return None
    problem = f"tools is {given!r:.80}, but must be {_TOOL_FORMS}."
    try:
        tools = [get_json_schema(tool) if callable(tool) else tool for tool in parse_structure(given, "tools")]
        if all(wrapped(tool)["function"]["name"] for tool in tools):
            return list(json.loads(json.dumps(tools)))
    except (KeyError, TypeError, BadRecord):
        pass
    except Exception as error:  # transformers has classes of its own for a missing docstring or type hint.
        problem += " " + message_of(error)
    raise ToolkitError(problem)


def _messages_before_answer(prompt: object) -> list[ChatMessage]:
    """A string or a conversation as checked messages. A closing answer, such as a row of a Data has, is left off."""
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (isinstance(given, list | tuple) and given and all(isinstance(item, Mapping) for item in given)):
        raise ToolkitError(f"A prompt is {prompt!r:.80}, but must be {_PROMPT_FORMS}.")
    try:
        messages = parse_conversation(given)
    except BadRecord as cause:
        raise ToolkitError("Cannot use this prompt: " + message_of(cause) + ".") from None
    ends_with_answer = len(messages) > 1 and messages[-1].get("role") == "assistant"
    return messages[:-1] if ends_with_answer else messages


# One prompt or several


def _rows_of(data: Data, template: PromptTemplate | None) -> list[object]:
    """The rows. A file of unlabelled prompts was read as plain text, so those get their columns back if they fit."""
    if template is None:
        return list(data)
    rows: list[object] = []
    for row, extras in zip(data, data.extras, strict=True):
        if "text" in row:
            columns = extras | {data.origin.answer_column or "text": row["text"]}
            if not template.missing_in(columns):
                row = columns
        rows.append(row)
    return rows


def as_list(given: object, template: PromptTemplate | None) -> tuple[list[object], bool]:
    """The prompts, and whether the caller gave just one."""
    if hasattr(given, "to_dict"):
        if hasattr(given, "iterrows"):  # Iterating over a DataFrame would give the names of its columns.
            return [_row_or_no_prompt(row, template) for row in records_of(given)], False
        if template and hasattr(given, "iloc") and _is_row(given.to_dict(), template):
            return [_row_or_no_prompt(given.to_dict(), template)], True
        if hasattr(given, "to_frame") and hasattr(given, "iloc"):  # One of its columns.
            given = [_cell_as_prompt(cell, template) for cell in with_whole_numbers(given.to_frame()).iloc[:, 0]]
    if isinstance(given, str | Mapping) or _is_image(given):
        return [given], True
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        raise ToolkitError(f"The prompt is {given!r:.80}, but must be {_PROMPT_FORMS}.")
    items = list(given)
    if _are_parts_of_a_message(items):
        return [[{"role": "user", "content": items}]], True
    if items and all(_is_meant_as_message(item, template) for item in items):
        return [items], True
    return items, False


def records_of(frame: Any) -> list[dict[object, object]]:
    """A DataFrame's rows. A repeated column's name gets a number, as in pandas' `read_csv`, so that none is lost."""
    names: list[object] = []
    for name in frame.columns:
        free_name, number = name, 0
        while free_name in names or (number and free_name in frame.columns):
            number += 1
            free_name = f"{name}.{number}"
        names.append(free_name)
    return list(with_whole_numbers(frame.set_axis(names, axis=1)).to_dict("records"))


def _is_row(cells: Mapping[object, object], template: PromptTemplate) -> bool:
    """Whether a Series is a row of a DataFrame, and not one of its columns."""
    if template.columns:
        return not template.missing_in(cells)
    return any(find_column(name, list(map(str, cells))) for name in (*template.images, "image"))


def _row_or_no_prompt(row: dict[object, object], template: PromptTemplate | None) -> object:
    """A DataFrame's row, unless all the cells that its prompt is made of are empty."""
    cells = {str(name): cell for name, cell in row.items()}
    images = columns_for_model(template, [cells]) if template and template.images else ()
    if template and template.for_text and (template.columns or images) and not template.missing_in(cells):
        used = [find_column(column, list(cells)) for column in template.columns + template.context]
        cells = {name: cells[name] for name in [*used, *images] if name}
    return row if any(map(is_filled, cells.values())) else NO_PROMPT


def _cell_as_prompt(cell: object, template: PromptTemplate | None) -> object:
    """A cell of a DataFrame's column. A number is its text, as it was in training."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if not is_filled(cell):
        return NO_PROMPT
    if _is_image(cell) or (template and template.images and all(map(looks_like_image, image_sources(cell)))):
        return {"images": cell}
    return cell if isinstance(cell, Mapping | list | tuple | bytes) else as_text(cell)


def _is_meant_as_message(item: object, template: PromptTemplate | None) -> bool:
    """Whether an item is a message, even a faulty one, whose fault is then named.

    Columns that fill the template are none, although they may have a "role", such as a job's title.
    """
    if not isinstance(item, Mapping):
        return False
    fills_template = template is not None and not template.missing_in(item)
    return is_message(item) or ("role" in item and not fills_template)


# Images


def asked_about(images: Iterable[object], question: str, template: PromptTemplate | None) -> RowDict:
    """A row that has these images, and with the question, which may be empty, in the template of training."""
    text = template.fill_with_text(question) if template and (question or not template.columns) else question
    return _row_with_images({"prompt": text}, images)


def _are_parts_of_a_message(items: list[object]) -> bool:
    """Whether a list is the content of one message, such as [{"type": "image", ...}, {"type": "text", ...}]."""
    kinds = {str(item.get("type")) if isinstance(item, Mapping) and set(item) <= _PART_KEYS else "" for item in items}
    has_an_image = any(isinstance(item, Mapping) and item.keys() - {"type", "text"} for item in items)
    return has_an_image and kinds in ({"text", "image"}, {"text", "image_url"})


def _is_image(prompt: object) -> bool:
    return isinstance(prompt, os.PathLike) or is_embedded(prompt)


@functools.lru_cache(maxsize=1)
def _takes_images(processors: Processors) -> bool:
    try:
        return processors.config is not None
    except ToolkitError:
        return False


def _lacks_images(prompt: object, template: PromptTemplate) -> bool:
    """Whether a prompt is columns without one for images, or a text that is named like an image."""
    if isinstance(prompt, Mapping) and "messages" not in prompt and not is_message(prompt):
        return not columns_for_model(template, [{str(name): cell for name, cell in prompt.items()}])
    return looks_like_image(prompt)


def _names_an_image(text: str, needs_image: bool) -> bool:
    """Whether a string is meant as an image's path. A model that takes only images needs less of a sign."""
    if not needs_image:
        return looks_like_image(text) and os.path.isfile(text)
    if os.path.isdir(text):
        raise ToolkitError(f"The prompt {text!r} is a folder. Give a list of the images in it.")
    return looks_like_image(text) or os.path.isfile(text)


def _with_images(model: Model, prompt: object) -> object:
    """A bare image, or columns with images, as a conversation. Any other prompt stays as it is."""
    template = model.trained.prompt_template
    needs_image = template is not None and not template.columns
    has_seen = model.trained.kinds.image_size or (template and template.images)
    if _is_image(prompt) or (has_seen and isinstance(prompt, str) and _names_an_image(prompt, needs_image)):
        return asked_about([prompt], "", template)
    if not isinstance(prompt, Mapping) or is_message(prompt):
        return prompt
    record = {str(name): cell for name, cell in prompt.items()}
    columns = columns_for_model(template, [record])
    if columns and template and not (has_seen or _takes_images(model.processors)):
        return prompt  # To a model of text, they are columns like others.
    images = [source for column in columns for source in image_sources(record[column])]
    others = {name: cell for name, cell in record.items() if name not in columns}
    if not images:
        if template and not template.for_text and guess_column(PROMPTS[:2], list(others)):
            return _row_with_images(others, [])
        if needs_image and template and not columns and others.keys().isdisjoint(("messages", "text")):
            raise ToolkitError(
                f"The prompt has {listed(list(record))}, but the model was trained on images. "
                f"Add {listed(template.images)}."
            )
        return prompt
    if not others:
        return asked_about(images, "", template)
    is_asked = "messages" in others or (needs_image and guess_column(PROMPTS[:2], list(others)))
    if template is None or is_asked:
        return _row_with_images(others, images)
    context = {name: cell for name, cell in others.items() if normalize_name(name) in (*SYSTEMS, *TOOLS, "history")}
    question = others.get(template.columns[0]) if template.columns else None
    question = question if is_conversation(question) else template.fill(others)
    return _row_with_images(context | {"prompt": question}, images)


def _row_with_images(columns: Mapping[str, object], sources: Iterable[object]) -> RowDict:
    """The row that `load_data` makes of these columns and images."""
    try:
        images = [ImageFile.of(source).to_record() for source in sources]
    except BadImage as cause:
        raise ToolkitError("Cannot use this prompt: " + message_of(cause) + ".") from None
    return load_data([{**columns, "images": images}], image="images", response=None if "messages" in columns else "")[0]


# The prompt template of training


def _warn_if_strings_lack_columns(template: PromptTemplate, prompts: list[object], progress: Listener) -> None:
    """Warn about strings that cannot fill a template of several columns, and are not written in it either."""
    strings = [prompt for prompt in prompts if isinstance(prompt, str)]
    if len(template.columns) > 1 and not all(map(template.matches, strings)):
        example = ", ".join(f"{column!r}: ..." for column in template.columns)
        warning = f"The model was trained on prompts like {str(template)!r}. To ask it so, give {{{example}}}."
        progress(Note(warning, "warning"))


def _in_template(template: PromptTemplate, prompt: object) -> object:
    """A string or a dict of columns, written as the prompts of training were. A conversation stays as it is."""
    if isinstance(prompt, str):
        return template.fill_with_text(prompt)
    if not isinstance(prompt, Mapping) or "messages" in prompt or is_message(prompt):
        return prompt
    if list(prompt) == ["text"] and len(template.missing_in(prompt)) == len(template.columns):
        return prompt  # Plain text, to be continued.
    if template.is_one_column and template.columns:
        cell = prompt.get(template.columns[0])
        if is_conversation(cell):  # trl's conversational form of a prompt.
            return _with_other_columns(cell, prompt, template)
    return _with_other_columns(template.fill(prompt), prompt, template)


def _with_other_columns(question: object, columns: Mapping[str, object], template: PromptTemplate) -> object:
    """The question with the system prompt, earlier turns and tools among its columns, as `load_data` reads them."""
    unused = [name for name in columns if find_column(str(name), template.columns) is None]
    context = {name: columns[name] for name in unused if normalize_name(name) in (*SYSTEMS, *TOOLS, "history")}
    if not context:
        return question
    return load_data([context | {"prompt": question}], prompt="prompt", response="")[0]
