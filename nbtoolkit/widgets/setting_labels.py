"""The plain names of the Recipe's fields under "More settings", in their groups."""

from __future__ import annotations

from nbtoolkit.recipe import FIELDS, LABELS

_OWN_LABELS = {name: name.capitalize() for name in ("model", "device", "dtype", "quantization")} | LABELS
_GROUPS = {
    "What is trained": {
        "method": "Training method",
        "method_options": "Options of the method",
        "rewards": "Rewards",
        "start_from": "Run to go on from",
        "replay": "Share of general prompts",
    },
    "Steps and learning rate": {
        "max_steps": "Number of steps",
        "warmup": "Warm-up",
        "schedule": "Learning rate schedule",
        "weight_decay": "Weight decay",
        "max_grad_norm": "Gradient clipping",
        "shuffle": "Shuffle the rows",
        "seed": "Random seed",
    },
    "Adapter": {
        "lora_targets": "Layers to adapt",
        "lora_variant": "LoRA variant",
        "lora_dropout": "LoRA dropout",
        "new_tokens": "Tokens to add",
    },
    "Images": {
        "image_size": "Longest side in pixels",
        "train_vision": "Adapt the vision tower",
    },
    "Memory and speed": {
        "memory_limit": "Memory limit",
        "micro_batch_tokens": "Tokens in one pass",
        "gradient_checkpointing": "Gradient checkpointing",
        "offload": "Keep layers in RAM",
        "sharding": "Shard over the processes",
        "quantize_experts": "Quantize the experts",
        "attention": "Attention kernel",
        "fast": "Use the fast step",
        "verify": "Check the fast step",
    },
    "Saving and evaluating": {
        "output_dir": "Folder for runs",
        "save_steps": "Steps between saves",
        "eval_steps": "Steps between evaluations",
        "early_stopping": "Early stopping",
        "report_to": "Experiment trackers",
    },
    "Model files": {
        "revision": "Model revision",
        "chat_template": "Chat template",
        "trust_remote_code": "Run the model's own code",
    },
}


def _grouped() -> dict[str, dict[str, str]]:
    """Every field without a control of its own. One that no group lists goes under "Other", by its name."""
    fields = [name for name in FIELDS if name not in _OWN_LABELS]
    groups = {
        title: {name: label for name, label in labels.items() if name in fields} for title, labels in _GROUPS.items()
    }
    listed = {name for labels in groups.values() for name in labels}
    groups["Other"] = {name: name.replace("_", " ").capitalize() for name in fields if name not in listed}
    return {title: labels for title, labels in groups.items() if labels}


MORE_GROUPS = _grouped()
"""For each group's title, the label of each of its fields."""
MORE_LABELS = {name: label for labels in MORE_GROUPS.values() for name, label in labels.items()}
FIELD_LABELS = _OWN_LABELS | MORE_LABELS
"""The label of every Recipe field, in the control panel's order."""
