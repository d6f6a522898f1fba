"""Make a DVC project of your own, with the pipeline, conf/ and params.yaml of the installed package."""

import argparse
import shutil
import subprocess
from pathlib import Path

from stages.cli.errors import run_command
from stages.messages import UserError, say
from stages.paths import TEMPLATE
from stages.store.home import Home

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


def main() -> None:
    parser = argparse.ArgumentParser("python -m stages.init", description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.expanduser().absolute()
    init(folder)
    say("Made the project. In it, edit params.yaml and run `dvc repro`.")
    print(folder)


if __name__ == "__main__":
    run_command(main)
