"""`SettingsStore`: which files a notebook's Workbench keeps its settings in, so that they outlive the kernel."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path

from nbtoolkit.common import kernel
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import PathLike, user_path, write_text
from nbtoolkit.widgets.picks import read_section, write_section
from nbtoolkit.widgets.workbench.data_choice import DroppedRows

_DEFAULT_RECIPE_PATH = Path("workbench.toml")
_PICKS_SUFFIX = "-data.json"
_DROPPED_SUFFIX = "-dropped.json"
_PICKS_SECTION = "Workbench"


class SettingsStore:
    """The files in which a Workbench keeps its settings: a recipe, and beside it the other picks and dropped rows.

    The first notebook of a folder takes workbench.toml, and each later one a file with its own name in it. The picks
    say whose they are, by the notebook's name and the cell's id, so that they follow a notebook that is renamed.
    """

    def __init__(self, recipe_path: PathLike | None) -> None:
        notebook = kernel.notebook_path()
        cell = kernel.current_cell()
        self._notebook_name = notebook.name if notebook else None
        self._notebook_folder = notebook.parent if notebook else Path()
        self._cell_id = cell.identity if cell and cell.has_id else None

        if recipe_path is None:
            self.shown_path = self._recipe_path_of_notebook()
        else:
            self.shown_path = user_path(recipe_path, "a file for the settings")
        # Files are written by their absolute paths, because the working folder may change.
        self.recipe_path = self.shown_path.absolute()
        if self.recipe_path.is_dir():
            raise ToolkitError(
                f"{self.shown_path} is a folder. The settings need a file, such as {_DEFAULT_RECIPE_PATH}."
            )
        self.picks_path = _picks_path(self.shown_path)
        self._absolute_picks_path = self.picks_path.absolute()
        self.picks = _read_picks(self.shown_path)
        """The picks that neither the control panel nor the data picker keeps."""
        # These may be many, and a file of picks has to stay small.
        self._dropped_path = self.recipe_path.with_name(self.recipe_path.stem + _DROPPED_SUFFIX)
        self.dropped = _read_dropped(self._dropped_path)

    def keep(self, **picks: str) -> None:
        """Save these picks along with the earlier ones, and with whose they are."""
        updated = self.picks | picks
        if self._notebook_name:
            updated["notebook"] = self._notebook_name
        if self._cell_id:
            updated["cell"] = self._cell_id
        if updated != self.picks:
            self.picks = updated
            with contextlib.suppress(ToolkitError):  # The data picker shares the file, and reports its problems.
                write_section(self._absolute_picks_path, _PICKS_SECTION, updated, {})

    def keep_dropped(self, dropped: DroppedRows) -> None:
        """Save which rows are left out of the data."""
        if dropped != self.dropped:
            self.dropped = dropped
            with contextlib.suppress(ToolkitError):
                write_text(self._dropped_path, json.dumps(dropped._asdict()) + "\n")

    def _recipe_path_of_notebook(self) -> Path:
        """The file that this notebook used before, or else one that no notebook has taken."""
        if not self._notebook_name:
            return _DEFAULT_RECIPE_PATH
        owners = _owners_of_recipes()
        # The surest sign comes first.
        for is_ours in (self._is_same_cell, self._was_renamed, self._has_a_new_cell):
            for path, (notebook_name, cell_id) in owners.items():
                if is_ours(notebook_name, cell_id):
                    return path
        if _DEFAULT_RECIPE_PATH not in owners:
            return _DEFAULT_RECIPE_PATH
        return _unused_recipe_path(self._notebook_name)

    def _is_same_cell(self, notebook_name: str, cell_id: str | None) -> bool:
        return notebook_name == self._notebook_name and cell_id == self._cell_id

    def _was_renamed(self, notebook_name: str, cell_id: str | None) -> bool:
        """Whether this is the owner under a new name. A copy has the same ids too, but leaves the owner in place."""
        if not cell_id or cell_id != self._cell_id:
            return False
        return not _contains_cell(self._notebook_folder / notebook_name, cell_id)

    def _has_a_new_cell(self, notebook_name: str, cell_id: str | None) -> bool:
        """Whether this is the owner, with its Workbench in another cell.

        It is not if the owner was renamed and this notebook only took its name, as each Untitled.ipynb does.
        """
        if notebook_name != self._notebook_name:
            return False
        notebooks = self._notebook_folder.glob("*.ipynb")
        names_with_cell = [path.name for path in notebooks if _contains_cell(path, cell_id)]
        return notebook_name in names_with_cell or not names_with_cell


def _owners_of_recipes() -> dict[Path, tuple[str, str | None]]:
    """The notebook's name and the cell's id for each recipe in the working folder that a notebook has taken."""
    recipe_paths = [_DEFAULT_RECIPE_PATH]
    for picks_path in sorted(Path().glob(f"workbench-*{_PICKS_SUFFIX}")):
        recipe_paths.append(Path(picks_path.name.removesuffix(_PICKS_SUFFIX) + ".toml"))
    owners = {}
    for path in recipe_paths:
        picks = _read_picks(path)
        if picks.get("notebook"):
            owners[path] = (picks["notebook"], picks.get("cell"))
    return owners


def _unused_recipe_path(notebook_name: str) -> Path:
    """A path with the notebook's name in it, and with a number too if that is taken."""
    stem = re.sub(r"[^\w-]+", "-", Path(notebook_name).stem)[:50]
    path = Path(f"workbench-{stem}.toml")
    number = 1
    while path.exists() or _picks_path(path).exists():
        number += 1
        path = Path(f"workbench-{stem}-{number}.toml")
    return path


def _picks_path(recipe_path: Path) -> Path:
    return recipe_path.with_name(recipe_path.stem + _PICKS_SUFFIX)


def _read_picks(recipe_path: Path) -> dict[str, str]:
    """The Workbench's picks beside a recipe. One that is not text was edited by hand, and counts as not picked."""
    try:
        picks = read_section(_picks_path(recipe_path), _PICKS_SECTION)
    except ToolkitError:
        return {}
    return {name: value for name, value in picks.items() if isinstance(value, str)}


def _read_dropped(path: Path) -> DroppedRows:
    try:
        fields = json.loads(path.read_bytes())
        return DroppedRows(tuple(map(int, fields["indices"])), fields["of_rows"])
    except (OSError, ValueError, KeyError, TypeError):
        return DroppedRows()


def _contains_cell(notebook: Path, cell_id: str | None) -> bool:
    try:
        return bool(cell_id) and f'"{cell_id}"'.encode() in notebook.read_bytes()
    except OSError:
        return False
