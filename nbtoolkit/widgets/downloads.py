"""Taking results out of the notebook: a link that downloads a file or a folder, and code with a Copy button.

No file passes through the notebook. Jupyter's own server sends it, and in Colab `google.colab.files` does.
"""

from __future__ import annotations

import functools
import html
import os
import shutil
import sys
import uuid
import weakref
import zipfile
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

import ipywidgets

from nbtoolkit.common import kernel, markup
from nbtoolkit.common.files import remove, staged, writing
from nbtoolkit.common.units import format_bytes
from nbtoolkit.widgets.base import Panel, fitted_button, set_visible

# Under the notebook's folder. It is not hidden, because Jupyter serves no hidden file.
_COPIES = "nbtoolkit-downloads"
_LARGEST_COPIED_UNASKED = 100 * 2**20
_LINK_STYLE = f"color:{markup.BLUE};font-weight:600;text-decoration:underline;overflow-wrap:anywhere"
_PLACE_STYLE = "opacity:.75;font-size:.85em;line-height:1.2;margin-bottom:6px;overflow-wrap:anywhere"
# The clipboard's API is missing on a page without https, and may be forbidden in a frame. The old command is neither.
_COPY_SCRIPT = (
    "const code = this.nextElementSibling;"
    "const say = done => { this.textContent = done ? 'Copied' : 'Press Ctrl+C';"
    " setTimeout(() => this.textContent = 'Copy', 3000); };"
    "const select = () => { getSelection().selectAllChildren(code); say(document.execCommand('copy')); };"
    "navigator.clipboard ? navigator.clipboard.writeText(code.textContent).then(() => say(true), select) : select();"
)


class Download(Panel):
    """A link that downloads a result. `Download.of` makes one for a file or folder that exists.

    Jupyter is only sure to serve what lies under the notebook's folder. Anything else gets a copy there, which goes
    when the widget does. If that copy is large, it waits for a click.

    Args:
        label: What the link says after "Download".
        source: The file, or a function that writes it to the path which it is given.
        name: The downloaded file's name.
        size: In bytes, if that is known before the file is written.
    """

    def __init__(self, label: str, source: Path | Callable[[Path], object], name: str, *, size: int = 0) -> None:
        super().__init__()
        self._label = label
        self._source = source
        self._copy = _notebook_folder() / _COPIES / uuid.uuid4().hex[:8] / name
        self._remove_copy = weakref.finalize(self, _remove_copy, self._copy)  # It also runs when the kernel ends.
        self.file: Path | None = None
        """What is downloaded, once it is ready."""

        # An Output has the notebook's own renderer, which turns a relative link into the server's address for it.
        self._output = ipywidgets.Output()
        self.button = fitted_button(f"Download {label}", icon="download")
        self.button.layout.align_self = "flex-start"
        self.button.on_click(self.guarded(self._on_click))
        self.show(self.button, self._output)
        if _is_colab():
            return
        if size <= _LARGEST_COPIED_UNASKED or (isinstance(source, Path) and _address(source)):
            self.guarded(self._show_link)()
        else:
            self.button.description = f"Get a link to {label} ({format_bytes(size)})"

    @classmethod
    def of(cls, path: Path) -> Download:
        """The link for a file, or for a folder as a zip archive."""
        path = path.resolve()
        if path.is_file():
            return cls(path.name, path, path.name, size=path.stat().st_size)
        name = f"{path.name}.zip"
        size = sum(file.stat().st_size for file in _files_in(path))
        return cls(name, functools.partial(_write_zip, path), name, size=size)

    def summary(self) -> str:
        return f"Download {self._label}"

    def static_html(self) -> markup.Html:
        return markup.Html("")  # A saved notebook travels without the files.

    def close(self) -> None:
        self._remove_copy()
        super().close()

    def _on_click(self, button: ipywidgets.Button) -> None:
        description = button.description
        button.description = "Preparing…"
        try:
            if _is_colab():
                self._send_in_colab()
            else:
                self._show_link()
        finally:
            button.description = description

    def _show_link(self) -> None:
        file = self._prepared()
        link = (
            f'<a href="{_address(file)}" download="{html.escape(file.name)}" style="{_LINK_STYLE}">'
            f"Download {markup.escape(self._label)}</a>"
        )
        byte_count = file.stat().st_size
        amount = format_bytes(byte_count) if byte_count >= 1024 else f"{byte_count:,} bytes"
        size = markup.tag("span", f" ({amount})", style="opacity:.75")
        # Only Jupyter's own pages follow the link. Elsewhere, as in VS Code, the user takes the file from its place.
        place = markup.tag("div", file.relative_to(_notebook_folder()).as_posix(), style=_PLACE_STYLE)
        content = markup.tag("div", markup.Html(link), size, place, style="line-height:26px")
        self._output.outputs = ({"output_type": "display_data", "data": {"text/html": content}, "metadata": {}},)
        set_visible(self.button, False)

    def _send_in_colab(self) -> None:
        """Have Colab stream the file. It does that with a script, which needs an output to run in."""
        from google.colab import files

        file = self._prepared()
        self._output.clear_output()
        with self._output:
            files.download(str(file))

    def _prepared(self) -> Path:
        """The file to send. It is written, or copied to where the server reaches it, the first time."""
        source = self._source
        if self.file and self.file.exists():
            return self.file
        if not isinstance(source, Path):
            with writing(self._copy):
                self._copy.parent.mkdir(parents=True, exist_ok=True)
                source(self._copy)
            self.file = self._copy
        elif source.exists() and (_is_colab() or _address(source)):
            self.file = source
        else:
            _link_or_copy(source, self._copy)
            self.file = self._copy
        return self.file


def copyable(text: str) -> markup.Html:
    """A block of code with a button that copies it."""
    style = "float:right;width:auto;margin:4px;height:24px;line-height:24px"
    button = script_button("Copy", _COPY_SCRIPT, style=style)
    return markup.tag("div", button, markup.code(text), style="display:flow-root")


def script_button(label: str, script: str, *, style: str = "") -> markup.Html:
    """A button that looks like a widget's, and runs JavaScript. Browsers allow some things only right after a click."""
    attributes = f'class="jupyter-button widget-button" style="{style}" onclick="{html.escape(script)}"'
    return markup.Html(f'<button type="button" {attributes}>{markup.escape(label)}</button>')


def _is_colab() -> bool:
    return "google.colab" in sys.modules


def _notebook_folder() -> Path:
    """The folder in which the kernel started, whatever the working folder is by now."""
    return Path(kernel.shell().starting_dir if kernel.in_notebook() else "").resolve()


def _address(file: Path) -> str | None:
    """The file's address relative to the notebook. None if the server may refuse it."""
    if not file.is_relative_to(_notebook_folder()):
        return None
    relative = file.relative_to(_notebook_folder())
    if any(part.startswith(".") for part in relative.parts):
        return None
    return quote(os.fsencode(relative.as_posix()))


def _files_in(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, folder.rglob("*")))


def _write_zip(folder: Path, target: Path) -> None:
    """Pack a folder without compression, which would take long and save little on weights."""
    with staged(target) as scratch, zipfile.ZipFile(scratch, "w", strict_timestamps=False) as archive:
        for file in _files_in(folder):
            archive.write(file, file.relative_to(folder.parent))


def _link_or_copy(source: Path, target: Path) -> None:
    """A hard link takes no room, but works only within one disk. Jupyter may refuse to follow a symbolic one."""
    with staged(target) as scratch:
        try:
            os.link(source, scratch)
        except OSError:
            shutil.copyfile(source, scratch)


def _remove_copy(copy: Path) -> None:
    remove(copy.parent)
    copies = copy.parents[1]
    if copies.is_dir() and not any(copies.iterdir()):
        remove(copies)
