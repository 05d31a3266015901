"""The base class of the Workbench's steps: a heading with a status line, and a body that the heading opens."""

from __future__ import annotations

import datetime
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import ipywidgets

from nbtoolkit.common import kernel, markup
from nbtoolkit.data.records import shortened
from nbtoolkit.events import Note
from nbtoolkit.widgets.base import (
    Panel,
    as_html,
    close_all,
    fitted_button,
    hidden_line,
    is_visible,
    set_visible,
    wrapping_row,
)
from nbtoolkit.widgets.dashboard import ProgressLog

TO_DO = "To do"
DONE = "Done"
RUNNING = "Running"
ATTENTION = "Needs attention"

_SYMBOLS_AND_COLOURS = {
    TO_DO: ("○", markup.GREY),
    DONE: ("✓", markup.GREEN),
    RUNNING: ("●", markup.BLUE),
    ATTENTION: ("▲", markup.AMBER),
}
_USUAL_SUMMARY = 220
_LONGEST_SUMMARY = 300
_DOUBLE_CLICK = datetime.timedelta(seconds=0.5)

STEP_STYLES = f"""<style>
.nbt-step {{ border-top: {markup.RULE} }}
.nbt-step .widget-button.nbt-heading {{ text-align: left; background: none; box-shadow: none; padding: 0 4px; margin: 0;
  font-weight: 600; font-variant-numeric: tabular-nums; outline-offset: -2px }}
.nbt-step .widget-button.nbt-heading:hover {{ background: {markup.SHADE} }}
.nbt-step .widget-button.nbt-heading:focus:not(:focus-visible) {{ outline: none }}
.nbt-step .nbt-heading i {{ width: 12px; opacity: .6 }}
</style>"""


class StepStatus(NamedTuple):
    """What the line beside a step's heading says."""

    kind: str
    """TO_DO, DONE, RUNNING or ATTENTION."""
    summary: str


class WorkbenchStep(Panel):
    """One step of the Workbench, such as Data or Train.

    A subclass derives its `status` from the controls, and names the `inputs` of its buttons. When those change, the
    result, the notes and the error of its last click are taken away, so that nothing stale stays on show.
    """

    title = ""

    def __init__(self) -> None:
        super().__init__()
        self.on_change: Callable[[], None] = lambda: None
        """Called after each click."""
        self.add_class("nbt-step")
        self._css_class = f"nbt-step-{id(self)}"
        self.add_class(self._css_class)
        self.heading = ipywidgets.Button(layout={"width": "210px", "height": "42px", "flex": "none"})
        self.heading.add_class("nbt-heading")
        self.status_line = ipywidgets.HTML(layout={"flex": "1 1 0", "min_width": "0", "margin": "0 0 0 6px"})
        self.body = ipywidgets.VBox(layout={"display": "none", "padding": "4px 0 14px 22px"})
        self._scroller = hidden_line()
        self.buttons: dict[str, ipywidgets.Button] = {}
        self.progress = ProgressLog()
        self._button_row = wrapping_row([], margin="4px 0")
        self._result_box = ipywidgets.VBox()
        self._is_working = False
        self._last_inputs = object()
        self._last_click: tuple[ipywidgets.Button, datetime.datetime] | None = None
        self.children = (ipywidgets.HBox([self.heading, self.status_line]), self.body, self._scroller)

    # What a subclass defines

    def status(self) -> StepStatus:
        """How the step stands."""
        raise NotImplementedError

    def inputs(self) -> object:
        """A value that changes whenever the outcome of the last click no longer holds."""
        return None

    def draw(self) -> None:
        """Bring the body up to date."""

    def has_outcome(self) -> bool:
        """Whether there is something to see, for which a saved notebook shows the body unfolded."""
        return self.result is not None

    def forget_outcome(self) -> None:
        """Take away what the last click left."""
        self.report("")
        self.progress.clear_notes()
        self.set_result(None)

    # What a subclass calls

    def add_button(self, label: str, action: Callable[[], object], *, style: str = "") -> None:
        button = fitted_button(label, button_style=style)
        button.on_click(functools.partial(self._on_click, action))
        self.buttons[label] = button
        self._button_row.children += (button,)

    def take_button(self, label: str) -> ipywidgets.Button:
        """Take a button out of the step's row of buttons, to show it elsewhere."""
        button = self.buttons[label]
        self._button_row.children = tuple(child for child in self._button_row.children if child is not button)
        return button

    def lay_out(self, *controls: ipywidgets.Widget, below: tuple[ipywidgets.Widget, ...] = ()) -> None:
        """Fill the body: `controls` go above the buttons, and `below` between the notes and the result."""
        self.body.children = (*controls, self._button_row, self.problem, self.progress, *below, self._result_box)

    @property
    def result(self) -> ipywidgets.Widget | None:
        """The widget that the last click made."""
        return self._result_box.children[0] if self._result_box.children else None

    def set_result(self, widget: ipywidgets.Widget | None) -> None:
        """Show a widget at the end of the body, and close the one that was there."""
        earlier = self.result
        self._result_box.children = () if widget is None else (widget,)
        if earlier is not None:
            close_all(earlier)

    # What the Workbench calls

    @property
    def is_open(self) -> bool:
        return is_visible(self.body)

    def set_open(self, is_open: bool) -> None:
        set_visible(self.body, is_open)
        self.heading.icon = "caret-down" if is_open else "caret-right"

    def set_number(self, number: int) -> None:
        self.heading.description = f"{number:\N{FIGURE SPACE}>2}. {self.title}"

    def scroll_into_view(self) -> None:
        """Have the browser bring the heading to the top of the window, unless it is in the upper half already."""
        script = (
            f"setTimeout(() => document.querySelectorAll('.{self._css_class}').forEach(step => {{"
            "const top = step.getBoundingClientRect().top;"
            "if (top < 150 || top > innerHeight / 2) step.scrollIntoView({block: 'start'}); }), 100)"
        )
        # An image that fails to load is how a core widget runs a script. It is removed, so that it runs only once.
        self._scroller.value = f'<img alt="" src="data:," onerror="{script}">'
        self._scroller.value = ""

    def refresh(self) -> None:
        """Bring the whole step up to date after a change anywhere in the Workbench."""
        if not self._is_working:
            inputs = self.inputs()
            if inputs != self._last_inputs:
                self._last_inputs = inputs
                self.forget_outcome()
        self.draw()
        self.draw_status()

    def draw_status(self, change: object = None) -> None:
        kind, summary = self._shown_status()
        symbol, colour = _SYMBOLS_AND_COLOURS[kind]
        mark = markup.tag("span", symbol, style=f"color:{colour};font-weight:700;flex:0 0 1.4em")
        words = [markup.tag("b", kind, style="font-weight:600"), " · ", markup.prose(_first_sentences(summary))]
        # The height has room for two lines, so that a change of status seldom moves the button under the pointer.
        style = "display:flex;align-items:center;min-height:42px;line-height:1.35;overflow-wrap:anywhere"
        self.status_line.value = markup.tag("div", mark, markup.tag("div", *words, style="padding:3px 0"), style=style)
        self.status_line.tooltip = summary

    def static_html(self) -> markup.Html:
        kind, summary = self._shown_status()
        title = markup.tag("b", self.heading.description.strip())
        heading = markup.tag("summary", title, f" · {kind} · {summary}", style="cursor:pointer;display:list-item")
        body = markup.tag("div", *map(as_html, self.body.children), style="padding:4px 0 10px 16px")
        opening_tag = "<details open>" if self.is_open or self.has_outcome() else "<details>"
        return markup.Html(f"{opening_tag}{heading}{body}</details>")

    def summary(self) -> str:
        kind, summary = self._shown_status()
        return f"{self.heading.description.strip()} · {kind} · {summary}"

    def _shown_status(self) -> StepStatus:
        """The step's own status, unless a click is under way or has failed."""
        status = self.status()
        if status.kind == RUNNING:
            return status
        if self._is_working:
            return StepStatus(RUNNING, "Working…")
        if self.error:
            return StepStatus(ATTENTION, self.error)
        return status

    def _on_click(self, action: Callable[[], object], button: ipywidgets.Button) -> None:
        # A click may have waited for the kernel while the one before it took its button away.
        if self._is_double_click(button) or button.disabled or not is_visible(button):
            return
        self.guarded(self._run_action)(action, button)
        self.on_change()

    def _is_double_click(self, button: ipywidgets.Button) -> bool:
        """Whether this click came right after another on the same button, by the browser's clock."""
        header = kernel.shell().kernel.get_parent().get("header", {}) if kernel.in_notebook() else {}
        if header.get("msg_type") != "comm_msg" or not isinstance(header.get("date"), datetime.datetime):
            return False
        last = self._last_click
        self._last_click = (button, header["date"])
        return last is not None and last[0] is button and abs(header["date"] - last[1]) < _DOUBLE_CLICK

    def _run_action(self, action: Callable[[], object], button: ipywidgets.Button) -> None:
        self._is_working = True
        button.disabled = True
        self.progress.begin()
        self.draw_status()
        try:
            action()
        except KeyboardInterrupt:
            self.progress(Note(f'Stopped. Click "{button.description}" to start again.'))
        finally:
            self._is_working = False
            button.disabled = False
            self.progress.remove_bar()
            # The action may have changed its own inputs, which must not take its outcome away.
            self._last_inputs = self.inputs()


def _first_sentences(summary: str) -> str:
    """As many whole sentences as fit beside a heading, and at least one. The step's body has the rest."""
    shown, *others = re.split(r"(?<=[.?])\s+(?=[A-Z\"])", summary)
    for sentence in others:
        if len(shown) + len(sentence) > _USUAL_SUMMARY:
            break
        shown += f" {sentence}"
    return shortened(shown, width=_LONGEST_SUMMARY)
