"""The chat template of an export: the model's own, with whatever makes other programs prompt as training did.

Other programs have only the template, and not nbtoolkit's `ChatFormat`. So Jinja is added in front of the model's
template, which adapts the messages as `ChatTemplate.adapt` and `ReasoningForm.arranged` do, and behind it, which puts
the end of the prompt right. Only the parts that a model needs are added, in Jinja that llama.cpp also runs.
"""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any

from nbtoolkit.data import ChatFormat
from nbtoolkit.data.chat.template import TOOLS_LEAD, Refused, Tools, calling, tool_result
from nbtoolkit.data.messages import REASONING, ChatMessage, say

ToolSchema = dict[str, Any]
"""A tool's JSON schema, as chat templates take it."""

_EXAMPLE_TOOL = {
    "name": "track_order",
    "description": "Says where an order is",
    "parameters": {
        "type": "object",
        "properties": {"number": {"type": "string", "description": "The order's number"}},
        "required": ["number"],
    },
}
# The text of an answer that is written only to see what comes before it.
_PLACEHOLDER_ANSWER = "NbtAnswer7f3a"
# Stands for an image in the text of a message while messages are joined.
_PLACEHOLDER_IMAGE = "'NbtImage7f3a'"

# The pieces of Jinja. `_fill` replaces the words in capitals.

# Supplies the system prompt of training to a conversation that has none.
_SUPPLY_SYSTEM = """\
{%- if messages[0]['role'] not in ['system', 'developer'] %}
    {%- set messages = [{'role': 'system', 'content': SYSTEM}] + messages %}
{%- endif %}
"""
# One pass that rewrites the messages. STEP finds a message in `m` and its text in `nbt.text`, and adds to `nbt.turns`.
_EACH_MESSAGE = """\
{%- set nbt = namespace(turns=[], text='', reasoning='', merges=false) %}
BEFORE
{%- for m in messages %}
    {%- set nbt.text = '' %}
    {%- if m['content'] is string %}
        {%- set nbt.text = m['content'] %}
    {%- elif m['content'] %}
        {%- for part in m['content'] %}{%- set nbt.text = nbt.text + (part['text'] or IMAGE) %}{%- endfor %}
    {%- endif %}
STEP
{%- endfor %}
{%- set messages = nbt.turns %}
"""
# A step for a template that wants reasoning between <think> tags in the answer's text.
_REASONING_INLINE = """\
    {%- if m['role'] == 'assistant' and m['reasoning_content'] %}
        {%- set nbt.text = '<think>' + m['reasoning_content'] + '</think>' + nbt.text %}
        {%- set nbt.turns = nbt.turns + [ANSWER] %}
    {%- else %}
        {%- set nbt.turns = nbt.turns + [m] %}
    {%- endif %}"""
# A step for a template that wants reasoning in a field of its own.
_REASONING_IN_FIELD = """\
    {%- set nbt.reasoning = m['reasoning_content'] or '' %}
    {%- if m['role'] == 'assistant' and '</think>' in nbt.text %}
        {%- set nbt.reasoning = nbt.text.split('</think>')[0].split('<think>')[-1] | trim %}
        {%- set nbt.text = nbt.text.split('</think>')[-1].lstrip() %}
    {%- endif %}
    {%- set nbt.turns = nbt.turns + [ANSWER if nbt.reasoning else m] %}"""
# For a template without tools: lists them in a system message.
_LIST_TOOLS = """\
{%- if tools %}
    {%- set messages = [{'role': 'system', 'content': LEAD + (tools | tojson)}] + messages %}
    {%- set nbt.merges = true %}
{%- endif %}
{%- set tools = none %}
"""
# Notes whether any message has a role that the template lacks, or a call that it cannot write.
_FIND_OTHER_ROLES = """\
{%- for m in messages %}
    {%- if m['role'] in ROLES or CALLS %}{%- set nbt.merges = true %}{%- endif %}
{%- endfor %}"""
# For a template without tools: writes a message's calls into its text, as JSON.
_CALLS_AS_TEXT = """\
    {%- for call in m['tool_calls'] or [] %}
        {%- set given = call['function']['arguments'] %}
        {%- set nbt.text = nbt.text + ('\\n' if nbt.text and not nbt.text.endswith('</think>') else '') %}
        {%- set nbt.text = nbt.text + '{"name": ' + (call['function']['name'] | tojson) + ', "arguments": ' %}
        {%- set nbt.text = nbt.text + (given if given is string else given | tojson) + '}' %}
    {%- endfor %}
"""
# A step that gives those roles to the user, and joins the neighbours that then have the same role.
_MERGE_ROLES = """\
    {%- set role = 'user' if m['role'] in ROLES else m['role'] %}
    {%- if nbt.merges and role in ['system', 'user'] and nbt.turns and nbt.turns[-1]['role'] == role %}
        {%- set nbt.text = nbt.turns[-1]['content'] + '\\n\\n' + nbt.text %}
        {%- set nbt.turns = nbt.turns[:-1] %}
    {%- endif %}
    {%- set nbt.turns = nbt.turns + [m if KEEPS else {'role': role, 'content': nbt.text}] %}"""
# A step for a template that does not end an answer with a token.
_ADD_END = """\
    {%- set ended = {'role': 'assistant', 'content': nbt.text + END} %}
    {%- set nbt.turns = nbt.turns + [ended if m['role'] == 'assistant' else m] %}"""
# A step for a template that wants a message's content as a list of parts.
_AS_PARTS = """\
    {%- set parts = {'role': m['role'], 'content': [{'type': 'text', 'text': nbt.text}]} %}
    {%- set nbt.turns = nbt.turns + [parts if m['content'] is string and not m['tool_calls'] else m] %}"""
# A step that gives a message with MARK in its text an image part in each of those places.
_IMAGES_AS_PARTS = """\
    {%- set nbt_parts = namespace(all=[]) %}
    {%- for text in nbt.text.split(MARK) %}
        {%- set nbt_parts.all = nbt_parts.all + ([] if loop.first else [{'type': 'image'}]) %}
        {%- set nbt_parts.all = nbt_parts.all + ([{'type': 'text', 'text': text}] if text else []) %}
    {%- endfor %}
    {%- set nbt.turns = nbt.turns + [{'role': m['role'], 'content': nbt_parts.all} if MARK in nbt.text else m] %}"""
# llama-server puts a marker of its own choice into a message's text for each image, and wants it back in the prompt.
_FIND_MARKER = """\
    {%- if '<__media' in nbt.text %}
        {%- set nbt_media.marker = '<__media' + nbt.text.split('<__media')[1].split('>')[0] + '>' %}
    {%- endif %}
"""
_WITH_MARKERS = """\
{%- set nbt_media = namespace(marker='<__media__>') %}
PASS{%- set nbt_prompt %}
SOURCE{% endset %}
{{- nbt_prompt.replace(TOKEN, nbt_media.marker) }}"""
# These two set the template's switches for reasoning. `nbt_own` leaves the prompt's end to the model's template.
_SWITCH_ON = """\
{#- Answers were trained with reasoning. enable_thinking=false switches it off. #}
{%- set nbt_off = enable_thinking is defined and enable_thinking is false %}
{%- set enable_thinking = false if nbt_off else TRAINED %}
{%- set thinking = enable_thinking %}
{%- set nbt_own = nbt_off and HAS_SWITCH %}
"""
_SWITCH_OFF = """\
{#- Answers were trained without reasoning. enable_thinking=true switches it on. llama.cpp, which defines datetime,
    sets that unasked, so there it takes force_thinking=true. #}
{%- set nbt_off = enable_thinking is defined and enable_thinking is false %}
{%- set nbt_own = force_thinking is true or (enable_thinking is true and datetime is not defined) %}
{%- set enable_thinking = true if nbt_own else nbt_unset %}
{%- set thinking = enable_thinking %}
"""
# These two go around a template whose own generation prompt is not what training put before an answer.
_APPEND_ANSWER = """\
{#- The prompt is what training put before an answer: write one, and cut it off again. #}
{%- set nbt_asks = add_generation_prompt and not nbt_own %}
{%- set nbt_opening = OPENING %}
{%- if nbt_asks %}
    {%- set messages = messages + [{'role': 'assistant', 'content': 'PLACEHOLDER'}] %}
    {%- set add_generation_prompt = false %}
{%- endif %}
"""
_CUT_OFF_ANSWER = """\
{%- set nbt_text %}
SOURCE{% endset %}
{%- if nbt_asks %}
    {%- set nbt_text = nbt_text.split('PLACEHOLDER')[:-1] | join('PLACEHOLDER') %}
    {%- if nbt_text.endswith(PLAIN) %}
        {%- set nbt_text = nbt_text[:(nbt_text | length) - (PLAIN | length)] %}
    {%- endif %}
    {{- nbt_text + nbt_opening }}
{%- else %}
    {{- nbt_text }}
{%- endif %}"""


class ExportPrompts:
    """The prompts that an export must write, which are those of training.

    `system` is supplied where a conversation has none. With `tools`, a chat template without them gets them as text.
    """

    def __init__(self, chat: ChatFormat, system: str | None, *, tools: bool = False) -> None:
        self.chat = chat
        self.system = system
        self.trained_tools: list[ToolSchema] = [json.loads(tool) for tool in chat.kinds.tools]
        self.was_trained_on_tools = chat.kinds.calls or bool(chat.kinds.tools)
        self.takes_tools = chat.template.takes_tools or self.was_trained_on_tools or tools

    def with_system(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        """The messages after the system prompt of training, unless they have their own."""
        if self.system and messages[0]["role"] != "system":
            return [say("system", self.system), *messages]
        return messages

    def text(self, messages: list[ChatMessage], tools: Tools = None, *, thinking: bool = True) -> str:
        """The prompt for a conversation. Without `thinking`, it ends as for a user who has switched reasoning off."""
        text = "".join(self.chat.prompt_pieces(messages, tools))
        if thinking or not self.closes_reasoning:
            return text
        return text.removesuffix(self.answer_prefix(has_tools=bool(tools))) + self.chat.answer_prefixes.plain

    def answer_prefix(self, *, has_tools: bool) -> str:
        """The text that began every answer of training, such as "<think>", and that therefore ends a prompt."""
        return self.chat.answer_prefixes.fixed(self.chat.kinds, has_tools=has_tools) or ""

    @property
    def closes_reasoning(self) -> bool:
        """Whether the template puts an empty reasoning block before a plain answer."""
        _, closing_tag = self.chat.answer_prefixes.tags
        return closing_tag in self.chat.answer_prefixes.plain

    def examples(self, *, with_tools: bool) -> list[tuple[list[ChatMessage], Tools]]:
        """Conversations of the kinds that were trained, each ready for its answer. A run does not keep its rows."""
        question = say("user", "My order 4821 has not arrived. What can I do?")
        reasoning = {REASONING: "The order may be late."} if self.chat.kinds.thinks else {}
        answer = say("assistant", "Let me look into it.") | reasoning
        examples: list[tuple[list[ChatMessage], Tools]] = [
            ([question], None),
            ([question, answer, say("user", "Thanks.")], None),
        ]
        if with_tools:
            tools = self.trained_tools[:2] or [{"type": "function", "function": _EXAMPLE_TOOL}]
            call = calling(("track_order", {"number": "4821"})) | reasoning
            result = tool_result("In Northby", name="track_order")
            examples += [([question], tools), ([question, call, result], tools)]
        return examples


def template_as_trained(prompts: ExportPrompts) -> str:
    """A Jinja chat template that writes these prompts. It is the model's own, unchanged, if that already does."""
    template = prompts.chat.template
    body = _model_template(prompts)
    preamble = _fill(_SUPPLY_SYSTEM, SYSTEM=_string_literal(prompts.system)) if prompts.system else ""
    preamble += _message_passes(prompts)
    switch = _reasoning_switch(prompts)
    if not _writes_the_prompts_of_training(switch + preamble + body, prompts):
        return (switch or _SWITCH_OFF) + _append_answer(prompts) + preamble + _cut_off_answer(body, prompts)
    if switch or preamble or template.source_with_tools != template.source:
        return switch + preamble + body
    return template.source


def with_media_markers(template: str, image_token: str) -> str:
    """A chat template for llama.cpp, which then writes an image as `template` does for an image part."""
    as_parts = _each_message(_FIND_MARKER + _fill(_IMAGES_AS_PARTS, MARK="nbt_media.marker"))
    return _fill(_WITH_MARKERS, PASS=as_parts, SOURCE=template.removesuffix("\n"), TOKEN=_string_literal(image_token))


def _model_template(prompts: ExportPrompts) -> str:
    """The model's own template. If it has another for tools, the two become one."""
    template = prompts.chat.template
    without_tools = template.source.removesuffix("\n")
    with_tools = template.source_with_tools.removesuffix("\n")
    if with_tools == without_tools:
        return without_tools
    return "{% if tools %}\n" + with_tools + "{% else %}\n" + without_tools + "{% endif %}"


def _message_passes(prompts: ExportPrompts) -> str:
    """Jinja that rewrites the messages into the form that the model's template takes."""
    chat = prompts.chat
    passes = [_reasoning_pass(chat), _roles_pass(prompts)]
    if chat.masker.lacks_end:
        passes.append(_each_message(_fill(_ADD_END, END=_string_literal(chat.masker.end_of_turn))))
    if chat.template.takes_parts:
        passes.append(_each_message(_AS_PARTS))
    return "".join(passes)


def _reasoning_pass(chat: ChatFormat) -> str:
    """Move the reasoning of earlier answers to where the template looks for it. Empty if it finds it either way."""
    form = chat.template.reasoning
    takes_either_form = form.takes_inline and form.field == REASONING
    if not chat.kinds.thinks or takes_either_form:
        return ""
    fields = "'role': 'assistant', 'content': nbt.text"
    if form.takes_inline and not form.field:
        step = _REASONING_INLINE
    else:
        step = _REASONING_IN_FIELD
        fields += f", '{form.field or REASONING}': nbt.reasoning"
    answer = "({" + fields + ", 'tool_calls': m['tool_calls']} if m['tool_calls'] else {" + fields + "})"
    return _each_message(_fill(step, ANSWER=answer))


def _roles_pass(prompts: ExportPrompts) -> str:
    """Write tools, calls, results and system prompts as plain turns, if the template has no place for them."""
    template = prompts.chat.template
    tools_as_text = prompts.takes_tools and not template.takes_tools
    missing_roles = []
    if tools_as_text:
        missing_roles.append("tool")
    if not template.takes_system:
        missing_roles.append("system")
    if not missing_roles:
        return ""

    has_calls = "m['tool_calls']" if tools_as_text else "false"
    before = _fill(_FIND_OTHER_ROLES, ROLES=repr(missing_roles), CALLS=has_calls)
    step = _fill(_MERGE_ROLES, ROLES=repr(missing_roles), KEEPS=f"role not in ['system', 'user'] and not {has_calls}")
    if tools_as_text:
        before = _fill(_LIST_TOOLS, LEAD=_string_literal(TOOLS_LEAD)) + before
        step = _CALLS_AS_TEXT + step
    if prompts.chat.kinds.image_size is None:
        return _each_message(step, before=before)
    joined = _each_message(step, before=before, image=f"({_PLACEHOLDER_IMAGE} if 'image' in part['type'] else '')")
    return joined + _each_message(_fill(_IMAGES_AS_PARTS, MARK=_PLACEHOLDER_IMAGE))


def _each_message(step: str, *, before: str = "", image: str = "''") -> str:
    """A pass over the messages. `image` is the Jinja for what a part without text adds to a message's text."""
    return _fill(_EACH_MESSAGE, BEFORE=before, STEP=step, IMAGE=image)


def _reasoning_switch(prompts: ExportPrompts) -> str:
    """Jinja that sets the template's switches for reasoning as in training, unless the user asks for the other way."""
    template = prompts.chat.template
    question = [say("user", "Q")]
    switched_on = template.render(question, None, prompt=True, enable_thinking=True, thinking=True)
    switched_off = template.render(question, None, prompt=True, enable_thinking=False, thinking=False)
    has_switch = switched_on != switched_off
    if prompts.chat.kinds.thinks:
        as_trained = "true" if template.options else "nbt_unset"
        return _fill(_SWITCH_ON, TRAINED=as_trained, HAS_SWITCH="true" if has_switch else "false")
    return _SWITCH_OFF if has_switch else ""


def _append_answer(prompts: ExportPrompts) -> str:
    """Jinja that adds a placeholder answer to the messages, and chooses the text that the prompt is to end with."""
    with_tools = _string_literal(prompts.answer_prefix(has_tools=True))
    without_tools = _string_literal(prompts.answer_prefix(has_tools=False))
    prefix = without_tools if with_tools == without_tools else f"({with_tools} if tools else {without_tools})"
    if prompts.closes_reasoning:
        prefix = f"{_string_literal(prompts.chat.answer_prefixes.plain)} if nbt_off else {prefix}"
    return _fill(_APPEND_ANSWER, OPENING=prefix, PLACEHOLDER=_PLACEHOLDER_ANSWER)


def _cut_off_answer(body: str, prompts: ExportPrompts) -> str:
    """Jinja that runs `body`, and cuts the placeholder answer off with what the template writes before a plain one."""
    answer_prefixes = prompts.chat.answer_prefixes
    _, trained_text = answer_prefixes.turn([say("assistant", _PLACEHOLDER_ANSWER)])
    before_plain_answer = answer_prefixes.plain + trained_text.partition(_PLACEHOLDER_ANSWER)[0]
    return _fill(
        _CUT_OFF_ANSWER, SOURCE=body, PLAIN=_string_literal(before_plain_answer), PLACEHOLDER=_PLACEHOLDER_ANSWER
    )


def _writes_the_prompts_of_training(template: str, prompts: ExportPrompts) -> bool:
    """Whether stock transformers makes the right prompts with `template`, also with reasoning switched off."""

    def rendered(messages: list[ChatMessage], tools: Tools, **options: bool) -> str | None:
        try:
            text = prompts.chat.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, add_generation_prompt=True, tokenize=False, **options
            )
        except Exception:  # A template is a program, and can fail in any way.
            return None
        return str(text)

    examples = prompts.examples(with_tools=prompts.takes_tools)
    for messages, tools in examples:
        with contextlib.suppress(Refused):
            if rendered(messages, tools) != prompts.text(prompts.with_system(messages), tools):
                return False
    if not prompts.closes_reasoning:
        return True
    messages, tools = examples[0]
    switched_off = rendered(messages, tools, enable_thinking=False) or ""
    _, closing_tag = prompts.chat.answer_prefixes.tags
    return switched_off.rstrip().endswith(closing_tag)


def _fill(jinja: str, **parts: str) -> str:
    """Replace each name in `parts` with its text. It takes one pass, so nothing in those texts is replaced again."""
    return re.sub("|".join(parts), lambda match: parts[match[0]], jinja)


def _string_literal(text: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r"})
    return "'" + text.translate(escapes) + "'"
