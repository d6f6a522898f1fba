"""How models' scores vary: with the choice of text, the position in a window, the domain and the window's length."""

import math
from typing import Any

import numpy as np

from stages.messages import printable
from stages.reporting.charts.canvas import (
    COLOURS,
    GREY,
    MAX_ROWS,
    Chart,
    add_legend,
    colours_for,
    draw_lines,
    estimate,
    fit_scale,
    render,
    short,
)
from stages.reporting.formatting import heading, number
from stages.reporting.rows import Scores
from stages.scoring.metrics import METRICS
from stages.windows.plan import NO_PREFIX, Plan

BINS = 24
MIN_TOKENS = 48  # in a bin
MAX_DOMAINS = 24

Rows = dict[str, Scores]


def loss_by_position(nll: np.ndarray, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    """Mean context length and mean loss, in bins that widen with the context, as the loss changes ever more slowly."""
    first = plan.score_from + (plan.prefix != NO_PREFIX)
    context = np.arange(len(nll)) + np.repeat(first - (np.cumsum(plan.scored) - plan.scored), plan.scored)
    below = np.r_[0, np.cumsum(np.bincount(context))]
    edges = [0]
    for edge in np.geomspace(context.min(), context.max() + 1, BINS).astype(int):
        if min(below[edge] - below[edges[-1]], len(nll) - below[edge]) >= min(MIN_TOKENS, len(nll) / 4):
            edges.append(edge)
    bins = np.searchsorted(edges, context, side="right") - 1
    return np.bincount(bins, context) / np.bincount(bins), np.bincount(bins, nll) / np.bincount(bins)


def intervals(name: str, where: str, rows: Rows, metric: str) -> Chart:
    """Each model's metric with its interval, beside its loss by position."""
    shown = _first_rows(rows)
    colours = _colours(shown, "perplexity")
    has_loss = all("loss" in scores.metrics for scores in shown.values())  # questions have none

    def draw(canvas: Any) -> None:
        ratios = (2, 3) if has_loss else (1,)
        left, *others = canvas.subplots(
            1, len(ratios), width_ratios=ratios, gridspec_kw={"wspace": 0.06}, squeeze=False
        )[0]
        values = np.array([estimate(scores.metrics, metric) for scores in shown.values()])
        for row, (label, (value, *bounds)) in enumerate(zip(shown, values, strict=True)):
            left.plot(bounds, [row, row], color=colours.get(label, GREY), linewidth=2)
            left.plot(value, row, "o", color=colours.get(label, GREY))
        left.set_yticks(range(len(shown)), list(map(short, shown)))
        bar = "standard deviation" if any(len(scores.results) > 1 for scores in rows.values()) else "95% interval"
        title = f"{heading(metric).capitalize()}, with its {bar}{_of_how_many(rows)}"
        left.set(ylim=(len(shown) - 0.5, -0.5), title=title)
        left.grid(axis="x")
        if METRICS[metric].digits.endswith("%"):
            left.xaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
        else:
            fit_scale(left, "x", values, span=30)
        for right in others:
            lines = {label: loss_by_position(one.array("nll"), one.results[0].plan) for label, one in shown.items()}
            _along_context(right, lines, colours)
            right.set(title="Loss by position in the window", xlabel="tokens of context", ylabel="mean loss (nats)")

    return render(
        name, where, (11 if has_loss else 6, max(2.9, 1.3 + (0.35 if len(shown) < 12 else 0.22) * len(shown))), draw
    )


def by_position(name: str, where: str, rows: Rows) -> Chart:
    kl, extra = {}, {}
    for label, scores in _first_rows(rows).items():
        kl[label] = loss_by_position(scores.array("kl"), scores.results[0].plan)
        extra[label] = loss_by_position(scores.array("nll") - scores.array("reference_nll"), scores.results[0].plan)
    colours = _colours(_first_rows(rows), "kl_divergence")
    return _kl_and_extra_loss(name, where, kl, extra, colours, f"by position{_of_how_many(rows)}", "tokens of context")


def by_seqlen(name: str, where: str, rows: dict[str, list[Scores]]) -> Chart:
    """Chart KL divergence and extra loss against seqlen.

    `rows` has each model's scores, from the shortest length up.
    """
    kl, extra = {}, {}
    for label, line in list(rows.items())[:MAX_ROWS]:
        lengths = [scores.results[0].settings["seqlen"] for scores in line]
        kl[label] = lengths, [scores.metrics["kl_divergence"] for scores in line]
        extra[label] = lengths, [np.mean(scores.array("nll") - scores.array("reference_nll")) for scores in line]
    colours = _colours({label: rows[label][-1] for label in kl}, "kl_divergence")
    return _kl_and_extra_loss(name, where, kl, extra, colours, f"against seqlen{_of_how_many(rows)}", "seqlen")


def by_domain(name: str, where: str, rows: Rows, metric: str) -> Chart:
    """A grid of models by domains. Of many domains, it has those with the most tokens."""
    from matplotlib.colors import LogNorm

    shown, domains = _first_rows(rows), next(iter(rows.values())).domains
    names = sorted(sorted(domains, key=lambda one: -domains[one]["tokens_scored"])[:MAX_DOMAINS])
    parts = [[scores.domains.get(one, {}) for one in names] for scores in shown.values()]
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

    return render(name, where, (4 + 0.8 * len(names), 1.8 + 0.25 * len(shown)), draw)


def _colours(rows: Rows, metric: str) -> dict[str, str]:
    if len(rows) <= len(COLOURS):  # from the last, so that a model has one colour in charts with and without references
        return dict(zip(reversed(rows), COLOURS, strict=False))
    return colours_for(sorted(rows, key=lambda label: rows[label].metrics.get(metric) or math.inf))


def _kl_and_extra_loss(
    name: str, where: str, kl: Any, extra: Any, colours: dict[str, str], title: str, along: str
) -> Chart:
    def draw(canvas: Any) -> None:
        for axes, lines, what in zip(canvas.subplots(1, 2), (kl, extra), ("KL divergence", "Extra loss"), strict=True):
            _along_context(axes, lines, colours)
            fit_scale(axes, "y", np.concatenate([values for _, values in lines.values()]))
            axes.set(title=f"{what} {title}", xlabel=along, ylabel="nats for each token")
        add_legend(canvas, list(kl), colours)

    return render(name, where, (11, 3.7), draw)


def _along_context(axes: Any, lines: dict[str, Any], colours: dict[str, str]) -> None:
    draw_lines(axes, lines, colours)
    fit_scale(axes, "x", np.concatenate([lengths for lengths, _ in lines.values()]), span=3.9, base=2)


def _first_rows(rows: Rows) -> Rows:
    return dict(list(rows.items())[:MAX_ROWS])


def _of_how_many(rows: dict[str, Any]) -> str:
    return f" (the first {MAX_ROWS} of {len(rows)})" if len(rows) > MAX_ROWS else ""
