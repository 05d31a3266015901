"""From a handbook of invented facts to a judged student, with a teacher and judge behind a URL.

python -m benchmarks.synthesis gguf teacher.gguf
llama-server -m teacher.gguf --port 8080 -np 4 -c 8192 --jinja
python -m benchmarks.synthesis rows|train|judge --url http://127.0.0.1:8080/v1

After an interrupt, the same command continues a piece. The handbook and the questions are model-written.
Notebook 9 makes the same rows, so it can take the teacher's answers from here:

TEACHER_URL=http://127.0.0.1:8080/v1 python scripts/run_notebook.py --save notebooks/09_*.ipynb \\
    --teacher-answers build/synthesis/teacher-answers
"""

from __future__ import annotations

import argparse
import csv
import tempfile
import time
from pathlib import Path

import nbtoolkit as nbt
from nbtoolkit.data import Data
from nbtoolkit.data.provenance import Provenance
from nbtoolkit.data.records import Reading
from nbtoolkit.pretrained.hub import EXAMPLE
from nbtoolkit.synthesis.passages import read_documents

TEACHER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTIONS = Path(__file__).with_name("synthesis_questions.csv")
SAMPLED_ROWS = 30


def gguf(args: argparse.Namespace) -> None:
    """Write the teacher in 4 bits. An export needs an adapter, so it gets one of zeros."""
    import torch
    from peft import LoraConfig
    from safetensors.torch import save_file
    from transformers import AutoConfig

    width = AutoConfig.from_pretrained(TEACHER).hidden_size
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    weights = {f"{layer}.lora_A.weight": torch.zeros(1, width), f"{layer}.lora_B.weight": torch.zeros(width, 1)}
    config = LoraConfig(
        r=1, target_modules=["q_proj"], layers_to_transform=[0], task_type="CAUSAL_LM", base_model_name_or_path=TEACHER
    )
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        save_file(weights, Path(folder, "adapter_model.safetensors"))
        nbt.export(folder, args.file, precision="q4_k_m", check=False)


def rows(args: argparse.Namespace) -> None:
    """Make the rows, and print a sample for a reader to label as faithful or not."""
    data = nbt.synthesize(nbt.sample_path("handbook"), teacher_of(args), args.rows, args.folder)
    data.save(args.folder / "rows.jsonl")
    for number, row in enumerate(data.shuffle()[:SAMPLED_ROWS], 1):
        print(number, " -> ".join(message["content"] for message in row["messages"]))
    facts = len({source.group for source in data.provenance if source})
    print(f"Kept {len(data)} rows on {facts} questions; dropped {data.dropped}")


def train(args: argparse.Namespace) -> None:
    data = nbt.load_data(args.folder / "rows.jsonl")
    recipe = nbt.Recipe(args.student, learning_rate=1e-3, epochs=args.epochs, output_dir=str(args.folder), verify=False)
    run = nbt.train(nbt.load(nbt.plan(recipe, data)), data)
    print(f"{len(run.losses)} steps; the last loss is {run.losses[-1]:.3f}")


def judge(args: argparse.Namespace) -> None:
    model = nbt.load_run(nbt.list_runs(args.folder)[-1])
    evaluation = nbt.evaluate(model, questions(), judge=teacher_of(args), max_new_tokens=32, forgetting=False)
    evaluation.save(args.folder / "answers.csv", overwrite=True)
    print(evaluation)
    print(f"Judged right: {evaluation.base.scores.get('judged')} before, {evaluation.scores.get('judged')} after")
    print(f"Baselines, with the base model that is given the passage: {evaluation.baselines}")
    # The expected answers are names and numbers, so this checks the judge.
    for name, answers in (("before", evaluation.base.answers), ("after", evaluation.answers)):
        expected = [row["messages"][-1]["content"] for row in questions()]
        found = sum(key_word(wanted) in answer.lower() for wanted, answer in zip(expected, answers, strict=True))
        print(f"Answers with the expected name or number, {name}: {found} of {len(expected)}")


def key_word(answer: str) -> str:
    words = answer.lower().split()
    return next((word for word in words if word.isdigit()), words[-1])


def questions() -> Data:
    """Questions that are worded apart from the teacher's, each with the passage that answers it."""
    excerpts = read_documents([nbt.sample_path("handbook")], Reading(bool))
    by_heading = {str(excerpt.heading).rpartition(" > ")[2]: excerpt for excerpt in excerpts}
    records = []
    with QUESTIONS.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            source = Provenance("another model", *by_heading[row.pop("heading")])
            records.append({**row, "extras": source.as_extras()})
    return nbt.load_data(records)


def teacher_of(args: argparse.Namespace) -> nbt.Endpoint:
    return nbt.Endpoint(args.url, args.model, args.key_variable, concurrency=args.concurrency)


def main() -> None:
    pieces = {piece.__name__: piece for piece in (gguf, rows, train, judge)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("piece", choices=pieces)
    parser.add_argument("file", nargs="?", default="teacher.gguf", help="for gguf")
    parser.add_argument("--url", default="http://127.0.0.1:8080/v1")
    parser.add_argument("--model", default=TEACHER, help="the teacher's name on that server")
    parser.add_argument("--key-variable")
    parser.add_argument("--concurrency", type=int, default=4)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--student", default=EXAMPLE)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--folder", type=Path, default=Path("build/synthesis"))
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    pieces[args.piece](args)
    print(f"This took {time.process_time():.0f} s of processor time, beside the server's.")


if __name__ == "__main__":
    main()
