"""A server's profile: the engine model that was fitted to it, how wrong that was, and which loads it has seen."""

import math
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec

from evalkit_server.engine_model import Profile
from evalkit_server.generation import StartError

from ..analysis.json_struct import JsonStruct
from ..analysis.verdict import Reason
from ..errors import EvalkitError

if TYPE_CHECKING:
    from ..results.selection import Finder

_FILE_SUFFIXES = (".json", ".toml", ".yaml", ".yml")
Checked = Literal["throughput", "tpot", "ttft", "ttft_p90"]
LABELS: dict[Checked, str] = {"throughput": "throughput", "tpot": "TPOT", "ttft": "TTFT", "ttft_p90": "TTFT p90"}
# The highest error with which a profile predicts. TTFT hangs on which few prompts happened to collide.
_MOST_ERROR: dict[Checked, float] = {"throughput": 0.15, "tpot": 0.15, "ttft": 0.4, "ttft_p90": 0.4}
_MOST_SCATTER = 0.2  # beyond it, requests are not served alike, as by replicas that differ
_MOST_OUT_OF_STEP = 0.2  # a long step holds up every stream of one engine, so beyond it there are several
_CAUSES = (
    "Its speed may have varied, as on a shared API or a busy machine, or several replicas may share its address. "
    "Profile one replica again while nothing else runs; a longer --max-duration averages more of that out."
)


class Extent(JsonStruct, frozen=True):
    """The most that an engine was given."""

    sequences: int = 0  # at once
    kv_tokens: int = 0
    request_tokens: int = 0  # of one prompt and its reply


class HeldOut(JsonStruct, frozen=True):
    """A load that was kept out of the fit. Throughput is in output tokens a second, and the times are medians."""

    concurrency: int | None
    rate: float | None
    requests: int
    prompt_tokens: float  # this and the next are means
    output_tokens: float
    measured: dict[Checked, float]
    predicted: dict[Checked, float]
    scatter: float  # the typical error in one request's TPOT, beyond that of the whole load

    def error(self, metric: Checked) -> float:
        """Return the fraction by which the prediction was too high."""
        return self.predicted[metric] / self.measured[metric] - 1


class Provenance(JsonStruct, frozen=True):
    """What a profile was measured on, and how well it fits."""

    model: str
    url: str
    api: str
    is_chat: bool
    started_at: float
    covered: Extent
    held_out: list[HeldOut]
    unreached: list[str]  # the limits that are only known to be at least what was covered
    least_chunk: int = 1  # the most prompt tokens that a step was seen to read
    unseparated: list[str] = []  # the costs that its loads could not tell from the others
    tokenizer: str | None = None
    template_tokens: int | None = None
    refused_tokens: int | None = None  # the shortest request that the server turned down or cut
    out_of_step: float | None = None  # the fraction of streams that another's long step did not hold up
    stops_early: bool = False  # it ended replies before their cap
    speculates: bool = False
    versions: dict[str, Any] = {}

    def error(self, metric: Checked) -> float:
        """Return the root mean square of a metric's errors on the held-out loads."""
        return math.sqrt(fmean(load.error(metric) ** 2 for load in self.held_out))

    def reasons(self) -> Iterator[Reason]:
        """Yield what was judged of the fit. Nothing is predicted from it unless all of these pass."""
        if self.unseparated:
            text = f"Its loads cannot tell {' and '.join(self.unseparated)} from the other costs."
            yield Reason("separated", "inconclusive", f"{text} Allow it more time, tokens or concurrency.")
        if (self.out_of_step or 0) > _MOST_OUT_OF_STEP:
            text = (
                f"{self.out_of_step:.0%} of streams went on while another waited for a step, so several engines seem "
                "to share this address. Profile one replica, and predict the pool with --replicas."
            )
            yield Reason("one_engine", "fail", text, value=self.out_of_step, limit=_MOST_OUT_OF_STEP)
        if not self.held_out:
            yield Reason("held_out", "inconclusive", "No load was left to test the fit on. Allow it more tokens.")
            return
        cause = f" {_CAUSES}"
        # One chance meeting of two prompts can double the p90 of a few dozen requests, so most loads must be off.
        tail = median(abs(load.error("ttft_p90")) for load in self.held_out)
        judged: list[tuple[str, float, float, str]] = [
            (name, tail if name == "ttft_p90" else self.error(name), most, f"in {LABELS[name]}")
            for name, most in _MOST_ERROR.items()
        ]
        scatter = fmean(load.scatter for load in self.held_out)
        for name, value, most, where in [*judged, ("scatter", scatter, _MOST_SCATTER, "from request to request")]:
            text = f"The model is {value:.1%} off {where} on the held-out loads; the limit is {most:.0%}."
            if value > most:
                text, cause = text + cause, ""
            yield Reason(name, "pass" if value <= most else "fail", text, value=value, limit=most)


class ServerProfile(NamedTuple):
    """A profile under the name that the user gave for it. One that was written by hand has no provenance."""

    name: str
    engine: Profile
    measured: Provenance | None

    @classmethod
    def of(cls, name: str, engine: Profile) -> "ServerProfile":
        """Return the profile that a stored or exported document holds."""
        try:
            return cls(name, engine, msgspec.convert(engine.measured, Provenance | None))
        except msgspec.ValidationError as error:
            raise EvalkitError(f"The profile {name} has a damaged `measured`: {error}. Export it again.") from None

    def to_dict(self) -> dict[str, Any]:
        """Return what is stored and exported, which `serve --simulate --profile` reads too."""
        document: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self.engine))
        return document | {"measured": self.measured and self.measured.to_dict()}

    def require_a_fit(self) -> "ServerProfile":
        """Return it, unless its model did not fit its server."""
        reasons = self.measured.reasons() if self.measured else ()
        if problem := next((reason.text for reason in reasons if reason.is_problem), None):
            raise EvalkitError(f"Nothing is predicted from the profile {self.name}. {problem} `evalkit perf` measures.")
        return self


def stored_profile(name: str, findings: dict[str, Any]) -> ServerProfile | None:
    """Return the profile in a command's findings, if it made one."""
    document = findings.get("profile")
    return ServerProfile.of(name, msgspec.convert(document, Profile, strict=False)) if document else None


def find_profile(word: str, finder: "Finder") -> ServerProfile:
    """Return the profile in a file, or that of the latest `evalkit profile` that a word fits. It must be a fit."""
    path = Path(word).expanduser()
    if path.suffix.lower() in _FILE_SUFFIXES:
        try:
            return ServerProfile.of(word, Profile.read(path)).require_a_fit()
        except StartError as error:
            raise EvalkitError(str(error)) from None
    cure = "Make one with `evalkit profile --url URL --name NAME`, or give a .json file that `evalkit export` wrote."
    try:
        selection = finder.select(word)
    except EvalkitError as error:
        raise EvalkitError(f"{error} {cure}") from None
    if (command := selection.invocation.command) != "profile":
        raise EvalkitError(f"{word} is no profile, but the result of `evalkit {command or 'perf'}`. {cure}")
    if doubt := selection.superseded():
        raise EvalkitError(doubt)
    if not (profile := stored_profile(word, selection.findings)):
        raise EvalkitError(f"The profile {word} was not finished. `evalkit show {word}` says why. Run it again.")
    return profile.require_a_fit()
