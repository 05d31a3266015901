"""Reading rows for a trained model by the columns that its training took, where the user names none.

`load_data` guesses the prompt and the answer from the columns' names. A trained model knows better: its prompt
template names the prompt's columns, and its labels show which column holds the answers.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import in_code, setting
from nbtoolkit.data import columns as names
from nbtoolkit.data.columns import UnclearColumns
from nbtoolkit.data.layouts.image_columns import columns_for_model, is_named_for_images
from nbtoolkit.data.prompt_template import PromptTemplate
from nbtoolkit.data.records import as_text
from nbtoolkit.data.rows import Data
from nbtoolkit.events import Listener, Note

_ROWS_INSPECTED = 200


def rows_for_model(
    source: Data | SourceForModel,
    template: PromptTemplate | None,
    needs_answers: bool,
    progress: Listener,
    labels: Sequence[str] = (),
) -> Data:
    """A Data as it is, or else the source's test rows. The warnings of reading those go to `progress`."""
    data = source if isinstance(source, Data) else source.test_rows(template, needs_answers, labels)
    for warning in () if data is source else data.origin.warnings():
        progress(Note(warning, "warning"))
    warn_of_other_images(template, progress, data)
    return data


def warn_of_other_images(template: PromptTemplate | None, progress: Listener, data: Data | None = None) -> None:
    """Warn if the rows lack the images of training, or have them otherwise. No `data` means prompts without any."""
    if template is None or not template.images or template.images_vary:
        return
    trained = f"The model was trained on images from {names.listed(template.images)}"
    read = data.origin.prompt_template.images if data and data.origin.prompt_template else ()
    if not (data and data.images):
        progress(Note(f"{trained}, but is asked without any. Add them under such a name.", "warning"))
    elif read != template.images and set(read) & set(template.images):
        advice = "To ask as in training, name its columns with " + setting("image=") + "."
        progress(Note(f"{trained}, but these rows have them from {names.listed(read)}. " + advice, "warning"))


class SourceForModel:
    """A source of rows for a model that is not loaded yet. It is read at once, so that its faults are found early.

    Args:
        read: Called as `read(needs_answers=..., **changes)`, it loads the source as `load_for` does, with these
            arguments of `load_data` changed.
        prompt: The user's own `prompt=`.
        response: The user's own `response=`.
        image: The user's own `image=`.
    """

    def __init__(
        self, read: Callable[..., Data], prompt: str | None = None, response: str | None = None, image: object = None
    ) -> None:
        self._read = read
        self._users_prompt = prompt
        self._users_response = response
        self.image = image
        """The user's `image=`, or the one that `take_images` has chosen."""
        self._detect()

    def _detect(self) -> None:
        self.detected: Data | None = None
        """The rows as they are read without a model, if the columns are clear."""
        try:
            self.detected = self._read(needs_answers=True)
            self.columns = list(self.detected.origin.columns)
        except UnclearColumns as error:
            self.columns = error.columns

    def take_images(self, template: PromptTemplate | None) -> PromptTemplate | None:
        """Read the images by the columns of training, and return the template if it is for such rows."""
        if self.image or not (template and template.images):
            return template
        has_images = bool(self.detected and self.detected.images)
        unread = self.detected[:_ROWS_INSPECTED].extras if self.detected and not has_images else []
        images = columns_for_model(template, unread, self.columns)
        if not (images or template.columns) and self.detected is None:  # Reading them names the files that are missing.
            images = tuple(filter(is_named_for_images, self.columns))
        found = self.detected and self.detected.origin.prompt_template
        if images and not (found and found.images == images):
            self.image = images
            self._read = functools.partial(self._read, image=images)
            self._detect()
        return template if images or has_images or self.detected is None else template.for_text

    def test_rows(self, template: PromptTemplate | None, needs_answers: bool, labels: Sequence[str] = ()) -> Data:
        """The prompts with their expected answers, for a model that was trained with this template and these labels."""
        template = self.take_images(template)
        detected = self.detected
        if detected is not None and _holds_conversations(detected):
            return detected

        prompt = self.prompt_argument(template)
        label_column = self._label_column(labels, prompt, is_about_images=bool(template and not template.columns))
        if label_column and (detected is None or label_column != detected.origin.answer_column):
            return self._read(needs_answers=needs_answers, prompt=prompt, response=label_column)

        if detected is not None and prompt == self._users_prompt:
            return detected
        if detected is not None and needs_answers and _is_plain_text(detected, template):
            return detected  # There are no answers to compare with, but it has a loss.
        return self._read_with_prompt(prompt, needs_answers)

    def prompt_argument(self, template: PromptTemplate | None) -> str | None:
        """The `prompt=` for `load_data`: the user's, or else that of training if the source has its columns."""
        if self._users_prompt is not None:
            return self._users_prompt
        if template is None or template.missing_in(dict.fromkeys(self.columns)):
            return None
        if not template.columns:  # Its words go with images that come without a question.
            is_asked = names.guess_column([*names.PROMPTS[:2], set(names.CONVERSATIONS)], self.columns)
            return None if is_asked or (self.detected and not self.detected.images) else _as_argument(template)
        if self.detected is not None and self.detected.origin.prompt_template == template:
            return None
        if template.context:  # Only detection adds the columns of context, such as Alpaca's "input".
            return None
        # One column is read bare. `TrainedAdapter.prompted` then fills the template where a cell lacks its form.
        return template.columns[0] if len(template.columns) == 1 else _as_argument(template)

    def _label_column(self, labels: Sequence[str], prompt: str | None, *, is_about_images: bool) -> str | None:
        """The one column that holds mostly these labels. By its name alone, "category" would win over "team"."""
        is_image_alone = is_about_images and prompt == ""
        if not (prompt or is_image_alone) and self.detected is not None:
            prompt = self.detected.origin.prompt_column
        if not ((prompt or is_image_alone) and labels) or self._users_response is not None:
            return None
        try:
            rows = self._read(needs_answers=True, prompt=prompt, response="").extras
        except ToolkitError:  # Some records are of another format, such as conversations.
            return None
        known_labels = set(labels)
        label_counts: Counter[str] = Counter()
        for cells in rows:
            label_counts.update(column for column, cell in cells.items() if as_text(cell).strip() in known_labels)
        columns = [column for column, count in label_counts.items() if 2 * count > len(rows) and not _is_id(column)]
        return columns[0] if len(columns) == 1 else None

    def _read_with_prompt(self, prompt: str | None, needs_answers: bool) -> Data:
        """Read the rows with this `prompt=`, but do not take a left-over column of metadata for their answers."""
        data = self._read(needs_answers=needs_answers, prompt=prompt)
        answer_is_guessed = self._users_response is None and prompt != self._users_prompt
        if not (answer_is_guessed and _is_only_metadata(data.origin.answer_column)):
            return data
        if needs_answers:
            advice = "Name it with " + setting("response=") + in_code(" of load_data") + "."
            raise ToolkitError(f"{data.origin.name} has no column that is clearly the answer. " + advice)
        return self._read(needs_answers=needs_answers, prompt=prompt, response="")


def _holds_conversations(data: Data) -> bool:
    """Whether the source had whole conversations, and no columns to make them of."""
    return bool(data.system_prompts) and data.origin.prompt_template is None


def _is_plain_text(data: Data, template: PromptTemplate | None) -> bool:
    """Whether the rows are texts without answers, from the template's only column."""
    text_column = data.origin.answer_column
    if template is None or len(template.columns) > 1:
        return False
    if text_column is None or data.system_prompts:
        return False
    return not template.missing_in({text_column: None})


def _is_only_metadata(column: str | None) -> bool:
    """Whether the column's name is one of metadata, and not also a usual name for answers."""
    if not column:
        return False
    return names.is_metadata(column) and not names.guess_column(names.RESPONSES, [column])


def _is_id(column: str) -> bool:
    """Whether the column numbers the rows, and so may look like labels that are numbers."""
    return names.normalize_name(column).rpartition("_")[2] in ("id", "idx", "index")


def _as_argument(template: PromptTemplate) -> str:
    """The text that `load_data` parses to this template again."""
    parts = template.template.parts
    if not any("{" in words for words in parts[::2]):
        return str(template)
    text = ""
    for place, part in enumerate(parts):
        is_column = place % 2 == 1
        text += "{" + part + "}" if is_column else part.replace("{", "{{").replace("}", "}}")
    return text
