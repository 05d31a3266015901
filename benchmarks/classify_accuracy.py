"""Fine-tune with "auto" on a labelled file, and give the accuracy of `classify` on every row of another.

python -m benchmarks.classify_accuracy banking77_train.csv --test banking77_test.csv --train-rows 2000
python -m benchmarks.classify_accuracy banking77_train.csv --train-rows 2000 --held-out 2000 --set epochs=3

The second form is for choosing settings: it scores rows of the training file that were not trained on. A call ends
after --minutes with exit status 3, and the same call goes on from there, in training and in scoring.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import math
import statistics
import sys
import time
from pathlib import Path

import nbtoolkit as nbt
from nbtoolkit.events import Event, Step
from nbtoolkit.pretrained.hub import EXAMPLE
from nbtoolkit.recipe import parse_value

UNFINISHED = 3
ROWS_AT_ONCE = 256
# `classify` drops the branches that cannot matter, so the log-loss counts no label as less likely than this.
LEAST_PROBABILITY = 1e-4


def scored_rows(model: nbt.Model, rows: nbt.Data, folder: Path, deadline: float) -> list[tuple[bool, float]]:
    """For each row that there was time for, whether its label is right, and the probability of the right one."""
    path = folder / f"{hashlib.sha256(json.dumps(list(rows)).encode()).hexdigest()[:12]}.json"
    scored = json.loads(path.read_text()) if path.exists() else []
    while len(scored) < len(rows) and time.monotonic() < deadline:
        part = rows[len(scored) : len(scored) + ROWS_AT_ONCE]
        for label, row in zip(nbt.classify(model, part, progress=None), part, strict=True):
            expected = row["messages"][-1]["content"]
            scored.append((label == expected, label.probabilities.get(expected, 0)))
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(scored))
    return scored


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    scored_on = parser.add_mutually_exclusive_group(required=True)
    scored_on.add_argument("--test", help="the file to score on")
    scored_on.add_argument("--held-out", type=int, help="score on so many rows of the training file instead")
    parser.add_argument("--train-rows", type=int, help="by default all that are not held out")
    parser.add_argument("--model", default=EXAMPLE)
    parser.add_argument("--set", nargs="+", default=[], metavar="FIELD=VALUE", help="Recipe fields")
    parser.add_argument("--minutes", type=float, default=math.inf)
    parser.add_argument("--output-dir", default="runs")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes

    train = nbt.load_data(args.train, progress=None).shuffle(seed=0)
    if args.test:
        test = nbt.load_data(args.test, progress=None)
    else:
        train, test = train[: -args.held_out], train[-args.held_out :]
    train = train[: args.train_rows]
    fields = {name: parse_value(value) for name, value in (entry.split("=", 1) for entry in args.set)}
    recipe = nbt.Recipe(args.model, learning_rate="auto", epochs="auto", output_dir=args.output_dir).replace(**fields)

    def stop_when_due(event: Event) -> None:
        if isinstance(event, Step) and event.step < event.total_steps and time.monotonic() > deadline:
            print(f"Step {event.step:,} of {event.total_steps:,}. Call again to go on.")
            raise KeyboardInterrupt

    model = nbt.load(nbt.plan(recipe, train, progress=None), progress=None)
    try:
        run = nbt.train(model, train, progress=stop_when_due)
    except nbt.TrainingInterrupted:
        sys.exit(UNFINISHED)
    scored = scored_rows(model, test, Path(args.output_dir, "scores", run.directory.name), deadline)
    if len(scored) < len(test):
        print(f"Scored {len(scored):,} of {len(test):,} rows. Call again to go on.")
        sys.exit(UNFINISHED)

    plan = model.plan
    accuracy = statistics.fmean(is_right for is_right, _ in scored)
    error = math.sqrt(accuracy * (1 - accuracy) / len(scored))
    log_loss = statistics.fmean(-math.log(max(probability, LEAST_PROBABILITY)) for _, probability in scored)
    print(f"{len(train):,} rows, {plan.epochs:g} epochs at {plan.learning_rate:g} in {plan.dtype}:", end=" ")
    print(f"{len(run.losses):,} steps in {run.train_seconds:,.0f} s")
    print(f"Accuracy on {len(scored):,} rows: {accuracy:.2%} (standard error {error:.2%}); log-loss {log_loss:.3f}")


if __name__ == "__main__":
    main()
