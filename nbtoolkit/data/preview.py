"""`Preview`: the examples of a training run as the model sees them, for the widget and for the command line."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nbtoolkit.common.messages import setting
from nbtoolkit.data.chat.pairs import Pairs, sides_of
from nbtoolkit.data.chat.prompts import Prompts
from nbtoolkit.data.chat.tokenized import Row, Tokenized
from nbtoolkit.data.images import ImageFile
from nbtoolkit.data.records import counted
from nbtoolkit.data.report import Findings, Report, TokenCounts
from nbtoolkit.data.rows import Data

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BINS = 30
_CHARACTERS_SHOWN = 6000


class Passage(NamedTuple):
    """One sequence of an example, decoded for display."""

    caption: str
    stretches: list[tuple[str, bool]]
    """The text of each run of tokens that are all trained or all not, and whether they are."""
    images: tuple[ImageFile, ...] = ()

    @property
    def is_trained(self) -> bool:
        """Whether any of its tokens is trained."""
        return any(is_trained for _, is_trained in self.stretches)


@dataclass(frozen=True)
class Preview:
    """A method's examples with their report. An example is a conversation in SFT, two in DPO, and a prompt in GRPO."""

    tokenizer: PreTrainedTokenizerBase
    examples: Tokenized | Pairs | Prompts
    report: Report
    uncut_lengths: np.ndarray
    """The tokens of each sequence before it is cut at `max_length`."""

    @classmethod
    def of_rows(cls, tokenizer: PreTrainedTokenizerBase, rows: Tokenized) -> Preview:
        """The preview of SFT."""
        return cls(tokenizer, rows, rows.report, rows.uncut_lengths)

    @classmethod
    def of_pairs(
        cls, tokenizer: PreTrainedTokenizerBase, pairs: Pairs, data: Data, tokenize: Callable[[Data], Tokenized]
    ) -> Preview:
        """The preview of DPO. `tokenize` gives the tokens of the chosen or of the rejected conversations."""
        sides = sides_of(data)
        chosen = tokenize(sides.chosen)
        rejected = tokenize(sides.rejected)
        source_rows = np.array(sides.rows)
        findings = {}
        for kind in chosen.report.findings.keys() | rejected.report.findings.keys():
            on_either_side = np.union1d(chosen.report.findings.get(kind, []), rejected.report.findings.get(kind, []))
            findings[kind] = source_rows[on_either_side.astype(int)]
        lengths = np.concatenate([chosen.uncut_lengths, rejected.uncut_lengths])
        return cls(tokenizer, pairs, _report(data, pairs, findings, int(lengths.max())), lengths)

    @classmethod
    def of_prompts(cls, tokenizer: PreTrainedTokenizerBase, prompts: Prompts, data: Data) -> Preview:
        """The preview of GRPO. Its lengths are those of the prompts alone."""
        lengths = prompts.lengths - prompts.limits
        return cls(tokenizer, prompts, _report(data, prompts, {}, int(lengths.max())), lengths)

    def with_warnings(self, sentences: list[str]) -> Preview:
        """The preview with these further warnings in its report."""
        origin = replace(self.report.origin, notes=(*self.report.origin.notes, *sentences))
        return replace(self, report=replace(self.report, origin=origin))

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def max_length(self) -> int:
        return self.examples.max_length

    def passages(self, index: int) -> list[Passage]:
        """The sequences of one example: two for a preference pair, and otherwise one."""
        rows = _sequences_of(self.examples, index)
        sides = [", chosen", ", rejected"] if isinstance(self.examples, Pairs) else [""]
        return [
            Passage(self._caption(index, side, row), _decoded_stretches(self.tokenizer, row), _images_of(row))
            for side, row in zip(sides, rows, strict=True)
        ]

    def histogram(self, *, bins: int = _BINS) -> list[tuple[int, int, int]]:
        """The sequences' lengths before cutting, in about so many bins. No bin straddles `max_length`.

        Each bin is its shortest length, its longest length and its number of sequences.
        """
        lengths = self.uncut_lengths
        width = math.ceil((int(np.ptp(lengths)) + 1) / bins)
        first_cut_length = self.max_length + 1
        bin_numbers = (lengths - first_cut_length) // width  # Negative for the sequences that fit.
        lowest = int(bin_numbers.min())
        histogram = []
        for number, count in enumerate(np.bincount(bin_numbers - lowest).tolist(), start=lowest):
            start = int(first_cut_length + number * width)
            histogram.append((max(start, 1), start + width - 1, count))
        return histogram

    def _caption(self, index: int, side: str, row: Row) -> str:
        source_row = int(self.examples.source_rows[index])
        place = self.report.places[source_row]
        caption = f"{place}, " if place.is_in_file else ""
        caption += f"data[{source_row}]{side}: {len(row.input_ids):,} tokens"
        if isinstance(self.examples, Prompts):
            caption += f", to which the model writes answers of up to {self.examples.limits[index]:,}"
        else:
            caption += f", {np.count_nonzero(row.trained):,} trained"
        was_cut = source_row in self.report.findings.get("cut", ())
        is_shorter_side = bool(side) and len(row.input_ids) != self.max_length
        if was_cut and not is_shorter_side:
            caption += ", cut at " + setting(f"max_length={self.max_length:,}")
        return caption


def abridged(text: str) -> str:
    """The text without its middle, if it is too long to show."""
    if len(text) <= _CHARACTERS_SHOWN:
        return text
    half = _CHARACTERS_SHOWN // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters not shown]\n{text[-half:]}"


def _sequences_of(examples: Tokenized | Pairs | Prompts, index: int) -> list[Row]:
    if isinstance(examples, Prompts):
        return [examples.prompts[index].with_answer([])]
    if isinstance(examples, Pairs):
        return examples.both(index)
    return [examples[index]]


def _report(data: Data, examples: Pairs | Prompts, findings: Findings, longest: int) -> Report:
    """The report of DPO or GRPO, which holds the warnings of their plan."""
    seen_hashes = set()
    duplicates = []
    tokens = 0
    trained_tokens = 0
    for index, source_row in enumerate(examples.source_rows):
        rows = _sequences_of(examples, index)
        tokens += sum(len(row.input_ids) for row in rows)
        trained_tokens += sum(int(np.count_nonzero(row.trained)) for row in rows)
        example_hash = hash(tuple(row.input_ids.tobytes() for row in rows))
        if example_hash in seen_hashes:
            duplicates.append(source_row)
        seen_hashes.add(example_hash)
    left_out = np.setdiff1d(range(len(data)), examples.source_rows)
    findings = findings | {"duplicates": np.array(duplicates), "no_trained_token": left_out}
    counts = TokenCounts(
        examples=len(examples),
        tokens=tokens,
        trained_tokens=trained_tokens,
        longest=longest,
        max_length=examples.max_length,
        max_length_reason=examples.max_length_reason,
        answers=2 * len(examples) if isinstance(examples, Pairs) else 0,
        dropped_answers=0,
    )
    # The report has sentences of its own for skipped records and for cut rows.
    notes = tuple(warning for warning in examples.warnings() if not warning.startswith(("Skipped ", "Cut at ")))
    return Report(replace(data.origin, notes=notes), data.places, findings, counts)


def _images_of(row: Row) -> tuple[ImageFile, ...]:
    return tuple(image.file for image in row.inputs.images) if row.inputs else ()


def _with_images_folded(text: str, tokenizer: PreTrainedTokenizerBase, row: Row) -> str:
    """The text with one mark for each image's tokens. The longest go first, since a shorter run may lie within one."""
    runs = [row.input_ids[image.places[0] : image.places[-1] + 1] for image in row.inputs.images] if row.inputs else []
    for run in sorted(runs, key=len, reverse=True):
        written = tokenizer.decode(run.tolist(), clean_up_tokenization_spaces=False)
        text = text.replace(written, f"[{counted(len(run), 'image token')}]")
    return text


def _decoded_stretches(tokenizer: PreTrainedTokenizerBase, row: Row) -> list[tuple[str, bool]]:
    """The text of each run of trained or untrained tokens, and whether it is trained."""
    stretches = []
    end = 0
    earlier_text = ""
    for is_trained, run in itertools.groupby(row.trained.tolist()):
        end += len(list(run))
        # Decoded from the row's start, because a run on its own would lose its leading space.
        text = tokenizer.decode(row.input_ids[:end].tolist(), clean_up_tokenization_spaces=False)
        if end < len(row.trained):
            text = text.rstrip("\ufffd")  # A character that spans two runs goes to the later one.
        stretches.append((_with_images_folded(text[len(earlier_text) :], tokenizer, row), is_trained))
        earlier_text = text
    return stretches
