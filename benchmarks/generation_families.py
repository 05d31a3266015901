"""`generate` on a list against stock transformers on the merged model, for each of some models.

python -m benchmarks.generation_families ibm-granite/granite-4.0-350m FOLDER...

Each model gets an adapter from one step of training. Stock has all prompts in one batch, padded on the left.
"""

from __future__ import annotations

import argparse
import operator
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

import nbtoolkit as nbt
from nbtoolkit.common import markup
from nbtoolkit.model.answer_tokens import stop_tokens
from nbtoolkit.model.prompt_forms import encode_prompt
from nbtoolkit.pretrained.hub import is_multimodal
from nbtoolkit.pretrained.modules import TORCH_DTYPES

Answers = list[list[int]]


def stock_side(model: nbt.Model, folder: Path, prompts: list[str], limit: int) -> Callable[[], Answers]:
    """Export the merged model, and return a call that answers the same prompt tokens with it."""
    plan = model.plan
    nbt.export(model, folder, format="merged", precision=plan.dtype, check=False, progress=None)
    auto_class = (
        AutoModelForImageTextToText if is_multimodal(AutoConfig.from_pretrained(folder)) else AutoModelForCausalLM
    )
    merged = auto_class.from_pretrained(folder, dtype=TORCH_DTYPES[plan.dtype], device_map=plan.device)
    ends = sorted(stop_tokens(model))
    merged.generation_config = GenerationConfig(max_new_tokens=limit, eos_token_id=ends, pad_token_id=ends[0])

    def answer() -> Answers:
        rows = [torch.tensor(encode_prompt(model, prompt, None).tokens, device=plan.device) for prompt in prompts]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        output = merged.generate(input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long())
        written = output[:, ids.shape[1] :].tolist()
        return [row[: next((n + 1 for n, token in enumerate(row) if token in ends), limit)] for row in written]

    return answer


def compared(name: str, args: argparse.Namespace, scratch: Path) -> tuple[str, ...]:
    data = nbt.load_data(args.data, progress=None).shuffle(seed=0)[: args.prompts]
    prompts = [row["messages"][-2]["content"] for row in data]
    recipe = nbt.Recipe(
        name, dtype=args.dtype, quantization="none", learning_rate=1e-3, max_steps=1, batch_size=1, output_dir=scratch
    )
    model = nbt.load(nbt.plan(recipe.replace(verify=False), data[:1], progress=None), progress=None)
    nbt.train(model, data[:1], progress=None)

    def ours() -> Answers:
        answers = nbt.generate(model, prompts, max_new_tokens=args.max_new_tokens, progress=None)
        return [answer.tokens for answer in answers]

    sides = [ours, stock_side(model, scratch / "merged", prompts, args.max_new_tokens)]
    answers = [side() for side in sides]  # These calls are not timed.
    seconds: list[list[float]] = [[], []]
    for _ in range(args.turns):  # The two take turns, because a machine's speed drifts.
        for side, times in zip(sides, seconds, strict=True):
            began = args.clock()
            side()
            times.append(args.clock() - began)
    own, stock = map(statistics.median, seconds)
    same = sum(map(operator.eq, *answers))
    return Path(name).name, f"{own:.3f}", f"{stock:.3f}", f"{stock / own:.2f}", f"{same} of {len(prompts)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", default=nbt.sample_path("tickets_train"))
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--prompts", type=int, default=12)
    parser.add_argument("--max-new-tokens", type=int, default=16)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument(
        "--processor-time", dest="clock", action="store_const", const=time.process_time, default=time.perf_counter
    )
    args = parser.parse_args()
    table = []
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            table.append(compared(name, args, Path(scratch)))
    print(markup.text_table(table, ("model", "seconds", "stock's seconds", "times as fast", "equal answers")))


if __name__ == "__main__":
    main()
