"""The memory estimate against a real GPU's allocator, on random weights. It needs no network.

    python -m benchmarks.card_memory --dtypes bf16 fp16

Each setting is planned for a smaller card, and runs in a fresh process whose allocator is capped at that size. So a
plan that says "fits" is put to the test, with the holes that a real allocator leaves.
"""

from __future__ import annotations

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch

import nbtoolkit as nbt
from benchmarks import shapes
from nbtoolkit import events
from nbtoolkit.common import markup
from nbtoolkit.common.units import GIB
from nbtoolkit.planning.memory import DRIVER_BYTES

_STEPS = 4
_COLUMNS = "setting", "dtype", "plan", "predicted GiB", "allocated GiB", "error", "reserved GiB", "retries"


@dataclass(frozen=True)
class Setting:
    shape: str
    longest_row: int
    card_gib: float
    fields: dict[str, object] = field(default_factory=dict)
    """Further fields of the Recipe."""

    def __str__(self) -> str:
        fields = "".join(f", {name}={value}" for name, value in self.fields.items())
        return f"{self.shape}, {self.longest_row} tokens, {self.card_gib:g} GiB{fields}"


SETTINGS = [
    Setting("135M", 1024, 14.5),
    Setting("1.5B", 1024, 14.5),
    Setting("1.5B", 4096, 7.5),
    Setting("1.5B", 1024, 14.5, {"fast": False}),
    Setting("1.5B", 1024, 7.5, {"quantization": "int8"}),
    Setting("8B", 2048, 22),
    Setting("8B", 2048, 14.5),
    Setting("8B", 512, 5.5),
]


def measure(setting: Setting, dtype: str, device: str) -> tuple[str, ...]:
    """Train for a few steps on rows of unequal length, and return the table's row."""
    limit = int(setting.card_gib * GIB)
    card = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction((limit - DRIVER_BYTES) / card, device)
    lengths = np.random.default_rng(0).integers(setting.longest_row // 8, setting.longest_row, 8 * _STEPS)
    data = nbt.load_data(shapes.conversations(shapes.SHAPES[setting.shape], lengths), progress=None)
    retries = 0

    def count_retries(event: events.Event) -> None:
        nonlocal retries
        if isinstance(event, events.Note) and "Out of memory" in event.message:
            retries += 1

    with tempfile.TemporaryDirectory() as scratch:
        recipe = nbt.Recipe(str(shapes.built(setting.shape, device)), device=device, dtype=dtype, output_dir=scratch)
        recipe = recipe.replace(max_steps=_STEPS, max_length=setting.longest_row, memory_limit=limit, **setting.fields)
        model = nbt.load(nbt.plan(recipe, data, progress=None), progress=None)
        allocated = nbt.train(model, data, progress=count_retries).peak_bytes
    plan = model.plan
    predicted = plan.memory.peak_bytes
    return (
        str(setting),
        dtype,
        _in_words(plan),
        f"{predicted / GIB:.2f}",
        f"{allocated / GIB:.2f}",
        f"{predicted / allocated - 1:+.1%}",
        f"{torch.cuda.max_memory_reserved(device) / GIB:.2f}",
        str(retries),
    )


def _in_words(plan: nbt.Plan) -> str:
    words = [plan.quantization, f"{plan.micro_batch_tokens} at once"]
    if plan.offload:
        words.append("offload")
    elif plan.gradient_checkpointing:
        words.append("checkpointing")
    return ", ".join(words)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--dtypes", nargs="+", default=["auto"])
    parser.add_argument("--jobs", type=int, default=1, help="how many settings share the card at once")
    args = parser.parse_args()
    card = nbt.probe().device(args.device)
    settings = [setting for setting in SETTINGS if setting.card_gib * GIB <= card.total_bytes]
    for name in {setting.shape for setting in settings}:
        shapes.built(name, args.device)

    rows = []
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        futures = {}
        for dtype in args.dtypes:
            for setting in settings:
                futures[pool.submit(measure, setting, dtype, args.device)] = setting, dtype
        for future, (setting, dtype) in futures.items():
            if error := future.exception():
                print(f"{setting}, {dtype}: {error!r}", flush=True)
            else:
                print(*future.result(), sep=" | ", flush=True)
                rows.append(future.result())
    print(card.name, markup.text_table(rows, _COLUMNS), sep="\n")
    if len(rows) < len(futures):
        raise SystemExit(f"{len(futures) - len(rows)} settings failed.")


if __name__ == "__main__":
    main()
