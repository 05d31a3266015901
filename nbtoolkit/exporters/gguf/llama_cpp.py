"""Running llama.cpp's own programs: its converter, llama-quantize, and llama-server for the checks."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import PathLike, user_path
from nbtoolkit.common.messages import setting
from nbtoolkit.data.chat.template import Tools
from nbtoolkit.data.messages import ChatMessage
from nbtoolkit.hardware.memory import core_count

INSTALL = "Install llama.cpp, for example with `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`."
CONVERTER = "convert_hf_to_gguf.py"
SMALL_TYPES = (
    *("q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0"),
    *("iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
)
"""The types that llama-quantize makes without an importance matrix."""

_LOOPBACK = "127.0.0.1"
_TIMEOUT_SECONDS = 900


class LlamaFailed(ToolkitError):
    """A llama.cpp program stopped or refused. The message quotes what it printed."""


def find(program: str) -> str | None:
    """The path of one of llama.cpp's programs, or None if it is not on the PATH."""
    return shutil.which(program)


def converter_in(checkout: PathLike) -> Path:
    """The conversion script in a checkout of llama.cpp. The script's own path is accepted too."""
    given = user_path(checkout, "a checkout of llama.cpp")
    script = given if given.name == CONVERTER else given / CONVERTER
    if not script.is_file():
        raise ToolkitError(
            setting("llama_cpp") + f" is {checkout}, which has no {CONVERTER}. Give the folder of llama.cpp's source."
        )
    return script.absolute()


def convert(script: Path, folder: Path, file: Path, precision: str) -> None:
    """Have the conversion script write the merged model in `folder` as the GGUF `file`."""
    result = _run(sys.executable, script, folder.absolute(), "--outfile", file.absolute(), "--outtype", precision)
    if result.returncode or not file.is_file():
        raise LlamaFailed(
            f"{script} could not convert the model: {_error_in(result.stdout)} Update the checkout, and install what "
            "the script imports."
        )


def quantize_file(source: Path, target: Path, precision: str) -> None:
    """Have llama-quantize write a copy of a GGUF file in one of `SMALL_TYPES`."""
    result = _run(find("llama-quantize"), source.absolute(), target.absolute(), precision.upper(), core_count())
    if result.returncode or not target.is_file():
        problem = f"llama-quantize could not make {precision.upper()}: {_error_in(result.stdout)}"
        without_it = setting('precision="q8_0"', verb="export with")
        raise LlamaFailed(f"{problem} Check the free disk space and update llama.cpp, or " + without_it + ".")


def _run(*command: object) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)


@dataclass(frozen=True)
class Server:
    """A client of the llama-server that `serving` has started."""

    port: int
    key: str

    def prompt_ids(self, messages: list[ChatMessage], tools: Tools = None) -> list[int]:
        """The token ids that the file's own chat template and vocabulary make of a conversation."""
        text = self.ask("/apply-template", {"messages": messages, "tools": tools or []})["prompt"]
        return list(self.ask("/tokenize", {"content": text, "add_special": True})["tokens"])

    def greedy(self, prompt: list[int], limit: int) -> list[int]:
        """The greedy answer to a prompt: at most `limit` tokens, with the end token if it gets that far."""
        # The server fails on an answer that is not valid UTF-8. An empty stop word leaves it no text to fail on.
        options = {"n_predict": 1, "stop": [""], "temperature": 0, "repeat_penalty": 1, "return_tokens": True}
        answer: list[int] = []
        for _ in range(limit):
            # Build 9222 aborts when a recurrent model's cache has to go back, as for a prompt that comes twice.
            reply = self.ask("/completion", {"prompt": prompt + answer, "cache_prompt": bool(answer), **options})
            answer += reply["tokens"]
            if reply.get("stop_type") == "eos":
                break
        return answer

    def greedy_with_images(self, messages: list[ChatMessage], tools: Tools, limit: int) -> tuple[list[int], int]:
        """The greedy answer to a conversation with OpenAI's image parts, and the number of tokens in its prompt."""
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        prompt = {
            "prompt_string": self.ask("/apply-template", {"messages": messages, "tools": tools or []})["prompt"],
            "multimodal_data": [part["image_url"]["url"].partition(",")[2] for part in parts if "image_url" in part],
        }
        options = {"n_predict": limit, "temperature": 0, "repeat_penalty": 1, "return_tokens": True}
        reply = self.ask("/completion", {"prompt": prompt, "cache_prompt": False, **options})
        return list(reply["tokens"]), int(reply["tokens_evaluated"])

    def ask(self, route: str, body: Mapping[str, object] | None = None) -> dict[str, Any]:
        """Send a request, which is a POST if it has a body, and return the JSON of the reply."""
        method = "POST" if body else "GET"
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        # http.client, unlike the higher libraries, never hands a local request to a proxy.
        connection = http.client.HTTPConnection(_LOOPBACK, self.port, timeout=_TIMEOUT_SECONDS)
        with contextlib.closing(connection):
            try:
                connection.request(method, route, json.dumps(body) if body else None, headers)
                reply = connection.getresponse()
                content = reply.read()
            except (OSError, http.client.HTTPException) as error:
                raise LlamaFailed(f"llama-server did not answer: {error}.") from error
        if reply.status != http.client.OK:
            raise LlamaFailed(f"llama-server refused {route}: {_error_in(content)}")
        return json.loads(content)

    def is_ready(self) -> bool:
        """Whether the server has loaded its model."""
        try:
            return bool(self.ask("/health"))
        except LlamaFailed:
            return False


@contextlib.contextmanager
def serving(file: Path, context: int, projector: Path | None = None) -> Iterator[Server]:
    """Run llama-server on the CPU for the length of the block, with room for `context` tokens.

    Only this process can use it: it listens on loopback and wants a key.
    """
    with socket.create_server((_LOOPBACK, 0)) as probe:
        _, free_port = probe.getsockname()
    server = Server(free_port, secrets.token_hex(16))
    # Variables with that prefix would set other options, such as a model to download.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    environment["LLAMA_API_KEY"] = server.key
    command = _server_command(file, server.port, context)
    if projector:
        command += ["--mmproj", str(projector.absolute()), "--no-mmproj-offload", "--no-warmup"]
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        except OSError as error:
            raise LlamaFailed(f"llama-server cannot be started: {error}.") from error
        try:
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise LlamaFailed(f"llama-server did not load it: {_error_in(log.read())}")
                time.sleep(0.05)
            yield server
        finally:
            process.kill()
            process.wait()


def _server_command(file: Path, port: int, context: int) -> list[str]:
    options = {
        "-m": file.absolute(),
        "--host": _LOOPBACK,
        "--port": port,
        "-c": context,
        "-np": 1,  # One request at a time.
        "-ngl": 0,  # No layer on a GPU.
        "-t": os.environ.get("OMP_NUM_THREADS") or core_count(),
    }
    command = [str(find("llama-server")), "--jinja", "--no-webui"]
    for option, value in options.items():
        command += [option, str(value)]
    return command


def _error_in(output: bytes) -> str:
    """A sentence from a program's output: its first two lines about an error, or else its last two."""
    lines = output.decode(errors="replace").strip().splitlines()
    errors = [line for line in lines if "error" in line.lower() or "failed" in line.lower()]
    return " ".join(errors[:2] or lines[-2:])[:400].rstrip(".") + "."
