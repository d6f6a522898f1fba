"""Makes a stage's output segment by segment, and takes each segment from an earlier output if one has it.

Segments have no records of their own. An output lists the key of each in `keys.json`, so whatever moves, checks or
removes an output does the same to its segments.
"""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from stages.messages import progress, say, say_if_verbose
from stages.store import locks, notes
from stages.store.digests import Digests
from stages.store.dvc_cache import Store
from stages.util.executor import Executor
from stages.util.files import digest_of, hash_file, read_cached_json, write_atomically
from stages.util.ragged import Ragged
from stages.util.segments import Segment, Segments, pack

KEYS = "keys.json"
MAX_EARLIER = 64  # outputs of a stage that are searched, the most recently used first
MAX_THREADS = 8  # each holds a few blocks of text, and more would only wait for Python
LONG_BYTES = 1 << 26  # of input, from which a task's own parts are checkpointed and spread


class Task(NamedTuple):
    key: Any  # JSON of all that decides the result, apart from the stage's code
    value: Any  # what the work is given
    size: int = 0  # of its input
    has_parts: bool = False  # the work spreads and checkpoints parts of its own, through the executor that it is given


class Made(NamedTuple):
    key: str
    segment: Segment | None  # None if the work wrote no document
    counts: dict[str, Any]
    path: Path | None


# `work(task.value, folder, executor)` writes a Ragged into the folder, or nothing, and returns its counts.
Work = Callable[[Any, Path, Executor], dict[str, Any]]


@dataclass(frozen=True)
class SegmentCache:
    stores: list[Store]  # whose outputs may be reused
    command: str  # of the step, as its records have it
    code: str
    folder: Path  # for finished segments, until the step is stored
    digests: Digests
    pull: Callable[[list[str]], object] | None = None  # fetches files from the remote

    def __getstate__(self) -> dict[str, Any]:
        """A worker process cannot take the connection to the remote."""
        return vars(self) | {"pull": None}

    def make(
        self, title: str, work: Work, tasks: Sequence[Task], executor: Executor, *, max_threads: int = MAX_THREADS
    ) -> list[Made]:
        """The result of each task. A local run does up to `max_threads` at once."""
        keys = self._keys(tasks)
        found = self._from_earlier_outputs(keys)
        missing = {key: task for key, task in zip(keys, tasks, strict=True) if key not in found}
        if finished := {key: made for key in missing if (made := self._finished(key))}:
            say(f"Resuming: {len(finished)} of {len(missing)} parts are finished already.")
        found |= finished
        pending = [(key, task) for key, task in missing.items() if key not in found]
        say_if_verbose(f"{title}: {len(pending)} of {len(tasks)} segments")
        long = [(key, task) for key, task in pending if task.has_parts and task.size > LONG_BYTES]
        short = [(key, task) for key, task in pending if not task.has_parts or task.size <= LONG_BYTES]
        alone = partial(_make, work, self.folder, Executor("local", executor.workers if executor.is_local else None))
        with progress(title, sum(task.size or 1 for _, task in pending), "B") as bar:
            for (_, task), _ in zip(short, executor.each(alone, short, max_threads), strict=True):
                bar.update(task.size or 1)
            for key, task in long:
                _make(work, self.folder, replace(executor, checkpoints=self.folder / key / "parts"), (key, task))
                bar.update(task.size)
        return [found.get(key) or _read_result(self.folder, key) for key in keys]

    def missing_size(self, tasks: Sequence[Task]) -> int:
        """The size of the tasks that no earlier output lists."""
        known = {entry[0] for _, _, entries in self._earlier for entry in entries}
        return sum(task.size for key, task in zip(self._keys(tasks), tasks, strict=True) if key not in known)

    def write(self, made: list[Made], out: Path, separator: str | None = None) -> Segments:
        """Put the segments into the stage's output, in this order."""
        self.write_keys(made, out)
        segments = Segments(out / "data", [one.segment for one in made if one.segment], separator)
        segments.save()
        for segment, path in {one.segment: one.path for one in made if one.segment and one.path}.items():
            self.digests.remember_segment(path, segment.md5)
            self.digests.link(path, segments.data / segment.name)
        return segments

    def write_keys(self, made: list[Made], out: Path) -> None:
        entries = [[one.key, one.segment, one.counts] for one in made]
        write_atomically(out / KEYS, json.dumps(entries, separators=(",", ":")).encode())

    def _keys(self, tasks: Sequence[Task]) -> list[str]:
        return [digest_of([self.code, task.key])[:32] for task in tasks]

    def _from_earlier_outputs(self, keys: list[str]) -> dict[str, Made]:
        wanted, found = set(keys), {}
        for store, record, entries in self._earlier:
            known = [Made(key, one and Segment(*one), counts, None) for key, one, counts in entries if key in wanted]
            if not known:
                continue
            with locks.clean_lock(store):
                record.touch()  # so that `clean` spares the files while this run uses them
            if self.pull and store is self.stores[-1]:
                self.pull([made.segment.md5 for made in known if made.segment])
            for made in known:
                if made.segment is None or store.has(made.segment.md5):
                    found[made.key] = made._replace(path=made.segment and store.path(made.segment.md5))
            wanted -= found.keys()
        return found

    @cached_property
    def _earlier(self) -> list[tuple[Store, Any, list[Any]]]:
        return [one for store in self.stores for one in islice(self._outputs_in(store), MAX_EARLIER)]

    def _outputs_in(self, store: Store) -> Iterator[tuple[Store, Any, list[Any]]]:
        names = [name for name, command in notes.commands(store).items() if command == self.command]
        for record in sorted(notes.records_named(store, names), key=lambda record: -record.last_use):
            md5 = (store.listing(record.outputs[0]) or {}).get(KEYS)
            if md5 and self.pull and store is self.stores[-1]:
                self.pull([md5])
            if md5 and store.has(md5):
                yield store, record, read_cached_json(store.path(md5))

    def _finished(self, key: str) -> Made | None:
        """What a killed run left of this task, if that is intact."""
        if read_cached_json(self.folder / key / _RESULT) is None:
            return None
        made = _read_result(self.folder, key)
        is_intact = not (made.segment and made.path) or self.digests.matches(made.path, made.segment.md5)
        return made if is_intact else None


_RESULT = "result.json"


def _make(work: Work, parent: Path, executor: Executor, job: tuple[str, Task]) -> None:
    """Run one task, perhaps on another machine. Its result file is written last, and shows that it is finished."""
    key, task = job
    (parent / key / _RESULT).unlink(missing_ok=True)
    shutil.rmtree(folder := parent / key / "data", ignore_errors=True)
    folder.mkdir(parents=True)
    counts, segment = work(task.value, folder, executor), None
    if (folder / "values.npy").exists() and len(documents := Ragged.open(folder)):
        segment = Segment(hash_file(pack(folder)), len(documents), len(documents.values), documents.values.dtype.str)
    write_atomically(parent / key / _RESULT, json.dumps([segment, counts]).encode())
    shutil.rmtree(parent / key / "parts", ignore_errors=True)


def _read_result(parent: Path, key: str) -> Made:
    segment, counts = read_cached_json(parent / key / _RESULT)
    return Made(key, segment and Segment(*segment), counts, segment and parent / key / "data/values.npy")
