"""Planning again for a model that is already loaded, and making the model match the new plan.

A plan is made again when the data arrives, when the user picks another quantization, and when a part of the fast step
fails its check.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from nbtoolkit import hardware
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import if_offered, setting
from nbtoolkit.common.units import format_bytes
from nbtoolkit.data import Data
from nbtoolkit.events import Listener, Note, ignore
from nbtoolkit.model import loaded_models, verification
from nbtoolkit.model.handle import Model
from nbtoolkit.planning import Plan, make_plan
from nbtoolkit.planning.limits import LoadedState
from nbtoolkit.step.options import StepOptions

# The Recipe fields that say how the weights are stored.
_STORAGE_FIELDS = ("quantization", "offload")
# A run of an earlier release keeps its own values for these, where they are "auto".
_SCHEDULE_FIELDS = ("epochs", "warmup")


def replan_for_data(model: Model, data: Data | None, progress: Listener, **changes: object) -> Plan:
    """A plan for this data and today's free memory. It may still quantize or offload the model, but undoes neither.

    `changes` are Recipe fields. A plan that does not fit is an error, unless the model was loaded with `force`.
    """
    in_effect = [name for name in _STORAGE_FIELDS if getattr(model.plan, name) not in ("none", False)]
    plan = _replan(model, data, in_effect, changes, progress=progress)
    if not (plan.fits or model.forced):
        way_out = if_offered("force", " To try anyway, load the model with " + setting("force=True") + ".")
        raise ToolkitError(plan.verdict + way_out)
    return plan


def replan_as_loaded(model: Model, options: StepOptions | None = None, **changes: object) -> Plan:
    """A plan in which only the micro-batch size and checkpointing may give way. `options` replace the fast step's."""
    return _replan(model, model.plan.blueprint.data, _STORAGE_FIELDS + _SCHEDULE_FIELDS, changes, options=options)


def verify_and_replan(model: Model, progress: Listener) -> str:
    """Check the fast step, and give the outcome. The parts that fail saved memory, so then the plan is made again."""
    outcome = verification.verify(model, progress)
    options = verification.sound_options(model)
    if options == model.plan.blueprint.options:
        return outcome
    model.plan = replan_as_loaded(model, options)
    return "fell back"


def adopt(model: Model, plan: Plan, progress: Listener) -> None:
    """Make the model match a plan. If that stores the weights in another way, they are loaded again."""
    loaded_models.make_room(plan, progress, keep=model)
    weights_can_stay = plan.quantization == model.quantization and _storage(plan) == _storage(model.plan)
    model.plan = plan
    if weights_can_stay:
        return
    bytes_before = model.weights_bytes
    model.reload_weights(progress)
    sizes = f"the weights took {format_bytes(bytes_before)} and now take {format_bytes(model.weights_bytes)}"
    note = f"Quantization is now {plan.quantization}: {sizes}. " + plan.reasons["quantization"]
    if plan.offload or plan.blueprint.embeddings_in_ram:
        note += " " + plan.reasons["offload"]
    progress(Note(note))


def _storage(plan: Plan) -> tuple[bool, ...]:
    """What decides, besides the quantization, how the weights are stored."""
    return plan.offload, plan.blueprint.embeddings_in_ram, plan.has_quantized_experts


def _replan(
    model: Model,
    data: Data | None,
    fixed_fields: Sequence[str],
    changes: dict[str, object],
    *,
    options: StepOptions | None = None,
    progress: Listener = ignore,
) -> Plan:
    """Plan again, with the device, the dtype, the attention and the `fixed_fields` as the old plan resolved them."""
    old = model.plan
    machine = hardware.probe(trials=False)
    fixed = {name: getattr(old, name) for name in ("device", "dtype", "sharding", *fixed_fields)}
    # These are resolved already, and their files may have gone since, or lie under another working folder.
    located = {"model": old.blueprint.source, "chat_template": old.chat_template}
    if old.start_from or options:
        located["start_from"] = old.start_from
    loaded = LoadedState(
        tokenizer=model.tokenizer,
        device_map=old.blueprint.device_map,
        attention=old.attention,  # In the recipe, it would count as the user's choice of a kernel for the fast step.
        plain_head=model.has_plain_head,
        embeddings_in_ram=old.blueprint.embeddings_in_ram,
        options=options,
    )
    recipe = old.recipe.replace(**(located | fixed | changes))
    occupancy = loaded_models.occupancy(machine, including=model)
    new = make_plan(recipe, data, machine, occupancy, ranks=old.ranks, loaded=loaded, progress=progress)
    kept = {*fixed, "attention"} - changes.keys()
    old_reasons = {name: reason for name, reason in old.reasons.items() if name in kept}
    return dataclasses.replace(
        new,
        recipe=old.recipe.replace(**changes),
        settings=new.settings.replace(model=old.model),
        reasons=new.reasons | old_reasons,
    )
