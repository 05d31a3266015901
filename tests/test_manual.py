"""The manual's links lead somewhere, and its examples and those of the docstrings run."""

import doctest
import inspect
import re
import shutil
from pathlib import Path

import datasets
import pytest

import nbtoolkit as nbt
from nbtoolkit import methods, recipe
from scripts import manual_tables
from tests import pipeline, tiny

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "benchmarks" / "README.md"]
# These need a service or several processes. Their own tests run the same calls against stand-ins.
NOT_RUN = {"launch", "push_to_hub", "use_drive", "selftest", "synthesize"}


def without_code(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def code_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", without_code(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)]*)\)", without_code(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_every_source_file_that_a_maintainers_page_names_exists():
    text = "".join(without_code(ROOT / name) for name in ("CONTRIBUTING.md", "docs/architecture.md"))
    named = set(re.findall(r"`([\w/]+\.py)`", text)) - {"methods/dft.py"}
    files = [path.as_posix() for folder in ("nbtoolkit", "tests", "scripts") for path in (ROOT / folder).rglob("*.py")]
    assert not [name for name in named if not any(file.endswith(f"/{name}") for file in files)]


def test_the_manual_has_the_tables_that_the_code_gives():
    for page, table in manual_tables.TABLES.items():
        assert table() in page.read_text(encoding="utf-8"), "run scripts/manual_tables.py"


@pytest.mark.parametrize("name", nbt.__all__)
def test_each_public_name_exists_and_is_in_the_reference(name):
    assert getattr(nbt, name).__doc__
    assert f"`{name}" in (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", [name for name in nbt.__all__ if name.islower()])
def test_a_public_function_documents_its_arguments_and_gives_an_example(name):
    function = getattr(nbt, name)
    arguments = set(inspect.signature(function).parameters) - {"progress"}
    assert ">>> " in function.__doc__
    assert arguments <= set(re.findall(r"\w+", function.__doc__))


@pytest.fixture
def _tiny_models_under_real_names(tiny_model):
    """A folder in the working directory outranks the Hub's model of that name."""
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen2.5-7B-Instruct"):
        shutil.copytree(tiny_model(max_position_embeddings=4096), name)


@pytest.mark.usefixtures("_tiny_models_under_real_names")
@pytest.mark.parametrize("name", [name for name in nbt.__all__ if ">>> " in getattr(nbt, name).__doc__])
def test_the_example_of_a_docstring_runs(name):
    examples = doctest.DocTestParser().get_examples(getattr(nbt, name).__doc__)
    code = compile("".join(example.source for example in examples), name, "exec")
    if name in NOT_RUN:
        assert name in code.co_names
        return
    Path("tickets.csv").write_text("text,category\n" + "".join(f"Ticket {n},{'ab'[n % 2]}\n" for n in range(10)))
    data, held_out = pipeline.colours().split(test_size=2)
    settings = nbt.Recipe("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu", verify=False)
    given = {"nbt": nbt, "recipe": settings, "data": data, "held_out": held_out}
    given["dataset"] = datasets.Dataset.from_list(tiny.colour_rows())
    if {"model", "run", "evaluation", "list_runs"} & set(code.co_names):
        given["model"] = nbt.load(settings, progress=None)
        if name != "quantize":  # That comes before training.
            given["run"] = nbt.train(given["model"], data, progress=None)
    if "evaluation" in code.co_names:
        given["evaluation"] = nbt.evaluate(given["model"], held_out, forgetting=False, progress=None)
    exec(code, given)


@pytest.mark.usefixtures("_tiny_models_under_real_names")
def test_the_tutorial_runs():
    shortened = "".join(code_blocks("tutorial.md")).replace('epochs="auto")', 'epochs="auto", max_steps=2)')
    names = {}
    exec(shortened.replace('("tickets_test"))', '("tickets_test"))[:2]'), names)
    assert names["run"].status == "finished"
    assert Path("tickets-model", "config.json").exists()


def test_a_fourth_method_is_the_one_file_that_the_architecture_page_shows(tiny_model, tmp_path, monkeypatch):
    (source,) = [block for block in code_blocks("architecture.md") if "METHOD =" in block]
    (tmp_path / "dft.py").write_text(source)
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path)])
    monkeypatch.setattr(recipe, "METHODS", (*recipe.METHODS, "dft"))

    _, sft = pipeline.trained(tiny_model(), max_steps=2)
    _, run = pipeline.trained(tiny_model(), max_steps=2, method="dft")
    assert run.directory != sft.directory
    assert 0 < run.losses[0] < sft.losses[0] / 10  # A random model gives each token a small probability.
    model = nbt.load_run(run, progress=None)
    assert model.plan.method == "dft"
    assert nbt.evaluate(model, pipeline.colours(2), forgetting=False, progress=None).loss > 0
    assert nbt.export(run, "merged", progress=None).is_dir()
