"""`RowKinds`: what kinds of answers a set of rows teaches: with reasoning, with tool calls, or labels.

Prompts follow that in generation and in exports, and so do scores.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

from nbtoolkit.common.files import JsonValue
from nbtoolkit.data.chat.template import is_bare, wrapped
from nbtoolkit.data.messages import is_answer, reasoning_of, split_reasoning
from nbtoolkit.data.records import to_json

RowDict = dict[str, JsonValue]
"""One row of a `Data`: its "messages" and any "tools", or its "text"."""

REASONING_KINDS = ("never", "always", "mixed")

_TOOLS_KEPT = 50
_MOST_LABELS = 5000
_SHORT_WORDS = 8
_SHORT_CHARACTERS = 80
# Among short labels, one that is given again may be as long as "Credit reporting, credit repair services, or ...".
_LONGEST_LABEL = 200
# More different numbers than this are amounts, if over this share of the rows have a number of their own. That share
# is about the chance that a new row needs a number which training did not have.
_MOST_GRADES = 12
_MOST_LONE_NUMBERS = 0.02
_JSON_STARTS = ("{", '["', "[{", "[]")
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")
_IDENTIFIER = re.compile(r"[^\W_]+(_[^\W_]+)+")
# Scripts that have no spaces between words, and about how many characters make a word in each.
UNSPACED_SCRIPTS = (
    (re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"), 2),  # Chinese characters
    (re.compile("[\u3040-\u30ff\uff66-\uff9f]"), 3),  # Kana
    (re.compile("[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff]"), 5),  # Thai, Lao, Tibetan, Burmese and Khmer
)


@dataclass(frozen=True)
class RowKinds:
    """The kinds of answers in a set of rows. A run stores these fields under their names."""

    reasoning: str | None = None
    """Whether answers begin with reasoning: one of `REASONING_KINDS`, or None where the rows are not known."""
    calls: bool = False
    """Whether any answer calls a tool."""
    tools: tuple[str, ...] = ()
    """The first of the tools on offer, each as JSON."""
    has_bare_tools: bool = False
    """Whether any tool's schema lacks OpenAI's wrapper."""
    wraps_tools: bool = True
    """Whether such schemas get the wrapper. Runs of format 1 gave them to the template as they came."""
    labels: tuple[str, ...] = ()
    """The answers, if they are labels: mostly short, and often given more than once or written like lost_card."""
    image_size: int | None = None
    """The size at which the rows' images are shown to the model. None without images, or until a plan has chosen it."""

    @property
    def thinks(self) -> bool:
        """Whether any answer begins with reasoning."""
        return self.reasoning in ("always", "mixed")

    @property
    def has_classes(self) -> bool:
        """Whether the labels are all the answers that there can be. JSON is put together anew for each prompt."""
        return not all(label.startswith(_JSON_STARTS) for label in self.labels)

    @classmethod
    def of(cls, rows: Iterable[RowDict]) -> RowKinds:
        """Find the kinds in one pass over the rows."""
        answer_count = 0
        reasoned_count = 0
        short_answers: Counter[str] = Counter()
        longer_answers: Counter[str] = Counter()
        has_calls = False
        has_bare_tools = False
        tools: dict[str, None] = {}  # A set that keeps its order.
        for row in rows:
            for answer in filter(is_answer, row.get("messages", ())):
                answer_count += 1
                if reasoning_of(answer):
                    reasoned_count += 1
                has_calls = has_calls or "tool_calls" in answer
                if len(short_answers) <= _MOST_LABELS:
                    text = split_reasoning(answer["content"])[1].strip()
                    if is_short(text):
                        short_answers[text] += 1
                    elif _may_be_a_label(text) and (text in longer_answers or len(longer_answers) < _MOST_LABELS):
                        longer_answers[text] += 1
            for tool in row.get("tools", ()):
                has_bare_tools = has_bare_tools or is_bare(tool)
                if len(tools) < _TOOLS_KEPT:
                    tools[to_json(wrapped(tool))] = None
        return cls(
            reasoning=_reasoning_mode(reasoned_count, answer_count),
            calls=has_calls,
            tools=tuple(tools),
            has_bare_tools=has_bare_tools,
            labels=_labels_among(short_answers, longer_answers, answer_count),
        )

    @classmethod
    def from_record(cls, fields: dict[str, JsonValue] | None) -> RowKinds:
        """Read the "row_kinds" of a run.json. Run format 1 has none, so it does not say how its answers began."""
        if fields is None:
            return cls(wraps_tools=False)
        kinds = cls(**fields)
        return replace(kinds, tools=tuple(kinds.tools), labels=tuple(kinds.labels))

    def to_record(self) -> dict[str, JsonValue]:
        """The "row_kinds" of a run.json. Only a run on images has an "image_size"."""
        return {name: value for name, value in asdict(self).items() if name != "image_size" or value}


def is_short(answer: str) -> bool:
    """Whether an answer is a label, a name or a number, which is either right or wrong."""
    if not 0 < len(answer) <= _SHORT_CHARACTERS or "\n" in answer:
        return False
    return word_count(answer) <= _SHORT_WORDS


def word_count(text: str) -> float:
    """About how many words a text has, in any script."""
    words = 0.0
    if not text.isascii():
        for script, characters_in_a_word in UNSPACED_SCRIPTS:
            text, characters = script.subn("", text)
            words += characters / characters_in_a_word
    return words + len(text.split())


def _reasoning_mode(reasoned_count: int, answer_count: int) -> str:
    if reasoned_count == 0:
        return "never"
    return "always" if reasoned_count == answer_count else "mixed"


def _may_be_a_label(answer: str) -> bool:
    return 0 < len(answer) <= _LONGEST_LABEL and "\n" not in answer and not answer.startswith(_JSON_STARTS)


def _labels_among(short_answers: Counter[str], longer_answers: Counter[str], answer_count: int) -> tuple[str, ...]:
    """The short answers and the repeated longer ones, if these are nine answers in ten and look like labels."""
    repeated = Counter({text: count for text, count in longer_answers.items() if count > 1})
    # Long answers are stock replies unless they are the fewer, beside short ones that are labels by themselves.
    takes_longer = len(repeated) <= len(short_answers) and _are_like_labels(short_answers, short_answers.total())
    labels = short_answers + repeated if takes_longer else short_answers
    if len(labels) > _MOST_LABELS or labels.total() < 0.9 * answer_count or _are_amounts(labels):
        return ()
    return tuple(sorted(labels)) if _are_like_labels(labels, answer_count) else ()


def _are_like_labels(answers: Counter[str], answer_count: int) -> bool:
    """Whether a third of so many answers are repeats among these, or most are identifiers."""
    repeats = sum(count for count in answers.values() if count > 1)
    identifiers = sum(count for text, count in answers.items() if _IDENTIFIER.fullmatch(text))
    return 3 * repeats >= answer_count or 2 * identifiers > answer_count


def _are_amounts(answers: Counter[str]) -> bool:
    lone = sum(count == 1 for count in answers.values())
    are_many_numbers = len(answers) > _MOST_GRADES and all(map(_NUMBER.fullmatch, answers))
    are_class_ids = all(map(str.isdecimal, answers)) and max(map(int, answers), default=0) < 2 * len(answers)
    return are_many_numbers and not are_class_ids and lone > _MOST_LONE_NUMBERS * answers.total()
