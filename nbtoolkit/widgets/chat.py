"""`Chat`: a conversation with a loaded model, answered with and without its adapter side by side."""

from __future__ import annotations

import functools
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import ipywidgets
import traitlets

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError, switch
from nbtoolkit.common.messages import message_of
from nbtoolkit.data.chat.answers import apart
from nbtoolkit.data.images import IMAGE_MARK, ImageFile
from nbtoolkit.data.messages import ChatMessage, say
from nbtoolkit.data.records import BadRecord
from nbtoolkit.data.thumbnails import thumbnails
from nbtoolkit.events import ignore
from nbtoolkit.widgets.base import (
    PAST_THE_LABELS,
    Panel,
    batched_updates,
    fitted_button,
    hidden_line,
    indented,
    labelled,
    set_line,
    set_visible,
    wrapping_row,
)
from nbtoolkit.widgets.uploader import Uploader
from nbtoolkit.widgets.wording import CONTROL_LABELS

if TYPE_CHECKING:
    from nbtoolkit.model.handle import Model

_REDRAW_SECONDS = 0.05
# After Enter or "Send" on a box whose text has not come yet, the text that comes within this time is the message.
_SECONDS_FOR_TEXT = 3.0
_USER = "You"
_BASE = "Base"
_TUNED = "Tuned"
_COLOURS = {_USER: markup.GREY, _BASE: markup.BLUE, _TUNED: markup.GREEN}
_SPEAKER_CHOICES = {"Base and Tuned": [_BASE, _TUNED], "Tuned": [_TUNED], "Base": [_BASE]}
# A reversed column keeps its end in view without a script.
_SCROLLED_TO_END = "overflow-y:auto;display:flex;flex-direction:column-reverse"
_SINGLE_TURN_HINT = "This model was trained on single messages, so earlier ones can throw it off."


@dataclass
class Turn:
    """One exchange: the user's message, and the answer of the base model, the tuned one or both."""

    message: str
    system: str
    answers: dict[str, str]
    """By speaker, in the order of their columns."""
    remarks: dict[str, str] = field(default_factory=dict)
    """What stands under a speaker's answer, such as that it was cut short."""
    images: Sequence[ImageFile] = ()

    @functools.cached_property
    def thumbnails(self) -> markup.Html:
        """Made once, because the turn is drawn again for each piece of an answer."""
        return thumbnails(self.images)


class Chat(Panel):
    """A chat with a model. Type a message and press Enter, or call `send`.

    The box "System prompt" starts with that of training, and holds for both models. For a model that can see,
    "Add an image" uploads one into the folder "uploads". Later messages are about it too, until another is added.

    model: what `load` or `load_run` returned.
    history: whether the earlier turns are sent too. With "auto" they are, unless training had single turns only.
    title: stands above the conversation, in place of the model's name.

    >>> chat = nbt.Chat(model)
    >>> chat.send("My card has not arrived")
    """

    def __init__(self, model: Model, *, history: bool | str = "auto", title: str = "") -> None:
        from nbtoolkit.model.handle import Model

        if not isinstance(model, Model):
            raise ToolkitError(f"Chat takes the Model that load or load_run returns, not a {type(model).__name__}.")
        self._history_is_auto = history == "auto"
        sends_history = self._history_is_auto or switch("history", history)
        super().__init__()
        self._model = model
        self._title = title or f"Chat with {model.plan.model}"
        self._turns: list[Turn] = []
        self._transcript = ipywidgets.HTML()
        self._entry = MessageBox(self.guarded(self._submit))
        self._added_images: list[ImageFile] = []
        image_controls = self._make_image_controls() if model.tower else []
        controls = [*image_controls, *self._make_system_box(), *self._make_options(sends_history)]
        self.show(self._transcript, self._make_entry_row(), *controls)
        self._draw()

    @property
    def messages(self) -> list[ChatMessage]:
        """The conversation as `generate` takes it. The answers are the tuned model's, unless only the base answered."""
        return self._own_system() + self._conversation(_TUNED, _BASE)

    def send(self, message: str, *, images: object = ()) -> str:
        """Stream the answers into the widget, and return the tuned one. A turn that fails is not kept.

        `images` is a path or a PIL image, or a list of them. They are sent with those that were added by upload.
        """
        shown = self._added_images + list(map(_image_file, images if isinstance(images, list | tuple) else [images]))
        if not (isinstance(message, str) and (message.strip() or shown)):
            raise ToolkitError(f"The message is {message!r:.80}, but must be some text.")
        speakers = _SPEAKER_CHOICES[self._answer_with.value] if self._model.has_adapter else [_BASE]
        with batched_updates():
            self._update_options()
            if not (shown or self.history.value):  # Or the model would have nothing to look at.
                shown = next((list(turn.images) for turn in reversed(self._turns) if turn.images), [])
            turn = Turn(message, self.system.value.strip(), dict.fromkeys(speakers, "…"), images=shown)
            self._draw(turn)
            try:
                # The tuned model goes first, because its answer is the one that the user is waiting for.
                for speaker in reversed(speakers):
                    self._stream_answer(speaker, turn)
                self._turns.append(turn)
                self._set_added_images([])
            finally:
                self._draw()
        return turn.answers[speakers[-1]]

    def set_title(self, title: str) -> None:
        """Put another title above the conversation."""
        if title != self._title:
            self._title = title
            self._draw()

    def clear(self) -> None:
        """Forget the conversation."""
        self._turns = []
        self._set_added_images([])
        self._draw()

    def summary(self) -> str:
        lines = [self._title]
        for turn in self._turns:
            lines += [f"{speaker}: {text}" for speaker, text in ({_USER: turn.message} | turn.answers).items()]
        return "\n".join(lines)

    def _make_entry_row(self) -> ipywidgets.HBox:
        self._send_button = fitted_button("Send", button_style="primary")
        self._send_button.on_click(self._entry.submit)
        self._clear_button = fitted_button("Clear", tooltip="Forget the conversation")
        self._clear_button.on_click(self.guarded(lambda _: self.clear()))
        return wrapping_row([self._entry, self._send_button, self._clear_button], margin="6px 0")

    def _make_image_controls(self) -> list[ipywidgets.Widget]:
        def add(path: str) -> None:
            self._set_added_images([*self._added_images, _image_file(path)])

        self._uploader = Uploader(add, self.guarded, image=True)
        self._uploader.layout.margin = PAST_THE_LABELS
        self._send_alone = fitted_button("Send without text")
        self._send_alone.on_click(self.guarded(lambda _: self.send("")))
        remove = fitted_button("Remove")
        remove.on_click(self.guarded(lambda _: self._set_added_images([])))
        self._added_row = wrapping_row(
            [ipywidgets.HTML(), self._send_alone, remove], margin=PAST_THE_LABELS, display="none"
        )
        return [self._uploader, self._uploader.line, self._added_row]

    def _set_added_images(self, images: list[ImageFile]) -> None:
        """Show the images that wait for the next message."""
        if images != self._added_images:
            self._added_images = images
            self._added_row.children[0].value = thumbnails(images)
            set_visible(self._added_row, bool(images))
            self._uploader.clear()

    def _make_system_box(self) -> list[ipywidgets.Widget]:
        self.system = labelled(ipywidgets.Textarea, CONTROL_LABELS["system"], rows=3, continuous_update=False)
        self.system.layout.max_width = None
        self.system.placeholder = _template_system(self._model) or "None"
        self.system.observe(self.guarded(lambda _: self._update_system()), "value")
        self._system_of_training = ""
        self._system_hint = hidden_line()
        return [self.system, self._system_hint]

    def _make_options(self, sends_history: bool) -> list[ipywidgets.Widget]:
        self.history = labelled(ipywidgets.Checkbox, "Send the earlier turns too", value=sends_history)
        self.history.observe(self._on_history_switched, "value")
        self._history_hint = hidden_line()
        self._answer_with = labelled(ipywidgets.Dropdown, "Answer with", options=list(_SPEAKER_CHOICES))
        self._temperature = labelled(
            ipywidgets.FloatSlider, CONTROL_LABELS["temperature"], value=0, min=0, max=2, step=0.05
        )
        self._top_p = labelled(ipywidgets.FloatSlider, CONTROL_LABELS["top_p"], value=1, min=0.05, max=1, step=0.05)
        self._limit = labelled(ipywidgets.BoundedIntText, CONTROL_LABELS["max_new_tokens"], value=256, min=1, max=2**20)
        controls = [self._answer_with, self._limit, self._temperature, self._top_p]
        grid = ipywidgets.GridBox(controls, layout={"grid_template_columns": "repeat(auto-fill, 340px)"})
        return [self.history, self._history_hint, grid]

    def _on_history_switched(self, change: object) -> None:
        self._history_is_auto = False

    def _submit(self, message: str) -> None:
        """Send what was typed. If that fails or is interrupted, the message goes back into the box."""
        try:
            self.send(message)
        except BaseException:
            self._entry.value = message
            raise

    def _stream_answer(self, speaker: str, turn: Turn) -> None:
        """Generate one speaker's answer into the turn, and show it as it grows."""
        from nbtoolkit.model.generation import generate

        text_so_far = ""
        next_draw = 0.0

        def stream(piece: str) -> None:
            nonlocal text_so_far, next_draw
            text_so_far += piece
            if time.monotonic() >= next_draw:
                next_draw = time.monotonic() + _REDRAW_SECONDS
                turn.answers[speaker] = f"{text_so_far} …"
                self._draw(turn, writing=speaker)

        earlier_messages = self._conversation(speaker) if self.history.value else []
        answer = generate(
            self._model,
            [*self._own_system(), *earlier_messages, self._user_message(turn)],
            ignore,
            temperature=self._temperature.value,
            top_p=self._top_p.value,
            max_new_tokens=self._limit.value,
            adapter=speaker == _TUNED,
            stream=stream,
        )
        turn.answers[speaker] = str(answer)
        if getattr(answer, "was_cut", False):
            turn.remarks[speaker] = f"Cut short after {self._limit.value:,} tokens."
        elif not answer:
            turn.remarks[speaker] = "The answer is empty."

    def _own_system(self) -> list[ChatMessage]:
        """The box's system prompt as a message, unless it is that of training, which `generate` supplies."""
        system = self.system.value.strip()
        is_own = system and system != self._system_of_training.strip()
        return [{"role": "system", "content": system}] if is_own else []

    def _conversation(self, *speakers: str) -> list[ChatMessage]:
        """The turns that one of `speakers` answered, each with the answer of the first who did."""
        messages = []
        for turn in self._turns:
            answers = [turn.answers[speaker] for speaker in speakers if speaker in turn.answers]
            if answers:
                messages.append(self._user_message(turn))
                messages.append({"role": "assistant", "content": answers[0]})
        return messages

    def _user_message(self, turn: Turn) -> ChatMessage:
        """The user's message with its images, in the prompt template of training."""
        template = self._model.trained.prompt_template
        text = turn.message.replace(IMAGE_MARK, "")
        text = template.fill_with_text(text) if template and turn.images else self._model.trained.user_message(text)
        images = [image.to_record() for image in turn.images]
        content = template.with_marks(text, len(images)) if template else IMAGE_MARK * len(images) + text
        return say("user", content) | ({"images": images} if images else {})

    def _draw(self, unfinished_turn: Turn | None = None, writing: str = "") -> None:
        """Draw the conversation. `writing` is the speaker whose answer in the unfinished turn is growing."""
        if unfinished_turn is None:
            self._update_options()
        turns = [*self._turns, unfinished_turn] if unfinished_turn else self._turns
        blocks = []
        system = self._system_of_training.strip()
        for turn in turns:
            if turn.system != system:
                system = turn.system
                blocks.append(markup.folded("From here on with another system prompt", system or "None"))
            blocks.append(_turn_html(turn, writing if turn is unfinished_turn else ""))
        if not blocks:
            blocks.append(markup.muted("No messages yet."))
        log = markup.tag("div", markup.tag("div", *blocks), style=f"max-height:440px;{_SCROLLED_TO_END}")
        self._transcript.value = markup.card(self._title, log)

    def _update_options(self) -> None:
        """Fit the options to the model, which may have been trained since the chat was opened."""
        is_single_turn = self._model.has_adapter and self._model.trained.multi_turn is False
        if self._history_is_auto:
            self.history.value = not is_single_turn
            self._history_is_auto = True  # The observer has just cleared it, but only the user's own change counts.
        set_line(self._history_hint, indented(markup.muted(_SINGLE_TURN_HINT)) if is_single_turn else "")
        set_visible(self._answer_with, self._model.has_adapter)
        self._update_system()

    def _update_system(self) -> None:
        """Have the box show the system prompt in force. That of training comes back if the box is emptied."""
        of_training = self._model.trained.system or ""
        is_edited = bool(self._own_system())
        self._system_of_training = of_training
        if not is_edited:
            self.system.value = of_training
        if of_training and self._own_system():
            hint = "The model was trained with another one. Empty the box to get that back."
        elif of_training:
            hint = "This is the one that the model was trained with."
        elif not is_edited and self.system.placeholder != "None":
            hint = "While the box is empty, the model's chat template puts in the grey text."
        else:
            hint = ""
        set_line(self._system_hint, indented(markup.muted(hint)) if hint else "")


class MessageBox(ipywidgets.Text):
    """A box that hands its whole text to `on_message` at Enter, also if that was typed while the kernel was busy.

    A browser holds back a box's changes until the kernel has dealt with the previous one, but lets Enter overtake them.
    So an emptied box does not report each letter, but only its whole text, which then comes right after the Enter.
    """

    value: str
    continuous_update: bool

    def __init__(self, on_message: Callable[[str], None]) -> None:
        super().__init__(
            description="Message",
            placeholder="Type, then press Enter",
            continuous_update=False,
            style={"description_width": "110px"},
            layout={"width": "auto", "flex": "1 1 300px"},
        )
        self._on_message = on_message
        self._text_is_due_until = 0.0
        self.observe(self._on_text, "value")
        # `on_submit` is deprecated, but its successor also fires when the box only loses the focus.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.on_submit(self.submit)

    def submit(self, source: object = None) -> None:
        """Empty the box and hand its text on, now or as soon as it comes."""
        message = self.value
        if not message.strip():
            self._text_is_due_until = 0.0 if self.continuous_update else time.monotonic() + _SECONDS_FOR_TEXT
            return
        self._text_is_due_until = 0.0
        # The box stays enabled, because disabling it would take the keyboard's focus away.
        with self.hold_sync():
            self.value = ""
            self.continuous_update = False
        self._on_message(message)

    def _on_text(self, change: traitlets.Bunch) -> None:
        if not change.new:
            return
        if change.new.strip() and time.monotonic() < self._text_is_due_until:
            self.submit()
        else:  # A draft was left in the box. Enter must find its later edits here, as it may bring no change itself.
            self.continuous_update = True


def _image_file(source: object) -> ImageFile:
    try:
        return ImageFile.of(source)
    except BadRecord as cause:
        raise ToolkitError("Cannot use this image: " + message_of(cause) + ".") from None


def _template_system(model: Model) -> str:
    """The system prompt that the chat template puts in by itself, if it does."""
    question = say("user", "Q")
    try:
        bare = "".join(model.chat_format.prompt_pieces([question], None))
        marked = "".join(model.chat_format.prompt_pieces([say("system", "<SYSTEM>"), question], None))
    except ToolkitError:  # The template takes no system prompt, or the model is gone.
        return ""
    before, _, after = marked.partition("<SYSTEM>")
    has_one = after and bare.startswith(before) and bare.endswith(after)
    return bare[len(before) : -len(after)].strip() if has_one else ""


def _turn_html(turn: Turn, writing: str) -> markup.Html:
    """A message with its answers side by side. Each long text scrolls by itself, so the whole turn stays in view."""
    question = _message_html(_USER, turn.message, "", "max-height:6em;overflow-y:auto", turn.thumbnails)
    answers = []
    for speaker, text in turn.answers.items():
        scrolling = _SCROLLED_TO_END if speaker == writing else "overflow-y:auto"
        answers.append(_message_html(speaker, text, turn.remarks.get(speaker, ""), f"max-height:18em;{scrolling}"))
    return markup.tag("div", question, markup.tag("div", *answers, style="display:flex;gap:8px"))


def _message_html(speaker: str, text: str, remark: str, scrolling: str, pictures: str = "") -> markup.Html:
    """One message under its speaker's name. A model's reasoning is folded."""
    parts = [text]
    if speaker != _USER:
        reasoning, final_answer = apart(text)
        if reasoning:
            heading = "Reasoning" if final_answer else "Reasoning …"
            parts = [markup.folded(heading, reasoning), final_answer]
    body = markup.tag("div", *parts, style="white-space:pre-wrap;overflow-wrap:anywhere")
    note = markup.muted(markup.tag("i", remark)) if remark else ""
    style = f"border-left:3px solid {_COLOURS[speaker]};padding:0 10px;margin:8px 0;flex:1;min-width:0"
    return markup.tag(
        "div", markup.muted(speaker), pictures, markup.tag("div", body, style=scrolling), note, style=style
    )
