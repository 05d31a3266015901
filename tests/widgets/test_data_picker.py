import datetime
from pathlib import Path
from types import SimpleNamespace

from nbtoolkit.data import load_data
from nbtoolkit.widgets.data_picker import DataPicker
from nbtoolkit.widgets.uploader import _uploaded_files
from tests.data.forms import write
from tests.tiny import chat


def upload(picker, name, content):
    if hasattr(picker.upload, "_counter"):  # ipywidgets 7
        picker.upload.metadata, picker.upload.data = [{"name": name}], [content]
        picker.upload._counter += 1
        return
    file = {"name": name, "type": "", "size": len(content), "content": memoryview(content)}
    picker.upload.value = ({**file, "last_modified": datetime.datetime.now(datetime.UTC)},)


def test_the_picker_maps_unclear_columns_with_its_dropdowns():
    picker = DataPicker()
    assert picker.value is None and not picker.problem.value
    picker.path.value = write("d.csv", "id,<b>en</b>,fr\n1,cat,chat\n")
    assert picker.value is None and "&lt;b&gt;en" in picker.problem.value
    assert "✕" not in picker.problem.value and ">chat<" in picker.rows.value and "<b>" not in picker.rows.value
    picker.prompt.value, picker.response.value = "<b>en</b>", "fr"
    assert list(picker.value) == [chat("cat", "chat")] and not picker.problem.value
    picker.system.value = "Translate."
    assert picker.value.system == "Translate." and "Translate." in repr(picker)


def test_another_file_drops_the_columns_that_it_lacks():
    picker = DataPicker(write("a.csv", "en,fr\ncat,chat\n"), prompt="Say {en}", response="fr")
    assert list(picker.value) == [chat("Say cat", "chat")]
    picker.path.value = write("b.csv", "en,fr\ndog,chien\n")
    assert list(picker.value) == [chat("Say dog", "chien")]
    picker.path.value = write("c.csv", "question,answer\na,b\n")
    assert list(picker.value) == [chat("a", "b")] and picker.prompt.value is None
    picker.path.value = "absent.csv"
    assert picker.value is None and "no file or folder" in picker.problem.value


def test_broken_lines_can_be_skipped_or_mended_and_read_again():
    picker = DataPicker(write("d.csv", "question,answer\na,b\nc,d,e\n"))
    assert picker.value is None and "line 3" in picker.problem.value
    picker.skip.value = True
    assert len(picker.value) == 1 and "line 3" in picker.rows.value
    write("d.csv", "question,answer\na,b\nc,d\n")
    picker.reload.click()
    assert len(picker.value) == 2


def test_uploads_stay_in_their_folder_and_never_replace_each_other():
    picker = DataPicker()
    upload(picker, "../d.csv", b"question,answer\na,b\n")
    upload(picker, "d.csv", b"question,answer\nc,d\n")
    assert list(picker.value) == [chat("c", "d")]
    assert [path.parts[0] for path in Path().rglob("d.csv")] == ["uploads"] * 2


def test_the_upload_form_of_ipywidgets_7():
    assert _uploaded_files({"d.csv": {"metadata": {"name": "d.csv"}, "content": b"x"}}) == [("d.csv", b"x")]


def test_one_column_as_prompt_and_answer_is_refused_by_the_picker_and_warned_of_in_code():
    picker = DataPicker(write("d.csv", "en,fr\ncat,chat\n"), prompt="en", response="EN")
    assert picker.value is None and "the same column" in picker.error
    picker.response.value = "fr"
    assert len(picker.value) == 1 and not picker.error
    assert "both the prompt and the answer" in repr(load_data("d.csv", prompt="en", response="en"))
    picker.system.value = "fr"
    assert "both the system prompt and the answer" in picker.rows.value


def test_the_pickers_notes_name_its_controls_and_leave_the_rows_as_they_are():
    picker = DataPicker(write("d.csv", "question,answer,weight\npass on_error=x max_length,b,1\n"))
    assert "Name a field in &quot;Ignore&quot;" in picker.rows.value and "ignore=" in repr(picker.value)
    assert "ignore=" not in picker.rows.value and "pass on_error=x max_length" in picker.rows.value


def test_an_announced_upload_that_does_not_come_has_a_message_and_a_fresh_button():
    picker = DataPicker()
    first, line = picker.upload, picker._uploader.line
    line.files = [{"name": "<b>.csv", "size": 2**24}]
    assert "&lt;b&gt;.csv is too large" in line.value and picker.upload is not first
    upload(SimpleNamespace(upload=first), "d.csv", b"question,answer\na,b\n")  # This server takes it after all.
    assert len(picker.value) == 1 and "Uploaded d.csv" in line.value


def test_a_system_prompt_has_several_lines_and_a_last_enter_is_no_part_of_it():
    path = write("d.csv", "prompt,response,tone\ncat,chat,Be kind.\n")
    picker = DataPicker(path)
    for typed, meant in {"Translate.\nBe brief.\n": "Translate.\nBe brief.", "tone\n": "Be kind."}.items():
        picker.system.value = typed
        assert picker.system.rows > 1 and picker.value[0]["messages"][0]["content"] == meant
    assert DataPicker(path, system="As given.\n").arguments["system"] == "As given.\n"
