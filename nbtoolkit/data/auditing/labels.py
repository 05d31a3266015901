"""The checks of answers that are labels: their spellings, those with too few rows, and those that look wrong."""

from __future__ import annotations

import functools
import itertools
import statistics
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nbtoolkit.data.auditing.spelling import is_decisive, is_slip, key_of, neighbours, tokens_of
from nbtoolkit.data.splitting import components
from nbtoolkit.events import Listener, Progress

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

FEWEST_ROWS = 5
_ALWAYS_ENOUGH_ROWS = 20

_FOLDS = 5
_FEW_ROWS = 2000
_FOLDS_FOR_FEW_ROWS = 10
_TOKENS_READ = 300
# Runs of letters help with short prompts, of so many characters on average. Longer ones have words enough.
_LONGEST_SPELT_OUT = 300
_MOST_WEIGHTS = 10_000_000
# An SVM's time goes with the labels times a row's features. Beyond this, naive Bayes takes its place.
_MOST_SVM_WORK_A_ROW = 25_000
_BLOCK_ROWS = 2000
_LEAST_GAIN_OVER_CHANCE = 0.15
_SHARE_OF_USUAL_LEAD = 0.6
# A classifier that agrees with fewer labels than the first share is believed only where it reaches the second.
WEAK_AGREEMENT = 2 / 3
_TRUSTED_AGREEMENT = 0.9
_TASK = "Looking for wrong labels"


def usual_spellings(counts: Counter[str]) -> dict[str, str]:
    """For each label, the commonest of those that differ from it only in case, spacing, punctuation or a typo."""
    labels = [label for label, _ in counts.most_common()]
    keys = [key_of(tokens_of(label)) for label in labels]
    first_with_key: dict[str, int] = {}
    links = [(first_with_key.setdefault(key, index), index) for index, key in enumerate(keys)]
    rows: Counter[str] = Counter()
    for label, key in zip(labels, keys, strict=True):
        rows[key] += counts[label]

    typos = set()
    for rare, common in sorted(neighbours(rows, rows), key=lambda pair: -rows[pair[1]]):
        first, second = first_with_key[rare], first_with_key[common]
        is_rarer = (rows[rare], second) < (rows[common], first)
        if is_rarer and rare not in typos and _is_misspelt(labels[first], labels[second], rows[rare], rows[common]):
            typos.add(rare)
            links.append((first, second))
    return {label: labels[root] for label, root in zip(labels, components(len(labels), links), strict=True)}


def _is_misspelt(rare: str, common: str, rare_rows: int, common_rows: int) -> bool:
    """Whether a label that is one edit from a more common one is meant as that. "class_b" is not "class_a"."""
    rare_tokens, common_tokens = set(tokens_of(rare)), set(tokens_of(common))
    word = "".join(sorted(common_tokens - rare_tokens))
    rare_word = "".join(sorted(rare_tokens - common_tokens))
    if any(map(is_decisive, rare_tokens ^ common_tokens)):
        return False
    rare, common = key_of(tokens_of(rare)), key_of(tokens_of(common))
    if len(word) > 1 and (is_slip(rare, common) or rare == f"{common}s" or common == f"{rare}s"):
        return len(word) > 3 or 10 * rare_rows <= common_rows  # "size_xxl" is not "size_xl".
    # A replaced letter often makes another word, as in "Iceland" and "Ireland". So does one in front, as in "atypical".
    if len(rare) == len(common) or rare_word[1:] == word or word[1:] == rare_word:
        return len(word) > 4 and rare_rows <= max(2, common_rows / 20) < common_rows
    return len(word) > 3 and 4 * rare_rows <= common_rows


def rare_labels(counts: Counter[str]) -> dict[str, int]:
    """The labels with too few rows, the rarest first: under five, or under twenty and a tenth of the usual number."""
    if not counts:
        return {}
    enough = max(FEWEST_ROWS, min(_ALWAYS_ENOUGH_ROWS, statistics.median(counts.values()) / 10))
    return {label: count for label, count in sorted(counts.items(), key=lambda item: item[1]) if count < enough}


class Suspects(NamedTuple):
    looks_like: dict[int, str]
    """The rows whose label looks wrong, the likeliest first, each with the label that it looks like."""
    agreement: float
    """The share of all rows for which the classifier gives the row's own label."""


def likely_wrong(
    prompts: Sequence[str], labels: Sequence[str], groups: Sequence[int], progress: Listener
) -> Suspects | None:
    """Judge each row's label by a TF-IDF classifier that was fitted on other rows. None if that learns too little.

    Rows of one of the `groups` are held out together, or a copy would vouch for its original.
    """
    names, given = np.unique(np.array(labels, object), return_inverse=True)
    if len(names) < 2:
        return None
    fold_count = _FOLDS_FOR_FEW_ROWS if len(given) <= _FEW_ROWS else _FOLDS
    progress(Progress(_TASK, 0, fold_count))
    features = _tfidf(prompts, most_features=_MOST_WEIGHTS // len(names))
    folds = _folds(given, groups, fold_count)
    best_others = given.copy()
    own_scores = np.zeros(len(given))
    leads = np.zeros(len(given))  # By how much the best other label's score exceeds that of the row's own.
    margins = np.zeros(len(given))  # By how much the best score exceeds the next.
    for fold in range(fold_count):
        for rows, scores, classes in _held_out_scores(features, given, folds == fold):
            own = np.arange(len(rows)), classes.searchsorted(given[rows])
            margins[rows] = np.ptp(np.partition(scores, -2)[:, -2:], axis=1)
            own_scores[rows] = scores[own]
            scores[own] = -np.inf
            best_others[rows] = classes[scores.argmax(axis=1)]
            leads[rows] = scores.max(axis=1) - own_scores[rows]
        progress(Progress(_TASK, fold + 1, fold_count))

    agrees = leads < 0
    mean_recall = np.mean(np.bincount(given, agrees) / np.bincount(given))
    if mean_recall < 1 / len(names) + _LEAST_GAIN_OVER_CHANCE:
        return None
    suspects = np.flatnonzero(leads > _least_lead(leads, margins))
    ranked = suspects[np.argsort((own_scores - leads)[suspects], kind="stable")]
    return Suspects({int(row): str(names[best_others[row]]) for row in ranked}, float(agrees.mean()))


def _least_lead(leads: np.ndarray, margins: np.ndarray) -> float:
    """The lead of another label that makes a row a suspect. The more the classifier disagrees, the surer it must be."""
    agrees = leads < 0
    least = _SHARE_OF_USUAL_LEAD * np.quantile(-leads[agrees], min(1, 2 * (1 - agrees.mean())))
    if agrees.mean() >= WEAK_AGREEMENT:
        return float(least)
    surest_first = np.argsort(-margins, kind="stable")
    agreement_so_far = agrees[surest_first].cumsum() / np.arange(1, len(agrees) + 1)
    trusted = margins[surest_first][agreement_so_far >= _TRUSTED_AGREEMENT]
    return float(max(least, trusted.min(initial=np.inf)))


def _tfidf(prompts: Sequence[str], most_features: int) -> csr_matrix:
    """The prompts' features, without those that all of them have, as the words of a template."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.preprocessing import normalize

    spells_out = statistics.fmean(map(len, prompts)) <= _LONGEST_SPELT_OUT
    analyzer = functools.partial(_features, spells_out=spells_out)
    features = TfidfVectorizer(analyzer=analyzer, sublinear_tf=True, max_features=most_features).fit_transform(prompts)
    tells_apart = features.getnnz(axis=0) < len(prompts)
    return normalize(features[:, tells_apart]) if tells_apart.any() else features


def _features(prompt: str, spells_out: bool) -> list[str]:
    """A prompt's tokens and their pairs, and perhaps their runs of letters. Of a long one, only both ends are read."""
    tokens = tokens_of(prompt)
    if len(tokens) > _TOKENS_READ:
        tokens = tokens[: _TOKENS_READ // 2] + tokens[-_TOKENS_READ // 2 :]
    features = [*tokens, *map(" ".join, itertools.pairwise(("", *tokens, "")))]
    for word in (f"<{token}>" for token in tokens if spells_out and len(token) > 2):
        features += [word[at : at + length] for length in (3, 4) for at in range(len(word) - length + 1)]
    return features


def _folds(labels: np.ndarray, groups: Sequence[int], count: int) -> np.ndarray:
    """For each row, its fold. Each label's groups are dealt out in turn, in a fixed random order."""
    _, first_rows, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.RandomState(0).permutation(len(first_rows)), labels[first_rows]))
    return (np.argsort(order) % count)[group_of_row]


def _held_out_scores(
    features: csr_matrix, labels: np.ndarray, is_held_out: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Fit on the other rows. Give blocks of held-out rows, their scores around 0, and the labels of the columns."""
    from sklearn.naive_bayes import ComplementNB
    from sklearn.svm import LinearSVC

    classes = np.unique(labels[~is_held_out])
    if len(classes) < 2:
        return
    uses_svm = len(classes) * features.nnz / len(labels) <= _MOST_SVM_WORK_A_ROW
    classifier = LinearSVC(C=0.3, tol=0.1, dual=True, random_state=0) if uses_svm else ComplementNB()
    with warnings.catch_warnings(action="ignore"):  # About convergence, which a ranking does not need.
        classifier.fit(features[~is_held_out], labels[~is_held_out])
    score = classifier.decision_function if uses_svm else classifier.predict_joint_log_proba
    judged = np.flatnonzero(is_held_out & np.isin(labels, classes))
    for start in range(0, len(judged), _BLOCK_ROWS):
        rows = judged[start : start + _BLOCK_ROWS]
        scores = score(features[rows])
        if scores.ndim == 1:  # Of two labels, an SVM scores only the second.
            scores = np.stack([-scores, scores], axis=1)
        yield rows, scores - scores.mean(axis=1, keepdims=True), classes
