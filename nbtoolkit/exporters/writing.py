"""An export from start to end: check the options and the path, write the files, compare them with the trained model.

`export` leaves the result on disk. `upload` writes the same folders to a scratch place, and sends them to the Hub.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from nbtoolkit import hardware
from nbtoolkit.adapters.model_card import one_line
from nbtoolkit.common.errors import ToolkitError, flag, not_one_of, switch
from nbtoolkit.common.files import PathLike, cache_directory, scratch_folder, staged, user_path
from nbtoolkit.common.messages import setting
from nbtoolkit.common.names import DTYPES, as_name
from nbtoolkit.common.units import format_bytes
from nbtoolkit.data import Data
from nbtoolkit.data.records import counted, shortened
from nbtoolkit.data.trained_columns import SourceForModel
from nbtoolkit.events import Listener, Note, Progress
from nbtoolkit.exporters import checks, folders
from nbtoolkit.exporters.destination import require_free
from nbtoolkit.exporters.gguf.file import DIRECT_TYPES
from nbtoolkit.exporters.gguf.llama_cpp import INSTALL, SMALL_TYPES, converter_in, find
from nbtoolkit.exporters.gguf.writing import GgufExport
from nbtoolkit.exporters.source import ExportSource, open_export_source
from nbtoolkit.model.schemas import schema_as_dict
from nbtoolkit.runs.folder import ADAPTER_WEIGHTS
from nbtoolkit.step.cpu import tuned_heap

FORMATS = ("adapter", "merged", "gguf")
BASES = ("trained", "original")
_PRECISIONS = {"merged": DTYPES, "gguf": (*DIRECT_TYPES, *SMALL_TYPES)}
# Each format also accepts the other's names for the same dtypes.
_PRECISION_ALIASES = {"merged": {"f16": "fp16", "f32": "fp32"}, "gguf": {"fp16": "f16", "fp32": "f32"}}
_USE_ANOTHER_FORMAT = setting('format="merged"', verb="use") + ' or "gguf"'

_UPLOAD_FORMATS = ("adapter", "merged")
# These files of an earlier upload would be read in place of the new ones. The repository's history keeps them.
_SUPERSEDED_FILES = [
    "adapter_config.json",
    "adapter_model.safetensors",
    "nbtoolkit.json",
    "model*.safetensors*",
    "config.json",
]
_LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN, with a token that may write."


def export(
    given: object,
    path: PathLike,
    progress: Listener,
    changes: Mapping[str, object],
    *,
    format: str | None,
    precision: str | None = None,
    base: str = "trained",
    overwrite: bool = False,
    check: bool = True,
    check_data: Data | SourceForModel | None = None,
    llama_cpp: PathLike | None = None,
    schema: object = None,
) -> Path:
    """Export a Model, a Run, a run's folder or an adapter to `path`. `nbtoolkit.export` describes the arguments."""
    target = user_path(path, 'a file or folder, such as "tuned" or "tuned.gguf"')
    if not str(target).isprintable():
        raise ToolkitError(f"The path is {path!r}, but must name a file or folder without control characters.")
    overwrite = switch("overwrite", overwrite)
    check = switch("check", check)
    format = _checked_format(format, target, path)
    if base not in BASES:
        raise not_one_of("base", base, BASES)
    precision = _checked_precision(format, precision)
    converter = None if llama_cpp is None else _checked_converter(format, llama_cpp)
    if check_data is not None:
        _require_runnable(format)
    card_schema = None if schema is None else schema_as_dict(schema)

    with open_export_source(given, progress, changes) as source, hardware.explained(), tuned_heap(frugal=True):
        source.schema = card_schema
        # A link is written through, so the export lands on the disk that it names.
        real_path = Path(os.path.realpath(target))
        require_free(real_path, source, is_folder=format != "gguf", overwrite=overwrite)
        prompts = None if check_data is None else checks.prompts_of(source, check_data, progress)

        if format == "gguf":
            precision = precision or "f16"
            gguf = GgufExport(source, real_path, progress, base, overwrite=overwrite, check=check, converter=converter)
            command = gguf.write(precision)
            progress(Note(f"Wrote {precision.upper()} to {_with_size(real_path)}. To use it in Ollama: {command}"))
        else:
            _write_folder(source, real_path, progress, format, precision=precision, base=base, check=check)
            written = "adapter" if format == "adapter" else "merged model"
            progress(Note(f"Wrote the {written} to {_with_size(target)}. Its README.md says how to serve it."))

        if source.model and format == "adapter":
            source.model.note_adapter_export(str(real_path), real_path / ADAPTER_WEIGHTS)
        _say_how_to_prompt(source, format, progress)
        if prompts:
            checks.report_agreement(source, real_path, prompts, progress)
    return target


def upload(given: object, repository: str, progress: Listener, *, format: str, private: bool, token: str | None) -> str:
    """Send an adapter or a merged model to the Hugging Face Hub, and return the repository's address."""
    from huggingface_hub import HfApi, get_token

    if format not in _UPLOAD_FORMATS:
        raise not_one_of("upload format", format, _UPLOAD_FORMATS)
    flag("private", private)
    _require_repository_name(repository)
    token = token or get_token()
    if not token:
        raise ToolkitError(f"Uploading needs a Hugging Face token. {_LOG_IN}")
    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"), token=token)

    # The scratch folder is under the cache, because the system's temporary folder is often small or in RAM.
    with open_export_source(given, progress, {}) as source, scratch_folder(cache_directory()) as scratch:
        with _upload_errors(repository, token):
            address = api.create_repo(repository, private=private, exist_ok=True)
            is_private = api.model_info(address.repo_id).private
        if private and not is_private:
            way_out = "Choose another name, or publish there with " + setting("private=False") + "."
            raise ToolkitError(f"{address.repo_id} already exists and is public, so nothing was uploaded. " + way_out)
        if is_private and not private:
            progress(Note(f"{address.repo_id} already exists and stays private; its settings page changes that."))

        source.is_for_upload = True
        _write_folder(source, scratch / format, progress, format, precision=None, base="trained", check=True)
        progress(Note(_describe_upload(source, format)))
        progress(Progress("Uploading", 0, None))
        with _upload_errors(repository, token):
            api.upload_folder(
                repo_id=address.repo_id,
                folder_path=scratch / format,
                commit_message=f"Upload the {format} weights",
                delete_patterns=_SUPERSEDED_FILES,
            )
        if source.model and format == "adapter":
            source.model.note_adapter_export(str(address), None)
    progress(Note(f"Uploaded to {address} ({'private' if is_private else 'public'})."))
    return str(address)


def _write_folder(
    source: ExportSource, path: Path, progress: Listener, format: str, *, precision: str | None, base: str, check: bool
) -> None:
    """Write an adapter or a merged model, which takes the place of `path` only after its check."""
    if format == "adapter":
        with staged(path) as scratch:
            folders.write_adapter(source, scratch, progress)
            if check:
                checks.check_adapter(source, scratch, progress)
        folders.remember_base(source, path)
    else:
        with staged(path) as scratch:
            folders.write_merged(source, scratch, progress, precision=precision or source.merged_dtype, base=base)
            if check:
                checks.check_merged(source, scratch, progress, base=base)


# The options of an export


def _checked_format(format: str | None, target: Path, as_given: PathLike) -> str:
    """The format that was asked for, or else the one that the path suggests."""
    is_named_gguf = target.suffix.lower() == ".gguf"
    if format is None:
        return "gguf" if is_named_gguf else "merged"
    if format not in FORMATS:
        raise not_one_of("format", format, FORMATS)
    if is_named_gguf and format != "gguf":
        raise ToolkitError(
            f"The format {format!r} is a folder, and {as_given} names a GGUF file. Change one of the two."
        )
    return format


def _checked_precision(format: str, precision: str | None) -> str | None:
    """The precision under the name that this format has for it. None leaves the format its default."""
    if precision is None:
        return None
    if format == "adapter":
        way_out = "Leave " + setting("precision") + " out, or " + _USE_ANOTHER_FORMAT + "."
        raise ToolkitError("An adapter is always stored in fp32. " + way_out)
    name = str(as_name(precision)).lower()
    name = _PRECISION_ALIASES[format].get(name, name)
    if name not in _PRECISIONS[format]:
        raise not_one_of(f"{format} precision", precision, _PRECISIONS[format])
    return name


def _checked_converter(format: str, checkout: PathLike) -> Path:
    """The conversion script in a checkout of llama.cpp."""
    converter = converter_in(checkout)
    if format != "gguf":
        raise ToolkitError(setting("llama_cpp") + f" is for a GGUF file, and the format is {format!r}. Leave it out.")
    return converter


def _require_runnable(format: str) -> None:
    """Refuse `check_data` for an export that cannot be asked for its answers."""
    if format == "adapter":
        way_out = "Leave " + setting("check_data") + " out, or " + _USE_ANOTHER_FORMAT + "."
        raise ToolkitError("An adapter is exported unchanged. " + way_out)
    if format == "gguf" and not find("llama-server"):
        raise ToolkitError(setting("check_data") + f" needs llama-server on the PATH to run the file. {INSTALL}")


def _require_repository_name(repository: str) -> None:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repository or "")
    except ValueError:
        raise ToolkitError(f'The repository is {repository!r}, but must be a name like "account/model".') from None


# What the user is told


def _with_size(path: Path) -> str:
    files = path.iterdir() if path.is_dir() else [path]
    size = sum(file.stat().st_size for file in files)
    return f"{path} ({format_bytes(size)})"


def _say_how_to_prompt(source: ExportSource, format: str, progress: Listener) -> None:
    """Point out the prompt template of training, which no other program fills."""
    template = source.trained.worded_template
    if not template:
        return
    has_columns = source.trained.prompt_template and source.trained.prompt_template.columns
    own_text = ", with your own text in place of each {column}" if has_columns else ""
    programs = "Ollama and llama.cpp" if format == "gguf" else "transformers and vLLM"
    progress(
        Note(
            f"The model was trained on prompts of the form {one_line(template)}. {programs} do not fill that "
            f"template: write {source.trained.templated_messages} so{own_text}."
        )
    )


def _describe_upload(source: ExportSource, format: str) -> str:
    """Say what an upload holds, with every text of the training rows that is in it."""
    trained = source.trained
    template = trained.prompt_template
    texts = []
    if trained.system:
        texts.append(f"the system prompt {shortened(trained.system)!r}")
    if trained.worded_template:
        texts.append(f"the prompt template {shortened(trained.worded_template)!r}")
    if template and (template.context or format == "adapter"):
        columns = template.columns + template.context + template.images
        texts.append(f"the names of the prompt's columns ({', '.join(columns)})")
    if source.recipe.new_tokens:
        texts.append(f"the {counted(len(source.recipe.new_tokens), 'new token')}")
    of_the_rows = f" To prompt it as in training, they hold {'; '.join(texts)}." if texts else ""
    return (
        f"The upload has the {format} weights, the tokenizer with its chat template, the settings and a model card."
        f"{of_the_rows} No rows, labels or tool schemas are sent, though weights can repeat what they were trained on."
    )


@contextlib.contextmanager
def _upload_errors(repository: str, token: str) -> Iterator[None]:
    """Turn the errors of the Hub's client into a ToolkitError that never shows the token."""
    try:
        yield
    except Exception as error:  # The client raises those of its HTTP library as well as its own.
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) in (401, 403):
            raise ToolkitError(f"The Hub does not let this token write to {repository}. {_LOG_IN}") from None
        without_token = str(error).replace(token, "…")
        cause = " ".join(without_token.split())[:300].rstrip(".")
        raise ToolkitError(f"Cannot upload to {repository}: {cause}. Check the network, and try again.") from None
