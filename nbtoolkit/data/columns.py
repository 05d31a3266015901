"""What the names of columns mean, templates such as "{title}: {body}", and the count of fields that are not trained on.

Names are compared as `normalize_name` gives them, and the lists here are written that way.
"""

from __future__ import annotations

import difflib
import functools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import if_typed, in_code, joined, setting
from nbtoolkit.data.images import WRITTEN_MARK
from nbtoolkit.data.records import BadRecord, Fields, as_text, counted, shortened, to_json

# What `Data.save` writes beside a row: its other columns, its cells as rewards get them, and how prompts were made.
EXTRAS = "extras"
CELLS = "nbtoolkit_cells"
PROMPTING = "nbtoolkit_prompting"

# The names under which data sets keep each part of a row.
CONVERSATIONS = ("messages", "conversations", "conversation", "contents")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
TOOL_CONFIGS = ("toolconfig", "tool_config")
TOOLS = ("tools", "functions", *TOOL_CONFIGS)
CONTEXTS = ("input", "context")
SUREST_PROMPTS = {
    "instruction",
    "prompt",
    "question",
    "user",
    "query",
    "human",
    "problem",
    "instructions",
    "prompts",
    "questions",
}
SUREST_ANSWERS = {"output", "response", "completion", "answer", "assistant", "reply"}
SUREST_ANSWERS |= {f"{name}s" for name in SUREST_ANSWERS}
# These two are groups of names, the surest first. The first group with a match decides, so that Dolly's "category" and
# Alpaca's "text" are not mistaken for the answer or the prompt.
PROMPTS = (
    SUREST_PROMPTS,
    {"input", "inputs", "input_text", "user_input", "user_message", "request", "q"},
    {"text", "sentence", "utterance", "message", "review", "document", "article"},
)
RESPONSES = (
    SUREST_ANSWERS,
    {"chosen", "target", "targets", "solution", "output_text", "target_text", "bot", "gpt", "a"},
    {"label_text", "label_name"},
    {"label", "category", "intent", "class", "sentiment", "summary", "translation"},
)
_SIDE = "(?:messages|conversations?|responses?|answer|output|completion|text)"
CHOSEN = re.compile(rf"(?:{_SIDE}_)?(?:chosen|preferred|accepted)(?:_{_SIDE})?")
REJECTED = re.compile(rf"(?:{_SIDE}_)?(?:rejected|(?:non_?|dis)preferred)(?:_{_SIDE})?")
REASONING = re.compile(
    r"(?:\w+_)?(?:reasoning|thinking|cot)(?:_(?:content|trace|trajectory|steps))?|thoughts?|chain_of_thought|rationale"
)
_PLAIN_TEXTS = {"text", "content", "document"}
# What may stand beside plain text without being an answer to it.
_BESIDE_TEXT = re.compile(r"(.*_)?id|idx|index|url|title|source|meta|metadata|timestamp|date|language|lang")
_METADATA = re.compile(
    r"(.*_)?(id|uuid|uid|idx|index|hash|url|source|timestamp|date|at|language|lang|licen[cs]e|category|tokens)|"
    r"meta|metadata|title|tags?|topic|domain|subject|split|subset|dataset|origin|model|model_name|generator|author|"
    r"created|created_by|version|difficulty|column_1|unnamed:_0|_index_level_0_|parallel_tool_calls|finish_reason|"
    r"(create|update)_time|tree_state|schemaversion"
)
_MEDIA = re.compile(r"(?:input_)?(image|video|audio)s?(?:_(?:url|path|file|byte|base64|\d+)s?)?")

TEMPLATE_FIELD = re.compile(r"\{([^{}]+)\}")
_FIELD_OR_DOUBLED_BRACE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
# What was surely meant as a column's name between braces. That includes str.format's {a.b}, {a[0]} and {a:>5}.
_MEANT_AS_FIELD = re.compile(r"[\w -]+(?:[.:!\[][^\s\"']+)?")
_LIKE_A_COLUMN = re.compile(r"[a-z0-9_]+")

_MAX_COLUMNS_LISTED = 30
_MAX_UNUSED_LISTED = 12
_MAX_UNUSED_KEPT = 1000

FieldOwner = Literal["record", "message", "part", "call"]
"""What has a field: the record itself, one of its messages, a part of a message's content, or a tool call."""


class UnclearColumns(ToolkitError):
    """The columns do not say what to train on, or lack one that was asked for. `columns` has those to choose from."""

    def __init__(self, message: str, columns: Iterable[str]) -> None:
        super().__init__(message)
        self.columns = list(columns)


class NeedsMedia(BadRecord):
    """The record has a video, a sound or a misplaced image. The message ends with the way to leave that out."""


# Names


@functools.lru_cache(maxsize=4096)
def normalize_name(name: object) -> str:
    """A column's name without the differences of case and spacing: "System Prompt" becomes "system_prompt"."""
    trimmed = str(name).strip(" \t\r\n\xa0\ufeff\u200b")
    return re.sub(r"[\s_-]+", "_", trimmed.casefold())


def find_column(name: str, columns: Sequence[str]) -> str | None:
    """The column of exactly this name, or else the first that differs from it only in case and spacing."""
    if name in columns:
        return name
    wanted = normalize_name(name)
    return next((column for column in columns if normalize_name(column) == wanted), None)


def column_matching(pattern: re.Pattern[str], columns: Iterable[str]) -> str | None:
    """The first column whose whole name fits a pattern such as `CHOSEN`."""
    return next((column for column in columns if pattern.fullmatch(normalize_name(column))), None)


def guess_column(groups: Iterable[set[str]], columns: Sequence[str]) -> str | None:
    """The column that the first matching group of `PROMPTS` or `RESPONSES` names. None if that group names several."""
    for group in groups:
        if matches := [column for column in columns if normalize_name(column) in group]:
            return matches[0] if len(matches) == 1 else None
    return None


def guess_text_column(columns: Sequence[str]) -> str | None:
    """The column of plain text, if no other column could be an answer to it."""
    candidates = [column for column in columns if not _BESIDE_TEXT.fullmatch(normalize_name(column))]
    if len(candidates) == 1 and normalize_name(candidates[0]) in _PLAIN_TEXTS:
        return candidates[0]
    return None


@functools.lru_cache(maxsize=4096)
def is_metadata(name: str) -> bool:
    """Whether a field says where a row came from, and not what it means."""
    return _METADATA.fullmatch(normalize_name(name)) is not None


def media_type(name: object) -> str | None:
    """Which of "image", "video" and "audio" a column, a key or a type of part is named for, if any."""
    match = _MEDIA.fullmatch(normalize_name(name))
    return match[1] if match else None


def listed(columns: Sequence[str]) -> str:
    """Names in quotes and with commas between them, for a message. A long list is cut short."""
    names = ", ".join(repr(shortened(column)) for column in columns[:_MAX_COLUMNS_LISTED])
    if len(columns) > _MAX_COLUMNS_LISTED:
        return f"{names} and {len(columns) - _MAX_COLUMNS_LISTED:,} more"
    return names or "missing"


def quoted(name: str) -> str:
    """A name as a string literal, for advice that the user can paste into a call."""
    return to_json(shortened(name, width=200))


# Templates


@dataclass(frozen=True)
class Template:
    """Text with places for a record's cells, such as "{title}: {body}". One bare column is a template too."""

    parts: tuple[str, ...]
    """Literal text at the even indices, and column names at the odd ones."""

    @classmethod
    def of_column(cls, name: str) -> Template:
        return cls(("", name, ""))

    @property
    def columns(self) -> tuple[str, ...]:
        return self.parts[1::2]

    @property
    def column(self) -> str | None:
        """The column, if the template is nothing else."""
        return self.parts[1] if self.parts[::2] == ("", "") else None

    def fill(self, record: Fields) -> str:
        """The text for one record. A column that the record lacks is empty."""
        return "".join([as_text(record.get(part)) if index % 2 else part for index, part in enumerate(self.parts)])

    def __str__(self) -> str:
        return self.column or "".join(f"{{{part}}}" if index % 2 else part for index, part in enumerate(self.parts))


def parse_template(argument: str, text: str, columns: Sequence[str], *, allow_literal: bool = False) -> Template:
    """Read `text`, the value of the `load_data` argument named `argument`, as a column's name or a template.

    With `allow_literal`, text that names no column stands for itself, as a system prompt may.
    """
    if column := find_column(text, columns):
        return Template.of_column(column)
    parts, unknown_fields = _split_template(text, columns)
    has_columns = len(parts) > 1
    if allow_literal and not has_columns:
        return Template((text,))
    if has_columns and not unknown_fields:
        return Template(tuple(parts))
    missing = unknown_fields[0] if unknown_fields else text
    ending = "; other braces are written {{ and }}." if unknown_fields else "."
    raise UnclearColumns(
        f"there is no column {shortened(missing)!r} for "
        + setting(f"{argument}=")
        + f". The columns are {listed(columns)}. Give one of them, or a template that has some in braces{ending}",
        columns,
    )


def parse_image_prompt(text: str, columns: Sequence[str], images: Sequence[str]) -> Template:
    """Read the `prompt=` of rows with `images`. It needs no column, and "<image>" takes the place of one of those."""
    parts, unknown_fields = _split_template(text, columns)
    names = [normalize_name(column) for column in columns]
    is_meant_as_column = _LIKE_A_COLUMN.fullmatch(text) or difflib.get_close_matches(
        normalize_name(text), names, 1, 0.9
    )
    if unknown_fields or is_meant_as_column:
        parts = list(parse_template("prompt", text, columns).parts)
    for index in reversed(range(1, len(parts), 2)):
        if parts[index] in images:
            parts[index - 1 : index + 2] = [parts[index - 1] + WRITTEN_MARK + parts[index + 1]]
    return Template(tuple(parts))


def _split_template(text: str, columns: Sequence[str]) -> tuple[list[str], list[str]]:
    """The parts of a `Template`, and the names in braces that are no columns.

    Single braces around anything but a name are text, so that a JSON template needs no doubling.
    """
    pattern = _FIELD_OR_DOUBLED_BRACE if "{{" in text else TEMPLATE_FIELD
    parts = [""]
    unknown_fields = []
    position = 0
    for match in pattern.finditer(text):
        parts[-1] += text[position : match.start()]
        position = match.end()
        name = match[1]
        if name is None:  # A doubled brace stands for a single one.
            parts[-1] += match[0][0]
        elif column := find_column(name, columns):
            parts += [column, ""]
        else:
            parts[-1] += match[0]
            if _MEANT_AS_FIELD.fullmatch(name):
                unknown_fields.append(name)
    parts[-1] += text[position:]
    return parts, unknown_fields


# Fields that are not trained on


class UnusedFields:
    """Counts the fields that are not trained on, so that none is passed over without a word.

    Those that may change what a row means get a warning. The harmless ones are only listed: metadata, and the fields
    that the user has named in `ignore`.
    """

    def __init__(self, ignore: Iterable[str] = ()) -> None:
        self._ignored = frozenset(map(normalize_name, ignore))
        self._ignored_media = set(filter(None, map(media_type, self._ignored)))
        self._counts: Counter[tuple[FieldOwner, str]] = Counter()
        self._harmless: dict[str, None] = {}  # A set that keeps its order.

    def add(self, owner: FieldOwner, key: str, *, is_harmless: bool = False) -> None:
        """Count one occurrence of a field."""
        if is_harmless or is_metadata(key) or normalize_name(key) in self._ignored:
            if len(self._harmless) < _MAX_UNUSED_KEPT:
                self._harmless[key] = None
        elif len(self._counts) < _MAX_UNUSED_KEPT or (owner, key) in self._counts:
            self._counts[owner, key] += 1

    def drop_media(self, media: str, key: str, finding: str, *, name_to_ignore: str) -> None:
        """Leave out an image, a video or a sound if the user asked for that, and otherwise refuse the record.

        For the error, `finding` says where it is, and `name_to_ignore` is the value to propose for `ignore`.
        """
        if media not in self._ignored_media:
            raise NeedsMedia(
                f"{finding}, and only text and the images of a user or a tool can be trained on. An answer about an "
                f"unseen {media} teaches the model to guess. If the rows make sense without, "
                + setting(f"ignore={to_json([name_to_ignore])}", verb="pass")
            )
        self.add("record", key, is_harmless=True)

    @property
    def ignores_images(self) -> bool:
        return "image" in self._ignored_media

    @property
    def keys(self) -> tuple[str, ...]:
        """Every key once, with the harmless ones last."""
        counted_keys = [key for _, key in self._counts]
        return tuple(dict.fromkeys([*counted_keys, *self._harmless]))

    def harmless_list(self) -> str:
        """The keys that need no warning, as a list in words. Empty if there are none."""
        keys = list(self._harmless)
        if not keys:
            return ""
        if rejected := column_matching(REJECTED, keys):
            return f"{listed(keys)} (but DPO does train on {rejected!r})"
        return listed(keys)

    def warning(self) -> str:
        """The warning about the keys that are not harmless. Empty if there are none."""
        counts = self._counts.copy()
        columns = [key for owner, key in counts if owner == "record"]
        chosen = column_matching(CHOSEN, columns)
        rejected = column_matching(REJECTED, columns)
        sentences = []
        if chosen and rejected:
            sentences.append(
                f"SFT trains on another answer than {chosen!r} and {rejected!r}; only DPO trains on those."
            )
            del counts["record", chosen]
            del counts["record", rejected]
        if counts:
            sentences.append(_not_trained_on(counts))
        return joined(" ", sentences)


def _not_trained_on(counts: Counter[tuple[FieldOwner, str]]) -> str:
    """The warning that names the most common unused fields, and says what to do about them."""
    most_common = counts.most_common()[:_MAX_UNUSED_LISTED]
    fields = ", ".join(f"{shortened(key)!r} of {counted(count, owner)}" for (owner, key), count in most_common)
    if len(counts) > _MAX_UNUSED_LISTED:
        fields += f" and {len(counts) - _MAX_UNUSED_LISTED:,} more"
    warning = f"Not trained on, though it may change what a row means: {fields}. "
    if any(owner == "record" for owner, _ in counts):
        warning += in_code("Columns are kept in data.extras, and a ", otherwise=if_typed("A "))
        warning += if_typed("template in " + setting("prompt=") + " or " + setting("response=") + " can include them. ")
    return warning + "Name a field in " + setting("ignore=") + " if it does not matter."
