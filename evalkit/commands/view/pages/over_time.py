"""A run over time: charts that zoom together, above a bar for each request."""

from functools import partial

from ....errors import EvalkitError
from ....report import spikes
from ....report.cells import plural
from ....report.explanation import caveats
from ....report.over_time import Panel, panels_of, server_panels
from ....results.reader import MOST_BARS, View
from .. import plots
from .base import Asked, Opened, Page

_SHORTEST = 0.01  # seconds in a view
LISTED_BY = {"itl": "max_itl"}  # gaps are listed by their requests


def page(asked: Asked) -> Page:
    """Return the page. Its script fetches the `charts_in_view`."""
    opened = Opened.of(asked)
    reader = opened.database.reader(opened.run_id)
    outline, listed = reader.outline, []
    for explained in outline.spikes if outline else ():
        assert outline
        spike = explained.spike
        during = {"from": f"{spike.start:.12g}", "to": f"{spike.end:.12g}"}
        wait = spike.waits[-1].name if spike.waits else None
        which = {"by": LISTED_BY.get(wait, wait), "only": "measured"} if wait else {"by": "sent", "only": "failed"}
        margin = spike.end - spike.start
        around = {"from": f"{max(0, spike.start - margin):.12g}", "to": f"{spike.end + margin:.12g}"}
        addresses = opened.url("requests", None, **during, **which), opened.url("time", None, **around)
        listed.append((explained.described, spikes.sentence(explained, outline.axis.origin), *addresses))
    notes = caveats(reader.run.explanation, of_single_waits=True) if reader.run.explanation else []
    return opened.page("over_time.html", "Over time", reader.run, outline=outline, spikes=listed, notes=notes)


def _caption(view: View, has_causes: bool, is_partial: bool) -> str:
    if not len(view.drawn):
        return "No request was under way here." if view.is_whole else "Zoom in to see the requests."
    if not view.is_whole:
        each = f"each{' with its causes' * (not has_causes)}, up to {MOST_BARS:,} at once"
        return f"Only {len(view.drawn):,} of the slowest are drawn. Zoom in to see {each}."
    order = " A TTFT's parts are drawn in a fixed order, not as they happened." * has_causes
    more = " Finding their causes…" if is_partial else order
    return f"{plural(len(view.drawn), 'request')}. Click one to open it.{more}"


def charts_in_view(asked: Asked) -> Page:
    """Return the charts of the part of a run that the address names."""
    opened = Opened.of(asked)
    reader = opened.database.reader(opened.run_id)
    if not (outline := reader.outline):
        raise EvalkitError("No request of this run has ended.")
    begin, end = asked.seconds(outline.axis.span) or (0.0, outline.axis.span)
    seconds = (begin, max(end, begin + _SHORTEST))
    view, run = reader.view(*seconds), reader.run

    def address(panel: Panel) -> str:
        if panel.wait:
            return opened.url("requests", by=LISTED_BY.get(panel.wait, panel.wait), only="measured")
        return opened.url("requests", by="sent", only="all")

    stages = [outline.first_due + stage.start for stage in run.stages]
    shaded = [explained.spike for explained in outline.spikes]
    draw = partial(plots.over_time, axis=view.axis, view=seconds, spikes=shaded, stages=stages, address=address)
    windows = view.windows if outline.whole_until is None else view.windows.without_load_after(outline.whole_until)
    charts = draw(panels_of(run, windows), whole_until=outline.whole_until)
    has_causes = reader.is_at_hand(view.drawn.ok) or (view.is_whole and asked.is_patient)
    waits, is_partial = reader.spans(view.drawn) if has_causes else None, view.is_whole and not has_causes
    bars = plots.timeline(view.drawn, waits, outline.axis.origin, seconds, opened.url("requests"))
    charts["caption"] = f"Windows of {view.axis.width:g} s. A wait counts where it began. Click one for its requests."
    bars["caption"] = _caption(view, waits is not None, is_partial)
    made = {"charts": charts, "timeline": bars}
    made |= {"server": draw(server_panels(view.windows))} if run.server_metrics else {}
    return Page(None, "", {"span": outline.axis.span, "view": seconds, "figures": made, "isPartial": is_partial})
