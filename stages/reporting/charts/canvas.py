"""What all charts share: their style, their colours, and their file formats."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#882255", "#999933", "#444444")
GREY = "#aab1b9"
LARGEST = 1e30  # drawn; an axis overflows long before a float does
MAX_ROWS = 60  # of a chart that has one for each model
_LABEL_WIDTH = 36
_STYLE = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3ad",
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Chart:
    name: str  # of its files
    title: str  # what it shows, of which text and against which reference
    files: dict[str, bytes]  # by suffix

    @property
    def inline(self) -> str:
        """The SVG for a page, with ids made unique, since matplotlib numbers each chart's groups from 1."""
        svg = self.files["svg"].decode()
        return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])


def render(name: str, title: str, inches: tuple[float, float], draw: Callable[[Any], None], png: bool = False) -> Chart:
    """Save the chart that `draw` puts on a matplotlib figure. A fixed salt and no date keep the bytes repeatable."""
    import matplotlib.figure
    import matplotlib.style

    svg, pdf, bitmap = io.StringIO(), io.BytesIO(), io.BytesIO()
    with matplotlib.style.context(["default", _STYLE | {"svg.hashsalt": name}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a browser draws the text with its own fonts
        canvas = matplotlib.figure.Figure(inches, layout="constrained")
        canvas.suptitle(textwrap.fill(title, int(12 * inches[0])), x=0.01, ha="left", fontsize=10, weight="bold")
        draw(canvas)
        canvas.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        canvas.set_layout_engine("none")
        canvas.savefig(pdf, format="pdf", metadata=dict.fromkeys(("CreationDate", "Creator", "Producer")))
        if png:
            canvas.savefig(bitmap, format="png", dpi=150, metadata={"Software": None})
    files = {"svg": svg.getvalue().encode(errors="backslashreplace"), "pdf": pdf.getvalue(), "png": bitmap.getvalue()}
    return Chart(name, title, {suffix: content for suffix, content in files.items() if content})


def colours_for(ranked: list[str]) -> dict[str, str]:
    """Colours for some of many models, from the best to the worst. The others are grey."""
    places = np.linspace(0, len(ranked) - 1, len(COLOURS) - 2).round().astype(int)
    return {ranked[place]: colour for place, colour in zip(places, COLOURS, strict=False)}


def estimate(metrics: dict[str, Any], metric: str) -> np.ndarray:
    """A value and its bounds, with NaN for what cannot be drawn. For a mean, the bounds are one standard deviation."""
    values = np.array([metrics.get(metric + end) for end in ("", "_low", "_high")], float)
    if f"{metric}_sd" in metrics:
        values = values[0] + np.array([0, -1, 1]) * metrics[f"{metric}_sd"]
    return np.where(values > LARGEST, np.nan, values)


def draw_lines(axes: Any, lines: dict[str, tuple[Any, Any]], colours: dict[str, str]) -> None:
    for label, (x, y) in lines.items():
        style = {"marker": "o", "markersize": 3, "zorder": 3} if label in colours else {"linewidth": 0.6, "marker": "."}
        axes.plot(x, y, color=colours.get(label, GREY), **{"markersize": 1} | style)
    axes.grid()


def add_legend(canvas: Any, labels: list[str], colours: dict[str, str]) -> None:
    from matplotlib.lines import Line2D

    entries = [(short(label), colours[label]) for label in labels if label in colours]
    if others := len(labels) - len(entries):
        entries.append((f"{others} others", GREY))
    legend = canvas.legend(
        [Line2D([], [], color=colour) for _, colour in entries], ["-"] * len(entries), loc="outside right center"
    )
    for text, (label, _) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(label)  # `legend` itself would drop a name that starts with an underscore


def fit_scale(axes: Any, which: str, values: Any, span: float = 10, base: int = 10) -> None:
    """Make the axis logarithmic if the values are positive and far apart."""
    from matplotlib import ticker

    values = np.asarray(values, float)
    values = values[np.isfinite(values)]
    if len(values) and values.min() > 0 and values.max() > span * values.min():
        getattr(axes, f"set_{which}scale")("log", base=base)
        axis = getattr(axes, f"{which}axis")
        if base == 10 and values.max() < 300 * values.min():
            axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")


def short(label: str) -> str:
    """Shorten a label and wrap it. The end is kept, since that is where the paths of checkpoints differ."""
    label = label if len(label) <= 2 * _LABEL_WIDTH else "..." + label[3 - 2 * _LABEL_WIDTH :]
    lines = [""]
    for piece in re.findall(rf"[^ /-]{{1,{_LABEL_WIDTH}}}[ /-]*|[ /-]+", label):  # a line ends only after those
        if lines[-1] and len(lines[-1] + piece.rstrip()) > _LABEL_WIDTH:
            lines.append("")
        lines[-1] += piece
    return "\n".join(line.rstrip() for line in lines)
