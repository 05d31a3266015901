"""`tokenize`: the tokens of every row, made once for a tokenizer and then fitted to `max_length`.

A row of the data gives one sequence, or several if the chat template rewrites its earlier turns. `Corpus` holds the
sequences uncut. `Tokenized` cuts them to examples, and gives each to the step as a `Row`.
"""

from __future__ import annotations

import array
import functools
import hashlib
import itertools
import numbers
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import joined, message_of, setting
from nbtoolkit.data.chat.chat_format import ANSWER, ANSWER_PREFIX, CONTEXT, ChatFormat, Omissions, Pieces
from nbtoolkit.data.chat.image_tokens import RowInputs
from nbtoolkit.data.chat.row_kinds import RowKinds
from nbtoolkit.data.chat.template import Refused, uses_tools
from nbtoolkit.data.chat.tokenizer import BREAK
from nbtoolkit.data.images import images_in
from nbtoolkit.data.messages import is_answer
from nbtoolkit.data.records import counted
from nbtoolkit.data.report import Report, TokenCounts, content_findings
from nbtoolkit.data.rows import Data
from nbtoolkit.events import Listener, Progress, ignore
from nbtoolkit.pretrained.processors import Processors

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A Data keeps its tokens for this many tokenizers.
_TOKENIZERS_KEPT = 2
# The tokenizer gets up to about so much at once.
_BATCH_SEQUENCES = 500
_BATCH_CHARACTERS = 1_000_000


@dataclass(frozen=True, eq=False)
class Row:
    """One sequence of tokens, as the step takes it. `input_ids, trained = row` unpacks its two arrays."""

    input_ids: np.ndarray
    """(tokens,)"""
    trained: np.ndarray
    """(tokens,): whether each token is a target. The first never is."""
    inputs: RowInputs | None = None

    @property
    def inputs_digest(self) -> str:
        """The digest of `inputs`, or "" without any. Equal ids mean equal hidden states only if this is equal too."""
        return self.inputs.digest if self.inputs else ""

    @property
    def position_shift(self) -> int:
        """What to add to the index of a token that follows this row, for its rotary position."""
        return self.inputs.position_shift if self.inputs else 0

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.input_ids, self.trained))


def tokenize(
    data: Data,
    tokenizer: PreTrainedTokenizerBase,
    *,
    max_length: int | str,
    context: int | None,
    progress: Listener = ignore,
    kinds: RowKinds | None = None,
    processors: Processors | None = None,
) -> Tokenized:
    """Tokenise `data`, and mark the tokens to train on. Only the first call for a tokenizer is slow.

    Args:
        max_length: The most tokens of an example, or "auto" for the longest row that the model can read.
        context: The most tokens that the model reads, if it has a limit.
        kinds: Those of the training rows, if `data` is other rows.
        processors: Those of the model, which rows with images need.
    """
    _check_max_length(max_length, context)
    kinds = kinds or data.kinds
    corpus = _cached_corpus(data, tokenizer, kinds, processors if data.images else None, progress)
    limit, reason = _resolve_max_length(max_length, context, longest=int(corpus.lengths.max(initial=2)))
    tokenized = Tokenized(data, corpus, limit, reason, len(kinds.labels))
    if not len(tokenized):
        raise _nothing_to_train_on(data, tokenized.report, is_at_context=limit == context)
    return tokenized


class Tokenized:
    """The examples with something to train on, in file order.

    Attributes:
        lengths: The tokens of each example.
        trained_counts: The targets of each example.
        source_rows: For each example, the index of its row in the data.
        sequences: For each example, the index of its sequence in `uncut_lengths`.
        uncut_lengths: The tokens of each sequence before `max_length` cut it.
        label_count: How many labels the training rows have. It is 0 if their answers are not labels.
        report: What was cut or left out.
    """

    def __init__(self, data: Data, corpus: Corpus, max_length: int, max_length_reason: str, label_count: int) -> None:
        self._corpus = corpus
        self._data = data
        self.has_images = corpus.image_tokens is not None
        self.max_length = max_length
        self.max_length_reason = max_length_reason
        self.label_count = label_count
        self.uncut_lengths = corpus.lengths

        windows = _cut_to_windows(corpus, max_length)
        has_targets = windows.trained_counts > 0
        self._starts = windows.starts[has_targets]
        self.lengths = windows.lengths[has_targets]
        self.trained_counts = windows.trained_counts[has_targets]
        self.sequences = windows.sequences[has_targets]
        self.source_rows = corpus.rows[self.sequences]
        self.report = self._report_on(data, windows)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Row:
        span = slice(self._starts[index], self._starts[index] + self.lengths[index])
        input_ids = self._corpus.ids[span].astype(np.int64)
        trained = self._corpus.parts[span] != CONTEXT
        trained[0] = False
        if self._corpus.image_tokens is None:
            return Row(input_ids, trained)
        images = images_in(self._data[int(self.source_rows[index])].get("messages", ()))
        return Row(input_ids, trained, self._corpus.image_tokens.inputs(input_ids, images))

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return repr(self.report)

    def warnings(self) -> list[str]:
        return self.report.warnings()

    @property
    def highest_id(self) -> int:
        return int(self._corpus.ids.max(initial=0))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the examples' ids, masks and inputs. Runs are found again by it, so it must never change.

        An ANSWER_PREFIX counts as untrained: it follows from the rest, and runs of format 1 did not train it.
        """
        digest = hashlib.sha256(self.lengths.astype("<i8").tobytes())
        ids = self._corpus.ids.astype("<i4", copy=False)
        for index, (start, end) in enumerate(zip(self._starts, self._starts + self.lengths, strict=True)):
            digest.update(ids[start:end].data)
            parts = self._corpus.parts[start + 1 : end]
            digest.update(((parts != CONTEXT) & (parts != ANSWER_PREFIX)).data)
            if self.has_images:
                digest.update(self[index].inputs_digest.encode())
        return digest.hexdigest()

    def _report_on(self, data: Data, windows: _Windows) -> Report:
        corpus = self._corpus
        has_fewer_targets = windows.trained_counts < corpus.trained_counts[windows.sequences]
        is_conversation = ~corpus.is_text[windows.sequences]
        rows_losing_targets = corpus.rows[windows.sequences[has_fewer_targets & is_conversation]]
        windowed_rows = corpus.rows[windows.per_sequence > 1]
        examples_per_row = np.bincount(self.source_rows, minlength=len(data))
        findings = corpus.findings | {
            "cut": np.intersect1d(rows_losing_targets, self.source_rows),
            "prompt_too_long": np.setdiff1d(rows_losing_targets, self.source_rows),
            "windowed": windowed_rows,
            "over_max_length": np.union1d(rows_losing_targets, windowed_rows),
            "no_trained_token": np.flatnonzero(examples_per_row == 0),
        }
        counts = TokenCounts(
            examples=len(self),
            tokens=int(self.lengths.sum()),
            trained_tokens=int(self.trained_counts.sum()),
            longest=int(self.uncut_lengths.max(initial=0)),
            max_length=self.max_length,
            max_length_reason=self.max_length_reason,
            answers=corpus.answers,
            dropped_answers=corpus.refused_answers + windows.answers_cut_off,
        )
        return Report(data.origin, data.places, findings, counts, corpus.refusal)


class _Windows(NamedTuple):
    """The parts of a corpus's sequences that fit `max_length`. The first four arrays have an entry for each window."""

    sequences: np.ndarray
    starts: np.ndarray
    """Indices into the corpus's ids."""
    lengths: np.ndarray
    trained_counts: np.ndarray
    per_sequence: np.ndarray
    """How many windows each sequence has."""
    answers_cut_off: int
    """How many answers begin beyond the end of their conversation's window."""


def _cut_to_windows(corpus: Corpus, max_length: int) -> _Windows:
    """Cut a conversation off at `max_length`, and let long plain text go on in further windows.

    Those overlap by one token, so that each token is a target once.
    """
    stride = max_length - 1
    text_targets = corpus.lengths - 1
    windows_if_text = np.maximum((text_targets + stride - 1) // stride, 1)
    per_sequence = np.where(corpus.is_text, windows_if_text, 1)
    sequences = np.repeat(np.arange(len(per_sequence)), per_sequence)
    first_windows = np.cumsum(per_sequence) - per_sequence
    offsets = (np.arange(len(sequences)) - first_windows[sequences]) * stride
    starts = corpus.starts[sequences] + offsets
    uncut_lengths = corpus.lengths[sequences]
    lengths = np.minimum(uncut_lengths - offsets, max_length)

    trained_counts = corpus.trained_counts[sequences]
    answers_cut_off = 0
    for window in np.flatnonzero(uncut_lengths > max_length):
        start = starts[window]
        sequence = sequences[window]
        trained_counts[window] = np.count_nonzero(corpus.parts[start + 1 : start + lengths[window]])
        if not corpus.is_text[sequence]:
            last_kept = start + max_length - 1
            is_in_answer = corpus.parts[last_kept : corpus.starts[sequence + 1]] == ANSWER
            begins_answer = is_in_answer[1:] & ~is_in_answer[:-1]
            answers_cut_off += int(np.count_nonzero(begins_answer))
        if corpus.image_tokens and trained_counts[window]:
            # What follows the last target teaches nothing. Without it, no image is cut in two.
            lengths[window] = np.flatnonzero(corpus.parts[start : start + lengths[window]])[-1] + 1
    return _Windows(sequences, starts, lengths, trained_counts, per_sequence, answers_cut_off)


class _SequenceText(NamedTuple):
    """A sequence before it is tokenised."""

    row: int
    is_plain_text: bool
    pieces: Pieces


class Corpus:
    """Every row's tokens, uncut and end to end. Sequence i is ``ids[starts[i]:starts[i + 1]]``.

    Attributes:
        parts: For each token, the part of the conversation that it is in, such as CONTEXT or ANSWER.
        rows: For each sequence, the index of its row in the data. `lengths`, `trained_counts` and `is_text` also have
            an entry for each sequence.
        findings: For each kind of finding in a Report, the rows that have it.
        answers: How many answers the conversations hold. `refused_answers` of them are in those that the chat template
            refused, and `refusal` is its reason for the first.
    """

    def __init__(self, data: Data, chat: ChatFormat, progress: Listener) -> None:
        self.image_tokens = chat.image_tokens
        self.refusal = ""
        self.answers = 0
        self.refused_answers = 0
        self._omissions = Omissions(chat)
        self._rows_by_finding: defaultdict[str, list[int]] = defaultdict(list)

        # Lists of Python integers would take several times the memory.
        ids = array.array("i")
        parts = bytearray()
        starts = array.array("q", [0])
        rows = array.array("q")
        trained_counts = array.array("q")
        is_text = bytearray()
        for batch in self._batches(data, chat, progress):
            encoded = chat.encoder.encode([_texts_of(sequence.pieces) for sequence in batch])
            for sequence, piece_ids in zip(batch, encoded, strict=True):
                if sequence.is_plain_text:
                    piece_ids = [[*chat.start_ids, *piece_ids[0], chat.text_end_id]]
                token_parts = _part_of_each_token(sequence.pieces, piece_ids)
                ids.extend(itertools.chain.from_iterable(piece_ids))
                parts += token_parts
                starts.append(len(ids))
                rows.append(sequence.row)
                trained_counts.append(len(token_parts) - token_parts.count(CONTEXT))
                is_text.append(sequence.is_plain_text)

        self.ids = np.asarray(ids)
        self.parts = np.frombuffer(parts, np.uint8)
        self.starts = np.asarray(starts)
        self.lengths = np.diff(self.starts)
        self.rows = np.asarray(rows)
        self.trained_counts = np.asarray(trained_counts)
        self.is_text = np.frombuffer(is_text, bool)
        template_findings = {kind: np.unique(indices) for kind, indices in self._rows_by_finding.items()}
        self.findings = content_findings(data) | template_findings

    def _batches(self, data: Data, chat: ChatFormat, progress: Listener) -> Iterator[list[_SequenceText]]:
        """All sequences, in lists of a size to encode at once."""
        batch = []
        characters = 0
        progress(Progress("Tokenising", 0, len(data)))
        for index, row in enumerate(data):
            for pieces in self._sequences_of(chat, index, row):
                batch.append(_SequenceText(index, "text" in row, pieces))
                texts = _texts_of(pieces)
                characters += sum(map(len, texts))
                if any(BREAK in text for text in texts):
                    self._rows_by_finding["control_text"].append(index)
            is_full = len(batch) >= _BATCH_SEQUENCES or characters >= _BATCH_CHARACTERS
            if is_full or index == len(data) - 1:
                yield batch
                batch = []
                characters = 0
                progress(Progress("Tokenising", index + 1, len(data)))

    def _sequences_of(self, chat: ChatFormat, index: int, row: Mapping[str, Any]) -> list[Pieces]:
        """Render a row with the chat template, and note what the template refuses or leaves out."""
        if "text" in row:
            if not row["text"].strip():
                return []
            return [[(chat.encoder.shield(row["text"]), ANSWER)]]

        messages = row["messages"]
        tools = row.get("tools")
        answers = sum(map(is_answer, messages))
        self.answers += answers
        try:
            sequences = chat.sequences(messages, tools)
        except Refused as cause:
            self._rows_by_finding["refused"].append(index)
            self.refusal = self.refusal or message_of(cause)
            self.refused_answers += answers
            return []
        if not sequences:
            return []

        findings = list(self._omissions.of(messages, tools))
        if len(sequences) > 1:
            findings.append("rewritten")
        if not chat.template.takes_tools and uses_tools(messages, tools):
            findings.append("tools_as_text")
        for finding in findings:
            self._rows_by_finding[finding].append(index)
        return sequences


def _texts_of(pieces: Pieces) -> list[str]:
    return [text for text, _ in pieces]


def _part_of_each_token(pieces: Pieces, piece_ids: list[list[int]]) -> bytes:
    """A byte for each token of a sequence. The first is CONTEXT, since nothing predicts the first token."""
    runs = [bytes([part]) * len(ids) for (_, part), ids in zip(pieces, piece_ids, strict=True)]
    return bytes([CONTEXT]) + b"".join(runs)[1:]


def _check_max_length(max_length: int | str, context: int | None) -> None:
    if max_length == "auto":
        return
    if not isinstance(max_length, numbers.Integral) or int(max_length) < 2:
        raise ToolkitError(
            setting("max_length") + f' must be "auto" or a whole number of at least 2, not {max_length!r}.'
        )
    if context and int(max_length) > context:
        raise ToolkitError(
            setting(f"max_length={max_length}")
            + f' is more than the {context:,} tokens that the model can read. Use "auto", or at most {context}.'
        )


def _resolve_max_length(max_length: int | str, context: int | None, *, longest: int) -> tuple[int, str]:
    """The number that `max_length` stands for, and the reason."""
    if max_length != "auto":
        return int(max_length), f"As you asked; the longest row has {longest:,} tokens."
    if context and longest > context:
        return context, f"The most that the model can read; the longest row has {longest:,} tokens."
    return longest, "The length of the longest row, so nothing is cut."


def _nothing_to_train_on(data: Data, report: Report, *, is_at_context: bool) -> ToolkitError:
    if report.count("prompt_too_long"):
        advice = "Shorten the prompts." if is_at_context else "Raise " + setting("max_length") + ', or use "auto".'
    elif report.count("labelled_bad") == len(data):
        advice = "Add rows with good answers."
    elif report.count("refused"):
        advice = "Change the conversations to suit the template, or choose another model."
    else:
        advice = "Check which column holds the answers."
    problem = f"There is no token to train on in the {counted(len(data), 'row')} of {data.origin.name}."
    return ToolkitError(joined(" ", [problem, *report.warnings()[:-1], advice]))


def _cached_corpus(
    data: Data, tokenizer: PreTrainedTokenizerBase, kinds: RowKinds, processors: Processors | None, progress: Listener
) -> Corpus:
    """The data's Corpus for this tokenizer, from the data's cache if it is there.

    The cache's key is equal for two loads of one tokenizer, and changes with its template or tokens.
    """
    settings = (
        tokenizer.chat_template,
        sorted(tokenizer.special_tokens_map.items()),
        kinds.reasoning,
        kinds.calls,
        kinds.wraps_tools,
        (processors, kinds.image_size) if processors else None,
    )
    key = f"{settings}{_rules_digest(tokenizer, repr(tokenizer.added_tokens_decoder))}"
    corpus = data.token_cache.pop(key, None) or Corpus(data, ChatFormat(tokenizer, kinds, processors), progress)
    oldest_first = [*data.token_cache.items(), (key, corpus)]
    data.token_cache = dict(oldest_first[-_TOKENIZERS_KEPT:])
    return corpus


@functools.lru_cache(maxsize=_TOKENIZERS_KEPT)
def _rules_digest(tokenizer: PreTrainedTokenizerBase, added_tokens: str) -> str:
    """A digest of how a tokenizer splits text.

    It is cached, because a large vocabulary is slow to write out. `added_tokens` only keys the cache.
    """
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # The part before "added_tokens" is padding and truncation, which change from call to call.
        rules = backend.to_str().partition('"added_tokens"')[2]
    else:
        rules = repr((type(tokenizer), sorted(tokenizer.get_vocab().items())))
    return hashlib.sha256(rules.encode()).hexdigest()
