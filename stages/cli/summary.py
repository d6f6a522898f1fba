"""What a stage made, in a few lines. Its settings, and all of an evaluation's metrics, need --verbose."""

from typing import Any

from stages.messages import is_verbose, printable, wrapped
from stages.reporting.formatting import describe, heading, number
from stages.run.request import Output
from stages.scoring.metrics import METRICS

COUNTS = [
    "rows",
    "empty_rows",
    "null_rows",
    "documents",
    "tokens",
    "windows",
    "tokens_dropped",
    "special_tokens_in_text",
]


def summary(output: Output) -> str:
    """Describe a stage's output. The text is empty for a stage that has nothing to say."""
    counts = output.counts
    if output.step == "report":
        return counts["text"]
    if output.step == "sensitivity":
        from stages.reporting.sensitivity import sensitivity_tables

        tables, trust = sensitivity_tables(output.folder)
        return f"\n{tables}\n\n{wrapped(trust)}\nEvery tensor is in tensors.csv, and heat_map.png shows them, in:"
    if isinstance(counts.get("skipped"), str):
        return wrapped(f"{output.step}: left empty. {counts['skipped']}")
    lines = [describe(counts["definition"])] if is_verbose() and "definition" in counts else []
    if metrics := output.result.metrics if output.result else None:
        shown = [name for name in METRICS if name in metrics and (is_verbose() or METRICS[name].is_headline)]
        shown = [name for name in shown if metrics[name] is not None or not METRICS[name].of_model]
        lines += [f"{heading(name)}: {_with_interval(metrics, name)}" for name in shown]
    if output.step == "sample":
        drawn = counts["definition"]
        count = counts.get("samples", drawn["nsamples"])
        size = f"{'up to ' * ('lengths.npy' in output.files)}{drawn['seqlen']:,} tokens"
        lines.append(f"{count:,} samples of {size} from {printable(drawn['dataset'])}, with seed {drawn['seed']}")
    elif nonzero := {name.replace("_", " "): counts[name] for name in COUNTS if counts.get(name)}:
        lines.append(describe(nonzero))
    lines += output.summary
    if "preview" in counts:
        lines.append(f"The first sample starts: {printable(counts['preview'])}")
    return wrapped(f"{output.step}: " + "\n  ".join(lines)) if lines else ""


def _with_interval(metrics: dict[str, Any], name: str) -> str:
    bounds = [number(name, metrics[name + end]) for end in ("_low", "_high") if name + end in metrics]
    return number(name, metrics[name]) + f" (95%: {' to '.join(bounds)})" * bool(bounds)
