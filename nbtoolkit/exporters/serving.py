"""The part of an export's card that says how to serve it: with llama-server, Ollama or vLLM, and the `openai` client.

Labels, templates and paths are the user's text. They enter a shell through `shlex`, and Python through `_literal`.
"""

from __future__ import annotations

import inspect
import pprint
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nbtoolkit.adapters import peft_adapter
from nbtoolkit.common.files import JsonObject
from nbtoolkit.data.images import WRITTEN_MARK
from nbtoolkit.data.prompt_template import PromptTemplate
from nbtoolkit.exporters import pictures
from nbtoolkit.exporters.answer_schema import trained_schema
from nbtoolkit.exporters.source import ExportSource

_NAME = "tuned"
# The only values that vLLM takes for --max-lora-rank.
_VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# The tokens that a request allows besides those of the longest label.
_SLACK = 32
_ROOM_TO_REASON = 1024

_BY_SCHEMA = 'response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": %s}}'
# The lines that ask each server again, for one of the LABELS.
_BY_GRAMMAR = (
    r"""escaped = [label.replace("\\", "\\\\").replace('"', '\\"') for label in LABELS]""",
    """grammar = 'root ::= " "? ("' + '" | "'.join(escaped) + '")'""",
    # Some builds abort if a recurrent model gets the same prompt twice with the cache on.
    "return request(message, grammar=grammar, cache_prompt=False)",
)
_BY_ENUM = (
    'schema = {"type": "string", "enum": LABELS}  # Ollama takes no grammar, so the label comes as JSON.',
    f"return json.loads(request(message, {_BY_SCHEMA % 'schema'}))",
)
_BY_CHOICE = ('return request(message, structured_outputs={"choice": LABELS})',)

_GGUF_ELSEWHERE = (
    "## Serve it with llama-server or Ollama",
    "They run GGUF files. Make one with `nbtoolkit export RUN tuned.gguf`, and start "
    "`llama-server --model tuned.gguf --jinja`, or run `ollama create tuned -f Modelfile`. "
    "That export's own card has a request for each.",
)
_GGUF_WITH_IMAGES_ELSEWHERE = (
    "## Serve it with llama-server",
    "Make a GGUF file and its projector with `nbtoolkit export RUN tuned.gguf`. That export's own card has a request.",
)
# An adapter is exported without reading its base, so its card cannot tell.
_GGUF_LIMIT = "Not every model has a GGUF export. `nbtoolkit plan BASE` says so if this one's base has none."
_VLLM_ELSEWHERE = (
    "Export the merged model with `nbtoolkit export RUN tuned`, and start `vllm serve ./tuned`. "
    "That export's own card has a request."
)
_VLLM_HEADING = "## Serve it with vLLM"
_OLLAMA_WITH_IMAGES = (
    "## Run it in Ollama",
    "The Modelfile names the projector too, so after `ollama create` the model sees. But Ollama moves each picture "
    "to the start of its message, and adds a space there that training did not. Some answers may differ.",
)


@dataclass(frozen=True)
class _Server:
    """One way to serve an export."""

    title: str
    commands: Sequence[Sequence[str]]
    port: int
    model: str
    """The name that a request asks for."""
    for_a_label: Sequence[str]
    stop_ids: Sequence[int] = ()
    """The tokens that end an answer, if each request has to name them."""
    tiling: Sequence[int] = ()
    """The size and the tile to which a request stretches its pictures, if the server would not."""


def card_of(export: Path) -> Path:
    """The card of an export: README.md in a folder, and `<name>.README.md` beside a GGUF file."""
    return export / "README.md" if export.is_dir() else export.with_name(f"{export.stem}.README.md")


def commands_of(export: Path) -> str:
    """The shell commands in an export's card, one to a line. They are run in the card's folder."""
    card = card_of(export).read_text(encoding="utf-8")
    return "\n".join(re.findall(r"^```sh\n(.*?)\n```$", card, re.MULTILINE | re.DOTALL))


def served_name(gguf: Path) -> str:
    """What the servers call the model in a GGUF file. Ollama takes few characters in a name, and at most 80."""
    return re.sub(r"[^a-z0-9_.-]+", "-", gguf.stem.lower()).strip("-.")[:80] or _NAME


def for_gguf(source: ExportSource, gguf: Path, modelfile: Path, context: int) -> list[str]:
    """The paragraphs for a GGUF file, which needs a context of so many tokens."""
    name = served_name(gguf)
    llama_server = ["llama-server", "--model", f"./{gguf.name}", "--alias", name, "--jinja", "--ctx-size", str(context)]
    ollama = [["ollama", "create", name, "-f", f"./{modelfile.name}"], ["ollama", "run", name]]
    if source.sees:
        llama_server += ["--mmproj", f"./{pictures.projector_beside(gguf).name}"]
        server = _Server("llama-server", [llama_server], 8080, name, _BY_GRAMMAR, tiling=pictures.tiling_of(source))
        return [*_sections(source, [server]), *_OLLAMA_WITH_IMAGES, _VLLM_HEADING, _VLLM_ELSEWHERE]
    servers = [
        _Server("llama-server", [llama_server], 8080, name, _BY_GRAMMAR),
        _Server("Ollama", ollama, 11434, name, _BY_ENUM),
    ]
    return [*_sections(source, servers), _VLLM_HEADING, _VLLM_ELSEWHERE]


def for_merged(source: ExportSource) -> list[str]:
    """The paragraphs for a merged model."""
    paragraphs = _vllm_section(source, ["./", "--served-model-name", _NAME], source.stop_ids)
    if source.why_no_gguf:
        return paragraphs
    return [*paragraphs, *(_GGUF_WITH_IMAGES_ELSEWHERE if source.sees else _GGUF_ELSEWHERE)]


def for_adapter(source: ExportSource) -> list[str]:
    """The paragraphs for an adapter, which vLLM puts on its base model."""
    recipe = source.recipe
    config = source.adapter_config
    rank = next((rank for rank in _VLLM_RANKS if rank >= config.r), None)
    if source.sees:
        return [_VLLM_HEADING, f"vLLM would size the pictures as the base model does. {_VLLM_ELSEWHERE}"]
    if rank is None or config.use_dora or recipe.new_tokens:
        limits = f"vLLM takes no adapter with DoRA, new tokens or a rank over {_VLLM_RANKS[-1]}."
        return [_VLLM_HEADING, f"{limits} {_VLLM_ELSEWHERE}", *_GGUF_ELSEWHERE, _GGUF_LIMIT]

    is_local = peft_adapter.is_path(recipe.model)
    arguments = [peft_adapter.bare_name(recipe.model) if is_local else recipe.model]
    if recipe.revision and not is_local:
        arguments += ["--revision", recipe.revision]
    arguments += ["--enable-lora", "--lora-modules", f"{_NAME}=./", "--max-lora-rank", str(rank)]
    arguments += ["--chat-template", "./chat_template.jinja"]
    paragraphs = _vllm_section(source, arguments, source.chat.stop_ids)
    if is_local:
        paragraphs.append("The base model is a local folder. Put its path after `vllm serve`.")
    if recipe.quantization != "none":
        paragraphs.append(
            f"The adapter was trained on {recipe.quantization} weights, and this command loads the original ones, so "
            "some answers may differ. A merged export has the weights of training."
        )
    return [*paragraphs, *_GGUF_ELSEWHERE, _GGUF_LIMIT]


def _vllm_section(source: ExportSource, arguments: list[str], stop_ids: Sequence[int]) -> list[str]:
    # vLLM would otherwise listen on every address, and take a repetition penalty from the generation config.
    command = ["vllm", "serve", *arguments, "--host", "127.0.0.1", "--generation-config", "vllm"]
    if source.recipe.trust_remote_code:
        command.append("--trust-remote-code")
    paragraphs = _sections(source, [_Server("vLLM", [command], 8000, _NAME, _BY_CHOICE, list(stop_ids))])
    if source.trained.kinds.thinks:
        paragraphs.append("The model reasons first, so add the `--reasoning-parser` that vLLM has for its family.")
    if source.trained.kinds.calls:
        paragraphs.append("For tool calls, add `--enable-auto-tool-choice` and the family's `--tool-call-parser`.")
    return paragraphs


def _sections(source: ExportSource, servers: Sequence[_Server]) -> list[str]:
    """A heading, the commands and a request for each server. An upload names no label and no key of the rows."""
    schema = source.schema
    labels: Sequence[str] = ()
    if schema is None and not source.is_for_upload:
        schema = trained_schema(source)
        if schema is None and not source.trained.kinds.calls:
            labels = source.trained.kinds.labels

    if labels:
        promise = " `ask` always gives one of the labels: if the model's own answer is none, it asks again among those."
    else:
        promise = "" if schema is None else " `ask` gives JSON that fits the schema."
    paragraphs = []
    for server in servers:
        commands = "\n".join(map(shlex.join, server.commands))
        paragraphs += [
            f"## Serve it with {server.title}",
            "In this folder, run:",
            f"```sh\n{commands}\n```",
            f"Then ask it with the `openai` client.{promise}",
            f"```python\n{_request(source, server, labels, schema)}\n```",
        ]
    return paragraphs


def _request(source: ExportSource, server: _Server, labels: Sequence[str], schema: JsonObject | None) -> str:
    """A Python program that defines `ask`, which prompts the served model as in training."""
    template = source.trained.prompt_template
    parameters, prompting, example = _prompting_with_images(template, server) if source.sees else _prompting(template)
    options = [f"model={_literal(server.model)}", 'messages=[{"role": "user", "content": message}]', "temperature=0"]
    constants = []
    if labels:
        constants = ["LABELS = [", *(f"    {_literal(label)}," for label in labels), "]"]
        room = _SLACK + (_ROOM_TO_REASON if source.trained.kinds.thinks else 0)
        options.append(f"max_tokens={room + max(len(label.encode()) for label in labels)}")  # At worst a token a byte.
        # A constraint can change a good answer, since it allows no reasoning, and in Ollama only JSON.
        asking = ["answer = request(message)", "if answer in LABELS:", "    return answer", *server.for_a_label]
    elif schema is not None:
        constants = ["SCHEMA = " + _literal(schema).replace("\n", "\n" + " " * len("SCHEMA = "))]
        asking = [f"return request(message, {_BY_SCHEMA % 'SCHEMA'})"]
    else:
        asking = ["return request(message)"]
    fields = f'{{"stop_token_ids": {server.stop_ids}, **fields}}' if server.stop_ids else "fields"
    lines = [
        *(["import json", ""] if labels and server.for_a_label is _BY_ENUM else []),
        *(["import base64", "import io", "import math", ""] if source.sees else []),
        "from openai import OpenAI",
        *(["from PIL import Image, ImageOps"] if source.sees else []),
        "",
        f'client = OpenAI(base_url="http://127.0.0.1:{server.port}/v1", api_key="none")',
        *constants,
        "\n",
        *([inspect.getsource(pictures.image_part) + "\n"] if source.sees else []),
        "def request(message, **fields):",
        "    reply = client.chat.completions.create(",
        *(f"        {option}," for option in [*options, f"extra_body={fields}"]),
        "    )",
        '    return (reply.choices[0].message.content or "").strip()',
        "\n",
        f"def ask({parameters}):",
        *(f"    {line}" for line in [*prompting, *asking]),
        "\n",
        f"print(ask({example}))",
    ]
    return "\n".join(lines)


def _prompting(template: PromptTemplate | None) -> tuple[str, list[str], str]:
    """The parameter of `ask`, the lines that make the user's `message` of it, and an example of it."""
    if template is None or template.is_one_column:
        return "message", [], '"Your text"'
    takes_text = len(template.columns) == 1
    pieces = []
    for index, part in enumerate(template.template.parts):
        if index % 2:
            pieces.append("text" if takes_text else f"str(row[{_literal(part)}])")
        elif part:
            pieces.append(_literal(part))
    lines = ["message = " + " + ".join(pieces)]
    if takes_text:
        return "text", lines, '"Your text"'
    return "row", lines, _literal(dict.fromkeys(template.columns, "Your text"))


def _prompting_with_images(template: PromptTemplate | None, server: _Server) -> tuple[str, list[str], str]:
    """The same for a model that sees. The pictures stand at the template's marks, or else before the text."""
    parameter, lines, example = _prompting(template)
    if template and not template.columns:
        parameter, lines, example = "", [f"message = {_literal(template.fill_with_text(''))}"], ""
    tiling = "".join(f", {number}" for number in server.tiling)
    lines.append(f"parts = [image_part(image{tiling}) for image in images]")
    if template and template.images and WRITTEN_MARK in str(template):
        lines += [
            rf'texts = message.replace("{WRITTEN_MARK}\n", "{WRITTEN_MARK}").split("{WRITTEN_MARK}")',
            "for index, text in enumerate(texts):",
            '    parts.insert(2 * index, {"type": "text", "text": text})',
        ]
    else:
        lines.append('parts.append({"type": "text", "text": message})')
    lines.append('message = [part for part in parts if part.get("text") != ""]')
    return f"{parameter}, *images".removeprefix(", "), lines, f'{example}, "picture.jpg"'.removeprefix(", ")


def _literal(value: object) -> str:
    """A value as Python code, in which no backtick can be taken for the end of the card's block of code."""
    code = repr(value) if isinstance(value, str) else pprint.pformat(value, width=100, sort_dicts=False)
    return code.replace("`", r"\x60")
