import ast
import collections
import functools
import graphlib
import subprocess
import sys
from pathlib import Path

import nbtoolkit
from nbtoolkit.recipe import METHODS

ROOT = Path(nbtoolkit.__file__).parent
# A package imports only from those before it.
LAYERS = [
    *("common", "events", "recipe", "installing", "pretrained", "hardware", "data", "adapters", "step", "methods"),
    *("planning", "model", "synthesis", "evaluation", "runs", "training", "exporters", "cluster", "widgets"),
    *("pipeline", "self_check", "cli", "__main__"),
]
DRAWING = {"ipywidgets", "matplotlib", "traitlets", "IPython"}
SOURCES = [path.relative_to(ROOT) for path in sorted(ROOT.rglob("*.py")) if path != ROOT / "__init__.py"]


@functools.cache
def parsed(source):
    return ast.parse((ROOT / source).read_text(encoding="utf-8"))


def imports(source):
    for node in ast.walk(parsed(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{source}: imports are absolute"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_up_the_list_of_layers():
    faults = []
    for source in SOURCES:
        layer = Path(source.parts[0]).stem
        for package, *inside in imports(source):
            if package == "nbtoolkit" and inside != ["__version__"] and LAYERS.index(inside[0]) > LAYERS.index(layer):
                faults.append(f"{source} imports {inside[0]}")
            if package in DRAWING and layer != "widgets":
                faults.append(f"{source} imports {package}")
            if package == "unittest":
                faults.append(f"{source} imports unittest")
            if package == "trl" and not source.as_posix().startswith(("training/trl_", "step/head.py")):
                faults.append(f"{source} imports trl")
    assert not faults


def test_no_submodule_shares_a_name_with_a_public_one():
    assert not {Path(part).stem for source in SOURCES for part in source.parts} & set(nbtoolkit.__all__)


def test_importing_is_light_and_changes_nothing_global():
    code = (
        "import logging, os, sys, threading, warnings\n"
        "state = lambda: ({**os.environ}, [*warnings.filters], [*logging.root.handlers], threading.active_count())\n"
        "before = state()\n"
        "import nbtoolkit; nbtoolkit.Recipe, nbtoolkit.train, nbtoolkit.probe\n"
        "assert state() == before and not {'torch', 'transformers', 'ipywidgets', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def module_name(source):
    return ".".join(("nbtoolkit", *source.with_suffix("").parts)).removesuffix(".__init__")


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and for type checking count too."""
    modules = set(map(module_name, SOURCES))
    graph = graphlib.TopologicalSorter()
    for source in SOURCES:
        for names in imports(source):
            whole, parent = ".".join(names), ".".join(names[:-1])
            graph.add(module_name(source), whole if whole in modules else parent)
    graph.prepare()


def test_no_two_classes_have_one_name():
    names = collections.Counter(
        node.name for source in SOURCES for node in parsed(source).body if isinstance(node, ast.ClassDef)
    )
    assert not [name for name, count in names.items() if count > 1]


def test_nothing_outside_the_methods_compares_a_methods_name():
    faults = []
    for source in SOURCES:
        for node in ast.walk(parsed(source)):
            is_comparison = isinstance(node, ast.Compare | ast.MatchValue)
            if is_comparison and source.parts[0] != "methods":
                constants = [inner.value for inner in ast.walk(node) if isinstance(inner, ast.Constant)]
                faults += [f"{source}:{node.lineno}" for value in constants if value in METHODS]
    assert not faults
