"""The widgets' words for a message: a setting is named by its control, and advice to write code is left out.

`common/messages.py` explains how a message carries its settings. A widget passes each message through `for_widgets`
just before it shows it.
"""

from __future__ import annotations

import functools

from nbtoolkit.common.messages import Setting, worded

PICKER_LABELS = {"device": "Device", "dtype": "Dtype", "quantization": "Quantization"}
MORE_SETTINGS = "More settings"
"""The label of the dropdown that offers all other Recipe fields."""
CONTROL_LABELS = {
    "model": "Model",
    **PICKER_LABELS,
    # The data picker has the arguments of `load_data`.
    "prompt": "Prompt",
    "response": "Answer",
    "image": "Image",
    "system": "System prompt",
    "on_error": "Skip broken lines",
    "encoding": "Encoding",
    "ignore": "Ignore",
    "parse_chat": "Read texts in a chat format as conversations",
    # The chat has those of `generate`.
    "max_new_tokens": "Max new tokens",
    "temperature": "Temperature",
    "top_p": "Top-p",
    # The Workbench has one of `export`.
    "format": "Format",
}
"""The label of each setting that has a control of its own, but for those that the Recipe declares."""

_CHECKBOXES = ("on_error", "parse_chat")
# One passes an argument, but sets a control.
_VERBS_FOR_ARGUMENTS = ("pass", "give")


def for_widgets(message: str) -> str:
    """A message in the widgets' words, as a plain string."""
    return worded(message, _WidgetFrontEnd()).strip()


def value_in_words(value: object) -> str:
    """A setting's value for a sentence, without Python's None and brackets."""
    if isinstance(value, dict):
        value = [f"{name}={item}" for name, item in value.items()]
    if isinstance(value, list | tuple):
        value = ", ".join(map(str, value))
    return "not set" if value in (None, "") else str(value)


@functools.cache
def _labels() -> dict[str, str]:
    """Each setting that the widgets offer, with its label."""
    from nbtoolkit.widgets.setting_labels import FIELD_LABELS  # A SetupPanel has no Recipe, and need not load it.

    return FIELD_LABELS | CONTROL_LABELS


class _WidgetFrontEnd:
    """The `FrontEnd` of all widgets."""

    def offers(self, name: str) -> bool:
        return name in _labels()

    def spell(self, setting: Setting) -> str:
        if not self.offers(setting.name):
            return setting.as_code
        words = _instruction(setting) if setting.verb else _mention(setting)
        if setting.verb[:1].isupper():
            return words[0].upper() + words[1:]
        return words


def _instruction(setting: Setting) -> str:
    """Tell the user to change a setting, as in `set "Dtype" to bf16`."""
    from nbtoolkit.widgets.setting_labels import MORE_LABELS

    name = setting.name
    value = _value(setting)
    if name in _CHECKBOXES:
        return f"tick {_control(name)}"
    if name == "ignore" and value is not None:
        return f"type {value} under {_control(name)}"
    if name == "format" and value is not None:
        return f'choose the format "{value}"'

    if value is not None:
        words = f"set {_control(name)} to {value}"
    elif setting.verb.lower() in _VERBS_FOR_ARGUMENTS:
        words = f"set {_control(name)}"
    else:
        words = f"{setting.verb} {_control(name)}"
    return f'{words} under "{MORE_SETTINGS}"' if name in MORE_LABELS else words


def _mention(setting: Setting) -> str:
    """Name a setting inside a sentence, as in `"Max length" 512`."""
    name = setting.name
    value = _value(setting)
    if value is None or name in _CHECKBOXES:
        return _control(name)
    if name == "ignore":
        return f"typing {value} under {_control(name)}"
    if name == "format":
        return f'the format "{value}"'
    return f"{_control(name)} {value}"


def _value(setting: Setting) -> str | None:
    """A setting's value as a control shows it. For prompt="" and response="", the dropdown's entry begins with None."""
    return "None" if setting.value == "" else setting.value


def _control(name: str) -> str:
    """A control's label in quotes."""
    return f'"{_labels()[name]}"'
