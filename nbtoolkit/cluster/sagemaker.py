"""A SageMaker training job in script mode. Writing it needs neither boto3 nor an account; `submit` uploads."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import functools
import json
import math
import tarfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbtoolkit.cluster.instances import INSTANCES
from nbtoolkit.cluster.jobs import DATA, ENTRY, RECIPE, ClusterJob, JobSpec, in_minutes, matching, real_path, write_job
from nbtoolkit.cluster.sizing import Planning, Sizing, size_job
from nbtoolkit.common.errors import ToolkitError, count, flag
from nbtoolkit.common.files import PathLike, scratch_folder
from nbtoolkit.common.messages import joined, setting
from nbtoolkit.events import Listener
from nbtoolkit.hardware import Machine
from nbtoolkit.hardware.machine import named_machine
from nbtoolkit.planning import Ranks
from nbtoolkit.pretrained import hub
from nbtoolkit.recipe import Recipe

# The options that depend on the AWS account, each with its pattern and that pattern in words.
_ACCOUNT_OPTIONS = {
    "role": (r"arn:aws[a-z-]*:iam::\d{12}:role/[\w+=,.@/-]+", "an IAM role's ARN, arn:aws:iam::ACCOUNT:role/NAME"),
    "bucket": (r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", "an S3 bucket's name, without s3://"),
    "image": (r"\w[\w./:@-]*", "the reference of a PyTorch training image in ECR"),
    "region": (r"[a-z]+(-[a-z]+)+-\d+", "a region such as 'eu-west-1'"),
}
# What stands in the request for such an option while it is not given.
_PLACEHOLDER = "<{}>"
_MODEL_CHANNEL = "model"
_LEAST_DISK_GB = 100
_SUGGESTED_INSTANCES = 2

# The arguments of SageMaker's CreateTrainingJob, as JSON values.
_Request = dict[str, Any]


def start(
    spec: JobSpec,
    progress: Listener,
    *,
    role: str | None = None,
    bucket: str | None = None,
    image: str | None = None,
    region: str | None = None,
    instance_type: str = "ml.g5.2xlarge",
    nodes: int = 1,
    hours: float = 4,
    spot: bool = False,
    disk_gb: int | None = None,
    machine: Machine | PathLike | None = None,
    name: str | None = None,
    directory: PathLike = "jobs",
) -> ClusterJob:
    """Write the job's folder, with its request. docs/clusters.md describes the options.

    Without `role`, `bucket` and `image` the job can be read but not submitted.
    """
    nodes = count("nodes", nodes)
    matching("instance_type", instance_type, r"ml\.[\w.-]+", "like 'ml.g5.2xlarge'")
    disk_gb = None if disk_gb is None else count("disk_gb", disk_gb)
    role = _checked_or_placeholder("role", role)
    bucket = _checked_or_placeholder("bucket", bucket)
    image = _checked_or_placeholder("image", image)
    _checked_or_placeholder("region", region)  # It goes to boto3, and not into the request.
    seconds = 60 * in_minutes(hours)
    stopping_condition = {"MaxRuntimeInSeconds": seconds}
    if flag("spot", spot):
        stopping_condition["MaxWaitTimeInSeconds"] = 2 * seconds
    sizing = _size(spec, progress, instance_type, machine, nodes)
    settings = {
        "RoleArn": role,
        "AlgorithmSpecification": {"TrainingImage": image, "TrainingInputMode": "File"},
        "ResourceConfig": {
            "InstanceType": instance_type,
            "InstanceCount": nodes,
            "VolumeSizeInGB": _volume_gb(spec, instance_type, disk_gb, sizing),
        },
        "EnableManagedSpotTraining": spot,
        "StoppingCondition": stopping_condition,
    }
    channels = [DATA, _MODEL_CHANNEL] if hub.is_folder(spec.recipe.model) else [DATA]

    def render(folder: Path) -> str:
        prefix = f"s3://{bucket}/nbtoolkit/{folder.name}"
        hyperparameters = {
            "sagemaker_program": ENTRY,
            "sagemaker_submit_directory": f"{prefix}/code.tar.gz",
            "target": "sagemaker",
            "stop_after_seconds": _training_seconds(seconds),
        }
        request = {
            "TrainingJobName": folder.name,
            **settings,
            # SageMaker decodes each value as JSON, and passes those not named sagemaker_* as arguments.
            "HyperParameters": {key: json.dumps(value) for key, value in hyperparameters.items()},
            "InputDataConfig": [_channel(channel, f"{prefix}/{channel}/") for channel in channels],
            "CheckpointConfig": {"S3Uri": f"{prefix}/checkpoints/", "LocalPath": "/opt/ml/checkpoints"},
            "OutputDataConfig": {"S3OutputPath": f"{prefix}/output/"},
        }
        return json.dumps(request, indent=1) + "\n"

    path = write_job(spec, real_path("directory", directory), name, "request.json", render)
    missing = _missing_options(path.read_text(encoding="utf-8"))
    advice = missing or "submit() uploads the job and starts it, at your cost."
    submit = functools.partial(_submit, region=region)
    return ClusterJob("sagemaker", path.parent.name, path, submit, advice, sizing.summary, sizing.plan)


def _size(
    spec: JobSpec, progress: Listener, instance_type: str, machine: Machine | PathLike | None, nodes: int
) -> Sizing:
    """Plan the job for its instance type. `machine` describes one that is not known."""
    if machine is None and instance_type in INSTANCES:
        machine = INSTANCES[instance_type].machine
    node = None if machine is None else named_machine(machine, devices=spec.processes or 1)
    ranks = Ranks(_processes(spec, node), nodes, is_job=True)
    spec.check_processes(ranks.per_node, nodes, progress)
    if node:
        node = dataclasses.replace(node, label=instance_type, free_disk_bytes=None)
    way_out = functools.partial(_instances_that_fit, spec, nodes)
    return size_job(spec, progress, node, ranks, cards_are_known=node is not None, way_out=way_out)


def _processes(spec: JobSpec, node: Machine | None) -> int:
    """The processes on each instance: as asked, or one for each GPU."""
    return spec.processes or (len(node.devices) if node else 0) or 1


def _instances_that_fit(spec: JobSpec, nodes: int, planning: Planning) -> str:
    """A sentence that names the instance types with the least GPU memory on which the job runs without offload."""
    machines = {name: instance.machine for name, instance in INSTANCES.items()}
    names: list[str] = []
    for name, node in sorted(machines.items(), key=lambda item: sum(gpu.total_bytes for gpu in item[1].devices)):
        with contextlib.suppress(ToolkitError):
            plan = planning(node, Ranks(_processes(spec, node), nodes, is_job=True))
            if plan.fits and not plan.offload:
                names.append(setting(f"instance_type={name!r}"))
        if len(names) == _SUGGESTED_INSTANCES:
            break
    return " It fits with " + joined(" or ", names) + "." if names else ""


def _volume_gb(spec: JobSpec, instance_type: str, asked: int | None, sizing: Sizing) -> int:
    """The size of the volume to ask for. A job that would fill its disk is refused."""
    images = [*spec.data.images, *(spec.eval_data.images if spec.eval_data else ())]
    needed = math.ceil((sizing.disk_bytes + sum(Path(image.path).stat().st_size for image in images)) / 10**9)
    instance = INSTANCES.get(instance_type)
    room = instance.disk_gb if instance else asked or needed
    if needed > room and not spec.force:
        way_out = (
            "Choose a larger " + setting("instance_type") if instance else setting(f"disk_gb={needed}", verb="Pass")
        )
        raise ToolkitError(
            f"The model and the checkpoints need {needed} GB of disk, and the job would have {room}. " + way_out + "."
        )
    return asked or max(_LEAST_DISK_GB, min(needed, room))


def _checked_or_placeholder(option: str, value: str | None) -> str:
    if value is None:
        return _PLACEHOLDER.format(option)
    pattern, accepted = _ACCOUNT_OPTIONS[option]
    return matching(option, value, pattern, accepted)


def _training_seconds(limit: int) -> int:
    """How long the program may train under a job's time limit.

    The limit also counts fetching the image and the data before the program starts, and the run must save in time.
    """
    return max(limit - 20 * 60, limit // 2)


def _channel(name: str, uri: str) -> dict[str, object]:
    """An input channel: a folder on S3 that SageMaker copies to every node."""
    source = {"S3DataType": "S3Prefix", "S3Uri": uri, "S3DataDistributionType": "FullyReplicated"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}}


def _missing_options(request: str) -> str:
    """Advice on the options for which a request's text still has placeholders. Empty if it has none."""
    missing = [setting(f"{option}=") for option in _ACCOUNT_OPTIONS if _PLACEHOLDER.format(option) in request]
    if not missing:
        return ""
    return "To submit this job, write it again with " + joined(", ", missing) + "."


def _submit(path: Path, *, region: str | None) -> str:
    """Upload the job to S3, start it, and return its name in SageMaker."""
    text = path.read_text(encoding="utf-8")
    if advice := _missing_options(text):
        raise ToolkitError("Nothing was submitted. " + advice)
    try:
        import boto3
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        raise ToolkitError("Submitting to SageMaker needs boto3. Run `pip install boto3`.") from None
    try:
        request = json.loads(text)
        session = boto3.Session(region_name=region)
        sagemaker = session.client("sagemaker")
        _upload(session.client("s3").upload_file, request, path)
        # A name can be used only once. The checkpoints keep their place, so submitting again continues the run.
        now = datetime.datetime.now(datetime.UTC)
        request["TrainingJobName"] += f"-{now:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
        limit = request["StoppingCondition"]["MaxRuntimeInSeconds"]  # It may have been edited.
        request["HyperParameters"]["stop_after_seconds"] = json.dumps(_training_seconds(limit))
        sagemaker.create_training_job(**request)
    except (Boto3Error, BotoCoreError, ClientError) as error:
        raise ToolkitError(
            f"AWS did not take the job: {str(error).rstrip('.')}. Check the credentials, region, bucket and role."
        ) from error
    except (OSError, ValueError, KeyError) as error:
        raise ToolkitError(f"Cannot read the job in {path.parent}: {error!r}. Delete it and write it again.") from error
    return str(request["TrainingJobName"])


def _upload(upload_file: Callable[[str, str, str], object], request: _Request, request_file: Path) -> None:
    """Put the code and each channel's files where the request says. `upload_file` is that of boto3's S3 client."""

    def upload(file: Path, uri: str) -> None:
        bucket, _, key = uri.removeprefix("s3://").partition("/")
        upload_file(str(file), bucket, key)

    folder = request_file.parent
    with scratch_folder() as scratch:
        archive = scratch / "code.tar.gz"
        with tarfile.open(archive, "w:gz") as tar:
            for item in sorted(folder.iterdir()):
                if item not in (folder / DATA, request_file):
                    tar.add(item, item.name)
        upload(archive, json.loads(request["HyperParameters"]["sagemaker_submit_directory"]))

    channel_folders = {DATA: folder / DATA, _MODEL_CHANNEL: Path(Recipe.load(folder / RECIPE).model)}
    for channel in request["InputDataConfig"]:
        source = channel_folders.get(channel["ChannelName"])
        if source is None:  # The user has added it to the request.
            continue
        # The rows have their images in folders, whereas a model's files lie at its folder's top.
        for file in sorted(source.rglob("*") if channel["ChannelName"] == DATA else source.iterdir()):
            if file.is_file() and not file.name.startswith("."):
                upload(file, channel["DataSource"]["S3DataSource"]["S3Uri"] + file.relative_to(source).as_posix())
