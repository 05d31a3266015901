"""The controls that name an Endpoint, for a teacher or a judge. No control takes the key itself."""

from __future__ import annotations

from typing import TYPE_CHECKING

import ipywidgets

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.widgets.base import labelled

if TYPE_CHECKING:
    from nbtoolkit.model.endpoint import Endpoint


class EndpointPicker(ipywidgets.VBox):
    """An endpoint's URL, its model's name and the variable that holds its key. `role` is "Teacher" or "Judge"."""

    def __init__(self, role: str) -> None:
        self.url = labelled(ipywidgets.Text, f"{role}'s URL", placeholder="Such as http://localhost:11434/v1")
        self.model = labelled(ipywidgets.Text, "Its model", placeholder="The model's name on that server")
        self.key_variable = labelled(ipywidgets.Text, "Key variable", placeholder="Such as TEACHER_KEY; not the key")
        super().__init__([self.url, self.model, self.key_variable])

    @property
    def typed(self) -> tuple[str, str, str]:
        """What the three controls hold."""
        return self.url.value.strip(), self.model.value.strip(), self.key_variable.value.strip()

    def endpoint(self) -> Endpoint | None:
        """The Endpoint, or None without a URL. What may be a key is refused, and wiped from its control."""
        from nbtoolkit.model.endpoint import Endpoint

        url, model, key_variable = self.typed
        if not url:
            return None
        if not model:
            raise ToolkitError('Under "Its model", type the name under which that server knows the model.')
        at_fault = self.url
        try:
            Endpoint(url, model)
            at_fault = self.key_variable
            return Endpoint(url, model, key_variable or None)
        except ToolkitError:
            if at_fault is self.key_variable or set(url) & set("@?"):
                at_fault.value = ""
            raise

    def as_code(self) -> str:
        """The call that makes the Endpoint. Empty while an entry is missing, or may be a key."""
        from nbtoolkit.model.endpoint import Endpoint

        url, model, key_variable = self.typed
        try:
            Endpoint(url, model, key_variable or None)
        except ToolkitError:
            return ""
        key = f", key_variable={key_variable!r}" if key_variable else ""
        return f"nbt.Endpoint({url!r}, {model!r}{key})"

    def static_html(self) -> str:
        """A saved notebook shows none of the controls, in case a key was pasted into one."""
        return ""
