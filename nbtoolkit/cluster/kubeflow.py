"""A Kubeflow Trainer TrainJob. Its pods mount a volume where it is mounted here, so every path stays valid."""

from __future__ import annotations

import dataclasses
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import yaml

from nbtoolkit.cluster.jobs import ENTRY, ClusterJob, JobSpec, matching, real_path, run_client, write_job
from nbtoolkit.cluster.sizing import size_for_scheduler
from nbtoolkit.common.errors import ToolkitError, count, not_one_of, refused
from nbtoolkit.common.files import PathLike
from nbtoolkit.common.messages import message_of, setting
from nbtoolkit.common.units import format_bytes, parse_bytes
from nbtoolkit.events import Listener, Note
from nbtoolkit.hardware import Machine
from nbtoolkit.hardware.storage import WORKBENCH_HOME
from nbtoolkit.planning import Ranks
from nbtoolkit.pretrained import hub


class _GpuVendor(NamedTuple):
    resource: str
    stock_runtime: str


_VENDORS = {
    "nvidia": _GpuVendor("nvidia.com/gpu", "torch-distributed"),
    "amd": _GpuVendor("amd.com/gpu", "torch-distributed-rocm"),
}
# One API version has had three names for the field that adds volumes: from Trainer 2.2, in 2.1 and in 2.0.
VOLUME_FIELDS = ("runtimePatches", "podTemplateOverrides", "podSpecOverrides")
_HF_HOME = ".cache/huggingface"
_NODE = "node"  # What the stock runtimes call their job and its container.


def start(
    spec: JobSpec,
    progress: Listener,
    *,
    volume: str = "nbtoolkit",
    mount_path: PathLike | None = None,
    nodes: int = 1,
    vendor: str = "nvidia",
    image: str | None = None,
    runtime: str | None = None,
    namespace: str | None = None,
    cpus: int | None = None,
    memory: str | None = None,
    shared_memory: str = "2Gi",
    token_secret: str | None = None,
    volume_field: str = "runtimePatches",
    machine: Machine | PathLike | None = None,
    name: str | None = None,
    directory: PathLike = "jobs",
) -> ClusterJob:
    """Write the job's folder, with its manifest. docs/clusters.md describes the options."""
    processes = spec.processes or 1
    nodes = count("nodes", nodes)
    spec.check_processes(processes, nodes, progress)
    if vendor not in tuple(_VENDORS):
        raise not_one_of("vendor", vendor, _VENDORS)
    if volume_field not in VOLUME_FIELDS:
        raise not_one_of("volume_field", volume_field, VOLUME_FIELDS)
    jobs_folder = real_path("directory", directory)
    mount = _mount_point(mount_path, jobs_folder, Path(spec.recipe.output_dir))
    model = spec.recipe.model
    if hub.is_folder(model) and not Path(model).is_relative_to(mount):
        progress(Note(f"The model {model} is not on the volume at {mount}, so the image must hold it.", "warning"))

    cpus = count("cpus", 4 * processes if cpus is None else cpus)
    ram_bytes = None if memory is None else parse_bytes(_checked_size("memory", memory) + "B")
    sizing = size_for_scheduler(spec, progress, machine, Ranks(processes, nodes), ram_bytes)
    if sizing.plan and sizing.plan.device != "cpu" and bool(sizing.plan.machine.torch.hip) != (vendor == "amd"):
        other = setting(f"vendor={'nvidia' if vendor == 'amd' else 'amd'!r}", verb="Pass")
        raise ToolkitError(f"The job would ask for {vendor} GPUs, but the machine has another vendor's. " + other + ".")
    _warn_of_a_full_volume(mount, model, sizing.download_bytes, progress)
    resources = {"cpu": str(cpus), "memory": memory or f"{sizing.ram_gib or 16 * processes}Gi"}
    if spec.recipe.device != "cpu":
        resources[_VENDORS[vendor].resource] = str(processes)
    trainer: dict[str, object] = {
        "numNodes": nodes,
        "numProcPerNode": processes,
        # A copy, or the YAML would have an anchor and an alias.
        "resourcesPerNode": {"requests": resources, "limits": dict(resources)},
        "env": _environment(mount, token_secret),
    }
    if image is not None:
        trainer = {"image": matching("image", image, r"\w[\w./:@-]*", "an image's reference"), **trainer}
    runtime = _checked_name("runtime", _VENDORS[vendor].stock_runtime if runtime is None else runtime)
    metadata = {} if namespace is None else {"namespace": _checked_name("namespace", namespace)}
    claim = _checked_name("volume", volume)
    volumes = _volumes(volume_field, claim, mount, _checked_size("shared_memory", shared_memory))

    def render(folder: Path) -> str:
        command = ["python", _literal(folder / ENTRY), "kubeflow"]
        manifest = {
            "apiVersion": "trainer.kubeflow.org/v1alpha1",
            "kind": "TrainJob",
            "metadata": {"name": folder.name, **metadata},
            "spec": {
                "runtimeRef": {"name": runtime},
                "trainer": {"command": command, **trainer},
                volume_field: [volumes],
            },
        }
        return yaml.dump(manifest, Dumper=_ManifestDumper, sort_keys=False, width=1000)

    path = write_job(dataclasses.replace(spec, processes=processes), jobs_folder, name, "trainjob.yaml", render)
    advice = f"The volume claim {claim!r} must be the one that is mounted at {mount}. Then call submit()."
    return ClusterJob("kubeflow", path.parent.name, path, _submit, advice, sizing.summary, sizing.plan)


def _checked_name(option: str, value: object) -> str:
    return matching(option, value, r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "a Kubernetes name: a-z, 0-9, '-' and '.'")


def _checked_size(option: str, value: object) -> str:
    return matching(option, value, r"\d+(\.\d+)?[MGT]i?", "a size such as '32Gi'")


def _warn_of_a_full_volume(mount: Path, model: str, download_bytes: int, progress: Listener) -> None:
    """A job cannot ask for more of its volume, so this says how much the model's download needs."""
    is_cached = (mount / _HF_HOME / "hub" / f"models--{model.replace('/', '--')}").exists()
    if download_bytes and mount.is_dir() and not is_cached and (free := shutil.disk_usage(mount).free) < download_bytes:
        sizes = f"{format_bytes(download_bytes)}, but the volume at {mount} has {format_bytes(free)} free"
        progress(Note(f"The job will download {sizes}. Enlarge the volume before you submit it.", "warning"))


def _mount_point(given: PathLike | None, jobs_folder: Path, output_dir: Path) -> Path:
    """Where the volume is mounted, as given or guessed. Both folders must lie on it."""
    mount = _guess_mount_point(jobs_folder, output_dir) if given is None else real_path("mount_path", given)
    if _is_root(mount) or ":" in str(mount):
        raise refused("mount_path", str(mount), "a folder below the root, without a colon in its path")
    for option, path in (("directory", jobs_folder), ("output_dir", output_dir)):
        if not path.is_relative_to(mount):
            way_out = "Put it on the volume, or say with " + setting("mount_path=") + " where the volume is mounted."
            raise ToolkitError(f"The pods see only the volume at {mount}, but {option} is {path}. " + way_out)
    return mount


def _guess_mount_point(jobs_folder: Path, output_dir: Path) -> Path:
    """In a workbench, the volume that holds the jobs. Elsewhere, the innermost folder that holds both."""
    if jobs_folder.is_relative_to(WORKBENCH_HOME):  # Further volumes of a workbench are mounted below its home.
        innermost_first = (jobs_folder, *jobs_folder.parents)
        return next(path for path in innermost_first if os.path.ismount(path) or path == WORKBENCH_HOME)
    common = Path(os.path.commonpath([jobs_folder, output_dir]))
    return jobs_folder.parent if _is_root(common) else common


def _is_root(path: Path) -> bool:
    return path == path.parent


def _environment(mount: Path, token_secret: str | None) -> list[dict[str, object]]:
    """The pods' variables: the Hub's cache on the volume, and the Hub's token from a Secret."""
    variables: list[dict[str, object]] = [{"name": "HF_HOME", "value": _literal(mount / _HF_HOME)}]
    if token_secret is not None:
        secret = {"name": _checked_name("token_secret", token_secret), "key": "HF_TOKEN"}
        variables.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": secret}})
    return variables


def _volumes(field: str, claim: str, mount: Path, shared_memory: str) -> dict[str, object]:
    """The entry that gives the pods the volume and a /dev/shm, in the form that `field` takes."""
    mounts = [{"name": "work", "mountPath": str(mount)}, {"name": "shm", "mountPath": "/dev/shm"}]
    pod = {
        "volumes": [
            {"name": "work", "persistentVolumeClaim": {"claimName": claim}},
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": shared_memory}},
        ],
        "containers": [{"name": _NODE, "volumeMounts": mounts}],
    }
    if field == "runtimePatches":
        job = {"name": _NODE, "template": {"spec": {"template": {"spec": pod}}}}
        return {"manager": "nbtoolkit", "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [job]}}}}
    if field == "podTemplateOverrides":
        return {"targetJobs": [{"name": _NODE}], "spec": pod}
    return {"targetJobs": [{"name": _NODE}], **pod}


def _literal(path: Path) -> str:
    """Escape a path for a command or a variable, in which Kubernetes expands $(NAME) and reads $$ as $."""
    return str(path).replace("$", "$$")


class _ManifestDumper(yaml.SafeDumper):
    """A YAML writer that also quotes what only Kubernetes takes for a truth value or a number, such as y and 1e3."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_ambiguous = text in ("y", "Y", "n", "N") or text[:1].isdigit()
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if is_ambiguous else None)


_ManifestDumper.add_representer(str, _ManifestDumper.represent_text)


def _submit(path: Path) -> str:
    """Create the TrainJob with kubectl or oc, and return its name."""
    # Without strict validation, a server that knows another name for the volume field would drop it silently.
    arguments = ["create", "--validate=strict", "--output=name", "-f", path.name]
    try:
        return run_client(["kubectl", "oc"], arguments, path).rpartition("/")[2]
    except ToolkitError as error:
        refusal = message_of(error)
        if "unknown field" in refusal and any(field in refusal for field in VOLUME_FIELDS):
            raise ToolkitError(
                refusal
                + "\nThis Trainer has another name for that field. Write the job with "
                + setting("volume_field=")
                + " 'runtimePatches' (Trainer 2.2 and later), 'podTemplateOverrides' (2.1) or 'podSpecOverrides' (2.0)."
            ) from None
        if "AlreadyExists" in refusal:
            raise ToolkitError(refusal + "\nTo continue its run, delete that TrainJob and submit again.") from None
        raise
