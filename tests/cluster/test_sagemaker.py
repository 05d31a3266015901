import io
import json
import os
import subprocess
import sys
import tarfile

import boto3
import pytest
from moto import mock_aws

import nbtoolkit as nbt
from nbtoolkit.cluster import node
from tests import pictures

pytestmark = pytest.mark.slow

ACCOUNT = {
    "role": "arn:aws:iam::123456789012:role/train",
    "bucket": "tuning",
    "image": "torch:1",
    "region": "us-east-1",
}


@pytest.fixture
def aws(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, "dummy")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with mock_aws():
        session = boto3.Session(region_name="us-east-1")
        session.client("s3").create_bucket(Bucket="tuning")
        yield session


def objects(aws, uri):
    prefix = uri.removeprefix("s3://tuning/")
    found = aws.resource("s3").Bucket("tuning").objects.filter(Prefix=prefix)
    return {item.key.removeprefix(prefix): item.get()["Body"].read() for item in found}


def test_the_images_are_uploaded_with_the_rows(aws, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    job = nbt.launch("org/model", pictures.colour_rows("set", 2), target="sagemaker", progress=None, **ACCOUNT)
    (channel,) = aws.client("sagemaker").describe_training_job(TrainingJobName=job.submit())["InputDataConfig"]
    files = objects(aws, channel["DataSource"]["S3DataSource"]["S3Uri"])
    rows = list(map(json.loads, files.pop("train.jsonl").splitlines()))
    assert {row["messages"][0]["images"][0]["path"] for row in rows} == set(files) and len(files) == 2


@pytest.mark.further
def test_what_is_submitted_trains_under_sagemakers_layout(aws, reference, tmp_path, free_port):
    job = nbt.launch(reference.recipe, reference.data, target="sagemaker", spot=True, progress=None, **ACCOUNT)
    service = aws.client("sagemaker")
    assert not objects(aws, "s3://tuning/") and not service.list_training_jobs()["TrainingJobSummaries"]
    described = service.describe_training_job(TrainingJobName=job.submit())
    assert described["EnableManagedSpotTraining"]
    assert (
        described["StoppingCondition"]["MaxWaitTimeInSeconds"] >= described["StoppingCondition"]["MaxRuntimeInSeconds"]
    )

    # From here on, only what S3 and the job's description hold is used, as on an instance.
    root = tmp_path / "opt/ml"
    parameters = {name: json.loads(value) for name, value in described["HyperParameters"].items()}
    with tarfile.open(fileobj=io.BytesIO(objects(aws, parameters.pop("sagemaker_submit_directory"))[""])) as code:
        code.extractall(root / "code", filter="data")
    env = {"SM_HOSTS": '["127.0.0.1"]', "SM_CURRENT_HOST": "127.0.0.1", "SM_NUM_GPUS": "0", "TRAINING_JOB_NAME": "a"}
    env |= {"SM_MODEL_DIR": str(root / "model"), "SM_OUTPUT_DIR": str(root / "output")}
    for channel in described["InputDataConfig"]:
        folder = root / "input/data" / channel["ChannelName"]
        folder.mkdir(parents=True)
        env[f"SM_CHANNEL_{channel['ChannelName'].upper()}"] = str(folder)
        for name, content in objects(aws, channel["DataSource"]["S3DataSource"]["S3Uri"]).items():
            (folder / name).write_bytes(content)
    command = [sys.executable, parameters.pop("sagemaker_program")]
    command += [word for name, value in parameters.items() for word in (f"--{name}", str(value))]
    env |= {"PET_MASTER_PORT": free_port, "PIP_NO_INDEX": "1", "SM_NETWORK_INTERFACE_NAME": "lo"}
    options = {"cwd": root / "code", "env": os.environ | env, "timeout": 240}
    assert 0 < parameters["stop_after_seconds"] < described["StoppingCondition"]["MaxRuntimeInSeconds"]
    out_of_time = ["0" if word == str(parameters["stop_after_seconds"]) else word for word in command]
    assert subprocess.run(out_of_time, **options).returncode != 0
    assert not list(root.glob("*/*/adapter"))
    subprocess.run(command, check=True, **options)

    (run,) = nbt.list_runs(root / "model")
    assert (run.status, run.recipe.model) == ("finished", env["SM_CHANNEL_MODEL"])
    assert run.losses == pytest.approx(reference.run.losses, rel=1e-4)
    assert nbt.load_run(run, model=reference.recipe.model, progress=None).has_adapter
    assert list((tmp_path / described["CheckpointConfig"]["LocalPath"][1:]).glob("*/checkpoints/step-*"))


def test_submitting_again_takes_a_new_name_and_the_same_checkpoints(aws, write):
    job = write("sagemaker", **ACCOUNT)
    first, second = (aws.client("sagemaker").describe_training_job(TrainingJobName=job.submit()) for _ in range(2))
    assert first["TrainingJobName"] != second["TrainingJobName"]
    assert first["CheckpointConfig"] == second["CheckpointConfig"]


def test_an_incomplete_job_and_a_missing_bucket_are_refused(aws, write):
    with pytest.raises(nbt.ToolkitError, match="write it again with role=, image="):
        write("sagemaker", bucket="tuning").submit()
    with pytest.raises(nbt.ToolkitError, match=r"AWS did not take the job.*NoSuchBucket"):
        write("sagemaker", **ACCOUNT | {"bucket": "absent"}).submit()


def test_each_host_finds_its_place(write):
    env = {"SM_HOSTS": '["algo-2", "algo-1"]', "SM_CURRENT_HOST": "algo-2", "SM_NUM_GPUS": "4", "PIP_NO_INDEX": "1"}
    env |= dict.fromkeys(["SM_MODEL_DIR", "SM_OUTPUT_DIR", "SM_CHANNEL_DATA"], "/opt/ml/any")
    node.sagemaker(write("sagemaker").directory, env)
    place = [env[f"PET_{name}"] for name in ("NNODES", "NODE_RANK", "MASTER_ADDR", "NPROC_PER_NODE")]
    assert place == ["2", "1", "algo-1", "4"]


@pytest.mark.parametrize(("given", "home"), [({}, "/tmp/huggingface"), ({"HF_HOME": "/models"}, "/models")])
def test_models_are_downloaded_to_the_jobs_volume_unless_the_image_has_a_place(write, given, home):
    env = {"SM_HOSTS": '["algo-1"]', "SM_CURRENT_HOST": "algo-1", "SM_NUM_GPUS": "1", "PIP_NO_INDEX": "1", **given}
    env |= dict.fromkeys(["SM_MODEL_DIR", "SM_OUTPUT_DIR", "SM_CHANNEL_DATA"], "/opt/ml/any")
    node.sagemaker(write("sagemaker").directory, env)
    assert env["HF_HOME"] == home
