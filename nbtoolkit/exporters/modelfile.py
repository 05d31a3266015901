"""An Ollama Modelfile that prompts the model as training did.

Ollama's templates are written in Go's language. This one is put together from the text that training puts around
stand-in messages, so it needs no list of known templates.
"""

from __future__ import annotations

import re
from pathlib import Path

from nbtoolkit import hub
from nbtoolkit.errors import ToolkitError
from nbtoolkit.events import Listener, Note
from nbtoolkit.exporters.gguf_file import GgufFile
from nbtoolkit.exporters.prompts import prompt_text
from nbtoolkit.exporters.source import Source

_SYSTEM = "NbtSystemx"
_TURN = re.compile(r"NbtTurn(\d)x")
_IS_LAST = "eq (len (slice $.Messages $i)) 1"
_CONTEXT = 4096


def place_beside(gguf: Path) -> Path:
    """`Modelfile`, which Ollama finds by itself, unless that name belongs to another model in the folder."""
    plain, named = gguf.with_name("Modelfile"), gguf.with_name(f"{gguf.stem}.Modelfile")
    if plain.is_file():
        is_ours = f"FROM ./{gguf.name}" in plain.read_text(encoding="utf-8", errors="replace").splitlines()
        return plain if is_ours else named
    return named if plain.exists() or named.exists() else plain


def compose(source: Source, file: GgufFile, name: str, progress: Listener) -> str:
    system = source.system or ""
    # A Modelfile has no escapes, so a system prompt that it cannot quote goes into the template, which has them.
    is_quotable = _is_plain(system)
    lines = [f"FROM ./{name}"]
    try:
        preamble = "" if is_quotable else f"{{{{ $system := or .System {_go_string(system)} }}}}"
        lines.append(f'TEMPLATE """{preamble}{_template(source, file, "$.System" if is_quotable else "$system")}"""')
    except ToolkitError as error:
        progress(Note(f"The Modelfile has no TEMPLATE, so Ollama picks one itself. {error}", "warning"))
    lines += [f'SYSTEM """{system}"""'] if system and is_quotable else []
    stops = source.tokenizer.convert_ids_to_tokens(source.stop_ids)
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable()]
    longest = source.recipe.max_length if isinstance(source.recipe.max_length, int) else 0
    context = min(max(_CONTEXT, longest), file.architecture.window or hub.context_length(source.config) or _CONTEXT)
    # Ollama would otherwise sample and penalise repeats, which `generate` does not.
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1", f"PARAMETER num_ctx {context}"]
    return "\n".join(lines) + "\n"


def _template(source: Source, file: GgufFile, system: str) -> str:
    def pieces(turns: int) -> list[str]:
        """The template's text before each turn, and after the last."""
        variants = (_between(source, file, turns, system=has_one) for has_one in (True, False))
        return [
            _either(system, f"{{{{ {system} }}}}".join(map(_literal, given.split(_SYSTEM))), _literal(absent))
            for given, absent in zip(*variants, strict=True)
        ]

    only, ending = pieces(1)
    first, answer, later, later_answer, last, later_ending = pieces(5)
    if (answer, ending) != (later_answer, later_ending):
        raise ToolkitError("The chat template writes each turn in its own way.")
    opening = _either("$begun", _either(_IS_LAST, last, later), _either(_IS_LAST, only, first))
    return (
        '{{ $begun := false }}{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}'
        f"{opening}{{{{ .Content }}}}{_either(_IS_LAST, ending, '')}{{{{ $begun = true }}}}"
        f'{{{{ else if eq .Role "assistant" }}}}{answer}{{{{ .Content }}}}{{{{ end }}}}{{{{ end }}}}'
    )


def _between(source: Source, file: GgufFile, turns: int, *, system: bool) -> list[str]:
    messages = [{"role": "system", "content": _SYSTEM}] * system
    messages += [{"role": ("user", "assistant")[n % 2], "content": f"NbtTurn{n}x"} for n in range(turns)]
    parts = _TURN.split(file.vocabulary.lead + prompt_text(source, messages).removeprefix(file.vocabulary.start))
    if parts[1::2] != [str(n) for n in range(turns)]:
        raise ToolkitError("The chat template repeats or leaves out turns.")
    return parts[::2]


def _either(condition: str, then: str, otherwise: str) -> str:
    alternative = f"{{{{ else }}}}{otherwise}" if otherwise else ""
    return then if then == otherwise else f"{{{{ if {condition} }}}}{then}{alternative}{{{{ end }}}}"


def _is_plain(text: str) -> bool:
    return '"""' not in text and re.sub(r"[\n\t]", "", text).isprintable()


def _literal(text: str) -> str:
    return text if _is_plain(text) and "{{" not in text + "{" else f"{{{{ {_go_string(text)} }}}}"


def _go_string(text: str) -> str:
    escaped = (letter if letter.isprintable() and letter not in '"\\' else f"\\U{ord(letter):08x}" for letter in text)
    return f'"{"".join(escaped)}"'
