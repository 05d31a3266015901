"""Finding the texts that are copies of one another but for small edits, in a time that grows about linearly.

A few candidates are found for each text, and each such pair is then compared token by token. How much may differ
depends on the words that are a text's own: those of a template, which many texts share, do not count. So two short
questions stay different, however long the instruction before them is.
"""

from __future__ import annotations

import difflib
import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nbtoolkit.data.auditing.spelling import FILLERS, Tokens, corrections, is_decisive, is_one_edit, is_slip, key_of
from nbtoolkit.data.chat.row_kinds import word_count

# An edit's cost is the number of own words that a text needs, for the edit to be a small one.
_LIKELY_TYPO_COST = 3
_TYPO_COST = 5
_WORD_COST = 10  # For each word that is added or dropped. Replacing one is both.
_DECISIVE_COST = 40
_WORDS_AROUND_A_SLIP = 4
_LONG_WORD = 6  # A shorter word is often one edit from another, as "Iran" is from "Iraq".
_POLITE_PHRASE = re.compile(
    r"\b((hi|hello|hey) (there|team|all)|good (morning|afternoon|evening)|你 好|please (help( me)?|advise)"
    r"|(many )?(thank you|thanks)( a lot| so much| very much| in advance)?)\b"
)

# A run of so many tokens that so many texts have is part of a template.
_TEMPLATE_TOKENS = 6
_TEMPLATE_TEXTS = 5

# Candidates share some of their rarest phrases. These limits keep the work for each text constant.
_PHRASE_TOKENS = 3
_PHRASES_KEPT = 16
_MOST_TEXTS_WITH_PHRASE = 100
_CANDIDATES = 5
_BLOCK_TEXTS = 2000
_MOST_TOKENS_COMPARED = 2000
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)


class NearCopy(NamedTuple):
    """Two texts, by their indices, that differ by small edits."""

    first: int
    second: int
    means_the_same: bool
    """Whether only typos and polite words differ. Otherwise a word does, which may be what the text is about."""


def near_copies(texts: Sequence[Tokens]) -> list[NearCopy]:
    """The pairs that link each text to its near copies. No two of `texts` may have the same key."""
    if len(texts) < 2:
        return []
    comparer = _Comparer(texts)
    pairs = dict.fromkeys(itertools.chain(comparer.equal_when_corrected(), _sharing_rare_phrases(texts)))
    return list(filter(None, itertools.starmap(comparer.compare, pairs)))


class _Comparer:
    """Compares texts in the light of all the others, which show what is a typo and what is a template."""

    def __init__(self, texts: Sequence[Tokens]) -> None:
        self._texts = texts
        self._texts_with = Counter(token for tokens in texts for token in dict.fromkeys(tokens))
        self._corrections = corrections(self._texts_with)
        self._is_own = _own_tokens(texts)
        words_in = functools.cache(word_count)
        self._words = [sum(map(words_in, tokens)) for tokens in texts]
        self._own_words = [sum(map(words_in, self._own(index))) for index in range(len(texts))]

    def _own(self, index: int) -> Iterator[str]:
        return itertools.compress(self._texts[index], self._is_own[index].tolist())

    def equal_when_corrected(self) -> Iterator[tuple[int, int]]:
        """Candidates that need no rare phrase, which a text that was filled into a template may lack."""
        by_key = defaultdict(list)
        for index, tokens in enumerate(self._texts):
            corrected = (self._corrections.get(token, token) for token in tokens)
            by_key[key_of(token for token in corrected if token not in FILLERS)].append(index)
        for indices in by_key.values():
            cleanest = min(indices, key=lambda index: sum(token in self._corrections for token in self._texts[index]))
            yield from ((min(cleanest, index), max(cleanest, index)) for index in indices if index != cleanest)

    def compare(self, first: int, second: int) -> NearCopy | None:
        words = min(self._words[first], self._words[second])
        own_words = min(self._own_words[first], self._own_words[second])
        most_edits = 2 + words // _TYPO_COST
        old, new = self._texts[first], self._texts[second]
        if len(set(old).symmetric_difference(new) - FILLERS) > 2 * most_edits:  # Rules out most pairs quickly.
            return None

        # In "Translate this word: work", the template makes "word" common. That does not make "work" a typo.
        in_both = set(old) & set(new) & {*self._own(first), *self._own(second)} if own_words < _TYPO_COST else set()
        cost = 0.0
        has_typos = False
        for count, (removed, added) in enumerate(_edits(old, new), 1):
            if key_of(removed) == key_of(added) or (words >= 2 and _are_fillers(removed, added)):
                continue
            has_typos = True
            cost += self._cost(removed, added, own_words, in_both)
            if cost > own_words or count > most_edits or words < 3:
                return None
        # In a text of very few words, what looks like a typo may be the whole question.
        return NearCopy(first, second, means_the_same=not cost and (words >= _TYPO_COST or not has_typos))

    def _cost(self, removed: Tokens, added: Tokens, own_words: float, in_both: set[str]) -> float:
        """The cost of replacing a run of tokens by another. It is 0 for what is surely a typo of no word `in_both`."""
        removed, added = (tuple(token for token in run if token not in FILLERS) or run for run in (removed, added))
        if len(removed) == len(added) > 1 and not _is_unspaced(removed + added):
            changed = (((old,), (new,)) for old, new in zip(removed, added, strict=True) if old != new)
            return sum(self._cost(old, new, own_words, in_both) for old, new in changed)

        old, new = key_of(removed), key_of(added)
        meant = self._corrections.get(old, old)
        may_be_typo = (meant in (old, new) or own_words >= _TYPO_COST) and meant not in in_both
        if may_be_typo and meant == self._corrections.get(new, new):
            return 0
        decisive = sum(map(is_decisive, removed + added))
        if _is_unspaced(removed + added) and not decisive:
            if sorted(old) == sorted(new) and len(old) == 2:
                return _TYPO_COST
            return _WORD_COST * word_count(old + new)
        if is_slip(old, new) and own_words >= _WORDS_AROUND_A_SLIP and (old + new).isalpha():
            return 0
        if decisive:
            return _DECISIVE_COST * decisive + _WORD_COST * (len(removed + added) - decisive)
        if old and new and is_one_edit(old, new):
            rarer, commoner = sorted(self._texts_with[word] for word in (old, new))
            is_long = len(old) >= _LONG_WORD
            if rarer <= 1 and (commoner > 1 or is_long) and in_both.isdisjoint((old, new)):
                return _LIKELY_TYPO_COST
            return _TYPO_COST if is_long or len(old) != len(new) else _WORD_COST
        return _WORD_COST * len(removed + added)


def _are_fillers(removed: Tokens, added: Tokens) -> bool:
    """Whether only polite words come or go."""
    return FILLERS.issuperset(_POLITE_PHRASE.sub("", " ".join(removed + added)).split())


def _is_unspaced(tokens: Tokens) -> bool:
    """Whether these are characters of a script without spaces, each of which is less than a word."""
    return all(len(token) == 1 and word_count(token) < 1 for token in tokens)


def _edits(old: Tokens, new: Tokens) -> Iterator[tuple[Tokens, Tokens]]:
    """Each run of tokens of `old` that `new` lacks, with the run that it has there."""
    start = _shared_start(old, new)
    old, new = old[start:], new[start:]
    end = _shared_start(old[::-1], new[::-1])
    old, new = old[: len(old) - end], new[: len(new) - end]
    if len(old) == len(new) <= 2:  # Two swapped characters are one edit.
        yield old, new
        return
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=len(new) > _MOST_TOKENS_COMPARED)
    for operation, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if operation != "equal":
            yield old[old_start:old_end], new[new_start:new_end]


def _shared_start(old: Tokens, new: Tokens) -> int:
    return next(
        (at for at, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), min(len(old), len(new))
    )


# Phrases


class _Phrases(NamedTuple):
    """Every run of some tokens in all texts, in order. The texts are padded, so that each token is in equally many."""

    texts: np.ndarray
    """For each run, the index of its text."""
    ids: np.ndarray
    """For each run, a number that equal runs share."""
    text_counts: np.ndarray
    """For each id, the number of texts that have it."""
    distinct: np.ndarray
    """The positions of the runs that are the first of their id in their text."""


def _phrases(texts: Sequence[Tokens], length: int) -> _Phrases:
    numbers: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    padding = ("",) * (length - 1)
    padded = itertools.chain(padding, *(tokens + padding for tokens in texts))
    tokens = np.fromiter(map(numbers.__getitem__, padded), np.uint64)
    hashes = np.zeros(len(tokens) - length + 1, np.uint64)
    for offset in range(length):
        hashes = (hashes + tokens[offset : offset + len(hashes)]) * _HASH_FACTOR
        hashes ^= hashes >> np.uint64(29)
    owners = np.repeat(np.arange(len(texts)), [len(text) + length - 1 for text in texts])
    _, ids = np.unique(hashes, return_inverse=True)
    _, distinct = np.unique(ids * len(texts) + owners, return_index=True)
    return _Phrases(owners, ids, np.bincount(ids[distinct]), distinct)


def _own_tokens(texts: Sequence[Tokens]) -> list[np.ndarray]:
    """For each text, which of its tokens are not part of a template."""
    phrases = _phrases(texts, _TEMPLATE_TOKENS)
    padding = _TEMPLATE_TOKENS - 1
    lengths = np.array(list(map(len, texts)))
    # A run ends at the token or the padding of its own position.
    positions = np.arange(len(phrases.ids)) - np.searchsorted(phrases.texts, phrases.texts)
    is_token = positions < lengths[phrases.texts]
    is_shared = phrases.text_counts[phrases.ids] >= min(_TEMPLATE_TEXTS, max(len(texts), 3))
    is_shared &= is_token & (positions >= padding)
    is_in_template = np.convolve(is_shared, np.ones(_TEMPLATE_TOKENS, bool))[padding:]
    return np.split(~is_in_template[is_token], lengths.cumsum()[:-1])


def _sharing_rare_phrases(texts: Sequence[Tokens]) -> Iterator[tuple[int, int]]:
    """Each text with the few that share the most of its rarest phrases."""
    phrases = _phrases(texts, _PHRASE_TOKENS)
    owners, ids = phrases.texts[phrases.distinct], phrases.ids[phrases.distinct]  # Sorted by id.
    counts = phrases.text_counts[ids]
    useful = np.flatnonzero((counts > 1) & (counts <= _MOST_TEXTS_WITH_PHRASE))
    rarest = useful[_least_of_each(owners[useful], counts[useful], _PHRASES_KEPT)]  # Sorted by text.
    for block in np.split(rarest, np.searchsorted(owners[rarest], range(_BLOCK_TEXTS, len(texts), _BLOCK_TEXTS))):
        # Each of these phrases once for each text that has it.
        sizes = counts[block]
        offsets = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
        others = owners[np.repeat(np.searchsorted(ids, ids[block]), sizes) + offsets]
        pairs, shared = np.unique(np.repeat(owners[block], sizes) * len(texts) + others, return_counts=True)
        best = pairs[_least_of_each(pairs // len(texts), -shared, _CANDIDATES + 1)]  # One is the text itself.
        for pair in best.tolist():
            first, second = sorted(divmod(pair, len(texts)))
            if first != second:
                yield first, second


def _least_of_each(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """The positions of the `count` least values in each group."""
    order = np.lexsort((values, groups))
    ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return order[ranks < count]
