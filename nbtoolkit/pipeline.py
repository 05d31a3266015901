"""The pipeline: load_data, plan, load, quantize, train, generate, classify, evaluate and export.

Each function checks its arguments, picks where progress is shown, and calls the package that does the work. It imports
that package when it is called, so that naming a function loads no torch.

Each long call takes `progress`: "auto" (widgets in a notebook, a bar in a terminal), None, or a function that receives
events. The examples assume `import nbtoolkit as nbt`.
"""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from nbtoolkit import hardware
from nbtoolkit.common import kernel
from nbtoolkit.common.errors import ToolkitError, count, resuming, switch
from nbtoolkit.common.files import PathLike
from nbtoolkit.events import Listener, Note
from nbtoolkit.installing import features
from nbtoolkit.methods import method_named
from nbtoolkit.pretrained.hub import SUGGESTED
from nbtoolkit.recipe import Recipe, as_recipe
from nbtoolkit.widgets.listeners import ProgressOption, listener_for, listening, steps_as_bars, with_its_curve
from nbtoolkit.widgets.panel_links import PanelLink, link_of

if TYPE_CHECKING:
    from pandas import DataFrame

    from nbtoolkit.cluster.jobs import ClusterJob
    from nbtoolkit.data import Data
    from nbtoolkit.data.chat.answers import Answer
    from nbtoolkit.data.trained_columns import SourceForModel
    from nbtoolkit.evaluation.scorers import Metric
    from nbtoolkit.evaluation.scores import Evaluation
    from nbtoolkit.hardware import Machine
    from nbtoolkit.model.endpoint import Endpoint
    from nbtoolkit.model.handle import Model
    from nbtoolkit.model.labels import Label
    from nbtoolkit.planning import Plan
    from nbtoolkit.planning.tables import FitTable
    from nbtoolkit.runs.run import Run
    from nbtoolkit.widgets.run_list import RunList

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _clearing_frames(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Clear the frames of any error that `function` raises.

    IPython keeps the last traceback, and the locals of its frames would keep a model in memory.
    """

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            cause: BaseException | None = error
            while cause is not None:
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
            raise

    return call


def load_data(
    source: object,
    *,
    prompt: str | None = None,
    response: str | None = None,
    system: str | None = None,
    image: str | Iterable[str] | None = None,
    on_error: str = "raise",
    encoding: str | None = None,
    ignore: str | Iterable[str] = (),
    parse_chat: bool = False,
    progress: ProgressOption = "auto",
) -> Data:
    """Read rows to train or evaluate on.

    source: a file, folder, Hub data set, Dataset, DataFrame or list of dicts.
    prompt, response, system: a column's name or a template over columns, where the layout is not detected.
        response="" reads prompts without answers.
    image: the column of images, or several, where they are not detected. Paths are relative to the file. Beside
        images, `prompt` may also be words without a column, such as "Read this receipt."
    on_error: "raise" at a broken line, or "skip" and list it.
    encoding: of text files, such as "cp1250". It is guessed otherwise.
    ignore: fields to set aside, such as "images". They stay in `data.extras`.
    parse_chat: read texts that are written in a chat format, such as ChatML, as conversations.

    >>> data = nbt.load_data("tickets.csv", prompt="text", response="category")
    """
    from nbtoolkit import data

    with listening(progress) as listener:
        return data.load_data(
            source,
            prompt=prompt,
            response=response,
            system=system,
            image=image,
            on_error=on_error,
            encoding=encoding,
            ignore=ignore,
            parse_chat=parse_chat,
            progress=listener,
        )


@_clearing_frames
def synthesize(
    source: object,
    teacher: Model | Endpoint,
    rows: int | None = None,
    output_dir: PathLike = "runs",
    *,
    labels: Iterable[object] | None = None,
    kind: str = "auto",
    max_new_tokens: int = 1024,
    progress: ProgressOption = "auto",
    **reading: Any,
) -> Data:
    """Have a `teacher` write training rows. The Data has each row's `provenance`, and counts what was `dropped`.

    source: documents (a file, a folder or a list of files), prompts without answers, or examples with answers.
    rows: how many to make. The default covers the documents once, answers all prompts, or writes 100 examples.
    output_dir: where the teacher's answers are kept, so that the same call asks for none of them again.
    labels: for prompts, the answers among which the teacher picks.
    kind: "documents", "prompts" or "examples", where the source would be taken for another.
    max_new_tokens: an answer to a prompt is dropped if it does not end within so many.
    reading: arguments of `load_data`, such as `prompt` for the prompts' column, or `system`.

    >>> rows = nbt.synthesize("handbook/", nbt.Endpoint("http://localhost:11434/v1", "granite4"), rows=500)
    """
    from nbtoolkit.synthesis.making import Order

    order = Order(source, rows, labels, kind, max_new_tokens, reading)
    with listening(progress) as listener:
        return order.filled_by(teacher, output_dir, listener)


def plan(
    recipe: Recipe | str,
    data: Data | None = None,
    *,
    machine: Machine | PathLike | None = None,
    processes: int = 1,
    nodes: int = 1,
    progress: ProgressOption = "auto",
) -> Plan:
    """Resolve every "auto" and estimate the memory and the time, without reading any weights.

    recipe: a Recipe, a model's name or a saved recipe.
    data: the rows to plan for. Without them, every row is taken to have `max_length` tokens.
    machine: another computer than this one: a Machine, its file, or a name such as "colab-t4" or "A100-80GB".
    processes, nodes: plan for a `launch` with so many processes on each node. The memory is then that of one process.

    >>> nbt.plan("Qwen/Qwen2.5-7B-Instruct", machine="colab-t4").fits
    """
    from nbtoolkit.model.loaded_models import occupancy
    from nbtoolkit.planning import Ranks, make_plan

    recipe = as_recipe(recipe)
    ranks = Ranks(count("processes", processes), count("nodes", nodes))
    rows = None if data is None else _training_rows(data, recipe, progress)
    target = hardware.probe() if machine is None else hardware.named_machine(machine, devices=ranks.per_node)
    link = _checked_panel_link(recipe)
    with listening(progress) as listener:
        planned = make_plan(recipe, rows, target, occupancy(target), ranks=ranks, progress=listener)
    if link and machine is None:
        cell = kernel.current_cell()
        link.planned(planned, cell.line_with("plan(", "load(") if cell else "")
    return planned


def fit_table(
    *, models: Iterable[Recipe | str] = SUGGESTED, machines: Iterable[Machine | PathLike] | None = None, **fields: Any
) -> FitTable:
    """Plan several models for several machines, and show the least memory that each needs and its time.

    models: Recipes or models' names. The default is a few good ungated models of several sizes.
    machines: Machines, their files, or names such as "colab-t4" or "RTX 4090". The default is this computer.
    fields: Recipe fields that hold for every model.

    >>> table = nbt.fit_table(machines=["colab-t4", "rtx3060"], max_length=2048)  # table[0, 1] is a Plan
    """
    from nbtoolkit.model.loaded_models import occupancy
    from nbtoolkit.planning.tables import FitTable

    recipes = [as_recipe(model).replace(**fields) for model in _as_list(models)]
    targets = [hardware.probe()] if machines is None else list(map(hardware.named_machine, _as_list(machines)))
    return FitTable(recipes, [(target, occupancy(target)) for target in targets])


@_clearing_frames
def load(plan_or_recipe: Plan | Recipe | str, *, force: bool = False, progress: ProgressOption = "auto") -> Model:
    """Load a model's weights onto the planned device, in the planned dtype.

    plan_or_recipe: a Plan; or a Recipe or a model's name, which is planned first.
    force: load it even if the plan says that it does not fit. Otherwise that is refused before any download.

    >>> model = nbt.load(nbt.plan(recipe, data))
    """
    from nbtoolkit.adapters.peft_adapter import merged_prompting
    from nbtoolkit.model import loading
    from nbtoolkit.planning import Plan

    planned = plan_or_recipe if isinstance(plan_or_recipe, Plan) else plan(plan_or_recipe, progress=progress)
    with listening(progress) as listener:
        link = _compare_with_panel("The plan", planned, listener)
        model = loading.load(planned, listener, force=switch("force", force), cell=kernel.current_cell())
    if not model.has_adapter:
        model.trained = merged_prompting(planned.blueprint.source, model.config)
    if link:
        link.loaded(model)
    return model


@_clearing_frames
def quantize(model: Model, method: str | None = None, *, progress: ProgressOption = "auto") -> Model:
    """Store the frozen weights in 4 or 8 bits with bitsandbytes, and return the same Model.

    model: what `load` returned.
    method: "nf4", "fp4" or "int8". The default is what the model's plan chose.

    >>> nbt.quantize(model, "nf4").weights_bytes
    """
    from nbtoolkit.model import quantization

    with listening(progress) as listener:
        quantization.quantize(_model(model), method, listener)
    if link := link_of(model.plan.recipe):
        link.changed()
    return model


@_clearing_frames
def train(
    model: Model,
    data: Data,
    *,
    eval_data: Data | None = None,
    resume: bool | str = "auto",
    background: bool = False,
    rewards: object = None,
    progress: ProgressOption = "auto",
) -> Run:
    """Train a LoRA adapter, which the model keeps. An interrupt saves the run and raises TrainingInterrupted.

    model: what `load` returned. Its Recipe has the settings.
    data: the rows to train on: a Data, or what `load_data` takes.
    eval_data: rows whose loss is measured along the way.
    resume: with "auto", the same call continues an unfinished run and loads a finished one. False starts afresh.
    background: return at once; the Run then has wait(), stop() and resume().
    rewards: for method="grpo", a list of functions in trl's signature, or of names as in the Recipe.

    >>> run = nbt.train(model, data, eval_data=held_out)
    """
    from nbtoolkit.training.background import Background
    from nbtoolkit.training.job import Job

    resume = resuming(resume)
    recipe = _model(model).plan.settings
    rows = _training_rows(data, recipe, progress)
    eval_rows = None if eval_data is None else _training_rows(eval_data, recipe, progress)
    if not switch("background", background):
        with listening(progress) as listener:
            _compare_with_panel("The loaded model", model.plan, listener, keep_watching=True)
            run = Job(model, rows, eval_rows, listener, resume=resume, rewards=rewards).execute()
            return with_its_curve(run, listener)

    # This listener outlives the call, so it is not closed here.
    lasting_listener = listener_for(progress)
    _compare_with_panel("The loaded model", model.plan, lasting_listener, keep_watching=True)
    controls = Background(model, rows, eval_rows, lasting_listener, resume=resume, rewards=rewards)
    if progress == "auto":
        lasting_listener.follow(controls)
    controls.start()
    return controls.run


@_clearing_frames
def sweep(
    recipe: Recipe | str,
    data: Data,
    eval_data: Data | None = None,
    *,
    resume: bool | str = "auto",
    progress: ProgressOption = "auto",
    **values: Any,
) -> RunList:
    """Train `recipe` on `data` once for each combination of `values`, on one loaded model. The Runs come best first.

    eval_data: the rows whose loss ranks the runs. Without it a tenth of `data`, up to 200 rows, is held out.
    values: a list for each Recipe field to vary. A single value holds for every run.
    resume: with "auto", the same call goes on where an interrupted sweep stopped. False starts afresh.

    >>> runs = nbt.sweep(recipe, data, held_out, learning_rate=[3e-4, 1e-3], epochs=[1, 3])
    >>> model = nbt.load_run(runs[0])
    """
    from nbtoolkit.training import sweeping
    from nbtoolkit.widgets.run_list import RunList

    recipe = as_recipe(recipe)
    _checked_panel_link(recipe)
    rows = _training_rows(data, recipe, progress)
    eval_rows = None if eval_data is None else _training_rows(eval_data, recipe, progress)
    with listening(progress) as listener:
        shown = steps_as_bars(listener) if progress == "auto" else listener
        runs = sweeping.sweep(recipe, rows, eval_rows, values, shown, resume=resuming(resume))
    return RunList(runs[0].directory.parent, runs, ranked=True)


@contextlib.contextmanager
def fast_step(model: Model, *, progress: ProgressOption = "auto") -> Iterator[None]:
    """Give your own SFT, DPO, KTO or GRPO trainer from trl the fast step on `model.module`, for the length of a block.

    A model without an adapter gets the one that its Recipe describes. Make and use the trainer inside the block.

    >>> from trl import SFTConfig, SFTTrainer
    >>> with nbt.fast_step(model):
    ...     config = SFTConfig("out", **nbt.trainer_arguments(model))
    ...     SFTTrainer(model.module, config, train_dataset=dataset, processing_class=model.tokenizer).train()
    """
    model = _model(model)
    way_out = "use your trainer without fast_step: trainer_arguments works with older releases too"
    features.require("trl", "fast_step", at_least=features.TRL_WITH_FUSED_HEAD, otherwise=way_out)
    from nbtoolkit.training import trl_trainers

    with listening(progress) as listener, trl_trainers.fast_step(model, listener):
        yield


def trainer_arguments(model: Model) -> dict[str, Any]:
    """The device, dtype and checkpointing arguments that suit `model`, for any trl config.

    >>> from trl import DPOConfig
    >>> config = DPOConfig("out", beta=0.1, **nbt.trainer_arguments(model))
    """
    model = _model(model)
    features.require("trl", "trainer_arguments")
    from nbtoolkit.training import trl_trainers

    return trl_trainers.trainer_arguments(model)


@_clearing_frames
def generate(
    model: Model | Endpoint,
    prompt: object,
    *,
    max_new_tokens: int = 256,
    temperature: float = 0,
    top_p: float = 1,
    seed: int | None = None,
    adapter: bool = True,
    stream: Callable[[str], object] | None = None,
    tools: object = None,
    schema: object = None,
    progress: ProgressOption = "auto",
) -> Answer | list[Answer]:
    """Generate the answer of `model` to a prompt. It is a string, with `.reasoning`, `.content` and `.tool_calls`.

    model: a Model, or an Endpoint.
    prompt: a string, a dict of columns, a conversation or a data row, for one string; or a list of them, for a list.
        A string or a dict fills the prompt template of training. A message may have image parts, such as
        {"type": "image", "image": path or PIL image}. A Path or a PIL image alone is prompted as in training.
    max_new_tokens: where an answer is cut. Its `.was_cut` says whether that happened.
    temperature, top_p, seed: how tokens are sampled. Temperature 0 always takes the likeliest.
    adapter: False asks the base model.
    stream: a function that receives each new piece of a single answer.
    tools: JSON schemas or documented functions that the model may call. They replace a row's own.
    schema: a JSON Schema as a dict, or a pydantic class. The answer's `.content` is then JSON that fits it.

    >>> nbt.generate(model, "My card has not arrived")
    """
    from nbtoolkit.model import generation, teachers
    from nbtoolkit.model.endpoint import Endpoint

    if isinstance(model, Endpoint):
        answer = functools.partial(teachers.generate, model)
    else:
        answer = functools.partial(generation.generate, _model(model))
    with listening(progress) as listener:
        return answer(
            prompt,
            listener,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            adapter=adapter,
            stream=stream,
            tools=tools,
            schema=schema,
        )


@_clearing_frames
def classify(
    model: Model | Endpoint,
    prompts: object,
    labels: Iterable[object] | None = None,
    *,
    adapter: bool = True,
    max_new_tokens: int = 1024,
    progress: ProgressOption = "auto",
) -> Label | list[Label]:
    """Give a prompt the likeliest of the labels. It is a string, with `.confidence` and `.probabilities`.

    model: a Model, or an Endpoint, which needs `labels` and tells no probabilities.
    prompts: one prompt for one label, or several for a list, in any form that `generate` takes. An empty cell of a
        DataFrame or of its column gets an empty string.
    labels: the possible answers. The default is those that the model was trained on.
    adapter: False asks the base model.
    max_new_tokens: where the reasoning is cut, if the model reasons before it answers.

    >>> nbt.classify(model, "My card has not arrived", ["card_arrival", "lost_card"]).confidence
    """
    from nbtoolkit.model import generation, teachers
    from nbtoolkit.model.endpoint import Endpoint

    with listening(progress) as listener:
        if isinstance(model, Endpoint):
            return teachers.classify(model, prompts, labels, listener, adapter=adapter)
        return generation.classify(
            _model(model), prompts, labels, listener, adapter=adapter, max_new_tokens=max_new_tokens
        )


@_clearing_frames
def label(
    model: Model,
    source: object,
    output: PathLike | None = None,
    *,
    prompt: str | None = None,
    confidence: bool | None = None,
    labels: Iterable[object] | None = None,
    schema: object = None,
    max_new_tokens: int = 256,
    on_error: str = "raise",
    encoding: str | None = None,
    ignore: str | Iterable[str] = (),
    overwrite: bool = False,
    progress: ProgressOption = "auto",
) -> DataFrame | Path:
    """Answer each row of a file, a DataFrame or one of its columns. A row whose prompt is empty gets no answer.

    source: a data file, for which the path of the output is returned. For a DataFrame or a column, it returns a
        DataFrame of the answers with the same index.
    output: a .csv or .jsonl file, which is written as the answers come. After a stop, the same call continues it.
    prompt: the prompt's column, or a template over columns. The default is that of training.
    confidence: choose among labels as `classify` does, and add the confidence. By default, if the model knows labels
        that are not JSON.
    labels: the possible answers. The default is those that the model was trained on.
    schema, max_new_tokens: as in `generate`.
    on_error, encoding: for a file, as in `load_data`.
    ignore: columns that play no part in the prompt, such as one named "system".
    overwrite: replace a file that is at `output`, unless this call can continue it.

    >>> nbt.label(model, "tickets.csv", "labelled.csv")
    """
    from nbtoolkit.model import labelling
    from nbtoolkit.model.generation import Request

    if confidence is None:
        confidence = schema is None and _model(model).trained.kinds.has_classes
    classifies = switch("confidence", confidence) or labels is not None
    request = Request.checked(_model(model), max_new_tokens, True, schema=schema, labels=labels, classifies=classifies)
    with listening(progress) as listener:
        reading = {"prompt": prompt, "on_error": on_error, "encoding": encoding, "ignore": ignore}
        return labelling.label(model, source, output, request, listener, reading, overwrite=overwrite)


@_clearing_frames
def evaluate(
    model: Model,
    data: Data,
    *,
    against: Model | Endpoint | Run | PathLike | None = None,
    judge: Model | Endpoint | Run | PathLike | None = None,
    metric: Metric | Sequence[Metric] | Mapping[str, Metric] | None = None,
    max_new_tokens: int | None = None,
    forgetting: bool = True,
    rewards: object = None,
    progress: ProgressOption = "auto",
) -> Evaluation:
    """Score `model` on `data`, compare it with what came before and with cheap baselines, and give a `.verdict`.

    The scores suit the task: labels, JSON, tool calls or text. They go by the final answer, without its reasoning.

    against: a Model, Endpoint, Run or adapter to compare with. The default is the run it went on from, or its base.
    judge: a Model or Endpoint that grades each answer. Its score, `judged`, decides for free text and short answers.
    metric: a score of your own, as a function of (answer, expected); or a list of them, or a dict of names to them.
        Further parameters get the `prompt`, or the row's column of their name.
    max_new_tokens: where answers are cut. Without it or a metric, that is at about twice the expected length.
    forgetting: also ask both models some general questions, to see whether training has spoiled those.
    rewards: functions as `train` takes them, to score the answers with. The default is those of the model's training.

    >>> nbt.evaluate(model, held_out).verdict
    """
    from nbtoolkit.runs import evaluating

    with listening(progress) as listener:
        return evaluating.evaluate(
            _model(model),
            _test_rows(data, model, listener),
            listener,
            against=against,
            judge=judge,
            metric=metric,
            max_new_tokens=max_new_tokens,
            forgetting=forgetting,
            rewards=rewards,
        )


@_clearing_frames
def load_run(directory: PathLike | Run, *, progress: ProgressOption = "auto", **changes: Any) -> Model:
    """Load a run's base model, and put the run's adapter on it.

    directory: a Run or its folder, an exported adapter, or any peft LoRA adapter's folder or Hub name.
    changes: Recipe fields that outrank the run's own.

    >>> model = nbt.load_run(nbt.list_runs()[-1], device="cpu")
    """
    from nbtoolkit.adapters.peft_adapter import is_bare_adapter
    from nbtoolkit.runs import reopening
    from nbtoolkit.runs.run import Run

    with listening(progress) as listener:
        if is_bare_adapter(directory):
            return reopening.load_adapter(str(directory), listener, changes, cell=kernel.current_cell())
        run = Run.open(directory.directory if isinstance(directory, Run) else directory)
        return reopening.load_run(run, listener, changes, cell=kernel.current_cell())


def list_runs(directory: PathLike = "runs") -> RunList:
    """List the runs in `directory`, oldest first. In a notebook the list shows their scores, settings and curves.

    >>> nbt.list_runs()[-1].losses
    """
    from nbtoolkit.widgets.run_list import RunList

    return RunList(directory)


@_clearing_frames
def export(
    model: Model | Run | PathLike,
    path: PathLike,
    *,
    format: str | None = None,
    precision: str | None = None,
    base: str = "trained",
    overwrite: bool = False,
    check: bool = True,
    check_data: object = None,
    llama_cpp: PathLike | None = None,
    schema: object = None,
    progress: ProgressOption = "auto",
    **changes: Any,
) -> Path:
    """Write `model` (a Model, or what `load_run` takes) to `path`, whole or not at all.

    format: "adapter", "merged" or "gguf". The default is "gguf" for a .gguf path, and "merged" otherwise.
    precision: the stored type, such as "bf16" or "q8_0".
    base: merge a quantized run into the weights that it was "trained" on, or into the "original" ones.
    overwrite: replace an earlier export.
    check: compare the export with the trained model.
    check_data: a Data, or what `load_data` takes. A note says how many of its rows get the trained model's answer.
    llama_cpp: a checkout of llama.cpp. Its converter writes the GGUF of a family that nbtoolkit does not know.
    schema: a JSON Schema or a pydantic class for the card's request. The default is derived from the trained answers.
    changes: for a run, `base_model` (where a moved base model is now), `revision`, `trust_remote_code` and `device`.

    >>> nbt.export(model, "tickets.gguf", precision="q8_0")
    """
    from nbtoolkit import exporters

    with listening(progress) as listener:
        return exporters.export(
            model,
            path,
            listener,
            changes,
            format=format,
            precision=precision,
            base=base,
            overwrite=overwrite,
            check=check,
            check_data=None if check_data is None else _source_for_model(check_data),
            llama_cpp=llama_cpp,
            schema=schema,
        )


def save_code(
    run: Run | PathLike,
    path: PathLike,
    overwrite: bool = False,
    *,
    data: object = None,
    rewards: object = None,
    progress: ProgressOption = "auto",
    **changes: Any,
) -> Path:
    """Write a script or notebook that trains `run` again with transformers, peft and trl, and without nbtoolkit.

    The rows go into a file beside it. It saves `adapter/` in the folder where it is run.

    run: a Run or its folder.
    path: a .py or .ipynb file.
    overwrite: replace files that nbtoolkit did not write, or that were changed since.
    data: the training rows, if they are no longer in memory or in their file. They are checked against the run.
    rewards: the functions that `train` was given, if that was in another process.
    changes: `model` and `start_from`, to say where they are now if they have moved, and `trust_remote_code`.

    >>> nbt.save_code(run, "train.py")
    """
    from nbtoolkit.data.loading import load_for
    from nbtoolkit.exporters import plain_code

    with listening(progress) as listener:
        read = None if data is None else functools.partial(load_for, data, progress=listener)
        return plain_code.save(
            run, path, listener, changes, overwrite=switch("overwrite", overwrite), read_rows=read, rewards=rewards
        )


@_clearing_frames
def push_to_hub(
    model: Model | Run | PathLike,
    repository: str,
    *,
    format: str = "adapter",
    private: bool = True,
    token: str | None = None,
    progress: ProgressOption = "auto",
) -> str:
    """Upload `model` to `repository` in the `format` "adapter" or "merged", and return its address.

    private: whether a new repository is private.
    token: a Hugging Face token that may write. The default is that of `hf auth login` or HF_TOKEN.

    >>> nbt.push_to_hub(model, "account/tickets")
    """
    from nbtoolkit import exporters

    with listening(progress) as listener:
        return exporters.upload(model, repository, listener, format=format, private=private, token=token)


@_clearing_frames
def launch(
    recipe: Recipe | str,
    data_path: PathLike | Data,
    *,
    target: str = "local",
    processes: int | None = None,
    progress: ProgressOption = "auto",
    **options: Any,
) -> Run | ClusterJob:
    """Train `recipe` on the rows at `data_path` in several processes.

    target: "local" trains under torchrun and returns the Run. "kubeflow", "slurm" and "sagemaker" write a job, which
        only its own `submit()` submits. With `machine`, such as "A100-40GB", the job is planned first.
    processes: on each node. Locally the default is one for each GPU.
    options: those of the target, in docs/clusters.md. `rewards` must be names, or functions of a module.

    >>> run = nbt.launch(recipe, "tickets.jsonl", processes=2)
    """
    from nbtoolkit import cluster
    from nbtoolkit.runs.run import Run

    recipe = as_recipe(recipe)
    _checked_panel_link(recipe)
    with listening(progress) as listener:
        started = cluster.start(recipe, data_path, listener, target=target, processes=processes, **options)
        return with_its_curve(started, listener) if isinstance(started, Run) else started


def _training_rows(source: object, recipe: Recipe, progress: ProgressOption) -> Data:
    """Read `source` as the recipe's method needs it. A Data stays as it is."""
    from nbtoolkit.data.loading import load_for

    with listening(progress) as listener:
        return load_for(source, needs_answers=method_named(recipe.method).needs_answers, progress=listener)


def _test_rows(source: object, model: Model, listener: Listener) -> Data:
    """Read `source` by the columns that the model was trained on. A Data stays as it is."""
    from nbtoolkit.data.trained_columns import rows_for_model

    template = model.trained.prompt_template
    needs_answers = method_named(model.plan.method).needs_answers
    return rows_for_model(_source_for_model(source), template, needs_answers, listener, model.trained.kinds.labels)


def _source_for_model(source: object) -> Data | SourceForModel:
    """Open `source`, so that it can be read by a model's columns once those are known."""
    from nbtoolkit.data import Data
    from nbtoolkit.data.loading import load_for
    from nbtoolkit.data.trained_columns import SourceForModel

    if isinstance(source, Data | SourceForModel):
        return source
    rows = list(source) if isinstance(source, Iterator) else source  # It may be read twice.
    return SourceForModel(functools.partial(load_for, rows))


def _checked_panel_link(recipe: Recipe) -> PanelLink | None:
    """The link to the control panel that made `recipe`, if one did. It is an error if that shows an unusable entry."""
    link = link_of(recipe)
    if link:
        link.require_usable()
    return link


def _compare_with_panel(
    subject: str, plan: Plan, listener: Listener, *, keep_watching: bool = False
) -> PanelLink | None:
    """Warn if the control panel behind `plan` has been changed since the plan was made.

    With `keep_watching`, a notebook is also warned of a later change: a pick that is made during Run All reaches the
    kernel only after the last cell.
    """
    link = _checked_panel_link(plan.recipe)
    if link is None:
        return None
    if difference := link.difference(subject, plan.recipe, plan.settings):
        listener(Note(difference, "warning"))
    elif keep_watching and hasattr(listener, "late_warning"):
        describe = functools.partial(link.difference, "This run", plan.recipe, plan.settings)
        link.watchers["train"] = listener.late_warning(describe)
    return link


def _as_list(given: Iterable[_T]) -> list[_T]:
    """Also take one value where several are expected. A string is one value."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [cast(_T, given)]


def _model(given: object) -> Model:
    """Refuse anything but a Model, such as a transformers model or a Run."""
    from nbtoolkit.model.handle import Model

    if not isinstance(given, Model):
        raise ToolkitError(f"Expected the Model that load or load_run returns, but got a {type(given).__name__}.")
    return given
