"""The plan of a `--dry-run` as text."""

import json
from collections.abc import Mapping
from typing import Any

from .cells import count, grid


def as_text(planned: Mapping[str, Any]) -> str:
    steps, request = planned["steps"], planned["request"]
    rows = [["Load", "Number", "Seconds", "Warm-up", "Runs", "Tokens in", "Out, at most"]]
    keys = ("number", "duration", "warmup", "repeat", "input_tokens", "output_tokens")
    rows += [[step["level"], *(count(step[key]) for key in keys)] for step in steps]
    if len(steps) > 1:
        totals = [[step[key] for step in steps] for key in keys[-2:]]
        rows.append(["Total", "", "", "", "", *(count(None if None in column else sum(column)) for column in totals)])
    lines = ["Dry run: nothing is sent.", ""]
    if "settings" in planned:
        lines += [f"{place:3}. {own['command']}" for place, own in enumerate(planned["settings"], 1)]
        gates = " and ".join(f"{name} {limit:g}" for name, limit in planned["gates"].items() if limit is not None)
        lines += ["", f"Each is held to {gates}, and gets this load:" if gates else "Each gets this load:"]
    lines += grid(rows)
    if any(step["fills"] for step in steps):
        lines.append(
            "At a rate, a warm-up comes on top, for about four times a request's latency and a second.\n"
            "Without --number or --duration, the run is measured for at least ten times it."
        )
    if planned["open_ended"]:
        lines.append("That is the first step; the later ones depend on the results.")
    lines += ["", f"{request['method']} {request['url']}", *(f"{k}: {v}" for k, v in request["headers"].items())]
    return "\n".join([*lines, "", json.dumps(request["body"], indent=2, ensure_ascii=False)])
