"""The step "Check the data": the audit's findings, each with a box that drops its rows."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import ipywidgets
import traitlets

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.data import Data
from nbtoolkit.data.records import counted
from nbtoolkit.widgets.base import Panel, labelled, set_visible
from nbtoolkit.widgets.downloads import Download
from nbtoolkit.widgets.wording import for_widgets
from nbtoolkit.widgets.workbench.data_choice import HOLD_OUT_FILE
from nbtoolkit.widgets.workbench.data_step import DataStep
from nbtoolkit.widgets.workbench.step import ATTENTION, DONE, TO_DO, StepStatus, WorkbenchStep

if TYPE_CHECKING:
    from nbtoolkit.data.auditing.findings import Audit

_CHECK = "Check the data"
_BRING_BACK = "Bring the dropped rows back"
_PURPOSE = "This looks for duplicates, contradictions, empty answers and wrong labels. Your file is never changed."


class AuditStep(WorkbenchStep):
    """Audits all rows of the file, and a test file against them. Rows are dropped before any are held out."""

    title = "Check the data"

    def __init__(self, data: DataStep) -> None:
        super().__init__()
        self._data = data
        self.add_button(_CHECK, self._check, style="primary")
        self.add_button(_BRING_BACK, self._bring_back)
        self.lay_out(ipywidgets.HTML(markup.muted(_PURPOSE)))

    def status(self) -> StepStatus:
        held_out = self._data.held_out
        if dropped := held_out.choice.dropped.indices:
            return StepStatus(DONE, f"Dropped {len(dropped):,} of {counted(len(self._data.picker.value), 'row')}")
        if self.result is not None:
            titles = [finding.title for finding in self.result.audit.findings]
            return StepStatus(ATTENTION, "; ".join(titles)) if titles else StepStatus(DONE, "Nothing was found")
        if held_out.dropped.indices and held_out.split:
            return StepStatus(TO_DO, "The data has changed since rows were dropped, so all rows are used")
        return StepStatus(TO_DO, "Optional: look for duplicates and wrong labels")

    def inputs(self) -> object:
        return self._data.picker.source, self._data.picker.value, self._test_file_rows()

    def draw(self) -> None:
        dropped = self._data.held_out.choice.dropped.indices
        self.buttons[_CHECK].button_style = "primary" if self.result is None else ""
        set_visible(self.buttons[_BRING_BACK], bool(dropped))
        if self.result is not None and self.result.dropped != set(dropped):
            self.result.show_dropped(set(dropped))  # Another run's data has been restored.

    def _test_file_rows(self) -> Data | None:
        held_out = self._data.held_out
        return held_out.split.test if held_out.split and held_out.kind.value == HOLD_OUT_FILE else None

    def _check(self) -> None:
        from nbtoolkit.data.auditing import audit

        self._data.require_split()
        data = self._data.picker.value
        test = self._test_file_rows()
        # Without a test file, the rows to hold out are among those that are compared, so no leak is missed.
        found = audit(data, data[:0] if test is None else test, progress=self.progress)
        self.set_result(FindingsPanel(found, data, self._data.held_out.drop))

    def _bring_back(self) -> None:
        self._data.held_out.drop(())


class FindingsPanel(Panel):
    """An audit's findings with a checkbox under each. `drop` gets the indices to leave out, at each change."""

    def __init__(self, audit: Audit, data: Data, drop: Callable[[set[int]], None]) -> None:
        super().__init__()
        self.audit = audit
        self.dropped: set[int] = set()
        self._data = data
        self._drop = drop
        self._is_writing = False
        self.boxes: dict[str, ipywidgets.Checkbox] = {}
        self.kept_lines = labelled(ipywidgets.Text, "But keep lines", continuous_update=False)
        self.kept_lines.placeholder = "Optional: lines that are right after all, such as 7, 12"
        self.kept_lines.observe(self.guarded(self._on_edit), "value")

        parts = []
        for finding in audit.findings:
            parts.append(ipywidgets.HTML(finding.html()))
            if finding.drop:
                layout = {"width": "auto", "margin": "0 0 14px 0"}
                box = ipywidgets.Checkbox(description=finding.drop_label, indent=False, layout=layout)
                box.observe(self.guarded(self._on_edit), "value")
                self.boxes[finding.kind] = box
                parts.append(box)
        if not parts:
            parts.append(ipywidgets.HTML(markup.notice("ok", "Nothing was found.")))
        set_visible(self.kept_lines, bool(self.boxes))
        notes = [markup.notice("info", for_widgets(note)) for note in audit.notes]
        links = [Download("the findings", audit.save, "audit.csv")] if audit.findings else []
        self.children = (*parts, self.kept_lines, self.problem, ipywidgets.HTML("".join(notes)), *links)

    def summary(self) -> str:
        return self.audit.to_text(for_widgets)

    def show_dropped(self, dropped: set[int]) -> None:
        """Set the controls to rows that are dropped already."""
        self.dropped = dropped
        self._is_writing = True
        kept: set[int] = set()
        for kind, box in self.boxes.items():
            rows = set(self.audit.to_drop(kind))
            box.value = 2 * len(rows & dropped) > len(rows)
            kept |= rows - dropped if box.value else set()
        self.kept_lines.value = ", ".join(str(self._data.places[index].number) for index in sorted(kept))
        self._is_writing = False

    def _on_edit(self, change: traitlets.Bunch) -> None:
        if self._is_writing:
            return
        before = self.dropped
        try:
            self.dropped = self._ticked_rows()
            self._drop(self.dropped)
        except ToolkitError:
            self.show_dropped(before)
            raise

    def _ticked_rows(self) -> set[int]:
        entry = self.kept_lines.value
        if not re.fullmatch(r"[\d\s,;]*", entry):
            raise ToolkitError(
                f'"But keep lines" takes numbers with commas between them, such as 7, 12, not {entry!r}.'
            )
        kept = set(map(int, re.findall(r"\d+", entry)))
        kinds = [kind for kind, box in self.boxes.items() if box.value]
        ticked = self.audit.to_drop(*kinds) if kinds else []
        return {index for index in ticked if self._data.places[index].number not in kept}
