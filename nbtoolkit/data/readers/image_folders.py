"""Reading Hugging Face's imagefolder: images with a metadata file beside them, or with a folder for each label."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from nbtoolkit.data.columns import listed
from nbtoolkit.data.records import Reading, Record, as_text

HELD_OUT = re.compile(r"(?<![a-z])(test|testing|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)
TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)


def held_out_folders(folder: Path, images: list[Path], reading: Reading) -> list[Path]:
    """The folders of other splits that lie beside one for training, at any depth."""
    inside: dict[Path, set[Path]] = {}
    for inner in {parent for leaf in {image.parent for image in images} for parent in (leaf, *leaf.parents)} - {Path()}:
        inside.setdefault(inner.parent, set()).add(inner)
    held_out: list[Path] = []
    for folders in inside.values():
        training = {one for one in folders if TRAINING.search(one.name)}
        tests = {one for one in folders - training if HELD_OUT.search(one.name) or one.name.lower() == "evaluation"}
        # Among many other names, "bullet_train" and "test_tube" are labels.
        are_splits = 2 * len(training | tests) >= len(folders) or any(HELD_OUT.fullmatch(one.name) for one in tests)
        if training and tests and are_splits:
            held_out += tests if training.isdisjoint(inside) else folders - training
    if held_out:
        reading.note(f"The images in {listed(sorted(map(str, held_out)))} of {folder} were not read, being test data.")
    return held_out


def read_labelled(folder: Path, images: list[Path], reading: Reading) -> Iterator[Record]:
    """A record for each image, whose path is relative to `folder`. The level at which folders differ has the labels.

    Where several levels differ, each gets a column, and the user chooses.
    """
    reading.folder = os.path.realpath(folder)
    levels = [level for level in itertools.zip_longest(*(one.parent.parts for one in images)) if len(set(level)) > 1]
    columns = ["label"] if len(levels) == 1 else [f"folder_{number}" for number, _ in enumerate(levels, 1)]
    for image, *names in zip(images, *levels, strict=True):
        yield Record(str(folder / image), {"image": image.as_posix(), **dict(zip(columns, names, strict=True))})


def without_held_out(records: Iterable[Record], metadata: Path, held_out: list[Path]) -> Iterator[Record]:
    """The records of a metadata file, which may list the images of every split."""
    for record in records:
        name = as_text(record.value.get("file_name")) if isinstance(record.value, Mapping) else ""
        if not any((metadata.parent / name.replace("\\", "/")).is_relative_to(split) for split in held_out):
            yield record
