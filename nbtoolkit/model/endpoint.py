"""`Endpoint`: a model behind an OpenAI-style API. The `openai` client sends the requests and tries them again.

That client reads keys, an organisation and further headers from the environment, and follows redirects. So it never
gets the user's key: `_Session` removes all but a few headers from each request, and then adds the key itself.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import json
import os
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from nbtoolkit.common.errors import ToolkitError, count, positive, text
from nbtoolkit.common.files import JsonObject
from nbtoolkit.common.messages import if_offered, setting
from nbtoolkit.data.chat.answers import Answer, apart
from nbtoolkit.data.chat.template import with_parsed_arguments, wrapped
from nbtoolkit.data.images import IMAGE_MARK, images_in
from nbtoolkit.data.messages import THINK, THINK_END, ChatMessage
from nbtoolkit.data.records import as_text, shortened, to_json
from nbtoolkit.data.thumbnails import data_url
from nbtoolkit.events import Listener, Note, Progress
from nbtoolkit.installing import features
from nbtoolkit.model.generation import Conversation

if TYPE_CHECKING:
    from openai import APIStatusError, AsyncOpenAI

_SENT_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-length", "content-type"}
# These statuses, and those from 500 on, may be about one request alone. Any other would meet all requests.
_REJECTIONS = (400, 413, 422)
_REQUEST_TIMEOUT = 408
# After so many neighbouring requests without an answer, the fault is taken to be the server's.
_FAILURES_IN_A_ROW = 8
# A shorter key, such as the "EMPTY" of vLLM's examples, may be a word of an answer.
_SHORTEST_SECRET = 12
# The values of finish_reason by which servers say that an answer ran out of tokens, or that they broke it off.
_OUT_OF_TOKENS = ("length", "model_length", "max_tokens")
_BROKEN_OFF = ("abort", "error", "insufficient_system_resource")
_POLL_SECONDS = 0.05
# Some services take a schema as a hint. A teacher's reply is still of use if it breaks only these of its rules.
_MINOR_RULES = ("minItems", "maxItems", "additionalProperties")
# Services limit the size of a request, and scale larger pictures down anyway. Small ones are sent as PNG.
_LONGEST_SIDE = 2048
_LONGEST_LOSSLESS_SIDE = 1024
_CODE_FENCE = re.compile(r"\A```(?:json)?\s*|\s*```\Z")
_LONG_RUN_AS_IN_A_KEY = re.compile(r"[^\W_]{20}")


class NoAnswer(Answer):
    """The empty answer to a request that failed. It is not kept, so that the same call asks again."""

    def __new__(cls, cause: str) -> NoAnswer:
        return super().__new__(cls)

    def __init__(self, cause: str) -> None:
        super().__init__()
        self.cause = cause


def check_failures(answers: Sequence[Answer], progress: Listener) -> None:
    """Warn of the requests that failed, or raise if all of them did."""
    causes = [answer.cause for answer in answers if isinstance(answer, NoAnswer)]
    if causes and len(causes) == len(answers):
        raise ToolkitError(causes[0])
    if causes:
        progress(Note(f"{len(causes):,} of {len(answers):,} requests got no answer. " + causes[0], "warning"))


class _Rejection(NoAnswer):
    """A server that works has turned this request down, such as for its length."""


class Manner(NamedTuple):
    """How a conversation is to be answered."""

    schema: JsonObject | None = None
    temperature: float = 0
    top_p: float = 1
    seed: int | None = None


class Query(NamedTuple):
    """One request. Its `limit` is in tokens."""

    conversation: Conversation
    limit: int
    manner: Manner = Manner()


Keep = Callable[[int, Answer], None]
"""Gets a query's index and its answer, as soon as that has come."""


@dataclass(frozen=True)
class Endpoint:
    """A model behind an OpenAI-style API: vLLM, Ollama, llama-server or a paid service.

    `generate`, `classify` and `synthesize` take it in a Model's place, and `evaluate` as its `judge` or `against`.

    url: the API's address. One without a path gets "/v1". Nothing is sent anywhere else.
    model: the name under which the server knows the model.
    key_variable: the name of the environment variable that holds the key. Without it, no key is sent.
    concurrency: how many requests run at a time.
    timeout: the seconds to wait for one answer.
    retries: how often a request is tried again after throttling, a timeout or an error of the server.

    >>> teacher = nbt.Endpoint("https://granite.apps.example.com/v1", "granite", key_variable="GRANITE_KEY")
    """

    url: str
    model: str
    key_variable: str | None = None
    _: KW_ONLY
    concurrency: int = 8
    timeout: float = 600
    retries: int = 5

    def __post_init__(self) -> None:
        object.__setattr__(self, "url", _checked_url(self.url))
        text("the name under which the server knows the model")("The endpoint's model", self.model)
        _check_variable(self.key_variable)
        count("concurrency", self.concurrency)
        positive("timeout", self.timeout)
        count("retries", self.retries, least=0)

    def ask(
        self,
        queries: Sequence[Query],
        progress: Listener,
        keep: Keep = lambda *_: None,
        *,
        places: Sequence[int] | None = None,
        is_lenient: bool = False,
    ) -> list[Answer]:
        """The answer to each query, or a `NoAnswer`. `keep` is called in another thread.

        `places` are the queries' indices in a job whose other queries have their answers. If `is_lenient`, a reply
        may have further fields than its schema, and lists of another length.
        """
        features.require("openai", "An Endpoint")
        if any(query.manner.schema is not None for query in queries):
            features.require("jsonschema", "A schema for an Endpoint")
        session = _Session(self, keep, places or range(len(queries)), is_lenient)
        # A notebook's thread has an event loop already, and must stay free to draw and to take an interrupt.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            try:
                job = pool.submit(asyncio.run, session.run(queries))
                shown = -1
                while not concurrent.futures.wait([job], _POLL_SECONDS).done:
                    if shown != len(session.answers):
                        shown = len(session.answers)
                        progress(Progress("Generating", shown, len(queries)))
            finally:
                session.stop.set()
        job.result()
        progress(Progress("Generating", len(queries), len(queries)))
        if left_out := sorted(session.refused_fields - {"max_tokens"}):
            progress(Note(f"{self.model} takes no {' or '.join(left_out)}, so its own default holds.", "warning"))
        return [session.answers[index] for index in range(len(queries))]


def _checked_url(url: object) -> str:
    """The address without a closing slash or route. No error quotes it, because a wrong one may hold a secret."""
    try:
        parts = urlsplit(url.strip() if isinstance(url, str) else "")
        is_address = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address or re.search(r"\s", parts.geturl()):
        raise ToolkitError("An endpoint's URL must begin with http:// or https://, as http://localhost:8000/v1 does.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ToolkitError(
            'An endpoint\'s URL must have no password and nothing after a "?". Put the key into an environment '
            "variable, and give that variable's name."
        )
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1").geturl()


def _check_variable(name: object) -> None:
    """Refuse what may be the key itself, without quoting it."""
    if name is None or (isinstance(name, str) and name in os.environ):
        return
    is_name = isinstance(name, str) and name.isidentifier()
    if not is_name or _LONG_RUN_AS_IN_A_KEY.search(str(name)) or name in os.environ.values():
        raise ToolkitError(
            "The key's variable must be the name of an environment variable, such as TEACHER_KEY, and not the key "
            "itself. Set that variable, and give its name."
        )


def _key_in(variable: str | None) -> str:
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        fault = "has characters that no key has" if key else "is not set"
        raise ToolkitError(f"The environment variable {variable} {fault}. Put the endpoint's key into it.")
    return key


def _pattern_of(key: str) -> re.Pattern[str]:
    """It matches the key, also where JSON has escaped some of its characters."""
    spellings = (
        one if one.isalnum() else rf"(?:\\{{0,3}}{re.escape(one)}|\\{{1,2}}u(?i:{ord(one):04x}))" for one in key
    )
    return re.compile("".join(spellings))


class _Session:
    """The requests of one call. `run` fills `answers`, and drops the open requests as soon as `stop` is set."""

    def __init__(self, endpoint: Endpoint, keep: Keep, places: Sequence[int], is_lenient: bool) -> None:
        self.answers: dict[int, Answer] = {}
        self.stop = threading.Event()
        self.refused_fields: set[str] = set()
        self._endpoint = endpoint
        self._keep = keep
        self._key = _key_in(endpoint.key_variable)
        self._key_pattern = _pattern_of(self._key)
        self._places = places
        self._failed_places: set[int] = set()
        self._has_answered = list(places) != list(range(len(places)))  # In an earlier call.
        self._waived_rules = _MINOR_RULES if is_lenient else ()

    async def run(self, queries: Sequence[Query]) -> None:
        import openai

        endpoint = self._endpoint
        waiting = enumerate(queries)

        async def work(client: AsyncOpenAI) -> None:
            for index, query in waiting:
                self.answers[index] = answer = await self._answer(client, query)
                if isinstance(answer, NoAnswer):
                    self._count_failure(self._places[index], answer)
                else:
                    self._has_answered = True
                    self._keep(index, answer)

        # A proxy of the environment would read plain HTTP. With HTTPS it only carries the encrypted connection.
        transport = openai.DefaultAsyncHttpxClient(
            follow_redirects=False,
            trust_env=endpoint.url.startswith("https:"),
            event_hooks={"request": [self._set_headers]},
        )
        async with openai.AsyncOpenAI(
            base_url=endpoint.url,
            api_key="unused",
            http_client=transport,
            max_retries=endpoint.retries,
            timeout=openai.Timeout(endpoint.timeout, connect=min(endpoint.timeout, 10)),
        ) as client:
            workers = {asyncio.create_task(work(client)) for _ in range(endpoint.concurrency)}
            running = workers
            try:
                while running and not self.stop.is_set():
                    ended, running = await asyncio.wait(running, timeout=_POLL_SECONDS, return_when="FIRST_COMPLETED")
                    await asyncio.gather(*ended)
            finally:
                for worker in running:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)

    def _count_failure(self, place: int, answer: NoAnswer) -> None:
        """End the job where many neighbours have failed. Scattered failures are no neighbours when asked again."""
        if isinstance(answer, _Rejection) and self._has_answered:
            return
        self._failed_places.add(place)
        if all(place - back in self._failed_places for back in range(_FAILURES_IN_A_ROW)):
            raise ToolkitError(answer.cause)

    async def _set_headers(self, request: Any) -> None:  # Its class depends on the client's release.
        for name in set(request.headers) - _SENT_HEADERS:
            del request.headers[name]
        request.headers["User-Agent"] = "nbtoolkit"
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    async def _answer(self, client: AsyncOpenAI, query: Query) -> Answer:
        import openai

        url = self._endpoint.url
        body = self._body(query)
        try:
            return self._read(await client.post("/chat/completions", body=body, cast_to=str), query.manner.schema)
        except openai.APITimeoutError:
            advice = if_offered("timeout", " Raise the Endpoint's " + setting("timeout") + " or lower its concurrency.")
            return NoAnswer(f"{url} did not answer within {self._endpoint.timeout:g} s." + advice)
        except openai.APIConnectionError as error:
            cause = self._quoted(error.__cause__ or error)
            problem = f"Cannot reach {url}: {cause}. Check the address, and that the server runs."
        except openai.APIStatusError as error:
            # OpenAI's reasoning models refuse these fields, and name the one at fault.
            field = str(error.param)
            if field in body.keys() & {"max_tokens", "temperature", "top_p"} and "unsupported" in str(error.code):
                self.refused_fields.add(field)
                return await self._answer(client, query)
            problem = self._explained(error)
            if error.status_code in _REJECTIONS:
                return _Rejection(problem)
            if error.status_code == _REQUEST_TIMEOUT or error.status_code >= 500:
                return NoAnswer(problem)
        raise ToolkitError(problem)  # Out here, it has no link to the client's error, which may quote the key.

    def _body(self, query: Query) -> JsonObject:
        conversation, limit, manner = query
        schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": manner.schema}}
        body = {
            "model": self._endpoint.model,
            "messages": list(map(_as_sent, conversation.messages)),
            "max_completion_tokens" if "max_tokens" in self.refused_fields else "max_tokens": limit,
            "temperature": manner.temperature,
            "top_p": manner.top_p if manner.temperature else None,
            "seed": manner.seed,
            "tools": list(map(wrapped, conversation.tools or ())) or None,
            "response_format": None if manner.schema is None else schema,
        }
        return {name: value for name, value in body.items() if value is not None and name not in self.refused_fields}

    def _read(self, reply: str, schema: JsonObject | None) -> Answer:
        """The answer in a server's reply. Under a schema, it fits or was cut."""
        if len(self._key) >= _SHORTEST_SECRET:
            reply = self._key_pattern.sub("[key]", reply)
        try:
            # Half a character could not be saved.
            choice = json.loads(to_json(json.loads(reply)["choices"][0]).encode(errors="replace"))
            message = choice["message"]
            content = message.get("content") or ""
            if isinstance(content, list):
                content = "".join(part.get("text", "") for part in content)
            reasoning, content = apart(content.strip())
            reasoning = (message.get("reasoning_content") or message.get("reasoning") or reasoning).strip()
            calls = with_parsed_arguments({"tool_calls": message.get("tool_calls") or []})["tool_calls"]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            problem = f"{self._endpoint.url} is no OpenAI-style API: it replied {self._quoted(reply)!r}."
            return NoAnswer(problem + " Check the address, which usually ends in /v1.")
        finish_reason = str(choice.get("finish_reason")).lower()
        if finish_reason in _BROKEN_OFF:
            return NoAnswer(f"{self._endpoint.url} broke an answer off, with the finish_reason {finish_reason!r}.")
        was_cut = finish_reason in _OUT_OF_TOKENS
        was_refused = finish_reason == "content_filter" or bool(message.get("refusal"))
        if was_refused:
            content = ""
        elif schema is not None:
            content = _CODE_FENCE.sub("", content)
            if _fits(content, schema, self._waived_rules):
                was_cut = was_cut and content[-1].isdigit()  # Only a number can look whole without being so.
            elif not was_cut:
                problem = f"The answer of {self._endpoint.model} does not fit the schema: {self._quoted(content)!r}."
                return NoAnswer(problem + " The server must support a response_format of json_schema.")
        answer = Answer(f"{THINK}{reasoning}{THINK_END}{content}" if reasoning else content)
        answer.reasoning, answer.content, answer.tool_calls = reasoning, content, calls
        answer.was_cut, answer.was_refused = was_cut, was_refused
        return answer

    def _explained(self, error: APIStatusError) -> str:
        endpoint = self._endpoint
        status = error.status_code
        said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        key_advice = "Put the key into an environment variable, and give that variable's name."
        if endpoint.key_variable:
            key_advice = f"Check the key in {endpoint.key_variable}."
        advice = {
            401: key_advice,
            403: key_advice,
            404: f"Check the address, which usually ends in /v1, and the model's name, {endpoint.model!r}.",
            429: "It kept throttling. Check your quota, or try again later with fewer requests at a time.",
        }.get(status, "")
        if 300 <= status < 400:
            said = f"a redirect to {error.response.headers.get('location')}"
            advice = "Redirects are not followed. If you trust that address, give it as the URL."
        return f"{endpoint.url} replied with status {status}: {self._quoted(said or 'no reason')}. {advice}".strip()

    def _quoted(self, said: object) -> str:
        """What a server or the client said, on one short line and without the key."""
        words = self._key_pattern.sub("[key]", str(said)) if self._key else str(said)
        return shortened("".join(filter(str.isprintable, " ".join(words.split()))), width=300).rstrip(".")


def _fits(content: str, schema: JsonObject, waived_rules: Sequence[str]) -> bool:
    """Whether a text is JSON of this schema. A reference to another document is not fetched, and fits nothing."""
    import jsonschema
    import referencing.exceptions

    validator = jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())
    try:
        return all(error.validator in waived_rules for error in validator.iter_errors(json.loads(content)))
    except (ValueError, RecursionError, referencing.exceptions.Unresolvable):
        return False


def _as_sent(message: ChatMessage) -> JsonObject:
    """A message with the API's fields alone. The arguments of its calls are JSON text there."""
    sent: JsonObject = {name: message[name] for name in ("role", "content", "name", "tool_call_id") if name in message}
    if message.get("images"):
        sent["content"] = _parts_of(message)
    for call in message.get("tool_calls", ()):
        function = call["function"] | {"arguments": as_text(call["function"]["arguments"])}
        sent.setdefault("tool_calls", []).append(call | {"function": function})
    return sent


def _parts_of(message: ChatMessage) -> list[JsonObject]:
    """A message's texts and images in their order, as the API's content parts."""
    first, *later = message["content"].split(IMAGE_MARK)
    parts: list[JsonObject] = [{"type": "text", "text": first}]
    for image, words in zip(images_in([message]), later, strict=True):
        url = data_url(image, _LONGEST_SIDE, is_lossless=max(image.size) <= _LONGEST_LOSSLESS_SIDE)
        parts += [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": words}]
    return [part for part in parts if part.get("text") != ""]
