"""A GGUF export from start to end: the file, its Modelfile, its card, its check, and for images a projector.

nbtoolkit writes the file itself if it knows the model's family. Otherwise llama.cpp's converter can do it.
"""

from __future__ import annotations

import contextlib
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import remove, staged, staged_output
from nbtoolkit.common.messages import if_offered, message_of, setting
from nbtoolkit.events import Listener, Note, Progress
from nbtoolkit.exporters import checks, folders, serving
from nbtoolkit.exporters.destination import is_card, require_free
from nbtoolkit.exporters.gguf import llama_cpp, modelfile, projector
from nbtoolkit.exporters.gguf.architecture import Unsupported
from nbtoolkit.exporters.gguf.file import DIRECT_TYPES, GgufFile, require_tools
from nbtoolkit.exporters.jinja_template import template_as_trained
from nbtoolkit.exporters.pictures import projector_beside
from nbtoolkit.exporters.source import ExportSource
from nbtoolkit.pretrained.gguf_support import lacking_feature

# The disk space for an f16 file and its quantized copy, as a multiple of the f16 file's size.
_ROOM_FOR_QUANTIZING = 1.45


@dataclass(frozen=True)
class GgufExport:
    """One export to the GGUF file at `path`. `base`, `overwrite` and `check` are as in `nbtoolkit.export`."""

    source: ExportSource
    path: Path
    progress: Listener
    base: str
    overwrite: bool
    check: bool
    converter: Path | None
    """llama.cpp's script, for a model that nbtoolkit's writer does not know."""

    def write(self, precision: str) -> str:
        """Write the file with a Modelfile and a card beside it, and return the command that brings it into Ollama."""
        if self.source.sees and self.source.why_no_gguf:  # llama.cpp's converter would write the language model alone.
            raise ToolkitError(
                f"Cannot write {self.source.recipe.model} as GGUF, because nbtoolkit does not know "
                f"{self.source.why_no_gguf}. To keep what it learned from images, "
                + setting('format="merged"', verb="export with")
                + ' or "adapter".'
            )
        require_tools(precision)
        file: GgufFile | None = None
        try:
            file = GgufFile(self.source, self.base, self.progress)
        except Unsupported as cause:
            if self.source.sees or not self.converter:
                self._refuse(cause)

        projector_path = projector_beside(self.path) if self.source.sees else None
        if projector_path:
            require_free(projector_path, self.source, is_folder=False, overwrite=self.overwrite)
        modelfile_path = modelfile.place_beside(self.path)
        modelfile_bytes = modelfile.compose(self.source, self.path.name, self.progress, file).encode()
        is_already_there = modelfile_path.is_file() and modelfile_path.read_bytes() == modelfile_bytes
        if not is_already_there:
            require_free(modelfile_path, self.source, is_folder=False, overwrite=self.overwrite)
        window = file.architecture.ignored_window if file else None
        if window:
            limit = f"llama.cpp does not apply this model's sliding window, so answers differ beyond {window:,} tokens."
            self.progress(Note(f"{limit} The Modelfile keeps the context to that length.", "warning"))

        card_path = serving.card_of(self.path)
        card = self._card(modelfile_path, modelfile.context_length(self.source, file), precision)
        with staged(modelfile_path) as modelfile_scratch:
            modelfile_scratch.write_bytes(modelfile_bytes)
            projector_stage = staged(projector_path) if projector_path else contextlib.nullcontext()
            with projector_stage as projector_scratch, staged(self.path) as scratch:
                if file and projector_scratch:
                    projector.write(self.source, file.merger, projector_scratch, precision)
                if precision in DIRECT_TYPES:
                    self._write_directly(file, scratch, precision, room=1)
                else:
                    self._write_and_quantize(file, scratch, precision)
                if self.check:
                    checks.check_gguf(self.source, scratch, projector_scratch, self.progress)
        if projector_path:
            self.progress(Note(f"Wrote the projector to {projector_path}. Without it, the model does not see."))
        self._write_card(card_path, card)
        return self._ollama_command(modelfile_path)

    def _card(self, modelfile_path: Path, context: int, precision: str) -> str:
        return folders.card_text(
            self.source,
            "Fine-tuned model",
            library="gguf",
            loader=None,
            serving=serving.for_gguf(self.source, self.path, modelfile_path, context),
            more_facts={"file": self.path.name, "merged into": f"the {self.base} weights", "precision": precision},
        )

    def _write_card(self, path: Path, card: str) -> None:
        """Write the card, unless its place has the user's own text. `overwrite` replaces only an earlier card."""
        try:
            with staged_output(path, overwrite=self.overwrite and is_card(path)) as scratch:
                scratch.write_text(card, encoding="utf-8")
        except ToolkitError:
            problem = f"The export has no new card, because {path} holds other text or cannot be written."
            self.progress(Note(f"{problem} Move that file away, and export again.", "warning"))
        else:
            self.progress(Note(f"{path} has the commands that serve it, and a request for each server."))

    def _write_directly(self, file: GgufFile | None, target: Path, precision: str, *, room: float) -> None:
        """Write one of `DIRECT_TYPES`: with nbtoolkit's writer if there is a `file`, or else with the converter."""
        if file:
            file.write(target, self.path.stem, precision, room=room)
            return
        assert self.converter is not None
        source = self.source
        merged = target.with_name(f"{target.name}-merged")
        try:
            folders.write_merged(source, merged, self.progress, precision=source.merged_dtype, base=self.base)
            (merged / "chat_template.jinja").write_text(template_as_trained(source.prompts), encoding="utf-8")
            self.progress(Progress(f"Running {self.converter.name}", 0, None))
            llama_cpp.convert(self.converter, merged, target, precision)
        finally:
            remove(merged)

    def _write_and_quantize(self, file: GgufFile | None, target: Path, precision: str) -> None:
        """Write a smaller type, which llama-quantize makes from an f16 file."""
        f16_file = target.with_name(f"{target.name}-f16")
        try:
            self._write_directly(file, f16_file, "f16", room=_ROOM_FOR_QUANTIZING)
            self.progress(Progress(f"Quantizing to {precision.upper()}", 0, None))
            llama_cpp.quantize_file(f16_file, target, precision)
        finally:
            remove(f16_file)

    def _refuse(self, cause: Unsupported) -> NoReturn:
        """Raise the error for a model that nbtoolkit cannot write, after leaving a merged model to go on from.

        Ollama's own import of that folder is no remedy: it refuses most models, and silently changes others.
        """
        message = f"Cannot write {self.source.recipe.model} as GGUF, because nbtoolkit does not know {cause}. "
        lacks_feature = bool(lacking_feature(self.source.config))
        if lacks_feature:
            message += "Other converters may leave that out, which changes the answers. "
        message += if_offered(
            "llama_cpp",
            f"To try llama.cpp's {llama_cpp.CONVERTER} and have its file checked, export again with "
            + setting("llama_cpp=")
            + " set to a checkout of llama.cpp. ",
        )
        merged = self.path.with_name(f"{self.path.stem}-merged")
        try:
            self._write_merged_instead(merged)
        except ToolkitError as error:
            raise ToolkitError(message + "The merged model was not written either: " + message_of(error)) from None

        message += f"The merged model, which transformers runs, is now in {merged}."
        if not lacks_feature:
            convert_command = shlex.join(["python", llama_cpp.CONVERTER, str(merged), "--outfile", str(self.path)])
            message += f" If llama.cpp knows the model, this converts it:\n{convert_command}"
        raise ToolkitError(message) from None

    def _write_merged_instead(self, folder: Path) -> None:
        """Write a merged model, with a Modelfile in it that has the prompts of training."""
        source = self.source
        require_free(folder, source, is_folder=True, overwrite=self.overwrite)
        with staged(folder) as scratch:
            folders.write_merged(source, scratch, self.progress, precision=source.merged_dtype, base=self.base)
            # Without a file's name, the Modelfile is FROM its own folder.
            (scratch / "Modelfile").write_text(modelfile.compose(source, "", self.progress), encoding="utf-8")
            if self.check:
                checks.check_merged(source, scratch, self.progress, base=self.base)

    def _ollama_command(self, modelfile_path: Path) -> str:
        return shlex.join(["ollama", "create", serving.served_name(self.path), "-f", str(modelfile_path)])
