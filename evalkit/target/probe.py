"""Asks each server for its models and for one token, adapts to what it refuses, and suggests a fix if that fails."""

import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import msgspec

from ..analysis.hints import QUOTA_CURE, cure_for
from ..analysis.reply_origin import is_same_model, may_be_an_alias
from ..errors import EvalkitError
from ..load import oneshot
from ..load.record import Record
from ..load.retries import past_rate_limit
from ..load.threads import in_background
from ..plugin import Request, Turn
from ..plugin.options import flag_of
from ..redact import Redactor
from ..workload.token_counter import TokenCounter
from .server import TargetServer

_BAD_PAGE = (ValueError, KeyError, TypeError, AttributeError)  # what an API plugin raises for a page it cannot read

_TEXT = "Hello"
_CONNECT_SECONDS, _VERSION_SECONDS = 2.0, 1.0
_HEAD_START = 0.02  # seconds in which its first request goes out, before the caller's imports take the interpreter
_CAPS = (1, 16, 256)  # reasoning models refuse a cap that leaves no room for an answer
_CAP_TOO_SMALL = re.compile(r"max_\w*tokens|output limit")
_STANDARD = ("max_tokens", "temperature", "stream_options", "documents")  # left out only if a complaint names them
_WITHOUT_TOOLS = dict.fromkeys(["tools", "tool_choice", "parallel_tool_calls"])


def _is_down(record: Record | None) -> bool:
    """Return whether a request failed as it does while a server starts."""
    return bool(record and record.failure and (record.http_status is None or record.http_status >= 500))


class _Listing(NamedTuple):
    """A server's answer when it is asked for its models."""

    record: Record | None = None  # None if its API has no such request
    body: bytes = b""
    names: list[str] | None = None  # None if the answer was no list

    def lacks(self, model: str | None) -> bool:
        """Return whether it is a list without this model; or, for None, without any."""
        if self.names is None:
            return False
        return {model, f"{model}:latest"}.isdisjoint(self.names) if model else not self.names

    def is_pending(self, model: str | None = None) -> bool:
        """Return whether the server may still be loading this model, or its first."""
        return _is_down(self.record) or self.lacks(model)


def _list_models(target: TargetServer, replica: int) -> _Listing:
    if (request := target.api.list_models(target.api_target(replica))) is None:
        return _Listing()
    timeouts = {
        "connect_timeout": target.settings.connect_timeout or _CONNECT_SECONDS,
        "total_timeout": 10 if target.model is None else 2,
    }
    record, body = oneshot.fetch(target.network, target.network.urls[replica], request, target.api, **timeouts)
    with suppress(*_BAD_PAGE):
        if not record.failure:
            return _Listing(record, body, target.api.model_names(body))
    return _Listing(record)


def has_models(target: TargetServer) -> bool:
    """Return whether every replica lists a model, as far as it keeps a list."""
    return not any(_list_models(target, replica).is_pending() for replica in range(len(target.network.urls)))


def _is_unserved(record: Record, model: str | None) -> bool:
    if not record.failure or record.http_status in (401, 403):
        return False
    is_named = re.search(rf"(?<!\w){re.escape(model or '')}(?!\w)", record.failure.message)
    return _is_down(record) or record.http_status == 404 or bool(is_named)


class ProbeRefusedError(EvalkitError):
    """The server is up, and turned the probe down for what it asked."""


def _names(complaint: str, field: str | None) -> bool:
    return bool(field and re.search(rf"\b{re.escape(field)}\b", complaint, re.IGNORECASE))


def _fields(request: Request) -> dict[str, list[str]]:
    """Return a request's fields, each with the keys inside it. A server may name one, such as `include_usage`."""
    try:
        body = msgspec.json.decode(request.body, type=dict)
    except ValueError:
        return {}
    return {field: list(value) if isinstance(value, dict) else [] for field, value in body.items()}


class Probe:
    """Checks a target, and fills in its `model`, `context_length`, `version`, `engine` and `adapted`."""

    def __init__(
        self, target: TargetServer, given: Collection[str], redactor: Redactor, note: Callable[[str], None]
    ) -> None:
        """`given` are the options that the user set."""
        self._target, self._given, self._redactor, self._note = target, given, redactor, note
        self._flag = target.flag_prefix
        self._api, self._settings = target.api, target.settings
        timeout = self._settings.connect_timeout or _CONNECT_SECONDS
        self._network = msgspec.structs.replace(target.network, connect_timeout=timeout)
        self._deadline = time.monotonic() + self._settings.wait
        self._listings: dict[int, _Listing] = {}
        self._counted: int | None = None
        self._begun: Future[None] | None = None

    def begin(self, tools: Sequence[Mapping[str, Any]]) -> None:
        """Find the model and check it in the background. `find_model` and `check` then wait, and raise its error."""

        def both() -> None:
            self._find_model()
            self._check(tools)

        self._begun = in_background(both, "probe")
        wait([self._begun], _HEAD_START)

    def find_model(self) -> None:
        """Take the first model that the server lists, unless one is named."""
        return self._begun.result() if self._begun else self._find_model()

    def check(self, tools: Sequence[Mapping[str, Any]]) -> None:
        """Probe every model on every replica, with the run's tools."""
        return self._begun.result() if self._begun else self._check(tools)

    def _find_model(self) -> None:
        if self._target.model is not None:
            return
        record, _, names = self._listings[0] = self._wait_for_model(0, None)
        if record is None:
            raise EvalkitError(f"--api {self._settings.api} cannot list models. Name one with {self._flag}model.")
        if not names:
            status = record.http_status
            plain = status is None or status in (401, 403) or 300 <= status < 400 or status >= 500
            if record.failure and (plain or cure_for(record.failure.message, status)):
                raise self._refusal(record, 0)
            waiting = "" if names is None else f" If it is loading one: {self._wait_advice}."
            raise EvalkitError(
                "The server lists no models at that address. Check that it has a model, and the path in "
                f"{self._flag}url, which usually ends in /v1. Or name a model with {self._flag}model.{waiting}"
            )
        self._target.model = names[0]
        if len(names) > 1:
            self._note(f"The server lists {len(names)} models. Using {names[0]}; {self._flag}model chooses another.")

    def _check(self, tools: Sequence[Mapping[str, Any]]) -> None:
        target, settings = self._target, self._settings
        models = list(target.traffic.model_mix) or [target.model or ""]
        for replica in range(len(target.network.urls)):
            for model in models if settings.wait else ():
                probe = None if settings.no_test_connection else partial(self._send, replica, model, Turn(_TEXT, 1))
                self._listings[replica] = self._wait_for_model(replica, model, probe)
            if not settings.no_test_connection:
                for model in models:
                    turn, record = self._negotiate(replica, model, Turn(_TEXT, tools=tools))
                    self._note_who_answered(replica, model, record)
                if tools and target.traffic.synthetic:  # their tokens come on top of a prompt's length
                    record = self._send(replica, model, replace(turn, tools=(), fields=_WITHOUT_TOOLS))
                if target.traffic.synthetic or not tools:
                    self._counted = record.usage.get("prompt")
            self._find_context(replica, models)
        if not (settings.no_test_connection or target.version):
            self._find_version()
        self._find_engine()
        for field, other in target.adapted.items():
            change = f"have {other} instead" if other else "leave it out"
            self._note(f"The server refuses {field}, so requests {change}.")

    def calibrate(self, counter: TokenCounter) -> None:
        """Tell a counter how many tokens the server counted in the probe's prompt."""
        if self._counted and not self._target.traffic.token_ids:
            counter.calibrate(_TEXT, self._counted)

    def _wait_for_model(self, replica: int, model: str | None, probe: Callable[[], Record] | None = None) -> _Listing:
        """Wait until a replica lists this model, or any for None, and return its last list.

        A server may answer long before it has a model, so its list decides. But some answer to names that they do not
        list, so a `probe` that gets through ends the wait too.
        """
        while (listing := _list_models(self._target, replica)).is_pending(model):
            awaited = "the server" if listing.names is None else f"the server to list {model or 'a model'}"
            if (probe and not _is_unserved(probe(), model)) or not self._pause(awaited):
                break
        return listing

    def _pause(self, awaited: str = "the server") -> bool:
        """Sleep for a moment, and return whether `--wait` leaves time for another try."""
        if time.monotonic() >= self._deadline:
            return False
        self._note(f"Waiting up to {self._settings.wait:g} s for {awaited}.")
        time.sleep(0.25)
        return True

    @property
    def _wait_advice(self) -> str:
        wait = self._settings.wait
        return f"it was not ready within --wait {wait:g}" if wait else "--wait SECONDS waits for one that is starting"

    def _note_who_answered(self, replica: int, asked: str, record: Record) -> None:
        """Keep the reply's id, and the name that it gives its model unless that is surely another model."""
        target, named = self._target, record.model
        target.probe_ids += filter(None, [record.response_id])
        if named and not is_same_model(asked, named):
            listing = self._listings.get(replica) or _list_models(target, replica)
            if may_be_an_alias(asked, named, listing.names or []):
                target.aliases[asked] = named

    def _find_version(self) -> None:
        target, network = self._target, self._network
        for page in self._api.version_pages(target.api_target()):
            record, body = oneshot.fetch(network, network.urls[0], page, total_timeout=_VERSION_SECONDS)
            if record.failure and record.failure.kind != "http":
                return  # it is not worth another wait
            with suppress(*_BAD_PAGE):
                if not record.failure and (version := self._api.server_version(body)):
                    target.version = version[:100]
                    target.engine = target.engine or self._api.engine(page, body)
                    return

    def _find_engine(self) -> None:
        """Take the engine from the list of models. That is fetched for this only from a server that told a version."""
        target = self._target
        if target.engine or not (request := self._api.list_models(target.api_target())):
            return
        if listing := self._listings.get(0) or (_list_models(target, 0) if target.version else None):
            with suppress(*_BAD_PAGE):
                target.engine = self._api.engine(request, listing.body)

    def _find_context(self, replica: int, models: Sequence[str]) -> None:
        settings, target = self._settings, self._target
        scores_prompts = settings.run_kind == "eval" and target.traffic.token_ids  # its windows must fit too
        if (settings.output_tokens or settings.max_tokens) and not scores_prompts:
            return
        if replica not in self._listings and not settings.no_test_connection:
            self._listings[replica] = _list_models(target, replica)
        with suppress(*_BAD_PAGE):
            listed = [self._api.context_length(self._listings[replica].body, model) for model in models]
            target.context_length = min(filter(None, [target.context_length, *listed]), default=None)

    def _negotiate(self, replica: int, model: str, turn: Turn) -> tuple[Turn, Record]:
        """Adapt the probe until the server accepts it. Return that turn, and its reply."""
        adapted, before = self._target.adapted, len(self._target.adapted)
        caps, has_guessed = list(_CAPS), False
        while (record := self._send(replica, model, asked := replace(turn, max_tokens=caps[0]))).failure:
            if _is_down(record) and self._pause():
                continue
            complaint = record.failure.message
            if record.http_status not in (400, 422) and record.failure.kind != "server":
                raise self._refusal(record, replica, model)
            sent = _fields(self._request(replica, model, asked))
            named = {
                field: other
                for field, other in self._optional().items()
                if any(_names(complaint, name) for name in (field, other, *sent.get(field, ())))
                and (field in sent or not sent)
            }
            # A complaint that names the cap, and no other name for it, is likelier about its size.
            sure = {field: other for field, other in named.items() if other is None or _names(complaint, other)}
            if not sure and _CAP_TOO_SMALL.search(complaint) and len(caps) > 1:
                del caps[0]
            elif named:
                adapted.update(sure or named)
                caps = list(_CAPS)
            elif unusual := [field for field in self._optional() if field in sent and field not in _STANDARD]:
                adapted.update(dict.fromkeys(unusual))  # the complaint names no field, so any of these may be the cause
                has_guessed = True
            else:
                raise self._refusal(record, replica, model)
        # A complaint may quote the whole request, so each change must prove needed.
        if len(adapted) > before + 1 or has_guessed:
            for field in list(adapted)[before:]:
                other = adapted.pop(field)
                if self._send(replica, model, asked).failure:
                    adapted[field] = other
        return asked, record

    def _optional(self) -> dict[str, str | None]:
        """Return the fields that may still be dropped or renamed, each with its other name.

        A value that the user gave is never left out, except `--seed`, which also seeds evalkit's own choices.
        """
        return {
            field: other
            for field, other in self._api.optional_fields().items()
            if field not in self._target.adapted and (other or field not in self._given or field == "seed")
        }

    def _request(self, replica: int, model: str, turn: Turn) -> Request:
        return self._api.probe(turn, replace(self._target.api_target(replica), model=model))

    def _send(self, replica: int, model: str, turn: Turn) -> Record:
        waiting = "Still waiting for the reply to a one-token probe. --no-test-connection skips it."
        url, request = self._network.urls[replica], self._request(replica, model, turn)
        return past_rate_limit(
            partial(oneshot.send, self._api, self._network, url, request, lambda: self._note(waiting)),
            lambda: self._note("The server limits the rate, so the probe waits for up to a minute or so."),
        )

    def _refusal(self, record: Record, replica: int, model: str | None = None) -> EvalkitError:
        assert record.failure
        redactor, url = self._redactor, self._network.urls[replica]
        complaint = redactor.complaint(record.failure.message)
        is_refused = record.http_status in (400, 422, 501) or record.failure.kind == "server"
        return (ProbeRefusedError if is_refused else EvalkitError)(
            f"The probe of {redactor.url(url)} failed: {complaint}\n{self._suggested_fix(record, replica, model)}"
        )

    def _suggested_fix(self, record: Record, replica: int, model: str | None) -> str:
        assert record.failure
        status, complaint = record.http_status, record.failure.message
        if record.failure.kind == "quota":
            return QUOTA_CURE
        if status in (401, 403):
            return self._target.key_cure
        if fix := cure_for(complaint, status):
            return fix
        if status is None:
            hung_up = record.written is not None and record.failure.kind != "timeout"
            if hung_up and self._network.urls[replica].startswith("http:"):
                return f"If that port speaks TLS, begin {self._flag}url with https://. Or check the server's log."
            return f"Check {self._flag}url and that the server is up; {self._wait_advice}."
        if 300 <= status < 400:
            return "Redirects are not followed, since they would be timed too."
        if model and (status == 404 or "model" in complaint.lower()) and status != 503:
            listing = _list_models(self._target, replica)
            if listing.names == []:
                return f"The server lists no model yet; {self._wait_advice}."
            if listing.names and listing.lacks(model):
                names = ", ".join(listing.names[:10])
                return f"The server has no model {model}. Give {self._flag}model one of: {names}"
        if record.failure.kind == "truncated" and record.choices:
            if model and len(record.choices) < self._request(replica, model, Turn(_TEXT)).choices:
                return "The server gives only one choice. Leave out --n-choices."
            return "The reply broke off. Check the server's log, and any proxy on the way."
        if status in (404, 405) and self._target.traffic.token_ids:
            return "Token ids, and texts to score, go to /v1/completions. Check that the server has that, and --url."
        if status in (404, 405) or (status < 300 and record.failure.kind != "server"):
            return f"Check the path in {self._flag}url, which usually ends in /v1, and --api."
        if status >= 500:
            may_lack_a_key = not self._target.key and status != 503
            unkeyed = f" Some gateways answer so without a key. {self._target.key_cure}" if may_lack_a_key else ""
            return f"Check the server's log; {self._wait_advice}.{unkeyed}"
        if options := [name for name in self._api.declared() if name in self._given and _names(complaint, name)]:
            return f"Change {flag_of(options[0])}, or leave it out."
        return "Check the request with --dry-run, and the server's log."
