"""What the widgets share: a static fallback, a place for errors, and labelled rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import ipywidgets

from nbtoolkit import markup
from nbtoolkit.errors import ToolkitError

CONTROL_WIDTH = "520px"


class Panel(ipywidgets.VBox):
    """A composite widget whose repr is `summary()`, which is what a viewer without a kernel shows."""

    def __init__(self) -> None:
        super().__init__(layout={"max_width": "880px", "overflow": "visible"})
        self.problem = ipywidgets.HTML(layout={"display": "none"})

    def summary(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.summary()

    def show(self, *children: ipywidgets.Widget) -> None:
        """Set the content, with the error line under it."""
        self.children = (*children, self.problem)

    def report(self, message: str) -> None:
        """Show an error under the widget, or clear it with an empty message."""
        self.problem.value = markup.notice("error", message) if message else ""
        self.problem.layout.display = None if message else "none"

    def guarded(self, handler: Callable[..., object]) -> Callable[..., None]:
        """Wrap an event handler so that its errors appear under the widget; front ends hide them otherwise."""

        @functools.wraps(handler)
        def call(*args: Any) -> None:
            self.report("")
            try:
                handler(*args)
            except Exception as error:
                self.report(str(error) if isinstance(error, ToolkitError) else f"{type(error).__name__}: {error}")

        return call


def labelled(kind: type[ipywidgets.Widget], label: str, **options: Any) -> Any:
    """A control with its label in the column that all panels share."""
    layout = {"width": "auto", "max_width": CONTROL_WIDTH}
    return kind(description=label, style={"description_width": "110px"}, layout=layout, **options)
