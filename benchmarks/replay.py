"""What `replay` keeps of a model's general answers, and what it costs in accuracy and time, on sets of ten labels.

python -m benchmarks.replay banking77_train.csv banking77_test.csv
"""

from __future__ import annotations

import argparse
import random
import tempfile
import time

import nbtoolkit as nbt
from nbtoolkit.data import Data
from nbtoolkit.evaluation.forgetting import GeneralAnswers, compare, general_prompts
from nbtoolkit.pretrained.hub import EXAMPLE
from nbtoolkit.recipe import parse_value

LABELS = 10
TRAIN_ROWS = 160


def label_of(row: dict) -> str:
    return row["messages"][-1]["content"]


def with_labels(data: Data, labels: list[str]) -> Data:
    return data.rows_at(index for index, row in enumerate(data) if label_of(row) in labels)


def measure(recipe: nbt.Recipe, train: Data, test: Data) -> str:
    """Train and score one run. Its time is the processor's for all of `train`, with the answering of the prompts."""
    model = nbt.load(nbt.plan(recipe, train, progress=None), progress=None)
    began = time.process_time()
    run = nbt.train(model, train, progress=None)
    seconds = time.process_time() - began

    answers = nbt.generate(model, [row["messages"][:-1] for row in test], max_new_tokens=24, progress=None)
    accuracy = sum(answer == label_of(row) for answer, row in zip(answers, test, strict=True)) / len(test)
    questions = list(general_prompts())
    general = nbt.generate(model, questions, max_new_tokens=40, progress=None)
    examples = [GeneralAnswers(question, "", answer) for question, answer in zip(questions, general, strict=True)]
    right = compare(examples, (), [False] * len(examples)).right
    model.unload()
    return f"{len(run.losses)} steps, {seconds:.0f} s, {accuracy:.1%} of {len(test)} rows, {right} of 24 general"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--sets", type=int, nargs="+", default=[0, 1, 2], help="which sets of labels, from 0 to 6")
    parser.add_argument("--replay", type=parse_value, nargs="+", default=[0, "auto"])
    parser.add_argument("--output-dir", help="where to keep the runs")
    args = parser.parse_args()

    all_train = nbt.load_data(args.train, progress=None).shuffle(seed=0)
    all_test = nbt.load_data(args.test, progress=None)
    names = sorted(set(map(label_of, all_train)))
    random.Random(0).shuffle(names)
    with tempfile.TemporaryDirectory() as scratch:
        output = args.output_dir or scratch
        recipe = nbt.Recipe(EXAMPLE, learning_rate="auto", epochs="auto", verify=False, output_dir=output)
        for number in args.sets:
            labels = names[number * LABELS : (number + 1) * LABELS]
            train = with_labels(all_train, labels)[:TRAIN_ROWS]
            for replay in args.replay:
                outcome = measure(recipe.replace(replay=replay), train, with_labels(all_test, labels))
                print(f"Set {number}, replay={replay}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
