"""The report on a data set: everything that is left out, cut or suspect, counted before any weights load."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from nbtoolkit.common import markup
from nbtoolkit.common.files import JsonValue
from nbtoolkit.common.messages import setting
from nbtoolkit.data.chat.row_kinds import RowDict
from nbtoolkit.data.messages import has_content, is_answer
from nbtoolkit.data.places import ROWS_NAMED, Places
from nbtoolkit.data.records import IN_MEMORY, counted, rows_of
from nbtoolkit.data.rows import Data, Origin, find_duplicates, printable, scrolling

Findings = dict[str, np.ndarray]
"""For each kind of finding, the indices of the rows that have it."""

# The kinds of findings that need no tokenizer.
_CONTENT_KINDS = ("empty_answers", "empty_prompts", "labelled_bad", "duplicates")
# Those that the audit adds to a preview.
_AUDIT_KINDS = ("near_duplicates", "conflicts", "spellings", "rare_labels")
# What a warning says after its rows.
_ADVICE = {"labelled_bad": " If the label means something else, " + setting('ignore=["label"]', verb="pass") + "."}
_ROWS_IN_JSON = 5
_ROWS_LISTED = 1000


@dataclass(frozen=True)
class TokenCounts:
    """The size of the tokenised data."""

    examples: int
    """What training sees: a row gives none, one or several."""
    tokens: int
    trained_tokens: int
    longest: int
    """The tokens of the longest sequence, before it is cut."""
    max_length: int
    max_length_reason: str
    answers: int
    dropped_answers: int
    """The answers that lie wholly beyond `max_length`, or in a conversation that the template refuses."""


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """The findings on a data set, as warnings, as a table or as JSON."""

    origin: Origin
    places: Places
    findings: Findings
    tokens: TokenCounts | None = None
    """None if the report holds only what needs no tokenizer."""
    refusal: str = ""
    """The chat template's reason for the first conversation that it refused."""
    test_rows: int | None = None
    test_rows_in_train: int | None = None
    already_shown: Origin | None = None
    """An origin whose warnings the user saw when the rows were loaded. The displays do not spell them out again."""
    not_checked: str = ""
    """What a preview has not looked for, so as to appear quickly."""

    @classmethod
    def of(cls, data: Data) -> Report:
        """The report that needs no tokenizer."""
        return cls(data.origin, data.places, content_findings(data))

    @property
    def rows(self) -> int:
        return len(self.places)

    def count(self, kind: str) -> int:
        """How many rows have this kind of finding."""
        return len(self.findings.get(kind, ()))

    def warnings(self) -> list[str]:
        """One warning for each thing that the user must hear. Each keeps the settings that it mentions.

        Rows are named by their lines, or by their index in the data if they come from no file.
        """
        warnings = self.origin.warnings()
        for kind, description in self._descriptions().items():
            if self.count(kind):
                rows = self.places.some_rows(self.findings[kind])
                warnings.append(description + f": {rows}." + _ADVICE.get(kind, ""))
        if self.tokens and self.tokens.dropped_answers:
            cause = "for lying beyond " + setting("max_length") + " or in a refused row"
            share = f"{counted(self.tokens.dropped_answers, 'answer')} of {self.tokens.answers:,}"
            warnings.append("Not trained on at all, " + cause + f": {share}.")
        if self.count("no_trained_token"):
            share = f"{counted(self.count('no_trained_token'), 'row')} of {self.rows:,}"
            warnings.append(f"Left out in all, for having no trained token: {share}.")
        if self.test_rows_in_train:
            share = f"{counted(self.test_rows_in_train, 'row')} of {self.test_rows:,}"
            warnings.append(f"Test rows that are also in the training data make the score too high: {share}.")
        return warnings

    def to_dict(self) -> dict[str, JsonValue]:
        """The report as JSON: a count for each kind of finding, and the first rows that have it."""
        kinds = [*self._descriptions(), "over_max_length", "no_trained_token"] if self.tokens else [*_CONTENT_KINDS]
        kinds = [kind for kind in kinds if kind not in _AUDIT_KINDS]
        kinds += [kind for kind in _AUDIT_KINDS if kind in self.findings]
        report: dict[str, JsonValue] = {
            "source": self.origin.name,
            "layout": self.origin.layout,
            "rows": self.rows,
            "skipped": list(self.origin.skipped),
            "unused_fields": list(self.origin.unused),
        }
        report |= {kind: self.count(kind) for kind in kinds}
        if self.tokens:
            report |= vars(self.tokens)
        if self.test_rows is not None:
            report["test_rows"] = self.test_rows
            report["test_rows_in_train"] = self.test_rows_in_train
        report["first_rows"] = {
            kind: self.findings[kind][:_ROWS_IN_JSON].tolist() for kind in kinds if self.count(kind)
        }
        report["warnings"] = self.warnings()
        return report

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self.to_html()

    def to_text(self, worded: Callable[[str], str] = str) -> str:
        """The table and the warnings. `worded` names the settings in a message, as a front end does."""
        lines = [self._title(), markup.text_table(self._table(worded))]
        lines += [f"Warning: {worded(warning)}" for warning in self._new_warnings(self.already_shown)]
        if reminder := self._reminder():
            lines.append(f"{reminder}: see the data's own display.")
        return printable("\n".join(lines))

    def to_html(self, worded: Callable[[str], str] = str) -> markup.Html:
        """The same as HTML, in which every row that a warning counts can be looked up."""
        reading = self.already_shown or self.origin
        notices = reading.notices(worded)
        if reminder := self._reminder():
            notices = [markup.folded(reminder, *notices)]
        notices += [markup.notice("warning", worded(warning)) for warning in self._new_warnings(reading)]
        lists = [
            markup.tag("p", worded(description), ": ", self.places.pointed_to(self.findings[kind][:_ROWS_LISTED]))
            for kind, description in self._descriptions().items()
            if self.count(kind) > ROWS_NAMED
        ]
        if lists:
            is_cut = any(self.count(kind) > _ROWS_LISTED for kind in self._descriptions())
            which = f"the first {_ROWS_LISTED:,}" if is_cut else "all"
            notices.append(markup.folded(f"Show {which} rows of these warnings", scrolling(*lists)))
        if not notices:
            notices = [markup.notice("ok", "Nothing is left out, cut or repeated.")]
        return markup.card(self._title(), markup.table(self._table(worded)), *notices)

    def _title(self) -> str:
        name = self.origin.name
        return f"Report on {rows_of(self.rows, name) if name in IN_MEMORY else name}"

    def _new_warnings(self, shown: Origin | None) -> list[str]:
        old = shown.warnings() if shown else []
        return [warning for warning in self.warnings() if warning not in old]

    def _reminder(self) -> str:
        """A few words in place of the warnings that were shown before."""
        shown = self.already_shown
        if not (shown and shown.warnings()):
            return ""
        skipped = f", with {counted(len(shown.skipped), 'broken record')} skipped" if shown.skipped else ""
        return f"Reading the rows gave {counted(len(shown.warnings()), 'warning')}{skipped}"

    def _descriptions(self) -> dict[str, str]:
        """For each kind of finding that has a warning of its own, the words before its rows, in the order shown."""
        max_length = setting(f"max_length={self.tokens.max_length if self.tokens else 0:,}")
        return {
            "empty_answers": "An empty or missing answer is not trained on",
            "empty_prompts": "An answer has no prompt before it",
            "labelled_bad": "An answer that is labelled false is a bad one, and is left out",
            "duplicates": "Duplicates of an earlier row are kept, and so count more than once",
            "near_duplicates": "The same as an earlier row but for case, spacing or a small edit, and kept",
            "conflicts": "The same prompt has different answers",
            "spellings": "A label is spelt otherwise than in most rows, and so counts as another label",
            "rare_labels": "A label has too few rows to be learnt well",
            "cut": "Over " + max_length + " and cut there, without teaching the answer to end",
            "prompt_too_long": "Over " + max_length + " before the answer starts, and left out",
            "windowed": "Plain text over " + max_length + " is trained in several parts",
            "refused": f"Left out because the model's chat template refuses the conversation ({self.refusal})",
            "rewritten": "The chat template rewrites earlier answers, so those are trained as examples of their own",
            "tools_as_text": "The chat template has no form for tools, so calls and results are written as plain text",
            "dropped_text": "The chat template leaves out the text of a message, such as that beside a tool call",
            "dropped_calls": "The chat template leaves out a tool call, such as the second of an answer",
            "dropped_tools": "The chat template leaves out the list of tools, so the model never sees it",
            "dropped_reasoning": "The chat template leaves out an answer's reasoning",
            "control_text": "Text that spells one of the model's control tokens stays ordinary text",
        }

    def _table(self, worded: Callable[[str], str]) -> list[tuple[str, str]]:
        near = f" exact, {self.count('near_duplicates'):,} near" if self.count("near_duplicates") else ""
        lines = [
            ("Rows", f"{self.rows:,}, with {self.origin.layout}"),
            ("Empty or missing answer", f"{self.count('empty_answers'):,}"),
            ("Duplicates", f"{self.count('duplicates'):,}{near}"),
        ]
        if self.not_checked:
            lines.append(("Left to the audit", f"{self.not_checked}, because the data is large"))
        if self.origin.harmless:
            lines.append(("Not trained on", self.origin.harmless))
        if self.test_rows is not None:
            lines.append(("Test rows also in train", f"{self.test_rows_in_train:,} of {self.test_rows:,}"))
        counts = self.tokens
        if counts:
            examples = counted(counts.examples, "example")
            lines += [
                (setting("max_length"), f"{counts.max_length:,}. " + counts.max_length_reason),
                ("Over " + setting("max_length"), f"{self.count('over_max_length'):,}"),
                ("Answers left out", f"{counts.dropped_answers:,} of {counts.answers:,}"),
                ("No trained token", f"{self.count('no_trained_token'):,}"),
                ("Trained tokens", f"{counts.trained_tokens:,} of {counts.tokens:,}, in {examples}"),
            ]
        # A widget puts a control's label in quotes, which a heading does not need.
        return [(worded(name).replace('"', ""), worded(value)) for name, value in lines]


def content_findings(data: Data) -> Findings:
    """The findings that need no tokenizer."""
    rows_by_kind = defaultdict(list)
    for index, row in enumerate(data):
        for kind in _findings_of_row(row):
            rows_by_kind[kind].append(index)
    findings = {kind: np.array(rows) for kind, rows in rows_by_kind.items()}
    findings["duplicates"] = find_duplicates(data)
    return findings


def _findings_of_row(row: RowDict) -> Iterator[str]:
    if row.get("label") is False:
        yield "labelled_bad"
    if "text" in row:  # Plain text counts as an answer that needs no prompt.
        if not row["text"].strip():
            yield "empty_answers"
        return
    turns = [message for message in row["messages"] if message["role"] != "system"]
    answers = [message for message in turns if message["role"] == "assistant"]
    ends_with_answer = bool(turns) and turns[-1]["role"] == "assistant"
    if not (ends_with_answer and all(map(has_content, answers))):
        yield "empty_answers"
    if any(map(is_answer, answers)):
        begins_with_prompt = turns[0]["role"] != "assistant" and has_content(turns[0])
        if not begins_with_prompt:
            yield "empty_prompts"
