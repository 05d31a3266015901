"""A Message as JSON, so that the verdict of a reopened evaluation still names each setting in the front end's words."""

from __future__ import annotations

from nbtoolkit.common.files import JsonValue
from nbtoolkit.common.messages import Alternatives, Message, Part, Setting


def to_stored(part: Part) -> JsonValue:
    """A message, or a part of one, as plain values."""
    if isinstance(part, Message):
        return list(map(to_stored, part.parts))
    if isinstance(part, Setting):
        return {"setting": [part.name, part.value, part.verb, part.as_code]}
    if isinstance(part, Alternatives):
        return {"offered": to_stored(part.offered), "otherwise": to_stored(part.otherwise), "name": part.name}
    return part


def from_stored(stored: JsonValue) -> str:
    """Read what `to_stored` gave."""
    if isinstance(stored, str):
        return stored
    if isinstance(stored, list):
        return Message(*map(from_stored, stored))
    if "setting" in stored:
        return Message(Setting(*stored["setting"]))
    return Message(Alternatives(from_stored(stored["offered"]), from_stored(stored["otherwise"]), stored["name"]))
