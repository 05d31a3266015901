"""Every row's tokens at full length. This is the costly step, so it is done once for a `Data` and a tokenizer."""

from __future__ import annotations

import array
import functools
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtoolkit.data.chat_format import ChatFormat
from nbtoolkit.data.encoder import BREAK
from nbtoolkit.data.report import Findings, content_findings, is_answer
from nbtoolkit.data.rows import Data, find_duplicates
from nbtoolkit.data.template import Refused, uses_tools
from nbtoolkit.events import Listener, Progress

_TOKENIZERS_KEPT = 2
_BATCH_SEQUENCES = 500
_BATCH_CHARACTERS = 1_000_000

Pieces = list[tuple[str, bool]]


@dataclass(frozen=True)
class Corpus:
    """Sequence i is ``ids[starts[i]:starts[i + 1]]`` and comes from row ``rows[i]`` of the data."""

    ids: np.ndarray
    trained: np.ndarray
    starts: np.ndarray
    rows: np.ndarray
    is_text: np.ndarray
    trained_counts: np.ndarray
    findings: Findings
    refusal: str


def corpus_of(data: Data, tokenizer: Any, progress: Listener) -> Corpus:
    key = _identity(tokenizer)
    corpus = data._tokens.pop(key, None) or _Builder(tokenizer).build(data, progress)
    data._tokens = dict([*data._tokens.items(), (key, corpus)][-_TOKENIZERS_KEPT:])
    return corpus


def _identity(tokenizer: Any) -> str:
    """Equal for two loads of one tokenizer, and different after a change of its template or tokens."""
    settings = (tokenizer.chat_template, sorted(tokenizer.special_tokens_map.items()))
    return f"{settings}{_rules_digest(tokenizer, repr(tokenizer.added_tokens_decoder))}"


@functools.lru_cache(maxsize=_TOKENIZERS_KEPT)
def _rules_digest(tokenizer: Any, added_tokens: str) -> str:
    """Kept, because writing out a large vocabulary takes longer than a panel may need to plan again."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # What comes before the added tokens is the padding and truncation of the latest call.
        rules = backend.to_str().partition('"added_tokens"')[2]
    else:
        rules = repr((type(tokenizer), sorted(tokenizer.get_vocab().items())))
    return hashlib.sha256(rules.encode()).hexdigest()


class _Builder:
    def __init__(self, tokenizer: Any) -> None:
        self._format = ChatFormat(tokenizer)
        self._ids, self._trained = array.array("i"), bytearray()
        self._starts, self._rows, self._counts = array.array("q", [0]), array.array("q"), array.array("q")
        self._is_text = bytearray()
        self._found: defaultdict[str, array.array[int]] = defaultdict(lambda: array.array("q"))
        self._refusal = ""

    def build(self, data: Data, progress: Listener) -> Corpus:
        batch: list[tuple[int, bool, Pieces]] = []
        size = 0
        progress(Progress("Tokenising", 0, len(data)))
        for index, row in enumerate(data):
            for pieces in self._sequences(index, row):
                batch.append((index, "text" in row, pieces))
                size += sum([len(text) for text, _ in pieces])
            if len(batch) >= _BATCH_SEQUENCES or size >= _BATCH_CHARACTERS or index == len(data) - 1:
                self._add(batch)
                batch, size = [], 0
                progress(Progress("Tokenising", index + 1, len(data)))
        findings = {kind: np.asarray(rows) for kind, rows in self._found.items()}
        findings["duplicates"] = find_duplicates(data)
        return Corpus(
            np.asarray(self._ids),
            np.frombuffer(self._trained, bool),
            np.asarray(self._starts),
            np.asarray(self._rows),
            np.frombuffer(self._is_text, bool),
            np.asarray(self._counts),
            findings,
            self._refusal,
        )

    def _sequences(self, index: int, row: dict[str, Any]) -> Iterator[Pieces]:
        kinds = content_findings(row)
        sequences: list[Pieces] = []
        if "messages" in row:
            try:
                sequences = self._conversation(row, kinds)
            except Refused as cause:
                kinds.append("refused")
                self._refusal = self._refusal or str(cause)
        elif row["text"].strip():
            sequences = [[(self._format.encoder.shield(row["text"]), True)]]
        if any(BREAK in text for pieces in sequences for text, _ in pieces):
            kinds.append("control_text")
        for kind in kinds:
            self._found[kind].append(index)
        return iter(sequences)

    def _conversation(self, row: dict[str, Any], kinds: list[str]) -> list[Pieces]:
        messages, tools = self._format.prepare(row["messages"], row.get("tools"))
        answers = {turn for turn, message in enumerate(messages) if turn > 0 and is_answer(message)}
        if not answers:
            return []
        sequences = [
            [(piece.text, piece.turn in answers) for piece in pieces]
            for pieces in self._format.masker.sequences(messages[: max(answers) + 1], tools)
            if any(piece.turn in answers for piece in pieces)
        ]
        if len(sequences) > 1:
            kinds.append("rewritten")
        if not self._format.template.takes_tools and uses_tools(row["messages"], row.get("tools")):
            kinds.append("tools_as_text")
        return sequences

    def _add(self, batch: list[tuple[int, bool, Pieces]]) -> None:
        encoded = self._format.encoder.encode([[text for text, _ in pieces] for _, _, pieces in batch])
        for (index, is_text, pieces), parts in zip(batch, encoded, strict=True):
            if is_text:
                parts = [[*self._format.start_ids, *parts[0], self._format.stop_ids[-1]]]
            flags = b"".join([bytes([flag]) * len(ids) for (_, flag), ids in zip(pieces, parts, strict=True)])
            self._ids.extend(itertools.chain.from_iterable(parts))
            self._trained += b"\0" + flags[1:]  # Nothing predicts the first token.
            self._starts.append(len(self._ids))
            self._rows.append(index)
            self._counts.append(flags.count(1, 1))
            self._is_text.append(is_text)
