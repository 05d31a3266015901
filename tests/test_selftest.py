import dataclasses
import getpass
import json
import socket
from pathlib import Path

import pytest

import nbtoolkit as nbt
from benchmarks.shapes import SHAPES, RandomHybrid
from nbtoolkit import cli, hardware, self_check
from nbtoolkit.data import load_tokenizer
from nbtoolkit.planning import memory
from nbtoolkit.step import head
from tests.devices import DEVICES

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _untimed_and_offline(monkeypatch):
    monkeypatch.setattr(self_check, "_LEAST_SPEEDUP", 0)
    monkeypatch.setattr(socket.socket, "connect", lambda *args: pytest.fail("it went to the network"))


@pytest.fixture
def one_small_case(monkeypatch):
    small = dataclasses.replace(self_check.SMALL, sizes=self_check.sizes(2, 64, 128, 4, 2), vocabulary=256)
    monkeypatch.setattr(self_check, "_random_model_for", lambda device: small)
    monkeypatch.setattr(self_check, "QUANTIZATIONS", ("none",))
    monkeypatch.setattr(self_check, "DTYPES", ("fp32",))


@pytest.mark.parametrize(
    "shape",
    [shape for shape in (self_check.SMALL, self_check.LARGE, *SHAPES.values()) if not isinstance(shape, RandomHybrid)],
    ids=lambda shape: shape.name,
)
def test_a_random_model_loads_with_its_own_tokenizer(shape, tmp_path):
    shape.config().save_pretrained(tmp_path)
    shape.tokenizer().save_pretrained(tmp_path)
    assert load_tokenizer(tmp_path).encode("w12 w400 <end>") == [12, 400, 0]


@pytest.mark.parametrize("device", DEVICES)
def test_it_passes_on_a_sound_device(device, capsys, monkeypatch):
    monkeypatch.setattr(self_check, "QUANTIZATIONS", ("none", "nf4"))
    status = cli.main(["selftest", f"--device={device}", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert [case["problems"] for case in report["cases"] if case["problems"]] == []
    assert status == 0 and report["passed"] and not list(Path().iterdir())
    ran = {(case["dtype"], case["quantization"]) for case in report["cases"] if case["verified"] == "passed"}
    assert {(hardware.choose_dtype(nbt.probe(), device, "auto").value, "nf4"), ("fp32", "none")} <= ran


@pytest.mark.parametrize(
    ("owner", "name", "faulty", "words"),
    [
        (head.Head, "slope", lambda self, logits: logits * 0 + 3, "disagree with the stock step"),
        (head, "times_transposed", lambda x, weight: -x @ weight.T, "generate chose a token"),
        (memory.Memory, "peak_bytes", 2**20, "memory estimate is off"),
        (self_check, "_LEAST_SPEEDUP", 1e9, "slower than the stock"),
    ],
)
@pytest.mark.sample(2)
def test_a_fault_fails_it_even_after_a_pass(one_small_case, monkeypatch, capsys, owner, name, faulty, words):
    assert nbt.selftest("cpu", progress=None).passed
    monkeypatch.setattr(owner, name, faulty)
    assert cli.main(["selftest", "--device=cpu"]) == 1
    table, report = capsys.readouterr().out.split("For a bug report:")
    assert "FAILED" in table and words in table and not json.loads(report)["passed"]


def test_the_report_names_no_person_computer_or_folder(one_small_case, monkeypatch):
    def fail(*args, **options):
        raise OSError(f"cannot open '{Path.home()}/Jo Smith/<b>.so' or C:\\Users\\Jo Smith\\a.dll")

    monkeypatch.setattr(self_check.pipeline, "export", fail)
    result = nbt.selftest("cpu", progress=None)
    report = json.dumps(result.to_dict())
    assert not result.passed and "cannot open" in report and "<b>" not in result._repr_html_()
    assert not any(word in report for word in ("Smith", f"/{getpass.getuser()}", f'"{socket.gethostname()}"', "/tmp"))


def test_an_unknown_device_is_refused():
    with pytest.raises(nbt.ToolkitError, match="Choose from"):
        nbt.selftest("tpu")
