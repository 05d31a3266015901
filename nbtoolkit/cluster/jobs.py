"""A job: what the workers are to train, and the folder that carries it to them with a copy of the toolkit.

    job.json, recipe.toml   the settings
    data/                   the rows, and for a cluster their images
    rewards/                the user's modules that hold reward functions
    start/                  the adapter that the run goes on from
    start.py, needs.txt     what each node runs (node.py), and the packages that it needs
    nbtoolkit/              the toolkit

A local launch needs only the first three lines. Folders that users have written must stay readable.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import math
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nbtoolkit.adapters import peft_adapter
from nbtoolkit.cluster import node
from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError, count, flag, number, refused, resuming
from nbtoolkit.common.files import scratch_folder, staged, user_path, write_text, writing
from nbtoolkit.common.messages import in_code, setting
from nbtoolkit.data import Data, load_data
from nbtoolkit.data.loading import load_for
from nbtoolkit.events import Listener, Note
from nbtoolkit.installing import wheels
from nbtoolkit.methods import method_named
from nbtoolkit.methods.rewards import is_built_in
from nbtoolkit.planning import Plan
from nbtoolkit.planning.ranks import idle_warning, refuse_one_device
from nbtoolkit.planning.starting import template_text
from nbtoolkit.pretrained import hub
from nbtoolkit.recipe import Recipe

FORMAT = 1
SETTINGS = "job.json"
RECIPE = "recipe.toml"
DATA = "data"
ENTRY = "start.py"
_TRAIN_ROWS = "train.jsonl"
_EVAL_ROWS = "eval.jsonl"
_REWARD_MODULES = "rewards"
_START_ADAPTER = "start"

_PACKAGE = Path(__file__).parents[1]
_SUBMIT_SECONDS = 120


# What to train


@dataclass(frozen=True)
class JobSpec:
    """All that a rank needs to train, whatever the target."""

    recipe: Recipe
    data: Data
    eval_data: Data | None
    processes: int | None
    """On each node. None leaves it to the target."""
    resume: bool
    force: bool

    def save(self, folder: Path, *, copy_images: bool = False) -> None:
        """Write the settings, the rewards' modules and the rows.

        The rows are written as they were read here, so every rank has the same ones and guesses nothing.
        """
        settings = {"format": FORMAT, "processes": self.processes, "resume": self.resume, "force": self.force}
        write_text(folder / SETTINGS, json.dumps(settings, indent=1) + "\n")
        self.recipe.save(folder / RECIPE)
        _copy_reward_modules(self.recipe, folder / _REWARD_MODULES)
        self.data.save(folder / DATA / _TRAIN_ROWS, extras=True, copy_images=copy_images)
        if self.eval_data is not None:
            self.eval_data.save(folder / DATA / _EVAL_ROWS, extras=True, copy_images=copy_images)

    @classmethod
    def load(cls, folder: Path, *, data: Path | None = None) -> JobSpec:
        """Read a job's folder, and make its rewards' modules importable. `data` is where its rows have moved to."""
        try:
            settings = json.loads((folder / SETTINGS).read_bytes())
            if settings["format"] != FORMAT:
                raise ValueError(f"it has job format {settings['format']!r} and this release reads {FORMAT}")
            processes = settings["processes"]
            resume = settings["resume"]
            force = settings["force"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ToolkitError(f"Cannot read {folder / SETTINGS}: {error}. Write the job again with launch.") from error

        data_folder = data or folder / DATA
        eval_file = data_folder / _EVAL_ROWS
        eval_data = load_data(eval_file) if eval_file.exists() else None
        recipe = Recipe.load(folder / RECIPE)
        if (folder / _REWARD_MODULES).is_dir():
            sys.path.insert(0, str(folder / _REWARD_MODULES))
        recipe = _with_reachable_start(recipe, folder / _START_ADAPTER)
        return cls(recipe, load_data(data_folder / _TRAIN_ROWS), eval_data, processes, resume, force)

    def check_processes(self, processes: int, nodes: int, progress: Listener) -> None:
        """Refuse several processes on one named device, and warn of processes that would get no rows."""
        refuse_one_device(self.recipe.device, processes)
        if warning := idle_warning(self.recipe.batch_size, processes * nodes):
            progress(Note(warning, "warning"))


def make_spec(
    recipe: Recipe,
    source: object,
    processes: int | None,
    progress: Listener,
    *,
    eval_data: object = None,
    prompt: str | None = None,
    response: str | None = None,
    system: str | None = None,
    image: str | Iterable[str] | None = None,
    on_error: str = "raise",
    encoding: str | None = None,
    ignore: str | Iterable[str] = (),
    parse_chat: bool = False,
    resume: bool | str = "auto",
    force: bool = False,
    rewards: object = None,
) -> JobSpec:
    """Read the rows and check the recipe, so that whatever is wrong is found before anything is started or queued.

    The keyword arguments are the options of `launch` that every target has: those of `load_data`, `load` and `train`.
    """
    resume = resuming(resume)
    recipe = _self_contained(recipe, rewards)
    method = method_named(recipe.method)
    method.check_recipe(recipe)
    if recipe.early_stopping and eval_data is None:
        way_out = setting("eval_data=", verb="Pass") + in_code(", for instance from data.split()")
        raise ToolkitError("early_stopping needs a held-out loss. " + way_out + ".")

    def read(rows: object) -> Data:
        data = load_for(
            rows,
            needs_answers=method.needs_answers,
            prompt=prompt,
            response=response,
            system=system,
            image=image,
            ignore=ignore,
            on_error=on_error,
            encoding=encoding,
            parse_chat=parse_chat,
            progress=progress,
        )
        method.check_rows(data)
        return data

    return JobSpec(
        recipe=recipe.replace(model=hub.locate(recipe.model), output_dir=real_path("output_dir", recipe.output_dir)),
        data=read(source),
        eval_data=None if eval_data is None else read(eval_data),
        processes=None if processes is None else count("processes", processes),
        resume=resume,
        force=flag("force", force),
    )


def _self_contained(recipe: Recipe, rewards: object) -> Recipe:
    """The recipe for another process, which has another working folder and none of this one's functions."""
    all_rewards = method_named(recipe.method).rewards(recipe, rewards).given
    return recipe.replace(
        rewards=[_import_path(reward) for reward in all_rewards],
        chat_template=template_text(recipe.chat_template),
        start_from=peft_adapter.find(recipe.start_from).source if recipe.start_from else None,
    )


def _import_path(reward: object) -> str:
    """The name by which another process finds a reward: a built-in one's, or "module:function"."""
    if isinstance(reward, str):
        path = reward
    else:
        path = f"{getattr(reward, '__module__', '')}:{getattr(reward, '__qualname__', '')}"
    is_in_a_module = not path.startswith("__main__")
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        if is_in_a_module and (isinstance(reward, str) or pkgutil.resolve_name(path) is reward):
            return path
    raise ToolkitError(
        f"Another process cannot import the reward {reward!r:.80}. Put it at the top level of a .py file, and give "
        "its import path, such as " + setting("rewards=['my_rewards:is_polite']") + "."
    )


def _copy_reward_modules(recipe: Recipe, destination: Path) -> None:
    """Copy the user's own modules that hold rewards. An installed package must be installed on the nodes too."""
    modules = [reward.partition(":")[0] for reward in recipe.rewards if not is_built_in(reward)]
    for top_level in {module.partition(".")[0] for module in modules}:
        spec = importlib.util.find_spec(top_level)
        if spec is None:
            continue
        for location in map(Path, spec.submodule_search_locations or [str(spec.origin)]):
            is_installed = "site-packages" in location.parts or "dist-packages" in location.parts
            if not is_installed:
                files = [location] if location.is_file() else location.rglob("*.py")
                _copy_files(files, location.parent, destination)


def _with_reachable_start(recipe: Recipe, copy_folder: Path) -> Recipe:
    """The recipe with the job's copy of its `start_from` adapter, unless this node has the very original."""
    if not copy_folder.is_dir():
        return recipe
    copy = peft_adapter.find(str(copy_folder))
    original = str(recipe.start_from)
    with contextlib.suppress(ToolkitError):  # The original is the better name for the run's parent.
        if os.path.isdir(original) and peft_adapter.find(original).digest == copy.digest:
            return recipe
    return recipe.replace(start_from=copy.source)


# A job for a cluster


@dataclass(frozen=True, repr=False)
class ClusterJob:
    """A job that is written and not submitted. `path` is its script, manifest or request, which may be edited."""

    target: str
    name: str
    path: Path
    _submit: Callable[[Path], str]
    _advice: str
    _summary: str
    plan: Plan | None
    """What each process will do, if the cards are known and the model's config can be read here."""

    @property
    def directory(self) -> Path:
        return self.path.parent

    def submit(self) -> str:
        """Hand the job to its service, and return the name or number that it has there."""
        if not self.path.is_file():
            raise ToolkitError(f"{self.path} is gone. Write the job again with launch.")
        return self._submit(self.path)

    def to_dict(self) -> dict[str, str]:
        places = {name: str(getattr(self, name)) for name in ("target", "name", "path", "directory")}
        return places | {"plan": self._summary}

    def _rows(self) -> list[tuple[str, str]]:
        return [("Name", self.name), ("File", str(self.path)), ("Plan", self._summary), ("Next", self._advice)]

    def __repr__(self) -> str:
        return f"Job for {self.target}\n{markup.text_table(self._rows())}"

    def _repr_html_(self) -> str:
        return markup.card(f"Job for {self.target}", markup.table(self._rows()))


def write_job(spec: JobSpec, directory: Path, name: str | None, file: str, render: Callable[[Path], str]) -> Path:
    """Write a job's folder in `directory`, with the text `render(folder)` as its `file`, and return that file's path.

    The folder is named for its content, so a job that is queued or was edited is never written over.
    """
    if name is None:
        words = re.findall("[a-z0-9]+", Path(spec.recipe.model).name.lower())
        name = "-".join(["tune", *words])[:28].rstrip("-")
    matching("name", name, "[a-z]([a-z0-9-]{0,26}[a-z0-9])?", "up to 28 of a-z, 0-9 and '-', with a letter first")

    with scratch_folder() as draft, writing(draft):
        _fill_folder(spec, draft)
        digest = _digest(draft, render(directory / name))
        folder = directory / f"{name}-{digest}"
        if not folder.exists():
            with staged(folder) as scratch:
                scratch.mkdir()  # With the usual permissions: a temporary folder is closed to the pods' user.
                for item in draft.iterdir():
                    shutil.move(item, scratch)
    if not (folder / file).exists():
        write_text(folder / file, render(folder))
    return folder / file


def _fill_folder(spec: JobSpec, folder: Path) -> None:
    """Write all that a node needs, which is the same for every target."""
    spec.save(folder, copy_images=True)
    if spec.recipe.start_from:
        peft_adapter.find(spec.recipe.start_from).copy_to(folder / _START_ADAPTER)
    requirements = [line for line in wheels.requirements() if not line.startswith(("ipywidgets", "matplotlib"))]
    write_text(folder / node.NEEDS, "\n".join([*requirements, *spec.recipe.report_to, ""]))
    shutil.copyfile(node.__file__, folder / ENTRY)
    _copy_files([*_PACKAGE.rglob("*.py"), *_PACKAGE.rglob("*.json")], _PACKAGE.parent, folder)


def _copy_files(files: Iterable[Path], root: Path, destination: Path) -> None:
    """Copy files with their paths below `root`. Unlike copytree, it makes no read-only copies of read-only files."""
    for file in files:
        copy = destination / file.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _digest(folder: Path, text: str) -> str:
    """Eight hex digits that stand for a text and the contents of a folder's files."""
    digest = hashlib.sha256(text.encode(errors="replace"))
    for file in sorted(filter(Path.is_file, folder.rglob("*"))):
        with file.open("rb") as handle:
            digest.update(hashlib.file_digest(handle, "sha256").digest())
    return digest.hexdigest()[:8]


def run_client(programs: Sequence[str], arguments: Sequence[str], path: Path) -> str:
    """Run a scheduler's client beside the job's file `path`, and return what it prints.

    It takes the first of `programs` that is installed.
    """
    installed = [location for location in map(shutil.which, programs) if location]
    if not installed:
        raise ToolkitError(
            f"Found no {' or '.join(programs)} here, so nothing was submitted. Where the cluster can be reached, "
            f"run `{programs[0]} {' '.join(arguments)}` in {path.parent}."
        )
    program = installed[0]
    command = [str(Path(program).absolute()), *arguments]
    try:
        done = subprocess.run(
            command, cwd=path.parent, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_SUBMIT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolkitError(f"{program} gave no answer: {error}. Look in the queue before you submit again.") from error
    if done.returncode:
        raise ToolkitError(f"{Path(program).name} refused {path}: {done.stderr.strip() or done.stdout.strip()}")
    return done.stdout.strip()


# Checks of the targets' options


def matching(name: str, value: object, pattern: str, accepted: str) -> str:
    """Check a text that goes into a script, a manifest or a request. `accepted` says `pattern` in words."""
    if not (isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII)):
        raise refused(name, value, accepted)
    return value


def in_minutes(hours: object) -> int:
    """Check the option `hours`, and round it up to whole minutes."""
    check = number("a number above 0, such as 4 or 0.5", lambda given: given > 0)
    return math.ceil(60 * check("hours", hours))


def real_path(name: str, value: object) -> Path:
    """Check an option that names a folder, and give its absolute path without links."""
    return Path(os.path.realpath(user_path(value, f"a folder ({name})")))
