"""A tokenizer in llama.cpp's terms. It is read from the tokenizer that training used, and never guessed.

`pretrained/gguf_tokenizers.py` decides which tokenizers can be written.
"""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING

from nbtoolkit.exporters.jinja_template import template_as_trained, with_media_markers
from nbtoolkit.exporters.source import ExportSource
from nbtoolkit.pretrained.families import family_in
from nbtoolkit.pretrained.gguf_tokenizers import SPACE, TokenizerJson, byte_level_pre_tokenizer

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import AddedToken


def start_token_text(source: ExportSource) -> str:
    """The start token that llama.cpp is to put before a prompt, or "" for none.

    There is one if the tokenizer puts it before plain text, and the chat template before a conversation.
    """
    prompt_ids = source.chat.encode_prompt(source.conversation("Q"))
    return str(source.tokenizer.bos_token) if source.chat.start_ids == prompt_ids[:1] else ""


class Vocabulary:
    """The tokenizer's part of a GGUF header."""

    def __init__(self, source: ExportSource) -> None:
        tokenizer = source.tokenizer
        self._source = source
        backend = tokenizer.backend_tokenizer
        self._bpe: TokenizerJson = json.loads(backend.to_str())["model"]

        # llama.cpp's names for the kind of vocabulary, and for the way it splits text.
        self._is_sentencepiece = bool(self._bpe.get("byte_fallback"))
        if not self._is_sentencepiece:
            self._model = "gpt2"
            self._pre_tokenizer = str(byte_level_pre_tokenizer(backend))
        else:
            # Ollama reads Gemma 4's vocabulary by its merges, and not as SentencePiece.
            is_gemma4 = family_in(source.config).gguf == "gemma4"
            self._model = "gemma4" if is_gemma4 else "llama"
            self._pre_tokenizer = "gemma4" if is_gemma4 else "default"

        self._tokens = {token_id: text for text, token_id in tokenizer.get_vocab().items()}
        self._adds_start_token = bool(start_token_text(source))
        self.leading_space = ""
        """A space that a chat template has to write before the prompt, because llama.cpp will not add it."""
        self._adds_space_prefix = False
        if self._is_sentencepiece:
            self._find_added_spaces()

    def _find_added_spaces(self) -> None:
        """See where the tokenizer adds SentencePiece's space to a conversation, and settle how llama.cpp gets the same.

        llama.cpp adds it after every control token or never, while transformers may add only the first.
        """
        source = self._source
        messages = source.conversation("Q", "A", "Q")
        text = source.prompts.text(messages)
        ids = source.chat.encode_prompt(messages)
        spaces_in_tokens = sum(self._tokens[token].count(SPACE) for token in ids)
        added_spaces = spaces_in_tokens - text.count(" ") - text.count(SPACE)
        begins_with_text = ids[0] not in source.tokenizer.added_tokens_decoder
        if added_spaces == 1 and begins_with_text:
            self.leading_space = " "
        else:
            self._adds_space_prefix = added_spaces > 0

    def model_name(self, title: str) -> str:
        """The model's name for the header, which affects how llama.cpp tokenizes.

        It drops the space after a control token if, and only if, that name has "phi-3" or "phi3" in it.
        """
        drops_spaces = any(token.rstrip for token in self._source.tokenizer.added_tokens_decoder.values())
        # For such a name, llama.cpp also looks up these four tokens, and fails without them.
        if drops_spaces and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= set(self._tokens.values()):
            return f"{title} (phi-3)"
        return re.sub("(?i)(phi)-?3", r"\1 3", title)

    def write(self, writer: GGUFWriter) -> None:
        """Add the tokens, the special tokens and the chat template to a header."""
        writer.add_tokenizer_model(self._model)
        writer.add_tokenizer_pre(self._pre_tokenizer)
        self._write_tokens(writer)
        self._write_special_tokens(writer)
        template = template_as_trained(self._source.prompts)
        if self._source.sees:
            template = with_media_markers(template, self._source.processor.image_token)
        if self.leading_space:
            template = "{{ ' ' }}" + template
        if "date_string" in template:  # llama.cpp would fill in today's date, which training did not.
            # nbt_unset is undefined on purpose, so the template takes its own default date.
            template = "{%- set date_string = nbt_unset %}\n" + template
        writer.add_chat_template(template)

    def _write_tokens(self, writer: GGUFWriter) -> None:
        token_ids = range(self._source.merged_config.get_text_config().vocab_size)
        added_tokens = self._source.tokenizer.added_tokens_decoder
        tokens = [self._tokens.get(token_id, f"[PAD{token_id}]") for token_id in token_ids]
        merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in self._bpe["merges"]]
        writer.add_token_list(tokens)
        writer.add_token_types([self._token_type(token_id, added_tokens.get(token_id)) for token_id in token_ids])
        if self._is_sentencepiece:
            # SentencePiece joins the pair whose result scores highest, so a token's first merge gives its score.
            ranks: dict[str, int] = {}
            for rank, pair in enumerate(merges):
                ranks.setdefault("".join(pair), rank)
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            writer.add_add_space_prefix(self._adds_space_prefix)
        if self._model != "llama":
            writer.add_token_merges([" ".join(pair) for pair in merges])

    def _write_special_tokens(self, writer: GGUFWriter) -> None:
        tokenizer = self._source.tokenizer
        stop_ids = self._source.stop_ids
        if tokenizer.bos_token_id is not None:
            writer.add_bos_token_id(tokenizer.bos_token_id)
        if tokenizer.unk_token_id is not None:
            writer.add_unk_token_id(tokenizer.unk_token_id)
        if tokenizer.pad_token_id is not None:
            writer.add_pad_token_id(tokenizer.pad_token_id)
        # A chat template prints the tokenizer's own end token, so that one keeps its place.
        eos_id = stop_ids[0] if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        writer.add_eos_token_id(eos_id)
        # GGUF has room for two more stop tokens: the end of a turn, and the end of a message.
        other_stop_ids = [token for token in stop_ids if token != eos_id]
        for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), other_stop_ids, strict=False):
            add(token)
        writer.add_add_bos_token(self._adds_start_token)
        writer.add_add_eos_token(False)

    def _token_type(self, token_id: int, added_token: AddedToken | None) -> int:
        from gguf import TokenType

        text = self._tokens.get(token_id)
        if text is None:
            return TokenType.UNUSED
        if self._is_sentencepiece and text == self._bpe.get("unk_token"):
            return TokenType.UNKNOWN
        if self._is_sentencepiece and re.fullmatch(r"<0x[0-9A-F]{2}>", text):
            return TokenType.BYTE
        if added_token is None:
            return TokenType.NORMAL
        if added_token.special or token_id in self._source.stop_ids:
            return TokenType.CONTROL
        return TokenType.USER_DEFINED
