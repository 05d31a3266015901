"""`TrainedAdapter`: the one place that knows what an adapter was trained on, and how it was prompted.

That is its base model, chat template, new tokens, system prompt, prompt template, reasoning mode, labels and longest
row. A model answers well only when it is prompted as in training. So generation, evaluation, later stages and exports
all read these facts from here, and none keeps a copy or works one out again. A new fact of this kind belongs here too.

It is stored in a run's run.json, and in the nbtoolkit.json of an exported adapter.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from nbtoolkit.common.files import JsonValue
from nbtoolkit.data import Data, RowKinds
from nbtoolkit.data.chat.row_kinds import REASONING_KINDS
from nbtoolkit.data.messages import ChatMessage, say
from nbtoolkit.data.prompt_template import PromptTemplate


@dataclass(frozen=True)
class BaseModel:
    """The frozen model that an adapter was trained on."""

    name: str | None
    """A Hub name or a folder. An exported adapter has it in peft's config."""
    revision: str | None
    digest: str
    """Identifies its weights, so that the adapter is not put on other ones unnoticed."""
    quantization: str
    dtype: str


@dataclass(frozen=True)
class TrainedAdapter:
    """Everything besides its weights that it takes to load an adapter and prompt it as in training.

    A Model, a run's record, a `PeftAdapter` and an export's source each have one, as `trained`. The defaults stand for
    a model without an adapter, or for an adapter that nbtoolkit did not train.
    """

    base: BaseModel | None = None
    chat_template: str | None = None
    """The Jinja source with which the rows were rendered."""
    new_tokens: tuple[str, ...] = ()
    """The tokens whose embeddings the adapter trains."""
    system: str | None = None
    """The system prompt, which is supplied to every prompt that has none."""
    some_rows_lacked_system: bool = False
    """Whether any training row went without a system prompt, so that other rows may too."""
    prompt_template: PromptTemplate | None = None
    """How the columns of a row became the user's message."""
    kinds: RowKinds = field(default_factory=RowKinds)
    """The reasoning mode, the tools and the labels."""
    multi_turn: bool | None = None
    """Whether any row had several user's messages. None if that is not known."""
    longest_row: int | None = None
    """In tokens, over this stage and the earlier ones. A server needs a context of at least that."""
    teachers: tuple[str, ...] = ()
    """The models that wrote any of the rows, in this stage or an earlier one."""

    # Storing

    @classmethod
    def from_record(cls, record: Mapping[str, JsonValue]) -> TrainedAdapter:
        """Read the content of a run.json or an nbtoolkit.json, of any format."""
        identity = record["identity"]
        settings = record["settings"]
        base = BaseModel(
            name=record.get("model"),
            revision=record.get("revision"),
            digest=identity["model"],
            quantization=identity["quantization"],
            dtype=settings["dtype"],
        )
        kinds = RowKinds.from_record(record.get("row_kinds"))
        if kinds.reasoning not in (None, *REASONING_KINDS):
            raise ValueError(f"the reasoning mode {kinds.reasoning!r} is unknown")
        template = record.get("prompt_template")
        longest_row = record.get("longest_row") or settings.get("max_length")  # Earlier run formats have the latter.
        return cls(
            base=base,
            chat_template=record.get("chat_template"),
            new_tokens=tuple(settings.get("new_tokens", ())),
            system=record.get("system"),
            some_rows_lacked_system=bool(record.get("some_rows_lacked_system")),
            prompt_template=PromptTemplate.from_json(template) if template else None,
            kinds=kinds,
            multi_turn=record.get("multi_turn"),
            longest_row=longest_row if isinstance(longest_row, int) else None,
            teachers=tuple(record.get("teachers", ())),
        )

    def prompting_record(self) -> dict[str, JsonValue]:
        """The fields of run.json that follow from the training rows."""
        return {
            "system": self.system,
            "some_rows_lacked_system": self.some_rows_lacked_system,
            "prompt_template": self.prompt_template.to_json() if self.prompt_template else None,
            "row_kinds": self.kinds.to_record(),
            "multi_turn": self.multi_turn,
            "longest_row": self.longest_row,
            "teachers": list(self.teachers),
        }

    def to_record(self) -> dict[str, JsonValue]:
        """The content of nbtoolkit.json. The base model's name is left out, because it may be a private path."""
        if self.base is None:
            raise ValueError("An adapter without a known base model has no record.")
        return {
            "revision": self.base.revision,
            "identity": {"model": self.base.digest, "quantization": self.base.quantization},
            "settings": {"dtype": self.base.dtype, "new_tokens": list(self.new_tokens)},
            "chat_template": self.chat_template,
            **self.prompting_record(),
        }

    def for_publishing(self) -> TrainedAdapter:
        """A copy with only what it takes to load and prompt the adapter: none of the rows' labels or tool schemas.

        Each field that is published is named here, so that a new one stays private until it is added.
        """
        kinds = RowKinds(
            reasoning=self.kinds.reasoning,
            calls=self.kinds.calls,
            has_bare_tools=self.kinds.has_bare_tools,
            wraps_tools=self.kinds.wraps_tools,
            image_size=self.kinds.image_size,
        )
        return TrainedAdapter(
            base=self.base,
            chat_template=self.chat_template,
            new_tokens=self.new_tokens,
            system=self.system,
            some_rows_lacked_system=self.some_rows_lacked_system,
            prompt_template=self.prompt_template,
            kinds=kinds,
            multi_turn=self.multi_turn,
            longest_row=self.longest_row,
            teachers=self.teachers,
        )

    # Describing

    @property
    def worded_template(self) -> str | None:
        """The prompt template as text, if it adds words of its own to the columns."""
        template = self.prompt_template
        return str(template) if template and not template.is_one_column else None

    @property
    def templated_messages(self) -> str:
        """In words, which messages go into the prompt template. After a `mix`, those without an image may not."""
        only_with_images = self.prompt_template and self.prompt_template.only_with_images
        return "each user's message with an image" if only_with_images else "each user's message"

    def card_facts(self) -> dict[str, object]:
        """What a model card says of the rows, and of how to prompt as in training. None means nothing to say."""
        template = self.prompt_template
        return {
            "trained on model-written rows, by": ", ".join(self.teachers) or None,
            "system prompt": self.system,
            "prompt template": self.worded_template,
            "columns": template.columns or None if template and self.worded_template else None,
            "optional columns": template.context if template and template.context else None,
        }

    # Prompting as in training

    def with_system(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        """The conversation behind the system prompt of training, unless it has one of its own."""
        if not self.system or not messages or messages[0]["role"] == "system":
            return messages
        return [say("system", self.system), *messages]

    def user_message(self, text: str) -> str:
        """A bare string in the prompt template of training."""
        template = self.prompt_template and self.prompt_template.for_text
        return template.fill_with_text(text) if template else text

    def prompted(self, data: Data, *, fill_template: bool = True) -> Data:
        """Other rows with the system prompt and the prompt template of training, wherever they lack their own."""
        system = self.system if self._supplies_system_to(data) else None
        template = self.prompt_template if fill_template else None
        return data.prompted_with(system, template)

    def _supplies_system_to(self, data: Data) -> bool:
        """Whether rows without a system prompt get that of training.

        They go without it after `system=""`, and where they are mixed as the training rows were.
        """
        if data.origin.names_system:
            return False
        is_mixed = len(data.system_prompts) > 1
        return not (is_mixed and self.some_rows_lacked_system)
