"""Fetch or open a dataset's files, check them, and store their rows."""

from dataclasses import dataclass
from pathlib import Path

from stages.corpus.download import write_rows
from stages.corpus.sources import Located
from stages.pipeline.records import Counts, Provenance, TextFacts
from stages.pipeline.runtime import Runtime

LIBRARIES = ("pyarrow",)


@dataclass(frozen=True)
class Settings:
    """How the rows were chosen. `Inputs.rows` applies these; they stand here so that a definition names them."""

    text_field: str | None
    lines: bool
    validation_share: float | None  # None unless rows are held out
    split_seed: int | None
    split_by_content: bool = False
    domain: str | None = None


@dataclass(frozen=True)
class Inputs:
    rows: Located


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    counts = write_rows(inputs.rows.key, inputs.rows.local, out / "data")
    TextFacts(counts["chat"], counts["ids"]).save(out)
    Provenance(counts["canonical"], counts["notes"], counts["empty_rows"], counts["null_rows"], counts["chat"]).save(
        out
    )
    return counts
