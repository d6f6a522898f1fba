"""The home: the DVC repository whose cache and remotes are used, and, if it is a project, its own configuration."""

import os
from dataclasses import dataclass
from pathlib import Path

from typing_extensions import Self

from stages.messages import UserError
from stages.util.files import TEMPLATE, write_atomically

DVC_SETTINGS = '[core]\n    analytics = false\n    check_update = false\n{}[cache]\n    type = "hardlink,copy"\n'
PROJECT_MARK = ".dvc/lmstages"  # in a project whose dvc.yaml only calls our commands


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def find(cls) -> Self:
        """LMSTAGES_HOME, else the project around the working directory, else the checkout, else the user's cache."""
        if named := os.environ.get("LMSTAGES_HOME"):
            return cls(Path(named).expanduser().absolute())
        here = Path.cwd()
        for folder in (here, *here.parents, TEMPLATE):
            if _is_project(folder):
                return cls(folder)
        from platformdirs import user_cache_path

        return cls(user_cache_path("lmstages"))

    def create(self, *, git: bool = False) -> None:
        """Make the home a DVC repository, unless it is one or cannot be written."""
        if self.root.exists() and not self.root.is_dir():
            raise UserError(f"{self.root} is a file, but the home must be a folder. Correct LMSTAGES_HOME.")
        if not is_writable(self.root):
            return
        if not (self.root / ".dvc/config").exists():
            settings = DVC_SETTINGS.format("" if git else "    no_scm = true\n")
            write_atomically(self.root / ".dvc/.gitignore", b"/config.local\n/tmp\n/cache\n")
            write_atomically(self.root / ".dvc/config", settings.encode())
        if not (self.state / ".gitignore").exists():
            write_atomically(self.state / ".gitignore", b"*\n")

    @property
    def state(self) -> Path:
        """Result folders, checkpoints and memos. All of it can be made again from the cache."""
        return self.root / ".stages"

    @property
    def conf(self) -> Path | None:
        """The project's own conf/, which need not exist. A DVC repository that is not ours has none."""
        return self.root / "conf" if _is_project(self.root) else None

    @property
    def params(self) -> Path:
        own = self.root / "params.yaml"
        return own if _is_project(self.root) and own.exists() else TEMPLATE / "params.yaml"

    @property
    def dvc_configs(self) -> list[Path]:
        """DVC's settings files, weakest first."""
        import platformdirs

        system = os.environ.get("DVC_SYSTEM_CONFIG_DIR") or platformdirs.site_config_dir("dvc", "iterative")
        user = os.environ.get("DVC_GLOBAL_CONFIG_DIR") or platformdirs.user_config_dir("dvc", "iterative")
        return [
            Path(system, "config"),
            Path(user, "config"),
            self.root / ".dvc/config",
            self.root / ".dvc/config.local",
        ]

    def cache(self) -> tuple[Path, bool]:
        """The cache folder, and whether a group shares it. Importing DVC to ask would set up its logging."""
        from configobj import ConfigObj, ConfigObjError

        folder, shared = self.root / ".dvc/cache", False
        for path in self.dvc_configs:
            try:
                section = ConfigObj(str(path), encoding="utf-8").get("cache", {})
            except ConfigObjError as error:
                raise UserError(f"DVC's settings in {path} cannot be read: {error}") from None
            if "dir" in section:
                folder = Path(os.path.abspath(path.parent / os.path.expanduser(section["dir"])))
            if section.get("shared") == "group":
                shared = True
        return folder, shared


def is_writable(folder: Path) -> bool:
    """Whether files can be made in the folder or, if it does not exist yet, in its nearest parent that does."""
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return os.access(existing, os.W_OK)


def _is_project(folder: Path) -> bool:
    graph = folder / "dvc.yaml"
    if not (os.path.isdir(folder / ".dvc") and os.path.isfile(graph)):
        return False
    return os.path.exists(folder / PROJECT_MARK) or b"stages.configure" in graph.read_bytes()
