"""Where a model-written row comes from. It is one of the row's extras, so it goes wherever the row goes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from nbtoolkit.common.files import JsonObject

PROVENANCE = "model_written"
"""The key among a row's extras."""


@dataclass(frozen=True)
class Provenance:
    """The teacher that wrote a row, and what it wrote it from. Only a row from a document has a passage."""

    teacher: str
    file: str | None = None
    page: int | None = None
    heading: str | None = None
    """The headings above the passage, as in "Handbook > Leave"."""
    passage: str | None = None
    group: str | None = None
    """Rows that ask the same thing in other words have the same one."""

    @classmethod
    def among(cls, extras: Mapping[str, object]) -> Provenance | None:
        """The one in a row's extras. A field of another type than its own, as after an edit, counts as missing."""
        stored = extras.get(PROVENANCE)
        if not (isinstance(stored, dict) and isinstance(stored.get("teacher"), str)):
            return None
        types = {field.name: int if field.name == "page" else str for field in dataclasses.fields(cls)}
        fields: JsonObject = {name: value for name, value in stored.items() if type(value) is types.get(name)}
        return cls(**fields)

    def as_extras(self) -> JsonObject:
        return {PROVENANCE: {name: value for name, value in vars(self).items() if value is not None}}
