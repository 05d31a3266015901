"""Execute a notebook without a browser, and print what its cells show: ``run_notebook.py NOTEBOOK [--save]``."""

from __future__ import annotations

import argparse
import functools
import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat import NotebookNode

ROOT = Path(__file__).resolve().parents[1]
WIDGET = "application/vnd.jupyter.widget-view+json"


def shown_text(output: NotebookNode) -> str:
    return (output.get("text") or output.get("data", {}).get("text/plain", "")).rstrip()


def print_cell(cell: NotebookNode, **_: object) -> None:
    for text in filter(None, map(shown_text, cell.outputs)):
        print(text, end="\n\n", flush=True)


def is_worth_keeping(output: NotebookNode) -> bool:
    """Whether an output says something without a kernel. Each of our widgets comes with a plain copy, which does."""
    return bool(shown_text(output)) and output.get("name") != "stderr" and WIDGET not in output.get("data", {})


def tidied(text: str, working_folder: Path) -> str:
    """Text without this computer's folders, and without style rules, which a code host would print."""
    text = re.sub("<style>.*?</style>", "", text, flags=re.DOTALL)
    stand_ins = {str(working_folder): ".", sys.prefix: ".venv", str(ROOT): ".", str(Path.home()): "~"}
    for folder in sorted(stand_ins, key=len, reverse=True):
        # A path begins a word. The same letters inside a picture's base64 must stay.
        path = rf"(?<![\w+/]){re.escape(folder)}"
        if stand_ins[folder] == ".":
            text = re.sub(f"{path}/", "", text)
        text = re.sub(rf"{path}(?![\w-])", stand_ins[folder], text)
    return text


def make_static(notebook: NotebookNode, working_folder: Path) -> None:
    """Keep of an executed notebook what a code host can show."""
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = list(filter(is_worth_keeping, cell.outputs))
        for output in cell.outputs:
            texts = output.get("data", output)
            for kind in texts.keys() & {"text", "text/plain", "text/html"}:
                texts[kind] = tidied(texts[kind], working_folder)


def run_and_save(path: Path, teacher_answers: Path | None = None) -> None:
    """Run a notebook in an empty folder, so that it finds no earlier run or picks, and store its outputs in it."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as empty:
        folder = Path(empty).resolve()
        if teacher_answers:
            (folder / "runs").mkdir()
            (folder / "runs" / "teacher-answers").symlink_to(teacher_answers.resolve(strict=True))
        client = NotebookClient(
            notebook, resources={"metadata": {"path": str(folder)}}, record_timing=False, coalesce_streams=True
        )
        client.execute(env=os.environ | {"TMPDIR": str(folder)})
    make_static(notebook, folder)
    nbformat.write(notebook, path)
    print(f"Saved the outputs of {path}")


def run_and_print(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": str(path.parent)}}
    NotebookClient(notebook, resources=resources, on_cell_executed=print_cell, coalesce_streams=True).execute()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--save", action="store_true", help="run it in an empty folder, and store its outputs in it")
    parser.add_argument("--teacher-answers", type=Path, help="with --save, a folder of kept answers to use and add to")
    args = parser.parse_args()
    if not args.path.is_file():
        parser.error(f"There is no notebook {args.path}.")
    run = functools.partial(run_and_save, teacher_answers=args.teacher_answers) if args.save else run_and_print
    try:
        run(args.path)
    except CellExecutionError as error:
        print(f"{args.path}: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
