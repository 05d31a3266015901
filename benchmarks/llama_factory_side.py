"""The speed benchmark's LLaMA-Factory side. It runs in an environment of its own, which has no nbtoolkit."""

from __future__ import annotations

import json
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import turns

SETTINGS: dict[str, dict[str, Any]] = {
    "llama-factory": {},
    "llama-factory-by-1": {
        "disable_gradient_checkpointing": True,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 8,
    },
}


def in_dtype(model: str, dtype: str, folder: Path) -> str:
    """LLaMA-Factory loads a model in the dtype that its config names, so give it a config that names ours."""
    from transformers.utils import cached_file

    folder.mkdir()
    source = Path(cached_file(model, "config.json")).parent
    for file in source.iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file.resolve())
    name = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}[dtype]
    config = json.loads((source / "config.json").read_text()) | {"dtype": name, "torch_dtype": name}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def main(side: str, job_path: str) -> None:
    import torch
    from datasets import Dataset, DatasetDict
    from llamafactory.train.tuner import run_exp

    job = json.loads(Path(job_path).read_text())
    recipe, on_cpu = job["recipe"], job["recipe"]["device"] == "cpu"
    seconds: list[float] = []
    losses: list[float] = []

    with tempfile.TemporaryDirectory() as scratch:
        rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in job["rows"]]
        DatasetDict(train=Dataset.from_list(rows)).save_to_disk(f"{scratch}/rows")
        arguments = {name: recipe[name] for name in ("lora_rank", "lora_alpha", "learning_rate", "max_steps", "seed")}
        arguments |= {
            "model_name_or_path": in_dtype(recipe["model"], recipe["dtype"], Path(scratch, "model")),
            "do_train": True,
            "template": "empty",
            "dataset": "given",
            "tokenized_path": f"{scratch}/rows",
            "disable_shuffling": True,
            "per_device_train_batch_size": recipe["batch_size"],
            "use_cpu": on_cpu,
            "bf16": recipe["dtype"] == "bf16",
            "fp16": recipe["dtype"] == "fp16",
            "output_dir": f"{scratch}/run",
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
        }
        run_exp(arguments | SETTINGS[side], callbacks=[turns.trainer_clock(recipe["device"], seconds, losses)])
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = resident if on_cpu else torch.accelerator.max_memory_allocated()
    turns.report(seconds=seconds, losses=losses, peak_bytes=peak)


if __name__ == "__main__":
    main(*sys.argv[1:])
