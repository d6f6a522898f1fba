"""Any data file as rows. Arrow is imported only for the formats that need it."""

import codecs
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from stages.corpus import filenames
from stages.corpus.readers import opening, txt
from stages.corpus.readers.fields import Reading
from stages.corpus.streams import Piece
from stages.files import check_is_no_lfs_pointer
from stages.messages import UserError

_UNREAD = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods", ".numbers"), "a spreadsheet. Save it as CSV, in UTF-8"),
    **dict.fromkeys(
        (".docx", ".doc", ".odt", ".pdf", ".epub"), "a formatted document. Save its text as .txt, in UTF-8"
    ),
    **dict.fromkeys((".npy", ".npz", ".pt", ".pkl", ".safetensors"), "a file of arrays. Save ids as rows of input_ids"),
    **dict.fromkeys((".7z", ".rar"), "an archive. Unpack it, and name the folder"),
}


def read_file(path: Path, reading: Reading) -> Iterator[Piece]:
    form = filenames.kind(path.name)[0]
    _check_is_data(path)
    if form is None and reading.text_field and reading.lines is None and _start_of(path).lstrip()[:1] in (b"{", b"["):
        form = "json"  # a field was asked for, and the name does not say that this is plain text
    match form:
        case "json":
            from stages.corpus.readers import jsons

            return jsons.read(path, reading)
        case "csv" | "tsv" as form:
            from stages.corpus.readers import tables

            return tables.read(path, reading, ",;\t|" if form == "csv" else "\t,;|")
        case "parquet" | "arrow":
            from stages.corpus.readers import columnar

            return columnar.read(path, reading)
        case "tar":
            raise UserError(f"{path} is a tar archive. Unpack it, and name the folder.")
        case _:
            return txt.read(path, reading)


def _start_of(path: Path) -> bytes:
    with closing(opening.blocks(path)) as blocks:
        return next(blocks, b"").removeprefix(codecs.BOM_UTF8)


def _check_is_data(path: Path) -> None:
    """Refuse a file that only stands for the data, or whose format is known and cannot be read."""
    check_is_no_lfs_pointer(path)
    if path.suffix == ".dvc":
        raise UserError(f"{path} is DVC's pointer, not the data. Run `dvc pull {path}`, and name {path.stem}.")
    if path.suffix in (".bin", ".idx") and path.with_suffix(".idx").is_file():
        raise UserError(
            f"{path} is a part of Megatron's indexed dataset, which is not read. Name the text that it was made from, "
            "or save its ids as rows of input_ids."
        )
    if path.suffix.lower() in _UNREAD:
        raise UserError(f"{path} is {_UNREAD[path.suffix.lower()]}.")
