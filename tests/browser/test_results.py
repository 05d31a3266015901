"""An evaluation's layout in Chromium. It is plain HTML, so no kernel is needed."""

import dataclasses

from playwright.sync_api import sync_playwright

import nbtoolkit as nbt
from nbtoolkit.evaluation.scores import Breakdown
from nbtoolkit.evaluation.tasks import LABELS
from nbtoolkit.evaluation.thresholds import Classified
from tests.browser.lab import _QUIET, CHROMIUM, needs_chromium
from tests.widgets.test_comparison import evaluation

pytestmark = needs_chromium


def test_long_unbroken_text_and_many_labels_stay_on_the_page():
    labels = [f"{n}{'x' * 70}" for n in range(77)]
    shown = dataclasses.replace(
        evaluation(2),
        task=LABELS,
        prompts=("p" * 400,) * 2,
        answers=("a" * 400,) * 2,
        by_label=Breakdown("Label", {label: {"rows": 40} for label in labels}),
        confusions=((labels[0], "z" * 200, 3),),
        classified=(Classified(labels[0], 0.9, True), Classified(labels[1], 0.6, False)),
    )
    views = [shown._repr_html_(), nbt.Comparison(shown).static_html(), nbt.save_report(shown, "a.html").read_text()]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET).new_page()
        page.set_viewport_size({"width": 900, "height": 700})
        for view in views:
            page.set_content(
                f'<!doctype html><body style="font:13px sans-serif">{view}'.replace("<details", "<details open")
            )
            spare = page.locator("table").evaluate_all("all => all.map(t => t.parentNode.clientWidth - t.offsetWidth)")
            assert len(spare) >= 4 and min(spare) >= 0
        chart = page.get_by_alt_text("Accuracy against coverage").bounding_box()
        assert page.get_by_text("Confusion matrix").bounding_box()["x"] > chart["x"] + chart["width"]
