"""Choosing the test rows of `Data.split` so that no prompt is on both sides, and telling when two prompts are the same.

Prompts are compared by digests that ignore case, spacing and punctuation, and that include those of their images. A run
stores those of its training rows, by which `evaluate` knows a test row that was trained on, so they must never change.
"""

from __future__ import annotations

import functools
import hashlib
import heapq
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from nbtoolkit.data.chat.answers import final_form
from nbtoolkit.data.chat.row_kinds import RowDict
from nbtoolkit.data.images import IMAGE_MARK, image_digests
from nbtoolkit.data.messages import ChatMessage, is_answer, prompt_end
from nbtoolkit.data.prompt_template import PromptTemplate
from nbtoolkit.data.provenance import Provenance

_RowGroup = list[int]
"""The indices of the rows that have one prompt."""

# Between two numbers, this is the punctuation of a sentence: "order 12, 3 items".
_SENTENCE_PUNCTUATION = re.compile(r"[,.;:!?]*\s+")


def held_out_indices(
    order: np.ndarray, count: int, prompts: Sequence[Hashable], labels: Sequence[Hashable] | None = None
) -> np.ndarray:
    """The sorted indices of about `count` test rows, taken in this `order`. Rows with equal `prompts` go together.

    With `labels`, each label gets its share of the test rows, and keeps a row for training.
    Where all prompts differ and there are no labels, these are the first `count` rows of `order`.
    """
    groups = _grouped_by_prompt(order.tolist(), prompts)
    group_labels = [labels[group[0]] if labels else None for group in groups]
    if len(set(group_labels)) == len(groups):  # No label can be on both sides, so there are no shares to keep.
        group_labels = [None] * len(groups)
    groups_by_label: defaultdict[Hashable, list[_RowGroup]] = defaultdict(list)
    for label, group in zip(group_labels, groups, strict=True):
        groups_by_label[label].append(group)
    return np.sort(_draw_groups(groups_by_label, count, len(order)))


def related_rows(prompts: Sequence[int], provenance: Sequence[Provenance | None], rows: Iterable[RowDict]) -> list[int]:
    """A number for each row, which it shares with those of the same prompt, its rewordings and those of its passage.

    Two questions on a passage often ask for one fact. Only where that leaves nothing to hold out do passages not count.
    An image counts as a passage. Where shared images chain most rows together, only a row's whole set of them does.
    """
    same_prompt = _links_between_equals(prompts)
    same_group = _links_between_equals([source and source.group for source in provenance])
    same_passage = _links_between_equals([source and source.passage for source in provenance])
    images = [frozenset(image_digests(row.get("messages", ()))) for row in rows]
    first_with: dict[str, int] = {}
    same_images = [(first_with.setdefault(image, row), row) for row, own in enumerate(images) for image in own]
    if same_images and 2 * max(Counter(components(len(images), same_images)).values()) > len(images):
        same_images = _links_between_equals([own or None for own in images])
    related = components(len(prompts), same_prompt + same_group + same_passage + same_images)
    if len(set(related)) > 1:
        return related
    return components(len(prompts), same_prompt + same_group)


def _links_between_equals(keys: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Each row with the first that has its key. A row whose key is None has no link."""
    first_with: dict[Hashable, int] = {}
    return [(first_with.setdefault(key, row), row) for row, key in enumerate(keys) if key is not None]


def components(count: int, links: Iterable[tuple[int, int]]) -> list[int]:
    """For each of `count` items, the first item that a chain of links leads to."""
    parents = list(range(count))

    def root(item: int) -> int:
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for link in links:
        first, second = sorted(map(root, link))
        parents[second] = first
    return list(map(root, range(count)))


def _grouped_by_prompt(rows: list[int], prompts: Sequence[Hashable]) -> list[_RowGroup]:
    groups: defaultdict[Hashable, _RowGroup] = defaultdict(list)
    for row in rows:
        groups[prompts[row]].append(row)
    if len(groups) > 1:
        return list(groups.values())
    # One prompt with many answers, such as "Write a poem", can only be split by rows.
    return [[row] for row in rows]


def _draw_groups(groups_by_label: dict[Hashable, list[_RowGroup]], count: int, total: int) -> list[int]:
    """The rows of whole groups, as near to `count` of the `total` as they allow. No label gives up its last group."""
    drawn: list[int] = []
    undrawn: dict[Hashable, list[_RowGroup]] = {}
    # Each label with the rows by which it is short of its share. That number is negated, since heapq pops the least.
    queue = []
    for place, (label, groups) in enumerate(groups_by_label.items()):
        shortfall = sum(map(len, groups)) * count / total
        undrawn[label] = []
        for group in groups:
            if len(group) <= shortfall:
                shortfall -= len(group)
                drawn += group
            else:
                undrawn[label].append(group)
        undrawn[label].sort(key=len)
        queue.append((-shortfall, place, label))

    # Shares are not whole numbers of groups. What is missing comes from the labels that are the furthest short.
    heapq.heapify(queue)
    while queue:
        negated_shortfall, place, label = heapq.heappop(queue)
        smallest = undrawn[label].pop(0)
        comes_nearer = len(smallest) < 2 * (count - len(drawn))
        if undrawn[label] and (comes_nearer or not drawn):
            drawn += smallest
            heapq.heappush(queue, (negated_shortfall + len(smallest), place, label))
    return drawn


class PromptDigests:
    """Makes the digests of rows' prompts. A row of plain text counts as a prompt.

    What all prompts share does not tell them apart, so the `usual_system` prompt is left out. Each prompt also gets a
    second digest without the words of its `template`, so that it is known again in another one.
    """

    def __init__(self, usual_system: str | None, template: PromptTemplate | None) -> None:
        self._usual_system = usual_system
        self._template = template

    def key(self, row: RowDict) -> int:
        """One digest of the row's last prompt, for comparing rows of the same data."""
        if "text" in row:
            return digest(normalised(row["text"]))
        return next(self._of_messages(_last_prompt(row)))

    def of_training(self, row: RowDict) -> Iterator[int]:
        """The digests of every prompt that the row trains: each answer of a conversation has its own."""
        if "text" in row:
            yield self.key(row)
            return
        messages = row["messages"]
        prompt_ends = {turn for turn, message in enumerate(messages) if is_answer(message)} | {prompt_end(messages)}
        for end in prompt_ends:
            yield from self._of_messages(messages[:end])

    def of_question(self, row: RowDict) -> set[int]:
        """The digests under which the row's last prompt may have been trained: with its system prompt or the usual."""
        if "text" in row:
            return {self.key(row)}
        messages = _last_prompt(row)
        without_system = [message for message in messages if message["role"] != "system"]
        return {*self._of_messages(messages), *self._of_messages(without_system)}

    def _of_messages(self, messages: list[ChatMessage]) -> Iterator[int]:
        """The digest of these messages, and then the one without the template's words."""
        texts = []
        for message in messages:
            if message["role"] == "assistant":
                texts.append(final_form(message).scored)
            elif message["role"] != "system" or message["content"] != self._usual_system:
                texts.append(message["content"].replace(IMAGE_MARK, "") if "images" in message else message["content"])
        images = image_digests(messages)
        yield digest(*map(normalised, texts), *images)
        if self._template and not self._template.is_one_column:
            bare_texts = map(self._template.without_its_words, texts)
            yield digest(*map(normalised, bare_texts), *images)


def digest(*texts: str) -> int:
    """A signed 64-bit hash of these texts, which is the same in every process."""
    hashed = hashlib.blake2b("\0".join(texts).encode(), digest_size=8)
    return int.from_bytes(hashed.digest(), "little", signed=True)


def normalised(text: str) -> str:
    """The text in lower case, without spaces and punctuation. A text of punctuation alone keeps it.

    Marks that belong to numbers stay, so that "5-3", "5*3", "53" and "-53" remain different.
    """
    folded = unicodedata.normalize("NFKC", text).casefold()
    gap_before_no_digit, any_gap = _gap_patterns()
    with_gaps_before_digits = gap_before_no_digit.sub("", folded)
    return any_gap.sub(_part_of_the_number, with_gaps_before_digits) or folded.strip()


def _last_prompt(row: RowDict) -> list[ChatMessage]:
    return row["messages"][: prompt_end(row["messages"])]


def _part_of_the_number(gap: re.Match[str]) -> str:
    """What stays of the spaces and marks in front of a digit."""
    marks = gap[0]
    start = gap.start()
    follows_a_digit = start > 0 and gap.string[start - 1].isdigit()
    if follows_a_digit:
        return " " if _SENTENCE_PUNCTUATION.fullmatch(marks) else "".join(marks.split())
    is_minus_sign = marks.endswith("-") and (len(marks) > 1 or start == 0)
    return "-" if is_minus_sign else ""


@functools.cache
def _gap_patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Two patterns for a run of spaces and punctuation: for a run that no digit follows, and for any."""
    punctuation = "".join(chr(code) for code in range(0x10000) if unicodedata.category(chr(code)).startswith("P"))
    mark = rf"[\s{re.escape(punctuation)}]"
    return re.compile(rf"(?<!{mark}){mark}++(?!\d)"), re.compile(f"{mark}+")
