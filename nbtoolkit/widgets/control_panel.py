"""`ControlPanel`: all the settings of a fine-tune in one panel, with the plan that follows from them.

Settings are typed as text, so that "auto" and 2e-4 can be written and the Recipe is the one judge of a value. What is
typed into a box is called its entry.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import uuid
from collections.abc import Callable, Collection
from dataclasses import asdict
from typing import TYPE_CHECKING

import ipywidgets
import traitlets

from nbtoolkit import hardware
from nbtoolkit.common import kernel, markup
from nbtoolkit.common.errors import ToolkitError, count
from nbtoolkit.common.files import PathLike
from nbtoolkit.common.messages import message_of
from nbtoolkit.pretrained import hub
from nbtoolkit.recipe import FIELDS, LABELS, Recipe, parse_value
from nbtoolkit.widgets.base import (
    PAST_THE_LABELS,
    batched_updates,
    close_all,
    fitted_button,
    hidden_line,
    labelled,
    set_notice,
    wrapping_row,
)
from nbtoolkit.widgets.panel_links import link_named
from nbtoolkit.widgets.pickers import MachineLike
from nbtoolkit.widgets.picks import Picks, PicksFile
from nbtoolkit.widgets.plan_view import PlanView
from nbtoolkit.widgets.setting_labels import FIELD_LABELS, MORE_GROUPS, MORE_LABELS
from nbtoolkit.widgets.setup_panel import PickersPanel
from nbtoolkit.widgets.wording import MORE_SETTINGS, for_widgets, value_in_words

if TYPE_CHECKING:
    from nbtoolkit.data import Data
    from nbtoolkit.planning import Plan

_DECIMAL_COMMA = re.compile(r"\d*,\d+")

# For each notebook cell: its latest execution, and how many panels that has made.
_panels_in_cell: dict[str, tuple[int, int]] = {}


class ControlPanel(PickersPanel):
    """Controls for every Recipe field, with the plan and the memory gauge. `value` is the Recipe, and `plan` its plan.

    model: a model's name or folder, or a Recipe to start from.
    data: the rows to plan for.
    machine: another computer than this one: a Machine, its file, or a name such as "colab-t4".
    processes: show the plan for a `launch` with so many. With several GPUs, the panel has a choice for it.
    remember: a file's name. The picks come back from it when the cell runs again, unless their argument was edited.
    fields: Recipe fields to start from.

    >>> panel = nbt.ControlPanel(model=recipe.model, data=data, lora_rank=8)
    >>> panel.value
    """

    value = traitlets.Any()
    data = traitlets.Any(None)

    def __init__(
        self,
        *,
        model: str | Recipe = hub.EXAMPLE,
        data: Data | None = None,
        machine: MachineLike = None,
        processes: int = 1,
        remember: PathLike | Picks | None = None,
        **fields: object,
    ) -> None:
        recipe = model if isinstance(model, Recipe) else Recipe(model)
        self._recipe_in_code = recipe.replace(**fields)
        processes = count("processes", processes)
        self.picks = _open_picks(remember, self._recipe_in_code, fields)
        super().__init__()
        self.link = link_named(_link_key(self.picks))
        self._has_planned = False
        self._make_controls(None if machine is None else hardware.named_machine(machine, devices=processes), processes)
        self.link.refused = {}
        self.data = data
        self.value = self._recipe_in_code

        # While the panel itself writes to its controls, their changes are not the user's edits.
        self._is_writing = True
        for name, control in self._controls().items():
            self._observe_edits(name, control)
        self.picks.restore(self._restore, FIELD_LABELS)
        self._write_controls()

        self.observe(self._on_value_or_data, ["value", "data"])
        self.device.observe(self._on_machine, "machine")
        self.view.processes.observe(lambda change: self._replan(), "value")
        self.gauge.bar.observe(lambda change: self.view.refresh(), "value")
        self.picks.reset.on_click(self.guarded(self._reset))
        self.link.watchers["panel"] = self._draw_outdated
        self.link.changed()
        self._lay_out()
        self._plan_after_cell()

    @property
    def plan(self) -> Plan | None:
        """The plan on show, or None if the settings cannot be planned."""
        if not self._has_planned:
            self._replan()
        return self.view.plan

    def summary(self) -> str:
        if self.value is None:
            return "ControlPanel"
        rows = [["Model", self.value.model]]
        rows += self._picker_rows()
        rows += [[label, getattr(self.value, name)] for name, label in LABELS.items()]
        for name, label in MORE_LABELS.items():
            if _is_set(self.value, name):
                rows.append([f"{label} ({name})", value_in_words(getattr(self.value, name))])
        lines = [markup.text_table(rows), *self.link.refused.values(), self.link.warning(), repr(self.view)]
        return "\n".join(line for line in lines if line)

    def close(self) -> None:
        # The link is absent if the constructor refused its arguments.
        if hasattr(self, "link") and self.link.watchers.get("panel") == self._draw_outdated:
            del self.link.watchers["panel"]
        super().close()

    @traitlets.validate("value")
    def _check_value(self, proposal: traitlets.Bunch) -> Recipe:
        if not isinstance(proposal.value, Recipe):
            raise ToolkitError(f"A ControlPanel's value is a Recipe, not {proposal.value!r:.60}.")
        return self.link.marked(proposal.value)

    # Making the controls

    def _make_controls(self, machine: MachineLike, processes: int) -> None:
        self._make_pickers(machine, asdict(self._recipe_in_code))
        self.quantization.resolve_auto = lambda: self.plan.quantization if self.plan else "none"
        self.view = PlanView(self.gauge, processes)
        self.view.offer_processes(self.device.machine)

        self.model = labelled(ipywidgets.Combobox, "Model", options=hub.SUGGESTED, continuous_update=False)
        self.settings = {
            name: labelled(ipywidgets.Text, label, continuous_update=False) for name, label in LABELS.items()
        }
        self._boxes = {"model": self.model, **self.settings}
        self._refusals = {name: hidden_line() for name in self._boxes}
        self.more = MoreSettings(self._add_box)
        self.outdated = hidden_line()
        self._epochs_unused = hidden_line()

    def _add_box(self, name: str, box: ipywidgets.Text) -> ipywidgets.HTML:
        """Take over a new box of "More settings", and return the line that says why its entry is refused."""
        self.settings[name] = box
        self._boxes[name] = box
        self._refusals[name] = hidden_line()
        self._observe_edits(name, box)
        return self._refusals[name]

    def _observe_edits(self, name: str, control: ipywidgets.Widget) -> None:
        control.observe(self.guarded(functools.partial(self._on_edit, name)), "value")

    def _controls(self) -> dict[str, ipywidgets.Widget]:
        """The text boxes and the pickers, by their Recipe fields."""
        return {**self._boxes, **self._pickers}

    def _lay_out(self) -> None:
        cells = {name: ipywidgets.VBox([self._boxes[name], self._refusals[name]]) for name in ("model", *LABELS)}
        cells["epochs"].children += (self._epochs_unused,)
        grid_layout = {"grid_template_columns": "repeat(auto-fill, 258px)", "max_width": "800px"}
        grid = ipywidgets.GridBox([cells[name] for name in LABELS], layout=grid_layout)
        self.show(self.picks, cells["model"], *self._pickers.values(), grid, self.more, self.outdated, self.view)

    # From the controls to the Recipe

    def _on_edit(self, name: str, change: traitlets.Bunch) -> None:
        if self._is_writing:
            return
        before = self.value
        self._apply_entry(name, change.new.strip())
        if self.value == before:  # Otherwise `_on_value_or_data` has done this.
            self._after_change()

    def _apply_entry(self, name: str, entry: str) -> None:
        """Put an entry into the Recipe.

        One that is refused stays in its box with the reason, and blocks every call that would use the panel's value.
        """
        self.link.refused.pop(name, None)
        try:
            self.value = self.value.replace(**{name: _parse_entry(name, entry)})
        except ToolkitError as error:
            # The reason begins with the box's label, which needs no quotes right under that box.
            label = FIELD_LABELS[name]
            reason = for_widgets(message_of(error)).replace(f'"{label}"', label, 1)
            if _DECIMAL_COMMA.fullmatch(entry):
                reason += " Write numbers without commas, as in 0.001 or 2048."
            self.link.refused[name] = reason

    def _restore(self, name: str, value: object) -> None:
        """Apply a remembered pick. Text goes through its box, because it may be an entry that was refused."""
        if name in MORE_LABELS and isinstance(value, str):
            self.more.show_row(name)
        if name in self._boxes:
            entry = _as_entry(tuple(value) if isinstance(value, list) else value)
            self._boxes[name].value = entry
            self._apply_entry(name, entry)
            return
        if name in self._pickers:
            self._pickers[name].value = value  # It refuses what this machine cannot do.
        self.value = self.value.replace(**{name: value})

    def _reset(self, button: object) -> None:
        self.link.refused.clear()
        self.value = self._recipe_in_code
        self._after_change()

    # From the Recipe to the controls

    def _on_value_or_data(self, change: traitlets.Bunch) -> None:
        with batched_updates():
            if change.name == "value":
                # A value from code takes the place of a refused entry.
                for name in self._boxes:
                    if getattr(change.old, name) != getattr(change.new, name):
                        self.link.refused.pop(name, None)
                self.guarded(self._after_change)()
            self._replan()

    def _after_change(self) -> None:
        """Remember the picks, tell the link's watchers, and bring the controls up to date."""
        picked = {
            name: value for name, value in asdict(self.value).items() if value != getattr(self._recipe_in_code, name)
        }
        refused_entries = {name: self._boxes[name].value for name in self.link.refused}
        self.picks.keep(picked | refused_entries, FIELD_LABELS)
        self.link.changed()
        self._write_controls()

    def _write_controls(self) -> None:
        recipe = self.value
        refused = self.link.refused
        self._is_writing = True
        try:
            self.more.draw(recipe, refused)
            unused = f'Not used while "{MORE_LABELS["max_steps"]}" is {recipe.max_steps}, below.'
            set_notice(self._epochs_unused, "warning", unused if recipe.max_steps else "")
            for name, line in self._refusals.items():
                reason = f"{refused[name]} Nothing trains until it is corrected." if name in refused else ""
                set_notice(line, "error", reason)
            for name, control in self._controls().items():
                entry = _as_entry(getattr(recipe, name))
                if control.value != entry and name not in refused:
                    control.value = entry
        finally:
            self._is_writing = False

    def _draw_outdated(self) -> None:
        set_notice(self.outdated, "warning", self.link.warning())

    # Planning

    def _plan_after_cell(self) -> None:
        """Make the first plan. It imports transformers, which takes seconds, so a notebook shows the panel first."""
        if not kernel.in_notebook():
            self._replan()
            return
        events = kernel.shell().events

        def after_cell(*result: object) -> None:
            events.unregister("post_run_cell", after_cell)
            if not self._has_planned:
                with batched_updates():
                    self._replan()

        events.register("post_run_cell", after_cell)

    def _on_machine(self, change: object) -> None:
        self.view.offer_processes(self.device.machine)
        if self._has_planned:
            self._replan()

    def _replan(self) -> None:
        self._has_planned = True
        self.view.update(self.value, self.data, None if self._is_this_computer else self.device.machine)
        plan = self.view.plan
        is_on_one_device = plan and len(plan.devices) == 1 and plan.processes == 1
        self.gauge.predicted_peak = plan.memory.peak_bytes if plan and is_on_one_device else None
        self.dtype.model_type = plan.blueprint.model_type if plan else None


class MoreSettings(ipywidgets.VBox):
    """The Recipe fields that have no control of their own. Each is shown while it is set, so that none acts unseen.

    The dropdown lists them by group, each with its name in code. Choosing a group's title shows all of its fields.
    A field's row is made when it is first needed. `add_box` then receives its box, and returns the line for refusals.
    """

    def __init__(self, add_box: Callable[[str, ipywidgets.Text], ipywidgets.HTML]) -> None:
        self._add_box = add_box
        self._rows: dict[str, ipywidgets.VBox] = {}
        self._boxes: dict[str, ipywidgets.Text] = {}
        self._headings = {
            title: ipywidgets.HTML(markup.tag("b", title), layout={"margin": PAST_THE_LABELS}) for title in MORE_GROUPS
        }
        # The fields that the user has asked to see. They stay on show at their defaults too.
        self._chosen: set[str] = set()
        self.clear_buttons: dict[str, ipywidgets.Button] = {}
        options = [("Choose a setting, or a whole group", "")]
        for title, labels in MORE_GROUPS.items():
            options.append((title.upper(), title))
            options += [(f"    {label} ({name})", name) for name, label in labels.items()]
        self.choice = labelled(ipywidgets.Dropdown, MORE_SETTINGS, options=options)
        self.choice.observe(self._on_choice, "value")
        self._shown: set[str] = set()
        super().__init__([self.choice])

    def draw(self, recipe: Recipe, refused: Collection[str]) -> None:
        """Show the fields that are set, were chosen or have a refused entry, and hide the others."""
        self._show_only({name for name in MORE_LABELS if _is_set(recipe, name) or name in refused} | self._chosen)

    def show_row(self, name: str) -> None:
        self._show_only(self._shown | {name})

    def close(self) -> None:
        for widget in (*self._headings.values(), *self._rows.values()):
            close_all(widget)
        super().close()

    def static_html(self) -> markup.Html:
        lines = [
            markup.tag("div", markup.tag("b", label, ": "), value_in_words(self._boxes[name].value))
            for name, label in MORE_LABELS.items()
            if name in self._shown
        ]
        return markup.tag("div", *lines)

    def _show_only(self, names: set[str]) -> None:
        """Lay out the rows of these fields, under the titles of their groups."""
        self._shown = names
        for name in names - self._rows.keys():
            self._rows[name] = self._make_row(name)
        children = [self.choice]
        for title, labels in MORE_GROUPS.items():
            if rows := [self._rows[name] for name in labels if name in names]:
                children += [self._headings[title], *rows]
        self.children = children

    def _make_row(self, name: str) -> ipywidgets.VBox:
        label = MORE_LABELS[name]
        default = _as_entry(FIELDS[name].default)
        box = labelled(ipywidgets.Text, label, value=default, placeholder="not set", continuous_update=False)
        box.style.description_width = "170px"
        box.layout.flex = "0 0 340px"
        self._boxes[name] = box
        clear = fitted_button("Clear", tooltip="Go back to the default, and hide this setting")
        clear.layout.flex = "none"
        clear.on_click(lambda _: self._clear(name))
        self.clear_buttons[name] = clear
        about = markup.muted(markup.prose(f"`{name}` {FIELDS[name].metadata['help']}"))
        help_text = ipywidgets.HTML(about, layout={"align_self": "center", "flex": "1 1 150px", "margin": "2px 8px"})
        refusal = self._add_box(name, box)
        return ipywidgets.VBox([wrapping_row([box, clear, help_text]), refusal], layout={"margin": PAST_THE_LABELS})

    def _on_choice(self, change: traitlets.Bunch) -> None:
        if change.new:
            self._chosen.update(MORE_GROUPS.get(change.new, [change.new]))
            self._show_only(self._shown | self._chosen)
            self.choice.index = 0

    def _clear(self, name: str) -> None:
        self._chosen.discard(name)
        self._boxes[name].value = _as_entry(FIELDS[name].default)
        self._show_only(self._shown - {name})


def _open_picks(remember: PathLike | Picks | None, recipe: Recipe, keywords: Collection[str]) -> Picks:
    """The Picks that `remember` asks for. A field counts as given in code if it is a keyword or is not the default."""
    if remember is None:
        return Picks()
    if isinstance(remember, Picks):
        return remember
    in_code = {name: value for name, value in asdict(recipe).items() if name in keywords or _is_set(recipe, name)}
    return PicksFile(remember, "ControlPanel", in_code, FIELD_LABELS)


def _link_key(picks: Picks) -> str:
    """The key of a new panel's link. It is that of the panel which its cell made before, or with the same picks."""
    cell = kernel.current_cell()
    if cell is None:
        key = uuid.uuid4().hex
    else:
        execution, made = _panels_in_cell.get(cell.identity, (None, 0))
        number = made if execution == cell.execution else 0
        _panels_in_cell[cell.identity] = (cell.execution, number + 1)
        key = f"{cell.identity} {number}"
    return os.path.abspath(picks.shown_path) if picks.shown_path else key


def _is_set(recipe: Recipe, name: str) -> bool:
    """Whether a field differs from its default."""
    return getattr(recipe, name) != FIELDS[name].default


def _as_entry(value: object) -> str:
    """A field's value as the text in its box. `_parse_entry` reads it back."""
    if isinstance(value, tuple):
        with_commas = ", ".join(value)
        reads_back = _parse_list(with_commas) == list(value)
        return with_commas if reads_back else json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        return json.dumps(value) if value else ""
    return "" if value is None else str(value)


def _parse_entry(name: str, entry: str) -> object:
    """The value that a box's text stands for. It is not checked here."""
    if name in MORE_LABELS and entry in ("", "None"):
        return FIELDS[name].default
    if name in ("new_tokens", "rewards"):
        return _parse_list(entry)
    if FIELDS[name].type in ("str", "str | None"):
        return entry
    return parse_value(entry)


def _parse_list(entry: str) -> object:
    """Read a JSON list, or texts with commas between them. A reward's pattern runs to the end, commas and all."""
    if entry.startswith('["'):
        with contextlib.suppress(ValueError):
            return json.loads(entry)
    before_pattern, prefix, pattern = entry.partition("pattern:")
    items = [*before_pattern.split(","), prefix + pattern]
    return [item.strip() for item in items if item.strip()]
