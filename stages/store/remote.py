"""The home's DVC remote, reached through DVC's own file systems. It has the same layout as the cache."""

import posixpath
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from stages.messages import UserError, progress, warn
from stages.store.dvc_cache import Store, is_hash
from stages.store.home import Home
from stages.util.files import temporary_name

TRANSFERS = 8


class Remote:
    def __init__(self, home: Home, store: Store, name: str | None = None) -> None:
        from dvc.config import Config
        from dvc.fs import get_cloud_fs

        self.store = store
        self.name = "default" if name is None else name
        with self._explain_failure():
            config = Config(str(home.root / ".dvc"))
            if name is None:
                name = config["core"].get("remote")
            if name is None or name.lower() not in config["remote"]:
                raise UserError(f"{home.root} has no {self.name} remote. Add one there: dvc remote add -d team URL")
            self.name = name
            settings = config["remote"][self.name.lower()]
            if settings.get("version_aware") or settings.get("worktree"):
                raise UserError(
                    f"The {self.name} remote is version-aware: it keeps files by their paths and not by their hashes, "
                    "so only `dvc push` and `dvc pull` can use it. Add an ordinary remote for the other results."
                )
            kind, options, self.root = get_cloud_fs(config, name=self.name)
            self.fs = kind(**options)

    def names(self, folder: Path) -> list[Path]:
        """Where the remote's files under a folder of the cache would lie in the cache."""
        start = self._remote_path(folder)
        with self._explain_failure():
            self.fs.fs.invalidate_cache()
            found = list(self.fs.find(start)) if self.fs.exists(start) else []
        parts = (posixpath.relpath(name, start).split("/") for name in found)
        return [folder.joinpath(*path) for path in parts if not any(part.startswith(".") for part in path)]

    def pull_records(self, key: str | None = None) -> None:
        folder = self.store.runs(key) if key else self.store.root / "runs"
        intact = {record.path for record in self.store.records(key)}
        self.fetch([path for path in self.names(folder) if path not in intact], lambda *_: True)

    def pull(self, hashes: Iterable[str]) -> int:
        """Fetch those of the objects that the remote has and the cache lacks, and count them."""
        missing = [md5 for md5 in set(hashes) if is_hash(md5) and not self.store.has(md5)]
        self.fetch([self.store.path(md5) for md5 in missing], self._has_its_hash)
        return sum(map(self.store.has, missing))

    def pull_result(self, key: str) -> None:
        """Fetch the records under a key, with their listings and manifests. That is all that a later key needs."""
        self.pull_records(key)
        trees = [tree for record in self.store.records(key) for tree in record.outputs]
        self.pull(trees)
        listings = filter(None, map(self.store.listing, trees))
        self.pull(listing["manifest.json"] for listing in listings if "manifest.json" in listing)

    def push(self, paths: list[Path]) -> None:
        self._transfer_all("Pushing", self._put, paths)

    def push_contents(self, contents: dict[Path, bytes]) -> None:
        """Send these bytes as the files at these paths of the cache."""
        with tempfile.TemporaryDirectory() as folder:
            for path, content in contents.items():
                Path(folder, path.name).write_bytes(content)
            self._transfer_all("Pushing", lambda path: self._put(path, Path(folder, path.name)), sorted(contents))

    def fetch(self, paths: list[Path], is_intact: Callable[[Path, Path], bool]) -> None:
        """Download files into the cache. `is_intact(path, download)` must accept each before it takes its place."""

        def get(path: Path) -> None:
            source = self._remote_path(path)
            if not self.fs.exists(source):
                return
            with suppress(FileNotFoundError), self.store.writing(path) as temporary:
                self.fs.get_file(source, str(temporary))
                if not is_intact(path, temporary):
                    warn(f"{source} in the remote is damaged. Remove it there, and push it again.")
                    raise FileNotFoundError  # abandons the write

        self._transfer_all("Pulling", get, paths)

    def check_exists(self) -> None:
        with self._explain_failure():
            if not self.fs.exists(self.root):
                raise UserError(f"The {self.name} remote, {self.root}, does not exist. Check its URL, or push first.")

    def _has_its_hash(self, path: Path, content: Path) -> bool:
        return self.store.digests.matches(content, path.parent.name + path.name.removesuffix(".dir"))

    def _put(self, path: Path, source: Path | None = None) -> None:
        target = self._remote_path(path)
        if self.fs.protocol == "s3":  # an upload appears whole or not at all
            self.fs.put_file(str(source or path), target)
            return
        temporary = self._remote_path(temporary_name(path))
        self.fs.makedirs(posixpath.dirname(target), exist_ok=True)
        self.fs.put_file(str(source or path), temporary)
        self.fs.move(temporary, target)

    def _transfer_all(self, description: str, transfer: Callable[[Path], None], paths: list[Path]) -> None:
        with (
            self._explain_failure(),
            ThreadPoolExecutor(TRANSFERS) as pool,
            progress(description, len(paths), "file") as bar,
        ):
            for _ in pool.map(transfer, paths):
                bar.update()

    def _remote_path(self, path: Path) -> str:
        return posixpath.join(self.root, path.relative_to(self.store.root).as_posix())

    @contextmanager
    def _explain_failure(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # each storage client has errors of its own
            raise UserError(
                f"A transfer with the {self.name} remote failed: {error}\n"
                "Check its URL and credentials. S3 needs the `s3` extra of lmstages."
            ) from error
