"""Running a Recipe in several processes: here under torchrun, or as a job written for a cluster.

Every target writes the job into a folder (jobs.py), and has torchrun start worker.py on it once for each rank.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from nbtoolkit.common.errors import not_one_of
from nbtoolkit.events import Listener
from nbtoolkit.recipe import Recipe

if TYPE_CHECKING:
    from nbtoolkit.cluster.jobs import ClusterJob
    from nbtoolkit.runs.run import Run

# Each is a module with `start(spec, progress, **options)`.
TARGETS = ("local", "kubeflow", "slurm", "sagemaker")


def start(
    recipe: Recipe, data: object, progress: Listener, *, target: str, processes: int | None, **options: Any
) -> Run | ClusterJob:
    """Train and return the Run if the target is "local". For any other target, write the job and return it.

    The `options` are the keyword-only arguments of `make_spec` and of the target's own `start`.
    """
    from nbtoolkit.cluster.jobs import make_spec  # It brings torch, which the commands' help must not wait for.

    if target not in TARGETS:
        raise not_one_of("target", target, TARGETS)
    start_target = importlib.import_module(f"{__name__}.{target}").start
    target_defaults = start_target.__kwdefaults__ or {}
    spec_defaults = make_spec.__kwdefaults__ or {}
    known_options = target_defaults | spec_defaults
    for name in options:
        if name not in known_options:
            raise not_one_of(f"{target} option", name, known_options)

    # Where a target has a container, `image` is that, and not the column of images.
    spec_options = {name: value for name, value in options.items() if name not in target_defaults}
    target_options = {name: value for name, value in options.items() if name in target_defaults}
    spec = make_spec(recipe, data, processes, progress, **spec_options)
    return start_target(spec, progress, **target_options)
