"""`audit`: what is wrong with a data set, found before any training.

`repeats.py` compares rows, with `near_copies.py` and `spelling.py` below it. `labels.py` checks answers that are
labels. `findings.py` holds and shows the result. This file runs the checks, and words what they found.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.data.auditing.findings import Audit, AuditFinding, FoundRow
from nbtoolkit.data.auditing.labels import (
    FEWEST_ROWS,
    WEAK_AGREEMENT,
    Suspects,
    likely_wrong,
    rare_labels,
    usual_spellings,
)
from nbtoolkit.data.auditing.repeats import Repeats, record_in, texts_of
from nbtoolkit.data.chat.row_kinds import RowKinds
from nbtoolkit.data.loading import load_for_any
from nbtoolkit.data.messages import is_answer, say
from nbtoolkit.data.records import counted, rows_of, shortened
from nbtoolkit.data.report import Report
from nbtoolkit.data.rows import Data, count_overlap
from nbtoolkit.events import Listener, Progress, ignore
from nbtoolkit.installing import features

# A preview must appear at once. Beyond the first size it looks for no edits, and beyond the second it runs no check.
_MOST_BYTES_FOR_EDITS = 3_000_000
_MOST_BYTES_IN_A_PREVIEW = 30_000_000
_TRAINING_ROWS_OF_A_LEAK = 3


def audit(data: object, held_out: object = None, *, progress: Listener = ignore) -> Audit:
    """Look for duplicates, contradictions, leaks and wrong labels in the data. It changes nothing, and needs no model.

    Args:
        data: A Data, or what `load_data` takes.
        held_out: The test rows, to find those that repeat a row of `data`.
        progress: A function that receives the progress as events.

    >>> found = nbt.audit(data, held_out)
    >>> cleaned = data.without(found.to_drop("duplicates", "leaks"))
    >>> found.save("audit.csv")
    """
    train = load_for_any(data)
    test = None if held_out is None else load_for_any(held_out)
    if not len(train):
        raise ToolkitError(f"No row of {train.origin.name} is left to audit. Give data that has at least one.")
    progress(Progress("Comparing rows", 0, None))
    auditor = _Auditor(train, test, finds_edits=True)
    progress(Progress("Comparing rows", 1, 1))
    auditor.rank_labels(progress)
    for source, rows in ((data, train), (held_out, test)):
        if rows is not None and rows is not source:  # It was read here, so nobody has seen its warnings.
            auditor.notes += rows.origin.warnings()
    return auditor.result()


def with_cheap_checks(report: Report, train: Data, test: Data | None) -> Report:
    """A preview's report with the audit's findings, but for the wrong labels, which take a classifier."""
    size = train.size_in_bytes + (test.size_in_bytes if test else 0)
    report = replace(report, test_rows=None if test is None else len(test))
    if size > _MOST_BYTES_IN_A_PREVIEW:
        overlap = None if test is None else count_overlap(train, test)
        return replace(report, test_rows_in_train=overlap, not_checked="Near copies, conflicts and labels")
    if size > _MOST_BYTES_FOR_EDITS:
        report = replace(report, not_checked="Copies with small edits")
    result = _Auditor(train, test, finds_edits=size <= _MOST_BYTES_FOR_EDITS).result()
    rows = {
        "near_duplicates": np.setdiff1d(result.to_drop("duplicates"), report.findings.get("duplicates", [])),
        "conflicts": list(itertools.chain.from_iterable(result.conflicts)),
        "spellings": result.to_drop("spellings"),
        "rare_labels": result.to_drop("rare_labels"),
    }
    findings = report.findings | {kind: np.array(indices, int) for kind, indices in rows.items()}
    return replace(report, findings=findings, test_rows_in_train=None if test is None else len(result.leaks))


class _Auditor:
    """Runs the cheap checks at once, and the search for wrong labels when it is asked to."""

    def __init__(self, train: Data, test: Data | None, *, finds_edits: bool) -> None:
        self._train = train
        self._test = train[:0] if test is None else test
        # Either side may hold the other's template as plain words, as a mix of several sets does.
        templates = [train.origin.prompt_template, self._test.origin.prompt_template]
        self._rows = texts_of(train, train.usual_system, templates)
        # The test rows may have a system prompt of their own, and still ask what was trained.
        test_system = self._test.usual_system
        shared_system = train.usual_system if test_system in train.system_prompts else test_system
        self._test_rows = texts_of(self._test, shared_system, reversed(templates))

        # Rewordings repeat an answer about a document, which does not make it a label.
        passages = [source and source.passage for source in train.provenance]
        answers = {index: row.answer.strip() for index, row in enumerate(self._rows) if not passages[index]}
        labels = set(RowKinds.of({"messages": [say("assistant", answer)]} for answer in answers.values()).labels)
        self._labels = {index: answer for index, answer in answers.items() if answer in labels}
        # A model puts a record together from its fields, so one that is rare, or near another, is no fault.
        given = Counter(self._labels.values())
        records = {label: label for label in given if record_in(label)}
        self._usual = records | usual_spellings(
            Counter({label: given[label] for label in given if label not in records})
        )
        self._counts = Counter(self._usual[label] for label in self._labels.values())
        self._rare = {label: count for label, count in rare_labels(self._counts).items() if label not in records}
        self._repeats = Repeats(self._rows, self._test_rows, self._usual, finds_edits=finds_edits)
        self._suspects = Suspects({}, agreement=0)
        self._names_files = len(train.places.sources | self._test.places.sources) > 1

        self.notes = [] if test is not None else ["No test rows were given, so leaks were not looked for."]
        if not self._labels:
            self.notes.append("The rows have no labels as answers, so the checks of labels do not apply.")

    def rank_labels(self, progress: Listener) -> None:
        """Find the labels that look wrong. A label with very few rows would always look so, and is not judged."""
        if not self._labels:
            return
        if self._train.images:
            self.notes.append("Wrong labels were not looked for in rows with images, since that check reads only text.")
        in_text = {index: label for index, label in self._labels.items() if not self._rows[index].images}
        if not in_text:
            return
        if not features.installed("scikit-learn"):
            self.notes.append("To look for wrong labels too, run `pip install scikit-learn`.")
            return
        counts = Counter(self._usual[label] for label in in_text.values())
        rows = [index for index, label in in_text.items() if counts[self._usual[label]] >= FEWEST_ROWS]
        groups = list(self._repeats.prompts)
        for first, *copies in self._repeats.duplicates:
            for index in copies:
                groups[index] = groups[first]
        ranked = likely_wrong(
            [self._rows[index].prompt for index in rows],
            [self._usual[self._labels[index]] for index in rows],
            [groups[index] for index in rows],
            progress,
        )
        if ranked is None:
            self.notes.append(
                "Wrong labels could not be looked for: there are too few rows, or their words do not tell the labels."
            )
            return
        if ranked.agreement < WEAK_AGREEMENT:
            self.notes.append(
                f"Wrong labels may have been missed: a simple classifier agrees with only {ranked.agreement:.0%} of "
                "the labels, so it was believed only where it is sure."
            )
        self._suspects = ranked._replace(looks_like={rows[row]: label for row, label in ranked.looks_like.items()})

    def result(self) -> Audit:
        spellings = defaultdict(list)
        for label, usual in self._usual.items():
            spellings[usual].append(label)
        empty_answers = self._empty_answers()
        findings = [
            self._duplicates(),
            self._leaks(),
            self._conflicts(),
            self._spellings(),
            self._rare_labels(),
            self._wrong_labels(),
            empty_answers,
        ]
        against = f", against {counted(len(self._test), 'test row')}" if self._test else ""
        return Audit(
            title=f"Audit of {rows_of(len(self._train), self._train.origin.name)}{against}",
            duplicates=self._repeats.duplicates,
            conflicts=self._repeats.conflicts,
            leaks=list(self._repeats.leaks),
            spellings=[labels for labels in spellings.values() if len(labels) > 1],
            rare_labels=self._rare,
            suspects=list(self._suspects.looks_like),
            empty_answers=empty_answers.drop,
            findings=[finding for finding in findings if finding.groups],
            notes=self.notes,
        )

    # The findings

    def _duplicates(self) -> AuditFinding:
        groups = [sorted(group, key=self._is_misspelt) for group in self._repeats.duplicates]
        drop = [index for group in groups for index in group[1:]]
        return self._finding(
            "duplicates",
            f"{counted(len(drop), 'duplicate')} of another row",
            "They are the same but for case, spacing or a small edit, so training sees them more than once.",
            [[self._row(first), *(self._row(index, "copy") for index in copies)] for first, *copies in groups],
            drop,
            "Drop the copies ({}), and keep one of each",
        )

    def _leaks(self) -> AuditFinding:
        groups = []
        for index, trained in self._repeats.leaks.items():
            texts = self._test_rows[index]
            test_row = FoundRow(index, self._test.places[index], texts.shown_prompt, texts.answer, "test row", True)
            groups.append([test_row, *(self._row(row, "training row") for row in trained[:_TRAINING_ROWS_OF_A_LEAK])])
        return self._finding(
            "leaks",
            f"{counted(len(groups), 'test row')} also in the training rows",
            "The model will have seen them, so its score on them is too high.",
            groups,
            itertools.chain.from_iterable(self._repeats.leaks.values()),
            "Drop the training rows that are in the test ({})",
        )

    def _conflicts(self) -> AuditFinding:
        drop = []
        for group in self._repeats.conflicts:
            answers = [self._repeats.answers.get(index) for index in group]
            (commonest, most), (_, next_most), *_ = Counter(answers).most_common()
            # Of two labels one is wrong, and of a pair and its reverse too. Two texts may both be good.
            keeps_one = most > next_most or not (self._labels or any(self._rows[index].rejected for index in group))
            drop += [
                index for index, answer in zip(group, answers, strict=True) if not keeps_one or answer != commonest
            ]
        return self._finding(
            "conflicts",
            f"{counted(len(self._repeats.conflicts), 'prompt')} with different answers",
            "The model cannot learn both. Unless each answer is good, correct or drop the wrong one.",
            [list(map(self._row, group)) for group in self._repeats.conflicts],
            drop,
            "Drop the rows whose answer is not their prompt's usual one ({})",
        )

    def _spellings(self) -> AuditFinding:
        groups = self._by_label(index for index in self._labels if self._is_misspelt(index))
        return self._finding(
            "spellings",
            f"{counted(len(groups), 'label')} spelt in more than one way",
            "Each spelling is trained as a label of its own. Correct these in the file.",
            [[self._row(index, f"usually {usual}") for index in rows] for usual, rows in groups.items()],
            itertools.chain.from_iterable(groups.values()),
            "Drop the rows with an unusual spelling ({})",
        )

    def _rare_labels(self) -> AuditFinding:
        groups = self._by_label(index for index, label in self._labels.items() if self._usual[label] in self._rare)
        return self._finding(
            "rare_labels",
            f"{counted(len(groups), 'label')} with too few rows",
            "The model will seldom give them. Add rows, or merge each into another label.",
            [
                [self._row(index, f"only {counted(n, 'row')}") for index in groups[label]]
                for label, n in self._rare.items()
            ],
            itertools.chain.from_iterable(groups.values()),
            "Drop the rows of these labels ({})",
        )

    def _wrong_labels(self) -> AuditFinding:
        looks_like, agreement = self._suspects
        return self._finding(
            "suspects",
            f"{counted(len(looks_like), 'label')} that may be wrong",
            "Similar rows have another label. The likeliest come first. Read them before you drop any: the simple "
            f"classifier that judged them agrees with {agreement:.0%} of all labels, and some rows are only hard.",
            [[self._row(index, f"looks like {label}")] for index, label in looks_like.items()],
            looks_like,
            "Drop the rows whose label may be wrong ({})",
        )

    def _empty_answers(self) -> AuditFinding:
        blank = [index for index, row in enumerate(self._rows) if not (row.answer.strip() or row.rejected)]
        if len(blank) == len(self._rows):  # Plain text, and prompts for GRPO, need no answers.
            blank = []
        conversations = {index: self._train[index].get("messages") for index in blank}
        drop = [index for index, messages in conversations.items() if messages and not any(map(is_answer, messages))]
        return self._finding(
            "empty_answers",
            f"{counted(len(drop), 'row')} without an answer",
            "The model has nothing to imitate there. Fill the answers in, or drop the rows.",
            [[self._row(index)] for index in drop],
            drop,
            "Drop the rows without an answer ({})",
        )

    def _finding(
        self, kind: str, title: str, advice: str, groups: list[list[FoundRow]], drop: Iterable[int], drop_label: str
    ) -> AuditFinding:
        indices = sorted(set(drop))
        label = drop_label.format(counted(len(indices), "row"))
        return AuditFinding(kind, title, advice, groups, indices, label, self._names_files)

    def _row(self, index: int, note: str = "") -> FoundRow:
        texts = self._rows[index]
        if texts.rejected and not note:
            note = f"rejected: {shortened(' '.join(texts.rejected.split()))}"
        return FoundRow(index, self._train.places[index], texts.shown_prompt, texts.answer, note)

    def _is_misspelt(self, index: int) -> bool:
        return index in self._labels and self._usual[self._labels[index]] != self._labels[index]

    def _by_label(self, indices: Iterable[int]) -> dict[str, list[int]]:
        groups = defaultdict(list)
        for index in indices:
            groups[self._usual[self._labels[index]]].append(index)
        return groups
