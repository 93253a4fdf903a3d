"""One request and its reply: turns timestamped bytes into a `Record`, and decides whether the request succeeded."""

import asyncio
import codecs
import re
import zlib
from collections.abc import Callable, Sequence
from itertools import accumulate
from time import perf_counter

from ..plugin import Api, Request
from .framing import Lines, ServerSentEvents, Whole
from .messages import Network
from .record import ErrorKind, Failure, Record
from .recorder import Recorder, valid_text
from .retries import is_quota_spent, seconds_asked
from .transports import InFlight, Transport

_MAX_WITHOUT_OUTPUT = 256 * 2**20  # bytes; the total is not limited, since a cumulative stream can be huge
_MAX_OUTPUT = 32 * 2**20  # characters
_CHECK_EVERY = 8 * 2**20
_MAX_ERROR = 2**16
_MAX_MISSES = 8  # after this many misses in a row, the rest of a batch skips the fast path
# After the end marker, the HTTP body has this part of the reply's time to end, within these bounds in seconds. Then the
# connection is closed, since its slot sends nothing meanwhile.
_END_GRACE, _LEAST_END_GRACE, _MOST_END_GRACE = 0.02, 0.015, 0.25
_FINISH_GRACE = 5.0  # the seconds after the finish reason, when usage may still come
# Keep-alives stretch `--read-timeout` by this factor, and to this many seconds at most.
_KEEP_ALIVE_FACTOR, _KEEP_ALIVE_SECONDS = 10, 600.0
# Gateways tell of a replay in headers such as `x-cache: HIT`. A model's own cache holds only prompts.
_CACHE_HIT = re.compile(
    r"(?![^:]*(prefix|prompt|kv))[^:]*cache[^:]*(:.*(?<![a-z])hit(?![a-z=])|hit:(true|1)$)", re.IGNORECASE
)


class Exchange:
    """A transport's `Receiver`. It fills in `record`, with times counted from `origin`, and calls `done`."""

    def __init__(
        self,
        api: Api,
        network: Network,
        request: Request,
        record: Record,
        origin: float,
        done: Callable[["Exchange"], None],
        *,
        repairs: bool = True,
    ) -> None:
        self.record = record
        self.reply = Recorder(record, repairs=repairs)
        self.freed = 0.0  # when its connection was released, which may be after the reply's end
        self._finishing = False  # the reply is whole, and only the end of its HTTP body is awaited
        self._api, self._network, self._request, self._origin = api, network, request, origin
        self._done, self._concluded = done, False
        self._begun = self._written = self._last = perf_counter()
        self._lag = -1.0
        self._size, self._next_check = 0, _CHECK_EVERY
        self._output_size = self._size_at_output = 0
        self._overtime_at, self._misses = 0.0, 0
        read = network.read_timeout
        self._idle_timeout = max(read, min(_KEEP_ALIVE_FACTOR * read, _KEEP_ALIVE_SECONDS))
        self._headers: dict[str, str] = {}
        self._opening = b""
        self._framer: Lines | Whole | None = None
        self._feed: Callable[[bytes], None] = self._choose_framing
        self._inflater: zlib._Decompress | None = None
        self._call: InFlight | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._abandon_timer: asyncio.TimerHandle | None = None

    def start(self, transport: Transport) -> None:
        """Send the request, and start its timeouts."""
        self._call = transport.send(self._request, self)
        self._set_timer(min(self._network.read_timeout, self._network.total_timeout) + 0.001, self._check_timeouts)

    def catch_up(self) -> None:
        """Parse the bytes that have been read and held back. That may end the request."""
        if self._call:
            self._call.catch_up()

    def output_times(self) -> Sequence[float]:
        """Return the times of the output events so far, of the choice that has most."""
        self.catch_up()
        return max(self.reply.output_times().values(), key=len, default=())

    def cancel(self) -> None:
        """End the request because the run is over, and keep what has arrived."""
        self.catch_up()
        self._stop("cancelled", "stopped by evalkit")

    def abandon_in(self, seconds: float) -> None:
        """Disconnect after this long, as a user who leaves would, unless the reply has finished by then."""
        if not self._concluded:
            self._abandon_timer = asyncio.get_running_loop().call_later(seconds, self._abandon)

    def _abandon(self) -> None:
        self.catch_up()
        if not self._finishing:
            self._stop("abandoned", "abandoned by the client")

    def start_overtime(self, seconds: float) -> None:
        """The run's duration is over, so time out the request if it gets only keep-alives for this long."""
        self._overtime_at, self._idle_timeout = perf_counter(), min(seconds, self._network.read_timeout)
        self._check_timeouts()

    # What the transport calls.

    def written(self, at: float, waited: bool) -> None:
        self._written = self._last = at
        self.record.resent = self.record.written is not None
        self.record.written = at - self._origin
        self.record.connect_time = at - self._begun if waited else 0.0

    def unwritten(self) -> None:
        self.record.written = None

    def head(self, status: int, headers: dict[str, str], at: float) -> None:
        self._last = max(at, self._last)
        self.record.http_status = status
        self._headers = headers
        self.record.from_cache = any(
            "cache" in name and _CACHE_HIT.match(f"{name}:{value}") for name, value in headers.items()
        )
        if status >= 400 and "retry-after" in headers:
            self.record.retry_after = seconds_asked(headers["retry-after"])
        encoding = headers.get("content-encoding", "").strip().lower()
        if encoding in ("gzip", "x-gzip", "deflate"):
            self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
        elif encoding not in ("", "identity") and status < 300:
            self._stop("protocol", f"the reply is compressed with {encoding}, which evalkit does not ask for")
        if status >= 300:
            self._feed = self._keep_error

    def body(self, pieces: list[bytes], times: list[float], lag: float, last: bool = False) -> None:
        reply = self.reply
        if reply.over or self._concluded:
            return
        self._lag = max(self._lag, lag)
        try:
            self._size += sum(map(len, pieces))
            if times[0] < self._last or times != sorted(times):  # the clock was set, or a stamp is missing
                times = list(accumulate(times, max, initial=self._last))[1:]
            done = self._misses = 0
            while done < len(pieces) and not (reply.over or self._concluded):
                is_worth_trying = self._misses < _MAX_MISSES and not reply.finishes
                if is_worth_trying and (taken := self._take_deltas(pieces[done:], times[done:])):
                    done += taken
                    continue
                self._last = times[done]
                reply.now = self._last - self._written
                if self._inflater:
                    self._inflate(self._inflater, pieces[done])
                else:
                    self._feed(pieces[done])
                done += 1
            if self._size > self._next_check:
                self._check_size()
        except Exception as error:
            self._stop("protocol", _describe(error))
        if self._concluded or last:
            return
        if reply.over or (reply.finishes and not self._finishing and reply.finished(self._request.choices)):
            self._finishing = True
            self._set_timer(self._grace(), self._give_up)

    def _grace(self) -> float:
        """Return how many seconds a reply that is whole has to end its HTTP body."""
        if not self.reply.over:
            return min(_FINISH_GRACE, self._network.read_timeout)
        return min(max(_END_GRACE * self.reply.now, _LEAST_END_GRACE), _MOST_END_GRACE)

    def _give_up(self) -> None:
        self.catch_up()
        self._stop("timeout", "the reply did not end")

    def closed(self, at: float, failure: Failure | None) -> None:
        self._call = None
        self._conclude(max(at, self._last), failure)

    # Reading the body.

    def _take_deltas(self, pieces: list[bytes], times: list[float]) -> int:
        """Parse the leading pieces that are each one event of plain output, and return how many: the fast path."""
        framer = self._framer
        lone = framer.lone_events(pieces) if isinstance(framer, ServerSentEvents) and not self._inflater else None
        if lone is None or not (taken := len((deltas := self._parser.deltas(*lone)).texts)):
            self._misses += 1
            return 0
        written, self._last, self._misses = self._written, times[taken - 1], 0
        self.reply.deltas(deltas, [at - written for at in times[:taken]])
        return taken

    def _inflate(self, inflater: "zlib._Decompress", data: bytes) -> None:
        while not (self._concluded or self.reply.over) and (piece := inflater.decompress(data, 2**20)):
            data = inflater.unconsumed_tail
            self._size += len(piece)
            self._feed(piece)
            if self._size > self._next_check:
                self._check_size()

    def _check_size(self) -> None:
        self._next_check = self._size + _CHECK_EVERY
        if (output := self.reply.output_size()) > _MAX_OUTPUT:
            raise ValueError(f"the output is over the limit of {_MAX_OUTPUT:,} characters")
        if output > self._output_size:
            self._output_size, self._size_at_output = output, self._size
        elif self._size - self._size_at_output > _MAX_WITHOUT_OUTPUT:
            raise ValueError(f"the reply is over the limit of {_MAX_WITHOUT_OUTPUT >> 20} MiB without output")

    def _keep_error(self, data: bytes) -> None:
        self._opening += data
        if len(self._opening) > _MAX_ERROR:
            self._stop("http", "")

    def _choose_framing(self, data: bytes) -> None:
        """Choose by the first bytes, since servers mislabel streams, or do not stream when asked to."""
        self._opening = (self._opening + data).lstrip()
        if codecs.BOM_UTF8.startswith(self._opening):
            return
        opening = self._opening.removeprefix(codecs.BOM_UTF8).lstrip()
        if not opening:
            return
        parser = self._parser = self._api.parser(self.reply)
        labelled = "event-stream" in self._headers.get("content-type", "")
        if self._request.framing == "ndjson":
            self._framer = Lines(parser.event, self.reply)
        elif opening[0] in b"{[<" or not (self._request.framing == "sse" or labelled):
            self._framer = Whole(parser.whole)
        else:
            self._framer = ServerSentEvents(parser.event, self.reply)
        self.record.streamed = isinstance(self._framer, Lines)
        self._feed = self._framer.feed
        self._opening = b""
        self._feed(opening)

    # Ending.

    def _set_timer(self, delay: float, callback: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(delay, callback)

    def _check_timeouts(self) -> None:
        self.catch_up()
        if self._concluded or self._finishing:  # a reply that has finished keeps its own, shorter timer
            return
        now, read, total = perf_counter(), self._network.read_timeout, self._network.total_timeout
        silence = 0.0 if self.record.written is None else now - self._last
        idle = 0.0 if self.record.written is None else now - max(self._last_progress(), self._overtime_at)
        if now - self._begun >= total:
            self._stop("timeout", f"the reply did not finish in {total:g} s (--total-timeout)")
        elif silence >= read:
            self._stop("timeout", f"the server was silent for {read:g} s (--read-timeout)")
        elif idle >= self._idle_timeout and silence < idle / 2:
            self._stop("timeout", f"the server sent only keep-alives for {self._idle_timeout:g} s")
        else:
            left = min(read - silence, total - (now - self._begun), max(self._idle_timeout - idle, 1.0))
            self._set_timer(left + 0.001, self._check_timeouts)

    def _last_progress(self) -> float:
        if isinstance(self._framer, Whole):  # whitespace keep-alives before the body do not get this far
            return self._last
        return self._written + self.reply.last_output()

    def _stop(self, kind: ErrorKind, message: str) -> None:
        if self._call:
            self._call.abort()
        self._conclude(perf_counter(), Failure(kind, message))

    def _conclude(self, at: float, failure: Failure | None) -> None:
        if self._concluded:
            return
        self._concluded = True
        if self._timer:
            self._timer.cancel()
        if self._abandon_timer:
            self._abandon_timer.cancel()
        record, failure = self.record, self._failure(failure)
        try:
            record.choices = self.reply.close()
        except TypeError as error:
            failure = Failure("protocol", f"the API plugin reported output that is not text ({error})")
        if failure:
            record.failure = Failure(failure.kind, valid_text(failure.message[:_MAX_ERROR]))
            for choice in record.choices:
                choice.text, choice.reasoning = choice.text[: 2**20], choice.reasoning[: 2**20]
                choice.pieces = []
        record.ended = (at if failure else self._last) - self._origin
        self.freed = at - self._origin
        record.linger = self.freed - record.ended
        record.lag = self._lag if self._lag >= 0 else None
        # Break the cycles, so that a worker needs no garbage collection to free a request.
        self.__dict__.update(_framer=None, _feed=None, _call=None, _timer=None, _abandon_timer=None)
        self._done(self)

    def _failure(self, failure: Failure | None) -> Failure | None:
        """Return the request's failure, if any. A transport's or timer's is ignored if the reply ended properly."""
        reply, framer, status = self.reply, self._framer, self.record.http_status
        if status and status >= 300:
            return self._http_error(status)
        if failure and failure.kind == "protocol" and not reply.over:
            return failure
        try:
            if framer and not reply.over and not (failure and isinstance(framer, Whole)):
                framer.flush()
                reply.over = reply.over or isinstance(framer, Whole)
        except Exception as error:
            if isinstance(framer, Whole):
                return Failure("protocol", _describe(error))
            # Otherwise the last event was cut short, and is left out.
        if reply.error is not None:
            return Failure("quota" if is_quota_spent(429, reply.error, None) else "server", reply.error)
        if reply.over or reply.finished(self._request.choices):
            got, wanted = self.record.usage.get("results", 0), self._request.results or 0
            return Failure("truncated", f"the reply has {got} results for {wanted} texts") if got < wanted else None
        if failure:
            return failure
        if isinstance(framer, ServerSentEvents) and framer.stray and not reply.event:
            return Failure("protocol", f"the reply is not an event stream: {framer.stray.decode(errors='replace')}")
        return Failure("truncated", "the reply ended without a finish reason" if framer else "the reply was empty")

    def _http_error(self, status: int) -> Failure:
        if status < 400 and "location" in self._headers:
            return Failure("http", f"HTTP {status}: redirected to {self._headers['location']}; give that as --url")
        try:
            message = self._api.error_message(self._opening)
        except Exception:
            message = self._opening.decode(errors="replace")
        is_spent = is_quota_spent(status, self._opening.decode(errors="replace"), self.record.retry_after)
        return Failure("quota" if is_spent else "http", f"HTTP {status}: {message.strip()}".removesuffix(": "))


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
