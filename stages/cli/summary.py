"""A result in a few lines for the terminal."""

from typing import Any

from stages.reporting.formatting import HEAD_ONLY, describe
from stages.request.output import Output
from stages.scoring.metrics import METRICS

COUNTS = ["rows", "empty_rows", "null_rows", "documents", "tokens", "windows", "tokens_dropped", "samples", "missing"]
COUNTS += ["skipped", "special_tokens_in_text", "sources"]


def summary(output: Output) -> str:
    counts = output.counts
    if output.step == "report":
        return counts["text"]
    if isinstance(counts.get("skipped"), str):
        return f"{output.step}: left empty. {counts['skipped']}"
    lines = [f"{output.step}: {describe(counts['definition']) if 'definition' in counts else 'done'}"]
    if metrics := counts.get("metrics"):
        shown = [name for name, metric in METRICS.items() if metric.in_summary and name in metrics]
        lines += [f"  {name.replace('_', ' ')}: {_figure(metrics, name)}" for name in shown]
        lines.append(f"  {metrics['tokens_scored']:,} tokens scored in {metrics['windows']:,} windows")
        if metrics.get("size_bytes"):
            bits = f", {metrics['bits_per_weight']:.2f} bits per weight" if metrics["bits_per_weight"] else ""
            lines.append(f"  size: {metrics['size_bytes'] / 1e6:,.1f} MB{bits}")
        if counts["head_only"]:
            lines.append(f"  These windows are {HEAD_ONLY}")
    if nonzero := {name: counts[name] for name in COUNTS if counts.get(name)}:
        lines.append(f"  {describe(nonzero)}")
    return "\n".join(lines)


def _figure(metrics: dict[str, Any], name: str) -> str:
    value, low, high = (metrics.get(name + suffix) for suffix in ("", "_low", "_high"))
    if value is None:
        return "too large for a float"
    if low is None or high is None:
        return f"{value:.4f}"
    return f"{value:.4f} (95%: {low:.4f} to {high:.4f})"
