"""The main chart: a metric against the models' size, or against a tag such as their sparsity."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from stages.messages import UserError, printable
from stages.reporting.charts.canvas import COLOURS, GREY, Chart, estimate, fit_scale, render, short
from stages.reporting.columns import Column, grouped
from stages.reporting.formatting import heading
from stages.reporting.rows import Row
from stages.reporting.study import Study
from stages.reporting.tables import has_a_best
from stages.scoring.metrics import METRICS

MAX_LABELS = 40  # the best come first
_BARS = {True: "standard deviations of several runs", False: "95% intervals of one run"}
_MARKERS = "osD^vP"
_FONT = 8  # points
_DISTANCES = (5, 14, 26, 40, 58, 80)  # from a point to its label, in points
_DIRECTIONS = ((1, 0), (-1, 0), (1, 0.7), (1, -0.7), (-1, 0.7), (-1, -0.7), (0.3, 1), (-0.3, -1))

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Axis:
    """The value on a chart's horizontal axis, and the tag that groups models into lines."""

    metric: str | None = "size_bytes"
    tag: str | None = None
    series: str | None = None

    @classmethod
    def of(cls, study: Study, x: str | None, series: str | None) -> "Axis":
        tags = sorted({name for row in study.rows for name in row.tags})
        metrics = [name for name, metric in METRICS.items() if metric.of_model]
        x = "size_bytes" if x in (None, "size") else x
        is_metric = x in metrics
        axis = cls(x if is_metric else None, None if is_metric else str(x).removeprefix("tags."))
        for key, tag in (("x", axis.tag), ("series", series and str(series).removeprefix("tags."))):
            if tag is not None and tag not in tags and study.rows:
                choices = [f"tags.{name}" for name in tags] + metrics * (key == "x")
                raise UserError(f"No result has the tag {tag!r}. {key} may be: {', '.join(choices) or 'a tag'}.")
        return cls(axis.metric, axis.tag, series and series.removeprefix("tags."))

    @property
    def word(self) -> str:
        return str(self.tag or self.metric).removesuffix("_bytes")

    def place(self, row: Row) -> Any:
        """The row's value on the axis: a number, or the text of a tag that is not numeric.

        None if the row has no value.
        """
        value = row.tags.get(self.tag) if self.tag else row.metric(str(self.metric))
        try:
            return (
                value if value is None or isinstance(value, bool) or not math.isfinite(float(value)) else float(value)
            )
        except ValueError:
            return value


def draw(name: str, column: Column, rows: list[Row], metric: str, axis: Axis) -> Chart | None:
    """Plot a metric against the axis, for rows that share a reference. Rows that lack either value are skipped."""
    values = {row: estimate(row.cells[column].metrics, metric) for row in rows}
    rows = [row for row in rows if axis.place(row) is not None and np.isfinite(values[row][0])]
    reference = rows[0].reference if rows else None
    if len(rows) < (1 if reference else 2):
        return None
    is_mean = {len(row.cells[column].results) > 1 for row in rows}
    bars = ", or ".join(_BARS[kind] for kind in sorted(is_mean, reverse=True))
    what, along = heading(metric), printable(axis.tag) if axis.tag else heading(str(axis.metric))
    title = f"{what[0].upper()}{what[1:]} against {along} on {column.heading}"

    def on_canvas(canvas: Any) -> None:
        axes = canvas.subplots()
        x, x_of_reference = _place_along(axes, axis, rows, reference)
        points = np.array([values[row] for row in rows])
        y_of_reference = _reference_level(reference, column, metric)
        if METRICS[metric].digits.endswith("%"):
            axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
        else:
            fit_scale(axes, "y", [*points[:, 0], *filter(None, [y_of_reference])])
        low = np.maximum(points[:, 1], points[:, 0] / 3) if axes.get_yscale() == "log" else points[:, 1]
        axes.vlines(x, low, points[:, 2], color=GREY, linewidth=1.2)
        entries, best = _draw_points(axes, axis, rows, x, points[:, 0], metric, has_a_best(column, metric))
        if reference:
            entries += _draw_reference(axes, reference, x_of_reference, y_of_reference)
        against = f"Against {short(reference.label)}. " if reference else ""
        axes.set(title=f"{against}Bars are {bars}", ylabel=what)
        axes.margins(0.06 if axis.series else 0.16, 0.1)
        axes.grid()
        if entries:
            options = {"loc": "outside lower center", "ncols": min(len(entries), 3)}
            legend = canvas.legend([line for line, _ in entries], ["-"] * len(entries), **options)
            for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
                text.set_text(short(label))  # `legend` itself would drop a name that starts with an underscore
        if unnamed := [index for index, row in enumerate(rows) if axis.series not in row.tags]:
            canvas.draw_without_rendering()
            canvas.set_layout_engine("none")  # labels are placed for this layout
            in_title = f" against {reference.label}" if reference else ""
            labels = {index: rows[index].label.removesuffix(in_title) for index in unnamed}
            _label_points(axes, np.stack([x, points[:, 0]], 1), labels, best)

    return render(name, title, (6.4, 4.4) if len(rows) <= 12 or axis.series else (10, 6.5), on_canvas, png=True)


def _place_along(axes: Any, axis: Axis, rows: list[Row], reference: Row | None) -> tuple[np.ndarray, float | None]:
    """Set up the horizontal axis. Returns the rows' places on it, and the reference's if it has one."""
    places, theirs = [axis.place(row) for row in rows], axis.place(reference) if reference else None
    axes.set_xlabel(printable(axis.tag) if axis.tag else heading(str(axis.metric)))
    if not all(isinstance(place, float) for place in places):
        names = [f"{place:g}" if isinstance(place, float) else printable(str(place)) for place in places]
        kinds = list(dict.fromkeys(names))
        axes.set_xticks(range(len(kinds)), kinds)
        return np.array(list(map(kinds.index, names)), float), None
    theirs, unit = theirs if isinstance(theirs, float) else None, 1.0
    if axis.metric == "size_bytes":
        unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if max(places) >= pair[0]), (1e3, "kB"))
        axes.set_xlabel(f"size ({name})")
    if axis.tag and len(set(places)) <= 8:  # such as bit widths, which have no values between them
        axes.set_xticks(sorted(set(places)))
    if axis.metric == "sparsity":
        axes.xaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
    else:
        fit_scale(axes, "x", np.array(places + [theirs] * (theirs is not None)) / unit)
    return np.array(places) / unit, theirs and theirs / unit


def _reference_level(reference: Row | None, column: Column, metric: str) -> float | None:
    if reference is None or METRICS[metric].needs_reference or column not in reference.cells:
        return None
    return reference.cells[column].metrics.get(metric)


def _draw_points(
    axes: Any, axis: Axis, rows: list[Row], x: np.ndarray, y: np.ndarray, metric: str, is_ranked: bool
) -> tuple[list[tuple[Any, str]], list[int]]:
    """Returns the legend's entries, and the rows that are the best at their size."""
    axes.plot(x, y, "o", markerfacecolor="white", markeredgecolor="#5a6572", markersize=4)
    entries: list[Any] = []
    best = []
    in_series = [index for index, row in enumerate(rows) if axis.series in row.tags]
    for number, members in enumerate(grouped(in_series, lambda index: repr(rows[index].tags[str(axis.series)]))):
        members.sort(key=x.__getitem__)
        style = {"color": COLOURS[number % len(COLOURS)], "marker": _MARKERS[number % len(_MARKERS)], "markersize": 5}
        entries.append(
            (*axes.plot(x[members], y[members], **style), printable(str(rows[members[0]].tags[str(axis.series)])))
        )
    if is_ranked and not axis.series and axis.metric in ("size_bytes", "bits_per_weight"):
        best = best_at_each_size(x, -y if METRICS[metric].best is max else y)
        entries.append((*axes.plot(x[best], y[best], "o-", color=COLOURS[0], linewidth=1), "best at its size"))
    return entries, best


def _draw_reference(axes: Any, reference: Row, x: float | None, y: float | None) -> list[tuple[Any, str]]:
    """Draw the reference's value as a horizontal line or, for KL divergence, its position as a vertical line."""
    style = {"color": "#5a6572", "linestyle": "--", "linewidth": 1}
    if y is not None:
        if x is not None:
            axes.plot(x, y, "*", color=style["color"], markersize=9)
        return [(axes.axhline(y, **style), f"{reference.label} (reference)")]
    return [] if x is None else [(axes.axvline(x, **style), f"{reference.label} (reference)")]


def best_at_each_size(sizes: np.ndarray, values: np.ndarray) -> list[int]:
    """The models that none of the same size or less can beat, from the smallest up."""
    best: list[int] = []
    for index in np.lexsort((values, sizes)).tolist():
        if not best or values[index] < values[best[-1]]:
            best.append(index)
    return best


def _label_points(axes: Any, points: np.ndarray, labels: dict[int, str], best: list[int]) -> None:
    """Each label goes to the nearest place where it covers no point and no other label."""
    scale = 72 / axes.figure.dpi
    places, frame = axes.transData.transform(points) * scale, tuple(axes.bbox.extents * scale)
    taken = np.array([(x - 3, y - 3, x + 3, y + 3) for x, y in places])
    order = dict.fromkeys([*best, *np.argsort(points[:, 1]).tolist()])
    for index in [index for index in order if index in labels][:MAX_LABELS]:
        text = short(labels[index])
        width, height = 0.6 * _FONT * max(map(len, text.split("\n"))), 1.2 * _FONT * (1 + text.count("\n"))
        offsets = [(distance * right, distance * up) for distance, (right, up) in product(_DISTANCES, _DIRECTIONS)]
        boxes = [_box(places[index] + offset, offset[0] > 0, width, height) for offset in offsets]
        choice = int(np.argmin([_covered(box, taken, frame) for box in boxes]))
        taken = np.vstack([taken, boxes[choice]])
        is_far = math.hypot(*offsets[choice]) > 2 * _DISTANCES[0]
        line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.5, "shrinkA": 0, "shrinkB": 3}
        axes.annotate(
            text,
            points[index],
            offsets[choice],
            textcoords="offset points",
            horizontalalignment="left" if offsets[choice][0] > 0 else "right",
            verticalalignment="center",
            fontsize=_FONT,
            color=COLOURS[0] if index in best else "#3d4753",
            arrowprops=line | {"relpos": (float(offsets[choice][0] < 0), 0.5)} if is_far else None,
        )


def _box(anchor: np.ndarray, runs_right: bool, width: float, height: float) -> Box:
    left = anchor[0] if runs_right else anchor[0] - width
    return left, anchor[1] - height / 2, left + width, anchor[1] + height / 2


def _covered(box: Box, taken: np.ndarray, frame: Any) -> float:
    """The area that the box shares with others, or that lies outside the frame."""

    def shared(others: np.ndarray) -> float:
        sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
        return float(np.maximum(sides, 0).prod(1).sum())

    return round(shared(taken) + shared(np.array([box])) - shared(np.array([frame])), 3)
