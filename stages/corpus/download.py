"""Fetch or open the files that `sources.locate` found, and store their rows."""

import hashlib
import math
import shutil
import tempfile
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from stages.corpus import catalog, filenames, harness, hub, streams
from stages.corpus.readers.fields import NO_DOMAIN, Reading
from stages.corpus.readers.rows import read_file
from stages.corpus.unparsed import UnparsedRows, write_unparsed
from stages.messages import UserError, progress
from stages.util.ragged import Ragged
from stages.util.spans import Spans

MAX_DOMAINS = 1000
NAMED_FILES = 5  # for which the counts give details


def write_rows(key: dict[str, Any], local: dict[str, Any], out: Path) -> dict[str, Any]:
    """Write the rows into `out` as a Ragged of UTF-8, with their domains if those are asked for, and count them."""
    reading = Reading(key.get("text_field"), key.get("lines"), key.get("domain_field"), key.get("rows_are"))
    out.mkdir(parents=True, exist_ok=True)
    rows_per_file: list[int] = []
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        read, _ = streams.write(_read(key, local, reading, Path(scratch), rows_per_file), out)
        caveat = reading.caveat or _why_not_canonical(key, Ragged.open(out))
        if reading.rows_are == "prompts" and reading.formats == {"text"} and not reading.lines:
            _check_prompts_are_files(Ragged.open(out), reading)
        kept = np.ones(read, bool)
        if "percent" in key:
            streams.write(_part(_move(out, Path(scratch, "whole")), *key["percent"]), out)
        if "hold_out" in key:
            whole = _move(out, Path(scratch, "train"))
            kept = _kept_rows(whole, **key["hold_out"])
            streams.write(streams.select(streams.read(whole), kept), out)
    file_of_row = np.repeat(np.arange(len(rows_per_file)), rows_per_file)
    if "domains" in local or reading.domain_field or reading.domains:
        labels = reading.domains or [local["domains"][file] for file in file_of_row]
        _write_domains(list(compress(labels, kept)), reading, out)
    files, counts = np.unique(file_of_row[kept[: len(file_of_row)]], return_counts=True)
    lengths = Ragged.open(out).lengths
    return {
        "rows": len(lengths),
        "rows_read": read,
        "rows_by_file": np.stack([files, counts], 1)[:NAMED_FILES].tolist(),  # each file's number, and its rows
        "files_used": len(files),
        "bytes": int(lengths.sum()),
        "empty_rows": int((lengths == 0).sum()),
        "null_rows": reading.null_rows,
        "canonical": caveat is None,
        "chat": reading.kind == "chat",
        "ids": reading.kind == "ids",
        "choices": reading.kind == "choices",
        "shots": reading.shots or None,
        "masked": reading.has_masks,
        "read_by_line": reading.lines == "plain" and "text" in reading.formats,
        "notes": [*filter(None, [caveat]), *_notes(reading)],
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
    size = 0
    with progress("Reading", None, "B") as bar:
        for path in paths:
            rows_per_file.append(0)
            for values, ends in read_file(path, reading):
                size += len(values)
                rows_per_file[-1] += len(ends)
                bar.update(len(values))
                yield values, ends
            # A note is cached and shared with the rows, so it names no folder of this machine.
            reading.notes = {kind: note.replace(str(path), path.name) for kind, note in reading.notes.items()}
    if "published" not in key and "caveat" not in key:
        _check_text_field_was_read(reading, paths[0])
    if not size:
        others = f" or the {len(paths) - 1} files after it" if paths[1:] else ""
        raise UserError(f"There is no text in {paths[0]}{others}: every row is empty or null, or there are none.")


def _read_task(key: dict[str, Any], include_path: str | None, copies: list[Path], reading: Reading) -> streams.Piece:
    """Yield the questions of a harness task. Each task of a group becomes a domain."""
    tasks, reading.shots, reading.caveat, notes = harness.build_task(key["task"], key["shots"], include_path, copies)
    reading.notes |= {note: note for note in notes}
    reading.kind = "choices"
    reading.domains = [name for name, questions in tasks.items() for _ in questions if len(tasks) > 1]
    return streams.piece_of(question.to_json() for questions in tasks.values() for question in questions)


def _check_text_field_was_read(reading: Reading, path: Path) -> None:
    if reading.text_field not in (None, "text") and reading.formats == {"text"}:
        raise UserError(
            f"{path} is plain text, which has no field {reading.text_field!r}. If it holds JSON or a table, end its "
            "name with .jsonl, .csv or the like. Otherwise leave dataset.text_field out."
        )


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


def _kept_rows(rows: Ragged, keep: str, share: float, seed: int, by_content: bool = False) -> np.ndarray:
    validation = np.zeros(len(rows), bool)
    validation[held_out_by_content(rows, share, seed) if by_content else held_out(len(rows), share, seed)[1]] = True
    return validation if keep == "validation" else ~validation


def held_out(count: int, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The train and validation indices that `datasets`' `train_test_split` picks with this seed, in row order."""
    size = math.ceil(count * share)
    if not 0 < size < count:
        raise UserError(
            f"dataset.validation_share={share} of {count:,} rows leaves no rows for training or for validation. "
            "Change the share, give a validation file, or set dataset.lines=true to make each line of a txt file a row."
        )
    order = np.random.default_rng(seed).permutation(count)
    return np.sort(order[size:]), np.sort(order[:size])


def held_out_by_content(rows: Ragged, share: float, seed: int) -> np.ndarray:
    """The validation indices, each decided by its own row. Adding rows moves none, and equal rows stay together."""
    held = []
    for index in range(len(rows)):
        row = rows.read(rows.offsets[index], rows.offsets[index + 1]).tobytes()
        if int.from_bytes(hashlib.sha256(b"%d %b" % (seed, row)).digest()[:8], "big") < share * 2**64:
            held.append(index)
    if not 0 < len(held) < len(rows):
        raise UserError(
            f"dataset.validation_share={share} holds out {len(held):,} of these {len(rows):,} rows by their content. "
            "Change the share, so that there are rows both for training and for validation."
        )
    return np.array(held)
