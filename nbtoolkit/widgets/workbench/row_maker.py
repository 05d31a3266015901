"""The part of the step Data in which a teacher makes the rows."""

from __future__ import annotations

from pathlib import Path

import ipywidgets

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import PathLike
from nbtoolkit.events import Listener
from nbtoolkit.widgets.base import PAST_THE_LABELS, Panel, labelled, set_visible
from nbtoolkit.widgets.data_picker import typed_path
from nbtoolkit.widgets.teacher_picker import EndpointPicker
from nbtoolkit.widgets.uploader import Uploader

_KINDS = {"Find out": "auto", "Documents": "documents", "Prompts to answer": "prompts", "Examples": "examples"}
_MAX_NEW_TOKENS = 1024


class RowMaker(Panel):
    """The arguments of `synthesize` as controls, which a checkbox unfolds. `button` is the one that calls `make`."""

    def __init__(self, button: ipywidgets.Button) -> None:
        super().__init__()
        self.is_wanted = labelled(ipywidgets.Checkbox, "No rows yet? Have a larger model make them")
        self.source = labelled(ipywidgets.Text, "Make rows from", placeholder="Documents, prompts or a few examples")
        uploader = Uploader(lambda path: setattr(self.source, "value", path), self.guarded, any_file=True)
        self.kind = labelled(ipywidgets.Dropdown, "That is", options=_KINDS)
        self.column = labelled(ipywidgets.Text, "Prompts' column", placeholder="Optional: for a table of prompts")
        self.labels = labelled(ipywidgets.Textarea, "Labels", placeholder="Optional: to pick among, one on each line")
        self.rows = labelled(ipywidgets.Text, "Rows to make", placeholder="Optional: a number")
        self.endpoint = EndpointPicker("Teacher")
        self.model = labelled(ipywidgets.Text, "Or load", placeholder="Without a URL: a model's Hub name or folder")
        self.output = labelled(ipywidgets.Text, "Save them as", value="model-written.jsonl")
        uploader.layout.margin = button.layout.margin = PAST_THE_LABELS
        what = [self.source, uploader, uploader.line, self.kind, self.column, self.labels, self.rows]
        form = ipywidgets.VBox([*what, self.endpoint, self.model, self.output, ipywidgets.HBox([button])])
        set_visible(form, False)
        self.is_wanted.observe(lambda change: set_visible(form, change.new), "value")
        self.show(self.is_wanted, form)

    def summary(self) -> str:
        return f"Rows made from {self.source.value}" if self.is_wanted.value else ""

    def static_html(self) -> markup.Html:
        return super().static_html() if self.is_wanted.value else markup.Html("")

    def make(self, output_dir: PathLike, progress: Listener) -> Path:
        """Make the rows, and return the file that they are saved in."""
        from nbtoolkit.runs import evaluating
        from nbtoolkit.synthesis.making import Order

        source = typed_path(self.source.value)
        model = typed_path(self.model.value)
        output = typed_path(self.output.value)
        rows = self.rows.value.strip()
        endpoint = self.endpoint.endpoint()
        if not (source and (endpoint or model)):
            raise ToolkitError('Give a path under "Make rows from", and the teacher\'s URL or a model to load.')
        if rows and not (rows.isdecimal() and int(rows)):
            raise ToolkitError(f'"Rows to make" is {rows!r}, but must be a whole number from 1, or empty.')
        labels = [line.strip() for line in self.labels.value.splitlines() if line.strip()]
        options = {"prompt": self.column.value.strip() or None}
        order = Order(source, int(rows) if rows else None, labels or None, self.kind.value, _MAX_NEW_TOKENS, options)
        order.check_output(output, [source])
        if endpoint:
            return order.filled_by(endpoint, output_dir, progress).save(output)
        teacher = evaluating.load_for_answering(model, progress)
        try:
            return order.filled_by(teacher, output_dir, progress).save(output)
        finally:
            teacher.unload()
