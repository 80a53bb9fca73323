"""Sends the requests of `agspec verify` to a running server over its HTTP API, in passes without and with drafts."""

import contextlib
import json
import re
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import httpx
from google.protobuf import json_format

from agspec_adapters.client.channel import TextLostError
from agspec_adapters.client.http_channel import HttpChannel, http_client
from agspec_adapters.vllm.versions import mixes_up_sampling_options
from agspec_cli import server
from agspec_cli.verify.comparison import Logprobs, Reply
from agspec_cli.verify.traffic import Limits, Request
from agspec_proto import tags
from agspec_proto.endpoints import ModelServer, metadata
from agspec_proto.errors import UserError
from agspec_proto.v1 import engine_pb2, sessions_pb2

_COMPLETIONS = "/v1/completions"
_TIMEOUT_S = 300.0
# `read_as_prompt` lists more top tokens than a reply, so that rounding seldom moves one of a reply's off the list.
_REFERENCE_LOGPROBS = 10
_USUAL_BLOCK_SIZE = 16
# A text exceeds two KV blocks by at most this many tokens, as a long prompt's log-probabilities take much memory.
_LONGEST_TEXT = 256


@dataclass
class Answer:
    reply: Reply
    text: str = ""
    seconds: float = 0


class Server:
    """Every method raises UserError if the server does not answer, or refuses."""

    def __init__(self, address: ModelServer) -> None:
        self._address = address
        # With a salt each, the two passes get their own prefix hits, and no user is ever drafted their text.
        self._undrafted_salt = secrets.token_hex(16)
        self._drafted_salt = secrets.token_hex(16)
        with self._reporting():
            self._client = http_client(address)
            self._client.timeout = _TIMEOUT_S
            model = server.Server(address).model()
            self.model: str = model["id"]
            self.limits = self._read_limits(model.get("max_model_len") or _LONGEST_TEXT)
        self.may_mix_up_options = True  # Old vLLM mixes up requests' options, and a gateway may hide the version.
        with contextlib.suppress(httpx.HTTPError, ConnectionError, ValueError, LookupError, TypeError):
            self.may_mix_up_options = mixes_up_sampling_options(self._call("/version").json()["version"])

    def close(self) -> None:
        self._client.close()

    def encode(self, text: str) -> list[int]:
        """Returns the text's tokens. It asks for completions, as gateways often do not pass `/tokenize` on."""
        size = self.limits.max_model_len // 2
        pieces = [text[start : start + size] for start in range(0, len(text), size)]
        body = self._body(pieces, self._undrafted_salt) | {"max_tokens": 1}
        with self._reporting():
            choices = self._call(_COMPLETIONS, body).json()["choices"]
            return [token for choice in choices for token in choice["prompt_token_ids"]]

    def undrafted(self, request: Request) -> Answer:
        return self._stream(self._body(request.prompt, self._undrafted_salt) | request.options)

    def drafted(self, request: Request, secret: str, prediction: str) -> Answer:
        """Sends the request in the session that `secret` names, with `prediction` as text to draft from."""
        body = self._body(request.prompt, self._drafted_salt) | request.options
        body["vllm_xargs"] = tags.Tags(secret, "verify").as_arguments()
        body["prediction"] = {"type": "content", "content": prediction}
        return self._stream(body, tags.session_id(secret), request.abort_after)

    def read_as_prompt(self, request: Request, tokens: Sequence[int]) -> Reply:
        """Returns the log-probabilities of a reply's tokens, computed in one pass that has no drafts."""
        body = self._body([*request.prompt, *tokens], self._undrafted_salt)
        body |= {"max_tokens": 1, "prompt_logprobs": _REFERENCE_LOGPROBS}
        with self._reporting():
            rows = self._call(_COMPLETIONS, body).json()["choices"][0]["prompt_logprobs"][len(request.prompt) :]
            return Reply(list(tokens), [{int(token): each["logprob"] for token, each in row.items()} for row in rows])

    def close_session(self, secret: str) -> int:
        """Closes the session, and returns how many of the sidecar's drafted tokens were accepted in it."""
        channel = HttpChannel(self._address, tags.session_id(secret))
        with self._reporting(), contextlib.closing(channel), contextlib.suppress(TextLostError):
            session = channel.call("GetSession", sessions_pb2.GetSessionRequest(secret=secret), _TIMEOUT_S)
            channel.call("CloseSession", sessions_pb2.CloseSessionRequest(secret=secret), _TIMEOUT_S)
            return int(session.accepted_tokens)
        return 0

    def _read_limits(self, max_model_len: int) -> Limits:
        with contextlib.closing(HttpChannel(self._address, "")) as channel:
            answer = channel.post("GetStatus", {}, _TIMEOUT_S)
        status = json_format.ParseDict(answer, engine_pb2.GetStatusResponse(), ignore_unknown_fields=True)
        setup = next(iter(status.engine_setups), engine_pb2.EngineSetup())
        block_size = _USUAL_BLOCK_SIZE
        with contextlib.suppress(ConnectionError):  # A gateway may keep the metrics to itself.
            if found := re.search(r'^vllm:cache_config_info.*\bblock_size="(\d+)"', self._call("/metrics").text, re.M):
                block_size = int(found[1])
        longest = min(max_model_len - 1, 2 * block_size + _LONGEST_TEXT)  # `read_as_prompt` writes one token more.
        return Limits(setup.width, setup.drafter_depth, block_size, list(setup.graph_sizes), longest)

    def _body(self, prompt: Sequence[int] | Sequence[str], salt: str) -> dict[str, Any]:
        return {
            "model": self.model,
            "prompt": prompt,
            "temperature": 0,
            "cache_salt": salt,
            "vllm_xargs": {tags.OFF_KEY: 1},
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }

    def _stream(self, body: dict[str, Any], routing_id: str = "", abort_after: int | None = None) -> Answer:
        headers = metadata(self._address, routing_id)
        sending = self._client.stream("POST", _COMPLETIONS, json=body | {"stream": True}, headers=headers)
        answer = Answer(Reply())
        started = time.monotonic()
        with self._reporting(), sending as sent:
            _check(sent)
            for choice in _choices(sent):
                answer.text += choice["text"]
                _extend(answer.reply, choice)
                if abort_after and len(answer.reply.tokens) >= abort_after:
                    break
            else:
                if not answer.reply.end:
                    raise ConnectionError("a reply broke off")
        answer.seconds = time.monotonic() - started
        return answer

    def _call(self, route: str, body: dict[str, Any] | None = None) -> httpx.Response:
        return _check(self._client.request("POST" if body else "GET", route, json=body))

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except httpx.LocalProtocolError:  # This error's message would show the key.
            raise UserError("the API key cannot go in a header") from None
        except (httpx.HTTPError, ConnectionError) as error:
            raise UserError(f"{self._address}: {str(error) or type(error).__name__}") from error
        except (ValueError, LookupError, TypeError, json_format.ParseError) as error:
            raise UserError(f"{self._address} does not answer as vLLM does ({error!r})") from error


def _check(response: httpx.Response) -> httpx.Response:
    if response.status_code in (401, 403):
        raise ConnectionError("the API key is missing or wrong")
    if not response.is_success:
        response.read()
        raise ConnectionError(f"HTTP {response.status_code} for {response.url.path}: {response.text[:300]}")
    return response


def _choices(response: httpx.Response) -> Iterator[Mapping[str, Any]]:
    # JSON may hold characters that `iter_lines` takes for the end of a line, so the bytes are split here.
    unread = b""
    for chunk in response.iter_bytes():
        *lines, unread = (unread + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise ConnectionError(f"a request failed: {event['error']}")
                yield from event["choices"]


def _extend(reply: Reply, choice: Mapping[str, Any]) -> None:
    reply.tokens += choice.get("token_ids") or ()
    if choice.get("logprobs"):
        reply.logprobs += map(_by_token_id, choice["logprobs"]["top_logprobs"])
    if choice.get("finish_reason"):
        reply.end = f"{choice['finish_reason']} {choice.get('stop_reason')}"


def _by_token_id(logprobs: Mapping[str, float]) -> Logprobs:
    return {int(name.removeprefix("token_id:")): logprob for name, logprob in logprobs.items()}
