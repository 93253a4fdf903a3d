"""Whether a reply came from the model that was asked for, and not from another model or from a cache."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..store.rows import RequestRow

_SIZE = re.compile(r"(\d+x)?[\d.]+[bm]")
_QUANTIZATION = re.compile(r"\bi?q\d(_\w{1,3})*\b")
# A date, a release, a size, a precision, or a word that nearly every served model has in its full name.
_DETAIL = re.compile(
    rf"\d{{2,}}|v[\d.]+|{_SIZE.pattern}|(b?fp?|int|nvfp|mxfp)\d+|w\d+a\d+|\dbit|awq|gptq|bnb|dynamic"
    r"|instruct|chat|it|hf|meta|preview"
)
_VARIANTS = {"mini", "nano", "micro", "tiny", "small", "lite", "flash", "haiku", "distill", "coder", "vl", "math"}

_UNIQUE_ID = 20  # characters; a shorter id may be a counter, or one of Ollama's thousand
_FASTER = 4  # times; with a shorter id, a copy must also be so much faster than its original
MOST_REMEMBERED = 100_000


def _words(name: str) -> set[str]:
    """Return the words of a name, without its owner or folder."""
    file = re.split(r"[/\\]", name.lower().rstrip("/\\"))[-1]
    return set(re.findall(r"(?:[^\W_]|(?<=\d)\.(?=\d))+", _QUANTIZATION.sub("", file))) - {"latest", "gguf", "0"}


def is_same_model(one: str, other: str) -> bool:
    """Return whether one name only adds details to the other, such as a date, an owner or a quantization."""
    shorter, longer = sorted((_words(one), _words(other)), key=len)
    return one == other or (bool(shorter) and shorter <= longer and all(map(_DETAIL.fullmatch, longer - shorter)))


def is_nickname(name: str) -> bool:
    """Return whether a name has no version or size in it, as `default` and `prod-chat` have not."""
    return not re.search(r"[\d/]", name)


def _versions_differ(one: str, other: str) -> bool:
    """Return whether two names are of one family, and each has a version that is not the other's."""
    words = [{word for word in _words(name) if not _DETAIL.fullmatch(word)} for name in (one, other)]
    versions = [{word for word in side if not word.isalpha()} for side in words]
    return all(versions) and versions[0] != versions[1] and any(map(str.isalpha, words[0] & words[1]))


def may_be_an_alias(asked: str, named: str, listed: Sequence[str]) -> bool:
    """Return whether a server that lists these models may call the one that was asked for by another name."""
    sizes = [set(filter(_SIZE.fullmatch, _words(name))) for name in (asked, named)]
    is_a_variant = not is_nickname(asked) and _words(named) & _VARIANTS - _words(asked)
    if is_a_variant or _versions_differ(asked, named) or (all(sizes) and not sizes[0] & sizes[1]):
        return False
    if not any(is_same_model(named, name) for name in listed):
        return True
    # A server with one model ignores the name. Azure lists its catalogue, and not the deployments that are asked for.
    return is_nickname(asked) if len(listed) == 1 else asked not in listed


def id_key(response_id: str | None) -> float | None:
    """Return a number that stands for an id within this process. It is negative if the id could recur by chance."""
    if not response_id:
        return None
    return (hash(response_id) % 2**52 + 1.0) * (1 if len(response_id) >= _UNIQUE_ID else -1)


class Sighting(NamedTuple):
    """What is kept of a successful reply, so that a copy of it can be recognised."""

    key: float  # of its id
    characters: float
    began: float
    latency: float
    streaming: float  # the seconds from its first output to its last

    def copies(self, original: "Sighting") -> bool:
        """Return whether this is a replay of a reply with the same id, on a server whose ids vary."""
        if self.characters != original.characters or self.began < original.began + original.latency:
            return False
        is_faster = _FASTER * self.latency < original.latency and _FASTER * self.streaming <= original.streaming
        return is_faster or self.key > 0


def _sighting(row: RequestRow) -> Sighting | None:
    if (key := id_key(row.response_id)) is None or row.start_time is None or row.latency is None:
        return None
    streaming = 0.0 if row.ttft is None else row.latency - row.ttft
    return Sighting(key, row.output_characters or 0, row.start_time, row.latency, streaming)


class Replays:
    """Finds replies that a cache gave in the model's place, by the response id of the reply that they copy."""

    def __init__(self, earlier: Iterable[RequestRow] = ()) -> None:
        """`earlier` are replies to other commands, the latest first."""
        self._originals = {reply.key: reply for reply in map(_sighting, earlier) if reply}
        self._probes: set[float | None] = set()
        self._fixed: set[float | None] = set()  # the ids of servers that have the same for every reply

    def note_probes(self, response_ids: Iterable[str]) -> None:
        """Take in the ids of the probes' replies. No prompt of a run is the probe's, so one that returns is fixed."""
        self._probes |= set(map(id_key, response_ids))

    def is_replay(self, row: RequestRow) -> bool:
        """Return whether a row copies an earlier one, and otherwise remember it."""
        if (reply := _sighting(row)) is None or (key := reply.key) in self._probes or key in self._fixed:
            return False
        if (original := self._originals.get(key)) is None:
            if len(self._originals) == MOST_REMEMBERED:
                self._originals.clear()
            self._originals[key] = reply
            return False
        if key > 0 and reply.characters != original.characters:
            self._fixed.add(key)
        return len(self._originals) + len(self._probes) > 1 and reply.copies(original)
