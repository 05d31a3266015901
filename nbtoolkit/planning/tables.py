"""`FitTable`: plans for several models on several machines, side by side."""

from __future__ import annotations

from collections import Counter

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import message_of
from nbtoolkit.common.units import format_bytes
from nbtoolkit.hardware import Machine
from nbtoolkit.hardware.choices import usable_devices
from nbtoolkit.planning.limits import Occupancy
from nbtoolkit.planning.plans import Plan
from nbtoolkit.planning.resolving import make_plan
from nbtoolkit.planning.timing import rough_seconds
from nbtoolkit.planning.workload import assumed_rows
from nbtoolkit.pretrained.hub import suggested_config
from nbtoolkit.recipe import Recipe

_MEMORY_LEGEND = (
    "Each size is the least memory that the model trains in: in 4 bits and with checkpointing, where those are allowed."
)


class FitTable:
    """A table with a row for each recipe and a column for each machine. `table[row, column]` is a Plan.

    A cell that cannot be planned shows why, and indexing it raises that error.
    """

    def __init__(self, recipes: list[Recipe], machines: list[tuple[Machine, Occupancy]]) -> None:
        self._header = ["Model"] + [_heading(machine) for machine, _ in machines]
        self._models = [recipe.model for recipe in recipes]
        self.cells: list[list[Plan | ToolkitError]] = []
        for recipe in recipes:
            self.cells.append([_plan_or_error(recipe, machine, occupancy) for machine, occupancy in machines])

    def __getitem__(self, place: tuple[int, int]) -> Plan:
        cell = self.cells[place[0]][place[1]]
        if isinstance(cell, ToolkitError):
            raise cell
        return cell

    def __repr__(self) -> str:
        return "\n".join([markup.text_table(self._rows(), self._header), *self._legend(), *self._problems()])

    def _repr_html_(self) -> str:
        notices = [markup.notice("warning", problem) for problem in self._problems()]
        legend = markup.muted(" ".join(self._legend()))
        return markup.card("Will it fit?", markup.table(self._rows(), self._header), legend, *notices)

    def _legend(self) -> list[str]:
        """What the sizes mean, and which work the times are for."""
        plans = [cell for row in self.cells for cell in row if isinstance(cell, Plan) and cell.fits]
        if not plans:
            return [_MEMORY_LEGEND]
        rows = {assumed_rows(plan.settings) for plan in plans}
        lengths = {plan.max_length for plan in plans}
        return [
            _MEMORY_LEGEND,
            f"Each time is an estimate for {_either(rows)} rows of {_either(lengths)} tokens, by the fastest plan that "
            "fits. That plan may use more memory, and what it gives up follows the time.",
        ]

    def _rows(self) -> list[list[str]]:
        return [[model, *map(in_brief, cells)] for model, cells in zip(self._models, self.cells, strict=True)]

    def _problems(self) -> list[str]:
        """The message of each distinct error."""
        messages: list[str] = []
        for row in self.cells:
            messages += [message_of(cell) for cell in row if isinstance(cell, ToolkitError)]
        return list(dict.fromkeys(messages))


def in_brief(plan: Plan | ToolkitError, *, timed: bool = True) -> str:
    """The text of a cell: the least memory that a model needs, the time, and what the plan gives up to fit."""
    if isinstance(plan, ToolkitError):
        return "? unknown"
    least = format_bytes(plan.memory.least_bytes)
    if not plan.fits:
        lacks_memory = plan.memory.least_bytes > plan.memory.available_bytes
        return f"✕ does not fit, needs {least}" if lacks_memory else "✕ does not fit"
    seconds = plan.seconds if timed else None
    compromises = {
        "on the CPU": plan.device == "cpu",
        plan.quantization: plan.quantization != "none",
        "checkpointing": plan.gradient_checkpointing and not plan.offload,
        f"{len(plan.devices)} GPUs": len(plan.devices) > 1,
        "offload": plan.offload,
    }
    made = [words for words, applies in compromises.items() if applies]
    time = [f"about {rough_seconds(seconds)}"] if seconds else []
    return ", ".join([f"✓ {least}", *time, *made])


def _either(numbers: set[int]) -> str:
    return " or ".join(f"{number:,}" for number in sorted(numbers))


def _heading(machine: Machine) -> str:
    """The machine's name with the GPUs that a plan can use there, or else with its RAM."""
    counts = Counter(f"{gpu.name} ({format_bytes(gpu.total_bytes)})" for gpu in usable_devices(machine))
    if not counts:
        return f"{machine.label}: CPU ({format_bytes(machine.cpu.total_bytes)})"
    gpus = [f"{count} of {gpu}" if count > 1 else gpu for gpu, count in counts.items()]
    cards = ", ".join(gpus)
    return cards if cards.startswith(f"{machine.label} (") else f"{machine.label}: {cards}"


def _plan_or_error(recipe: Recipe, machine: Machine, occupancy: Occupancy) -> Plan | ToolkitError:
    try:
        return make_plan(recipe, None, machine, occupancy, config=suggested_config(recipe.model))
    except ToolkitError as error:
        return error
