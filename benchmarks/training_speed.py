"""Training speed against trl: the same rows in the same order, each side in its own process, taking turns."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import nbtoolkit as nbt
from benchmarks import llama_factory_side, turns
from benchmarks.speed_sides import TRL_SETTINGS, labelled, matmul_rate
from nbtoolkit import markup
from nbtoolkit.data import load_tokenizer, tokenize
from nbtoolkit.hub import EXAMPLE
from nbtoolkit.units import format_bytes

SIDES = ["nbtoolkit", *TRL_SETTINGS, "nbtoolkit:nf4", "trl-by-1:nf4"]
LONGEST_ROW = 512
LLAMA_FACTORY = Path(__file__).parents[1] / ".venv-llama-factory/bin/python"


def command(side: str, folder: Path) -> list[str | Path]:
    if side in llama_factory_side.SETTINGS:
        return [LLAMA_FACTORY, "-m", "benchmarks.llama_factory_side", side, folder / "job.json"]
    return [sys.executable, "-m", "benchmarks.speed_sides", side, folder / "recipe.toml", folder / "rows.jsonl"]


def race(sides: list[str], folder: Path, rounds: int, warm_up: int) -> dict[str, list[dict[str, Any]]]:
    """Each side's runs. All at once would not fit in memory, so each takes turns with a run of the first."""
    first, *others = sides
    results: dict[str, list[dict[str, Any]]] = {side: [] for side in sides}
    for heat in ([[first, other] for other in others] or [[first]]) * rounds:
        runs = turns.take_turns([command(side, folder) for side in heat])
        timed = [sum(run["seconds"][warm_up:]) for run in runs]
        for side, run, seconds in zip(heat, runs, timed, strict=True):
            print(side, json.dumps(run), file=sys.stderr, flush=True)
            results[side].append(run | {"timed": seconds, "beside": timed[0], "ratio": seconds / timed[0]})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default=nbt.sample_path("tickets_train"))
    parser.add_argument("--model", default=EXAMPLE)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--warm-up", type=int, default=1, help="how many of the steps are not timed")
    parser.add_argument("--rounds", type=int, default=1)
    installed = [*SIDES, *(llama_factory_side.SETTINGS if LLAMA_FACTORY.exists() else ())]
    parser.add_argument("--sides", nargs="+", default=installed, help="a name, or NAME:QUANTIZATION")
    args = parser.parse_args()
    if not 0 <= args.warm_up < args.steps:
        parser.error(f"--warm-up is {args.warm_up}, which leaves none of the {args.steps} steps to time.")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if not LLAMA_FACTORY.exists():
        print("LLaMA-Factory is left out. `make llama-factory` installs it, in about 7 GB.", file=sys.stderr)

    recipe = nbt.Recipe(
        args.model, device=args.device, dtype=args.dtype, max_steps=args.steps, shuffle=False, max_length=LONGEST_ROW
    )
    data = nbt.load_data(args.data).shuffle(seed=0)[: args.steps * recipe.batch_size]
    rows = tokenize(data, load_tokenizer(args.model), max_length=LONGEST_ROW, context=None)
    plan = nbt.plan(recipe, data)
    timed = [index % len(rows) for index in range(args.warm_up * recipe.batch_size, args.steps * recipe.batch_size)]
    if len(rows) < args.steps * recipe.batch_size:  # The last step is short, because rows were dropped.
        timed = list(range(args.warm_up * recipe.batch_size, len(rows)))
    tokens, targets = int(rows.lengths[timed].sum()), int(rows.trained_counts[timed].sum())
    # A product forward and one backward through each frozen weight, for each token that needs it.
    anatomy = plan._blueprint.anatomy
    work = 4 * (
        tokens * sum(layer.weights.quantizable for layer in anatomy.layers)
        + targets * anatomy.hidden * anatomy.vocabulary
    )
    rate = matmul_rate(plan.device, plan.dtype)

    with tempfile.TemporaryDirectory() as scratch:
        recipe.replace(device=plan.device, dtype=plan.dtype).save(Path(scratch, "recipe.toml"))
        Path(scratch, "job.json").write_text(json.dumps({"recipe": plan.to_dict(), "rows": labelled(rows)}))
        data.save(Path(scratch, "rows.jsonl"))
        results = race(args.sides, Path(scratch), args.rounds, args.warm_up)

    table = []
    for side, runs in results.items():
        seconds, beside, ratio = (statistics.median(run[key] for run in runs) for key in ("timed", "beside", "ratio"))
        speeds = f"{tokens / seconds:.0f}", f"{tokens / beside:.0f}", f"{ratio:.2f}"
        peak, loss = max(run["peak_bytes"] for run in runs), runs[-1]["losses"][-1]
        table.append((side, *speeds, format_bytes(peak), f"{loss:.4f}", f"{work / seconds / rate:.0%}"))
    print(
        f"{plan.machine.device(plan.device).name}, {plan.dtype}, matmul {rate / 1e9:.0f} GFLOP/s, {tokens} timed tokens"
    )
    columns = "side", "tokens/s", f"{args.sides[0]} beside it", "ratio", "peak", "final loss", "share of matmul rate"
    print(markup.text_table(table, columns))


if __name__ == "__main__":
    main()
