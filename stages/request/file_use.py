"""Tells the user which of their files and rows went where. Names are in no cache key, so no stage can say this."""

from typing import Any

from stages.config.graph import Step
from stages.corpus.download import NAMED_FILES
from stages.corpus.sources import Located
from stages.reporting.formatting import printable
from stages.runner.runner import Runner


def file_summary(step: Step, counts: dict[str, Any]) -> list[str]:
    """Lines for a download step's summary."""
    located: Located | None = step.externals["rows"].value if "rows" in step.externals else None
    if located is None or not located.names:
        return []
    share = f" of {counts['rows_read']:,}" if "carve" in located.key else ""
    lines = [f"{counts['rows']:,}{share} rows, from {_used(located, counts)}"]
    for split, names in located.others.items():
        if names:
            what = split if split == "left out" else f"not read here, being the {split} split"
            lines.append(f"{what}: {_listed(names[:NAMED_FILES], len(names))}")
    return lines


def held_out_warnings(runner: Runner, step: Step) -> list[str]:
    """A figure that stands under a folder's name may be that of a few of its rows."""
    warnings = []
    for download in (earlier for earlier in step.upstream() if "rows" in earlier.externals):
        located = download.externals["rows"].value
        if located.names and located.key.get("carve", {}).get("keep") == "validation":
            counts = runner.result(download, paths=()).counts
            warnings.append(
                f"Evaluation takes only the {counts['rows']:,} of {counts['rows_read']:,} rows that are held out, from "
                f"{_used(located, counts)}. To score every row, set dataset.eval_split=all."
            )
    return warnings


def _used(located: Located, counts: dict[str, Any]) -> str:
    return _listed([f"{located.names[file]} ({rows:,})" for file, rows in counts["rows_by_file"]], counts["files_used"])


def _listed(first: list[str], count: int) -> str:
    return printable(", ".join(first)) + (f" and {count - len(first):,} more files" if count > len(first) else "")
