"""Which file a Workbench keeps its settings in, and that earlier files open as they were."""

import shutil
import types
from pathlib import Path

import pytest

import nbtoolkit as nbt
from nbtoolkit.common import kernel
from nbtoolkit.widgets.workbench.store import SettingsStore


@pytest.fixture
def file_of(monkeypatch):
    """Saves a notebook with one cell, and gives the settings' file of a kernel that knows it by the name `known_as`."""

    def opened(notebook, cell, *, known_as=None):
        Path(notebook).write_text(f'{{"cells": [{{"id": "{cell}"}}]}}')
        monkeypatch.setenv("JPY_SESSION_NAME", str(Path(known_as or notebook).absolute()))
        monkeypatch.setattr(kernel, "current_cell", lambda: kernel.Cell(cell, 1, "nbt.Workbench()"))
        store = SettingsStore(None)
        store.keep()
        return store.recipe_path.name

    return opened


def test_each_notebook_has_its_own_file_also_with_a_new_cell_or_as_a_copy(file_of):
    assert [file_of("a.ipynb", "1"), file_of("b c.ipynb", "2")] == ["workbench.toml", "workbench-b-c.toml"]
    assert [file_of("b c.ipynb", "3"), file_of("a.ipynb", "1")] == ["workbench-b-c.toml", "workbench.toml"]
    assert [file_of("b-c.ipynb", "1"), file_of("a.ipynb", "1")] == ["workbench-b-c-2.toml", "workbench.toml"]


def test_the_settings_follow_a_renamed_notebook_and_not_its_old_name(file_of):
    assert file_of("Untitled.ipynb", "1") == "workbench.toml"
    Path("Untitled.ipynb").rename("mine.ipynb")
    assert file_of("Untitled.ipynb", "2") == "workbench-Untitled.toml"
    assert file_of("mine.ipynb", "1", known_as="Untitled.ipynb") == file_of("mine.ipynb", "1") == "workbench.toml"
    assert file_of("Untitled.ipynb", "2") == "workbench-Untitled.toml"


def test_a_new_workbench_uses_auto_and_its_choices_come_back(tiny_model):
    first = nbt.Workbench(model=tiny_model())
    assert (first.panel.value.learning_rate, first.panel.value.epochs) == ("auto", "auto")
    first.panel.quantization.dropdown.value, first.panel.settings["epochs"].value = "nf4", "3"
    first.format.value = "gguf"
    again = nbt.Workbench()
    assert again.panel.value == nbt.Recipe(
        tiny_model(), quantization="nf4", epochs=3, learning_rate="auto", replay="auto"
    )
    assert again.path.value == "exports/tuned.gguf" and again._held_out.kind.value == "auto"
    assert nbt.Workbench(epochs=1).panel.value.epochs == 1


def test_earlier_files_open_whole_with_their_numbers_and_all_their_rows(tiny_model):
    saved = nbt.Recipe(tiny_model(), max_steps=7, lora_targets=["q_proj"], output_dir="2024", shuffle=False)
    saved.save("workbench.toml")
    shutil.copy(Path(__file__).with_name("picks_format_1.json"), "workbench-data.json")
    Path("rows.csv").write_text("left,right\n" + "".join(f"Hello {n},Hi\n" for n in range(60)))
    for _ in range(2):
        bench = nbt.Workbench()
        assert bench.panel.value == saved and bench.panel.value.learning_rate == 2e-4
        assert len(bench.panel.data) == 60 and bench.panel.settings["max_steps"].value == "7"


def test_a_cell_is_known_by_colabs_id(monkeypatch):
    request = {"content": {"code": "x = 1"}, "metadata": {"colab": {"cell_id": "abc"}}}
    monkeypatch.setattr(kernel, "shell", lambda: types.SimpleNamespace(parent_header=request, execution_count=2))
    assert kernel.current_cell() == kernel.Cell("abc", 2)
