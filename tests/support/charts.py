"""Leaves out the charts of a report that a test has no use for. Making them takes most of the report's time."""

from evalkit.report import page


def only_charts(monkeypatch, *names, drawings=page.drawings):
    """Make the charts of these kinds, if any, and no others."""
    monkeypatch.setattr(page, "drawings", lambda chart: drawings(chart) if chart.name in names else {})


def each_chart_once(monkeypatch, drawings=page.drawings):
    """Make the first chart of each kind. A run's own charts are made once for each command."""
    made = set()

    def unless_made(chart):
        key = chart.name, hasattr(chart.subject, "run") and chart.subject.run.invocation_id
        if key in made:
            return {}
        made.add(key)
        return drawings(chart)

    monkeypatch.setattr(page, "drawings", unless_made)
