"""Training speed against trl and others: the same rows in the same order, each side in its own process.

On a CPU the sides take turns step by step, on a real model. On a GPU each has the card to itself, and without DATA or
--model they train random weights, which needs no network.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import nbtoolkit as nbt
from benchmarks import llama_factory_side, shapes, unsloth_side
from benchmarks.racing import race
from benchmarks.speed_sides import FAST_STEP, LIGER, TRL_SETTINGS, labelled, matmul_rate
from nbtoolkit import hardware
from nbtoolkit.common import markup
from nbtoolkit.common.units import format_bytes, parse_bytes
from nbtoolkit.data import load_tokenizer, tokenize
from nbtoolkit.pretrained.hub import EXAMPLE

LONGEST_ROW = 512
_ROOT = Path(__file__).parents[1]
LLAMA_FACTORY, UNSLOTH = (_ROOT / f".venv-{name}/bin/python" for name in ("llama-factory", "unsloth"))
_TRL_ON_A_GPU = "trl-padding-free", "trl-padded", "trl-defaults"
_ROWS_A_STEP, _PIECE_MINUTES = 8, 9


def usual_sides(on_cpu: bool) -> list[str]:
    """Those that are installed. It says which are not."""
    if on_cpu:
        sides = ["nbtoolkit", *TRL_SETTINGS, "nbtoolkit:nf4", "trl-by-1:nf4"]
        optional = {"LLaMA-Factory": (LLAMA_FACTORY.exists(), list(llama_factory_side.SETTINGS), "make llama-factory")}
    else:
        sides, has = ["nbtoolkit", *_TRL_ON_A_GPU], importlib.util.find_spec
        optional = {
            "Liger": (bool(has("liger_kernel")), [name + LIGER for name in _TRL_ON_A_GPU], "pip install '.[liger]'"),
            "Unsloth": (UNSLOTH.exists() or bool(has("unsloth")), list(unsloth_side.SETTINGS), "make unsloth"),
        }
    for name, (is_installed, own, installer) in optional.items():
        if is_installed:
            sides += own
        else:
            print(f"{name} is left out. `{installer}` installs it.", file=sys.stderr)
    return sides


def command(side: str, folder: Path) -> list[str | Path]:
    if side in llama_factory_side.SETTINGS:
        return [LLAMA_FACTORY, "-m", "benchmarks.llama_factory_side", side, folder / "job.json"]
    if side.partition(":")[0] in unsloth_side.SETTINGS:
        python = UNSLOTH if UNSLOTH.exists() else sys.executable
        return [python, "-m", "benchmarks.unsloth_side", side, folder / "job.json"]
    return [sys.executable, "-m", "benchmarks.speed_sides", side, folder / "recipe.toml", folder / "rows.jsonl"]


def arguments() -> argparse.Namespace:
    """With the defaults that depend on the device filled in."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?")
    parser.add_argument("--model")
    parser.add_argument(
        "--shape", choices=list(shapes.SHAPES), help="random weights, and but for qwen3.5 rows; on a GPU, 1.5B"
    )
    parser.add_argument("--layers", type=int, help="fewer layers than the shape has")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization", default="none")
    parser.add_argument("--max-length", type=int, help=f"{LONGEST_ROW}, or 1024 with a shape")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--warm-up", type=int, help="how many steps are not timed: 1 on a CPU, 3 on a GPU")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--sides", nargs="+", help="a name, NAME:QUANTIZATION, or trl's NAME+fast or NAME+liger")
    parser.add_argument("--minutes", type=float, help=f"leave sides for the next piece; {_PIECE_MINUTES} on a GPU")
    parser.add_argument("--memory-limit", help="the RAM at which a side is stopped; on a CPU half of what is free")
    args = parser.parse_args()
    args.device = hardware.choose_device(nbt.probe(), args.device).value
    on_cpu = args.device == "cpu"
    try:
        args.memory_limit = parse_bytes(args.memory_limit or psutil.virtual_memory().available // (1 + on_cpu))
    except nbt.ToolkitError as error:
        parser.error(f"--memory-limit: {error}")
    if args.warm_up is None:
        args.warm_up = 1 if on_cpu else 3  # Triton compiles its kernels in the first steps.
    if not 0 <= args.warm_up < args.steps:
        parser.error(f"--warm-up is {args.warm_up}, which leaves none of the {args.steps} steps to time.")
    if args.shape and (args.model or (args.data and not _takes_real_rows(args.shape))):
        parser.error("--shape makes its own weights and rows. Leave out DATA and --model, or --shape.")
    args.shape = args.shape or (None if on_cpu or args.data or args.model else "1.5B")
    args.minutes = args.minutes or (math.inf if on_cpu else _PIECE_MINUTES)
    usual = usual_sides(on_cpu)
    known = dict.fromkeys([*usual, *TRL_SETTINGS, *(name + end for name in TRL_SETTINGS for end in (FAST_STEP, LIGER))])
    args.sides = args.sides or usual
    for side in args.sides:
        if side.partition(":")[0] not in known:
            parser.error(f"{side!r} is not a side that is installed. Choose from {', '.join(known)}.")
    return args


def workload(args: argparse.Namespace, rows: int) -> tuple[str, nbt.Data, int]:
    """The model, the data and the longest row."""
    if not args.shape or _takes_real_rows(args.shape):
        data = nbt.load_data(args.data or nbt.sample_path("tickets_train")).shuffle(seed=0)[:rows]
        model = shapes.built(args.shape, args.device, args.layers) if args.shape else args.model or EXAMPLE
        return str(model), data, args.max_length or LONGEST_ROW
    shape = shapes.SHAPES[args.shape]
    longest = args.max_length or shape.longest_row
    lengths = np.random.default_rng(0).integers(max(8, longest // 8), longest, rows)
    model = shapes.built(args.shape, args.device, args.layers)
    return str(model), nbt.load_data(shapes.conversations(shape, lengths)), longest


def _takes_real_rows(shape: str) -> bool:
    return isinstance(shapes.SHAPES[shape], shapes.RandomHybrid)


def show_only(device: str) -> str:
    """Hide the other cards from the sides, because trl's trainer would take them all. Gives the device's name there."""
    if not device.startswith("cuda:"):
        return device
    mask = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    index = device.removeprefix("cuda:")
    os.environ[mask] = os.environ[mask].split(",")[int(index)] if mask in os.environ else index
    return "cuda:0"


def main() -> None:
    began, args = time.monotonic(), arguments()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if args.shape:  # On a GPU, transformers would fetch kernels from the Hub for trl's sides.
        os.environ.setdefault("USE_HUB_KERNELS", "0")
    model, data, longest = workload(args, args.steps * _ROWS_A_STEP)
    fields = {"device": args.device, "dtype": args.dtype, "quantization": args.quantization, "max_length": longest}
    recipe = nbt.Recipe(model, batch_size=_ROWS_A_STEP, max_steps=args.steps, shuffle=False, **fields)
    rows = tokenize(data, load_tokenizer(model), max_length=longest, context=None)
    plan = nbt.plan(recipe, data)
    timed = [index % len(rows) for index in range(args.warm_up * recipe.batch_size, args.steps * recipe.batch_size)]
    if len(rows) < args.steps * recipe.batch_size:  # The last step is short, because rows were dropped.
        timed = list(range(args.warm_up * recipe.batch_size, len(rows)))
    tokens, targets = int(rows.lengths[timed].sum()), int(rows.trained_counts[timed].sum())
    # A product forward and one backward through each frozen weight, for each token that needs it.
    anatomy = plan.blueprint.anatomy
    work = 4 * (
        tokens * sum(layer.weights.quantizable for layer in anatomy.layers)
        + targets * anatomy.hidden * anatomy.vocabulary
    )
    rate, device = matmul_rate(plan.device, plan.dtype), show_only(plan.device)

    with tempfile.TemporaryDirectory() as scratch:
        recipe.replace(device=device, dtype=plan.dtype).save(Path(scratch, "recipe.toml"))
        job = {"recipe": plan.to_dict() | {"device": device}, "rows": labelled(rows)}
        Path(scratch, "job.json").write_text(json.dumps(job))
        data.save(Path(scratch, "rows.jsonl"))
        commands = {side: command(side, Path(scratch)) for side in args.sides}
        results, failures = race(
            commands,
            args.rounds,
            args.warm_up,
            args.memory_limit,
            alone=plan.device != "cpu",
            deadline=began + 60 * args.minutes,
        )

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
    print(markup.text_table(table, columns), flush=True)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
