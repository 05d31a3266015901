"""A stand-in teacher that answers each of `synthesize`'s requests from the request's own text."""

import importlib.util
import itertools
import re

import pytest

_CONVERTERS = ("pypdf", "mammoth", "markdownify", "lxml")
_PACKAGES = ("openai", "jsonschema", "semantic_text_splitter", "markdown_it", *_CONVERTERS)
needs_the_extra = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, _PACKAGES)), reason="the extra synthesis is not installed"
)


def passage_in(asked):
    return re.search(r"<passage>\n.*\n\n((?s:.*))\n</passage>", asked.prompt)[1]


def teacher(asked):
    """It asks for each sentence of a passage in turn, stands by its answers, and makes up numbered examples."""
    fields = asked.fields
    if "pairs" in fields:
        sentences = re.split(r"(?<=\.) ", " ".join(passage_in(asked).split()))
        pairs = [{"question": f"What of {text[:-1].lower()}?", "answer": text} for text in sentences]
        new = [pair for pair in pairs if pair["question"] not in asked.prompt] or pairs
        return {"pairs": list(itertools.islice(itertools.cycle(new), fields["pairs"]["minItems"]))}
    if "supported" in fields:
        return {"supported": True}
    if "answer" in fields and "<passage>" in asked.prompt:
        return {"answer": passage_in(asked)}
    if "answer" in fields:
        number = int(re.findall(r"Case (\d+)", asked.prompt)[-1])
        labels = fields["answer"].get("enum", ["So it is."])
        return {"answer": labels[(number // 5 - 1) % len(labels)]}
    if "rewordings" in fields:
        subject = asked.prompt.rpartition("What of ")[2][:-1]
        return {"rewordings": [f"Do you know whether {subject}?", f"Is it so that {subject}?"]}
    if "examples" in fields:
        number = int(re.search(r"This is set (\d+)", asked.prompt)[1])
        answer = fields["examples"]["items"]["properties"]["answer"].get("enum", ["So it is."])[0]
        return {"examples": [{"prompt": f"Case {5 * number + n}?", "answer": answer} for n in range(5)]}
    if "label" in fields:
        return {"label": fields["label"]["enum"]["rain" in asked.prompt.rpartition("Text:")[2]]}
    if "grade" in fields:
        return {"reason": "It is all the same to me.", "grade": "right"}
    return asked.prompt.upper()
