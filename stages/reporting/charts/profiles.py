"""How models' figures vary: with the choice of text, the position in a window, the domain and the window's length."""

from typing import Any

import numpy as np

from stages.reporting.charts.canvas import (
    GREY,
    MOST_ROWS,
    Chart,
    add_legend,
    draw_lines,
    estimate,
    fit_scale,
    render,
    short,
)
from stages.reporting.figures import Figure
from stages.reporting.formatting import heading, number, printable
from stages.scoring.metrics import METRICS
from stages.windows.plan import NO_PREFIX, Plan

BINS = 24
FEWEST_TOKENS = 48  # in a bin
MOST_DOMAINS = 24

Rows = dict[str, Figure]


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


def intervals(name: str, rows: Rows, metric: str, colours: dict[str, str]) -> Chart:
    """Each model's figure with its interval, beside its loss by position."""
    shown = _first_rows(rows)

    def draw(canvas: Any) -> None:
        left, right = canvas.subplots(1, 2, width_ratios=(2, 3), gridspec_kw={"wspace": 0.06})
        values = np.array([estimate(figure.metrics, metric) for figure in shown.values()])
        for row, (label, (value, *bounds)) in enumerate(zip(shown, values, strict=True)):
            left.plot(bounds, [row, row], color=colours.get(label, GREY), linewidth=2)
            left.plot(value, row, "o", color=colours.get(label, GREY))
        left.set_yticks(range(len(shown)), list(map(short, shown)))
        bar = "standard deviation" if any(len(figure.members) > 1 for figure in rows.values()) else "95% interval"
        title = f"{heading(metric).capitalize()}, with its {bar}{_of_how_many(rows)}"
        left.set(ylim=(len(shown) - 0.5, -0.5), title=title)
        left.grid(axis="x")
        if METRICS[metric].digits.endswith("%"):
            left.xaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
        else:
            fit_scale(left, "x", values, span=30)
        lines = {label: loss_by_position(figure.array("nll"), figure.plan) for label, figure in shown.items()}
        _along_context(right, lines, colours)
        right.set(title="Loss by position in the window", xlabel="tokens of context", ylabel="mean loss (nats)")

    return render(name, (11, max(2.6, 1 + (0.35 if len(shown) < 12 else 0.22) * len(shown))), draw)


def by_position(name: str, rows: Rows, colours: dict[str, str]) -> Chart:
    kl, extra = {}, {}
    for label, figure in _first_rows(rows).items():
        kl[label] = loss_by_position(figure.array("kl"), figure.plan)
        extra[label] = loss_by_position(figure.array("nll") - figure.array("reference_nll"), figure.plan)
    return _kl_and_extra_loss(name, kl, extra, colours, f"by position{_of_how_many(rows)}", "tokens of context")


def by_seqlen(name: str, rows: dict[str, list[Figure]], colours: dict[str, str]) -> Chart:
    """Each model has a figure for each length, from the shortest up."""
    kl, extra = {}, {}
    for label, figures in list(rows.items())[:MOST_ROWS]:
        lengths = [figure.definition.settings["seqlen"] for figure in figures]
        kl[label] = lengths, [figure.metrics["kl_divergence"] for figure in figures]
        extra[label] = lengths, [np.mean(figure.array("nll") - figure.array("reference_nll")) for figure in figures]
    return _kl_and_extra_loss(name, kl, extra, colours, f"against seqlen{_of_how_many(rows)}", "seqlen")


def by_domain(name: str, rows: Rows, metric: str) -> Chart:
    """A grid of models by domains. Of many domains, it has those with the most tokens."""
    from matplotlib.colors import LogNorm

    shown, domains = _first_rows(rows), next(iter(rows.values())).breakdown["domains"]
    names = sorted(sorted(domains, key=lambda one: -domains[one]["tokens_scored"])[:MOST_DOMAINS])
    parts = [[figure.breakdown["domains"].get(one, {}) for one in names] for figure in shown.values()]
    values = np.array([[estimate(metrics, metric)[0] for metrics in row] for row in parts])

    def draw(canvas: Any) -> None:
        axes, positive = canvas.subplots(), values[values > 0]
        shades = (
            LogNorm(positive.min(), positive.max() * 1.001, clip=True) if len(positive) else LogNorm(1, 2, clip=True)
        )
        darkness = shades(np.nan_to_num(values).ravel()).reshape(values.shape)
        axes.pcolormesh(darkness, cmap="Blues", vmin=-0.1, vmax=1.2, edgecolors="white")
        for (row, column), value in np.ndenumerate(values):
            text, colour = (
                "-" if np.isnan(value) else number(metric, value),
                "white" if darkness[row, column] > 0.7 else "black",
            )
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", fontsize=8, color=colour)
        slanted = {"rotation": 30, "ha": "right"} if max(map(len, names)) > 10 else {}
        axes.set_xticks(np.arange(len(names)) + 0.5, [short(printable(one)) for one in names], **slanted)
        axes.set_yticks(np.arange(len(shown)) + 0.5, list(map(short, shown)))
        largest = f", the largest {len(names)} of {len(domains)}" if len(names) < len(domains) else ""
        title = heading(metric)[0].upper() + heading(metric)[1:]
        axes.set(ylim=(len(shown), 0), title=f"{title} by domain{largest}{_of_how_many(rows)}")
        axes.spines[:].set_visible(False)

    return render(name, (4 + 0.8 * len(names), 1.5 + 0.25 * len(shown)), draw)


def _kl_and_extra_loss(name: str, kl: Any, extra: Any, colours: dict[str, str], title: str, along: str) -> Chart:
    def draw(canvas: Any) -> None:
        for axes, lines, what in zip(canvas.subplots(1, 2), (kl, extra), ("KL divergence", "Extra loss"), strict=True):
            _along_context(axes, lines, colours)
            fit_scale(axes, "y", np.concatenate([values for _, values in lines.values()]))
            axes.set(title=f"{what} {title}", xlabel=along, ylabel="nats for each token")
        add_legend(canvas, list(kl), colours)

    return render(name, (11, 3.4), draw)


def _along_context(axes: Any, lines: dict[str, Any], colours: dict[str, str]) -> None:
    draw_lines(axes, lines, colours)
    fit_scale(axes, "x", np.concatenate([lengths for lengths, _ in lines.values()]), span=3.9, base=2)


def _first_rows(rows: Rows) -> Rows:
    return dict(list(rows.items())[:MOST_ROWS])


def _of_how_many(rows: dict[str, Any]) -> str:
    return f" (the first {MOST_ROWS} of {len(rows)})" if len(rows) > MOST_ROWS else ""
