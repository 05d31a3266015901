"""The checks of answers that are labels: their spellings, those with too few rows, and those that look wrong."""

from __future__ import annotations

import itertools
import statistics
import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np

from nbtoolkit.data.auditing.near_copies import components
from nbtoolkit.data.auditing.spelling import is_decisive, is_slip, key_of, neighbours, tokens_of
from nbtoolkit.events import Listener, Progress

FEWEST_ROWS = 5
_ALWAYS_ENOUGH_ROWS = 20
_FOLDS = 5
_TOKENS_READ = 300
_STEM_LETTERS = 4
_MOST_WEIGHTS = 20_000_000
# An SVM is fitted once for each label. Beyond so many, naive Bayes takes its place.
_MOST_SVM_LABELS = 200
_BLOCK_ROWS = 2000
# A suspect's other label leads by more than the given label does in this share of the rows where that wins.
_LEAD_QUANTILE = 0.1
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
    if any(map(is_decisive, rare_tokens ^ common_tokens)):
        return False
    rare, common = key_of(tokens_of(rare)), key_of(tokens_of(common))
    if len(word) > 1 and (is_slip(rare, common) or rare == f"{common}s" or common == f"{rare}s"):
        return len(word) > 3 or 10 * rare_rows <= common_rows  # "size_xxl" is not "size_xl".
    if len(rare) == len(common):  # A replaced letter often makes another word, as in "Iceland" and "Ireland".
        return len(word) > 4 and rare_rows <= max(2, common_rows / 20) < common_rows
    return len(word) > 3 and 4 * rare_rows <= common_rows


def rare_labels(counts: Counter[str]) -> dict[str, int]:
    """The labels with too few rows, the rarest first: under five, or under twenty and a tenth of the usual number."""
    if not counts:
        return {}
    enough = max(FEWEST_ROWS, min(_ALWAYS_ENOUGH_ROWS, statistics.median(counts.values()) / 10))
    return {label: count for label, count in sorted(counts.items(), key=lambda item: item[1]) if count < enough}


def likely_wrong(
    prompts: Sequence[str], labels: Sequence[str], groups: Sequence[int], progress: Listener
) -> dict[int, str] | None:
    """The rows whose label looks wrong, the likeliest first, each with the label that it looks like.

    Each row is judged by a TF-IDF classifier that was fitted on other rows. Rows of one of the `groups` are held out
    together, or a copy would vouch for its original. The result is None if the prompts' words do not tell the labels.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.naive_bayes import ComplementNB
    from sklearn.svm import LinearSVC

    names, given = np.unique(np.array(labels, object), return_inverse=True)
    if len(names) < 2:
        return None
    progress(Progress(_TASK, 0, _FOLDS))
    vectorizer = TfidfVectorizer(analyzer=_features, sublinear_tf=True, max_features=_MOST_WEIGHTS // len(names))
    features = vectorizer.fit_transform(prompts)
    folds = _folds(given, groups)
    predicted = given.copy()
    leads = np.zeros(len(given))  # By how much the best other label's score exceeds that of the given one.
    for fold in range(_FOLDS):
        is_fitted = folds != fold
        if len(np.unique(given[is_fitted])) > 1:
            classifier = LinearSVC(C=0.5, tol=0.1, dual=True, random_state=0)
            if len(names) > _MOST_SVM_LABELS:
                classifier = ComplementNB()
            with warnings.catch_warnings(action="ignore"):  # About convergence, which a ranking does not need.
                classifier.fit(features[is_fitted], given[is_fitted])
            score = getattr(classifier, "decision_function", None) or classifier.predict_joint_log_proba
            judged = np.flatnonzero(~is_fitted & np.isin(given, classifier.classes_))
            for start in range(0, len(judged), _BLOCK_ROWS):
                rows = judged[start : start + _BLOCK_ROWS]
                others, leads[rows] = _best_others(score(features[rows]), classifier.classes_.searchsorted(given[rows]))
                predicted[rows] = classifier.classes_[others]
        progress(Progress(_TASK, fold + 1, _FOLDS))

    is_right = leads < 0
    majority_share = np.bincount(given).max() / len(given)
    recalls = np.bincount(given, is_right) / np.bincount(given)
    if is_right.mean() < 0.6 * majority_share or recalls.mean() < 1 / len(names) + 0.15:
        return None
    least_lead = np.quantile(-leads[is_right], _LEAD_QUANTILE)
    suspects = np.flatnonzero(leads > least_lead)
    return {int(row): str(names[predicted[row]]) for row in suspects[np.argsort(-leads[suspects], kind="stable")]}


def _features(prompt: str) -> list[str]:
    """A prompt's tokens, their pairs and their stems. Of a long prompt, only both ends are read."""
    tokens = tokens_of(prompt)
    if len(tokens) > _TOKENS_READ:
        tokens = tokens[: _TOKENS_READ // 2] + tokens[-_TOKENS_READ // 2 :]
    stems = [f"{token[:_STEM_LETTERS]}-" for token in tokens if len(token) >= _STEM_LETTERS]
    return [*tokens, *stems, *map(" ".join, itertools.pairwise(("", *tokens, "")))]


def _folds(labels: np.ndarray, groups: Sequence[int]) -> np.ndarray:
    """For each row, its fold. Each label's groups are dealt out in turn, in a fixed random order."""
    _, first_rows, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.RandomState(0).permutation(len(first_rows)), labels[first_rows]))
    return (np.argsort(order) % _FOLDS)[group_of_row]


def _best_others(scores: np.ndarray, given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of scores, the best column but the given one, and its lead over that."""
    if scores.ndim == 1:  # Of two labels, scikit-learn scores only the second.
        scores = np.stack([-scores, scores], axis=1)
    rows = np.arange(len(scores))
    given_scores = scores[rows, given]
    scores[rows, given] = -np.inf
    return scores.argmax(axis=1), scores.max(axis=1) - given_scores
