"""Finding a record's layout, which says which field holds what, from the names and the arguments of `load_data`.

Where that cannot be found, the error lists the columns. It proposes a call only where one is sure to be right.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from nbtoolkit.common.messages import in_code, setting
from nbtoolkit.data import columns as names
from nbtoolkit.data.columns import (
    Template,
    UnclearColumns,
    column_matching,
    find_column,
    guess_column,
    is_metadata,
    listed,
    media_type,
    normalize_name,
    parse_image_prompt,
    parse_template,
    quoted,
)
from nbtoolkit.data.messages import NAME_OTHER_COLUMNS

# The keys of a record of ChatGPT, OpenAssistant and Label Studio. It gets its layout once nesting.py has flattened it.
_EXPORT_KEYS = ({"mapping", "current_node"}, {"message_tree_id", "prompt"}, {"id", "data", "annotations"})
_LABEL_COLUMNS = ("label", "labels", "kto_tag")
# Beside an image without a prompt, these are answers too.
_ABOUT_AN_IMAGE = ({"caption", "captions", "ground_truth", "transcription", "text"}, {"description", "labels"})
_IMAGE_ALONE = Template(("",))

# These three only shape the advice in an error. They are too loose to choose a column by.
_NEVER_TRAINED = re.compile(
    r"(.*_)?(rejected|negative|wrong|bad|incorrect|worse|distractors?|score|rating|rank)(_?\d|_.*)?|name|role|from"
)
_LIKE_A_PROMPT = re.compile(r"question|prompt|instruction|query|input|request|problem")
_LIKE_AN_ANSWER = re.compile(r"answer|response|output|completion|reply|target|solution|truth|label")

_WITH_BOTH_SETTINGS = "with " + setting("prompt=") + " and " + setting("response=")
_ONE_COLUMN_ADVICE = (
    setting('prompt=""')
    + " trains on the response column as plain text, and "
    + setting('response=""')
    + " reads prompts without answers, for GRPO."
)

ColumnKind = Literal["conversation", "nested", "numbers", "plain"]
"""What a column was seen to hold. "plain" is ordinary cells under a conversation's name, such as "messages"."""


@dataclass(frozen=True)
class Layout:
    """Which columns of a record hold the parts of its row. There are four forms:

    - a conversation in `conversation`, which a chosen answer in `response` may end;
    - a prompt and its answer, in `prompt` and `response`;
    - a prompt alone, in `prompt`;
    - plain text, in `response`.
    """

    conversation: str | None = None
    prompt: Template | None = None
    response: Template | None = None
    context: tuple[str, ...] = ()
    """Columns that follow the prompt after an empty line, such as Alpaca's "input"."""
    system: Template | None = None
    replaces_system: bool = False
    """Whether the user gave `system`, so that it takes the place of a conversation's own system prompt."""
    history: str | None = None
    """The column of the turns that come before the prompt."""
    tools: str | None = None
    rejected: str | None = None
    reasoning: str | None = None
    label: str | None = None
    """The column that may say whether the answer is a good one, as in KTO's data."""
    images: tuple[str, ...] = ()
    """The columns of the images. With those, `prompt` may be words without a column, or empty."""

    def __str__(self) -> str:
        images = f"images from {listed(self.images)}, " if self.images else ""
        if self.conversation:
            chosen = f", chosen answers from {str(self.response)!r}" if self.response else ""
            return f"{images}conversations from {self.conversation!r}{chosen}"
        if not self.prompt:
            return f"text from {str(self.response)!r}"
        prompt = " and ".join(map(repr, [str(self.prompt), *self.context]))
        answers = f"answers from {str(self.response)!r}" if self.response else "no answers"
        system = f", system prompts from {str(self.system)!r}" if self.system and not self.replaces_system else ""
        prompts = f"prompts from {prompt}, " if self.prompt.columns else f"the prompt {prompt}, "
        return f"{images}{prompts if str(self.prompt) else ''}{answers}{system}"

    @functools.cached_property
    def has_prompt_in_sides(self) -> bool:
        """Whether this is a preference pair without a column of prompts, so that each side is a whole conversation."""
        return names.CHOSEN.fullmatch(normalize_name(self.conversation)) is not None

    @functools.cached_property
    def has_chosen_column(self) -> bool:
        """Whether the answer comes from a column with a name such as "chosen"."""
        return self.has_prompt_in_sides or names.CHOSEN.fullmatch(normalize_name(self.response)) is not None

    @property
    def has_sure_answer_name(self) -> bool:
        """Whether the answer's column has a name such as "output", and not a weak one such as "label"."""
        return normalize_name(self.response) in names.SUREST_ANSWERS

    @property
    def prompt_columns(self) -> tuple[str, ...]:
        """The columns that the user's message is made of."""
        return self.prompt.columns + self.context if self.prompt else self.context


@dataclass(frozen=True)
class LayoutOptions:
    """The arguments of `load_data` that say what to train on. It finds the layout for a list of columns."""

    prompt: str | None = None
    response: str | None = None
    system: str | None = None
    ignore: frozenset[str] = frozenset()
    """As `normalize_name` gives them."""
    parse_chat: bool = False
    image: tuple[str, ...] = ()
    """The columns of images that the user has named."""
    images: tuple[str, ...] = ()
    """Those that a file turns out to have, which `find_image_columns` tells from its first records."""
    kinds: Mapping[str, ColumnKind] = field(default_factory=dict)
    """What columns were seen to hold in a file's first records, where that is not ordinary text."""
    source_in_code: str = field(default="...", compare=False)
    """The first argument of the call that an error proposes."""

    def layout(self, columns: Sequence[str], *, needs_answer: bool = True) -> Layout:
        """The layout of records with these columns. Raises `UnclearColumns` if there is none."""
        search = _LayoutSearch(self, columns)
        layout = search.find(needs_answer=needs_answer)
        if layout is None:
            raise search.error()
        return layout

    def try_layout(self, columns: Sequence[str], *, needs_answer: bool = True) -> Layout | None:
        """Like `layout`, but None if there is none."""
        try:
            return _LayoutSearch(self, columns).find(needs_answer=needs_answer)
        except UnclearColumns:  # The user has named a column that is not among these.
            return None

    def is_header(self, columns: Iterable[str]) -> bool:
        """Whether these are the field names of a record that can be trained on."""
        # CELLS and PROMPTING are keys that `Data.save` adds beside a row, and say nothing about its layout.
        named = [column for column in columns if column.strip() and column not in (names.CELLS, names.PROMPTING)]
        if any(keys.issubset(named) for keys in _EXPORT_KEYS) or self.try_layout(named):
            return True
        images = self.image or tuple(name for name in named if media_type(name) == "image" or name == "file_name")
        return bool(images) and replace(self, images=images).try_layout(named) is not None


class _LayoutSearch:
    """Finds the layout for one list of columns. What the user has named comes first; the rest is guessed by name."""

    def __init__(self, options: LayoutOptions, all_columns: Sequence[str]) -> None:
        self._options = options
        # An ignored column is never guessed, but the user's own templates may name it.
        self._images = tuple(filter(None, (find_column(name, all_columns) for name in options.images)))
        self._columns = [
            column
            for column in all_columns
            if normalize_name(column) not in options.ignore and column not in self._images
        ]
        self._system = self._find_system(all_columns)
        self._prompt = self._find_prompt(all_columns)
        self._response = parse_template("response", options.response, all_columns) if options.response else None
        self._tools = self._first_column_named(names.TOOLS)
        self._chosen = column_matching(names.CHOSEN, self._columns)
        self._rejected = column_matching(names.REJECTED, self._columns)

        taken: set[str] = set()
        for template in filter(None, (self._prompt, self._response, self._system)):
            taken.update(template.columns)
        self._untaken = [column for column in self._columns if column not in taken]
        self._history = find_column("history", self._untaken)

    def find(self, *, needs_answer: bool) -> Layout | None:
        """The layout, or None if the columns are unclear."""
        if self._options.response == "":
            return self._prompts_alone()
        if self._options.prompt == "" and self._response and not self._prompt:
            return self._with_answer_columns(Layout(response=self._response))
        if not self._prompt and not self._response:
            conversation = self._first_column_named(names.CONVERSATIONS)
            if conversation and self._options.kinds.get(conversation) != "plain":
                chosen = _template_of(self._chosen)
                return self._with_answer_columns(Layout(conversation=conversation, response=chosen))
            text = names.guess_text_column([column for column in self._columns if column != names.EXTRAS])
            if text and not self._images:
                return Layout(response=Template.of_column(text))
        return self._prompts_and_answers(needs_answer=needs_answer)

    def error(self) -> UnclearColumns:
        """The error for a search that has found nothing."""
        return unclear_columns_error([*self._images, *self._columns], self._prompt, self._response, self._options)

    def _prompts_alone(self) -> Layout | None:
        """The layout for `response=""`."""
        if self._prompt:
            return self._with_system_and_tools(Layout(prompt=self._prompt, history=self._history))
        column = guess_column(names.PROMPTS, self._columns)
        if not column:
            is_alone = self._images and not any(map(_may_hold_prompts, self._columns))
            return self._with_system_and_tools(Layout(prompt=_IMAGE_ALONE)) if is_alone else None
        context = _context_columns(column, self._columns)
        return self._with_system_and_tools(Layout(prompt=_template_of(column), context=context, history=self._history))

    def _prompts_and_answers(self, *, needs_answer: bool) -> Layout | None:
        """Guess whichever of the prompt and the answer the user has not named."""
        free = [column for column in self._untaken if column != self._rejected]
        prompt = self._prompt
        response = self._response
        # If the user has named one of the two and a single column is left, that is the other, whatever its name.
        last_column = free[0] if len(free) == 1 and bool(prompt) != bool(response) else None
        context: tuple[str, ...] = ()
        if self._images:
            prompt, response = self._beside_images(free)
            free = [column for column in free if column != str(response)]
        if not prompt:
            column = guess_column(names.PROMPTS, free) or last_column
            prompt = _template_of(column)
            context = _context_columns(column, free) if column else ()
        if not response:
            response = _template_of(self._guess_answer(free) or last_column)
        history = None if self._history == last_column else self._history
        layout = Layout(prompt=prompt, response=response, context=context, history=history)

        if prompt and response:
            return self._with_answer_columns(layout)
        is_pair = self._rejected and str(response) == self._chosen
        if is_pair and self._options.kinds.get(str(response)) != "numbers":
            return self._with_answer_columns(Layout(conversation=self._chosen))  # Each side holds the prompt too.
        if prompt and not needs_answer and self._has_surely_no_answer(layout, free):
            return self._with_system_and_tools(layout)
        # The error's advice builds on what was guessed.
        self._prompt = prompt
        self._response = response
        return None

    def _beside_images(self, free: list[str]) -> tuple[Template | None, Template | None]:
        """The prompt and the answer as far as images change the guess: a caption is an answer, and needs no prompt."""
        response = self._response
        if not response:
            others = [column for column in free if not is_metadata(column)]
            unasked = [column for column in others if not guess_column(names.PROMPTS[:2], [column])]
            only_other = unasked[0] if len(unasked) == 1 else None
            response = _template_of(self._guess_answer(free) or guess_column(_ABOUT_AN_IMAGE, free) or only_other)
        if any(_may_hold_prompts(column) for column in free if column != str(response)):
            return self._prompt, response
        return self._prompt or _IMAGE_ALONE, response

    def _guess_answer(self, columns: list[str]) -> str | None:
        """The answer's column. In a preference pair that is the chosen side, unless a column is named as the answer."""
        has_answer_column = any(normalize_name(column) in names.SUREST_ANSWERS for column in columns)
        if self._rejected and self._chosen in columns and not has_answer_column:
            return self._chosen
        return guess_column(names.RESPONSES, columns)

    def _has_surely_no_answer(self, layout: Layout, free: list[str]) -> bool:
        """Whether the records are prompts alone, and not prompts with an answer under an unknown name."""
        prompt_name = normalize_name(layout.prompt)
        if not (self._options.prompt or prompt_name in names.SUREST_PROMPTS):
            return False
        if prompt_name == "prompt" and self._options.kinds.get(str(layout.prompt)) == "conversation":
            return True  # trl's prompt-only form, where the other columns are for reward functions.
        used = {*layout.prompt_columns, layout.history, self._tools}
        return all(column in used or is_metadata(column) for column in free)

    def _with_system_and_tools(self, layout: Layout) -> Layout:
        replaces_system = self._options.system is not None
        return replace(
            layout, system=self._system, replaces_system=replaces_system, tools=self._tools, images=self._images
        )

    def _with_answer_columns(self, layout: Layout) -> Layout:
        """Add the system prompt, the tools, and what goes with an answer: a rejected one, reasoning and a label."""
        used = {layout.conversation, *layout.prompt_columns}
        if layout.response:
            used.update(layout.response.columns)
        free = [column for column in self._columns if column not in used]
        # Without a chosen column, the row's own answer is the chosen one.
        answer_is_chosen = not self._chosen or self._chosen in used
        return replace(
            self._with_system_and_tools(layout),
            rejected=self._rejected if self._rejected in free and answer_is_chosen else None,
            reasoning=None if self._options.response else column_matching(names.REASONING, free),
            label=next((column for column in free if normalize_name(column) in _LABEL_COLUMNS), None),
        )

    def _find_prompt(self, all_columns: Sequence[str]) -> Template | None:
        """The user's prompt. Images follow the order in which it names their columns."""
        text = self._options.prompt
        if text is None or not self._options.images:
            return parse_template("prompt", text, all_columns) if text else None
        fields = [find_column(name, self._images) for name in names.TEMPLATE_FIELD.findall(text)]
        self._images = (*filter(None, fields), *(column for column in self._images if column not in fields))
        return parse_image_prompt(text, all_columns, self._images)

    def _find_system(self, all_columns: Sequence[str]) -> Template | None:
        if self._options.system is not None:
            return parse_template("system", self._options.system, all_columns, allow_literal=True)
        return _template_of(self._first_column_named(names.SYSTEMS))

    def _first_column_named(self, candidates: Iterable[str]) -> str | None:
        for name in candidates:
            if column := find_column(name, self._columns):
                return column
        return None


def _template_of(column: str | None) -> Template | None:
    return Template.of_column(column) if column else None


def _may_hold_prompts(column: str) -> bool:
    name = normalize_name(column)
    is_named_so = guess_column(names.PROMPTS, [column]) or _LIKE_A_PROMPT.search(name) or name in names.CONVERSATIONS
    return bool(is_named_so) and not is_metadata(column)


def _context_columns(prompt_column: str, columns: list[str]) -> tuple[str, ...]:
    """The columns that are added to a guessed prompt, in an order that does not depend on the file's."""
    context = [column for column in columns if column != prompt_column and normalize_name(column) in names.CONTEXTS]
    return tuple(sorted(context, key=normalize_name))


# Errors


def unclear_columns_error(
    columns: Sequence[str], prompt: Template | None, response: Template | None, options: LayoutOptions
) -> UnclearColumns:
    """The error for columns that have no layout. `prompt` and `response` are what is known so far."""
    problem = f"it is not clear what to train on. The columns are {listed(columns)}. "
    if any(column.endswith(("?", ".", "!")) for column in columns):
        problem += "If those are the first example, add a row of column names above it. "
    return UnclearColumns(problem + _advice(columns, prompt, response, options), columns)


def no_prompt_cause(chosen: str, columns: Sequence[str]) -> str:
    """The cause, as a clause, for a preference pair that has two answers and nothing that they answer."""
    return (
        f"the pair has no prompt: {chosen!r} is only an answer, and no column is known as the prompt. The columns are "
        f"{listed(columns)}. Add one named 'prompt', or " + NAME_OTHER_COLUMNS
    )


def _advice(columns: Sequence[str], prompt: Template | None, response: Template | None, options: LayoutOptions) -> str:
    """What to do about unclear columns, which depends on how many could be trained on and on what they hold."""
    if options.images:
        prompts = setting("prompt=") + " takes a column, or the words to ask about every image."
        return "Name the column of the answers with " + setting("response=") + ". " + prompts
    kinds = options.kinds
    free = [column for column in columns if column not in (str(prompt), str(response))]
    candidates = list(filter(_may_be_trained_on, free))
    has_conversations = any(kinds.get(column) == "conversation" for column in candidates)

    is_single_column = len(candidates) == 1 and not (prompt or response)
    if is_single_column and kinds.get(candidates[0]) in (None, "conversation"):
        answer_argument = f"response={quoted(candidates[0])}"
        how = in_code(
            f'write load_data({options.source_in_code}, prompt="", {answer_argument})',
            otherwise="give " + setting('prompt=""') + " and " + setting(answer_argument),
        )
        return f"To train on {'its conversations' if has_conversations else 'plain text'}, " + how + "."
    if nested := [column for column in candidates if kinds.get(column) == "nested"]:
        return (
            f"The values of {listed(nested)} are nested, and no prompt and answer were found inside. "
            "Make one flat record for each example, or name the two fields " + _WITH_BOTH_SETTINGS + "."
        )

    in_python = "with prompt= and response="
    elsewhere = _WITH_BOTH_SETTINGS
    pair = None if has_conversations else _sure_pair(candidates, prompt, response, kinds)
    if pair:
        prompt_argument = f"prompt={quoted(pair[0])}"
        answer_argument = f"response={quoted(pair[1])}"
        in_python = f"as in load_data({options.source_in_code}, {prompt_argument}, {answer_argument})"
        elsewhere = "as in " + setting(prompt_argument) + " and " + setting(answer_argument)
    how = in_code(f"{in_python}, or with --prompt and --response on the command line", otherwise=elsewhere)
    return "Name the two to use, " + how + ". " + _ONE_COLUMN_ADVICE


def _may_be_trained_on(column: str) -> bool:
    return not is_metadata(column) and not _NEVER_TRAINED.fullmatch(normalize_name(column))


def _sure_pair(
    candidates: list[str], prompt: Template | None, response: Template | None, kinds: Mapping[str, ColumnKind]
) -> tuple[str, str] | None:
    """The prompt and the answer to propose, or None if a proposal might be wrong."""
    prompt_name = str(prompt or next((name for name in candidates if normalize_name(name) in names.SUREST_PROMPTS), ""))
    answer_name = str(
        response or next((name for name in candidates if normalize_name(name) in names.SUREST_ANSWERS), "")
    )
    if prompt_name and answer_name:
        return prompt_name, answer_name
    rest = [name for name in candidates if name not in (prompt_name, answer_name)]
    open_roles = [prompt_name, answer_name].count("")
    if len(rest) != open_roles:
        return None

    def answer_likeness(name: str) -> int:
        """1 for a column that seems to be an answer, -1 for one that seems to be a prompt, and otherwise 0."""
        if _LIKE_AN_ANSWER.search(normalize_name(name)) or kinds.get(name) == "numbers":
            return 1
        return -1 if _LIKE_A_PROMPT.search(normalize_name(name)) else 0

    rest.sort(key=answer_likeness)
    if not prompt_name and answer_likeness(rest[0]) > 0:
        return None
    if not answer_name and answer_likeness(rest[-1]) < 0:
        return None
    return prompt_name or rest[0], answer_name or rest[-1]
