"""Whether two models really differ: paired intervals, from their kept losses on the same tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.messages import UserError
from stages.result.result import Result
from stages.scoring.metrics import are_right, ratio_interval, share_interval, t_percentile, window_sums


@dataclass(frozen=True)
class Totals:
    """One metric's totals in each independent part of the text, with a row for each run of the model."""

    sums: np.ndarray
    units: np.ndarray  # the tokens or passages of each part
    is_share: bool = False

    @property
    def variance(self) -> float:
        """The variance of the mean over the runs."""
        means = self.sums.sum(1) / self.units.sum()
        return float(means.var(ddof=1) / len(means)) if len(means) > 1 else 0.0


def totals(runs: Sequence[Result], prefix: str = "", domain: str | None = None) -> dict[str, Totals]:
    """`nll`, `kl` and `correct`, where they apply. With the prefix `reference_`, those of the runs' reference."""
    first = runs[0]
    rows, per_passage = _rows_in(first, domain), bool(first.settings.get("passage"))
    plan, is_kept = first.plan[rows], np.repeat(rows, first.plan.scored)
    # The windows are the parts of a lone document. A plan may have several entries for one window.
    parts = plan.group if len(np.unique(plan.group)) > 1 or "choices.npy" in first.files else plan.start
    parts = np.unique(parts, return_inverse=True)[1]
    tokens = np.bincount(parts, plan.scored)
    found: dict[str, Totals] = {}
    for name in ("nll", "kl", "correct"):
        if name == "kl" and prefix:
            found[name] = Totals(np.zeros((1, len(tokens))), tokens)
        elif f"{prefix}{name}.npy" in first.files and (name != "correct" or first.settings.get("accuracy")):
            sums = [window_sums(run.array(prefix + name)[is_kept], plan) for run in runs]
            if name == "correct" and per_passage:
                sums = [correct == plan.scored for correct in sums]
            units = np.bincount(parts) if per_passage and name != "kl" else tokens
            found[name] = Totals(np.array([np.bincount(parts, one) for one in sums]), units, name == "correct")
    if "choices.npy" in first.files:  # the losses of wrong answers make no perplexity
        answers = [are_right(run.array(f"{prefix}nll")[is_kept], plan, first.array("choices")[rows]) for run in runs]
        found["correct"] = Totals(np.array(answers, float), np.ones(len(answers[0])), is_share=True)
        del found["nll"]
    return found


def _rows_in(result: Result, domain: str | None) -> np.ndarray:
    """Whether each entry of the result's plan is in the domain."""
    if domain is None:
        return np.ones(len(result.plan), bool)
    if domain not in result.domains:
        raise UserError(f"{result.name} has no domain {domain!r}. It has {', '.join(result.domains) or 'none'}.")
    if "domains.npy" not in result.files:
        raise UserError(f"An earlier release made the result {result.name}. To compare its domains, evaluate it again.")
    return result.array("domains") == sorted(result.domains).index(domain)


def difference(first: Totals, second: Totals) -> tuple[float, float | None]:
    """The first's mean less the second's, and the margin of its 95% interval, which covers the spread of runs too.

    There is no margin where the parts are too few to show any spread, unless they do not differ at all.
    """
    excess = first.sums.mean(0) - second.sums.mean(0)
    value = float(excess.sum() / first.units.sum())
    if len(excess) < 2:
        return value, None
    margin = ratio_interval(excess, first.units)[1] - value
    if first.is_share:  # even if no answer flips, so many may flip in the next questions. This is Tango's bound
        margin = max(margin, share_interval(0, float(first.units.sum()))[1])
    if margin <= 1e-12 * abs(value) and excess.any():
        return value, None
    if degrees := len(first.sums) + len(second.sums) - 2:
        margin = math.hypot(margin, t_percentile(degrees) * math.sqrt(first.variance + second.variance))
    return value, margin


def differences(first: dict[str, Totals], second: dict[str, Totals]) -> dict[str, float | None]:
    found: dict[str, float | None] = {}
    for array, name in (("nll", "perplexity_ratio"), ("kl", "kl_difference"), ("correct", "accuracy_difference")):
        value, margin = difference(first[array], second[array]) if array in first and array in second else (None, None)
        for end, sign in (("", 0), ("_low", -1), ("_high", 1)):
            bound = None if value is None or (sign and margin is None) else value + sign * (margin or 0)
            bound = min(max(bound, -1), 1) if array == "correct" and bound is not None else bound
            found[name + end] = math.exp(min(bound, 700)) if array == "nll" and bound is not None else bound
    return found


class Comparison(dict[str, float | None]):
    """A dict whose entries are also attributes. None means not applicable, or too few windows for an interval."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"A comparison has no {name}, only {', '.join(self)}.")
        return self[name]


def compare(a: Result, b: Result, domain: str | None = None) -> Comparison:
    """`a` against `b`, paired on the same tokens: `perplexity_ratio`, `kl_difference` and `accuracy_difference`.

    Each has `_low` and `_high`, its 95% interval. KL divergences are compared only if they are from one reference.
    With `domain`, only its tokens count.
    """
    for result in (a, b):
        if not isinstance(result, Result):
            raise UserError(
                f"compare takes two results, as stages.results() lists them, not a {type(result).__name__}."
            )
    return compare_runs([a], [b], domain)


def compare_runs(runs_of_a: Sequence[Result], runs_of_b: Sequence[Result], domain: str | None = None) -> Comparison:
    """Compare the means of two models' runs. One model's runs have the same tokens and the same reference."""
    a, b = runs_of_a[0], runs_of_b[0]
    if a.scored_digest != b.scored_digest:
        ours, theirs = (one.definition.settings | {"tokenizer": one.settings.get("tokenizer")} for one in (a, b))
        keys = [key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]]
        raise UserError(
            f"{a.name} and {b.name} were not scored on the same tokens: they differ in "
            f"{', '.join(sorted(keys)) or 'their windows'}. Score both with the same text and settings."
        )
    first, second = totals(runs_of_a, "", domain), totals(runs_of_b, "", domain)
    if _is_reference_of(a, b) and "kl" not in first:
        first["kl"] = totals([b], "reference_", domain)["kl"]
    elif _is_reference_of(b, a) and "kl" not in second:
        second["kl"] = totals([a], "reference_", domain)["kl"]
    elif a.definition.reference_key != b.definition.reference_key:
        first.pop("kl", None)
    return Comparison(differences(first, second))


def _is_reference_of(model: Result, result: Result) -> bool:
    """A digest may not tell two models in memory apart, so the losses must agree too."""
    if result.settings.get("reference_weights") != model.weights:
        return False
    return not model.in_memory or np.allclose(model.nll, result.array("reference_nll"), rtol=0, atol=1e-3)
