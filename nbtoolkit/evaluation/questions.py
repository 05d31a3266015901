"""The rows of an evaluation as questions: what each model is asked, what it should answer, and in how many tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nbtoolkit.data import ChatFormat, Data
from nbtoolkit.data.chat.answers import final_form
from nbtoolkit.data.chat.template import Refused, Tools
from nbtoolkit.data.images import ImageFile, images_in
from nbtoolkit.data.messages import ChatMessage, has_content, is_answer, prompt_end
from nbtoolkit.data.thumbnails import in_words
from nbtoolkit.evaluation.tasks import Reply
from nbtoolkit.events import Listener, Note
from nbtoolkit.model.generation import Conversation, ModelResponder

# An answer that runs this many tokens past the expected one cannot match it.
_SLACK = 8
# The least number of tokens that a model which reasons gets for that, on top of those for its answer.
ROOM_TO_REASON = 256
# The least for an answer that may be right in its own words. An untrained model takes a while to come to the point.
ROOM_FOR_A_SENTENCE = 128


@dataclass(frozen=True)
class Question:
    """The last answer of the conversation ``data[row]``, or its prompt alone if it has no answer."""

    row: int
    prompt: str
    """The last message before the answer."""
    answer: ChatMessage | None
    expected: Reply | None
    tools: Tools
    trailing: int
    """How many messages at the row's end are not part of the prompt."""
    images: tuple[ImageFile, ...] = ()
    """Those of all messages before the answer."""

    def conversation_in(self, data: Data) -> Conversation:
        """What a model is asked, where `data` has the rows with that model's system prompt and prompt template."""
        messages = data[self.row]["messages"]
        return Conversation(messages[: len(messages) - self.trailing], self.tools)

    def answer_length(self, chat: ChatFormat) -> int:
        """The tokens of the expected answer as the model has to write it, without its reasoning."""
        if self.answer is None or self.expected is None:
            return 0
        return len(chat.encode_text(_with_call_syntax(chat, self.answer, self.tools) or self.expected.text))


def questions_of(data: Data, responder: ModelResponder, progress: Listener, *, needs_answer: bool) -> list[Question]:
    """A question for each conversation that the model can take. Raw text has none."""
    questions = []
    left_out = 0
    for index, row in enumerate(data):
        if "messages" not in row:
            continue
        question = _question(index, row["messages"], row.get("tools"))
        if question is None or (needs_answer and not question.answer):
            left_out += 1
        elif responder.encode(question.conversation_in(data)).tokens:
            questions.append(question)
        else:
            left_out += 1
    if left_out:
        lacking = "that have no answer or no prompt that the model takes"
        progress(Note(f"The scores of the answers leave out {left_out:,} rows {lacking}.", "warning"))
    return questions


def has_answers(data: Data) -> bool:
    """Whether any row is a conversation with an answer."""
    return any(any(map(is_answer, row.get("messages", ()))) for row in data)


def answer_limits(chat: ChatFormat, questions: Sequence[Question], labels: Sequence[str], least: int) -> list[int]:
    """The most tokens that each answer may have, which is `least` or more.

    That is room for any of the `labels`, or else for twice the expected answer, and for the reasoning before it.
    """
    factor = 1 if labels else 2
    longest_label = max((len(chat.encode_text(label)) + _SLACK for label in labels), default=0)
    room = room_to_reason(chat, questions)
    for_expected = [factor * (question.answer_length(chat) + _SLACK) for question in questions]
    return [room + max(least, longest_label, tokens) for tokens in for_expected]


def room_to_reason(chat: ChatFormat, questions: Sequence[Question]) -> int:
    """The tokens to allow for reasoning: twice the rows' longest. 0 if neither the rows nor the model reason."""
    reasonings = [final_form(question.answer).reasoning for question in questions if question.answer]
    lengths = [len(chat.encode_text(reasoning)) for reasoning in reasonings if reasoning]
    if not (lengths or chat.kinds.thinks):
        return 0
    return max(ROOM_TO_REASON, 2 * max(lengths, default=0))


def _question(row: int, messages: list[ChatMessage], tools: Tools) -> Question | None:
    """The question of one conversation. None if it has no prompt."""
    answer_turns = [turn for turn, message in enumerate(messages) if is_answer(message)]
    end = answer_turns[-1] if answer_turns else prompt_end(messages)
    if not end:
        return None
    if not answer_turns and not any(map(has_content, messages[:end])):
        return None
    answer = messages[end] if answer_turns else None
    expected = Reply.of(answer) if answer else None
    images = tuple(images_in(messages[:end]))
    return Question(row, in_words(messages[end - 1]), answer, expected, tools, len(messages) - end, images)


def _with_call_syntax(chat: ChatFormat, answer: ChatMessage, tools: Tools) -> str:
    """The answer with its opening and the syntax of its calls. Empty where the model need not write those."""
    if "tool_calls" not in answer and not (tools or chat.kinds.calls):
        return ""
    try:
        return chat.answer_prefixes.plain + chat.answer_prefixes.turn([answer], tools)[1]
    except Refused:
        return ""
