"""Fine-tune a language model in a notebook, on the hardware you have.

The public names are imported on first use, so importing the package loads no torch and changes nothing global.
"""

from __future__ import annotations

import importlib
from typing import Any

__version__ = "0.1.0"

_PUBLIC = {
    "common.errors": ["ToolkitError"],
    "recipe": ["Recipe"],
    "hardware": ["Machine", "doctor", "explain", "probe"],
    "hardware.setup": ["Setup"],
    "hardware.storage": ["use_drive"],
    "data": ["Data"],
    "data.auditing": ["audit"],
    "data.mixing": ["mix"],
    "data.samples": ["sample_path"],
    "planning": ["Plan"],
    "model.endpoint": ["Endpoint"],
    "model.handle": ["Model"],
    "runs.run": ["Run", "TrainingInterrupted"],
    "pipeline": [
        "classify",
        "evaluate",
        "export",
        "label",
        "launch",
        "push_to_hub",
        "fast_step",
        "fit_table",
        "generate",
        "list_runs",
        "load",
        "load_data",
        "load_run",
        "plan",
        "quantize",
        "save_code",
        "sweep",
        "synthesize",
        "train",
        "trainer_arguments",
    ],
    "self_check": ["selftest"],
    "widgets.control_panel": ["ControlPanel"],
    "widgets.setup_panel": ["SetupPanel"],
    "widgets.callback": ["DashboardCallback"],
    "widgets.chat": ["Chat"],
    "widgets.comparison": ["Comparison"],
    "widgets.report": ["save_report"],
    "widgets.workbench": ["Workbench"],
    "widgets.data_preview": ["DataPreview"],
    "widgets.pickers": ["DevicePicker", "DtypeSelector", "QuantizationSelector"],
    "widgets.gauge": ["MemoryGauge"],
    "widgets.data_picker": ["DataPicker"],
}
_HOME = {name: module for module, names in _PUBLIC.items() for name in names}

__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
