import dataclasses

import pytest

import nbtoolkit as nbt
from nbtoolkit.widgets import chat as chat_module
from nbtoolkit.widgets.chat import Chat
from tests import pipeline, tiny


@pytest.fixture
def model(tiny_model):
    return pipeline.with_random_adapter(tiny_model())


def short_chat(model):
    chat = Chat(model)
    chat._limit.value = 8
    return chat


def press_enter(chat, text):
    chat._entry.value = text
    chat._entry._handle_custom_msg({"event": "submit"}, [])


def test_each_turn_sees_the_earlier_ones_and_streams(model, monkeypatch):
    monkeypatch.setattr(chat_module, "_REDRAW_SECONDS", 0)
    chat, drawn = short_chat(model), []
    chat._transcript.observe(lambda change: drawn.append(change.new), "value")
    press_enter(chat, "Hello")
    assert len(drawn) > 3
    chat._entry.value = "More"
    chat._send_button.click()
    assert [message["role"] for message in chat.messages] == ["user", "assistant"] * 2
    assert chat.messages[3]["content"] == nbt.generate(model, chat.messages[:3], max_new_tokens=8, progress=None)
    assert chat.messages[3]["content"] != nbt.generate(model, "More", max_new_tokens=8, progress=None)
    assert chat._entry.value == ""
    assert "You: More" in repr(chat)
    chat._clear_button.click()
    press_enter(chat, "  ")
    assert chat.messages == []
    assert "Hello" not in chat._transcript.value


def test_the_switch_and_the_sampling_controls(model):
    def answer(**controls):
        chat = short_chat(model)
        for name, value in controls.items():
            getattr(chat, name).value = value
        return chat.send("Hello")

    tuned = answer()
    assert answer(_answer_with="Base") == nbt.generate(model, "Hello", max_new_tokens=8, adapter=False) != tuned
    assert answer(_temperature=2) != tuned


def test_an_untrained_model_has_no_switch(tiny_model):
    chat = short_chat(pipeline.loaded(tiny_model()))
    chat.send("Hello")
    assert chat._answer_with.layout.display == "none"
    assert "Base: " in repr(chat)


def test_both_sides_are_shown_as_text(model, monkeypatch):
    monkeypatch.setattr(model.tokenizer, "decode", lambda tokens, **options: "<img src=x>")
    chat = short_chat(model)
    chat.send("<script>")
    assert "&lt;script&gt;" in chat._transcript.value
    assert "&lt;img src=x&gt;" in chat._transcript.value


def test_a_failed_turn_is_reported_and_keeps_the_message(model):
    chat = short_chat(model)
    with model.reserved("training"):
        press_enter(chat, "Hello")
    assert "busy training" in chat.problem.value
    assert (chat._entry.value, chat.messages) == ("Hello", [])
    chat._send_button.click()
    assert (chat.problem.value, len(chat.messages)) == ("", 2)
    with pytest.raises(nbt.ToolkitError, match="not a str"):
        Chat("a name")


def test_base_and_tuned_each_have_their_own_history(model):
    chat = short_chat(model)
    chat.send("Hello")
    chat.send("More")
    first = nbt.generate(model, "Hello", max_new_tokens=8, adapter=False)
    own = [chat.messages[0], {"role": "assistant", "content": first}, chat.messages[2]]
    assert chat._turns[1].answers["Base"] == nbt.generate(model, own, max_new_tokens=8, adapter=False)
    assert chat._turns[1].answers["Base"] != nbt.generate(model, chat.messages[:3], max_new_tokens=8, adapter=False)


def test_the_history_is_sent_only_if_training_had_one(tiny_model):
    _, single = pipeline.trained(tiny_model(), max_steps=1)
    turns = nbt.load_data([{"messages": [*row["messages"], *row["messages"][-2:]]} for row in pipeline.colours(4)])
    _, several = pipeline.trained(tiny_model(), max_steps=1, data=turns)
    assert [Chat(nbt.load_run(run)).history.value for run in (single, several)] == [False, True]
    assert Chat(nbt.load_run(single), history=True).history.value


def test_the_system_prompt_in_force_is_shown_and_can_be_changed(model):
    model.trained = dataclasses.replace(model.trained, system="Name\na colour.")
    chat = short_chat(model)
    chat.history.value = False
    assert chat.system.value == "Name\na colour."
    as_trained = chat.send("Hello")
    chat.system.value = "Answer in French, and at length."
    own = [{"role": "system", "content": chat.system.value}, {"role": "user", "content": "Hello"}]
    assert chat.send("Hello") == nbt.generate(model, own, max_new_tokens=8) != as_trained
    assert chat.messages[0] == own[0] and "trained with another one" in chat.static_html()
    chat.system.value = ""
    assert chat.system.value == "Name\na colour." and chat.send("Hello") == as_trained


def test_a_system_prompt_that_the_template_puts_in_is_shown(tiny_model):
    default = "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
    assert Chat(pipeline.loaded(tiny_model(template=default + tiny.CHATML))).system.placeholder == "Be kind."
    assert Chat(pipeline.loaded(tiny_model())).system.placeholder == "None"
