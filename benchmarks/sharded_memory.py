"""Each CPU process's peak memory while loading and training, with and without sharding, beside the plan's estimate."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from torch import distributed

import nbtoolkit as nbt
from benchmarks.shapes import conversations, write_model
from nbtoolkit import hardware
from nbtoolkit.cluster.jobs import JobSpec
from nbtoolkit.cluster.worker import agreed_plan
from nbtoolkit.common import markup
from nbtoolkit.common.units import MIB
from nbtoolkit.events import ignore
from nbtoolkit.model import loading
from nbtoolkit.self_check import RandomModel, sizes
from nbtoolkit.step.parallel import Parallel
from nbtoolkit.training.job import Job

SHAPE = RandomModel("260M weights, 1 GB in fp32", sizes(20, 1024, 2816, 16, 4), 16384, 128)
_FOLDER = Path(__file__).parents[1] / "build" / "shape-260M"
_ROW_TOKENS = 64
_COLUMNS = ("setting", "rank", "loading, planned", "measured", "training, planned", "measured", "error", "last loss")


def measure(recipe: nbt.Recipe, rank: int, count: int) -> list[str]:
    """Load and train as a rank of a launch does, and give its figures."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{recipe.output_dir}/meeting", rank=rank, world_size=count)
    data = nbt.load_data(conversations(SHAPE, [_ROW_TOKENS] * 2 * count), progress=None)
    spec = JobSpec(recipe, data, None, count, resume=False, force=True)
    plan = agreed_plan(spec, hardware.probe(), "cpu", count, Parallel(), ignore)
    with hardware.PeakMeter("cpu") as loaded:
        model = loading.load(plan, ignore, force=True, quantized=True)
    with hardware.PeakMeter("cpu") as trained:
        run = Job(model, data, None, ignore, resume=False).execute()
    distributed.barrier()
    memory = plan.memory
    peaks = memory.loading_bytes, loaded.peak_bytes, memory.peak_bytes, trained.peak_bytes
    error = memory.peak_bytes / trained.peak_bytes - 1
    return [str(rank), *(f"{size / MIB:,.0f}" for size in peaks), f"{error:+.1%}", f"{run.losses[-1]:.5f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--quantization", nargs="+", default=["none", "nf4"])
    args = parser.parse_args()
    count = args.processes
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, hardware.probe(trials=False).cpu.cores // count)))
    base = nbt.Recipe(str(write_model(SHAPE, _FOLDER)), device="cpu", dtype="fp32", batch_size=count, max_steps=2)
    rows = []
    for quantization in args.quantization:
        for sharding in (False, True):
            with (
                tempfile.TemporaryDirectory() as scratch,
                ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool,
            ):
                recipe = base.replace(quantization=quantization, sharding=sharding, output_dir=scratch)
                for figures in pool.map(measure, [recipe] * count, range(count), [count] * count):
                    rows.append((f"{quantization}, {'sharded' if sharding else 'whole'}", *figures))
    print(f"{SHAPE.name}, {count} processes. Sizes are MiB.")
    print(markup.text_table(rows, _COLUMNS))


if __name__ == "__main__":
    main()
