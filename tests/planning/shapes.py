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
