import json
import subprocess
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbtoolkit.cli import main
from nbtoolkit.common.units import GIB, MIB
from nbtoolkit.hardware import Machine, checkup, cpu_fallback_warning, doctor, machine_names
from nbtoolkit.hardware.system import SystemGpu
from tests.hardware.fakes import card, with_device, with_torch

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
CPU_BUILD = {"version": "2.13.0+cpu", "cuda": None, "hip": None, "arch_list": ()}


def unseen(base, *gpus, **fields):
    return replace(Machine.load(base), devices=(), system_gpus=gpus, **fields)


def overridden(arch, value, reports, **fields):
    return card(arch, reports=reports, env={OVERRIDE: value}, **fields)


def with_driver(driver):
    return card("gfx90a", system_gpus=(SystemGpu("amd", "gfx90a", driver=driver),))


# The machine, then the severity of a finding and words from its message and its fix.
CASES = {
    "colab-t4": ("colab-t4", "warning", "emulated", "fp16"),
    "kaggle-p100": ("kaggle-p100", "error", "sm_60", "whl/cu126"),
    "igpu first": ("rx7900xt-igpu", "warning", "integrated", "HIP_VISIBLE_DEVICES=1"),
    "rx6800 bf16": ("rx6800", "warning", "no native bf16", "fp16"),
    "rx6800 bitsandbytes": ("rx6800", "warning", "probably lacks gfx1030", "BNB_ROCM_ARCH=gfx1030"),
    "rx6600": ("rx6600", "error", "gfx1032", f"{OVERRIDE}=10.3.0"),
    "cuda wheel on amd": ("radeon-cuda-wheel", "error", "CUDA build", "whl/rocm"),
    "hanging copies": ("mi25-hang", "error", "hung", "HSA_ENABLE_SDMA=0"),
    "eight devices": ("lumi-mi250x", "ok", "8 GPUs", "processes=8"),
    "macbook": ("macbook", "ok", "no flash-attn and no 8-bit optimiser", ""),
    "binder": ("binder", "warning", "capped at 2.0 GiB", "plan"),
    "cpu wheel on nvidia": (
        with_torch(unseen("rtx3060", SystemGpu("nvidia", "sm_86", driver="550.54")), **CPU_BUILD),
        *("error", "CPU build", "whl/cu126"),
    ),
    "cpu wheel on arc": (with_torch(unseen("rtx3060", SystemGpu("intel")), **CPU_BUILD), "error", "Intel", "whl/xpu"),
    "cuda wheel on rx6700": (unseen("rtx3060", SystemGpu("amd", "gfx1031")), "error", "CUDA build", "=10.3.0"),
    "old nvidia driver": (
        with_torch(unseen("rtx3060", SystemGpu("nvidia", "sm_86", driver="550.54")), cuda="13.0"),
        *("error", "too old", "whl/cu126"),
    ),
    "no nvidia driver": (unseen("rtx3060", SystemGpu("nvidia", driver_loaded=False)), "error", "driver", "install"),
    "blackwell on cu126": (with_torch(card("sm_120"), arch_list=("sm_90",)), "error", "sm_120", "whl/cu130"),
    "stale torchvision": (card("sm_60", packages={"torchvision": "0.26.0"}), "error", "sm_60", "torchvision --index"),
    "no kfd access": (unseen("rx6800", SystemGpu("amd", "gfx1030", False)), "error", "/dev/kfd", "render,video"),
    "wsl2": (unseen("rx6800", SystemGpu("amd"), platform="wsl2"), "error", "/dev/dxg", "DXG_DETECTION=1"),
    "mask": (
        unseen("rx6800", SystemGpu("amd", "gfx1030"), env={"HIP_VISIBLE_DEVICES": "1"}),
        *("warning", "hides every GPU", "unset HIP_VISIBLE_DEVICES"),
    ),
    "runtime fails": (
        unseen("rtx3060", SystemGpu("nvidia", "sm_86"), problems={"GPU runtime": "CUDA unknown error"}),
        *("error", "CUDA unknown error", "nvidia-smi"),
    ),
    "no override for 780M": (card("gfx1103", integrated=True), "error", "gfx1103", "whl/rocm7.2"),
    "no override for RDNA1": (card("gfx1010"), "error", "gfx1010", "device-gfx1010"),
    "radeon vii": (card("gfx906"), "error", "gfx906", "whl/rocm6.3"),
    "mi25": (with_torch(card("gfx900"), arch_list=("gfx900",)), "error", "fail on gfx900", "whl/rocm6.3"),
    "vega apu": (card("gfx90c", integrated=True), "error", "gfx90c", f"whl/rocm6.3\nexport {OVERRIDE}=9.0.0"),
    "no compiler": (
        card("sm_86", trials={"outer_product": "Failed to find C compiler"}),
        *("warning", "C compiler", "install gcc"),
    ),
    "override needed": (overridden("gfx1032", "10.3.0", "gfx1030"), "ok", "is needed", ""),
    "override needless": (overridden("gfx1101", "11.0.0", "gfx1100"), "warning", "needless", f"unset {OVERRIDE}"),
    "override of itself": (overridden("gfx1100", "11.0.0", "gfx1100"), "warning", "needless", f"unset {OVERRIDE}"),
    "override harmful": (overridden("gfx1100", "10.3.0", "gfx1030"), "error", "harmful", f"unset {OVERRIDE}"),
    "override on 780M": (overridden("gfx1103", "11.0.0", "gfx1100"), "error", "harmful", f"unset {OVERRIDE}"),
    "override wrong": (overridden("gfx1032", "11.0.0", "gfx1100"), "error", "harmful", f"{OVERRIDE}=10.3.0"),
    "override malformed": (overridden("gfx1100", "gfx1100", "gfx1100"), "error", "malformed", f"unset {OVERRIDE}"),
    "igpu first under a mask": (
        replace(Machine.load("rx7900xt-igpu"), env={"HIP_VISIBLE_DEVICES": "1,0"}),
        *("warning", "integrated", "HIP_VISIBLE_DEVICES=0"),
    ),
    "old amd driver": (with_driver("6.3.6"), "warning", "too far", "amdgpu-install"),
    "experimental attention": (card("gfx1102"), "warning", "experimental", "AOTRITON_ENABLE_EXPERIMENTAL=1"),
    "crashing attention": (card("sm_86", trials={"flash_sdpa": "timeout"}), "warning", "SDPA is unsafe", "eager"),
    "no bitsandbytes": (card("sm_86", packages={}), "warning", "everything else works", "bitsandbytes>=0.50"),
    "forced bitsandbytes": (
        card("sm_86", trials={"nf4": "library not found"}, env={"BNB_CUDA_VERSION": "117"}),
        *("warning", "library not found", "unset BNB_CUDA_VERSION"),
    ),
    "memory held": (with_device(card("sm_86"), free_bytes=4 * GIB), "warning", "hold 12.0 GiB", "nvidia-smi"),
    "small shm": (card("sm_86", shm_bytes=64 * MIB), "warning", "/dev/shm", "--shm-size"),
    "low disk": (card("sm_86", free_disk_bytes=GIB), "warning", "1.0 GiB of disk", "HF_HOME"),
    "old trl": (card("sm_86", packages={"trl": "0.9.6"}), "error", "trl 0.9.6", "trl>=1.7.1"),
    "colab's torchao": (
        card("sm_86", packages={"torchao": "0.10.0", "peft": "0.20.0"}),
        "error",
        "torchao",
        "uninstall",
    ),
    "wrong torchvision": (card("sm_86", packages={"torchvision": "0.21.0"}), "warning", "torchvision", "uninstall"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_doctor_names_the_fault_and_a_fix(case):
    machine, severity, message, fix = CASES[case]
    findings = doctor(machine)
    assert any(f.severity == severity and message in f.message and fix in f.fix for f in findings), findings
    assert all(finding.fix for finding in findings if finding.severity != "ok")


def test_fixes_can_be_pasted_into_a_shell_or_into_python():
    for fix in {finding.fix for machine, *_ in CASES.values() for finding in doctor(machine)}:
        if fix.startswith(("recipe", "nbt.")):
            compile(fix, "fix", "exec")
        else:
            assert subprocess.run(["sh", "-n"], input=fix, text=True).returncode == 0, fix


@pytest.mark.parametrize(
    "machine",
    [
        "openshift-a100",
        "rtx3060",
        "lumi-mi250x",
        "macbook",
        card("sm_89", packages={"bitsandbytes": "0.50.2", "torchvision": "0.26.0"}),
        card("sm_86", system_gpus=(SystemGpu("nvidia", "sm_86"), SystemGpu("amd", "gfx1036"))),
        with_device(card("sm_86"), free_bytes=GIB, own_bytes=14 * GIB),
        with_driver("6.12.12"),
        with_driver("30.30.1"),
    ],
)
def test_a_sound_machine_raises_no_alarm(machine):
    assert {finding.severity for finding in doctor(machine)} == {"ok"}


def test_an_unusable_integrated_gpu_beside_a_good_card_is_no_error():
    assert [finding.severity for finding in doctor("rx7900xt-igpu")] == ["warning", "ok"]


def test_a_fix_that_is_in_place_is_not_advised_again():
    machine = replace(Machine.load("mi25-hang"), env={"HSA_ENABLE_SDMA": "0"})
    assert doctor(machine)[0].severity == "error" and "SDMA" not in doctor(machine)[0].fix


def test_the_fallback_warning_carries_the_fix_and_the_restart():
    warning = cpu_fallback_warning(Machine.load("rx6600"))
    assert "CPU" in warning and f"{OVERRIDE}=10.3.0" in warning and "stop Jupyter itself" in warning


@given(
    name=st.sampled_from(machine_names()),
    arch=st.sampled_from(["", "gfx", "sm_", "sm_35", "gfx1103", "apple", "?"]),
    env=st.dictionaries(
        st.sampled_from([OVERRIDE, "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"]),
        st.sampled_from(["", "-1", "9", "1,0", "GPU-12ab", "10.3.0", "²"]),
    ),
    visible=st.booleans(),
)
def test_odd_machines_still_get_a_verdict(name, arch, env, visible):
    machine = Machine.load(name)
    devices = tuple(replace(device, arch=arch) for device in machine.devices if visible)
    findings = doctor(replace(machine, env=env, devices=devices))
    assert any("training runs on" in finding.message.lower() for finding in findings)


def test_the_card_keeps_text_as_text():
    html = doctor(card("sm_60", name="<img src=x>", label="<b>mine</b>"))._repr_html_()
    assert "<img" not in html and "<b>" not in html and "&lt;img" in html and "restart the kernel" in html


def test_the_version_ranges_are_those_of_the_project():
    required = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["dependencies"]
    ours = {f"{name}>={oldest},<{beyond}" for name, (oldest, beyond) in checkup.VERSION_RANGES.items()}
    assert ours | {f"torch>={checkup.OLDEST_TORCH}"} <= set(required)


def test_the_command_exits_1_on_an_error_and_saves_the_machine(capsys):
    assert main(["doctor", "--machine", "rx6600", "--save", "report.json"]) == 1
    assert f"export {OVERRIDE}=10.3.0" in capsys.readouterr().out
    assert main(["doctor", "--machine", "report.json", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["findings"][0]["restart"] is True
    assert main(["doctor", "--machine", "colab-t4"]) == 0
    assert main(["doctor", "--machine", "absent.json"]) == 2


def test_nothing_that_is_many_times_slower_gets_a_green_tick():
    slower = [finding for finding in doctor(Machine.load("rx6600")) if "many times slower" in finding.message]
    assert slower and all(finding.severity == "warning" for finding in slower)


def test_the_advice_on_restarting_agrees_with_itself():
    advice = repr(doctor("rx6600"))
    assert f"restart the kernel, and run %env {OVERRIDE}=10.3.0 before" in advice
    assert advice.count("kernel") == 1 and "stop Jupyter itself" in advice
