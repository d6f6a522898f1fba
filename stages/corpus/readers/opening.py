"""A file as blocks of bytes: decompressed, within the size limits, and cut at line ends where a format needs that."""

import bz2
import codecs
import io
import lzma
import zipfile
import zlib
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from isal import igzip, isal_zlib

from stages.corpus import filenames
from stages.messages import UserError

BLOCK_BYTES = 1 << 20
MAX_ROW_BYTES = 128 << 20  # the largest known row, text8's train split, has 90 MB
MAX_UNPACKED_BYTES = 64 << 30
# Text compresses 3 to 10 times. Judging by the ratio too refuses a decompression bomb in a second, not after 64 GiB.
MAX_RATIO = 200
ANY_RATIO_BYTES = 256 << 20
_UNPACKING_ERRORS: tuple[Any, ...] = (zlib.error, isal_zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_MARKS = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow", b"\x1f\x8b": "gz", b"PK\3\4": "zip"}
_MARKS |= {b"\x28\xb5\x2f\xfd": "zst", b"\xfd7zXZ": "xz", b"BZh": "bz2"}


def blocks(path: Path, block_bytes: int | None = None) -> Generator[bytes, None, None]:
    compression, size = filenames.kind(path.name)[1], 0
    try:
        with _open(path, compression) as file:
            while block := file.read(block_bytes or BLOCK_BYTES):
                size += len(block)
                if compression:
                    check_unpacked(path, size)
                yield block
    except (OSError, EOFError, RuntimeError, *_UNPACKING_ERRORS) as error:
        form = f" as a .{compression} file" if compression else ""
        raise UserError(f"{path} cannot be read{form}: {error}. It may be cut short, damaged or misnamed.") from None


def text_blocks(path: Path) -> Iterator[bytes]:
    """Valid UTF-8 in whole characters, with no byte order mark, and with line feeds for all line ends."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
    line = 1
    try:
        for block in blocks(path):
            if b"\0" in block:
                raise _has_nul(path, line + block.count(b"\n", 0, block.index(b"\0")), block)
            data = decoder.decode(block).encode()
            line += data.count(b"\n")
            yield data
        yield decoder.decode(b"", final=True).encode()
    except UnicodeDecodeError as error:
        raise not_utf8(path, line + error.object.count(b"\n", 0, error.start)) from None


def whole_lines(path: Path, source: Iterable[bytes]) -> Iterator[bytes]:
    """Regroup the blocks so that each ends with a line feed. The last block may lack one."""
    begun: list[bytes | memoryview] = []
    for block in source:
        cut = block.rfind(b"\n") + 1
        check_row(str(path), sum(map(len, begun)) + (block.find(b"\n") if cut else len(block)))
        if cut:
            lines, begun = b"".join([*begun, memoryview(block)[:cut]]), []
            yield lines
        begun.append(block[cut:])
    if rest := b"".join(begun):
        yield rest


def read_more(source: Iterator[bytes], unfinished: int) -> bytes:
    """Read at least as much as the `unfinished` row holds, so that a long row is parsed again only a few times."""
    taken, wanted = [], min(unfinished, MAX_ROW_BYTES - unfinished)
    for block in source:
        taken.append(block)
        wanted -= len(block)
        if wanted < 0:
            break
    return b"".join(taken)


def check_row(where: str, size: int) -> None:
    if size > MAX_ROW_BYTES:
        raise UserError(
            f"{where} has a row of more than {MAX_ROW_BYTES >> 20} MiB, the limit. Look for a missing quote or line "
            "end, or save a text that long as a txt file."
        )


def check_unpacked(path: Path, size: int) -> None:
    if size > ANY_RATIO_BYTES and size > (limit := min(MAX_RATIO * path.stat().st_size, MAX_UNPACKED_BYTES)):
        raise UserError(
            f"{path} unpacks to more than {max(limit, ANY_RATIO_BYTES) >> 20:,} MiB. The limit is {MAX_RATIO} times a "
            f"file's size, and {MAX_UNPACKED_BYTES >> 30} GiB. If it is sound, store it uncompressed or in parts."
        )


def not_utf8(path: Path, line: int) -> UserError:
    return UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file again with the encoding UTF-8.")


def _has_nul(path: Path, line: int, block: bytes) -> UserError:
    if block[257:262] == b"ustar":
        cause = "It is a tar archive: unpack it, and name the folder."
    elif form := next((name for mark, name in _MARKS.items() if block.startswith(mark)), None):
        cause = f"It starts like a .{form} file: end its name so."
    elif block[:2] not in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) and path.suffix == ".bin":
        cause = "It may hold packed ids, as Megatron and nanoGPT write them: name the text that they were made from."
    else:
        cause = "It is probably UTF-16, or no text at all: save it again with the encoding UTF-8, or leave it out."
    return UserError(f"{path}, line {line}: there is a NUL byte, so this is not UTF-8 text. {cause}")


def _open(path: Path, compression: str | None) -> Any:
    if compression in ("zst", "lz4"):
        import pyarrow as pa

        return pa.input_stream(str(path), compression={"zst": "zstd", "lz4": "lz4"}[compression])
    if compression == "zip":
        with zipfile.ZipFile(path) as archive:  # the member keeps the file open
            members = [name for name in archive.namelist() if name[-1] != "/" and not filenames.is_about_the_data(name)]
            if len(members) != 1:
                raise UserError(f"{path} holds {len(members)} files, not one. Unpack it and name the folder.")
            expected_format = filenames.kind(path.name)[0] or "txt"
            inner_format, inner_compression = filenames.kind(members[0])
            if inner_compression or inner_format not in (expected_format, None):
                raise UserError(f"{path} holds {members[0]}. Unpack it, or end its name with .{inner_format}.zip.")
            return archive.open(members[0])
    openers: dict[str | None, Any] = {None: open, "gz": igzip.open, "bz2": bz2.open, "xz": lzma.open}
    return openers[compression](path, "rb")
