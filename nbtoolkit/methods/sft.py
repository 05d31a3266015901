"""Supervised fine-tuning (SFT): the loss is the mean negative log-probability of a step's answer tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from nbtoolkit.data import Data, RowKinds, Tokenized, tokenize
from nbtoolkit.events import Listener
from nbtoolkit.methods.base import Batch, Method, Metrics, Objective, TrainingInputs, UsualLength
from nbtoolkit.pretrained.processors import Processors
from nbtoolkit.recipe import Recipe
from nbtoolkit.step.batches import MicroBatch
from nbtoolkit.step.parallel import mean_loss

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from nbtoolkit.methods.plain_code.parts import CodeInputs, MethodCode

_SHORT_ANSWER_TOKENS = 32


class Sft(Method[Tokenized]):
    """Learn to write the answers of the rows."""

    name = "sft"
    has_token_loss = True  # So CPU threads can share a step, and a sweep can measure the loss on other rows.

    def examples(
        self,
        recipe: Recipe,
        data: Data,
        tokenizer: PreTrainedTokenizerBase,
        context: int | None,
        kinds: RowKinds,
        progress: Listener,
    ) -> Tokenized:
        processors = Processors.of(recipe) if data.images else None
        return tokenize(
            data,
            tokenizer,
            max_length=recipe.max_length,
            context=context,
            progress=progress,
            kinds=kinds,
            processors=processors,
        )

    def usual_length(self, examples: Tokenized) -> UsualLength:
        tokens = float(examples.trained_counts.mean())
        if tokens <= _SHORT_ANSWER_TOKENS:
            return UsualLength(
                "Short answers need", steps=80, least_epochs=3, most_epochs=10, too_few_steps=20, answer_tokens=tokens
            )
        who_needs = "Long answers are soon learned by heart, and need"
        return UsualLength(who_needs, steps=20, least_epochs=1, most_epochs=3, too_few_steps=4, answer_tokens=tokens)

    def objective(self, inputs: TrainingInputs[Tokenized]) -> Objective:
        return SftObjective(inputs)

    def plain_code(self, inputs: CodeInputs[Tokenized]) -> MethodCode:
        from nbtoolkit.methods.plain_code import sft

        return sft.plain_code(inputs)


class SftObjective:
    """The SFT objective."""

    def __init__(self, inputs: TrainingInputs[Tokenized]) -> None:
        self.inputs = inputs

    def batch(self, indices: list[int], steps_done: int) -> Batch:
        examples = self.inputs.examples
        stepper = self.inputs.stepper
        answer_tokens = int(examples.trained_counts[indices].sum())

        def loss(micro_batch: MicroBatch) -> Tensor:
            # Dividing by the whole step's answer tokens makes the result independent of how the step is split.
            return -stepper.log_probs(micro_batch).sum() / answer_tokens

        own = self.inputs.parallel.share(indices, examples.lengths)
        return Batch(rows=[examples[index] for index in own], tokens=int(examples.lengths[indices].sum()), loss=loss)

    def held_out(self, steps_done: int) -> tuple[float, Metrics]:
        examples = self.inputs.require_eval_examples()
        loss = mean_loss(self.inputs.stepper, examples, list(range(len(examples))), self.inputs.parallel)
        return loss, {}


METHOD = Sft()
