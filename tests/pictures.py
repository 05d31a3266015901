"""Tiny multimodal models with their families' real processors, and drawn pictures to train them on."""

import copy
import importlib.util
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests import tiny

_IDEFICS_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_IDEFICS_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
_SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 32, "patch_size": 8, "hidden_act": "gelu_pytorch_tanh"}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def _idefics(name):
    return {
        "text": "llama",
        "config": {"vision_config": _SIGLIP, "scale_factor": 2, "pad_token_id": 0},
        "tokens": _IDEFICS_TOKENS,
        "ids": {"image_token_id": "<image>"},
        "placeholder": "<image>",
        "images": {
            "image_processor_type": f"{name}ImageProcessor",
            "size": {"longest_edge": 128},
            "max_image_size": {"longest_edge": 32},
            **_HALVES,
        },
        "processor": {"processor_class": f"{name}Processor", "image_seq_len": 4},
    }


def _qwen(text, **vision):
    sight = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    return {
        "text": text,
        "config": {"vision_config": {**sight, "patch_size": 8, "num_position_embeddings": 16, **vision}},
        "tokens": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
        "ids": {
            "image_token_id": "<|image_pad|>",
            "video_token_id": "<|video_pad|>",
            "vision_start_token_id": "<|vision_start|>",
            "vision_end_token_id": "<|vision_end|>",
        },
        "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
        "images": {
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 8,
            "size": {"shortest_edge": 32 * 32, "longest_edge": 128 * 128},
        },
        "processor": {"processor_class": "Qwen3VLProcessor"},
    }


_GEMMA3_NAMES = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_GEMMA4_NAMES = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "audio_token": "<|audio|>",
}
_GEMMA4_NAMES |= {"boa_token": "<|audio>", "eoa_token": "<audio|>"}
_GEMMA4 = tiny.WRAPPERS["gemma4"][1]
FAMILIES = {
    "idefics3": _idefics("Idefics3"),
    "smolvlm": _idefics("SmolVLM"),
    "qwen3_vl": _qwen("qwen3_vl_text", deepstack_visual_indexes=[0, 1]),
    "qwen3_5": _qwen("qwen3_5_text"),
    "qwen3_5_moe": _qwen("qwen3_5_moe_text"),
    "gemma3": {
        "text": "gemma3_text",
        "config": {"vision_config": {**_SIGLIP, "vision_use_head": False}, "mm_tokens_per_image": 16},
        "tokens": list(_GEMMA3_NAMES.values()),
        "names": _GEMMA3_NAMES,
        "ids": {f"{name}_index": token for name, token in _GEMMA3_NAMES.items()},
        "placeholder": "<start_of_image>",
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 16},
    },
    "gemma4": {
        "text": "gemma4_text",
        "text_config": {"use_bidirectional_attention": "vision"},
        "config": {
            **_GEMMA4,
            "vision_config": {**_GEMMA4["vision_config"], "patch_size": 2, "use_clipped_linears": True},
        },
        "tokens": [*_GEMMA4_NAMES.values(), "<|video|>"],
        "names": _GEMMA4_NAMES,
        "ids": {f"{name}_id": token for name, token in _GEMMA4_NAMES.items()} | {"video_token_id": "<|video|>"},
        "placeholder": "<|image|>",
        "images": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "max_soft_tokens": 70},
        "processor": {"processor_class": "Gemma4Processor"},
    },
    "mistral3": {
        "text": "ministral3",
        "config": {
            "vision_config": {**_SIGLIP, "model_type": "pixtral", "image_size": 128, "hidden_act": "silu"},
            "tie_word_embeddings": False,
        },
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "ids": {"image_token_index": "[IMG]"},
        "placeholder": "[IMG]",
        "images": {"image_processor_type": "PixtralImageProcessor", "patch_size": 8, "size": {"longest_edge": 128}},
        "processor": {"processor_class": "PixtralProcessor", "patch_size": 8, "spatial_merge_size": 2},
    },
    "llama4": {
        "text": "llama4_text",
        "config": {
            "vision_config": {
                **tiny.WRAPPERS["llama4"][1]["vision_config"],
                "intermediate_size": 128,
                "image_size": 32,
                "patch_size": 8,
            }
        },
        "tokens": [
            f"<|{name}|>"
            for name in ["image", "patch", "image_start", "image_end", "tile_x_separator", "tile_y_separator"]
        ],
        "ids": {"image_token_index": "<|patch|>"},
        "placeholder": "<|image|>",
        "images": {"image_processor_type": "Llama4ImageProcessor", "size": {"height": 32, "width": 32}},
        "processor": {"processor_class": "Llama4Processor", "patch_size": 8},
    },
}
_NEEDS = {"llama4": "torchvision", "smolvlm": "num2words"}
NAMES = [
    pytest.param(name, marks=pytest.mark.skip(reason=f"its processor needs {_NEEDS[name]}"))
    if name in _NEEDS and not importlib.util.find_spec(_NEEDS[name])
    else name
    for name in FAMILIES
]
"""For `parametrize`."""
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}


def template(placeholder):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + placeholder + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def build_model(folder, family="idefics3"):
    """Save a seeded random model with its tokenizer and its processor's files, and return the folder."""
    import torch
    from tokenizers import Tokenizer
    from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

    facts = copy.deepcopy(FAMILIES[family])
    # Real vocabularies have a token for a blank line, into which an image's own line breaks merge.
    rules = json.loads(tiny.build_tokenizer().backend_tokenizer.to_str())
    rules["model"]["vocab"]["ĊĊ"] = len(rules["model"]["vocab"])
    rules["model"]["merges"].append(["Ċ", "Ċ"])
    backend = Tokenizer.from_str(json.dumps(rules))
    backend.add_special_tokens(facts["tokens"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=template(facts["placeholder"]),
        extra_special_tokens=facts.get("names", {}),
    )
    text = copy.deepcopy(tiny.FAMILIES[facts["text"]]) | facts.get("text_config", {})
    text |= {"model_type": facts["text"], "vocab_size": 384, "bos_token_id": 0, "pad_token_id": 0}
    text["eos_token_id"] = tokenizer.eos_token_id
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in facts["ids"].items()}
    config = AutoConfig.for_model(family, **facts["config"], **ids, text_config=text, initializer_range=0.1)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config)
        for name, weight in model.named_parameters():
            if "projection_weight" in name:  # Gemma 3's projector starts at zero, which would hide the image.
                weight.normal_(std=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(facts["images"]))
    Path(folder, "processor_config.json").write_text(json.dumps(facts["processor"]))
    return str(folder)


def picture(path, colour="red", size=(32, 32)):
    """Draw a noisy picture of one colour, whose noise depends on its name, and return its path as text."""
    noise = np.random.default_rng(zlib.crc32(Path(path).name.encode())).integers(-30, 30, (size[1], size[0], 3))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((noise + COLOURS[colour]).astype(np.uint8)).save(path)
    return str(path)


def asking(*parts):
    """A user's message. A part that ends in .png is an image."""
    content = [
        {"type": "image", "image": part} if part.endswith(".png") else {"type": "text", "text": part} for part in parts
    ]
    return {"role": "user", "content": content}


def colour_rows(folder, count=12, size=(32, 32)):
    """Rows with one text, which only their pictures tell apart."""
    rows = []
    for number in range(count):
        colour = list(COLOURS)[number % len(COLOURS)]
        path = picture(Path(folder, f"{number}.png").absolute(), colour, size)
        rows.append({"messages": [asking(path, "What colour?"), {"role": "assistant", "content": colour}]})
    return rows
