"""`Uploader`: a button that brings a file from the user's computer into the folder "uploads"."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path, PureWindowsPath

import ipywidgets
import traitlets

from nbtoolkit.common import markup
from nbtoolkit.common.files import staged
from nbtoolkit.common.units import format_bytes
from nbtoolkit.data.readers.sources import READERS
from nbtoolkit.widgets.base import PAST_THE_LABELS, set_notice
from nbtoolkit.widgets.downloads import script_button

UPLOAD_FOLDER = "uploads"
_USUAL_UPLOAD_LIMIT = 10 * 2**20  # Tornado's websocket_max_message_size, which a server may set otherwise.
_UPLOAD_WORKAROUND = "Drag it into Jupyter's file browser instead, and type its name above."
_IMAGE_WORKAROUND = "Scale the image down, and add it again."
_CSS_CLASS = "nbt-uploader"
_OPEN_DIALOG = f"this.closest('.{_CSS_CLASS}').querySelector('.widget-upload').click()"


class Uploader(ipywidgets.HBox):
    """An upload button that survives a file which is too large for the Jupyter server.

    The server answers such a file by dropping the connection. The kernel hears nothing, and the button waits for ever
    for its reply. So a link in the browser copies the file's name and size to a second widget, `line`, whose small
    message goes first. The kernel then says what is on its way, and puts a fresh button in place of the one that may
    be stuck. Show `line` under the button.

    ipywidgets' button always ends in a count, as in "Upload (0)". So it is hidden, and another passes clicks to it.

    `receive` gets the path of each file that has arrived. `guarded` is that of the panel which shows the errors.
    """

    def __init__(
        self,
        receive: Callable[[str], None],
        guarded: Callable[..., Callable[..., None]],
        *,
        any_file: bool = False,
        image: bool = False,
    ) -> None:
        super().__init__(layout={"flex": "none"})
        self.add_class(_CSS_CLASS)
        self._shown_button = ipywidgets.HTML(script_button("Add an image" if image else "Upload a file", _OPEN_DIALOG))
        self._receive = receive
        self._accepted = "image/*" if image else "" if any_file else ",".join([*READERS, ".gz"])
        self._workaround = _IMAGE_WORKAROUND if image else _UPLOAD_WORKAROUND
        self._on_file = guarded(self._save_files)
        self.line = _UploadLine(layout={"display": "none", "margin": PAST_THE_LABELS})
        self.line.observe(self._on_announcement, "files")
        self._previous_button: ipywidgets.FileUpload | None = None
        self._add_button()

    @property
    def button(self) -> ipywidgets.FileUpload:
        return self.children[0]

    def clear(self, warning: str = "") -> None:
        """Remove the message about the latest upload, or put a warning in its place."""
        set_notice(self.line, "warning", warning)

    def static_html(self) -> markup.Html:
        return markup.Html("")

    def close(self) -> None:
        self._close_link_and_previous_button()
        super().close()

    def _add_button(self) -> None:
        button = ipywidgets.FileUpload(accept=self._accepted, multiple=False, layout={"display": "none"})
        button.observe(self._on_file, "value")
        # ipywidgets 7 has the name and the size in `metadata`, and 8 in `value`.
        trait = "metadata" if button.has_trait("metadata") else "value"
        self._link = ipywidgets.jsdlink((button, trait), (self.line, "files"))
        self.children = (button, self._shown_button)

    def _close_link_and_previous_button(self) -> None:
        self._link.close()
        if self._previous_button is not None:
            self._previous_button.close()

    def _on_announcement(self, change: traitlets.Bunch) -> None:
        if not change.new:
            return
        file = change.new[0]
        self._say_what_is_coming(file["name"], file["size"])
        self._close_link_and_previous_button()
        self._previous_button = self.button  # It stays open, because its file may still come.
        self.line.files = ()
        self._add_button()

    def _say_what_is_coming(self, name: str, size: int) -> None:
        if size > _USUAL_UPLOAD_LIMIT:
            severity = "error"
            message = (
                f"{name} is too large to upload: it has {format_bytes(size)}, and Jupyter takes uploads of up to "
                f"{format_bytes(_USUAL_UPLOAD_LIMIT)} unless its server is set otherwise."
            )
        else:
            severity = "warning"
            message = (
                f"Uploading {name} ({format_bytes(size)}). "
                "If this line stays, the file is too large for this Jupyter server."
            )
        set_notice(self.line, severity, f"{message} {self._workaround}")

    def _save_files(self, change: traitlets.Bunch) -> None:
        for name, content in _uploaded_files(change.new):
            self.clear()
            # The folder is named by the content, so that an upload never replaces an earlier one.
            folder = hashlib.sha256(content).hexdigest()[:8]
            file_name = PureWindowsPath(name).name.lstrip(".") or "data"
            path = Path(UPLOAD_FOLDER, folder, file_name)
            with staged(path) as scratch:
                scratch.write_bytes(content)
            self._receive(str(path))
            if not self.line.value:
                set_notice(self.line, "ok", f"Uploaded {file_name}.")


class _UploadLine(ipywidgets.HTML):
    """The line under an upload button. The browser sets `files` as soon as a file is chosen."""

    files = traitlets.Any(()).tag(sync=True)  # Sent as JSON, which leaves their content out.


def _uploaded_files(value: dict[str, traitlets.Bunch] | Sequence[traitlets.Bunch]) -> list[tuple[str, bytes]]:
    """The name and content of each file in a FileUpload's value. That is a dict in ipywidgets 7, and a tuple in 8."""
    if isinstance(value, dict):
        return [(name, bytes(file["content"])) for name, file in value.items()]
    return [(file["name"], bytes(file["content"])) for file in value]
