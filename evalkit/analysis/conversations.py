"""How long a run's conversations last. Until the longest have run through, the load is still building up."""

import numpy as np

from .rows import Rows


def has_conversations(rows: Rows) -> bool:
    return bool((rows["turns"] > 1).any() or (rows["turn"] > 0).any())


def _planned_turns(rows: Rows) -> np.ndarray:
    """For each conversation. Tool loops add turns that were not planned, so its last request knows best."""
    known = rows.where(~np.isnan(rows["turns"]))
    if not (known["turn"] > 0).any():
        return rows.arrivals.known("turns")
    _, places = np.unique(known["conversation"], return_inverse=True)
    turns = np.zeros(places.max() + 1)
    np.maximum.at(turns, places, known["turns"])
    return turns


def durations(rows: Rows) -> np.ndarray:
    """Of the measured conversations that ran to their end: from the first turn's due time to the last reply."""
    first, last = rows.measured.arrivals, rows.where(rows["ends_conversation"] == 1)
    _, began, ended = np.intersect1d(first["conversation"], last["conversation"], return_indices=True)
    seconds: np.ndarray = last["end_time"][ended] - first["due_time"][began]
    return seconds


def mean_turns(rows: Rows) -> float:
    planned = _planned_turns(rows)
    return float(planned.mean()) if len(planned) else len(rows) / max(1, len(rows.arrivals))


def build_up(rows: Rows) -> float:
    """The seconds in which nine conversations in ten are over, without queueing. A single request is one too."""
    ok = rows.where(rows["status"] == "ok")
    if not len(ok):
        return 0.0
    planned, pauses = _planned_turns(rows), rows.known("think_time")
    turns = float(np.percentile(planned, 90)) if len(planned) else 1 + float(np.nan_to_num(rows["turn"]).max())
    return turns * service_time(ok) + (turns - 1) * (float(pauses.mean()) if len(pauses) else 0.0)


def service_time(ok: Rows) -> float:
    """A typical request's latency, less what it waited beyond the quickest start."""
    if np.isnan(ok["ttft"]).any():
        return float(np.percentile(ok["latency"], 10))
    return float(np.median(ok["latency"] - ok["ttft"]) + ok["ttft"].min())
