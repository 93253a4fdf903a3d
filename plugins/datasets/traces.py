"""Recorded requests, replayed at their own times."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from itertools import pairwise
from typing import Any

from evalkit.plugin import BadRowError, Context, Row, Trace, Turn, option

from ..user_rows import prompt_key
from . import timestamps
from .line_by_line import request_turn
from .timestamps import PER_SECOND, UNIT_NAMES
from .trace_log import nested

# These described the recorded connection, or would hand its credentials to the server under test.
_NOT_REPLAYED = re.compile(
    r"host|connection|keep-alive|upgrade|te|expect|(content|transfer|accept)-(length|encoding|type)"
    r"|.*(auth|cookie|secret|password|credential|signature).*|.*(key|token|jwt)",
    re.IGNORECASE,
)


def _hold_to_length(body: dict[str, Any], tokens: str) -> None:
    """Make a request ask for a reply of this many tokens."""
    if not re.fullmatch(r"\d{1,8}(\.0)?", tokens) or float(tokens) < 1:
        raise BadRowError("its 'completion_tokens' is not a whole number of at least 1")
    body.pop("max_completion_tokens", None)
    body["max_tokens"] = int(float(tokens))
    # Forced JSON or a forced tool call has a grammar, which allows no token after its end.
    if "json" not in str(body.get("response_format")) and body.get("tool_choice") in (None, "auto", "none"):
        body["ignore_eos"] = True


class WorkloadTrace(Trace):
    """Request bodies in --dataset-path, each with its timestamp in seconds, as evalscope reads them."""

    model_override: str | None = option(None, "Send this model's name, not the recorded one.", metavar="NAME")
    model_mapping: dict[str, Any] = option({}, "Recorded names and the ones to send for them.", metavar="JSON")
    match_output_length: bool = option(False, "Hold each reply to its recorded completion_tokens, by ignore_eos.")

    def parse(self, row: Row) -> Turn:
        if not (isinstance(row.value, dict) and "body" in row.value):
            raise row.missing("body")
        body = dict(nested(row.value["body"], dict, "body"))
        if self.match_output_length and (recorded := row.value.get("completion_tokens")):
            _hold_to_length(body, str(recorded).strip())
        turn = request_turn(body, prompt_key(body) or "prompt")
        headers = {str(k): str(v) for k, v in nested(row.value.get("headers") or {}, dict, "headers").items()}
        headers = {name: value for name, value in headers.items() if not _NOT_REPLAYED.fullmatch(name)}
        if not all(re.fullmatch(r"[\w.-]+", k, re.ASCII) and v.isprintable() for k, v in headers.items()):
            raise BadRowError("one of its headers has a character that HTTP forbids")
        model = self.model_mapping.get(turn.model or "") or self.model_override or turn.model
        request_id = row.value.get("request_id")
        return replace(turn, headers=headers, model=model, id=str(request_id) if request_id else None)

    def _timed(self, row: Row) -> tuple[float, Turn, str]:
        """Return a row's time in seconds, its request, and the unit that the time was in."""
        given = row.value["timestamp"] if isinstance(row.value, dict) and "timestamp" in row.value else row.prompt()
        stamp = timestamps.stamp_of(given, "timestamp")
        if isinstance(stamp, datetime):
            return timestamps.seconds_since_1970(stamp), self.parse(row), "dates"
        unit = timestamps.unix_unit(stamp) or "s"
        return stamp / PER_SECOND[unit], self.parse(row), unit

    def _rows(self, context: Context) -> Iterator[tuple[float, Turn, str]]:
        return context.read(context.dataset_path(), self._timed, column="timestamp")

    def times(self, context: Context) -> list[float]:
        stamps = sorted((at, unit) for at, _, unit in self._rows(context))
        times = [at - stamps[0][0] for at, _ in stamps]
        if units := sorted({UNIT_NAMES[unit] for _, unit in stamps} - {"seconds", "dates"}):
            context.note(f"The timestamps are read as Unix time in {' and '.join(units)}, going by their size.")
        timestamps.warn_of_sheet_days(context, stamps[0][0], stamps[-1][0], "s")
        if (length := times[-1] / max(self.speed)) >= timestamps.LONG_REPLAY:
            context.note(
                f"The trace takes {length / 3600:,.1f} hours to replay, with its timestamps as "
                f"{UNIT_NAMES[stamps[0][1]]}. --speed shortens it, "
                "and --speed 1000 reads milliseconds in place of seconds."
            )
        return times

    def load(self, context: Context) -> Iterator[Turn]:
        rows: Iterable[tuple[float, Turn, str]] = self._rows(context)
        if any(later[0] < earlier[0] for earlier, later in pairwise(self._rows(context))):
            context.note("The trace is not in order of time, so it is sorted in memory.")
            rows = sorted(rows, key=lambda row: row[0])
        return (turn for _, turn, _ in rows)
