"""Records what a request has looked at outside the cache: local files, and the hub's answers."""

import math
import os
import re
import time
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any

from stages.external import Answer, HubAnswer
from stages.files import digest_of, json_bytes, read_cached_json, write_atomically
from stages.messages import UserError, warn
from stages.store.digests import Stamp, is_settled, stamp
from stages.store.dvc_cache import Store
from stages.store.notes import note_key, read_notes, write_note
from stages.store.remote import Remote

FRESH_SECONDS = 600  # how long the hub's answer about a branch is reused


class RecordingPins:
    """The `Pins` of one request. A memo of its answer holds while `watched` is unchanged, and until `expires`."""

    def __init__(self, stores: list[Store]) -> None:
        self._stores = stores
        self.remote: Remote | None = None
        self.watched: dict[str, Stamp] = {}
        self.expires = math.inf
        self._answers: dict[Hashable, Any] = {}

    def watch(self, paths: Iterable[str | Path]) -> None:
        for path in map(os.path.abspath, paths):
            if path not in self.watched:
                self.watched[path] = stamp(path)
                if not is_settled(self.watched[path]):
                    self.expires = 0

    def digest(self, path: str | Path, algorithm: str = "sha256") -> str:
        self.watch([path])
        return self._stores[-1].digests.of(path, algorithm)

    def once(self, name: Hashable, work: Callable[[], Answer]) -> Answer:
        if name not in self._answers:
            self._answers[name] = work()
        return self._answers[name]

    def ask_hub(
        self, name: str, ask: Callable[[], dict[str, Any]], offline: Callable[[], HubAnswer | None] | None = None
    ) -> dict[str, Any]:
        store = self._stores[-1]
        path = store.state / "asked" / digest_of([name, os.environ.get("HF_ENDPOINT"), "dated"])
        known = read_cached_json(path)
        if not known or known["until"] < time.time():
            answer = self._ask(name, ask, offline)
            names_a_commit = re.search(r" [0-9a-f]{40}$", name)
            known = answer._asdict() | {"until": math.inf if names_a_commit else time.time() + FRESH_SECONDS}
            write_atomically(path, json_bytes(known))
        write_note(store, name, known["content"], known["time"])  # for machines that cannot reach the hub
        self.expires = min(self.expires, known["until"])
        return known["content"]

    def _ask(
        self, name: str, ask: Callable[[], dict[str, Any]], offline: Callable[[], HubAnswer | None] | None
    ) -> HubAnswer:
        try:
            return HubAnswer(ask(), time.time())
        except UserError:
            if self.remote:
                self.remote.pull_records(note_key(name))
            local = offline() if offline else None
            answers = [local] if local else []
            answers += [HubAnswer(note.fact, note.time) for store in self._stores for note in read_notes(store, name)]
            if not answers:
                raise
        latest = max(answers, key=lambda answer: answer.time)
        if local is None or latest.content != local.content:
            commit = latest.content["commit"][:12]
            warn(f"The hub did not answer for the {name.removesuffix(' None')}; using commit {commit}.")
        return latest
