"""Fetch or open a dataset's files, check them, and store their rows."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from stages.corpus.download import write_lines, write_rows
from stages.corpus.sources import Located
from stages.corpus.unparsed import UnparsedRows
from stages.pipeline.records import DERIVED, Counts, Provenance, Runtime, TextFacts

LIBRARIES = ("pyarrow",)


@dataclass(frozen=True)
class Settings:
    """How the rows were chosen. `Inputs.rows` applies these settings, which are repeated here for the definition."""

    text_field: str | None
    lines: bool
    validation_share: float | None  # None unless rows are held out
    split_seed: int | None
    split_by_content: bool = False
    domain: str | None = None
    may_stay_unparsed: bool = field(default=False, metadata=DERIVED)  # since only drawn rows will be read


@dataclass(frozen=True)
class Inputs:
    rows: Located


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    source, unpacked = (inputs.rows.key, inputs.rows.local, out / "data"), out / "unpacked"
    counts = (write_lines(*source, unpacked) if settings.may_stay_unparsed else None) or write_rows(*source)
    if rows := UnparsedRows.open(out / "data"):
        runtime.remember_md5(rows.path, md5 := counts.pop("md5"))
        if unpacked.exists():
            runtime.unpacked.add(unpacked, md5)
    TextFacts(counts["chat"], counts["ids"], counts["masked"], counts.get("choices", False)).save(out)
    known = (counts[name] for name in ("canonical", "notes", "empty_rows", "null_rows", "chat"))
    replace(Provenance(*known), shots=counts.get("shots")).save(out)
    return counts
