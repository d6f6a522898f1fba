"""Records what a request has looked at outside the cache: local files, the hub's answers, and the machine's GPU."""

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
from stages.models import hub
from stages.runner.memo import Memo, Validity
from stages.store.digests import is_settled, stamp
from stages.store.dvc_cache import Store
from stages.store.notes import note_key, read_notes, write_note
from stages.store.remote import Remote

FRESH_SECONDS = 600  # how long the commit of a dataset's or a tokenizer's branch is reused


class RecordingPins:
    """The `Pins` of one request. A memo of the request's answer holds under `validity`."""

    def __init__(self, stores: list[Store]) -> None:
        self._stores = stores
        self.remote: Remote | None = None
        self.will_score = False  # if so, the hub is always asked for the commits of the model and the reference
        self.validity = Validity()
        self._answers: dict[Hashable, Any] = {}

    def watch(self, paths: Iterable[str | Path]) -> None:
        watched = self.validity.watched
        for path in map(os.path.abspath, paths):
            if path not in watched:
                watched[path] = stamp(path)
                if not is_settled(watched[path]):
                    self.forbid_memo()

    def forbid_memo(self) -> None:
        self.validity.expires = 0

    def digest(self, path: str | Path, algorithm: str = "sha256") -> str:
        self.watch([path])
        return self._stores[-1].digests.of(path, algorithm)

    def once(self, name: Hashable, work: Callable[[], Answer]) -> Answer:
        if name not in self._answers:
            self._answers[name] = work()
        return self._answers[name]

    def has_gpu(self) -> bool:
        """Importing torch takes seconds, so its answer is kept for as long as the machine's devices are the same."""
        memo = Memo(self._stores[-1].state, "has a GPU")
        if (answer := memo.read()) is None:
            import torch

            memo.write(answer := torch.cuda.is_available(), Validity())
        return answer

    def model_commit(self, repository: str, revision: str, is_scored: bool) -> str:
        def ask() -> dict[str, Any]:
            commit = hub.commit_of(repository, revision)
            hub.note_branch(repository, revision, commit)
            return {"commit": commit}

        name, always = f"model {repository} {revision}", is_scored and self.will_score
        answer = self.once(
            (name, always), lambda: self._answer(name, ask, lambda: hub.cached_commit(repository, revision), always)
        )
        if always:
            self._answers[name, False] = answer  # so that its tokenizer comes from the same commit
            self.validity.commits[f"{repository} {revision}"] = answer["commit"]
        return answer["commit"]

    def ask_hub(
        self, name: str, ask: Callable[[], dict[str, Any]], offline: Callable[[], HubAnswer | None] | None = None
    ) -> dict[str, Any]:
        return self.once(name, lambda: self._answer(name, ask, offline, always=False))

    def _answer(
        self, name: str, ask: Callable[[], dict[str, Any]], offline: Callable[[], HubAnswer | None] | None, always: bool
    ) -> dict[str, Any]:
        """Only an answer that the hub really gave is remembered."""
        store = self._stores[-1]
        path = store.state / "asked" / digest_of([name, os.environ.get("HF_ENDPOINT"), "answered"])
        known = read_cached_json(path)
        if always or not known or known["until"] < time.time():
            try:
                content = ask()
            except UserError as failure:
                # In offline mode the hub was not asked at all, and its cache's answer keeps as a real one does.
                is_offline = os.environ.get("HF_HUB_OFFLINE") == "1" and not always
                self.validity.expires = min(self.validity.expires, time.time() + FRESH_SECONDS if is_offline else 0)
                return self._earlier_answer(name, offline, failure, always)
            names_a_commit = re.search(r" [0-9a-f]{40}$", name)
            until = math.inf if names_a_commit else time.time() + FRESH_SECONDS
            known = {"content": content, "time": time.time(), "until": until}
            write_atomically(path, json_bytes(known))
        write_note(store, name, known["content"], known["time"])  # for machines that cannot reach the hub
        if not always:
            self.validity.expires = min(self.validity.expires, known["until"])
        return known["content"]

    def _earlier_answer(
        self, name: str, offline: Callable[[], HubAnswer | None] | None, failure: UserError, always_warn: bool
    ) -> dict[str, Any]:
        if self.remote:
            self.remote.pull_records(note_key(name))
        local = offline() if offline else None
        answers = [local] if local else []
        answers += [HubAnswer(note.fact, note.time) for store in self._stores for note in read_notes(store, name)]
        if not answers:
            raise failure
        latest = max(answers, key=lambda answer: answer.time).content
        if (commit := latest.get("commit")) and (always_warn or local is None or commit != local.content["commit"]):
            warn(f"The hub did not answer for the {name.removesuffix(' None')}; using commit {commit[:12]}.")
        return latest
