"""The folder that `--out` names. A list in it says which files are ours, and no other file is replaced or removed."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from stages.messages import UserError
from stages.util.files import atomic_path, json_bytes, read_cached_json, write_atomically

WRITTEN = ".lmstages.json"
Files = Mapping[str, Path | bytes]  # by their paths in the folder: a file to copy, or the content


def check_out_folder(folder: Path) -> None:
    """Refuse a folder that has files and is not ours."""
    if file := next((path for path in (folder, *folder.parents) if path.exists() and not path.is_dir()), None):
        raise UserError(f"--out needs a folder, but {file} is a file.")
    if not (folder / WRITTEN).exists() and (other := next(folder.glob("[!.]*"), None)):
        raise UserError(
            f"{folder} holds {other.name}, and no --out wrote that folder. Nothing was changed. Name a new folder."
        )


def write_out_folder(folder: Path, files: Files) -> None:
    """Replace what an earlier `--out` wrote. The files are written in their order."""
    check_out_folder(folder)
    listed = read_cached_json(folder / WRITTEN) or []
    earlier = {name for name in listed if (folder / name).resolve().is_relative_to(folder.resolve())}
    if taken := [name for name in files if name not in earlier and (folder / name).exists()]:
        raise UserError(f"{folder / taken[0]} is not from an earlier --out. Nothing was changed. Move it away.")
    write_atomically(folder / WRITTEN, json_bytes(sorted({*earlier, *files})))
    for name in earlier:
        (folder / name).unlink(missing_ok=True)
        with suppress(OSError):  # it holds other files
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()
    for name, content in files.items():
        with atomic_path(folder / name) as temporary:
            temporary.write_bytes(content) if isinstance(content, bytes) else shutil.copyfile(content, temporary)
    write_atomically(folder / WRITTEN, json_bytes(sorted(files)))
