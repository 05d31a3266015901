"""`Method`, which is all that the toolkit asks of a way of training, and what its training loop gets from one."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

from torch import Tensor

from nbtoolkit.common.errors import Check, ToolkitError, not_one_of
from nbtoolkit.common.messages import in_code, setting
from nbtoolkit.data import ChatFormat, Data, Examples, Row, RowKinds
from nbtoolkit.data.chat.answers import final_form
from nbtoolkit.data.chat.row_kinds import is_short
from nbtoolkit.data.messages import is_answer
from nbtoolkit.events import Event, Listener
from nbtoolkit.methods.rewards import Rewards
from nbtoolkit.recipe import FIELDS, Recipe

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from nbtoolkit.adapters.trained_adapter import TrainedAdapter
    from nbtoolkit.methods.plain_code.parts import CodeInputs, MethodCode
    from nbtoolkit.step.batches import MicroBatch
    from nbtoolkit.step.decoding import Sampler
    from nbtoolkit.step.parallel import Parallel
    from nbtoolkit.step.stepper import Stepper

Metrics = dict[str, float]
ExamplesT = TypeVar("ExamplesT", bound=Examples)


@dataclass
class Batch:
    """The rows of one optimiser step, and their loss."""

    rows: list[Row]
    """This process's share of the step's rows."""
    tokens: int
    """The tokens of the whole step, over all processes."""
    loss: Callable[[MicroBatch], Tensor]
    """Run the model on a micro-batch, and give a scalar whose gradient is that micro-batch's part of the step's."""
    outcome: Callable[[float], tuple[float, Metrics]] = lambda total: (total, {})
    """The step's loss and metrics, given the sum of `loss` over all micro-batches."""
    together: int = 1
    """So many consecutive rows must stay in one micro-batch, such as the two sides of a pair."""
    has_dropout: bool = True
    """False has the loop switch the model's dropout off for this step."""
    events: list[Event] = field(default_factory=list)
    """What to tell the listener once the step is done."""


class Objective(Protocol):
    """A method at work in one run. Every process must make the same calls."""

    def batch(self, indices: list[int], steps_done: int) -> Batch:
        """Prepare the optimiser step that trains on the examples with these indices."""

    def held_out(self, steps_done: int) -> tuple[float, Metrics]:
        """Measure the loss and the method's metrics on the evaluation examples."""


@dataclass(frozen=True)
class TrainingInputs(Generic[ExamplesT]):
    """What a method makes its Objective from."""

    settings: Recipe
    """The recipe with every "auto" resolved."""
    total_steps: int
    stepper: Stepper
    parallel: Parallel
    examples: ExamplesT
    eval_examples: ExamplesT | None
    rewards: Rewards
    first_epoch: Callable[[], list[list[int]]]
    """Gives the examples' indices for each step of the first epoch."""
    chat_format: ChatFormat
    stop_tokens: Collection[int]
    generate: Callable[[Sequence[list[int]], Sequence[int], Sampler, Listener], list[list[int]]]
    """From prompts' tokens and the most tokens of each answer to the answers' tokens, with their end tokens."""

    def require_eval_examples(self) -> ExamplesT:
        """The evaluation examples. The loop asks for a held-out loss only if there are some."""
        assert self.eval_examples is not None
        return self.eval_examples


@dataclass(frozen=True)
class UsualLength:
    """How much training a kind of example needs. `epochs="auto"` follows it."""

    who_needs: str
    """The start of the plan's reason, which goes on with "about 40 steps"."""
    steps: int
    least_epochs: int
    most_epochs: int
    too_few_steps: int
    """Even at the learning rate of "auto", fewer steps than these teach little."""
    answer_tokens: float | None = None
    """The mean length of the answers, if that is what decided."""


class Method(abc.ABC, Generic[ExamplesT]):
    """A way of training: its rows, options, workload, "auto" values, loss and scores. The defaults are SFT's."""

    name: ClassVar[str]

    # Rows
    needs_answers: ClassVar[bool] = True
    """False if prompts alone will do. A file then needs no column that is clearly the answer."""
    needs_pairs: ClassVar[bool] = False
    """Whether each row has a chosen and a rejected answer. `evaluate` then scores the preferences."""
    uses_rewards: ClassVar[bool] = False
    """Whether the model writes answers in training, which reward functions score. `evaluate` then scores the reward."""
    refines: ClassVar[bool] = False
    """Whether it improves the answers to a task that the model knows, and so keeps the prompts of `start_from`."""

    # Options
    option_checks: ClassVar[Mapping[str, Check]] = {}
    """The check of each name that `method_options` may have."""
    option_defaults: ClassVar[Mapping[str, Any]] = {}

    # Workload
    rows_together: ClassVar[int] = 1
    """So many consecutive rows must stay in one micro-batch."""
    has_token_loss: ClassVar[bool] = False
    """Whether the loss is the plain mean over the trained tokens, so that threads can share a step without state."""

    # Replay, whose rows need `has_token_loss`
    why_no_replay: ClassVar[str] = "this method's loss does not train on given answers."

    # "auto"
    rate_factor: ClassVar[float] = 1
    """The usual learning rate, as a share of SFT's."""
    too_high_factor: ClassVar[float] = 10
    """So many times the usual learning rate is likely to wreck the model."""

    @abc.abstractmethod
    def examples(
        self,
        recipe: Recipe,
        data: Data,
        tokenizer: PreTrainedTokenizerBase,
        context: int | None,
        kinds: RowKinds,
        progress: Listener,
    ) -> ExamplesT:
        """Tokenise the rows. `context` is the most tokens that the model takes."""

    @abc.abstractmethod
    def usual_length(self, examples: ExamplesT) -> UsualLength:
        """How much training these examples need."""

    @abc.abstractmethod
    def objective(self, inputs: TrainingInputs[ExamplesT]) -> Objective:
        """Make the run's Objective. It is called before the first update, and before a checkpoint is restored."""

    def check_rows(self, data: Data) -> None:
        """Refuse rows that are of the wrong kind, as far as that shows without a tokenizer."""

    def check_images(self, data: Data) -> None:
        """Refuse rows with images, unless the loss is that of SFT."""
        if data.images and not self.has_token_loss:
            raise ToolkitError(
                f"{self.name.upper()} cannot train on images, and {data.origin.name} has some. "
                + setting("method='sft'", verb="Set")
                + ", or use rows without images."
            )

    def check_loss(
        self, recipe: Recipe, examples: ExamplesT, eval_examples: ExamplesT | None, rewards: Rewards
    ) -> None:
        """Refuse options and rewards that the loss cannot work with. It is called before the run's folder is made."""

    def answer_kinds(self, data: Data, parent: TrainedAdapter) -> RowKinds:
        """What kinds of answer the model will give after training. `parent` is the adapter of `start_from`.

        Where most answers are labels of the parent, the rows go on with its task, and the model keeps all of those.
        """
        known = set(parent.kinds.labels)
        if not known:
            return data.kinds
        answers = [
            final_form(message).scored for row in data for message in row.get("messages", ()) if is_answer(message)
        ]
        if 2 * sum(answer in known for answer in answers) < len(answers):
            return data.kinds
        own = data.kinds.labels or filter(is_short, answers)
        return dataclasses.replace(data.kinds, labels=tuple(sorted(known.union(own))))

    def reasoning_mode(
        self,
        recipe: Recipe,
        kinds: RowKinds,
        parent: TrainedAdapter,
        tokenizer: PreTrainedTokenizerBase,
        chosen: str | None,
    ) -> str | None:
        """When the trained answers begin with reasoning: "always", "never" or "mixed".

        `chosen` is the mode that the user has set on the Model.
        """
        return kinds.reasoning

    def rows_per_example(self, recipe: Recipe) -> int:
        """How many rows the model is run on for each example of a step."""
        return self.rows_together

    def describe(self, recipe: Recipe) -> str | None:
        """The method's line in the plan, if it has one."""
        return None

    def plain_code(self, inputs: CodeInputs[ExamplesT]) -> MethodCode:
        """The method's part of the script that `save_code` writes."""
        raise self._no_plain_code()

    def require_plain_code(self) -> None:
        """Refuse a method whose own class has no `plain_code`. An inherited one would train with the parent's loss."""
        if "plain_code" not in vars(type(self)):
            raise self._no_plain_code()

    def _no_plain_code(self) -> ToolkitError:
        return ToolkitError(
            f"The method {self.name!r} cannot be saved as plain code, because its class does not define plain_code. "
            "Export the run's adapter instead."
        )

    def options(self, recipe: Recipe) -> dict[str, Any]:
        """The recipe's `method_options`, checked, together with the defaults."""
        options = dict(self.option_defaults)
        for name in recipe.method_options.keys() - self.option_checks.keys():
            if name in FIELDS:
                raise ToolkitError(f"{name} is a field of the Recipe itself. Move it out of method_options.")
            if not self.option_checks:
                raise ToolkitError(
                    f"method_options has {name}, and method is {self.name!r}. Set method to 'dpo' or 'grpo'."
                )
            raise not_one_of(f"{self.name} option", name, self.option_checks)
        for name, value in recipe.method_options.items():
            options[name] = self.option_checks[name](f"{name} in method_options", value)
        return options

    def check_recipe(self, recipe: Recipe) -> None:
        """Refuse settings that this method would ignore."""
        options = self.options(recipe)
        if recipe.rewards:
            self._require_use_for_rewards()
        if recipe.replay not in (0, "auto") and not self.has_token_loss:
            way_out = setting("replay=0", verb="Set") + " or 'auto', and replay in the SFT stage before it."
            raise ToolkitError(f"replay is {recipe.replay:g}, but {self.why_no_replay} " + way_out)
        if recipe.lora_dropout and options.get("disable_dropout"):
            raise ToolkitError(
                "lora_dropout would do nothing, because disable_dropout is on, as it is by default in trl's DPO. "
                + setting("lora_dropout=0", verb="Set")
                + ", or set disable_dropout to False in method_options."
            )

    def rewards(self, recipe: Recipe, given: object) -> Rewards:
        """The recipe's rewards and those that `train` was given. It is an error if they don't suit the method."""
        rewards = Rewards(recipe.rewards, given)
        if rewards:
            self._require_use_for_rewards()
        elif self.uses_rewards:
            raise ToolkitError(
                f"{self.name.upper()} learns from rewards, and there are none. "
                "Set rewards to exact_match, valid_json, pattern:REGEX or module:function."
                + in_code(" In code, train(..., rewards=[...]) takes functions too.")
            )
        return rewards

    def _require_use_for_rewards(self) -> None:
        if not self.uses_rewards:
            change = setting("method='grpo'", verb="Set")
            raise ToolkitError(f"Only GRPO uses rewards, and method is {self.name!r}. " + change + ".")
