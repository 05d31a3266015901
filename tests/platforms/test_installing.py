import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import nbtoolkit as nbt
from nbtoolkit import cli
from nbtoolkit.installing import packages
from tests.pipeline import colours

MAIN_JOB = """
import sys
import nbtoolkit as nbt

assert nbt.__file__.startswith(sys.prefix)
data = nbt.load_data(nbt.sample_path("tickets_train"))[:16]
recipe = nbt.Recipe({model!r}, device="cpu", quantization="nf4", learning_rate=1e-2, epochs=4)
assert nbt.plan(recipe.replace(device="auto"), data, machine="colab-t4").fits
model = nbt.quantize(nbt.load(nbt.plan(recipe, data)))
run = nbt.train(model, data)
assert run.losses[-1] < run.losses[0]
assert nbt.generate(nbt.load_run(run), "Hello", max_new_tokens=4) == nbt.generate(model, "Hello", max_new_tokens=4)
nbt.export(model, "merged", format="merged")
"""
WORKBENCH = """
import datasets, huggingface_hub, os, pwd
from nbtoolkit import cli
from nbtoolkit.common.files import cache_directory

assert os.getuid() not in [user.pw_uid for user in pwd.getpwall()]
assert not any(os.access(folder, os.W_OK) for folder in (os.path.dirname(nbt.__file__), "/tmp"))
assert str(datasets.config.HF_DATASETS_CACHE).startswith(os.environ["HOME"])
assert huggingface_hub.constants.HF_HUB_CACHE.startswith(os.environ["HOME"])
assert cache_directory().is_relative_to(os.environ["HOME"])
assert cli.main(["notebooks", "examples"]) == 0
nbt.launch(recipe, data, target="slurm")
"""


def small_wheel(folder, name, version):
    path, info = Path(folder, f"{name}-{version}-py3-none-any.whl"), f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name.replace('_', '-')}\nVersion: {version}\n"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}.py", "")
        archive.writestr(f"{info}/METADATA", metadata)
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return str(path.absolute())


def succeeded(done):
    assert done.returncode == 0, done.stderr[-3000:]


def test_every_notebook_starts_with_the_same_short_install_cell(first_cells):
    cell = first_cells["06_scale_out.ipynb"]
    assert len(cell.splitlines()) <= 5
    assert [name for name, first in first_cells.items() if first != cell] == []


def test_the_cell_does_nothing_where_the_toolkit_is_installed(first_cells, monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *args, **options: pytest.fail("pip was called"))
    monkeypatch.setenv("NBTOOLKIT_SOURCE", "other.whl")
    exec(first_cells["06_scale_out.ipynb"], {})


def carried_cell(folder, *arguments):
    """The first cell of a notebook that `nbtoolkit notebooks` writes when it is run in `folder`."""
    out = Path("portable").absolute()
    command = [sys.executable, "-S", "-m", "nbtoolkit", "notebooks", out, "--overwrite", *arguments]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)  # -S: with no package installed.
    notebook = json.loads(min(out.iterdir()).read_text(encoding="utf-8"))
    assert notebook["metadata"]["accelerator"] == "GPU"
    assert len(notebook["cells"][1]["source"]) <= 5
    return "".join(notebook["cells"][1]["source"])


def source_that_requires(checkout, requirement):
    """A copy of the checkout with this requirement and one that is met, since pip takes seconds for each of ours."""
    shutil.copytree(checkout, "source")
    project = Path("source/pyproject.toml")
    requirements = f"dependencies = {json.dumps([requirement, 'psutil'])}\n"
    project.write_text(re.sub(r"(?ms)^dependencies = \[.*?^\]\n", requirements, project.read_text()))
    return str(project.parent.absolute())


def test_it_installs_the_checkout_around_the_notebook(environment, checkout):
    succeeded(
        environment.run_cell(
            cwd=checkout / "notebooks", after="import nbtoolkit, sys; assert nbtoolkit.__file__.startswith(sys.prefix)"
        )
    )


@pytest.mark.further
def test_a_notebook_that_names_a_git_url_runs_the_main_job(environment, checkout, tiny_model):
    cell = carried_cell(checkout, "--source", checkout.as_uri())
    succeeded(environment.run_cell(cell=cell, after=MAIN_JOB.format(model=tiny_model())))


def test_without_a_remote_a_notebook_holds_the_toolkit(environment, checkout):
    succeeded(environment.run_cell(cell=carried_cell(checkout), after="import nbtoolkit; nbtoolkit.Recipe('m')"))


@pytest.mark.parametrize("remote", ["git@example.org:team/kit.git", "https://me:secret@example.org/team/kit.git"])
def test_a_notebook_names_the_remote_without_its_login(checkout, remote):
    shutil.copytree(checkout, "clone")
    subprocess.run(["git", "remote", "add", "origin", remote], cwd="clone", check=True)
    assert "'git+https://example.org/team/kit.git'" in carried_cell("clone")


def test_it_fails_sooner_than_replace_ipywidgets(environment, checkout):
    small_wheel(environment.variables["PIP_FIND_LINKS"], "ipywidgets", "8.99")
    done = environment.run_cell(NBTOOLKIT_SOURCE=source_that_requires(checkout, "ipywidgets>=8.99"))
    assert "(constraint) ipywidgets===" in done.stderr
    assert not list(environment.packages.glob("ipywidgets*"))


def test_it_goes_on_without_a_package_that_one_feature_needs(environment, checkout):
    done = environment.run_cell(NBTOOLKIT_SOURCE=source_that_requires(checkout, "python-calamine>=99"))
    succeeded(done)
    assert "Everything works without it but reading spreadsheets" in done.stdout


@pytest.mark.further
def test_it_asks_for_a_restart_when_a_loaded_package_had_to_be_upgraded(environment, checkout):
    small_wheel(environment.variables["PIP_FIND_LINKS"], "tomli_w", "99")
    done = environment.run_cell(before="import tomli_w", NBTOOLKIT_SOURCE=source_that_requires(checkout, "tomli-w>=99"))
    assert "Restart the kernel to load the newer tomli-w" in done.stderr
    succeeded(environment.run_cell(before="import tomli_w", after=""))


def test_a_cluster_node_installs_into_a_python_that_is_marked_as_the_systems(environment, tiny_model):
    """PEP 668. pip overlooks the mark in a virtual environment, so a start-up file hides that this is one."""
    job = nbt.launch(nbt.Recipe(tiny_model()), colours(), target="kubeflow", progress=None)
    (job.directory / "needs.txt").write_text("lacking\n")
    small_wheel(environment.variables["PIP_FIND_LINKS"], "lacking", "1")
    Path("EXTERNALLY-MANAGED").touch()
    (environment.packages / "system.pth").write_text(
        "import sys, sysconfig; sys.base_prefix = sys.prefix; get = sysconfig.get_path; "
        f"sysconfig.get_path = lambda key, *a, get=get, **k: {os.getcwd()!r} if key == 'stdlib' else get(key, *a, **k)"
    )
    plain = "import subprocess, sys; subprocess.run([sys.executable, '-m', 'pip', 'install', 'lacking'])"
    assert "externally-managed-environment" in environment.run_cell(cell=plain, after="").stderr
    node = f"import os, pathlib, runpy; folder = pathlib.Path({str(job.directory)!r})"
    node += "; runpy.run_path(folder / 'start.py')['install_missing'](folder, dict(os.environ))"
    succeeded(environment.run_cell(cell=node, after="import lacking"))


def test_from_a_wheel_it_runs_as_an_arbitrary_user_with_only_home_and_no_network(
    environment, wheel, tiny_model, tmp_path, first_cells
):
    """OpenShift's conditions, in namespaces of the child's own."""
    succeeded(environment.run_cell(NBTOOLKIT_SOURCE=str(wheel)))
    job, home = MAIN_JOB.format(model=tiny_model()), shlex.quote(str(tmp_path))
    isolated = ["unshare", "--user", "--map-root-user", "--mount", "--net"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "mount", "-o", "remount,bind,ro", "/"]).returncode:
        succeeded(environment.run_cell(after=job))
        pytest.skip("The main job ran from the wheel, but this system gives no user namespace for the rest.")
    script = f"""
        mount --bind {home} {home}
        for folder in / /tmp {shlex.quote(str(environment.packages))}; do
            mount -o remount,bind,ro "$(findmnt -n -o TARGET -T "$folder" | tail -n 1)"
        done
        cd {home} && exec unshare --user --map-user=1000770000 --map-group=0 "$@"
    """
    variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "NB_PREFIX": "/notebook", "OMP_NUM_THREADS": "1"}
    command = [*isolated, "sh", "-ec", script, "sh", environment.python, "-c", job + WORKBENCH]
    succeeded(subprocess.run(command, env=variables, capture_output=True, text=True))
    assert len(list(tmp_path.glob("runs/*/adapter"))) == 1
    assert sorted(path.name for path in tmp_path.glob("examples/*")) == list(first_cells)


def test_the_wheel_holds_only_the_package_the_notebooks_and_the_manual(wheel, first_cells):
    names = zipfile.ZipFile(wheel).namelist()
    assert sorted(name for name in names if "notebooks/" in name) == [f"nbtoolkit/notebooks/{n}" for n in first_cells]
    assert "nbtoolkit/docs/data.md" in names
    assert all(name.startswith(("nbtoolkit/", "nbtoolkit_finetune-")) for name in names)


def test_copying_the_notebooks_keeps_an_edited_one(first_cells, capsys):
    edited = Path("out", next(iter(first_cells)))
    edited.parent.mkdir()
    edited.write_text("mine")
    assert cli.main(["notebooks", "out", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["kept"], len(result["copied"]), edited.read_text()) == ([str(edited)], len(first_cells) - 1, "mine")
    assert cli.main(["notebooks", "out", "--overwrite"]) == 0
    assert json.loads(edited.read_text(encoding="utf-8"))["cells"]
    assert cli.main(["notebooks", str(edited)]) == 2


@pytest.mark.parametrize(("capability", "is_offered"), [("8.9", True), ("7.5", False), ("[N/A]", False)])
def test_flash_linear_attention_is_offered_for_a_card_that_would_use_it(tmp_path, monkeypatch, capability, is_offered):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\necho '{capability}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert packages._has_nvidia_card_with_bf16() == is_offered
