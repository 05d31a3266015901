"""The plan for a control panel's settings, and which of the suggested models would fit with them."""

from __future__ import annotations

from collections.abc import Container
from typing import TYPE_CHECKING

import ipywidgets

from nbtoolkit import hardware
from nbtoolkit.common import markup
from nbtoolkit.common.units import format_bytes
from nbtoolkit.hardware import Machine
from nbtoolkit.pretrained.hub import SUGGESTED
from nbtoolkit.recipe import Recipe
from nbtoolkit.widgets.base import Panel, hidden_line, labelled, set_visible, wrapping_row
from nbtoolkit.widgets.gauge import MemoryGauge
from nbtoolkit.widgets.setting_labels import FIELD_LABELS
from nbtoolkit.widgets.wording import for_widgets, value_in_words

if TYPE_CHECKING:
    from nbtoolkit.data import Data
    from nbtoolkit.planning import Plan


class PlanView(Panel):
    """A plan's verdict and time above the panel's gauge, with buttons that unfold its reasons, memory and models.

    Where there are several GPUs, `processes` chooses between the plan for `train` and those for `launch`.
    """

    plan: Plan | None = None

    def __init__(self, gauge: MemoryGauge, processes: int = 1) -> None:
        super().__init__()
        self.layout.margin = "10px 0 0"
        self.processes = labelled(ipywidgets.Dropdown, "Plan for", options=_launches(processes), value=processes)
        set_visible(self.processes, processes > 1)
        self.verdict = ipywidgets.HTML(markup.muted("Reading the model's config…"))
        self.reasons = hidden_line()
        self.memory = hidden_line()
        self.suggestions = hidden_line()
        toggles = [
            _toggle_for(self.reasons, "Why these settings"),
            _toggle_for(self.memory, "What takes the memory"),
            _toggle_for(self.suggestions, "Which other models fit"),
        ]
        buttons = wrapping_row(toggles, margin="6px 0 0")
        self.show(self.processes, self.verdict, gauge, buttons, self.reasons, self.memory, self.suggestions)

    def concern(self, known: Container[str]) -> str:
        """Why the plan does not fit, or else its first warning that is not `known`. Empty if there is neither."""
        if self.plan is None:
            return ""
        if not self.plan.fits:
            return for_widgets(self.plan.verdict)
        return next((for_widgets(warning) for warning in self.plan.warnings if warning not in known), "")

    def update(self, recipe: Recipe, data: Data | None, machine: Machine | None) -> None:
        """Plan again, and show the plan or the error. `machine` is None for this computer as it is now."""
        self.plan = None
        self.guarded(self._plan_and_draw)(recipe, data, machine or hardware.probe(trials=False))
        if self.plan is None:
            for line in (self.verdict, self.reasons, self.memory):
                line.value = ""

    def offer_processes(self, machine: Machine) -> None:
        """Offer a process for each of the machine's GPUs, and keep the choice."""
        chosen = self.processes.value
        most = max(chosen, sum(not gpu.integrated for gpu in hardware.usable_devices(machine)))
        if most > len(self.processes.options):
            self.processes.options = _launches(most)
            self.processes.value = chosen
            set_visible(self.processes, True)

    def refresh(self) -> None:
        """Draw the same plan again: its time follows the steps that have been measured."""
        plan = self.plan  # The gauge's thread calls this, also while `update` replaces the plan.
        if plan:
            self.verdict.value = _verdict_html(plan)

    def summary(self) -> str:
        return self.plan.verdict if self.plan else ""

    def _plan_and_draw(self, recipe: Recipe, data: Data | None, machine: Machine) -> None:
        from nbtoolkit.model.loaded_models import occupancy
        from nbtoolkit.planning import Ranks, make_plan

        try:
            self.plan = make_plan(recipe, data, machine, occupancy(machine), ranks=Ranks(self.processes.value))
            self.reasons.value = _reasons_html(self.plan)
            self.memory.value = _memory_html(self.plan)
            self.refresh()
        finally:
            self._draw_suggestions(recipe, machine)

    def _draw_suggestions(self, recipe: Recipe, machine: Machine) -> None:
        """List which suggested models fit with the same settings. Their times would take further trials."""
        from nbtoolkit.model.loaded_models import occupancy
        from nbtoolkit.planning.tables import FitTable, in_brief

        max_length = self.plan.max_length if self.plan else recipe.max_length
        # With new tokens, each plan would download its model's tokenizer.
        shared_settings = recipe.replace(revision=None, max_length=max_length, new_tokens=())
        recipes = [shared_settings.replace(model=name) for name in SUGGESTED]
        table = FitTable(recipes, [(machine, occupancy(machine))])
        rows = [(name, in_brief(plans[0], timed=False)) for name, plans in zip(SUGGESTED, table.cells, strict=True)]
        self.suggestions.value = markup.table(
            rows, ("Model", "Whether it fits with these settings, and the least memory that it needs")
        )


def _launches(most: int) -> list[tuple[str, int]]:
    return [("train: one process", 1), *((f"launch: {count} processes", count) for count in range(2, most + 1))]


def _verdict_html(plan: Plan) -> markup.Html:
    """Whether the plan fits, its warnings, its time, and the size of the model and of the run."""
    lines = [markup.notice("ok" if plan.fits else "error", for_widgets(plan.verdict))]
    # The device picker has this warning already.
    is_on_cpu_unasked = plan.recipe.device == "auto" and plan.device == "cpu"
    of_the_picker = hardware.cpu_fallback_warning(plan.machine) if is_on_cpu_unasked else None
    lines += [markup.notice("warning", for_widgets(warning)) for warning in plan.warnings if warning != of_the_picker]
    if plan.fits:
        lines.append(markup.notice("info", plan.to_dict()["time"]))
    count = plan.blueprint.anatomy.parameters
    size = f"{count / 1e9:.3g} billion" if count >= 999.5e6 else f"{count / 1e6:.3g} million"
    sizes = [f"The model has {size} parameters"]
    if plan.memory.download_bytes:
        sizes.append(f"{format_bytes(plan.memory.download_bytes)} must be downloaded")
    if plan.steps:
        sizes.append(f"training takes {plan.steps:,} steps")
    lines.append(markup.notice("info", "; ".join(sizes) + "."))
    if plan.export_note:
        lines.append(markup.notice("info", plan.export_note))
    return markup.tag("div", *lines)


def _reasons_html(plan: Plan) -> markup.Html:
    """A table of the settings that the plan decided, by their labels."""
    rows = []
    for name, label in FIELD_LABELS.items():
        if name in plan.reasons:
            value = plan.devices if name == "device" else getattr(plan, name)
            rows.append((label, value_in_words(value), markup.prose(for_widgets(plan.reasons[name]))))
    return markup.table(rows, ("Setting", "Value", "Why"))


def _memory_html(plan: Plan) -> markup.Html:
    """A table of the parts of the plan's memory."""
    memory = plan.memory
    totals = {
        "Predicted peak in training": memory.peak_bytes,
        "Peak while loading": memory.loading_bytes,
        "RAM besides": memory.host_bytes,
        f"RAM for all {plan.processes} processes": memory.node_ram_bytes if plan.processes > 1 else 0,
        "Available": memory.available_bytes,
    }
    rows: list[tuple[str, str]] = [(name, format_bytes(size)) for name, size in memory.parts().items()]
    rows += [(markup.tag("b", name), format_bytes(size)) for name, size in totals.items() if size]
    return markup.table(rows, ("Memory" if plan.processes == 1 else "Memory of each process", "Size"))


def _toggle_for(content: ipywidgets.HTML, label: str) -> ipywidgets.ToggleButton:
    """Make a button that shows and hides `content`. An Accordion breaks on Colab (colabtools issue 3571)."""
    button = ipywidgets.ToggleButton(description=label, layout={"width": "auto"})
    button.observe(lambda change: set_visible(content, change.new), "value")
    return button
