"""`ChatFormat`: the one way in which conversations become tokens, for training and for generation alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nbtoolkit.data.encoder import Encoder
from nbtoolkit.data.masking import Masker
from nbtoolkit.data.messages import Message, conversation
from nbtoolkit.data.records import BadRecord
from nbtoolkit.data.template import ChatTemplate, Refused, Tools
from nbtoolkit.data.tokenizer import start_ids
from nbtoolkit.errors import ToolkitError


class ChatFormat:
    """`stop_ids` are the tokens that end an answer, and `pad_id` is a token to fill batches with."""

    def __init__(self, tokenizer: Any) -> None:
        self.template = ChatTemplate(tokenizer)
        self.encoder = Encoder(tokenizer, self.template.source)
        self.masker = Masker(self.template, self.encoder.control, tokenizer.eos_token)
        if not self.masker.end_of_turn:
            raise ToolkitError(
                f"Neither the chat template nor the tokenizer of {tokenizer.name_or_path} has an end token, so an "
                "answer could never end. Set eos_token in the model's tokenizer_config.json."
            )
        ends = [tokenizer.convert_tokens_to_ids(self.masker.end_of_turn), tokenizer.eos_token_id]
        self.stop_ids: tuple[int, ...] = tuple(dict.fromkeys(end for end in ends if end is not None))
        self.pad_id: int = self.stop_ids[-1] if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self.start_ids = start_ids(tokenizer)

    def encode_prompt(self, messages: Sequence[Mapping[str, Any]], *, tools: Tools = None) -> list[int]:
        """The tokens that come before the answer to these messages in training."""
        try:
            pieces = self.masker.prompt(*self.prepare(conversation(messages), tools))
            return [token for ids in self.encoder.encode([[piece.text for piece in pieces]])[0] for token in ids]
        except BadRecord as cause:
            raise ToolkitError(f"Cannot use this prompt: {cause}.") from None
        except Refused as cause:
            raise ToolkitError(f"The model's chat template refuses this conversation: {cause}.") from None

    def encode_text(self, text: str) -> list[int]:
        """Plain text as it starts in training, without an end token."""
        return self.start_ids + self.encoder.encode([[self.encoder.shield(text)]])[0][0]

    def prepare(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """The conversation as the template is given it: in roles that it has, and with users' text kept as text."""
        messages, tools = self.template.adapt(messages, tools)
        shield = self.encoder.shield
        shielded = [
            {
                key: value if key == "role" else shield(value, is_answer=message["role"] == "assistant")
                for key, value in message.items()
            }
            for message in messages
        ]
        return shielded, shield(tools)
