import dataclasses
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import nbtoolkit as nbt
from nbtoolkit.hardware import named_machine, storage

MOUNTS = r"""
1 0 0:1 / / rw - overlay overlay rw
2 1 0:2 / /content/drive rw - fuse.drive drive rw
3 1 8:1 / /opt/app-root/src rw shared:1 - ext4 /dev/sdb rw
4 1 0:3 / /mnt/team\040data rw - nfs4 server:/ rw
5 1 8:2 /pods/a/volumes/kubernetes.io~empty-dir/scratch /scratch rw - xfs /dev/sda rw
6 1 0:4 / /dev/shm rw - tmpfs tmpfs rw
"""


@pytest.mark.parametrize(
    ("platform", "folder", "advice"),
    [
        ("colab", "/content/runs", "use_drive"),
        ("colab", "/content/drive/MyDrive/runs", None),
        ("colab", "/content/drive/../runs", "use_drive"),
        ("kaggle", "/tmp/runs", "under /kaggle/working"),
        ("kaggle", "/kaggle/working/runs", "save a version"),
        ("binder", "runs", "download"),
        ("openshift-ai", "/opt/app-root/src/runs", None),
        ("openshift-ai", "/mnt/team data/runs", None),
        ("openshift-ai", "/opt/app-root/src-2", "persistent volume"),
        ("openshift-ai", "/scratch/runs", "persistent volume"),
        ("openshift-ai", "/dev/shm/runs", "persistent volume"),
        ("local", "/tmp/runs", None),
    ],
)
def test_a_folder_that_ends_with_the_runtime_is_warned_of(tmp_path, platform, folder, advice):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/mountinfo").write_text(MOUNTS)
    machine = dataclasses.replace(named_machine("colab-t4"), platform=platform)
    warning = storage.folder_warning(machine, folder, root=tmp_path)
    assert advice in warning if advice else warning is None


def test_a_folder_named_like_drive_is_not_drive_until_it_is_mounted(tmp_path):
    assert storage.folder_warning(named_machine("colab-t4"), "/content/drive/MyDrive/runs", root=tmp_path)


def test_drive_is_mounted_once_and_only_on_colab(tmp_path, monkeypatch):
    with pytest.raises(nbt.ToolkitError, match="only on Google Colab"):
        storage.use_drive()
    monkeypatch.setattr(storage, "DRIVE", tmp_path)
    drive = SimpleNamespace(mount=lambda path: int("refused"))
    monkeypatch.setitem(sys.modules, "google.colab.drive", drive)
    with pytest.raises(nbt.ToolkitError, match="was not mounted"):
        storage.use_drive()
    drive.mount = lambda path: Path(path, "MyDrive").mkdir()  # A second call would fail.
    assert storage.use_drive() == storage.use_drive() == str(tmp_path / "MyDrive/nbtoolkit/runs")
    with pytest.raises(nbt.ToolkitError, match="within My Drive"):
        storage.use_drive(folder="/content/runs")
