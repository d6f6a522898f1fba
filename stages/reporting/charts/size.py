"""Quality against size: the chart that says which model to ship."""

import math
from itertools import product
from typing import Any

import numpy as np

from stages.reporting.charts.canvas import COLOURS, GREY, Chart, estimate, fit_scale, render, short
from stages.reporting.figures import Figure
from stages.reporting.formatting import heading

MOST_LABELS = 40  # the best come first
_BARS = {True: "standard deviations of several runs", False: "95% intervals of one run"}
_FONT = 8  # points
_DISTANCES = (5, 14, 26, 40, 58, 80)  # from a point to its label, in points
_DIRECTIONS = ((1, 0), (-1, 0), (1, 0.7), (1, -0.7), (-1, 0.7), (-1, -0.7), (0.3, 1), (-0.3, -1))

Box = tuple[float, float, float, float]


def by_size(name: str, title: str, rows: dict[str, Figure], metric: str) -> Chart | None:
    """`metric` is one for which lower is better. A model of unknown size has no point."""
    points = {label: (one.metrics.get("size_bytes"), estimate(one.metrics, metric)) for label, one in rows.items()}
    points = {label: (size, values) for label, (size, values) in points.items() if size and np.isfinite(values[0])}
    if len(points) < (1 if metric == "kl_divergence" else 2):
        return None
    labels, (sizes, values) = list(points), map(np.array, zip(*points.values(), strict=True))
    unit, unit_name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if sizes.max() >= pair[0]), (1e3, "kB"))
    are_means = {len(figure.members) > 1 for figure in rows.values()}
    bars = ", or ".join(_BARS[kind] for kind in sorted(are_means, reverse=True))

    def draw(canvas: Any) -> None:
        axes, x, y, best = canvas.subplots(), sizes / unit, values[:, 0], best_at_each_size(sizes, values[:, 0])
        fit_scale(axes, "x", x)
        fit_scale(axes, "y", y)
        low = np.maximum(values[:, 1], y / 3) if axes.get_yscale() == "log" else values[:, 1]
        axes.vlines(x, low, values[:, 2], color=GREY, linewidth=1.2)
        axes.plot(x, y, "o", markerfacecolor="white", markeredgecolor="#5a6572", markersize=5)
        axes.plot(x[best], y[best], "o-", color=COLOURS[0], markersize=6, linewidth=1, label="best at its size")
        axes.set(title=f"{title}\nBars are {bars}", xlabel=f"size ({unit_name})", ylabel=heading(metric))
        axes.margins(0.16, 0.1)
        axes.grid()
        legend = axes.legend(loc="upper right")
        canvas.draw_without_rendering()
        canvas.set_layout_engine("none")  # labels are placed for this layout
        _label_points(axes, np.stack([x, y], 1), labels, best, tuple(legend.get_window_extent().extents))

    return render(name, (7, 4.4) if len(points) <= 12 else (10, 6.5), draw)


def best_at_each_size(sizes: np.ndarray, values: np.ndarray) -> list[int]:
    """The models that none of the same size or less can beat, from the smallest up."""
    best: list[int] = []
    for index in np.lexsort((values, sizes)).tolist():
        if not best or values[index] < values[best[-1]]:
            best.append(index)
    return best


def _label_points(axes: Any, points: np.ndarray, labels: list[str], best: list[int], legend: Any) -> None:
    """Each label goes to the nearest place where it covers no point and no other label."""
    scale = 72 / axes.figure.dpi
    places, frame = axes.transData.transform(points) * scale, tuple(axes.bbox.extents * scale)
    taken = np.array([*((x - 3, y - 3, x + 3, y + 3) for x, y in places), np.array(legend) * scale])
    for index in list(dict.fromkeys([*best, *np.argsort(points[:, 1]).tolist()]))[:MOST_LABELS]:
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
