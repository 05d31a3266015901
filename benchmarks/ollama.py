"""A private Ollama on loopback, for benchmarks and tests."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Ollama:
    """A running Ollama. Its commands need `env`."""

    host: str
    env: dict[str, str]

    def __call__(self, modelfile: str, *requests: dict[str, Any]) -> list[Any]:
        """Create the model, and return the replies of /api/chat."""
        subprocess.run(["ollama", "create", "tuned", "-f", modelfile], env=self.env, check=True, capture_output=True)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        usual = {"model": "tuned", "stream": False, "options": {"num_thread": 1, "num_predict": 200}}
        address = f"http://{self.host}/api/chat"
        return [json.load(direct.open(address, json.dumps(usual | one).encode())) for one in requests]


@contextlib.contextmanager
def private_ollama(home: Path) -> Iterator[Ollama]:
    """Run an Ollama that keeps its models under `home`, for the length of the block."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    server = subprocess.Popen(["ollama", "serve"], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while server.poll() is None and subprocess.run(["ollama", "list"], env=env, capture_output=True).returncode:
            time.sleep(0.1)
        yield Ollama(host, env)
    finally:
        server.terminate()
        server.wait()
