"""Plant faults in a labelled file, and report what the audit finds, its false alarms and its CPU time.

    python -m benchmarks.audit_faults FILE [--prompt COLUMN] [--response COLUMN] [--rows N ...] [--template]

Rows beyond the file's own are made of two prompts with the same label. --template puts every prompt behind one long
instruction. "Other" counts the findings that were not planted: false alarms, or faults that the file had already.
Fails if 10,000 rows take over a minute, or if a character takes 1.5 times as long at the largest size as at the next.
"""

from __future__ import annotations

import argparse
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from nbtoolkit.common import markup
from nbtoolkit.data import load_data
from nbtoolkit.data.auditing import audit
from nbtoolkit.data.auditing.findings import Audit

MOST_SECONDS = 60
FAULTY_SHARE = 0.02
INSTRUCTION = (
    "You work at the help desk of a bank. Read the message of the customer below, think about what they need, and "
    "answer with the name of the one team that should deal with it. Message: "
)

LabelledRow = tuple[str, str]


def with_typo(prompt: str, chance: random.Random) -> str:
    """The prompt with a letter of its longest word dropped, doubled, replaced or swapped with the next."""
    word = max(prompt.split(), key=lambda candidate: len(candidate) * candidate.isalpha())
    at = chance.randrange(max(len(word) - 1, 1))
    typo = chance.choice([word[at + 1 : at + 2], word[at] + word[at : at + 2], "x" + word[at + 1 : at + 2]])
    typo = chance.choice([typo, typo, typo, word[at : at + 2][::-1]])
    return prompt.replace(word, word[:at] + typo + word[at + 2 :], 1)


EDITS: list[Callable[[str, random.Random], str]] = [
    lambda prompt, _: prompt.upper(),
    lambda prompt, _: "  ".join(prompt.split()) + " !",
    lambda prompt, _: f"Hi, {prompt} Thanks",
    with_typo,
    with_typo,
]


@dataclass
class Planted:
    """Training and test rows, and the indices of the faults among them."""

    train: list[LabelledRow]
    test: list[LabelledRow]
    faults: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))

    def add(self, kind: str, row: LabelledRow) -> None:
        rows = self.test if kind == "leaks" else self.train
        self.faults[kind].add(len(rows))
        rows.append(row)


def grown(rows: list[LabelledRow], count: int, chance: random.Random) -> list[LabelledRow]:
    prompts = defaultdict(list)
    for prompt, label in rows:
        prompts[label].append(prompt)
    sample = chance.sample(rows, min(count, len(rows)))
    for prompt, label in chance.choices(rows, k=count - len(sample)):
        sample.append((f"{prompt} {chance.choice(prompts[label])}", label))
    chance.shuffle(sample)
    return sample


def plant(rows: list[LabelledRow], count: int) -> Planted:
    chance = random.Random(0)
    each = round(count * FAULTY_SHARE)
    clean = grown(rows, count - 2 * each + count // 20, chance)
    planted = Planted(clean[count // 20 :], clean[: count // 20])
    labels = sorted({label for _, label in rows})
    victims = iter(chance.sample(range(len(planted.train)), 4 * each + 5))
    for number in range(each):
        for kind in ("duplicates", "leaks", "conflicts", "suspects"):
            index = next(victims)
            prompt, label = planted.train[index]
            if kind in ("conflicts", "suspects"):
                label = chance.choice([other for other in labels if other != label])
            if kind == "suspects":
                planted.train[index] = prompt, label
                planted.faults[kind].add(index)
            else:
                planted.add(kind, (EDITS[number % len(EDITS)](prompt, chance), label))
    for index, respelt in zip(
        victims, [str.swapcase, str.title, "{}.".format, lambda text: text + text[-1]], strict=False
    ):
        prompt, label = planted.train[index]
        planted.train[index] = prompt, respelt(label)
        planted.faults["spellings"].add(index)
    for prompt in ("Do you sell umbrellas?", "Is the roof garden open?"):
        planted.add("rare_labels", (prompt, "planted_rare_label"))
    return planted


def score(result: Audit, planted: Planted) -> list[tuple[object, ...]]:
    """For each kind: how many faults were planted, how many of those were found, and how many others."""
    faults = planted.faults
    found = {
        "duplicates": result.duplicates,
        "conflicts": result.conflicts,
        "leaks": [[index] for index in result.leaks],
        "spellings": [[index] for index in result.to_drop("spellings")],
        "rare_labels": [[index] for index in result.to_drop("rare_labels")],
    }
    lines: list[tuple[object, ...]] = []
    for kind, groups in found.items():
        hits = sum(len(faults[kind].intersection(group)) for group in groups)
        lines.append((kind, len(faults[kind]), hits, sum(map(faults[kind].isdisjoint, groups))))
    wrong = faults["suspects"] | faults["conflicts"]  # A planted conflict has a wrong label too.
    for name, suspects in (("suspects", result.suspects), (f"the first {len(wrong)}", result.suspects[: len(wrong)])):
        hits = len(wrong.intersection(suspects))
        lines.append((name, len(wrong), hits, len(suspects) - hits))
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--prompt")
    parser.add_argument("--response")
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000, 40_000])
    parser.add_argument("--template", action="store_true")
    args = parser.parse_args()
    data = load_data(args.file, prompt=args.prompt, response=args.response)
    rows = [(row["messages"][-2]["content"], row["messages"][-1]["content"]) for row in data]
    audit(data[:1000])  # Imports scikit-learn, which is not to be timed.

    times = {}
    seconds_a_character = []
    for count in sorted(args.rows):
        planted = plant(rows, count)
        train, test = (
            load_data([{"prompt": INSTRUCTION * args.template + prompt, "response": label} for prompt, label in part])
            for part in (planted.train, planted.test)
        )
        start = time.process_time()
        result = audit(train, test)
        seconds = time.process_time() - start
        times[count] = seconds
        characters = sum(len(row["messages"][0]["content"]) for row in train)
        seconds_a_character.append(seconds / characters)
        print(
            f"\n{len(train):,} rows and {len(test):,} test rows, {characters:,} characters: {seconds:.1f} s of CPU time"
        )
        print(markup.text_table(score(result, planted), ["Finding", "Planted", "Found", "Other"]))
    *smaller, largest = seconds_a_character
    is_linear = not smaller or largest <= 1.5 * smaller[-1]
    return int(times.get(10_000, 0) > MOST_SECONDS or not is_linear)


if __name__ == "__main__":
    sys.exit(main())
