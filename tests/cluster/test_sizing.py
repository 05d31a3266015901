import json
import re
from pathlib import Path

import pytest
import yaml

import nbtoolkit as nbt
from nbtoolkit.cluster.instances import INSTANCES
from nbtoolkit.cluster.jobs import JobSpec
from nbtoolkit.common.units import GIB
from tests import tiny
from tests.planning.shapes import llama


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return nbt.Recipe(llama(tmp_path_factory.mktemp("llama"), "70B"))


def ram_gib(job):
    if job.target == "slurm":
        return int(re.search(r"--mem=(\d+)G", job.path.read_text())[1])
    limits = yaml.safe_load(job.path.read_text())["spec"]["trainer"]["resourcesPerNode"]["limits"]
    return int(limits["memory"].removesuffix("Gi"))


def warnings_in(events):
    return " ".join(event.message for event in events if getattr(event, "severity", "") == "warning")


@pytest.mark.parametrize(
    ("target", "too_little", "machine"), [("kubeflow", "64Gi", "openshift-a100"), ("slurm", "65536", "A100-40GB")]
)
def test_a_job_asks_for_the_ram_that_it_needs_or_is_refused(write, large, target, too_little, machine):
    whole = large.replace(sharding=False)
    with pytest.raises(nbt.ToolkitError, match=r"Does not fit.*sharding='auto'.*GiB of RAM.*Without memory.*No job"):
        write(target, whole, processes=4, machine=machine, memory=too_little)
    assert not list(Path().iterdir())

    job = write(target, whole, processes=4, machine=machine)
    node = nbt.Machine.describe("A100-40GB", 4, ram_gib(job) * GIB)
    assert job.plan.offload and nbt.plan(whole, machine=node, processes=4).fits and ram_gib(job) < 200
    sharded = write(target, large, processes=4, machine=machine)
    assert sharded.plan.sharding and ram_gib(sharded) == 64 and "a share of the layers" in repr(sharded)


@pytest.mark.parametrize("target", ["kubeflow", "slurm", "sagemaker"])
def test_a_job_carries_sharding_and_what_cannot_be_sharded_is_refused(write, tiny_model, target):
    recipe = nbt.Recipe(tiny_model(), sharding=True)
    assert JobSpec.load(write(target, recipe, nodes=2).directory).recipe.sharding is True
    with pytest.raises(nbt.ToolkitError, match="sharding=True cannot be used"):
        write(target, recipe.replace(lora_variant="dora"), nodes=2)


def test_a_lone_process_gets_one_card_and_a_forced_job_is_written(write, large):
    recipe = large.replace(offload=False)
    with pytest.raises(nbt.ToolkitError, match=r"available on cuda:0\. .*processes=2 \(the layers are sharded\)"):
        write("slurm", recipe, machine="A100-40GB")
    events = []
    job = write("slurm", recipe, machine="A100-40GB", force=True, progress=events.append)
    assert job.path.exists() and "Does not fit" in warnings_in(events)


def test_a_node_that_is_known_bounds_the_request(write, large):
    node = nbt.Machine.describe("A100-40GB", 4, "48GiB")
    assert ram_gib(write("slurm", large, processes=4, machine=node)) < 48
    with pytest.raises(nbt.ToolkitError, match="8 processes need a GPU each"):
        write("slurm", large, processes=8, machine=node)
    with pytest.raises(nbt.ToolkitError, match="Pass vendor='amd'"):
        write("kubeflow", large, processes=8, machine="lumi-mi250x")


@pytest.mark.parametrize(
    ("option", "too_little", "enough"),
    [("--mem", "2g", "40G"), ("--mem-per-gpu", "512", "10GB"), ("--mem-per-cpu", "256M", "5G")],
)
def test_ram_in_a_slurm_directive_is_planned_with(write, large, option, too_little, enough):
    options = {"processes": 4, "cpus": 8, "machine": "A100-40GB"}
    job = write("slurm", large, directives=[f"{option}={enough}"], **options)
    assert job.plan.machine.cpu.total_bytes == 40 * 2**30
    assert re.findall(r"--mem\S*", job.path.read_text()) == [f"{option}={enough}"]
    with pytest.raises(nbt.ToolkitError, match=rf"(?s)in place of 2\.0 GiB.*Without the directive {option},"):
        write("slurm", large, directives=[f"{option}={too_little}"], **options)
    with pytest.raises(nbt.ToolkitError, match=f"has memory and the directive {option}. Keep one"):
        write("slurm", large, directives=[f"{option}={enough}"], memory="64G", **options)


def test_ram_for_each_core_goes_by_the_cores_that_a_directive_asks_for(write, large):
    directives = ["--mem-per-cpu=2G", "--cpus-per-task=32"]
    job = write("slurm", large, processes=4, machine="A100-40GB", directives=directives)
    assert job.plan.machine.cpu.total_bytes == 64 * 2**30


def test_unknown_cards_are_told_what_they_must_have(write, large):
    events = []
    job = write("kubeflow", large.replace(sharding=False), processes=4, progress=events.append)
    assert job.plan is None and re.search(r"Each card needs at least 4\d\.\d GiB.*machine=", warnings_in(events))
    assert "cannot be planned here" in repr(write("kubeflow", machine="L4"))


def test_a_job_that_fits_on_no_card_says_why(write, large):
    events = []
    write("slurm", large, processes=2, memory="1G", progress=events.append)
    assert re.search(r"Does not fit.*GiB of RAM in place of 1\.0 GiB", warnings_in(events))


def test_a_job_for_unknown_processors_asks_for_no_more_than_it_needs(write, tmp_path):
    recipe = nbt.Recipe(llama(tmp_path / "llama", "8B"), device="cpu", batch_size=128)
    assert "--mem" not in write("slurm", recipe, processes=128).path.read_text()
    assert ram_gib(write("kubeflow", recipe, processes=4)) == 64
    assert 32 < ram_gib(write("kubeflow", recipe.replace(quantization="none", dtype="fp32"))) < 64
    with pytest.raises(nbt.ToolkitError, match="Does not fit"):
        write("kubeflow", recipe, memory="2Gi")


def test_what_only_this_computer_lacks_keeps_no_job_from_being_written(write, large, tmp_path):
    own_code = Path(llama(tmp_path / "own", "8B"))
    (own_code / "own.py").write_text("import a_package_of_the_nodes\n")
    config = json.loads((own_code / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}
    (own_code / "config.json").write_text(json.dumps(config))
    for recipe in (nbt.Recipe(own_code, trust_remote_code=True), large.replace(new_tokens=["<red>"])):
        assert "cannot be planned here" in repr(write("slurm", recipe, machine="H200"))
    assert write("slurm", "Qwen/Qwen2.5-1.5B-Instruct", machine="T4").plan.fits


def test_sagemaker_plans_for_its_instance_and_names_those_that_fit(write, large):
    with pytest.raises(nbt.ToolkitError, match="Does not fit") as refusal:
        write("sagemaker", large)
    names = re.findall(r"instance_type='(.+?)'", str(refusal.value))
    jobs = [write("sagemaker", large, instance_type=name) for name in names]
    assert len(jobs) == 2 and all(job.plan.fits and not job.plan.offload for job in jobs)
    assert 141 < json.loads(jobs[0].path.read_text())["ResourceConfig"]["VolumeSizeInGB"] < 200
    with pytest.raises(nbt.ToolkitError, match=r"GB of disk, and the job would have 100\. Pass disk_gb=1\d\d"):
        write("sagemaker", large, instance_type="ml.p3.16xlarge", disk_gb=100)


def test_the_instances_are_as_ec2_describes_them():
    described = pytest.importorskip("moto.ec2.models.instance_types").INSTANCE_TYPES
    for name, instance in INSTANCES.items():
        facts = described[name.removeprefix("ml.")]
        gpu = facts["GpuInfo"]["Gpus"][0]
        sizes = facts["MemoryInfo"]["SizeInMiB"] // 1024, facts["InstanceStorageInfo"]["TotalSizeInGB"]
        assert (instance.card.partition("-")[0], *instance[1:]) == (gpu["Name"], gpu["Count"], *sizes)


def test_a_local_launch_that_cannot_fit_starts_nothing(tiny_model):
    recipe = nbt.Recipe(tiny_model(), device="cpu", memory_limit="100MiB")
    with pytest.raises(nbt.ToolkitError, match=r"each of the 2 processes.*memory_limit=None.*Nothing was started"):
        nbt.launch(recipe, tiny.colour_rows(4), processes=2, progress=None)
