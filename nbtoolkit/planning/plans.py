"""`Plan`: a Recipe with every "auto" resolved for one Machine, and how it is shown as text and as HTML."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbtoolkit.adapters.peft_adapter import PeftAdapter
from nbtoolkit.common import markup
from nbtoolkit.common.names import FOUR_BIT
from nbtoolkit.common.units import format_bytes
from nbtoolkit.data import Data
from nbtoolkit.data.report import Report
from nbtoolkit.hardware import Machine
from nbtoolkit.hardware.setup import PipelineSetup, Setup
from nbtoolkit.planning.advice import Advisor
from nbtoolkit.planning.anatomy import Anatomy
from nbtoolkit.planning.footprint import Memory
from nbtoolkit.planning.ranks import Ranks
from nbtoolkit.planning.timing import RunTimer, TimeEstimate, rough_seconds
from nbtoolkit.planning.workload import Workload, assumed_rows
from nbtoolkit.recipe import FIELDS, Recipe
from nbtoolkit.step.options import SpeedUps, StepOptions

_COLOURS = {
    "Weights": markup.BLUE,
    "Adapter and optimiser": markup.PURPLE,
    "Activations": markup.GREEN,
    "Logits": markup.AMBER,
}
_HEADER = ("Setting", "Value", "Why")


class _MeasuredSpeed(NamedTuple):
    machine: Machine
    tokens_per_second: float
    token_cost: float
    """How much work each of that run's tokens was."""


# The speed of this process's latest run of each kind.
_speeds: dict[tuple[object, ...], _MeasuredSpeed] = {}


@dataclass(frozen=True)
class Blueprint:
    """The private part of a Plan: the details that loading and training need from planning."""

    source: str
    """The model's Hub name, or its folder as an absolute path, which a change of the working folder leaves valid."""
    data: Data | None
    model_type: str
    anatomy: Anatomy
    work: Workload
    options: StepOptions
    """Which parts of the fast step are used: packing, fused layers and their kernels."""
    speed_ups: SpeedUps
    """What left-over memory is spent on, such as fewer checkpoints."""
    peft_targets: tuple[str, ...]
    """The names of the layers to adapt, as peft takes them."""
    device_map: dict[str, str]
    """The `device_map` of a model that is split over several devices. Otherwise it is empty."""
    unquantized_fits: bool
    """Whether there is room to load the full weights first, and to quantize them later."""
    guards_fp16: bool
    """Whether only the weights and their matmuls are fp16, and all else fp32, for a model that overflows fp16."""
    embeddings_in_ram: bool
    """Whether the embedding tables stay in RAM."""
    start: PeftAdapter | None
    """The adapter of `start_from`."""


@dataclass(frozen=True, repr=False)
class Plan:
    """How a Recipe will be trained on one Machine, whether it fits in memory, and how long it takes. `plan` makes one.

    Every Recipe field is an attribute, with its resolved value: ``plan.dtype`` is never "auto".
    `image_size` is resolved only for rows with images.

    >>> plan = nbt.plan(recipe, data)
    >>> plan.fits, plan.dtype, plan.reasons["dtype"], plan.memory.peak_bytes
    >>> plan.seconds, plan.seconds_range
    """

    recipe: Recipe
    """The recipe as it was asked for."""
    settings: Recipe
    """The recipe with every "auto" resolved."""
    machine: Machine
    ranks: Ranks
    reasons: dict[str, str]
    """Why each setting has its value. Like the verdict and the warnings, a reason may be a Message."""
    memory: Memory
    fits: bool
    advisor: Advisor = dataclasses.field(compare=False)
    warnings: tuple[str, ...]
    report: Report | None
    """What tokenising the data found; None without data."""
    blueprint: Blueprint
    export_note: str = ""
    """A line that says why the model cannot be exported as GGUF. It is empty if nothing speaks against that."""

    def __getattr__(self, name: str) -> Any:
        if name not in FIELDS:
            raise AttributeError(f"'Plan' object has no attribute {name!r}")
        return getattr(self.settings, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *FIELDS]

    @functools.cached_property
    def verdict(self) -> str:
        """A sentence on whether it fits; if not, by how much and what would. The search waits until it is asked for."""
        return self.advisor.verdict()

    @property
    def processes(self) -> int:
        """The processes on each node. `memory` is that of one of them."""
        return self.ranks.per_node

    @property
    def devices(self) -> tuple[str, ...]:
        """The devices that hold the model. There are several if its layers are split."""
        return tuple(dict.fromkeys([self.device, *self.blueprint.device_map.values()]))

    @property
    def setup(self) -> Setup:
        """The device, dtype and quantization as stock objects, for your own code. A split model's is its first card."""
        if self.blueprint.guards_fp16 and self.recipe.dtype == "auto":  # Stock code has no such guard, so it gets fp32.
            return Setup(self.device, "auto", self.quantization, self.machine, model_type=self.blueprint.model_type)
        return PipelineSetup.resolved(self.settings, self.machine, self.reasons, self.blueprint.model_type)

    @property
    def compute_dtype(self) -> str:
        """The dtype of the activations."""
        return "fp32" if self.blueprint.guards_fp16 else str(self.dtype)

    @property
    def has_quantized_experts(self) -> bool:
        """Whether the model has experts that are stored in 4 bits."""
        has_experts = bool(self.blueprint.anatomy.expert_names)
        return has_experts and self.quantize_experts and self.quantization in FOUR_BIT

    @property
    def steps(self) -> int | None:
        """The number of optimiser steps. None without data or `max_steps`."""
        return self.blueprint.work.steps

    @property
    def seconds(self) -> float | None:
        """How long the steps and the answers of `replay` will take. Loading, saving and evaluations come on top.

        On this computer it comes from a brief trial, until steps of this kind have run. For another it comes from the
        card's published rates, and is None if no card like it is known. Without data it is for `max_steps` steps, or
        else for 1,000 rows, of `max_length` tokens.
        """
        time = self._time()
        return time.seconds if time else None

    @property
    def seconds_range(self) -> tuple[float, float] | None:
        """The least and the most that `seconds` is likely to turn out."""
        time = self._time()
        return (time.least, time.most) if time else None

    def to_dict(self) -> dict[str, Any]:
        """The resolved settings, the reasons and the estimates of memory and time, as values that JSON takes."""
        memory = dataclasses.asdict(self.memory)
        memory["peak_bytes"] = self.memory.peak_bytes
        memory["required_bytes"] = self.memory.required_bytes
        outcome = {name: getattr(self, name) for name in ("devices", "steps", "fits", "verdict", "warnings", "reasons")}
        outcome |= {"processes": self.processes, "nodes": self.ranks.nodes}
        time = {"seconds": self.seconds, "seconds_range": self.seconds_range, "time": self._time_in_words()}
        return dataclasses.asdict(self.settings) | outcome | time | {"memory": memory, "export_note": self.export_note}

    def summary_html(self) -> markup.Html:
        """The verdict, the warnings, a bar of the memory, and the time."""
        notices = [markup.notice("ok" if self.fits else "error", self.verdict)]
        notices += [markup.notice("warning", warning) for warning in self.warnings]
        time = markup.tag("div", self._time_in_words() if self.fits else "", style="margin:4px 0")
        remarks = [markup.muted(line) for line in self._remarks()]
        return markup.tag("div", *notices, _memory_bar(self.memory), time, *remarks)

    def reasons_html(self) -> markup.Html:
        """A table of the settings, with the reason for each."""
        return markup.table([(name, value, markup.prose(why)) for name, value, why in self._reason_rows()], _HEADER)

    def _repr_html_(self) -> str:
        return markup.card(self._title(), self.summary_html(), self.reasons_html())

    def __repr__(self) -> str:
        parts = ", ".join(f"{name.lower()} {format_bytes(size)}" for name, size in self.memory.parts().items())
        table = markup.text_table(self._reason_rows(), _HEADER)
        time = [self._time_in_words()] if self.fits else []
        lines = [self._title(), self.verdict, f"Memory: {parts}.", *time, *self._remarks(), "", table]
        lines += [f"Warning: {warning}" for warning in self.warnings]
        return "\n".join(lines)

    def _title(self) -> str:
        ranks = self.ranks
        nodes = f" on {ranks.nodes} nodes" if ranks.nodes > 1 else ""
        processes = f" · each of {ranks.world_size} processes{nodes}" if ranks.world_size > 1 else ""
        return f"Plan for {self.model} · {self.machine.label}{processes}"

    def _reason_rows(self) -> list[tuple[str, str, str]]:
        values = {name: getattr(self, name) for name in FIELDS if name in self.reasons}
        values["device"] = self.devices
        rows = []
        for name, value in values.items():
            shown = ", ".join(value) if isinstance(value, tuple) else str(value)
            rows.append((name, shown, self.reasons[name]))
        return rows

    def _remarks(self) -> list[str]:
        return [line for line in (self._figures(), self.export_note) if line]

    def _figures(self) -> str:
        """One line with the model's size, the memory besides training's, and the length of the run."""
        images = self.blueprint.work.images
        count = self.blueprint.anatomy.parameters + (images.tower.parameters if images else 0)
        size = f"{count / 1e9:.3g} billion" if count >= 999.5e6 else f"{count / 1e6:.3g} million"
        figures = [f"{size} parameters"]
        other_memory = {
            "while loading": self.memory.loading_bytes,
            "of RAM": self.memory.host_bytes,
            f"of RAM for all {self.processes} processes": self.memory.node_ram_bytes if self.processes > 1 else 0,
            "to download": self.memory.download_bytes,
        }
        figures += [f"{format_bytes(amount)} {purpose}" for purpose, amount in other_memory.items() if amount]
        if self.steps:
            figures.append(f"{self.steps:,} steps")
        return "; ".join(figures) + "."

    def _time_in_words(self) -> str:
        """A line with the time, its range, what it rests on, and without data what is assumed."""
        time = self._time()
        if time is None:
            return f"Time: not known until a step has run on {self.machine.device(self.device).name}."
        assumed = ""
        if self.blueprint.data is None:
            assumed = f" on {assumed_rows(self.settings):,} rows of {self.max_length:,} tokens"
        least, most = rough_seconds(time.least), rough_seconds(time.most)
        span = "" if least == most else f" ({least} to {most})"
        return f"Time: about {rough_seconds(time.seconds)} to train{assumed}{span}, an estimate from {time.basis}."

    def _time(self) -> TimeEstimate | None:
        measured = _speeds.get(_speed_key(self))
        if not (measured and measured.machine.same_hardware(self.machine)):
            return self._time_before_any_step
        return self._timer().at_measured_speed(measured.tokens_per_second * measured.token_cost / self._token_cost)

    @functools.cached_property
    def _time_before_any_step(self) -> TimeEstimate | None:
        """It is worked out when first asked for, so that a plan that nobody looks at runs no trial."""
        return self._timer().estimate()

    @functools.cached_property
    def _token_cost(self) -> float:
        return self._timer().token_cost()

    def _timer(self) -> RunTimer:
        details = self.blueprint
        return RunTimer(
            self.settings, self.machine, self.ranks, details.anatomy, details.work, details.options, details.speed_ups
        )


def record_speed(plan: Plan, tokens_per_second: float) -> None:
    """Remember a run's speed, from which later plans of its kind work out their `seconds`."""
    _speeds[_speed_key(plan)] = _MeasuredSpeed(plan.machine, tokens_per_second, plan._token_cost)


def _speed_key(plan: Plan) -> tuple[object, ...]:
    """The settings that decide how fast a token is trained."""
    return (
        plan.model,
        plan.devices,
        plan.dtype,
        plan.quantization,
        plan.gradient_checkpointing,
        plan.offload,
        plan.sharding,
        plan.ranks.world_size,
        plan.fast,
        plan.method,
        plan.lora_variant,
        bool(plan.blueprint.work.images),
    )


def _memory_bar(memory: Memory) -> markup.Html:
    """A bar with the parts of the estimate side by side, a line where the available memory ends, and a legend."""
    whole = max(memory.required_bytes, memory.available_bytes)
    segments = []
    labels = []
    for name, size in memory.parts().items():
        colour = _COLOURS.get(name, markup.GREY)
        segments.append(markup.tag("div", style=f"width:{100 * size / whole:.2f}%;background:{colour}"))
        swatch = markup.tag("span", "■ ", style=f"color:{colour}")
        labels.append(markup.tag("span", swatch, f"{name} {format_bytes(size)}"))
    labels.append(markup.tag("span", f"│ Available {format_bytes(memory.available_bytes)}"))

    percent_beyond = 100 - 100 * memory.available_bytes / whole
    line_style = f"position:absolute;right:{percent_beyond:.2f}%;top:-3px;bottom:-3px;border-right:2px solid"
    bar_style = f"display:flex;gap:1px;position:relative;height:16px;margin:8px 0 4px;background:{markup.SHADE}"
    bar = markup.tag("div", *segments, markup.tag("div", style=line_style), style=bar_style)
    legend = markup.tag("div", *labels, style="display:flex;flex-wrap:wrap;gap:0 14px;font-size:.92em;line-height:1.5")
    return markup.tag("div", bar, legend)
