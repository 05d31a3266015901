"""Configs of full-size models, written from their published shapes. They have no weights."""

import json


def mistral_7b(folder, **overrides):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 32000}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps({"model_type": "mistral", "dtype": "bfloat16"} | sizes | heads | overrides)
    )
    return str(folder)


def llama(folder, size):
    """Llama 3.1 with "8B" or "70B" parameters."""
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    sizes = dict(zip(names, {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}[size], strict=True))
    return mistral_7b(folder, model_type="llama", vocab_size=128256, max_position_embeddings=131072, **sizes)
