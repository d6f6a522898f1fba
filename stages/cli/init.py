"""`lmstages init`: make a DVC project with the pipeline, conf/ and params.yaml of the installed package."""

import shutil
import subprocess
from argparse import ArgumentParser, Namespace
from pathlib import Path

from stages.messages import UserError, say
from stages.store.home import Home
from stages.util.files import TEMPLATE

COPIED = ("conf", "dvc.yaml", "params.yaml")


def init(folder: Path) -> None:
    if taken := [name for name in COPIED if (folder / name).exists()]:
        raise UserError(f"{folder} already has {' and '.join(taken)}, and nothing was changed. Name a new folder.")
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    has_git = shutil.which("git") is not None
    if has_git and not (folder / ".git").exists():
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
    Home(folder).create(git=has_git)
    shutil.copytree(TEMPLATE / "conf", folder / "conf", copy_function=shutil.copyfile)
    for name in COPIED[1:]:
        shutil.copyfile(TEMPLATE / name, folder / name)
    for name, line in ((".gitignore", "/out/\n/dvc_plots/"), (".dvcignore", "/.stages/")):
        with (folder / name).open("a") as file:
            file.write(f"\n{line}\n" if file.tell() else f"{line}\n")


def add_arguments(parser: ArgumentParser, name: str) -> None:
    parser.add_argument("folder", type=Path, help="a new or existing folder")
    parser.set_defaults(run=_run)


def _run(arguments: Namespace) -> None:
    folder = arguments.folder.expanduser().absolute()
    init(folder)
    say("Made the project. In it, edit params.yaml and run `dvc repro`.")
    print(folder)
