"""Models of well-known shapes with random weights, and rows for them, so that a benchmark needs no network."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbtoolkit.data import load_tokenizer
from nbtoolkit.pretrained.hub import EXAMPLE
from nbtoolkit.self_check import RandomModel, sizes


class RandomHybrid(RandomModel):
    """A Qwen3.5 with SmolLM2's tokenizer, so that it can take real rows. Every fourth layer attends."""

    def tokenizer(self) -> Any:
        return load_tokenizer(EXAMPLE)

    def config(self) -> Any:
        from transformers import AutoConfig

        heads = {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
        return AutoConfig.for_model("qwen3_5_text", vocab_size=self.vocabulary, **heads, **self.sizes)


SHAPES = {
    "135M": RandomModel("SmolLM2-135M's shape", sizes(30, 576, 1536, 9, 3, tied=True), 49152, 1024),
    "1.5B": RandomModel("Qwen2.5-1.5B's shape", sizes(28, 1536, 8960, 12, 2, tied=True), 151936, 1024),
    "8B": RandomModel("Llama 3.1 8B's shape", sizes(32, 4096, 14336, 32, 8), 128256, 1024),
    # With a sixth of the layers and a fifth of the vocabulary, the head has about its real share of the work.
    "qwen3.5": RandomHybrid("4 layers of Qwen3.5-0.8B's shape", sizes(4, 1024, 3584, 8, 2, tied=True), 49152, 512),
}
_BUILD = Path(__file__).parents[1] / "build"
_TEMPLATE_TOKENS = 4
_FIRST_WORD = 10


def with_layers(shape: RandomModel, layers: int) -> RandomModel:
    return dataclasses.replace(shape, sizes=shape.sizes | {"num_hidden_layers": layers})


def built(name: str, device: str, layers: int | None = None) -> Path:
    """The folder of a shape's weights. It stays in build/, for the next piece of a benchmark."""
    shape = SHAPES[name]
    layers = layers or shape.sizes["num_hidden_layers"]
    return write_model(with_layers(shape, layers), _BUILD / f"shape-{name}-{layers}", device)


def write_model(shape: RandomModel, folder: Path, device: str = "cpu") -> Path:
    """One matrix at a time, so that the model need not fit in memory. A folder that is complete is left as it is."""
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    index = folder / "model.safetensors.index.json"
    if index.exists():
        return folder
    config, files, random = shape.config(), {}, torch.Generator(device).manual_seed(0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    shape.tokenizer().save_pretrained(folder)
    for name, outline in model.named_parameters():
        weight = torch.empty_like(outline, device=device)
        weight = weight.fill_(1) if "norm" in name else weight.normal_(0, config.initializer_range, generator=random)
        files[name] = f"{name}.safetensors"
        save_file({name: weight.cpu()}, folder / files[name], {"format": "pt"})
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def conversations(shape: RandomModel, lengths: Any) -> list[dict[str, Any]]:
    """Rows of these many tokens, of which about half are the answer. They share no prefix."""
    random, rows = np.random.default_rng(0), []
    for length in lengths:
        words = [f"w{word}" for word in random.integers(_FIRST_WORD, shape.vocabulary, length - _TEMPLATE_TOKENS)]
        turns = {"user": words[: len(words) // 2], "assistant": words[len(words) // 2 :]}
        rows.append({"messages": [{"role": role, "content": " ".join(text)} for role, text in turns.items()]})
    return rows
