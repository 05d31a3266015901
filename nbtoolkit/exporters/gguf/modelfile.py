"""Writing an Ollama Modelfile that prompts the model as training did, and answers as `generate` does."""

from __future__ import annotations

import math
from pathlib import Path

from nbtoolkit.adapters.model_card import one_line
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import message_of
from nbtoolkit.events import Listener, Note, ignore
from nbtoolkit.exporters.gguf.file import GgufFile
from nbtoolkit.exporters.gguf.go_template import GoTemplate, fits_in_triple_quotes, go_string
from nbtoolkit.exporters.gguf.vocabulary import start_token_text
from nbtoolkit.exporters.pictures import projector_beside
from nbtoolkit.exporters.source import ExportSource
from nbtoolkit.pretrained import hub
from nbtoolkit.pretrained.families import family_in

_USUAL_CONTEXT = 4096
# The context leaves room for an answer of so many tokens, and is a multiple of it.
_ANSWER_TOKENS = 1024


def place_beside(gguf: Path) -> Path:
    """The path for a GGUF file's Modelfile.

    It is `Modelfile`, which Ollama finds by itself, unless that name belongs to another model in the folder.
    """
    plain = gguf.with_name("Modelfile")
    named = gguf.with_name(f"{gguf.stem}.Modelfile")
    if plain.is_file():
        is_for_this_file = f"FROM ./{gguf.name}" in plain.read_text(encoding="utf-8", errors="replace").splitlines()
        return plain if is_for_this_file else named
    return named if plain.exists() or named.exists() else plain


def compose(source: ExportSource, name: str, progress: Listener, file: GgufFile | None = None) -> str:
    """The text of a Modelfile for the GGUF file `name` beside it, or with "" for the merged model around it.

    `file` is given if nbtoolkit writes the GGUF file itself.
    """
    renderer_lines = _renderer_lines(source, progress)
    projector_lines = [f"FROM ./{projector_beside(Path(name)).name}"] if source.sees and name else []
    lines = [f"FROM ./{name}", *projector_lines, *renderer_lines]

    # A Modelfile has no escapes, so a system prompt that it cannot quote goes into the template, which has them.
    system = source.trained.system or ""
    if fits_in_triple_quotes(system):
        preamble = ""
        system_variable = "$.System"
    else:
        preamble = "{{ $system := or .System " + go_string(system) + " }}"
        system_variable = "$system"
    try:
        template = _template(source, file, system_variable, ignore if renderer_lines else progress)
        lines.append(f'TEMPLATE """{preamble}{template}"""')
    except ToolkitError as error:
        progress(Note("The Modelfile has no TEMPLATE, so Ollama picks one itself. " + message_of(error), "warning"))
    if system and not preamble:
        lines.append(f'SYSTEM """{system}"""')

    stop_tokens = source.tokenizer.convert_ids_to_tokens(source.stop_ids)
    lines += [f'PARAMETER stop "{token}"' for token in stop_tokens if token.isprintable()]
    # Ollama would otherwise sample and penalise repeats, which `generate` does not.
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    lines.append(f"PARAMETER num_ctx {context_length(source, file)}")
    if prompt_template := source.trained.worded_template:
        lines.append(f"# Write each message in the prompt template of training: {one_line(prompt_template)}")
    return "\n".join(lines) + "\n"


def _renderer_lines(source: ExportSource, progress: Listener) -> list[str]:
    """Lines that choose one of Ollama's built-in prompt formats, if that is needed. They outrank the TEMPLATE."""
    family = family_in(source.config)
    prompts = source.prompts
    renderer = family.ollama_renderer
    has_family_format = family.turn_mark in prompts.text(source.conversation("Q"))
    is_needed_for_tools = prompts.was_trained_on_tools and has_family_format and source.chat.template.takes_tools
    if not (family.ollama_forces_renderer or (renderer and is_needed_for_tools)):
        return []

    # Ollama turns reasoning on by default wherever the parser knows reasoning.
    thinks = source.trained.kinds.thinks
    parser = renderer if is_needed_for_tools or thinks else "passthrough"
    warnings = []
    if not has_family_format:
        warnings.append("That is not the format of training.")
    if is_needed_for_tools and not thinks:
        warnings.append('It turns reasoning on, which was not trained: send "think": false, or run with --think=false.')
    note = " ".join([f"Ollama writes the prompts with its {renderer} renderer.", *warnings])
    progress(Note(note, "warning" if warnings else "info"))
    return [f"RENDERER {renderer}", f"PARSER {parser}"]


def _template(source: ExportSource, file: GgufFile | None, system_variable: str, progress: Listener) -> str:
    """The chat template in Go: with tools if the model takes them and that can be done, and otherwise without."""
    prompts = source.prompts
    start_token = start_token_text(source)
    leading_space = file.vocabulary.leading_space if file else ""

    def translated(*, tools: bool) -> str:
        template = GoTemplate(prompts, system_variable, tools=tools, start_token=start_token, prefix=leading_space)
        return template.code()

    if prompts.takes_tools:
        try:
            return translated(tools=True)
        except ToolkitError as error:
            if prompts.was_trained_on_tools:
                way_out = " Ollama 0.30 and later use the file's own template, as llama-server does."
                progress(Note("The Modelfile's TEMPLATE takes no tools. " + message_of(error) + way_out, "warning"))
    return translated(tools=False)


def context_length(source: ExportSource, file: GgufFile | None) -> int:
    """The context to serve with: the longest row, and room for an answer. Ollama silently cuts a longer prompt."""
    needed = (source.trained.longest_row or 0) + _ANSWER_TOKENS
    wanted = max(_USUAL_CONTEXT, math.ceil(needed / _ANSWER_TOKENS) * _ANSWER_TOKENS)
    window = file.architecture.ignored_window if file else None
    return min(wanted, window or hub.context_length(source.config) or wanted)
