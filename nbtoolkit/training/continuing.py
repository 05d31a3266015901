"""Finding out how an earlier run of the same call began, so that it goes on that way and not as today's plan would.

A `Prompting` is the rows as they are trained on, with any system prompt and prompt template filled in, and the record
of how the adapter is then to be prompted. Releases that wrote run folders of format 1 and 2 filled in less.
They also had other rules for "auto".
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from nbtoolkit.common.messages import if_offered, in_code, setting
from nbtoolkit.data import Data, Examples, Prompts
from nbtoolkit.events import Listener, Note
from nbtoolkit.methods.rewards import Rewards
from nbtoolkit.model import replanning
from nbtoolkit.model.handle import Model
from nbtoolkit.planning import Plan, tuning
from nbtoolkit.planning.prompting import Prompting, prompting_of_format_2
from nbtoolkit.runs import identity
from nbtoolkit.runs.reward_record import RewardCheck
from nbtoolkit.runs.run import Run


def earlier_run(
    model: Model, data: Data, plan: Plan, current: Prompting, rewards: Rewards, opened: Path | None, progress: Listener
) -> tuple[Plan, Prompting] | None:
    """Look for a run that this call has made before, and give the plan and the prompting with which it began.

    `plan` and `current` are what a new run would get. `opened` is a run folder to look at besides those of
    `output_dir`. A run's fingerprint covers its tokens, its quantization and the values of "auto", so each earlier
    choice is tried in turn.
    """
    quantizations = [plan.quantization]
    if plan.recipe.quantization == "auto" and plan.quantization == "none":
        quantizations.append("nf4")  # Less memory may have been free then.
    expert_choices = dict.fromkeys([plan.quantize_experts, False])  # Run format 1 never quantized experts.

    candidates = itertools.product(
        [False, True], _possible_promptings(plan, data, current), quantizations, expert_choices
    )
    for by_first_rules, prompting, quantization, quantize_experts in candidates:
        examples = model.examples(prompting.data, progress, prompting.trained.kinds)
        old_values = tuning.values_by_first_rules(plan.recipe, examples) if by_first_rules else {}
        old_values = {name: value for name, value in old_values.items() if value != getattr(plan, name)}
        if by_first_rules and not old_values:
            continue
        changes = {"quantization": quantization, "quantize_experts": quantize_experts}
        old_plan = replace(plan, settings=plan.settings.replace(**changes, **old_values))
        has_old_prompts = _differs(prompting, current)
        has_same_weights = (
            quantization == plan.quantization and old_plan.has_quantized_experts == plan.has_quantized_experts
        )

        for run in map(Run.open, identity.runs_on(examples, old_plan, model.digest, rewards, opened)):
            is_finished = run.status == "finished"
            is_of_this_release = run.record.supplies_prompts  # Only run format 3 sets that.
            if old_values and (run.record.auto_rules != 1 or run.recipe.early_stopping != plan.early_stopping):
                continue  # It was asked for these very values, or to stop in another way, so it is another call's run.
            if has_old_prompts and is_of_this_release:
                continue  # It had these tokens because it was given other rows, so it is another call's run.
            if has_old_prompts and is_finished:
                continue  # There is no unfinished work in it to lose, so a new run gets the right prompts.
            if (has_old_prompts or not has_same_weights) and _has_other_rewards(run, rewards, examples):
                continue  # This call starts a new run, which takes nothing over from that one.
            as_begun = replace(prompting, supplies_prompts=run.record.supplies_prompts)
            if has_old_prompts:
                note = (
                    f"The run in {run.directory} goes on as it began, with the prompts of an earlier release. "
                    "Once it has finished, "
                    + in_code("the same call", otherwise="training again")
                    + " starts a new run."
                )
                progress(Note(note, "warning"))
            if has_same_weights and not old_values:
                return plan, as_begun
            if has_same_weights:
                return _plan_as_begun(model, data, run, old_values, {}, progress), as_begun
            was_asked_alike = run.recipe.quantize_experts == plan.quantize_experts
            if was_asked_alike and (not is_finished or quantization == plan.quantization):
                experts = (
                    " and experts that are not quantized" if plan.has_quantized_experts and not quantize_experts else ""
                )
                progress(Note(f"The run in {run.directory} goes on as it began, with {quantization} weights{experts}."))
                return _plan_as_begun(model, data, run, old_values, changes, progress), as_begun
    return None


def _plan_as_begun(
    model: Model, data: Data, run: Run, old_values: dict[str, float], changes: Mapping[str, object], progress: Listener
) -> Plan:
    """Plan with `changes`, and with the `old_values` that "auto" stood for. A later run gets today's values again."""
    plan = replanning.replan_for_data(model, data, progress, **changes, **old_values)
    if not old_values:
        return plan
    values = " and ".join(f"{name}={value:g}" for name, value in old_values.items())
    note = f'The run in {run.directory} keeps what "auto" stood for when it began: {values}.'
    progress(Note(note + if_offered("resume", " For today's values, " + setting("resume=False", verb="pass") + ".")))
    reasons = dict.fromkeys(old_values, 'What "auto" stood for when this run began.')
    as_asked = plan.recipe.replace(**dict.fromkeys(old_values, "auto"))
    return replace(plan, recipe=as_asked, reasons=plan.reasons | reasons)


def _possible_promptings(plan: Plan, data: Data, current: Prompting) -> list[Prompting]:
    """The ways in which this or an earlier release would have prompted these rows, the current one first."""
    promptings = [current]
    if data.images:  # Those formats had none.
        return promptings
    # Run formats 1 and 2 took nothing of the prompts from `start_from`, and their GRPO switched thinking off.
    format_2 = prompting_of_format_2(plan.settings, data, plan.blueprint.start)
    if _differs(format_2, current):
        promptings.append(format_2)
    # Run format 1 also left tool schemas without their {"type": "function"} wrapper.
    if format_2.trained.kinds.has_bare_tools:
        kinds = replace(format_2.trained.kinds, wraps_tools=False)
        promptings.append(replace(format_2, trained=replace(format_2.trained, kinds=kinds)))
    return promptings


def _has_other_rewards(run: Run, rewards: Rewards, examples: Examples) -> bool:
    """Whether the reward functions have been edited since the run began."""
    if not isinstance(examples, Prompts):
        return False
    return RewardCheck(rewards, examples).compare(run.directory, run.record, scores_again=False).is_another_run


def _differs(one: Prompting, other: Prompting) -> bool:
    """Whether two promptings differ in their rows or in whether the answers reason."""
    return one.data != other.data or one.trained.kinds.reasoning != other.trained.kinds.reasoning
