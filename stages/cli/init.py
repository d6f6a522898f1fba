"""`lmstages init`: make a DVC project with the pipeline of the installed package, or with a study."""

import inspect
import shutil
import subprocess
from argparse import ArgumentParser, Namespace
from importlib import import_module
from pathlib import Path

from stages.messages import UserError, say
from stages.store.home import PROJECT_MARK, Home
from stages.util.files import TEMPLATE

PIPELINE = ("conf", "dvc.yaml", "params.yaml")
STUDY = ("compress.py", "dvc.yaml", "params.yaml")
_CODE = ("argparse", "ast", "calendar", "difflib", "pprint", "statistics")  # modules of Python's own library
_ABOUT_THE_DATA = """These texts ship with Python, under its licence. Put your own in their place.

| File | Holds |
|---|---|
| `prose.txt` | Topics of Python's language reference, to calibrate on |
| `code.txt` | Modules of Python's standard library, to calibrate on |
| `test.txt` | Other topics of the language reference, to evaluate on |
"""


def init(folder: Path, *, study: bool = False) -> None:
    source, copied = (TEMPLATE / "study", STUDY) if study else (TEMPLATE, PIPELINE)
    if taken := [name for name in (*copied, *["data"] * study) if (folder / name).exists()]:
        raise UserError(f"{folder} already has {' and '.join(taken)}, and nothing was changed. Name a new folder.")
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    has_git = shutil.which("git") is not None
    if has_git and not (folder / ".git").exists():
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
    Home(folder).create(git=has_git)
    for name in copied:
        if (source / name).is_dir():
            shutil.copytree(source / name, folder / name, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(source / name, folder / name)
    outputs = ("samples", "models", "results", "table") if study else ("out",)
    ignored = "\n".join(f"/{name}/" for name in (*outputs, "dvc_plots"))
    for name, lines in ((".gitignore", ignored), (".dvcignore", "/.stages/")):
        with (folder / name).open("a") as file:
            file.write(f"\n{lines}\n" if file.tell() else f"{lines}\n")
    if study:
        (folder / PROJECT_MARK).write_text("The lmstages commands in this folder use its cache and its remote.\n")
        _write_texts(folder / "data")


def _write_texts(folder: Path) -> None:
    from stages.corpus.catalog import pydocs_rows

    texts = {"prose.txt": pydocs_rows("train"), "test.txt": pydocs_rows("test"), "README.md": [_ABOUT_THE_DATA]}
    texts["code.txt"] = [inspect.getsource(import_module(name)) for name in _CODE]
    folder.mkdir()
    for name, rows in texts.items():
        (folder / name).write_bytes("\n\n".join(rows).encode())


def add_arguments(parser: ArgumentParser, name: str) -> None:
    parser.add_argument("folder", type=Path, help="a new or existing folder")
    parser.add_argument("--study", action="store_true", help="a matrix of samples, your quantizer and scores")
    parser.set_defaults(run=_run)


def _run(arguments: Namespace) -> None:
    folder = arguments.folder.expanduser().absolute()
    init(folder, study=arguments.study)
    if arguments.study:
        say("Made the study. In it, run `dvc repro`. The method is in compress.py, and the matrix in params.yaml.")
    else:
        say("Made the project. In it, edit params.yaml and run `dvc repro`.")
    print(folder)
