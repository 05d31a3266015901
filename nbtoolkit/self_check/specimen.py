"""The self-test's model and data: a few layers of a real model's shape, with random weights and made-up words."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbtoolkit.step.randomness import OwnGenerators

_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
_MARKS = ("<end>", "<system>", "<user>", "<assistant>", "<unknown>")
# From this many operations a second on, a device gets the larger model. The smaller one would not keep it busy.
_FAST_DEVICE = 1e12


@dataclass(frozen=True)
class Specimen:
    name: str
    sizes: dict[str, int]
    vocabulary: int
    longest_row: int

    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer, models, pre_tokenizers
        from transformers import PreTrainedTokenizerFast

        words = [*_MARKS, *(f"w{number}" for number in range(len(_MARKS), self.vocabulary))]
        backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unknown>"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=_TEMPLATE)

    def config(self) -> Any:
        from transformers import AutoConfig

        # Always a Llama: for some model types, such as Qwen2, transformers puts their own tokenizer in place of ours.
        return AutoConfig.for_model("llama", vocab_size=self.vocabulary, eos_token_id=0, **self.sizes)

    def save(self, folder: Path) -> None:
        from transformers import AutoModelForCausalLM

        self.tokenizer().save_pretrained(folder)
        with OwnGenerators(0):
            AutoModelForCausalLM.from_config(self.config(), dtype=torch.bfloat16).save_pretrained(folder)

    def rows(self) -> list[dict[str, Any]]:
        """One step's conversations, which share a system prompt and differ in length."""
        random = np.random.RandomState(0)

        def words(count: int) -> str:
            return " ".join(f"w{number}" for number in random.randint(len(_MARKS), self.vocabulary, count))

        system = words(self.longest_row // 8)
        lengths = np.linspace(self.longest_row // 8, self.longest_row * 3 // 8, 8, dtype=int)
        turns = [{"system": system, "user": words(length), "assistant": words(length)} for length in lengths]
        return [{"messages": [{"role": role, "content": text} for role, text in row.items()]} for row in turns]


def sizes(layers: int, hidden: int, mlp: int, heads: int, key_heads: int, *, tied: bool = False) -> dict[str, int]:
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    return dict(zip(names, (layers, hidden, mlp, heads, key_heads), strict=True), tie_word_embeddings=tied)


SMALL = Specimen("3 layers of SmolLM2-135M's shape", sizes(3, 576, 1536, 9, 3), 8192, 96)
LARGE = Specimen("2 layers of Qwen2.5-1.5B's shape", sizes(2, 1536, 8960, 12, 2), 16384, 512)


def specimen_for(device: str) -> Specimen:
    matrix, seconds = torch.ones(2048, 2048, device=device), []
    for _ in range(3):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return LARGE if device != "cpu" and 2 * 2048**3 / min(seconds) > _FAST_DEVICE else SMALL
