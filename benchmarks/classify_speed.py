"""`classify` against `generate` on the same list: ``python -m benchmarks.classify_speed RUN DATA``.

RUN was trained on labels. The two take turns, because a machine's speed drifts.
"""

from __future__ import annotations

import argparse
import operator
import time

import nbtoolkit as nbt
from nbtoolkit.common import markup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("data")
    parser.add_argument("--prompts", type=int, default=512)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--dtype")
    args = parser.parse_args()
    model = nbt.load_run(args.run, **({"dtype": args.dtype} if args.dtype else {}))
    rows = nbt.load_data(args.data).shuffle(seed=0)[: args.prompts]
    expected = [row["messages"][-1]["content"] for row in rows]
    sides = {"generate": nbt.generate, "classify": nbt.classify}
    seconds = dict.fromkeys(sides, 0.0)
    cpu_seconds = dict.fromkeys(sides, 0.0)
    answers = {}
    for call in sides.values():
        call(model, rows[:8], progress=None)
    for _ in range(args.turns):
        for side, call in sides.items():
            began, cpu_began = time.perf_counter(), time.process_time()
            answers[side] = call(model, rows, progress=None)
            seconds[side] += time.perf_counter() - began
            cpu_seconds[side] += time.process_time() - cpu_began

    table = []
    for side, given in answers.items():
        rates = [f"{args.turns * len(rows) / clock[side]:.1f}" for clock in (seconds, cpu_seconds)]
        invented = sum(answer not in model.trained.kinds.labels for answer in given)
        table.append((side, *rates, f"{sum(map(operator.eq, given, expected)) / len(rows):.1%}", str(invented)))
    print(markup.text_table(table, ("side", "rows/s", "rows/CPU s", "accuracy", "invented labels")))


if __name__ == "__main__":
    main()
