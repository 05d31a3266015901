"""`PromptTemplate`: how the columns of a record became the user's message in training.

It is stored with the adapter, so that later prompts can be written in the same way.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import JsonValue
from nbtoolkit.data.columns import Template, find_column, listed
from nbtoolkit.data.images import IMAGE_MARK, WRITTEN_MARKS
from nbtoolkit.data.records import as_text

_Cells = Mapping[Any, object]
"""A record's cells by their columns. Its keys need not be strings, as in a DataFrame."""
_FLAGS = ("images_vary", "only_with_images")


@dataclass(frozen=True)
class PromptTemplate:
    """The `prompt=` of `load_data`: a template such as "Ticket: {text}", or the name of one column."""

    template: Template
    """Its parts are in turn the template's own words and a column's name, and begin and end with words."""
    context: tuple[str, ...] = ()
    """Optional columns that follow after an empty line, such as Alpaca's "input"."""
    images: tuple[str, ...] = ()
    """The columns of images. With those, the template may be words without a column, or empty."""
    images_vary: bool = False
    """Whether sources with other columns of images, or with none, were mixed. Any of those may then be missing."""
    only_with_images: bool = False
    """Whether the sources without images were prompted in another way."""

    def __str__(self) -> str:
        return str(self.template)

    @classmethod
    def from_json(cls, fields: Mapping[str, JsonValue]) -> PromptTemplate:
        """Read what `to_json` wrote. Anything else raises KeyError, TypeError or ValueError."""
        parts = tuple(fields["parts"])
        context = tuple(fields["context"])
        images = tuple(fields.get("images", ()))
        has_columns = (len(parts) >= 3 or images) and len(parts) % 2 == 1
        if not has_columns or not all(isinstance(part, str) for part in parts + context + images):
            raise ValueError("the prompt template is damaged")
        return cls(Template(parts), context, images, *(fields.get(name) is True for name in _FLAGS))

    @classmethod
    def shared_by(cls, templates: Iterable[PromptTemplate | None]) -> PromptTemplate | None:
        """The one template of several sources, or else of those with images. None if these differ too."""
        every = list(templates)
        differ = len({one and (one.template, one.context) for one in every}) > 1
        kept = [one for one in every if one and (one.images or not differ)]
        if len({(one.template, one.context) for one in kept}) != 1:
            return None
        return replace(
            kept[0],
            images=tuple(dict.fromkeys(column for one in kept for column in one.images)),
            images_vary=any(not one or one.images_vary or one.images != kept[0].images for one in every),
            only_with_images=differ or any(one.only_with_images for one in kept),
        )

    def to_json(self) -> dict[str, list[str] | bool]:
        images = {"images": list(self.images)} if self.images else {}
        flags = {name: True for name in _FLAGS if getattr(self, name)}
        return {"parts": list(self.template.parts), "context": list(self.context), **images, **flags}

    @property
    def for_text(self) -> PromptTemplate | None:
        """The template of a prompt without images."""
        return None if self.only_with_images else self

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that it cannot be filled without, each once."""
        return tuple(dict.fromkeys(self.template.columns))

    @property
    def is_one_column(self) -> bool:
        """Whether it only names a column, or leaves the images alone, and adds no words of its own."""
        return self.template.column is not None or self.template.parts == ("",)

    def missing_in(self, record: _Cells) -> list[str]:
        """Those of its columns that the record lacks. As in `load_data`, case and spacing do not matter."""
        names = [str(key) for key in record]
        return [column for column in self.columns if find_column(column, names) is None]

    def fill(self, record: _Cells) -> str:
        """The user's message for a record, as `load_data` wrote it in training."""
        cells = {str(key): cell for key, cell in record.items()}
        names = list(cells)
        missing = self.missing_in(cells)
        if missing:
            raise ToolkitError(
                f"The prompt has {listed(names)}, but the model was trained on prompts from {str(self)!r}. "
                f"Add {listed(missing)}."
            )
        values = {column: cells.get(find_column(column, names) or "") for column in self.columns + self.context}
        context = [as_text(values[column]) for column in self.context]
        paragraphs = [self.template.fill(values), *filter(str.strip, context)]
        return "\n\n".join(filter(None, paragraphs))

    def fill_with_text(self, text: str) -> str:
        """Put a bare string into a template of one column. Text that already has the template's form stays as it is."""
        if not self.columns:
            return text or str(self)
        if len(self.columns) > 1 or self.matches(text):
            return text
        return self.template.fill({self.columns[0]: text})

    def with_marks(self, filled: str, count: int) -> str:
        """The filled template with the marks of `count` images: where it has places for as many, or else in front."""
        if not self.images:
            return IMAGE_MARK * count + filled
        marked, places = WRITTEN_MARKS.subn(IMAGE_MARK, filled)
        return marked if places == count else IMAGE_MARK * count + WRITTEN_MARKS.sub("", filled)

    @property
    def _words(self) -> list[str]:
        """Its own words before, between and after the columns."""
        words = [self._without_marks(part) for part in self.template.parts[::2]]
        return words if self.columns else [*words, ""]

    def _without_marks(self, text: str) -> str:
        return WRITTEN_MARKS.sub("", text).replace(IMAGE_MARK, "") if self.images else text

    def matches(self, text: str) -> bool:
        """Whether the text has the template's own words, in their places."""
        text = self._without_marks(text)
        template_words = self._words
        first, *middle, last = template_words
        if not "".join(template_words).strip():  # It adds nothing but blanks or line breaks.
            return text.startswith(first) and text.endswith(last) and all(gap in text for gap in middle)

        first = first.strip()
        last = last.strip()
        text = text.strip()
        has_both_ends = len(text) >= len(first) + len(last) and text.startswith(first) and text.endswith(last)
        if not has_both_ends:
            return False
        rest = text[len(first) : len(text) - len(last)]
        for words in filter(None, map(str.strip, middle)):
            if words not in rest:
                return False
            rest = rest.partition(words)[2]
        return True

    def without_its_words(self, text: str) -> str:
        """The part of a prompt between the template's first and last words. Any other text stays as it is."""
        if not self.matches(text):
            return text
        first, *_, last = self._words
        return self._without_marks(text).strip().removeprefix(first.strip()).removesuffix(last.strip())
