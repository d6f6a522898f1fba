"""JSON Lines, parsed by Arrow, and any other JSON, parsed record by record. Content decides which, not the name."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json

from stages.corpus.conversations import is_turn
from stages.corpus.readers import opening
from stages.corpus.readers.fields import Reading
from stages.corpus.readers.layouts import Layout
from stages.corpus.streams import Piece
from stages.messages import UserError

Records = list[tuple[str, Any]]  # each with the place that an error should name

_OBJECT_ON_A_LINE = re.compile(rb"\s*\{[^\r\n]*(\}[ \t]*\r?\n|\Z)")
_BETWEEN_RECORDS = re.compile(r"[\s,]*")


def read(path: Path, reading: Reading) -> Iterator[Piece]:
    with closing(opening.blocks(path)) as blocks:
        start = next(blocks, b"").removeprefix(codecs.BOM_UTF8)
        is_one_line = b"\n" not in start.strip()  # which may hold all the records in a list
        has_lines = _OBJECT_ON_A_LINE.match(start) or _opens_with_a_list_that_is_a_row(start, reading)
        if has_lines and not is_one_line and b"\0" not in start:
            yield from _read_lines(path, reading, opening.whole_lines(path, chain([start], blocks)))
            return
    layout = None
    for records in _unwrapped(filter(None, _scan(path)), reading):
        if layout is None:
            layout = _layout(path, reading, iter(records))
        yield reading.from_records(layout, records)


def _opens_with_a_list_that_is_a_row(start: bytes, reading: Reading) -> bool:
    """A line may be a bare list of messages or of ids. Any other list holds records."""
    line = start.lstrip().partition(b"\n")[0]
    with suppress(ValueError, RecursionError, IndexError):
        if line.startswith(b"[") and not reading.text_field:
            first = json.loads(line)[0]
            return type(first) is int or (is_turn(first) and not reading.find(first))
    return False


def _unwrapped(batches: Iterator[Records], reading: Reading) -> Iterator[Records]:
    start = list(islice(batches, 2))
    if sum(map(len, start)) == 1:
        where, record = start[0][0]
        if isinstance(record, dict) and (items := _records_within(record, reading)) is not None:
            start = [[(f"{where}, item {number}", item) for number, item in enumerate(items, 1)]]
    return chain(start, batches)


def _records_within(whole: dict[str, Any], reading: Reading) -> list[Any] | None:
    """The records of a file that is a single object, such as {"data": [...]} or the columns that pandas writes."""
    values = list(whole.values())
    if not reading.find(whole):
        lists = [value for value in values if isinstance(value, list)]
        return lists[0] if len(lists) == 1 and all(isinstance(item, dict | str) for item in lists[0]) else None
    first = values[0]
    are_columns = all(isinstance(column, dict) and column.keys() == first.keys() for column in values)
    if are_columns and all(number.isdigit() for number in first):
        return [{name: column[number] for name, column in whole.items()} for number in first]
    return None


def _read_lines(path: Path, reading: Reading, blocks: Iterator[bytes]) -> Iterator[Piece]:
    block, line = next(blocks), 1
    layout = _layout(path, reading, _parse_lines(path, block, line))
    while block:
        # The next block is decompressed meanwhile. No thread may outlive a yield: if this generator were abandoned,
        # the garbage collector would join it, which can deadlock.
        with ThreadPoolExecutor(1) as reader:
            following = reader.submit(next, blocks, b"")
            # Python parses chat rows. It is also the fallback for a block that Arrow refuses, since it names the line.
            column = _arrow_column(block, layout.field) if reading.takes_a_column(layout) else None
            if column is None:
                rows = reading.from_records(layout, _parse_lines(path, block, line))
            else:
                rows = reading.from_arrow(path, column)
            line += block.count(b"\n")
        yield rows
        block = following.result()


def _arrow_column(block: bytes, field: str) -> Any:
    """Parse one field of a block with Arrow. Other fields get no type, so they may hold anything."""
    if not re.match(rb"\s*\{", block):  # Arrow crashes on a block that opens with `null`
        return None
    schema = pa.schema([(field, pa.large_string())])
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
    except pa.ArrowInvalid:
        return None
    return table[0].chunk(0) if table[0].num_chunks == 1 else table[0].combine_chunks()


def _parse_lines(path: Path, block: bytes, first: int) -> Iterator[tuple[str, Any]]:
    for line, data in enumerate(io.BytesIO(block), first):
        try:
            if data.strip():
                yield f"{path}, line {line}", json.loads(data.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise opening.not_utf8(path, line) from None
        except (ValueError, RecursionError) as error:
            raise _broken(path, line, error) from None


def _scan(path: Path) -> Iterator[Records]:
    """The items of a top-level list, or top-level values one after another, a block's worth at a time."""
    decode = json.JSONDecoder().raw_decode
    blocks = opening.text_blocks(path)
    text, line, in_list, ended = "", 1, False, False
    while not ended:
        block = opening.read_more(blocks, len(text))
        text, ended = text + block.decode(), not block
        records, position = [], 0
        while (start := _BETWEEN_RECORDS.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            line += text.count("\n", position, start)
            position = start
            if text[start] == ("]" if in_list else "["):
                in_list, position = not in_list, start + 1
                continue
            try:
                record, position = decode(text, start)
            except json.JSONDecodeError as error:
                # No token spans lines, so a fault with a line feed after it is not the block's end cutting a record.
                if ended or "\n" in text[error.pos :]:
                    raise _broken(path, line + text.count("\n", start, error.pos), error) from None
                break
            except (ValueError, RecursionError) as error:
                raise _broken(path, line, error) from None
            records.append((f"{path}, line {line}", record))
            line += text.count("\n", start, position)
        text = text[position:]
        opening.check_row(f"{path}, line {line},", len(text))
        yield records
    if in_list:
        raise UserError(f"{path}, line {line}: the list is never closed with ]. The file may be cut short.")


def _layout(path: Path, reading: Reading, records: Iterator[tuple[str, Any]]) -> Layout:
    """The layout of the first record that has a known layout. Bare strings are read as text."""
    fields: dict[str, None] = {}
    for _, record in records:
        if isinstance(record, dict):
            fields |= dict.fromkeys(record)
            # A lone `chosen` may only have lost its prompt, which a later record then shows.
            if (layout := reading.find(record)) and layout.marks != ("chosen",):
                break
    return reading.choose(path, list(fields) or [reading.text_field or "text"])


def _broken(path: Path, line: int, error: Exception) -> UserError:
    return UserError(f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', error)}). Repair or remove it.")
