"""Rows with images: every form that they come in, what is refused, and how their pictures tell them apart."""

import base64
import json
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image, ImageOps, ImageSequence

import nbtoolkit as nbt
from nbtoolkit.adapters.trained_adapter import TrainedAdapter
from nbtoolkit.cli import main
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.data import images, load_data
from nbtoolkit.data.images import IMAGE_MARK as MARK
from nbtoolkit.data.images import ImageFile, images_in
from nbtoolkit.data.messages import parse_conversation
from nbtoolkit.data.prompt_template import PromptTemplate
from nbtoolkit.data.readers import decoding
from nbtoolkit.data.rows import count_overlap, find_duplicates
from nbtoolkit.evaluation.trained_rows import TrainedRows
from nbtoolkit.exporters.pictures import image_part
from nbtoolkit.runs import training_rows

A = {"role": "assistant", "content": "A"}


def draw(path, shade=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (6, 4), (shade, 0, 0)).save(path)
    return str(path)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
    return path


def seen(data):
    """Each row's first question, the shades of its pictures, and its answer."""
    shades = ([image.open().getpixel((0, 0))[0] for image in images_in(row["messages"])] for row in data)
    rows = [row["messages"] for row in data]
    return [(row[0]["content"], shade, row[-1]["content"]) for row, shade in zip(rows, shades, strict=True)]


@pytest.fixture(autouse=True)
def pictures():
    for shade in range(8):
        draw(f"set/pics/{shade}.png", shade)


def with_parts(*parts):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "Q"}]}, A]}


def test_every_form_of_record_gives_the_same_row():
    path = "pics/1.png"
    text = base64.b64encode(Path("set", path).read_bytes()).decode()
    url = f"data:image/png;base64,{text}"
    records = [
        *(with_parts({"type": "image", key: path}) for key in ("image", "path", "url")),
        with_parts({"type": "image_url", "image_url": {"url": url, "detail": "low"}}),
        with_parts({"image": path}),
        {"images": [path], "texts": [{"user": "Q", "assistant": "A"}]},
        with_parts({"type": "input_image", "image_url": url}),
        with_parts({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": text}}),
        with_parts({"inlineData": {"mimeType": "image/png", "data": text}}),
        with_parts({"image": {"format": "png", "source": {"bytes": text}}}),
        with_parts({"type": "image", "text": None, "index": 0}) | {"images": [path]},
        {"messages": [{"role": "user", "content": "Q", "images": [text]}, A]},
        {"messages": [{"role": "user", "content": "<image>Q"}, A], "images": [path]},
        {"conversations": [{"from": "human", "value": "<image>\nQ"}, {"from": "gpt", "value": "A"}], "image": path},
        {"instruction": "<image>Q", "input": "", "output": "A", "images": [path]},
        {"question": f"Q{MARK}", "answer": "A", "image_path": "pics\\1.png"},
        {"question": "Q", "answer": "A", "photo": url},
        {"question": "Q", "answer": "A", "image": path, "image_url": "https://example.com/1.png"},
    ]
    for record in records:
        data = load_data(write("set/rows.jsonl", json.dumps(record)))
        assert seen(data) == [(f"{MARK}Q", [1], "A")], record
        assert parse_conversation(data[0]["messages"]) == data[0]["messages"]


def test_a_table_may_have_several_images_in_a_row_or_none():
    table = "image_1,image_2,question,answer\npics/1.png,pics/2.png,Q,A\n,,R,B\n"
    table += ",\"['pics/3.png', 'pics/4.png']\",<image>S<image>,C\n"
    assert seen(load_data(write("set/t.csv", table))) == [
        (f"{MARK}{MARK}Q", [1, 2], "A"),
        ("R", [], "B"),
        (f"{MARK}S{MARK}", [3, 4], "C"),
    ]
    path = write("set/u.csv", "front,back,same\npics/1.png,pics/2.png,no\n")
    data = load_data(path, image=["front", "back"], prompt="Is {back} like {front}?", response="same")
    assert seen(data) == [(f"Is {MARK} like {MARK}?", [2, 1], "no")]


@pytest.mark.parametrize("header", ["image,label", "file_name,text", "bild,caption", "photo,total"])
def test_images_need_no_column_of_prompts(header):
    path = write("set/t.csv", f"{header}\npics/1.png,A\n")
    assert seen(load_data(path)) == [(MARK, [1], "A")]
    data = load_data(path, prompt="Read this.")
    assert seen(data) == [(f"{MARK}Read this.", [1], "A")]
    template = data.origin.prompt_template
    assert PromptTemplate.from_json(template.to_json()) == template
    assert load_data(path).prompted_with(None, template) == data
    with pytest.raises(ToolkitError, match="there is no column 'qestion'"):
        load_data(path, prompt="qestion")


def test_a_template_of_training_goes_behind_the_images():
    path = write("set/t.csv", "image,question,answer\npics/1.png,Q,A\n,R,B\n")
    worded = load_data(path, prompt="Say: {question}")
    assert load_data(path).prompted_with(None, worded.origin.prompt_template) == worded
    texts = load_data([{"question": "S", "answer": "C"}], prompt="Say: {question}")
    assert nbt.mix([texts, worded]).origin.prompt_template == replace(worded.origin.prompt_template, images_vary=True)


def test_columns_of_text_that_are_named_like_images_stay_text():
    assert seen(load_data([{"about": "A proxy", "image": "nginx"}], prompt="about")) == [("A proxy", [], "nginx")]
    assert seen(load_data([{"question": "<image>?", "answer": "A", "photo": "gone.png"}])) == [("<image>?", [], "A")]
    assert not load_data([{"question": "Q", "answer": "A", "icon": "data:image/svg+xml,<svg/>"}]).images
    parts = with_parts({"type": "image", "image": "set/pics/1.png"})["messages"]
    assert len(load_data([{"messages": [*parts, {"role": "user", "content": "Is <image> a tag?"}, A]}]).images) == 1
    data = load_data([{"question": "Q", "answer": "A", "page": "set/pics/1.png"}])
    assert not data.images and 'image="page" includes them' in data.origin.notes[0]


@pytest.mark.parametrize(("column", "answer"), [("path", "label"), ("receipt", "total"), ("input", "output")])
def test_names_of_files_are_not_a_prompt_unless_the_user_says_so(column, answer):
    path = write("set/t.csv", f"{column},{answer}\npics/1.png,A\n")
    assert seen(load_data(path)) == seen(load_data(path, response=answer)) == [(MARK, [1], "A")]
    for data in (load_data(path, prompt=column), load_data(shutil.copy(path, "moved.csv"), response=answer)):
        assert seen(data) == [("pics/1.png", [], "A")] and f'image="{column}" includes' in data.origin.notes[0]
    assert not load_data([{"input": text, "output": "A"} for text in ("set/pics/1.png", "Q", "R")]).images


@pytest.mark.parametrize(
    ("folders", "labels"),
    [
        ("seg_train/seg_train/a seg_train/seg_train/b seg_test/seg_test/a seg_pred/seg_pred", "a b"),
        ("training_set/a training_set/b test_set/a", "a b"),
        ("a/train b/train a/val b/val", "a b"),
        ("a/2020 b/2020", "a b"),
        ("a b bullet_train c test_tube", "a b bullet_train c test_tube"),
    ],
)
def test_labels_and_splits_are_told_apart_at_any_depth(folders, labels):
    for folder in folders.split():
        draw(f"f/{folder}/x.png")
    assert [answer for *_, answer in seen(load_data("f"))] == labels.split()


def test_the_user_chooses_among_levels_of_folders():
    draw("f/a/2020/x.png")
    draw("f/b/2021/x.png")
    with pytest.raises(ToolkitError, match=r"'folder_1'.*'folder_2'"):
        load_data("f")
    assert seen(load_data("f", response="folder_1")) == [(MARK, [0], "a"), (MARK, [0], "b")]


def test_a_folder_for_each_label_is_read_without_its_test_split():
    for folder, shade in (("train/car", 1), ("train/train", 2), ("test/car", 3)):
        draw(f"vehicles/{folder}/x.png", shade)
    data = load_data("vehicles")
    assert seen(data) == [(MARK, [1], "car"), (MARK, [2], "train")] == seen(load_data("vehicles/train"))
    assert "'test'" in data.origin.notes[0]


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("in_each_split", [False, True])
def test_an_imagefolder_is_read_by_its_metadata(ending, in_each_split):
    names = [draw(f"{split}/x.png", shade) for shade, split in enumerate(["f/train", "f/test"])]
    for folder in ["f/train/", "f/test/"] if in_each_split else ["f/"]:
        files = [name.removeprefix(folder) for name in names if name.startswith(folder)]
        frame = pd.DataFrame({"file_name": files, "question": "Q", "answer": "A"})
        writers = {"csv": frame.to_csv, "parquet": frame.to_parquet}
        if ending in writers:
            writers[ending](f"{folder}metadata.{ending}", index=False)
        else:
            frame.to_json(f"{folder}metadata.jsonl", orient="records", lines=True)
    assert seen(load_data("f")) == [(f"{MARK}Q", [0], "A")]


def test_an_image_that_metadata_names_must_be_there():
    write("set/metadata.csv", "file_name,question,answer\ngone.png,Q,A\n")
    with pytest.raises(ToolkitError, match=r"line 2: the image 'gone\.png' is not at"):
        load_data("set")


def test_tables_in_memory_and_parquet_hold_the_images_themselves(monkeypatch):
    paths = ["set/pics/1.png", "set/pics/2.png"]
    cells = [{"bytes": Path(path).read_bytes(), "path": None} for path in paths]
    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=["a", "b"])})
    dataset = datasets.Dataset.from_dict({"img": cells, "label": [0, 1]}, features)
    dataset.to_parquet("d.parquet")
    monkeypatch.setattr(datasets.Image, "decode_example", None)
    opened = [{"img": Image.open(path), "label": label} for path, label in zip(paths, "ab", strict=True)]
    table = pa.table({"img": cells, "label": ["a", "b"]})
    expected = load_data([{"image": Path(path), "label": label} for path, label in zip(paths, "ab", strict=True)])
    assert seen(expected) == [(MARK, [1], "a"), (MARK, [2], "b")]
    for source in (dataset, dataset.to_iterable_dataset(), "d.parquet", opened, pd.DataFrame(opened), table):
        assert load_data(source) == expected
    linked = datasets.Dataset.from_dict({"img": ["https://example.invalid/a.png"], "label": [0]})
    with pytest.raises(ToolkitError, match=r"row 0: the image .* is a URL"):
        load_data(linked.cast_column("img", datasets.Image()))


def test_images_do_not_count_towards_the_size_of_a_record(monkeypatch):
    url = "data:image/png;base64," + base64.b64encode(Path("set/pics/1.png").read_bytes() + bytes(900)).decode()
    records = [with_parts({"type": "image_url", "image_url": {"url": url}})] * 2 + [{"text": "a" * 900}]
    monkeypatch.setattr(decoding, "MAX_RECORD_CHARACTERS", 500)
    data = load_data(write("d.jsonl", "\n".join(map(json.dumps, records))), on_error="skip")
    assert len(data) == 2 and "line 3: the record is over the limit" in data.skipped[0]


def test_a_broken_image_is_a_broken_record():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8))
    for ending in ("jpg", "png", "webp"):
        noise.save(cut := Path(f"set/cut.{ending}"))
        cut.write_bytes(cut.read_bytes()[:-400])
    Image.new("RGB", (2, 2)).save(huge := Path("set/huge.bmp"))
    huge.write_bytes(huge.read_bytes()[:18] + struct.pack("<ii", 9000, 9000) + huge.read_bytes()[26:])
    write("set/text.png", "words")
    noise.save("set/pages.tif", save_all=True, append_images=[noise])
    causes = {
        "gone.png,Q": "is not at",
        "pages.tif,Q": "has several pages",
        **{f"cut.{ending},Q": "cannot be read" for ending in ("jpg", "png", "webp")},
        "huge.bmp,Q": "more than 80,000,000 pixels",
        "text.png,Q": "none of the formats",
        "https://example.invalid/a.png,Q": "is not fetched",
        "pics/1.png,<image><image>": "mark 2 places for an image, but come with 1",
        ",<image>": "mark 1 place for an image, but come with 0",
    }
    path = write(
        "set/t.csv", "image,question,answer\n" + "".join(f"{cells},A\n" for cells in [*causes, "pics/1.png,Q"])
    )
    data = load_data(path, on_error="skip")
    assert len(data) == 1
    for line, (skipped, cause) in enumerate(zip(data.skipped, causes.values(), strict=True), 2):
        assert f"line {line}: " in skipped and cause in skipped
    with pytest.raises(ToolkitError, match=r"t.csv, line 2: the image 'gone.png'"):
        load_data(path)
    assert not load_data(path, image="image", ignore="images").images


@pytest.mark.parametrize("ending", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_a_photo_is_turned_upright(ending, orientation):
    upright = Image.new("RGB", (32, 64), "white")
    upright.paste("black", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = orientation
    upright.rotate({3: 180, 6: 90, 8: 270}[orientation], expand=True).save(path := f"photo.{ending}", exif=exif)
    decoded = Image.open(path)
    decoded.load()
    for image in map(ImageFile.of, (path, Image.open(path), decoded)):
        assert image.size == image.open().size == (32, 64)
        assert np.abs(np.asarray(image.open(), float) - np.asarray(upright)).mean() < 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_mistyped_tag_does_not_keep_a_photo_from_being_turned(orientation):
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 255, (8, 16, 3), np.uint8))
    tags = [struct.pack("<HHII", 274, 3, 1, orientation), struct.pack("<HHI4s", 282, 2, 3, b"72")]
    for count in (1, 2):
        directory = struct.pack("<IH", 8, count) + b"".join(tags[:count]) + bytes(4)
        photo.save(f"{count}.jpg", exif=b"Exif\0\0II*\0" + directory)
    expected = ImageOps.exif_transpose(Image.open("1.jpg"))
    for image in map(ImageFile.of, ("2.jpg", Image.open("2.jpg").copy(), image_part("2.jpg"))):
        assert image.size == expected.size and ImageOps.exif_transpose(image.open()).tobytes() == expected.tobytes()
    photo.save("damaged.png", exif=b"Exif\0\0nonsense")
    assert ImageFile.of("damaged.png").open().size == photo.size


@pytest.mark.parametrize(
    ("mode", "colour", "ending", "expected"),
    [
        ("RGBA", (9, 9, 9, 0), "png", (255, 255, 255)),
        ("LA", (0, 128), "png", (127, 127, 127)),
        ("CMYK", (255, 0, 0, 0), "jpg", (0, 255, 255)),
        ("I;16", 0x8000, "png", (128, 128, 128)),
        ("I;16B", 0x4000, "tiff", (64, 64, 64)),
        ("F", 0.5, "tiff", (128, 128, 128)),
    ],
)
def test_any_mode_is_opened_as_a_viewer_shows_it(mode, colour, ending, expected):
    array = np.full((8, 8), colour, ">u2") if mode == "I;16B" else None
    (Image.new(mode, (8, 8), colour) if array is None else Image.fromarray(array)).save(path := f"a.{ending}")
    assert ImageFile.of(path).open().getpixel((4, 4)) == pytest.approx(expected, abs=2)


def test_a_file_is_decoded_once_until_it_is_replaced(monkeypatch):
    first = ImageFile.of("set/pics/1.png")
    with monkeypatch.context() as patch:
        patch.setattr(images, "_decode", None)
        assert ImageFile.of("set/pics/1.png") == first
    draw("set/pics/1.png", 99)
    assert ImageFile.of("set/pics/1.png").digest != first.digest
    with pytest.raises(ToolkitError, match="has changed or gone"):
        first.open()


def rows_with(*cells, folder="set"):
    lines = "".join(f"pics/{name}.png,{question},{answer}\n" for name, question, answer in cells)
    return load_data(write(f"{folder}/t.csv", "image,question,answer\n" + lines))


def test_rows_with_one_text_differ_by_their_pictures_and_not_by_their_paths():
    shutil.copy("set/pics/0.png", "set/pics/copy.png")
    question = "Which of the two animals is shown in this picture?"
    cells = [(shade, question, "ab"[shade % 2]) for shade in range(6)]
    train = rows_with(
        *cells, ("copy", question, "a"), (1, question, "a"), (2, question.replace("animals", "animls"), "a")
    )
    test = rows_with((7, question, "a"), ("copy", question, "a"), (3, "How many legs does it have?", "4"))
    assert find_duplicates(train).tolist() == [6] and count_overlap(train, test) == 1
    assert TrainedRows.of(train, TrainedAdapter()).seen_in(test, TrainedAdapter()) == {1}
    found = nbt.audit(train, test)
    assert (found.duplicates, found.conflicts, found.leaks, found.suspects) == ([[0, 6], [2, 8]], [[1, 7]], [1], [])
    assert "[copy.png]" in found._repr_html_()
    for seed in range(5):
        kept, held_out = nbt.mix([train, test]).split(test_size=3, seed=seed)
        assert len(held_out) >= 2 and not {image.digest for image in kept.images} & {
            image.digest for image in held_out.images
        }


@pytest.mark.parametrize("pairs", ["01 10 23 32 45 54", "01 02 34 35 67 76", "01 10 02 20 03 30"])
def test_rows_that_share_images_stay_on_one_side(pairs):
    data = load_data([{"images": [f"set/pics/{one}.png" for one in pair], "label": "A"} for pair in pairs.split()])
    for seed in range(6):
        assert data.split(test_size=2, seed=seed)[1] in (data[:2], data[2:4], data[4:])


def test_a_moved_folder_has_the_same_rows_and_a_replaced_picture_does_not():
    data = rows_with((1, "Q", "A"), (2, "Q", "A"))
    training_rows.write(Path(), data, TrainedRows.of(data, TrainedAdapter()))
    shutil.copytree("set", "moved")
    moved = load_data("moved/t.csv")
    assert moved == data and moved.digest == data.digest and hash(moved) == hash(data)
    assert training_rows._in_training_order(Path(), moved) == data == training_rows.read_again(Path())
    draw("set/pics/2.png", 99)
    replaced = load_data("set/t.csv")
    assert replaced != data and replaced.digest != data.digest and training_rows.read_again(Path()) is None


def test_saved_rows_load_back_from_another_place():
    content = Path("set/pics/2.png").read_bytes()
    data = load_data([{"image": image, "label": "A"} for image in ("set/pics/1.png", content)], prompt="Read this.")
    data.save("set/out/rows.jsonl")
    data.save("whole/rows.jsonl", copy_images=True)
    shutil.move("set", "moved")
    for path, copies in (("moved/out", 1), ("whole", 2)):
        again = load_data(f"{path}/rows.jsonl")
        assert again == data and again.origin.prompt_template == data.origin.prompt_template
        assert not any(image.is_temporary for image in again.images)
        assert len(list(Path(path, "rows_images").iterdir())) == copies
    with pytest.raises(ToolkitError, match="has changed or gone"):
        data.save("late.jsonl")


def test_the_command_takes_the_column(capsys):
    path = write("set/t.csv", "page,question,answer\npics/1.png,Q,A\n")
    assert not main(["data", path, "--image", "page"]) and "images from 'page'" in capsys.readouterr().out
    assert main(["data", path, "--image", "pgae"]) and "no column 'pgae' for --image" in capsys.readouterr().err


def test_the_pages_of_an_opened_file_are_images_of_their_own():
    first, second = (Image.new("RGB", (6, 4), (shade, 0, 0)) for shade in (1, 2))
    first.save("pages.tif", save_all=True, append_images=[second])
    pages = [ImageFile.of(page) for page in ImageSequence.Iterator(Image.open("pages.tif"))]
    assert [page.open().getpixel((0, 0))[0] for page in pages] == [1, 2]


def test_a_linked_folder_is_read_but_no_folder_twice():
    for shade, path in enumerate(["pets/cat/a.png", "pets/dog/a.png", "elsewhere/a.png"]):
        draw(path, shade)
    for name, target in {"bird": "../elsewhere", "again": "cat", "up": "..", "more": "../elsewhere"}.items():
        Path("pets", name).symlink_to(target)
    assert [(shades, label) for _, shades, label in seen(load_data("pets"))] == [
        ([2], "bird"),
        ([0], "cat"),
        ([1], "dog"),
    ]
