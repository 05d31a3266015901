"""The form of the notebooks. nbval executes them."""

from pathlib import Path

import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_numbered_short_clean_and_checks_itself(path):
    notebook, number = nbformat.read(path, as_version=4), NOTEBOOKS.index(path) + 1
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert path.name.startswith(f"{number:02d}_") and notebook.cells[0].source.startswith(f"# {number}. ")
    assert max(len(cell.source.splitlines()) for cell in code) <= 25
    assert any(line.lstrip().startswith("assert ") for cell in code for line in cell.source.splitlines())
    assert "widgets" not in notebook.metadata and not any(cell.outputs for cell in code)
