"""What can be checked of the images without a container engine."""

import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from nbtoolkit.hardware import builds

ROOT = Path(__file__).parents[2]
BINDER = ROOT / "binder"


def instructions(kind):
    lines = (BINDER / f"Containerfile.{kind}").read_text().replace("\\\n", " ").splitlines()
    return [tuple(line.split(" ", 1)) for line in lines if line and not line.startswith("#")]


@pytest.mark.parametrize(("kind", "prefix"), [("cuda", "cu"), ("rocm", "rocm")])
def test_a_workbench_image_keeps_openshifts_rules_and_installs_its_own_torch(kind, prefix):
    steps = instructions(kind)
    last = dict(steps)
    assert {name for name, _ in steps} == {"ARG", "FROM", "USER", "COPY", "RUN", "WORKDIR"}  # The base's start stays.
    assert int(last["USER"]) > 0
    assert not any("/opt/app-root/src" in text for name, text in steps if name != "WORKDIR")
    build = last["ARG"].removeprefix("TORCH_BUILD=")
    assert build.startswith(prefix) and build in builds.CURRENT_BUILDS

    echoes = 'python() { echo "$@"; }; find() { echo "$@"; }; '
    said = subprocess.check_output(["bash", "-euc", echoes + last["RUN"]], env={"TORCH_BUILD": build}, text=True)
    torch, project, rights = said.splitlines()
    assert all(f"torch=={builds.TESTED_TORCH}+{build}" in line for line in (torch, project))
    assert torch.endswith(f"{builds.INDEX}/{build}") and "chmod g=u" in rights


def test_what_the_images_copy_is_enough_to_build_the_whole_package(wheel, tmp_path):
    copies = [text for name, text in instructions("cuda") if name == "COPY"]
    assert copies == [text for name, text in instructions("rocm") if name == "COPY"]
    for _, *patterns, destination in map(shlex.split, copies):
        target = tmp_path / destination.lstrip("/")
        target.mkdir(parents=True, exist_ok=True)
        for source in (path for pattern in patterns for path in ROOT.glob(pattern)):
            shutil.copytree(source, target, dirs_exist_ok=True) if source.is_dir() else shutil.copy(source, target)
    project = tmp_path / "opt/app-root/toolkit"
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=project, check=True)
    assert zipfile.ZipFile(next(project.glob("dist/*.whl"))).namelist() == zipfile.ZipFile(wheel).namelist()


@pytest.mark.hub
def test_binders_build_installs_the_checkout_over_a_cpu_torch(environment, checkout):
    assert f"torch=={builds.TESTED_TORCH}+cpu" in (BINDER / "requirements.txt").read_text().splitlines()
    variables = environment.variables | {"PATH": f"{environment.python.parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([BINDER / "postBuild"], cwd=checkout, env=variables, check=True, capture_output=True)
    where = subprocess.check_output(
        [environment.python, "-c", "import nbtoolkit; print(nbtoolkit.__file__)"], text=True
    )
    assert where.startswith(str(checkout))
