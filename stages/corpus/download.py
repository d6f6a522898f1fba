"""Fetch or open the files that `sources.locate` found, and store their rows."""

import hashlib
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from stages.corpus import catalog, filenames, harness, holdout, hub, streams
from stages.corpus.origins import Origins, as_runs
from stages.corpus.readers.fields import NO_DOMAIN, Reading
from stages.corpus.readers.rows import read_file
from stages.corpus.unparsed import UnparsedRows, write_unparsed
from stages.messages import UserError, progress
from stages.util.ragged import Ragged
from stages.util.spans import Spans

MAX_DOMAINS = 1000
NAMED_FILES = 5  # for which the counts give details

Counts = dict[str, Any]


def write_rows(key: dict[str, Any], local: dict[str, Any], out: Path) -> Counts:
    """Write all the rows into `out` as a Ragged of UTF-8, with their domains if those are asked for, and count them."""
    reading, rows_per_file = reading_for(key), list[int]()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        read, size = streams.write(_read(key, local, reading, Path(scratch), rows_per_file), out)
        if rows_per_file:
            check_has_text(key, local, reading, size, len(rows_per_file))
        reading.caveat = reading.caveat or _why_not_canonical(key, Ragged.open(out))
        if reading.rows_are == "prompts" and reading.formats == {"text"} and not reading.lines:
            _check_prompts_are_files(Ragged.open(out), reading)
        if "percent" in key:
            streams.write(_part(_move(out, Path(scratch, "whole")), *key["percent"]), out)
        part = _hold_out(out, Path(scratch), key["hold_out"]) if "hold_out" in key else {}
    part |= _count(out) | {"per_file": as_runs(rows_per_file or [read])}
    counts = summarize(key, reading, [part])
    if "domains" in local or reading.domain_field or reading.domains:
        origins, stored = counts["origins"], np.arange(counts["rows"])
        if reading.domains:
            _write_domains([reading.domains[row] for row in origins.among_read(stored)], reading, out)
        else:
            _write_domains([local["domains"][file] for file in origins.places(stored)[0]], reading, out)
    return counts


def write_group(key: dict[str, Any], local: dict[str, Any], highest: int | None, out: Path) -> Counts:
    """Write the rows of some of a corpus's files. `summarize` takes what this returns for each such part."""
    reading, rows_per_file = reading_for(key), list[int]()
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        _, size = streams.write(_read(key, local, reading, Path(scratch), rows_per_file), out)
        part = _hold_out(out, Path(scratch), key["hold_out"], highest) if "hold_out" in key else {}
    return part | _count(out) | {"per_file": as_runs(rows_per_file), "has_text": size > 0, "found": reading.findings()}


def reading_for(key: dict[str, Any]) -> Reading:
    return Reading(key.get("text_field"), key.get("lines"), key.get("domain_field"), key.get("rows_are"))


def _count(out: Path) -> Counts:
    lengths = Ragged.open(out).lengths
    return {"rows": len(lengths), "bytes": int(lengths.sum()), "empty_rows": int((lengths == 0).sum())}


def summarize(key: dict[str, Any], reading: Reading, parts: list[Counts]) -> Counts:
    """The counts of all the parts together, and their `origins`."""
    runs, held, read, hold_out = list[list[int]](), list[int](), 0, key.get("hold_out", {})
    for part in parts:
        held += (read + row for row in part.get("held", []))
        read += sum(rows * files for rows, files in part["per_file"])
        runs += part["per_file"]
    if hold_out and not 0 < len(held) < read:
        raise UserError(
            f"dataset.validation_share={hold_out['share']} holds out {len(held):,} of these {read:,} rows by their "
            "content. Change the share, so that there are rows both for training and for validation."
        )
    origins = Origins(runs, held, hold_out.get("keep") == "validation")
    files = np.flatnonzero(stored := origins.stored_per_file)
    return {name: sum(part[name] for part in parts) for name in ("rows", "bytes", "empty_rows")} | {
        "origins": origins,
        "rows_read": read,
        "rows_by_file": np.stack([files, stored[files]], 1)[:NAMED_FILES].tolist(),  # each file's number, and its rows
        "files_used": len(files),
        "null_rows": reading.null_rows,
        "canonical": reading.caveat is None,
        "chat": reading.kind == "chat",
        "ids": reading.kind == "ids",
        "choices": reading.kind == "choices",
        "shots": reading.shots or None,
        "masked": reading.has_masks,
        "read_by_line": reading.lines == "plain" and "text" in reading.formats,
        "notes": [*filter(None, [reading.caveat]), *_notes(reading)],
    }


def write_lines(key: dict[str, Any], local: dict[str, Any], out: Path, unpacked: Path) -> dict[str, Any] | None:
    """Store a published shard unparsed, if it is one file of plain JSON Lines, and count its rows."""
    paths = [Path(path) for path in local["paths"]]
    if len(paths or key["files"]) != 1 or "hold_out" in key or not (paths or "repo" in key["origin"]):
        return None
    out.mkdir(parents=True, exist_ok=True)
    md5 = write_unparsed((paths or _fetch(key, local["copy"], out))[0], out, unpacked)
    if (rows := UnparsedRows.open(out)) is None:
        return None
    caveat = _why_not_canonical(key, rows)
    counts = {"rows": len(rows), "empty_rows": 0, "null_rows": 0, "chat": False, "ids": False, "masked": False}
    return counts | {"canonical": caveat is None, "notes": [caveat] if caveat else [], "md5": md5}


def _notes(reading: Reading) -> list[str]:
    notes = list(reading.notes.values())
    if reading.null_rows:
        notes.append(f"Rows left out because their text is null or missing: {reading.null_rows:,}.")
    if reading.parts_left_out:
        types = ", ".join(f"{name[:40]!r} ({count:,})" for name, count in reading.parts_left_out.most_common(10))
        notes.append(f"Parts of messages left out because they hold no text, by type: {types}.")
    return notes


def _check_prompts_are_files(rows: Ragged, reading: Reading) -> None:
    """A text file of several lines may be one prompt, or may hold one on each line."""
    if any("\n" in rows.text(row).strip() for row in range(len(rows))):
        advice = "If each line is a prompt, set dataset.lines=true."
        if len(rows) == 1:
            raise UserError(f"The prompts are one text file of several lines. {advice} Otherwise use JSON Lines.")
        reading.notes["prompts"] = f"Each text file is taken as one prompt. {advice}"


def _write_domains(labels: list[str], reading: Reading, out: Path) -> None:
    """Write the domain of each row. In this stage, a span counts rows and not bytes."""
    names = sorted(set(labels))
    if reading.domain_field and names == [NO_DOMAIN]:
        raise UserError(f"No row has a field {reading.domain_field!r}. Set dataset.domain to folder, file or a field.")
    if len(names) > MAX_DOMAINS:
        raise UserError(
            f"dataset.domain gives {len(names):,} domains; the limit is {MAX_DOMAINS:,}. Use a coarser one."
        )
    numbers = {name: number for number, name in enumerate(names)}
    Spans(names, np.array([(row, numbers[label]) for row, label in enumerate(labels)], np.int64)).save(out)


def _read(
    key: dict[str, Any], local: dict[str, Any], reading: Reading, scratch: Path, rows_per_file: list[int]
) -> Iterator[streams.Piece]:
    if "pydocs" in key:
        yield streams.piece_of(catalog.pydocs_rows(key["pydocs"]))
        return
    paths = [Path(path) for path in local.get("paths", [])]
    if "task" in key:
        yield _read_task(key, local["include_path"], paths, reading)
        return
    if not paths:
        paths = _fetch(key, local.get("copy"), scratch)
    with progress("Reading", None, "B") as bar:
        for path in paths:
            rows_per_file.append(0)
            for values, ends in read_file(path, reading):
                rows_per_file[-1] += len(ends)
                bar.update(len(values))
                yield values, ends
            # A note is cached and shared with the rows, so it names no folder of this machine.
            reading.notes = {kind: note.replace(str(path), path.name) for kind, note in reading.notes.items()}


def _read_task(key: dict[str, Any], include_path: str | None, copies: list[Path], reading: Reading) -> streams.Piece:
    """Yield the questions of a harness task. Each task of a group becomes a domain."""
    tasks, reading.shots, reading.caveat, notes = harness.build_task(key["task"], key["shots"], include_path, copies)
    reading.notes |= {note: note for note in notes}
    reading.kind = "choices"
    reading.domains = [name for name, questions in tasks.items() for _ in questions if len(tasks) > 1]
    return streams.piece_of(question.to_json() for questions in tasks.values() for question in questions)


def check_has_text(key: dict[str, Any], local: dict[str, Any], reading: Reading, size: int, files: int) -> None:
    """Refuse files that were read without the field that was asked for, or that gave no byte of text."""
    first = file_name(key, local, 0)
    is_own = "published" not in key and "caveat" not in key
    if is_own and reading.text_field not in (None, "text") and reading.formats == {"text"}:
        raise UserError(
            f"{first} is plain text, which has no field {reading.text_field!r}. If it holds JSON or a table, end its "
            "name with .jsonl, .csv or the like. Otherwise leave dataset.text_field out."
        )
    if not size:
        others = f" or the {files - 1} files after it" if files > 1 else ""
        raise UserError(f"There is no text in {first}{others}: every row is empty or null, or there are none.")


def file_name(key: dict[str, Any], local: dict[str, Any], index: int) -> str:
    if local.get("paths"):
        return local["paths"][index]
    return key.get("pattern") or key["files"][index][0]


def _fetch(key: dict[str, Any], copy: list[str] | None, scratch: Path) -> list[Path]:
    origin, files, advice = key["origin"], key["files"], hub.ADVICE
    if copy:
        advice = f"To use a local copy, set LMSTAGES_DATA to a folder and put it at $LMSTAGES_DATA/{copy[0]}"
    if key.get("caveat"):
        advice = f"{key['caveat']} {advice}"
    if pattern := key.get("pattern"):
        _, hashes, _ = hub.list_repo(origin["repo"], origin["revision"], advice)
        files = [(name, hashes[name]) for name in filenames.matching(pattern, sorted(hashes))]
        if not files:
            raise UserError(f"{origin['repo']} has no files named {pattern}. {advice}")
    return [hub.fetch(origin, name, digest, scratch, advice) for name, digest in files]


def _why_not_canonical(key: dict[str, Any], rows: Ragged | UnparsedRows) -> str | None:
    """Why these rows may not be the published split's; None if they are, or if nothing was published."""
    if not (published := key.get("published")):
        return key.get("caveat")
    if published["rows"] not in (None, len(rows)):
        reason = f"it has {len(rows):,} rows, not {published['rows']:,}"
    elif published["sha256"] is None or isinstance(rows, UnparsedRows):
        reason = "its hash is not the published file's, and there is no other way to check it"
    else:
        digest = hashlib.sha256()
        for values, _ in streams.read(rows) if key["lines"] == "text8" else streams.file_lines(rows, key["lines"]):
            digest.update(values.data)
        if digest.hexdigest() == published["sha256"]:
            return None
        reason = "its text differs"
    return f"The local copy of {published['name']} is not canonical: {reason}. Results may differ from published ones."


def _move(folder: Path, to: Path) -> Ragged:
    to.mkdir()
    for file in folder.glob("*.npy"):
        shutil.move(file, to)
    return Ragged.open(to)


def _part(rows: Ragged, first: int, last: int) -> Iterator[streams.Piece]:
    """Yield the text between two percentages of the whole, as a single row."""
    start, stop = (streams.character_start(rows, len(rows.values) * percent // 100) for percent in (first, last))
    for position in range(start, stop, streams.PIECE_BYTES):
        yield streams.piece(rows.read(position, min(position + streams.PIECE_BYTES, stop)).tobytes())
    yield streams.piece(b"", [0])


def _hold_out(out: Path, scratch: Path, hold_out: dict[str, Any], highest: int | None = None) -> Counts:
    """Leave only one side's rows in `out`. For a part of a corpus, `highest` is the highest hash that is held out."""
    rows, share, seed, found = Ragged.open(out), hold_out["share"], hold_out["seed"], {}
    if hold_out.get("by_content"):
        hashes = holdout.row_hashes(rows, seed)
        found = {"lowest": int(hashes.min())} if len(rows) else {}
        highest = highest_held(hold_out, [found]) if highest is None else highest
        held = np.flatnonzero((hashes <= np.uint64(max(highest, 0))) & (highest >= 0))
    else:
        held = holdout.held_out(len(rows), share, seed)[1]
    kept = np.full(len(rows), hold_out["keep"] != "validation")
    kept[held] ^= True
    if not kept.all():
        streams.write(streams.select(streams.read(_move(out, scratch / "all")), kept), out)
    return found | {"held": held.tolist()}


def highest_held(hold_out: dict[str, Any], parts: list[Counts]) -> int:
    """The highest hash of a row that is held out by its content, once these parts of the corpus have been read."""
    highest = math.ceil(hold_out["share"] * 2**64) - 1
    if hold_out.get("at_least_one") and hold_out["share"]:
        return max(highest, min((part["lowest"] for part in parts if "lowest" in part), default=0))
    return highest
