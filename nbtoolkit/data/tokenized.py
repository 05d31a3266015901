"""`tokenize`: the examples that training sees, fitted to `max_length`."""

from __future__ import annotations

import functools
import hashlib
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nbtoolkit.data.corpus import Corpus, corpus_of
from nbtoolkit.data.records import counted
from nbtoolkit.data.report import Report, TokenCounts
from nbtoolkit.data.rows import Data
from nbtoolkit.errors import ToolkitError
from nbtoolkit.events import Listener, ignore


class Row(NamedTuple):
    """``trained[j]`` says that token j is a target. The first token never is."""

    input_ids: np.ndarray
    trained: np.ndarray


class Tokenized:
    """The examples with something to train on, in file order. Example i comes from ``data[source_rows[i]]``."""

    def __init__(self, data: Data, corpus: Corpus, max_length: int, max_length_reason: str) -> None:
        self._corpus = corpus
        self.max_length = max_length
        self.max_length_reason = max_length_reason
        self.uncut_lengths = full = np.diff(corpus.starts)

        # Long plain text goes on in further windows. They overlap by one token, so that each token is a target once.
        stride = max_length - 1
        windows = np.where(corpus.is_text, np.maximum(-(-(full - 1) // stride), 1), 1)
        sequence = np.repeat(np.arange(len(full)), windows)
        offset = (np.arange(len(sequence)) - (np.cumsum(windows) - windows)[sequence]) * stride
        starts = corpus.starts[sequence] + offset
        lengths = np.minimum(full[sequence] - offset, max_length)
        counts = corpus.trained_counts[sequence]
        for i in np.flatnonzero(full[sequence] > max_length):
            counts[i] = np.count_nonzero(corpus.trained[starts[i] + 1 : starts[i] + lengths[i]])

        kept = counts > 0
        rows = corpus.rows[sequence]
        self._starts, self.lengths, self.trained_counts = starts[kept], lengths[kept], counts[kept]
        self.source_rows = rows[kept]
        loses = (counts < corpus.trained_counts[sequence]) & ~corpus.is_text[sequence]
        findings = corpus.findings | {
            "cut": np.intersect1d(rows[loses], self.source_rows),
            "prompt_too_long": np.setdiff1d(rows[loses], self.source_rows),
            "windowed": corpus.rows[windows > 1],
            "over_max_length": np.union1d(rows[loses], corpus.rows[windows > 1]),
            "no_trained_token": np.flatnonzero(np.bincount(self.source_rows, minlength=len(data)) == 0),
        }
        totals = int(self.lengths.sum()), int(self.trained_counts.sum()), int(full.max(initial=0))
        tokens = TokenCounts(len(self), *totals, max_length, max_length_reason)
        self.report = Report(data.origin, len(data), findings, tokens, corpus.refusal)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Row:
        span = slice(self._starts[index], self._starts[index] + self.lengths[index])
        trained = self._corpus.trained[span].copy()
        trained[0] = False
        return Row(self._corpus.ids[span].astype(np.int64), trained)

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the ids and masks, and of nothing else."""
        digest = hashlib.sha256(self.lengths.astype("<i8").tobytes())
        ids = self._corpus.ids.astype("<i4", copy=False)
        for start, end in zip(self._starts, self._starts + self.lengths, strict=True):
            digest.update(ids[start:end].data)
            digest.update(self._corpus.trained[start + 1 : end].data)
        return digest.hexdigest()

    def __repr__(self) -> str:
        return repr(self.report)


def tokenize(
    data: Data, tokenizer: Any, *, max_length: int | str, context: int | None, progress: Listener = ignore
) -> Tokenized:
    """Tokenise and mask `data` for a model that reads `context` tokens. Only the first call for a tokenizer is slow."""
    if max_length != "auto":
        if not isinstance(max_length, numbers.Integral) or int(max_length) < 2:
            raise ToolkitError(f'max_length must be "auto" or a whole number of at least 2, not {max_length!r}.')
        if context and int(max_length) > context:
            raise ToolkitError(
                f"max_length={max_length} is more than the {context:,} tokens that the model can read. "
                f'Use "auto", or at most {context}.'
            )
    corpus = corpus_of(data, tokenizer, progress)
    longest = int(np.diff(corpus.starts).max(initial=2))
    if max_length != "auto":
        limit, reason = int(max_length), f"As you asked; the longest row has {longest:,} tokens."
    elif context and longest > context:
        limit, reason = context, f"The most that the model can read; the longest row has {longest:,} tokens."
    else:
        limit, reason = longest, "The length of the longest row, so nothing is cut."
    tokenized = Tokenized(data, corpus, limit, reason)
    if not len(tokenized):
        report = tokenized.report
        advice = "Check which column holds the answers."
        if report.count("prompt_too_long"):
            advice = "Shorten the prompts." if limit == context else 'Raise max_length, or use "auto".'
        elif report.count("refused"):
            advice = "Change the conversations to suit the template, or choose another model."
        found = f"There is no token to train on in the {counted(len(data), 'row')} of {data.origin.name}."
        raise ToolkitError(" ".join([found, *report.warnings()[:-1], advice]))
    return tokenized
