import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from nbtoolkit import ToolkitError
from nbtoolkit.hardware import Machine, machine_names, probe
from tests.hardware.fakes import with_device


@pytest.mark.parametrize("name", machine_names())
def test_a_snapshot_survives_saving(name):
    machine = Machine.load(name)
    assert Machine.load(machine.save("saved.json")) == machine


def test_a_file_with_every_field_of_format_1_stays_readable():
    frozen = Path(__file__).with_name("machine_format_1.json")
    machine = Machine.load(frozen)
    assert (machine.system_gpus[0].driver, machine.devices[0].own_bytes, machine.shm_bytes) == ("6.16.6", 2**20, 2**26)
    assert machine.devices[0].trials["int8"] == "timeout" and machine.cpu.host_bytes == 2**36


def test_this_computer_survives_saving():
    machine = probe(trials=False)
    loaded = Machine.load(machine.save("deep/folder/machine.json"))
    assert loaded == machine and hash(loaded) == hash(machine)


def test_fields_of_a_later_release_are_passed_over():
    fields = Machine.load("colab-t4").to_dict()
    fields["cpu"]["numa_nodes"] = fields["weather"] = 2
    Path("later.json").write_text(json.dumps(fields))
    assert Machine.load("later.json") == Machine.load("colab-t4")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "Cannot read"),
        (b"\xff\x00\x13", "Cannot read"),
        (b"[1]", "must be an object"),
        (b'{"format": 2}', "format 2"),
        (b'{"format": 1}', "lacks the field 'cpu'"),
        (b'{"cpu": {"cores": "two", "total_bytes": 1, "free_bytes": 1}}', "cpu.cores is 'two'"),
        (
            b'{"cpu": {"cores": 2, "total_bytes": 1, "free_bytes": 1}, "devices": [{"id": "mps"}]}',
            r"devices\[0\] lacks",
        ),
    ],
)
def test_a_bad_file_gets_one_clear_error(content, said):
    Path("bad.json").write_bytes(content)
    with pytest.raises(ToolkitError, match=said):
        Machine.load("bad.json")


def test_a_misspelt_name_lists_the_names():
    with pytest.raises(ToolkitError, match=r"Did you mean 'colab-t4'.*macbook"):
        Machine.load("colab_t4")


def test_same_hardware_ignores_what_changes_by_the_minute():
    machine = Machine.load("rtx3060")
    assert machine.same_hardware(with_device(machine, free_bytes=1, trials={"fp32": "ok"}))
    assert machine.same_hardware(replace(machine, cpu=replace(machine.cpu, free_bytes=1), free_disk_bytes=1))
    assert [name for name in machine_names() if machine.same_hardware(Machine.load(name))] == ["rtx3060"]


def test_reprs_name_the_backend_and_keep_text_as_text():
    machine = with_device(Machine.load("rx6800"), name="<script>x</script>")
    assert "ROCm" in repr(machine) and "15.4 GiB" in repr(machine)
    assert "<script>" not in machine._repr_html_() and "&lt;script&gt;" in machine._repr_html_()


def test_checking_a_saved_machine_loads_no_torch():
    code = "import sys, nbtoolkit.hardware as h; h.doctor('rx6600'); print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
