"""Reading Hugging Face's imagefolder: images with a metadata file beside them, or with a folder for each label."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from nbtoolkit.data.columns import listed
from nbtoolkit.data.records import Reading, Record, as_text

_TRAINING = re.compile(r"train(ing)?", re.IGNORECASE)
_HELD_OUT = re.compile(r"test(ing)?|val|valid|validation|dev|eval|evaluation", re.IGNORECASE)


def held_out_folders(folder: Path, images: list[Path], reading: Reading) -> list[Path]:
    """The folders of the other splits, if the images have one for training. Beside "car", "train" is a label."""
    root = _common_folder(images)
    names = sorted({image.relative_to(root).parts[0] for image in images if image.parent != root})
    held_out = list(filter(_HELD_OUT.fullmatch, names))
    if not (held_out and any(map(_TRAINING.fullmatch, names))):
        return []
    reading.note(f"The images in {listed(held_out)} of {folder / root} were not read, being test data.")
    return [root / name for name in held_out]


def read_labelled(folder: Path, images: list[Path], reading: Reading) -> Iterator[Record]:
    """A record for each image, whose path is relative to `folder`. If they lie in several folders, those are labels."""
    reading.folder = os.path.realpath(folder)
    root = _common_folder(images)
    has_labels = any(image.parent != root for image in images)
    for image in images:
        label = {"label": image.parent.name if image.parent != root else None} if has_labels else {}
        yield Record(str(folder / image), {"image": image.as_posix(), **label})


def without_held_out(records: Iterable[Record], metadata: Path, held_out: list[Path]) -> Iterator[Record]:
    """The records of a metadata file, which may list the images of every split."""
    for record in records:
        name = as_text(record.value.get("file_name")) if isinstance(record.value, Mapping) else ""
        if not any((metadata.parent / name.replace("\\", "/")).is_relative_to(split) for split in held_out):
            yield record


def _common_folder(files: list[Path]) -> Path:
    return Path(os.path.commonpath([file.parent for file in files]))
