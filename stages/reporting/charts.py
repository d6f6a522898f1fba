"""One SVG chart for each column: intervals beside loss by position."""

import io
import re
import warnings
from typing import TYPE_CHECKING

import numpy as np

from stages.reporting.columns import Column
from stages.reporting.figures import Figure
from stages.reporting.tables import headlines
from stages.scoring.metrics import METRICS
from stages.windows.plan import NO_PREFIX, Plan

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#777777")
MARKERS = "osD^v"
LARGEST = 1e30  # drawn; an axis overflows long before a float does
LABEL_WIDTH = 36
BINS = 24
FEWEST_TOKENS = 48  # in a bin
STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3ad",
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e9ed",
}


def chart(column: Column, labels: list[str]) -> str:
    """`labels` are the rows of the whole report, so that a model has one colour throughout."""
    import matplotlib.figure
    import matplotlib.style

    styles = {
        label: {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index // len(COLOURS) % len(MARKERS)]}
        for index, label in enumerate(labels)
    }
    svg = io.StringIO()
    # A fixed salt and no date make the bytes repeat.
    with matplotlib.style.context(["default", STYLE | {"svg.hashsalt": column.title}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        canvas = matplotlib.figure.Figure((11, max(2.6, 1 + 0.35 * len(column.rows))), layout="constrained")
        left, right = canvas.subplots(1, 2, width_ratios=(2, 3), gridspec_kw={"wspace": 0.06})
        _intervals(left, column.rows, headlines(column)[0], styles)
        _positions(right, column.rows, styles)
        canvas.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    # Groups are numbered from 1 in each chart, and a page may not hold an id twice.
    return re.sub(r'<g id="[^"]*"', "<g", svg.getvalue()[svg.getvalue().index("<svg") :])


def loss_by_position(nll: np.ndarray, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    """Mean context length and mean loss, in bins that widen with the context, as the loss changes ever more slowly."""
    first = plan.score_from + (plan.prefix != NO_PREFIX)
    context = np.arange(len(nll)) + np.repeat(first - (np.cumsum(plan.scored) - plan.scored), plan.scored)
    below = np.r_[0, np.cumsum(np.bincount(context))]
    edges = [0]
    for edge in np.geomspace(context.min(), context.max() + 1, BINS).astype(int):
        if min(below[edge] - below[edges[-1]], len(nll) - below[edge]) >= min(FEWEST_TOKENS, len(nll) / 4):
            edges.append(edge)
    bins = np.searchsorted(edges, context, side="right") - 1
    return np.bincount(bins, context) / np.bincount(bins), np.bincount(bins, nll) / np.bincount(bins)


def _intervals(axes: "Axes", rows: dict[str, Figure], metric: str, styles: dict[str, dict]) -> None:
    drawn = []
    for row, (label, figure) in enumerate(rows.items()):
        values = np.array([figure.metrics.get(metric + end) for end in ("", "_low", "_high")], float)
        values[values > LARGEST] = np.nan
        axes.plot(values[1:], [row, row], color=styles[label]["color"], linewidth=2)
        axes.plot(values[0], row, **styles[label])
        drawn += list(values[np.isfinite(values)])
    axes.set_yticks(range(len(rows)), [_short(label) for label in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_title(f"{METRICS[metric].name.capitalize()}, with its 95% interval")
    axes.grid(axis="x")
    if METRICS[metric].digits.endswith("%"):
        axes.xaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
    elif drawn and max(drawn) > 30 * min(drawn):
        axes.set_xscale("log")
        _plain_ticks(axes.xaxis)


def _positions(axes: "Axes", rows: dict[str, Figure], styles: dict[str, dict]) -> None:
    for label, figure in rows.items():
        axes.plot(*loss_by_position(figure.array("nll"), figure.plan), markersize=3, **styles[label])
    if axes.dataLim.xmax > 8 * axes.dataLim.xmin:
        axes.set_xscale("log", base=2)
        _plain_ticks(axes.xaxis)
    axes.set(title="Loss by position in the window", xlabel="tokens of context", ylabel="mean loss (nats)")
    axes.grid()


def _short(label: str) -> str:
    """At most two lines. The end is kept, since that is where the paths of checkpoints differ."""
    label = label if len(label) <= 2 * LABEL_WIDTH else "..." + label[3 - 2 * LABEL_WIDTH :]
    return f"{label[:LABEL_WIDTH]}\n{label[LABEL_WIDTH:]}".strip()


def _plain_ticks(axis: "Axis") -> None:
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")
