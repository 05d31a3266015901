"""Checking that an export may be written to a path: it destroys nothing of value, and the disk has room."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from nbtoolkit.common.errors import AlreadyExists, ToolkitError
from nbtoolkit.common.files import finish_replacing, writing
from nbtoolkit.common.units import format_bytes
from nbtoolkit.exporters.source import ExportSource
from nbtoolkit.pretrained import hub
from nbtoolkit.runs import folder as run_folder


def require_free(path: Path, source: ExportSource, *, is_folder: bool, overwrite: bool) -> None:
    """Raise unless an export may take the place of `path`. An empty folder counts as free.

    Even with `overwrite`, no part of a run or of a model is ever replaced, unless an export wrote it.
    """
    with writing(path):
        finish_replacing(path)
        if reason := _why_protected(path, source):
            raise ToolkitError(f"{path} {reason}, which an export never replaces. Choose another path.")
        if not path.exists():
            return
        if is_folder and not path.is_dir():
            raise ToolkitError(f"{path} is a file, and this export is a folder. Choose another path.")
        if path.is_dir() and not is_folder:
            raise ToolkitError(f"{path} is a folder, and this export is a file. Choose another path.")
        if not overwrite and (path.is_file() or any(path.iterdir())):
            raise AlreadyExists(path, is_export=_is_export(path))


def require_space(folder: Path, size: int) -> None:
    """Raise if the disk of `folder` has fewer than `size` bytes free."""
    free = shutil.disk_usage(folder).free
    if 0 < free < size:  # Some network mounts report no free space at all, and can be written to.
        raise ToolkitError(
            f"The export needs {format_bytes(size)}, and {folder} has {format_bytes(free)} free. "
            "Free some space, or choose a path on another disk."
        )


def is_card(path: Path) -> bool:
    """Whether this is a model card with nbtoolkit's tag."""
    with contextlib.suppress(OSError):
        return "- nbtoolkit" in path.read_text(encoding="utf-8", errors="replace").splitlines()
    return False


def _why_protected(path: Path, source: ExportSource) -> str | None:
    """Why `path` must never be replaced, such as "holds a training run". None if it may be."""
    from huggingface_hub.constants import HF_HUB_CACHE

    hub_cache = Path(HF_HUB_CACHE).resolve()
    for part in (path, *path.parents):
        if part.name in run_folder.OWN_NAMES and run_folder.is_run(part.parent):
            return "is part of a training run"
    if not path.exists():
        return None

    for description, place in [*_places_in_use(source), ("the Hub's cache", hub_cache)]:
        if place.resolve().is_relative_to(path):
            return f"holds {description}"
    for directory, _, _ in os.walk(path):
        inside = Path(directory)
        if run_folder.is_run(inside):
            return "holds a training run"
        if _is_model(inside) and not _is_export(inside):
            return "holds a model that is not an export"

    if _is_export(path) or (path.is_dir() and not any(path.iterdir())):
        return None
    if any(_is_model(parent) or parent == hub_cache for parent in path.parents):
        return "is part of a model"
    return None


def _places_in_use(source: ExportSource) -> list[tuple[str, Path]]:
    """The files and folders that the user or this export depends on, each after its description."""
    places = [("the working directory", Path.cwd()), ("your home folder", Path.home())]
    for name in (source.recipe.model, source.recorded_base):
        if hub.is_folder(name):
            base = Path(hub.locate(name))
            # The weight files count on their own, since they may be links to another folder.
            places += [("the base model", place) for place in (base, *hub.weight_files(base))]
    if source.peft_adapter:
        places.append(("the adapter that is being exported", source.peft_adapter.file))
    return places


def _is_model(directory: Path) -> bool:
    if not os.path.isfile(directory / "config.json"):
        return False
    return any(name.endswith(".safetensors") or name.startswith("pytorch_model") for name in os.listdir(directory))


def _is_export(path: Path) -> bool:
    """Whether this is a GGUF file, a Modelfile, or a folder whose model card has nbtoolkit's tag."""
    with contextlib.suppress(OSError):
        if path.is_dir():
            return is_card(path / "README.md")
        with path.open("rb") as file:
            return file.read(8).startswith((b"GGUF", b"FROM ./"))
    return False
