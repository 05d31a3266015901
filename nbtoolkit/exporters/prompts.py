"""Prompts as training wrote them, for programs that do not have nbtoolkit's `ChatFormat`."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from nbtoolkit.exporters.source import Source


def prompt_text(source: Source, messages: list[dict[str, Any]]) -> str:
    chat = source.chat
    return "".join(piece.text for piece in chat.masker.prompt(*chat.prepare(messages, None)))


def template_as_trained(source: Source) -> str:
    """The Jinja template with its clock stopped, ending a prompt where an answer began in training.

    Qwen3, for one, is trained behind an empty reasoning block that its template does not write unless it is asked to.
    """
    template, question = source.chat.template.source, [{"role": "user", "content": "Q"}]
    wanted = prompt_text(source, question)
    missing = wanted.removeprefix(source.chat.template.render(question, None, prompt=True))
    completed = f"{template}{{%- if add_generation_prompt %}}{{{{ {json.dumps(missing)} }}}}{{% endif %}}"
    for candidate in (template, "{%- set enable_thinking = false -%}" + template, completed):
        with contextlib.suppress(Exception):  # A template is a program, and can fail in any way.
            options = {"chat_template": candidate, "add_generation_prompt": True, "tokenize": False}
            if source.tokenizer.apply_chat_template(question, **options) == wanted:
                return candidate
    return template
