"""Writing files so that a crash leaves the old content or the new, never a part."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from nbtoolkit.errors import ToolkitError

PathLike = str | os.PathLike[str]
PARTIAL_PREFIX = ".partial-"


class WriteError(ToolkitError):
    """The disk is full or read-only, or the path cannot be made."""

    def __init__(self, path: PathLike, cause: object) -> None:
        reason = getattr(cause, "strerror", None) or cause
        super().__init__(f"Cannot write {path}: {reason}. Free some space or choose a folder that you can write to.")


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`. The file or folder made there takes its place if the block succeeds.

    Only renames are used, so this works on mounts without links or locks.
    """
    scratch = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}")
    displaced = scratch.with_name(f"{scratch.name}-old")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        for file in [scratch] if scratch.is_file() else filter(Path.is_file, scratch.rglob("*")):
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        if scratch.is_dir() and path.exists():
            path.rename(displaced)  # A rename cannot replace a folder that has content.
        scratch.replace(path)
    except OSError as error:
        raise WriteError(path, error) from error
    finally:
        if os.path.exists(displaced) and not path.exists():
            displaced.rename(path)
        remove(scratch)
        remove(displaced)


def require_path(path: object, what: str) -> PathLike:
    if not isinstance(path, str | os.PathLike):
        raise ToolkitError(f"Expected the path of {what}, but got a {type(path).__name__}.")
    return path


def write_text(path: PathLike, text: str) -> Path:
    target = Path(require_path(path, "a file to write")).expanduser()
    with staged(target) as scratch:
        scratch.write_text(text, encoding="utf-8")
    return target


def remove(path: Path) -> None:
    """Delete a file or folder, as far as the file system allows."""
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def cache_directory() -> Path:
    """Where results that can be made again are kept: $NBTOOLKIT_CACHE, else under the user's cache folder."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("NBTOOLKIT_CACHE") or os.path.join(user_cache, "nbtoolkit"))
