"""A result in a few lines for the terminal."""

from typing import Any

from stages.messages import in_units
from stages.reporting.formatting import HEAD_ONLY, describe, printable
from stages.request.output import Output
from stages.scoring.metrics import METRICS

COUNTS = ["rows", "empty_rows", "null_rows", "documents", "tokens", "windows", "tokens_dropped", "samples", "missing"]
COUNTS += ["skipped", "special_tokens_in_text", "sources"]
MOST_DOMAINS = 30  # that are shown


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
        if "conversations" in metrics:
            lines.append(
                f"  {metrics['conversations']:,} conversations, of which {metrics['conversations_cut']:,} were cut"
            )
        metrics = output.result.metrics if output.result else metrics
        if metrics.get("size_bytes"):
            bits = f", {metrics['bits_per_weight']:.2f} bits per weight" if metrics["bits_per_weight"] else ""
            lines.append(f"  size: {in_units(metrics['size_bytes'])}{bits}")
        if "domains" in counts:
            lines += _domain_lines(counts)
        if counts["head_only"]:
            lines.append(f"  These windows are {HEAD_ONLY}")
    if nonzero := {name: counts[name] for name in COUNTS if counts.get(name)}:
        lines.append(f"  {describe(nonzero)}")
    lines += [f"  {line}" for line in counts.get("file_summary", [])]
    if "preview" in counts:
        lines.append(f"  The first sample starts: {printable(counts['preview'])}")
    return "\n".join(lines)


def _domain_lines(counts: dict[str, Any]) -> list[str]:
    shown = [name for name in ("perplexity", "kl_divergence") if name in counts["metrics"]]
    rows = [*list(counts["domains"].items())[:MOST_DOMAINS], ("mean over domains", counts["domain_mean"])]
    lines = [
        f"  {printable(domain)}: " + ", ".join(f"{name.replace('_', ' ')} {_figure(metrics, name)}" for name in shown)
        for domain, metrics in rows
    ]
    return lines + (["  domains.json has the other domains"] if len(counts["domains"]) > MOST_DOMAINS else [])


def _figure(metrics: dict[str, Any], name: str) -> str:
    value, low, high = (metrics.get(name + suffix) for suffix in ("", "_low", "_high"))
    if value is None:
        return "too large for a float"
    if low is None or high is None:
        return f"{value:.4f}"
    return f"{value:.4f} (95%: {low:.4f} to {high:.4f})"
