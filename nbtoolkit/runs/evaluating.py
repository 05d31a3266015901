"""Evaluating a model with all that its run knows, and keeping the result in the run's folder."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from nbtoolkit import hardware
from nbtoolkit.adapters import peft_adapter
from nbtoolkit.adapters.peft_adapter import PeftAdapter
from nbtoolkit.adapters.portable import renamed
from nbtoolkit.common.errors import ToolkitError, refused
from nbtoolkit.data import Data, load_data
from nbtoolkit.evaluation import scoring
from nbtoolkit.evaluation.advice import TrainingFacts
from nbtoolkit.evaluation.judge import Judge
from nbtoolkit.evaluation.scores import Evaluation
from nbtoolkit.evaluation.scoring import TrainingHistory
from nbtoolkit.evaluation.trained_rows import TrainedRows
from nbtoolkit.events import Listener, Note
from nbtoolkit.model import loaded_models, loading, lora
from nbtoolkit.model.endpoint import Endpoint
from nbtoolkit.model.handle import Model
from nbtoolkit.model.teachers import Teacher
from nbtoolkit.planning import make_plan
from nbtoolkit.recipe import Recipe
from nbtoolkit.runs import reopening, training_rows
from nbtoolkit.runs.run import Run, keep_evaluation

# A chain of runs is followed back so far, which also ends one that edited folders have made into a circle.
_MOST_STAGES = 100


def evaluate(
    model: Model, data: Data, progress: Listener, *, against: object = None, judge: object = None, **options: Any
) -> Evaluation:
    """Evaluate a model, and keep the result in its run's folder if its adapter is still the one saved there.

    `against` and `judge` are each a Model, an Endpoint, or what `load_run` or `load` takes. The `options` are those of
    `scoring.evaluate`.
    """
    against = _checked("against", against)
    judge = _checked("judge", judge)
    with contextlib.ExitStack() as stack:
        # All are reserved first, so that none is unloaded to make room for one that is still to be loaded.
        for loaded in dict.fromkeys(given for given in (model, against, judge) if isinstance(given, Model)):
            stack.enter_context(loaded.reserved("evaluating"))
        # Of a run on the same base only the adapter is read, which saves a second model.
        adapter = _adapter_in(against) if isinstance(against, str) else None
        stands_in = adapter and adapter.is_finished and _can_stand_in(adapter, model)
        other = adapter if stands_in else stack.enter_context(_opened(against, progress))
        run = _run_of(model)
        if grader := stack.enter_context(_opened(judge, progress)):
            output_dir = run.directory.parent if run else Path(model.plan.recipe.output_dir)
            # By their digests, because the same run may have been loaded a second time.
            compared = [Teacher(each, None).digest for each in (model, other) if isinstance(each, Model | Endpoint)]
            options["judge"] = Judge(grader, output_dir, judge == against or Teacher(grader, None).digest in compared)
        history = _history(model, data, run, None if isinstance(other, Endpoint) else other, progress)
        evaluation = scoring.evaluate(model, data, history, progress, against=other, **options)
    if run and model.run_directory and model.adapter_place == str(model.run_directory):
        keep_evaluation(run.directory, len(run.history), data, evaluation, is_against=against is not None)
    return evaluation


def _checked(name: str, given: object) -> Model | Endpoint | str | None:
    """A Model, an Endpoint or None as it is, and otherwise the folder or Hub name to load."""
    if isinstance(given, Model | Endpoint | None):
        return given
    if not isinstance(given, Run | str | os.PathLike):
        accepted = "a loaded Model, an Endpoint, a Run, or the folder or Hub name of a run, an adapter or a model"
        raise refused(name, given, accepted)
    return str(given.directory if isinstance(given, Run) else given)


@contextlib.contextmanager
def _opened(given: Model | Endpoint | str | None, progress: Listener) -> Iterator[Model | Endpoint | None]:
    """What was given, or else the Model that it names, which is loaded and reserved for as long as the block lasts."""
    if not isinstance(given, str):
        yield given
        return
    model = load_for_answering(given, progress)
    try:
        with model.reserved("evaluating"):
            yield model
    finally:
        model.unload()


def _adapter_in(source: str) -> PeftAdapter | None:
    with contextlib.suppress(ToolkitError):  # A run may have checkpoints alone. Loading it names any other cause.
        return peft_adapter.find(source)
    return None


def load_for_answering(source: str, progress: Listener) -> Model:
    """The Model of a run, an adapter, or a base model's folder or Hub name."""
    if _adapter_in(source) and peft_adapter.is_bare_adapter(source):
        return reopening.load_adapter(source, progress, {})
    if os.path.isdir(source) and not os.path.exists(os.path.join(source, "config.json")):
        return reopening.load_run(Run.open(source), progress, {})
    machine = hardware.probe()
    plan = make_plan(Recipe(source), None, machine, loaded_models.occupancy(machine))
    # A plan judges training, and answering needs far less memory.
    return loading.load(plan, progress, force=True, quantized=True)


def _can_stand_in(adapter: PeftAdapter, model: Model) -> bool:
    """Whether the adapter's weights alone make this model that adapter's model."""
    base = adapter.trained.base
    if not (base and model.has_adapter):
        return False
    model_shapes = {key: tuple(weight.shape) for key, weight in lora.adapter_weights(model.module).items()}
    adapter_shapes = {renamed(key, model.layer_paths[::-1]): shape for key, shape in adapter.shapes.items()}
    return (
        base.digest == model.digest
        and base.quantization == model.quantization
        and adapter.config["lora_alpha"] == model.plan.lora_alpha
        and adapter.variant == model.plan.lora_variant
        and adapter.trained.new_tokens == model.plan.new_tokens
        and adapter_shapes == model_shapes
        and adapter.chat_template == model.tokenizer.chat_template
    )


def _run_of(model: Model) -> Run | None:
    """The run that trained the model's adapter, also if the model was loaded from that run's export."""
    directory = model.run_directory
    start = model.plan.blueprint.start
    if directory is None and start and _has_weights_of(model, start):
        directory = training_rows.run_of(start)
    with contextlib.suppress(ToolkitError):  # A model outlives its run's folder.
        return Run.open(directory) if directory else None
    return None


def _has_weights_of(model: Model, adapter: PeftAdapter) -> bool:
    """Whether the model's adapter has exactly the weights of this one."""
    if not model.has_adapter:
        return False
    in_model = lora.adapter_weights(model.module)
    to_model_names = model.layer_paths[::-1]
    saved = adapter.weights()
    return all(torch.equal(in_model[renamed(key, to_model_names)].cpu(), weight) for key, weight in saved.items())


def _history(
    model: Model, data: Data, run: Run | None, other: Model | PeftAdapter | None, progress: Listener
) -> TrainingHistory:
    """Collect what is known of the model's training, and of the rows that `other` was trained on."""
    if not model.has_adapter:
        return TrainingHistory(
            trained_rows=_trained_rows_of(other), read_training_data=lambda: _planned_rows(model, data)
        )

    @functools.cache
    def own_data() -> Data | None:
        """The rows of this stage: from memory if it was trained here, or else from their file."""
        if model.run_directory and model.plan.blueprint.data is not None:
            return model.plan.blueprint.data
        return training_rows.read_again(run.directory) if run else None

    parent, has_parent = _parent(model, run)
    own_rows = training_rows.read(run.directory) if run else None
    if own_rows is None:
        trained_on = own_data()
        if trained_on is not None:
            own_rows = TrainedRows.of(model.trained.prompted(trained_on), model.trained)
    if own_rows is None:
        progress(Note("The model's training rows are not known, so make sure that these rows are not among them."))
    return TrainingHistory(
        training=_training(model, run) if run else None,
        parent=parent,
        parent_is_gone=has_parent and parent is None,
        trained_rows=TrainedRows.union([own_rows, _trained_rows_of(parent), _trained_rows_of(other)]),
        knows_own_rows=own_rows is not None,
        read_training_data=lambda: _with_earlier_stages(own_data(), parent),
        data_fingerprint=run.record.identity.get("data") if run and own_rows is None else None,
        replay=run.record.settings.get("replay", 0) if run and run.recipe.replay else None,
    )


def _training(model: Model, run: Run) -> TrainingFacts:
    """The facts that advice goes by. The usual rate depends on the model's width, which older runs lack."""
    record = dataclasses.replace(run.record, model_width=model.plan.blueprint.anatomy.hidden)
    return Run(run.directory, record, run.history).training


def _planned_rows(model: Model, data: Data) -> Data | None:
    """The rows of an untrained model's plan that are not in `data`, so that the baselines show before training."""
    planned = model.plan.blueprint.data
    if planned is None:
        return None
    shared = TrainedRows.of(data, model.trained).seen_in(planned, model.trained)
    return planned.rows_at([index for index in range(len(planned)) if index not in shared])


def _parent(model: Model, run: Run | None) -> tuple[PeftAdapter | None, bool]:
    """The adapter that the model went on from, if it can be had, and whether there was one."""
    if run:
        moved = model.plan.recipe.start_from if model.run_directory else None
        return reopening.parent_of(run, moved), run.parent is not None
    start = model.plan.blueprint.start
    if start and not _has_weights_of(model, start):
        return start, True
    return None, False


def _trained_rows_of(other: Model | PeftAdapter | None) -> TrainedRows | None:
    """The digests that the run of another model or adapter has stored, if that run is at hand."""
    if isinstance(other, Model):
        run = _run_of(other)
        return training_rows.read(run.directory) if run else None
    return training_rows.read(training_rows.run_of(other)) if other else None


def _with_earlier_stages(data: Data | None, parent: PeftAdapter | None) -> Data | None:
    """The training rows with those of the earlier stages that are at hand, since the model has learned from all."""
    stages = [data] if data else []
    directory: Path | None = training_rows.run_of(parent) if parent else None
    for _ in range(_MOST_STAGES):
        if directory is None:
            break
        stage = training_rows.read_again(directory)
        if stage:
            stages.append(stage)
        try:
            earlier = reopening.parent_of(Run.open(directory))
        except ToolkitError:
            break
        directory = training_rows.run_of(earlier) if earlier else None
    if len(stages) < 2:
        return stages[0] if stages else None
    return load_data(list(itertools.chain.from_iterable(stages)))
