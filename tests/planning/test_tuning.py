import pytest

import nbtoolkit as nbt
from tests import tiny
from tests.pipeline import colours, numbered
from tests.planning.shapes import mistral_7b

AUTO = {"learning_rate": "auto", "epochs": "auto"}


@pytest.fixture(scope="module")
def plan(tiny_model):
    def planned(data=None, *, width=512, machine="colab-t4", **fields):
        folder = tiny_model(hidden_size=width, num_hidden_layers=1)
        return nbt.plan(nbt.Recipe(folder, **fields), data, machine=machine, progress=None)

    return planned


def weakness(plan):
    return " ".join(warning for warning in plan.warnings if "teach too little" in warning)


def test_auto_gives_numbers_with_reasons_on_any_machine(plan):
    here, there = (plan(colours(160), machine=machine, **AUTO) for machine in ("colab-t4", "macbook"))
    assert (here.learning_rate, here.epochs) == (there.learning_rate, there.epochs)
    assert 2e-4 < here.learning_rate < 1e-2 and here.steps == 20 * here.epochs
    assert "512 wide" in here.reasons["learning_rate"] and "an epoch is 20 steps" in here.reasons["epochs"]
    assert all(here.reasons[name][:30] in repr(here) for name in AUTO)


def test_numbers_and_the_defaults_are_obeyed(plan):
    default, half = plan(colours(160)), plan(colours(160), learning_rate="auto", epochs=0.5)
    assert (default.learning_rate, default.epochs, half.steps) == (2e-4, 1, 10)
    assert plan(colours(160), max_steps=7, **AUTO).steps == 7


def test_the_rate_falls_with_the_root_of_the_width_and_of_alpha(plan, tmp_path):
    usual = plan(**AUTO).learning_rate
    wide = nbt.plan(nbt.Recipe(mistral_7b(tmp_path), **AUTO), machine="colab-t4").learning_rate
    assert usual / wide == pytest.approx((4096 / 512) ** 0.5, rel=0.1)
    assert usual / plan(lora_alpha=128, **AUTO).learning_rate == pytest.approx(2, rel=0.1)
    assert plan(lora_rank=64, **AUTO).learning_rate == usual


def test_more_rows_and_longer_answers_take_fewer_epochs(plan):
    few, some, many = (plan(colours(rows), **AUTO).epochs for rows in (40, 160, 2000))
    essays = nbt.load_data([tiny.chat(f"Why {n}?", "Because grass is green. " * 20) for n in range(160)], progress=None)
    assert few > some > many == 3 and plan(essays, **AUTO).epochs < some
    assert plan(colours(2000), batch_size=1, **AUTO).epochs == 1


def test_many_labels_take_more_epochs_but_never_over_twice_as_many(plan):
    assert [plan(numbered(400, labels), **AUTO).epochs for labels in (20, 21)] == [3, 5]
    assert "21 labels" in plan(numbered(400, 21), **AUTO).reasons["epochs"]
    for rows in (760, 1500, 3000):  # With one row in a step, these are the steps of an epoch.
        few, many = (plan(numbered(rows, labels), batch_size=1, **AUTO).epochs for labels in (20, 21))
        assert few <= many <= 2 * few
    assert (few, many) == (1, 1)


def test_an_automatic_rate_warms_up_on_labels_in_a_long_run(plan):
    rows = colours(400)
    warm = plan(rows, **AUTO)
    assert warm.warmup == 0.1 and "first 10%" in warm.reasons["warmup"]
    assert [plan(rows, warmup=given, **AUTO).warmup for given in (0, 7)] == [0, 7]
    assert [plan(rows, max_steps=steps, **AUTO).warmup for steps in (99, 100)] == [0, 0.1]
    essays = nbt.load_data([tiny.chat(f"Why {n}?", "Because grass is green. " * 5) for n in range(9)], progress=None)
    for cold in (plan(rows, epochs="auto"), plan(essays, max_steps=100, **AUTO), plan(max_steps=100, **AUTO)):
        assert cold.warmup == 0


def test_a_weak_plan_says_what_to_set(plan):
    rows = colours(160)
    assert all(f'{name} to "auto"' in weakness(plan(rows)) for name in AUTO)
    assert not weakness(plan(rows, **AUTO))
    cut_short = weakness(plan(rows, max_steps=2, **AUTO))
    assert "Clear max_steps" in cut_short and "auto" not in cut_short
    assert "very likely" in weakness(plan(rows, learning_rate=1e-6)) and "may teach" in weakness(plan(rows, epochs=5))
