"""The errors and warnings of `load_data` keep the settings that they mention, however they are wrapped on the way."""

import pytest

from nbtoolkit import ToolkitError
from nbtoolkit.common.messages import message_of, worded
from nbtoolkit.data import load_data
from nbtoolkit.data.loading import load_for_any
from tests.data.forms import write

PAIR = {"prompt": "Why?", "answer": "Because."}
WITH_VIDEO = PAIR | {"videos": ["a.mp4"]}
CHATML = "<|im_start|>user\nWhy?<|im_end|><|im_start|>assistant\nBecause.<|im_end|>"


class Brackets:
    """A front end that offers every setting, and writes its name in angle brackets."""

    def offers(self, name):
        return True

    def spell(self, setting):
        return f"<{setting.name}>"


def error_of(source, **options):
    with pytest.raises(ToolkitError) as raised:
        load_data(source, **options)
    return worded(message_of(raised.value), Brackets())


@pytest.mark.parametrize(
    ("records", "options", "words"),
    [
        ([PAIR, 7], {}, "Correct it, or <on_error> to leave out"),
        ([WITH_VIDEO], {}, "without, <ignore>. To leave out such records, <on_error>."),
        ([WITH_VIDEO], {"on_error": "skip"}, "without, <ignore>."),
        ([PAIR], {"prompt": "ask"}, "there is no column 'ask' for <prompt>."),
        ([{"left": "a", "right": "b"}], {}, "as in <prompt> and <response>. <prompt> trains on"),
        ([{"poem": "a"}], {}, "To train on plain text, give <prompt> and <response>."),
        ([{"chosen": "a", "rejected": "b"}], {}, "for other columns, give <prompt> and <response>."),
        ([{"messages": "[a"}], {}, "(for other columns, give <prompt> and <response>) must be JSON"),
    ],
)
def test_an_error_keeps_its_settings(records, options, words):
    message = error_of(records, **options)
    assert words in message
    assert "=" not in message


def test_an_undecodable_line_names_the_encoding_setting():
    path = write("d.csv", "prompt,answer\nWhy?,Café\n", "cp1252")
    assert "(<encoding> names another)" in error_of(path, encoding="utf-8")


@pytest.mark.parametrize(
    ("record", "options", "words"),
    [
        (
            PAIR | {"mood": "calm"},
            {},
            "A template in <prompt> or <response> can include them. Name a field in <ignore>",
        ),
        (PAIR | {"reasoning": "Hm."}, {}, "<ignore> leaves it out."),
        (PAIR | {"input": "This."}, {"prompt": "prompt"}, "<prompt> includes it."),
        ({"text": CHATML}, {}, "<parse_chat> to read them as conversations."),
        ({"prompt": "Why?", "left": "a", "right": "b"}, {}, "For SFT: In the list, it is not clear"),
    ],
)
def test_a_warning_keeps_its_settings(record, options, words):
    (note,) = load_for_any([record], **options).origin.notes
    warning = worded(note, Brackets())
    assert words in warning
    assert "=" not in warning
