"""Group relative policy optimisation (GRPO): the model answers each prompt several times, and learns from the better.

`rewards.py` scores the answers, and `grpo_loss.py` has the advantages and the losses.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbtoolkit.common.errors import (
    Check,
    any_number,
    count,
    flag,
    name_or_switch,
    not_negative,
    number,
    one_of,
    one_or_several,
    positive,
    refused,
    share,
)
from nbtoolkit.data import ChatFormat, Data, Prompts, RowKinds
from nbtoolkit.data.chat.answers import AnswerReader
from nbtoolkit.data.chat.prompts import Prompt
from nbtoolkit.events import Event, Listener, Note, Sampled
from nbtoolkit.methods.base import Batch, Method, Metrics, Objective, TrainingInputs, UsualLength
from nbtoolkit.methods.grpo_loss import GrpoLoss
from nbtoolkit.methods.log_prob_table import LogProbTable
from nbtoolkit.methods.rewards import Rewards
from nbtoolkit.pretrained.modules import AdapterCopy
from nbtoolkit.recipe import Recipe
from nbtoolkit.step.batches import MicroBatch
from nbtoolkit.step.decoding import Sampler
from nbtoolkit.step.scoring import token_log_probs

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from nbtoolkit.adapters.trained_adapter import TrainedAdapter
    from nbtoolkit.methods.plain_code.parts import CodeInputs, MethodCode

# The warning that nothing is learned comes after so many steps. One is common once a task is nearly learned.
_IDLE_STEPS = 3
_SAMPLING_OPTIONS = ("temperature", "top_p", "top_k", "min_p")


def _thinking_switch(name: str, value: object) -> dict[str, bool]:
    """Check `chat_template_kwargs`, of which only `enable_thinking` is supported."""
    if not (isinstance(value, Mapping) and list(value) == ["enable_thinking"]):
        raise refused(name, value, '{"enable_thinking": True} or {"enable_thinking": False}')
    return {"enable_thinking": flag("enable_thinking", value["enable_thinking"])}


class Grpo(Method[Prompts]):
    """Learn from the rewards of the model's own answers to prompts."""

    name = "grpo"
    why_no_replay = "GRPO learns from rewards, which a general prompt lacks. A beta keeps the model near its start."
    needs_answers = False
    uses_rewards = True
    refines = True
    # GRPO pushes on answers that the model already gives, and nothing in its loss keeps the language sound.
    rate_factor = 0.2
    too_high_factor = 3
    # The names are those of trl's GRPOConfig.
    option_checks: ClassVar[Mapping[str, Check]] = {
        "num_generations": number("a whole number from 2", lambda value: value >= 2, whole=True),
        "max_completion_length": count,
        "chat_template_kwargs": _thinking_switch,
        "temperature": positive,
        "top_p": number("above 0 and at most 1", lambda value: 0 < value <= 1),
        "top_k": number("a whole number from 0", lambda value: value >= 0, whole=True),
        "min_p": share,
        "reward_weights": one_or_several(any_number),
        **dict.fromkeys(("beta", "epsilon", "epsilon_high", "delta"), not_negative),
        **dict.fromkeys(("loss_type", "scale_rewards", "multi_objective_aggregation"), name_or_switch),
        "importance_sampling_level": one_of("token", "sequence"),
        **dict.fromkeys(("sapo_temperature_pos", "sapo_temperature_neg"), positive),
        **dict.fromkeys(("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"), any_number),
        **dict.fromkeys(("mask_truncated_completions", "use_bias_correction_kl", "disable_dropout"), flag),
    }
    # trl's defaults for the options that planning needs. The loss has the others.
    option_defaults: ClassVar[Mapping[str, Any]] = {
        "num_generations": 8,
        "max_completion_length": 512,
        "temperature": 1.0,
        "beta": 0.0,
    }

    def examples(
        self,
        recipe: Recipe,
        data: Data,
        tokenizer: PreTrainedTokenizerBase,
        context: int | None,
        kinds: RowKinds,
        progress: Listener,
    ) -> Prompts:
        most_tokens = context if recipe.max_length == "auto" else recipe.max_length
        answer_limit = self.options(recipe)["max_completion_length"]
        return Prompts(data, ChatFormat(tokenizer, kinds), answer_tokens=answer_limit, most_tokens=most_tokens)

    def check_loss(self, recipe: Recipe, examples: Prompts, eval_examples: Prompts | None, rewards: Rewards) -> None:
        rewards.require_columns(examples)
        if eval_examples:
            rewards.require_columns(eval_examples)
        GrpoLoss(self.options(recipe), rewards.names)

    def answer_kinds(self, data: Data, parent: TrainedAdapter) -> RowKinds:
        """GRPO trains on none of the data's answers, so a trained model goes on answering as it did."""
        return parent.kinds if parent.base else data.kinds

    def reasoning_mode(
        self,
        recipe: Recipe,
        kinds: RowKinds,
        parent: TrainedAdapter,
        tokenizer: PreTrainedTokenizerBase,
        chosen: str | None,
    ) -> str | None:
        """As the user asked, else as the parent was trained or the rows show, else as the chat template has it."""
        template_arguments = self.options(recipe).get("chat_template_kwargs")
        if template_arguments is not None:
            return "always" if template_arguments["enable_thinking"] else "never"
        if chosen:
            return chosen
        if parent.base or kinds.thinks:
            return kinds.reasoning
        return ChatFormat(tokenizer).default_reasoning()

    def rows_per_example(self, recipe: Recipe) -> int:
        return self.options(recipe)["num_generations"]

    def usual_length(self, examples: Prompts) -> UsualLength:
        return UsualLength("Learning from rewards needs", steps=40, least_epochs=1, most_epochs=10, too_few_steps=5)

    def describe(self, recipe: Recipe) -> str:
        options = self.options(recipe)
        answers = f"{options['num_generations']:,} answers of up to {options['max_completion_length']:,} tokens"
        line = f"{recipe.batch_size:,} prompts a step, each with {answers}."
        if options["beta"]:
            reference = "the adapter of start_from" if recipe.start_from else "the base model"
            line += f" beta holds it near {reference}."
        return line

    def objective(self, inputs: TrainingInputs[Prompts]) -> Objective:
        return GrpoObjective(inputs, self.options(inputs.settings))

    def plain_code(self, inputs: CodeInputs[Prompts]) -> MethodCode:
        from nbtoolkit.methods.plain_code import grpo

        return grpo.plain_code(inputs)


class Completion(NamedTuple):
    """One answer of the model to a prompt."""

    tokens: list[int]
    """With the end token, if the answer reached one."""
    text: str
    rewards: list[float]
    """One from each reward function. NaN where a function has no opinion."""


class _Group(NamedTuple):
    """The answers to one prompt."""

    completions: list[Completion]
    reference_log_probs: list[np.ndarray]
    """Of each answer's tokens under the reference policy. Zeros if there is none, because `beta` is 0."""


class GrpoObjective:
    """The GRPO objective. Create it before the first update: it copies the adapter as the reference policy."""

    def __init__(self, inputs: TrainingInputs[Prompts], options: dict[str, Any]) -> None:
        self._inputs = inputs
        self._stepper = inputs.stepper
        self._parallel = inputs.parallel
        self._rewards = inputs.rewards
        self._options = options
        self._group_size: int = options["num_generations"]
        self._loss = GrpoLoss(options, inputs.rewards.names)
        self._reference_adapter = AdapterCopy(inputs.stepper.module) if options["beta"] else None
        self._idle_steps = 0
        self._has_learned = False
        self._has_warned = False

    def batch(self, indices: list[int], steps_done: int) -> Batch:
        """Sample a group of answers to each prompt. The step's table has a line for each answer, group by group."""
        prompts = self._inputs.examples
        self._rewards.logged.clear()
        groups = self._parallel.map(
            lambda own, listener: self._sample_groups(own, steps_done, listener), indices, prompts.lengths
        )
        asked: list[Prompt] = []
        completions: list[Completion] = []
        references: list[np.ndarray] = []
        for index, group in zip(indices, groups, strict=True):
            asked += [prompts.prompts[index]] * self._group_size
            completions += group.completions
            references += group.reference_log_probs

        end_tokens = {*self._inputs.stop_tokens, self._inputs.chat_format.pad_id}  # As trl counts them.
        are_cut = [completion.tokens[-1] not in end_tokens for completion in completions]
        lengths = np.array([len(completion.tokens) for completion in completions])
        advantages, step_loss = self._loss.for_step(
            [completion.rewards for completion in completions], are_cut, references
        )

        # A group without an advantage has no gradient, unless `beta` holds it near the reference.
        has_advantage = advantages.reshape(-1, self._group_size).any(1)
        trained_groups = np.flatnonzero(has_advantage | bool(self._reference_adapter)).tolist()
        prompt_tokens = [len(prompts.prompts[index].tokens) for index in indices]
        group_tokens = lengths.reshape(-1, self._group_size).sum(1) + prompt_tokens
        own_lines = self._lines_of(self._parallel.share(trained_groups, group_tokens))
        table = LogProbTable(references, own_lines, self._stepper, self._options["temperature"])

        sampling_metrics = {
            "completions/mean_length": float(lengths.mean()),
            "completions/clipped_ratio": float(np.mean(are_cut)),
        }
        for name, values in self._rewards.logged.items():
            sampling_metrics[name] = float(np.mean(values))

        def loss(micro_batch: MicroBatch) -> Tensor:
            value, _ = step_loss(table.with_micro_batch(micro_batch))
            return value.to(self._stepper.device)

        def outcome(total: float) -> tuple[float, Metrics]:
            value, metrics = step_loss(table.gathered(self._parallel, self._lines_of(trained_groups)))
            return float(value), metrics | sampling_metrics

        totals = [self._total_reward(completion) for completion in completions]
        shown_lines = self._lines_of([int(has_advantage.argmax())])
        best = max(shown_lines, key=totals.__getitem__)
        worst = min(shown_lines, key=totals.__getitem__)
        samples = tuple(
            (asked[line].messages[-1]["content"], completions[line].text, totals[line])
            for line in dict.fromkeys([best, worst])
        )
        warnings = self._warn_if_idle(bool(has_advantage.any()), totals, are_cut, steps_done)
        return Batch(
            rows=[asked[line].with_answer(completions[line].tokens) for line in own_lines],
            tokens=int(lengths.sum()) + sum(len(prompt.tokens) for prompt in asked),
            loss=loss,
            outcome=outcome,
            has_dropout=not self._options.get("disable_dropout"),
            events=[Sampled(steps_done + 1, samples), *warnings],
        )

    def held_out(self, steps_done: int) -> tuple[float, Metrics]:
        """Score the greedy answer to each prompt. The loss is minus the reward, so that lower is better here too."""
        prompts = self._inputs.require_eval_examples()
        completions = self._parallel.map(
            lambda own, listener: self._complete(prompts, own, Sampler(), steps_done, listener),
            range(len(prompts)),
            prompts.lengths,
        )
        reward = float(np.mean([self._total_reward(completion) for completion in completions]))
        mean_length = float(np.mean([len(completion.tokens) for completion in completions]))
        return -reward, {"reward": reward, "completions/mean_length": mean_length}

    def _lines_of(self, groups: Sequence[int]) -> list[int]:
        """The lines that these groups have in the step's table."""
        lines: list[int] = []
        for group in groups:
            lines += range(group * self._group_size, (group + 1) * self._group_size)
        return lines

    def _total_reward(self, completion: Completion) -> float:
        weights = self._options.get("reward_weights", 1)
        return float(np.nansum(np.multiply(completion.rewards, weights)))

    def _sample_groups(self, indices: list[int], steps_done: int, listener: Listener) -> list[_Group]:
        """Sample and score a group of answers to each of these training prompts."""
        prompts = self._inputs.examples
        repeated = []
        draws = []
        for index in indices:
            for member in range(self._group_size):
                # Each answer has random numbers of its own, so neither batches nor processes nor a resume change it.
                generator = np.random.default_rng([self._inputs.settings.seed, steps_done, index, member])
                draws.append(1 - generator.random(prompts.limits[index]))
                repeated.append(index)
        sampling = {name: self._options[name] for name in _SAMPLING_OPTIONS if name in self._options}
        sampler = Sampler(**sampling, draw=lambda answer, position: draws[answer][position])
        completions = self._complete(prompts, repeated, sampler, steps_done, listener)

        if self._reference_adapter:
            rows = [
                prompts.prompts[index].with_answer(completion.tokens)
                for index, completion in zip(repeated, completions, strict=True)
            ]
            with self._stepper.without_dropout(), self._reference_adapter.in_use():
                references = token_log_probs(self._stepper, rows, temperature=self._options["temperature"])
        else:
            references = [np.zeros(len(completion.tokens), np.float32) for completion in completions]

        parts = [slice(start, start + self._group_size) for start in range(0, len(repeated), self._group_size)]
        return [_Group(completions[part], references[part]) for part in parts]

    @torch.no_grad()
    def _complete(
        self, prompts: Prompts, indices: list[int], sampler: Sampler, steps_done: int, listener: Listener
    ) -> list[Completion]:
        """Generate an answer for each of `indices`, which may repeat, and call the reward functions on them."""
        from transformers import TrainerState

        if not indices:
            return []
        asked = [prompts.prompts[index] for index in indices]
        prompt_tokens = [prompt.tokens for prompt in asked]
        limits = [prompt.limit for prompt in asked]
        reader = AnswerReader(self._inputs.chat_format)
        state = TrainerState(global_step=steps_done, max_steps=self._inputs.total_steps)
        with self._stepper.without_dropout():
            written = self._inputs.generate(prompt_tokens, limits, sampler, listener)
            answers = []
            for prompt, tokens in zip(asked, written, strict=True):
                without_end = tokens[:-1] if tokens[-1] in self._inputs.stop_tokens else tokens
                answers.append(reader.read(without_end, prompt.tools))
            rewards = self._rewards(asked, answers, written, prompts.columns, state)
        return [
            Completion(tokens, str(answer), scores)
            for tokens, answer, scores in zip(written, answers, rewards, strict=True)
        ]

    def _warn_if_idle(self, learns: bool, totals: list[float], are_cut: list[bool], steps_done: int) -> list[Event]:
        """Warn once if the answers to each prompt keep getting equal rewards, from which nothing is learned."""
        self._idle_steps = 0 if learns else self._idle_steps + 1
        self._has_learned = self._has_learned or learns
        ends_without_learning = steps_done + 1 == self._inputs.total_steps and not self._has_learned
        if self._has_warned or not (self._idle_steps >= _IDLE_STEPS or ends_without_learning):
            return []
        self._has_warned = True
        message = (
            f"Nothing is being learned: in step {steps_done + 1} the answers to each prompt all got the same reward "
            f"({np.mean(totals):g} on average). GRPO learns only from differences between them."
        )
        if all(are_cut):
            message += " All answers were cut short, so raise max_completion_length in method_options."
        message += (
            " If that reward is low, give partial credit or train with SFT first; if it is high, use harder prompts."
        )
        return [Note(message, "warning")]


METHOD = Grpo()
