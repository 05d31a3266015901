import os
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import nbtoolkit as nbt
from tests import tiny

# Loaded by every Python that a job starts. In a rank, it makes the fault that FAULTS names for that rank and step.
SITECUSTOMIZE = """
import os, signal, time

if "RANK" in os.environ and os.environ.get("FAULTS"):
    import torch
    from nbtoolkit.training.loop import TrainingLoop

    faults = dict(fault.split("=") for fault in os.environ["FAULTS"].split())
    compute = TrainingLoop.step

    def faulty(loop):
        fault = faults.pop(f"{os.environ['RANK']}:{loop.steps_done + 1}", None)
        if fault == "oom":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if fault == "raise":
            raise ZeroDivisionError("this rank's own fault")
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        deadline = time.monotonic() + 60
        while fault == "await-stop" and not loop.stop.wanted and time.monotonic() < deadline:
            time.sleep(0.02)
        return compute(loop)

    TrainingLoop.step = faulty
"""


@pytest.fixture(scope="session")
def reference(tiny_model, tmp_path_factory):
    """One process's run. Each epoch ends with a step of one row, so there a second rank has nothing to do."""
    data = nbt.load_data(tiny.colour_rows(16), progress=None)
    eval_data = nbt.load_data([tiny.chat("Is coal black?", "black"), tiny.chat("And snow?", "white")], progress=None)
    recipe = nbt.Recipe(
        tiny_model(), device="cpu", dtype="fp32", batch_size=5, epochs=2, learning_rate=5e-3, eval_steps=4
    )
    model = nbt.load(recipe.replace(output_dir=tmp_path_factory.mktemp("reference")), progress=None)
    run = nbt.train(model, data, eval_data=eval_data, progress=None)
    model.unload()
    # At most two rows fit in a micro-batch, so ranks with three rows and with two take unequal numbers of them.
    return SimpleNamespace(recipe=recipe.replace(micro_batch_tokens=70), data=data, eval_data=eval_data, run=run)


@pytest.fixture
def write(monkeypatch):
    """`write(target, **options)` writes a job, by default for a Hub model that is out of reach."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def launch(target, recipe="org/model", **options):
        return nbt.launch(recipe, tiny.colour_rows(4), target=target, **{"progress": None, **options})

    return launch


@pytest.fixture
def faults(tmp_path, monkeypatch):
    """`faults("1:3=kill")` has rank 1 die in step 3."""
    folder = tmp_path / "faults"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    return lambda text: monkeypatch.setenv("FAULTS", text)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """`stand_in(name, script)` puts a shell script on a PATH that has this Python first."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

    def install(name, script):
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)

    return install


@pytest.fixture
def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


@pytest.fixture
def odd_folder(tmp_path, monkeypatch):
    """The working folder, under a name that a shell, YAML or Kubernetes would act on."""
    folder = tmp_path / 'it\'s $(HOME) `touch run` $$ "a" #é {b}'
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder
