import inspect
import json
import shutil
from pathlib import Path

import pytest

import nbtoolkit as nbt
from nbtoolkit import cli
from nbtoolkit.cli import training_commands
from nbtoolkit.cluster import kubeflow, sagemaker, slurm
from nbtoolkit.cluster.jobs import JobSpec
from tests import pictures, tiny


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("slrum", {}, "Did you mean 'slurm'"),
        ("local", {"nodes": 2}, "Unknown local option 'nodes'.*Choose from: eval_data"),
        ("slurm", {"partiton": "a"}, "Did you mean 'partition'"),
        ("local", {"processes": 0}, "processes is 0"),
        ("local", {"processes": True}, "processes is True"),
        ("local", {"resume": "yes"}, "resume is 'yes'"),
        ("local", {"recipe": nbt.Recipe("org/model", device="cuda:1"), "processes": 2}, "a device each"),
        ("slurm", {"recipe": nbt.Recipe("org/model", early_stopping=1)}, "eval_data"),
        ("slurm", {"recipe": "./no/such/folder"}, "neither a folder nor a Hub name"),
        ("slurm", {"eval_data": "missing.csv"}, "missing.csv"),
        ("slurm", {"name": "a; touch b"}, "name is 'a; touch b'"),
        ("slurm", {"account": "a\ntouch b"}, "account is"),
        ("slurm", {"partition": "a --exclusive"}, "partition is"),
        ("slurm", {"directives": ["--qos=a\ntouch b"]}, "A directive is"),
        ("slurm", {"hours": float("nan")}, "hours is nan"),
        ("slurm", {"python": []}, "python is"),
        ("slurm", {"directory": 3}, "The path is 3"),
        ("kubeflow", {"vendor": "rocm"}, "nvidia, amd"),
        ("kubeflow", {"token_secret": "hf_AbC"}, "Kubernetes name"),
        ("kubeflow", {"mount_path": "/elsewhere"}, "The pods see only the volume at /elsewhere"),
        ("sagemaker", {"bucket": "s3://b"}, "without s3://"),
        ("sagemaker", {"nodes": "2"}, "nodes is '2'"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(write, target, options, message):
    with pytest.raises(nbt.ToolkitError, match=message):
        write(target, **options)
    assert not list(Path().iterdir())


def test_writing_again_keeps_an_edited_job_and_a_changed_job_gets_its_own_folder(write):
    first = write("slurm")
    first.path.write_text("edited")
    assert write("slurm").path.read_text() == "edited"
    others = write("slurm", nodes=2), write("slurm", nbt.Recipe("org/model", seed=1))
    assert len({job.directory for job in (first, *others)}) == 3


def test_idle_processes_are_warned_of(write):
    events = []
    write("slurm", nodes=2, processes=8, progress=events.append)
    assert any("8 of them get no rows" in getattr(event, "message", "") for event in events)


def test_no_token_is_written(write, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_" + "private")
    for target in ("slurm", "kubeflow", "sagemaker"):
        write(target)
    assert not any(b"hf_private" in file.read_bytes() for file in Path().rglob("*") if file.is_file())


def test_job_format_1_is_read_and_a_later_one_refused(write):
    folder = write("slurm").directory
    (folder / "job.json").write_text('{"format": 1, "processes": 8, "resume": true, "force": false}')
    spec = JobSpec.load(folder)
    assert (spec.processes, spec.resume, spec.force, list(spec.data)) == (8, True, False, tiny.colour_rows(4))
    (folder / "job.json").write_text('{"format": 2}')
    with pytest.raises(nbt.ToolkitError, match="job format 2"):
        JobSpec.load(folder)


def test_the_command_line_has_every_option():
    signatures = [inspect.signature(module.start).parameters for module in (kubeflow, sagemaker, slurm)]
    options = {name for names in signatures for name in names} - {"spec", "progress"}
    assert {*training_commands.CLUSTER_OPTIONS, "image"} == options


@pytest.mark.parametrize(
    ("target", "flags"),
    [("slurm", ["--image=page"]), ("kubeflow", ["--image=torch:1", "--image-column=page"])],
)
def test_a_job_carries_its_images(write, target, flags, capsys):
    pictures.picture("set/a.png")
    Path("set/rows.csv").write_text("page,question,answer\na.png,Q,A\n")
    rows = nbt.load_data("set/rows.csv", image="page")
    assert not cli.main(["launch", "org/model", "set/rows.csv", f"--target={target}", "--json", *flags])
    path = Path(json.loads(capsys.readouterr().out)["path"])
    assert ("image: torch:1" in path.read_text()) == (target == "kubeflow")
    shutil.rmtree("set")
    assert JobSpec.load(path.parent).data == rows


def test_the_command_submits_only_when_asked(write, stand_in, capsys):
    stand_in("sbatch", "touch submitted; echo '41;cluster'")
    nbt.load_data(tiny.colour_rows(), progress=None).save("rows.jsonl")
    command = ["launch", "org/model", "rows.jsonl", "--target=slurm", "--nodes=2", "--batch-size=16", "--json"]
    assert cli.main(command) == 0
    written = json.loads(capsys.readouterr().out)
    assert "--nodes=2" in Path(written["path"]).read_text()
    assert not list(Path().rglob("submitted"))
    assert cli.main([*command, "--submit"]) == 0
    assert json.loads(capsys.readouterr().out) == written | {"submitted": "41"}
