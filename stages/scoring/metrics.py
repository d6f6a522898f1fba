"""Every metric: what it means, and how it is derived from per-token losses.

A metric is a function of one total divided by another. Its interval treats the plan's groups as the independent
draws, since the tokens of one window are not independent.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stages.windows.plan import Plan

_Z = 1.959964  # the normal distribution's 97.5th percentile
# Student's t at the same percentile, for 1 to 9 degrees of freedom.
_T = (12.706205, 4.302653, 3.182446, 2.776445, 2.570582, 2.446912, 2.364624, 2.306004, 2.262157)


class Metric(NamedTuple):
    name: str
    digits: str  # a format specification
    meaning: str
    needs_reference: bool = False
    best: Callable[..., float] | None = min  # picks the best of several values; None if no value is better
    of_model: bool = False  # it is the same on every text
    is_count: bool = False
    short: str = ""  # a heading for a narrow column
    is_headline: bool = False  # people compare it, so summaries and DVC's tables have it
    on_request: bool = False  # a report shows it only if it is asked for


def _kl_percentile(name: str, short: str, meaning: str, *, on_request: bool = False) -> Metric:
    return Metric(name, ".4g", meaning, needs_reference=True, short=short, on_request=on_request)


def _count(name: str, meaning: str, *, of_model: bool = False) -> Metric:
    return Metric(name, ",.0f", meaning, best=None, of_model=of_model, is_count=True, on_request=True)


# Every metric, in the order of a report.
METRICS = {
    "perplexity": Metric(
        "perplexity",
        ".2f",
        "The exponential of the mean loss of a token or, under the LAMBADA protocols, of a passage's whole target. "
        "Lower is better. Per token, it compares only models that share a tokenizer.",
        is_headline=True,
    ),
    "token_perplexity": Metric("token perplexity", ".2f", "The perplexity of the targets, per token."),
    "word_perplexity": Metric(
        "word perplexity",
        ".2f",
        "The same total loss, per word of the scored text. It compares across tokenizers.",
    ),
    "byte_perplexity": Metric("byte perplexity", ".4f", "The same total loss, per UTF-8 byte of the scored text."),
    "bits_per_byte": Metric(
        "bits per byte",
        ".4f",
        "Bits needed to code a byte of the scored text. It compares across tokenizers.",
    ),
    "glm_perplexity": Metric("GLM perplexity", ".2f", "The total loss divided by all the text's tokens but one."),
    "adjusted_perplexity": Metric(
        "adjusted perplexity", ".2f", "GLM's perplexity per word, with words counted before detokenizing."
    ),
    "accuracy": Metric(
        "accuracy",
        ".2%",
        "The share of questions whose likeliest choice is the right one, or of LAMBADA's passages in which each token "
        "of the last word was the model's first choice.",
        best=max,
        is_headline=True,
    ),
    "accuracy_norm": Metric(
        "length-normalized accuracy",
        ".2%",
        "The accuracy when each choice's log-likelihood is divided by its length in characters.",
        best=max,
        short="accuracy (norm)",
        is_headline=True,
    ),
    "last_token_accuracy": Metric(
        "last-token accuracy",
        ".2%",
        "The share of passages whose last token was the model's first choice.",
        best=max,
        is_headline=True,
    ),
    "perplexity_ratio": Metric(
        "perplexity ratio",
        ".4f",
        "The model's perplexity divided by its reference's, on the same tokens. If the interval leaves out 1, the two "
        "differ, even where their own intervals overlap.",
        needs_reference=True,
    ),
    "kl_divergence": Metric(
        "KL divergence",
        ".4g",
        "How far the model's predictions are from its reference's: the mean KL(reference || model) over the whole "
        "vocabulary, in nats. It is 0 for identical predictions, and lower is better.",
        short="KL",
        needs_reference=True,
        is_headline=True,
    ),
    "kl_estimate": Metric(
        "estimate of KL",
        ".4g",
        "On replies that the reference sampled: the mean of its log-probability less the model's. That estimates the "
        "KL divergence without bias, and needs only the model's losses.",
        short="KL estimate",
        needs_reference=True,
    ),
    "kl_p50": _kl_percentile("median KL", "", "Half of the tokens have a smaller KL divergence."),
    "kl_p90": _kl_percentile("90th percentile of KL", "KL p90", "One token in ten has a larger one.", on_request=True),
    "kl_p95": _kl_percentile("95th percentile of KL", "KL p95", "One token in 20 has a larger one.", on_request=True),
    "kl_p99": _kl_percentile("99th percentile of KL", "KL p99", "One token in a hundred has a larger KL divergence."),
    "kl_p999": _kl_percentile(
        "99.9th percentile of KL", "KL p99.9", "One token in a thousand has a larger one.", on_request=True
    ),
    "kl_max": _kl_percentile("maximum KL", "KL max", "The largest KL divergence of any token.", on_request=True),
    "top1_agreement": Metric(
        "top-1 agreement",
        ".2%",
        "The share of tokens at which both have the same first choice.",
        needs_reference=True,
        best=max,
        short="top-1",
        is_headline=True,
    ),
    "answer_flips": Metric(
        "answers that flip",
        ".2%",
        "The share of questions or passages that one of the two gets right and the other wrong. Accuracy hides those "
        "that cancel.",
        needs_reference=True,
    ),
    "loss": Metric("loss", ".4f", "The mean negative natural logarithm of the true token's probability, in nats."),
    "tokens_scored": Metric("tokens scored", ",.0f", "How many tokens were predicted.", best=None, is_count=True),
    "words_scored": _count("words scored", "The words of the scored text."),
    "bytes_scored": _count("bytes scored", "The UTF-8 bytes of the scored text."),
    "windows": _count("windows", "How many windows the model was given."),
    "questions": _count("questions", "How many questions of a task were scored."),
    "conversations": _count("conversations", "How many conversations were scored."),
    "conversations_cut": _count("conversations cut", "How many of those were longer than `seqlen`."),
    "size_bytes": Metric("size", "", "The bytes of the weights.", best=None, of_model=True, is_count=True),
    "parameters": _count("parameters", "The number of weights that those bytes stand for.", of_model=True),
    "bits_per_weight": Metric(
        "bits per weight",
        ".2f",
        "The size in bits over the number of weights, with embeddings and scales.",
        best=None,
        of_model=True,
        is_count=True,
    ),
    "sparsity": Metric(
        "sparsity",
        ".1%",
        "The share of zeros among the weights of the linear layers, the head aside.",
        best=None,
        of_model=True,
        is_count=True,
    ),
}
KL_PERCENTILES = {"kl_p50": 50, "kl_p90": 90, "kl_p95": 95, "kl_p99": 99, "kl_p999": 99.9, "kl_max": 100}
COUNTS = ("tokens_scored", "words_scored", "bytes_scored", "windows", "questions")
SIZES = ("size_bytes", "parameters", "bits_per_weight")
GLM_LOSS_CAP = 20

# A protocol names its accuracy metric, and must not take the name of anything else in metrics.json.
_OTHER_NAMES = [
    name for name in (*METRICS, "reference_perplexity", "reference_sparsity") if not name.endswith("accuracy")
]
RESERVED_NAMES = (
    *(name + suffix for name in _OTHER_NAMES for suffix in ("", "_low", "_high")),
    *(f"reference_{name}" for name in SIZES),
    "canonical",
    "head_only",
)


class _Rate(NamedTuple):
    """The metric `transform(total of one column / total of another)`. The ratio cannot leave `bounds`."""

    numerator: str
    denominator: str
    transform: Callable[[np.ndarray], np.ndarray] = np.asarray
    bounds: tuple[float, float] = (0, math.inf)


def summarize(
    arrays: dict[str, np.ndarray],
    plan: Plan,
    text: np.ndarray,
    *,
    unit: str = "token",
    accuracy_name: str | None = None,
    glm: dict[str, int] | None = None,
    is_sampled: bool = False,
) -> dict[str, float | None]:
    """The content of metrics.json. A metric too large for a float is None, and one with a zero divisor is left out.

    `text` holds the bytes and words that each window scores; `glm` the tokens and words of the whole text.
    `is_sampled` says that the reference sampled the scored tokens.
    """
    columns = {name: window_sums(values, plan) for name, values in arrays.items()}
    columns |= {"token": plan.scored, "passage": np.ones(len(plan)), "byte": text[:, 0], "word": text[:, 1]}
    rates = {
        "perplexity": _Rate("nll", unit, np.exp),
        "loss": _Rate("nll", "token"),
        "word_perplexity": _Rate("nll", "word", np.exp),
        "byte_perplexity": _Rate("nll", "byte", np.exp),
        "bits_per_byte": _Rate("nll", "byte", lambda loss: loss / math.log(2)),
    }
    tokens = int(plan.scored.sum())
    if unit == "passage":
        rates["token_perplexity"] = _Rate("nll", "token", np.exp)
    if accuracy_name and unit == "passage":
        columns["passage_correct"] = columns["correct"] == plan.scored
        rates[accuracy_name] = _Rate("passage_correct", "passage", bounds=(0, 1))
        if "reference_correct" in columns:
            columns["passage_flips"] = columns["passage_correct"] != (columns["reference_correct"] == plan.scored)
            rates["answer_flips"] = _Rate("passage_flips", "passage", bounds=(0, 1))
    elif accuracy_name:
        rates[accuracy_name] = _Rate("correct", "token", bounds=(0, 1))
    if glm:
        for name, count in (("glm_perplexity", glm["tokens"]), ("adjusted_perplexity", glm["words"])):
            if count > 1:
                rates[name] = _glm_rate(tokens / (count - 1))
    if "reference_nll" in arrays:
        columns["excess"] = columns["nll"] - columns["reference_nll"]
        rates["reference_perplexity"] = _Rate("reference_nll", unit, np.exp)
        rates["perplexity_ratio"] = _Rate("excess", unit, np.exp, bounds=(-math.inf, math.inf))
        if "kl" in arrays:
            rates["kl_divergence"] = _Rate("kl", "token")
        if is_sampled:
            rates["kl_estimate"] = _Rate("excess", "token", bounds=(-math.inf, math.inf))
        rates["top1_agreement"] = _Rate("agree", "token", bounds=(0, 1))
    return _estimates(rates, _by_group(columns, plan), arrays, plan, text)


def summarize_choices(
    arrays: dict[str, np.ndarray], plan: Plan, text: np.ndarray, choices: np.ndarray
) -> dict[str, float | None]:
    """The metrics of questions. There is no perplexity, since most of the scored text is wrong answers."""
    columns = {name: window_sums(arrays[name], plan) for name in ("kl", "agree") if name in arrays}
    totals = _by_group(columns | {"token": plan.scored}, plan)
    totals |= {
        name: are_right(arrays["nll"], plan, choices, name == "accuracy_norm") for name in ("accuracy", "accuracy_norm")
    }
    totals["passage"] = np.ones(len(totals["token"]))
    if "reference_nll" in arrays:
        totals["answer_flips"] = totals["accuracy"] != are_right(arrays["reference_nll"], plan, choices)
    rates = {name: _Rate(name, "passage", bounds=(0, 1)) for name in ("accuracy", "accuracy_norm", "answer_flips")}
    rates |= {"kl_divergence": _Rate("kl", "token"), "top1_agreement": _Rate("agree", "token", bounds=(0, 1))}
    rates = {name: rate for name, rate in rates.items() if rate.numerator in totals}
    return _estimates(rates, totals, arrays, plan, text) | {"questions": len(totals["token"])}


def are_right(nll: np.ndarray, plan: Plan, choices: np.ndarray, by_length: bool = False) -> np.ndarray:
    """Whether each question's likeliest choice is right. Of choices that tie, the first counts, as in the harness.

    `choices` has a row for each window: its question, whether it is right, and its length.
    """
    with np.errstate(divide="ignore"):  # a blank choice is then never the likeliest
        losses = window_sums(nll, plan) / (choices[:, 2] if by_length else 1)
    ranked = np.lexsort((losses, choices[:, 0]))
    return choices[ranked[np.unique(choices[:, 0], return_index=True)[1]], 1].astype(bool)


def _by_group(columns: dict[str, np.ndarray], plan: Plan) -> dict[str, np.ndarray]:
    group = np.unique(plan.group, return_inverse=True)[1]
    return {name: np.bincount(group, column) for name, column in columns.items()}


def _estimates(
    rates: dict[str, _Rate],
    group_totals: dict[str, np.ndarray],
    arrays: dict[str, np.ndarray],
    plan: Plan,
    text: np.ndarray,
) -> dict[str, float | None]:
    metrics: dict[str, float | None] = {}
    for name, rate in rates.items():
        metrics |= _estimate(name, rate, group_totals)
    if "kl" in arrays:
        percentiles = np.percentile(np.asarray(arrays["kl"], np.float64), list(KL_PERCENTILES.values()))
        metrics |= dict(zip(KL_PERCENTILES, map(_finite, percentiles), strict=True))
    size, words = (round(float(total)) for total in text.sum(axis=0))
    counts = {"tokens_scored": int(plan.scored.sum()), "words_scored": words, "bytes_scored": size}
    return metrics | counts | {"windows": len(plan)}


def mean_over_domains(domains: list[dict[str, Any]]) -> dict[str, float]:
    """The plain mean of each metric that all the domains have. Their intervals combine as independent errors do."""
    means = {}
    for name in (name for name in domains[0] if not name.endswith(("_low", "_high")) and name not in COUNTS):
        values, lows, highs = (
            np.array([one.get(name + end) for one in domains], float) for end in ("", "_low", "_high")
        )
        if np.isfinite(values).all():
            means[name] = float(values.mean())
            for end, bounds, sign in (("_low", lows, -1), ("_high", highs, 1)):
                if np.isfinite(bounds).all():
                    means[name + end] = means[name] + sign * math.hypot(*(bounds - values)) / len(domains)
    return means


def headline(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: metrics[name] for name, metric in METRICS.items() if metric.is_headline and name in metrics}


def size_metrics(size_bytes: int | None, parameters: int | None) -> dict[str, float | None]:
    """The size, the parameters and the bits per weight. Each is None if unknown, as for a function."""
    bits = 8 * size_bytes / parameters if size_bytes and parameters else None
    return dict(zip(SIZES, (size_bytes, parameters, bits), strict=True))


def with_size_label(metrics: dict[str, Any], size_bytes: int | None) -> dict[str, Any]:
    """The metrics with a size that the user gave. A model with no count of weights takes its reference's."""
    parameters = metrics.get("parameters") or (metrics.get("reference_parameters") if size_bytes else None)
    return metrics | size_metrics(size_bytes or metrics.get("size_bytes"), parameters)


def window_sums(values: np.ndarray, plan: Plan) -> np.ndarray:
    """The float64 total, for each window, of an array that has one entry for each scored token."""
    return np.bincount(np.repeat(np.arange(len(plan)), plan.scored), values, len(plan))


def _glm_rate(scale: float) -> _Rate:
    """GLM's perplexity: the total loss divided by a count of the whole text, whatever was scored, and then capped."""
    return _Rate("nll", "token", lambda loss: np.exp(np.minimum(loss * scale, GLM_LOSS_CAP)))


def _estimate(name: str, rate: _Rate, group_totals: dict[str, np.ndarray]) -> dict[str, float | None]:
    """The metric, with its interval if at least two groups count towards it."""
    numerators, denominators = group_totals[rate.numerator], group_totals[rate.denominator]
    if denominators.sum() <= 0:
        return {}
    ratios = {name: numerators.sum() / denominators.sum()}
    if np.count_nonzero(denominators) > 1:
        low, high = ratio_interval(numerators, denominators)
        if rate.bounds == (0, 1):  # a share. Its interval is no narrower than if all its trials were independent
            least_low, least_high = share_interval(numerators.sum(), denominators.sum())
            is_exact = rate.denominator == "passage"
            low, high = (least_low, least_high) if is_exact else (min(low, least_low), max(high, least_high))
        if high - low > 1e-12 * abs(high) or not numerators.any():  # a few groups that tie show no spread
            ratios[f"{name}_low"], ratios[f"{name}_high"] = np.clip((low, high), *rate.bounds)
    with np.errstate(over="ignore"):
        return {key: _finite(rate.transform(ratio)) for key, ratio in ratios.items()}


def _finite(value: np.ndarray) -> float | None:
    """The value, or None if it is not finite, since JSON has no infinity."""
    return float(value) if np.isfinite(value) else None


def t_percentile(degrees: int) -> float:
    """The percentile of Student's t for a 95% interval. Beyond the table, a Cornish-Fisher expansion is within 2e-4."""
    if degrees <= len(_T):
        return _T[degrees - 1]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _Z + sum(term / degrees**power for power, term in enumerate(terms, 1))


def ratio_interval(numerators: np.ndarray, denominators: np.ndarray) -> tuple[float, float]:
    """A t interval for `sum(numerators) / sum(denominators)`, given each group's totals. It needs two groups."""
    groups, total = len(numerators), float(denominators.sum())
    ratio = float(numerators.sum()) / total
    residuals = numerators - ratio * denominators
    standard_error = math.sqrt(groups / (groups - 1) * float(np.square(residuals).sum())) / total
    margin = t_percentile(groups - 1) * standard_error
    return ratio - margin, ratio + margin


def share_interval(successes: float, trials: float) -> tuple[float, float]:
    """Wilson's interval. Unlike a t interval, it has a width when every trial came out the same."""
    centre = (successes + _Z**2 / 2) / (trials + _Z**2)
    margin = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return centre - margin, centre + margin
