"""Which tokenizers llama.cpp reproduces, and by what name it knows their way of splitting text.

There are two kinds: byte-level BPE that splits text in a way that llama.cpp has built in, and SentencePiece's BPE.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

TokenizerJson = dict[str, Any]
"""An object in a tokenizer.json."""

# The patterns that split text into words before BPE, letter for letter as the tokenizers have them.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LOWER_WORD = f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+"
_UPPER_WORD = f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*"
_QWEN2 = "|".join([_CONTRACTION, _BEFORE_WORD + r"\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _WHITESPACE])
_LLAMA3 = "|".join([_CONTRACTION, _BEFORE_WORD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _WHITESPACE])
_QWEN35 = "|".join(
    [_CONTRACTION, _BEFORE_WORD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _WHITESPACE]
)
_TEKKEN = "|".join([_LOWER_WORD, _UPPER_WORD, r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _WHITESPACE])
_GPT4O = "|".join(
    [
        f"{_LOWER_WORD}{_CONTRACTION}?",
        f"{_UPPER_WORD}{_CONTRACTION}?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _WHITESPACE,
    ]
)

PRE_TOKENIZERS = {
    ((_GPT2,), False): "gpt-2",
    ((r"\p{N}", _GPT2), False): "smollm",
    ((_QWEN2,), False): "qwen2",
    ((_QWEN35,), False): "qwen35",
    ((_GPT4O,), False): "gpt-4o",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_TEKKEN,), True): "tekken",
}
"""The names under which llama.cpp has each way of splitting text built in.

The key is the patterns, and whether a word that is in the vocabulary is taken whole, without the merges.
"""

# What SentencePiece writes for a space.
SPACE = "▁"
# The normalizers and pre-tokenizers that do what llama.cpp does with a SentencePiece vocabulary.
_SENTENCEPIECE_STEPS: list[TokenizerJson] = [
    {"type": "Prepend", "prepend": SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
    {"type": "Split", "pattern": {"String": " "}},  # Gemma's, after its spaces have been replaced.
    {"type": "Metaspace", "replacement": SPACE, "split": False},
]


def unknown_tokenizer(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """What would make llama.cpp tokenize otherwise, as the end of "nbtoolkit does not know", or None."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return f"its kind of tokenizer ({type(tokenizer).__name__})"
    model = backend.model
    kind = type(model).__name__
    if kind != "BPE" or model.continuing_subword_prefix or model.end_of_word_suffix:
        return f"its kind of tokenizer ({kind})"
    if model.byte_fallback:
        return None if _is_plain_sentencepiece(backend) else "the way its SentencePiece tokenizer treats text"
    return None if byte_level_pre_tokenizer(backend) else "the way its tokenizer splits text"


def byte_level_pre_tokenizer(backend: Tokenizer) -> str | None:
    """llama.cpp's name for the way in which a byte-level tokenizer splits text, if it has one."""
    normalizers, pre_tokenizers = _text_steps(backend)
    patterns = tuple(pattern for pattern in map(_split_pattern, pre_tokenizers) if pattern)
    name = PRE_TOKENIZERS.get((patterns, backend.model.ignore_merges))
    keeps_text = all(step["type"] == "NFC" for step in normalizers)
    return name if name and keeps_text and pre_tokenizers[-1]["type"] == "ByteLevel" else None


def _is_plain_sentencepiece(backend: Tokenizer) -> bool:
    """Whether the tokenizer has a token for every byte, and changes nothing in a text but its spaces."""

    def is_known(step: TokenizerJson) -> bool:
        return any(known.items() <= step.items() for known in _SENTENCEPIECE_STEPS)

    normalizers, pre_tokenizers = _text_steps(backend)
    steps = normalizers + pre_tokenizers
    has_all_bytes = all(backend.model.token_to_id(f"<0x{byte:02X}>") is not None for byte in range(256))
    return bool(steps) and has_all_bytes and all(map(is_known, steps))


def _text_steps(backend: Tokenizer) -> tuple[list[TokenizerJson], list[TokenizerJson]]:
    """The steps of the normalizer, and those of the pre-tokenizer.

    Each is read from its pickled state, which is its JSON. That of the whole tokenizer would take a second to write.
    """
    normalizer, pre_tokenizer = (
        None if component is None else json.loads(component.__getstate__())
        for component in (backend.normalizer, backend.pre_tokenizer)
    )
    return _steps(normalizer, "normalizers"), _steps(pre_tokenizer, "pretokenizers")


def _steps(component: TokenizerJson | None, sequence_key: str) -> list[TokenizerJson]:
    """The steps of a normalizer or a pre-tokenizer as a flat list. A Sequence holds its own under `sequence_key`."""
    if not component:
        return []
    if component["type"] != "Sequence":
        return [component]
    steps = []
    for inner in component[sequence_key]:
        steps += _steps(inner, sequence_key)
    return steps


def _split_pattern(step: TokenizerJson) -> str:
    """The pattern whose matches a step sets apart. It is "" if the step splits nothing, and "?" if it does more."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return _GPT2 if step.get("use_regex", True) else ""
    if step["type"] == "Digits" and step["individual_digits"]:
        return r"\p{N}"
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return str(step["pattern"].get("Regex", "?"))
    return "?"
