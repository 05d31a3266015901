"""The link between a control panel and what was planned and loaded from its Recipe.

A panel stays on show after its value has been used. Through the link, both the panel and `train` can say when the two
have come apart, and an entry that the panel refused stops the calls that would ignore it.

`pipeline.py` imports this module, so it must not import ipywidgets, torch or numpy.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.recipe import Recipe
from nbtoolkit.widgets.setting_labels import FIELD_LABELS
from nbtoolkit.widgets.wording import value_in_words

if TYPE_CHECKING:
    from nbtoolkit.model.handle import Model
    from nbtoolkit.planning import Plan

_GENERAL_ADVICE = "plan and load its value again"

_links: dict[str, PanelLink] = {}


def link_named(key: str) -> PanelLink:
    """The link with this key, which is made on first use."""
    return _links.setdefault(key, PanelLink(key))


def link_of(recipe: Recipe) -> PanelLink | None:
    """The link to the panel that this Recipe came from, directly or through `replace`."""
    if not recipe.picked_in:
        return None
    key, _ = recipe.picked_in
    return _links.get(key)


class PanelLink:
    """What a control panel shows, and the latest plan and model that were made from it.

    When a panel's cell is run again, the new panel takes over the link of the old one.
    """

    def __init__(self, key: str) -> None:
        self.refused: dict[str, str] = {}
        """The reason for each box whose entry cannot be used."""
        self.watchers: dict[str, Callable[[], None]] = {}
        """What to call after a change. A new watcher replaces the one with its name."""
        self._key = key
        self._panel_fields: dict[str, object] = {}
        # The latest plan's Recipe as it was asked for, and with every "auto" resolved.
        self._planned: tuple[Recipe, Recipe] | None = None
        self._model: weakref.ref[Model] | None = None
        self._advice = _GENERAL_ADVICE

    def marked(self, recipe: Recipe) -> Recipe:
        """Note the panel's new value, and return a copy to hand out, which knows this link and the panel's fields."""
        self._panel_fields = dataclasses.asdict(recipe)
        copy = recipe.replace()
        object.__setattr__(copy, "picked_in", (self._key, self._panel_fields))
        return copy

    def require_usable(self) -> None:
        """Raise if the panel shows an entry that it refused."""
        if self.refused:
            reasons = " ".join(self.refused.values())
            raise ToolkitError(
                f"The panel has an entry that cannot be used. {reasons} Correct it there, and try again."
            )

    def planned(self, plan: Plan, cell_line: str) -> None:
        """Note a plan that was made from the panel's value. `cell_line` helps the user to find the cell that did it."""
        self._planned = (plan.recipe, plan.settings)
        self._advice = f"run the cell with `{cell_line}` again, and those after it" if cell_line else _GENERAL_ADVICE
        self.changed()

    def loaded(self, model: Model, advice: str = "") -> None:
        """Note a model that was loaded from the panel's value. `advice` says how to load it with later settings."""
        self._model = weakref.ref(model)
        self._advice = advice or self._advice
        self.changed()

    def changed(self) -> None:
        """Call the watchers."""
        for watcher in list(self.watchers.values()):
            watcher()

    def warning(self) -> str:
        """How the loaded model, or else the latest plan, differs from the panel. Empty if neither does."""
        model = self._model() if self._model else None
        if model is not None and model.weights_bytes:
            difference = self.difference("The loaded model", model.plan.recipe, model.plan.settings)
            if difference:
                return difference
        if self._planned is None:
            return ""
        asked, resolved = self._planned
        return self.difference("The plan", asked, resolved)

    def difference(self, subject: str, asked: Recipe, resolved: Recipe) -> str:
        """A sentence on the picks that were made after `asked` left the panel, and that `resolved` does not have."""
        earlier_fields = asked.picked_in[1] if asked.picked_in else {}
        changes = []
        for name, in_panel in self._panel_fields.items():
            in_use = getattr(resolved, name)
            if in_panel not in (earlier_fields.get(name), in_use):
                then, now = value_in_words(in_use), value_in_words(in_panel)
                changes.append(f'"{FIELD_LABELS[name]}" was {then}, and is now {now}')
        if not changes:
            return ""
        return f"{subject} differs from the panel: {'; '.join(changes)}. To use the panel's settings, {self._advice}."
