"""Rows with images in `evaluate`, before a teacher, and in the widgets. Only their pictures tell these rows apart."""

import base64
import io
import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

import nbtoolkit as nbt
from nbtoolkit.evaluation.scores import Evaluation
from nbtoolkit.model.generation import ModelResponder
from nbtoolkit.widgets import comparison, run_list
from tests import pictures
from tests.endpoints import needs_openai, serving
from tests.pipeline import loaded, trained
from tests.widgets.test_data_picker import upload
from tests.widgets.test_workbench import click, step

QUICK = {"forgetting": False, "progress": None}
COLOURS = list(pictures.COLOURS)


def colour_of(url):
    pixel = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).resize((1, 1)).getpixel((0, 0))
    return COLOURS[pixel.index(max(pixel))]


def shown_colours(html):
    return [colour_of(url) for url in re.findall(r'src="([^"]+)" alt="Thumbnail"', html)]


def sent_colour(asked):
    (url,) = [part["image_url"]["url"] for part in asked.prompt if part["type"] == "image_url"]
    return colour_of(url)


def write_table(name, count, *, column="snap", start=100):
    lines = [f"{column},question,answer"]
    for number in range(start, start + count):
        colour = COLOURS[(number - start) % 3]
        lines.append(f"{pictures.picture(f'new/{number}.png', colour)},What colour?,{colour}")
    Path(name).write_text("\n".join(lines))
    return name


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return pictures.build_model(tmp_path_factory.mktemp("seer"))


@pytest.fixture(scope="module")
def learned(seer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    rows = pictures.colour_rows(folder, 12)
    options = {"output_dir": folder / "runs", "verify": False, "max_steps": 40, "batch_size": 6}
    return *trained(seer, data=nbt.load_data(rows), **options), rows


@pytest.fixture
def new():
    return nbt.load_data(write_table("new.csv", 9), image="snap")


def test_rows_of_one_text_are_told_apart_also_by_the_baselines_and_after_load_run(learned, new, monkeypatch):
    model, run, rows = learned
    asked = []
    answer = ModelResponder.answer
    monkeypatch.setattr(ModelResponder, "answer", lambda self, *args: asked.append(args[0]) or answer(self, *args))
    data = nbt.load_data([*new, *rows[:2]])
    result = nbt.evaluate(model, data, **QUICK)
    assert result.answers == result.expected and result.trained_rows == 2
    assert [row.label for row in result.classified] == list(result.expected)
    assert result.baselines.keys() == {"majority", "prompted"}
    few_shot = max((one.messages for batch in asked for one in batch), key=len)
    assert [len(message["images"]) for message in few_shot if message["role"] == "user"] == [1] * 4

    reopened = nbt.evaluate(nbt.load_run(run.directory, progress=None), data, **QUICK)
    assert (reopened.answers, reopened.trained_rows) == (result.answers, 2)
    assert reopened.loss == pytest.approx(result.loss, abs=1e-5) and run.evaluation.images == result.images
    rewarded = nbt.evaluate(
        model, data, rewards=lambda completions, **_: [len(completions)] * len(completions), **QUICK
    )
    assert rewarded.answers == result.answers and rewarded.scores["reward"] == len(data)
    saved = json.loads(result.save("rows.jsonl").read_text().splitlines()[1])
    assert (saved["image"], saved["prompt"]) == (str(Path("new/101.png").absolute()), "<image>What colour?")


def test_thumbnails_are_of_the_shown_rows_and_never_of_another_picture(learned, new, monkeypatch):
    model, run, _ = learned
    result = nbt.evaluate(model, new, **QUICK)
    assert shown_colours(new._repr_html_()) == COLOURS and "<image>What colour?" in repr(new)
    assert shown_colours(result._repr_html_()) == (COLOURS * 2)[:5]
    assert shown_colours(nbt.Comparison(result).static_html()) == (COLOURS * 2)[:5]
    preview = nbt.DataPreview(new, model)
    preview.index = 1
    assert shown_colours(preview.row.value) == ["green"]
    assert "[4 image tokens]" in preview.row.value and "&lt;image&gt;" not in preview.row.value

    pictures.picture("new/100.png", "blue")
    Path("new/101.png").unlink()
    monkeypatch.setattr(comparison, "_MOST_ROWS_WITH_THUMBNAILS", 4)
    report = nbt.save_report(run.evaluation, "report.html").read_text()
    assert shown_colours(report) == ["blue", "red"] and report.count(".png is gone or has changed") == 2
    assert "108.png" in report and str(Path.cwd()) not in report
    with pytest.raises(nbt.ToolkitError, match=r"100\.png has changed"):
        nbt.evaluate(model, new, **QUICK)
    other = nbt.evaluate(model, nbt.load_data(write_table("other.csv", 9, start=200), image="snap"), **QUICK)
    assert run_list._scored_rows(other) != run_list._scored_rows(result)


@needs_openai
def test_an_endpoint_sees_the_images_a_judge_does_not_and_a_blind_model_is_refused(learned, new, tiny_model):
    model = learned[0]
    with serving(sent_colour) as other, serving(lambda asked: {"reason": "", "grade": "right"}) as judge:
        result = nbt.evaluate(model, new, against=other.endpoint(), judge=judge.endpoint(), **QUICK)
    assert result.before.answers == result.expected
    assert other.requests[0].prompt[1] == {"type": "text", "text": "What colour?"}
    assert all("images are not shown" in asked.prompt for asked in judge.requests)
    with pytest.raises(nbt.ToolkitError, match="takes no images"):
        nbt.evaluate(model, new, against=loaded(tiny_model()), **QUICK)


@needs_openai
def test_a_teacher_labels_each_picture_once_wherever_it_lies(new):
    with serving(lambda asked: {"label": sent_colour(asked)}) as server:

        def labelled(source):
            return nbt.synthesize(source, server.endpoint(), labels=COLOURS, prompt="question", image="snap")

        assert list(labelled("new.csv")) == list(new)
        shutil.copytree("new", "moved/new")
        pictures.picture("moved/new/100.png", "blue")
        moved = labelled(shutil.copy("new.csv", "moved"))
        assert len(server.requests) == 10 and moved[0]["messages"][1]["content"] == "blue"
        assert len({source.group for source in moved.provenance}) == 9
        with pytest.raises(nbt.ToolkitError, match="cannot make new images"):
            nbt.synthesize(new, server.endpoint())


def test_a_stored_evaluation_of_format_4_opens():
    stored = json.loads(Path(__file__).with_name("evaluation_format_4.json").read_bytes())
    result = Evaluation.from_record(stored["evaluation"])
    assert result.images[1][0].size == (32, 32) and result.images[1][0].path.endswith("101.png")
    assert "101.png is gone" in nbt.Comparison(result).static_html()

    # An image that came as bytes lay in a temporary folder of the process that stored this.
    embedded = nbt.load_data([{"image": Image.open(pictures.picture("sky.png", "blue")), "answer": "blue"}]).images[0]
    stored["evaluation"]["images"][0] = [embedded._replace(path=f"/nbtoolkit-images-1/{Path(embedded.path).name}")]
    assert shown_colours(Evaluation.from_record(stored["evaluation"])._repr_html_()) == ["blue"]


def test_the_chat_keeps_an_upload_for_later_turns(learned, tiny_model):
    chat = nbt.Chat(learned[0])
    chat._limit.value = 8
    chat.upload = chat._uploader.button
    upload(chat, "notes.png", b"no picture")
    assert "Cannot use this image" in chat.error
    upload(chat, "sky.png", Path(pictures.picture("sky.png", "blue")).read_bytes())
    assert shown_colours(chat.static_html()) == ["blue"] and not chat.error
    assert chat.send("What colour?") == chat.send("What colour?") == "blue"
    assert chat.send("What colour?", images=Image.open(pictures.picture("grass.png", "green"))) == "green"
    assert shown_colours(chat.static_html()) == ["blue", "blue", "green"]
    assert nbt.generate(learned[0], chat.messages[:1]) == "blue"
    chat.clear()
    chat.history.value = True
    chat.send("", images=["sky.png", "grass.png"])
    chat.send("And now?")
    assert [len(message.get("images", ())) for message in chat.messages] == [2, 0, 0, 0]

    blind = nbt.Chat(loaded(tiny_model()))
    assert not hasattr(blind, "_uploader")
    with pytest.raises(nbt.ToolkitError, match="takes no images"):
        blind.send("What colour?", images="sky.png")


def test_the_workbench_goes_from_an_image_column_to_a_labelled_file(seer):
    bench = nbt.Workbench(model=seer, max_steps=2, verify=False)
    upload(bench.picker, "table.csv", Path(write_table("table.csv", 12)).read_bytes())
    bench.picker.image.value = "snap"
    assert "An upload brings the table alone" in bench.picker.static_html() and bench.picker.value is None
    bench.picker.path.value = "table.csv"
    bench._held_out.kind.value = "30%"
    assert shown_colours(bench.picker.static_html()) == COLOURS and "upload" not in bench.picker.static_html()
    click(bench, "Train")
    bench.close()

    bench = nbt.Workbench(model=seer, max_steps=2, verify=False)
    assert "nbt.load_data('table.csv', image='snap')" in bench.code
    bench.picker.image.value = None
    click(bench, "Evaluate")
    assert len(bench.evaluation.images) == 4 and not bench.evaluation.trained_rows
    label = step(bench, "Label a file")
    label.source.value = write_table("more.csv", 3, column="shot", start=200)
    label.image.value = "shot"
    click(bench, "Label the file")
    label.thread.join()
    assert "Labelled 3 rows" in repr(label) and "new/202.png" in Path("exports/more-labelled.csv").read_text()
    bench.close()
