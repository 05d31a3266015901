"""What all widgets share: the `Panel` base class, its copy for saved notebooks, and helpers for controls and layout."""

from __future__ import annotations

import contextlib
import functools
import html
import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence

import ipywidgets
from IPython.display import display, update_display

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import message_of
from nbtoolkit.widgets.wording import for_widgets

PANEL_STYLE = "max-width:880px"
PAST_THE_LABELS = "0 0 0 118px"
"""The margin that lines a widget up with the controls, to the right of the column of labels."""

_WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
# The CSS selector of one output of a cell, in JupyterLab, Notebook 7 and nbconvert.
_CELL_OUTPUT = ".jp-OutputArea-child"
_NOT_IN_SAVED_COPY = (ipywidgets.Button, ipywidgets.ToggleButton, ipywidgets.FileUpload, ipywidgets.IntProgress)

# JupyterLab and Notebook 7 forget their display ids when the page is reloaded, and drop all later updates of a copy.
# This script runs when the live widget appears, and writes those updates into the notebook itself. It learns the
# notebook from the widget manager that sends a hidden button's click. That click asks for all copies as they are now,
# because a page that loads beside a busy kernel may fail to show some other one.
_KEEP_COPY_CURRENT = """this.onload = null;
window._JUPYTERLAB?.["@jupyter-widgets/jupyterlab-manager"]?.get("./index").then(load => {
  const page = this.closest(".jp-Notebook") ?? this;
  if (page.nbtHasAsked) return;
  const follow = ({sessionContext, model}) => sessionContext.iopubMessage.connect((_, {header, content}) => {
    const name = content.transient?.display_id, html = content.data?.["text/html"];
    if (header.msg_type !== "update_display_data" || !name?.startsWith("nbt-")) return;
    for (const {outputs} of model.cells) for (let index = 0; index < outputs?.length; index++) {
      const saved = String(outputs.get(index).data["text/html"]);
      if (saved !== html && saved.includes(`<div class="${name}">`))
        outputs.set(index, {output_type: "display_data", data: content.data, metadata: {}});
    }
  });
  const managers = load().WidgetManager.prototype, callbacks = managers.callbacks;
  managers.callbacks = function (view) { this.nbtFollows ||= follow(this.context); return callbacks.call(this, view); };
  try { this.closest(".widget-vbox").querySelector(":scope > button").click(); page.nbtHasAsked = true; }
  finally { managers.callbacks = callbacks; }
})"""

# Inside `batched_updates`, its `views` are the SavedViews that this thread has changed.
_batch = threading.local()
_displayed_views: weakref.WeakSet[SavedView] = weakref.WeakSet()


class Panel(ipywidgets.VBox):
    """A widget made of several controls, with a line for errors under them.

    A viewer without a kernel shows `static_html()`, and one without HTML shows `summary()`.
    """

    error = ""
    """What the error line says."""
    _saved_view: SavedView | None = None

    def __init__(self) -> None:
        super().__init__(layout={"max_width": "880px", "overflow": "visible"})
        self.problem = hidden_line()

    def summary(self) -> str:
        """The panel's state as plain text."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.summary()

    def static_html(self) -> markup.Html:
        """The panel's state as HTML that needs no kernel."""
        return markup.tag("div", *map(as_html, self.children), style=PANEL_STYLE)

    def _ipython_display_(self) -> None:
        if self._saved_view is None:
            self._saved_view = SavedView(self)
        self._saved_view.display()

    def close(self) -> None:
        if self._saved_view:
            self._saved_view.close()
            self._saved_view = None
        super().close()

    def show(self, *children: ipywidgets.Widget) -> None:
        """Set the content, with the error line under it."""
        self.children = (*children, self.problem)

    def report(self, message: str) -> None:
        """Show an error under the widget, or clear it with an empty message."""
        self.error = for_widgets(message)
        set_notice(self.problem, "error", self.error)

    def guarded(self, handler: Callable[..., object]) -> Callable[..., None]:
        """Wrap an event handler so that its errors appear under the widget. Notebooks would hide them."""

        @functools.wraps(handler)
        def call(*args: object) -> None:
            with batched_updates():
                self.report("")
                try:
                    handler(*args)
                except KeyboardInterrupt:
                    set_notice(self.problem, "info", "Interrupted.")
                except ToolkitError as error:
                    self.report(message_of(error))
                except Exception as error:
                    self.report(f"{type(error).__name__}: " + message_of(error))

        return call


class SavedView:
    """Displays a panel together with a plain HTML copy of it, which is what a saved notebook shows.

    A notebook does not store its widgets. So a panel is displayed as two outputs: the widget, and a copy that is
    rewritten whenever the widget changes. The live widget carries a style rule that hides the copy. Without a kernel
    that rule is gone, and the copy appears.
    """

    def __init__(self, panel: Panel) -> None:
        self._panel = panel
        # This is both the copy's CSS class and its display id.
        self._name = f"nbt-{uuid.uuid4().hex[:12]}"
        self._shown: dict[str, str] = {}
        hide_copy = f".{self._name}{{display:none}} {_CELL_OUTPUT}:has(.{self._name}){{display:none !important}}"
        rule = f'<style class="{self._name}-live" onload="{html.escape(_KEEP_COPY_CURRENT)}">{hide_copy}</style>'
        self._style_rule = ipywidgets.HTML(rule, layout={"display": "none"})
        self._ask_for_copy = ipywidgets.Button(layout={"display": "none"})
        self._ask_for_copy.on_click(self._send_all_again)
        self._live = ipywidgets.VBox([panel, self._ask_for_copy, self._style_rule], layout={"overflow": "visible"})

    def display(self) -> None:
        view = {"version_major": 2, "version_minor": 0, "model_id": self._live.model_id}
        display({_WIDGET_MIME_TYPE: view, "text/plain": ""}, raw=True)
        self._observe_panel()
        self._shown = self._copy()
        display(self._shown, raw=True, display_id=self._name)
        _displayed_views.add(self)

    def refresh(self, change: object = None) -> None:
        """Rewrite the copy if the panel looks different. Inside `batched_updates`, that waits for the block's end."""
        waiting_views = getattr(_batch, "views", None)
        if waiting_views is not None:
            waiting_views.add(self)
            return
        if not self._live.comm:
            return
        self._observe_panel()
        copy = self._copy()
        if copy != self._shown:
            self._shown = copy
            update_display(copy, raw=True, display_id=self._name)

    def close(self) -> None:
        _displayed_views.discard(self)
        for widget in (self._style_rule, self._ask_for_copy, self._live):
            widget.close()

    @staticmethod
    def _send_all_again(button: object) -> None:
        """Send the latest copy of every panel to a page that may have missed them."""
        for view in list(_displayed_views):
            update_display(view._shown, raw=True, display_id=view._name)

    def _observe_panel(self) -> None:
        """Watch every widget in the panel, also new ones. Observing again with the same handler changes nothing."""
        for widget in widget_tree(self._panel):
            widget.observe(self.refresh, ["value", "label", "children"])
            if widget.layout:
                widget.layout.observe(self.refresh, "display")

    def _copy(self) -> dict[str, str]:
        """The copy as a MIME bundle."""
        # Without a kernel, the output above the copy says only "Loading widget..." or "model not found".
        dead_widget = f"{_CELL_OUTPUT}:has(+ {_CELL_OUTPUT} .{self._name}):not(:has(.{self._name}-live))"
        content = f'<div class="{self._name}">{self._panel.static_html()}</div>'
        return {
            "text/html": f"<style>{dead_widget}{{display:none !important}}</style>{content}",
            "text/plain": repr(self._panel),
        }


@contextlib.contextmanager
def batched_updates(*, save: bool = True) -> Iterator[None]:
    """Rewrite the panels' saved copies once, after this block's changes. Without `save`, leave them as they are."""
    is_nested = getattr(_batch, "views", None) is not None
    if is_nested:
        yield
        return
    changed_views: set[SavedView] = set()
    _batch.views = changed_views
    try:
        yield
    finally:
        _batch.views = None
        if save:
            for view in changed_views:
                view.refresh()


def as_html(widget: ipywidgets.Widget) -> markup.Html:
    """What a widget shows now as static HTML, without its buttons."""
    is_closed = widget.layout is None
    if is_closed or widget.layout.display == "none" or isinstance(widget, _NOT_IN_SAVED_COPY):
        return markup.Html("")
    if hasattr(widget, "static_html"):
        return widget.static_html()
    if isinstance(widget, ipywidgets.HTML):
        return markup.Html(f"<div>{widget.value}</div>" if widget.value else "")
    if isinstance(widget, ipywidgets.Box):
        return _box_as_html(widget)
    return _control_as_html(widget)


def _box_as_html(box: ipywidgets.Box) -> markup.Html:
    parts = [part for part in map(as_html, box.children) if part]
    if not parts:
        return markup.Html("")
    style = "" if isinstance(box, ipywidgets.VBox) else "display:flex;flex-wrap:wrap;gap:0 24px"
    return markup.tag("div", *parts, style=style)


def _control_as_html(control: ipywidgets.Widget) -> markup.Html:
    """A control as "Label: value". A dropdown's `label` is the text of its chosen entry."""
    value = getattr(control, "label", control.value)
    if isinstance(value, bool):
        value = "yes" if value else "no"
    if value == "":
        return markup.Html("")
    if not control.description:
        return markup.tag("div", value)
    return markup.tag("div", markup.tag("b", control.description, ": "), value, style="white-space:pre-wrap")


def labelled(kind: type[ipywidgets.Widget], label: str, **options: object) -> ipywidgets.Widget:
    """Make a control with its label in the column that all panels share."""
    layout = {"width": "auto", "max_width": "520px"}
    return kind(description=label, style={"description_width": "110px"}, layout=layout, **options)


def fitted_button(label: str, **options: object) -> ipywidgets.Button:
    """Make a button that is as wide as its label."""
    return ipywidgets.Button(description=label, layout={"width": "auto"}, **options)


def wrapping_row(children: Sequence[ipywidgets.Widget], **layout: str) -> ipywidgets.HBox:
    """Put widgets side by side, on several lines if the page is narrow."""
    return ipywidgets.HBox(children, layout={"flex_flow": "row wrap", **layout})


def indented(content: str) -> markup.Html:
    """Line text up with the controls, to the right of the column of labels."""
    return markup.tag("div", content, style="margin-left:118px")


def hidden_line() -> ipywidgets.HTML:
    """Make a place for a message, which takes no room until `set_line` or `set_notice` gives it one."""
    return ipywidgets.HTML(layout={"display": "none"})


def set_line(line: ipywidgets.HTML, content: str) -> None:
    """Show HTML in a line, or hide the line if there is none."""
    line.value = content
    set_visible(line, bool(content))


def set_notice(line: ipywidgets.HTML, severity: str, text: str) -> None:
    """Show text in a line with the symbol of its severity, or hide the line if there is no text."""
    set_line(line, markup.notice(severity, text) if text else "")


def set_visible(widget: ipywidgets.Widget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def is_visible(widget: ipywidgets.Widget) -> bool:
    return widget.layout.display is None


def widget_tree(widget: ipywidgets.Widget) -> Iterator[ipywidgets.Widget]:
    """A widget and all widgets inside it."""
    yield widget
    for child in getattr(widget, "children", ()):
        yield from widget_tree(child)


def close_all(widget: ipywidgets.Widget) -> None:
    """Close a widget and all that it holds. The kernel keeps every widget that is not closed."""
    parts = [getattr(widget, "layout", None), getattr(widget, "style", None), *getattr(widget, "children", ())]
    widget.close()
    for part in parts:
        if part is not None:
            close_all(part)


def threads_can_draw() -> bool:
    """Whether a widget can be updated from a thread. Colab shows no such update (colabtools issue 3373)."""
    return "google.colab" not in sys.modules
