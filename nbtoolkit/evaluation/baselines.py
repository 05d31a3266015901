"""What could be had without fine-tuning: the commonest answer, TF-IDF, and the base model with a better prompt."""

from __future__ import annotations

import dataclasses
import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nbtoolkit.data import Data
from nbtoolkit.data.chat.answers import final_form
from nbtoolkit.data.images import images_in
from nbtoolkit.data.messages import ChatMessage, is_answer, say
from nbtoolkit.data.splitting import normalised
from nbtoolkit.evaluation import tasks
from nbtoolkit.evaluation.questions import ROOM_FOR_A_SENTENCE, Question, answer_limits
from nbtoolkit.evaluation.tasks import Reply, Task
from nbtoolkit.events import Listener, Note, Progress
from nbtoolkit.installing import features
from nbtoolkit.model.generation import Conversation, ModelResponder

MAJORITY = "majority"
PROMPTED = "prompted"
TFIDF = "tfidf"
PASSAGE = "passage"
NAMES = {
    MAJORITY: "always giving the commonest answer",
    PROMPTED: "the base model with instructions",
    TFIDF: "a simple TF-IDF classifier",
    PASSAGE: "the base model with the passage in its prompt",
}

# The prompted baseline is shown so many training rows.
_FEW_SHOT_EXAMPLES = 4
_LONGEST_EXAMPLE = 600  # characters
# The prompted baseline has a long prompt, so it answers a sample: a third of the rows, but at least this many.
_LEAST_PROMPTED_ROWS = 30
_MOST_PROMPTED_LABELS = 200
_MOST_TFIDF_ROWS = 20_000
_MOST_TFIDF_CHARACTERS = 2000
_MOST_TFIDF_WEIGHTS = 20_000_000


class SolvedExample(NamedTuple):
    """A training row as the baselines learn from it."""

    prompt: str
    answer: str
    messages: list[ChatMessage]
    """All before the answer."""

    @property
    def question(self) -> ChatMessage:
        last = self.messages[-1]
        return say("user", self.prompt) | ({"images": last["images"]} if "images" in last else {})

    @property
    def can_be_shown(self) -> bool:
        """Whether it is short, and makes sense alone: its image, if any, is in its last prompt and still on disk."""
        images = images_in(self.messages)
        has_its_images = len(images) == len(images_in([self.question])) <= 1
        is_short = len(self.prompt) + len(self.answer) <= _LONGEST_EXAMPLE
        return is_short and has_its_images and all(image.is_unchanged for image in images)


def baseline_replies(
    task: Task,
    questions: Sequence[Question],
    data: Data,
    base: ModelResponder,
    read_training_rows: Callable[[], Data | None],
    passages: Mapping[int, str],
    progress: Listener,
) -> dict[str, dict[int, Reply]]:
    """The replies of each baseline that applies, by their rows. `questions` are those that the verdict goes by.

    `read_training_rows` may have to read a large file, so it is called only if a baseline learns from them.
    """
    if not questions:
        return {}
    replies = {} if task.kind == tasks.FREE_TEXT else {MAJORITY: _majority(questions)}
    if task.kind in tasks.JUDGED_TASKS:
        replies[PASSAGE] = _with_passages(questions, data, base, passages, progress)
    if task.kind in (tasks.LABELS, tasks.JSON):
        training_rows = read_training_rows()
        examples = _examples(training_rows) if training_rows else []
        replies[PROMPTED] = _prompted(task, questions, data, base, examples, progress)
        is_text_only = not (data.images or (training_rows and training_rows.images))
        if task.kind == tasks.LABELS and examples and is_text_only:
            replies[TFIDF] = _tfidf(questions, examples, progress)
    return {name: by_row for name, by_row in replies.items() if by_row}


def passages_of(data: Data, questions: Sequence[Question]) -> dict[int, str]:
    """By its row, the passage that each question is about: the one it was written from, or its column `passage`."""
    provenance = data.provenance
    extras = data.extras
    passages = {}
    for question in questions:
        source = provenance[question.row]
        passage = (source and source.passage) or extras[question.row].get("passage")
        if isinstance(passage, str) and passage.strip() not in question.prompt:
            passages[question.row] = f"{source.heading}\n\n{passage}" if source and source.heading else passage
    return passages


def _examples(training_rows: Data) -> list[SolvedExample]:
    """The last prompt and answer of each row, in a fixed random order."""
    examples = []
    for row in training_rows.shuffle()[:_MOST_TFIDF_ROWS]:
        messages = row.get("messages", [])
        if len(messages) > 1 and is_answer(messages[-1]):
            examples.append(SolvedExample(messages[-2]["content"], final_form(messages[-1]).scored, messages[:-1]))
    return examples


def _majority(questions: Sequence[Question]) -> dict[int, Reply]:
    """The commonest expected answer for every row, which is the best that one fixed answer can do."""
    expected = [question.expected for question in questions if question.expected]
    calling = [reply for reply in expected if reply.calls]
    commonest = Counter(calling or expected).most_common(1)[0][0]
    return {question.row: commonest for question in questions}


def _prompted(
    task: Task,
    questions: Sequence[Question],
    data: Data,
    base: ModelResponder,
    examples: list[SolvedExample],
    progress: Listener,
) -> dict[int, Reply]:
    """The answers of the base model when it is told the labels or the fields, and shown a few training rows."""
    labels = sorted(task.labels) if task.kind == tasks.LABELS else []
    if len(labels) > _MOST_PROMPTED_LABELS:
        return {}
    if labels:
        instruction = f"Answer with exactly one of these labels, and nothing else: {', '.join(labels)}"
    else:
        instruction = f"Answer with JSON alone, which has these fields: {', '.join(task.field_names)}"
    rows_show_reasoning = any(final_form(question.answer).reasoning for question in questions if question.answer)
    if base.kinds.thinks and not rows_show_reasoning:
        base = dataclasses.replace(base, kinds=dataclasses.replace(base.kinds, reasoning="never"))

    sample = _sample(questions)
    shown = _varied(examples)
    rows = []
    conversations = []
    limits = []
    for question, limit in zip(sample, answer_limits(base.chat, sample, labels, 0), strict=True):
        for size in range(len(shown), -1, -1):  # A short context has room for fewer examples.
            conversation = _instructed(question.conversation_in(data), instruction, shown[:size])
            if base.encode(conversation, room=limit).tokens:
                rows.append(question.row)
                conversations.append(conversation)
                limits.append(limit)
                break

    texts = [final_form(answer.message).scored for answer in base.answer(conversations, limits, progress)]
    replies = [Reply(_label_in(text, labels) if labels else _json_in(text)) for text in texts]
    return dict(zip(rows, replies, strict=True))


def _with_passages(
    questions: Sequence[Question], data: Data, base: ModelResponder, passages: Mapping[int, str], progress: Listener
) -> dict[int, Reply]:
    """The answers of the base model when it has the right passage before it, as retrieval at its best would give."""
    asked = [question for question in questions if question.row in passages]
    requests = {}
    for question, limit in zip(asked, answer_limits(base.chat, asked, (), ROOM_FOR_A_SENTENCE), strict=True):
        *earlier, last = question.conversation_in(data).messages
        prompt = f"{passages[question.row]}\n\nAnswer briefly from the text above.\n\n{last['content']}"
        conversation = Conversation([*earlier, last | {"content": prompt}], question.tools)
        if base.encode(conversation, room=question.answer_length(base.chat)).tokens:
            requests[question.row] = conversation, limit
    if too_long := len(asked) - len(requests):
        problem = f"In {too_long:,} of {len(asked):,} rows the passage is too long for the base model"
        progress(Note(f"{problem}, so that baseline leaves them out.", "warning"))
    if not requests:
        return {}
    conversations, limits = zip(*requests.values(), strict=True)
    answers = base.answer(conversations, limits, progress)
    return {row: Reply.of(answer.message) for row, answer in zip(requests, answers, strict=True)}


def _sample(questions: Sequence[Question]) -> list[Question]:
    """The questions that the prompted baseline answers: a fixed random choice, in their own order."""
    count = max(_LEAST_PROMPTED_ROWS, len(questions) // 3)
    chosen = np.random.RandomState(0).permutation(len(questions))[:count]
    return [questions[index] for index in np.sort(chosen)]


def _varied(examples: list[SolvedExample]) -> list[SolvedExample]:
    """A few short examples, each with another answer."""
    by_answer: dict[str, SolvedExample] = {}
    for example in examples:
        if len(by_answer) < _FEW_SHOT_EXAMPLES and example.answer not in by_answer and example.can_be_shown:
            by_answer[example.answer] = example
    return list(by_answer.values())


def _instructed(conversation: Conversation, instruction: str, examples: list[SolvedExample]) -> Conversation:
    """The conversation with the instruction in its system prompt, and the examples as earlier turns."""
    messages = conversation.messages
    if messages[0]["role"] == "system":
        instruction = f"{messages[0]['content']}\n\n{instruction}"
        messages = messages[1:]
    few_shot: list[ChatMessage] = [say("system", instruction)]
    for example in examples:
        few_shot += [example.question, say("assistant", example.answer)]
    return Conversation(few_shot + messages, conversation.tools)


def _label_in(text: str, labels: list[str]) -> str:
    """The label that an answer means, as someone who prompts a model would read it: "Lost card." is lost_card."""
    said = normalised(text.partition("\n")[0])
    exact = [label for label in labels if normalised(label) == said]
    mentioned = [label for label in labels if re.search(rf"(?<!\w){re.escape(label)}(?!\w)", text, re.IGNORECASE)]
    return max(exact or mentioned, key=len, default=text)


def _json_in(text: str) -> str:
    """The JSON in an answer, without a code fence or words around it."""
    match = re.search(r"[{\[].*[}\]]", text, re.DOTALL)
    return match[0] if match else text


def _tfidf(questions: Sequence[Question], examples: list[SolvedExample], progress: Listener) -> dict[int, Reply]:
    """The labels that a linear SVM gives, on TF-IDF of character n-grams, which need no spaces between words."""
    if not features.installed("scikit-learn"):
        progress(Note("For the TF-IDF baseline, run `pip install scikit-learn`."))
        return {}
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    labels = [example.answer for example in examples]
    texts = [example.prompt[-_MOST_TFIDF_CHARACTERS:] for example in examples]
    if len(set(labels)) < 2 or not any(map(str.strip, texts)):
        return {}
    progress(Progress("Fitting the TF-IDF baseline", 0, None))
    most_features = _MOST_TFIDF_WEIGHTS // len(set(labels))
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), sublinear_tf=True, max_features=most_features)
    classifier = make_pipeline(vectorizer, LinearSVC(tol=1e-2, random_state=0))
    with warnings.catch_warnings(action="ignore"):  # About convergence and rare labels: neither is the user's to mend.
        classifier.fit(texts, labels)
    predicted = classifier.predict([question.prompt[-_MOST_TFIDF_CHARACTERS:] for question in questions])
    progress(Progress("Fitting the TF-IDF baseline", 1, 1))
    return {question.row: Reply(str(label)) for question, label in zip(questions, predicted, strict=True)}
