"""What every chart shares: its frame, labels that keep clear of one another, and its SVG."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.transforms import Bbox

from ..cells import clip
from ..colours import GREY

_INK = "#010203"  # becomes the page's own text colour
_WIDE, _NARROW = 10.0, 4.4  # inches
_OFFSETS = ((7, 5), (7, -12), (-7, 5), (-7, -12), (9, -3), (-9, -3), (4, 14), (-4, -21))  # points


class Label(NamedTuple):
    """A text to put beside a point."""

    panel: Any
    text: str
    point: tuple[float, float]


class _Shown(Figure):
    """A notebook shows it without pyplot, which would keep every figure alive."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with _in_any_script():
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


@contextmanager
def _in_any_script() -> Iterator[None]:
    """Matplotlib's font lacks many scripts. A browser draws the text in its own."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def new_figure(
    rows: int, columns: int, height: float, narrow: bool = False, **options: Any
) -> tuple[Figure, list[Any]]:
    """Return a figure and its panels. In a narrow one, the columns stand below one another."""
    if narrow and columns > 1:
        rows, columns, height = columns, 1, 0.75 * height * columns
    figure = _Shown(figsize=(_NARROW if narrow else _WIDE, height), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color=GREY, alpha=0.25, linewidth=0.5)
        panel.set_axisbelow(True)
    return figure, panels


def as_label(text: str, width: int = 48) -> str:
    """Return a user's text so that matplotlib takes it neither for a formula nor, by an underscore, as hidden."""
    shown = clip(text, width).replace("$", r"\$")
    return f" {shown}" if shown.startswith("_") else shown


def legend_below(figure: Figure, *panels: Any) -> None:
    """Put a legend below a figure, in as many columns as fit. The figure grows to hold it."""
    entries = {
        label: handle for panel in panels for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    if not entries:
        return
    width, height = figure.get_size_inches()
    columns = max(1, min(len(entries), int(width / (0.7 + 0.075 * max(map(len, entries))))))
    figure.set_size_inches(width, height + 0.22 * -(-len(entries) // columns))
    figure.legend(entries.values(), entries, loc="outside lower center", frameon=False, fontsize=9, ncols=columns)


def place_labels(figure: Figure, labels: Sequence[Label]) -> None:
    """Draw each label where it covers no marker and no earlier label. One that has no such place is left out."""
    with _in_any_script():
        figure.draw_without_rendering()
        taken = [
            Bbox(np.array([centre - 4, centre + 4]))
            for panel in figure.axes
            for line in panel.lines
            if line.get_marker() != "None"
            for centre in panel.transData.transform(line.get_xydata())
        ]
        for panel, text, point in labels:
            for offset in _OFFSETS:
                side = "left" if offset[0] > 0 else "right"
                drawn = panel.annotate(
                    text, point, offset, textcoords="offset points", fontsize=8, ha=side, in_layout=False
                )
                box = drawn.get_window_extent().padded(1)
                if all(panel.bbox.contains(*corner) for corner in box.corners()) and not box.count_overlaps(taken):
                    taken.append(box)
                    break
                drawn.remove()


def from_zero(panel: Any) -> None:
    """Start both of a panel's axes at zero."""
    panel.update_datalim([(0, 0)])
    panel.margins(x=0.12, y=0.1)
    panel.autoscale_view()
    panel.set(xlim=0, ylim=0)


def as_svg(figure: Figure) -> str:
    """Return a chart for a page: transparent, and in the page's own text colour, so that it suits light and dark."""
    for panel in figure.axes:
        panel.tick_params(which="both", colors=_INK)
        panel.spines[:].set_color(_INK)
    for text in figure.findobj(matplotlib.text.Text):
        text.set_color(_INK)
    file = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), _in_any_script():
        # Left to `savefig`, fitting the margins would take a whole extra drawing.
        FigureCanvasSVG(figure)
        ConstrainedLayoutEngine().execute(figure)
        figure.set_layout_engine(None)
        figure.savefig(
            file, format="svg", transparent=True, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    return "<svg" + file.getvalue().partition("<svg")[2].replace(_INK, "currentColor")
