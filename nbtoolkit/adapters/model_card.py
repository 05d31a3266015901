"""The README.md of a run's adapter and of an export: what the model is, how to load it and how to prompt it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

import yaml

from nbtoolkit.adapters import peft_adapter
from nbtoolkit.adapters.trained_adapter import TrainedAdapter
from nbtoolkit.data.images import IMAGE_MARK

_ASKING_ABOUT_A_PICTURE = """\
```python
processor = transformers.AutoProcessor.from_pretrained(folder)
content = [{content}]
messages = [{{"role": "user", "content": content}}]
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
).to(model.device)
tokens = model.generate(**inputs, max_new_tokens=256, do_sample=False)
answer = processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
```"""


def model_card(
    title: str,
    *,
    library: str,
    tags: Sequence[str],
    base: str,
    facts: Mapping[str, object],
    loader: str | None,
    trained: TrainedAdapter,
    supplies_system: bool,
    serving: Sequence[str] = (),
) -> str:
    """The Markdown of a model card, with the YAML header that the Hub reads.

    Args:
        library: The Hub's name for the library that loads the model, such as "peft".
        base: The base model's Hub name or folder. Of a folder, only the last part is shown.
        facts: Further names and values to list. A value of None is left out.
        loader: A line of Python that loads the model. None for a file that only servers load.
        supplies_system: Whether the saved chat template adds the system prompt of training by itself.
        serving: The paragraphs that say how to serve it.
    """
    image_size = trained.kinds.image_size
    task = "image-text-to-text" if image_size else "text-generation"
    header = {"library_name": library, "pipeline_tag": task, "tags": ["lora", *tags, "nbtoolkit"]}
    if not peft_adapter.is_path(base):
        header["base_model"] = base
    facts = {"base model": peft_adapter.shown_name(base), **facts, **trained.card_facts(), "image size": image_size}
    # The indent makes the block code, so no value becomes markup.
    fact_lines = [f"    {name}: {one_line(value)}" for name, value in facts.items() if value is not None]
    paragraphs = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {title}",
        "Trained with nbtoolkit.",
        "\n".join(fact_lines),
        *([f"Load it with `{loader}` and the tokenizer in this folder."] if loader else []),
        *_how_to_prompt(trained, supplies_system),
        *(_how_to_show_a_picture(trained) if loader and image_size else []),
        *serving,
    ]
    return "\n\n".join(paragraphs) + "\n"


def one_line(value: object) -> str:
    """A value as JSON on one line, in which the letters of other languages stay readable."""
    readable = json.dumps(value, ensure_ascii=False)
    return readable if readable.isprintable() else json.dumps(value)


def _how_to_prompt(trained: TrainedAdapter, supplies_system: bool) -> list[str]:
    """The paragraphs that tell a reader how to prompt the model as in training."""
    paragraphs = []
    if trained.system and supplies_system:
        paragraphs.append("The chat template gives the system prompt above to each conversation that has none.")
    elif trained.system:
        paragraphs.append("Start each conversation with the system prompt above.")
    if trained.worded_template and trained.prompt_template:
        own_text = ", with your own text in place of each `{column}`" if trained.prompt_template.columns else ""
        paragraphs.append(
            f"Write {trained.templated_messages} in the prompt template above{own_text}, "
            "as in training. The chat template does not do that for you; `nbtoolkit.generate` does it for an adapter."
        )
    if trained.prompt_template and trained.prompt_template.context:
        paragraphs.append("The text of an optional column, if there is any, follows the prompt after an empty line.")
    return paragraphs


def _how_to_show_a_picture(trained: TrainedAdapter) -> list[str]:
    """The paragraphs that ask the loaded `model` about a picture, which stands where it did in training."""
    template = trained.prompt_template
    text = template.with_marks(str(template), 1) if template else f"{IMAGE_MARK}Your text"
    parts = [
        '{"type": "image", "image": "picture.jpg"}' if piece == IMAGE_MARK else f'{{"type": "text", "text": {piece!r}}}'
        for piece in text.partition(IMAGE_MARK)
        if piece
    ]
    return [
        "It was trained on images. Use the processor in this folder, which is set to the image size of training:",
        _ASKING_ABOUT_A_PICTURE.format(content=", ".join(parts).replace("`", r"\x60")),
    ]
