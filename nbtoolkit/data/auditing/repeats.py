"""Which rows repeat one another: duplicates, one prompt with different answers, and test rows that leak."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nbtoolkit.data.auditing.near_copies import NearCopy, near_copies
from nbtoolkit.data.auditing.spelling import Tokens, key_of, tokens_of
from nbtoolkit.data.chat.answers import final_form
from nbtoolkit.data.chat.pairs import pair_in
from nbtoolkit.data.images import IMAGE_MARK, ImageFile, image_digests, images_in, with_file_names
from nbtoolkit.data.messages import ChatMessage, is_answer, prompt_end
from nbtoolkit.data.prompt_template import PromptTemplate
from nbtoolkit.data.records import sorted_json
from nbtoolkit.data.rows import Data
from nbtoolkit.data.splitting import components

# The prompts of so many answers at a conversation's start are compared with the test rows.
_EARLIER_ANSWERS = 3
# What JSON, a tool call or code ends with.
_CLOSERS = ("}", "]", ")", "```", ";")

_Images = tuple[str, ...]
"""The digests of a prompt's images."""


class RowTexts(NamedTuple):
    """What the audit compares of a row. Plain text is a prompt without an answer."""

    prompt: str
    answer: str = ""
    """The last answer, without its reasoning. Of a pair, it is the chosen one."""
    rejected: str = ""
    """A pair's other answer, or an answer that is labelled false."""
    earlier_prompts: tuple[tuple[str, _Images], ...] = ()
    """The prompts of a conversation's earlier answers, each with its images."""
    images: tuple[ImageFile, ...] = ()
    """The prompt's. Prompts with other images are never copies, whatever their text."""

    @property
    def shown_prompt(self) -> str:
        return with_file_names(IMAGE_MARK * len(self.images) + self.prompt, self.images)


def texts_of(data: Data, shared_system: str | None, templates: Iterable[PromptTemplate | None]) -> list[RowTexts]:
    """Each row's texts. What many prompts share is left out: this system prompt, and the words around a template."""
    worded = [template for template in templates if template and not template.is_one_column]

    def bare(prompt: str) -> str:
        return next((template.without_its_words(prompt) for template in worded if template.matches(prompt)), prompt)

    def written(messages: list[ChatMessage]) -> str:
        texts = []
        for message in messages:
            if "images" in message:
                message = message | {"content": message["content"].replace(IMAGE_MARK, "")}
            if message["role"] == "assistant":
                texts.append(final_form(message).scored)
            elif message["role"] == "user":
                texts.append(bare(message["content"]))
            elif message["role"] != "system" or message["content"] != shared_system:
                texts.append(message["content"])
        return "\n".join(texts)

    rows = []
    for row, extras in zip(data, data.extras, strict=True):
        if "text" in row:
            rows.append(RowTexts(row["text"]))
            continue
        pair = pair_in(row, extras)
        messages = (pair[0] if pair else row)["messages"]
        answers = [turn for turn, message in enumerate(messages) if is_answer(message)]
        end = answers[0] if pair and answers else prompt_end(messages)
        # Other tools make it another question. Their names say enough, and are short.
        tools = "".join(f"{sorted_json(tool.get('function', tool).get('name'))}\n" for tool in row.get("tools", ()))
        answer = written(messages[end:])
        rejected = written(pair[1]["messages"][end:]) if pair else ""
        if row.get("label") is False:
            answer, rejected = "", answer
        earlier_ends = [turn for turn in answers[:_EARLIER_ANSWERS] if turn < end]
        earlier = tuple((tools + written(messages[:turn]), image_digests(messages[:turn])) for turn in earlier_ends)
        images = tuple(images_in(messages[:end]))
        rows.append(RowTexts(tools + written(messages[:end]), answer, rejected, earlier, images))
    return rows


def record_in(answer: str) -> str | None:
    """The answer with its keys in order, if it is a JSON object of several fields."""
    if answer.lstrip().startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            fields = json.loads(answer)
            return sorted_json(fields) if len(fields) > 1 else None
    return None


class _TextPool:
    """Texts numbered so that those with the same key share a number, and the near copies among those numbers."""

    def __init__(self, texts: Iterable[str], *, finds_edits: bool) -> None:
        self.by_key: dict[str, int] = {}
        self.tokens: list[Tokens] = []
        self.numbers: list[int] = []
        shared_tokens: dict[str, str] = {}  # One string for all uses of a word, to save memory.
        for text in texts:
            tokens = tokens_of(text)
            self.numbers.append(self.by_key.setdefault(key_of(tokens), len(self.tokens)))
            if self.numbers[-1] == len(self.tokens):
                self.tokens.append(tuple(map(shared_tokens.setdefault, tokens, tokens)))
        self.copies: list[NearCopy] = near_copies(self.tokens) if finds_edits else []
        self._by_images: defaultdict[int, dict[_Images, int]] = defaultdict(dict)

    def part_by(self, images: Sequence[_Images]) -> None:
        """Give texts with other images other numbers, and keep only the near copies that have the same images."""
        count = len(self.tokens)
        for index, (number, digests) in enumerate(zip(self.numbers, images, strict=True)):
            self.numbers[index] = self._by_images[number].setdefault(digests, count + index if digests else number)
        self.copies = [
            copy._replace(first=self._by_images[copy.first][digests], second=self._by_images[copy.second][digests])
            for copy in self.copies
            for digests in self._by_images[copy.first].keys() & self._by_images[copy.second].keys()
        ]

    def number_of(self, text: str, images: _Images) -> int | None:
        """The number of a text with these images, after `part_by`. None if the pool does not have it."""
        return self._by_images.get(self.by_key.get(key_of(tokens_of(text)), -1), {}).get(images)

    def merged(self, copies: Iterable[NearCopy]) -> list[int]:
        """For each text, a number that it shares with these copies of it."""
        roots = components(max(self.numbers, default=0) + 1, (copy[:2] for copy in copies))
        return [roots[number] for number in self.numbers]


class Repeats:
    """Compares the training rows with one another, and with the test rows.

    Args:
        labels: For answers that are labels, each one's usual spelling.
        finds_edits: False compares only up to case, spacing and punctuation, which is much faster.

    Attributes:
        prompts: For each row, the training rows first, a number that rows with the same prompt share.
        answers: The same for the answers, by row. It has only rows with an answer and a repeated prompt.
        duplicates, conflicts: Groups of training rows.
        leaks: For each test row that leaks, the training rows that it repeats.
    """

    def __init__(
        self, train: Sequence[RowTexts], test: Sequence[RowTexts], labels: Mapping[str, str], *, finds_edits: bool
    ) -> None:
        self._rows = [*train, *test]
        self._train = range(len(train))
        self._pool = _TextPool((row.prompt for row in self._rows), finds_edits=finds_edits)
        self._pool.part_by([tuple(image.digest for image in row.images) for row in self._rows])
        self.prompts = self._pool.merged(copy for copy in self._pool.copies if copy.means_the_same)
        self._prompt_of = dict(zip(self._pool.numbers, self.prompts, strict=True))  # By a number of the pool.
        similar_prompts = self._pool.merged(self._pool.copies)
        repeated = list(itertools.chain.from_iterable(_groups(range(len(self._rows)), similar_prompts)))
        self.answers, self._rejected = self._number_answers(repeated, labels, finds_edits)

        copies = self._copies()
        self.duplicates = _groups(self._train, copies)
        same_prompts = _groups(self._train, self.prompts)
        self.conflicts = [rows for group in same_prompts if (rows := self._conflicting(group, bool(labels)))]
        self.leaks = dict(self._leaks(copies))

    def _number_answers(
        self, indices: list[int], labels: Mapping[str, str], finds_edits: bool
    ) -> tuple[dict[int, int], dict[int, int]]:
        """By row, a number for its answer and one for its rejected answer. Near copies share a number."""
        owners = list(itertools.product(indices, (1, 2)))
        texts = [str(self._rows[index][field]) for index, field in owners]
        compared = (record_in(text) or labels.get(text, text) for text in texts)
        pool = _TextPool(compared, finds_edits=finds_edits and not labels)
        # One changed word is a small edit of prose, but makes JSON or a tool call another answer.
        exact = {number for number, text in zip(pool.numbers, texts, strict=True) if text.rstrip().endswith(_CLOSERS)}
        numbers = pool.merged(copy for copy in pool.copies if copy.means_the_same or exact.isdisjoint(copy[:2]))
        by_field: dict[int, dict[int, int]] = {1: {}, 2: {}}
        for (index, field), text, number in zip(owners, texts, numbers, strict=True):
            if text.strip():
                by_field[field][index] = number
        return by_field[1], by_field[2]

    def _copies(self) -> list[int]:
        """For each row, a number that it shares with the rows that have its answers and nearly its prompt."""
        first_rows: defaultdict[int, dict[Hashable, int]] = defaultdict(dict)  # By prompt, and then by answers.
        links = []
        for index, prompt in enumerate(self.prompts):
            answers = self.answers.get(index), self._rejected.get(index)
            links.append((first_rows[prompt].setdefault(answers, index), index))
        for copy in self._pool.copies:
            first, second = first_rows[self._prompt_of[copy.first]], first_rows[self._prompt_of[copy.second]]
            if first is not second:
                links += [(first[answers], second[answers]) for answers in first.keys() & second.keys()]
        return components(len(self._rows), links)

    def _conflicting(self, group: list[int], has_labels: bool) -> list[int]:
        """Those rows of one prompt that contradict one another."""
        answered = [index for index in group if index in self.answers]
        if has_labels or not any(index in self._rejected for index in group):
            return answered if len({self.answers[index] for index in answered}) > 1 else []
        # Several pairs for one prompt are usual. They conflict only if they rank two answers both ways.
        sides = {index: (self.answers.get(index), self._rejected.get(index)) for index in group}
        rankings = set(sides.values())
        return [index for index, (good, bad) in sides.items() if good != bad and (bad, good) in rankings]

    def _leaks(self, copies: list[int]) -> Iterator[tuple[int, list[int]]]:
        """A test row leaks if its prompt is trained with any answer, or a similar prompt with its own answer."""
        by_prompt = defaultdict(list)
        by_copy = defaultdict(list)
        for index in self._train:
            by_prompt[self.prompts[index]].append(index)
            by_copy[copies[index]].append(index)
            for earlier in self._rows[index].earlier_prompts if len(self._rows) > len(self._train) else ():
                number = self._pool.number_of(*earlier)
                if number is not None:
                    by_prompt[self._prompt_of[number]].append(index)
        found: dict[tuple[int, int], list[int]] = {}  # Test rows that are equal share one list.
        for test_index, index in enumerate(range(len(self._train), len(self._rows))):
            key = self.prompts[index], copies[index]
            if key not in found:
                found[key] = sorted({*by_prompt[key[0]], *by_copy[key[1]]})
            if found[key]:
                yield test_index, found[key]


def _groups(indices: Iterable[int], keys: Sequence[Hashable]) -> list[list[int]]:
    """The indices that share their key with another, in groups."""
    groups = defaultdict(list)
    for index in indices:
        groups[keys[index]].append(index)
    return [group for group in groups.values() if len(group) > 1]
