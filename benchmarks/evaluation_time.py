"""How much of `evaluate`'s time its baselines take.

python -m benchmarks.evaluation_time runs/FOLDER test.csv

The run is one of benchmarks.exact_match.
"""

from __future__ import annotations

import argparse
import time
from typing import Any

import nbtoolkit as nbt
from nbtoolkit.evaluation import scoring


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("test")
    parser.add_argument("--test-rows", type=int, nargs="+", default=[40, 300])
    args = parser.parse_args()

    model = nbt.load_run(args.run, progress=None)
    rows = nbt.load_data(args.test, progress=None).shuffle(seed=0)
    baseline_replies = scoring.baseline_replies
    seconds = []

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        scores = baseline_replies(*arguments)
        seconds.append(time.perf_counter() - start)
        return scores

    scoring.baseline_replies = timed  # type: ignore[assignment]
    for count in args.test_rows:
        start = time.perf_counter()
        evaluation = nbt.evaluate(model, rows[:count], progress=None)
        rest = time.perf_counter() - start - seconds[-1]
        print(
            f"{count} rows: {rest:.1f} s without the baselines, which add {seconds[-1]:.1f} s, "
            f"or {seconds[-1] / rest:.0%}. {evaluation.baselines}"
        )


if __name__ == "__main__":
    main()
