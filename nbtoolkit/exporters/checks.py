"""Comparing an export with the trained model, and saying how it went.

Each format has a check on a few built-in conversations, which runs before the export is put in place.
`report_agreement` runs afterwards, on the user's own rows (`check_data`).
"""

from __future__ import annotations

import math
from pathlib import Path

import torch
from torch import Tensor

from nbtoolkit import hardware
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import if_offered, message_of, setting
from nbtoolkit.common.units import format_bytes
from nbtoolkit.data import Data, load_tokenizer
from nbtoolkit.data.chat.template import Tools, as_parts
from nbtoolkit.data.images import images_in
from nbtoolkit.data.messages import ChatMessage, is_answer, say
from nbtoolkit.data.trained_columns import SourceForModel, rows_for_model
from nbtoolkit.events import Listener, Note, Progress, ignore
from nbtoolkit.exporters import pictures, predictions
from nbtoolkit.exporters.gguf import llama_cpp
from nbtoolkit.exporters.predictions import CheckPrompt, GreedyAnswer
from nbtoolkit.exporters.source import ExportSource
from nbtoolkit.hardware.memory import memory_bytes
from nbtoolkit.model.generation import answer_tokens
from nbtoolkit.pretrained import hub
from nbtoolkit.step.decoding import Sampler

# A run does not keep its data, so the checks bring their own questions and answers.
_EXCHANGES = (
    ("My order 4821 has not arrived. What can I do?", "I am sorry to hear that. Let me look into it."),
    ("What colour is the sky?", "It is blue."),
    ("How do I change my password?", "Open the settings and choose Security."),
)
# A conversation on which tokenizers differ if they split text by different rules.
_HARD_TO_TOKENIZE = (
    ("user", "It's 12345.67 €,  isn't it?\n\n  1. naïve café\t日本語 🙂"),
    ("assistant", "def f(x):\n    return x**2"),
    ("user", "OK, I'LL go"),
)

# A merged model is compared at so many positions, at the end of each row.
_COMPARED_TOKENS = 40
# Mean KL divergences in nats. Rounding to 16 bits stays under the first; a lost adapter or tensor passes the second.
_CLOSE_DIVERGENCE = 0.05
_WRONG_DIVERGENCE = 0.5

_GGUF_ANSWER_TOKENS = 24
# A token whose log-probability is within this of the best one's can win by rounding alone.
_NEAR_TIE = 0.25

_AGREEMENT_ANSWER_TOKENS = 256
# If a smaller share of the user's rows gets the same answer, the note is a warning.
_ENOUGH_AGREEMENT = 0.9
_AGREEMENT_TASK = "Comparing the answers to check_data"
_DIFFERING_ROWS_SHOWN = 5

_EMPTY_LINE = (
    "llama.cpp writes an empty line before a picture of one tile, and training did not. The check allows for that "
    "token. To see whether it changes your answers, give some rows as " + setting("check_data") + "."
)
_ADAPTER_IS_EXACT = 'The format "adapter" is exact'
_NOTHING_WRITTEN = (
    "Nothing was written"
    + if_offered("check", "; " + setting("check=False") + " keeps it regardless", otherwise=f". {_ADAPTER_IS_EXACT}")
    + "."
)


def check_adapter(source: ExportSource, folder: Path, progress: Listener) -> None:
    """Warn if the folder's tokenizer does not prompt as training did. The weights are copied, and need no check."""
    try:
        _check_tokenizer(source, folder, progress)
    except Exception as error:  # This may be the rescue of an adapter's only copy, so it is written regardless.
        progress(Note("The adapter's tokenizer was not checked: " + _cause(error), "warning"))


# A merged model


def check_merged(source: ExportSource, folder: Path, progress: Listener, *, base: str) -> None:
    """Compare the next-token predictions of the merged model in `folder` with those of the trained model.

    Raises if the folder is unusable, or far from the trained model for no reason that the user chose.
    """
    progress(Progress("Checking the merged model", 0, None))
    try:
        rows = _test_rows(source)
        trained = predictions.log_probs_of_trained(source, rows, folder.parent)
    except Exception as error:  # Without a reference the export is unchecked, but not known to be bad.
        progress(Note("The merged model was not checked: " + _cause(error), "warning"))
        return
    try:
        tokenizer_is_right = _check_tokenizer(source, folder, progress)
        merged = predictions.log_probs_of_folder(source, folder, rows, folder.parent)
    except Exception as error:
        if hardware.is_out_of_memory(error):
            progress(Note("The merged model was not checked: " + _cause(error), "warning"))
            return
        problem = "The merged model does not run in transformers: " + message_of(error)
        raise ToolkitError(problem + " " + _NOTHING_WRITTEN) from error

    is_same_base = base == "trained" or source.recipe.quantization == "none"
    verdict = _verdict_on_merged(
        _last_positions(trained),
        _last_positions(merged),
        tokenizer_is_right=tokenizer_is_right,
        is_same_base=is_same_base,
    )
    progress(verdict)


def _test_rows(source: ExportSource) -> list[CheckPrompt]:
    """The built-in questions with their answers, and the prompts with tools if there are any."""
    chat = source.chat
    prompts = _test_prompts(source)
    rows = []
    # A model that sees is asked about the picture alone. Beside other rows, a wrong tower would hardly show.
    questions = prompts[-1:] if source.sees else prompts
    for prompt, (_, answer) in zip(questions, _EXCHANGES, strict=False):
        rows.append(prompt.followed_by(chat.encode_text(answer)[len(chat.start_ids) :]))
    rows += [prompt for prompt in prompts if prompt.tools]
    context = hub.context_length(source.config)
    return [row if row.inputs else row._replace(ids=row.ids[:context]) for row in rows]


def _last_positions(log_probs: list[Tensor]) -> Tensor:
    """The ends of all rows as one tensor, (positions, vocabulary)."""
    return torch.cat([row[-_COMPARED_TOKENS:] for row in log_probs])


def _verdict_on_merged(trained: Tensor, merged: Tensor, *, tokenizer_is_right: bool, is_same_base: bool) -> Note:
    """Judge the two models' log-probabilities, both (positions, vocabulary). Raises if they are too far apart."""
    divergence = float((trained.exp() * (trained - merged)).sum(-1).mean().clamp(min=0))
    same_token = float((trained.argmax(-1) == merged.argmax(-1)).float().mean())
    figures = f"KL divergence {divergence:.4f}, and the same next token at {same_token:.0%} of {len(merged)} positions"
    if divergence <= _CLOSE_DIVERGENCE:
        if not tokenizer_is_right:
            return Note(f"The merged weights are right ({figures}), but only for the tokens of training.", "warning")
        return Note(f"Checked: transformers loads the merged model, and it matches the trained one ({figures}).")

    # An adapter that was trained on quantized weights may well be far off on the original ones.
    is_explained = divergence <= _WRONG_DIVERGENCE or not is_same_base
    if not (is_explained and merged.isfinite().all()):
        raise ToolkitError(f"The merged model is far from the trained one ({figures}). " + _NOTHING_WRITTEN)
    if is_same_base:
        advice = if_offered("precision", setting('precision="fp32"', verb="Try"), otherwise=_ADAPTER_IS_EXACT)
    else:
        advice = "The default, " + setting('base="trained"') + ", is closer"
    return Note(f"The merged model differs from the trained one ({figures}). " + advice + ".", "warning")


# A GGUF file


def check_gguf(source: ExportSource, file: Path, projector: Path | None, progress: Listener) -> None:
    """Run the file in llama-server, and compare its prompts and its greedy answers with those of the trained model.

    It only ever warns, because the fault may lie with the installed llama.cpp.
    """
    if not llama_cpp.find("llama-server"):
        progress(Note(f"The GGUF file was not checked, because llama-server is not on the PATH. {llama_cpp.INSTALL}"))
        return
    size = file.stat().st_size + (projector.stat().st_size if projector else 0)
    _, free = memory_bytes()
    if size > 0.8 * free:
        sizes = f"llama.cpp would need over {format_bytes(size)} of RAM, and {format_bytes(free)} is free"
        progress(Note(f"The GGUF file was not checked: {sizes}. A smaller precision may fit.", "warning"))
        return

    progress(Progress("Checking the GGUF file in llama.cpp", 0, None))
    try:
        prompts = _test_prompts(source)
        questions = prompts[: len(_EXCHANGES)] + [prompt for prompt in prompts if prompt.tools]
        context = max(len(prompt.ids) for prompt in prompts) + 2 * _GGUF_ANSWER_TOKENS
        with llama_cpp.serving(file, context, projector) as server:
            has_same_tokens = [
                server.prompt_ids(one.messages, one.tools) == one.ids for one in prompts if not one.inputs
            ]
            answers = [server.greedy(question.ids, _GGUF_ANSWER_TOKENS) for question in questions]
            for prompt in [prompt for prompt in prompts if prompt.inputs]:
                answer, prompt_length = _answer_about_images(source, server, prompt, _GGUF_ANSWER_TOKENS)
                if prompt_length == len(prompt.ids) + 1:
                    prompt = _with_empty_line(source, prompt)
                    progress(Note(_EMPTY_LINE))
                has_same_tokens.append(prompt_length == len(prompt.ids))
                questions.append(prompt)
                answers.append(answer)
        # One pass over llama.cpp's answers shows whether the trained model would have chosen each of their tokens.
        rows = [question.followed_by(answer[:-1]) for question, answer in zip(questions, answers, strict=True)]
        trained = predictions.log_probs_of_trained(source, rows, file.parent)
    except Exception as error:
        progress(Note("The GGUF file could not be checked: " + _cause(error), "warning"))
        return
    gaps = [_largest_gap(log_probs, answer) for log_probs, answer in zip(trained, answers, strict=True)]
    progress(_verdict_on_gguf(has_same_tokens, gaps))


def _answer_about_images(
    source: ExportSource, server: llama_cpp.Server, prompt: CheckPrompt, limit: int
) -> tuple[list[int], int]:
    """llama.cpp's greedy answer to the request of the card, and the number of tokens that it makes of the prompt."""
    messages = pictures.with_image_parts(prompt.messages, pictures.tiling_of(source))
    return server.greedy_with_images(messages, prompt.tools, limit)


def _with_empty_line(source: ExportSource, prompt: CheckPrompt) -> CheckPrompt:
    """A prompt with one picture, and before that the token that llama.cpp adds."""
    assert source.chat.image_tokens is not None
    start = prompt.ids.index(source.tokenizer.convert_tokens_to_ids(source.processor.fake_image_token))
    ids = [*prompt.ids[:start], *source.tokenizer.encode("\n\n", add_special_tokens=False), *prompt.ids[start:]]
    return prompt._replace(ids=ids, inputs=source.chat.image_tokens.inputs(ids, images_in(prompt.messages)))


def _largest_gap(log_probs: Tensor, answer: list[int]) -> float:
    """The most by which a token of `answer` falls short of the likeliest one, in nats. 0 if it is the greedy answer.

    `log_probs` is (positions, vocabulary), and its last positions predict the answer.
    """
    if not answer:
        return math.inf
    log_probs = log_probs[len(log_probs) - len(answer) :]
    chosen = log_probs[range(len(answer)), answer]
    return float((log_probs.amax(-1) - chosen).max())


def _verdict_on_gguf(has_same_tokens: list[bool], gaps: list[float]) -> Note:
    same_answers = sum(gap == 0 for gap in gaps)
    near_ties = sum(0 < gap <= _NEAR_TIE for gap in gaps)
    result = (
        f"Checked in llama.cpp: {sum(has_same_tokens)} of {len(has_same_tokens)} conversations become the same tokens "
        f"as in training, and {same_answers} of {len(gaps)} greedy answers are the trained model's"
    )
    if near_ties:
        result += f" ({near_ties} more: a near tie went the other way)"
    if all(has_same_tokens) and same_answers + near_ties == len(gaps):
        return Note(f"{result}.")
    closest = "; " + setting('precision="f16"') + " with " + setting('base="trained"') + " is the closest"
    return Note(f"{result}. Try it on your own prompts" + if_offered("precision", closest) + ".", "warning")


# The user's own rows


def prompts_of(source: ExportSource, rows: Data | SourceForModel, progress: Listener) -> dict[int, CheckPrompt]:
    """The conversation before each row's last answer, prompted as in training, by the row's index.

    They are made before anything is written, so that unusable rows fail early.
    """
    data = rows_for_model(rows, source.trained.prompt_template, needs_answers=False, progress=progress)
    context = hub.context_length(source.config) or math.inf
    prompts = {}
    for index, row in enumerate(source.trained.prompted(data)):
        messages = _before_last_answer(row.get("messages", []))
        ids, inputs = source.chat.prompt_with_inputs(messages, row.get("tools")) if messages else ([], None)
        if inputs and not source.sees:
            problem = " has images, but the model was trained on text alone, and so no export keeps a size for them."
            raise ToolkitError(setting("check_data") + problem + " Give rows without images.")
        if 0 < len(ids) < context:
            prompts[index] = CheckPrompt(messages, row.get("tools"), ids, inputs)
    if not prompts:
        raise ToolkitError(
            setting("check_data") + " has no conversation that fits the model's context. Give rows with prompts."
        )
    return prompts


def _before_last_answer(messages: list[ChatMessage]) -> list[ChatMessage]:
    answer_indices = [index for index, message in enumerate(messages) if is_answer(message)]
    return messages[: answer_indices[-1]] if answer_indices else messages


def report_agreement(source: ExportSource, exported: Path, prompts: dict[int, CheckPrompt], progress: Listener) -> None:
    """Say how many `prompts` get the trained model's greedy answer from `exported`, a merged folder or a GGUF file."""
    progress(Progress(_AGREEMENT_TASK, 0, len(prompts)))
    try:
        answers = _trained_answers(source, list(prompts.values()))
        if exported.is_dir():
            agrees = predictions.folder_gives_answers(source, exported, answers)
        else:
            agrees = _gguf_gives_answers(source, exported, answers, progress)
    except ToolkitError as error:
        problem = "The export is written, but its answers to " + setting("check_data") + " were not compared: "
        progress(Note(problem + message_of(error), "warning"))
        return
    finally:
        progress(Progress(_AGREEMENT_TASK, len(prompts), len(prompts)))

    result = (
        f"{sum(agrees):,} of {len(agrees):,} rows of "
        + setting("check_data")
        + " get the same answer as from the trained model."
    )
    differing = [f"check_data[{index}]" for index, is_same in zip(prompts, agrees, strict=True) if not is_same]
    if len(differing) > _DIFFERING_ROWS_SHOWN:
        differing = [*differing[:_DIFFERING_ROWS_SHOWN], "…"]
    if differing:
        result += f" The others: {', '.join(differing)}."
    if sum(agrees) >= _ENOUGH_AGREEMENT * len(agrees):
        progress(Note(result))
    else:
        progress(Note(result + " A higher precision comes closer.", "warning"))


def _trained_answers(source: ExportSource, prompts: list[CheckPrompt]) -> list[GreedyAnswer]:
    context = hub.context_length(source.config) or 2**31
    limits = [min(_AGREEMENT_ANSWER_TOKENS, context - len(prompt.ids)) for prompt in prompts]
    greedy = Sampler(0, 1, None)
    with predictions.trained_model(source) as model, model.computing() as stepper:
        ids, inputs = [prompt.ids for prompt in prompts], [prompt.inputs for prompt in prompts]
        answers = answer_tokens(model, stepper, ids, limits, greedy, ignore, inputs=inputs)
    return [GreedyAnswer(*fields) for fields in zip(prompts, answers, limits, strict=True)]


def _gguf_gives_answers(
    source: ExportSource, file: Path, answers: list[GreedyAnswer], progress: Listener
) -> list[bool]:
    """For each answer, whether llama.cpp writes the same tokens and stops after them."""
    agrees = []
    context = max(len(answer.prompt.ids) for answer in answers) + 2 * _AGREEMENT_ANSWER_TOKENS
    with llama_cpp.serving(file, context, pictures.projector_beside(file) if source.sees else None) as server:
        for answer in answers:
            length = len(answer.tokens)
            limit = min(answer.limit, length + 1)
            if answer.prompt.inputs:
                written, _ = _answer_about_images(source, server, answer.prompt, limit)
            else:
                written = server.greedy(answer.prompt.ids, limit)
            stops_there = set(written[length:]) <= set(source.stop_ids)
            agrees.append(written[:length] == answer.tokens and stops_there)
            progress(Progress(_AGREEMENT_TASK, len(agrees), len(answers)))
    return agrees


# Shared by the checks


def _check_tokenizer(source: ExportSource, folder: Path, progress: Listener) -> bool:
    """Whether the tokenizer in `folder` makes the tokens of training in stock transformers. Warns if it does not."""
    tokenizer = load_tokenizer(folder, trust_remote_code=source.recipe.trust_remote_code)
    prompts = _test_prompts(source)
    differing = 0
    for messages, tools, ids, inputs in prompts:
        in_parts = [as_parts(message) if "images" in message else message for message in messages]
        text = tokenizer.apply_chat_template(in_parts, tools=tools, add_generation_prompt=True, tokenize=False)
        if inputs and source.chat.image_tokens:
            (text,) = source.chat.image_tokens.expanded([text], images_in(messages))
        if tokenizer.encode(text, add_special_tokens=False) != ids:
            differing += 1
    if differing:
        share = f"{differing} of {len(prompts)} conversations"
        progress(Note(f"The exported tokenizer writes {share} in other tokens than training did.", "warning"))
    return not differing


def _test_prompts(source: ExportSource) -> list[CheckPrompt]:
    """The built-in conversations, with reasoning, tools and a picture if the adapter was trained on those.

    Their messages lack the system prompt, which the export has to supply.
    """
    prompts = source.prompts
    conversations: list[tuple[list[ChatMessage], Tools]] = [
        ([say("user", question)], None) for question, _ in _EXCHANGES
    ]
    conversations.append(([say(role, text) for role, text in _HARD_TO_TOKENIZE], None))
    if source.trained.kinds.thinks or prompts.was_trained_on_tools:
        # Its first example is the first of `_EXCHANGES`.
        conversations += prompts.examples(with_tools=prompts.was_trained_on_tools)[1:]
    if image_size := source.trained.kinds.image_size:
        conversations.append(([pictures.question_about_a_drawing(image_size)], None))
    return [
        CheckPrompt(messages, tools, *source.chat.prompt_with_inputs(prompts.with_system(messages), tools))
        for messages, tools in conversations
    ]


def _cause(error: Exception) -> str:
    """Why a check could not run, as the end of a sentence."""
    if isinstance(error, ToolkitError):
        return message_of(error)
    if hardware.is_out_of_memory(error):
        return "there is not enough memory."
    return f"{type(error).__name__}: {error}"
