"""The speed benchmark's Unsloth side. It may run in an environment of its own, which has no nbtoolkit."""

from __future__ import annotations

import importlib
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import turns

SETTINGS: dict[str, dict[str, Any]] = {
    "unsloth": {"use_gradient_checkpointing": False},
    "unsloth-checkpointed": {"use_gradient_checkpointing": "unsloth"},
}


def train(side: str, job: dict[str, Any], scratch: str) -> None:
    os.environ |= {"UNSLOTH_DISABLE_STATISTICS": "1", "UNSLOTH_COMPILE_LOCATION": f"{scratch}/compiled"}
    loader = importlib.import_module("unsloth").FastLanguageModel  # It patches trl, so it is imported first.
    import torch
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    name, _, quantization = side.partition(":")
    recipe, checkpointing = job["recipe"], SETTINGS[name]
    model, tokenizer = loader.from_pretrained(
        recipe["model"],
        max_seq_length=recipe["max_length"],
        dtype=torch.bfloat16 if recipe["dtype"] == "bf16" else torch.float16,
        load_in_4bit=(quantization or recipe["quantization"]) == "nf4",
        **checkpointing,
    )
    model = loader.get_peft_model(
        model, r=recipe["lora_rank"], lora_alpha=recipe["lora_alpha"], random_state=recipe["seed"], **checkpointing
    )
    settings = {name: recipe[name] for name in ("learning_rate", "max_steps", "max_length")}
    settings |= {"per_device_train_batch_size": recipe["batch_size"], "gradient_accumulation_steps": 1}
    settings |= {"bf16": recipe["dtype"] == "bf16", "fp16": recipe["dtype"] == "fp16", "optim": "adamw_torch_fused"}
    settings |= {"gradient_checkpointing": bool(checkpointing["use_gradient_checkpointing"])}
    seconds: list[float] = []
    losses: list[float] = []
    trainer = SFTTrainer(
        model=model,
        args=SFTConfig(output_dir=scratch, logging_steps=1, save_strategy="no", report_to="none", **settings),
        train_dataset=Dataset.from_list(job["rows"]),
        processing_class=tokenizer,
        callbacks=[turns.trainer_clock(recipe["device"], seconds, losses)],
    )
    # The releases of transformers that Unsloth takes have no setting for this.
    vars(trainer)["_get_train_sampler"] = lambda *_: torch.utils.data.SequentialSampler(job["rows"])
    trainer.train()
    turns.report(seconds=seconds, losses=losses, peak_bytes=torch.accelerator.max_memory_allocated())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(sys.argv[1], json.loads(Path(sys.argv[2]).read_text()), folder)
