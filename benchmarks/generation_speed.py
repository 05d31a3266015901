"""`generate` against one stock peft call a prompt: ``python -m benchmarks.generation_speed RUN DATA``."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch

import nbtoolkit as nbt
from nbtoolkit.step.modules import TORCH_DTYPES, autocast


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("data")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--max-new-tokens", type=int, default=32)
    args = parser.parse_args()
    model = nbt.load_run(args.run)
    prompts = [row["messages"][:-1] for row in nbt.load_data(args.data).shuffle(seed=0)[: args.prompts]]

    def stock(messages: list[dict[str, str]]) -> str:
        inputs = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        with autocast(torch.device(model.plan.device), TORCH_DTYPES[model.plan.dtype]):
            output = model.module.generate(
                **inputs.to(model.plan.device), max_new_tokens=args.max_new_tokens, do_sample=False
            )
        return str(model.tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)).strip()

    def ours(prompt: Any) -> Any:
        return nbt.generate(model, prompt, max_new_tokens=args.max_new_tokens, progress=None)

    def timed(call: Callable[[Any], Any], prompt: Any) -> tuple[float, Any]:
        began = time.perf_counter()
        answer = call(prompt)
        return time.perf_counter() - began, answer

    stock(prompts[0]), ours(prompts[0])
    # The two take turns, prompt by prompt, because a machine's speed drifts.
    turns = [(timed(stock, prompt), timed(ours, prompt)[0]) for prompt in prompts[: len(prompts) // 2]]
    seconds, answers = timed(ours, prompts)
    turns += [(timed(stock, prompt), timed(ours, prompt)[0]) for prompt in prompts[len(prompts) // 2 :]]
    total, alone = sum(taken for (taken, _), _ in turns), sum(taken for _, taken in turns)
    same = sum(answer == expected for answer, ((_, expected), _) in zip(answers, turns, strict=True))
    print(f"{len(prompts)} prompts, one call each: peft {total:.1f} s, nbtoolkit {alone:.1f} s")
    print(f"As a list: {seconds:.1f} s, {total / seconds:.1f} times as fast as peft; {same} answers equal")


if __name__ == "__main__":
    main()
