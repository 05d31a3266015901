"""Training on images against trl's SFTTrainer at the same image size, and the plan's memory against the real peak.

python -m benchmarks.image_speed notebooks/receipts/receipts.csv

Notebook 10 draws those receipts. Each side has a process of its own, and they take turns step by step.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import nbtoolkit as nbt
from benchmarks import turns
from benchmarks.speed_sides import ours
from nbtoolkit import hardware
from nbtoolkit.common import markup
from nbtoolkit.common.units import GIB, format_bytes
from nbtoolkit.data.images import IMAGE_MARK, images_in
from nbtoolkit.model.lora import lora_config
from nbtoolkit.pretrained.modules import TORCH_DTYPES
from nbtoolkit.pretrained.processors import Processors

_ROWS_A_STEP = 8
# How many rows each of trl's sides takes at once. None of them uses gradient checkpointing.
_TRL_SIDES = {"trl-padded": 8, "trl-by-4": 4, "trl-by-2": 2, "trl-by-1": 1}


def for_trl(row: dict[str, Any]) -> dict[str, Any]:
    """A row of one question and its answer, in trl's form of a prompt and a completion."""
    question, answer = (
        {"role": one["role"], "content": one["content"].replace(IMAGE_MARK, "")} for one in row["messages"]
    )
    return {
        "prompt": [question],
        "completion": [answer],
        "images": [image.path for image in images_in(row["messages"])],
    }


def trl(plan: nbt.Plan, data: nbt.Data, rows_at_once: int) -> tuple[list[float], list[float]]:
    from datasets import Dataset, Image, List
    from peft import get_peft_model
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import SFTConfig, SFTTrainer

    processor = AutoProcessor.from_pretrained(plan.model)
    processor.image_processor = Processors.of(plan.settings).at(plan.image_size).image_processor
    base = AutoModelForImageTextToText.from_pretrained(
        plan.model, dtype=TORCH_DTYPES[plan.dtype], device_map=plan.device
    )
    torch.manual_seed(plan.seed)
    config = SFTConfig(
        plan.output_dir,
        use_cpu=plan.device == "cpu",
        bf16=plan.dtype == "bf16",
        fp16=plan.dtype == "fp16",
        gradient_checkpointing=False,
        per_device_train_batch_size=rows_at_once,
        gradient_accumulation_steps=_ROWS_A_STEP // rows_at_once,
        num_train_epochs=plan.epochs,
        learning_rate=plan.learning_rate,
        max_length=None,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    timings: tuple[list[float], list[float]] = [], []
    SFTTrainer(
        get_peft_model(base, lora_config(plan.settings, plan.blueprint.peft_targets)),
        config,
        train_dataset=Dataset.from_list(list(map(for_trl, data))).cast_column("images", List(Image())),
        processing_class=processor,
        callbacks=[turns.trainer_clock(plan.device, *timings)],
    ).train()
    return timings


def run_side(args: argparse.Namespace) -> None:
    data = nbt.load_data(args.data, progress=None)[: args.rows]
    with tempfile.TemporaryDirectory() as scratch:
        fields = {"image_size": args.image_size or "auto", "train_vision": args.train_vision, "epochs": args.epochs}
        recipe = nbt.Recipe(args.model, batch_size=_ROWS_A_STEP, shuffle=False, output_dir=scratch, **fields)
        plan = nbt.plan(recipe, data, progress=None)
        with hardware.PeakMeter(plan.device) as meter:
            seconds, losses = ours(recipe, data) if args.side == "nbtoolkit" else trl(plan, data, _TRL_SIDES[args.side])
    turns.report(seconds=seconds, losses=losses, peak_bytes=meter.peak_bytes, planned=plan.memory.peak_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--train-vision", action="store_true")
    parser.add_argument("--against", nargs="*", choices=_TRL_SIDES, default=["trl-padded", "trl-by-1"])
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        return run_side(args)

    command = [sys.executable, "-m", "benchmarks.image_speed", *sys.argv[1:], "--side"]
    runs = turns.take_turns({side: [*command, side] for side in ["nbtoolkit", *args.against]}, 8 * GIB)
    own = runs["nbtoolkit"]
    first_epoch = len(own["seconds"]) // args.epochs
    table = []
    for side, run in runs.items():
        cells = [side]
        for steps in (first_epoch, None):
            seconds = sum(run["seconds"][:steps])
            cells += [f"{seconds:.1f}", f"{seconds / sum(own['seconds'][:steps]):.2f}"]
        table.append((*cells, format_bytes(run["peak_bytes"]), f"{run['losses'][0]:.3f}", f"{run['losses'][-1]:.3f}"))
    header = "side", "first epoch, s", "ratio", "all epochs, s", "ratio", "peak", "first loss", "last loss"
    print(markup.text_table(table, header))
    print(f"The plan's {format_bytes(own['planned'])} is {own['planned'] / own['peak_bytes'] - 1:+.0%} off the peak.")


if __name__ == "__main__":
    main()
