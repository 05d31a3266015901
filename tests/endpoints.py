"""A stand-in for an OpenAI-style server, on a loopback port of its own."""

import contextlib
import importlib.util
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest

import nbtoolkit as nbt

needs_openai = pytest.mark.skipif(not importlib.util.find_spec("openai"), reason="openai is not installed")


class Raw(NamedTuple):
    """A reply as it is sent. A body that is not text becomes JSON."""

    status: int
    body: object = ""
    headers: dict | None = None


THROTTLED = Raw(429, {"error": {"message": "Slow down"}}, {"retry-after-ms": "1"})


def completion(content, finish_reason="stop", **fields):
    message = {"role": "assistant", "content": content, **fields}
    return Raw(200, {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]})


class Asked(NamedTuple):
    path: str
    headers: dict
    body: dict

    @property
    def prompt(self):
        """The last message's text."""
        return self.body["messages"][-1]["content"]

    @property
    def fields(self):
        """The properties of the schema that was asked for."""
        return self.body.get("response_format", {}).get("json_schema", {}).get("schema", {}).get("properties", {})


class StandIn(ThreadingHTTPServer):
    """`reply(asked)` gives the answer's text, a dict for a JSON answer, or a `Raw`. `requests` has each `Asked`."""

    request_queue_size = 64

    def __init__(self, reply):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reply = reply
        self.requests = []
        self.closing = threading.Event()
        """A reply that waits for this hangs until the block ends."""
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def endpoint(self, model="stand-in", **options):
        return nbt.Endpoint(self.url, model, **options)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        asked = Asked(self.path, {name.lower(): value for name, value in self.headers.items()}, body)
        self.server.requests.append(asked)
        reply = self.server.reply(asked)
        if not isinstance(reply, Raw):
            reply = completion(reply if isinstance(reply, str) else json.dumps(reply))
        content = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(content), **(reply.headers or {})}
        with contextlib.suppress(OSError):  # The client may have given up.
            self.send_response(reply.status)
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(reply=lambda asked: asked.prompt.upper()):
    with StandIn(reply) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
