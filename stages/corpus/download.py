"""Fetch or open the files that `sources.locate` found, and store their rows."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from stages.corpus import fetch, hub, pydocs, streams
from stages.corpus.readers.fields import Reading
from stages.corpus.readers.rows import read_file
from stages.corpus.splitting import held_out
from stages.messages import UserError, progress
from stages.ragged import Ragged


def write_rows(key: dict[str, Any], local: dict[str, Any], out: Path) -> dict[str, Any]:
    """Write the rows into `out` as a Ragged of UTF-8, and give their counts."""
    reading = Reading(text_field=key.get("text_field"), lines=key.get("lines"))
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        streams.write(_read(key, local, reading, Path(scratch)), out)
        caveat = _why_not_canonical(key, Ragged.open(out))
        if "percent" in key:
            streams.write(_part(_move(out, Path(scratch, "whole")), *key["percent"]), out)
        if "carve" in key:
            streams.write(_hold_out(_move(out, Path(scratch, "train")), **key["carve"]), out)
    lengths = Ragged.open(out).lengths
    notes = [caveat] if caveat else []
    if reading.null_rows:
        notes.append(f"Rows left out because their text is null or missing: {reading.null_rows:,}.")
    return {
        "rows": len(lengths),
        "bytes": int(lengths.sum()),
        "empty_rows": int((lengths == 0).sum()),
        "null_rows": reading.null_rows,
        "canonical": caveat is None,
        "chat": bool(reading.chat),
        "notes": notes,
    }


def _read(key: dict[str, Any], local: dict[str, Any], reading: Reading, scratch: Path) -> Iterator[streams.Piece]:
    if "pydocs" in key:
        yield streams.piece_of(pydocs.rows(key["pydocs"]))
        return
    paths = [Path(path) for path in local.get("paths", [])]
    if not paths:
        paths = _fetch(key, local.get("copy"), scratch)
    size = 0
    with progress("Reading", None, "B") as bar:
        for path in paths:
            for values, ends in read_file(path, reading):
                size += len(values)
                bar.update(len(values))
                yield values, ends
    if not size:
        others = f" or the {len(paths) - 1} files after it" if paths[1:] else ""
        raise UserError(f"There is no text in {paths[0]}{others}: every row is empty or null, or there are none.")


def _fetch(key: dict[str, Any], copy: list[str] | None, scratch: Path) -> list[Path]:
    origin, files, advice = key["origin"], key["files"], hub.ADVICE
    if copy:
        advice = f"To use a local copy, set LMSTAGES_DATA to a folder and put it at $LMSTAGES_DATA/{copy[0]}"
    if key.get("caveat"):
        advice = f"{key['caveat']} {advice}"
    if pattern := key.get("pattern"):
        _, hashes, _ = fetch.list_repo(origin["repo"], origin["revision"], advice)
        files = [(name, hashes[name]) for name in hub.matching(pattern, sorted(hashes))]
        if not files:
            raise UserError(f"{origin['repo']} has no files named {pattern}. {advice}")
    return [fetch.fetch(origin, name, digest, scratch, advice) for name, digest in files]


def _why_not_canonical(key: dict[str, Any], rows: Ragged) -> str | None:
    """Why these rows may not be the published split's; None if they are, or if nothing was published."""
    if not (published := key.get("published")):
        return key.get("caveat")
    if published["rows"] not in (None, len(rows)):
        reason = f"it has {len(rows):,} rows, not {published['rows']:,}"
    elif published["sha256"] is None:
        reason = "its hash is not the published file's, and there is no other way to check it"
    else:
        digest = hashlib.sha256()
        for values, _ in streams.read(rows) if key["lines"] == "text8" else streams.file_lines(rows, key["lines"]):
            digest.update(values.data)
        if digest.hexdigest() == published["sha256"]:
            return None
        reason = "its text differs"
    return f"The local copy of {published['name']} is not canonical: {reason}. Figures may differ from published ones."


def _move(folder: Path, to: Path) -> Ragged:
    to.mkdir()
    for file in folder.glob("*.npy"):
        shutil.move(file, to)
    return Ragged.open(to)


def _part(rows: Ragged, first: int, last: int) -> Iterator[streams.Piece]:
    """One row: the text between two percentages of the whole."""
    start, stop = (streams.character_start(rows, len(rows.values) * percent // 100) for percent in (first, last))
    for position in range(start, stop, streams.PIECE_BYTES):
        yield streams.piece(rows.read(position, min(position + streams.PIECE_BYTES, stop)).tobytes())
    yield streams.piece(b"", [0])


def _hold_out(rows: Ragged, keep: str, share: float, seed: int) -> Iterator[streams.Piece]:
    validation = np.zeros(len(rows), bool)
    validation[held_out(len(rows), share, seed)[1]] = True
    return streams.select(streams.read(rows), validation if keep == "validation" else ~validation)
