"""Whether two models that rank next to each other really differ, by a paired interval on their kept losses."""

import math
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from stages.reporting.columns import Column
from stages.reporting.figures import Figure
from stages.reporting.tables import Cell, Table
from stages.scoring.intervals import ratio_interval, t_percentile
from stages.scoring.metrics import window_sums


@dataclass(frozen=True)
class Difference:
    value: float
    margin: float | None  # of its 95% interval

    @property
    def is_clear(self) -> bool:
        return self.margin is not None and abs(self.value) > self.margin

    def shown(self, as_ratio: bool) -> str:
        values = [self.value] if self.margin is None else [self.value + sign * self.margin for sign in (0, -1, 1)]
        value, *bounds = (f"{math.exp(min(one, 700)):.5g}" if as_ratio else f"{one:+.3g}" for one in values)
        return f"{value} [{', '.join(bounds)}]" if bounds else value


def neighbours(column: Column) -> Table:
    """Models are ranked by KL divergence if they have a reference, and otherwise by loss."""
    has_kl = bool(column.by_reference)
    has_answers = column.settings.get("passage") and column.settings.get("accuracy")
    rows: list[list[str | Cell | None]] = []
    for contest in column.contests:
        ranked = sorted(
            contest, key=lambda one: (one.scored_digest, one.metrics["kl_divergence" if has_kl else "loss"])
        )
        for better, worse in pairwise(ranked):
            if better.scored_digest != worse.scored_digest:
                continue
            found = {"perplexity": difference(better, worse, "nll", per_passage=bool(column.settings.get("passage")))}
            if has_kl:
                found["KL"] = difference(better, worse, "kl")
            clear = [name for name, one in found.items() if one.is_clear]
            verdict = f"yes, in {' and '.join(clear)}" if clear else "not clearly"
            rows.append([column.labels[better], column.labels[worse], verdict])
            rows[-1] += [one.shown(as_ratio=name == "perplexity") for name, one in found.items()]
            rows[-1] += [f"{flips(better, worse):.2%}"] if has_answers else []
    names = ["model", "the next", "do they differ?", "perplexity ratio"]
    names += ["KL difference"] * has_kl + ["answers that flip"] * bool(has_answers)
    return Table(f"Each model and the next best: {column.title}", [[name] for name in names], rows, labels=3)


def difference(first: Figure, second: Figure, array: str, *, per_passage: bool = False) -> Difference:
    """The second's mean less the first's. For means over a tag, the margin covers the spread of their members too."""
    plan = first.plan
    group = np.unique(plan.group, return_inverse=True)[1]
    units = np.bincount(group, None if per_passage else plan.scored)
    ours, theirs = (
        np.array([np.bincount(group, window_sums(member.array(array), plan)) for member in figure.members])
        for figure in (first, second)
    )
    excess = theirs.mean(0) - ours.mean(0)
    value = float(excess.sum() / units.sum())
    if len(units) < 2:
        return Difference(value, None)
    margin = ratio_interval(excess, units)[1] - value
    if degrees := len(ours) + len(theirs) - 2:
        means = [members.sum(1) / units.sum() for members in (ours, theirs) if len(members) > 1]
        error = math.sqrt(sum(members.var(ddof=1) / len(members) for members in means))
        margin = math.hypot(margin, t_percentile(degrees) * error)
    return Difference(value, margin)


def flips(first: Figure, second: Figure) -> float:
    """The share of passages that only one of the two gets right."""
    ours, theirs = (
        [window_sums(member.array("correct"), member.plan) == member.plan.scored for member in figure.members]
        for figure in (first, second)
    )
    return float(np.mean([one != other for one, other in product(ours, theirs)]))
