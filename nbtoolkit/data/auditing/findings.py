"""`Audit` and its `AuditFinding`s: what the audit found, as indices, as text, as HTML and as a file."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError, not_one_of, switch
from nbtoolkit.common.files import JsonObject, PathLike, staged_output, user_path
from nbtoolkit.data.places import Place
from nbtoolkit.data.records import counted, shortened
from nbtoolkit.data.row_files import write_rows
from nbtoolkit.data.rows import printable, scrolling

KINDS = ("duplicates", "leaks", "conflicts", "spellings", "rare_labels", "suspects", "empty_answers")

_COLUMNS = ("finding", "group", "data", "index", "file", "line", "prompt", "answer", "note")
_HEADER = ("Where", "Prompt", "Answer", "")
_ROWS_IN_TEXT = 10
_ROWS_IN_HTML = 200
_PLACE_STYLE = "display:inline-block;min-width:6em"
_PROMPT_STYLE = "overflow-wrap:anywhere;min-width:14em"


class FoundRow(NamedTuple):
    """One row of a finding."""

    position: int
    """Its index in the data, or in the held-out data."""
    place: Place
    prompt: str
    answer: str
    note: str = ""
    is_held_out: bool = False


@dataclass(frozen=True, repr=False)
class AuditFinding:
    """All that was found of one kind."""

    kind: str
    """One of `KINDS`."""
    title: str
    advice: str
    groups: list[list[FoundRow]]
    """The rows that belong together, such as a row and its copies."""
    drop: list[int]
    """The indices of the rows without which the finding is gone. They are always those of the training data."""
    drop_label: str
    """Says which rows those are, as in "Drop 12 later copies"."""
    names_files: bool
    """Whether the rows come from several files, so that a line's number alone would not do."""

    def __repr__(self) -> str:
        groups, more = self._table(_ROWS_IN_TEXT, width=60)
        table = markup.text_table(
            (("    " if at else "  ") + where, *cells) for group in groups for at, (where, *cells) in enumerate(group)
        )
        return printable("\n".join(filter(None, [f"{self.title}. {self.advice}", table, more])))

    def html(self, most_rows: int | None = _ROWS_IN_HTML) -> markup.Html:
        """The title and the advice, above a table of the first `most_rows` rows."""
        groups, more = self._table(most_rows, width=200)
        lines = []
        for group in groups:
            for at, (where, prompt, *others) in enumerate(group):
                place = markup.tag("span", f"↳ {where}" if at else markup.tag("b", where), style=_PLACE_STYLE)
                lines.append((place, markup.tag("div", prompt, style=_PROMPT_STYLE), *others))
        notice = markup.notice("warning", markup.tag("b", self.title), ". ", self.advice)
        table = markup.table(lines, _HEADER)
        return markup.tag(
            "div", notice, scrolling(table) if most_rows else table, markup.muted(more), style="margin:10px 0"
        )

    _repr_html_ = html

    def _table(self, most_rows: int | None, width: int) -> tuple[list[list[tuple[str, ...]]], str]:
        """The cells of the first groups' rows, and a sentence on those that are not shown."""
        total = sum(map(len, self.groups))
        room = most_rows or total
        shown = []
        for group in self.groups:
            if room < min(2, len(group)):
                break
            # One large group must not hide all the others.
            rows = group[: min(room, most_rows // 2)] if most_rows else group
            shown.append([self._cells(row, width) for row in rows])
            room -= len(rows)
        left = total - sum(map(len, shown))
        return shown, f"And {counted(left, 'more row')}. A saved audit lists them all." if left else ""

    def _cells(self, row: FoundRow, width: int) -> tuple[str, ...]:
        where = str(row.place) if self.names_files else row.place.short
        return where, _excerpt(row.prompt, width), _excerpt(row.answer, width // 2), row.note


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` found. Indices count from 0 in the data that was audited, and the displays give the file's lines."""

    title: str
    duplicates: list[list[int]]
    """Groups of rows with the same prompt and answer, up to case, spacing and small edits."""
    conflicts: list[list[int]]
    """Groups of rows with the same prompt and different answers."""
    leaks: list[int]
    """The indices in `held_out` of the rows that repeat a training row."""
    spellings: list[list[str]]
    """Groups of labels that differ only in spelling, the commonest first."""
    rare_labels: dict[str, int]
    """Each label that has too few rows, with their number."""
    suspects: list[int]
    """The rows whose label looks wrong, the likeliest first."""
    empty_answers: list[int]
    """The rows without an answer, if other rows have one."""
    findings: list[AuditFinding]
    """The same with the rows' places and texts, for each kind of which there is any."""
    notes: list[str]
    """What was not checked, and why."""

    def to_drop(self, *kinds: str) -> list[int]:
        """The indices for `data.without` that remove these kinds of findings, by default "duplicates" and "leaks".

        The first of each group of duplicates stays. For leaks they are the training rows, so the test stays whole.
        """
        for kind in kinds:
            if kind not in KINDS:
                raise not_one_of("kind of finding", kind, KINDS)
        wanted = kinds or ("duplicates", "leaks")
        return sorted({index for finding in self.findings if finding.kind in wanted for index in finding.drop})

    def to_dict(self) -> JsonObject:
        """The audit as JSON. Its "rows" are those of a saved table."""
        return {kind: getattr(self, kind) for kind in KINDS} | {"notes": self.notes, "rows": list(self._records())}

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write every row of every finding to a .csv, .jsonl, .json or .html file, and return its path.

        Without `overwrite`, only a file that nbtoolkit wrote and nobody has changed since is replaced.
        """
        target = checked_audit_path(path)
        suffix = target.suffix.lower()
        if suffix in (".csv", ".jsonl"):
            records = list(self._records())
            columns = {name: [record[name] for record in records] for name in _COLUMNS}
            return write_rows(target, columns, overwrite=overwrite)
        if suffix == ".json":
            text = json.dumps(self.to_dict(), ensure_ascii=False, indent=1)
        else:
            body = markup.tag("body", self.to_html(str, most_rows=None), style="font-family:sans-serif")
            text = f'<!doctype html><meta charset="utf-8">{markup.tag("title", "Audit")}{body}'
        with staged_output(target, overwrite=switch("overwrite", overwrite)) as scratch:
            scratch.write_text(text + "\n", encoding="utf-8", errors="replace")
        return target

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [self.to_text(), self._how_to_drop()]))

    def _repr_html_(self) -> str:
        return markup.tag("div", self.to_html(), markup.muted(self._how_to_drop()))

    def to_text(self, worded: Callable[[str], str] = str) -> str:
        """The first rows of each finding. `worded` names the settings in a note, as a front end does."""
        findings = list(map(repr, self.findings)) or ["Nothing was found."]
        return printable("\n\n".join(filter(None, [self.title, *findings, "\n".join(map(worded, self.notes))])))

    def to_html(self, worded: Callable[[str], str] = str, most_rows: int | None = _ROWS_IN_HTML) -> markup.Html:
        """The same as a card, with up to `most_rows` rows of each finding."""
        findings = [finding.html(most_rows) for finding in self.findings] or [markup.notice("ok", "Nothing was found.")]
        return markup.card(self.title, *findings, *(markup.notice("info", worded(note)) for note in self.notes))

    def _how_to_drop(self) -> str:
        if not self.findings:
            return ""
        return f'Nothing was changed. To drop rows, use data.without(audit.to_drop("{self.findings[0].kind}")).'

    def _records(self) -> Iterator[JsonObject]:
        for finding in self.findings:
            for number, group in enumerate(finding.groups, 1):
                for row in group:
                    data = "held_out" if row.is_held_out else "data"
                    where = row.position, row.place.source, row.place.number
                    cells = finding.kind, number, data, *where, row.prompt, row.answer, row.note
                    yield dict(zip(_COLUMNS, cells, strict=True))


def checked_audit_path(path: PathLike) -> Path:
    """The path of a saved audit. Raises unless its name says which format to write."""
    target = user_path(path, "a file for the audit")
    if target.suffix.lower() not in (".csv", ".jsonl", ".json", ".html"):
        raise ToolkitError(f"An audit is saved to a file that ends in .csv, .jsonl, .json or .html, not {target}.")
    return target


def _excerpt(text: str, width: int) -> str:
    """A text on one line. A long one loses its middle, since prompts often begin alike."""
    line = " ".join(text.split())
    return line if len(line) <= width else shortened(line, width=width // 2) + line[-(width // 2) :]
