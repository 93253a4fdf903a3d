"""OpenAI's chat and completions requests."""

import base64
from collections.abc import Mapping
from typing import Any

import msgspec

from evalkit.plugin import (
    Api,
    EvalkitError,
    Image,
    Launch,
    Message,
    Parser,
    Reply,
    Request,
    Server,
    Target,
    Turn,
    option,
)

from .bundled import bundled_server
from .lenient_json import error_message, loads
from .openai_reply import OpenAIParser
from .server_metrics import SERVER_METRICS

_CHAT, _COMPLETIONS = "/chat/completions", "/completions"
_CAPS = ("max_completion_tokens", "max_tokens")
_SAME_NAME = (
    *("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("min_tokens", "stop", "stop_token_ids", "allowed_token_ids"),
)


def _part(part: str | Image | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(part, Image):
        return {
            "type": "image_url",
            "image_url": {"url": f"data:{part.media_type};base64,{base64.b64encode(part.data).decode()}"},
        }
    return {"type": "text", "text": part} if isinstance(part, str) else part


def _message(message: Message) -> dict[str, Any]:
    plain = all(isinstance(part, str) for part in message.parts)
    content = None if message.content is None else message.text if plain else [_part(part) for part in message.parts]
    return {"role": message.role, "content": content, **message.fields}


def _whole_number(value: Any) -> int | None:
    return value if type(value) is int and 0 < value < 2**40 else None


class OpenAI(Api):
    """OpenAI's chat and completions, as vLLM, SGLang, llama.cpp and most others serve them."""

    key_variable = "OPENAI_API_KEY"
    known_metrics = SERVER_METRICS

    stream: bool = option(True, "Stream replies, which gives TTFT and the gaps. On by default.")
    apply_chat_template: bool | None = option(
        None, "Send chat messages, not plain text. On unless the URL is that of completions."
    )
    ignore_eos: bool = option(False, "Ask the server to go on to the output cap.")
    temperature: float = option(0.0, "Always sent. Default: 0.", minimum=0)
    top_p: float | None = option(None, "Sent if given.", minimum=0, maximum=1)
    top_k: int | None = option(None, "Sent if given.", minimum=-1)
    frequency_penalty: float | None = option(None, "Sent if given.")
    presence_penalty: float | None = option(None, "Sent if given.")
    repetition_penalty: float | None = option(None, "Sent if given.", minimum=0)
    min_tokens: int | None = option(None, "The least output.", minimum=0)
    n_choices: int | None = option(None, "Choices for each request, sent as n.", minimum=1, maximum=1024)
    logprobs: bool = option(False, "Ask for log probabilities.")
    stop: tuple[str, ...] = option((), "Stop strings.", metavar="TEXT")
    stop_token_ids: tuple[int, ...] = option((), "Stop tokens.", metavar="ID", minimum=0)
    allowed_token_ids: tuple[int, ...] = option((), "Let the output hold only these tokens.", metavar="ID", minimum=0)
    return_token_ids: bool = option(False, "Ask for the prompt's and the output's ids, and store them.")
    extra_args: dict[str, Any] = option({}, "Fields to lay over the body; null takes one out.", metavar="JSON")

    def is_chat(self, target: Target) -> bool:
        if target.token_ids:
            return False
        if self.apply_chat_template is not None:
            return self.apply_chat_template
        return target.path.endswith(_CHAT) or not target.path.endswith(_COMPLETIONS)

    def request(self, turn: Turn, target: Target) -> Request:
        return self._request(self._body(turn, target), target)

    def probe(self, turn: Turn, target: Target) -> Request:
        body = self._body(turn, target)
        body.pop("min_tokens", None)
        return self._request(body | {cap: 1 for cap in _CAPS if cap in body}, target)

    def parser(self, reply: Reply) -> Parser:
        return OpenAIParser(reply)

    def list_models(self, target: Target) -> Request:
        return Request(_base(target) + "/models", headers=_credentials(target), method="GET")

    def model_names(self, body: bytes) -> list[str]:
        return [str(model["id"]) for model in loads(body)["data"]]

    def error_message(self, body: bytes) -> str:
        return error_message(body)

    def server(self, launch: Launch) -> Server:
        return bundled_server(launch)

    def _body(self, turn: Turn, target: Target) -> dict[str, Any]:
        chat = self.is_chat(target)
        body: dict[str, Any] = {"model": target.model, **self._prompt(turn, chat), "max_tokens": turn.max_tokens}
        body |= {name: value for name in _SAME_NAME if (value := getattr(self, name)) != ()}
        body |= {"n": self.n_choices, "seed": target.seed, "stream": self.stream}
        if self.logprobs:
            body["logprobs"] = True if chat else 1
        if self.return_token_ids:
            body["return_token_ids"] = True
        if self.ignore_eos or target.force_length:
            body["ignore_eos"] = True
        for layer in (self.extra_args, turn.fields):
            if any(layer.get(cap) for cap in _CAPS):
                body |= dict.fromkeys(_CAPS)
            body |= layer
        if body["stream"]:
            options = body.get("stream_options", {})
            body["stream_options"] = {"include_usage": True, **options} if isinstance(options, dict) else options
        return {name: value for name, value in body.items() if value is not None}

    def _prompt(self, turn: Turn, chat: bool) -> dict[str, Any]:
        if chat and turn.token_ids:
            raise EvalkitError("A prompt of token ids needs completions. End --url in /v1/completions.")
        if chat:
            return {"messages": [_message(message) for message in turn.messages]}
        messages = turn.messages
        if messages and messages != [Message("user", messages[0].text)]:
            raise EvalkitError("Messages and images need chat, not completions. End --url in /v1.")
        return {"prompt": turn.token_ids or messages[0].text}

    def _request(self, body: dict[str, Any], target: Target) -> Request:
        cap = _whole_number(body.get(_CAPS[0]) or body.get(_CAPS[1]))
        allowed = body.get("allowed_token_ids")
        forced = body.get("ignore_eos") and not (body.get("stop") or body.get("stop_token_ids"))
        return Request(
            _base(target) + (_CHAT if self.is_chat(target) else _COMPLETIONS),
            msgspec.json.encode(body),
            {"Content-Type": "application/json", **_credentials(target)},
            framing="sse" if body.get("stream") else "whole",
            choices=_whole_number(body.get("n")) or 1,
            max_tokens=cap,
            min_tokens=cap if forced else _whole_number(body.get("min_tokens")),
            allowed_token_ids=[i for i in allowed if type(i) is int] if isinstance(allowed, list | tuple) else (),
        )


def _base(target: Target) -> str:
    if not target.path:
        return "/v1"
    return target.path.removesuffix(_CHAT if target.path.endswith(_CHAT) else _COMPLETIONS)


def _credentials(target: Target) -> dict[str, str]:
    return {"Authorization": f"Bearer {target.key}"} if target.key else {}
